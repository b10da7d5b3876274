"""staleness="auto": its rule on a simulated job, and its promises on real ranks."""

import json
import time

import numpy as np
import pytest

import ssp_coll
from ssp_coll import MismatchError, Table, UsageError, WeakAllreduce, weak_allreduce
from ssp_coll._engine import BoundRule
from support.clocks import Case
from support.ranks import Job, on_ranks
from support.streams import Stream, Trial

CEILING = 16


def simulate(work, fixed=None, transit=0.03):
    """`work[t, r]` is rank r's time before call t. Gives the job's time, lags and bounds."""
    steps, ranks = work.shape
    rules = [BoundRule(CEILING) for _ in range(ranks)]
    made, paces = np.zeros((steps, ranks)), np.zeros((steps, ranks), bool)
    lags, bounds = np.zeros((steps, ranks), int), np.zeros((steps, ranks), int)
    now, waited, hears = np.zeros(ranks), np.zeros(ranks), np.zeros(ranks, bool)
    for t in range(steps):
        made[t] = now + work[t]
        for r, rule in enumerate(rules):
            if t > 1:
                rule.adapt(made[t, r] - made[t - 1, r], waited[r], lags[t - 1, r], bool(hears[r]))
            bounds[t, r], paces[t, r] = fixed or rule.value, rule.sets_the_pace
        for r in range(ranks):
            peers = np.arange(ranks) != r
            now[r] = max(made[t, r], made[max(0, t - bounds[t, r]), peers].max() + transit)
            heard = (made[: t + 1, peers] + transit <= now[r]).sum(axis=0) - 1
            lags[t, r], hears[r] = t - heard.min(), paces[heard, np.flatnonzero(peers)].any()
        waited = now - made[t]
    return now.max(), lags, bounds


def steps_of(seed, ranks, steps=300, chance=0.0, pause=0, slow=0.0):
    rng = np.random.default_rng(seed)
    work = rng.uniform(1, 1.06, (steps, ranks)) + pause * (rng.random((steps, ranks)) < chance)
    work[:, 0] += slow
    return work


@pytest.mark.parametrize("ranks", [2, 8])
def test_rule_keeps_up_with_the_ceiling_under_pauses_and_latency(ranks):
    for seed, (chance, pause) in enumerate([(0.1, 10), (0.05, 20), (0.02, 10), (0.3, 3)]):
        work = steps_of(seed, ranks, chance=chance, pause=pause)
        assert simulate(work)[0] <= 1.15 * simulate(work, CEILING)[0], (chance, pause)
    # Every rank waits at every step, as behind a slow rank, but here more staleness helps.
    work = steps_of(0, ranks)
    seconds, lags, _ = simulate(work, transit=5)
    assert seconds <= 1.15 * simulate(work, CEILING, transit=5)[0]
    assert lags.mean() <= 8


@pytest.mark.parametrize("slow", [0.3, 3])
def test_rule_follows_a_change_within_100_steps(slow):
    pauses, behind = steps_of(0, 4, 200, 0.1, 10), steps_of(1, 4, 200, slow=slow)
    seconds, lags, _ = simulate(behind)
    assert seconds <= 1.05 * simulate(behind, CEILING)[0] and lags[:, 1:].mean() <= 2
    _, lags, bounds = simulate(np.concatenate([pauses, behind, pauses]))
    assert bounds[100:200].mean() >= 12 and bounds[500:].mean() >= 12
    assert bounds[300:400].max() <= 2


class AutoCase(Case):
    @property
    def options(self):
        return super().options | {"staleness": "auto", "max_staleness": self.staleness}


@on_ranks(3)
def test_the_guarantees_hold_at_the_ceiling(comm, name):
    for case in (AutoCase("ring", 5, "once"), AutoCase("direct", 3, "latest")):
        stream = Stream(Trial(comm), case, name)
        stream.begin_round([60] * comm.size)
        for _ in range(60):
            stream.dawdle()
            stream.call()
            stats = stream.collective.stats()
            assert stats.last_staleness <= stats.bound <= case.staleness
        stream.flush()
    exact = Stream(Trial(comm), AutoCase("ring", 0, "once"), name)
    exact.run([3] * comm.size)
    assert exact.collective.stats().bound == 0


def steppers(name, ceiling):
    """Ways to take a step under "auto", each with the stats of its name."""
    auto = {"staleness": "auto", "max_staleness": ceiling}
    reduce = WeakAllreduce(f"{name} array", (), "f8", delivery="once", **auto)
    table = Table(f"{name} table", 4, 1, **auto)

    def read_and_tick():
        table.get([0, 1, 2, 3])
        table.clock()

    return [(lambda: reduce(1.0), reduce.stats), (read_and_tick, table.stats)]


@on_ranks(3)
def test_a_rank_may_run_ahead_to_the_ceiling_while_its_peers_wait_for_it(comm, name):
    polled = WeakAllreduce(name, (), "f8", staleness="auto", max_staleness=4, delivery="once")

    def poll():
        request = polled.start(1.0)
        while not request.test():
            time.sleep(0.005)

    for step, stats in [*steppers(name, 4), (poll, polled.stats)]:
        step()
        assert stats().bound == 1
        for _ in range(4 if comm.rank == 0 else 0):
            step()
        comm.barrier()
        assert stats().bound == (4 if comm.rank == 0 else 1)


@on_ranks(3)
def test_the_bound_rises_after_pauses_and_falls_behind_a_slow_rank(comm, name):
    for step, stats in steppers(name, 6):
        bounds = []
        for clock in range(140):
            pauses = clock < 30 and clock % 10 == 3 * comm.rank
            time.sleep(0.05 if pauses else 0.015 if clock >= 30 and comm.rank == 0 else 0.002)
            step()
            bounds.append(stats().bound)
        assert max(bounds[:30]) >= 4, bounds
        assert min(bounds[30:]) <= 2 or comm.rank == 0, bounds
        comm.barrier()


@on_ranks(3)
def test_arguments(comm, name):
    for options, words in [
        ({"staleness": "Auto"}, "or 'auto'"),
        ({"staleness": "auto", "max_staleness": -1}, "max_staleness"),
        ({"staleness": "auto", "max_staleness": 2.0}, "max_staleness"),
    ]:
        with pytest.raises(UsageError, match=words):
            weak_allreduce(1.0, name, delivery="once", **options)
        with pytest.raises(UsageError, match=words):
            Table(name, 1, 1, **options)
    with pytest.raises(UsageError, match="needs a delivery"):
        weak_allreduce(1.0, name, staleness="auto")
    for _ in range(2):
        weak_allreduce(1.0, name, staleness="auto", delivery="once")
        weak_allreduce(1.0, f"{name} fixed", staleness=20, delivery="once")
    with pytest.raises(UsageError, match="max_staleness=16, not 8"):
        weak_allreduce(1.0, name, staleness="auto", max_staleness=8, delivery="once")
    assert ssp_coll.stats(f"{name} fixed").bound == 20


def open_with_own_terms(comm):
    options = {"staleness": 4 if comm.rank else "auto", "max_staleness": 4, "delivery": "once"}
    with pytest.raises(MismatchError) as caught:
        weak_allreduce(1.0, "x", **options)
    return str(caught.value)


def test_a_mismatch_names_the_arguments_as_they_were_given():
    with Job(2) as job:
        for message in job.run(open_with_own_terms):
            assert "'x': staleness is 'auto' on rank 0 but 4 on rank 1." in message


def run_ahead(comm):
    for _ in range(5 if comm.rank == 0 else 1):
        weak_allreduce(1.0, "x", staleness="auto", max_staleness=4, delivery="once")
    comm.barrier()


def test_the_trace_has_the_bound_over_time(tmp_path):
    with Job(2, launcher="ssp-run", flags=["--trace", tmp_path]) as job:
        job.run(run_ahead)
        job.end()
        assert job.statuses() == [0]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    counted = [event for event in events if event["ph"] == "C" and event["pid"] == 0]
    assert [event["args"]["bound"] for event in counted] == [1, 2, 4]
