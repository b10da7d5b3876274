"""Allgather, reduce-scatter and exchange under the checks of support/guarantees.py."""

import pytest

from gpu.arrays import DeviceArrays
from gpu.conftest import any_gpu, cuda_double  # noqa: F401
from ssp_coll._plans import rows
from support.clocks import Case
from support.guarantees import CHECKS
from support.ranks import Job
from support.streams import HostArrays, Trial

BLOCKING = ("even_rounds", "uneven_ends", "uneven_flush_all", "threads")


def cases(length, stalenesses=(0, 1, 5)):
    stale = [
        Case(function, staleness, "latest", length)
        for function in ("weak_allgather", "weak_exchange")
        for staleness in stalenesses
    ]
    return [*stale, Case("reduce_scatter", 0, "latest", length)]


def check_all(comm, lengths, *, arrays=HostArrays, trees=False):
    if trees:
        rows._DIRECT_SHM_RANKS = rows._DIRECT_NETWORK_RANKS = 0
    trial = Trial(comm, arrays(), calls=6)
    for length in lengths:
        for check in BLOCKING if length < 1000 else BLOCKING[2:3]:
            CHECKS[check](trial, cases(length))
    CHECKS["uneven_exit"](trial, cases(lengths[0]))


def run_to_the_end(size, transport, *arguments, **options):
    with Job(size, transport=transport) as job:
        job.submit(check_all, *arguments, **options)
        job.end()
        job.values()
        assert not any(job.statuses())


@pytest.mark.parametrize(
    ("size", "transport", "lengths", "trees"),
    [
        (1, "shm", [37], False),
        (2, "shm", [1, 150_001], False),
        (3, "tcp", [37, 40_001], False),
        (5, "shm", [37, 20_001], True),
        pytest.param(8, "tcp", [37, 70_001], True, marks=pytest.mark.cluster),
        pytest.param(2, "verbs", [3001], False, marks=pytest.mark.verbs),
        pytest.param(3, "verbs", [37, 20_001], False, marks=pytest.mark.verbs),
    ],
)
def test_every_result_and_every_uneven_end(size, transport, lengths, trees):
    run_to_the_end(size, transport, lengths, trees=trees)


@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.cluster)])
def test_with_device_arrays(any_gpu, transport):  # noqa: F811
    run_to_the_end(3, transport, [37], arrays=DeviceArrays)


def arrive_quietly(comm):
    rows._DIRECT_SHM_RANKS = 0
    CHECKS["quiet_arrival"](Trial(comm), cases(37, [1])[:2])


def test_data_reaches_and_passes_ranks_that_sleep():
    with Job(4) as job:
        job.run(arrive_quietly)
