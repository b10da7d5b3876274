"""Every NumPy type that MPI reduces, bools, buffers, and what a broadcast takes besides."""

import array
import functools
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ssp_coll
from gpu.conftest import any_gpu, cuda_double  # noqa: F401
from ssp_coll import UsageError, _engine, weak_allreduce
from support.ranks import Job, on_ranks

UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "land": np.logical_and,
    "lor": np.logical_or,
    "lxor": np.logical_xor,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
OPS_BY_KIND = {"f": ["sum", "prod", "min", "max"], "c": ["sum", "prod"]}


def draw(rng, dtype, shape):
    """Any bits for an integer, and many zeros. Floats are small, so that no order rounds them."""
    if dtype.kind in "iu":
        values = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
        return values * (rng.random(shape) < 0.7)
    real, imaginary = rng.integers(-2, 3, (2, *shape))
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def reduced(op, values):
    first = values[0] != 0 if op[0] == "l" else values[0]
    return functools.reduce(UFUNCS[op], values[1:], first).astype(values.dtype)


@pytest.mark.parametrize("isa", _engine._kernels.isas())
def test_the_kernels_agree_with_numpy_and_identities_change_nothing(isa):
    rng, kernels = np.random.default_rng(0), _engine._kernels
    for dtype in map(np.dtype, "bhilBHILgG"):
        for op in OPS_BY_KIND.get(dtype.kind, UFUNCS):
            numbers = _engine.Dtype[dtype.name].value, _engine.Op[op].value
            for inputs, count in (1, 70), (2, 3), (2, 333), (4, 9001):
                values = draw(rng, dtype, (inputs + 1, count + 1))[:, 1:]
                kernels.fill_identity(*numbers, values[-1].view(np.uint8))
                for operands in values[:-1], values:
                    out, raw = np.empty(count, dtype), [row.view(np.uint8) for row in operands]
                    kernels.reduce(isa, *numbers, out.view(np.uint8), raw, 1, count > 1000)
                    assert_array_equal(out, reduced(op, values[:-1]), f"{op} of {dtype}")


@on_ranks(3)
def test_every_type_of_mpi_and_bool(comm, name):
    rng = np.random.default_rng(0)
    for dtype in map(np.dtype, "?bhilqBHILQfdgFDG"):
        values = draw(rng, dtype, (comm.size, 45))
        for op in OPS_BY_KIND.get(dtype.kind, UFUNCS):
            result = weak_allreduce(values[comm.rank], name, op=op)
            assert_array_equal(result, reduced(op, values), f"{op} of {dtype}", strict=True)
            ssp_coll.release(name)
    third = weak_allreduce(np.longdouble(comm.rank == 0), name, op="mean")
    assert third == np.longdouble(1) / 3


@on_ranks(3)
def test_python_bools_and_buffers(comm, name):
    for _ in range(2):  # The second call is native.
        assert weak_allreduce(comm.rank == 1, f"{name} any") is True
        assert weak_allreduce(comm.rank == 1, f"{name} all", op="land") is False
    out = array.array("h", [0, 0])
    assert weak_allreduce(array.array("h", [1, comm.rank]), name, out=out) is out
    assert out.tolist() == [3, 3]
    assert weak_allreduce(bytes([1 << comm.rank]), f"{name} bytes", op="bor").tolist() == [7]
    with pytest.raises(UsageError, match="writable"):
        weak_allreduce(b"a", f"{name} bytes", op="bor", out=b"a")
    with pytest.raises(UsageError, match="'band' is not defined for float64"):
        weak_allreduce(1.0, f"{name} float", op="band")
    with pytest.raises(UsageError, match="mean"):
        weak_allreduce(np.uint8(1), f"{name} float", op="mean")


@on_ranks(3)
def test_broadcast_of_bytes_and_records(comm):
    for sent in b"", b"abc\0", bytes(range(256)) * 300, bytearray(b"xy"):
        got = comm.broadcast(sent if comm.rank == 1 else None, 1)
        assert (type(got), got) == (type(sent), sent)
    many = [(f"größe {n}", "i2") for n in range(900)]
    nested = np.dtype([("id", "u1"), ("at", [("x", "f8", 2), ("tag", "S3")])], align=True)
    for dtype in np.dtype(many), nested:
        sent = np.frombuffer(bytes(range(60)) * dtype.itemsize, dtype).reshape(6, 10)
        assert_array_equal(comm.broadcast(sent if comm.rank == 0 else None), sent, strict=True)
        out = np.zeros_like(sent)
        assert comm.broadcast(sent if comm.rank == 0 else None, out=out) is out
        assert_array_equal(out, sent)
    with pytest.raises(UsageError, match="cannot send"):
        comm.broadcast(np.zeros(1, [("any", "O")]), comm.rank)


@pytest.mark.skipif(not find_spec("jax"), reason="pip install jax")
@pytest.mark.cluster
@on_ranks(2)
def test_jax_bfloat16(comm, name):
    import jax.numpy as jnp

    x = jnp.full(3, comm.rank + 0.5, jnp.bfloat16)
    for result, expected in (weak_allreduce(x, name), 2), (comm.broadcast(x, 1), 1.5):
        assert (type(result), result.dtype) == (type(x), x.dtype)
        assert result.tolist() == [expected] * 3


class LikeJax:
    """As JAX's arrays: NumPy can take their uint16 through DLPack, but not their bfloat16."""

    bfloat16 = ml_dtypes.bfloat16

    def __init__(self, values):
        self.values, self.dtype, self.__dlpack__ = values, values.dtype, values.__dlpack__

    def __array_namespace__(self):
        return LikeJax

    def view(self, dtype):
        return LikeJax(self.values.view(dtype))

    @staticmethod
    def from_dlpack(other):
        return LikeJax(np.from_dlpack(other))


@on_ranks(3)
def test_bfloat16_of_another_library(comm, name):
    result = weak_allreduce(LikeJax(np.full(3, comm.rank + 0.5, ml_dtypes.bfloat16)), name)
    assert_array_equal(result.values, np.full(3, 4.5, ml_dtypes.bfloat16), strict=True)


def reduce_on_gpu(rank):
    import cupy

    ssp_coll.init()
    rng = np.random.default_rng(0)
    for dtype, op in ("?", "sum"), ("b", "min"), ("H", "max"), ("i", "lxor"), ("L", "band"):
        values = draw(rng, np.dtype(dtype), (2, 45))
        result = weak_allreduce(cupy.asarray(values[rank]), dtype, op=op)
        assert_array_equal(result.get(), reduced(op, values), strict=True)
        ssp_coll.flush(dtype)
        on_host = weak_allreduce(values[rank], f"host {dtype}", op=op)
        assert_array_equal(ssp_coll.flush(f"host {dtype}"), on_host)
        assert_array_equal(ssp_coll.flush(dtype).get(), ssp_coll.flush(f"host {dtype}"))

    options = {"staleness": 1, "delivery": "delayed", "op": "max"}
    late = [weak_allreduce(cupy.asarray(row), "late", **options) for row in np.eye(2, dtype="H")]
    assert (late[0], late[1].get().tolist()) == (None, [1, 0])
    assert ssp_coll.flush("late").get().tolist() == [[0, 1]]


def test_integer_kernels_and_delayed_on_a_gpu(any_gpu):  # noqa: F811
    with Job(2, join=False) as job:
        job.run(reduce_on_gpu)
