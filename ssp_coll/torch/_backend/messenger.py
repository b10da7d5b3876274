"""Messages between two ranks, matched by source and tag in the order of their sending."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from ssp_coll._allreduce.request import Request
from ssp_coll._allreduce.signature import make_signature
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._api.communicator import Communicator
from ssp_coll._arrays import views
from ssp_coll._common.clock import AwakeClock
from ssp_coll._errors import CollectiveTimeout, MismatchError, SspError
from ssp_coll.torch._backend.staging import Staging, as_bytes
from ssp_coll.torch._backend.work import JobQueue, TorchWork

_POLL_SECONDS = 1e-3  # A receive from any rank cannot block on one.
_SENT, _HEARD, _TAG, _BYTES = range(4)


class _Envelopes(AllreduceState):
    def __init__(self, pair: Communicator, comm: Communicator, peer: int) -> None:
        """`peer` is the other rank's number in `comm`."""
        self._outer, self._peer = comm._session, peer
        session, signature = pair._session, make_signature(4, "int64", "sum", 0, "once", "auto")
        with session.names.lock:
            super().__init__(session, "send/recv envelope", signature, views.NUMPY, builtin=True)

    def check_handshake(self) -> bool:
        """A peer that has ended without making the pair does not end in it."""
        gone = self._peer in self._outer.driver.ended()
        if not (met := super().check_handshake()) and gone:
            raise self.peer_ended()
        return met

    def peer_ended(self) -> SspError:
        number = self._outer.numbers[self._peer]
        message = f"Rank {number} ended before it matched a send or a receive of this rank's"
        return MismatchError(message, code="E112", ranks=[number], fix="Match every message.")

    def _warn_unwaited(self, stacklevel: int) -> None:
        """A receive from any rank leaves a call open with each rank that did not send."""


class _OneWay:
    """One direction between two ranks. An envelope, which both sum, precedes each message."""

    def __init__(self, comm: Communicator, source: int, target: int) -> None:
        self.jobs = JobQueue()
        self.error: Exception | None = None
        self._pair = comm._group([source, target], "messages")
        self._envelopes = _Envelopes(self._pair, comm, source + target - comm.rank)
        self._next: Request | None = None

    def send(self, data: torch.Tensor, tag: int) -> None:
        envelope = np.array([1, 0, tag, len(data)], np.int64)
        if not self._envelopes.start(envelope, None).wait()[_HEARD]:
            raise self._envelopes.peer_ended()
        self._pair.broadcast(data, out=data)

    def listen(self, *, block: bool) -> tuple[int, int] | None:
        """The tag and size of the next message, which must then be read."""
        self._next = self._next or self._envelopes.start(np.array([0, 1, 0, 0], np.int64), None)
        if not block and not self._next.test():
            return None
        envelope, self._next = self._next.wait(), None
        if not envelope[_SENT]:
            raise self._envelopes.peer_ended()
        return int(envelope[_TAG]), int(envelope[_BYTES])

    def read(self, data: torch.Tensor) -> None:
        self._pair.broadcast(None, out=data)


@dataclass(eq=False)
class _EarlyMessage:
    source: int
    tag: int
    data: torch.Tensor


@dataclass(eq=False)
class _Receive:
    source: int | None
    tag: int
    space: torch.Tensor
    staging: Staging
    work: TorchWork
    age: AwakeClock = field(default_factory=AwakeClock)

    def takes(self, source: int, tag: int) -> bool:
        return self.source in (None, source) and self.tag == tag

    def fill(self, source: int, size: int, read: Callable[[torch.Tensor], object]) -> None:
        def action() -> None:
            if size > len(self.space):
                read(torch.empty(size, dtype=torch.uint8, device="cpu"))  # The link stays in step.
                raise MismatchError(
                    f"Rank {source} of this process group sent {size} bytes with tag {self.tag}, "
                    f"but the tensor to receive them has {len(self.space)}",
                    fix="Receive into a tensor of the size that was sent.",
                )
            read(self.space[:size])
            self.staging.finish()

        self.work.source = source
        self.work.settle(action)

    def fill_from(self, message: _EarlyMessage) -> None:
        self.fill(message.source, len(message.data), lambda space: space.copy_(message.data))


class Messenger:
    """A link is read only while a receive could match its next message."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._rank = comm, comm.rank
        self._peers = [rank for rank in range(comm.size) if rank != comm.rank]
        self._lock = threading.RLock()
        self._links: dict[tuple[int, int], _OneWay] = {}
        self._posted: list[_Receive] = []
        self._early: list[_EarlyMessage] = []
        """What lay before an awaited message on its link."""

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> TorchWork:
        data, work = as_bytes(Staging().read(tensor)), TorchWork([tensor])
        link = self._link(self._rank, peer)
        link.jobs.submit(partial(work.settle, partial(link.send, data, tag)))
        return work

    def receive(self, tensor: torch.Tensor, peer: int | None, tag: int) -> TorchWork:
        staging = Staging()
        space = as_bytes(staging.write(tensor))
        receive = _Receive(peer, tag, space, staging, TorchWork([tensor]))
        links = {p: self._link(p, self._rank) for p in (self._peers if peer is None else [peer])}
        with self._lock:
            message = next((m for m in self._early if receive.takes(m.source, m.tag)), None)
            if message:
                self._early.remove(message)
            else:
                self._posted.append(receive)
        if message:
            receive.fill_from(message)
        else:
            for source, link in links.items():
                link.jobs.submit(partial(self._read_while_awaited, source, link))
        return receive.work

    def drain(self) -> None:
        for link in list(self._links.values()):
            link.jobs.drain()

    def _link(self, source: int, target: int) -> _OneWay:
        with self._lock:
            if (source, target) not in self._links:
                self._links[source, target] = _OneWay(self._comm, source, target)
            return self._links[source, target]

    def _read_while_awaited(self, source: int, link: _OneWay) -> None:
        while True:
            with self._lock:
                sources = {receive.source for receive in self._posted} & {None, source}
            if not sources:
                return
            if link.error:
                return self._give_up_on(source, link.error)
            try:
                if envelope := link.listen(block=source in sources):
                    self._deliver(source, link, *envelope)
                else:
                    self._expire()
                    time.sleep(_POLL_SECONDS)
            except Exception as error:
                link.error = error

    def _deliver(self, source: int, link: _OneWay, tag: int, size: int) -> None:
        if receive := self._match(source, tag):
            return receive.fill(source, size, link.read)
        message = _EarlyMessage(source, tag, torch.empty(size, dtype=torch.uint8, device="cpu"))
        link.read(message.data)
        with self._lock:
            if not (receive := self._match(source, tag)):
                return self._early.append(message)
        receive.fill_from(message)

    def _match(self, source: int, tag: int) -> _Receive | None:
        with self._lock:
            if receive := next((r for r in self._posted if r.takes(source, tag)), None):
                self._posted.remove(receive)
        return receive

    def _give_up_on(self, source: int, error: Exception) -> None:
        with self._lock:
            links = [self._links.get((peer, self._rank)) for peer in self._peers]
        none_left = all(link and link.error for link in links)
        self._fail(lambda r: r.source == source or (r.source is None and none_left), error)

    def _expire(self) -> None:
        timeout = self._comm._session.timeout
        error = CollectiveTimeout(f"No rank sent the awaited message within {timeout:g} s")
        self._fail(lambda receive: receive.source is None and receive.age.now() > timeout, error)

    def _fail(self, is_lost: Callable[[_Receive], bool], error: Exception) -> None:
        with self._lock:
            lost = list(filter(is_lost, self._posted))
            self._posted = [receive for receive in self._posted if receive not in lost]
        for receive in lost:
            receive.work.fail(error)
