"""The process group: it checks a call of `torch.distributed`, and puts it in line."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from ssp_coll._allreduce.signature import make_signature
from ssp_coll._api.communicator import Communicator
from ssp_coll._common.checks import check_integer
from ssp_coll._errors import MismatchError, SspError, UsageError
from ssp_coll.torch._backend.collectives import Collectives, engine_op
from ssp_coll.torch._backend.messenger import Messenger
from ssp_coll.torch._backend.staging import Staging
from ssp_coll.torch._backend.work import JobQueue, TorchWork

NAME = "ssp"

Tensors = Sequence[torch.Tensor]

_OPS = {
    "SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "band",
    "BOR": "bor",
    "BXOR": "bxor",
}


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """The methods have the names and arguments by which PyTorch calls them."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm.rank, comm.size)
        self._comm = comm
        self._collectives = Collectives(comm)
        self._messenger = Messenger(comm)
        self._jobs = JobQueue()
        self._broken: SspError | None = None
        self._name = self._description = ""

    def barrier(self, opts: Any = None) -> TorchWork:
        return self._submit("barrier()", opts, Staging(), [])

    def broadcast(self, tensors: Tensors, opts: Any) -> TorchWork:
        staging, root = Staging(), self._root(opts)
        flat = (staging.read if root == self._comm.rank else staging.write)(_only(tensors))
        staging.outputs = list(tensors)
        call = f"broadcast({_describe([flat])}, src={root})"
        return self._submit(call, opts, staging, [partial(self._collectives.broadcast, flat, root)])

    def allreduce(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        if _only(tensors).is_sparse:
            return self._allreduce_sparse(tensors[0], opts)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        staging = Staging()
        flats = [staging.write(tensor) for tensor in tensors]
        steps = [partial(self._collectives.reduce, flat, _op(opts, flat)) for flat in flats]
        call = f"all_reduce({_describe(flats)}, {_op_name(opts)})"
        return self._submit(call, opts, staging, steps)

    def reduce(self, tensors: Tensors, opts: Any) -> TorchWork:
        staging, root = Staging(), self._root(opts)
        tensor = _only(tensors)
        flat = staging.write(tensor) if root == self._comm.rank else staging.read(tensor).clone()
        staging.outputs = [tensor]
        call = f"reduce({_describe([flat])}, {_op_name(opts)}, dst={root})"
        step = partial(self._collectives.reduce, flat, _op(opts, flat))
        return self._submit(call, opts, staging, [step])

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> TorchWork:
        staging = Staging()
        blocks = [[staging.write(tensor) for tensor in each] for each in outputs]
        return self._all_gather(blocks, inputs, opts, staging)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> TorchWork:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        staging = Staging()
        blocks = [self._split(staging.write(output)) for output in outputs]
        return self._all_gather(blocks, inputs, opts, staging)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> TorchWork:
        staging = Staging()
        blocks = [[staging.read(tensor) for tensor in each] for each in inputs]
        return self._reduce_scatter(outputs, blocks, opts, staging)

    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> TorchWork:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        staging = Staging()
        blocks = [self._split(staging.read(tensor)) for tensor in inputs]
        return self._reduce_scatter(outputs, blocks, opts, staging)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> TorchWork:
        staging, root = Staging(), self._root(opts)
        flat, blocks = staging.read(_only(inputs)), []
        if root == self._comm.rank:
            blocks = self._check_blocks([staging.write(each) for each in _only(outputs)], flat)
        step = partial(self._collectives.exchange, {root: flat}, dict(enumerate(blocks)))
        return self._submit(f"gather({flat.dtype}, dst={root})", opts, staging, [step])

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> TorchWork:
        staging, root = Staging(), self._root(opts)
        flat, blocks = staging.write(_only(outputs)), []
        if root == self._comm.rank:
            blocks = self._check_blocks([staging.read(each) for each in _only(inputs)], flat)
        step = partial(self._collectives.exchange, dict(enumerate(blocks)), {root: flat})
        return self._submit(f"scatter({flat.dtype}, src={root})", opts, staging, [step])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> TorchWork:
        staging = Staging()
        sent, received = list(map(staging.read, inputs)), list(map(staging.write, outputs))
        return self._all_to_all(sent, received, opts, staging)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> TorchWork:
        staging = Staging()
        sent = self._split_rows(staging.read(tensor), tensor.shape, input_rows)
        received = self._split_rows(staging.write(output), output.shape, output_rows)
        return self._all_to_all(sent, received, opts, staging)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> TorchWork:
        return self._messenger.send(_only(tensors), self._peer(peer), _tag(tag))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> TorchWork:
        return self._messenger.receive(_only(tensors), self._peer(peer), _tag(tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> TorchWork:
        if self._comm.size == 1:
            raise UsageError("A group of one rank has nobody to receive from")
        return self._messenger.receive(_only(tensors), None, _tag(tag))

    def shutdown(self) -> None:
        """Finishes the calls that have begun, and ends this rank's part without waiting."""
        self._jobs.drain()
        self._messenger.drain()
        self._comm.close()

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _submit(
        self, call: str, opts: Any, staging: Staging, steps: Sequence[Callable[[], None]]
    ) -> TorchWork:
        """`call` says what must be alike on all ranks."""
        self._comm._session.check_open()

        def run() -> None:
            if self._broken:
                raise self._broken.with_traceback(None)
            try:
                self._collectives.agree_on(call)
                for step in steps:
                    step()
            except MismatchError:  # The ranks are still in step.
                raise
            except BaseException as error:
                why = f"An earlier {call} was interrupted by {type(error).__name__}"
                self._broken = error if isinstance(error, SspError) else SspError(why, code="E109")
                raise
            staging.finish()

        work = TorchWork(staging.outputs)
        self._jobs.submit(partial(work.settle, run), blocking=not getattr(opts, "asyncOp", True))
        return work

    def _allreduce_sparse(self, tensor: torch.Tensor, opts: Any) -> TorchWork:
        if _op_name(opts) != "SUM":
            raise UsageError(f"Sparse tensors take ReduceOp.SUM, not {_op_name(opts)}")
        staging, own = Staging(), tensor.detach().coalesce().cpu()
        staging.outputs = [tensor]
        call = f"all_reduce(sparse {tuple(own.shape)} of {own.dtype} by {own.sparse_dim()} indices)"
        step = partial(self._collectives.sum_sparse, own, tensor)
        return self._submit(call, opts, staging, [step])

    def _all_gather(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any, staging: Staging
    ) -> TorchWork:
        steps = []
        for blocks, flat in zip(outputs, map(staging.read, inputs), strict=True):
            blocks = self._check_blocks(blocks, flat)
            steps.append(partial(self._collectives.all_gather, flat, blocks))
        call = f"all_gather({', '.join(map(_describe_blocks, outputs))})"
        return self._submit(call, opts, staging, steps)

    def _reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any, staging: Staging
    ) -> TorchWork:
        steps = []
        for flat, blocks in zip(map(staging.write, outputs), inputs, strict=True):
            blocks = self._check_blocks(blocks, flat)
            steps.append(partial(self._collectives.reduce_scatter, blocks, flat, _op(opts, flat)))
        call = f"reduce_scatter({', '.join(map(_describe_blocks, inputs))}, {_op_name(opts)})"
        return self._submit(call, opts, staging, steps)

    def _all_to_all(
        self, sent: Tensors, received: Tensors, opts: Any, staging: Staging
    ) -> TorchWork:
        self._check_count(sent)
        self._check_blocks(received, own := sent[self._comm.rank])
        step = partial(self._collectives.exchange, dict(enumerate(sent)), dict(enumerate(received)))
        return self._submit(f"all_to_all({own.dtype})", opts, staging, [step])

    def _check_count(self, blocks: Sequence[Any]) -> None:
        if len(blocks) != self._comm.size:
            raise UsageError(
                f"There are {len(blocks)} tensors or split sizes for {self._comm.size} ranks",
                fix="Pass one for each rank of the group.",
            )

    def _check_blocks(self, blocks: Tensors, own: torch.Tensor) -> list[torch.Tensor]:
        """One for each rank, of which this rank's is like `own`."""
        self._check_count(blocks)
        if len(blocks[self._comm.rank]) != len(own) or any(b.dtype != own.dtype for b in blocks):
            raise UsageError(
                f"This rank's own part is {_describe([own])}, which does not fit the parts for "
                f"all ranks: {_describe(blocks)}"
            )
        return list(blocks)

    def _split(self, flat: torch.Tensor) -> Tensors:
        return self._split_rows(flat, flat.shape, [])

    def _split_rows(self, flat: torch.Tensor, shape: Sequence[int], rows: Sequence[int]) -> Tensors:
        size, length = self._comm.size, shape[0] if shape else 1
        counts = list(rows) or [length // size] * size
        self._check_count(counts)
        if sum(counts) != length or min(counts) < 0:
            parts = f"parts of {counts}" if rows else f"{size} equal parts"
            raise UsageError(f"A tensor of length {length} cannot be split into {parts}")
        return list(flat.split([count * math.prod(shape[1:]) for count in counts]))

    def _root(self, opts: Any) -> int:
        return check_integer("the root's rank in the group", opts.rootRank, 0, self._comm.size - 1)

    def _peer(self, peer: int) -> int:
        if (
            check_integer("the peer's rank in the group", peer, 0, self._comm.size - 1)
            == self.rank()
        ):
            raise UsageError("A rank cannot send to itself", fix="Copy the tensor.")
        return int(peer)


def _only(tensors: Sequence[Any]) -> Any:
    if not isinstance(tensors, list | tuple) or len(tensors) != 1:
        raise UsageError(
            "The group's methods take a list of one tensor",
            fix="Call the functions of torch.distributed, with group=.",
        )
    return tensors[0]


def _tag(tag: int) -> int:
    return check_integer("tag", tag, 0, 2**62)


def _op_name(opts: Any) -> str:
    return "SUM" if opts is None else str(opts.reduceOp.op.name)


def _op(opts: Any, flat: torch.Tensor) -> str:
    """Raises now what the call would raise on its thread."""
    if not (op := _OPS.get(_op_name(opts))):
        raise UsageError(f"ReduceOp.{_op_name(opts)} is not supported", fix="Scale, then use SUM.")
    _check_op(flat.dtype, op)
    return op


@cache
def _check_op(dtype: torch.dtype, op: str) -> None:
    make_signature(0, dtype, engine_op(op, dtype), 0, None, "auto")


def _describe(flats: Tensors) -> str:
    return ", ".join(f"{len(flat)} of {flat.dtype}" for flat in flats)


def _describe_blocks(blocks: Tensors) -> str:
    alike = len({len(block) for block in blocks}) == 1
    return f"{_describe(blocks[:1])} for each rank" if alike else _describe(blocks)
