"""The programs of all ranks, boiled down to who sends how much to whom, and in which step.

A plan for 1,024 ranks has millions of nodes, so programs are turned into arrays one at a time.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssp_coll._plans import OWN, RankMap, Segment, program
from ssp_coll._plans.streaming import TREES, in_flight_bytes, needs_stale_program
from ssp_coll._tools.simulator.footprint import piece_elements
from ssp_coll._tools.simulator.waves import count_operands

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Traffic:
    """One call of a plan. A flow is all that one rank sends another in one step.

    Stale `direct` and `hypercube` have no lockstep: their flows are all in step 0, and `steps` is
    the longest chain.
    """

    algorithm: str
    rank_map: RankMap
    count: int
    stale: bool
    steps: int
    # by flow
    step: Ints
    sender: Ints
    reader: Ints
    elements: Ints
    # by rank
    messages: Ints
    elements_folded: Ints  # within a call
    elements_folded_in_wave: Ints
    elements_written: Ints

    @property
    def is_remote(self) -> NDArray[np.bool_]:
        """Whether each flow leaves its host."""
        hosts = np.array(self.rank_map.hosts)
        return np.asarray(hosts[self.sender] != hosts[self.reader])


class _Arrays(NamedTuple):
    """Programs in columns. Nodes are numbered across all ranks."""

    # by node
    rank: Ints
    segment: Ints
    length: Ints
    fan_in: Ints
    is_result: Ints
    # by edge
    edge_node: Ints
    edge_reader: Ints
    # by input
    input_node: Ints
    input_source: Ints


def trace(
    algorithm: str, rank_map: RankMap, count: int, *, stale: bool, itemsize: int = 4
) -> Traffic:
    """`itemsize` is that of the values that travel."""
    size = rank_map.size
    in_flight = in_flight_bytes(algorithm, count * itemsize, stale=stale)
    one_way = needs_stale_program(size, stale=stale, streamed=in_flight > 0)
    one_host = len(rank_map.ranks_by_host) == 1
    parts, tree_operands, first_node = [], [], 0
    for rank in range(size):
        segments = program(algorithm, rank, rank_map, count, stale=one_way)
        parts.append(_to_arrays(rank, segments, first_node))
        if algorithm in TREES:
            tree_operands.append(count_operands(segments, itemsize, stale=stale, one_host=one_host))
        first_node += len(parts[-1].rank)
    plan = _Arrays(*map(np.concatenate, zip(*parts, strict=True)))
    del parts

    steps, step = _schedule(plan, size, one_way)
    sender = plan.rank[plan.edge_node]
    piece = piece_elements(segments, itemsize, in_flight) if in_flight else max(count, 1)
    pieces = np.maximum(-(-plan.length[plan.edge_node] // piece), 1)
    if tree_operands:
        in_call, in_wave = np.array(tree_operands).T.astype(np.int64)
    else:
        # Above staleness 0 the whole contribution is copied in, and sent from there.
        operands = np.where((plan.fan_in == 1) & stale, plan.is_result, plan.fan_in)
        in_call = sum_by(plan.rank, plan.length * operands, size) + count * stale
        in_wave = np.zeros_like(in_call)
    flows, flow = np.unique((step * size + sender) * size + plan.edge_reader, return_inverse=True)
    return Traffic(
        algorithm,
        rank_map,
        count,
        stale,
        steps,
        step=flows // size**2,
        sender=flows // size % size,
        reader=flows % size,
        elements=sum_by(flow, plan.length[plan.edge_node], len(flows)),
        messages=sum_by(sender, pieces, size),
        elements_folded=in_call,
        elements_folded_in_wave=in_wave,
        elements_written=sum_by(plan.rank, plan.length, size),
    )


def sum_by(groups: Ints, values: Ints, count: int) -> Ints:
    return np.bincount(groups, values, count).astype(np.int64)


def _to_arrays(rank: int, segments: list[Segment], first_node: int) -> _Arrays:
    inputs, readers = zip(*chain.from_iterable(segment.nodes for segment in segments), strict=True)
    numbers = first_node + np.arange(len(inputs))
    sizes = [len(segment.nodes) for segment in segments]
    fan_in = np.fromiter(map(len, inputs), np.int64)
    is_result = np.zeros_like(numbers)
    is_result[np.cumsum(sizes) - 1] = 1
    return _Arrays(
        rank=np.full_like(numbers, rank),
        segment=np.repeat(np.arange(len(segments)), sizes),
        length=np.repeat([segment.count for segment in segments], sizes),
        fan_in=fan_in,
        is_result=is_result,
        edge_node=np.repeat(numbers, list(map(len, readers))),
        edge_reader=np.fromiter(chain.from_iterable(readers), np.int64),
        input_node=np.repeat(numbers, fan_in),
        input_source=np.fromiter(chain.from_iterable(inputs), np.int64),
    )


def _schedule(plan: _Arrays, size: int, stale: bool) -> tuple[int, Ints]:
    """The number of steps, and each edge's step.

    Partial values leave as early as they can and results as late as they can, which is the
    textbook order of each algorithm.
    """
    nodes = len(plan.rank)
    is_peer, is_local = plan.input_source >= 0, plan.input_source < OWN

    edge_keys = (plan.segment * size + plan.rank)[plan.edge_node] * size + plan.edge_reader
    by_key = np.argsort(edge_keys)
    receivers = plan.input_node[is_peer]
    keys = (plan.segment[receivers] * size + plan.input_source[is_peer]) * size
    edges = by_key[np.searchsorted(edge_keys[by_key], keys + plan.rank[receivers])]

    segment_starts = np.flatnonzero(np.roll(plan.is_result, 1))
    users = plan.input_node[is_local]
    first_of_user = segment_starts[np.searchsorted(segment_starts, users, "right") - 1]
    tails = np.concatenate([plan.edge_node[edges], first_of_user - 2 - plan.input_source[is_local]])
    heads = np.concatenate([receivers, users])
    hops = (np.arange(len(tails)) < len(edges)).astype(np.int64)

    earliest = _longest_paths(nodes, tails, heads, hops)
    steps = int(earliest.max())
    if stale:
        return steps, np.zeros_like(plan.edge_node)
    step = earliest[plan.edge_node]
    carries_result = plan.is_result[plan.edge_node[edges]] == 1
    still_to_go = _longest_paths(nodes, heads, tails, hops)[receivers[carries_result]]
    step[edges[carries_result]] = steps - 1 - still_to_go
    return steps, step


def _longest_paths(nodes: int, tails: Ints, heads: Ints, lengths: Ints) -> Ints:
    """The longest path into each node of an acyclic graph, one frontier at a time."""
    by_tail = np.argsort(tails, kind="stable")
    fan_out = np.bincount(tails, minlength=nodes)
    ends = np.cumsum(fan_out)
    waiting = np.bincount(heads, minlength=nodes)
    longest = np.zeros(nodes, np.int64)
    frontier = np.flatnonzero(waiting == 0)
    while len(frontier):
        counts = fan_out[frontier]
        offsets = np.repeat(ends[frontier] - np.cumsum(counts), counts)
        arcs = by_tail[offsets + np.arange(len(offsets))]
        np.maximum.at(longest, heads[arcs], longest[tails[arcs]] + lengths[arcs])
        reached, times = np.unique(heads[arcs], return_counts=True)
        waiting[reached] -= times
        frontier = reached[waiting[reached] == 0]
    return longest
