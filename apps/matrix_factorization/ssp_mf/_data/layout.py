"""Works out from a text file's first lines how its rows are laid out."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from ssp_mf._data.blocks import Block, rows, single_delimiters
from ssp_mf._data.columns import NAME_COLUMNS, Wanted
from ssp_mf._data.ratings import BadFile, excerpt

# Rarer characters first: a file of semicolons has commas in its numbers.
_DELIMITERS = ("::", "\t", ";", "|", ",", " ")
_SAMPLE_LINES = 1000
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_SMALLEST_TIMESTAMP = 1e8
_LARGEST_SCORE = 10

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    """`columns` are those of the user, the item and, if there is one, the rating."""

    delimiter: str
    first_line: int
    width: int
    columns: list[int]
    netflix: bool = False


def _number(field: str) -> float | None:
    if not _NUMBER.fullmatch(field):
        return None
    return float(field.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def _has_number(fields: list[str]) -> bool:
    return any(_NUMBER.fullmatch(field) for field in fields)


def _is_comment(fields: list[str]) -> bool:
    return fields[0].startswith(("#", "%"))


def _split(lines: list[bytes], delimiter: str) -> list[Row]:
    """Line by line, so that a stray quote in a title cannot swallow the rest."""
    found: list[Row] = []
    for number, line in enumerate(lines, 1):
        text, separator = single_delimiters(line + b"\n", delimiter)
        found += rows(Block(text, number), separator)
    return found


def _netflix(lines: list[Row], wanted: Wanted) -> Layout:
    width = next((len(fields) for _, fields in lines if not fields[0].endswith(":")), 3)
    rated = not wanted.rating_optional or (width > 1 and any(_has_number(f[1:2]) for _, f in lines))
    # The item is in the first column too, on rows of its own.
    columns = [0, 0, 1] if rated else [0, 0]
    return Layout(",", lines[0][0], max(width, max(columns) + 1), columns, netflix=True)


def _below_header(header: Row, data: list[Row], delimiter: str, wanted: Wanted) -> Layout:
    line, names = header
    try:
        columns = wanted.in_header(names)
    except BadFile as error:
        error.at = f"line {line}"
        raise
    width = len(names)
    # Some programs end only the header, or only the rows, with a delimiter.
    if data and not any(names[len(data[0][1]) :]) and not any(data[0][1][width:]):
        width = max(len(data[0][1]), max(columns) + 1)
    return Layout(delimiter, line + 1, width, columns)


def _check_order(data: list[Row], width: int) -> None:
    """Refuses rows without a header that do not look like user, item, rating and time."""

    def numbers(column: int) -> list[float]:
        found = (_number(fields[column]) for _, fields in data if len(fields) > column)
        return [abs(value) for value in found if value is not None]

    if min(numbers(2), default=0) >= _SMALLEST_TIMESTAMP:
        cause = "column 3 looks like a time"
    elif width == 4 and len(set(numbers(3))) > 1 and max(numbers(3)) <= _LARGEST_SCORE:
        cause = "column 4 could be the rating, or its decimals"
    else:
        return
    raise BadFile(f"there is no header, and {cause}", at=f"line {data[0][0]}", fix=NAME_COLUMNS)


def _without_known_header(lines: list[Row], delimiter: str, wanted: Wanted) -> Layout:
    def is_title(fields: list[str]) -> bool:
        if _is_comment(fields):
            return True
        return not _has_number(fields[:1]) and not _has_number(fields[wanted.fewest - 1 :])

    start = next((n for n, (_, fields) in enumerate(lines) if not is_title(fields)), 0)
    data = lines[start:]
    width = Counter(len(fields) for _, fields in data).most_common(1)[0][0]
    if start and sum(map(bool, lines[start - 1][1])) >= wanted.fewest:
        above = lines[start - 1]
        if len(above[1]) == width and not _is_comment(above[1]):
            return _below_header(above, data, delimiter, wanted)
    # A title has one cell, or is prose. Anything else above the rows may be a damaged one.
    for line, fields in lines[:start]:
        cells = [field for field in fields if field]
        ids = all(cell[-1].isdecimal() if delimiter == " " else " " not in cell for cell in cells)
        if len(cells) > 1 and ids and not _is_comment(fields):
            raise BadFile("the row has no rating", at=f"line {line}")
    filled = max(
        (n + 1 for _, fields in data for n, f in enumerate(fields[:width]) if f), default=0
    )
    try:
        columns = wanted.by_position(max(filled, wanted.fewest))
    except BadFile as error:
        error.at = f"line {data[0][0]}"
        raise
    if not wanted.given:
        _check_order(data, filled)
    return Layout(delimiter, data[0][0], max(width, wanted.fewest), columns)


def _with_known_header(lines: list[Row], delimiter: str, wanted: Wanted) -> Layout | None:
    """Looks above the rows for a line that names the columns."""

    def is_data(fields: list[str]) -> bool:
        if len(fields) < wanted.fewest or _is_comment(fields):
            return False
        # Split at spaces, a title too may have a number for its third word.
        return _has_number(fields[2:3]) and (delimiter != " " or _has_number(fields[:1]))

    above = next((n for n, (_, fields) in enumerate(lines) if is_data(fields)), len(lines))
    by_name = Wanted(rating_optional=wanted.rating_optional) if wanted.numbers else wanted
    for n, (_, fields) in enumerate(lines[:above]):
        if _has_number(fields):
            continue
        with suppress(BadFile):
            by_name.in_header(fields)
            return _below_header(lines[n], lines[n + 1 :], delimiter, wanted)
    return None


def detect(block: Block, wanted: Wanted) -> Layout:
    sample = block.text.split(b"\n", _SAMPLE_LINES)[:-1]
    words = _split(sample, " ")
    if not words:
        raise BadFile("it is empty", fix="Give a file with rows of user, item and rating.")
    if re.fullmatch(r"\d+:", " ".join(words[0][1])):
        return _netflix(_split(sample, ","), wanted)
    splits = {delimiter: _split(sample, delimiter) for delimiter in _DELIMITERS}
    for delimiter, lines in splits.items():
        if layout := _with_known_header(lines, delimiter, wanted):
            return layout

    def wide_rows(delimiter: str) -> int:
        return sum(len(fields) >= wanted.fewest for _, fields in splits[delimiter])

    most = max(map(wide_rows, _DELIMITERS))
    if not most:
        raise BadFile(
            f"{excerpt(' '.join(words[0][1]))} does not split into {wanted.fewest} columns",
            at=f"line {words[0][0]}",
            fix="Separate user, item and rating by commas, semicolons, tabs, spaces or '::'.",
        )
    delimiter = next(delimiter for delimiter in _DELIMITERS if wide_rows(delimiter) > most / 2)
    return _without_known_header(splits[delimiter], delimiter, wanted)
