"""Runs any pass as array code, on NumPy or CuPy. That defines what each kind of operation means.

A back end that has something faster for some kinds overrides those methods of `Machine`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._compiler.graph import ROWS
from cuprnn.backends import merging
from cuprnn.backends.batch import RESTARTS, UNMASKED, Batch, Bucket
from cuprnn.backends.interface import Memory, Saved, Scalars, Storage
from cuprnn.backends.passes import outer, place, scan
from cuprnn.backends.passes.ir import POSITIONS, SEQUENCES, WINDOW, Buffer, Op, Pass, buffers_of
from cuprnn.backends.passes.operands import Operands
from cuprnn.backends.passes.rewrites.wavefront import chunks_of, waves
from cuprnn.backends.passes.time_loop import TimeLoop

Key = TypeVar("Key")
Value = TypeVar("Value")


class Machine:
    """One run of a pass. Each kind of operation is the method of that name.

    Attributes:
        traced: For each member, layer and direction, the rows of every state and tap.
    """

    def __init__(self, described: Pass, arrays: dict[Buffer, Array], batch: Batch, scalars: Scalars) -> None:
        self.operands = functools.partial(Operands, described, arrays, batch, scalars)
        self._described, self._members = described, range(described.task.members)
        self._loops: dict[tuple[int, int, int], TimeLoop] = {}
        self._cut = {op.layer for op in described.ops if op.kind == "dh_gemm"}
        self._dx: dict[int, Array] = {}  # the members' sum so far, by its first step
        self.traced: list[list[list[Array]]] = [[] for _ in self._members]

    def run(self, op: Op, steps: range) -> None:
        for member in self._members:
            getattr(self, op.kind)(self.operands(op, member, steps))

    def join(self, own: Operands) -> None:
        joined = own.array(own.op.writes["w"])[0]
        for part, start in self._described.parts_of_w().items():
            joined[start : start + part.width] = own.array(part)[0]

    def pack(self, own: Operands) -> None:
        live = own.read("mask") if "mask" in own else None
        source, target = own.op.reads.get("source"), own.op.writes.get("target")
        if target and live is not None:
            own.write("target", _arrays.keep_where(live, own.read("source")))
        elif target and source and (source.rows, source.dtype) == (POSITIONS, target.dtype):
            positions = own.batch.table("row_positions", own.task.device)
            _arrays.take_rows(own.array(source), positions, own.array(target))
        elif target:
            own.write("target", own.read("source"))
        for direction in own.directions if "flags" in own else ():
            flags = _unmasked(own) if live is None else live * np.uint32(UNMASKED)
            if "reset" in own:
                # A cut before step t restarts the forward direction at t, and the reverse one at t − 1.
                restarts = own.read("reset")
                if direction or own.task.spec.reverse:
                    restarts = _arrays.take_rows(restarts, own.batch.table("next_rows", own.task.device))
                flags = flags | restarts * np.uint32(RESTARTS)
            own.write("flags", flags, direction)

    def learned(self, own: Operands) -> None:
        """The first layer's does the work of all, since that takes no more copies."""
        for index, starts in enumerate(own.task.learned):
            if starts and own.op.layer == 0:
                own.write(("first", index), own.learned(index), slice(None))

    def append(self, own: Operands) -> None:
        parts = [own.read("source")] if "source" in own else []
        for each in own.task.given:
            values = own.array(own.op.reads["given", each.name])
            spread = own.xp.broadcast_to(values, (own.batch.padded_steps, own.batch.size, each.width))
            parts.append(own.batch.pack(spread).astype(own.op.writes["target"].dtype, copy=False))
        whole = own.xp.concatenate(parts, axis=1)
        own.write("target", _arrays.keep_where(own.read("mask"), whole) if "mask" in own else whole)

    def input_gemm(self, own: Operands) -> None:
        for direction in own.directions:
            feeds = own.evaluate(own.loop.feeds.values(), direction)
            for role, values in zip(outer.feeds(own.loop), feeds, strict=True):
                own.write(role, values, direction)

    def recurrent_gemm(self, own: Operands) -> None:
        for direction in own.directions:
            matrix = self._recurrent_matrix(own, direction)
            zeros = own.xp.zeros((own.count, len(matrix)))
            h = own.read(("first", 0), direction) if ("first", 0) in own else zeros
            own.write("product", h.astype(own.dtype) @ matrix, direction)

    def time_loop(self, own: Operands) -> None:
        self._run_inner(own)
        for direction in own.directions:
            shown = self._loop_of(own, direction).forward(own)
            if own.task.mode == "trace":
                self.traced[own.member].append(shown)

    def scan(self, own: Operands) -> None:
        traced = [scan.forward(own, direction) for direction in own.directions]
        if own.task.mode == "trace":
            self.traced[own.member] += traced

    def scan_backward(self, own: Operands) -> None:
        if shares := [dx for direction in own.directions for dx in scan.backward(own, direction)]:
            own.write("dx", sum(shares[1:], shares[0]))

    def merge(self, own: Operands) -> None:
        merged = merging.merge(own.read("source"), own.task.spec.layer_merge(own.op.layer))
        own.write("target", self._dropped(own, merged))

    def truncate(self, own: Operands) -> None:
        flags = own.read("flags") if "flags" in own.op.reads else _unmasked(own)
        counted = flags & UNMASKED != 0
        inside, whole = own.batch.last_steps(counted, own.scalars.truncate, own.task.spec.reverse)
        own.write("flags", flags * inside)
        own.write("whole", whole)

    def split(self, own: Operands) -> None:
        how = own.task.spec.layer_merge(own.op.layer)
        factors = own.read("factors") if "factors" in own else None
        own.write("target", merging.unmerge(self._dropped(own, own.read("source")), how, factors))

    def time_loop_backward(self, own: Operands) -> None:
        for direction in own.directions:
            self._loop_of(own, direction).backward(own, own.op.layer in self._cut)
        self._run_inner(own)

    def dx_gemm(self, own: Operands) -> None:
        leaves, dx, _ = outer.outer_gradients(own.loop, own.task.learned)
        roles = {leaf: role for role, leaf in leaves.items()}
        first, *others = (own.evaluate([dx], direction, roles)[0] for direction in own.directions)
        own.write("dx", sum(others, first))

    def dh_gemm(self, own: Operands) -> None:
        for direction in own.directions:
            added = own.read(("dproduct", 0), direction) @ self._recurrent_matrix(own, direction).T
            own.write(("last", 0), own.read(("last", 0), direction).astype(own.dtype) + added, direction)

    def dw_gemm(self, own: Operands) -> None:
        leaves, _, roots = outer.outer_gradients(own.loop, own.task.learned)
        roles = {leaf: role for role, leaf in leaves.items()}
        for direction in own.directions:
            gradients = own.evaluate(roots, direction, roles)
            for leaf, gradient in zip(own.loop.parameters, gradients, strict=True):
                own.store_gradient(own.parameter(leaf, direction, "dw"), gradient)

    def detach(self, own: Operands) -> None:
        """dx is both directions' already, so the first takes all of a given value's gradient."""
        whole, start = own.read("source"), own.task.spec.layer_input_size(own.op.layer)
        if "target" in own:
            own.write("target", whole[:, :start])
        for each in own.task.given:
            if (role := ("dgiven", each.name)) in own:
                rows = whole[:, start : start + each.width].astype(own.dtype)
                total = _arrays.exact_sum(rows if each.shared else own.batch.pad(rows), 0)
                for direction in own.directions:
                    own.array(own.op.writes[role], direction)[...] = 0 if direction else total
            start += each.width

    def unpack(self, own: Operands) -> None:
        dx = own.read("source")
        if own.op.writes["target"].shared and own.task.members > 1:
            dx = self._dx[own.steps.start] = dx.astype(own.dtype) + self._dx.get(own.steps.start, 0)
            if own.member < self._members[-1]:
                return
        own.write("target", dx)

    def wavefront(self, own: Operands) -> None:
        steps, chunk = own.batch.steps, own.op.chunk
        for wave in waves(steps, chunk, own.task.spec.num_layers):
            chunks = cast(dict[int, tuple[int, int]], chunks_of(self._described, chunk, steps, *wave))
            for op in (op for op in own.op.inner if op.layer in chunks):
                first, count = chunks[op.layer]
                getattr(self, op.kind)(self.operands(op, own.member, range(first, first + count)))

    def one_launch(self, own: Operands) -> None:
        self._run_inner(own)

    def _run_inner(self, own: Operands) -> None:
        for op in own.op.inner:
            getattr(self, op.kind)(self.operands(op, own.member, own.steps))

    def _loop_of(self, own: Operands, direction: int) -> TimeLoop:
        if len(own.steps) == own.batch.steps:
            return TimeLoop(own, direction)
        key = own.member, own.op.layer, direction
        self._loops[key] = self._loops.get(key) or TimeLoop(own, direction)
        return self._loops[key]

    def _recurrent_matrix(self, own: Operands, direction: int) -> Array:
        return own.evaluate([own.loop.matrices[own.loop.products[0].args[1]]], direction)[0]

    def _dropped(self, own: Operands, values: Array) -> Array:
        drops = own.task.drops_after(own.op.layer)
        return own.noise.dropped(own.op.layer, values, own.rows) if drops else values


def _unmasked(own: Operands) -> Array:
    return own.xp.full((own.count, 1), UNMASKED, np.uint32)


class Interpreter:
    """An `Executable`. Its buffers lie where the allocator has put them."""

    def __init__(
        self, backend: str, described: Pass, bucket: Bucket, machine: Callable[..., Machine] = Machine
    ) -> None:
        self.backend, self.described, self._machine = backend, described, machine
        self._window = bucket.size * max(op.chunk for op in described.ops)
        self._tape = place.tape_of(described)
        own = (each for each in buffers_of(described.ops) if each.home == "workspace")
        members = described.task.members
        sizes = {each: place.bytes_of(each, members, bucket.size, self._window) for each in own}
        self._workspace = place.by_lifetimes([op.buffers for op in described.ops], sizes, bucket.most_rows)
        offsets = {**self._tape.offsets, **self._workspace.offsets}
        self._starts = {buffer: place.line_of(at) for buffer, at in offsets.items()}

    def describe(self) -> str:
        return "array code, with a Python loop over the steps"

    def listing(self) -> str:
        return str(self.described)

    def tape_bytes(self, batch: Batch) -> int:
        return place.for_rows(self._tape.end, batch.rows)

    def workspace_bytes(self, batch: Batch) -> int:
        return place.for_rows(self._workspace.end, batch.rows)

    def other_bytes(self, batch: Batch) -> int:
        """An operation's results are computed before they are stored."""
        return self.workspace_bytes(batch)

    def run(
        self, memory: Memory, batch: Batch, buffers: Sequence[Storage], scalars: Scalars, saved: Saved | None
    ) -> Saved:
        trains = self.described.task.mode == "train"
        tape = saved.buffers[:1] if saved else [memory.allocate(self.tape_bytes(batch))] * trains
        machine = memory.call(self.interpret, memory, batch, buffers, scalars, tape)
        return Saved(self.backend, tape, machine.traced)

    def interpret(
        self,
        memory: Memory,
        batch: Batch,
        buffers: Sequence[Storage],
        scalars: Scalars,
        tape: Sequence[Storage],
        *further: object,
    ) -> Machine:
        """Within `memory.call`. `further` are arguments of a back end's own machine."""
        described, capacity = self.described, place.capacity_for(batch.rows)
        counts: dict[str | int, int] = {1: 1, ROWS: batch.rows, SEQUENCES: batch.size}
        counts |= {POSITIONS: batch.padded_steps * batch.size, WINDOW: self._window}
        given, members = dict(zip(described.arguments.values(), buffers, strict=True)), described.task.members
        homes = {"tape": memory.array(tape[0])} if self._tape.offsets else {}
        if self._workspace.offsets:
            homes["workspace"] = memory.array(memory.allocate(self.workspace_bytes(batch)))

        def array_of(buffer: Buffer) -> Array:
            rows = counts[buffer.rows]
            shape = 1 if buffer.shared else members, buffer.copies, rows, buffer.blocks * buffer.width
            if buffer.home == "caller":
                return memory.array(given[buffer]).reshape(shape)
            if buffer.home in ("chip", "heap"):
                return _arrays.namespace_on(described.task.device).empty(shape, buffer.dtype)
            fixed, per_row = self._starts[buffer]
            start, length = fixed + per_row * capacity, math.prod(shape) * buffer.dtype.itemsize
            return homes[buffer.home][start : start + length].view(buffer.dtype).reshape(shape)

        if not isinstance(scalars.seed, int):
            scalars = scalars._replace(seed=memory.array(scalars.seed))
        running = self._machine(described, LazyDict(array_of), batch, scalars, *further)
        with np.errstate(all="ignore"):  # as on the other back ends, only the results show a NaN
            for op in described.ops:
                running.run(op, range(batch.steps))
        return running


class LazyDict(dict[Key, Value]):
    """It makes each value when that is first asked for."""

    def __init__(self, make: Callable[[Key], Value]) -> None:
        self._make = make

    def __missing__(self, key: Key) -> Value:
        return self.setdefault(key, self._make(key))
