"""A CSV file's text as rows of cells, and a cell as a number."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from cuprnn.convert._guards import Damaged

_SAMPLE = 50  # lines from the end, where no title is
_GROUPING = " '\u00a0\u2019\u202f"
_NUMBERS = {  # by decimal mark. The other mark may group thousands.
    mark: re.compile(
        rf"[-+\u2212]?((\d+|[1-9]\d{{0,2}}([{other}{_GROUPING}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN = {
    mark: str.maketrans(f"{mark}\u2212", ".-", other + _GROUPING) for mark, other in (".,", ",.")
}  # fmt: skip
_BLANK = re.compile(r'# |[\s"]*[,;][\s",;]*$')  # a comment, or bare delimiters
_COMMA_NUMBERS = re.compile(r"(-?\d+(,\d+)?([eE][-+]?\d+)?( +|$))+")
_NO_PAIR = re.compile(r" |^[^,]*$|,0\d|^-0,")  # what two integers with a comma between them never show


class Row(NamedTuple):
    """`cells` ends with the last one that is not empty."""

    line: int
    cells: list[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return bool(_NUMBERS["."].fullmatch(cell) or _NUMBERS[","].fullmatch(cell))


def number(cell: str, mark: str) -> float:
    """NaN where it is none with this decimal mark."""
    return float(cell.translate(_PLAIN[mark])) if _NUMBERS[mark].fullmatch(cell) else math.nan


def rows_in(text: str, skip: int, decimal: str | None, one_column: bool) -> tuple[list[Row], str]:
    """The rows that are neither empty nor comments, and their delimiter. `one_column` is what would fit."""
    lines = [
        "\n" if index < skip or _BLANK.match(line) else line
        for index, line in enumerate(io.StringIO(text, newline=None))
    ]
    delimiter = _delimiter([line.strip() for line in lines], decimal, one_column)
    reader, rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), []
    first = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells or lines[first - 1].strip() == '""':  # pandas's missing value in a single column
                rows.append(Row(first, cells))
            if reader.line_num > first and "".join(lines[first - 1 : reader.line_num]).count('"') % 2:
                raise csv.Error("a quote is never closed")
            first = reader.line_num + 1
    except csv.Error as error:
        raise Damaged(f"line {first}: {error}. Mend its quotes") from None
    return rows, delimiter


def _delimiter(lines: Sequence[str], decimal: str | None, one_column: bool) -> str:
    filled = [index for index, line in enumerate(lines) if re.search(r"\d", line)]
    sample = [lines[index] for index in filled[len(filled) // 2 :][-_SAMPLE:]]
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in sample]
    delimiter = next((d for d in "\t;|, " if 2 * sum(d in line for line in unquoted) >= len(sample)), "\t")
    if delimiter != "," or decimal == "." or not all(map(_COMMA_NUMBERS.fullmatch, sample)):
        return delimiter
    # Lines such as "3,25" are one number or two.
    first = next((index for index in filled if _COMMA_NUMBERS.fullmatch(lines[index])), 0)
    header = next(filter(None, reversed(lines[:first])), "")
    if decimal or any(map(_NO_PAIR.search, sample)) or (one_column and header and "," not in header):
        return " " if any(" " in line for line in sample) else "\t"
    if one_column and not header:
        raise Damaged(
            f"line {first + 1}: {lines[first]!r} is one number with a decimal comma, or two numbers. "
            "Pass --decimal , or --decimal ."
        )
    return ","


def decimal_mark(rows: Sequence[Row], columns: Sequence[int], delimiter: str) -> str:
    """That of the first number that has only one reading."""
    doubt = None
    for row in rows:
        for cell in map(row.at, columns):
            marks = [mark for mark in ".," if _NUMBERS[mark].fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            if marks and not doubt and ("," in cell or ("." in cell and delimiter == ";")):
                readings = " or ".join(f"{number(cell, mark):g}" for mark in marks)
                doubt = f"line {row.line}: {cell!r} is {readings}. Pass --decimal . or --decimal ,"
    if doubt:
        raise Damaged(doubt)
    return "."
