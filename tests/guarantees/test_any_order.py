"""Collectives of very different sizes, begun in any order."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ssp_coll import WeakAllreduce, weak_allreduce
from support.clocks import seeded
from support.ranks import on_ranks

SIZES = (256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 512 << 10, 1 << 20)
ROUNDS = 200


@on_ranks(8)
@pytest.mark.parametrize("staleness", [0, 2])
def test_eight_ranks_start_eight_collectives_in_orders_of_their_own(comm, name, staleness):
    """A contribution is a ramp, plus the clock in its rank's own byte."""
    rng = seeded(comm.rank, staleness)
    options = {"staleness": staleness, "delivery": "latest"}
    collectives = [WeakAllreduce(f"{name}-{n}", (n // 8,), "i8", **options) for n in SIZES]
    ramps = [np.arange(n // 8) * n for n in SIZES]
    for clock in range(1, ROUNDS + 1):
        mark = np.uint64(clock << 8 * comm.rank).astype("i8")
        requests = {i: collectives[i].start(ramps[i] + mark) for i in rng.permutation(len(SIZES))}
        for i in rng.permutation(len(SIZES)):
            clocks = (requests[i].wait() - comm.size * ramps[i]).view(np.uint8)
            assert max(1, clock - staleness) <= clocks.min()
            # A peer cannot be further ahead than the bound lets it be.
            assert clocks.max() <= min(ROUNDS, clock + staleness + bool(staleness))
            assert (clocks[comm.rank :: 8] == clock).all()
    for collective, ramp in zip(collectives, ramps, strict=True):
        assert ((collective.flush() - comm.size * ramp).view(np.uint8) == ROUNDS).all()
        collective.close()


def small_calls_within(huge, x, name):
    """Whether small calls began and ended in the midst of a huge call's sending and receiving."""
    before = huge.stats()
    sent, received = set(), set()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(huge, x, x)
        while weak_allreduce(int(not call.done()), name):
            stats = huge.stats()
            sent.add(stats.bytes_sent - before.bytes_sent)
            received.add(stats.bytes_received - before.bytes_received)
        call.result()
    return all(len(parts - {0, x.nbytes}) > 1 for parts in (sent, received))


@on_ranks(2, transports=("shm", "tcp"))
def test_huge_collective_does_not_starve_a_small_one(comm, name):
    x = np.ones(16 << 20, "f4")
    huge = WeakAllreduce(name, x.shape, x.dtype, op="mean")
    huge(x, out=x)
    small = f"{name}-small"
    # On a busy machine, the huge one may pass while the other thread is off its core.
    tries = (small_calls_within(huge, x, small) for _ in range(200))
    assert any(weak_allreduce(int(overtook), small) for overtook in tries)
    assert (x == 1).all()
    huge.close()
