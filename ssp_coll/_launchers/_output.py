"""Passes the ranks' output on, each line whole and with its rank in front."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from typing import TextIO

_PIECE = re.compile(rb"([^\r\n]*)(\r\n|\r|\n|\Z)")
# An unbuffered print() arrives in pieces, so the start of a line waits a little for its end.
_HOLD_SECONDS = 0.5
_HOLD_BYTES = 1 << 20
_LAST_WORDS_LENGTH = 1000


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"ssp-run: {message}", file=sys.stderr, flush=True)


class Screen:
    """Where output lands. Standard output and error are one screen if they are one file."""

    def __init__(self) -> None:
        self.unfinished: TaggedStream | None = None
        self.broken = False

    @staticmethod
    def pair() -> tuple[Screen, Screen]:
        first = Screen()
        with contextlib.suppress(OSError, ValueError):
            if os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
                return first, first
        return first, Screen()


class LastWords:
    """What a rank's standard error says about its end."""

    def __init__(self) -> None:
        self.exception = ""
        """The line that ends the latest traceback."""
        self._line = ""
        self._in_traceback = False

    def hear(self, line: bytes) -> None:
        text = line[:_LAST_WORDS_LENGTH].decode(errors="replace").rstrip()
        text = re.sub(r"^\[rank\d+\]: ?", "", text)  # torch.distributed's prefix
        if text.endswith("Traceback (most recent call last):"):
            self._in_traceback = True
        elif text and not text[0].isspace():
            if self._in_traceback:
                self.exception, self._in_traceback = text, False
            self._line = text

    def best(self) -> str:
        return self.exception or self._line


class TaggedStream:
    """One rank's standard output or error."""

    def __init__(
        self, rank: int, target: TextIO, screen: Screen, last_words: LastWords | None = None
    ) -> None:
        self._tag = f"[{rank}] ".encode()
        self._target = target
        self._screen = screen
        self._last_words = last_words
        self._held = b""
        self._held_since = 0.0
        self._tagged = False

    def feed(self, data: bytes) -> None:
        if not self._held:
            self._held_since = time.monotonic()
        data = self._held + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        redraws = data[end - 1 : end] == b"\r"  # A progress bar never ends its line.
        if redraws or len(data) > _HOLD_BYTES:
            end = len(data)
        self._held = data[end:]
        if end:
            self._held_since = time.monotonic()
            self._show(data[:end])

    def show_overdue(self) -> None:
        """Shows a prompt, or dots that mark progress."""
        if self._held and time.monotonic() - self._held_since > _HOLD_SECONDS:
            self._show(self._held)
            self._held = b""

    def finish(self) -> None:
        if self._held or self._screen.unfinished is self:
            self._show(self._held + b"\n")
            self._held = b""

    def _show(self, data: bytes) -> None:
        screen = self._screen
        shown = bytearray()
        if screen.unfinished is not self:
            shown += b"\n" if screen.unfinished else b""
            self._tagged = False
        for text, ending in _PIECE.findall(data):
            blank_line = ending.endswith(b"\n") and screen.unfinished is not self
            if not self._tagged and (text or blank_line):
                shown += self._tag
            shown += text + ending
            if text or ending:
                self._tagged = not ending
                screen.unfinished = None if ending.endswith(b"\n") else self
            if self._last_words:
                self._last_words.hear(text)
        try:
            self._write(shown)
        except OSError:
            screen.broken = True

    def _write(self, data: bytearray) -> None:
        self._target.flush()
        if binary := getattr(self._target, "buffer", None):
            binary.write(data)
        else:  # A notebook, or a redirection to a string.
            self._target.write(data.decode(errors="replace"))
        self._target.flush()
