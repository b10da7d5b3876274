"""Proves that the programs of all ranks fit together and keep the rules of a plan."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from ssp_coll._plans.model import OWN, Node, Segment, local

_Place = tuple[int, int]  # a rank, and the index of one of its nodes


class PlanError(Exception):
    """A plan breaks a rule."""


def check_plan(programs: Sequence[Sequence[Segment]], count: int, *, stale: bool) -> None:
    """Raises PlanError unless `programs`, one for each rank, reduce `count` elements correctly."""
    _check_cuts(programs, count)
    for index, segments in enumerate(zip(*programs, strict=True)):
        try:
            _check_segment([segment.nodes for segment in segments], stale)
        except PlanError as error:
            raise PlanError(f"segment {index}: {error}") from None


def _check_cuts(programs: Sequence[Sequence[Segment]], count: int) -> None:
    cuts = [segment[:2] for segment in programs[0]]
    for rank, program in enumerate(programs):
        if [segment[:2] for segment in program] != cuts:
            raise PlanError(f"ranks 0 and {rank} cut the array differently")
    end = 0
    for start, length in cuts:
        if start != end or (length <= 0 and cuts != [(0, 0)]):
            raise PlanError(f"the segment at {start} is empty or does not follow the last")
        end += length
    if end != count or not cuts:
        raise PlanError(f"the segments do not cover the array's {count} elements")


def _check_segment(ranks: list[list[Node]], stale: bool) -> None:
    for rank, nodes in enumerate(ranks):
        _check_rank(rank, nodes, stale)
    sources = _resolve_inputs(ranks)
    try:
        order = list(TopologicalSorter(sources).static_order())
    except CycleError:
        raise PlanError("nodes wait on each other in a cycle") from None

    covers: dict[_Place, int] = {}  # a bit for each rank
    expression: dict[_Place, int] = {}  # equal numbers for equal trees of operands
    numbers: dict[tuple[int, ...], int] = {}
    for place in order:
        rank, index = place
        if index == OWN:
            covers[place], expression[place] = 1 << rank, -1 - rank
            continue
        covered = 0
        for source in sources[place]:
            if covered & covers[source]:
                raise PlanError(f"node {index} of rank {rank} counts a rank twice")
            covered |= covers[source]
        if stale and any(covered >> reader & 1 for reader in ranks[rank][index].readers):
            raise PlanError(f"node {index} of rank {rank} sends a rank its own data")
        covers[place] = covered
        operands = tuple(expression[source] for source in sources[place])
        is_copy = len(operands) == 1
        expression[place] = operands[0] if is_copy else numbers.setdefault(operands, len(numbers))

    results = [(rank, len(nodes) - 1) for rank, nodes in enumerate(ranks)]
    for result in results:
        if covers[result].bit_count() != len(ranks):
            raise PlanError(f"the result of rank {result[0]} misses a rank")
        if not stale and expression[result] != expression[results[0]]:
            raise PlanError(f"ranks 0 and {result[0]} combine operands in different orders")


def _check_rank(rank: int, nodes: list[Node], stale: bool) -> None:
    if not nodes or not all(node.inputs for node in nodes):
        raise PlanError(f"rank {rank} has no result, or a node without inputs")
    used = {len(nodes) - 1}
    for index, node in enumerate(nodes):
        earlier = [local(source) for source in node.inputs if source < OWN]
        if any(stale or other >= index for other in earlier):
            raise PlanError(f"node {index} of rank {rank} reads a local node that it may not")
        used.update(earlier)
    for index, node in enumerate(nodes):
        if index not in used and not node.readers:
            raise PlanError(f"nothing needs node {index} of rank {rank}")
    if stale:
        needed = {OWN}.union(*(node.inputs for node in nodes))
        if nodes[-1].readers or set(nodes[-1].inputs) != needed:
            raise PlanError(f"the result of rank {rank} must fold OWN and every edge, unsent")


def _resolve_inputs(ranks: list[list[Node]]) -> dict[_Place, list[_Place]]:
    """The nodes, or contributions (index OWN), that each node reads."""
    sent: dict[tuple[int, int], _Place] = {}
    for rank, nodes in enumerate(ranks):
        for index, node in enumerate(nodes):
            for reader in node.readers:
                if reader == rank or (rank, reader) in sent:
                    raise PlanError(f"rank {rank} has one edge too many to rank {reader}")
                sent[rank, reader] = rank, index
    read = {
        (source, rank)
        for rank, nodes in enumerate(ranks)
        for node in nodes
        for source in node.inputs
        if source >= 0
    }
    if unmatched := read ^ sent.keys():
        source, rank = min(unmatched)
        raise PlanError(f"the edge from rank {source} to rank {rank} has only one end")
    return {
        (rank, index): [
            sent[source, rank] if source >= 0 else (rank, OWN if source == OWN else local(source))
            for source in node.inputs
        ]
        for rank, nodes in enumerate(ranks)
        for index, node in enumerate(nodes)
    }
