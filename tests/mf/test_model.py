import csv
import io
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
