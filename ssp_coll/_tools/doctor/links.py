"""Judges the measured links: which are dead, which are slow, and what they have in common."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ssp_coll._tools.doctor.report import Finding

_SLOW_FACTOR = 4
_WAKE_UP_SECONDS = 200e-6  # a sleeping process can take this much longer on a healthy link
_MAX_LISTED = 20


@dataclass(frozen=True)
class LinkResult:
    rank: int
    peer: int
    transport: str
    same_host: bool
    round_trip_seconds: float = 0.0
    bytes_per_second: float = 0.0
    failure: str = ""

    def worse(self, reverse: LinkResult) -> LinkResult:
        """The worse of the two directions, in each respect."""
        return replace(
            self,
            round_trip_seconds=max(self.round_trip_seconds, reverse.round_trip_seconds),
            bytes_per_second=min(self.bytes_per_second, reverse.bytes_per_second),
            failure=self.failure or reverse.failure,
        )


def slow_links(links: Sequence[LinkResult]) -> list[tuple[LinkResult, str]]:
    """Those far behind the best of their kind, each with the comparison in words."""
    slow = []
    for alike in _by_kind(links).values():
        rate = max(link.bytes_per_second for link in alike)
        trip = min(link.round_trip_seconds for link in alike)
        for link in alike:
            if (
                link.bytes_per_second * _SLOW_FACTOR < rate
                or link.round_trip_seconds > trip * _SLOW_FACTOR + _WAKE_UP_SECONDS
            ):
                own = _figures(link.bytes_per_second, link.round_trip_seconds)
                slow.append((link, f"{own}, where the best have {_figures(rate, trip)}"))
    return slow


def judge(links: Sequence[LinkResult], host_names: Sequence[str]) -> Iterator[Finding]:
    for kind, alike in _by_kind(links).items():
        rate = statistics.median(link.bytes_per_second for link in alike)
        trip = statistics.median(link.round_trip_seconds for link in alike)
        yield Finding("links", "ok", f"{len(alike)} on {kind}; median {_figures(rate, trip)}")

    flawed = [(link, link.failure) for link in links if link.failure] + slow_links(links)
    for link, flaw in flawed[:_MAX_LISTED]:
        ends = " and ".join(f"rank {r} ({host_names[r]})" for r in (link.rank, link.peer))
        summary = f"{link.transport} between {ends}: {flaw}"
        facts = {"ranks": [link.rank, link.peer]}
        if link.failure:
            fix = "check both ports, their addresses and routes, and any firewall between them"
            yield Finding("dead link", "problem", summary, fix, facts)
        else:
            fix = "check for other load on both hosts, then the ports' rates, errors and cables"
            yield Finding("slow link", "warning", summary, fix, facts)
    if len(flawed) > _MAX_LISTED:
        summary = f"{len(flawed) - _MAX_LISTED} more are dead or slow; --json lists every link"
        yield Finding("links", "note", summary)

    hosts = [{host_names[link.rank], host_names[link.peer]} for link, _ in flawed]
    if len(hosts) > 1 and len(set(host_names)) > 1 and len(common := set.intersection(*hosts)) == 1:
        summary = f"every dead or slow link ends on {common.pop()}"
        yield Finding("links", "warning", summary, "drain that host, and test again without it")


def _by_kind(links: Sequence[LinkResult]) -> dict[str, list[LinkResult]]:
    kinds = defaultdict(list)
    for link in links:
        if not link.failure:
            reach = "within a host" if link.same_host else "between hosts"
            kinds[f"{link.transport} {reach}"].append(link)
    return kinds


def _figures(rate: float, trip: float) -> str:
    return f"{rate / 1e6:,.1f} MB/s and a round trip of {trip * 1e6:,.0f} us"
