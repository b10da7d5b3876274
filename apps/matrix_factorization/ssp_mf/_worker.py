"""The program of one rank: `python -m ssp_mf._worker FOLDER`."""

from __future__ import annotations

import signal
import sys
import warnings
from pathlib import Path

import numpy as np

from ssp_coll import RankLostWarning, SspError
from ssp_mf._devices import Cpu, Device, Gpu
from ssp_mf._exchange import connect
from ssp_mf._job import JobFolder
from ssp_mf._lasting import LastingTrainer
from ssp_mf._records import Floats
from ssp_mf._schedule import Schedule
from ssp_mf._steps import largest_visit
from ssp_mf._trainer import Trainer


def main(path: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback from every rank.
    warnings.simplefilter("ignore", RankLostWarning)  # The launcher says it once.
    folder = JobFolder(Path(path))
    try:
        job, scale = folder.job()
        schedule = Schedule(folder.array("item-counts"), job.clocks_per_epoch, largest_visit(job))
        items: Floats = np.pad(folder.array("items")[schedule.items], ((0, 1), (0, 0)))
        device: Device = Gpu() if job.device == "cuda" else Cpu()
        with (
            connect(job, schedule, items, device) as exchange,
            np.errstate(over="ignore", invalid="ignore"),
        ):
            (LastingTrainer if job.lasting else Trainer)(folder, job, scale, exchange, device).run()
    except SspError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
