"""A task's plainest pass: every layer has buffers of its own, and copies lead to and from them."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from cuprnn._arrays import FLOAT32, DType
from cuprnn._compiler.graph import ROWS, kind_of
from cuprnn._layout import layout_of
from cuprnn.backends.interface import Signature, Task, state_buffer, state_buffers
from cuprnn.backends.passes import outer
from cuprnn.backends.passes.ir import POSITIONS, SEQUENCES, Buffer, Home, Op, Pass, Roles

SavedRow = Callable[[int], tuple[int, DType]]
"""The width and type of what a layer's time loop keeps of each row for its own backward."""

_BOOL, _FLAGS = np.dtype(bool), np.dtype("uint32")


def build(task: Task, signature: Signature, is_dense: bool, saved_row: SavedRow) -> Pass:
    """`is_dense` is the batch's."""
    builder = _Builder(task, signature, signature.packed or is_dense, saved_row)
    forward = tuple(builder.forward())
    backward = tuple(builder.backward()) if signature.backward else ()
    arguments = {name: builder.callers[name] for name in signature.buffers}
    return Pass(task, signature, arguments, forward, backward)


def callers_of(task: Task, signature: Signature) -> dict[str, Buffer]:
    """All the buffers that such a signature may name, for a batch that is not dense."""
    return _Builder(task, signature, signature.packed, lambda layer: (0, task.dtype)).callers


def fullest(task: Task) -> Signature:
    """The forward signature whose tape is the largest, for a batch that is not dense."""
    finals = state_buffers("final", task.states)
    return Signature(("w", "x", *["mask"] * task.mask, *["reset"] * task.reset, "y", *finals))


class _Builder:
    def __init__(self, task: Task, signature: Signature, is_rows: bool, saved_row: SavedRow) -> None:
        self._task, self._spec, self._signature, self._saved_row = task, task.spec, signature, saved_row
        self._given, self._layers = set(signature.buffers), range(task.spec.num_layers)
        self._parts: list[int | str] = [*range(len(task.state_sizes)), "exact"]  # of a state
        self._kept: Home = "tape" if task.mode == "train" else "workspace"
        self.callers = {each.name: each for each in self._callers(ROWS if is_rows else POSITIONS)}
        self._w, self._join = self._parameters()
        self._flags: Roles = {}
        if task.mask or task.reset:
            self._flags = {"flags": Buffer("flags", ROWS, 1, _FLAGS, self._kept, task.spec.directions)}
        self._x = [self._input(f"x_l{layer}", layer, self._kept) for layer in self._layers]
        homes: list[Home] = [self._kept if self._multiplies(layer) else "workspace" for layer in self._layers]
        self._y = [self._output(f"y_l{layer}", home) for layer, home in enumerate(homes)]
        self._saved: list[Roles] = [{} for _ in self._layers]

    def forward(self) -> Iterator[Op]:
        task, directions = self._task, self._spec.directions
        learned = self._own_states("learned")
        first, last = self._states("initial") | learned, self._states("final")
        yield from self._join
        flags = self._present(mask="mask", reset="reset")
        yield Op("pack", 0, {"source": self.callers["x"], **flags}, {"target": self._x[0], **self._flags})
        targets = [*self._x[1:], self.callers["y"]]
        for layer, (x, y, target) in enumerate(zip(self._x, self._y, targets, strict=True)):
            feeds, saved = self._wide(outer.feeds(task.loop(layer)), layer), self._saved[layer]
            if task.mode == "train":
                saved["saved"] = Buffer(f"saved_l{layer}", ROWS, *self._saved_row(layer), "tape", directions)
            if learned:
                yield Op("learned", layer, self._w, learned)
            yield Op("input_gemm", layer, {"x": x, **self._w, **self._flags}, feeds)
            yield Op("time_loop", layer, feeds | first | self._w | self._flags, {"y": y, **last, **saved})
            yield Op("merge", layer, {"source": y}, {"target": target})

    def backward(self) -> Iterator[Op]:
        task, flags, cut = self._task, self._flags, {}
        first, last = self._states("dfinal"), self._own_states("dlearned") | self._states("dinitial")
        yield from self._join
        if self._signature.truncates:
            flags = {"flags": Buffer("window", ROWS, 1, _FLAGS)}
            cut = {"whole": Buffer("whole", SEQUENCES, 1, _BOOL)}
            yield Op("truncate", 0, self._flags, flags | cut)
        above = self._present(source="dy")
        for layer in reversed(self._layers):
            found = self._wide(outer.gradients(task.loop(layer, self._signature.truncates)), layer)
            known, dy = {"x": self._x[layer], **self._w, **flags}, {}
            if above:
                dy = {"y": self._output(f"dy_l{layer}", "workspace")}
                factors = {"factors": self._y[layer]} if self._multiplies(layer) else {}
                yield Op("split", layer, above | factors, {"target": dy["y"]})
            yield Op("time_loop_backward", layer, dy | first | self._saved[layer] | known | cut, last | found)
            above = {"source": self._input(f"dx_l{layer}", layer, "workspace")}
            if layer or "dx" in self._given:
                dfeeds = {role: each for role, each in found.items() if kind_of(role) == "dfeed"}
                yield Op("dx_gemm", layer, dfeeds | known, {"dx": above["source"]})
            if "dw" in self._given:
                dlearned = {("last", i): last["last", i] for i, starts in enumerate(task.learned) if starts}
                yield Op("dw_gemm", layer, found | dlearned | known, self._present(dw="dw"))
        if "dx" in self._given:
            yield Op("unpack", 0, above, self._present(target="dx"))

    def _callers(self, rows: str) -> Iterator[Buffer]:
        """All that a signature may name."""
        task, spec, signature = self._task, self._spec, self._signature
        layout, w_dtype = layout_of(spec), FLOAT32 if signature.wide_w else task.dtype
        yield Buffer("w", 1, layout.size, w_dtype, "caller")
        yield Buffer("dw", 1, layout.size, FLOAT32 if signature.wide_dw else task.dtype, "caller")
        for name, slot in layout.slots.items() if "w" not in self._given else ():
            yield Buffer(f"w.{name}", 1, math.prod(slot.shape), w_dtype, "caller")
        yield Buffer("seal", 1, 0, _FLAGS, "caller", shared=True)
        for name in ("mask", "reset"):
            yield Buffer(name, POSITIONS, 1, _BOOL, "caller", shared=name not in signature.own)
        is_shared = "x" not in signature.own
        for prefix in ("", "d"):
            yield Buffer(f"{prefix}x", rows, spec.input_size, task.dtype, "caller", shared=is_shared)
            yield Buffer(f"{prefix}y", rows, spec.output_size, task.dtype, "caller")
        for end in ("initial", "final", "dfinal", "dinitial"):
            yield from (self._state(end, index, "caller") for index in self._parts)

    def _parameters(self) -> tuple[Roles, list[Op]]:
        if "w" in self._given and not self._signature.wide_w:
            return {"w": self.callers["w"]}, []
        joined: Roles = {"w": Buffer("joined", 1, layout_of(self._spec).size, self._task.dtype)}
        return joined, [Op("join", 0, {"w": self.callers["w"]}, joined)]

    def _state(self, end: str, index: int | str, home: Home) -> Buffer:
        task = self._task
        width, dtype = (task.state_sizes[0], FLOAT32) if isinstance(index, str) else task.states[index]
        return Buffer(state_buffer(end, index), SEQUENCES, width, dtype, home, task.levels)

    def _states(self, end: str) -> Roles:
        role = "first" if end in ("initial", "dfinal") else "last"
        names = {(role, index): state_buffer(end, index) for index in self._parts}
        return {role: self.callers[name] for role, name in names.items() if name in self._given}

    def _own_states(self, end: str) -> Roles:
        """For the states that start from the learned one."""
        role = "first" if end == "learned" else "last"
        indices = (index for index, starts in enumerate(self._task.learned) if starts)
        return {(role, index): self._state(end, index, "workspace") for index in indices}

    def _present(self, **names: str) -> Roles:
        return {role: self.callers[name] for role, name in names.items() if name in self._given}

    def _input(self, name: str, layer: int, home: Home) -> Buffer:
        return Buffer(name, ROWS, self._spec.layer_input_size(layer), self._task.dtype, home)

    def _output(self, name: str, home: Home) -> Buffer:
        task = self._task
        return Buffer(name, ROWS, task.state_sizes[0], task.dtype, home, blocks=task.spec.directions)

    def _wide(self, leaves: outer.Leaves, layer: int) -> Roles:
        dtype, directions = self._task.wide_dtype, self._spec.directions
        return {
            role: Buffer(f"{role[0]}{role[1]}_l{layer}", *leaf.shape, dtype, copies=directions)
            for role, leaf in leaves.items()
        }

    def _multiplies(self, layer: int) -> bool:
        return self._spec.layer_merge(layer) == "mul"
