"""The arguments, costs and errors of allgather, reduce-scatter, exchange and delayed results."""

import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ssp_coll
from ssp_coll import (
    DeadlockError,
    MismatchError,
    UsageError,
    converged,
    reduce_scatter,
    weak_allgather,
    weak_allreduce,
    weak_exchange,
)
from ssp_coll._plans import rows
from support.ranks import Job, on_ranks


def neighbours(comm):
    """In a line of ranks."""
    return [peer for peer in (comm.rank - 1, comm.rank + 1) if 0 <= peer < comm.size]


@pytest.mark.parametrize("size", [1, 2, 7, 16, 21])
def test_binomial_trees_reach_each_rank_once_from_few_peers(size):
    for build in rows.allgather, rows.reduce_scatter:
        programs = [build("binomial", rank, size, 1) for rank in range(size)]
        for root in range(size):
            nodes = [(rank, node) for rank in range(size) for node in programs[rank][root].nodes]
            sent = [(rank, reader) for rank, node in nodes for reader in node.readers]
            read = {(source, rank) for rank, node in nodes for source in node.inputs if source >= 0}
            assert sorted(sent) == sorted(read)
            assert len(sent) == size - 1
            assert all(
                (a - b) % size in (1, 2, 4, 8, 16) or (b - a) % size in (1, 2, 4, 8, 16)
                for a, b in sent
            )


@on_ranks(4)
def test_rows_in_place_overlapping_and_as_numbers(comm, name):
    everyone = np.arange(4.0 * 3000).reshape(4, 3000)
    for place in comm.rank, comm.rank, 3 - comm.rank, 3 - comm.rank:
        out = np.zeros_like(everyone)
        out[place] = everyone[comm.rank]
        assert weak_allgather(out[place], name, out=out) is out
        assert_array_equal(out, everyone)
        x = everyone * comm.rank
        reduce_scatter(x, f"{name} back", op="mean", out=x[place])
        assert_array_equal(x[place], everyone[comm.rank] * 1.5)
    assert ssp_coll.stats(name).clocks == dict.fromkeys(range(4), 4)
    for each in name, f"{name} back":
        assert ssp_coll.stats(each).bytes_sent == 4 * 3 * everyone[0].nbytes
    for _ in range(2):
        assert weak_allgather(comm.rank == 2, f"{name} flags").tolist() == [0, 0, 1, 0]
        assert weak_allgather(np.empty((0, 2)), f"{name} empty").shape == (4, 0, 2)
        halves = reduce_scatter(np.full((4, 2), comm.rank, "f2"), f"{name} halves", op="mean")
        assert_array_equal(halves, np.full(2, 1.5, "f2"), strict=True)


@on_ranks(4)
def test_each_block_has_its_own_shape_and_dtype_and_only_it_is_sent(comm, name):
    def block(sender, receiver, step):
        grid = np.arange(600 * (sender + 1)).reshape(-1, 2) + 10 * receiver + step
        return grid.astype("f4" if sender % 2 else "i8")[:, 1]

    peers = [*neighbours(comm), comm.rank]
    for step in range(5):
        got = weak_exchange({peer: block(comm.rank, peer, step) for peer in peers}, name)
        assert got.keys() == set(peers)
        for peer in peers:
            assert_array_equal(got[peer], block(peer, comm.rank, step), strict=True)
    stats = ssp_coll.stats(name)
    assert stats.clocks == dict.fromkeys(peers, 5)
    assert stats.bytes_sent == 5 * sum(block(comm.rank, p, 0).nbytes for p in neighbours(comm))
    pair = {1: {2: 1.5}, 2: {1: 7}}
    for _ in range(2):
        got = weak_exchange(pair.get(comm.rank, {}), f"{name} pair")
        assert got == {1: {2: 7}, 2: {1: 1.5}}.get(comm.rank, {})
    for number in np.float32(0.5), 1.5, 0:  # As in an allreduce, a number takes the name's dtype.
        assert weak_exchange({comm.rank ^ 1: number}, f"{name} edge") == {comm.rank ^ 1: number}


@on_ranks(4)
@pytest.mark.parametrize("staleness", [0, 2])
def test_a_slow_rank_holds_up_only_its_peers(comm, name, staleness):
    """Rank 0 stays at the barrier after one call. Rank 1 is its peer; ranks 2 and 3 run on."""
    peer, calls = comm.rank ^ 1, [1, 1 + staleness, 50, 50][comm.rank]
    for call in range(1, calls + 1):
        got = weak_exchange({peer: call}, name, staleness=staleness)
    assert max(1, calls - staleness) <= got[peer] == ssp_coll.stats(name).clocks[peer]
    comm.barrier()
    assert ssp_coll.flush(name) == {peer: [1 + staleness, 1, 50, 50][comm.rank]}


@on_ranks(4)
def test_a_rank_that_sat_a_round_out_takes_part_in_the_next(comm, name):
    sends = dict.fromkeys(neighbours(comm), comm.rank)
    if comm.rank != 1:
        assert weak_exchange(sends, name) == {peer: peer for peer in sends if peer != 1}
    ssp_coll.flush(name)
    assert weak_exchange(sends, name) == {peer: peer for peer in sends}


@on_ranks(4)
def test_one_call_leaves_a_loop_on_a_grid_at_any_step(comm):
    """Rank 0 leaves before its first step, and so has used none of the names."""
    with comm.split(0) as grid:
        row, column = grid.split(grid.rank // 2), grid.split(grid.rank % 2)
        for step in range(1, 1 + 3 * grid.rank):
            weak_exchange({1 - row.rank: step}, "halo", staleness=2, comm=row)
            weak_allgather(step, "steps", staleness=1, comm=column)
            assert not converged(1.0, "stop", tolerance=0, staleness=2, comm=grid)
        last = ssp_coll.flush_everything(comm=grid)
    assert last[row]["halo"] == [{}, {}, {1: 9}, {0: 6}][comm.rank]
    assert last[column]["steps"].tolist() == [[0, 6], [3, 9]][comm.rank % 2]
    assert last[grid]["stop"].tolist() == [False] * (2 if comm.rank else 0)


@on_ranks(4)
def test_bad_arguments_send_nothing(comm, name):
    x, peer = np.ones(3), comm.rank ^ 1
    weak_exchange({peer: x}, f"{name} halo")
    weak_allgather(x, f"{name} rows")
    for call, words in [
        (lambda: reduce_scatter(x, name), "one row for each of the 4 ranks"),
        (lambda: reduce_scatter(1.0, name), "one row for each"),
        (lambda: weak_allgather(x, name, out=x), r"has shape \(4, 3\)"),
        (lambda: weak_exchange([x], name), "must be a dict"),
        (lambda: weak_exchange({4: x}, name), "each peer must be an integer from 0 to 3"),
        (lambda: weak_exchange({0: np.array(["a"])}, name), "not supported"),
        (lambda: weak_exchange({}, f"{name} halo"), "first used with the peers"),
        (lambda: weak_exchange({peer: x[:2]}, f"{name} halo"), r"first used with shape \(3,\)"),
        (lambda: weak_exchange({peer: x}, f"{name} halo", staleness=1), "staleness=0, not 1"),
        (lambda: weak_exchange({peer: x}, f"{name} rows"), "first used with weak_allgather"),
        (lambda: weak_allreduce(x, f"{name} rows"), "first used with weak_allgather"),
        (lambda: weak_allreduce(x, name, staleness=2000, delivery="delayed"), "0 to 1024"),
        (lambda: converged(x, name, tolerance=1), "residual must be one real number"),
        (lambda: converged(np.array("0"), name, tolerance=1), "residual must be one real number"),
        (lambda: converged(1, name, tolerance="1"), "tolerance must be one real number"),
        (lambda: converged(1, name, tolerance=np.nan), "NaN"),
    ]:
        with pytest.raises(UsageError, match=words):
            call()
    assert weak_allreduce(1, name) == 4
    assert weak_exchange({peer: x * comm.rank}, f"{name} halo")[peer][0] == peer


def run_delayed(comm, name, straggler):
    rng, results = np.random.default_rng(comm.rank), []
    step = ssp_coll.WeakAllreduce(name, 500, "f4", staleness=3, op="mean", delivery="delayed")
    x = rng.standard_normal(500, "f4")
    for call in range(12):
        time.sleep(0.003 * (comm.rank == straggler(call)))
        out = np.empty_like(x) if call % 2 else None
        result = step(x, out) if call % 3 else step.start(x, out).wait()
        assert (result is None) == (call < 3)
        if result is not None:
            assert out is None or result is out
            results.append(result)
            x = x * np.float32(1.1) - result
    assert (step.clock, step.stats().calls, step.stats().staleness_histogram) == (12, 12, {3: 9})
    return np.concatenate([results, step.flush()])


@on_ranks(4)
def test_delayed_has_the_same_bits_whoever_straggles(comm, name):
    first = run_delayed(comm, name, lambda _: 0)
    second = run_delayed(comm, f"{name} again", lambda call: call % 4)
    assert first.shape == (12, 500)
    assert first.tobytes() == second.tobytes() == comm.broadcast(first).tobytes()


@on_ranks(4)
def test_delayed_waits_only_for_the_call_that_is_due(comm, name):
    step = ssp_coll.WeakAllreduce(name, (), "int64", staleness=2, delivery="delayed")
    results = [step(call) for call in range(1, 4 if comm.rank else 2)]
    request = step.start(4) if comm.rank else None
    comm.barrier()
    if request:
        assert (results, request.test()) == ([None, None, 4], False)
        with pytest.raises(UsageError, match="unfinished call"):
            step(5)
    comm.barrier()
    assert not request or request.wait() == 6  # Rank 0 is in its flush, and left out.
    assert step.flush().tolist() == ([9, 12] if comm.rank else [4])


@on_ranks(4)
def test_converged_needs_more_than_s_calls_in_a_row_on_every_rank(comm, name):
    residuals = np.zeros((14, 4))
    residuals[[2, 5, 10], [0, 3, 1]] = 1.0, np.nan, 0.51
    residuals[7] = 0.5
    for _ in range(2):
        said = [converged(row[comm.rank], name, tolerance=0.5, staleness=2) for row in residuals]
        assert np.flatnonzero(said).tolist() == [8 + 2, 9 + 2]
        ssp_coll.flush(name)


def name_one_side(comm):
    weak_exchange({0: {1: 1}, 1: {0: 1, 2: 1}, 2: {}}[comm.rank], "halo")


def disagree(comm):
    if comm.rank:
        weak_exchange({}, "mixed")
    else:
        weak_allreduce(1, "mixed", staleness=1, delivery="delayed")
        ssp_coll.flush("mixed")


def wait_for_a_slow_peer_beside_a_barrier(comm):
    """Rank 2 is behind and waits for rank 1, which is no cycle, since rank 1 waits for rank 0."""
    sends = {0: {1: 1}, 1: {0: 1}, 2: {}}[comm.rank]
    weak_exchange(sends, "pair")
    time.sleep(0.8 * (comm.rank == 0))
    if sends:
        weak_exchange(sends, "pair")
    comm.barrier()


def cross_two_calls(comm):
    if comm.rank == 0:
        weak_exchange({1: 1}, "pair")
    comm.barrier()


def test_errors_name_their_cause():
    with Job(3) as job:
        job.run(wait_for_a_slow_peer_beside_a_barrier)
        for function, error, words in [
            (name_one_side, MismatchError, "rank 2 does not name rank 1"),
            (disagree, MismatchError, "call is 'weak_allreduce' on rank 0"),
            (cross_two_calls, DeadlockError, "rank 0 waits in call 3 of 'pair' for rank 1"),
        ]:
            for outcome in job.attempt(function):
                assert isinstance(outcome.error, error), outcome.traceback
                assert words in str(outcome.error)
