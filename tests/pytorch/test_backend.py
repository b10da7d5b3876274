"""Each call of the backend "ssp", against Gloo's result."""

import itertools
import random
import time
from datetime import timedelta
from unittest import mock

import pytest

import ssp_coll
from ssp_coll import CollectiveTimeout, MismatchError, UsageError
from support.ranks import on_ranks

torch = pytest.importorskip("torch", reason="PyTorch is not installed: pip install torch")

import torch.distributed as dist  # noqa: E402
from torch.distributed import ReduceOp  # noqa: E402

from pytorch.replicas import gloo  # noqa: E402
from ssp_coll.torch._backend import collectives  # noqa: E402

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
INTEGERS = torch.int8, torch.uint8, torch.int32, torch.int64
small_pieces = mock.patch.object(collectives, "_PIECE_BYTES", 1024)


def numbers(*shape, dtype=torch.float32, salt=0):
    """This rank's own, and small enough for every dtype to add and multiply them exactly."""
    generator = torch.Generator().manual_seed(100 * salt + dist.get_rank())
    return torch.randint(5, shape, generator=generator).to(dtype)


def assert_as_gloo(program, *args, **kwargs):
    """`program` takes a group and gives tensors, or things made of them."""
    theirs = program(gloo(), *args, **kwargs)
    ours = program(dist.group.WORLD, *args, **kwargs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda m: f"{args}: {m}")


def finished(call, group, asynchronous, *args, **kwargs):
    work = call(*args, group=group, async_op=asynchronous, **kwargs)
    if asynchronous:
        assert work.wait()
    else:
        assert work is None


def reductions(group, dtype, op, count, asynchronous):
    rank, size = group.rank(), group.size()
    total, at_root, part = (numbers(count, dtype=dtype) for _ in range(3))
    finished(dist.all_reduce, group, asynchronous, total, op)
    finished(dist.reduce, group, asynchronous, at_root, 1, op)
    blocks = numbers(size * count, dtype=dtype)
    finished(dist.reduce_scatter_single, group, asynchronous, part, blocks, op)
    assert torch.equal(blocks, numbers(size * count, dtype=dtype))
    return total, at_root if rank == 1 else [], part


@on_ranks(3)
def test_reductions(comm):
    arithmetic = ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX
    cases = [
        *itertools.product(FLOATS + INTEGERS, arithmetic),
        *itertools.product(INTEGERS, (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)),
        *itertools.product([torch.bool], (ReduceOp.MIN, ReduceOp.MAX, ReduceOp.BOR)),
    ]
    choose = random.Random(0).choice
    with small_pieces:
        for number, (dtype, op) in enumerate(cases):
            assert_as_gloo(reductions, dtype, op, choose([1, 16, 17, 1024, 1100]), number % 2 == 0)

    def others(group):
        mean, waves, empty = 3 * numbers(5), numbers(4, dtype=torch.complex64) * 1j, numbers(0)
        dist.all_reduce(mean, ReduceOp.AVG, group)
        dist.all_reduce(waves, group=group)
        dist.all_reduce(empty, group=group)
        strided, scalar, several = numbers(4, 6), numbers(), [numbers(2), numbers(3, 3)]
        dist.all_reduce(strided.T, group=group)
        dist.all_reduce(scalar, group=group)
        group.allreduce_coalesced(several).wait()
        part = numbers(2)
        dist.reduce_scatter(part, list(numbers(3, 2)), group=group)
        sparse = (numbers(6, 2) * (numbers(6, 1, salt=1) > 2)).to_sparse(1)
        dist.all_reduce(sparse, group=group)
        return mean, waves, empty, strided, scalar, several, part, sparse.to_dense()

    assert_as_gloo(others)

    # Gloo has neither of these.
    dist.all_reduce(whole := torch.tensor([-1, 1]) * comm.rank**2, ReduceOp.AVG)
    assert whole.tolist() == [-1, 1]
    blocks = [torch.full([300 * rank], rank) for rank in range(3)]
    with small_pieces:
        dist.all_gather(uneven := [0 * block for block in blocks], blocks[comm.rank])
        dist.reduce_scatter(part := 0 * blocks[comm.rank], blocks, ReduceOp.AVG)
    torch.testing.assert_close([uneven, part], [blocks, blocks[comm.rank]])


def movements(group, dtype, count, asynchronous):
    rank, size = group.rank(), group.size()

    def run(call, out, *args, **kwargs):
        finished(call, group, asynchronous, out, *args, **kwargs)
        return out

    def make(*shape):
        return numbers(*shape, dtype=dtype, salt=count)

    gathered, dealt = (list(make(size, count)) if rank == 2 else None for _ in range(2))
    finished(dist.gather, group, asynchronous, make(count), gathered, 2)
    sent = [(rank + 2 * peer) % 3 * count for peer in range(size)]
    received = [(peer + 2 * rank) % 3 * count for peer in range(size)]
    return (
        run(dist.broadcast, make(count, 2), 1),
        run(dist.all_gather, list(make(size, count)), make(count)),
        run(dist.all_gather_single, make(size * count), make(count)),
        gathered or [],
        run(dist.scatter, make(count), dealt, 2),
        run(dist.all_to_all_single, make(size * count, 2), make(size * count, 2)),
        run(dist.all_to_all_single, make(sum(received), 2), make(sum(sent), 2), received, sent),
        run(dist.all_to_all, list(make(size, count)), list(make(size, count))),
    )


@on_ranks(3)
def test_calls_that_only_move_data(comm):
    with small_pieces:
        for dtype, count in (torch.bool, 1), (torch.bfloat16, 7), (torch.int64, 700):
            for asynchronous in False, True:
                assert_as_gloo(movements, dtype, count, asynchronous)

    def coalesced(group):
        outputs = [[torch.zeros(2), torch.zeros(3)] for _ in range(group.size())]
        group.allgather_coalesced(outputs, [numbers(2), numbers(3)]).wait()
        return outputs

    assert_as_gloo(coalesced)


@on_ranks(3)
def test_objects(comm):
    def objects(group):
        rank, own = comm.rank, {"rank": comm.rank, "text": "x" * 500 * comm.rank}
        everyone, shared, dealt, letter = [None] * 3, [own], [None], [None]
        at_root = [None] * 3 if rank == 1 else None
        dist.all_gather_object(everyone, own, group)
        dist.broadcast_object_list(shared, 2, group)
        dist.gather_object(own, at_root, 1, group)
        dist.scatter_object_list(dealt, [own, 1, "two"], 2, group)
        if rank == 2:
            dist.send_object_list([own], 0, group)
        if rank == 0:
            assert dist.recv_object_list(letter, 2, group) == 2
        return everyone, shared, at_root, dealt, letter

    assert objects(gloo()) == objects(dist.group.WORLD)


@on_ranks(3)
def test_messages(comm):
    rank, left, right = comm.rank, (comm.rank - 1) % 3, (comm.rank + 1) % 3

    def ring(group):
        got = [torch.zeros(300_000), torch.zeros(2)]
        operations = [
            dist.P2POp(dist.irecv, got[0], left, group),
            dist.P2POp(dist.irecv, got[1], right, group),
            dist.P2POp(dist.isend, numbers(300_000), right, group),
            dist.P2POp(dist.isend, numbers(2), left, group),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        return got

    def by_tag_and_then_in_order(group):
        tags = [5, 6, 5, 7]
        sends = [dist.isend(numbers(4, salt=i), right, group, tag) for i, tag in enumerate(tags)]
        got = list(torch.zeros(4, 4))
        sources = [dist.recv(each, left, group, tag) for each, tag in zip(got, [7, 5, 5, 6])]  # noqa: B905
        for work in sends:
            work.wait()
        return got, sources

    def from_any_rank(group):
        got = {}
        for _ in range(2):
            if rank:
                dist.send(numbers(3), 0, group)
            for tensor in torch.zeros(0 if rank else 2, 3):
                got[dist.recv(tensor, group=group)] = tensor
            dist.barrier(group)
        return got

    for program in ring, by_tag_and_then_in_order, from_any_rank:
        assert_as_gloo(program)


@on_ranks(3)
def test_asynchronous_work_goes_on_unwatched_and_in_order(comm):
    gloo()
    first, second = torch.ones(5), torch.ones(5)
    if comm.rank == 0:  # Its calls cannot end before the barrier, so they must not block.
        works = [dist.all_reduce(first, async_op=True) for _ in range(2)]
        assert not works[0].is_completed()
        with pytest.raises(CollectiveTimeout):
            works[0].wait(timedelta(milliseconds=1))
    comm.barrier()
    if comm.rank > 0:
        works = [dist.all_reduce(first, async_op=True) for _ in range(2)]

    def chain(future):  # as PowerSGD's hook does
        dist.all_reduce(second, async_op=True).get_future().wait()
        return future.value()[0] + second

    chained = works[1].get_future().then(chain)
    while not chained.done():
        time.sleep(0.001)
    assert chained.value().tolist() == [12] * 5
    assert works[0].is_completed()


@on_ranks(3)
def test_groups_overlap_and_an_ended_rank_is_named(comm):
    gloo()
    pairs = [[0, 1], [1, 2], [0, 2]]
    results = {}
    for backend in "gloo", "ssp":
        groups = [dist.new_group(ranks, backend=backend) for ranks in pairs]
        own = [(g, ranks) for g, ranks in zip(groups, pairs, strict=True) if comm.rank in ranks]
        results[backend] = tensors = [numbers(3, salt=i) for i in range(4)]
        works = []
        for (group, ranks), x, y in zip(own, tensors[:2], tensors[2:], strict=True):
            works += [dist.all_reduce(x, group=group, async_op=True)]
            works += [dist.broadcast(y, ranks[1], group, async_op=True)]
        for work in works:
            work.wait()
    torch.testing.assert_close(results["ssp"], results["gloo"])

    if comm.rank == 1:
        with pytest.raises(MismatchError, match=r"E112.*ended without calling all_reduce"):
            dist.all_reduce(numbers(3), group=groups[1])
        for call in dist.send, dist.recv:
            with pytest.raises(MismatchError, match="Rank 2 ended before it matched"):
                call(numbers(3), 2, groups[1])
    for group, _ in own:
        dist.destroy_process_group(group)


@on_ranks(3)
def test_ranks_that_differ_all_hear_of_it_and_can_go_on(comm):
    gloo()
    x = torch.ones(20 + (comm.rank == 2))  # Both sizes take the same name.
    with pytest.raises(MismatchError, match=r"20 of torch.float32.*21 of .* on rank 2"):
        dist.all_reduce(x)
    with pytest.raises(RuntimeError, match=r"barrier\(\) on rank 0"):
        call = dist.broadcast if comm.rank else lambda *_, **options: dist.barrier(**options)
        call(x, 0, async_op=True).get_future().wait()
    assert x.eq(1).all()

    if comm.rank == 0:
        dist.send(torch.ones(3), 1)
        dist.send(torch.ones(1), 1)
    if comm.rank == 1:
        with pytest.raises(MismatchError, match="sent 12 bytes"):
            dist.recv(torch.zeros(2), 0)
        dist.recv(room := torch.zeros(2), 0)
        assert room.tolist() == [1, 0]

    for complaint, call in {
        "2 tensors or split sizes for 3": lambda: dist.all_gather([x, x], x),
        "does not fit": lambda: dist.all_gather_single(torch.ones(3), x),
        "3 equal parts": lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4)),
        "parts of": lambda: dist.all_to_all_single(x, x, [1, 1, 1], [1, 1, 1]),
        "to itself": lambda: dist.isend(x, comm.rank),
        "root's rank": lambda: dist.broadcast(x, 3),
        "band": lambda: dist.all_reduce(x, ReduceOp.BAND),
        "device meta": lambda: dist.group.WORLD.allreduce([torch.ones(1, device="meta")]),
    }.items():
        with pytest.raises(UsageError, match=complaint):
            call()
    with torch.inference_mode():
        dist.all_reduce(one := torch.ones(2, 2)[:, 0], async_op=True).wait()
    assert one.tolist() == [3, 3]
    assert ssp_coll.flush_all() == {}


@on_ranks(3)
def test_memory_does_not_grow_with_the_number_of_sizes(comm):
    gloo()
    group = dist.new_group()

    def memory_after(sizes):
        for size in sizes:
            dist.all_reduce(x := torch.ones(size), group=group)
            dist.all_gather_single(torch.empty(3 * size), x, group)
            assert x.eq(3).all()
        return sum(name.stats().memory_bytes for name in group._comm._session.names.all())

    with small_pieces:
        warm = memory_after(1 << bits for bits in range(12))
        assert memory_after(random.Random(0).sample(range(1, 2048), 40)) == warm > 0
    dist.destroy_process_group(group)
