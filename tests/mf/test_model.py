import csv
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ssp_coll import UsageError
from ssp_mf import _model
from ssp_mf._model import Epoch, Model
from ssp_mf._records import Scale


@pytest.fixture
def model():
    model = Model(
        users=np.array([[1, 0.5], [-1, 0]], np.float32),
        items=np.array([[1, 0], [-1, 0.25], [0.5, -0.5]], np.float32),
        rated_starts=np.array([0, 1, 2]),
        rated_items=np.array([0, 2], np.int32),
        user_ids=["Zoë", "007"],
        item_ids=["=1+1", 'Tea, "green"', "-5"],
        scale=Scale(mean=3, unit=1, lowest=1, highest=4.25),
        data_fingerprint="",
        history=[Epoch(1, 0.1, 0.9)],
    )
    model.save(Path("model"))
    return model


def rows(text):
    header, *body = csv.reader(io.StringIO(text))
    assert header == ["user", "item", "prediction"]
    return [(user, item, float(value)) for user, item, value in body]


def test_predict_keeps_order_and_counts_unknown_ids(mf, model):
    Path("pairs.csv").write_text("user,item\nZoë,=1+1\n7,-5\n007,-5\nZoë,new\n7,new\n")
    done = mf("predict", "--model", "model", "--data", "pairs.csv", "--out", "out.csv")
    assert rows(Path("out.csv").read_text()) == [
        ("Zoë", "'=1+1", 4.25),
        ("7", "-5", 2.5),
        ("007", "-5", 2),
        ("Zoë", "new", 3.5),
        ("7", "new", 3),
    ]
    assert "unknown user: 2. With an unknown item: 2." in done.stderr


def test_recommend_ranks_what_was_not_rated(mf, model):
    done = mf("recommend", "--model", "model", "--user", "Zoë", "--user", "new")
    assert rows(done.stdout) == [
        ("Zoë", "-5", 3.5),
        ("Zoë", 'Tea, "green"', 2.75),
        ("new", 'Tea, "green"', 3.25),
        ("new", "'=1+1", 3),
        ("new", "-5", 2.5),
    ]
    assert "best items: 1." in done.stderr
    everyone = mf("recommend", "--model", "model", "--top", 1)
    assert rows(everyone.stdout) == [("Zoë", "-5", 3.5), ("007", 'Tea, "green"', 4.25)]


def test_predict_says_how_many_rated_pairs_were_trained_on(mf, model):
    Path("pairs.csv").write_text("user,item,rating\nZoë,=1+1,4\n007,=1+1,2\n007,new,3\n7,-5,1\n")
    done = mf("predict", "--model", "model", "--data", "pairs.csv")
    assert "too low: 1 of the pairs were trained on" in done.stderr


def test_recommend_leaves_out_rare_items_and_compares_with_popular_ones(mf, model):
    """The items have 3, 2 and 1 ratings. We rank them in the other order."""
    replace(
        model,
        users=np.zeros((5, 2), np.float32),
        items=np.array([[0, 0], [0, 0.5], [0, 1]], np.float32),
        user_ids=list("abcde"),
        item_ids=list("xyz"),
        rated_starts=np.array([0, 0, 1, 4, 6, 6]),
        rated_items=np.array([0, 0, 1, 2, 0, 1], np.int32),
        liked_starts=np.array([0, 1, 2, 2, 2, 2]),
        liked_items=np.array([0, 1], np.int32),
    ).save(Path("model"))
    command = "recommend", "--model", "model", "--top", 1
    done = mf(*command)
    assert [row[:2] for row in rows(done.stdout)] == [("a", "y"), ("b", "y"), ("e", "y")]
    assert "--min-ratings 2: 1 of 3" in done.stderr
    assert "Precision at 1: 50.0%, against 100.0% for the most rated" in done.stderr
    done = mf(*command, "--min-ratings", 0)
    assert {row[1] for row in rows(done.stdout)} == {"z"} and "at 1: 0.0%" in done.stderr
    assert "at most 3" in mf(*command, "--min-ratings", 4, status=2).stderr


def test_a_failed_save_leaves_the_old_file(model, monkeypatch):
    def fill_the_disk(file, **_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(UsageError, match="No space"):
        model.save(Path("model"))
    assert Model.load(Path("model")).user_ids == model.user_ids
    assert sorted(path.name for path in Path().iterdir()) == ["model", "tmp"]


def test_a_newer_file_is_refused(model, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(_model, "_FORMAT_VERSION", 2)
        model.save(Path("model"))
    with pytest.raises(UsageError, match="format version 2"):
        Model.load(Path("model"))


def test_damaged_and_pickled_files_are_refused(model):
    whole = Path("model").read_bytes()
    with np.load("model") as stored:
        np.savez("pickled.npz", **{**stored, "rated_items": stored["rated_items"].astype(object)})
    for content in (b"", whole[:-40], b"user,item\n", Path("pickled.npz").read_bytes()):
        Path("model").write_bytes(content)
        with pytest.raises(UsageError, match="not a model"):
            Model.load(Path("model"))
