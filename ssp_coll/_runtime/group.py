"""The session of a group that was split from another. It shares the job's engine and failures."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import SspError
from ssp_coll._runtime.session import Session


class GroupSession(Session):
    def __init__(self, parent: Session, ranks: Sequence[int], tag: str) -> None:
        self.root = parent.root
        self.settings, self.observer = parent.settings, parent.observer
        self.transport, self.gpu_distance = parent.transport, parent.gpu_distance
        self.while_ended = parent.while_ended
        self.numbers = [parent.numbers[rank] for rank in ranks]
        self.host_names = tuple(parent.host_names[rank] for rank in ranks)
        self.rank_map = parent.rank_map.among(ranks)
        self.place = f" in the group of {list_ranks(self.numbers)}"

        members = [parent.members[rank] for rank in ranks]
        digest = hashlib.blake2b(repr((parent.names.mark, members, tag)).encode(), digest_size=8)
        group_id = int.from_bytes(digest.digest(), "big")
        rank = ranks.index(parent.rank)
        self._join(parent.driver.add_group(group_id, members), group_id, members, rank)
        self.local_rank = self.rank_map.ranks_by_host[self.rank_map.hosts[rank]].index(rank)

    def check_job(self) -> None:
        self.root.check_job()

    def job_failure(self, error: SspError) -> SspError:
        return self.root.job_failure(error)

    def fatal(self, error: SspError) -> SspError:
        return self.root.fatal(error)
