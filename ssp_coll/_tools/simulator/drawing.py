"""Draws a plan as SVG: a row for each rank, a column for each step, a line for each flow."""

from __future__ import annotations

from ssp_coll._errors import UsageError
from ssp_coll._tools.simulator.traffic import Traffic

_MOST_FLOWS = 20_000
_LEFT, _TOP, _ROW, _COLUMN, _MARGIN = 130, 90, 26, 110, 30
_NARROWEST = 560  # fits the captions
_STYLE = (
    "text{font:13px sans-serif;fill:#222}line{stroke-opacity:.65}circle{fill:#222}"
    ".network{stroke:#0b62a4;fill:#0b62a4}.host{stroke:#c75b00;fill:#c75b00}"
    "text.network,text.host{stroke:none}"
)


def draw(traffic: Traffic) -> str:
    if len(traffic.step) > _MOST_FLOWS:
        raise UsageError(
            f"This plan has {len(traffic.step):,} flows, and a drawing holds {_MOST_FLOWS:,}",
            fix="Draw it for fewer ranks.",
        )
    rank_map = traffic.rank_map
    width = max(_NARROWEST, _x(traffic.steps) + _MARGIN)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_y(rank_map.size)}">',
        f'<style>{_STYLE}</style><rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="22">{traffic.algorithm} on {rank_map.size} ranks at staleness 0. '
        "Data moves right; wider lines carry more.</text>",
        '<text x="10" y="42" class="network">between hosts</text>',
        f'<text x="{_LEFT}" y="42" class="host">within a host</text>',
    ]
    for step in range(traffic.steps):
        parts.append(f'<text x="{_x(step) + 35}" y="{_TOP - 18}">step {step + 1}</text>')
    flows = (traffic.step, traffic.sender, traffic.reader, traffic.elements, traffic.is_remote)
    for step, sender, reader, elements, is_remote in zip(*flows, strict=True):
        parts.append(
            f'<line x1="{_x(step)}" y1="{_y(sender)}" x2="{_x(step + 1)}" y2="{_y(reader)}" '
            f'class="{"network" if is_remote else "host"}" '
            f'stroke-width="{0.7 + 4 * elements / max(1, traffic.count):.2f}">'
            f"<title>rank {sender} to rank {reader}: {elements:,} elements</title></line>"
        )
    for rank, host in enumerate(rank_map.hosts):
        parts.append(f'<text x="10" y="{_y(rank) + 4}">rank {rank}, host {host}</text>')
        for step in range(traffic.steps + 1):
            parts.append(f'<circle cx="{_x(step)}" cy="{_y(rank)}" r="3"/>')
    return "\n".join([*parts, "</svg>\n"])


def _x(step: int) -> int:
    return _LEFT + step * _COLUMN


def _y(rank: int) -> int:
    return _TOP + rank * _ROW
