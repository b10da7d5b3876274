"""The command line: what it refuses, what it would run, and `explain`."""

import os
import random
import re
import shlex
import sys
from pathlib import Path

import pytest

from ssp_coll._errors.catalogue import CATALOGUE
from ssp_coll._launchers import mpiexec as _mpiexec
from ssp_coll._launchers.base import place_ranks
from ssp_coll._tools.cli import main
from ssp_coll._tools.cli.explain import errors_page
from ssp_coll.launch import LaunchOptions, launch


@pytest.fixture
def ssp_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SSP_"))]:
        monkeypatch.delenv(name)
    Path("train.py").write_text("open('started', 'w')")

    def run(line):
        with pytest.raises(SystemExit) as exit_info:
            main(shlex.split(line), prog_name="ssp-run")
        assert not Path("started").exists()
        return exit_info.value.code, *capsys.readouterr()

    return run


def pretend_mpiexec(monkeypatch, version):
    """For a dry run, which asks only for the version."""
    path = Path("mpiexec").absolute()
    path.write_text(f"#!/bin/sh\necho '{version}'\n")
    path.chmod(0o755)
    monkeypatch.setattr(_mpiexec, "find_mpiexec", lambda environ: str(path))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("bnech -n 2", "Did you mean 'bench'?"),
        ("train.py", "ssp-run -n N train.py"),
        ("-n 2", "Missing argument 'SCRIPT'"),
        ("-n 0 train.py", "'-n'"),
        ("-n 2 trian.py", "There is no script 'trian.py'"),
        ("-n 2 bench", "A command comes first"),
        ("-n 2 python train.py", "Leave it out"),
        ("-n 2 -m no_such.module", "There is no module"),
        ("-n 2 --transport udp train.py", "'udp'"),
        ("-n 2 --topology train.py train.py", "[E107] Topology file"),
        ("-n 2 --trace train.py/traces train.py", "Cannot write traces"),
        ("-n 2 --dry-run --hosts=-oBad train.py", "has the entry"),
        ("-n 4 --dry-run --hosts a:1,b:2 train.py", "room for 3 of the 4"),
        ("-n 2 --dry-run --hosts a --hostfile train.py train.py", "Drop one"),
        ("-n 2 --dry-run --hosts a --launcher local train.py", "other hosts"),
        ("-n 2 --dry-run --hosts a:2 --launcher srun train.py", "srun takes neither"),
        ("-n 2 --dry-run --launcher srun train.py :", "':'"),
        ("-n 2 --grace nan train.py", "--grace must be"),
        ("explain E999", "no error code"),
    ],
)
def test_a_mistake_gets_one_line_and_starts_nothing(ssp_run, line, complaint):
    status, out, err = ssp_run(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert complaint in err


def test_a_bad_variable_is_refused_before_any_rank_starts(ssp_run, monkeypatch):
    monkeypatch.setenv("SSP_TIMEOUT", "soon")
    assert "[E107] SSP_TIMEOUT='soon'" in ssp_run("-n 2 train.py")[2]


def test_help_lists_options_and_commands(ssp_run):
    status, out, _ = ssp_run("--help")
    assert status == 0
    assert all(word in out for word in ("--hostfile", "-m ", "explain", "mf"))


def test_a_local_dry_run_prints_a_line_for_each_rank(ssp_run):
    lines = [
        shlex.split(line) for line in ssp_run("-n 2 --dry-run train.py '$x y'")[1].splitlines()
    ]
    assert [line[-4:] for line in lines] == [[sys.executable, "-u", "train.py", "$x y"]] * 2
    assert "RANK=1" in lines[1]


def test_srun_is_chosen_in_an_allocation_but_not_in_one_of_its_tasks(ssp_run, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert "srun --ntasks=64 " in ssp_run("-n 64 --dry-run train.py")[1]
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert "srun" not in ssp_run("-n 2 --dry-run train.py")[1]
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    assert "--overlap" in ssp_run("-n 2 --dry-run train.py")[1]


@pytest.mark.parametrize(
    ("allocation", "ranks", "expected"),
    [
        ("JOB_CPUS_PER_NODE=16 CPUS_PER_TASK=16", 8, ["--cpus-per-task=2"]),
        ("JOB_CPUS_PER_NODE=16 CPUS_PER_TASK=16", 17, ["--overcommit"]),
        ("JOB_CPUS_PER_NODE=8(x2),3 CPUS_PER_TASK=3", 6, ["--cpus-per-task=2"]),
        ("JOB_CPUS_PER_NODE=64(x2) CPUS_PER_TASK=4 NTASKS=8", 8, ["--cpus-per-task=4"]),
        ("JOB_CPUS_PER_NODE=64(x2) CPUS_PER_TASK=4 NTASKS=8", 16, ["--cpus-per-task=2"]),
        ("JOB_CPUS_PER_NODE=4(x2)", 8, []),
        ("JOB_CPUS_PER_NODE=4(x2)", 9, ["--overcommit"]),
        ("JOB_CPUS_PER_NODE=8 NTASKS=4", 6, ["--overcommit"]),
    ],
)
def test_the_ranks_share_the_allocations_cpus(ssp_run, monkeypatch, allocation, ranks, expected):
    for setting in f"JOB_ID=7 {allocation}".split():
        monkeypatch.setenv(*f"SLURM_{setting}".split("="))
    words = ssp_run(f"-n {ranks} --dry-run train.py")[1].split()
    assert [word for word in words if word.startswith(("--cpus", "--overc"))] == expected
    assert ("--unset=SLURM_CPUS_PER_TASK" in words) == ("PER_TASK" in allocation)


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("HYDRA build details:", ["-hosts a:3,b:2", "-f train.py"]),
        ("mpiexec (Open MPI) 5.0.8", ["--host a:3,b:2", "--hostfile train.py", "-x SSP_SECRET "]),
    ],
)
def test_each_mpiexec_gets_its_own_flags_and_no_secret(ssp_run, monkeypatch, version, expected):
    pretend_mpiexec(monkeypatch, version)
    monkeypatch.setenv("SSP_SECRET", "hunter2")
    out = ssp_run("-n 5 --dry-run --hosts a,b train.py")[1]
    out += ssp_run("-n 5 --dry-run --hostfile train.py train.py")[1]
    assert all(text in out for text in expected)
    assert "hunter2" not in out


def test_a_command_that_needs_mpi_gets_mpiexec_or_an_error(ssp_run, monkeypatch, capsys):
    pretend_mpiexec(monkeypatch, "HYDRA")
    assert launch(["train.py"], LaunchOptions(2, dry_run=True), needs_mpi=True) == 0
    assert "mpiexec -n 2" in capsys.readouterr().out
    with pytest.raises(ValueError, match="needs MPI"):
        launch(["train.py"], LaunchOptions(2, launcher="local"), needs_mpi=True)
    monkeypatch.setattr(_mpiexec, "find_mpiexec", lambda environ: None)
    with pytest.raises(ValueError, match=r"ssp-coll\[mpich\]"):
        launch(["train.py"], LaunchOptions(2), needs_mpi=True)


def test_ranks_are_spread_evenly_and_within_each_count():
    generator = random.Random(0)
    for _ in range(300):
        limits = [0, *generator.choices([0, 0, 1, 4], k=generator.randrange(5))]
        generator.shuffle(limits)
        hosts = ",".join(f"h{i}:{limit}" if limit else f"h{i}" for i, limit in enumerate(limits))
        ranks = generator.randint(1, 30)
        placed = dict(place_ranks(hosts, ranks))
        counts = [placed.get(f"h{i}", 0) for i in range(len(limits))]
        shares = [count for count, limit in zip(counts, limits, strict=True) if not limit]
        assert sum(counts) == ranks
        assert max(shares) - min(shares) <= 1
        assert all(count <= limit for count, limit in zip(counts, limits, strict=True) if limit)


def test_explain_knows_every_code(ssp_run):
    listing = ssp_run("explain")[1]
    for code, entry in CATALOGUE.items():
        assert code in listing
        assert entry.fix.split()[0] in ssp_run(f"explain {code.lower()}")[1]


@pytest.mark.parametrize("name", ["CollectiveTimeout", "ssp_coll.collectivetimeout:"])
def test_explain_takes_an_exceptions_name(ssp_run, name):
    status, out, _ = ssp_run(f"explain {name}")
    assert (status, re.findall(r"(?m)^(E\d+):", out)) == (0, ["E210", "E211"])


def test_the_errors_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "errors.md"
    assert page.read_text() == errors_page(), (
        "python -m ssp_coll._tools.cli.explain > docs/errors.md"
    )
