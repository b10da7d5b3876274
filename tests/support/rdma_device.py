import os
from pathlib import Path


def has_rdma_device():
    """Whether this host has an RDMA port that is up.

    The rig's guest always counts, so that a device that is missing there fails the tests.
    """
    states = Path("/sys/class/infiniband").glob("*/ports/*/state")
    return "RIG_GUEST" in os.environ or any("ACTIVE" in state.read_text() for state in states)
