"""The launcher's own standard output and error, which may be closed, full or stalled."""

from __future__ import annotations

import os
import queue
import select
import sys
import threading
from typing import TextIO

_BACKLOG_BYTES = 4 << 20


def open_standard_streams() -> None:
    """Puts /dev/null where one is closed. Else the next file opened would take its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_WRONLY), "w"))


class Screen:
    """Where output lands. A thread writes it, so that a stalled reader stops no supervision."""

    def __init__(self, name: str, target: TextIO) -> None:
        self.name = name
        self.unfinished: object = None
        """The stream that has begun a line here and not ended it."""
        self.error: OSError | None = None
        self._target = target
        self._queued_bytes = self._written_bytes = 0
        self._queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._writer: threading.Thread | None = None
        self.descriptor: int | None
        try:
            self.descriptor = target.buffer.fileno()
        except (AttributeError, OSError, ValueError):  # A notebook, or a redirection to memory.
            self.descriptor = None

    def backed_up(self) -> bool:
        return self._queued_bytes - self._written_bytes > _BACKLOG_BYTES

    def write(self, data: bytes) -> None:
        try:
            if self.descriptor is None:
                self._write_to_memory(data)
                return
            if not self._writer:
                self._target.flush()
                self._writer = threading.Thread(
                    target=self._write_queued, args=[self.descriptor], daemon=True
                )
                self._writer.start()
        except OSError as error:
            self.error = error
            return
        self._queued_bytes += len(data)
        self._queue.put(data)

    def close(self, seconds: float | None) -> None:
        """Waits until all is written, or with `seconds` until none of it moves for that long."""
        self._queue.put(None)
        progress = -1
        while self._writer and self._writer.is_alive() and progress < self._written_bytes:
            progress = self._written_bytes
            self._writer.join(seconds)

    def _write_to_memory(self, data: bytes) -> None:
        self._target.flush()
        if binary := getattr(self._target, "buffer", None):
            binary.write(data)
        else:
            self._target.write(data.decode(errors="replace"))
        self._target.flush()

    def _write_queued(self, descriptor: int) -> None:
        # Not through the stream: Python aborts at exit if a blocked thread holds a stream's lock.
        while (data := self._queue.get()) is not None:
            rest = memoryview(data)
            while rest and not self.error:
                try:
                    rest = rest[os.write(descriptor, rest) :]
                except BlockingIOError:  # Another user of the file has made it non-blocking.
                    poller = select.poll()
                    poller.register(descriptor, select.POLLOUT)
                    poller.poll()
                except OSError as error:
                    self.error = error
            self._written_bytes += len(data)
