"""One-sided memory between processes, over shared memory, verbs or TCP. Internal to ssp-coll."""
