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

from ssp_coll._launchers.screen import Screen

_PIECE = re.compile(rb"([^\r\n]*)(\r\n|\r|\n|\Z)")
# An unbuffered print() arrives in pieces, so the start of a line waits a little for its end.
_HOLD_SECONDS = 0.5
_HOLD_BYTES = 1 << 20
_LAST_WORDS_LENGTH = 1000
_STALL_SECONDS = 1.0

Listener = Callable[[bytes], None]
"""Gets each line of a stream."""


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"ssp-run: {message}", file=sys.stderr, flush=True)


def follows_a_loss(error: str) -> bool:
    """Whether the text is that of a PeerLostError, which is never the first thing to go wrong."""
    return bool(re.search(r"\[E20[123]\]", error))


class LastWords:
    """What a rank's standard error says about its end."""

    def __init__(self) -> None:
        self.exception = ""
        """The line that ends the latest traceback."""
        self.raised_at = math.inf
        self._in_traceback = False

    def hear(self, line: bytes) -> None:
        text = line[:_LAST_WORDS_LENGTH].decode(errors="replace").rstrip()
        text = re.sub(r"^\[rank\d+\]: ?", "", text)  # torch.distributed's prefix
        if text.endswith("Traceback (most recent call last):"):
            self._in_traceback = True
        elif self._in_traceback and text and not text[0].isspace():
            self.exception, self._in_traceback = text, False
            self.raised_at = time.monotonic()

    def lost_a_peer(self) -> bool:
        return follows_a_loss(self.exception)


class TaggedStream:
    """One rank's standard output or error."""

    def __init__(self, tag: str, screen: Screen, listener: Listener | None) -> None:
        self._tag = tag.encode()
        self._screen = screen
        self._listener = listener
        self._held = b""
        self._held_since = 0.0
        self._tagged = False

    def backed_up(self) -> bool:
        return self._screen.backed_up()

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
            if self._listener:
                self._listener(text)
        screen.write(bytes(shown))


class LabelledStream:
    """The output of mpiexec or srun, which marks each piece with a rank in its own way."""

    def __init__(
        self, label: re.Pattern[bytes], open_stream: Callable[[int | None], TaggedStream]
    ) -> None:
        self._label = label
        self._open_stream = open_stream
        self._streams: dict[int | None, TaggedStream] = {}
        self._speaker: int | None = None

    def backed_up(self) -> bool:
        return any(stream.backed_up() for stream in self._streams.values())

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
        self.interrupted = False
        """Whether a signal has ended the job, so that nobody wants to wait for its output."""
        self._tag_stdout = tag_stdout
        self._out = Screen("standard output", sys.stdout)
        self._err = Screen("standard error", sys.stderr)
        out, err = self._out.descriptor, self._err.descriptor
        if out is not None and err is not None and os.path.sameopenfile(out, err):
            self._err = self._out

    def broken(self) -> bool:
        return bool(self._out.error or self._err.error)

    def stdout(self, rank: int | None) -> TaggedStream:
        tag = f"[{rank}] " if rank is not None and self._tag_stdout else ""
        return TaggedStream(tag, self._out, None)

    def stderr(self, rank: int | None, for_untagged: Listener | None = None) -> TaggedStream:
        if rank is None:
            return TaggedStream("", self._err, for_untagged)
        words = self.last_words[rank] = LastWords()  # A replacement's are its own.
        return TaggedStream(f"[{rank}] ", self._err, words.hear)

    def say(self, message: str) -> None:
        """As the function `say`, but after all that the ranks have printed so far."""
        self.stderr(None).feed(f"ssp-run: {message}\n".encode(errors="backslashreplace"))

    def close(self) -> bool:
        """Waits until all is written, but if `interrupted` not for a reader that has stalled.

        Returns False, having said so, if output was lost although it had a reader.
        """
        whole = True
        for screen in dict.fromkeys((self._out, self._err)):
            screen.close(_STALL_SECONDS if self.interrupted else None)
            if screen.error and not isinstance(screen.error, BrokenPipeError):
                self.say(f"cannot write to {screen.name}: {screen.error.strerror}")
                whole = False
        return whole
