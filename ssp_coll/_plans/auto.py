"""The rule behind algorithm="auto". docs/algorithms.md gives its reasons."""

from __future__ import annotations

from ssp_coll._plans.rank_map import RankMap
from ssp_coll._plans.streaming import LARGE_BYTES

_ONE_CLOCK_BYTES = 64 << 10  # up to here, a result must have one clock per rank
_DIRECT_SHM_RANKS = 16
_DIRECT_NETWORK_RANKS = 8
_DIRECT_BYTES = 256 << 10  # read or sent by one rank in one call
_STALE_DIRECT_RANKS = 8
_STAR_RANKS = 32
# A rank inside a tree moves a quarter more memory than the centre of a star, or half more if stale.
_LARGE_STAR_RANKS = 64
_LEAST_SLICE_BYTES = 4 << 10  # for a plan that cuts a slice for each rank


def choose_algorithm(
    nbytes: int, rank_map: RankMap, *, stale: bool, shared_memory: bool, streams: bool = True
) -> str:
    """Picks from what all ranks agree on. `shared_memory`: ranks of one host use `shm`.

    A name that never `streams` folds a sum of its own for each peer, which only a few can afford.
    """
    size, hosts = rank_map.size, len(rank_map.ranks_by_host)
    in_place = shared_memory and hosts == 1
    if size <= 2 or (stale and in_place and size <= _STALE_DIRECT_RANKS):
        return "direct" if nbytes <= LARGE_BYTES or not streams else "shard"
    if nbytes <= _ONE_CLOCK_BYTES:
        few = size <= (_DIRECT_SHM_RANKS if in_place else _DIRECT_NETWORK_RANKS)
        cheap = (stale and in_place) or (size - 1) * nbytes <= _DIRECT_BYTES
        return "direct" if few and cheap else "hypercube"
    if stale and not streams and size > _STALE_DIRECT_RANKS:
        return "halving_doubling"
    too_fine = size > _STAR_RANKS and nbytes < size * _LEAST_SLICE_BYTES
    if shared_memory and 1 < hosts < size and not too_fine:
        return "hierarchical"
    most = _LARGE_STAR_RANKS if streams and nbytes > LARGE_BYTES else _STAR_RANKS
    return "shard" if size <= most else "halving_doubling"
