"""Passes the ranks' output on, each line whole and with its rank in front."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TextIO

_PIECE = re.compile(rb"([^\r\n]*)(\r\n|\r|\n|\Z)")
# An unbuffered print() arrives in pieces, so the start of a line waits a little for its end.
_HOLD_SECONDS = 0.5
_HOLD_BYTES = 1 << 20
_LAST_WORDS_LENGTH = 1000


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"ssp-run: {message}", file=sys.stderr, flush=True)


class _Screen:
    """Where output lands. Standard output and error are one screen if they are one file."""

    def __init__(self) -> None:
        self.unfinished: TaggedStream | None = None
        self.broken = False


class LastWords:
    """What a rank's standard error says about its end."""

    def __init__(self) -> None:
        self.exception = ""
        """The line that ends the latest traceback."""
        self.raised_at = math.inf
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
                self.raised_at = time.monotonic()
            self._line = text

    def lost_a_peer(self) -> bool:
        return "[E201]" in self.exception

    def best(self) -> str:
        return self.exception or self._line


class TaggedStream:
    """One rank's standard output or error."""

    def __init__(
        self, tag: str, target: TextIO, screen: _Screen, last_words: LastWords | None
    ) -> None:
        self._tag = tag.encode()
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


class LabelledStream:
    """The output of mpiexec or srun, which marks each piece with a rank in its own way."""

    def __init__(
        self, label: re.Pattern[bytes], open_stream: Callable[[int | None], TaggedStream]
    ) -> None:
        self._label = label
        self._open_stream = open_stream
        self._streams: dict[int | None, TaggedStream] = {}
        self._speaker: int | None = None

    def feed(self, data: bytes) -> None:
        for index, part in enumerate(self._label.split(data)):
            if index % 2:
                self._speaker = int(part)
                continue
            line, newline, rest = part.partition(b"\n")
            self._pass_on(line + newline)
            if newline:
                self._speaker = None  # A line without a label is the launcher's own.
                self._pass_on(rest)

    def show_overdue(self) -> None:
        for stream in self._streams.values():
            stream.show_overdue()

    def finish(self) -> None:
        for stream in self._streams.values():
            stream.finish()

    def _pass_on(self, data: bytes) -> None:
        if self._speaker not in self._streams:
            self._streams[self._speaker] = self._open_stream(self._speaker)
        self._streams[self._speaker].feed(data)


class Output:
    """All that one job prints."""

    def __init__(self, *, tag_stdout: bool) -> None:
        self.last_words: dict[int, LastWords] = defaultdict(LastWords)
        self._tag_stdout = tag_stdout
        self._out, self._err = _Screen(), _Screen()
        with contextlib.suppress(OSError, ValueError):
            if os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
                self._err = self._out

    def broken(self) -> bool:
        return self._out.broken or self._err.broken

    def stdout(self, rank: int | None) -> TaggedStream:
        tag = f"[{rank}] " if rank is not None and self._tag_stdout else ""
        return TaggedStream(tag, sys.stdout, self._out, None)

    def stderr(self, rank: int | None) -> TaggedStream:
        if rank is None:
            return TaggedStream("", sys.stderr, self._err, None)
        return TaggedStream(f"[{rank}] ", sys.stderr, self._err, self.last_words[rank])
