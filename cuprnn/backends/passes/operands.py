"""`Operands`: an operation's buffers as arrays, for one member and some of the batch's steps."""

import os
from collections.abc import Iterable, Mapping

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._cache import cached
from cuprnn._compiler import step
from cuprnn._compiler.evaluate import Evaluator
from cuprnn._compiler.graph import Name, Node
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.options import LIVE
from cuprnn.backends.batch import UNMASKED, Batch
from cuprnn.backends.interface import Scalars, Task
from cuprnn.backends.noise import Noise, member_key
from cuprnn.backends.passes.ir import POSITIONS, SEQUENCES, WINDOW, Buffer, Op, Pass


class Operands:
    """What it reads and writes has the batch's order: rows, or a state's sequences, longest first.

    For a state, a slice of its axis L·D may stand for `direction`. The values then have that axis too.

    Args:
        arrays: Each buffer as (members, copies, rows, columns).
        scalars: A seed that lies in memory is an array.

    Attributes:
        dtype: That of the arithmetic.
    """

    def __init__(
        self,
        described: Pass,
        arrays: Mapping[Buffer, Array],
        batch: Batch,
        scalars: Scalars,
        op: Op,
        member: int,
        steps: range,
    ) -> None:
        self.described, self.task, self.batch, self.scalars = described, described.task, batch, scalars
        self.op, self.member, self.steps = op, member, steps
        self._arrays, self._buffers = arrays, {**op.reads, **op.writes}
        is_whole = len(steps) == batch.steps
        self.rows = slice(0, batch.rows) if is_whole else slice(*batch.offsets[[steps.start, steps.stop]])
        self.count, self.dtype = self.rows.stop - self.rows.start, working_dtype(self.task)
        self.xp, self.directions = _arrays.namespace_on(self.task.device), range(self.task.spec.directions)

    def __contains__(self, role: Name) -> bool:
        return role in self._buffers

    @property
    def loop(self) -> Loop:
        return self.task.loop(self.op.layer, self.described.signature.truncates)

    @property
    def noise(self) -> Noise:
        seed, first_step, rates, *_ = self.scalars
        key = member_key(seed, self.scalars.first_member + self.member)
        return Noise(self.batch, self.task.device, key, first_step, rates)

    def array(self, buffer: Buffer, direction: int | slice = 0) -> Array:
        """As it lies in memory, (rows, columns)."""
        copy = direction
        if isinstance(copy, int):
            copy = (copy + self.op.layer * len(self.directions)) % buffer.copies
        whole = self._arrays[buffer][0 if buffer.shared else self.member, copy]
        if buffer.rows in (1, SEQUENCES, POSITIONS) or self.count == len(whole):
            return whole
        return whole[: self.count] if buffer.rows == WINDOW else whole[self.rows]

    def read(self, role: Name, direction: int | slice = 0) -> Array:
        """It may be a view, which is not to be written."""
        buffer, batch = self.op.reads.get(role) or self.op.writes[role], self.batch
        values = self.array(buffer, direction)
        if buffer.rows == SEQUENCES:
            return batch.sort(values) if values.ndim == 3 else batch.sort(values[None])[0]
        if buffer.rows == POSITIONS:
            return batch.pack(values.reshape(batch.padded_steps, batch.size, buffer.width))
        return values

    def write(self, role: Name, values: Array, direction: int | slice = 0) -> None:
        buffer = self.op.writes[role]
        target = self.array(buffer, direction)
        if buffer.rows == SEQUENCES and self.batch.order is not None and values.shape[-2] > 1:
            ranks = self.batch.table("ranks", self.task.device)
            values.astype(buffer.dtype, copy=False).take(ranks, axis=values.ndim - 2, out=target)
        elif buffer.rows == POSITIONS:
            rows = self.batch.table("position_rows", self.task.device)
            _arrays.take_rows(values.astype(buffer.dtype, copy=False), rows, target)
        else:
            target[...] = values

    def block(self, role: Name, direction: int) -> Array:
        """One direction's columns of y or of an output, or of their gradients."""
        both = self.array(self._buffers[role])
        width = both.shape[1] // len(self.directions)
        return both[:, direction * width : (direction + 1) * width]

    def state(self, end: str, index: int, direction: int | slice) -> Array | None:
        """One of a loop's "first" or "last" states, with all the digits that are known of it."""
        if (end, index) not in self:
            return None
        values = self.read((end, index), direction)
        if index == 0 and (end, "exact") in self:
            return _arrays.refined(values, self.read((end, "exact"), direction))
        return values

    def write_last(self, index: int, values: Array, direction: int | slice) -> None:
        if "whole" in self:
            values = _arrays.keep_where(self.read("whole"), values)
        for role in (("last", index), ("last", "exact"))[: 1 if index else 2]:
            if role in self:
                self.write(role, values, direction)

    def parameter(self, leaf: Node, direction: int, role: str = "w") -> Array:
        """A view of w, or of dw."""
        buffer, start = self.described.locate(self._buffers[role], leaf, self.op.layer, direction)
        return self.array(buffer)[0, start : start + leaf.shape[0] * leaf.width].reshape(leaf.shape)

    def learned(self, index: int, role: str = "w") -> Array:
        """A view of a learned state in w, or in dw: (L·D, 1, ·), for the whole stack."""
        levels, width = self.task.levels, self.task.state_sizes[index]
        buffer, start = self.described.locate(self._buffers[role], step.learned(index, width), 0, 0)
        return self.array(buffer)[0, start : start + levels * width].reshape(levels, 1, width)

    def store_gradient(self, target: Array, gradient: Array) -> None:
        """Write or add `scale` times `gradient` to a part of dw."""
        wide = _arrays.accumulator(max(target.dtype, gradient.dtype, key=lambda dtype: dtype.itemsize))
        total = gradient.astype(wide, copy=False)
        if self.scalars.scale != 1:
            total = total * self.scalars.scale
        if self.described.signature.accumulate:
            total = total + target.astype(wide, copy=False)
        target[...] = total

    def has_flag(self, flag: int, direction: int) -> Array:
        return self.read("flags", direction) & flag != 0

    def evaluator(self, roots: Iterable[Node], given: Iterable[Node] = ()) -> Evaluator:
        # On a GPU an evaluator's constants belong to the stream that made them.
        if self.task.device == "cpu":
            return _host_evaluator(tuple(roots), self.dtype, tuple(given))
        return Evaluator(roots, self.xp, self.dtype, given, {"log2": _log2_on_gpu})

    def evaluate(
        self,
        roots: Iterable[Node],
        direction: int,
        roles: Mapping[Node, Name] = {},
        known: Mapping[Node, Array] = {},
    ) -> list[Array]:
        """Nodes outside the time loop: in x, the parameters, and the leaves in `roles` and `known`."""

        def value_of(leaf: Node) -> Array:
            if leaf in known:
                return known[leaf]
            if leaf is LIVE:
                return self.has_flag(UNMASKED, direction)
            if step.kind_of(leaf) in ("parameter", "learned"):
                return self.parameter(leaf, direction)
            values = self.read(roles.get(leaf, "x"), direction)
            return _arrays.exact_sum(values, 0) if leaf.shape[0] == 1 and len(values) != 1 else values

        evaluator = self.evaluator(roots)
        values = {leaf: value_of(leaf).astype(self.dtype, copy=False) for leaf in evaluator.leaves}
        return evaluator(values, self.count)


def working_dtype(task: Task) -> DType:
    # CUPY_TF32 would cost every float32 GEMM its accuracy, and has no per-call switch.
    if task.device != "cpu" and not task.tf32 and os.environ.get("CUPY_TF32", "0") != "0":
        return np.dtype("float64")
    return task.wide_dtype


@cached(512)
def _host_evaluator(roots: tuple[Node, ...], dtype: DType, given: tuple[Node, ...]) -> Evaluator:
    return Evaluator(roots, np, dtype, given)


def _log2_on_gpu(values: Array) -> Array:
    """CUDA's misses some powers of two by a unit, which `floor` would show."""
    cupy = _arrays.cupy()
    found = cupy.log2(values)
    return cupy.where(cupy.exp2(cupy.rint(found)) == values, cupy.rint(found), found)
