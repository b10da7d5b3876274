"""An exchange between peers. Before its data can move, ranks post what they will send to whom.

A rank that flushes before it has called posts that it is absent. The others then go on without it
until the flush, and all post again in the next round.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ssp_coll import _engine
from ssp_coll._allreduce.compound import CompoundState, PartState
from ssp_coll._allreduce.fast_call import FastCall
from ssp_coll._allreduce.request import Request
from ssp_coll._allreduce.signature import native_spec
from ssp_coll._arrays import views
from ssp_coll._arrays.devices import HOST
from ssp_coll._arrays.dtypes import check_dtype, storage_dtype
from ssp_coll._arrays.views import Kind, View
from ssp_coll._common.checks import check_integer
from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import MismatchError, SspError, UsageError
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.observer import timed
from ssp_coll._runtime.stats import Stats
from ssp_coll._runtime.waiting import wait

if TYPE_CHECKING:
    from ssp_coll._plans import Segment

_ABSENT = "null"


class _Block(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * storage_dtype(self.dtype).itemsize


_Directory = dict[int, dict[int, _Block]]
"""What each rank that is present sends to each of its peers that is."""


def view_blocks(x: Any, size: int) -> dict[int, View]:
    if not isinstance(x, Mapping):
        raise UsageError(
            f"x must be a dict from ranks to arrays, not a {type(x).__name__}",
            fix="Pass {peer: array}, with an entry for each peer.",
        )
    blocks = {
        check_integer("each peer", peer, 0, size - 1): views.view(block, f"x[{peer}]")
        for peer, block in x.items()
    }
    for block in blocks.values():
        check_dtype(block.dtype)
    return blocks


class ExchangeState(CompoundState):
    call = "weak_exchange"
    _sends: dict[int, _Block] | None = None
    """As the first call has fixed them."""
    _fast_call: FastCall | None = None
    _all_present = False
    _topic = ""
    """Where this rank has a post that a peer may still need."""

    def fit_blocks(self, blocks: dict[int, View]) -> None:
        """Gives Python numbers their block's dtype, and refuses any other change of the blocks."""
        for peer, first in (self._sends or {}).items():
            block = blocks.get(peer)
            number = block.array.item() if block and block.kind.form == "number" else None
            if number is not None and views.fits(number, first.dtype):
                blocks[peer] = views.view_number(number, first.dtype)
        sends = {
            peer: _Block(tuple(block.array.shape), block.dtype) for peer, block in blocks.items()
        }
        if self._sends is None:
            self._sends = sends
        if sends.keys() != self._sends.keys():
            raise UsageError(
                f"{self.label} was first used with the peers {sorted(self._sends)}, not "
                f"{sorted(sends)}",
                code="E102",
            )
        for peer, (shape, dtype) in self._sends.items():
            if sends[peer] != (shape, dtype):
                raise UsageError(
                    f"x[{peer}] has shape {sends[peer].shape} and dtype {sends[peer].dtype}, but "
                    f"{self.label} was first used with shape {shape} and dtype {dtype} for it",
                    code="E102",
                )

    @timed
    def connect(self, blocks: dict[int, View], kind: Kind) -> FastCall:
        """What makes the calls. The first time, it waits until every rank has posted."""
        self.check_usable()
        self.fit_blocks(blocks)
        if self._fast_call:
            return self._fast_call
        with self.session.names.lock:
            if self._topic:
                raise self._still_busy()
            number = self._post(json.dumps(self._sends))
        try:
            wait(self.session, posts := _Posts(self, self._topic))
            directory = self._read(posts.heard)
            with self.session.names.lock:
                self.check_usable()
                self.parts = [_Blocks(self, number, kind, directory)]
            self._fast_call = FastCall(self.parts[0])
            if self.session.driver.ended():  # A post takes the part's offer along, to every rank.
                self._post(json.dumps(self._sends))
        except BaseException as error:
            self.poison(error)
            raise
        return self._fast_call

    def _post(self, text: str) -> int:
        """Returns the number of the part that the post is about."""
        number = self.channel.round()
        self._topic = self.key_of_part(number)
        self.session.driver.post(self._topic, text)
        return number

    def withdraw_post(self) -> None:
        if self._topic:
            self.session.driver.post(self._topic, "")
            self._topic = ""

    def _read(self, posts: dict[int, str]) -> _Directory:
        named = {
            rank: {int(peer): _Block(tuple(shape), dtype) for peer, (shape, dtype) in sends.items()}
            for rank, text in posts.items()
            if (sends := json.loads(text)) is not None
        }
        named[self.session.rank] = self._sends or {}
        self._all_present = _ABSENT not in posts.values()
        for rank, sends in sorted(named.items()):
            for peer in sorted(sends.keys() & named.keys()):
                if rank not in named[peer]:
                    raise self._one_sided(self.session.numbers[rank], self.session.numbers[peer])
        return {
            rank: {peer: block for peer, block in sends.items() if peer in named}
            for rank, sends in named.items()
        }

    def _one_sided(self, rank: int, peer: int) -> SspError:
        message = f"In {self.label}, rank {rank} names rank {peer} as a peer, but rank {peer} "
        message += f"does not name rank {rank}"
        fix = "Peers name each other. Send an empty array where there is nothing to send."
        return self.session.fatal(MismatchError(message, ranks=sorted([rank, peer]), fix=fix))

    def join_as_ended_rank(self, key: str) -> None:
        """Opens what a peer offers under `key`, if that is a part of this name."""
        number, _, whole = key.partition(".")
        if whole == self.key:
            self._stay_away_from(int(number))

    def _stay_away_from(self, number: int) -> None:
        """A part runs only once every rank has opened it."""
        _Blocks(self, number, views.NUMPY, {self.session.rank: {}}).release()

    def check_idle(self) -> None:
        super().check_idle()
        if self.parts:
            self.parts[0].check_idle()
        elif self._topic:
            raise self._still_busy()

    def _flush_parts(self) -> Callable[[], Any]:
        if self.parts:
            return partial(self._end_round, self.parts[0].start_flush())
        self._stay_away_from(self._post(_ABSENT))
        return partial(self._end_round, None)

    def _end_round(self, request: Request | None) -> Any:
        result = request.wait() if request else {}
        self.withdraw_post()
        if not self._all_present:
            self.session.names.fast_calls.pop(self.name, None)
            self._fast_call = None
            self._release_parts()
        return result


class _Posts(Condition):
    """Reached when every other rank has said what it will send, or has ended."""

    def __init__(self, state: ExchangeState, topic: str) -> None:
        super().__init__(f"the first call of {state.label}", [state])
        self.heard: dict[int, str] = {}
        self._state, self._topic = state, topic
        self._silent = state.session.peers

    def awaited_ranks(self) -> set[int]:
        return self._state.session.in_job(self._silent)

    def reached(self) -> bool:
        state, session = self._state, self._state.session
        state.check_usable()
        # Read first, since a rank's post arrives before its release and its end.
        ended = session.driver.ended()
        released = {
            peer
            for peer in self._silent
            if session.driver.answer(state.key, _engine.FOREVER, peer).kind
            is _engine.AnswerKind.release
        }
        self.heard = session.driver.posts(self._topic)
        self._silent = session.peers - self.heard.keys() - ended
        if absent := session.numbers_of(released & self._silent):
            message = f"{list_ranks(absent).capitalize()} released {state.label} without calling "
            message += f"it, and rank {session.number} waits on that call"
            raise session.fatal(MismatchError(message, code="E112", ranks=absent))
        return not self._silent


class _Blocks(PartState):
    """The engine reads and writes each block in an array of its own, as bytes."""

    whole: ExchangeState

    def __init__(self, whole: ExchangeState, number: int, kind: Kind, directory: _Directory):
        from ssp_coll._plans.pairs import in_order

        rank = whole.session.rank
        self._directory = directory
        self._sent = {peer: directory[rank][peer] for peer in in_order(rank, directory[rank])}
        self._received = {peer: directory[peer][rank] for peer in self._sent}
        self._kinds = dict.fromkeys(self._sent, kind)
        super().__init__(whole, number, kind)
        self.sources = list(self._sent)
        self.channel.fast.expect_blocks(
            *(
                [(peer, storage_dtype(dtype), shape) for peer, (shape, dtype) in blocks.items()]
                for blocks in (self._sent, self._received)
            )
        )

    def _program(self) -> list[Segment]:
        from ssp_coll._plans.pairs import exchange

        rank = self.session.rank
        sizes = {
            sender: {peer: block.nbytes for peer, block in self._directory[sender].items()}
            for sender in {rank, *self._sent}
        }
        return exchange(rank, sizes)

    def _spec(self) -> _engine.Spec:
        spec = native_spec("uint8", "sum", self.signature.staleness, "latest")
        spec.pairwise = True
        blocks = {block for sends in self._directory.values() for block in sends.values()}
        spec.largest_block = max((block.nbytes for block in blocks), default=0)
        return spec

    def start(self, x: Any, out: Any, *, blocking: bool = False) -> Request:
        self.check_usable()
        blocks = view_blocks(x, self.session.size)
        self.whole.fit_blocks(blocks)
        kinds = {peer: blocks[peer].kind for peer in self._sent}
        device = self._device = next(iter(kinds.values()), self.kind).own_view_of(self._device)
        sources = [device.plain(blocks[peer].array) for peer in self._sent]
        table, finish = self._prepare_table(sources, kinds)
        if self.session.observer:
            self.session.observer.before_call(self.name)
        is_simple = (
            self.channel.fast.dtype is not None
            and len(blocks) == len(self._sent)
            and all(type(block) is np.ndarray for block in x.values())
            and all(b.dtype != "bfloat16" for b in (*self._sent.values(), *self._received.values()))
        )
        request = self._begin(self.channel.begin, table, table, finish, blocking)
        self._kinds, self.channel.fast.type = kinds, dict if is_simple else None
        return request

    def start_flush(self, *, in_flush_all: bool = False) -> Request:
        table, finish = self._prepare_table([], self._kinds)
        return self._begin(self.channel.begin_flush, table, finish, False)

    def _prepare_table(
        self, sources: list[Any], kinds: dict[int, Kind]
    ) -> tuple[int, Callable[[], Any]]:
        """The address of the engine's table, and what keeps it valid and gives the result."""
        device = self._device
        targets = {
            peer: device.empty(shape, storage_dtype(dtype))
            for peer, (shape, dtype) in self._received.items()
        }
        addresses = [device.address(source) for source in sources] or [0] * len(targets)
        table = np.array([*addresses, *map(device.address, targets.values())], np.uintp)
        device.finish()

        def finish(_kept: object = (table, sources)) -> dict[int, Any]:
            self.whole.withdraw_post()  # The part runs, so every rank has read it.
            return {
                peer: kinds[peer].wrap(targets[peer], self._received[peer].dtype)
                for peer, clock in self._clocks().items()
                if clock
            }

        return HOST.address(table), finish

    def _clocks(self) -> dict[int, int]:
        """The received segments follow the sent ones, of which the last may be to this rank."""
        clocks, count = self.channel.source_clocks(), len(self._sent)
        return {
            peer: clocks[index if peer == self.session.rank else count + index]
            for index, peer in enumerate(self._sent)
        }

    def stats(self) -> Stats:
        return replace(super().stats(), clocks=self._clocks())
