"""The two collectives whose array has a row for each rank: allgather and reduce-scatter."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from ssp_coll._allreduce.signature import Signature
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._errors import UsageError
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.stats import Stats

if TYPE_CHECKING:
    from ssp_coll._plans import Segment


class _RowState(AllreduceState):
    def _choose_algorithm(self, session: Session, signature: Signature, nbytes: int) -> str:
        from ssp_coll._plans import rows

        return rows.choose_trees(session.rank_map, shared_memory="shm" in session.transport)


class AllgatherState(_RowState):
    call = "weak_allgather"

    @classmethod
    def result_signature(cls, signature: Signature, size: int) -> Signature:
        return signature._replace(shape=(size, *signature.shape))

    def _program(self) -> list[Segment]:
        from ssp_coll._plans import rows

        row = math.prod(self.signature.shape)
        return rows.allgather(self.algorithm, self.session.rank, self.session.size, row)

    def _in_place_offset(self) -> int:
        return self.session.rank * math.prod(self.signature.shape) * self._storage.itemsize

    def stats(self) -> Stats:
        return replace(super().stats(), clocks=dict(enumerate(self.channel.source_clocks())))


class ReduceScatterState(_RowState):
    call = "reduce_scatter"

    @classmethod
    def result_signature(cls, signature: Signature, size: int) -> Signature:
        if signature.shape[:1] != (size,):
            raise UsageError(
                f"x has shape {signature.shape}, but needs one row for each of the {size} ranks",
                fix="Pass x.reshape(comm.size, -1), padded if the ranks' shares differ.",
            )
        return signature._replace(shape=signature.shape[1:])

    def _program(self) -> list[Segment]:
        from ssp_coll._plans import rows

        row = math.prod(self._result.shape)
        return rows.reduce_scatter(self.algorithm, self.session.rank, self.session.size, row)

    def _in_place_offset(self) -> int:
        return -self.session.rank * math.prod(self._result.shape) * self._storage.itemsize
