"""What a WeakOptimizer does with `min_size`, so that a replacement gets the others' parameters.

Parameters are their *origin* plus all the averages that have arrived. A living rank's origin does
not change as it trains, so it can be copied at any moment, and `catch_up` gives the averages.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence

import torch

from ssp_coll._api.allreduce import catch_up_together
from ssp_coll._api.communicator import Communicator
from ssp_coll._arrays.views import Array
from ssp_coll._elastic.allreduce import LastingAllreduce
from ssp_coll._elastic.legacy import Legacy
from ssp_coll._errors import PeerLostError
from ssp_coll.torch._bucket import Bucket
from ssp_coll.torch._tensors import copy_from


class Survival:
    def __init__(
        self,
        name: str,
        comm: Communicator,
        buckets: list[Bucket],
        others: Callable[[], list[torch.Tensor]],
    ) -> None:
        """`others` gives the tensors that no bucket has: frozen parameters, and buffers."""
        assert comm._lasting
        self._comm, self._buckets, self._others = comm, buckets, others
        self._origins: list[Array] = []
        self._inherited: list[torch.Tensor] = []
        self._steps_at_flush = 0
        self._owes_no_flush = False
        self.comes_late = comm._lasting.get(name) is not None or not comm._lasting.job.arrived
        """Whether the others make this optimizer without this rank, or have done so."""
        self.legacy = Legacy(comm._lasting, name, self._arrays)
        self.legacy.progress = [0, 0]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def note_parameters(self) -> None:
        """Takes in what the program has written to them, such as a checkpoint."""
        origins = [bucket.without_lead().cpu().numpy() for bucket in self._buckets]
        for origin, bucket in zip(origins, self._buckets, strict=True):
            with (allreduce := _lasting(bucket)).lock:
                if allreduce.ledger.total is not None:
                    origin -= allreduce.ledger.total
                if allreduce.ledger.owed is not None:
                    origin += allreduce.ledger.owed
        tensors = [[*bucket.parameters] for bucket in self._buckets] + [self._others()]
        forms = [[(tuple(tensor.shape), tensor.dtype) for tensor in part] for part in tensors]
        with self.legacy.lock:
            self._origins, self.legacy.layout = origins, zlib.crc32(repr(forms).encode())

    def join(self) -> int:
        """Levels a replacement, and returns the step that the job is at."""
        self.note_parameters()
        arrays = self.legacy.inherit([_lasting(bucket) for bucket in self._buckets])
        totals = catch_up_together([bucket.allreduce for bucket in self._buckets])
        self._origins, others = arrays[: len(totals)], arrays[len(totals) :]
        for total, origin in zip(totals, self._origins, strict=True):
            self._inherited.append(total + torch.from_numpy(origin).to(total.device))
        for tensor, data in zip(self._others(), others, strict=True):
            tensor.detach().copy_(torch.from_numpy(data).view(tensor.dtype).view(tensor.shape))
        # The others may be in mid-step, and wait in the later buckets.
        clock = max((bucket.allreduce.clock for bucket in self._buckets), default=0)
        for bucket, values in zip(self._buckets, self._inherited, strict=True):
            while bucket.allreduce.clock < clock:
                values += bucket.allreduce(torch.zeros_like(values))
            bucket.take_values(values)
        self.legacy.hold()
        steps, self._steps_at_flush = self.legacy.progress
        self._owes_no_flush = 0 < steps == self._steps_at_flush
        return steps

    def before_step(self, steps: int) -> None:
        """`steps` have been taken."""
        self._owes_no_flush = False
        self._undo_start_up()
        if steps == self._steps_at_flush:
            self.note_parameters()

    def count(self, steps: int) -> None:
        self.legacy.progress = [steps, self._steps_at_flush]

    def level(self, steps: int) -> None:
        """Not through the buckets' allreduces, whose totals must hold nothing but averages."""
        for bucket in self._buckets:
            self.copy_from_first(bucket.parameters)
            bucket.forget_remainder()
        self._steps_at_flush = steps
        self.count(steps)

    def end(self) -> None:
        self.legacy.release()
        self._origins = []

    def has_missed_flush(self) -> bool:
        """Whether this replacement has come to a flush that the others had already finished."""
        self._undo_start_up()
        missed, self._owes_no_flush = self._owes_no_flush, False
        return missed

    def copy_from_first(self, tensors: Sequence[torch.Tensor]) -> None:
        while True:
            try:
                return copy_from(self._comm._first_present_rank(), tensors, self._comm)
            except PeerLostError:
                self.legacy.job.check()  # Else only the root was lost.

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _undo_start_up(self) -> None:
        """A replacement runs the same program, which may have loaded an old checkpoint by now."""
        for bucket, values in zip(self._buckets, self._inherited, strict=False):
            bucket.take_values(values)
        self._inherited.clear()

    def _arrays(self) -> list[Array]:
        flats = (tensor.detach().cpu().contiguous().view(-1) for tensor in self._others())
        return [*self._origins, *(flat.view(torch.uint8).numpy() for flat in flats)]


def _lasting(bucket: Bucket) -> LastingAllreduce:
    assert isinstance(bucket.allreduce._lasting, LastingAllreduce)
    return bucket.allreduce._lasting
