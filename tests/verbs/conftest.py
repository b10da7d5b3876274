import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def two_devices():
    """Their names. The guest gets its second one for the length of the test."""
    if not (interface := os.environ.get("RIG_SPARE_INTERFACE")):
        names = sorted(path.name for path in Path("/sys/class/infiniband").iterdir())
        if len(names) < 2:
            pytest.skip("needs two RDMA devices")
        yield tuple(names[:2])
        return
    subprocess.run(["rdma", "link", "add", "rxe1", "type", "rxe", "netdev", interface], check=True)
    yield "rxe0", "rxe1"
    subprocess.run(["rdma", "link", "delete", "rxe1"], check=True)
