"""A star within each host, then a star of hosts, so only one value per host crosses the network.

The array is cut into lanes, and each lane into a segment for each host to serve. Local rank i
leads its host in lane i, which spreads the work and keeps traffic between like-numbered NICs.
"""

from __future__ import annotations

from ssp_coll._plans.model import Segment
from ssp_coll._plans.rank_map import RankMap
from ssp_coll._plans.tree import Family, forest


def build(rank: int, rank_map: RankMap, count: int, stale: bool) -> list[Segment]:
    hosts = rank_map.ranks_by_host
    home = rank_map.hosts[rank]
    housemates = [peer for peer in hosts[home] if peer != rank]
    # A leader keeps rings for each housemate, so a crowded host needs lanes of its own.
    lanes = max(-(-rank_map.size // len(hosts)), max(map(len, hosts)) // 2)

    def family(tree: int) -> Family:
        lane, server = divmod(tree, len(hosts))

        def leader(host: int) -> int:
            return hosts[host][lane % len(hosts[host])]

        if rank != leader(home):
            return leader(home), ()
        if home != server:
            return leader(server), housemates
        others = [*range(home + 1, len(hosts)), *range(home)]
        return None, [*map(leader, others), *housemates]

    return forest(rank, count, lanes * len(hosts), family, stale)
