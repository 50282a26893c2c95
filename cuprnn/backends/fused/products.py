"""The products over many steps at once: Wx before a time loop, and dx, dW and dR after its backward."""

import itertools
from collections.abc import Callable

from cuprnn.backends.fused import float32_product, padding
from cuprnn.backends.fused.cublas import Product, Strided
from cuprnn.backends.fused.gpu import Gpu
from cuprnn.backends.fused.layout import Arrays, Gradients
from cuprnn.backends.fused.parameters import matrices_of
from cuprnn.backends.fused.script import NOWHERE, Place, Script
from cuprnn.backends.fused.task import Task, Wanted
from cuprnn.backends.fused.variant import Variant, padded
from cuprnn.backends.fused.waves import Piece

# cuBLAS does not split a batched product along its inner axis, so beyond this each direction goes alone.
_LONGEST_BATCHED_SUM = 4096


def workspace_bytes(variant: Variant, tape_rows: int) -> int:
    """For cuBLAS, which wants more for longer sums."""
    tape_bytes = tape_rows * variant.slots * variant.pitch * variant.itemsize
    return padded(min(max(tape_bytes // 8, 1 << 18), 32 << 20), 256)


class Products:
    """Adds a stack's products to a script. Their factors are padded to multiples of 8 where need be."""

    def __init__(self, script: Script, gpu: Gpu, task: Task, arrays: list[Arrays], aligned: bool) -> None:
        self._script, self._gpu, self._task, self._arrays, self._aligned = script, gpu, task, arrays, aligned
        self._variant = variant = task.variant
        self._directions, self._itemsize = task.spec.directions, variant.itemsize
        self._gate_rows = variant.cell.gates * variant.pitch
        self._slot_bytes = variant.pitch * variant.itemsize

    def add_padding(self) -> None:
        """Fill the copies of x and W that the layout asks for. `skip_input` is a W of identity matrices."""
        task, variant, x = self._task, self._variant, self._arrays[0].x
        if x.place.buffer != "x":
            exact = task.rows, task.spec.input_size
            self._copy(Place("x"), exact, x.place, (task.rows, x.pitch), is_batch=True)
        for layer, arrays in enumerate(self._arrays):
            if arrays.w.place.buffer == "weights":
                continue
            inputs, weight_ih, _, stride = matrices_of(task.spec, layer)
            source = NOWHERE if weight_ih is None else Place("weights", weight_ih * self._itemsize)
            for direction in range(self._directions):
                self._copy(
                    source.plus(direction * stride * self._itemsize),
                    (variant.hidden, inputs),
                    arrays.w.nth(direction, self._itemsize).place,
                    (variant.pitch, arrays.w.pitch),
                    variant.cell.gates,
                )

    def add_input_products(self, pieces: list[Piece]) -> None:
        def product(piece: Piece) -> Product:
            x, w = self._arrays[piece.layer][:2]
            factors = Strided(x.of(piece), x.pitch), w._replace(transposed=True), self._slots(piece, 0)
            shape = piece.rows, self._gate_rows, x.pitch
            return Product(self._variant.precision, shape, *factors, self._directions)

        self._add_for_each(pieces, product)

    def add_input_gradients(self, pieces: list[Piece], gradients: list[Gradients]) -> None:
        pieces = [piece for piece in pieces if gradients[piece.layer].dx.place is not NOWHERE]
        for direction in range(self._directions):

            def product(piece: Piece, direction: int = direction) -> Product:
                dx, factors = gradients[piece.layer].dx, (self._slots(piece, 0), self._arrays[piece.layer].w)
                a, b = (factor.nth(direction, self._itemsize) for factor in factors)
                shape, c = (piece.rows, dx.pitch, self._gate_rows), Strided(dx.of(piece), dx.pitch)
                return Product(self._variant.precision, shape, a, b, c, accumulate=direction > 0)

            self._add_for_each(pieces, product)
        wide, exact = gradients[0].dx, self._task.spec.input_size
        if pieces and pieces[0].layer == 0 and wide.pitch != exact:
            target, rows = Place("dx", pieces[0].first_row * exact * self._itemsize), pieces[0].rows
            self._copy(wide.of(pieces[0]), (rows, wide.pitch), target, (rows, exact))

    def add_weight_gradients(self, layer: int, wanted: Wanted) -> None:
        variant, matrices, x = self._variant, matrices_of(self._task.spec, layer), self._arrays[layer].x
        whole = Piece(layer, 0, self._task.steps, 0, self._task.rows, True)

        def add(offset: int, gates: int, columns: int, gradient_slot: int, b: Strided) -> None:
            target = Strided(Place("dw", offset * wanted.dw_itemsize), columns, matrices.stride)
            self._add_gradient(wanted, gates, self._slots(whole, gradient_slot, True), b, target)

        if matrices.weight_ih is not None:
            add(matrices.weight_ih, variant.cell.gates, matrices.inputs, 0, Strided(x.place, x.pitch))
        for first_gate, gates, gradient_slot, operand_slot in variant.recurrent_factors():
            offset = matrices.weight_hh + first_gate * variant.hidden**2
            add(offset, gates, variant.hidden, gradient_slot, self._slots(whole, operand_slot))

    def _add_gradient(self, wanted: Wanted, gates: int, a: Strided, b: Strided, target: Strided) -> None:
        """a·b, for each direction, is the gradient of a matrix of gates·H rows."""
        variant, rows, itemsize = self._variant, self._task.rows, wanted.dw_itemsize
        exact, wide = (variant.hidden, target.pitch), (variant.pitch, padded(target.pitch))
        shape, how = (gates * wide[0], wide[1], rows), (wanted.scale, wanted.accumulate, itemsize == 4)
        whole = Product(variant.precision, shape, a, b, target, self._directions, *how)
        if exact == wide and (rows <= _LONGEST_BATCHED_SUM or variant.precision == "float32"):
            self._add(whole, rows)
            return
        for direction in range(self._directions):
            own = target.nth(direction, itemsize)
            one = whole._replace(
                a=a.nth(direction, self._itemsize), b=b.nth(direction, self._itemsize), c=own, matrices=1
            )
            if exact == wide:
                self._add(one, rows)
                continue
            with self._script.scratch.borrowing():
                spare = self._script.scratch.take(shape[0] * shape[1] * itemsize)
                self._add(one._replace(c=Strided(spare, wide[1]), accumulate=False), rows)
                precision = "float32" if one.to_float32 else variant.precision
                padding.add_copy(
                    self._script,
                    self._gpu,
                    precision,
                    spare,
                    wide,
                    own.place,
                    exact,
                    gates,
                    wanted.accumulate,
                )

    def _add_for_each(self, pieces: list[Piece], product_of: Callable[[Piece], Product]) -> None:
        """Equal pieces of the layers above the first are evenly spaced, so they share a batched product."""
        for _, alike in itertools.groupby(pieces, lambda piece: (piece.layer > 0, piece.rows)):
            first, *others = alike
            product = product_of(first)
            if others:
                a, b, c = (
                    own._replace(stride=(following.place.offset - own.place.offset) // self._itemsize)
                    for own, following in zip(product[2:5], product_of(others[0])[2:5], strict=True)
                )
                product = product._replace(a=a, b=b, c=c, matrices=1 + len(others))
            self._add(product, first.rows)

    def _add(self, product: Product, rows: int) -> None:
        script, gpu = self._script, self._gpu
        with script.scratch.borrowing():
            if (
                self._aligned
                and product.precision == "float32"
                and float32_product.try_add(script, gpu, product)
            ):
                return
            nbytes = workspace_bytes(self._variant, self._directions * rows)
            script.steps.append(gpu.product_step(product, script.scratch.take(nbytes), nbytes))

    def _copy(
        self,
        source: Place,
        source_shape: tuple[int, int],
        target: Place,
        target_shape: tuple[int, int],
        count: int = 1,
        is_batch: bool = False,
    ) -> None:
        padding.add_copy(
            self._script,
            self._gpu,
            self._variant.precision,
            source,
            source_shape,
            target,
            target_shape,
            count,
            is_batch=is_batch,
        )

    def _slots(self, piece: Piece, first: int, transposed: bool = False) -> Strided:
        tape = self._arrays[piece.layer].tape
        place = tape.of(piece).plus(first * self._slot_bytes)
        return Strided(place, tape.pitch, self._task.rows * tape.pitch, transposed)
