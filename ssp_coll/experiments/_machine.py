"""What a published figure must say about where it was measured."""

from __future__ import annotations

import os
import platform
from pathlib import Path
from typing import Any

import ssp_coll


def describe_machine() -> dict[str, Any]:
    """This host and its software, as JSON values."""
    import numpy

    return {
        "host": platform.node(),
        "cpu": _cpu_model(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "numpy": numpy.__version__,
        "ssp_coll": ssp_coll.__version__,
    }


def _cpu_model() -> str:
    for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return value.strip()
    return platform.machine()  # Arm kernels give no model name.


def mpi_library() -> str:
    """The name and version of the MPI, in a process that uses it."""
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"
