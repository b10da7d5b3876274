"""Saving and loading. version-1.table must stay as it is: every later release has to open it."""

import resource
import signal
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import ssp_coll
from ssp_coll import Table, UsageError
from support.faults import assert_raised
from support.ranks import Job, on_ranks

VERSION_1 = Path(__file__).with_name("version-1.table")


def quarters(ids):
    """What VERSION_1 holds, in 7 rows of float32."""
    return (ids[:, None] * 3 + np.arange(3)) / 4


@on_ranks(1, 3)
def test_version_1_opens(comm, name):
    table = Table(name, 7, 3, staleness=5)
    table.get(range(7))
    table.inc([2], np.ones((1, 3)))
    table.load(VERSION_1)
    assert (table.get(range(7)) == quarters(np.arange(7))).all()
    comm.barrier()
    table.inc([2], np.ones((1, 3)))
    table.flush()
    assert (table.get([2]) == quarters(np.array([2])) + comm.size).all()


@on_ranks(3)
def test_the_file_is_as_documented(comm, name, tmp_path):
    Table(name, 7, 3, init=quarters).save(tmp_path / "t")
    header = b"SSPTABLE" + struct.pack("<I16sQQ", 1, b"float32", 7, 3)
    rows = quarters(np.arange(7)).astype("<f4").tobytes()
    parts = (part + struct.pack("<I", zlib.crc32(part)) for part in (header, rows))
    assert (tmp_path / "t").read_bytes() == b"".join(parts) == VERSION_1.read_bytes()


FORMS = {"int64": 400_001, "bfloat16": 100, "float16": 100, "complex64": 0}


def values(ids):
    return (ids[:, None] * 7 + np.arange(3)) % 101


def save_all(comm, folder):
    tables = {d: Table(d, rows, 3, d, staleness=2, init=values) for d, rows in FORMS.items()}
    for dtype, table in tables.items():
        table.inc(range(FORMS[dtype]), np.ones((FORMS[dtype], 3), int))
    if comm.rank == 0:
        return comm.close()
    for dtype, table in tables.items():
        table.save(folder / dtype)


def load_all(comm, folder):
    for dtype, rows in FORMS.items():
        table = Table(dtype, rows, 3, dtype, cache_bytes=300_000)
        table.load(str(folder / dtype))
        assert table.stats().calls == 0
        assert (table.get(range(rows)).real.astype(int) == values(np.arange(rows)) + 3).all()


def test_another_rank_count_loads_what_includes_an_ended_ranks_shard(tmp_path):
    with Job(3) as job:
        job.submit(save_all, tmp_path)
        job.end()
        job.values()
    with Job(2, transport="tcp") as job:
        job.run(load_all, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == set(FORMS)


@on_ranks(3)
def test_a_bad_file_fails_on_every_rank_and_changes_nothing(comm, name, tmp_path):
    good = VERSION_1.read_bytes()

    def changed(at, value):
        return good[:at] + bytes([value]) + good[at + 1 :]

    files = [
        ("not a checkpoint", b""),
        ("not a checkpoint", b"\x93NUMPY" + good),
        ("version 2, from a newer release", changed(8, 2)),
        ("header does not match", changed(28, 8)),
        ("header does not match", good[:20]),
        ("rows do not match", changed(len(good) - 6, 1)),
        ("135 bytes instead of 136", good[:-1]),
        ("137 bytes instead of 136", good + b"\0"),
    ]
    table = Table(name, 7, 3)
    table.inc([1], np.ones((1, 3)))
    for words, content in files:
        if comm.rank == 0:
            (tmp_path / "bad").write_bytes(content)
        with pytest.raises(UsageError, match=f"E108.*{words}"):
            table.load(tmp_path / "bad")
    for use in table.load, table.save:
        for words, path in ("No such file", tmp_path / "no" / "t"), ("a directory", tmp_path):
            with pytest.raises(UsageError, match=f"E108.*{words}"):
                use(path)
        for path in None, "", "a\0b":
            with pytest.raises(UsageError, match="name of a file"):
                use(path)
    assert table.get(range(7))[:, 0].tolist() == [0, 3, 0, 0, 0, 0, 0]

    for index, form in enumerate([(8, 3), (3, 7), (7, 3, "int32")]):
        with pytest.raises(UsageError, match=r"E108.*holds 7 by 3 of float32"):
            Table(f"{name} {index}", *form).load(VERSION_1)


@on_ranks(3)
def test_a_failed_save_keeps_the_old_file(comm, name, tmp_path):
    table = Table(name, 10_000, 3, init=quarters)
    table.save(tmp_path / "t")
    before = (tmp_path / "t").read_bytes()
    table.inc([0], np.ones((1, 3)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    with pytest.raises(UsageError, match=r"E108.*File too large"):
        table.save(tmp_path / "t")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
    assert table.get([0])[0, 0] == 3


@on_ranks(3)
def test_ranks_that_disagree_are_refused(comm, name, tmp_path):
    table = Table(name, 7, 3)
    with pytest.raises(UsageError, match="another path"):
        table.save(tmp_path / f"rank {comm.rank}")
    if comm.rank == 2:
        table.flush()
    else:
        with pytest.raises(UsageError, match=r"rank 2 called flush\(\)"):
            table.save(tmp_path / "t")
    assert not list(tmp_path.iterdir())


def save_until_the_limit_kills(comm, path):
    table = Table("t", 10_000, 3)
    if comm.rank == 0:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    table.save(path)


def test_a_writer_that_dies_in_mid_file_leaves_the_old_one(tmp_path):
    (tmp_path / "t").write_bytes(b"old")
    with Job(2) as job:
        job.submit(save_until_the_limit_kills, tmp_path / "t")
        assert_raised(job.outcomes([1])[0], ssp_coll.PeerLostError, ranks=[0])
    assert (tmp_path / "t").read_bytes() == b"old"
