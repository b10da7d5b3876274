"""The debug log: what was found and chosen, and why. SSP_LOG sends it to standard error."""

from __future__ import annotations

import logging
import os

LEVELS = ("debug", "info", "warning")

log = logging.getLogger("ssp_coll")

_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter(f"ssp-coll {os.uname().nodename}:%(process)d %(message)s"))


def show_log(level: str) -> None:
    """Also shows the records of the package `rdma`, whose logger is a child of this one."""
    log.setLevel(level.upper())
    log.addHandler(_handler)
    log.propagate = False  # A handler that the program set up would print each line again.
