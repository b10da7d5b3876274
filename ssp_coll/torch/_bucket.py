"""Parameters whose updates travel together, as one flat array. Autograd is off throughout."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle
from typing import Any, Literal

import torch

from ssp_coll._allreduce.request import Request
from ssp_coll._api.allreduce import WeakAllreduce, flush_several
from ssp_coll._api.communicator import Communicator
from ssp_coll._errors import UsageError
from ssp_coll._runtime.stats import Stats
from ssp_coll.torch._tensors import partition

_BUCKET_BYTES = 8 << 20
_BUCKETS_IN_TRANSIT = 2  # Each needs an array for its result.
_CHUNK = 1 << 16

# The dtype in which the update of a parameter is averaged. In 16 bits, one rank's share of a small
# update would often round to nothing.
UPDATE_DTYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
}


def bucket_contents(parameters: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    return partition(parameters, _BUCKET_BYTES, torch.float32.itemsize)


class Bucket:
    """Elements go in index order, whatever the layout.

    The parameters are the averages that have arrived, plus the lead: this rank's recent updates,
    which stand in for those of its peers that are still on their way.
    """

    def __init__(
        self,
        name: str,
        parameters: list[torch.Tensor],
        comm: Communicator,
        *,
        staleness: int | Literal["auto"],
        max_staleness: int,
        algorithm: str,
        compression: str | None,
        lead: bool,
    ) -> None:
        self.name = name
        self.parameters = parameters
        self._ranks = comm.size
        # Only the allreduce knows how many ranks lived when it added an update.
        op, self._divisor = ("mean", 1) if comm._lasting else ("sum", comm.size)
        self._forms = _forms(parameters)
        self._counts = [parameter.numel() for parameter in parameters]
        device, dtype = parameters[0].device, UPDATE_DTYPES[parameters[0].dtype]
        if compression and device.type == "cuda":
            raise UsageError(
                "compression is not supported for parameters on a GPU", fix="Pass compression=None."
            )
        self.compression = None if dtype.is_complex else compression
        count = sum(self._counts)
        self._flat = count, dtype, device
        self._before: torch.Tensor | None = None
        self._before_is_lent = False
        # What 16-bit parameters were too coarse to take. It is added to their next values.
        self._remainder = None
        if dtype != parameters[0].dtype:
            self._remainder = torch.zeros(count, dtype=dtype, device=device)
        self._lead = None
        if lead and staleness != 0 and comm.size > 1:
            # The lead is an estimate that is taken back as it was added, so 16 bits lose nothing.
            coarse = dtype if dtype.is_complex else torch.bfloat16
            self._lead = torch.zeros(count, dtype=coarse, device=device)
        self._levellings = 0
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            self.allreduce = WeakAllreduce(
                name,
                count,
                dtype,
                staleness=staleness,
                max_staleness=max_staleness,
                op=op,
                delivery="once",
                compression=self.compression,
                algorithm=algorithm,
                comm=comm,
                device=device.type,
            )

    def check_unchanged(self) -> None:
        if _forms(self.parameters) != self._forms:
            raise UsageError(
                "A parameter's device, dtype or shape has changed since its optimizer was wrapped",
                fix="Move and convert the model first, then make the WeakOptimizer.",
            )

    def remember(self, room: Room | None = None) -> torch.Tensor:
        """The values that the next update counts from. They are read now, unless they have been.

        So what the program writes before then, such as a checkpoint, is not taken for an update.
        They wait in `room`, or else in the memory that the update will be sent from.
        """
        if self._before is None:
            self._before = self._read(room.take(*self._flat) if room else self.allreduce.buffer())
            self._before_is_lent = not room
        return self._before

    def forget_values(self) -> None:
        self._before = None

    def forget_remainder(self) -> None:
        if self._remainder is not None:
            self._remainder.zero_()

    def start(self, room: Room) -> Request:
        """Takes the update and the lead out of the parameters, and begins to sum the update."""
        buffer = self.remember()
        self.forget_values()
        update = self._read(room.take(*self._flat)).sub_(buffer)
        if self._lead is not None:
            for lead, wide, values, own in _widened(self._lead, buffer, update):
                values.sub_(wide)
                lead.copy_(wide.add_(own, alpha=1 - 1 / self._ranks))
        self._write(buffer)
        sent = buffer.copy_(update) if self._before_is_lent else update
        return self.allreduce.start(sent, out=update)

    def finish(self, request: Request) -> None:
        average = request.wait().div_(self._divisor)
        if self._lead is not None:
            # Fading like this, the lead holds about as many updates as the peers are late.
            lag = self.allreduce.stats().last_staleness
            for _, lead, change in _widened(self._lead.mul_(lag / (lag + 1)), average):
                change.add_(lead)
        self._add(average)

    def settle(self, flushed: torch.Tensor) -> None:
        """Puts the last updates of a round in the place of the lead."""
        average = flushed.div_(self._divisor)
        if self._lead is not None:
            for _, lead, change in _widened(self._lead, average):
                change.sub_(lead)
            self._lead.zero_()
        self._add(average)

    def without_lead(self) -> torch.Tensor:
        values = self._read(self.allreduce.buffer())
        return values if self._lead is None else values.sub_(self._lead)

    def offer_values(self) -> Request:
        self._levellings += 1
        count, dtype, device = self._flat
        values = self._read(torch.empty(count, dtype=dtype, device=device))
        return self.allreduce.start(values, out=values)

    def take_values(self, values: torch.Tensor) -> None:
        torch._foreach_copy_(self.parameters, self._views(values))
        self.forget_remainder()

    def stats(self) -> Stats:
        """Levelling is part of a flush, and so counts as no call."""
        stats = self.allreduce.stats()
        histogram = Counter(stats.staleness_histogram) - Counter({0: self._levellings})
        return dataclasses.replace(
            stats, calls=stats.calls - self._levellings, staleness_histogram=dict(histogram)
        )

    def _read(self, flat: torch.Tensor) -> torch.Tensor:
        torch._foreach_copy_(self._views(flat), self.parameters)
        return flat

    def _write(self, values: torch.Tensor) -> None:
        """Sets the parameters to `values`, which is used up."""
        if self._remainder is not None:
            values += self._remainder
        torch._foreach_copy_(self.parameters, self._views(values))
        if self._remainder is not None:
            torch.sub(values, self._read(self._remainder), out=self._remainder)

    def _add(self, change: torch.Tensor) -> None:
        """Adds `change`, which is used up, to the parameters."""
        if self._remainder is None:
            torch._foreach_add_(self.parameters, self._views(change))
        else:
            torch._foreach_add_(self._views(change), self.parameters)
            self._write(change)

    def _views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        pieces = flat.split_with_sizes(self._counts)
        return [piece.view_as(p) for piece, p in zip(pieces, self.parameters, strict=True)]


class Room:
    """Host memory for one bucket at a time. Taken anew at each step, it would fragment the heap."""

    def __init__(self) -> None:
        self._bytes = torch.empty(_BUCKET_BYTES, dtype=torch.uint8, device="cpu")

    def take(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device.type != "cpu" or count * dtype.itemsize > len(self._bytes):
            return torch.empty(count, dtype=dtype, device=device)
        return self._bytes[: count * dtype.itemsize].view(dtype)


def make_rooms() -> list[Room]:
    """The last is spare. A room costs nothing until it is used."""
    return [Room() for _ in range(_BUCKETS_IN_TRANSIT + 1)]


def exchange(
    buckets: Sequence[Bucket],
    rooms: Sequence[Room],
    prepare: Callable[[Bucket], None] = lambda bucket: None,
) -> None:
    """Replaces each bucket's own update with the average that has arrived."""
    in_transit: deque[tuple[Bucket, Request]] = deque()
    for bucket, room in zip(buckets, cycle(rooms[:_BUCKETS_IN_TRANSIT])):
        prepare(bucket)
        if len(in_transit) == _BUCKETS_IN_TRANSIT:
            Bucket.finish(*in_transit.popleft())
        in_transit.append((bucket, bucket.start(room)))
    while in_transit:
        Bucket.finish(*in_transit.popleft())


def flush(buckets: Sequence[Bucket]) -> dict[str, torch.Tensor]:
    """The sum of the updates that each bucket has not been given yet, by its name."""
    results = flush_several([bucket.allreduce for bucket in buckets])
    return {bucket.name: result for bucket, result in zip(buckets, results, strict=True)}


def level(buckets: Sequence[Bucket], is_root: bool) -> None:
    """Gives every rank the root's bits, as the sum of a round to which only the root contributes.

    Unlike a broadcast, this moves all the buckets at once, through memory that they already have.
    """
    rounded = {}
    if is_root:
        requests = deque(bucket.offer_values() for bucket in buckets)
        for bucket in buckets:
            if bucket.compression:
                rounded[bucket.name] = requests.popleft().wait()
            else:
                bucket.take_values(requests.popleft().wait())
    flushed = flush(buckets)
    for bucket in buckets:
        if bucket.name in rounded:  # A rounded value and its remainder add up exactly.
            bucket.take_values(rounded.pop(bucket.name).add_(flushed[bucket.name]))
        elif not is_root:
            bucket.take_values(flushed[bucket.name])


def _widened(lead: torch.Tensor, *flats: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Chunks of the lead, of a copy in the dtype of `flats`, and of those.

    On the host, arithmetic between two dtypes would allocate such copies, and fragment the heap.
    """
    if lead.is_cuda:
        yield lead, lead, *flats
        return
    wide = flats[0].new_empty(min(_CHUNK, len(lead)))
    for own, *others in zip(*(flat.split(_CHUNK) for flat in (lead, *flats)), strict=True):
        yield own, wide[: len(own)].copy_(own), *others


def _forms(parameters: list[torch.Tensor]) -> list[tuple[Any, ...]]:
    return [(parameter.device, parameter.dtype, parameter.shape) for parameter in parameters]
