from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssp_coll.launch import LaunchOptions, launch
from ssp_mf._dataset import load
from ssp_mf._records import pack
from ssp_mf._schedule import Schedule

# A rank counts its visits of a row in its own column. Rank 1 lags as far as the exchange lets it.
COUNT_VISITS = """
import sys, time
import numpy as np
from ssp_mf._devices import Cpu
from ssp_mf._exchange import connect
from ssp_mf._job import Job
from ssp_mf._schedule import Schedule

sync, s = sys.argv[1], int(sys.argv[2])
unused = dict.fromkeys("straggler factors epochs clocks_per_epoch lr adaptive reg seed".split())
job = Job(ranks=2, sync=sync, staleness=s, algorithm="auto", **unused)
schedule = Schedule(np.array([8] * 20 + [100]), 7, 4)
assert (schedule.rounds, len(schedule.groups)) == (2, 3)
visits = np.zeros((42, 22))
with connect(job, schedule, np.zeros((22, 2), np.float32), Cpu()) as exchange:
    rank, items = exchange.comm.rank, exchange.items
    for clock in range(42):
        group = schedule.group_at(clock % 7)
        rows = np.r_[group.rows, 20] if group else np.r_[20]
        exchange.fetch(exchange.rows_to_fetch(rows))
        assert (items[rows, rank] == visits.sum(axis=0)[rows]).all()
        assert (items[rows, 1 - rank] >= visits[: max(0, clock - s)].sum(axis=0)[rows]).all()
        items[rows, rank] += 1
        visits[clock, rows] = 1
        time.sleep(0.005 * rank)
        exchange.submit(group)
    exchange.finish()
    assert (items.T == visits.sum(axis=0)).all()
"""


@pytest.mark.parametrize(("sync", "staleness"), [("ssp", 3), ("ssp", 9), ("mpi-pipelined", 5)])
def test_a_trained_row_has_every_update_older_than_the_bound(sync, staleness):
    Path("count.py").write_text(COUNT_VISITS)
    argv = ["count.py", sync, str(staleness)]
    assert launch(argv, LaunchOptions(ranks=2), needs_mpi="mpi" in sync) == 0


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    counts=st.lists(st.integers(1, 300), min_size=1, max_size=60),
    clocks=st.integers(1, 300),
    largest_visit=st.floats(0.1, 200),
    staleness=st.integers(0, 40),
)
def test_a_clock_trains_only_rows_that_it_exchanges(counts, clocks, largest_visit, staleness):
    random = np.random.default_rng(0)
    items = random.permutation(np.repeat(np.arange(len(counts)), counts))
    records = pack(np.sort(random.integers(0, 200, len(items))), items, np.arange(len(items)))
    schedule = Schedule(np.array(counts), clocks, largest_visit)
    renumbered = records.copy()
    schedule.renumber(renumbered)
    with mock.patch("ssp_mf._schedule._CHUNK_RATINGS", 1000):
        parts = schedule.deal(renumbered, random)
    assert len(parts) == clocks
    exchanged = np.zeros((clocks, len(counts) + 1), bool)
    for clock, part in enumerate(parts):
        for block in filter(None, (schedule.popular, schedule.group_at(clock))):
            exchanged[clock, block.rows] = True
        assert exchanged[clock, part["item"]].all() and exchanged[clock, -1]
    dealt = np.concatenate(parts)
    dealt["item"] = schedule.items[dealt["item"]]
    assert np.array_equal(np.sort(dealt, order="value"), records)
    # The ceilings count on no row being trained more often than this in any s + 1 clocks.
    so_far = np.cumsum(np.tile(exchanged[:, :-1], (staleness + 3, 1)), axis=0)
    most_visits = (so_far[staleness + 1 :] - so_far[: -staleness - 1]).max(axis=0)
    unseen = schedule.row_counts / exchanged[:, :-1].sum(axis=0) * most_visits
    assert (unseen <= 1.001 * schedule.unseen_ratings(staleness, staleness)).all()


def test_a_clock_exchanges_a_small_part_of_skewed_items():
    counts = load(None, None, (), 0).item_counts
    schedule = Schedule(counts, 10, 96)
    assert schedule.popular.size + schedule.groups[0].size < 0.15 * len(counts)
