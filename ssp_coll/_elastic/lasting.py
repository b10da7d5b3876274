"""A name whose state outlives the engine that it runs on."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any, ClassVar

from ssp_coll._errors import SspError, UsageError
from ssp_coll._runtime.names import is_builtin

if TYPE_CHECKING:
    from ssp_coll._elastic.epoch import Epoch
    from ssp_coll._elastic.group import LastingGroup
    from ssp_coll._runtime.stats import Stats

Reports = dict[int, Any]
"""What each member has said, by its rank in the whole job."""


class Lasting:
    """Between epochs the keeper's thread calls `report`, `level` and `resume`, with `lock` held.

    Members take their names in one order. Another loss may end any step with an error, and then
    `report` comes again.
    """

    kind: ClassVar[str]
    kinds: ClassVar[dict[str, type[Lasting]]] = {}

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Lasting.kinds[cls.kind] = cls

    def __init__(self, group: LastingGroup, name: str, key: str = "") -> None:
        self.group, self.job, self.name = group, group.job, name
        self.key = key or group.key_of(name)
        self.lock = threading.RLock()
        """A call holds it for as long as it is in the engine."""
        self.epoch: Epoch | None = None
        """That of the name's last `resume`."""
        self.released = False
        self.error: SspError | None = None
        group.add(self)

    @classmethod
    def stand_in(cls, group: LastingGroup, key: str, reports: Reports) -> Lasting | None:
        """Makes the name on a member that lacks it."""
        return None

    def report(self) -> Any:
        """Lets go of the failed engine, and says as JSON where this rank stands."""
        raise NotImplementedError

    def level(self, epoch: Epoch, reports: Reports) -> None:
        """Moves state between the members. They may have another go in a later epoch."""
        raise NotImplementedError

    def resume(self, epoch: Epoch) -> None:
        """Opens the name in the new engine. It must not wait for any program's call."""
        raise NotImplementedError

    def stats(self) -> Stats:
        raise NotImplementedError

    def release(self) -> None:
        raise NotImplementedError

    def stop_calls(self) -> None:
        """The communicator has been closed."""

    def is_spent(self) -> bool:
        """Whether every rank has released the name, so that nobody can need its state."""
        return False

    def check_usable(self) -> None:
        self.group.check_open()
        if self.released:
            raise UsageError(f"{self.name!r} has been closed or released", code="E104")
        if self.error:
            raise self.error.with_traceback(None)

    def poison(self, cause: BaseException) -> None:
        """After an error or interrupt in mid-call, a retry could count a contribution twice."""
        message = f"An earlier call on {self.name!r} was interrupted by {type(cause).__name__}"
        interrupted = SspError(message, code="E109", ranks=[self.job.rank])
        self.error = self.error or (cause if isinstance(cause, SspError) else interrupted)


def uses(key: str) -> int:
    """How often the name had been released before it got this key."""
    return -1 if is_builtin(key) else int(key.partition(":")[0])
