"""Every op on every dtype gives the right numbers, on every algorithm."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ssp_coll
from ssp_coll import weak_allreduce
from support.guarantees import ALGORITHMS, DELIVERIES
from support.ranks import Job, on_ranks

DTYPES = [np.dtype(d) for d in ("f2", ml_dtypes.bfloat16, "f4", "f8", "c8", "c16", "i4", "i8")]
NUMPY_OPS = {"sum": np.sum, "mean": np.mean, "prod": np.prod, "min": np.min, "max": np.max}


def ops_for(dtype):
    refused = {"i": ["mean"], "c": ["min", "max"]}.get(dtype.kind, [])
    return [op for op in NUMPY_OPS if op not in refused]


def small_integers(dtype, shape):
    """Values whose sums and products over four ranks are exact in every dtype and order."""
    real, imaginary = np.random.default_rng(0).integers(-3, 4, (2, *shape))
    return real + 1j * imaginary if dtype.kind == "c" else real


def assert_same(result, expected, dtype, what):
    assert result.dtype == dtype, what
    assert_array_equal(result.astype("c16"), np.asarray(expected, "c16"), err_msg=what)


@on_ranks(4)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("staleness", [0, 2])
def test_every_op_and_dtype(comm, name, algorithm, staleness):
    options = {"algorithm": algorithm, "staleness": staleness}
    for dtype in DTYPES:
        values = small_integers(dtype, (comm.size, 45))
        for op in ops_for(dtype):
            expected = NUMPY_OPS[op](values, axis=0)
            for delivery in DELIVERIES if op in ("sum", "mean") else ["latest"]:
                what = f"{op} of {dtype}, {delivery}"
                x = values[comm.rank].astype(dtype)
                result = weak_allreduce(x, name, op=op, delivery=delivery, **options)
                assert_same(result, expected, dtype, what)
                rest = expected if delivery == "latest" else np.zeros_like(expected)
                assert_same(ssp_coll.flush(name), rest, dtype, f"flush of {what}")
                ssp_coll.release(name)


@on_ranks(4)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("staleness", [0, 2])
def test_rank_without_a_contribution_is_left_out_of_the_op(comm, name, algorithm, staleness):
    options = {"algorithm": algorithm, "staleness": staleness, "delivery": "latest"}
    for absent, dtype in enumerate(DTYPES):
        values = small_integers(dtype, (comm.size, 45))
        present = np.delete(values, absent % comm.size, axis=0)
        for op in ops_for(dtype):
            if op == "mean":
                continue
            expected = NUMPY_OPS[op](present, axis=0)
            if comm.rank != absent % comm.size:
                result = weak_allreduce(values[comm.rank].astype(dtype), name, op=op, **options)
                assert_same(result, expected, dtype, f"{op} of {dtype}")
            assert_same(ssp_coll.flush(name), expected, dtype, f"flush of {op} of {dtype}")
            ssp_coll.release(name)


@on_ranks(4)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_increments_wait_in_float32(comm, name, algorithm, dtype):
    """In 16 bits, a sum of ones stops growing at 2048 (float16) or 256 (bfloat16)."""
    ones, calls = np.ones(9, dtype), 4096 if dtype == "float16" else 1024
    options = {"algorithm": algorithm, "staleness": 10**6, "delivery": "once"}
    total = weak_allreduce(ones, name, **options).astype("f8")
    comm.barrier()
    for _ in range(calls if comm.rank == 1 else 0):
        total += weak_allreduce(ones, name, **options).astype("f8")
    comm.barrier()
    total += ssp_coll.flush(name).astype("f8")
    np.testing.assert_allclose(total, calls + comm.size, rtol=0.02)


@on_ranks(3)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_mean_of_increments_leaves_replicas_level(comm, name, algorithm):
    steps = np.random.default_rng(0).standard_normal((comm.size, 60, 100))
    options = {"algorithm": algorithm, "staleness": 4, "op": "mean", "delivery": "once"}
    total = sum(weak_allreduce(step, name, **options) for step in steps[comm.rank])
    total += ssp_coll.flush(name)
    np.testing.assert_allclose(total, steps.sum(axis=(0, 1)) / comm.size, atol=1e-12)


@on_ranks(3)
def test_integers_wrap(comm, name):
    largest = np.iinfo("i4").max
    assert weak_allreduce(np.array([largest], "i4"), name)[0] == largest - 2


def compare_with_mpi(comm):
    from mpi4py import MPI

    assert (comm.rank, comm.size) == (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)
    rng = np.random.default_rng(comm.rank)
    mpi_ops = {"sum": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}
    for dtype in DTYPES[2:]:  # MPI has no 16-bit floats
        x = rng.uniform(1, 50, 1001) + (1j * rng.uniform(0, 1, 1001) if dtype.kind == "c" else 0)
        x = x.astype(dtype)
        for op in ops_for(dtype):
            expected = np.empty_like(x)
            MPI.COMM_WORLD.Allreduce(x, expected, mpi_ops.get(op, MPI.SUM))
            expected = expected / comm.size if op == "mean" else expected
            exact = dtype.kind == "i" or op in ("min", "max")
            for algorithm in ALGORITHMS:
                result = weak_allreduce(x, "x", op=op, algorithm=algorithm)
                tolerance = 0 if exact else 16 * np.finfo(dtype).eps
                np.testing.assert_allclose(result, expected, rtol=tolerance)
                ssp_coll.release("x")


@pytest.mark.parametrize("size", [2, 3])
def test_staleness_0_equals_mpi(size):
    with Job(size, launcher="mpiexec") as job:
        job.run(compare_with_mpi)


def reduce_noise(comm):
    x = np.random.default_rng(comm.rank).standard_normal(20_001).astype("f4")
    return [weak_allreduce(x, name, algorithm=name).tobytes() for name in (*ALGORITHMS, "auto")]


def test_staleness_0_has_the_same_bits_in_every_run():
    results = []
    for _ in range(2):
        with Job(5) as job:
            results += job.run(reduce_noise)
    assert all(result == results[0] for result in results)
