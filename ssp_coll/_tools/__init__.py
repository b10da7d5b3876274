"""The commands of `ssp-run`."""
