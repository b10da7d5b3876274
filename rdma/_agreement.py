"""Set-up steps that succeed on every rank, or fail on every rank with the same cause."""

import errno
import resource
from collections.abc import Callable, Sequence
from typing import Any

from rdma import ResourceError, TransportError

Allgather = Callable[[Any], list[Any]]
RunStep = Callable[[Callable[[], Any]], list[Any]]
"""`run_step` with the job filled in."""

# Most telling first: a broken connection is usually the echo of another rank's failure.
_LIMIT, _FAULT, _ECHO = range(3)


def run_step(step: Callable[[], Any], allgather: Allgather, host_names: Sequence[str]) -> list[Any]:
    """Runs `step` here, and returns what it returned on each rank."""
    cause = None
    try:
        outcome = {"value": step()}
    except Exception as error:
        cause = error
        outcome = {"failure": _classify(error)}
    outcomes = allgather(outcome)
    failures = [(*o["failure"], rank) for rank, o in enumerate(outcomes) if "failure" in o]
    if not failures:
        return [o["value"] for o in outcomes]
    kind, message, rank = min(failures, key=lambda failure: failure[0])
    error_class = ResourceError if kind == _LIMIT else TransportError
    raise error_class(f"rank {rank} on {host_names[rank]}: {message}") from cause


def _classify(error: Exception) -> tuple[int, str]:
    if isinstance(error, ResourceError | TransportError):
        return _LIMIT if isinstance(error, ResourceError) else _FAULT, str(error)
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ETOOMANYREFS):
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return _LIMIT, f"all {limit} descriptors are in use; raise the limit with `ulimit -n`"
    message = f"setting up the fabric failed with {type(error).__name__}: {error}"
    return _ECHO if isinstance(error, ConnectionError) else _FAULT, message
