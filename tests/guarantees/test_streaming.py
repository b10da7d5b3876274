"""Arrays that go through rings, a few pieces at a time."""

import random
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import ssp_coll
from support import guarantees
from support.guarantees import CHECKS, cross
from support.ranks import on_ranks
from support.streams import Trial

MIB = 1 << 20
SHORT_CHECKS = ("even_rounds", "equal_bits", "uneven_ends", "any_order", "bound_is_no_delay")


@on_ranks(2, 5, transports=("shm", "tcp"))
def test_guarantees_hold_as_rings_wrap(comm):
    algorithms = ["shard"] if comm.size == 2 else ["shard", "halving_doubling"]
    with guarantees.small_rings():
        for check in SHORT_CHECKS:
            CHECKS[check](Trial(comm, calls=4), cross(algorithms, (0, 2), lengths=[1501]))


@on_ranks(2, transports=("shm", "tcp"))
@pytest.mark.parametrize("delivery", ["once", "latest"])
def test_a_pair_may_flush_anywhere_in_a_pass(comm, name, delivery):
    """Short rounds of unequal lengths, in every form of call. Call k contributes one bit."""
    length, shared, own = 3001, random.Random(0), random.Random(comm.rank + 1)
    options = {"staleness": 3, "delivery": delivery, "algorithm": "shard"}
    with guarantees.small_rings():
        reduce = ssp_coll.WeakAllreduce(name, length, "int32", **options)
    for _ in range(300):
        calls = [shared.randint(1, 6) for _ in range(2)]
        bits = [[1 << 8 * rank + call for call in range(calls[rank])] for rank in range(2)]
        total = np.zeros(length, np.int32)
        for bit in bits[comm.rank]:
            x = reduce.buffer() if own.random() < 0.3 else np.empty(length, np.int32)
            x.fill(bit)
            result = reduce.start(x).wait() if own.random() < 0.3 else reduce(x)
            assert (result >> 8 * comm.rank & 0xFF == bit >> 8 * comm.rank).all()
            total += result
            if own.random() < 0.1:
                time.sleep(own.random() * 3e-4)
        if delivery == "once":
            assert (total + reduce.flush() == sum(map(sum, bits))).all()
        else:
            assert (reduce.flush() == bits[0][-1] + bits[1][-1]).all()
    reduce.close()


@on_ranks(5, transports=("shm", "tcp"))
def test_memory_is_within_its_allowance(comm, name):
    """With buffer() in use, and at a size for which a fifth stale array would show."""
    nbytes = 36 * MIB
    for staleness, arrays in (0, 2.5), (2, 4):
        options = {"staleness": staleness, "delivery": "once"}
        reduce = ssp_coll.WeakAllreduce(f"{name}{staleness}", nbytes // 4, "float32", **options)
        x = reduce.buffer()
        x.fill(1)
        assert (reduce(x) == comm.size).all()
        stats = reduce.stats()
        assert stats.copies == 0 and stats.memory_bytes <= arrays * nbytes + 32 * MIB
        reduce.close()


@on_ranks(2, 5)
@pytest.mark.parametrize("delivery", ["once", "latest"])
def test_sums_that_leave_a_side_out_never_subtract(comm, name, delivery):
    """An infinity would become a NaN on its own rank. 16-bit floats also widen here."""
    x = np.full(comm.size * 300, 2, np.float16)
    x[comm.rank :: 2 * comm.size] = np.inf
    options = {"staleness": 4, "delivery": delivery, "algorithm": "shard", "op": "mean"}
    with guarantees.small_rings():
        results = [ssp_coll.weak_allreduce(x, name, **options) for _ in range(6)]
    results.append(ssp_coll.flush(name))
    total = np.sum(results, axis=0, dtype=float) if delivery == "once" else results[-1]
    is_infinite = np.arange(len(x)) % (2 * comm.size) < comm.size
    expected = np.where(is_infinite, np.inf, 12 if delivery == "once" else 2)
    np.testing.assert_allclose(total, expected, rtol=2e-3)


@on_ranks(5, transports=("shm", "tcp"))
@pytest.mark.parametrize("algorithm", ["shard", "halving_doubling"])
def test_float_totals_are_whole_however_ranks_lag(comm, name, algorithm):
    """Floats have a kernel of their own. Lagging ranks send empty pieces, and leave two unread."""
    x, pauses = np.arange(3001, dtype=np.float32) * (comm.rank + 1), random.Random(comm.rank)
    options = {"staleness": 3, "delivery": "once", "algorithm": algorithm}
    total = np.zeros_like(x)
    for _ in range(30 + comm.rank):
        total += ssp_coll.weak_allreduce(x, name, **options)
        time.sleep(pauses.choice([0, 0, 0.002]))
    weight = sum((30 + rank) * (rank + 1) for rank in range(comm.size))
    assert np.array_equal(total + ssp_coll.flush(name), np.arange(len(x)) * weight)


@pytest.mark.cluster
@on_ranks(2, transports=("shm", "tcp"))
def test_two_gibibytes(comm, name):
    x = np.arange(1 << 29, dtype=np.int32)
    ssp_coll.weak_allreduce(x, name, out=x)
    assert ssp_coll.stats(name).memory_bytes <= x.nbytes + 32 * MIB
    ssp_coll.release(name)
    for start in range(0, len(x), 1 << 24):
        expected = 2 * np.arange(start, start + (1 << 24), dtype=np.int32)
        assert np.array_equal(x[start : start + (1 << 24)], expected)


@pytest.mark.verbs
@pytest.mark.parametrize("ranks", ["2", "3"])
def test_small_rings_on_verbs(ranks):
    script = Path(guarantees.__file__).with_name("check_guarantees.py")
    flags = "--small-rings --lengths 1501 --algorithms ring --staleness 0,2 --calls 3"
    command = ["ssp-run", "-n", ranks, "--transport", "verbs", script, *flags.split()]
    done = subprocess.run([*command, "--checks", "uneven_ends"], capture_output=True, timeout=170)
    assert f"guarantees hold on {ranks} ranks over verbs".encode() in done.stdout, done.stderr
