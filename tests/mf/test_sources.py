import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

from ssp_coll import UsageError
from ssp_mf._data import generate
from ssp_mf._data.download import locate
from ssp_mf._data.ratings import last_of_each_pair
from ssp_mf._dataset import load


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("MOVIELENS_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def go_offline(server):
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "member", "delimiter"),
    [("ml-100k", "u.data", "\t"), ("ml-1m", "ratings.dat", "::"), ("ml-25m", "ratings.csv", ",")],
)
def test_a_named_set_is_downloaded_once(mirror, name, member, delimiter):
    rows = (delimiter.join([str(user), "1", "4", "881250949\n"]) for user in range(20))
    with zipfile.ZipFile(f"{name}.zip", "w") as archive:
        archive.writestr(f"{name}/{member}", "".join(rows))
        archive.writestr(f"{name}/movies.txt", "1,A film")
    assert len(load(name, None, (), 0).train) == 18
    go_offline(mirror)
    assert len(load(name, None, (), 0).train) == 18


def test_failed_downloads_say_what_to_do_and_are_not_cached(mirror):
    with pytest.raises(UsageError, match="404"):
        locate("ml-1m")
    Path("ml-1m.zip").write_text("<html>Log in to this network</html>")
    with pytest.raises(UsageError, match="not a zip"):
        locate("ml-1m")
    go_offline(mirror)
    with pytest.raises(UsageError, match=r"offline.*cache/ssp-coll/ml-1m\.zip"):
        locate("ml-1m")
    assert not list(Path("cache/ssp-coll").iterdir())


def test_the_seed_fixes_the_held_out_tenth(small):
    first, again, other = (load(str(small), None, (), seed) for seed in (1, 1, 2))
    assert first.fingerprint == again.fingerprint != other.fingerprint
    pairs = [set(part[["user", "item"]].tolist()) for part in (first.train, first.test)]
    assert list(map(len, pairs)) == [18_000, 2_000] and not pairs[0] & pairs[1]


@pytest.mark.parametrize("shape", [(1,), (7,), (30_000,), (60, 6, 10), (500, 500, 3), (500, 1)])
def test_generated_pairs_are_distinct_and_as_many_as_asked(shape, monkeypatch):
    monkeypatch.setattr(generate, "_BATCH_RATINGS", 1000)
    recipe = generate.Recipe.of(*shape)
    ratings = last_of_each_pair(generate.generate(recipe))
    assert (len(ratings.records), len(ratings.user_ids)) == (recipe.ratings, recipe.users)
    assert len(ratings.item_ids) <= recipe.items


def test_generated_ratings_are_skewed():
    records = generate.generate(generate.Recipe.of(100_000)).records
    for field in ("user", "item"):
        counts = np.bincount(records[field])
        assert counts.max() > 10 * np.median(counts)
    with pytest.raises(UsageError, match="cannot have"):
        generate.Recipe.of(100, users=3, items=3)
