"""The program of a rank under support.chaos, and the memory that it shares with the driver.

Each contribution, and each increment to the table, is a 1 in an element of its own. So a total
shows exactly which were lost or counted twice.
"""

import ctypes
import faulthandler
import gc
import json
import mmap
import os
import random
import signal
import threading
import time
import traceback
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ssp_coll
import ssp_coll._api.lasting
import ssp_coll._elastic.joining  # Imported here once, and not by every fork.
from ssp_coll._elastic.epoch import Epoch

MOST_STEPS = 4096
ROUND_STEPS = 12
TABLE_COLS = 16
LEAVE = -1
PHASES = ("init", "first use", "flush", "call")
_PR_SET_PDEATHSIG = 1
_MOST_EPOCHS_KEPT = 4
_PAUSE_SECONDS = 0.02
_LONGEST_FUSE_SECONDS = {"init": 0.05, "first use": 0.003, "flush": 0.003, "call": 0.001}


class Setting(NamedTuple):
    ranks: int
    algorithm: str
    staleness: int
    transport: str
    table: bool
    timeout: float


def _shared(*shape):
    return np.frombuffer(mmap.mmap(-1, 8 * int(np.prod(shape))), np.int64).reshape(shape)


class Board:
    """It outlives the ranks, which are forked."""

    def __init__(self, ranks):
        self.event = _shared(1)
        """How many events are over."""
        self.stop = _shared(1)
        self.steps = _shared(ranks)
        """How many calls of each rank have returned, in all its processes."""
        self.alive = _shared(ranks)
        """How many ranks it takes to be alive."""
        self.made = _shared(ranks)
        self.event_of = _shared(ranks, MOST_STEPS)
        """For each contribution, `event` when it was made."""
        self.traps = _shared(ranks, 2)
        """One more than the phase in which the rank is to signal itself, and the signal."""


class _Rank:
    def __init__(self, rank, setting, board, folder):
        self.rank, self.setting, self.board = rank, setting, board
        self.log = Path(folder, f"log-{os.getpid()}").open("a", buffering=1)  # noqa: SIM115
        self.folder = Path(folder)

    def enter(self, phase):
        trap = self.board.traps[self.rank]
        if trap[0] == PHASES.index(phase) + 1 and trap[1] != LEAVE:
            trap[0] = 0
            fuse = random.uniform(0, _LONGEST_FUSE_SECONDS[phase])
            threading.Timer(fuse, os.kill, [os.getpid(), trap[1]]).start()

    def run(self):
        setting, board = self.setting, self.board
        self.enter("init")
        comm = self.comm = ssp_coll.init(transport=setting.transport, timeout=setting.timeout)
        size = setting.ranks * MOST_STEPS
        self.table = setting.table and ssp_coll.Table(
            "table",
            size // TABLE_COLS,
            TABLE_COLS,
            "int32",
            staleness=setting.staleness,
            replicas=2,
        )
        terms = {"staleness": setting.staleness, "delivery": "once", "algorithm": setting.algorithm}
        self.sum = ssp_coll.WeakAllreduce("sum", size + 1, "int32", **terms)
        self.total = self.sum.catch_up()
        name = None if comm.rejoined else "first"
        while not self.total[-1]:
            if name:
                self.enter("first use")
                fresh = ssp_coll.WeakAllreduce(name, 64, "int64", **terms)
                request = fresh.start(np.ones(64, np.int64))
            while self.sum.clock < ROUND_STEPS:
                if board.traps[self.rank].tolist() == [PHASES.index("call") + 1, LEAVE]:
                    board.traps[self.rank] = 0
                    return comm.leave()
                self.step(name)
            if name:
                request.wait()
            self.enter("flush")
            self.total += ssp_coll.flush_all()["sum"]
            if name:
                fresh.close()
            name = f"after {self.digest()}"
            self.note("flush", int(self.total.sum()), self.digest())
        np.save(self.folder / f"total-{self.rank}.npy", self.total[:-1])
        if self.table:
            self.table.flush()
            rows = self.table.get(range(size // TABLE_COLS))
            np.save(self.folder / f"table-{self.rank}.npy", rows)
        gc.collect()
        epochs = sum(isinstance(each, Epoch) for each in gc.get_objects())
        assert epochs <= _MOST_EPOCHS_KEPT, f"{epochs} epochs are still in memory"
        return comm.close()

    def step(self, round_name):
        board, rank = self.board, self.rank
        time.sleep(random.uniform(0, 2 * _PAUSE_SECONDS))
        x = np.zeros_like(self.total)
        x[-1] = board.stop[0]
        number = int(board.made[rank])
        assert number < MOST_STEPS, "the job has gone on for too long"
        board.event_of[rank, number], board.made[rank] = board.event[0], number + 1
        x[place := rank * MOST_STEPS + number] = 1
        self.enter("call")
        if self.table:
            row, delta = place // TABLE_COLS, np.zeros((1, TABLE_COLS), np.int32)
            delta[0, place % TABLE_COLS] = 1
            self.table.inc([row], delta)
            seen = self.table.get([row, random.randrange(len(x) // TABLE_COLS)])
            assert seen[0, place % TABLE_COLS] == 1, "a rank does not read its own increment once"
            self.table.clock()
        self.total += self.sum(x)
        if self.setting.staleness == 0 and round_name:
            self.note("step", [round_name, self.sum.clock], self.digest())
        board.alive[rank] = len(self.comm.alive)
        board.steps[rank] += 1

    def digest(self):
        return zlib.crc32(self.total)

    def note(self, *fields):
        """Ranks that give equal first fields must give equal last ones."""
        print(json.dumps(fields), file=self.log)


def main(rank, setting, board, folder):
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    output = os.open(Path(folder, f"output-{rank}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 2)
    faulthandler.enable(output)
    faulthandler.register(signal.SIGUSR2, output)
    warnings.simplefilter("ignore", ssp_coll.SspWarning)
    os.environ.update(
        SSP_JOB_DIR=str(Path(folder, "job")),
        SSP_MIN_SIZE=str(setting.ranks // 2 + 1),
        SSP_RANK=str(rank),
        SSP_WORLD_SIZE=str(setting.ranks),
        SSP_SOCKET_IFNAME="lo",
    )
    try:
        _Rank(rank, setting, board, folder).run()
    except BaseException:
        os.write(output, traceback.format_exc().encode())
        os._exit(1)
    os._exit(0)
