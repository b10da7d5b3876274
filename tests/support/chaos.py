"""Kills, stops and replaces ranks at random, and checks the promises of `min_size`.

A job is a series of events, each with one fault or two. The next begins once every rank has been
replaced and has made some calls, so that each lost contribution can be laid to one event.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from ssp_coll._bootstrap.build import wire_version
from ssp_coll._bootstrap.job_folder import JobFolder
from ssp_coll._plans import ALGORITHMS
from support import chaos_rank
from support.chaos_rank import LEAVE, MOST_STEPS, PHASES, Board, Setting

KINDS = {
    "kill": 3,
    "kill in a call": 3,
    "kill in a flush": 3,
    "kill in a first use": 3,
    "kill, and kill the replacement in init": 3,
    "kill two": 3,
    "leave": 2,
    "stop briefly": 1,
    "stop": 1,
}
"""The events, and how likely each is."""
_PATIENCE_SECONDS = 60
_MOST_GROWTH = {"descriptors": 24, "mappings": 100, "resident MiB": 12}


class Job:
    """The last rank is spared, so that its use of memory and descriptors can be followed."""

    def __init__(self, setting, seed, folder):
        self.setting, self.random, self.folder = setting, random.Random(seed), Path(folder)
        self.meeting_place = JobFolder(self.folder / "job")
        self.meeting_place.prepare()
        self.board = Board(setting.ranks)
        self.processes = {}
        self.losses = []
        """For each event, the ranks that were lost without leaving."""
        self.faults = Counter()
        self.usage = []

    def run(self, kinds):
        try:
            self._set_up()
            for kind in kinds:
                self._strike(kind)
                self._settle()
            self.board.stop[0] = 1
            self._await("the job's end", lambda: not self._running(), may_end=True)
            statuses = {rank: process.exitcode for rank, process in self.processes.items()}
            assert not any(statuses.values()), f"the statuses are {statuses}"
            self._check_agreement()
            self._check_totals()
            self._check_growth()
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self._evidence()}") from None
        finally:
            for process in self.processes.values():
                process.kill()
                process.join()

    def _set_up(self):
        victim = self._victim()
        self.board.traps[victim] = PHASES.index("init") + 1, signal.SIGKILL
        for rank in range(self.setting.ranks):
            self._start(rank)
        self.losses.append([])
        self._replace(victim, "kill in set-up")
        self._settle()

    def _strike(self, kind):
        victim = self._victim()
        self.losses.append([])
        time.sleep(self.random.uniform(0, 0.1))
        process = self.processes[victim]
        if phase := re.fullmatch("kill in a (.*)", kind):
            self.board.traps[victim] = PHASES.index(phase[1]) + 1, signal.SIGKILL
        elif kind == "leave":
            self.board.traps[victim] = PHASES.index("call") + 1, LEAVE
        elif kind.startswith("stop"):
            os.kill(process.pid, signal.SIGSTOP)
            if kind == "stop":
                self._await_absence([victim])
            time.sleep(self.random.uniform(0, 0.3))
            os.kill(process.pid, signal.SIGCONT)
            if kind != "stop":
                self.faults[kind] += 1
                return
        else:
            process.kill()
        if kind == "kill two":
            second = self._victim(besides=victim)
            time.sleep(self.random.uniform(0, 0.1))  # Often in the midst of the recovery.
            self.processes[second].kill()
            self._bury(second, "kill during recovery", expected=[victim])
            self._replace(victim, "kill")
            self._start(second)
        elif kind.endswith("in init"):
            self._bury(victim, "kill")
            self._await_absence([victim])
            self.board.traps[victim] = PHASES.index("init") + 1, signal.SIGKILL
            self._start(victim)
            self._replace(victim, "kill in a replacement's init")
        else:
            self._replace(victim, kind)

    def _victim(self, besides=None):
        return self.random.choice([r for r in range(self.setting.ranks - 1) if r != besides])

    def _start(self, rank):
        arguments = rank, self.setting, self.board, self.folder
        process = multiprocessing.get_context("fork").Process(
            target=chaos_rank.main, args=arguments
        )
        process.start()
        self.processes[rank] = process

    def _bury(self, rank, kind, expected=()):
        process = self.processes[rank]
        self._await(f"rank {rank}'s end", lambda: not process.is_alive(), [rank, *expected])
        status = {"leave": 0, "stop": 1}.get(kind, -signal.SIGKILL)
        assert process.exitcode == status, f"after '{kind}', rank {rank} gave {process.exitcode}"
        if kind == "stop":
            output = (self.folder / f"output-{rank}").read_text()
            assert "E202" in output[-1000:], f"rank {rank} was not told that it is out"
        del self.processes[rank]
        self.faults[kind] += 1
        self.losses[-1] += [] if kind == "leave" else [rank]

    def _replace(self, rank, kind):
        self._bury(rank, kind)
        # What ssp-run does for a rank that had not yet said where it listens.
        self.meeting_place.note_exit(rank, "was killed")
        time.sleep(self.random.uniform(0, 0.2))
        self._start(rank)

    def _await_absence(self, ranks):
        others = [rank for rank in range(self.setting.ranks) if rank not in ranks]
        self._await("the loss", lambda: (self.board.alive[others] == len(others)).all(), ranks)

    def _settle(self):
        self._await_calls()
        self.board.event[0] += 1
        self._await_calls()  # The next fault must not reach this event's contributions.
        status = Path(f"/proc/{self.processes[self.setting.ranks - 1].pid}")
        resident = re.search(r"VmRSS:\s*(\d+)", (status / "status").read_text())
        descriptors = len(list((status / "fd").iterdir()))
        mappings = len((status / "maps").read_text().splitlines())
        self.usage.append((descriptors, mappings, int(resident[1]) >> 10))

    def _await_calls(self):
        wanted = self.board.steps + self.setting.staleness + 3
        self._await("calls on every rank", lambda: (self.board.steps >= wanted).all())

    def _running(self):
        return {rank for rank, process in self.processes.items() if process.is_alive()}

    def _await(self, what, condition, doomed=(), *, may_end=False):
        deadline = time.monotonic() + _PATIENCE_SECONDS + 3 * self.setting.timeout
        while not condition():
            ended = self.processes.keys() - self._running() - set(doomed)
            assert may_end or not ended, f"ranks {sorted(ended)} ended before {what}"
            assert time.monotonic() < deadline, f"it hung before {what}"
            time.sleep(0.01)

    def _check_agreement(self):
        """Totals are equal after each flush, and at staleness 0 after each step."""
        said = defaultdict(set)
        for path in self.folder.glob("log-*"):
            for line in path.read_text().split("\n")[:-1]:
                *key, digest = json.loads(line)
                said[repr(key)].add(digest)
        assert said, "no rank finished a round"
        assert not (odd := [key for key in said if len(said[key]) > 1]), f"ranks differ at {odd}"

    def _check_totals(self):
        staleness = self.setting.staleness
        self._check_total("total", survivor=staleness and staleness + 1, victim=staleness + 1)
        if self.setting.table:  # A lost rank's own increments may not have left it.
            self._check_total("table", survivor=0, victim=MOST_STEPS)

    def _check_total(self, name, *, survivor, victim):
        """`survivor` and `victim` say how many contributions a loss may cost such a rank."""
        ranks, board = self.setting.ranks, self.board
        totals = [np.load(self.folder / f"{name}-{rank}.npy") for rank in range(ranks)]
        assert all(np.array_equal(totals[0], each) for each in totals), f"the {name}s differ"
        for rank, counts in enumerate(totals[0].reshape(ranks, MOST_STEPS)):
            made = board.made[rank]
            assert set(counts[:made]) <= {0, 1} and not counts[made:].any(), (
                f"the {name} has {set(counts.tolist())} of rank {rank}'s contributions"
            )
            missing = Counter(board.event_of[rank, :made][counts[:made] == 0].tolist())
            for event, count in missing.items():
                lost = self.losses[event] if event < len(self.losses) else []
                most = sum(victim if each == rank else survivor for each in lost)
                assert count <= most, (
                    f"the {name} lacks {count} of rank {rank} in event {event}, which lost {lost}"
                )

    def _check_growth(self):
        """Connections come on demand and memory with a flush, so single samples vary."""
        half = len(self.usage) // 2
        early, late = np.array(self.usage[: half + 1]), np.array(self.usage[half:])
        growth = dict(zip(_MOST_GROWTH, (late.min(0) - early.max(0)).tolist(), strict=True))
        growth_in_all = np.subtract(self.usage[-1], self.usage[min(1, half)])
        for (what, most), overall in zip(_MOST_GROWTH.items(), growth_in_all, strict=True):
            assert overall <= most or growth[what] <= 0, f"{what} grew: {self.usage}"

    def _evidence(self):
        for rank in self._running():
            os.kill(self.processes[rank].pid, signal.SIGUSR2)
        time.sleep(1)
        outputs = sorted(self.folder.glob("output-*"))
        tails = "".join(f"--- {path.name}\n{_brief(path.read_text())}" for path in outputs)
        return f"{self.setting}, after {dict(self.faults)}, losses {self.losses}\n{tails}"


def _brief(output):
    """Without the frames of the standard library, and of the driver that a rank was forked from."""
    return re.sub(r'  File ".*(/lib/python3|/chaos\.py|frozen).*\n', "", output)[-4000:]


def run_job(setting, seed, kinds):
    """Returns the job, after its checks."""
    with tempfile.TemporaryDirectory(prefix="chaos") as folder:
        job = Job(setting, seed, folder)
        job.run(kinds)
    return job


def _plan(number, options):
    """Jobs take the plans in turn, and each time round with other terms."""
    turn, plan = divmod(number, len(ALGORITHMS))
    staleness = (0, 2, 1, 4)[(turn + plan) % 4]
    transport = options.transport or ("shm", "tcp")[(turn // 2 + plan // 2) % 2]
    table = (turn + plan // 2) % 2 == 0
    algorithm = list(ALGORITHMS)[plan]
    setting = Setting(options.ranks, algorithm, staleness, transport, table, options.timeout)
    # A table outlasts one loss at a time.
    kinds = [kind for kind in KINDS if not (kind == "kill two" and (table or options.ranks < 5))]
    kinds = [options.only] if options.only else kinds
    chooser = random.Random(f"{options.seed} {number}")
    return setting, chooser.choices(kinds, [KINDS[kind] for kind in kinds], k=options.per_job)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--per-job", type=int, default=16, help="events")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first-job", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=5, help="after which a rank is voted out")
    parser.add_argument("--transport", help="the default is shm and tcp in turn")
    parser.add_argument("--only", choices=KINDS, help="one kind of event")
    options = parser.parse_args()
    wire_version()  # Once for all forks, so that an edit to the sources does not part them.
    faults = Counter()
    for number in itertools.count(options.first_job):
        if faults.total() >= options.faults:
            break
        setting, kinds = _plan(number, options)
        began = time.monotonic()
        try:
            job = run_job(setting, f"{options.seed} {number}", kinds)
        except AssertionError as error:
            sys.exit(f"job {number} failed: {error}")
        faults += job.faults
        use = zip(_MOST_GROWTH, job.usage[1], job.usage[-1], strict=True)
        print(
            f"job {number}: {setting.algorithm}, staleness {setting.staleness}, {setting.transport}"
            f"{', table' * setting.table}: {job.faults.total()} faults in "
            f"{time.monotonic() - began:.0f} s; "
            + ", ".join(f"{what} {first} to {last}" for what, first, last in use),
            flush=True,
        )
    print(f"{faults.total()} faults, and every promise held: {dict(faults.most_common())}")


if __name__ == "__main__":
    main()
