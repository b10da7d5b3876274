"""`ssp-run doctor`."""

from __future__ import annotations

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import click

from ssp_coll._common.settings import load_settings
from ssp_coll._tools.doctor.host import examine_host
from ssp_coll._tools.doctor.report import Report, make_report, render
from ssp_coll.launch import LaunchOptions, launch
from ssp_coll.launch import launch_options as with_launch_options


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@with_launch_options
def doctor(as_json: bool, launch_options: LaunchOptions) -> int:
    """Check this host, or with -n every host and link of a job.

    The status is 1 if a problem was found. Warnings and notes leave it 0.
    """
    if launch_options == LaunchOptions(1, launch_options.transport):
        settings = load_settings()
        if launch_options.transport != "auto":
            settings = replace(settings, transport=launch_options.transport)
        return _show(make_report([examine_host(settings)]), as_json)

    # The working directory is the likeliest to be shared with rank 0's host.
    parent = Path.cwd() if os.access(".", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix=".ssp-doctor-", dir=parent) as folder:
        file = Path(folder, "report.json")
        worker = ["-m", "ssp_coll._tools.doctor.worker", str(file), "json" if as_json else "text"]
        status = launch(worker, launch_options)
        return _show(json.loads(file.read_text()), as_json) if file.exists() else status


def _show(report: Report, as_json: bool) -> int:
    click.echo(render(report, as_json=as_json))
    return int(not report["ok"])


_ranks = next(parameter for parameter in doctor.params if parameter.name == "ranks")
_ranks.required, _ranks.default = False, 1
