"""Ranks that disagree all hear of it, before any data is mixed."""

from unittest import mock

import numpy as np
import pytest

import ssp_coll
from ssp_coll import MismatchError, weak_allreduce
from support.faults import assert_raised, settle, shm_and_tcp, steps
from support.ranks import Job, on_ranks

USUAL = {"shape": (12, 35), "dtype": "float32", "op": "sum", "staleness": 17}
USUAL |= {"delivery": "latest", "algorithm": "direct"}
ODD = {"shape": (35, 12), "dtype": "int32", "op": "max", "staleness": 23}
ODD |= {"delivery": "once", "algorithm": "ring"}


@on_ranks(3, transports=("shm", "tcp"))
@pytest.mark.parametrize("field", USUAL)
@pytest.mark.parametrize(("odd_rank", "late_rank"), [(0, None), (2, 1)])
def test_signatures_differ(comm, name, field, odd_rank, late_rank):
    options = USUAL | ({field: ODD[field]} if comm.rank == odd_rank else {})
    x = np.ones(options.pop("shape"), options.pop("dtype"))
    out = np.full_like(x, 9)
    if comm.rank == late_rank:
        settle()
    for _ in range(2):
        with pytest.raises(MismatchError) as caught:
            weak_allreduce(x, name, out=out, **options)
        for word in (name, field, USUAL[field], ODD[field]):
            assert str(word) in str(caught.value), caught.value
        assert caught.value.code == "E110" and odd_rank in caught.value.ranks, caught.value
    assert (out == 9).all()
    assert weak_allreduce(1, f"{name}-other") == 3


def join_as_version(rank, transport):
    if rank == 1:
        ssp_coll.__version__ = "0.0.7"
    steps(ssp_coll.init(transport=transport, timeout=60), 1)


@shm_and_tcp
def test_versions_differ(transport):
    with Job(3, join=False) as job:
        for outcome in job.attempt(join_as_version, transport):
            assert_raised(outcome, MismatchError, "0.0.7", ssp_coll.__version__)


@shm_and_tcp
def test_rank_ends_without_using_a_name(transport):
    with Job(3, transport=transport) as job:
        job.submit(steps, 1, "before", ranks=[0])
        settle()
        job.end([1])
        job.submit(steps, 1, "after", ranks=[2])
        for outcome, name in zip(job.outcomes([0, 2]), ("before", "after"), strict=True):
            assert_raised(outcome, MismatchError, name, "E112", ranks=[1])


def choose_differently(comm):
    chosen = "ring" if comm.rank else "direct"
    with mock.patch("ssp_coll._plans.choose_algorithm", return_value=chosen):
        weak_allreduce(np.ones(100), "x")


def test_ranks_on_which_auto_chose_differently():
    with Job(2, timeout=10) as job:
        for outcome in job.attempt(choose_differently):
            assert_raised(outcome, MismatchError, "E110", "'direct' on rank 0", "'ring' on rank 1")
