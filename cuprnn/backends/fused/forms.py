"""A call's `Form`, settled for its sizes: which GEMMs need no copies, and which move into the time loop."""

from typing import NamedTuple

from cuprnn.backends.fused import grouped
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.direct import Direct, Gemm
from cuprnn.backends.fused.layout import Form
from cuprnn.backends.fused.plan import TiledPlan, padded
from cuprnn.backends.fused.program import Program

_ROOM = 4 << 20  # for split-K
# Without copies a pass needs less memory, which is worth a little time.
_MOST_LOSS = 1.1


def settled(program: Program, form: Form, size: int, rows: int, dense: bool, is_aligned: bool) -> Form:
    """`form` has only the copies that the caller's arrays call for. `rows` is the top of their bucket."""
    task, spec, estimates = program.task, program.task.spec, Estimates(program, padded(size), rows, dense)
    direct = estimates.is_direct()
    pads_x = spec.input_size % 8 > 0 and not direct
    y_width = spec.directions * (task.state_sizes[0] if direct else padded(task.state_sizes[0]))
    form = form._replace(
        direct=direct,
        one_step=form.one_step and direct and all(each.product for each in estimates.directs),
        # Masked rows become zeros in a copy, or their NaN would reach dW.
        gathers_x=form.gathers_x or task.mask or pads_x,
        copies_y=form.copies_y or (form.has_y and spec.output_size != y_width),
        copies_dx=None if form.copies_dx is None else form.copies_dx or pads_x,
    )
    # A loop needs an aligned x. Inference has copied one that is not, so its memory does not depend on that.
    if form.wavefront or form.one_step or not (is_aligned or task.mode == "infer"):
        return form
    layers, masked = range(spec.num_layers), task.mask or form.truncates
    if not form.backward:
        return form._replace(inside=tuple(n for n in layers if estimates.feeds_inside(n, direct)))
    summing = (n for n in layers if form.dw_itemsize and estimates.sums_inside(n, direct, masked))
    return form._replace(inside=tuple(summing))


class Estimates(NamedTuple):
    """For the top of a bucket. Times are µs."""

    program: Program
    size: int
    rows: int
    dense: bool

    @property
    def directs(self) -> list[Direct]:
        return [layer.direct for layer in self.program.layers if layer.direct]

    def is_direct(self) -> bool:
        """Whether grouped.cu should beat cuBLAS and its padded copies. Both passes must agree on that."""
        task, layers = self.program.task, range(len(self.program.layers))
        passes = (False, True)[: 1 + (task.mode == "train")]
        if len(self.directs) < len(layers) or any(
            self._tiled(n, each, task.mask) for n in layers for each in passes
        ):
            return False
        own, library = 0.0, (copying := self._copy_time())
        for number, direct in enumerate(self.directs):
            if not self.feeds_inside(number, True):
                own += self._own_time(direct.feed)
                library += self._library_time(direct.feed)
            if direct.dx:
                summing = self._summing_time(number, True, task.mask)
                own += min(self._own_time(direct.dx, *direct.dw), self._own_time(direct.dx) + summing)
                library += self._library_time(direct.dx)
                library += min(self._library_time(*direct.dw), summing + planning.LAUNCH_TIME)
        return own <= library * (_MOST_LOSS if copying else 1)

    def feeds_inside(self, number: int, direct: bool) -> bool:
        tiled = None if direct else self._tiled(number, False, self.program.task.mask)
        return bool(
            tiled.product.inputs if tiled else self.program.fed_plan(number, self.size, self._steps, direct)
        )

    def sums_inside(self, number: int, direct: bool, masked: bool) -> bool:
        own = self.program.layers[number].direct
        if not (own and own.dx) or (not direct and self._tiled(number, True, masked)):
            return False
        if direct:
            saved = self._own_time(own.dx, *own.dw) - self._own_time(own.dx)
        else:
            saved = self._library_time(*own.dw) - planning.LAUNCH_TIME
        return self._summing_time(number, direct, masked) < saved

    @property
    def _steps(self) -> int:
        return max(1, self.rows // self.size)

    def _tiled(self, number: int, backward: bool, masked: bool) -> TiledPlan | None:
        return self.program.tiled_plan(number, backward, masked, self.size, self.dense)

    def _summing_time(self, number: int, direct: bool, masked: bool) -> float:
        program, problem = self.program, (number, True, masked, self.size)
        plans = program.inside_plan(*problem, direct), program.plan(*problem)
        return planning.summing_time(*plans, self._steps, program.strands)

    def _own_time(self, *gemms: Gemm) -> float:
        problems = tuple(grouped.problem_of(self.program, gemm, self.rows) for gemm in gemms)
        return planning.best_cut(problems, self.program.precision, _ROOM, self.program.gpu.limits).time

    def _library_time(self, *gemms: Gemm) -> float:
        program = self.program
        problems = [grouped.problem_of(program, gemm, self.rows) for gemm in gemms]
        calls = sum(program.task.spec.directions if gemm.c.view.buffer == "dx" else 1 for gemm in gemms)
        return planning.library_time(problems, calls, program.precision, program.gpu.limits)

    def _copy_time(self) -> float:
        """What cuBLAS needs for odd sizes: W, x and y padded, and in training the gradients of all three."""
        task, spec = self.program.task, self.program.task.spec
        hidden, trains = task.state_sizes[0], task.mode == "train"
        layer_bytes, row_bytes = (
            self.program.weights_bytes // spec.num_layers,
            self.rows * task.dtype.itemsize,
        )
        copies = []
        for number, layer in enumerate(self.program.layers):
            copies += [layer_bytes // 2, *[3 * layer_bytes // 2] * trains] * bool(layer.pads)
            is_linked = (
                self.dense if number == spec.num_layers - 1 else spec.directions > 1 and not task.dropout
            )
            copies += [row_bytes * spec.directions * hidden] * (1 + trains) * (hidden % 8 > 0 and is_linked)
        copies += [row_bytes * spec.input_size] * (1 + trains) * (spec.input_size % 8 > 0 and self.dense)
        return sum(planning.copy_time(task.members * nbytes) for nbytes in copies)
