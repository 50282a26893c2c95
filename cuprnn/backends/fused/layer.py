"""One layer's scripts, forward and backward: the products over all steps around a time loop."""

from cuprnn.backends.fused import padding
from cuprnn.backends.fused.gpu import Gpu
from cuprnn.backends.fused.products import Products
from cuprnn.backends.fused.recurrence import Arrays, add_time_loop, plan_of
from cuprnn.backends.fused.script import NOWHERE, Arena, Buffer, Place, Script
from cuprnn.backends.fused.task import Task, Wanted


class Layer:
    """Layer `number` of a task.

    Attributes:
        forward: Its script.
        kept_bytes: The size of `Buffer.KEPT`. Inference has none.
        arrays: Where the forward leaves its rows.
    """

    def __init__(self, gpu: Gpu, task: Task, number: int) -> None:
        self._gpu, self._task, self._number = gpu, task, number
        self.variant = variant = task.variant
        self.forward = script = Script()
        kept = script.scratch if task.mode == "infer" else Arena(Buffer.KEPT)
        self.products = Products(script, kept, gpu, task, number)

        rows = task.rows * task.spec.directions
        self._exact, self._wide = (rows, variant.hidden), (rows, variant.pitch)
        self._y_bytes = rows * variant.pitch * variant.itemsize
        self.arrays = Arrays(
            Place(Buffer.Y) if self._exact == self._wide else script.scratch.take(self._y_bytes),
            self.products.tape,
            kept.take(rows * 6 * 4) if variant.layer_norm and task.mode == "train" else NOWHERE,
            kept.take(rows * variant.pitch * 4) if variant.cell.has_c and task.mode == "trace" else NOWHERE,
        )
        self.kept_bytes = 0 if kept is script.scratch else kept.nbytes
        plan = plan_of(gpu, variant, task.sequences, task.spec.directions)
        assert plan is not None
        add_time_loop(script, gpu, task, plan, number, self.arrays)
        if self._exact != self._wide:
            padding.add_copy(
                script, gpu, variant.precision, self.arrays.y, self._wide, Place(Buffer.Y), self._exact
            )

    def backward(self, wanted: Wanted) -> Script:
        gpu, task, script = self._gpu, self._task, Script()
        variant = self.variant._replace(mode="backward", mask=wanted.masked)
        plan = plan_of(gpu, variant, task.sequences, task.spec.directions)
        assert plan is not None
        with script.scratch.borrowing():
            dy = Place(Buffer.Y)
            if wanted.has_dy and not (wanted.aligned and self._exact == self._wide):
                dy = script.scratch.take(self._y_bytes)
                padding.add_copy(script, gpu, variant.precision, Place(Buffer.Y), self._exact, dy, self._wide)
            add_time_loop(script, gpu, task, plan, self._number, self.arrays._replace(y=dy), wanted)
        if wanted.dw_itemsize:
            self.products.add_weight_gradients(script, wanted)
        if wanted.need_x or self._number:
            self.products.add_input_gradient(script, wanted)
        return script
