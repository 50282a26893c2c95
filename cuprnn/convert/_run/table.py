"""The numbers in a CSV file: a row for each step, without its titles, header, index and text."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cuprnn.convert._guards import Damaged
from cuprnn.convert._run.cells import Row, decimal_mark, is_number, number, rows_in
from cuprnn.convert._wiring import listing

_SAMPLE = 200  # rows from the end, where no title is
_MISSING = re.compile(r"#?n/?a|nan|null|none|[-+]?inf(inity)?|#.*!|[-?]", re.IGNORECASE)
_VALUE = re.compile(r"\W*\d(?!.*[^\W\d_]{3})")  # a date, a mistyped number or one with a unit, but no name
_NO_NAME = re.compile(  # alone on its line, a faulty value such as "12 volts" or "O.5" rather than a header
    r"missing|error|err|invalid|unknown|undefined|empty|nil|nat|<na>|no ?(data|value)"
    r"|[-\u2013\u2014.*]{1,2}|\?+|\W?\d+([.,]\d+ ?| )\S+|\W?[\dOIl]+[.,][\dOIl]+|.*\s\W?\d+[.,]\d+",
    re.IGNORECASE,
)
_DIGIT = re.compile(r"\d")
_UNNAMED = re.compile(r"(unnamed: \d+)?", re.IGNORECASE)
_INDEX = re.compile(
    r"(#|t|id|index|row|step|sample|frame|year|month|week|day|date|datetime|time|timestamp)( ?[(\[].*)?",
    re.IGNORECASE,
)


class Options(NamedTuple):
    """What the user says of a table: the command's options of these names."""

    columns: tuple[str, ...] = ()
    decimal: str | None = None
    skip_lines: int | None = None


def read(text: str, width: int, options: Options) -> tuple[np.ndarray, str]:
    """(rows, `width`), and where in the file that was."""
    rows, delimiter = rows_in(
        text, options.skip_lines or 0, options.decimal, width == 1 and not options.columns
    )
    sample = [row for row in rows if any(map(is_number, row.cells))]
    if not sample:
        shown = f": line {rows[-1].line} is {delimiter.join(rows[-1].cells)[:60]!r}" if rows else ""
        raise Damaged(f"it holds no numbers{shown}. Give npy, npz, WAV, or CSV with a row for each step")
    sample = sample[len(sample) // 2 :][-_SAMPLE:]
    numeric = [c for c in range(max(len(row.cells) for row in sample)) if _holds_numbers(sample, c)]
    header, body = _split(rows, numeric or [0], options)
    names = header.cells if header else []
    _check_lengths(header, body)
    if options.columns:
        columns = picked(options.columns, names, max(len(row.cells) for row in body))
    elif width == 1 and len(body) == 1 and not header:  # a series on one line
        columns = list(range(len(body[0].cells)))
    else:
        columns = _features(header, body, numeric, width)
    _check_footer(body, columns)
    mark = options.decimal or decimal_mark(body, columns, delimiter)
    values = np.array([[_value(row, column, mark, header, body[0]) for column in columns] for row in body])
    where = f"lines {body[0].line} to {body[-1].line}, columns {listing(_name(header, c) for c in columns)}"
    return values if options.columns else values.reshape(-1, width), where


def picked(wanted: Sequence[str], names: Sequence[str], count: int) -> list[int]:
    """The columns that `--columns` stands for: names, numbers from 1, or ranges such as 2-5."""
    columns: list[int] = []
    known = [name.casefold() for name in names]
    words = [
        part.strip() for word in wanted for part in ([word] if word.casefold() in known else word.split(","))
    ]
    for word in words:
        span = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word)
        if known.count(word.casefold()) == 1:
            columns.append(known.index(word.casefold()))
        elif span and 1 <= int(span[1]) <= int(span[2] or span[1]) <= count:
            columns += range(int(span[1]) - 1, int(span[2] or span[1]))
        else:
            named = f", or a name among {listing(map(repr, filter(None, names)))}" if names else ""
            raise Damaged(f"no one column is {word!r}. --columns takes numbers from 1 to {count}{named}")
    return columns


def _holds_numbers(sample: Sequence[Row], column: int) -> bool:
    cells = [cell for row in sample if (cell := row.at(column)) and not _MISSING.fullmatch(cell)]
    return 0 < len(cells) <= 2 * sum(map(is_number, cells))


def _name(header: Row | None, column: int) -> str:
    return repr(header.at(column)[:40]) if header and header.at(column) else str(column + 1)


def _split(rows: list[Row], numeric: Sequence[int], options: Options) -> tuple[Row | None, list[Row]]:
    """The header, and the rows of values. A faulty first row is one of those, and is never a title."""
    filled = (2 * sum(is_number(row.at(column)) for column in numeric) > len(numeric) for row in rows)
    start = next((index for index, is_filled in enumerate(filled) if is_filled), len(rows) - 1)
    while start and _has_values(rows[start - 1]):
        start -= 1
    header = None
    for row in reversed(rows[:start]):  # units may stand under the names
        if all(row.at(column) for column in numeric[1:] or numeric):
            header = row
            if len(numeric) == 1:
                break
        elif header:
            break
    if not header and _is_numbered_header(rows[start], rows[start + 1 :], numeric, options):
        return rows[start], rows[start + 1 :]
    return header, rows[start:]


def _has_values(row: Row) -> bool:
    if len(row.cells) == 1 and _NO_NAME.fullmatch(row.cells[0][:100]):
        return True
    return not row.cells or any(_VALUE.match(cell) or _MISSING.fullmatch(cell) for cell in row.cells)


def _is_numbered_header(first: Row, rest: Sequence[Row], numeric: Sequence[int], options: Options) -> bool:
    """pandas calls columns 0, 1, 2 unless they have names, and people call them by years or wavelengths."""
    names, rest = list(filter(is_number, first.cells)), rest[:_SAMPLE]
    if not rest or not names:
        return False
    from_zero, from_one = (names == [str(start + i) for i in range(len(names))] for start in (0, 1))
    labels = [  # what stands above an index or dates, if it is unlike them
        first.at(column)
        for column in range(numeric[0] + 1)
        if all(_DIGIT.search(row.at(column)) for row in rest) and not _DIGIT.search(first.at(column))
    ]
    floats_follow = len(names) > 2 and not any(r.at(c).lstrip("-").isdecimal() for r in rest for c in numeric)
    counts = from_zero or (len(names) > 1 and (_steps(names) == 1).all())
    if (from_zero and floats_follow) or (labels and (counts or _INDEX.fullmatch(labels[0]))):
        return options.skip_lines is None or bool(labels)
    has_name = any(labels) and first.at(numeric[0]) not in labels
    if options.skip_lines is None and (from_zero or (from_one and floats_follow) or has_name):
        raise Damaged(
            f"line {first.line}: {listing(filter(None, first.cells))} is a header, or the first step. "
            f"Pass --skip-lines {first.line} for a header, else --skip-lines {first.line - 1}"
        )
    return False


def _features(header: Row | None, body: Sequence[Row], numeric: Sequence[int], width: int) -> list[int]:
    """The columns of numbers without an index, if as many are left as fit."""
    columns = list(numeric)
    while header and len(columns) > 1 and _UNNAMED.fullmatch(header.at(columns[0])):
        del columns[0]
    named = [c for c in columns if header and _INDEX.fullmatch(header.at(c)) and _is_ordered(body, c)]
    counting = [c for c in columns[:1] if _counts(body, c)]
    titles = (header or body[-1]).cells
    unused = [
        c for c, title in enumerate(titles) if title and c > min(numeric, default=-1) and c not in numeric
    ]
    # An index must not take the place of a feature that is missing or was saved as text.
    doubtful = (named and counting) or ((named or counting) and unused)
    features = [c for c in columns if c not in (*named, *counting)]
    if len(columns) == width and not doubtful:
        return columns
    if len(features) == width:
        return features
    found = features if len(columns) == width else columns
    facts = [f"it has {len(found)}" + f" ({listing(_name(header, c) for c in found)})" * bool(found)]
    facts += [f"column {_name(header, c)} is an index" for c in columns if c not in found]
    for column in unused[:3]:
        row = next(row for row in reversed(body) if not is_number(row.at(column)))
        facts.append(f"line {row.line} has {row.at(column)[:40]!r} in column {_name(header, column)}")
    raise Damaged(
        f"expected {width} column{'s' * (width != 1)} of numbers, and a row for each step; "
        f"{'; '.join(facts)}. Mend the table, or pick the input's columns with --columns"
    )


def _steps(cells: Iterable[str]) -> np.ndarray:
    """From each cell's number to the next one's, and NaN where a cell has none."""
    values = [number(cell, "," if cell.rfind(",") > cell.rfind(".") else ".") for cell in cells]
    return np.diff(np.clip(values, -1e300, 1e300))


def _is_ordered(body: Sequence[Row], column: int) -> bool:
    steps = _steps(row.at(column) for row in body[:_SAMPLE])
    return bool((steps > 0).all() or (steps < 0).all())


def _counts(body: Sequence[Row], column: int) -> bool:
    steps = _steps(row.at(column) for row in body[:_SAMPLE])
    return bool(len(steps) > 1 and steps[0] > 0 and steps[0] % 1 == 0 and (steps == steps[0]).all())


def _check_lengths(header: Row | None, body: Sequence[Row]) -> None:
    """A stray delimiter would shift a row's values."""
    lengths = sorted(len(row.cells) for row in body)
    usual = max(lengths[len(body) // 2], len(header.cells) if header else 0)
    for row in body:
        if any(map(is_number, row.cells[usual:])):
            raise Damaged(
                f"line {row.line}: {row.cells[-1][:40]!r} is in column {len(row.cells)}, but the table has "
                f"{usual}. Delete it, or put a value that holds the delimiter in quotes"
            )


def _check_footer(body: Sequence[Row], columns: Sequence[int]) -> None:
    """A row of totals would pass for a step."""
    for column in range(min(columns, default=0)):
        *steps, last = (row.at(column) for row in body[-_SAMPLE:])
        if steps and last and all(map(_VALUE.match, steps)) and not re.search(r"\d", last):
            raise Damaged(f"line {body[-1].line}: {last[:40]!r} seems to be no step. Delete the line")


def _value(row: Row, column: int, mark: str, header: Row | None, first: Row) -> float:
    cell = row.at(column)
    if math.isfinite(value := number(cell, mark)):
        return value
    if not cell or _MISSING.fullmatch(cell):
        fault = f"{repr(cell) if cell else 'the cell'} has no value. Fill it in, or delete the line"
    elif is_number(cell) and math.isnan(value):
        fault = f"{cell[:40]!r} is no number where the decimal mark is {mark!r}. Use one mark throughout"
    else:
        fault = f"{cell[:40]!r} is no number. Correct it, or delete the line"
    above = f". If the table starts below it, pass --skip-lines {row.line}" if row is first else ""
    raise Damaged(f"line {row.line}, column {_name(header, column)}: {fault}{above}")
