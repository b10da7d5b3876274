"""`ssp-run bench` on real ranks. These check what it reports, never how fast it was."""

import json
import os
import statistics

import pytest

from support.ssp_run import ssp_run

QUICK = "-n 2 --iters 4 --rounds 3 --forms persistent,named,buffer"


@pytest.fixture
def bench(tmp_path):
    def run(flags, **options):
        words = f"bench {QUICK} --json out.json {flags}".split()
        output = ssp_run(*words, cwd=tmp_path, **options).stdout
        return json.loads((tmp_path / "out.json").read_text()), output

    return run


def test_rows_have_the_columns_of_nccl_tests(bench):
    report, output = bench("-n 3 -b 8 -e 2M -f 512 -d double -o avg --peers none")
    rows = [line.split() for line in output.splitlines() if not line.startswith("#")]
    assert [row[:4] for row in rows] == [
        [str(size), str(size // 8), "float64", "mean"] for size in (8, 4096, 2**21)
    ]
    time, algbw, busbw, wrong = map(float, rows[-1][4:8])
    assert algbw == pytest.approx(2**21 / time / 1000, rel=0.01, abs=0.01)
    assert busbw == pytest.approx(algbw * 4 / 3, abs=0.02)
    assert wrong == report["wrong"] == 0
    assert (report["format_version"], report["ranks"], report["transport"]) == (1, 3, "shm")


@pytest.mark.parametrize(
    "collective",
    [pytest.param("allgather", marks=pytest.mark.cluster), "reduce_scatter", "exchange"],
)
def test_the_other_collectives_are_checked_beside_mpi(bench, collective):
    pytest.importorskip("mpi4py")
    report, _ = bench(f"-n 3 --collective {collective} --forms named --sizes 40K -o avg --rounds 1")
    assert {name: r["wrong"] for name, r in report["rows"][0]["results"].items()} == {
        "named": 0,
        "mpi": 0,
    }


@pytest.mark.parametrize(
    "flags",
    [
        "--staleness 2 -d bfloat16 --algorithm ring",
        "--staleness 1 -d complex64 -o prod --transport tcp",
    ],
)
def test_stale_results_are_checked(bench, flags):
    report, _ = bench(f"--sizes 8,100K --peers none {flags}")
    assert [r["wrong"] for row in report["rows"] for r in row["results"].values()] == [0] * 6


@pytest.mark.parametrize("staleness", [0, 2])
def test_wrong_values_fail_the_benchmark(bench, tmp_path, staleness):
    (tmp_path / "sitecustomize.py").write_text(
        "import ssp_coll\n"
        "right = ssp_coll.weak_allreduce\n"
        "def wrong(x, name, **options):\n"
        "    return right(x + 1 if name.startswith('Named') else x, name, **options)\n"
        "ssp_coll.weak_allreduce = wrong\n"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    report, output = bench(f"--sizes 64 --peers none --staleness {staleness}", env=env, status=1)
    assert report["wrong"] >= 2 * 16 and "FAILED in named\n" in output


def test_mpi_takes_turns_under_the_same_sleeps(bench, tmp_path):
    pytest.importorskip("mpi4py")
    pytest.importorskip("matplotlib")
    report, output = bench(
        "--sizes 8,4K -o mean --staleness 2 --compute 1 --straggler rotate:4 "
        "--peers mpi,mpi-pipelined --plot out.png"
    )
    assert report["wrong"] == 0 and "time/ideal" in output
    for row in report["rows"]:
        results = row["results"]
        # Every step of a blocking allreduce has a straggler, and every other step of one rank.
        assert results["mpi"]["ideal_us"] >= 5000 and results["persistent"]["ideal_us"] >= 3000
        pairs = zip(results["mpi"]["rounds_us"], results["named"]["rounds_us"], strict=True)
        assert row["speedup"]["named"]["mpi"] == statistics.median(a / b for a, b in pairs)
    first, second = (row["speedup"]["buffer"]["mpi-pipelined"] for row in report["rows"])
    mean = report["geomean_speedup"]["buffer"]["mpi-pipelined"]
    assert mean == pytest.approx((first * second) ** 0.5)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_gloo_takes_turns(bench):
    pytest.importorskip("torch")
    report, _ = bench("--sizes 4K -o max -d int32 --peers gloo")
    assert report["rows"][0]["results"]["gloo"]["wrong"] == 0
    assert report["libraries"]["gloo"].startswith("torch")


def test_calibration_and_cpu_use(tmp_path):
    flags = "-n 2 --sizes 8 --peers none --rounds 1 --idle --json o"
    ssp_run("bench", *flags.split(), cwd=tmp_path)
    report = json.loads((tmp_path / "o").read_text())
    assert report["rows"][0]["results"]["persistent"]["calls"] >= 2
    shares = report["cpu_share"]["persistent"]
    assert 0 < shares["idle"] < 0.5 and 0 < shares["waiting"] < 0.5


@pytest.mark.verbs
@pytest.mark.timeout(900)  # Python starts six times, and slowly in an emulated guest.
def test_each_verbs_switch_shows_in_the_work_per_call(bench):
    def work(switches):
        flags = f"--transport verbs --peers none --forms persistent --sizes 8 --iters 64 {switches}"
        report, output = bench(flags)
        assert "doorbells" in output
        return report["rows"][0]["results"]["persistent"]["per_call"]

    on, off = work(""), work("--inline 0 --signal-every 1 --poll-batch 1")
    assert on["verbs.inline_posts"] >= 1 > off["verbs.inline_posts"]
    assert on["verbs.signaled"] < 0.25 and off["verbs.signaled"] >= 1
    assert off["verbs.multi_completion_polls"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-b 4X", "not a size"),
        ("-b 2K -e 1K", "above the last"),
        ("-d int32 -o mean", "no mean of int32"),
        ("-d half --peers mpi", "another --datatype"),
        ("--json absent/out.json", "Cannot write"),
        ("--signal-every 9999", "from 1 to"),
    ],
)
def test_bad_options_are_refused_once(tmp_path, flags, cause):
    complaint = ssp_run("bench", "-n", 2, *flags.split(), cwd=tmp_path, status=2).stderr
    assert complaint.count(cause) == 1 and "Traceback" not in complaint


def test_more_ranks_than_cores_and_a_latency_are_stated(tmp_path):
    def on_one_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    flags = "bench -n 2 --sizes 8 --rounds 1 --iters 2 --latency 5 --json b.json"
    printed = ssp_run(*flags.split(), cwd=tmp_path, preexec_fn=on_one_core).stdout
    assert "ranks outnumber cores" in printed and "delayed by 5 ms" in printed
    (result,) = json.loads((tmp_path / "b.json").read_text())["rows"][0]["results"].values()
    assert result["time_us"] > 2500
