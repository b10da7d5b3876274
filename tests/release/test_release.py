"""What is shipped, tried as a user gets it. Three builds serve all of these tests."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from release.installs import ROOT, Install, conda_python, find_python, run, without_verbs_headers
from support.manual_job import rank_environments

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800)]

PACKAGES = ["ssp_coll", "rdma", "apps/matrix_factorization/ssp_mf"]
NEWEST_PYTHON = "3.13"
TEST_TOOLS = ["pytest", "pytest-timeout", "hypothesis", "ml_dtypes"]


def oldest(requirement):
    return re.search(rf'{requirement}>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]


def tracked(*folders):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return run("git", "-C", ROOT, "ls-files", *folders).stdout.splitlines()


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    build = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build, folder, cwd=ROOT)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    builder = Install(tmp_path_factory.mktemp("wheel"))
    builder.pip("wheel", "--no-deps", "--no-cache-dir", sdist)
    return next(builder.folder.glob("*.whl"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    install = Install(tmp_path_factory.mktemp("from-wheel"))
    install.pip("install", f"{wheel}[mf,mpich]")
    return install


@pytest.fixture(scope="module")
def on_conda(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conda")
    install = Install(folder, conda_python(folder / "conda"))
    install.pip("install", f"{wheel}[mf,mpich]")
    return install


@pytest.fixture(scope="module")
def newest_from_git(tmp_path_factory):
    """The last commit, on the newest Python."""
    tracked()
    install = Install(tmp_path_factory.mktemp("from-git"), find_python(NEWEST_PYTHON))
    install.pip("install", f"ssp-coll[mf,mpich] @ git+{ROOT.as_uri()}", *TEST_TOOLS)
    return install


@pytest.fixture(scope="module")
def oldest_without_verbs(sdist, tmp_path_factory):
    """The oldest Python, NumPy and click that are allowed, with no extra."""
    install = Install(tmp_path_factory.mktemp("oldest"), find_python(oldest('requires-python = "')))
    pins = ["numpy==" + oldest(r'dependencies = \["numpy'), "click==" + oldest("click")]
    install.pip("install", sdist, *pins, *TEST_TOOLS, prefix=without_verbs_headers())
    return install


@pytest.fixture
def install(request):
    return request.getfixturevalue(request.param)


def on_installs(*names):
    return pytest.mark.parametrize("install", names, indirect=True)


def test_the_sdist_has_the_sources_and_nothing_built(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names >= {*tracked(*PACKAGES), "CMakeLists.txt", "LICENSE", "README.md", "PKG-INFO"}
    assert not [name for name in names if re.search(r"^\.venv|^\.git/|\.(so|o|pyc)$", name)]


def test_the_wheel_has_the_packages_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    metadata = {name for name in names if ".dist-info/" in name}
    modules = {name for name in names if name.endswith(".so")}
    sources = {name.removeprefix("apps/matrix_factorization/") for name in tracked(*PACKAGES)}
    assert names - metadata - modules == {name for name in sources if "/native/" not in name}
    assert {Path(name).name for name in names} >= {"kernels.cu", "report.html.j2", "LICENSE"}
    assert len(modules) == len(PACKAGES)
    for module in modules:
        assert {module.partition(".")[0] + ".pyi", f"{Path(module).parent}/py.typed"} <= names


def test_the_local_launcher_runs_on_conda(on_conda):
    (on_conda.folder / "sum.py").write_text("import ssp_coll as s; print(s.weak_allreduce(1, 'x'))")
    assert sorted(on_conda.run("ssp-run", "-n", 2, "sum.py").stdout.splitlines()) == [
        "[0] 2",
        "[1] 2",
    ]


@on_installs("from_wheel", "on_conda", "newest_from_git")
def test_mf_compare_runs(install):
    install.run("ssp-run", "mf", "compare", "-n", 2, "--epochs", 2, "--out", "report")
    runs = json.loads((install.folder / "report/results.json").read_text())["runs"]
    assert [each["status"] for each in runs] == ["ok"] * 4
    assert "<img" in (install.folder / "report/report.html").read_text()


def test_a_build_without_the_headers_says_that_verbs_is_missing(oldest_without_verbs):
    install = oldest_without_verbs
    (install.folder / "join.py").write_text("import ssp_coll; ssp_coll.init().barrier()")
    install.run("ssp-run", "-n", 2, "join.py")
    refused = install.run("ssp-run", "-n", 2, "--transport", "verbs", "join.py", status=1)
    doctor = subprocess.run([install.bin / "ssp-run", "doctor"], capture_output=True, text=True)
    assert "verbs is unusable" in refused.stderr
    advice = " ".join(doctor.stdout.split())
    assert "this build has no verbs" in advice and "libibverbs-dev" in advice


def test_a_missing_extra_is_named(oldest_without_verbs):
    refused = oldest_without_verbs.run("ssp-run", "mf", "compare", "-n", 2, status=2)
    assert "ssp-coll[mf" in refused.stderr and "Traceback" not in refused.stderr


ENDING = """
from sys import exit
import sys, ssp_coll
comm = ssp_coll.init()
if comm.rank == 0:
    try:
        comm.barrier()
        print("ended")
    except ssp_coll.PeerLostError as error:
        print(error.message)
else:
    {}
"""
ENDINGS = {
    "sys.exit(1)": 1,
    "raise SystemExit(1)": 1,
    "exit(3)": 3,
    "exit('a message')": 1,
    "sys.exit(0)": 0,
    "raise SystemExit": 0,
    "exit()": 0,
    "import contextlib\n    with contextlib.suppress(SystemExit): exit(1)": 0,
}


@on_installs("oldest_without_verbs", "from_wheel", "newest_from_git")
def test_peers_learn_a_ranks_exit_status(install):
    """Reading it depends on the interpreter's version. No launcher is there to help."""
    for ending, status in ENDINGS.items():
        command = [install.bin / "python", "-c", ENDING.format(ending)]
        options = {"cwd": install.folder, "stdout": subprocess.PIPE, "text": True}
        waiter, leaver = (
            subprocess.Popen(command, env=install.environment | variables, **options)
            for variables in rank_environments(2)
        )
        expected = f"exited with status {status}" if status else "ended"
        assert expected in waiter.communicate()[0], ending
        leaver.communicate()
        assert leaver.returncode == status, ending


@on_installs("oldest_without_verbs", "newest_from_git")
def test_the_api_and_the_guarantees_hold(install):
    shutil.copytree(ROOT / "tests", install.folder / "tests")
    shutil.copy(ROOT / "pyproject.toml", install.folder)
    tests = "tests/api", "tests/launch/test_endings.py"  # The latter depend on Python's version.
    without_extras = "not mpi and not test_tensors"
    install.run(
        "pytest", *tests, "-m", "not cluster and not verbs and not gpu", "-k", without_extras
    )
    script = (
        "tests/support/check_guarantees.py",
        "--staleness",
        "0,3",
        "--algorithms",
        "hypercube,ring",
    )
    assert "guarantees hold on 3 ranks" in install.run("ssp-run", "-n", 3, *script).stdout
