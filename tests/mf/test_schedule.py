import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ssp_mf._dataset import load
from ssp_mf._records import pack
from ssp_mf._schedule import Schedule


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    counts=st.lists(st.integers(1, 300), min_size=1, max_size=60),
    clocks=st.integers(1, 300),
    largest_visit=st.floats(0.1, 96),
    staleness=st.integers(0, 40),
)
def test_a_clock_trains_only_rows_that_it_exchanges(counts, clocks, largest_visit, staleness):
    random = np.random.default_rng(0)
    items = random.permutation(np.repeat(np.arange(len(counts)), counts))
    records = pack(np.sort(random.integers(0, 200, len(items))), items, np.arange(len(items)))
    schedule = Schedule(np.array(counts), clocks, largest_visit)
    renumbered = records.copy()
    schedule.renumber(renumbered)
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
    assert (unseen <= 1.001 * schedule.unseen_ratings(staleness)).all()


def test_a_clock_exchanges_a_small_part_of_skewed_items():
    counts = load(None, None, (), 0).item_counts
    schedule = Schedule(counts, 10, 96)
    assert schedule.popular.size + schedule.groups[0].size < 0.15 * len(counts)
