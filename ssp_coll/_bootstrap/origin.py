"""Works out from the environment which launcher started this process."""

from __future__ import annotations

import hashlib
import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from ssp_coll._bootstrap import launcher_log, mpi
from ssp_coll._bootstrap.rendezvous import (
    BY_ADDRESS,
    AddressRendezvous,
    FileRendezvous,
    LauncherLogRendezvous,
    Rendezvous,
    TorchStoreRendezvous,
)
from ssp_coll._common.log import log
from ssp_coll._errors import UsageError

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # The batch script, salloc's shell and the like.
_SLURM_JOB = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
_PARENT, _TERMINAL = 1, 4  # In `_status_of`.
_CLAIM = "SSP_CLAIMED_BY"


class Origin:
    """No launcher: a job of one rank."""

    name = "no launcher"
    marks: tuple[str, ...] = ()
    """Variables that this launcher sets for each rank. The first shows its presence."""
    rank_variable = size_variable = ""
    joins_once = False
    """Whether only one process can ever take a rank's place."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ = environ

    def present(self) -> bool:
        return bool(self.environ.get(self.marks[0]))

    def size(self) -> int | None:
        return self._number(self.size_variable) if self.size_variable else 1

    def claim(self) -> None:
        """Marks this rank's place as taken, in the environment that its children inherit."""
        os.environ[_CLAIM] = f"{self._place()}:{os.getpid()}"

    def refuse_a_ranks_worker(self) -> None:
        """Raises in a worker that was not given a place of its own.

        Another child may join on purpose, as when every rank runs each trial in a new process.
        """
        place, _, owner = self.environ.get(_CLAIM, "").partition(":")
        taken = place == self._place() and owner != str(os.getpid())
        if taken and _is_worker(or_any_child=self.joins_once):
            raise UsageError(
                f"init() was called in a worker that a rank (process {owner}) has started",
                code="E105",
                fix="A spawned worker, such as a data loader's, imports the script again: put "
                "init() under `if __name__ == '__main__':`, and call the library only in the rank.",
            )

    def rendezvous(self, generation: int, timeout: float) -> Rendezvous:
        """`generation` counts the jobs that this process has joined before."""
        rank, size = self.place()
        return Rendezvous() if size == 1 else self._meet(rank, size, generation)

    def place(self) -> tuple[int, int]:
        """This process's rank, and the job's size."""
        if not self.size_variable:
            return 0, 1
        rank, size = self._number(self.rank_variable), self._number(self.size_variable)
        if rank >= size:
            raise UsageError(
                f"{self.rank_variable}={rank} is not below {self.size_variable}={size}", code="E107"
            )
        return rank, size

    def ends_survivors(self) -> bool:
        """Whether the launcher ends every rank when one of them fails."""
        return False

    def is_on_one_host(self) -> bool:
        """False unless it is known."""
        return False

    def _meet(self, rank: int, size: int, generation: int) -> Rendezvous:
        if address := self.environ.get("SSP_RENDEZVOUS"):
            return AddressRendezvous(rank, size, address, self.environ.get("SSP_SECRET", ""))
        return self._meet_unaided(rank, size, generation)

    def _meet_unaided(self, rank: int, size: int, generation: int) -> Rendezvous:
        raise UsageError(
            f"{self.size_variable} is {size}, but nothing says where the ranks meet",
            code="E107",
            fix=f"Start them with ssp-run, or {BY_ADDRESS}.",
        )

    def _number(self, variable: str) -> int:
        text = self.environ.get(variable, "")
        if not text.isdecimal() or int(text) >= 2**31:
            raise UsageError(f"{variable} must be a whole number, not {text!r}", code="E107")
        return int(text)

    def _place(self) -> str:
        variables = (*self.marks, self.rank_variable, self.size_variable, "SSP_RENDEZVOUS")
        return self._key(0, type(self).__name__, *self._values(*variables))

    def _key(self, generation: int, *parts: str) -> str:
        return hashlib.sha256(repr((generation, parts)).encode()).hexdigest()[:32]

    def _values(self, *variables: str) -> list[str]:
        return [self.environ.get(variable, "") for variable in variables]


class _ByHand(Origin):
    name = "a start by hand"
    marks = rank_variable, size_variable = "SSP_RANK", "SSP_WORLD_SIZE"

    def present(self) -> bool:
        return any(self._values(*self.marks))


class _SspRun(Origin):
    name = "ssp-run"
    marks = (launcher_log.VARIABLE,)
    rank_variable, size_variable = "SSP_RUN_RANK", "SSP_RUN_SIZE"

    def is_on_one_host(self) -> bool:
        return True

    def _meet(self, rank: int, size: int, generation: int) -> Rendezvous:
        notes = launcher_log.LauncherLog.inherit(self.environ[launcher_log.VARIABLE])
        return LauncherLogRendezvous(rank, size, notes, generation)


class _TorchVariables(Origin):
    """The convention of torch.distributed, without torchrun. These are not lone jobs."""

    name = "a spawner of PyTorch's kind"
    marks = rank_variable, size_variable = "RANK", "WORLD_SIZE"

    def present(self) -> bool:
        by_ssp_run = self._values(*self.marks) == self._values("SSP_RUN_RANK", "SSP_RUN_SIZE")
        signs = ["SSP_RENDEZVOUS"] if by_ssp_run else ["SSP_RENDEZVOUS", "MASTER_ADDR"]
        in_batch_job = not by_ssp_run and all(self._values("SLURM_JOB_ID", "MASTER_PORT"))
        meant = any(self._values(*signs)) or in_slurm_step(self.environ) or in_batch_job
        return meant and all(self._values(*self.marks))

    def outnumbers(self, launcher: Origin) -> bool:
        """Else the variables only repeat the launcher's, or are for a group inside its job."""
        size = self.environ.get(self.size_variable, "")
        return self.present() and size.isdecimal() and int(size) > (launcher.size() or math.inf)

    def _meet_unaided(self, rank: int, size: int, generation: int) -> Rendezvous:
        # The port tells apart the groups of one Slurm job, which may span its steps.
        if not all(self._values("SLURM_JOB_ID", "MASTER_PORT")):
            return super()._meet_unaided(rank, size, generation)
        group = self._values(*_SLURM_JOB, "MASTER_ADDR", "MASTER_PORT", self.size_variable)
        one_host = self.environ.get("SLURM_JOB_NUM_NODES") == "1"
        return FileRendezvous(rank, size, self._key(generation, *group), one_host=one_host)


class _Torchrun(Origin):
    name = "torchrun"
    marks = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
    rank_variable, size_variable = "RANK", "WORLD_SIZE"

    def ends_survivors(self) -> bool:
        return True

    def _meet_unaided(self, rank: int, size: int, generation: int) -> Rendezvous:
        # Not the restart count: an agent counts only the failures of its own workers.
        run = self._values("TORCHELASTIC_RUN_ID", "MASTER_PORT")
        if self.environ.get("LOCAL_WORLD_SIZE") == str(size):
            # RUN/attempt_N/RANK/error.json, where RUN is new for each torchrun.
            attempt = Path(self.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
            key = self._key(generation, str(attempt), *run)
            return FileRendezvous(rank, size, key, one_host=True)
        if self.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return super()._meet_unaided(rank, size, generation)
        host, secret = self._values("MASTER_ADDR", "SSP_SECRET")
        key = self._key(generation, str(size), *run)
        return TorchStoreRendezvous(rank, size, key, host, self._number("MASTER_PORT"), secret)


class _Srun(Origin):
    """Never through MPI: where PMI does not match, MPI_Init aborts or sees a job of one."""

    name = "srun"
    marks = ("SLURM_STEP_ID", "SLURM_JOB_ID", "SLURM_PROCID")
    rank_variable, size_variable = "SLURM_PROCID", "SLURM_NTASKS"

    def __init__(self, environ: Mapping[str, str]) -> None:
        super().__init__(environ)
        if "SLURM_STEP_NUM_TASKS" in environ:
            self.size_variable = "SLURM_STEP_NUM_TASKS"

    def present(self) -> bool:
        return in_slurm_step(self.environ) and not _typed_in_sruns_shell(self.environ)

    def ends_survivors(self) -> bool:
        return self.environ.get("SLURM_KILL_BAD_EXIT", "0") != "0"

    def is_on_one_host(self) -> bool:
        return self.environ.get("SLURM_STEP_NUM_NODES") == "1"

    def _meet_unaided(self, rank: int, size: int, generation: int) -> Rendezvous:
        step = self._values(*_SLURM_JOB, "SLURM_STEP_ID")
        key = self._key(generation, *step)
        return FileRendezvous(rank, size, key, one_host=self.is_on_one_host())


class _Mpiexec(Origin):
    name = "mpiexec"
    joins_once = True
    marks: tuple[str, ...] = ("PMI_RANK", "PMIX_RANK", "PMI_ID")

    def present(self) -> bool:
        return any(self._values(*self.marks))

    def ends_survivors(self) -> bool:
        return True

    def size(self) -> int | None:
        sizes = [name for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE") if name in self.environ]
        return self._number(sizes[0]) if sizes else None

    def rendezvous(self, generation: int, timeout: float) -> Rendezvous:
        return mpi.from_world(self.size(), timeout)


class _OwnMpiexec(_Mpiexec):
    """Hydra or Open MPI's launcher, told by variables that srun's PMI does not set."""

    marks = ("OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID")


_BY_PRECEDENCE: tuple[type[Origin], ...] = (_ByHand, _Torchrun, _SspRun, _OwnMpiexec, _Srun)


class _Given(Origin):
    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__(os.environ)
        self._rendezvous = rendezvous

    def size(self) -> int:
        return self._rendezvous.size

    def rendezvous(self, generation: int, timeout: float) -> Rendezvous:
        return self._rendezvous


_given: ContextVar[Origin | None] = ContextVar("given", default=None)


@contextmanager
def falling_back_on(rendezvous: Rendezvous) -> Iterator[None]:
    """Meanwhile a job meets there, unless a launcher has started just that many ranks."""
    launcher = find(os.environ)
    launched = type(launcher) in _BY_PRECEDENCE and launcher.size() == rendezvous.size
    token = _given.set(launcher if launched else _Given(rendezvous))
    try:
        yield
    finally:
        _given.reset(token)


def in_slurm_step(environ: Mapping[str, str]) -> bool:
    """Whether srun started this process. A batch script has SLURM_PROCID too, but no step."""
    step = environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_SLURM_STEP


def find(environ: Mapping[str, str]) -> Origin:
    """The innermost launcher: the one whose variables the fewest ancestors share."""
    if given := _given.get():
        return given
    found = [origin for kind in _BY_PRECEDENCE if (origin := kind(environ)).present()]
    # In a step, these variables are those of srun's own PMI.
    if not found and not in_slurm_step(environ) and (mpiexec := _Mpiexec(environ)).present():
        found = [mpiexec]
    chosen = _innermost(found) if found else Origin(environ)
    spawner = _TorchVariables(environ)
    if spawner.outnumbers(chosen) if found else spawner.present():
        found.insert(0, spawner)
        chosen = chosen if isinstance(chosen, _ByHand) else _innermost(found)

    marks = [f"{mark}={environ[mark]}" for mark in chosen.marks if environ.get(mark)]
    outer = "".join(f", inside {other.name}" for other in found if other is not chosen)
    log.info("found %s (%s)%s", chosen.name, " ".join(marks) or "no variable names a rank", outer)
    return chosen


def _innermost(origins: list[Origin]) -> Origin:
    """The first of those that are equally far in."""
    ancestors = list(_ancestor_environments()) if len(origins) > 1 else []
    return min(origins, key=lambda origin: _inherited_through(origin, ancestors))


def _typed_in_sruns_shell(environ: Mapping[str, str]) -> bool:
    """Whether this is a command in the shell of `srun --pty`, which no other task runs.

    srun gives task 0 the terminal and a process group. Only an interactive shell makes more groups.
    """
    if "SLURM_PTY_PORT" not in environ or environ.get("SLURM_PROCID") != "0":
        return False
    has_terminal = _status_of(os.getpid())[_TERMINAL] != b"0"
    return has_terminal and environ.get("SLURM_TASK_PID") != str(os.getpgrp())


def _status_of(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the command's name."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _is_worker(*, or_any_child: bool) -> bool:
    """Whether multiprocessing made this process for a data loader or pool, or is importing."""
    if not (module := sys.modules.get("multiprocessing.process")):
        return False
    process = module.current_process()
    if getattr(process, "_inheriting", False):  # It is importing the main module again.
        return True
    return module.parent_process() is not None and (or_any_child or process.daemon)


def _inherited_through(origin: Origin, ancestors: list[dict[str, str]]) -> int:
    for depth, ancestor in enumerate(ancestors):
        if any(ancestor.get(mark) != origin.environ.get(mark) for mark in origin.marks):
            return depth
    return len(ancestors)


def _ancestor_environments() -> Iterator[dict[str, str]]:
    pid = os.getppid()
    while pid > 1:
        try:
            entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
            pid = int(_status_of(pid)[_PARENT])
        except OSError:
            return
        yield dict(entry.partition("=")[::2] for entry in entries)
