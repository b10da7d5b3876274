"""The ledger, on which the guarantee tests rest, accepts what is allowed and nothing else."""

import numpy as np
import pytest

from support.clocks import Case, Ledger

CALLS = [9, 9, 9]


def delivered(case, clocks):
    """All that a rank has received once it has each rank's contributions up to its clock."""
    total = np.zeros(case.length, np.int64)
    for rank, clock in enumerate(clocks):
        ledger = Ledger(case, rank, CALLS, "key")
        made = [ledger.next_contribution() for _ in range(clock)]
        total += sum(made if case.delivery == "once" else made[-1:])
    return total


def replay(case, history, damage=lambda result: result):
    ledger, before = Ledger(case, 0, CALLS, "key"), 0
    for clocks in history:
        ledger.next_contribution()
        result = delivered(case, clocks) - before
        ledger.check_result(damage(result))
        before += result if case.delivery == "once" else 0
    return ledger


@pytest.mark.parametrize("delivery", ["latest", "once"])
def test_allowed_history(delivery):
    ledger = replay(Case("direct", 1, delivery), [(1, 1, 2), (2, 1, 3), (3, 2, 3)])
    assert (ledger.seen.T == [3, 2, 3]).all()


@pytest.mark.parametrize("delivery", ["latest", "once"])
@pytest.mark.parametrize(
    ("staleness", "history", "guarantee"),
    [
        (3, [(1, 1, 0)], 1),
        (1, [(1, 1, 1), (2, 1, 1), (3, 2, 1)], 1),
        (0, [(1, 2, 1)], 2),
        (1, [(1, 1, 1), (1, 2, 2)], 3),
        (1, [(1, 2, 1), (2, 1, 1)], 4),
    ],
)
def test_forbidden_history(delivery, staleness, history, guarantee):
    with pytest.raises(AssertionError, match=f"guarantee {guarantee}:"):
        replay(Case("direct", staleness, delivery), history)


def test_damaged_results():
    case = Case("direct", 2, "once")
    mixed = np.where(np.arange(case.length) < 5, *(delivered(case, (1, c, 1)) for c in (1, 2)))
    for damage in (
        lambda r: 2 * r,
        lambda r: np.roll(r, 1),
        lambda r: r ^ 1 << 20,
        lambda _: mixed,
    ):
        with pytest.raises(AssertionError, match="guarantee 5:"):
            replay(case, [(1, 1, 1)], damage)
    replay(Case("ring", 2, "once"), [(1, 1, 1)], lambda _: mixed)
