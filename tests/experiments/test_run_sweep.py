"""The sweep's bookkeeping, on runs whose figures are known."""

import csv
import json
import math
import sys
from html.parser import HTMLParser

import pytest

from ssp_coll import UsageError
from ssp_coll.experiments import Goal, Outcome, Point, RankTime, Setting, Straggler, run_sweep

MPI, S0, S4 = Setting(ranks=2, mode="mpi"), Setting(ranks=2), Setting(ranks=2, staleness=4)


def halving(setting, seed, metric="loss"):
    """The loss halves at every step, which takes 8, 6 or 2 seconds, plus the seed."""
    pace = (8 if setting.mode == "mpi" else 6 - setting.staleness) + seed
    return Outcome(
        seconds=4.0 * pace,
        curves={metric: [Point(step, step * pace, 0.5**step) for step in (1, 2, 3, 4)]},
        ranks=[RankTime(1.0, 2.0), RankTime(1.0, 4.0, 0.5)],
        staleness_histogram={0: 1, setting.staleness: 3},
    )


@pytest.fixture
def sweep(tmp_path):
    def sweep(run=halving, settings=(S0, S4, MPI), seeds=(0, 1), **changes):
        options = {"title": "A sweep", "parameters": {"lr": 0.1}, "goal": Goal(target=0.25)}
        return run_sweep(settings, seeds, run, out=tmp_path, **options | changes)

    return sweep


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


def results(directory):
    return json.loads((directory / "results.json").read_text(), parse_constant=pytest.fail)


def csv_rows(directory):
    with (directory / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def never(setting, seed):
    pytest.fail("a finished run was repeated")


def test_figures_are_paired_by_seed_against_mpi(sweep, no_plots, tmp_path, capsys):
    assert sweep() == 0
    mpi, _, stale = results(tmp_path)["summary"]["settings"]
    assert (mpi["setting"]["mode"], mpi["baseline"], stale["best"]) == ("mpi", True, True)
    assert stale["seconds_to_target"] == {"mean": 5, "sd": pytest.approx(2**0.5), "n": 2}
    assert stale["speedup"]["mean"] == (8 / 2 + 9 / 3) / 2
    means = [stale[name]["mean"] for name in ("steps_to_target", "final", "collective_seconds")]
    assert means == [2, 0.0625, 3]
    row = csv_rows(tmp_path)[-1]
    assert (row["speedup"], row["parameter.lr"], row["format_version"]) == ("3.0", "0.1", "2")
    assert row["machine.cpu"] == results(tmp_path)["machine"]["cpu"]
    printed = capsys.readouterr().out
    assert "Best: ssp s=4 reaches the target in 5.00 s, 3.50 times as fast as mpi" in printed
    assert "pip install 'ssp-coll[report]'" in printed


def test_each_condition_has_its_own_baseline(sweep, no_plots, tmp_path):
    slow = Straggler.parse("rotate:1")
    sweep(settings=[MPI, S4, *(Setting(ranks=2, staleness=s, straggler=slow) for s in (4, 0))])
    speedups = [row["speedup"]["mean"] for row in results(tmp_path)["summary"]["settings"]]
    assert speedups == pytest.approx([1, 3.5, 1, (6 / 2 + 7 / 3) / 2])


@pytest.mark.parametrize(
    ("goal", "target", "steps"),
    [(Goal(), 0.06313, 4), (Goal(maximize=True), 0.06187, 1), (Goal(target=0.01), 0.01, None)],
)
def test_a_new_goal_judges_the_old_runs(sweep, no_plots, tmp_path, goal, target, steps):
    sweep()
    sweep(never, goal=goal)
    summary = results(tmp_path)["summary"]
    assert summary["goal"]["target"] == pytest.approx(target, abs=1.1e-5)
    assert (summary["settings"][0]["steps_to_target"] or {}).get("mean") == steps


def test_an_interrupted_sweep_resumes(sweep, no_plots, tmp_path):
    calls = []

    def run(setting, seed):
        calls.append((setting, seed))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return halving(setting, seed)

    with pytest.raises(KeyboardInterrupt):
        sweep(run)
    sweep(run)
    assert len(calls) == 7 and calls[2] == calls[3]
    assert len(csv_rows(tmp_path)) == 6


def test_failed_runs_are_retried_and_diverged_ones_are_not(sweep, no_plots, tmp_path, capsys):
    def unlucky(setting, seed):
        if (setting, seed) == (S4, 1):
            return Outcome(curves={"loss": [Point(1, 1, 0.1), Point(2, 2, math.nan)]})
        return Outcome(status="failed") if setting == MPI else halving(setting, seed)

    assert sweep(unlucky) == 1
    printed = capsys.readouterr().out
    assert "ssp s=4 diverged (seed 1): Lower the step size or the staleness" in printed
    assert "2/2 failed" in printed and "Best: ssp s=0" in printed
    assert sweep(lambda setting, seed: (halving if setting == MPI else never)(setting, seed)) == 0
    assert [row["status"] for row in csv_rows(tmp_path)] == ["ok"] * 5 + ["diverged"]


def test_results_of_another_experiment_are_left_alone(sweep, no_plots, tmp_path):
    sweep()
    before = results(tmp_path)
    with pytest.raises(UsageError, match=r"lr was 0\.1 and is now 0\.2"):
        sweep(never, parameters={"lr": 0.2})
    assert results(tmp_path) == before


@pytest.mark.parametrize("key", ["cpu", "cores", "ssp_coll"])
def test_runs_made_elsewhere_are_judged_but_not_extended(sweep, no_plots, tmp_path, key):
    sweep(lambda setting, seed: Outcome(status="failed") if seed else halving(setting, seed))
    before = results(tmp_path)
    before["machine"][key] = "another"
    (tmp_path / "results.json").write_text(json.dumps(before))
    with pytest.raises(UsageError, match=f"lacks 3 of the 9 runs.*{key} was 'another'"):
        sweep(never, seeds=range(3))
    assert results(tmp_path) == before
    assert sweep(never, goal=Goal(target=0.5)) == 1
    after = results(tmp_path)
    assert (after["machine"], after["runs"]) == (before["machine"], before["runs"])
    assert after["summary"]["settings"][0]["steps_to_target"]["mean"] == 1
    assert csv_rows(tmp_path)[0][f"machine.{key}"] == "another"


def test_a_sweep_in_which_all_failed_does_not_block_the_corrected_one(sweep, no_plots):
    assert sweep(lambda *_: Outcome(status="failed")) == 1
    assert sweep(parameters={"lr": 0.2}) == 0


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("results.json", '{"format": "ssp-coll sweep", "format_version": 3}'),
        ("results.json", "[1, 2"),
        ("report.html", "mine"),
    ],
)
def test_foreign_files_are_not_overwritten(sweep, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=name):
        sweep(never)
    assert (tmp_path / name).read_text() == text


def test_two_sweeps_cannot_share_a_directory(sweep):
    with pytest.raises(UsageError, match="Another sweep"):
        sweep(lambda *_: sweep(never))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_keeps_text_as_text(sweep, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    pytest.importorskip("jinja2")
    text = '=1+1 "><script>x</script> $\\nonsense{$ \x1b[2J'
    sweep(
        lambda setting, seed: halving(setting, seed, text),
        settings=[MPI, Setting(ranks=2, mode=f"_{text}", staleness=1)],
        title=text,
        parameters={"note": text, "offset": -1},
    )
    page = Page((tmp_path / "report.html").read_text())
    assert text in page.text and "script" not in dict(page.tags)
    links = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    assert len(links) == 4 and all(link.startswith("data:image/svg+xml") for link in links)
    for plot in ("time", "steps", "ranks", "staleness"):
        assert (tmp_path / f"{plot}.png").read_bytes().startswith(b"\x89PNG")
    row = csv_rows(tmp_path)[0]
    assert row["metric"] == row["parameter.note"] == f"'{text}"
    assert row["parameter.offset"] == "-1"
    assert "\x1b" not in "".join(capsys.readouterr())
