"""A job that outlives its ranks: epochs above the fail-stop core. See docs/staying-alive.md."""
