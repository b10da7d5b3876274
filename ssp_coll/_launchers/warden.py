"""Follows the ranks of a job with a `min_size`: who was lost, who is replaced, and how it ended.

The ranks decide among themselves who is in the job, and write that in its folder. The launcher
adds what only it knows, which is how each process ended.
"""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ssp_coll._bootstrap.job_folder import VARIABLE as FOLDER_VARIABLE
from ssp_coll._bootstrap.job_folder import JobFolder
from ssp_coll._common.settings import VARIABLES
from ssp_coll._errors import UsageError
from ssp_coll._launchers.base import shell_line
from ssp_coll._launchers.output import Output
from ssp_coll._launchers.supervisor import Child, Supervisor

_LOOK_SECONDS = 0.1
# A rank that fails tells its peers first, and needs a moment to print why and to exit.
_EXIT_SECONDS = 3.0
# An exit and the ranks' record of a loss are one event if they are this close.
_SAME_LOSS_SECONDS = 10.0

Record = Mapping[str, Any]
"""What the ranks have written about one loss."""


class _Loss(NamedTuple):
    time: float
    rank: int
    what: str
    status: int


@contextmanager
def job_folder(environ: Mapping[str, str], *, one_host: bool) -> Iterator[Path]:
    """The user's folder, or else a private one that lasts as long as the job."""
    given = environ.get(FOLDER_VARIABLE)
    parent = Path(tempfile.gettempdir()) if one_host else Path.home() / ".cache" / "ssp-coll"
    try:
        if given:
            Path(given).mkdir(mode=0o700, parents=True, exist_ok=True)
            if any(Path(given).iterdir()):
                raise OSError(0, "it is not empty")
        else:
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            own = tempfile.TemporaryDirectory(
                prefix="ssp-job-", dir=parent, ignore_cleanup_errors=True
            )
    except OSError as error:
        raise UsageError(
            f"The ranks cannot meet in {given or parent}: {error.strerror}",
            code="E107",
            fix=f"Set {FOLDER_VARIABLE} to a new folder of yours, which every host can see.",
        ) from None
    if given:
        yield Path(given).absolute()
    else:
        with own as path:
            yield Path(path)


class Warden:
    def __init__(
        self,
        folder: Path,
        supervisor: Supervisor,
        output: Output,
        *,
        environ: Mapping[str, str],
        size: int,
        min_size: int,
        restarts: int,
        start: Callable[[int], Child],
        evict: Callable[[Record], None],
    ) -> None:
        """`start` starts a replacement. `evict` ends a lost process, if it is still there."""
        self._path, self._folder = folder, JobFolder(folder)
        self._supervisor, self._output = supervisor, output
        self._size, self._min_size, self._restarts = size, min_size, restarts
        self._environ, self._start, self._evict = environ, start, evict
        self._began = time.time()
        self._state: Record = {"status": "starting", "alive": [], "lost": []}
        self._looked_at = -math.inf
        self._vacant: set[int] = set()
        """The ranks for which this launcher has no process."""
        self._replacements: dict[int, Child] = {}
        self._restarted = 0
        self._evictions: list[tuple[float, Record]] = []
        self._exits: list[_Loss] = []
        self._failed_afterwards: _Loss | None = None

    def note_failure(self, rank: int, what: str, status: int, *, is_effect: bool) -> None:
        """A process of `rank` has ended badly. An effect only followed from another event."""
        self._read_state()
        self._vacant.add(rank)
        loss = _Loss(time.time(), rank, what, status)
        if self._state["status"] == "finished":
            if rank in self._state["alive"]:
                self._failed_afterwards = self._failed_afterwards or loss
                return
        else:
            self._folder.note_exit(rank, what)
        if self._has_left(rank):
            return
        if not is_effect:
            self._exits.append(loss)
        if self._state["status"] in ("finished", "failed") or self._supervisor.ending():
            return
        if self._count_living(but=rank) < self._min_size:
            self._supervisor.end_soon()
        elif self._restarted < self._restarts:
            self._restarted += 1
            self._output.say(
                f"rank {rank} {what}; starting replacement {self._restarted} of {self._restarts}"
            )
            self._replacements[rank] = self._start(rank)
            self._vacant.remove(rank)
        else:
            self._output.say(
                f"rank {rank} {what}; to replace it, run the program with {self._variables(rank)}"
            )

    def note_success(self, rank: int) -> None:
        self._vacant.add(rank)
        self._folder.note_exit(rank, "exited with status 0")

    def look(self) -> None:
        """Acts on what the ranks have decided."""
        now = time.monotonic()
        if now - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = now
        self._read_state()
        while self._evictions and self._evictions[0][0] <= now:
            self._evict(self._evictions.pop(0)[1])
        if self._state["status"] == "failed":
            self._supervisor.end_soon()
        elif self._state["status"] == "finished":
            for rank, child in self._replacements.items():
                too_late = rank not in self._state["alive"] and not self._has_left(rank)
                if too_late and child.status is None and not child.killed:
                    child.killed = True
                    child.kill()

    def report(self) -> int:
        """Prints the last lines, and returns the exit status."""
        self._read_state()
        losses = self._losses()
        for loss in losses:
            at = time.strftime("%H:%M:%S", time.localtime(loss.time))
            since = max(loss.time - self._began, 0)
            self._output.say(f"at {at}, after {since:.1f} s, rank {loss.rank} {loss.what}")
        if self._supervisor.stopped_by:
            return self._supervisor.report_stop()
        if late := self._failed_afterwards:
            self._output.say(f"the job failed because rank {late.rank} {late.what}")
            return late.status
        if self._state["status"] == "finished":
            if losses:
                living = len(self._state["alive"])
                self._output.say(f"the job finished with {living} of its {self._size} ranks")
            return 0
        failures = [loss for loss in losses if loss.status]
        if not failures and self._state["status"] != "failed":
            return 0  # It never called init(), or every rank left.
        self._output.say(
            f"the job failed, as it could not go on with at least {self._min_size} ranks"
        )
        return failures[-1].status if failures else 1

    def _variables(self, rank: int) -> str:
        """For a replacement in another shell. The secret must not reach a log."""
        variables = {"SSP_RANK": str(rank), "SSP_WORLD_SIZE": str(self._size)}
        variables |= {name: self._environ[name] for name in VARIABLES if self._environ.get(name)}
        variables |= {"SSP_MIN_SIZE": str(self._min_size), FOLDER_VARIABLE: str(self._path)}
        secret = "the same SSP_SECRET and " if self._environ.get("SSP_SECRET") else ""
        return secret + shell_line(variables, ()).rstrip()

    def _read_state(self) -> None:
        known = len(self._state["lost"])
        self._state = self._folder.state() or self._state
        due = time.monotonic() + _EXIT_SECONDS
        self._evictions += [(due, new) for new in self._state["lost"][known:] if not new["left"]]

    def _has_left(self, rank: int) -> bool:
        """Whether the process that was last started for `rank` has called leave()."""
        records = [record for record in self._state["lost"] if record["rank"] == rank]
        return bool(records and records[-1]["left"]) and rank not in self._state["alive"]

    def _count_living(self, but: int) -> int:
        """The ranks' list has those started by hand. It lags, so this may be a few too many."""
        ours = {rank for rank in range(self._size) if not self._has_left(rank)} - self._vacant
        return len(ours.union(self._state["alive"]) - {but})

    def _losses(self) -> list[_Loss]:
        """Where the launcher saw the exit, it knows the cause better than the ranks do."""
        losses, exits = [], list(self._exits)
        for record in self._state["lost"]:
            rank, when = record["rank"], record["time"]
            if record["left"]:
                losses.append(_Loss(when, rank, "left", 0))
                continue
            near = (e for e in exits if e.rank == rank and abs(e.time - when) < _SAME_LOSS_SECONDS)
            if seen := next(near, None):
                exits.remove(seen)
            verb = "was lost" if record["dead"] else "was voted out"
            recorded = _Loss(when, rank, f"{verb}: {record['reason']}", 1)
            losses.append(seen if seen and record["dead"] else recorded)
        return sorted(losses + exits)
