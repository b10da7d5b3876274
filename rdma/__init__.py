"""One-sided memory between processes, over shared memory, verbs or TCP. Internal to ssp-coll."""

__all__ = ["ResourceError", "TransportError"]


class ResourceError(RuntimeError):
    """A limit of a host. The message gives the need, the limit and the fix."""


class TransportError(RuntimeError):
    """A fault of the fabric, a transport that cannot be used, or a request outside a region."""
