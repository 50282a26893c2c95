"""A task's plainest pass: every layer has buffers of its own, and copies lead to and from them."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from cuprnn._arrays import FLOAT32, DType
from cuprnn._compiler.graph import ROWS, Name, kind_of
from cuprnn._layout import layout_of
from cuprnn.backends.interface import Signature, Task, output_buffers, state_buffer, state_buffers
from cuprnn.backends.passes import outer
from cuprnn.backends.passes.ir import POSITIONS, SEQUENCES, Buffer, Home, Op, Pass, Roles, shown_roles

SavedRow = Callable[[int], tuple[int, DType]]
"""The width and type of what a layer's time loop or scan keeps of each row for its own backward."""

_BOOL, _FLAGS = np.dtype(bool), np.dtype("uint32")


def build(
    task: Task, signature: Signature, is_dense: bool, saved_row: SavedRow, as_scan: bool = False
) -> Pass:
    """`is_dense` is the batch's. Any task can run `as_scan`, and must unless it `fits_time_loop`."""
    assert as_scan or task.fits_time_loop
    builder = _Builder(task, signature, signature.packed or is_dense, saved_row, as_scan)
    forward = tuple(builder.forward())
    backward = tuple(builder.backward()) if signature.backward else ()
    arguments = {name: builder.callers[name] for name in signature.buffers}
    return Pass(task, signature, arguments, forward, backward)


def callers_of(task: Task, signature: Signature) -> dict[str, Buffer]:
    """All the buffers that such a signature may name, for a batch that is not dense."""
    return _Builder(task, signature, signature.packed, lambda layer: (0, task.dtype), False).callers


def fullest(task: Task) -> Signature:
    """The forward signature whose tape is the largest, for a batch that is not dense."""
    finals = state_buffers("final", task.states)
    inputs = "w", "x", *(each.buffer for each in task.given), *["mask"] * task.mask, *["reset"] * task.reset
    return Signature((*inputs, "y", *finals, *output_buffers(task)))


class _Builder:
    def __init__(
        self, task: Task, signature: Signature, is_rows: bool, saved_row: SavedRow, as_scan: bool
    ) -> None:
        self._task, self._spec, self._signature, self._saved_row = task, task.spec, signature, saved_row
        self._named, self._layers = set(signature.buffers), range(task.spec.num_layers)
        self._as_scan, self._output_shapes = as_scan, task.output_shapes
        self._shown_names = dict(
            zip(shown_roles(len(task.outputs)), ("y", *output_buffers(task)), strict=True)
        )
        self._parts: dict[int | str, tuple[int, DType]] = dict(enumerate(task.states))  # of a state
        self._parts["exact"] = task.state_sizes[0], FLOAT32
        self._kept: Home = "tape" if task.mode == "train" else "workspace"
        self.callers = {each.name: each for each in self._callers(ROWS if is_rows else POSITIONS)}
        self._w, self._join = self._parameters()
        self._given: Roles = {("given", each.name): self.callers[each.buffer] for each in task.given}
        self._flags: Roles = {}
        if task.mask or task.reset:
            self._flags = {"flags": Buffer("flags", ROWS, 1, _FLAGS, self._kept, task.spec.directions)}
        self._appends = bool(task.given) and not as_scan
        x_home: Home = "workspace" if self._appends else self._kept
        self._x = [self._input("x", layer, x_home) for layer in self._layers]
        self._whole_x = [self._appended(x, "x", layer, self._kept) for layer, x in enumerate(self._x)]
        homes: list[Home] = [self._kept if self._multiplies(layer) else "workspace" for layer in self._layers]
        self._shown = [self._outputs("", layer, home) for layer, home in enumerate(homes)]
        self._saved: list[Roles] = [{} for _ in self._layers]

    def forward(self) -> Iterator[Op]:
        task, directions = self._task, self._spec.directions
        learned = self._own_states("learned")
        first, last = self._states("initial") | learned, self._states("final")
        yield from self._join
        flags = self._present({"mask": "mask", "reset": "reset"})
        if packed := _as("target", self._x[0]) | self._flags:
            yield Op("pack", 0, {"source": self.callers["x"], **flags}, packed)
        targets = [*(_as("y", x) for x in self._x[1:])]
        targets.append({role: self.callers[name] for role, name in self._shown_names.items()})
        for layer, (x, shown, target) in enumerate(zip(self._x, self._shown, targets, strict=True)):
            known, saved = self._w | self._flags, self._saved[layer]
            if task.mode == "train":
                saved["saved"] = Buffer(f"saved_l{layer}", ROWS, *self._saved_row(layer), "tape", directions)
            if learned:
                yield Op("learned", layer, self._w, learned)
            if self._as_scan:
                yield Op("scan", layer, _as("x", x) | first | known | self._given, shown | last | saved)
            else:
                feeds = self._wide(outer.feeds(task.loop(layer)), layer)
                whole = self._whole_x[layer]
                if self._appends:
                    parts = _as("source", x) | self._given | self._present({"mask": "mask"})
                    yield Op("append", layer, parts, _as("target", whole))
                yield Op("input_gemm", layer, _as("x", whole) | known, feeds)
                yield Op("time_loop", layer, feeds | first | known, shown | last | saved)
            for role, each in shown.items():
                yield Op("merge", layer, {"source": each}, {"target": target[role]})

    def backward(self) -> Iterator[Op]:
        flags, cut = self._flags, {}
        first, last = self._states("dfinal"), self._own_states("dlearned") | self._states("dinitial")
        dw = self._present({"dw": "dw"})
        dgiven = self._present({("dgiven", each.name): f"d{each.buffer}" for each in self._task.given})
        yield from self._join
        if self._signature.truncates:
            flags = {"flags": Buffer("window", ROWS, 1, _FLAGS)}
            cut = {"whole": Buffer("whole", SEQUENCES, 1, _BOOL)}
            yield Op("truncate", 0, self._flags, flags | cut)
        above, dx = self._present({role: f"d{name}" for role, name in self._shown_names.items()}), None
        for layer in reversed(self._layers):
            known = _as("x", self._whole_x[layer]) | self._w | flags
            dshown = {role: each for role, each in self._outputs("d", layer).items() if role in above}
            for role, each in dshown.items():
                factors = _as("factors", self._shown[layer][role] if self._multiplies(layer) else None)
                yield Op("split", layer, {"source": above[role], **factors}, {"target": each})
            reads = dshown | first | self._saved[layer] | known | cut
            dx = self._input("dx", layer, "workspace") if layer or "dx" in self._named else None
            if self._as_scan:
                yield Op("scan_backward", layer, reads | self._given, last | _as("dx", dx) | dw | dgiven)
            else:
                whole = self._appended(dx, "dx", layer, "workspace") if dx or dgiven else None
                yield from self._loop_backward(layer, reads, known, last, _as("dx", whole), dw)
                if whole and self._appends:
                    yield Op("detach", layer, {"source": whole}, _as("target", dx) | dgiven)
            above = _as("y", dx)
        if dx:
            yield Op("unpack", 0, {"source": dx}, {"target": self.callers["dx"]})

    def _loop_backward(
        self, layer: int, reads: Roles, known: Roles, last: Roles, dx: Roles, dw: Roles
    ) -> Iterator[Op]:
        """A time loop and the GEMMs after it. Those read only what is `known` of all that it `reads`."""
        task = self._task
        found = self._wide(outer.gradients(task.loop(layer, self._signature.truncates)), layer)
        yield Op("time_loop_backward", layer, reads, last | found)
        if dx:
            dfeeds = {role: each for role, each in found.items() if kind_of(role) == "dfeed"}
            yield Op("dx_gemm", layer, dfeeds | known, dx)
        if dw:
            dlearned = {("last", i): last["last", i] for i, starts in enumerate(task.learned) if starts}
            yield Op("dw_gemm", layer, found | dlearned | known, dw)

    def _callers(self, rows: str) -> Iterator[Buffer]:
        """All that a signature may name."""
        task, spec, signature = self._task, self._spec, self._signature
        layout, w_dtype = layout_of(spec), FLOAT32 if signature.wide_w else task.dtype
        yield Buffer("w", 1, layout.size, w_dtype, "caller")
        yield Buffer("dw", 1, layout.size, FLOAT32 if signature.wide_dw else task.dtype, "caller")
        for name, slot in layout.slots.items() if "w" not in self._named else ():
            yield Buffer(f"w.{name}", 1, math.prod(slot.shape), w_dtype, "caller")
        yield Buffer("seal", 1, 0, _FLAGS, "caller", shared=True)
        for name in ("mask", "reset"):
            yield Buffer(name, POSITIONS, 1, _BOOL, "caller", shared=name not in signature.own)
        for each in task.given:
            count = 1 if each.shared else SEQUENCES
            yield Buffer(each.buffer, count, each.width, task.dtype, "caller", shared=True)
            yield Buffer(f"d{each.buffer}", count, each.width, task.wide_dtype, "caller", task.levels)
        is_shared = "x" not in signature.own
        for prefix in ("", "d"):
            yield Buffer(f"{prefix}x", rows, spec.input_size, task.dtype, "caller", shared=is_shared)
            yield Buffer(f"{prefix}y", rows, spec.output_size, task.dtype, "caller")
            for name, shape in zip(output_buffers(task), self._output_shapes, strict=True):
                yield Buffer(prefix + name, rows, task.merged_width(shape), task.dtype, "caller")
        for end in ("initial", "final", "dfinal", "dinitial"):
            yield from (self._state(end, index, "caller") for index in self._parts)

    def _parameters(self) -> tuple[Roles, list[Op]]:
        if "w" in self._named and not self._signature.wide_w:
            return {"w": self.callers["w"]}, []
        joined: Roles = {"w": Buffer("joined", 1, layout_of(self._spec).size, self._task.dtype)}
        return joined, [Op("join", 0, {"w": self.callers["w"]}, joined)]

    def _state(self, end: str, index: int | str, home: Home) -> Buffer:
        return Buffer(state_buffer(end, index), SEQUENCES, *self._parts[index], home, self._task.levels)

    def _states(self, end: str) -> Roles:
        role = "first" if end in ("initial", "dfinal") else "last"
        return self._present({(role, index): state_buffer(end, index) for index in self._parts})

    def _own_states(self, end: str) -> Roles:
        """For the states that start from the learned one."""
        role = "first" if end == "learned" else "last"
        indices = (index for index, starts in enumerate(self._task.learned) if starts)
        return {(role, index): self._state(end, index, "workspace") for index in indices}

    def _present(self, names: dict[Name, str]) -> Roles:
        """The caller's buffers for these roles, as far as the call has them."""
        return {role: self.callers[name] for role, name in names.items() if name in self._named}

    def _input(self, name: str, layer: int, home: Home) -> Buffer | None:
        width = self._spec.layer_input_size(layer)
        return Buffer(f"{name}_l{layer}", ROWS, width, self._task.dtype, home) if width else None

    def _appended(self, x: Buffer | None, name: str, layer: int, home: Home) -> Buffer | None:
        """What a layer's GEMMs see of x, or of dx."""
        width = self._spec.layer_input_size(layer) + sum(each.width for each in self._task.given)
        return Buffer(f"{name}_given_l{layer}", ROWS, width, self._task.dtype, home) if self._appends else x

    def _outputs(self, prefix: str, layer: int, home: Home = "workspace") -> Roles:
        """y and the outputs before the directions are merged, or with the prefix "d" their gradients."""
        task = self._task

        def both(name: str, width: int) -> Buffer:
            return Buffer(f"{prefix}{name}_l{layer}", ROWS, width, task.dtype, home, 1, task.spec.directions)

        shapes = self._output_shapes if layer == self._layers[-1] else []
        others: Roles = {
            ("output", k): both(f"output{k}", math.prod(shape)) for k, shape in enumerate(shapes)
        }
        return {"y": both("y", task.state_sizes[0]), **others}

    def _wide(self, leaves: outer.Leaves, layer: int) -> Roles:
        dtype, directions = self._task.wide_dtype, self._spec.directions
        return {
            role: Buffer(f"{role[0]}{role[1]}_l{layer}", leaf.shape[0], leaf.width, dtype, copies=directions)
            for role, leaf in leaves.items()
        }

    def _multiplies(self, layer: int) -> bool:
        return self._spec.layer_merge(layer) == "mul"


def _as(role: Name, buffer: Buffer | None) -> Roles:
    return {role: buffer} if buffer else {}
