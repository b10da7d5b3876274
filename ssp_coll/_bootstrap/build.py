"""What tells one build from another, so that ranks whose messages may differ never form a job."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

import rdma
import ssp_coll
from ssp_coll import _engine

# They only start jobs or use the public API. A new folder counts unless it is listed here.
_OFF_THE_WIRE = ("_launchers", "_tools", "experiments", "native")


def wire_version() -> str:
    """The release, and a digest of the sources that define messages, layouts and plans."""
    return f"{ssp_coll.__version__} (build {_digest()})"


@functools.cache
def _digest() -> str:
    # The Python sources are read now, since an editable install changes without being built.
    digest = hashlib.sha256(_engine.sources_digest().encode())
    for package in (Path(rdma.__file__).parent, Path(__file__).parents[1]):
        for path in sorted(package.rglob("[!.]*.py")):
            if path.relative_to(package).parts[0] not in _OFF_THE_WIRE:
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
