"""`RowBackend`: the way from the operator's buffers to a `Problem` and back, one member at a time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._steps import state_names
from cuprnn.backends import noise, stack, truncation
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import Memory, Rates, Saved, Stepper, Task
from cuprnn.backends.legacy import Buffer, Inputs, Legacy, Outputs, Request
from cuprnn.backends.problem import Cotangents, Gradients, Problem, Results, TapeLayout
from cuprnn.spec import with_ensemble
from cuprnn.weights import Weights

_BOOL, _ALIGNMENT = np.dtype(bool), 64


class RowBackend(Legacy):
    """A `Backend` that computes on rows. A subclass adds `refusal` and the three methods that come first."""

    name: str

    def layer_tape(self, task: Task, layer: int) -> TapeLayout:
        """What it keeps of a layer, beside what `stack` does. Names must differ between layers."""
        return {}

    def run_forward(self, problem: Problem) -> Results:
        raise NotImplementedError

    def run_backward(self, problem: Problem, saved: Any, cotangents: Cotangents) -> Gradients:
        """`saved` is `None` if the caller could keep only the tape."""
        raise NotImplementedError

    def describe(self, task: Task, batch: Batch) -> str:
        return ""

    def workspace_bytes(self, task: Task, size: int, steps: int, backward: bool) -> int:
        return 0

    def old_stepper(self, task: Task, rates: Rates, inputs: Inputs) -> Stepper | str:
        return "it has no short way for one step"

    def cache_entries(self) -> int:
        return 0

    def clear_cache(self) -> None:
        """Nothing is cached."""

    def tape_bytes(self, task: Task, size: int, steps: int, rows: int) -> int:
        layout = self._layout(task).values()
        row_bytes = sum(width * dtype.itemsize for width, dtype in layout)
        return task.members * (rows * row_bytes + _ALIGNMENT * len(layout))

    def forward(
        self, task: Task, rates: Rates, memory: Memory, inputs: Inputs, outputs: Outputs, tape: Buffer | None
    ) -> Saved:
        if tape is None and task.mode == "train":
            tape = memory.allocate(
                self.tape_bytes(task, inputs.batch.size, inputs.batch.steps, inputs.batch.rows)
            )
        return memory.call(self._forward, task, rates, memory, inputs, outputs, tape)

    def backward(
        self, task: Task, rates: Rates, memory: Memory, inputs: Inputs, saved: Saved, request: Request
    ) -> None:
        memory.call(self._backward, task, rates, memory, inputs, saved, request)

    def _forward(
        self, task: Task, rates: Rates, memory: Memory, inputs: Inputs, outputs: Outputs, tape: Buffer | None
    ) -> Saved:
        notes = []
        for member, own_tape in self._members(task, memory, inputs, tape):
            problem = member.problem(rates, own_tape, *member.flags())
            if task.mode == "train":
                for name in {"mask", "restart"} & own_tape.keys():
                    own_tape[name][...] = getattr(problem, name).T.reshape(own_tape[name].shape)
            problem.y = member.as_rows(outputs.y)
            y, states, note = self.run_forward(problem)
            member.write_rows(outputs.y, y)
            member.write_states(outputs.states, outputs.exact_h, states)
            notes.append(note)
        if task.mode != "train":
            return Saved(self.name, (), notes)
        buffers = [tape]

        def set_aside(array: Array) -> _Held:
            buffers.append(memory.adopt(array))
            return _Held(len(buffers) - 1)

        return Saved(self.name, buffers, _mapped(notes, lambda leaf: hasattr(leaf, "strides"), set_aside))

    def _backward(
        self, task: Task, rates: Rates, memory: Memory, inputs: Inputs, saved: Saved, request: Request
    ) -> None:
        notes = _mapped(
            saved.note or [None] * task.members,
            lambda leaf: isinstance(leaf, _Held),
            lambda held: memory.array(saved.buffers[held.index]),
        )
        total_dx = None
        for (member, tape), note in zip(
            self._members(task, memory, inputs, saved.buffers[0]), notes, strict=True
        ):
            mask = tape["mask"].ravel() if task.mask else None
            restart = (
                _arrays.namespace(tape["restart"]).ascontiguousarray(tape["restart"].T)
                if task.reset
                else None
            )
            whole = None
            if request.truncate is not None:
                inside, whole = truncation.window(task, inputs.batch, mask, request.truncate)
                mask = inside if mask is None else mask & inside
                restart = None if restart is None else restart & inside
            problem, cotangents = member.problem(rates, tape, mask, restart), member.cotangents(request)
            dx, dstates = self.run_backward(problem, note, cotangents)
            if whole is not None:
                dstates = [_arrays.keep_where(whole[:, None], part) for part in dstates]
            member.add_to_learned(cotangents, dstates)
            if request.dstates is not None:
                member.write_states(request.dstates, request.exact_dh, dstates)
            if request.dx is not None and task.spec.ensemble and inputs.shared[0]:
                wide = dx.astype(task.wide_dtype, copy=False)  # type: ignore[union-attr]
                total_dx = wide if total_dx is None else total_dx + wide
            elif request.dx is not None:
                member.write_rows(request.dx, dx)
        if total_dx is not None:
            member.write_rows(request.dx, total_dx, shared=True)

    @functools.lru_cache(maxsize=256)  # noqa: B019 (a back end lives as long as the process)
    def _layout(self, task: Task) -> TapeLayout:
        if task.mode != "train":
            return {}
        layout: TapeLayout = {"mask": (1, _BOOL)} if task.mask else {}
        if task.reset:
            layout["restart"] = task.spec.directions, _BOOL
        for layer in range(task.spec.num_layers):
            layout |= stack.layer_tape(task, layer) | self.layer_tape(task, layer)
        return layout

    def _members(
        self, task: Task, memory: Memory, inputs: Inputs, tape: Buffer | None
    ) -> list[tuple["_Member", dict[Any, Array]]]:
        """Each with its arrays in the tape."""
        layout, rows, start, found = self._layout(task), inputs.batch.rows, 0, []
        for index in range(task.members):
            arrays = {}
            for name, (width, dtype) in layout.items():
                end = start + rows * width * dtype.itemsize
                arrays[name] = memory.array(tape)[start:end].view(dtype).reshape(rows, width)
                start = end + -end % _ALIGNMENT
            found.append((_Member(task, memory, inputs, index), arrays))
        return found


class _Member:
    """One model's share of a call's buffers."""

    def __init__(self, task: Task, memory: Memory, inputs: Inputs, index: int) -> None:
        self._task, self._memory, self._inputs, self._index = task, memory, inputs, index
        self._batch: Batch = inputs.batch
        self._spec = with_ensemble(task.spec, 0) if task.spec.ensemble else task.spec

    def problem(
        self, rates: Rates, tape: dict[Any, Array], mask: Array | None, restart: Array | None
    ) -> Problem:
        task, inputs = self._task, self._inputs
        w, x = self._weights(inputs.weights), self._rows(inputs.x, inputs.shared[0])
        states = self._states(inputs.states, inputs.exact_h)
        for index, name in self._learned():
            learned = w[name].astype(task.wide_dtype if index else task.dtype)
            states[index] = learned.repeat(self._batch.size, axis=1)
        seed = inputs.seed if isinstance(inputs.seed, int) else self._memory.array(inputs.seed)
        key = noise.member_key(seed, self._index)
        return Problem(task, rates, w, self._batch, x, states, mask, restart, key, inputs.first_step, tape)

    def flags(self) -> tuple[Array | None, Array | None]:
        """The mask and the restarts."""
        inputs, spec = self._inputs, self._spec
        mask, reset = (
            None if flags is None else self._batch.pack(self._own(flags, shared)[:, :, None])
            for flags, shared in zip((inputs.mask, inputs.reset), inputs.shared[1:], strict=True)
        )
        # A cut before step t restarts the forward direction at t, and the reverse one at t − 1.
        if reset is not None and (spec.reverse or spec.bidirectional):
            behind = _arrays.take_rows(reset, self._batch.table("next_rows", self._task.device)).T
            reset = behind if spec.reverse else _arrays.namespace(reset).concatenate([reset.T, behind])
        elif reset is not None:
            reset = reset.T
        return None if mask is None else mask.ravel(), reset

    def cotangents(self, request: Request) -> Cotangents:
        return Cotangents(
            dy=None if request.dy is None else self._rows(request.dy),
            dstates=self._states(request.dfinal, request.exact_dfinal),
            dw=None if request.dw is None else self._weights(request.dw),
            accumulate=request.accumulate,
            scale=request.scale,
            need_x=request.dx is not None,
            retain=request.retain,
            truncate=request.truncate,
            dx=None if request.dx is None or self._task.spec.ensemble else self.as_rows(request.dx),
        )

    def add_to_learned(self, cotangents: Cotangents, dstates: list[Array]) -> None:
        if cotangents.dw is None:
            return
        cotangents.accumulate = True  # the back end has written the share that comes from resets
        for index, name in self._learned():
            total = _arrays.exact_sum(dstates[index], 1)
            stack.store_gradient(cotangents, cotangents.dw[name], total)

    def as_rows(self, buffer: Buffer) -> Array | None:
        """A view, if the buffer holds just the rows."""
        is_rows = self._inputs.packed or self._batch.dense
        return self._own(buffer).reshape(self._batch.rows, -1) if is_rows else None

    def write_rows(self, buffer: Buffer, rows: Array, shared: bool = False) -> None:
        rows = rows.astype(self._task.dtype, copy=False)
        self._own(buffer, shared)[...] = rows if self._inputs.packed else self._batch.pad(rows)

    def write_states(self, buffers: Sequence[Buffer], exact_h: Buffer | None, states: list[Array]) -> None:
        exact = [] if exact_h is None else [(exact_h, states[0])]
        for buffer, state in (*zip(buffers, states, strict=True), *exact):
            target = self._own(buffer)
            target[...] = self._batch.unsort(state).astype(target.dtype, copy=False)

    def _learned(self) -> list[tuple[int, str]]:
        names = state_names(self._spec)
        return [(index, f"{names[index]}0") for index, starts in enumerate(self._task.learned) if starts]

    def _own(self, buffer: Buffer, shared: bool = False) -> Array:
        array = self._memory.array(buffer)
        return array[self._index] if self._task.spec.ensemble and not shared else array

    def _weights(self, buffer: Buffer) -> Weights:
        return Weights(self._spec, self._memory.array(buffer).reshape(self._task.members, -1)[self._index])

    def _rows(self, buffer: Buffer, shared: bool = False) -> Array:
        array = self._own(buffer, shared)
        return array if self._inputs.packed else self._batch.pack(array)

    def _states(self, buffers: Sequence[Buffer | None], exact_h: Buffer | None) -> list[Array | None]:
        wide = self._task.wide_dtype
        found = [None if buffer is None else self._batch.sort(self._own(buffer)) for buffer in buffers]
        if found[0] is not None and exact_h is not None:
            found[0] = _arrays.refined(found[0], self._batch.sort(self._own(exact_h)))
        return found[:1] + [None if state is None else state.astype(wide, copy=False) for state in found[1:]]


@dataclasses.dataclass(frozen=True)
class _Held:
    """Stands in a note for one of `Saved.buffers`."""

    index: int


def _mapped(tree: Any, is_leaf: Callable[[Any], bool], function: Callable[[Any], Any]) -> Any:
    if not isinstance(tree, tuple | list):
        return function(tree) if is_leaf(tree) else tree
    items = [_mapped(item, is_leaf, function) for item in tree]
    return getattr(tree, "_make", type(tree))(items)
