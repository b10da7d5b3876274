"""One rank of `ssp-run doctor -n`: FILE FORMAT.

Rank 0 leaves the report in FILE, or prints it if its host does not have that folder.
"""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from pathlib import Path

import rdma
from rdma.fabric import connect
from ssp_coll import _bootstrap
from ssp_coll._common.log import show_log
from ssp_coll._common.settings import Settings, load_settings
from ssp_coll._errors import SspError
from ssp_coll._tools.doctor.host import examine_host
from ssp_coll._tools.doctor.links import LinkResult, judge
from ssp_coll._tools.doctor.pairs import PairTester
from ssp_coll._tools.doctor.report import Finding, Report, make_report, render

_JOIN_SECONDS = 300.0
_REPLY_SECONDS = 10.0


def _test_links(job: _bootstrap.Job, settings: Settings) -> tuple[list[LinkResult], list[Finding]]:
    patience = settings.timeout or _REPLY_SECONDS
    connection = connect(
        job.rank,
        job.sockets,
        job.hosts,
        job.host_names,
        transport=settings.transport,
        timeout=patience,
        verbs=settings.verbs,
        allgather=job.allgather,
        directory=job.directory,
    )
    try:
        is_local = [host == job.hosts[job.rank] for host in job.hosts]
        routes = list(zip(connection.routes, is_local, strict=True))
        links = PairTester(connection.fabric, patience).test_all(routes)
    finally:
        connection.fabric.close()
    findings = list(judge(links, job.host_names))
    if reason := connection.fallback_reason:
        fix = "repair what that host's section names"
        findings.append(Finding("transport", "warning", f"auto falls back to tcp: {reason}", fix))
    if connection.network_warning:
        summary, _, fix = connection.network_warning.rpartition(". ")
        findings.append(Finding("network", "warning", summary, fix))
    return links, findings


def examine_job() -> Report | None:
    """The report, on rank 0."""
    settings = load_settings()
    if settings.log:
        show_log(settings.log)
    job = _bootstrap.join(None, timeout=settings.timeout or _JOIN_SECONDS, settings=settings)
    job.timeout = max(job.timeout, _JOIN_SECONDS)  # examining a broken host takes a while
    hosts = job.allgather(examine_host(settings) if job.local_rank == 0 else None)
    links: list[LinkResult] = []
    try:
        links, findings = _test_links(job, settings)
    except (rdma.TransportError, rdma.ResourceError, SspError) as error:
        summary = f"the test broke off on rank {job.rank}: {error}"
        findings = [Finding("links", "problem", summary, "repair that, then test again")]
        if job.rank > 0:
            print(summary, file=sys.stderr)
    if job.rank > 0:
        return None
    results = {"links": list(map(asdict, links)), "findings": list(map(asdict, findings))}
    return make_report([host for host in hosts if host], {"ranks": job.size, **results})


def main(file: str, output_format: str) -> int:
    try:
        report = examine_job()
    except SspError as error:
        sys.exit(str(error))
    if report is None:
        return 0
    if Path(file).parent.is_dir():
        Path(file).write_text(json.dumps(report))
        return 0
    print(render(report, as_json=output_format == "json"))
    return int(not report["ok"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
