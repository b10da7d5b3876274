"""Whether verbs works on this host, tried with our transport and, independently, with pyverbs."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import rdma
from rdma import _fabric
from rdma.device_choice import Rail, Seat
from rdma.verbs import VerbsUnavailable, open_transport, place_rank
from rdma.verbs_options import VerbsOptions
from ssp_coll._common.programs import run_program
from ssp_coll._errors import SspError
from ssp_coll._tools.doctor.pairs import PairTester
from ssp_coll._tools.doctor.report import Finding

PYVERBS_PROBE = Path(__file__).with_name("pyverbs_probe.py")
_PATIENCE_SECONDS = 20


def find_pyverbs() -> str | None:
    """An interpreter that has pyverbs. Distributions install it for their own."""
    candidates = dict.fromkeys([sys.executable, "/usr/bin/python3"])
    return next((p for p in candidates if run_program(p, "-c", "import pyverbs.qp")[0]), None)


def check_verbs(options: VerbsOptions, sysfs: Path) -> tuple[list[Finding], str]:
    """The findings, and why `auto` would not take verbs ("" if it would)."""
    library_problem = _fabric.verbs_problem()
    try:
        rails = place_rank(options, Seat(0, 1, os.sched_getaffinity(0)), sysfs).rails
    except VerbsUnavailable as error:
        if error.has_device:
            fix = "repair a port or the SSP_IB_ settings, as this message says"
            return [Finding("verbs", "problem", error.reason, fix)], "no port is usable"
        summary = f"{error.reason}, and {library_problem or 'libibverbs loads'}"
        return [Finding("verbs", "note", summary)], error.reason

    obstacle, failure = "", ""
    try:
        failure = _write_to_self(options)
    except VerbsUnavailable as error:
        obstacle, failure = "verbs cannot be opened", error.reason
    except (rdma.ResourceError, rdma.TransportError, SspError) as error:
        failure = str(error)
    findings = diagnose(rails[0], failure, _write_with_pyverbs(rails[0]))
    return [*check_partitions(rails), *findings], obstacle


def check_partitions(rails: Sequence[Rail]) -> Iterator[Finding]:
    for rail in rails:
        if not rail.pkey.is_full_member:
            summary = (
                f"{rail.port} is only a limited member of partition {rail.pkey.partition:#06x}, "
                "and two such ports cannot talk"
            )
            fix = "have the subnet manager make it a full member, or set SSP_IB_PKEY"
            yield Finding("partition", "warning", summary, fix, asdict(rail.pkey))


def diagnose(rail: Rail, our_failure: str, pyverbs_failure: str | None) -> list[Finding]:
    """A failure is "" for a write that worked, and None for one that could not be tried."""
    write = f"an RDMA write from {rail.port} to itself"
    fabric_fix = "check the device's driver, /dev/infiniband, the memlock limit and the kernel log"
    if pyverbs_failure is None:
        fix = "install python3-pyverbs to tell a broken fabric from a broken build"
        second = Finding("pyverbs", "note", "not installed", fix)
    elif not pyverbs_failure:
        second = Finding("pyverbs", "ok", f"{write} works")
    else:
        fix = fabric_fix if our_failure else "install the pyverbs that matches your rdma-core"
        second = Finding("pyverbs", "warning", f"{write} fails: {pyverbs_failure}", fix)

    if not our_failure:
        return [Finding("verbs", "ok", f"{write} works"), second]
    if pyverbs_failure is None:
        fix = fabric_fix
    elif pyverbs_failure:
        fix = f"pyverbs fails too, so the fault is in the host or the fabric: {fabric_fix}"
    else:
        fix = "pyverbs can do it, so the fabric works: lift any limit named here, or reinstall"
    return [Finding("verbs", "problem", f"{write} fails: {our_failure}", fix), second]


def _write_with_pyverbs(rail: Rail) -> str | None:
    python = find_pyverbs()
    if not python:
        return None
    where = rail.port.device, str(rail.port.number), str(rail.gid.index), str(rail.pkey.index)
    works, said = run_program(python, str(PYVERBS_PROBE), *where)
    return "" if works else said


def _write_to_self(options: VerbsOptions) -> str:
    """Tests the link of a job of two ranks, each a thread."""
    with ExitStack() as stack:
        testers: list[PairTester] = []
        for rank, end in enumerate(map(stack.enter_context, socket.socketpair())):
            opened = open_transport(
                rank, 2, options, local_rank=0, local_size=1, timeout=_PATIENCE_SECONDS
            )
            router = _fabric.Router(rank, 2, _PATIENCE_SECONDS)
            stack.callback(router.close)
            router.route_over_verbs(opened.transport, [1 - rank])
            end.setblocking(False)
            router.adopt_socket(1 - rank, end.detach())
            testers.append(PairTester(router, _PATIENCE_SECONDS))
        with ThreadPoolExecutor(2) as pool:
            links, _ = pool.map(PairTester.test_all, testers, [[("verbs", True)] * 2] * 2)
    return links[0].failure
