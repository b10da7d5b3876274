"""The public classes as they are with `min_size`. Their documentation is that of their bases."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ssp_coll._allreduce.request import Request
from ssp_coll._allreduce.signature import Signature, make_signature
from ssp_coll._allreduce.state import view_argument
from ssp_coll._api.allreduce import WeakAllreduce, check_unclaimed
from ssp_coll._api.by_name import check_unchanged
from ssp_coll._api.communicator import FAST_CALLS, Communicator
from ssp_coll._arrays import views
from ssp_coll._common.checks import check_name
from ssp_coll._elastic import flush_all, operations
from ssp_coll._elastic.allreduce import LastingAllreduce
from ssp_coll._elastic.group import LastingGroup
from ssp_coll._errors import UsageError
from ssp_coll._runtime.observer import timed, timed_as_blocked
from ssp_coll._runtime.session import FlushListener, Session
from ssp_coll._runtime.stats import Stats


def refuse(what: str) -> NoReturn:
    raise UsageError(
        f"{what} cannot outlive a rank, and so is refused with min_size",
        fix="See the limits in docs/staying-alive.md, or run without min_size.",
    )


class LastingCommunicator(Communicator):
    _lasting: LastingGroup

    def __init__(self, group: LastingGroup) -> None:
        self._lasting, self._job = group, group.job
        FAST_CALLS[self] = group.fast_calls

    @property
    def _session(self) -> Session:  # type: ignore[override]
        self._lasting.check_open()
        refuse("This call")

    @property
    def rank(self) -> int:
        return self._lasting.rank

    @property
    def size(self) -> int:
        return self._lasting.size

    @property
    def local_rank(self) -> int:
        hosts = [self._job.hosts[rank] for rank in self._lasting.ranks]
        return hosts[: self.rank].count(hosts[self.rank])

    @property
    def transport(self) -> str:
        return self._job.transport

    @property
    def alive(self) -> tuple[int, ...]:
        return self._lasting.alive

    @property
    def rejoined(self) -> bool:
        return self._job.rejoined

    @timed_as_blocked
    def barrier(self) -> None:
        operations.barrier(self._lasting)

    @timed_as_blocked
    def broadcast(self, x: Any, root: int = 0, *, out: Any = None) -> Any:
        return operations.broadcast(self._lasting, x, root, out)

    @timed_as_blocked
    def leave(self) -> None:
        if not (self._job.world.closed or self._job.forked):
            try:
                self._job.leave()
            finally:
                self._forget(self._job.world)

    def _choose_group(self, color: int | None, key: int) -> list[int]:
        return operations.choose_group(self._lasting, color, key)

    def _group(self, ranks: Sequence[int], tag: str) -> Communicator:
        return LastingCommunicator(self._lasting.child(ranks, tag))

    def _first_present_rank(self) -> int:
        return operations.first_present_rank(self._lasting)

    def _listen_to_flush_all(self, listener: FlushListener) -> Callable[[], None]:
        listeners = self._lasting.flush_all_listeners
        listeners.append(listener)
        return lambda: listeners.remove(listener)

    def _is_closed(self) -> bool:
        return self._lasting.closed

    def _check_not_forked(self) -> None:
        if self._job.forked:
            self._lasting.check_open()

    def _set_timeout(self, seconds: float) -> None:
        self._job.set_timeout(seconds)

    @timed_as_blocked
    def _close(self, failure: str) -> None:
        group, job = self._lasting, self._job
        if group.closed or job.forked:
            return
        try:
            if failure or group is job.world:
                job.close(failure)
            else:
                group.end()
        finally:
            self._forget(job.world if failure else group)
            if job.litter and job.membership.is_over_for_all():
                shutil.rmtree(job.litter.path, ignore_errors=True)

    def _counters(self) -> dict[str, int]:
        return self._job.pause().root.driver.counters()

    @staticmethod
    def _forget(group: LastingGroup) -> None:
        family = group.family()
        for each in family:
            each.close()
        for comm in list(FAST_CALLS):
            if comm and comm._lasting in family:
                del FAST_CALLS[comm]


class LastingWeakAllreduce(WeakAllreduce):
    _lasting: LastingAllreduce

    @timed
    def __call__(self, x: Any, out: Any = None) -> Any:
        return self._lasting.call(x, out)

    @timed
    def start(self, x: Any, out: Any = None) -> Request:
        return self._lasting.request(x, out)

    def buffer(self) -> Any:
        name = self._lasting
        name.check_usable()
        form = views.Kind("torch" if name.form.form == "torch" else "array", name.form.device)
        return form.wrap(name.ledger.empty(), name.signature.dtype)

    @property
    def clock(self) -> int:
        return self._lasting.clock

    @timed
    def catch_up(self) -> Any:
        return operations.catch_up([self._lasting])[0]

    @timed
    def flush(self) -> Any:
        return operations.flush_together([self._lasting])[0]

    def stats(self) -> Stats:
        return self._lasting.stats()

    def close(self) -> None:
        self._lasting.release()

    def _terms(self) -> tuple[str, Signature]:
        return repr(self._lasting.name), self._lasting.signature


def make_lasting(
    allreduce: WeakAllreduce, group: LastingGroup, name: str, signature: Signature, kind: views.Kind
) -> None:
    """The class changes, so that an ordinary allreduce's native call needs no branch."""
    if type(allreduce) is not WeakAllreduce:
        refuse("A subclass of WeakAllreduce")
    check_unclaimed(name, group.get(name))
    allreduce._lasting = claim(group, name, signature, kind)
    allreduce.__class__ = LastingWeakAllreduce


def catch_up_by_name(group: LastingGroup, name: str) -> Any:
    group.check_open()
    if not group.get(name):
        group.take_part()  # A replacement then knows every name that is in use.
    if not isinstance(found := group.get(name), LastingAllreduce):
        raise UsageError(
            f"This rank has no allreduce named {name!r}",
            code="E106",
            fix="Make it with WeakAllreduce first, so that its shape is known.",
        )
    return operations.catch_up([found])[0]


def flush_everything(comm: Communicator) -> dict[Communicator, dict[str, Any]]:
    assert comm._lasting
    comm._lasting.check_open()
    groups = comm._lasting.family()
    family = {each: each._lasting for each in list(FAST_CALLS) if each and each._lasting in groups}
    open_groups = [group for group in family.values() if group]
    return dict(zip(family, flush_all.flush_everything(open_groups), strict=True))


def claim(
    group: LastingGroup, name: str, signature: Signature, kind: views.Kind
) -> LastingAllreduce:
    if signature.delivery not in ("latest", "once"):
        refuse(f"delivery={signature.delivery!r}")
    found = group.open(name, signature, kind)
    if not isinstance(found, LastingAllreduce):
        raise UsageError(f"The name {name!r} belongs to a table", code="E102")
    check_unchanged(name, found.signature, signature)
    if not found.claimed:
        found.claim(kind)
    return found


def call_by_name(group: LastingGroup, x: Any, out: Any, name: str, terms: dict[str, Any]) -> Any:
    group.check_open()
    if isinstance(found := group.get(check_name(name)), LastingAllreduce) and found.claimed:
        shape, dtype, kind = found.signature.shape, found.signature.dtype, found.form
    else:
        array, dtype, kind = views.view(x)
        shape = array.shape
    signature = make_signature(shape, dtype, **terms)
    if out is not None:  # Checked now, so that a refused first call leaves the name unused.
        view_argument(out, "out", signature, repr(name))
    call = timed(claim(group, name, signature, kind).call)
    group.fast_calls[name] = "weak_allreduce", *terms.values(), call
    return call(x, out)
