"""The HTML report, which needs no other file, and its plots as files of their own."""

from __future__ import annotations

import base64
import shlex
from importlib import resources
from pathlib import Path

import jinja2
import matplotlib

from ssp_coll.experiments import _plots, _verdict, _wording
from ssp_coll.experiments._files import write_atomically
from ssp_coll.experiments._store import PLOT_FORMATS, Store
from ssp_coll.experiments._summary import Summary


def write_report(store: Store, summary: Summary, notes: list[str]) -> Path:
    plots = {}
    with matplotlib.rc_context(_plots.STYLE):
        for name, figure in _plots.draw(summary):
            images = {suffix: _plots.render(figure, suffix) for suffix in PLOT_FORMATS}
            for suffix, image in images.items():
                write_atomically(store.directory / f"{name}.{suffix}", image)
            plots[name] = base64.b64encode(images["svg"]).decode()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["setting"] = _show
    source = resources.files("ssp_coll.experiments").joinpath("report.html.j2").read_text("utf-8")
    page = environment.from_string(source).render(
        store=store,
        summary=summary,
        goal=summary.goal,
        notes=notes,
        plots=plots,
        metrics=_plots.other_metrics(summary),
        wording=_wording,
        verdict=_verdict,
    )
    path = store.directory / "report.html"
    write_atomically(path, page)
    return path


def _show(value: object) -> str:
    if isinstance(value, list):
        return shlex.join(map(str, value))
    return _wording.NOTHING if value is None else str(value)
