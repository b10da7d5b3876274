"""Matrix factorization on ssp-coll. Its interface is the `ssp-run mf` command."""
