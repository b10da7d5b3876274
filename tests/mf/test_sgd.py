from collections import Counter

import numpy as np
import pytest

from ssp_mf import _sgd
from ssp_mf._dataset import assign_users
from ssp_mf._records import UNKNOWN, Scale, as_bytes, pack


def problem(factors):
    random = np.random.default_rng(factors)
    users, items = (random.normal(0, 0.3, (n, factors + 1)).astype(np.float32) for n in (5, 7))
    records = pack(random.integers(0, 5, 60), random.integers(0, 7, 60), random.normal(size=60))
    steps = (random.uniform(0.01, 0.05, shape).astype(np.float32) for shape in ((5, 4), (7, 4), 7))
    return records, users, items, *steps


@pytest.mark.parametrize("factors", [0, 3, 8, 16, 21, 32, 64])
def test_training_is_textbook_sgd(factors):
    records, users, items, user_steps, item_steps, ceilings = problem(factors)
    p, q, squares = users.astype(float), items.astype(float), 0.0

    def moved(row, other, error, step, ceiling=np.inf):
        rates = np.append(np.full(factors, min(step[0], ceiling)), step[2])
        penalties = np.append(np.full(factors, step[1]), step[3])
        return row + rates * (error * np.append(other[:-1], 1) - penalties * row)

    for u, i, rating in records.tolist():
        error = rating - (p[u, :-1] @ q[i, :-1] + p[u, -1] + q[i, -1])
        squares += error**2
        p[u], q[i] = (
            moved(p[u], q[i], error, user_steps[u]),
            moved(q[i], p[u], error, item_steps[i], 0.75 * ceilings[i]),
        )
    arguments = users, items, user_steps, item_steps, ceilings
    assert _sgd.train(as_bytes(records), *arguments, 0.75, False) == pytest.approx(squares, 1e-5)
    np.testing.assert_allclose(users, p, atol=1e-5)
    np.testing.assert_allclose(items, q, atol=1e-5)


@pytest.mark.parametrize("factors", [0, 1, 5, 32])
def test_curvature_is_nearly_the_top_eigenvalue(factors):
    random = np.random.default_rng(factors)
    for rank in (1, 3, 40):
        rows = random.normal(size=(128, rank)) @ random.normal(size=(rank, factors + 1))
        top = np.linalg.eigvalsh(rows[:, :-1].T @ rows[:, :-1] / 128).max(initial=0)
        assert 0.75 * top <= _sgd.curvature(rows.astype(np.float32)) <= 1.001 * top
    assert _sgd.curvature(np.zeros((0, factors + 1), np.float32)) == 0


@pytest.mark.parametrize(("field", "row"), [("user", 5), ("item", 7), ("item", -1)])
def test_training_refuses_a_row_that_does_not_exist(field, row):
    records, *arguments = problem(4)
    records[field][30] = row
    with pytest.raises(IndexError):
        _sgd.train(as_bytes(records), *arguments, 1, False)


def test_prediction_falls_back_on_biases_and_is_clipped():
    _, users, items, *_ = problem(11)
    records = pack([1, UNKNOWN, 1, UNKNOWN], [2, 2, UNKNOWN, UNKNOWN], 0)
    full = users[1, :-1] @ items[2, :-1] + users[1, -1] + items[2, -1]
    expected = 3 + 2 * np.array([full, items[2, -1], users[1, -1], 0])
    np.testing.assert_allclose(Scale(3, 2, -9, 9).predict(records, users, items), expected, 1e-5)
    assert set(Scale(3, 2, 8, 9).predict(records, users, items)) == {8}


def test_shuffle_is_a_uniform_permutation():
    orders = Counter()
    for seed in range(3000):
        records = pack(np.arange(3), 0, 0)
        _sgd.shuffle(as_bytes(records), seed)
        orders[tuple(records["user"])] += 1
    assert len(orders) == 6 and min(orders.values()) > 420
    records = pack(*[np.arange(1000)] * 3)
    _sgd.shuffle(as_bytes(records), 1)
    assert abs(np.corrcoef(records["user"], np.arange(1000))[0, 1]) < 0.1
    assert np.array_equal(np.sort(records), pack(*[np.arange(1000)] * 3))


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_ranks_get_equal_numbers_of_ratings(ranks):
    counts = np.sort(np.random.default_rng(0).lognormal(4, 1.2, 600)).astype(int) + 1
    loads = np.bincount(assign_users(counts, ranks), counts, ranks)
    assert loads.max() < 1.01 * loads.min()
