"""An allgather along the overlay, with one message each way between neighbours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rdma import overlay
from ssp_coll._bootstrap.messages import MessageSocket, Peers
from ssp_coll._errors import SspError

# For each rank that stands between a waiter and the cause, so that the one who knows speaks first.
_GRACE_SECONDS = 0.5


def allgather(
    value: Any,
    rank: int,
    size: int,
    peers: Peers,
    timeout: float,
    too_slow: Callable[[list[int]], SspError],
) -> list[Any]:
    """Tells each of this rank's families its value, with those that came from the other family."""
    above, children = (
        Peers({peer: peers[peer] for peer in family}) for family in overlay.families(rank, size)
    )
    own = [[rank, MessageSocket.echo(value)]]
    depth, height = (len(list(overlay.way(each, 0))) for each in (rank, size - 1))

    def hear(family: Peers, graces: int) -> list[Any]:
        patience = timeout + (0 if overlay.is_complete(size) else graces * _GRACE_SECONDS)
        family.settle(patience, too_slow, expect_message=True)
        return [pair for link in family.values() for pair in link.messages.popleft()]

    if not above:
        children.send(own)
    pairs = own + hear(children, height - depth - 1)
    if above:
        above.send(pairs)
        from_above = hear(above, height + depth - 1)
        children.send(own + from_above)
        children.settle(timeout, too_slow, expect_message=False)
        pairs += from_above
    values = dict(pairs)
    return [values[each] for each in range(size)]
