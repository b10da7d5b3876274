"""`ssp-run bench`: times our allreduce and its peers, taking turns in one job."""
