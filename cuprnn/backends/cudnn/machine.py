"""`CudnnMachine`: the operations of a pass that cuDNN runs."""

from typing import cast

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends.batch import Batch
from cuprnn.backends.cudnn import pieces, plan
from cuprnn.backends.cudnn.part import Part, parts_of
from cuprnn.backends.interface import Memory, Saved, Scalars
from cuprnn.backends.passes.interpreter import Machine
from cuprnn.backends.passes.ir import Buffer, Pass
from cuprnn.backends.passes.operands import Operands


class CudnnMachine(Machine):
    """In training, forward adds cuDNN's arrays to `saved.buffers`, and their places there to `saved.note`."""

    def __init__(
        self, described: Pass, arrays: dict[Buffer, Array], batch: Batch, scalars: Scalars,
        memory: Memory, saved: Saved,
    ) -> None:  # fmt: skip
        super().__init__(described, arrays, batch, scalars)
        self._memory, self._held, self._calls = memory, cast(list[object], saved.buffers), saved.note

    def one_launch(self, own: Operands) -> None:
        run = self._backward if own.described.signature.backward else self._forward
        layer = None if own.op.kind == "one_launch" else own.op.layer
        for index, part in enumerate(parts_of(own.task, own.batch, layer)):
            run(own, part, slice(index * part.net.output_size, (index + 1) * part.net.output_size))

    time_loop = time_loop_backward = one_launch

    def truncate(self, own: Operands) -> None:
        """There is no mask, and nothing reads the flags."""
        own.write("whole", own.batch.table("lengths", own.task.device)[:, None] <= own.scalars.truncate)

    def _forward(self, own: Operands, part: Part, columns: slice) -> None:
        """`columns` are the part's share of y."""
        net, train, target = part.net, own.task.mode == "train", own.read("y")[:, columns]
        # Backward reads y again, and by then the caller may have changed theirs.
        is_direct = not (part.is_flipped or (train and own.op.writes["y"].home == "caller"))
        x, weights = _oriented(own, part, own.read("x")), part.space.weights(own.read("w")[0], net.dtype)
        y = target if is_direct else net.empty_rows(own.count, net.output_size)
        end, calls = pieces.forward(net, weights, own.batch, x, _first(own, part), y, train)
        if not is_direct:
            target[...] = _oriented(own, part, y)
        _write_last(own, part, end)
        if train:
            self._calls[own.member, part.levels.start] = [each.mapped(self._hold) for each in calls]

    def _backward(self, own: Operands, part: Part, columns: slice) -> None:
        net, signature, batch = part.net, own.described.signature, own.batch
        calls = [each.mapped(self._opened) for each in self._calls[own.member, part.levels.start]]
        if "y" in own:
            dy = _oriented(own, part, own.read("y")[:, columns])
        else:
            dy = own.xp.zeros((own.count, net.output_size), net.dtype)
        weights, dend = part.space.weights(own.read("w")[0], net.dtype), _first(own, part)
        dw = own.read("dw")[0] if "dw" in own else None
        dweights = None if dw is None else _gradient_buffer(own, part, dw)
        is_direct = "dx" in own and not (part.is_flipped or signature.truncates)
        if signature.truncates:
            steps = own.scalars.truncate
            dx, dstart = pieces.truncated_backward(weights, batch, calls, dy, dend, dweights, steps)
        else:
            dx = own.read("dx") if is_direct else net.empty_rows(own.count, net.input_size)
            dstart = pieces.backward(weights, batch, calls, dy, dend, dx, dweights, signature.retain)
        if "dx" in own and not is_direct:
            dx = _oriented(own, part, dx)
            own.write("dx", dx + own.read("dx") if columns.start else dx)
        _write_last(own, part, dstart)
        if dw is not None:
            _store_gradient(own, part, dw, dweights)

    def _hold(self, array: Array) -> int:
        self._held.append(self._memory.adopt(array))
        return len(self._held) - 1

    def _opened(self, place: int) -> Array:
        return self._memory.array(self._held[place])


def _oriented(own: Operands, part: Part, rows: Array) -> Array:
    return pieces.flipped(own.batch).taken(rows) if part.is_flipped else rows


def _first(own: Operands, part: Part) -> plan.StatePair:
    return own.state("first", 0, part.levels), own.state("first", 1, part.levels)


def _write_last(own: Operands, part: Part, pair: plan.StatePair) -> None:
    for index, values in enumerate(pair):
        if ("last", index) in own:
            own.write_last(index, values, part.levels)


def _gradient_buffer(own: Operands, part: Part, dw: Array) -> Array:
    """What cuDNN is to add the gradient to: dw itself where that gives the right result."""
    accumulate = own.described.signature.accumulate
    # cuDNN adds in many small parts, which a half type would lose beside an earlier sum.
    is_lossy = accumulate and dw.dtype.itemsize == 2
    is_usable = dw.dtype == part.net.dtype and own.scalars.scale == 1 and plan.is_aligned(dw)
    if is_lossy or not (part.space.shared and is_usable):
        return own.xp.zeros(part.space.size, part.net.dtype)
    if not accumulate:
        plan.clear(dw)
    return dw


def _store_gradient(own: Operands, part: Part, dw: Array, dweights: Array) -> None:
    """The part's share of dw: what `_gradient_buffer` has received, and that of the learned states."""
    for target, gradient in () if dweights is dw else part.space.pairs(dw, dweights):
        own.store_gradient(target, gradient)
    for index, starts in enumerate(own.task.learned):
        target = own.learned(index, "dw")[part.levels]
        if starts:
            own.store_gradient(target, _arrays.exact_sum(own.state("last", index, part.levels), 1))
        elif not own.described.signature.accumulate:
            plan.clear(target)
