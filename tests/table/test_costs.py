"""A table's memory and traffic, from the kernel's figures and the counters."""

from pathlib import Path

import numpy as np

from ssp_coll import Table
from support.faults import wait_until
from support.ranks import Job, on_ranks
from support.usage import resident_bytes

MIB = 1 << 20


def peak_resident_bytes():
    with Path("/proc/self/status").open() as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def use_a_gibibyte(comm):
    rows, cols, clocks = 4 << 20, 64, 6
    table = Table(
        "big",
        rows,
        cols,
        staleness=1,
        cache_bytes=32 * MIB,
        init=lambda ids: np.ones((len(ids), cols), "f4"),
    )
    random = np.random.default_rng(comm.rank)
    for _ in range(clocks):
        ids = random.integers(0, rows, rows // 100)
        table.inc(ids, np.ones_like(table.get(ids)))
        table.clock()
    table.flush()
    added = table.shard[:, 0].sum(dtype="f8") - len(table.shard)
    return peak_resident_bytes(), table.stats().bytes_sent / clocks, added


def test_a_table_of_a_gibibyte_on_four_ranks():
    with Job(4) as job:
        peaks, sent, added = zip(*job.run(use_a_gibibyte), strict=True)
    dense = 2 * 3 / 4 * 1024 * MIB
    print(f"peak {max(peaks) / MIB:.0f} MiB; {max(sent) / dense:.2%} of a dense allreduce's bytes")
    assert sum(added) == 4 * 6 * ((4 << 20) // 100)
    assert 256 * MIB < max(peaks) < 450 * MIB
    assert 0 < max(sent) < 0.05 * dense


def sent_during(comm, table, step, clocks):
    comm.barrier()
    before = table.stats().bytes_sent
    comm.barrier()
    for _ in range(clocks):
        step()
        table.clock()
        table.get([])
    table.flush()
    comm.barrier()
    return table.stats().bytes_sent - before


@on_ranks(2)
def test_incs_are_combined_and_only_changes_travel(comm, name):
    table = Table(name, 1000, 256)
    mine = table.owned_rows
    theirs = np.setdiff1d(range(1000), mine)
    row = np.ones((1, 256), "f4")

    def add_often():
        for _ in range(50):
            table.inc(theirs[:1], row)

    assert 10 <= sent_during(comm, table, add_often, 10) / row.nbytes < 11
    assert 500 <= sent_during(comm, table, lambda: table.get(theirs), 10) / row.nbytes < 510

    # A changed row comes unasked, and stops coming when it is no longer read.
    def change():
        table.inc(mine[1:2], row)

    assert 10 <= sent_during(comm, table, change, 10) / row.nbytes < 11
    assert sent_during(comm, table, lambda: table.get(theirs), 1) < 64
    assert sent_during(comm, table, change, 200) / row.nbytes < 25
    assert (table.get(theirs[1:2]) == 210).all()


@on_ranks(2)
def test_memory_does_not_grow_with_calls_and_goes_at_close(comm, name):
    table = Table(
        name, 2**19, 64, staleness=10**9, cache_bytes=MIB, init=lambda ids: np.ones((len(ids), 64))
    )
    random = np.random.default_rng(comm.rank)

    def run(clocks):
        for _ in range(clocks):
            ids = random.integers(0, 2**19, 100)
            table.inc(ids, table.get(ids) * 0)
            table.clock()
        return resident_bytes()

    warm = run(500)
    assert run(2000) < warm + 4 * MIB
    table.close()
    wait_until(lambda: resident_bytes() < warm - 48 * MIB, 20)
