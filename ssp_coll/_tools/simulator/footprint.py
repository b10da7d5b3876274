"""A collective's memory and pieces, worked out by the engine's own layout code."""

from __future__ import annotations

from collections.abc import Sequence

from ssp_coll import _engine
from ssp_coll._allreduce.signature import native_spec
from ssp_coll._arrays.dtypes import DTYPES, storage_dtype
from ssp_coll._plans import RankMap, Segment, program
from ssp_coll._plans.streaming import in_flight_bytes, needs_stale_program


def collective_bytes(
    algorithm: str,
    rank: int,
    rank_map: RankMap,
    count: int,
    *,
    dtype: str,
    delivery: str,
    stale: bool,
) -> int:
    """For one rank's sum in host memory. buffer() adds one more copy of the array."""
    spec = native_spec(dtype, "sum", int(stale), delivery)  # memory does not grow with s
    spec.in_flight = in_flight_bytes(algorithm, count * storage_dtype(dtype).itemsize, stale=stale)
    one_way = needs_stale_program(rank_map.size, stale=stale, streamed=spec.in_flight > 0)
    remote = set(range(rank_map.size)) - set(rank_map.ranks_by_host[rank_map.hosts[rank]])
    segments = program(algorithm, rank, rank_map, count, stale=one_way)
    return _engine.allreduce_bytes(segments, spec, remote)


def piece_elements(segments: Sequence[Segment], itemsize: int, in_flight: int) -> int:
    """The most that one message of a streamed program carries."""
    dtype = next(name for name in DTYPES if storage_dtype(name).itemsize == itemsize)
    spec = native_spec(dtype, "sum", 0, "latest")
    spec.in_flight = in_flight
    return _engine.piece_elements(segments, spec)
