import pytest


@pytest.fixture(scope="module")
def mpi_rmse(train, movielens):
    result = train("-n", 4, *movielens, "--sync", "mpi")
    assert (result["n_train"], result["n_test"], result["n_users"]) == (90_753, 10_083, 610)
    return result["test_rmse"]


@pytest.mark.parametrize(("sync", "staleness"), [("ssp", 0), ("table", 0), ("table", 2)])
def test_factors_learn_on_movielens(train, movielens, mpi_rmse, sync, staleness):
    result = train("-n", 4, *movielens, "--sync", sync, "--staleness", staleness)
    # Biases alone reach 0.859.
    assert 0.83 < result["test_rmse"] <= 0.850 and mpi_rmse <= 0.850
    if (sync, staleness) == ("ssp", 0):
        assert result["test_rmse"] == pytest.approx(mpi_rmse, abs=0.001)


@pytest.mark.parametrize("staleness", [2, 8])
def test_latency_costs_no_accuracy(train, movielens, mpi_rmse, staleness, monkeypatch):
    """With latency the bound is really reached. At staleness 0, latency changes no bit."""
    monkeypatch.setenv("SSP_LATENCY_MS", "5")
    result = train("-n", 4, *movielens, "--staleness", staleness)
    assert result["test_rmse"] == pytest.approx(mpi_rmse, abs=0.003)
    assert result["test_rmse"] <= 0.850


def test_defaults_beat_a_constant_step_on_movietweetings(train, movietweetings):
    result = train("-n", 2, "--data", movietweetings)
    assert (result["n_users"], result["n_items"], result["n_test"]) == (16_554, 10_506, 10_000)
    assert result["test_rmse"] < 1.55  # --lr 0.01 ends at 1.553.


@pytest.mark.verbs
@pytest.mark.timeout(600)
def test_trains_over_verbs(train, movielens):
    short = "--epochs", 2, "--factors", 8, "--clocks-per-epoch", 5, "--staleness", 2
    result = train("-n", 2, "--transport", "verbs", *movielens, *short)
    assert [rank["transport"] for rank in result["ranks"]] == ["verbs", "verbs"]
    assert result["test_rmse"] < 0.9 < result["global_mean_rmse"]
