"""Blocking collectives on flat host tensors of any size, through a bounded set of names."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch

from ssp_coll._allreduce.builtins import builtin_state
from ssp_coll._allreduce.fast_call import FastCall
from ssp_coll._api.allreduce import weak_allreduce
from ssp_coll._api.communicator import Communicator
from ssp_coll._api.solvers import reduce_scatter, weak_allgather
from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import MismatchError
from ssp_coll.torch._backend.staging import as_bytes

_PIECE_BYTES = 2 << 20
_LEAST_PIECE = 16  # elements


class Collectives:
    """One thread at a time may use it."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._roll_call = FastCall(builtin_state(comm._session, "torch.distributed call", 2))
        self._pairs: dict[int, Communicator] = {}

    def agree_on(self, call: str) -> None:
        """A barrier that raises on every rank, unless all have come with the same `call`.

        Calls of different sizes may take the same names, so the engine would not notice.
        """
        comm, digest = self._comm, _digest(call)
        present, digests = self._roll_call(np.array([1, digest], np.int64)).tolist()
        if present < comm.size:
            ended = comm._session.numbers_of(comm._session.driver.ended())
            who = list_ranks(ended).capitalize() if ended else "A rank"
            fix = "Make the same calls on every rank of the group."
            raise MismatchError(
                f"{who} ended without calling {call}", code="E112", ranks=ended, fix=fix
            )
        if digests != digest * comm.size:
            ranks_by_call: dict[str, list[int]] = {}
            for rank, number in enumerate(comm._session.numbers):
                text = comm.broadcast(np.frombuffer(call.encode(), np.uint8), rank)
                ranks_by_call.setdefault(text.tobytes().decode(), []).append(number)
            calls = (f"{each} on {list_ranks(ranks)}" for each, ranks in ranks_by_call.items())
            raise MismatchError(
                f"Ranks make different calls: {'; '.join(calls)}",
                ranks=[ranks[0] for ranks in ranks_by_call.values()],
                fix="Make a group's calls in the same order, with like tensors, on all ranks.",
            )

    def reduce(self, flat: torch.Tensor, op: str) -> None:
        """In place, on every rank."""
        fold = engine_op(op, flat.dtype)
        for piece, room in _pieces(len(flat), _PIECE_BYTES // flat.itemsize):
            part = flat[piece]
            padded, name = _padded(part, room), f"all_reduce {fold} of {room} {flat.dtype}"
            weak_allreduce(padded, name, op=fold, out=padded, comm=self._comm)
            if padded is not part:
                part.copy_(padded[: len(part)])
        if fold != op:
            flat.div_(self._comm.size, rounding_mode="trunc")

    def sum_sparse(self, own: torch.Tensor, out: torch.Tensor) -> None:
        """`own` is coalesced. Only the entries that ranks have travel."""
        counts = torch.zeros(self._comm.size, dtype=torch.int64, device="cpu")
        counts[self._comm.rank] = own._nnz()
        self.reduce(counts, "sum")

        def join(rows: torch.Tensor) -> torch.Tensor:
            joined = rows.new_empty(int(counts.sum()), *rows.shape[1:])
            blocks = [block.flatten() for block in joined.split(counts.tolist())]
            self.all_gather(rows.contiguous().flatten(), blocks)
            return joined

        with torch.inference_mode(out.is_inference()), torch.no_grad():
            indices, values = join(own.indices().T).T, join(own.values())
            total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
            out.copy_(total.coalesce())

    def reduce_scatter(self, blocks: Sequence[torch.Tensor], out: torch.Tensor, op: str) -> None:
        fold = engine_op(op, out.dtype)
        for piece, room in self._row_pieces(blocks):
            rows = torch.stack([_padded(block[piece], room) for block in blocks])
            name = f"reduce_scatter {fold} of {room} {out.dtype}"
            part = out[piece]
            part.copy_(reduce_scatter(rows, name, op=fold, comm=self._comm)[: len(part)])
        if fold != op:
            out.div_(self._comm.size, rounding_mode="trunc")

    def broadcast(self, flat: torch.Tensor, root: int) -> None:
        data = as_bytes(flat).numpy()
        self._comm.broadcast(data, root, out=data)

    def all_gather(self, flat: torch.Tensor, blocks: Sequence[torch.Tensor]) -> None:
        own, blocks = as_bytes(flat), [as_bytes(block) for block in blocks]
        targets = [block.numpy() for block in blocks]
        for piece, room in self._row_pieces(blocks):
            row = _padded(own[piece], room).numpy()
            rows = weak_allgather(row, f"all_gather of {room} B", comm=self._comm)
            for target, row in zip(targets, rows, strict=True):
                part = target[piece]
                part[:] = row[: len(part)]

    def exchange(self, sent: dict[int, torch.Tensor], received: dict[int, torch.Tensor]) -> None:
        """Both are by rank. In each round the ranks meet in pairs, so none waits in a cycle."""
        rank, size = self._comm.rank, self._comm.size
        misfits = []
        for peer in ((turn - rank) % size for turn in range(size)):
            for sender in sorted({rank, peer}):
                if sender == rank and peer in sent and peer != rank:
                    data = as_bytes(sent[peer]).numpy()
                    self._pair(peer).broadcast(data, int(rank > peer), out=data)
                elif sender == peer and peer in received:
                    try:
                        self._take(peer, received[peer], sent)
                    except MismatchError as error:  # The other ranks still get theirs.
                        misfits.append(error)
        if misfits:
            raise misfits[0]

    def _take(self, peer: int, block: torch.Tensor, sent: dict[int, torch.Tensor]) -> None:
        if peer == self._comm.rank:
            block.copy_(sent[peer])
        else:
            self._pair(peer).broadcast(None, int(peer > self._comm.rank), out=as_bytes(block))

    def _pair(self, peer: int) -> Communicator:
        if peer not in self._pairs:
            self._pairs[peer] = self._comm._group(sorted([self._comm.rank, peer]), "blocks")
        return self._pairs[peer]

    def _row_pieces(self, blocks: Sequence[torch.Tensor]) -> Iterator[tuple[slice, int]]:
        """Shorter blocks are padded to the longest."""
        most = _PIECE_BYTES // _power_of_two(len(blocks)) // blocks[0].itemsize
        return _pieces(max(map(len, blocks)), max(most, _LEAST_PIECE))


def engine_op(op: str, dtype: torch.dtype) -> str:
    """The mean of integers is their sum, divided afterwards."""
    is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    return "sum" if op == "mean" and is_integer else op


def _pieces(total: int, most: int) -> Iterator[tuple[slice, int]]:
    """Each piece, and the power of two that has room for it."""
    for start in range(0, total, most):
        count = min(most, total - start)
        yield slice(start, start + count), max(_LEAST_PIECE, _power_of_two(count))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _padded(part: torch.Tensor, room: int) -> torch.Tensor:
    if len(part) == room:
        return part
    padded = part.new_zeros(room)
    padded[: len(part)] = part
    return padded


@lru_cache(maxsize=1024)
def _digest(call: str) -> int:
    """Small enough for the sum over a million ranks."""
    return int.from_bytes(hashlib.blake2b(call.encode(), digest_size=5).digest(), "little")
