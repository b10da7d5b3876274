"""Cuts text of any common encoding and line end into UTF-8 blocks of whole rows."""

from __future__ import annotations

import codecs
import csv
import io
import json
from collections.abc import Iterator
from typing import IO, NamedTuple

from ssp_mf._data.ratings import BadFile

BLOCK_CHARACTERS = 8 * 1024 * 1024
_LONGEST_ROW = csv.field_size_limit()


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


def blocks(stream: IO[bytes]) -> Iterator[Block]:
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    encoding = json.detect_encoding(buffered.peek(4))  # among the UTFs, and not only for JSON
    errors = "ssp_mf.latin_1" if encoding.startswith("utf-8") else "strict"
    line = 1
    with io.TextIOWrapper(buffered, encoding, errors) as decoded:
        while start := decoded.read(BLOCK_CHARACTERS):
            # The block goes on to the end of its line, and of a quote that may be open there.
            end = decoded.readline(_LONGEST_ROW)
            quotes = start.count('"') + end.count('"')
            while (
                quotes % 2 and len(end) < _LONGEST_ROW and (more := decoded.readline(_LONGEST_ROW))
            ):
                end += more
                quotes += more.count('"')
            # DOS programs end a file with Ctrl-Z.
            text = (start + end).encode().removesuffix(b"\x1a").removesuffix(b"\n") + b"\n"
            if (zero := text.find(0)) >= 0:
                line += text.count(b"\n", 0, zero)
                fix = "Give UTF-8 text (plain, gzip or zip), Parquet or SciPy's .npz."
                raise BadFile("it holds binary data", at=f"line {line}", fix=fix)
            if len(end.rpartition("\n")[2]) >= _LONGEST_ROW:
                line += text.count(b"\n") - 1
                cause = f"the line is longer than the limit of {_LONGEST_ROW:,} characters"
                raise BadFile(cause, at=f"line {line}", fix="Put each rating on its own line.")
            yield Block(text, line)
            line += text.count(b"\n")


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
    """Each row that is not blank, with its line. Slow: for a file's start, and doubtful text."""
    reader = csv.reader(io.StringIO(block.text.decode()), delimiter=separator, strict=strict)
    line = block.first_line
    try:
        for fields in reader:
            if "".join(fields).strip():
                yield line, [field.strip() for field in fields]
            line = block.first_line + reader.line_num
    except csv.Error:
        cause = f"a quote is not closed, or a field is longer than the limit of {_LONGEST_ROW:,}"
        raise BadFile(cause, at=f"line {line}") from None
