"""`ssp-run doctor`: what a host offers, what is wrong with it, and how its links behave."""
