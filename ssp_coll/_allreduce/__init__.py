"""The allreduce behind the API: a name's state, its flushes, and what is built on it."""
