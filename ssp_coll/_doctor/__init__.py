"""`ssp-run doctor`: what a host offers, what is wrong with it, and how its links behave."""

import ssp_coll.launch  # noqa: F401 (its launchers cannot be imported before it)
