"""One rank of `bench --straggler kill:RANK:STEP`, at one size. The lowest survivor prints a row."""

from __future__ import annotations

import json
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import ssp_coll
from ssp_coll._tools.bench.config import Config, numpy_dtype
from ssp_coll._tools.bench.memory import GpuMemory, HostMemory
from ssp_coll.experiments import Straggler
from ssp_coll.experiments._files import write_json
from ssp_coll.experiments._machine import describe_machine

FORMAT_VERSION = 1
_CALLS_AFTER = 20
_COLUMNS = ("size (B)", "before (us)", "longest (us)", "after (us)", "#wrong")


def main(config: Config, size: int) -> int:
    warnings.simplefilter("ignore", ssp_coll.RankLostWarning)
    with ssp_coll.init() as comm:
        row = _measure(comm, config, size)
        if comm.rank != comm.alive[0]:
            return 0
        _show(comm, config, row)
        if config.json:
            _store(Path(config.json), comm, config, row)
    return int(bool(row["wrong"]))


def _measure(comm: ssp_coll.Communicator, config: Config, size: int) -> dict[str, Any]:
    memory = GpuMemory() if config.device == "cuda" else HostMemory()
    kill, dtype = Straggler.parse(config.straggler or ""), numpy_dtype(config.dtype)
    x, out = (memory.empty(size // dtype.itemsize, dtype) for _ in range(2))
    x[...] = 1
    terms = {key: getattr(config, key) for key in ("staleness", "op", "delivery", "algorithm")}
    allreduce = ssp_coll.WeakAllreduce("timed", x.shape, x.dtype, device=config.device, **terms)
    for _ in range(config.warmup):
        allreduce(x, out)
    allreduce.flush()

    seconds, fatal = [], kill._kill_step or 0
    for step in range(1, max(config.iters or 0, fatal + config.staleness + _CALLS_AFTER) + 1):
        time.sleep(config.compute_ms / 1000)
        kill._kill_if_due(comm.rank, step)
        began = time.perf_counter()
        allreduce(x, out)
        seconds.append(time.perf_counter() - began)
    allreduce.flush()

    delivered, rest = memory.on_host(allreduce(x, out)), memory.on_host(allreduce.flush())
    result = delivered + rest if config.delivery == "once" else rest
    expected = len(comm.alive) if config.op == "sum" else 1
    wrong = np.count_nonzero(abs(result.astype(complex) - expected) > 0.01 * expected)
    before, after = seconds[: fatal - 1], seconds[-_CALLS_AFTER // 2 :]
    own = [statistics.median(before or [0]), max(seconds), statistics.median(after), wrong / 1e6]
    worst = 1e6 * ssp_coll.weak_allreduce(np.array(own), "worst", op="max")
    return {
        "bytes": size,
        "before_us": float(worst[0]),
        "longest_us": float(worst[1]),
        "after_us": float(worst[2]),
        "wrong": round(worst[3]) if config.check else None,
    }


def _show(comm: ssp_coll.Communicator, config: Config, row: dict[str, Any]) -> None:
    if row["bytes"] == config.sizes[0]:
        print(
            f"# ranks {comm.size}, transport {comm.transport}, staleness {config.staleness}, "
            f"delivery {config.delivery}, {config.straggler}\n"
            "# the slowest survivor's median call before and after the kill, and its longest\n#"
            + " ".join(heading.rjust(13) for heading in _COLUMNS)[1:]
        )
    times = (f"{row[key]:.0f}" for key in ("before_us", "longest_us", "after_us"))
    cells = [str(row["bytes"]), *times, "N/A" if row["wrong"] is None else str(row["wrong"])]
    print(" ".join(cell.rjust(13) for cell in cells), flush=True)


def _store(path: Path, comm: ssp_coll.Communicator, config: Config, row: dict[str, Any]) -> None:
    earlier = [] if row["bytes"] == config.sizes[0] else json.loads(path.read_bytes())["rows"]
    report = {
        "format": "ssp-coll recovery",
        "format_version": FORMAT_VERSION,
        "settings": {k: v for k, v in vars(config).items() if k not in ("json", "plot")},
        "machine": describe_machine(),
        "ranks": comm.size,
        "transport": comm.transport,
        "rows": [*earlier, row],
    }
    write_json(path, report)


if __name__ == "__main__":
    try:
        sys.exit(main(Config(**json.loads(sys.argv[1])), int(sys.argv[2])))
    except ssp_coll.SspError as error:
        sys.exit(str(error))
