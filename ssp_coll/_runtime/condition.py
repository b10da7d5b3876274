"""What a blocked thread waits for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ssp_coll._runtime.collective import Collective


class Condition:
    """As it stands, that the operations of some collectives have finished.

    A wait may wake once for each of thousands of them, so no method here looks at them all.
    """

    joins: Sequence[str] = ()
    """See Wait.joins."""

    def __init__(
        self, what: str, collectives: Iterable[Collective] = (), *, wants_flush: bool = False
    ) -> None:
        self.what = what
        self.wants_flush = wants_flush
        self.collectives = list(collectives)
        self._connecting = list(self.collectives)
        self._finished = 0

    def add(self, collective: Collective) -> None:
        self.collectives.append(collective)
        self._connecting.append(collective)

    def unfinished(self) -> Collective | None:
        """The first collective whose operation is under way."""
        while self._finished < len(self.collectives):
            if not (collective := self.collectives[self._finished]).channel.finished():
                return collective
            self._finished += 1
        return None

    def reached(self) -> bool:
        return not self.unfinished()

    def check_handshakes(self) -> None:
        self._connecting = [each for each in self._connecting if not each.check_handshake()]

    def awaited_ranks(self) -> set[int]:
        """Ranks of the whole job, awaited for something other than a collective's operation."""
        return set()

    def declined_keys(self) -> list[str]:
        """See Wait.declines."""
        return []
