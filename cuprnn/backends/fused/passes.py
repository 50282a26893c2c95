"""Running a stack's scripts: allocating each layer's buffers and handing over their addresses."""

import functools
from typing import Any, NamedTuple

import numpy as np

from cuprnn._arrays import FLOAT32, Array
from cuprnn.backends import noise, stack
from cuprnn.backends.fused import gpu as gpus
from cuprnn.backends.fused.layer import Layer
from cuprnn.backends.fused.script import Script
from cuprnn.backends.fused.task import Task, Wanted
from cuprnn.backends.problem import Gradients, LayerTrace, Outputs, Problem, Request, backward_rows

_BYTE = np.dtype("uint8")


class Saved(NamedTuple):
    """What one layer keeps."""

    owner: "Forward"
    kept: Array  # bytes
    x: Array | None
    y: Array | None


def forward(problem: Problem) -> Outputs:
    return stack.forward(problem, forward_for(task_fields(problem)).run_layer)


def backward(problem: Problem, saved: list[stack.SavedLayer], request: Request) -> Gradients:
    owner, dw, address = saved[0].inner.owner, request.dw, gpus.named(problem.w.device).address
    flags = backward_rows(problem, request)
    aligned = not (address(request.dy) | (0 if dw is None else address(dw.flat))) % 16
    wanted = (
        flags[0] is not None, request.learned, aligned, request.dy is not None, request.need_x,
        0 if dw is None else dw.flat.itemsize, request.accumulate, request.scale,
    )  # fmt: skip
    run_layer = functools.partial(owner.run_layer_backward, backward_scripts(owner, wanted), flags)
    return stack.backward(problem, saved, request, run_layer)


def task_fields(problem: Problem) -> tuple[Any, ...]:
    """A `Task` as a plain tuple, which is quicker to make."""
    w, batch = problem.w, problem.batch
    device, flat = w.device, w.flat
    address = gpus.named(device).address
    return (
        device, w.spec, flat.dtype, problem.tf32, problem.mode, batch.size, batch.steps, batch.rows,
        problem.mask is not None, problem.restart is not None, problem.recurrent_dropout, problem.zoneout,
        problem.learned, not (address(flat) | address(problem.x)) % 16,
    )  # fmt: skip


class Forward:
    """A task's layers."""

    def __init__(self, task: Task) -> None:
        self.task, self.gpu, spec = task, gpus.named(task.device), task.spec
        self.layers = [Layer(self.gpu, task, number) for number in range(spec.num_layers)]
        self._y_shape = task.rows, spec.directions * spec.hidden_size
        self._x_shapes = [(task.rows, spec.layer_input_size(number)) for number in range(spec.num_layers)]

    def run_layer(
        self, problem: Problem, number: int, x: Array, h: Array, c: Array | None
    ) -> tuple[Array, Any]:
        gpu, layer = self.gpu, self.layers[number]
        y = gpu.empty(self._y_shape, self.task.dtype)
        kept = gpu.empty(layer.kept_bytes, _BYTE) if layer.kept_bytes else None
        arrays = problem.mask, problem.restart, problem.w.flat, None, problem.h0, problem.c0, h, c
        self._run(layer.forward, problem, number, (*arrays, None, None, x, y, None, kept))
        if problem.mode == "train":
            return y, Saved(
                self, kept, None if layer.products.copies_x else x, y if layer.variant.borrows_y else None
            )
        return y, None if kept is None else self._trace(layer, kept, y)

    def run_layer_backward(
        self,
        scripts: list[Script],
        flags: tuple[Array | None, Array | None],
        problem: Problem,
        number: int,
        saved: Saved,
        request: Request,
        dy: Array | None,
        dh0: Array,
        dc0: Array | None,
    ) -> Array | None:
        dx = self.gpu.empty(self._x_shapes[number], self.task.dtype) if number or request.need_x else None
        kept = saved.kept.copy() if request.retain else saved.kept  # the time loop writes over the tape
        dw = None if request.dw is None else request.dw.flat
        arrays = *flags, problem.w.flat, dw, request.dh, request.dc, dh0, dc0
        self._run(scripts[number], problem, number, (*arrays, problem.h0, saved.y, saved.x, dy, dx, kept))
        return dx

    def _run(self, script: Script, problem: Problem, number: int, arrays: tuple[Array | None, ...]) -> None:
        """`arrays` are the buffers from `MASK` to `KEPT`."""
        gpu, batch = self.gpu, problem.batch
        scratch, lengths, offsets, callers = gpu.allocate(script.scratch.nbytes), None, None, None
        if batch.ragged:
            lengths, offsets = (
                batch.table("lengths", self.task.device),
                batch.table("offsets", self.task.device),
            )
        if problem.recurrent_dropout or problem.zoneout:
            gpu.store_word(scratch.ptr, noise.layer_key(problem.seed, number))
            callers = None if batch.order is None else batch.table("callers", self.task.device)
        gpu.run(script, (scratch.ptr, *gpu.addresses((lengths, offsets, callers, *arrays)), scratch.ptr, 0))

    def _trace(self, layer: Layer, kept: Array, y: Array) -> LayerTrace:
        rows, directions, variant = self.task.rows, self.task.spec.directions, layer.variant

        def view(offset: int, dtype: Any, *shape: int) -> Array:
            nbytes = int(np.prod(shape)) * variant.pitch * dtype.itemsize
            return kept[offset : offset + nbytes].view(dtype).reshape(*shape, -1)[..., : variant.hidden]

        gates = view(layer.arrays.tape.offset, self.task.dtype, directions, rows, variant.cell.gates)
        c = view(layer.arrays.traced_c.offset, FLOAT32, rows, directions) if variant.cell.has_c else None
        return LayerTrace(
            y.reshape(rows, directions, -1), c, gates.swapaxes(0, 1).reshape(rows, directions, -1)
        )


@functools.lru_cache(maxsize=64)
def forward_for(fields: tuple[Any, ...]) -> Forward:
    return Forward(Task(*fields))


@functools.lru_cache(maxsize=64)
def backward_scripts(owner: Forward, fields: tuple[Any, ...]) -> list[Script]:
    wanted, top = Wanted(*fields), len(owner.layers) - 1
    # Below the top there is always a dy: the dx of the layer above.
    return [
        layer.backward(wanted if number == top else wanted._replace(has_dy=True))
        for number, layer in enumerate(owner.layers)
    ]
