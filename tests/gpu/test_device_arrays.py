"""Device arrays go in, and come out on the same device with the host kernels' bits."""

import ml_dtypes
import numpy as np
import pytest

import ssp_coll
from support.ranks import Job

# Each dtype, and each op on an integer, a float and a 16-bit type.
REDUCTIONS = [
    *((dtype, op) for dtype in ("int32", "float32", "bfloat16") for op in ("prod", "min", "max")),
    *((dtype, "mean") for dtype in ("float16", "bfloat16", "float64", "complex128")),
    ("float16", "sum"),
    ("float32", "sum"),
    ("float64", "min"),
    ("complex64", "prod"),
    ("int64", "sum"),
]


def contribution(rank, dtype):
    rng = np.random.default_rng(rank)
    if dtype.startswith("int"):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 300, dtype)
    values = rng.normal(size=300) + (1j * rng.normal(size=300) if "complex" in dtype else 0)
    values[:4] = [0.0, -0.0, 1e-40, np.inf] if rank else [-0.0, 0.0, 1e-40, np.nan]
    return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def same_bits(a, b):
    """But for the payloads of NaNs, which a GPU does not keep."""
    nan = np.isnan(a)
    return np.array_equal(nan, np.isnan(b)) and a[~nan].tobytes() == b[~nan].tobytes()


def every_reduction(comm):
    import cupy

    for dtype, op in REDUCTIONS:
        x, name = contribution(comm.rank, dtype), f"{dtype} {op}"
        on_gpu = ssp_coll.weak_allreduce(cupy.asarray(x), f"gpu {name}", op=op)
        assert same_bits(on_gpu.get(), ssp_coll.weak_allreduce(x, name, op=op)), name
    ssp_coll.flush_all()
    identities = ssp_coll.flush_all()
    for dtype, op in REDUCTIONS:
        assert same_bits(identities[f"gpu {dtype} {op}"].get(), identities[f"{dtype} {op}"])


def layouts(comm):
    import cupy

    values = np.arange(12.0, dtype=np.float32).reshape(3, 4)
    x = cupy.asarray(values)
    assert ssp_coll.weak_allreduce(x, "in place", out=x) is x
    assert np.array_equal(x.get(), 3 * values)
    out = cupy.empty((3, 4), np.float32).T
    assert ssp_coll.weak_allreduce(x.T, "transposed", out=out) is out
    assert np.array_equal(out.get(), 9 * values.T)
    for shape in [(), (0,)]:
        result = ssp_coll.weak_allreduce(cupy.asarray(np.ones(shape, np.float32)), f"{shape}")
        assert np.array_equal(result.get(), np.full(shape, 3))

    long = np.arange(5_000_001, dtype=np.float32) % 1000  # several pieces
    with cupy.cuda.Stream():
        result = ssp_coll.weak_allreduce(cupy.asarray(long), "long", algorithm="hypercube")
    assert np.array_equal(result.get(), 3 * long)


def persistent_form(comm):
    import cupy

    follows = ssp_coll.WeakAllreduce("follows", 5, "float32")
    assert follows.clock == follows.stats().calls == 0
    assert np.array_equal(follows(cupy.asarray(np.ones(5, np.float32))).get(), np.full(5, 3))
    assert follows.stats().gpu_path
    assert np.array_equal(follows(np.ones(5, np.float32)), np.full(5, 3))

    lends = ssp_coll.WeakAllreduce("lends", 5, "float32", device="cuda")
    for step in range(4):
        x = lends.buffer()
        x[...] = step
        assert np.array_equal(lends(x).get(), np.full(5, 3 * step))
    assert lends.stats().copies == 0
    assert np.array_equal(lends.flush().get(), np.full(5, 9))
    with pytest.raises(ssp_coll.UsageError, match="cannot be out"):
        lends(x, out=lends.buffer())

    on_host = ssp_coll.WeakAllreduce("on host", 5, "float32", device="cpu")
    assert np.array_equal(on_host(cupy.asarray(np.ones(5, np.float32))).get(), np.full(5, 3))


class Foreign:
    """An array of another GPU library, known only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, self.array.device.id

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __array_namespace__(self):
        return Foreign

    @classmethod
    def from_dlpack(cls, array):
        return cls(array)


def dlpack_and_broadcast(comm):
    import cupy

    values = np.arange(7.0, dtype=np.float32)
    result = ssp_coll.weak_allreduce(Foreign(cupy.asarray(values)), "foreign")
    assert np.array_equal(result.array.get(), 3 * values)
    x = cupy.asarray(values + comm.rank)
    assert np.array_equal(comm.broadcast(x, root=1).get(), values + 1)


def compression(comm):
    import cupy

    x, options = cupy.asarray(np.ones(100)), {"delivery": "once", "compression": "int8"}
    with pytest.raises(ssp_coll.UsageError, match="GPU memory"):
        ssp_coll.weak_allreduce(x, "packed", **options)
    on_host = ssp_coll.WeakAllreduce("packed", 100, "float64", device="cpu", **options)
    assert np.array_equal(on_host(x).get(), np.full(100, 3))


def test_device_arrays(any_gpu):
    with Job(3) as job:
        for check in (every_reduction, layouts, persistent_form, dlpack_and_broadcast, compression):
            job.run(check)
        job.end()
        assert job.statuses() == [0] * 3
