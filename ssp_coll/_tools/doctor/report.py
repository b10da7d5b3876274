"""Findings, and the report that holds them."""

from __future__ import annotations

import json
import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT_VERSION = 1

Status = Literal["ok", "note", "warning", "problem"]
Report = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Status
    summary: str
    fix: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    """The same for programs."""


def make_report(hosts: list[dict[str, Any]], job: dict[str, Any] | None = None) -> Report:
    """A host has a `name` and `findings`. A job has `ranks`, `links` and `findings`."""
    report: Report = {"format_version": FORMAT_VERSION, "hosts": hosts, "job": job}
    return report | {"ok": not _count(report, "problem")}


def render(report: Report, *, as_json: bool) -> str:
    if as_json:
        return json.dumps(report, indent=2)
    lines = []
    for title, findings in _sections(report):
        lines += [title, *map(_render_finding, findings), ""]
    problems, warnings = _count(report, "problem"), _count(report, "warning")
    return "\n".join([*lines, f"Problems: {problems}. Warnings: {warnings}."])


def _sections(report: Report) -> list[tuple[str, list[dict[str, Any]]]]:
    sections = [(f"Host {host['name']}", host["findings"]) for host in report["hosts"]]
    if job := report["job"]:
        sections.append((f"Links between {job['ranks']} ranks", job["findings"]))
    return sections


def _count(report: Report, status: Status) -> int:
    return sum(each["status"] == status for _, section in _sections(report) for each in section)


def _render_finding(finding: dict[str, Any]) -> str:
    head = f"  {finding['status']:<9}{finding['topic']:<15}"
    text = _wrap(head, finding["summary"])
    if finding["fix"]:
        text += "\n" + _wrap(" " * len(head), f"Fix: {finding['fix']}")
    return text


def _wrap(head: str, text: str) -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    )
