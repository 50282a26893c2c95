"""The one allocator: buffers share memory unless they are in use at the same time.

Sizes grow with `CAPACITY`, and one placement serves every value of it in a bucket. Two straight lines are in
order over a whole range if they are at both its ends, so a size or an offset is held as its two ends.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from cuprnn._compiler.graph import ROWS
from cuprnn.backends.affine import Number, constant_of, terms_of, variable
from cuprnn.backends.passes.ir import SEQUENCES, WINDOW, Buffer, Pass

Key = TypeVar("Key", bound=Hashable)

ALIGNMENT, ROW_MULTIPLE = 256, 16  # so that arrays of 16-byte rows start at multiples of 256
CAPACITY = variable("capacity")
"""The rows that an array has room for: N, rounded up to `ROW_MULTIPLE`."""

_Ends = tuple[int, int]  # a size or an offset at the most rows, and at the least
_Span = tuple[_Ends, _Ends]  # where a buffer ends, and where it starts


class Placement(NamedTuple):
    offsets: Mapping[Hashable, Number]
    end: Number


def capacity_for(rows: int) -> int:
    return rows + -rows % ROW_MULTIPLE or ROW_MULTIPLE


def line_of(size: Number) -> tuple[int, int]:
    """The fixed bytes of a size or an offset, and those for each row of the capacity."""
    return constant_of(size), terms_of(size).get("capacity", 0)


def for_rows(size: Number, rows: int) -> int:
    fixed, slope = line_of(size)
    return fixed + slope * capacity_for(rows)


def bytes_of(buffer: Buffer, members: int, size: int = 0, window: int = 0) -> Number:
    """For B up to `size`, and chunks of `window` rows."""
    counts: dict[str | int, Number] = {ROWS: CAPACITY, SEQUENCES: size, WINDOW: window, 1: 1}
    return counts[buffer.rows] * (members * buffer.copies * buffer.row_bytes)


def tape_of(described: Pass) -> Placement:
    return in_sequence({each: bytes_of(each, described.task.members) for each in described.tape})


def most_bytes(tape: Placement, rows: int) -> int:
    """A sum of multiples of `rows`, so that it may be symbolic."""
    fixed, slope = line_of(tape.end)
    return fixed + slope * (rows + ROW_MULTIPLE - 1)


def in_sequence(sizes: Mapping[Key, Number]) -> Placement:
    """For buffers that are all in use at once, as on a tape. It serves any number of rows."""
    offsets: dict[Hashable, Number] = {}
    end: Number = 0
    for key, size in sizes.items():
        offsets[key], end = end, end + aligned(size)
    return Placement(offsets, end)


def by_lifetimes(uses: Sequence[Iterable[Key]], sizes: Mapping[Key, Number], most_rows: int) -> Placement:
    """The largest first, each as low as it fits. It serves over half of `most_rows`, up to that power of two.

    Args:
        uses: For each moment, the buffers that it uses. Only those in `sizes` are placed.
    """
    lines, uses = _Lines(most_rows), [[key for key in keys if key in sizes] for keys in uses]
    last = {key: moment for moment, keys in enumerate(uses) for key in keys}
    beside: dict[Key, set[Key]] = {key: set() for key in last}
    live: set[Key] = set()
    for moment, keys in enumerate(uses):
        live.update(keys)
        for key in keys:
            beside[key] |= live
        live = {key for key in live if last[key] > moment}
    for key, others in beside.items():
        for other in others - {key}:
            beside[other].add(key)

    lengths = {key: lines.ends_of(aligned(sizes[key])) for key in last}
    spans: dict[Key, _Span] = {}
    top = 0, 0
    for key in sorted(last, key=lengths.__getitem__, reverse=True):
        taken = sorted(map(spans.__getitem__, beside[key] & spans.keys()))
        spans[key] = _lowest(lengths[key], taken, lines)
        top = lines.above(top, spans[key][0])
    return Placement({key: lines.number_of(start) for key, (_, start) in spans.items()}, lines.number_of(top))


def _lowest(length: _Ends, taken: list[_Span], lines: "_Lines") -> _Span:
    """The first gap that is long enough. `taken` is sorted, and those that fall behind are removed."""
    most = least = index = 0
    while index < len(taken):
        end, start = taken[index]
        if end[0] <= most and end[1] <= least:
            del taken[index]
        elif most + length[0] <= start[0] and least + length[1] <= start[1]:
            index += 1
        else:
            (most, least), index = lines.above((most, least), end), 0
    return (most + length[0], least + length[1]), (most, least)


class _Lines:
    def __init__(self, most_rows: int) -> None:
        self._least = capacity_for(most_rows // 2)
        self._range = max(most_rows - self._least, ROW_MULTIPLE)

    def ends_of(self, size: Number) -> _Ends:
        fixed, slope = line_of(size)
        least = fixed + slope * self._least
        return least + slope * self._range, least

    def number_of(self, ends: _Ends) -> Number:
        most, least = ends
        slope = (most - least) // self._range
        return CAPACITY * slope + (least - slope * self._least)

    def above(self, first: _Ends, second: _Ends) -> _Ends:
        """The lowest line that is above both, and aligned at every capacity."""
        most, least = max(first[0], second[0]), max(first[1], second[1])
        return most + (least - most) % (ALIGNMENT // ROW_MULTIPLE * self._range), least


def aligned(size: Number) -> Number:
    fixed, slope = line_of(size)
    return CAPACITY * (slope + -slope % (ALIGNMENT // ROW_MULTIPLE)) + (fixed + -fixed % ALIGNMENT)
