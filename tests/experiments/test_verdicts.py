"""A report says no more than its runs show."""

import csv
import json
import os
import random
import sys

import pytest

from ssp_coll.experiments import Goal, Outcome, Point, RankTime, Setting, run_sweep

MPI, S0, S4 = Setting(ranks=1, mode="mpi"), Setting(ranks=1), Setting(ranks=1, staleness=4)
FALLING = (0.8, 0.4, 0.2)


def outcome(pace, values=FALLING, metric="loss", **more):
    curve = [Point(step, step * pace, value) for step, value in enumerate(values, 1)]
    return Outcome(seconds=len(values) * pace, curves={metric: curve}, **more)


def stale_is_faster(values=FALLING, metric="loss"):
    return lambda setting, seed: outcome(8 - setting.staleness + seed / 10, values, metric)


@pytest.fixture
def report(tmp_path, capsys, monkeypatch):
    """Gives the printed text, and the rows of the JSON's summary."""

    def report(run, settings=(S0, S4), seeds=2, plots=False, **goal):
        if not plots:
            monkeypatch.setitem(sys.modules, "matplotlib", None)
        run_sweep(
            settings, range(seeds), run, out=tmp_path, title="", parameters={}, goal=Goal(**goal)
        )
        summary = json.loads((tmp_path / "results.json").read_text())["summary"]
        return capsys.readouterr().out, summary["settings"]

    return report


@pytest.mark.parametrize(
    ("values", "metric", "maximize", "advice"),
    [
        ((0.5, 0.4, 0.9), "hits", False, "add --maximize"),
        ((0.9,), "val_acc", False, "add --maximize"),
        (FALLING, "loss", True, "drop --maximize"),
    ],
)
def test_a_goal_that_points_the_wrong_way_gets_no_best(report, values, metric, maximize, advice):
    text, rows = report(stale_is_faster(values, metric), maximize=maximize)
    assert advice in text and "Best" not in text and not any(row["best"] for row in rows)
    assert "Best: ssp s=4" in report(pytest.fail, maximize=not maximize)[0]


def test_an_accuracy_that_ends_below_its_first_record_gets_no_best(report):
    text, rows = report(stale_is_faster((0.951, 0.96, 0.95), "accuracy"))
    assert "add --maximize" in text and not any(row["best"] for row in rows)


def test_a_score_that_training_lowers_is_judged(report):
    assert "Best: ssp s=4" in report(stale_is_faster(FALLING, "brier_score"))[0]


def test_a_lead_within_the_spread_is_no_best(report):
    text, rows = report(lambda setting, seed: outcome(8 - setting.staleness / 10 + seed))
    assert "No clear best: ssp s=4" in text and "Within the spread of it: ssp s=0" in text
    assert [row["tied"] for row in rows] == [True, True]


def test_one_seed_gives_no_best(report):
    assert "One seed cannot tell a lead from chance" in report(stale_is_faster(), seeds=1)[0]
    text, rows = report(stale_is_faster())
    assert "Best: ssp s=4" in text and not any(row["tied"] for row in rows)


def test_a_run_that_falls_back_is_noted(report):
    def run(setting, seed):
        return outcome(8 - setting.staleness, (0.8, 0.4, 0.7 if setting == S4 and seed else 0.2))

    text, rows = report(run, target=0.5)
    assert "1/2 fell back" in text and "No clear best" in text
    assert [row["fell_back"] for row in rows] == [0, 1]


@pytest.mark.parametrize(("more_ranks", "more_cores", "noted"), [(1, 0, 1), (0, 0, 0), (1, 1, 0)])
def test_more_ranks_than_cores_are_noted(report, more_ranks, more_cores, noted):
    here = len(os.sched_getaffinity(0))
    settings = [Setting(ranks=here + more_ranks, mode=mode) for mode in ("mpi", "ssp")]
    text, rows = report(lambda *_: outcome(1, cores=here + 1 if more_cores else None), settings)
    assert (f"on only {here} core" in text, "MPI spins" in text, rows[0]["crowded"]) == (noted,) * 3


def test_runs_under_two_mpis_keep_their_own_rows(report, tmp_path):
    report(lambda *_: outcome(1, mpi_library="MPICH 5"), [MPI])
    text, rows = report(lambda *_: outcome(3, mpi_library="Open MPI 5"), [MPI], seeds=4)
    found = [(row["mpi_library"], row["seconds"]["mean"], row["ok"]) for row in rows]
    assert found == [("MPICH 5", 3, 2), ("Open MPI 5", 9, 2)]
    assert "mpi (Open MPI 5)" in text
    with (tmp_path / "results.csv").open() as file:
        assert {row["mpi_library"] for row in csv.DictReader(file)} == {"MPICH 5", "Open MPI 5"}


def test_both_times_come_with_their_share_of_the_baselines(report):
    def run(setting, seed):
        library, blocked = (4, 2) if setting == S0 else (1, 0.2)
        return outcome(2, ranks=[RankTime(1, library)], blocked_seconds=[blocked])

    text, (_, stale) = report(run)
    assert (stale["collective_ratio"]["mean"], stale["blocked_ratio"]["mean"]) == (0.25, 0.1)
    assert "1.00 ± 0.00 (25%)" in text and "0.200 ± 0.000 (10%)" in text


def test_the_baseline_runs_with_its_best_variant(report):
    def run(setting, seed):
        tuned = setting.variant == (("lr", "0.3"),)
        return outcome(8 - setting.staleness, FALLING if tuned else (0.9, 0.8, 0.7))

    variants = [
        Setting(ranks=1, staleness=s, variant={"lr": lr}) for lr in (0.1, 0.3) for s in (0, 4)
    ]
    text, _ = report(run, variants)
    assert "loss ≤ 0.202" in text
    assert (
        "Best: ssp s=4 lr=0.3 reaches the target in 12.0 s, 2.00 times as fast as ssp s=0 lr=0.3"
        in text
    )


def test_a_baseline_that_marks_few_steps_is_noted(report):
    def run(setting, seed):
        return outcome(1, FALLING if setting == S0 else (0.2,))

    text, _ = report(run, [Setting(ranks=1, mode="baseline"), S0])
    assert "The baseline counted 1 steps and others 3" in text


@pytest.mark.parametrize("case", range(12))
def test_any_runs_are_judged_alike_when_read_back(report, case):
    draw = random.Random(case)

    def run(setting, seed):
        return outcome(
            draw.uniform(1, 2) / (1 + setting.staleness),
            [draw.random() / step for step in range(1, draw.randint(1, 9))],
            status=draw.choice(["ok"] * 9 + ["diverged"]),
            transport=draw.choice(["shm"] * 9 + ["tcp"]),
        )

    settings = [MPI, S0, S4, Setting(ranks=1, variant={"b": 1, "a": 2})]
    text, rows = report(run, settings, seeds=3)
    assert report(pytest.fail, settings, seeds=3) == (text, rows)
    assert sum(row["ok"] + row["diverged"] for row in rows) == 12
    clear = [row for row in rows if row["best"] and not (row["tied"] or row["fell_back"])]
    assert ("Best:" in text) == bool(clear) and not any(row["diverged"] for row in clear)


def test_the_page_plots_a_second_metric_and_the_bound_and_has_the_notes(report, tmp_path):
    pytest.importorskip("matplotlib")

    def run(setting, seed):
        bounds = [[Point(0, 0, 1), Point(1, 1, 7), Point(3, 3, 7)]] if setting.staleness else []
        curves = outcome(1).curves | outcome(1, metric="accuracy").curves
        return Outcome(curves=curves, cores=1, bounds=bounds)

    report(run, [Setting(ranks=2), Setting(ranks=2, staleness="auto")], plots=True)
    page = (tmp_path / "report.html").read_text()
    assert "mean bound 5.0" in page and "s=auto" in (tmp_path / "bound.svg").read_text()
    assert "Accuracy against time" in page and "accuracy" in (tmp_path / "metric-2.svg").read_text()
    assert "2 ranks shared 1 core" in page and 'class="best"' not in page
