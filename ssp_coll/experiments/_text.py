"""A summary as the terminal shows it."""

from __future__ import annotations

from ssp_coll.experiments import _verdict, _wording
from ssp_coll.experiments._summary import Summary
from ssp_coll.experiments._wording import printable


def as_text(summary: Summary, notes: list[str]) -> str:
    lines = [_wording.aim(summary), *notes]
    for group in summary.groups:
        cells = [list(map(printable, line)) for line in _wording.table(group, summary.goal)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines += ["", _wording.heading(group)]
        for first, *rest in cells:
            padded = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
            lines.append("  ".join([first.ljust(widths[0]), *padded]).rstrip())
        lines += _wording.carriers(group) + _verdict.troubles(group)
        lines += [f"Note: {caveat}" for caveat in _verdict.caveats(group, summary.goal)]
        lines.append(_verdict.verdict(group, summary))
    return "\n".join(map(printable, lines))
