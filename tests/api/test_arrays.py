"""Arrays of any shape and layout go in, and results come out where they were asked for."""

import gc
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ssp_coll
from ssp_coll import UsageError, WeakAllreduce, weak_allreduce
from support.guarantees import ALGORITHMS
from support.ranks import on_ranks


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = {
    "contiguous": lambda a: a,
    "empty": lambda a: a[:0],
    "0-d": lambda a: a[1, 2, 3, ...],
    "shorter than the job": lambda a: a[0, 0, :2],
    "strided": lambda a: a[::2, :, 1::3],
    "reversed": lambda a: a.ravel()[::-1],
    "transposed": lambda a: a.transpose(2, 0, 1),
    "fortran": np.asfortranarray,
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": unaligned,
}
READ_ONLY_LAYOUTS = {
    "read-only": read_only,
    "broadcast": lambda a: np.broadcast_to(a[0, 0], (5, 7)),
}
ALL_LAYOUTS = LAYOUTS | READ_ONLY_LAYOUTS


def block(*ranks):
    """The sum of these ranks' contributions."""
    return sum(np.arange(4.0 * 5 * 7).reshape(4, 5, 7) * 10**rank + rank for rank in ranks)


@on_ranks(3)
@pytest.mark.parametrize("layout", ALL_LAYOUTS)
def test_input_layout(comm, name, layout):
    arrange = ALL_LAYOUTS[layout]
    x, expected = arrange(block(comm.rank)), arrange(block(0, 1, 2))
    for algorithm in ("auto", *ALGORITHMS):
        for staleness, delivery in ((0, "latest"), (2, "latest"), (2, "once")):
            options = {"algorithm": algorithm, "staleness": staleness, "delivery": delivery}
            result = weak_allreduce(x, name, **options)
            assert isinstance(result, np.ndarray) and result.shape == x.shape
            assert result.flags.writeable
            assert_array_equal(result, expected)
            assert ssp_coll.flush(name).shape == x.shape
            ssp_coll.release(name)
    assert_array_equal(x, arrange(block(comm.rank)))


@on_ranks(3)
def test_ranks_may_differ_in_layout(comm, name):
    arrange = LAYOUTS[["contiguous", "fortran", "byte-swapped"][comm.rank]]
    assert_array_equal(weak_allreduce(arrange(block(comm.rank)), name), block(0, 1, 2))


@on_ranks(3)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_layout(comm, name, layout):
    arrange = LAYOUTS[layout]
    expected = np.full((4, 5, 7), -1.0)
    x, around = arrange(block(comm.rank)), expected.copy()
    out = arrange(around)
    collective = WeakAllreduce(name, x.shape, x.dtype)
    assert collective(x, out=out) is out
    assert_array_equal(out, arrange(block(0, 1, 2)))
    arrange(expected)[...] = out
    assert_array_equal(around, expected)

    out[...] = 0
    assert collective.start(x, out=out).wait() is out
    assert collective(x, out=x) is x
    for result in (out, x):
        assert_array_equal(result, arrange(block(0, 1, 2)))


@on_ranks(3)
@pytest.mark.parametrize("length", [100, 300_001])
@pytest.mark.parametrize("staleness", [0, 1])
def test_out_may_overlap_the_input(comm, name, length, staleness):
    for algorithm in ALGORITHMS:
        for source, target in ((0, 0), (0, 3), (3, 0)):
            memory = np.arange(length + 3) * (comm.rank + 1)
            x, out = memory[source:][:length], memory[target:][:length]
            options = {"algorithm": algorithm, "staleness": staleness, "delivery": "latest"}
            weak_allreduce(x, name, out=out, **options)
            assert_array_equal(out, np.arange(source, source + length) * 6)
            assert_array_equal(ssp_coll.flush(name), out)
        ssp_coll.release(name)


@on_ranks(3)
@pytest.mark.parametrize("kind", [int, float, complex, np.float64, np.float32, np.int32])
def test_number_in_number_out(comm, name, kind):
    results = []
    # A first call, a prompt one and a long one each take a path of their own.
    for pause in (0, 0, 0.08):
        time.sleep(pause * (comm.rank == 0))
        results.append(weak_allreduce(kind(comm.rank + 1), name))
    for result in (*results, ssp_coll.flush(name)):
        assert type(result) is kind and result == 6, repr(result)


@on_ranks(3)
def test_a_number_too_large_is_refused_and_the_name_stays_usable(comm, name):
    assert weak_allreduce(1, name) == 3
    with pytest.raises(UsageError, match="does not fit"):
        weak_allreduce(2**63, name)
    assert weak_allreduce(2, name) == 6


@on_ranks(3)
def test_a_flush_gives_the_kind_of_the_last_contribution(comm, name):
    for kinds in ((float, np.array), (np.array, np.float64), (np.float64, float)):
        for kind in kinds * 2:
            assert type(weak_allreduce(kind(1.0), name)) is type(kind(1.0))
        assert type(ssp_coll.flush(name)) is type(kind(1.0))


@on_ranks(3)
def test_array_known_only_through_dlpack(comm, name):
    class Foreign:
        array = block(comm.rank)

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    assert_array_equal(np.from_dlpack(weak_allreduce(Foreign(), name)), block(0, 1, 2))


@on_ranks(3)
@pytest.mark.parametrize("staleness", [0, 1])
def test_results_belong_to_the_caller(comm, name, staleness):
    collective = WeakAllreduce(name, (500,), "i8", staleness=staleness, delivery="once")
    results = []
    for step in range(8):
        result = collective(np.full(500, step))
        results.append((result, result.copy()))
    rest = collective.flush()
    collective.close()
    for result, as_returned in results:
        assert_array_equal(result, as_returned)
    assert_array_equal(sum(result for result, _ in results) + rest, 3 * sum(range(8)))


@on_ranks(3)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("shape", [(0,), (3, 5), (300_001,)], ids=str)
def test_buffer(comm, name, algorithm, shape):
    collective = WeakAllreduce(name, shape, "f4", algorithm=algorithm)
    ramp = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    for step in range(6):
        buffer = collective.buffer()
        assert (buffer.shape, buffer.dtype) == (shape, np.float32)
        buffer[...] = ramp + step * comm.rank
        result = collective.start(buffer).wait() if step % 2 else collective(buffer)
        assert_array_equal(result, 3 * ramp + 3 * step)
    collective.close()


@on_ranks(3)
def test_buffer_cannot_be_out_and_outlives_its_collective(comm, name):
    collective = WeakAllreduce(name, (5000,), "f8")
    buffer = collective.buffer()
    buffer[...] = 1
    for x, out in ((buffer, buffer), (np.ones(5000), buffer), (np.ones(5000), buffer[::-1])):
        with pytest.raises(UsageError, match="buffer"):
            collective(x, out=out)
    assert_array_equal(collective(buffer), 3)

    kept = collective.buffer()[10:]
    collective.close()
    del collective, buffer, x, out
    gc.collect()
    comm.barrier()
    successor = WeakAllreduce(name, (5000,), "f8", staleness=1, delivery="latest")
    successor(np.ones(5000))
    kept[...] = 7
    comm.barrier()
    assert_array_equal(successor.flush(), 3)
    assert_array_equal(kept, 7)


@on_ranks(3)
@pytest.mark.parametrize("layout", ALL_LAYOUTS)
def test_broadcast_layout(comm, layout):
    arrange = ALL_LAYOUTS[layout]
    for root in range(comm.size):
        x = arrange(block(comm.rank))
        result = comm.broadcast(x, root=root)
        assert result.shape == x.shape
        assert_array_equal(result, arrange(block(root)))
        assert_array_equal(x, arrange(block(comm.rank)))


@on_ranks(3, transports=("shm", "tcp"))
@pytest.mark.parametrize("dtype", ["f2", "f4", "c16", "i8"])
def test_broadcast_keeps_every_bit(comm, dtype):
    for size in (16, 3_000_016):
        noise = [np.random.default_rng(rank).bytes(size) for rank in range(comm.size)]
        assert comm.broadcast(np.frombuffer(noise[comm.rank], dtype), root=1).tobytes() == noise[1]
    assert np.signbit(comm.broadcast(-0.0 if comm.rank == 0 else 1.0))
