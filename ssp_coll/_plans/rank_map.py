"""Where the ranks of a job run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ssp_coll._plans.topology import Nic, Topology


@dataclass(frozen=True)
class RankMap:
    """`hosts[r]` is the index of rank r's host; the indices have no gaps.

    `host_names` finds each host in the topology. Without names, host i is the file's i-th.
    """

    hosts: tuple[int, ...]
    host_names: tuple[str, ...] = ()
    topology: Topology | None = None

    def __post_init__(self) -> None:
        _ = self.nics  # refuses a topology that lacks a host now, rather than at some first call

    def among(self, ranks: Sequence[int]) -> RankMap:
        """The map of a group of these ranks, without the topology, which places a whole job."""
        index = {host: at for at, host in enumerate(dict.fromkeys(self.hosts[r] for r in ranks))}
        names = tuple(self.host_names[host] for host in index) if self.host_names else ()
        return RankMap(tuple(index[self.hosts[rank]] for rank in ranks), names)

    @property
    def size(self) -> int:
        return len(self.hosts)

    @cached_property
    def ranks_by_host(self) -> tuple[tuple[int, ...], ...]:
        """The ranks of each host, in ascending order."""
        ranks_by_host: list[list[int]] = [[] for _ in range(max(self.hosts) + 1)]
        for rank, host in enumerate(self.hosts):
            ranks_by_host[host].append(rank)
        return tuple(map(tuple, ranks_by_host))

    @cached_property
    def nics(self) -> tuple[Nic, ...]:
        """Each rank's NIC, or () without a topology. A host's ranks share its NICs in blocks."""
        if self.topology is None:
            return ()
        names = self.host_names or self.topology.host_names
        by_rank = {}
        for host, ranks in enumerate(self.ranks_by_host):
            nics = self.topology.nics_of(names[host])
            for index, rank in enumerate(ranks):
                by_rank[rank] = nics[index * len(nics) // len(ranks)]
        return tuple(by_rank[rank] for rank in range(self.size))
