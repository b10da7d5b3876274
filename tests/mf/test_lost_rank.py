"""`mf train` when a rank is killed."""

from pathlib import Path

import numpy as np
import pytest

from ssp_mf._model import Model

SHORT = "--epochs", 6, "--clocks-per-epoch", 4, "--factors", 8


def test_survivors_take_up_a_lost_ranks_users_and_the_model_has_them_all(mf, train, small):
    result = train("-n", 3, "--data", small, *SHORT, "--straggler", "kill:0:6", "--save", "m.npz")
    assert [epoch["epoch"] for epoch in result["history"]] == [1, 2, 3, 4, 5, 6]
    assert len(result["ranks"]) == 2
    assert sum(rank["n_train"] for rank in result["ranks"]) == result["n_train"]
    whole = train("-n", 1, "--data", small, *SHORT, "--save", "whole.npz")
    assert result["test_rmse"] == pytest.approx(whole["test_rmse"], abs=0.02)
    biases = [Model.load(Path(name)).users[:, -1] for name in ("m.npz", "whole.npz")]
    assert np.corrcoef(biases)[0, 1] > 0.95


@pytest.mark.cluster
@pytest.mark.parametrize(("sync", "staleness"), [("ssp", 0), ("ssp", 2), ("table", 2)])
def test_a_replacement_gets_its_users_back(train, movielens, sync, staleness, monkeypatch):
    """The latency makes the job outlast the replacement's start."""
    monkeypatch.setenv("SSP_LATENCY_MS", "40")
    options = "--sync", sync, "--staleness", staleness, "--min-size", 3, "--restarts", 1
    result = train("-n", 4, *movielens, *options, "--straggler", "kill:2:95")
    assert len(result["ranks"]) == 4 and result["test_rmse"] <= 0.850
    assert sum(rank["n_train"] for rank in result["ranks"]) == result["n_train"]


def test_mpi_cannot_go_on(mf, small):
    done = mf("train", "-n", 2, "--data", small, "--sync", "mpi", "--min-size", 1, status=2)
    assert "cannot go on without a rank" in done.stderr
