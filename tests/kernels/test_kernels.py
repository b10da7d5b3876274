"""Every instruction set of this processor against NumPy, bit for bit."""

import functools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssp_coll._engine import _kernels

# In the order of the native enums.
DTYPES = [
    np.dtype(name) for name in ("f2", ml_dtypes.bfloat16, "f4", "f8", "c8", "c16", "i4", "i8")
]
OPS = ["sum", "prod", "min", "max"]
FLOAT32 = DTYPES[2]
REDUCTIONS = [(d, op) for d in DTYPES for op in OPS if d.kind != "c" or op in ("sum", "prod")]
GUARD = 0xA5

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_isa = pytest.mark.parametrize("isa", _kernels.isas())


def raw(array):
    return array.view(np.uint8)


def scalar_type(dtype):
    return np.empty(0, dtype).real.dtype


def with_one_nan(array):
    if array.dtype.kind == "i":
        return array
    scalars = array.view(scalar_type(array.dtype)).copy()
    scalars[np.isnan(scalars)] = np.nan
    return scalars.view(array.dtype)


def draw_values(rng, dtype, count):
    """A mix of ordinary numbers, special ones and arbitrary bits."""
    scalar = scalar_type(dtype)
    values = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(scalar)
    kind = rng.integers(0, 8, values.size)
    values[kind < 5] = (3 * rng.standard_normal(values.size)).astype(scalar)[kind < 5]
    if dtype.kind != "i":
        special = rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan], values.size)
        values[kind == 5] = special.astype(scalar)[kind == 5]
    return values.view(dtype)


def place(values, shift):
    """A copy that starts `shift` scalars past a cache line, and the guarded block around it."""
    block = np.full(values.nbytes + 320, GUARD, np.uint8)
    start = 64 + -block.ctypes.data % 64 + shift * scalar_type(values.dtype).itemsize % 64
    block[start : start + values.nbytes] = raw(values)
    guards = block[:start], block[start + values.nbytes :]
    return block[start : start + values.nbytes].view(values.dtype), guards


def combine(op, a, b):
    if op == "prod" and a.dtype.kind == "c":  # NumPy's own may fuse multiply and add
        parts = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
        return np.stack(parts, axis=-1).reshape(-1).view(a.dtype)
    result = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}[op](a, b)
    if op in ("min", "max"):  # NumPy leaves the order of -0 and +0 open
        result = np.where(a == b, np.where(np.signbit(a) == (op == "min"), a, b), result)
    return result


def expected(op, inputs, divisor):
    dtype = inputs[0].dtype
    if len(inputs) == 1 and divisor == 1:
        return inputs[0]
    wide = [x.astype(FLOAT32) if dtype.itemsize == 2 else x for x in inputs]
    result = functools.reduce(functools.partial(combine, op), wide)
    if divisor != 1:
        result = (result.view(scalar_type(result.dtype)) / divisor).view(result.dtype)
    return with_one_nan(result.astype(dtype))


def reduce(isa, op, out, inputs, divisor=1, bypass_cache=False):
    dtype, arrays = DTYPES.index(out.dtype), [raw(x) for x in inputs]
    _kernels.reduce(isa, dtype, OPS.index(op), raw(out), arrays, divisor, bypass_cache)


def convert(isa, values, to):
    out = np.empty(values.size, to)
    _kernels.convert(isa, DTYPES.index(to), raw(out), DTYPES.index(values.dtype), raw(values))
    return out


@pytest.mark.parametrize(("dtype", "op"), REDUCTIONS, ids=str)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32))
def test_reduce_whatever_the_length_alignment_and_aliasing(dtype, op, seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(0, rng.choice([10, 200, 5000])))
    values = [draw_values(rng, dtype, count) for _ in range(rng.choice([1, 2, 2, 3, 4, 9]))]
    divisor = 1 if dtype.kind == "i" else int(rng.choice([1, 1, 3, 8]))
    for isa in _kernels.isas():
        placed = [place(x, int(rng.integers(32))) for x in [*values, np.zeros(count, dtype)]]
        out, guards = placed[rng.choice([-1, rng.integers(len(values))])]
        reduce(isa, op, out, [x for x, _ in placed[:-1]], divisor, bool(rng.integers(2)))
        assert np.array_equal(raw(out), raw(expected(op, values, divisor))), isa
        assert all((guard == GUARD).all() for guard in guards)


@pytest.mark.parametrize("dtype", DTYPES[2:5], ids=str)
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32))
def test_a_sum_that_keeps_its_first_input(dtype, seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(0, rng.choice([40, 2000])))
    values = [draw_values(rng, dtype, count) for _ in range(rng.choice([1, 2, 2, 2, 3]))]
    divisor, (streams_out, streams_kept) = (
        int(rng.choice([1, 3])),
        map(bool, rng.integers(2, size=2)),
    )
    for isa in _kernels.isas():
        placed = [place(x, int(rng.integers(32))) for x in [*values, *np.zeros((2, count), dtype)]]
        *inputs, out, kept = (array for array, _ in placed)
        out = inputs[0] if rng.integers(2) else out
        arrays = raw(out), [raw(x) for x in inputs]
        ways = streams_out, raw(kept), streams_kept
        _kernels.reduce(isa, DTYPES.index(dtype), 0, *arrays, divisor, *ways)
        assert np.array_equal(raw(out), raw(expected("sum", values, divisor))), isa
        assert np.array_equal(raw(kept), raw(values[0])), isa
        assert all((guard == GUARD).all() for _, guards in placed for guard in guards)


@pytest.mark.parametrize("dtype", DTYPES[2:4], ids=str)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32))
def test_sums_that_each_leave_one_input_out(dtype, seed):
    rng = np.random.default_rng(seed)
    count, sides = int(rng.integers(0, 400)), int(rng.choice([2, 3, 9, 66]))
    values = [draw_values(rng, dtype, count) for _ in range(sides)]
    given, wanted = rng.random((2, sides)) < 0.8
    nothing = np.full(count, -0.0, dtype)
    terms = [x if is_given else nothing for x, is_given in zip(values, given, strict=True)]
    for isa in _kernels.isas():
        inputs = [raw(place(x, int(rng.integers(32)))[0]) for x in values]
        outs = [place(np.ones(count, dtype), 0) for _ in values]
        done = _kernels.sum_all_but_each(
            isa,
            DTYPES.index(dtype),
            [
                raw(out) if is_wanted else None
                for (out, _), is_wanted in zip(outs, wanted, strict=True)
            ],
            [x if is_given else None for x, is_given in zip(inputs, given, strict=True)],
            count,
            bool(rng.integers(2)),
        )
        assert 0 <= (count - done) * dtype.itemsize < 256
        for side, (out, guards) in enumerate(outs):
            before, after = sum(terms[:side], nothing), sum(terms[:side:-1], nothing)
            written = done * wanted[side]
            assert np.array_equal(raw(out[:written]), raw(with_one_nan(before + after)[:written]))
            assert (out[written:] == 1).all() and all((guard == GUARD).all() for guard in guards)


@every_isa
@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_prod_and_mean_agree_with_numpy(isa, dtype):
    inputs = np.random.default_rng(0).standard_normal((3, 202)).view("c16").astype(dtype)
    out, tolerance = np.empty(101, dtype), 8 * np.finfo(dtype).eps
    reduce(isa, "prod", out, inputs)
    np.testing.assert_allclose(out, inputs.prod(axis=0), rtol=tolerance)
    reduce(isa, "sum", out, inputs, divisor=3)
    np.testing.assert_allclose(out, inputs.mean(axis=0), rtol=tolerance)


@every_isa
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_convert_every_16_bit_value_and_every_tie(isa, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = every.astype(FLOAT32)
    assert np.array_equal(raw(convert(isa, every, FLOAT32)), raw(with_one_nan(wide)))

    ties = ((wide[:-1].astype("f8") + wide[1:]) / 2).astype(FLOAT32)
    ties = np.append(ties, FLOAT32.type(65520))  # where float16 turns infinite
    noise = np.random.default_rng(0).integers(0, 1 << 32, 100_001, np.uint32).view(FLOAT32)
    beside = [np.nextafter(ties, FLOAT32.type(end)) for end in (-np.inf, np.inf)]
    floats = np.concatenate([wide, ties, *beside, noise])
    assert np.array_equal(raw(convert(isa, floats, dtype)), raw(with_one_nan(floats.astype(dtype))))


@pytest.mark.parametrize(("dtype", "op"), REDUCTIONS, ids=str)
def test_identity_changes_nothing(dtype, op):
    if dtype.kind == "i":
        values = np.array([np.iinfo(dtype).min, -3, 0, np.iinfo(dtype).max], dtype)
    else:
        values = np.array([-2 + 1j, 3j] if dtype.kind == "c" else [-np.inf, -3, np.inf], dtype)
    out = np.full_like(values, 7)
    _kernels.fill_identity(DTYPES.index(dtype), OPS.index(op), raw(out))
    reduce(_kernels.chosen_isa(), op, out, [out, values])
    assert np.array_equal(out, values)
