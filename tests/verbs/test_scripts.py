"""The scripts that build, test and try verbs, as a user without a NIC meets them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nanobind

ROOT = Path(__file__).parents[2]


def run_script(*command, **variables):
    variables = {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )


def test_headers_that_are_installed_after_a_first_build_change_the_next(tmp_path):
    def builds_verbs():
        done = run_script(
            *("cmake", "-GNinja", "-B", tmp_path / "build", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"),
            f"-DCMAKE_CXX_FLAGS=-I{tmp_path}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dnanobind_DIR={nanobind.cmake_dir()}",
        )
        assert done.returncode == 0, done.stderr
        return "-DRDMA_HAS_VERBS" in (tmp_path / "build/compile_commands.json").read_text()

    header = tmp_path / "infiniband/verbs.h"  # stands in front of the system's
    header.parent.mkdir()
    header.write_text("#error not installed\n")
    assert not builds_verbs()
    header.write_text("")
    assert builds_verbs()


def run_test_verbs(tmp_path, startup_code):
    """Collects two files, under a rig that has no kernel and so starts no guest."""
    (tmp_path / "sitecustomize.py").write_text(startup_code)
    return run_script(
        *("scripts/test-verbs", "tests/pytorch", "tests/verbs/test_transport.py"),
        SSP_VENV=sys.prefix,
        PYTHONPATH=tmp_path,
        SSP_RIG_KERNEL=tmp_path,
    )


def test_test_verbs_says_at_once_that_the_build_has_no_verbs(tmp_path):
    code = "import rdma._fabric as native; native.verbs_problem = lambda: 'this build has none'"
    done = run_test_verbs(tmp_path, code)
    assert (done.returncode, done.stderr) == (1, "test-verbs: this build has none\n")


def test_test_verbs_gets_to_the_guest_without_pytorch(tmp_path):
    code = "import sys, rdma._fabric as f; sys.modules['torch'] = None; f.verbs_problem = str"
    done = run_test_verbs(tmp_path, code)
    assert done.returncode == 125 and done.stderr.startswith("guest: "), done.stderr


def check_site(folder, *arguments):
    done = run_script(
        *("scripts/check-site", *arguments),
        SITE_RECORD_DIR=folder,
        SSP_SECRET="kept-out-of-the-record",
        SITE_CHECK_OPTIONS="--algorithms ring --staleness 1 --calls 3 --checks even_rounds",
        SITE_BENCH_OPTIONS="--sizes 8,64K --peers none --rounds 1",
    )
    record = (folder / "record.txt").read_text()
    assert "kept-out" not in record
    steps = [line.split()[1:3] for line in record.splitlines() if line.startswith("== ")]
    assert [name for name, _ in steps] == ["doctor:", "guarantees:", "large-arrays:", "bench:"]
    return done.returncode, {verdict for _, verdict in steps}, record


def test_a_site_check_leaves_a_record(tmp_path):
    status, verdicts, record = check_site(tmp_path / "a folder", "--transport", "tcp")
    assert (status, verdicts) == (0, {"passed"}), record
    assert record.count("guarantees hold on 2 ranks over tcp") == 2
    assert json.loads((tmp_path / "a folder/bench.json").read_text())


def test_a_site_check_fails_every_step_rather_than_fall_back_to_tcp(tmp_path, monkeypatch):
    monkeypatch.setenv("SSP_IB_DEVICE", "absent")
    status, verdicts, record = check_site(tmp_path)
    assert (status, verdicts) == (1, {"FAILED"}), record
    assert "no RDMA device" in record
