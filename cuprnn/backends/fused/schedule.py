"""Which rewrites a pass gets, for a bucket of sizes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from cuprnn._arrays import DType
from cuprnn._cache import cached
from cuprnn.backends.batch import Bucket
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.layer import is_plain_gemm
from cuprnn.backends.fused.plan import TiledPlan, padded
from cuprnn.backends.fused.planner import Planner
from cuprnn.backends.fused.step import step_kernel_of
from cuprnn.backends.fused.unpadded import Gemm, Unpadded
from cuprnn.backends.interface import Signature
from cuprnn.backends.passes import rewrites
from cuprnn.backends.passes.build import build, fullest
from cuprnn.backends.passes.ir import Pass

_ROOM = 4 << 20  # for split-K
# Without copies a pass needs less memory, which is worth a little time.
_MOST_LOSS = 1.1


class Shape(NamedTuple):
    """The batches that share their launches.

    Attributes:
        size: The most B. It is exact with `chunk` or `one_launch`.
        chunk: The steps of a wave, or 0 without a wavefront.
        one_step: T is 1. In a `Schedule`: and the recurrent GEMM has left the loop.
        one_launch: Each layer of that step is one launch.
        y_shift: B, if a lower layer's y may lie in the tape's slot for its operand, one step on. Else 0.
    """

    size: int
    most_rows: int
    chunk: int = 0
    ragged: bool = True
    in_order: bool = False
    dense: bool = False
    one_step: bool = False
    one_launch: bool = False
    y_shift: int = 0


class Alignment(NamedTuple):
    """The power of two up to 16 that divides the address of x, that of y or dy, and the others."""

    x: int = 16
    y: int = 16
    others: int = 16

    @staticmethod
    def watches(name: str, shape: Shape) -> bool:
        """The kernels read the rest element by element."""
        is_first_state = shape.one_launch and name.endswith("[0]")
        return name in ("x", "y", "dy", "dx", "dw") or name[0] == "w" or is_output(name) or is_first_state

    @classmethod
    def of(cls, addresses: Mapping[str, int], shape: Shape) -> "Alignment":
        others = {name: each for name, each in addresses.items() if cls.watches(name, shape)}
        x, y = others.pop("x"), others.pop("y", 0) or others.pop("dy", 0)
        return cls(math.gcd(16, x), math.gcd(16, y), math.gcd(16, *others.values()))


ALIGNED = Alignment()


def is_output(name: str) -> bool:
    """Of the caller's buffers: one beside y, or its gradient."""
    return name.startswith(("output[", "doutput["))


class Schedule(NamedTuple):
    """A rewritten pass, and what its lowering must know of the choices behind it.

    Attributes:
        is_unpadded: The GEMMs are our own, and only the tape's slots are padded.
        inside: The layers whose time loop multiplies x itself, or backward sums dW and dR.
        in_turn: As for `as_wavefront`.
    """

    described: Pass
    shape: Shape
    alignment: Alignment = ALIGNED
    is_unpadded: bool = False
    inside: frozenset[int] = frozenset()
    in_turn: bool = False


def shape_of(planner: Planner, signature: Signature, bucket: Bucket) -> Shape:
    size, chunk, one_step = bucket.size, 0, bucket.dense and bucket.steps == 1
    one_launch = one_step and step_kernel_of(planner).serves_call(size)
    y_shift = 0
    if bucket.dense and planner.may_overlap:
        masked = planner.task.mask or signature.truncates
        chunk = planner.chunk(signature.backward, masked, size, bucket.steps)
        y_shift = size * planner.tapes_h_once(size, bucket.steps)
    size = size if chunk or one_launch else padded(size)
    order = bucket.ragged, bucket.in_order, bucket.dense
    return Shape(size, bucket.most_rows, chunk, *order, one_step, one_launch, y_shift)


def schedule_of(planner: Planner, signature: Signature, shape: Shape, alignment: Alignment) -> Schedule:
    task, described = planner.task, _plain(planner, signature, shape.dense, shape.one_launch)
    if shape.one_launch:
        return Schedule(rewrites.as_one_launch(rewrites.without_copies(described)), shape, alignment, True)
    if planner.obstacle:
        return Schedule(rewrites.without_copies(described, ["w"] * (task.members > 1)), shape, alignment)
    estimates = Estimates(planner, padded(shape.size), shape.most_rows, not shape.ragged)
    unpadded = estimates.is_unpadded()
    layers = range(task.spec.num_layers)
    masked = task.mask or signature.truncates
    if shape.one_step and not (unpadded and all(each.product for each in estimates.layers)):
        shape = shape._replace(one_step=False)
    if unpadded:
        shape = shape._replace(y_shift=0)

    # A loop needs aligned rows. Inference copies any other x, so that the GEMM can still move inside.
    pinned = ["y", "dy"] * (alignment.y < 16) + ["x"] * (alignment.x < 16 and task.mode == "infer")
    pinned += filter(is_output, signature.buffers if alignment.others < 16 else ())
    # Members, and the batched GEMMs of a wave, need their parameters evenly spaced.
    pinned += ["w"] * (task.members > 1 or (shape.chunk > 0 and not unpadded))
    inside = frozenset[int]()
    if not (shape.chunk or shape.one_step or shape.y_shift) and (alignment.x == 16 or "x" in pinned):
        if not signature.backward:
            inside = frozenset(n for n in layers if estimates.feeds_inside(n, unpadded))
        elif "dw" in signature.buffers:
            inside = frozenset(n for n in layers if estimates.sums_inside(n, unpadded, masked))

    if not unpadded:
        described = rewrites.with_padding(described, 8)
    described = rewrites.without_copies(described, pinned)
    described = rewrites.gemms_inside(described, ("input_gemm", "dw_gemm"), inside)
    if shape.one_step:
        described = rewrites.recurrent_gemm_outside(described)
    infers_in_waves = shape.chunk > 0 and task.mode == "infer"
    in_turn = infers_in_waves and planner.wave_plan(False, masked, shape.size).side_by_side == 1
    if in_turn or not shape.chunk:  # the batched GEMMs of a wave need their x in ascending order
        described = rewrites.in_callers_y(described)
    if not (unpadded or shape.chunk or shape.y_shift or signature.retain):  # grouped.cu runs dx beside dW
        linear = [n for n in layers if is_plain_gemm(planner.layers[n].dx, "dslots")]
        described = rewrites.dx_over_x(described, linear)
    if shape.chunk:
        described = rewrites.as_wavefront(described, shape.chunk, task.mode == "train", in_turn)
    return Schedule(described, shape, alignment, unpadded, inside, in_turn)


def roomiest(planner: Planner) -> Schedule:
    """The one whose tape is the largest."""
    described = rewrites.with_padding(_plain(planner, fullest(planner.task), False), 8)
    return Schedule(rewrites.without_copies(described), Shape(0, 0))


@cached()
def _plain(planner: Planner, signature: Signature, is_dense: bool, one_launch: bool = False) -> Pass:
    """What a persistent loop saves lies in its layer's own arrays."""
    task, as_scan = planner.task, planner.obstacle is not None and not one_launch

    def saved_row(layer: int) -> tuple[int, DType]:
        return planner.scan_tape(layer)[1] if as_scan else 0, task.wide_dtype

    return build(task, signature, is_dense, saved_row, as_scan)


class Estimates(NamedTuple):
    """For the top of a bucket. Times are µs."""

    planner: Planner
    size: int
    rows: int
    dense: bool

    @property
    def layers(self) -> list[Unpadded]:
        return [layer.unpadded for layer in self.planner.layers if layer.unpadded]

    def is_unpadded(self) -> bool:
        """Whether grouped.cu should beat cuBLAS and its padded copies. Both passes must agree on that."""
        task, layers, passes = self.planner.task, range(len(self.planner.layers)), self.planner.passes
        if len(self.layers) < len(layers):
            return False
        if any(self._tiled(n, each, task.mask) for n in layers for each in passes):
            return False
        own, library, calls = 0.0, (copying := self._copy_time()), 0
        for number, gemms in enumerate(self.layers):
            if not self.feeds_inside(number, True):
                own += self._own_time(gemms.feed)
                library += self._library_time(gemms.feed)
                calls += 1
            if gemms.dx:
                summing = self._summing_time(number, True, task.mask)
                own += min(self._own_time(gemms.dx, *gemms.dw), self._own_time(gemms.dx) + summing)
                library += self._library_time(gemms.dx)
                library += min(self._library_time(*gemms.dw), summing + planning.LAUNCH_TIME)
                calls += 1 + len(gemms.dw)
        if own <= library * (_MOST_LOSS if copying else 1):
            return True
        plans = [self.planner.plan(n, each, task.mask, self.size) for n in layers for each in passes]
        loops = [self._steps * plan.step_time for plan in plans if plan]
        own = planning.call_time(own, loops, len(passes), 0)
        return own < planning.call_time(library, loops, len(passes), calls)

    def feeds_inside(self, number: int, unpadded: bool) -> bool:
        if not unpadded and (tiled := self._tiled(number, False, self.planner.task.mask)):
            return tiled.product.inputs > 0
        return self.planner.inside_if_faster(number, self.size, self._steps, unpadded) is not None

    def sums_inside(self, number: int, unpadded: bool, masked: bool) -> bool:
        own = self.planner.layers[number].unpadded
        if not (own and own.dx) or (not unpadded and self._tiled(number, True, masked)):
            return False
        if unpadded:
            saved = self._own_time(own.dx, *own.dw) - self._own_time(own.dx)
        else:
            saved = self._library_time(*own.dw) - planning.LAUNCH_TIME
        return self._summing_time(number, unpadded, masked) < saved

    @property
    def _steps(self) -> int:
        return max(1, self.rows // self.size)

    def _tiled(self, number: int, backward: bool, masked: bool) -> TiledPlan | None:
        return self.planner.tiled_plan(number, backward, masked, self.size, self.dense)

    def _summing_time(self, number: int, unpadded: bool, masked: bool) -> float:
        planner, problem = self.planner, (number, True, masked, self.size)
        plans = planner.inside_plan(*problem, unpadded), planner.plan(*problem)
        return planning.summing_time(*plans, self._steps, planner.chains)

    def _own_time(self, *gemms: Gemm) -> float:
        problems = tuple(gemm.problem(self.planner.task, self.rows) for gemm in gemms)
        return planning.best_cut(problems, self.planner.precision, _ROOM, self.planner.gpu.limits).time

    def _library_time(self, *gemms: Gemm) -> float:
        planner = self.planner
        problems = [gemm.problem(planner.task, self.rows) for gemm in gemms]
        calls = sum(planner.task.spec.directions if gemm.c.view.buffer == "dx" else 1 for gemm in gemms)
        return planning.library_time(problems, calls, planner.precision, planner.gpu.limits)

    def _copy_time(self) -> float:
        """What cuBLAS needs for odd sizes: W, x and y padded, and in training the gradients of all three."""
        task, spec = self.planner.task, self.planner.task.spec
        hidden, trains = task.state_sizes[0], task.mode == "train"
        layer_bytes = self.planner.weights_bytes // spec.num_layers
        row_bytes = self.rows * task.dtype.itemsize
        copies = []
        for number, layer in enumerate(self.planner.layers):
            copies += [layer_bytes // 2, *[3 * layer_bytes // 2] * trains] * bool(layer.pads)
            is_top = number == spec.num_layers - 1
            is_linked = self.dense if is_top else spec.directions > 1 and not task.dropout
            copies += [row_bytes * spec.directions * hidden] * (1 + trains) * (hidden % 8 > 0 and is_linked)
        copies += [row_bytes * spec.input_size] * (1 + trains) * (spec.input_size % 8 > 0 and self.dense)
        return sum(planning.copy_time(task.members * nbytes) for nbytes in copies)
