"""The environment of ranks that are started by hand, as in namespaces or guests."""

import secrets
import socket


def free_port(host="127.0.0.1"):
    """It is left in TIME_WAIT: a server can still bind it, but no other test is handed it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as probe:
        port = probe.getsockname()[1]
        with socket.create_connection((host, port)):
            probe.accept()[0].close()
        return port


def rank_environments(size, host="127.0.0.1", port=None):
    """The variables to add for each rank. `host` is rank 0's address as the others see it.

    Give `port` when that address is not on this machine or in this namespace.
    """
    port = port or free_port(host)
    shared = {
        "SSP_WORLD_SIZE": str(size),
        "SSP_RENDEZVOUS": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        "SSP_SECRET": secrets.token_hex(16),
    }
    return [{**shared, "SSP_RANK": str(rank)} for rank in range(size)]
