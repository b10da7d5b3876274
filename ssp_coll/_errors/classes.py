"""The exceptions and warnings. Their codes are listed in `catalogue`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

from ssp_coll._errors.catalogue import CATALOGUE


class SspError(Exception):
    """Base of every error of this library.

    Attributes:
        message: What happened.
        code: Such as "E101", stable across releases. `ssp-run explain` says more about it.
        category: Whose fault it is.
        ranks: The ranks concerned.
        fix: What to do.
    """

    __module__ = "ssp_coll"
    _default_code: ClassVar[str] = "E501"

    def __init__(
        self, message: str, *, code: str = "", ranks: Iterable[int] = (), fix: str = ""
    ) -> None:
        super().__init__(message)
        entry = CATALOGUE[code or self._default_code]
        self.message = message
        self.code = entry.code
        self.category = entry.category
        self.ranks = tuple(ranks)
        self.fix = fix or entry.fix

    def __str__(self) -> str:
        return f"[{self.code}] {self.message.rstrip('.')}. {self.fix}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message,), self.__dict__


class UsageError(SspError, ValueError):
    """A bad argument on this rank. Nothing was sent, and the collective stays usable."""

    __module__ = "ssp_coll"
    _default_code = "E101"


class MismatchError(SspError):
    """Ranks disagree on a signature, a version or the job's size."""

    __module__ = "ssp_coll"
    _default_code = "E110"


class DeadlockError(SspError):
    """Ranks wait on each other in a cycle."""

    __module__ = "ssp_coll"
    _default_code = "E120"


class PeerLostError(SspError):
    """A rank died, failed or cannot be reached."""

    __module__ = "ssp_coll"
    _default_code = "E201"

    @property
    def rank(self) -> int | None:
        """The lost rank."""
        return self.ranks[0] if self.ranks else None


class CollectiveTimeout(SspError, TimeoutError):
    """A live rank is too slow."""

    __module__ = "ssp_coll"
    _default_code = "E210"


class TransportError(SspError):
    """A fault of the fabric."""

    __module__ = "ssp_coll"
    _default_code = "E301"


class ResourceError(SspError):
    """Locked memory, shared memory or another limit is too small."""

    __module__ = "ssp_coll"
    _default_code = "E401"


class SspWarning(RuntimeWarning):
    """Base of every warning of this library."""

    __module__ = "ssp_coll"


class SlowRankWarning(SspWarning):
    """A wait has used up a good part of its timeout."""

    __module__ = "ssp_coll"


class RankLostWarning(SspWarning):
    """A job with `min_size` has lost a rank, and goes on without it."""

    __module__ = "ssp_coll"


class UnwaitedRequestWarning(SspWarning):
    """A request was dropped, or its collective closed, before anyone waited for it."""

    __module__ = "ssp_coll"


class SlowTransportWarning(SspWarning):
    """`auto` fell back to TCP although a host has an RDMA device, or verbs to other ports."""

    __module__ = "ssp_coll"
