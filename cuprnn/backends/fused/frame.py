"""`Frame`: a pass's addresses and sizes while it is recorded. What differs between calls is affine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cuprnn.backends.fused.runtime.script import Number, Script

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
    first_step: Number
    steps: Number
    first_row: Number
    rows: Number
    most_rows: int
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

    def start(self, frame: "Frame", span: Span) -> Number:
        """The address of the span's first row."""
        return frame.at(self.place) + (0 if self.is_window else span.first_row * self.row_bytes)

    def origin(self, frame: "Frame", span: Span) -> Number:
        """Where row 0 is, or would be."""
        return frame.at(self.place) - (span.first_row * self.row_bytes if self.is_window else 0)


@dataclass
class Frame:
    """Attributes:
    bases: Addresses and distances, by name.
    capacity, window, size: Rows that an array and a window have room for, and B.
    most_size: The most that B will be.
    span: The steps of a wave, or 0 without a wavefront.
    batch, noise, states: The fields of the structs of those names.
    scratch: Room for the time loop.
    workspace, workspace_bytes: Room for a GEMM.
    """

    script: Script
    bases: dict[Any, Number]
    capacity: Number
    window: Number
    size: Number
    most_size: int
    span: int
    workspace_bytes: int
    workspace: Number = 0
    scratch: Number = 0
    flags: Number = 0
    batch: Any = ()
    noise: Any = ()
    states: Any = ()
    partial_rows: int = 0
    needs_dw: bool = False
    wide_dw: bool = False
    accumulate: bool = False

    def at(self, place: Place) -> Number:
        base, fixed, per_row, per_window_row, per_sequence = place
        grown = per_row * self.capacity + per_window_row * self.window
        return fixed + per_sequence * self.size + grown + (0 if base is None else self.bases[base])

    def table(self, bindings: Sequence[Binding]) -> tuple[list[Number], ...]:
        """The fields of a struct `Buffers`."""
        return tuple([self.at(binding[field]) for binding in bindings] for field in range(3))  # type: ignore[arg-type]
