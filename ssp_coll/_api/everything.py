"""The one way out of a loop."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from ssp_coll._allreduce.flush_all import flush_groups
from ssp_coll._api.communicator import Communicator, communicator_of
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.observer import timed
from ssp_coll._table.state import TableState


@timed
def flush_everything(*, comm: Communicator | None = None) -> dict[Communicator, dict[str, Any]]:
    """Flushes every collective and table of a communicator and of the groups split from it.

    All of them are under way at once, so each rank may leave its loop at any step.

    Args:
        comm: The communicator, if not the default one.

    Returns:
        What `flush_all` would return, for the communicator and for each of this rank's open groups.

    Raises:
        UsageError: A name has an unfinished call on this rank.
        SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
    """
    comm = communicator_of(comm)
    if comm._lasting:
        from ssp_coll._api import lasting

        return lasting.flush_everything(comm)
    comm._session.check_open()
    family = comm._family()
    sessions = [member._session for member in family]
    tables = [c for session in sessions for c in session.names.all() if isinstance(c, TableState)]

    def start_tables() -> None:
        for table in tables:
            table.start_flush()

    with ExitStack() as turns:
        for table in tables:
            table.check_usable()
            turns.enter_context(table.turn)
        beside = Condition(f"flush_everything(){comm._session.place}", tables)
        return dict(zip(family, flush_groups(sessions, beside, start_tables), strict=True))
