"""Notes that `ssp-run` and its local ranks append to one nameless file in memory.

Nothing is left of it when they are gone, and only they have its descriptor.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
from typing import Any

from ssp_coll._errors import ResourceError, UsageError

VARIABLE = "SSP_RUN_LOG"
_MFD_CLOEXEC = 1


class LauncherLog:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls) -> LauncherLog:
        # Through ctypes, since conda-forge's Python has no os.memfd_create.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"ssp-run", _MFD_CLOEXEC)
        if descriptor < 0:
            raise ResourceError(f"Cannot make a file in memory: {os.strerror(ctypes.get_errno())}")
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        return cls(descriptor)

    @classmethod
    def inherit(cls, handle: str) -> LauncherLog:
        try:
            log = cls(int(handle.partition(":")[0]))
            if log.handle() == handle:
                return log
        except (ValueError, OSError):
            pass
        raise UsageError(
            "This process has the environment of a rank of ssp-run, but is a child of that rank",
            code="E105",
            fix=f"Call init() in the rank itself, or unset {VARIABLE} to run the child alone.",
        )

    def handle(self) -> str:
        """The value of VARIABLE for a process that inherits the descriptor."""
        return f"{self.descriptor}:{os.fstat(self.descriptor).st_ino}"

    def post(self, **note: Any) -> None:
        os.write(self.descriptor, json.dumps(note).encode() + b"\n")

    def read(self) -> list[dict[str, Any]]:
        text = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
        return [json.loads(line) for line in text.split(b"\n")[:-1]]

    def close(self) -> None:
        os.close(self.descriptor)
