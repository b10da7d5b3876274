"""Where `torch.distributed.init_process_group` will have rank 0 serve its store."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def store_variables(environ: Mapping[str, str], host: str | None) -> Iterator[dict[str, str]]:
    """MASTER_PORT, and MASTER_ADDR if rank 0's `host` is known, where the user has set none.

    The port stays bound meanwhile, so that the system gives it to nobody else. Nothing listens on
    it, which lets the store bind it too.
    """
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", 0))
        ours = {"MASTER_ADDR": host or "", "MASTER_PORT": str(reservation.getsockname()[1])}
        users = {} if "WORLD_SIZE" in environ else environ  # Else they are an outer job's.
        yield {name: users.get(name) or value for name, value in ours.items()}
