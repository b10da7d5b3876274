import pytest

from gpu.arrays import assert_guarantees, check_guarantees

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


def test_the_checks_notice_a_missing_synchronize(cuda_double):
    cuda_double("ignore-synchronize")
    assert "AssertionError" in check_guarantees(2, "shm", *QUICK).stderr


@pytest.mark.verbs
@pytest.mark.parametrize("options", ["dmabuf", "peermem ordered", ""])
def test_over_verbs(cuda_double, options):
    cuda_double(options)
    assert_guarantees(2, "verbs", *SAMPLE, "--algorithms", "ring", "--checks", "uneven_ends")
