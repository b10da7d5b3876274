"""Compressed updates take fewer bytes, arrive nearly whole, and add up exactly in the end."""

import itertools

import numpy as np
import pytest

import ssp_coll
from ssp_coll import UsageError, WeakAllreduce, weak_allreduce
from ssp_coll._plans import ALGORITHMS
from support.clocks import seeded
from support.ranks import Job, on_ranks

COMPRESSIONS = ("int8", "bfloat16")
LENGTHS = (0, 1, 5, 64, 333, 4099)
SEVERAL_PIECES = 300_001


def contributions(key, rank, calls, length, dtype):
    """Neighbours differ a thousandfold, so that rounding drops some of them whole."""
    rng = seeded(key, rank)
    sizes = seeded(key).choice([1, 1e-3], length)
    return (rng.standard_normal((calls, length)) * sizes).astype(dtype)


def check_round(comm, reduce, key, calls, length, dtype, divisor, in_lockstep):
    given = [contributions(key, rank, n, length, dtype) for rank, n in enumerate(calls)]
    total = np.zeros(length)
    for clock, x in enumerate(given[comm.rank], 1):
        form = clock % 3
        operand = reduce.buffer() if form == 0 else np.empty_like(x)
        operand[...] = x
        result = reduce(operand, out=operand if form == 1 else None)
        total += result
        if in_lockstep and clock <= min(calls):
            assert result.tobytes() == comm.broadcast(result).tobytes(), key
            # Each place that rounds holds back less than one step of its scale.
            so_far = sum(xs[:clock].sum(axis=0, dtype=float) for xs in given) / divisor
            np.testing.assert_allclose(total, so_far, atol=0.08 * comm.size, err_msg=str(key))
    total += reduce.flush()
    whole = sum(xs.sum(axis=0, dtype=float) for xs in given) / divisor
    rounding = 8 * np.finfo(dtype).eps * sum(calls)
    np.testing.assert_allclose(total, whole, atol=rounding, rtol=0, err_msg=str(key))


def check_every_plan(comm, name):
    for case in itertools.product(ALGORITHMS, (0, 2, "auto"), COMPRESSIONS):
        algorithm, staleness, compression = case
        rng = seeded(comm.size, case)
        is_long = case[1:] in ((0, "int8"), (2, "bfloat16")) and algorithm in ("direct", "ring")
        length = SEVERAL_PIECES if is_long else int(rng.choice(LENGTHS))
        dtype, op = str(rng.choice(["float32", "float64"])), str(rng.choice(["sum", "mean"]))
        options = {"algorithm": algorithm, "staleness": staleness, "compression": compression}
        reduce = WeakAllreduce(name, length, dtype, op=op, delivery="once", **options)
        divisor = comm.size if op == "mean" else 1
        rounds = [[2] * comm.size] if is_long else [[6] * comm.size, rng.integers(0, 9, comm.size)]
        for number, calls in enumerate(rounds):
            key = case, number, length, dtype
            check_round(comm, reduce, key, calls, length, dtype, divisor, staleness == 0)
        assert not reduce.flush().any(), case
        reduce.close()


@on_ranks(6)
def test_totals_are_exact_and_ranks_agree_on_shared_memory(comm, name):
    check_every_plan(comm, name)


@on_ranks(3, transports=["tcp"])
def test_totals_are_exact_and_ranks_agree_on_sockets(comm, name):
    check_every_plan(comm, name)


@pytest.mark.verbs
@on_ranks(3, transports=["verbs"])
def test_compressed_values_cross_a_nic(comm, name):
    for staleness in (0, 2):
        options = {"algorithm": "ring", "staleness": staleness, "compression": "int8"}
        reduce = WeakAllreduce(name, 4099, "float32", delivery="once", **options)
        check_round(comm, reduce, staleness, [4, 3, 5], 4099, "float32", 1, staleness == 0)
        reduce.close()


@on_ranks(6)
def test_bytes_on_the_wire(comm, name):
    def sent(**options):
        for _ in range(3):
            weak_allreduce(np.ones(6000, np.float32), name, delivery="once", **options)
            comm.barrier()  # Stale updates would otherwise merge, and more in one run than another.
        stats = ssp_coll.stats(name)
        comm.barrier()
        ssp_coll.release(name)
        return weak_allreduce(np.array([stats.bytes_sent, stats.bytes_received]), "bytes")

    for algorithm, staleness in [*((plan, 0) for plan in ALGORITHMS), ("direct", 2)]:
        terms = {"algorithm": algorithm, "staleness": staleness}
        plain = sent(**terms)[0]
        for compression, share in (("int8", 0.27), ("bfloat16", 0.51)):
            out, back = sent(compression=compression, **terms)
            assert 0.9 * share * plain < out <= share * plain, (terms, compression)
            assert 0 < back <= out


@on_ranks(6)
def test_what_is_not_finite_arrives_once_and_spares_its_neighbours(comm, name):
    for algorithm, staleness, compression in itertools.product(
        ("ring", "hypercube"), (0, 1), COMPRESSIONS
    ):
        options = {"algorithm": algorithm, "staleness": staleness, "compression": compression}
        ones = np.ones(1000, np.float32)
        odd = ones.copy()
        odd[[3, 500, 999]] = np.nan, np.inf, -np.inf
        inputs = [ones, odd if comm.rank == 1 else ones, ones, ones]
        results = [weak_allreduce(x, name, delivery="once", **options) for x in inputs]
        assert not np.isfinite(sum(results[:3])[[3, 500, 999]]).any()
        results.append(ssp_coll.flush(name))
        np.testing.assert_array_equal(sum(results), odd * 4 * comm.size)
        assert np.isfinite(results).sum(axis=0).min() == len(results) - 1
        ssp_coll.release(name)


@on_ranks(2)
def test_16_bit_floats(comm, name):
    x = np.linspace(-1, 1, 200).astype(np.float16)
    results = [weak_allreduce(x, name, delivery="once", compression="int8") for _ in range(5)]
    total = np.sum([*results, ssp_coll.flush(name)], axis=0, dtype=float)
    assert results[0].dtype == np.float16
    np.testing.assert_allclose(total, 10 * x.astype(float), atol=0.003)


@on_ranks(2)
def test_refusals(comm, name):
    for x, options, words in [
        (1.0, {"compression": "int4", "delivery": "once"}, "bfloat16, int8"),
        (1.0, {"compression": "int8"}, "delivery='once'"),
        (1.0, {"compression": "int8", "delivery": "latest"}, "delivery='once'"),
        (1, {"compression": "int8", "delivery": "once"}, "int64"),
        (1j, {"compression": "int8", "delivery": "once"}, "complex128"),
    ]:
        with pytest.raises(UsageError, match=words):
            weak_allreduce(x, name, **options)
    for _ in range(2):
        assert weak_allreduce(1.0, name, delivery="once", compression="int8") == 2
    with pytest.raises(UsageError, match="compression='int8', not None"):
        weak_allreduce(1.0, name, delivery="once")


def contribute(comm, calls):
    options = {"algorithm": "ring", "delivery": "once", "compression": "int8"}
    x = np.linspace(0, 1, 500)
    return sum(
        weak_allreduce(x, f"s={s}", staleness=s, **options) for _ in range(calls) for s in (0, 3)
    )


def flush_both(comm):
    return sum(ssp_coll.flush_all().values())


def end(comm):
    comm.close()


def test_a_rank_that_ends_hands_over_what_it_held_back():
    with Job(3) as job:
        early = job.run(contribute, 2)
        job.submit(end, ranks=[2])
        late = job.run(contribute, 1, ranks=[0, 1])
        for parts in zip(early, late, job.run(flush_both, ranks=[0, 1]), strict=False):
            np.testing.assert_allclose(sum(parts), 2 * 8 * np.linspace(0, 1, 500), atol=1e-12)


@on_ranks(6)
def test_a_call_that_contributes_nothing_keeps_its_remainders(comm, name):
    """A job with min_size makes such calls while ranks change."""
    reduce = WeakAllreduce(name, 500, "float64", delivery="once", compression="int8")
    x, idle = np.linspace(0, 1, 500), np.empty(500)
    first = reduce(x)
    reduce._state.pass_on(0, idle.ctypes.data, idle)
    np.testing.assert_allclose(first + idle + reduce.flush(), comm.size * x, atol=1e-12)
