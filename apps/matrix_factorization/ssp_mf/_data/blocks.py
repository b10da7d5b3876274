"""Cuts text of any common encoding and line end into UTF-8 blocks of whole rows."""

from __future__ import annotations

import codecs
import csv
import io
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from ssp_mf._data.ratings import BadFile

MAX_LINE_BYTES = 128 * 1024
BLOCK_CHARACTERS = 8 * 1024 * 1024

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Block(NamedTuple):
    """`text` ends with a newline and begins at line `first_line`, counted from 1."""

    text: bytes
    first_line: int


def _as_latin_1(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    raw = error.object[error.start : error.start + 1]
    # Windows fills most of Latin-1's control range with letters.
    return raw.decode("cp1252", "ignore") or raw.decode("latin-1"), error.start + 1


codecs.register_error("ssp_mf.latin_1", _as_latin_1)


def _decoded(stream: IO[bytes]) -> io.TextIOWrapper:
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    head = buffered.peek(64)[:64]
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return io.TextIOWrapper(buffered, encoding)
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if zeros.count(0) > len(head) / 3:
            return io.TextIOWrapper(buffered, encoding)
    return io.TextIOWrapper(buffered, "utf-8-sig", "ssp_mf.latin_1")


def _check(text: bytes, first_line: int) -> None:
    if (zero := text.find(0)) >= 0:
        line = first_line + text.count(b"\n", 0, zero)
        raise BadFile(
            "it holds binary data",
            at=f"line {line}",
            fix="Give text (plain, gzip or zip), Parquet or SciPy's .npz.",
        )
    ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
    too_long = np.diff(ends, prepend=-1, append=len(text)) > MAX_LINE_BYTES + 1
    if too_long.any():
        raise BadFile(
            f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes",
            at=f"line {first_line + too_long.argmax()}",
            fix="Put each rating on its own line.",
        )


def _end_of_rows(text: bytes) -> int:
    """The end of the last line that is not inside quotes, or else of the last line."""
    end = last = text.rfind(b"\n") + 1
    quotes = text.count(b'"', 0, end)
    while quotes % 2 and end > max(0, last - MAX_LINE_BYTES):
        start = text.rfind(b"\n", 0, end - 1) + 1
        quotes -= text.count(b'"', start, end)
        end = start
    return last if quotes % 2 else end


def blocks(stream: IO[bytes]) -> Iterator[Block]:
    line, rest = 1, b""
    with _decoded(stream) as decoded:
        while fresh := decoded.read(BLOCK_CHARACTERS):
            text = rest + fresh.encode()
            _check(text, line)
            if len(fresh) < BLOCK_CHARACTERS:
                rest = text
                break
            end = _end_of_rows(text)
            if end:
                yield Block(text[:end], line)
            line += text.count(b"\n", 0, end)
            rest = text[end:]
    # DOS programs end a file with Ctrl-Z.
    if rest := rest.removesuffix(b"\x1a"):
        yield Block(rest.removesuffix(b"\n") + b"\n", line)


def single_delimiters(text: bytes, delimiter: str) -> tuple[bytes, str]:
    """Rewrites `::` and runs of blanks, since CSV readers split at one character."""
    if delimiter == "::":
        return text.replace(b"::", b"\x1f"), "\x1f"
    if delimiter == " ":
        text = text.replace(b"\t", b" ")
        while b"  " in text:
            text = text.replace(b"  ", b" ")
        text = text.replace(b"\n ", b"\n").replace(b" \n", b"\n").lstrip(b" ")
    elif b'"' in text:
        text = text.replace(f'{delimiter} "'.encode(), f'{delimiter}"'.encode())
    return text, delimiter


def rows(block: Block, separator: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line. Slow: for a file's start, and to place faults."""
    reader = csv.reader(io.StringIO(block.text.decode()), delimiter=separator, strict=strict)
    line = block.first_line
    try:
        for fields in reader:
            if "".join(fields).strip():
                yield line, [field.strip() for field in fields]
            line = block.first_line + reader.line_num
    except csv.Error:
        raise BadFile("a quote is not closed", at=f"line {line}") from None
