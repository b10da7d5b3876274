import contextlib
import os
import re
import sys
from pathlib import Path

import pytest

from support.rdma_device import has_rdma_device

# Tests start ssp-run and mpiexec by name, also when the environment was not activated.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


@pytest.fixture(scope="module")
def shared_jobs():
    """The idle jobs of `support.ranks.on_ranks`. Each must end cleanly."""
    jobs = {}
    yield jobs
    with contextlib.ExitStack() as stack:
        for job in jobs.values():
            stack.enter_context(job).end()
        for job in jobs.values():
            assert job.statuses() == [0] * job.size


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    slow = re.compile("|".join(line for line in lines if not line.startswith("#")))
    for item in items:
        if slow.search(item.nodeid):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("verbs") and not has_rdma_device():
        pytest.skip("no RDMA device; scripts/test-verbs runs this over Soft-RoCE")


def _forbid_skip(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.getenv("SSP_TEST_NO_SKIPS") == "1":
        report.outcome = "failed"
        report.longrepr = f"SSP_TEST_NO_SKIPS=1 allows no skip. {report.longrepr[2]}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("gpu"):
        _forbid_skip(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """A module that skips as a whole has no markers, so GPU tests must skip one by one."""
    report = yield
    _forbid_skip(report)
    return report
