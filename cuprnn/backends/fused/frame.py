"""`Frame`: all that differs from call to call. Everything else in a pass is worked out once."""

from collections.abc import Iterable
from typing import Any, NamedTuple

ROW_MULTIPLE = 16  # so that arrays of 16-byte rows start at multiples of 256


class Place(NamedTuple):
    """An address or a distance: one of the frame's bases, and bytes that grow with the call's sizes."""

    base: Any = None
    fixed: int = 0
    per_row: int = 0
    per_window_row: int = 0
    per_sequence: int = 0

    def plus(self, other: "Place") -> "Place":
        return Place(self.base, *(ours + theirs for ours, theirs in zip(self[1:], other[1:], strict=True)))

    def times(self, count: int) -> "Place":
        return Place(None, *(count * part for part in self[1:]))


NOWHERE = Place()


class Span(NamedTuple):
    """The steps that one layer takes in one wave. Without a wavefront, they are all."""

    layer: int
    first_step: int
    steps: int
    first_row: int
    rows: int
    is_last: bool = True


class Binding(NamedTuple):
    """Where a buffer lies, and how far on the next direction's and the next member's are.

    Attributes:
        row_bytes: If it has the batch's rows.
        is_window: It holds only those of the span under way.
    """

    place: Place = NOWHERE
    direction: Place = NOWHERE
    member: Place = NOWHERE
    row_bytes: int = 0
    is_window: bool = False

    def start(self, frame: "Frame", span: Span) -> int:
        """The address of the span's first row."""
        return frame.at(self.place) + (0 if self.is_window else span.first_row * self.row_bytes)

    def origin(self, frame: "Frame", span: Span) -> int:
        """Where row 0 is, or would be."""
        return frame.at(self.place) - (span.first_row * self.row_bytes if self.is_window else 0)


class Frame:
    """Attributes:
    bases: Addresses and distances, by name.
    capacity, window, size: Rows that an array and a window have room for, and B.
    span: The steps of a wave, or 0 without a wavefront.
    batch, noise, states: The structs of those names.
    scratch: Room for the time loop.
    workspace, workspace_bytes: Room for a GEMM.
    """

    __slots__ = (
        *("accumulate", "bases", "batch", "capacity", "flags", "needs_dw", "noise", "partial_rows", "scale"),
        *("scratch", "size", "span", "states", "stream", "wide_dw", "window", "workspace", "workspace_bytes"),
    )
    bases: dict[Any, int]
    capacity: int
    window: int
    size: int
    span: int
    batch: Any
    noise: Any
    states: Any
    flags: int
    scratch: int
    partial_rows: int
    workspace: int
    workspace_bytes: int
    stream: int
    needs_dw: bool
    wide_dw: bool
    accumulate: bool
    scale: float

    def at(self, place: Place) -> int:
        base, fixed, per_row, per_window_row, per_sequence = place
        return self.bases[base] + fixed + per_row * self.capacity + per_window_row * self.window + per_sequence * self.size

    def fill_table(self, table: Any, bindings: Iterable[tuple[int, Binding]]) -> None:
        """A struct `Buffers`."""
        at, first, directions, members = self.at, table.first, table.direction_strides, table.member_strides
        for index, binding in bindings:
            first[index], directions[index], members[index] = at(binding.place), at(binding.direction), at(binding.member)
