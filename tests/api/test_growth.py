"""Memory, descriptors and work that must not grow with use."""

import gc
import sys

import ssp_coll
from support.ranks import Job
from support.usage import descriptor_count


def run_far_ahead(comm):
    reduce = ssp_coll.WeakAllreduce("x", (), "f8", staleness=2**40, delivery="latest")
    for _ in range(1 if comm.rank else 100_000):
        reduce(1.0)
    comm.barrier()
    return reduce.stats()


def test_the_histogram_stays_small_when_a_rank_runs_far_ahead():
    with Job(2) as job:
        stats = job.run(run_far_ahead)[0]
    histogram = stats.staleness_histogram
    assert stats.last_staleness == 99_999
    assert sum(histogram.values()) == 100_000 and len(histogram) < 1100
    assert all(histogram[seen] == 1 for seen in range(1024))
    assert 99_999 * 7 / 8 < max(histogram) <= 99_999


def count_steps_of_flush_all(comm, names):
    """Rank 0 has used none of the names. Returns how many functions it called."""
    for index in range(names if comm.rank else 0):
        ssp_coll.weak_allreduce(1, f"{names} {index}")
    calls = [0]
    sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
    flushed = ssp_coll.flush_all()
    sys.setprofile(None)
    assert len(flushed) == names
    for name in flushed:
        ssp_coll.release(name)
    return calls[0]


def test_flush_all_is_linear_in_names_that_the_rank_has_not_used():
    with Job(2) as job:
        few, many = (job.run(count_steps_of_flush_all, names)[0] for names in (40, 640))
    assert many < 3 * 16 * few


def open_and_close(rank):
    gc.disable()
    kept, counts = [], []
    for _ in range(3):
        with ssp_coll.init() as comm:
            ssp_coll.weak_allreduce(1, "x")
        kept.append(comm)
        counts.append(descriptor_count())
    return counts


def test_a_closed_communicator_holds_no_descriptor():
    with Job(2, join=False) as job:
        for counts in job.run(open_and_close):
            assert len(set(counts)) == 1, counts
