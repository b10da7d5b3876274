"""Moves the ranks of a job, in step, to the best network on which they reach each other."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from rdma._agreement import RunStep
from rdma._path_probe import find_partners
from rdma.verbs import Placement

log = logging.getLogger("ssp_coll.rdma")

# Takes this rank's placement, every rank's partners and whether this is the last try. It answers as
# `find_broken_path` does.
TryPaths = Callable[[Placement | None, Sequence[set[int]], bool], tuple[int, int, str] | None]


@dataclass(frozen=True)
class Network:
    placement: Placement | None
    """This rank's. None if it has no port, or no network works."""
    link_layers: list[str | None]
    """Of each rank's placement."""
    failure: str | None
    """What was wrong with the first network that was tried."""


def choose_network(
    placements: Sequence[Placement],
    offered_link_layers: Sequence[Collection[str]],
    hosts: Sequence[int],
    host_names: Sequence[str],
    run_step: RunStep,
    try_paths: TryPaths,
) -> Network:
    """Called on every rank, with its own placements. The other sequences are by rank."""
    # A slower network that every host is on beats a faster one that leaves some to tcp.
    common = set.intersection(*(set(layers) for layers in offered_link_layers if layers))
    placements = sorted(placements, key=lambda placement: placement.link_layer not in common)
    failure, last_tried, best = None, None, None
    for attempt in itertools.count():
        mine = placements[min(attempt, len(placements) - 1)] if placements else None
        state = str(mine), mine and mine.link_layer, attempt < len(placements)
        ports, link_layers, are_new = zip(*run_step(lambda: state), strict=True)  # noqa: B023
        if not any(are_new):
            break
        if ports == last_tried:
            continue
        last_tried = ports
        partners = find_partners(hosts, link_layers)
        if not (broken := try_paths(mine, partners, False) if any(partners) else None):
            return Network(mine, list(link_layers), failure)
        one, other = (f"{ports[rank]} on {host_names[rank]}" for rank in broken[:2])
        problem = f"{one} does not reach {other} ({broken[2]})"
        log.info("%s", problem)
        failure = failure or problem
        best = best or (Network(mine, list(link_layers), None), partners)
    # The brief tries may all have met an outage, or a fabric that is slow to resolve addresses.
    if best and not try_paths(best[0].placement, best[1], True):
        return best[0]
    return Network(None, [None] * len(hosts), failure)
