import json
import os
import subprocess
from pathlib import Path

import pytest

from ssp_mf._data.generate import Recipe, write_csv

# Real ratings may not be committed. docs/testing.md says which files this folder needs.
SHARED = Path(os.getenv("SSP_TEST_RATINGS") or Path(__file__).resolve().parents[3] / "shared/data")


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """No test downloads from GroupLens, or writes outside its own folder."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MOVIELENS_MIRROR", (tmp_path / "no-mirror").as_uri())


@pytest.fixture(scope="session")
def mf():
    def run(*arguments, status=0):
        command = ["ssp-run", "mf", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def train(mf, tmp_path_factory):
    """Runs `mf train` and gives its JSON."""

    def run(*arguments, status=0):
        path = tmp_path_factory.mktemp("train") / "result.json"
        mf("train", *arguments, "--json", path, status=status)
        return json.loads(path.read_text())

    return run


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """20,000 generated ratings."""
    path = tmp_path_factory.mktemp("small") / "ratings.csv"
    with path.open("wb") as file:
        write_csv(Recipe.of(20_000, users=200, items=300), file)
    return path


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"no real ratings: {name} is not in SSP_TEST_RATINGS")
    return SHARED / name


@pytest.fixture(scope="session")
def movietweetings():
    return shared("movietweetings-100k/ratings.dat")


@pytest.fixture(scope="session")
def movielens(tmp_path_factory):
    """The options for ml-latest-small with every tenth rating held out."""
    _, *rows = shared("ml-latest-small/ratings.csv").read_bytes().splitlines(keepends=True)
    folder = tmp_path_factory.mktemp("movielens")
    (folder / "test.csv").write_bytes(b"".join(rows[9::10]))
    del rows[9::10]
    (folder / "train.csv").write_bytes(b"".join(rows))
    return "--data", folder / "train.csv", "--test", folder / "test.csv"
