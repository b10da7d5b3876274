"""What `ssp-run plan` prints is what the engine does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ssp_coll._plans import ALGORITHMS

SSP_RUN = Path(sys.executable).with_name("ssp-run")
COUNT = 1 << 18
CALLS = 3
RANK_PROGRAM = f"""
import json, sys
import numpy as np
import ssp_coll

comm = ssp_coll.init()
dtype, staleness = sys.argv[1], int(sys.argv[2])
figures = dict()
for name in {ALGORITHMS}:
    for _ in range({CALLS}):
        x = np.ones({COUNT}, dtype)
        ssp_coll.weak_allreduce(x, name, staleness=staleness, delivery="once", algorithm=name)
    ssp_coll.flush(name)
    stats = ssp_coll.stats(name)
    mine = np.array([stats.memory_bytes, stats.bytes_sent])
    figures[name] = ssp_coll.weak_allreduce(mine, "most", op="max").tolist()
if comm.rank == 0:
    with open("measured.json", "w") as file:
        json.dump(figures, file)
"""


@pytest.mark.parametrize(("dtype", "itemsize", "staleness"), [("float32", 4, 0), ("float16", 2, 3)])
def test_memory_and_bytes_per_rank(tmp_path, dtype, itemsize, staleness):
    def run(arguments, output):
        subprocess.run([SSP_RUN, *arguments.split()], cwd=tmp_path, check=True, timeout=120)
        return json.loads((tmp_path / output).read_text())

    (tmp_path / "ranks.py").write_text(RANK_PROGRAM)
    measured = run(f"-n 5 --transport shm ranks.py {dtype} {staleness}", "measured.json")
    for algorithm in ALGORITHMS:
        planned = run(
            f"plan -n 5 --ranks-per-host 5 --algorithm {algorithm} --size {COUNT * itemsize} "
            f"--dtype {dtype} --staleness {staleness} --iterations 1 --json plan.json",
            "plan.json",
        )["plans"][-1]
        memory, sent = measured[algorithm]
        assert planned["memory_bytes_per_rank"] == pytest.approx(memory, rel=0.1)
        # Stale values may merge, and a flush may send what is left.
        fewest, most = (1, CALLS + 1) if staleness else (CALLS, CALLS)
        assert fewest <= sent / planned["bytes_per_rank"] <= most
