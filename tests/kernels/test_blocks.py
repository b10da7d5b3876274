"""The codecs behind `compression`, on every instruction set of this processor."""

import ml_dtypes
import numpy as np
import pytest

from ssp_coll._engine import _kernels

BLOCK = 64
DTYPE_NUMBERS = {"float32": 2, "float64": 3}
LENGTHS = [0, 1, 63, 64, 65, 64 * 40 + 17]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_dtype = pytest.mark.parametrize("dtype", DTYPE_NUMBERS)
every_compression = pytest.mark.parametrize("compression", ["int8", "bfloat16"])


def round_trip(isa, compression, values, residual):
    """The packed bytes, what they stand for, and the new residual."""
    count, number = len(values), DTYPE_NUMBERS[values.dtype.name]
    header = 0 if (compression, values.dtype) == ("bfloat16", np.float32) else 2
    code = 1 if compression == "int8" else 2
    packed = np.zeros(-(-count // BLOCK) * header + count * code, np.uint8)
    rest, out, added = residual.copy(), np.empty_like(values), np.ones_like(values)
    _kernels.pack(isa, compression, number, packed, rest.view("u1"), values.view("u1"))
    _kernels.unpack(isa, compression, number, out.view("u1"), packed, False)
    _kernels.unpack(isa, compression, number, added.view("u1"), packed, True)
    np.testing.assert_array_equal(added, out + 1)
    return packed, out, rest


def hostile(rng, dtype, count):
    """Each block has a magnitude of its own, from the type's whole range. Some hold extremes."""
    limits = np.finfo(dtype)
    exponents = rng.integers(limits.minexp - 30, limits.maxexp - 3, count // BLOCK + 1)
    values = np.ldexp(rng.standard_normal(count), exponents.repeat(BLOCK)[:count]).astype(dtype)
    extremes = np.array([0, np.inf, -np.inf, np.nan, limits.max, limits.min, limits.tiny], dtype)
    where = rng.random(count) < 0.01
    values[where] = rng.choice(extremes, where.sum())
    return values


@every_dtype
@every_compression
def test_rounding_loses_nothing_and_is_alike_on_every_instruction_set(dtype, compression):
    rng = np.random.default_rng(0)
    for count in LENGTHS * 20:
        values = hostile(rng, dtype, count)
        residual = np.nan_to_num(values * rng.uniform(-0.01, 0, count).astype(dtype), posinf=0)
        residual[rng.random(count) < 0.5] = 0
        whole = values + residual
        trips = [round_trip(isa, compression, values, residual) for isa in _kernels.isas()]
        assert len({b"".join(part.tobytes() for part in trip) for trip in trips}) == 1
        _, out, rest = trips[0]
        np.testing.assert_array_equal(out + rest, whole)
        _, again, _ = round_trip(_kernels.chosen_isa(), compression, out, np.zeros_like(out))
        np.testing.assert_array_equal(again, out)
        finite = np.isfinite(whole)
        assert np.isfinite(out[finite]).all()
        assert not rest[~finite].any()
        for start in range(0, count, BLOCK):
            block = slice(start, start + BLOCK)
            largest = np.abs(whole[block][finite[block]]).max(initial=0)
            nearly_overflows = largest > 0.98 * np.finfo(dtype).max
            limit = max(largest / (60 if nearly_overflows else 126), np.finfo(dtype).tiny)
            assert np.abs(rest[block]).max() <= limit


@every_dtype
def test_bfloat16_rounds_as_the_type_does(dtype):
    values = np.random.default_rng(1).lognormal(0, 10, 1000).astype("float32").astype(dtype)
    values[::3] *= -1
    values[::7] = 0
    _, out, _ = round_trip(_kernels.chosen_isa(), "bfloat16", values, np.zeros_like(values))
    np.testing.assert_array_equal(out, values.astype(ml_dtypes.bfloat16).astype(dtype))


@every_dtype
@every_compression
def test_small_whole_numbers_are_exact(dtype, compression):
    values = np.arange(-125, 126).astype(dtype)
    _, out, _ = round_trip(_kernels.chosen_isa(), compression, values, np.zeros_like(values))
    np.testing.assert_array_equal(out, values)
