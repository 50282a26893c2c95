"""The products over all steps at once: Wx before the time loop, and dx, dW and dR after its backward."""

import functools
from typing import NamedTuple

from cuprnn._layout import key, layout_of
from cuprnn.backends.fused import float32_product, padding
from cuprnn.backends.fused.cublas import Product, Strided
from cuprnn.backends.fused.gpu import Gpu
from cuprnn.backends.fused.script import NOWHERE, Arena, Buffer, Place, Script
from cuprnn.backends.fused.task import Task, Wanted
from cuprnn.backends.fused.variant import padded
from cuprnn.spec import Spec

# cuBLAS does not split a batched product along its inner axis, so beyond this each direction goes alone.
_LONGEST_BATCHED_SUM = 4096


class Matrices(NamedTuple):
    """Where a layer's matrices lie in the flat vector."""

    inputs: int  # the width of the layer's input
    weight_ih: int | None  # the first direction's offset; `None` with `skip_input`
    weight_hh: int
    stride: int  # from one direction to the next


@functools.lru_cache(maxsize=256)
def matrices_of(spec: Spec, layer: int) -> Matrices:
    slots = layout_of(spec).slots
    first, second = slots.get(key("weight_ih", layer, 0)), slots[key("weight_hh", layer, 0)]
    stride = second.end - (first or second).offset
    return Matrices(
        spec.layer_input_size(layer), None if first is None else first.offset, second.offset, stride
    )


def workspace_bytes(tape_bytes: int) -> int:
    """For cuBLAS, which wants more for longer sums."""
    return padded(min(max(tape_bytes // 8, 1 << 18), 32 << 20), 256)


class Products:
    """Adds one layer's products to scripts. Their factors are padded to multiples of 8 where need be.

    Args:
        script: The forward's, which gets the padding and Wx at once.
        kept: Where to put what backward needs too.
    """

    def __init__(self, script: Script, kept: Arena, gpu: Gpu, task: Task, layer: int) -> None:
        self._gpu, self._task = gpu, task
        self._variant = variant = task.variant
        self._matrices = matrices = matrices_of(task.spec, layer)
        self._directions, self._itemsize = task.spec.directions, variant.itemsize
        self._inputs, self._gate_rows = padded(matrices.inputs), variant.cell.gates * variant.pitch
        self._tape_pitch = variant.slots * variant.pitch
        tape_bytes = self._directions * task.rows * self._tape_pitch * self._itemsize
        self.tape, self._workspace_bytes = kept.take(tape_bytes), workspace_bytes(tape_bytes)
        self._x, self._w = (
            self._padded_x(script, kept, task.masked and layer == 0),
            self._padded_w(script, kept),
        )

        shape, w = (task.rows, self._gate_rows, self._inputs), self._w._replace(transposed=True)
        self._add(script, Product(variant.precision, shape, self._x, w, self._slots(0), self._directions))

    @property
    def copies_x(self) -> bool:
        return self._x.place.buffer != Buffer.X

    def add_input_gradient(self, script: Script, wanted: Wanted) -> None:
        rows, exact = self._task.rows, self._matrices.inputs
        with script.scratch.borrowing():
            wide = (
                script.scratch.take(rows * self._inputs * self._itemsize) if exact != self._inputs else None
            )
            dx, shape = Strided(wide or Place(Buffer.DX), self._inputs), (rows, self._inputs, self._gate_rows)
            for direction in range(self._directions):
                a, b = self._slots(0).nth(direction, self._itemsize), self._w.nth(direction, self._itemsize)
                self._add(
                    script,
                    Product(self._variant.precision, shape, a, b, dx, accumulate=direction > 0),
                    wanted,
                )
            if wide:
                self._copy(script, wide, (rows, self._inputs), Place(Buffer.DX), (rows, exact))

    def add_weight_gradients(self, script: Script, wanted: Wanted) -> None:
        matrices, variant = self._matrices, self._variant
        if matrices.weight_ih is not None:
            factors = self._slots(0, transposed=True), self._x
            self._add_gradient(
                script, wanted, matrices.weight_ih, variant.cell.gates, matrices.inputs, *factors
            )
        for first_gate, gates, gradient_slot, operand_slot in variant.recurrent_factors():
            factors = self._slots(gradient_slot, transposed=True), self._slots(operand_slot)
            offset = matrices.weight_hh + first_gate * variant.hidden**2
            self._add_gradient(script, wanted, offset, gates, variant.hidden, *factors)

    def _add_gradient(
        self, script: Script, wanted: Wanted, offset: int, gates: int, columns: int, a: Strided, b: Strided
    ) -> None:
        """a·b, for each direction, is the gradient of the (gates·H, columns) matrix at `offset`."""
        variant, rows, itemsize = self._variant, self._task.rows, wanted.dw_itemsize
        exact, wide = (variant.hidden, columns), (variant.pitch, padded(columns))
        target = Strided(Place(Buffer.GRADIENTS, offset * itemsize), columns, self._matrices.stride)
        shape = gates * wide[0], wide[1], rows
        whole = Product(
            variant.precision,
            shape,
            a,
            b,
            target,
            self._directions,
            wanted.scale,
            wanted.accumulate,
            itemsize == 4,
        )
        if exact == wide and (rows <= _LONGEST_BATCHED_SUM or variant.precision == "float32"):
            self._add(script, whole, wanted)
            return
        for direction in range(self._directions):
            own = target.nth(direction, itemsize)
            one = whole._replace(
                a=a.nth(direction, self._itemsize), b=b.nth(direction, self._itemsize), c=own, matrices=1
            )
            if exact == wide:
                self._add(script, one, wanted)
                continue
            with script.scratch.borrowing():
                spare = script.scratch.take(shape[0] * shape[1] * itemsize)
                self._add(script, one._replace(c=Strided(spare, wide[1]), accumulate=False), wanted)
                precision = "float32" if one.to_float32 else variant.precision
                padding.add_copy(
                    script, self._gpu, precision, spare, wide, own.place, exact, gates, wanted.accumulate
                )

    def _add(self, script: Script, product: Product, wanted: Wanted | None = None) -> None:
        aligned = self._task.aligned and (wanted is None or wanted.aligned)
        with script.scratch.borrowing():
            if not (
                aligned
                and product.precision == "float32"
                and float32_product.try_add(script, self._gpu, product)
            ):
                workspace = script.scratch.take(self._workspace_bytes)
                script.steps.append(self._gpu.product_step(product, workspace, self._workspace_bytes))

    def _copy(
        self,
        script: Script,
        source: Place,
        exact: tuple[int, int],
        target: Place,
        wide: tuple[int, int],
        count: int = 1,
    ) -> None:
        padding.add_copy(script, self._gpu, self._variant.precision, source, exact, target, wide, count)

    def _slots(self, first: int, transposed: bool = False) -> Strided:
        place = self.tape.plus(first * self._variant.pitch * self._itemsize)
        return Strided(place, self._tape_pitch, self._task.rows * self._tape_pitch, transposed)

    def _padded_x(self, script: Script, kept: Arena, masked: bool) -> Strided:
        """Masked rows become zeros, or their NaN would reach dW."""
        exact, wide = (self._task.rows, self._matrices.inputs), (self._task.rows, self._inputs)
        if exact == wide and not masked:
            return Strided(Place(Buffer.X), self._inputs)
        copy, keep = kept.take(wide[0] * wide[1] * self._itemsize), Place(Buffer.MASK) if masked else NOWHERE
        padding.add_copy(
            script, self._gpu, self._variant.precision, Place(Buffer.X), exact, copy, wide, keep=keep
        )
        return Strided(copy, self._inputs)

    def _padded_w(self, script: Script, kept: Arena) -> Strided:
        """(D, G·pitch, inputs). `skip_input` is a W of identity matrices."""
        matrices, variant, itemsize = self._matrices, self._variant, self._itemsize
        exact, wide = (variant.hidden, matrices.inputs), (variant.pitch, self._inputs)
        w = Strided(NOWHERE, self._inputs)
        if matrices.weight_ih is not None:
            w = Strided(
                Place(Buffer.WEIGHTS, matrices.weight_ih * itemsize), matrices.inputs, matrices.stride
            )
            if exact == wide:
                return w
        size = self._gate_rows * self._inputs
        copy = Strided(kept.take(self._directions * size * itemsize), self._inputs, size)
        for direction in range(self._directions):
            source, target = w.nth(direction, itemsize).place, copy.nth(direction, itemsize).place
            self._copy(script, source, exact, target, wide, variant.cell.gates)
        return copy
