import json
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ssp_coll.experiments import Straggler
from ssp_mf._model import Model

QUICK = "--factors", 8, "--epochs", 6, "--reg", 0.03


def errors(result):
    return [epoch["test_rmse"] for epoch in result["history"]]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def with_mpi(train, small):
    return train("-n", 3, "--data", small, *QUICK, "--sync", "mpi")


def test_json_describes_the_run(with_mpi):
    counts = [
        with_mpi[key] for key in ("format_version", "n_train", "n_test", "n_users", "n_items")
    ]
    assert counts == [1, 18_000, 2_000, 200, 300]
    assert [epoch["epoch"] for epoch in with_mpi["history"]] == [1, 2, 3, 4, 5, 6]
    seconds = [epoch["seconds"] for epoch in with_mpi["history"]]
    assert seconds == sorted(seconds) and seconds[-1] == with_mpi["train_seconds"] > 0
    assert errors(with_mpi)[-1] == with_mpi["test_rmse"] < 0.7 * with_mpi["global_mean_rmse"]
    shares = [rank["n_train"] for rank in with_mpi["ranks"]]
    assert sum(shares) == 18_000 and max(shares) < 1.01 * min(shares)


@pytest.mark.parametrize("mode", [("--algorithm", "ring"), ("--sync", "mpi-pipelined")])
def test_staleness_0_follows_mpi_in_every_epoch(train, small, with_mpi, mode):
    result = train("-n", 3, "--data", small, *QUICK, *mode)
    assert errors(result) == pytest.approx(errors(with_mpi), abs=1e-5)


@pytest.mark.parametrize("sync", ["ssp", "table", "mpi-pipelined"])
def test_stale_ranks_end_with_one_model(train, mf, small, sync):
    """Ranks score with their own items and the file has rank 0's, so a lost update shows."""
    options = "--sync", sync, "--staleness", 3, "--straggler", "random:0.2:2", "--save", "model"
    result = train("-n", 3, "--data", small, "--test", small, *QUICK, *options)
    assert result["test_rmse"] < 0.7 * result["global_mean_rmse"]
    assert result["n_test_trained"] == 20_000
    rows = mf("predict", "--model", "model", "--data", small).stdout.splitlines()
    truth, predicted = (np.loadtxt(x, delimiter=",", skiprows=1)[:, 2] for x in (small, rows))
    assert np.sqrt(np.mean((truth - predicted) ** 2)) == pytest.approx(
        result["test_rmse"], abs=1e-5
    )
    straggler = Straggler.parse("random:0.2:2")
    for rank, report in enumerate(result["ranks"]):
        delays = [straggler.delay(seed=0, rank=rank, size=3, clock=clock) for clock in range(60)]
        assert result["train_seconds"] > report["straggler_seconds"] >= sum(delays) > 0
        blocked = report["blocked_seconds"]
        assert blocked is None if "mpi" in sync else 0 <= blocked < report["collective_seconds"]
        assert 0 < max(map(int, report["staleness_histogram"])) <= 3


@pytest.mark.parametrize("sync", ["ssp", "table", "mpi-pipelined"])
def test_divergence_stops_the_run_and_saves_nothing(train, small, sync):
    options = "--sync", sync, "--staleness", 2, "--lr", 2, "--epochs", 10**6, "--save", "model"
    result = train("-n", 3, "--data", small, *options, status=1)
    assert (result["status"], result["test_rmse"]) == ("diverged", None)
    assert "Lower --lr" in result["message"] and not Path("model").exists()


@pytest.mark.parametrize("step", [(), ("--lr", 0.01)])
def test_popular_items_stay_stable_at_the_full_staleness(train, mf, step):
    mf("generate", "--out", "dense.csv", "--ratings", 100_000, "--users", 10_000, "--items", 40)
    options = "--sync mpi-pipelined --staleness 8 --clocks-per-epoch 20 --epochs 6 --factors 8"
    result = train("-n", 4, "--data", "dense.csv", *options.split(), *step)
    assert result["test_rmse"] < (0.95 if step else 0.75) * result["global_mean_rmse"]


def test_the_adaptive_step_converges_in_a_few_epochs_and_staleness_costs_little(train, mf):
    mf("generate", "--out", "big.csv", "--ratings", 500_000, "--users", 2500, "--items", 2000)
    options = "-n", 2, "--data", "big.csv", "--reg", 0.03, "--epochs", 6
    constant = train(*options, "--lr", 0.01)
    fresh, stale = (train(*options, "--sync", "mpi-pipelined", "--staleness", s) for s in (0, 8))
    assert errors(fresh)[2] < min(0.47, constant["test_rmse"])
    assert stale["test_rmse"] < fresh["test_rmse"] + 0.003
    assert [run["settings"]["adaptive"] for run in (constant, fresh)] == [False, True]


def test_the_adaptive_step_survives_a_long_tail(train, small):
    rows = np.loadtxt(small, delimiter=",", skiprows=1)
    rows[:, 2] = np.ceil(np.exp(1.5 * rows[:, 2] + np.random.default_rng(0).normal(-3, 1, 20_000)))
    np.savetxt("plays.txt", rows, "%d")
    result = train("-n", 2, "--data", "plays.txt", "--epochs", 10)
    assert result["test_rmse"] < 1.1 * result["global_mean_rmse"]


def test_ratings_out_of_100_train_with_the_defaults(train, small):
    np.savetxt("wide.txt", np.loadtxt(small, delimiter=",", skiprows=1) * [1, 1, 20], "%d")
    result = train("-n", 1, "--data", "wide.txt")
    assert 8 < result["test_rmse"] < 0.7 * result["global_mean_rmse"]


def test_more_ranks_than_users_and_repeated_pairs(train):
    Path("tiny.csv").write_text("a,x,1\na,y,2\na,x,5\n")
    Path("test.csv").write_text("b,z,3\n")
    result = train("-n", 3, "--data", "tiny.csv", "--test", "test.csv", "--epochs", 1)
    assert (result["n_train"], result["n_repeated"], result["n_test_unknown"]) == (2, 1, 1)
    assert result["test_rmse"] == 0.5


def test_checkpoint_resumes_after_a_kill_on_other_ranks(train, mf, small):
    options = ["--data", small, "--factors", 8, "--checkpoint", "state", "--checkpoint-every", 2]
    slow = ["-n", 2, "--staleness", 2, "--epochs", 1000, "--straggler", "fixed:0:5"]
    with subprocess.Popen(["ssp-run", "mf", "train", *map(str, options + slow)]) as process:
        try:
            wait_for(Path("state").exists)
            assert list(Path("tmp").glob(".ssp-mf-*"))
        finally:
            process.kill()
    wait_for(lambda: not list(Path("tmp").glob(".ssp-mf-*")))
    before = [epoch._asdict() for epoch in Model.load(Path("state")).history]
    epochs = "--epochs", len(before) + 3
    result = train("-n", 3, *options, *epochs)
    assert result["history"][:-3] == before
    unbroken = train("-n", 1, *options[:4], *epochs)
    assert errors(result)[-3:] == pytest.approx(errors(unbroken)[-3:], abs=0.02)
    assert train("-n", 1, *options, *epochs)["history"] == result["history"]
    refused = mf("train", "-n", 1, *options, *epochs, "--seed", 1, status=2)
    assert "another split" in refused.stderr


@pytest.mark.parametrize("step", [(), ("--lr", 0.05)])
def test_a_resumed_run_at_staleness_0_repeats_an_unbroken_one(mf, small, step):
    command = "train", "-n", 2, "--data", small, "--factors", 8, *step
    mf(*command, "--epochs", 5, "--save", "unbroken")
    mf(*command, "--epochs", 2, "--checkpoint", "resumed")
    assert " was " not in mf(*command, "--epochs", 5, "--checkpoint", "resumed").stderr
    unbroken, resumed = Model.load(Path("unbroken")), Model.load(Path("resumed"))
    assert np.array_equal(unbroken.users, resumed.users)
    assert np.array_equal(unbroken.items, resumed.items)


def test_a_checkpoint_without_settings_goes_on_with_the_adaptive_step(mf, small):
    command = "train", "-n", 1, "--data", small, "--checkpoint", "model"
    mf(*command, "--epochs", 1, "--lr", 0.01)
    replace(Model.load(Path("model")), settings={}).save(Path("model"))
    assert "which now are adaptive and 0.08" in mf(*command, "--epochs", 3).stderr
    first, _, last = Model.load(Path("model")).history
    assert last.test_rmse < 0.7 * first.test_rmse


def test_train_says_what_would_mislead(mf, small):
    """Noise can only be overfitted, so the first epoch is the best."""
    rows = np.loadtxt(small, int, delimiter=",", skiprows=1, usecols=(0, 1))
    rows = np.column_stack([rows, np.random.default_rng(0).integers(1, 6, len(rows))])
    np.savetxt("train.txt", rows[np.arange(len(rows)) % 10 > 0], "%d")
    np.savetxt("test.txt", [*rows[::10], *rows[1:4]], "%d")
    command = "train", "-n", 1, "--data", "train.txt", "--test", "test.txt", "--checkpoint", "model"
    first = mf(*command, "--epochs", 1)
    assert "also in the training data: 3." in first.stderr and "3 test pairs" in first.stdout
    assert "was better" not in first.stdout
    second = mf(*command, "--epochs", 9, "--lr", 0.05, "--reg", 0)
    assert "--lr was adaptive, and from here on is 0.05." in second.stderr
    assert "--reg was 0.08, and from here on is 0.0." in second.stderr
    assert "Epoch 1 was better" in second.stdout
    model = Model.load(Path("model"))
    users = np.repeat(model.user_ids, np.diff(model.liked_starts))
    liked = zip(map(int, users), map(int, np.take(model.item_ids, model.liked_items)), strict=True)
    tested = np.loadtxt("test.txt", int)
    assert set(liked) == {(u, i) for u, i, rating in tested.tolist() if rating > model.scale.mean}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("--data", "bad.csv"), "bad.csv, line 2: the rating 'x'"),
        (("--data", "clicks.csv"), "is 1. That is implicit feedback"),
        (("--data", "missing.csv"), "does not exist"),
        (("--data", "bad.csv", "--save", "bad.csv"), "would be overwritten"),
        (("--json", "bad.csv/result"), "Cannot write"),
        (("--sync", "mpi", "--staleness", 2), "mpi-pipelined"),
        (("--straggler", "fixed:4:10"), "the last rank is 3"),
        (("--lr", "nan"), "finite"),
    ],
)
def test_bad_input_is_refused_once_in_one_line(mf, arguments, expected):
    Path("bad.csv").write_text("1,2,3\n1,3,x\n")
    Path("clicks.csv").write_text("1,2,1\n1,3,1\n2,3,1\n")
    [line] = mf("train", "-n", 4, *arguments, status=2).stderr.splitlines()
    assert expected in line


def test_compare_runs_mpi_and_three_bounds_then_resumes(mf):
    command = "compare", "-n", 2, "--epochs", 3, "--out", "report"
    first = mf(*command)
    assert "generated" in first.stderr and "epoch 3/3" in first.stderr
    runs = json.loads(Path("report/results.json").read_text())["runs"]
    found = [(run["setting"]["mode"], run["setting"]["staleness"], run["status"]) for run in runs]
    assert found == [("mpi", 0, "ok"), ("ssp", 0, "ok"), ("ssp", 2, "ok"), ("ssp", 8, "ok")]
    assert Path("report/report.html").exists()
    again = mf(*command)
    assert "epoch 3/3" not in again.stderr and again.stdout == first.stdout


def test_compare_sweeps_modes_seeds_and_rank_counts(mf, small):
    grid = "--sync table,mpi-pipelined --staleness 1 --seeds 2 --rank-counts 3 --target 5"
    mf("compare", "-n", 2, "--data", small, "--epochs", 1, "--out", "report", *grid.split())
    runs = json.loads(Path("report/results.json").read_text())["runs"]
    found = {(run["setting"]["mode"], run["setting"]["ranks"], run["seed"]) for run in runs}
    assert found == {(m, n, s) for m in ("table", "mpi-pipelined") for n in (2, 3) for s in (0, 1)}
    assert all(run["status"] == "ok" for run in runs)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_whole_sweep_quietly(number):
    command = "ssp-run mf compare -n 2 --sync ssp --epochs 4 --straggler fixed:0:200"
    with subprocess.Popen(
        command.split(),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any("epoch 1/4" in line for line in process.stderr)
        process.send_signal(number)
        rest = process.stderr.read()
    assert process.returncode == 128 + number and "[2/3]" not in rest and "Traceback" not in rest


def test_without_the_extra_help_works_and_mf_says_what_to_install():
    hide = "import sys; sys.modules.update(pyarrow=None, scipy=None, mpi4py=None)"
    program = [sys.executable, "-c", f"{hide}; from ssp_coll._tools.cli import main; main()"]
    helped = subprocess.run([*program, "--help"], capture_output=True, text=True, check=True)
    assert "matrix factorizations" in helped.stdout
    refused = subprocess.run([*program, "mf", "train", "-n", "1"], capture_output=True, text=True)
    assert refused.returncode == 2 and "pip install 'ssp-coll[mf]'" in refused.stderr
