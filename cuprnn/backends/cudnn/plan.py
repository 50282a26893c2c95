"""`Plan`: everything that cuDNN's three calls need for one net, algorithm and set of lengths."""

from ctypes import c_size_t

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn.backends.cudnn import library
from cuprnn.backends.cudnn.descriptors import Algorithm, Net, RnnDescriptor, RowsDescriptor, TensorDescriptor

ALIGNMENT = 16
ADD_TO_GRADIENT = 0  # the only mode that cuDNN implements

StatePair = tuple[Array | None, Array | None]
"""h and c, or their gradients. `None` is zeros when read, and not wanted when written."""


@cached(128)
def rnn_descriptor(net: Net, algorithm: Algorithm, device: int) -> tuple[RnnDescriptor, int]:
    """The descriptor for `device`, which is current, and the bytes of its weights."""
    handle, weight_bytes = library.handle(), c_size_t()
    descriptor = RnnDescriptor(net, algorithm, handle)
    library.load().cudnnGetRNNWeightSpaceSize(handle, descriptor, weight_bytes)
    return descriptor, weight_bytes.value


class Plan:
    """Its calls run on the current stream, take aligned arrays in the net's dtype, and allocate nothing.

    Args:
        lengths: Descending, none zero.

    Raises:
        CudnnError: cuDNN refuses the algorithm. It may also do so only when the plan is run.
    """

    def __init__(self, net: Net, algorithm: Algorithm, lengths: np.ndarray, train: bool) -> None:
        self.net, self.algorithm, self.train = net, algorithm, train
        self.size, self.rows = len(lengths), int(lengths.sum())
        self.h_shape, self.c_shape = net.state_shapes(self.size)
        self._cudnn = library.load()
        self._rnn, self.weight_bytes = rnn_descriptor(net, algorithm, _arrays.cupy().cuda.runtime.getDevice())
        self._x = RowsDescriptor(net.dtype, lengths, net.input_size)
        self._y = RowsDescriptor(net.dtype, lengths, net.output_size)
        self._h, self._c = (TensorDescriptor(net.dtype, shape) for shape in (self.h_shape, self.c_shape))
        work, reserve = c_size_t(), c_size_t()
        self._cudnn.cudnnGetRNNTempSpaceSizes(library.handle(), self._rnn, train, self._x, work, reserve)
        self.work_bytes, self.reserve_bytes = work.value, reserve.value if train else 0

    def empty_state(self) -> StatePair:
        empty, dtype = _arrays.cupy().empty, self.net.dtype
        return empty(self.h_shape, dtype), empty(self.c_shape, dtype) if self.net.cell == "lstm" else None

    def empty_work(self) -> Array:
        return _arrays.cupy().empty(self.work_bytes, np.uint8)

    def empty_reserve(self) -> Array | None:
        return _arrays.cupy().empty(self.reserve_bytes, np.uint8) if self.train else None

    def forward(
        self,
        weights: Array,
        x: Array,
        start: StatePair,
        y: Array,
        end: StatePair,
        work: Array,
        reserve: Array,
    ) -> None:
        """Write y, `end` and, when training, `reserve`."""
        self._cudnn.cudnnRNNForward(
            library.handle(), self._rnn, self.train, None,
            self._x, x.data.ptr, self._y, y.data.ptr,
            self._h, _address(start[0]), _address(end[0]),
            self._c, _address(start[1]), _address(end[1]),
            *self._spaces(weights, work, reserve),
        )  # fmt: skip

    def backward_data(
        self, weights: Array, start: StatePair, y: Array, dy: Array, dend: StatePair,
        dx: Array, dstart: StatePair, work: Array, reserve: Array,
    ) -> None:  # fmt: skip
        """Write dx and `dstart`. It changes `reserve`, which then serves `backward_weights` only."""
        self._cudnn.cudnnRNNBackwardData_v8(
            library.handle(), self._rnn, None,
            self._y, y.data.ptr, dy.data.ptr, self._x, dx.data.ptr,
            self._h, _address(start[0]), _address(dend[0]), _address(dstart[0]),
            self._c, _address(start[1]), _address(dend[1]), _address(dstart[1]),
            *self._spaces(weights, work, reserve),
        )  # fmt: skip

    def backward_weights(
        self, x: Array, h0: Array | None, y: Array, dweights: Array, work: Array, reserve: Array
    ) -> None:
        """Add the gradient to `dweights`."""
        self._cudnn.cudnnRNNBackwardWeights_v8(
            library.handle(), self._rnn, ADD_TO_GRADIENT, None,
            self._x, x.data.ptr, self._h, _address(h0), self._y, y.data.ptr,
            *self._spaces(dweights, work, reserve),
        )  # fmt: skip

    def _spaces(self, weights: Array, work: Array, reserve: Array | None) -> tuple[int | None, ...]:
        return (
            self.weight_bytes, weights.data.ptr, self.work_bytes, work.data.ptr,
            self.reserve_bytes, _address(reserve),
        )  # fmt: skip


class BareCall:
    """A plan with all its buffers, for timing: calling it is cuDNN's own work and nothing else."""

    def __init__(self, plan: Plan, weights: Array, x: Array, dy: Array | None) -> None:
        self._plan, self._weights, self._x, self._dy = plan, weights, x, dy
        self._work, self._reserve = plan.empty_work(), plan.empty_reserve()
        net = plan.net
        self.y, self.end = net.empty_rows(plan.rows, net.output_size), plan.empty_state()
        if plan.train:
            self.dx, self.dstart = net.empty_rows(plan.rows, net.input_size), plan.empty_state()
            self.dweights = _arrays.cupy().empty(weights.shape, weights.dtype)

    def __call__(self) -> None:
        plan, spaces, zeros = self._plan, (self._work, self._reserve), (None, None)
        plan.forward(self._weights, self._x, zeros, self.y, self.end, *spaces)
        if plan.train:
            plan.backward_data(self._weights, zeros, self.y, self._dy, zeros, self.dx, self.dstart, *spaces)
            clear(self.dweights)
            plan.backward_weights(self._x, None, self.y, self.dweights, *spaces)


def clear(array: Array) -> None:
    """Zero a contiguous array, at less cost to the host than a kernel's launch."""
    array.data.memset_async(0, array.nbytes)


def is_aligned(array: Array) -> bool:
    return bool(array.flags.c_contiguous and array.data.ptr % ALIGNMENT == 0)


def aligned(array: Array) -> Array:
    return array if is_aligned(array) else array.copy()


def _address(array: Array | None) -> int | None:
    return None if array is None else array.data.ptr
