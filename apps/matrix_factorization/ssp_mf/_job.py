"""What the launching process and the ranks tell each other, through files in one folder."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssp_coll import MismatchError, UsageError
from ssp_mf._files import replacing
from ssp_mf._records import Floats, Records, Scale

_FORMAT_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run of the epochs after `epochs_done`. Ranks hand back their rows at `kept_epochs`.

    `lr` is the constant step or, if the step is `adaptive`, that of a row without ratings so far.
    """

    ranks: int
    sync: str
    algorithm: str
    staleness: int | Literal["auto"]
    straggler: str | None
    factors: int
    epochs: int
    clocks_per_epoch: int
    lr: float
    adaptive: bool
    reg: float
    seed: int
    max_staleness: int = 16
    compression: str | None = None
    device: str = "cpu"
    epochs_done: int = 0
    kept_epochs: tuple[int, ...] = ()
    lasting: bool = False
    """Whether it goes on when a rank is lost."""

    @property
    def ceiling(self) -> int:
        """The most staleness that the run can see."""
        return self.max_staleness if self.staleness == "auto" else self.staleness

    @property
    def group_staleness(self) -> int:
        """In clocks. A visit's worth of staleness costs accuracy even while no rank is late."""
        return self.ceiling // 2 if self.staleness == "auto" else self.ceiling

    @property
    def step_settings(self) -> dict[str, Any]:
        """The options that decide how far rows move, which a model remembers."""
        return {
            "lr": "adaptive" if self.adaptive else self.lr,
            "reg": self.reg,
            "clocks_per_epoch": self.clocks_per_epoch,
        }


class Share(NamedTuple):
    """One rank's part of the data. Its users are numbered from 0; items are common to all."""

    train: Records
    test: Records
    users: Floats


class Progress(NamedTuple):
    """One rank's state after an epoch, or that of all the `ranks` that are named."""

    epoch: int
    seconds: float
    squared_error: float
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class RankReport:
    diverged: bool
    n_train: int
    compute_seconds: float
    collective_seconds: float
    blocked_seconds: float | None
    straggler_seconds: float
    evaluation_seconds: float
    peak_memory_bytes: int
    transport: str
    mpi_library: str
    host: str
    cores: list[int]
    algorithm: str
    staleness_histogram: dict[str, int]
    bounds: list[tuple[float, float, int]]
    """Under "auto", the epochs and seconds after which the bound changed, and its new value."""


def peak_memory_bytes() -> int:
    # getrusage would also count the parent's memory from before exec.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(peak[1]) if peak else 0


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def put_job(self, job: Job, scale: Scale) -> None:
        self._put_json("job", format_version=_FORMAT_VERSION, job=asdict(job), scale=asdict(scale))

    def job(self) -> tuple[Job, Scale]:
        if not (self.path / "job.json").exists():
            raise UsageError(
                f"This host cannot see {self.path}",
                code="E107",
                fix="Give --scratch a folder that every host can see.",
            )
        stored = self._json("job")
        if stored["format_version"] != _FORMAT_VERSION:
            raise MismatchError("This host has another release of ssp-coll", code="E111")
        return Job(**stored["job"]), Scale(**stored["scale"])

    def put_share(self, rank: int, share: Share) -> None:
        for name, array in share._asdict().items():
            self.put_array(f"{name}-{rank}", array)

    def take_share(self, rank: int) -> Share:
        return Share(*(self._take_array(f"{name}-{rank}") for name in Share._fields))

    def share(self, rank: int) -> Share:
        """As `take_share`, but it stays for whoever takes up those users later."""
        return Share(*(self.array(f"{name}-{rank}") for name in Share._fields))

    def put_rows(
        self,
        epoch: int,
        rank: int,
        users: Floats,
        items: Floats | None,
        ids: NDArray[np.intp] | None = None,
    ) -> None:
        """`ids` are needed if the users are not those that the rank was dealt."""
        self.put_array(f"epoch-{epoch}-users-{rank}", users)
        if ids is not None:
            self.put_array(f"epoch-{epoch}-ids-{rank}", ids)
        if items is not None:
            self.put_array(f"epoch-{epoch}-items", items)

    def take_rows(
        self, progress: Progress, owners: NDArray[Any], ranks: int
    ) -> tuple[Floats, Floats]:
        """All users and all items."""
        prefix = f"epoch-{progress.epoch}"
        items = self._take_array(f"{prefix}-items")
        users = np.empty((len(owners), items.shape[1]), np.float32)
        for rank in progress.ranks or range(ranks):
            ids = self._take_array(f"{prefix}-ids-{rank}") if progress.ranks else owners == rank
            users[ids] = self._take_array(f"{prefix}-users-{rank}")
        return users, items

    def keep_user_ids(self, since: int, rank: int, ids: NDArray[np.intp]) -> None:
        """Which users `rank` has from the epoch `since` on."""
        self.put_array(f"kept-ids-{since}-{rank}", ids)

    def keep_users(self, since: int, rank: int, users: Floats) -> None:
        self.put_array(f"kept-users-{since}-{rank}", users)

    def kept_users(self) -> Iterator[tuple[NDArray[np.intp], Floats]]:
        """Users' ids and rows, with the newest rows last."""
        self.refresh()
        names = (path.stem.removeprefix("kept-users-") for path in self.path.glob("kept-users-*"))
        for name in sorted(names, key=lambda name: int(name.partition("-")[0])):
            yield self.array(f"kept-ids-{name}"), self.array(f"kept-users-{name}")

    def note_warm_up(self) -> None:
        (self.path / "warm").touch()

    def is_warm(self) -> bool:
        return self.path / "warm" in self.path.iterdir()

    def add_progress(self, rank: int, progress: Progress) -> None:
        # Closing the file is what makes a network file system show the line to other hosts.
        with (self.path / f"progress-{rank}").open("a") as file:
            file.write(json.dumps(progress) + "\n")

    def progress(self, rank: int, skip: int) -> list[Progress]:
        try:
            lines = (self.path / f"progress-{rank}").read_text().split("\n")
        except FileNotFoundError:
            return []
        return [Progress(*json.loads(line)) for line in lines[skip:-1]]

    def put_report(self, rank: int, report: RankReport) -> None:
        self._put_json(f"report-{rank}", **asdict(report))

    def reports(self, ranks: int) -> list[RankReport]:
        """A rank that was lost has left none."""
        self.refresh()
        names = (f"report-{rank}" for rank in range(ranks))
        return [RankReport(**self._json(n)) for n in names if (self.path / f"{n}.json").exists()]

    def put_array(self, name: str, array: NDArray[Any]) -> None:
        with replacing(self.path / f"{name}.npy", durable=False) as file:
            np.save(file, array, allow_pickle=False)

    def array(self, name: str) -> NDArray[Any]:
        array: NDArray[Any] = np.load(self.path / f"{name}.npy", allow_pickle=False)
        return array

    def refresh(self) -> None:
        """Changes the folder, so that NFS forgets which files it found missing."""
        (self.path / "refresh").touch()
        (self.path / "refresh").unlink(missing_ok=True)

    def _take_array(self, name: str) -> NDArray[Any]:
        array = self.array(name)
        (self.path / f"{name}.npy").unlink()
        return array

    def _put_json(self, name: str, **content: Any) -> None:
        with replacing(self.path / f"{name}.json", durable=False) as file:
            file.write(json.dumps(content).encode())

    def _json(self, name: str) -> Any:
        return json.loads((self.path / f"{name}.json").read_bytes())
