"""Where a pass's arrays lie: in the caller's buffers, in what forward keeps, or in scratch."""

from typing import NamedTuple

from cuprnn.backends.fused.cublas import Strided
from cuprnn.backends.fused.parameters import matrices_of
from cuprnn.backends.fused.script import NOWHERE, Arena, Place
from cuprnn.backends.fused.task import Task, Wanted
from cuprnn.backends.fused.variant import padded
from cuprnn.backends.fused.waves import Piece

MOMENTS_BYTES = 24  # `RowMoments` in arguments.cuh


class Rows(NamedTuple):
    """An array with a row for each of the batch's. A window holds only those of the piece under way."""

    place: Place
    pitch: int  # elements
    itemsize: int
    is_window: bool = False

    def origin(self, piece: Piece) -> Place:
        """Where row 0 is, or would be."""
        return (
            self.place.plus(-piece.first_row * self.pitch * self.itemsize) if self.is_window else self.place
        )

    def of(self, piece: Piece) -> Place:
        """Where the piece's first row is."""
        return self.place if self.is_window else self.place.plus(piece.first_row * self.pitch * self.itemsize)


class Arrays(NamedTuple):
    """One layer's. Their widths are multiples of 8, but for the top layer's output."""

    x: Rows  # (N, inputs)
    w: Strided  # (D, G·pitch, inputs)
    tape: Rows  # (D, N, slots·pitch)
    y: Rows  # (N, D·pitch)
    output: Rows  # y merged and after dropout; y itself if that changes nothing
    moments: Place  # (D, N)
    traced_c: Place  # (N, D·pitch)


class Gradients(NamedTuple):
    """Those of one layer's `Arrays`. Any that is not needed is `NOWHERE`."""

    dx: Rows
    dy: Rows
    doutput: Rows


class Room:
    """Hands out one kind of array to each layer, evenly spaced, so that one product can serve them all.

    In scratch, layers that run one after the other share theirs, and those in waves each have a window.
    """

    def __init__(self, task: Task, span: int, widest: int, scratch: Arena, copies: int = 1) -> None:
        self._rows, self._window_rows = copies * task.rows, span * task.sequences
        self._widest, self._itemsize, self._scratch = widest, task.dtype.itemsize, scratch
        self._shared: Place | None = None

    def take(self, pitch: int, kept: Arena | None = None) -> Rows:
        """From `kept`, or else from scratch."""
        itemsize = self._itemsize
        if kept is not None:
            return Rows(kept.take(self._rows * pitch * itemsize), pitch, itemsize)
        if self._window_rows:
            return Rows(self._scratch.take(self._window_rows * pitch * itemsize), pitch, itemsize, True)
        self._shared = self._shared or self._scratch.take(self._rows * self._widest * itemsize)
        return Rows(self._shared, pitch, itemsize)


def lay_out_forward(task: Task, span: int, scratch: Arena, kept: Arena) -> list[Arrays]:
    spec, variant, layers = task.spec, task.variant, range(task.spec.num_layers)
    trains, traces, rows = task.mode == "train", task.mode == "trace", spec.directions * task.rows
    x, ws = _first_input(task, kept if trains else scratch), _input_weights(task, kept if trains else scratch)
    tape_pitch = variant.slots * variant.pitch
    tape_room = Room(task, span, tape_pitch, scratch, copies=spec.directions)
    tapes = [tape_room.take(tape_pitch, kept if trains or traces else None) for _ in layers]
    ys, outputs = _outputs(task, span, scratch, kept)
    moments = [kept.take(rows * MOMENTS_BYTES) if trains and spec.layer_norm else NOWHERE for _ in layers]
    cs = [kept.take(rows * variant.pitch * 4) if traces and variant.cell.has_c else NOWHERE for _ in layers]
    return list(map(Arrays, [x, *outputs], ws, tapes, ys, outputs, moments, cs))


def lay_out_backward(
    task: Task, wanted: Wanted, arrays: list[Arrays], span: int, scratch: Arena
) -> list[Gradients]:
    spec, first, top = task.spec, arrays[0], arrays[-1]
    dx = Rows(Place("dx") if wanted.need_x else NOWHERE, spec.input_size, task.dtype.itemsize)
    if wanted.need_x and first.x.pitch != spec.input_size:
        dx = Room(task, span, first.x.pitch, scratch).take(first.x.pitch)
    dx_room, dy_room = Room(task, span, top.y.pitch, scratch), Room(task, span, top.y.pitch, scratch)
    dxs = [dx, *(dx_room.take(layer.x.pitch) for layer in arrays[1:])]
    doutputs = [*dxs[1:], top.output._replace(place=Place("dy") if wanted.has_dy else NOWHERE)]

    def dy(layer: Arrays, doutput: Rows) -> Rows:
        is_usable = layer.y is layer.output and (wanted.aligned or layer is not top)
        return doutput if is_usable or doutput.place is NOWHERE else dy_room.take(layer.y.pitch)

    return list(map(Gradients, dxs, map(dy, arrays, doutputs), doutputs))


def _first_input(task: Task, arena: Arena) -> Rows:
    """In training, masked rows become zeros in a copy, or their NaN would reach dW."""
    exact, itemsize = task.spec.input_size, task.dtype.itemsize
    if exact == padded(exact) and not task.is_roomy and not (task.masked and task.mode == "train"):
        return Rows(Place("x"), exact, itemsize)
    return Rows(arena.take(task.rows * padded(exact) * itemsize), padded(exact), itemsize)


def _input_weights(task: Task, arena: Arena) -> list[Strided]:
    spec, itemsize, found = task.spec, task.dtype.itemsize, []
    for layer in range(spec.num_layers):
        inputs, weight_ih, _, stride = matrices_of(spec, layer)
        if weight_ih is not None and not (inputs | spec.hidden_size) % 8:
            found.append(Strided(Place("weights", weight_ih * itemsize), inputs, stride))
        else:
            size = spec.num_gates * padded(spec.hidden_size) * padded(inputs)
            found.append(Strided(arena.take(spec.directions * size * itemsize), padded(inputs), size))
    return found


def _outputs(task: Task, span: int, scratch: Arena, kept: Arena) -> tuple[list[Rows], list[Rows]]:
    """Each layer's y, and its output."""
    spec, trains, traces = task.spec, task.mode == "train", task.mode == "trace"
    width, top = spec.directions * padded(spec.hidden_size), spec.num_layers - 1
    y_room, output_room = Room(task, span, width, scratch), Room(task, span, width, scratch)
    result, borrows_y = Rows(Place("y"), spec.output_size, task.dtype.itemsize), task.variant.borrows_y
    ys, outputs = [], []
    for layer in range(spec.num_layers):
        inputs = spec.layer_input_size(layer + 1)
        if layer == top:
            is_output = inputs == width and not traces
        else:  # padding at the end of a row meets zeros in the padded W
            is_output = (inputs == width or spec.directions == 1) and not task.dropout
        is_read_later = traces or (trains and (is_output or borrows_y or spec.layer_merge(layer) == "mul"))
        if layer == top and is_output:
            ys.append(result)
        else:
            ys.append(y_room.take(width, kept if is_read_later else None))
        if layer == top or is_output:
            outputs.append(result if layer == top else ys[-1])
        else:
            outputs.append(output_room.take(padded(inputs), kept if trains else None))
    return ys, outputs
