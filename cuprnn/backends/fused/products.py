"""The products over all steps at once: Wx before the time loop, and dx, dW and dR after its backward."""

import functools
from typing import NamedTuple

from cuprnn._arrays import Array
from cuprnn._layout import key, layout_of
from cuprnn.backends.fused import float32_product, padding
from cuprnn.backends.fused.cublas import Blas, Product, Strided
from cuprnn.backends.fused.gpu import Gpu
from cuprnn.backends.fused.variant import Variant, padded
from cuprnn.backends.problem import Request
from cuprnn.spec import Spec
from cuprnn.weights import Weights

# A batched product is not split along its inner axis, so beyond this each direction goes alone.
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
    return Matrices(spec.layer_input_size(layer), first and first.offset, second.offset, stride)


class Products:
    """One layer's products. `x` and the tape's blocks are padded to multiples of 8, and so is W if need be."""

    def __init__(self, gpu: Gpu, variant: Variant, w: Weights, layer: int, x: Array) -> None:
        self.gpu, self.variant, self.w = gpu, variant, w
        self.matrices = matrices = matrices_of(w.spec, layer)
        self.directions, self.precision = w.spec.directions, variant.precision
        self.rows, self.inputs, self.pitch = len(x), padded(matrices.inputs), variant.pitch
        self.gate_rows, self.tape_pitch = variant.cell.gates * self.pitch, variant.slots * self.pitch
        self.x = padding.with_width(gpu, x, 1, self.inputs)
        self._w_copy = None
        if matrices.weight_ih is None or (self.pitch, self.inputs) != (variant.hidden, matrices.inputs):
            self._w_copy = self._copy_of_w()
            self._w_at, self._w_stride = gpu.address(self._w_copy), self.gate_rows * self.inputs
        else:
            self._w_at, self._w_stride = gpu.address(w.flat) + matrices.weight_ih * variant.itemsize, matrices.stride

    @property
    def nbytes(self) -> int:
        return int(self.x.nbytes + (0 if self._w_copy is None else self._w_copy.nbytes))

    def fill_tape(self, blas: Blas, tape: int) -> None:
        """Write Wx to the tape's first slots."""
        x, w = Strided(self.gpu.address(self.x), self.inputs), Strided(self._w_at, self.inputs, self._w_stride, True)
        shape = self.rows, self.gate_rows, self.inputs
        self._multiply(blas, Product(self.precision, shape, x, w, self._slots(tape, 0), self.directions))

    def input_gradient(self, blas: Blas, tape: int) -> Array:
        dx = self.gpu.xp.empty((self.rows, self.inputs), self.w.dtype)
        target, shape = Strided(self.gpu.address(dx), self.inputs), (self.rows, self.inputs, self.gate_rows)
        slots, w = self._slots(tape, 0), Strided(self._w_at, self.inputs, self._w_stride)
        for direction in range(self.directions):
            a, b = _nth(slots, direction, self.variant.itemsize), _nth(w, direction, self.variant.itemsize)
            self._multiply(blas, Product(self.precision, shape, a, b, target, accumulate=direction > 0))
        return padding.with_width(self.gpu, dx, 1, self.matrices.inputs)

    def store_weight_gradients(self, blas: Blas, tape: int, request: Request) -> None:
        matrices, hidden = self.matrices, self.variant.hidden
        if matrices.weight_ih is not None:
            factors = self._slots(tape, 0, True), Strided(self.gpu.address(self.x), self.inputs)
            self._store_gradient(blas, request, matrices.weight_ih, self.variant.cell.gates, matrices.inputs, *factors)
        for first_gate, gates, gradient_slot, operand_slot in self.variant.recurrent_factors():
            factors = self._slots(tape, gradient_slot, True), self._slots(tape, operand_slot)
            self._store_gradient(blas, request, matrices.weight_hh + first_gate * hidden**2, gates, hidden, *factors)

    def _multiply(self, blas: Blas, product: Product) -> None:
        if self.precision != "float32" or not float32_product.try_multiply(self.gpu, product, blas.stream):
            blas.multiply(product)

    def _slots(self, tape: int, first: int, transposed: bool = False) -> Strided:
        address = tape + first * self.pitch * self.variant.itemsize
        return Strided(address, self.tape_pitch, self.rows * self.tape_pitch, transposed)

    def _store_gradient(
        self, blas: Blas, request: Request, offset: int, gates: int, columns: int, a: Strided, b: Strided
    ) -> None:
        """a·b, for each direction, is the gradient of the (gates·H, columns) matrix at `offset`."""
        assert request.dw is not None
        gpu, dw, itemsize = self.gpu, request.dw.flat, self.variant.itemsize
        exact, wide = (self.variant.hidden, columns), (self.pitch, padded(columns))
        target = Strided(gpu.address(dw) + offset * dw.itemsize, columns, self.matrices.stride)
        shape, to_float32 = (gates * wide[0], wide[1], self.rows), dw.itemsize == 4
        if exact == wide and (self.directions == 1 or self.rows <= _LONGEST_BATCHED_SUM):
            self._multiply(blas, Product(self.precision, shape, a, b, target, self.directions, request.scale, request.accumulate, to_float32))
            return
        spare = None if exact == wide else gpu.xp.empty(shape[:2], dw.dtype)
        for direction in range(self.directions):
            own_a, own_b = _nth(a, direction, itemsize), _nth(b, direction, itemsize)
            own = _nth(target, direction, dw.itemsize)
            c, accumulate = (own, request.accumulate) if spare is None else (Strided(gpu.address(spare), wide[1]), False)
            self._multiply(blas, Product(self.precision, shape, own_a, own_b, c, 1, request.scale, accumulate, to_float32))
            if spare is not None:
                padding.repitch(gpu, dw.dtype, c.address, wide, own.address, exact, gates, request.accumulate)

    def _copy_of_w(self) -> Array:
        """(D, G, pitch, inputs). `skip_input` is a W of identity matrices."""
        gpu, matrices, gates = self.gpu, self.matrices, self.variant.cell.gates
        copy = gpu.xp.empty((self.directions, gates, self.pitch, self.inputs), self.w.dtype)
        if matrices.weight_ih is None:
            copy[...] = gpu.xp.eye(self.pitch, dtype="float32").astype(copy.dtype)
            return copy
        exact, wide = (self.variant.hidden, matrices.inputs), (self.pitch, self.inputs)
        for direction in range(self.directions):
            source = gpu.address(self.w.flat) + (matrices.weight_ih + direction * matrices.stride) * copy.itemsize
            target = gpu.address(copy) + direction * copy.nbytes // self.directions
            padding.repitch(gpu, copy.dtype, source, exact, target, wide, gates)
        return copy


def _nth(matrices: Strided, index: int, itemsize: int) -> Strided:
    return matrices._replace(address=matrices.address + index * matrices.stride * itemsize) if index else matrices
