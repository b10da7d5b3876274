import numpy as np
import pytest

import ssp_coll
from gpu.arrays import assert_guarantees, check_guarantees
from support.guarantees import small_rings
from support.ranks import Job

SAMPLE = ("--staleness", "0,2", "--calls", "6")
FEW = (*SAMPLE, "--algorithms", "hypercube,shard")
QUICK = (*FEW, "--checks", "even_rounds,uneven_ends")
ALL_BUT_MEMORY = (
    "even_rounds,equal_bits,uneven_ends,uneven_flush_all,no_needless_wait,bound_is_no_delay,"
    "any_order,threads,uneven_exit"
)


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_algorithm_within_a_host(any_gpu, ranks):
    assert_guarantees(ranks, "shm", *SAMPLE, "--checks", ALL_BUT_MEMORY)


def test_staged_over_tcp(any_gpu):
    assert_guarantees(3, "tcp", *FEW, "--checks", ALL_BUT_MEMORY)


def test_staged_within_a_host(any_gpu, monkeypatch):
    monkeypatch.setenv("SSP_GPUDIRECT", "off")
    assert_guarantees(3, "shm", *QUICK)


@pytest.mark.parametrize(
    ("ranks", "transport", "direct"), [(4, "shm", "auto"), (2, "shm", "off"), (4, "tcp", "auto")]
)
def test_pieces_through_small_rings(any_gpu, monkeypatch, ranks, transport, direct):
    monkeypatch.setenv("SSP_GPUDIRECT", direct)
    flags = "--small-rings --lengths 701 --algorithms halving_doubling --staleness 0,2 --calls 3"
    assert_guarantees(ranks, transport, *flags.split(), "--checks", "uneven_ends")


def count_wrong_calls_in_place(comm):
    import cupy

    count, wrong = 20_000, 0
    with small_rings():
        reduce = ssp_coll.WeakAllreduce("x", count, "float32", algorithm="shard", device="cuda")
    for _ in range(20):
        x = cupy.asarray(np.full(count, 1 + 10 * comm.rank, np.float32))
        wrong += bool((reduce(x, out=x).get() != 12).any())
    return wrong


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_pair_in_place_sends_no_piece_that_its_result_has_replaced(any_gpu, transport):
    with Job(2, transport=transport) as job:
        assert job.run(count_wrong_calls_in_place) == [0, 0]


def memory_over_allowance(comm):
    import cupy

    nbytes, excess = 64 << 20, []
    for staleness, arrays in (0, 2.5), (2, 4):
        options = {"staleness": staleness, "delivery": "once", "device": "cuda"}
        reduce = ssp_coll.WeakAllreduce(f"s{staleness}", nbytes // 4, "float32", **options)
        assert isinstance(reduce.flush(), cupy.ndarray)  # The paths are settled by then.
        stats = reduce.stats()
        assert "staged" in stats.gpu_path
        excess.append(stats.memory_bytes - arrays * nbytes - (32 << 20))
    return max(excess)


def test_a_staged_name_keeps_to_its_allowance_of_memory(any_gpu):
    with Job(3, transport="tcp") as job:
        assert max(job.run(memory_over_allowance)) <= 0


def test_the_checks_notice_a_missing_synchronize(cuda_double):
    cuda_double("ignore-synchronize")
    assert "AssertionError" in check_guarantees(2, "shm", *QUICK).stderr


@pytest.mark.verbs
@pytest.mark.parametrize("options", ["dmabuf", "peermem ordered", ""])
def test_over_verbs(cuda_double, options):
    cuda_double(options)
    assert_guarantees(2, "verbs", *SAMPLE, "--algorithms", "ring", "--checks", "uneven_ends")
