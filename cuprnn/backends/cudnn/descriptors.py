"""cuDNN's descriptors, which free themselves. Making one needs the library but no GPU."""

import enum
import weakref
from ctypes import c_int, c_void_p
from typing import NamedTuple

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn.backends.cudnn import library
from cuprnn.spec import GATE_LETTERS

MAX_STEPS = 65_535
MAX_ELEMENTS = 2**31 - 1  # cuDNN's sizes and strides are 32-bit

CELLS = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 9}
DEFAULT_MATH, TENSOR_OP_MATH, FMA_MATH = 0, 1, 3
DOUBLE_BIAS, LINEAR_INPUT, SEQ_MAJOR_PACKED, PADDED_IO_DISABLED = 2, 0, 1, 0


class Algorithm(enum.IntEnum):
    STANDARD = 0
    PERSIST_STATIC = 1
    PERSIST_STATIC_SMALL_H = 3


class Net(NamedTuple):
    """A stack as cuDNN runs it.

    It always has both biases, since the persistent algorithms take nothing else, and an input matrix.
    """

    cell: str
    input_size: int
    hidden_size: int
    state_size: int
    layers: int
    directions: int
    dtype: DType
    tf32: bool

    @property
    def gates(self) -> int:
        return len(GATE_LETTERS[self.cell])

    @property
    def output_size(self) -> int:
        return self.directions * self.state_size

    def state_shapes(self, size: int) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """Those of h and c for `size` sequences."""
        depth = self.layers * self.directions
        return (depth, size, self.state_size), (depth, size, self.hidden_size)

    def empty_rows(self, rows: int, width: int) -> Array:
        return _arrays.cupy().empty((rows, width), self.dtype)

    def most_steps(self, size: int) -> int:
        """How many steps of `size` sequences one call can take."""
        widest = max(self.input_size, self.directions * self.gates * self.hidden_size)
        return min(MAX_STEPS, MAX_ELEMENTS // (size * widest))


class Descriptor:
    """Owns one descriptor. It can be passed to a call as it is."""

    def __init__(self, kind: str) -> None:
        cudnn = library.load()
        self._as_parameter_ = c_void_p()
        getattr(cudnn, f"cudnnCreate{kind}Descriptor")(self._as_parameter_)
        self.free = weakref.finalize(
            self, getattr(cudnn, f"cudnnDestroy{kind}Descriptor"), self._as_parameter_
        )
        self.free.atexit = False  # another thread may still be using it


class RnnDescriptor(Descriptor):
    def __init__(self, net: Net, algorithm: Algorithm, handle: int | None = None) -> None:
        super().__init__("RNN")
        cudnn, half = library.load(), net.dtype.itemsize == 2
        self._no_dropout = Descriptor("Dropout")  # cuDNN keeps a pointer to it
        if handle is not None:
            cudnn.cudnnSetDropoutDescriptor(self._no_dropout, handle, 0.0, None, 0, 0)
        exact_float32 = net.dtype == np.float32 and not net.tf32  # DEFAULT_MATH allows TF32
        cudnn.cudnnSetRNNDescriptor_v8(
            self,
            algorithm,
            CELLS[net.cell],
            DOUBLE_BIAS,
            net.directions - 1,
            LINEAR_INPUT,
            DATA_TYPES[net.dtype.name],
            DATA_TYPES["float32" if half else net.dtype.name],
            TENSOR_OP_MATH if half else FMA_MATH if exact_float32 else DEFAULT_MATH,
            net.input_size,
            net.hidden_size,
            net.state_size,  # H means no projection; the 0 that the header names is refused
            net.layers,
            self._no_dropout,
            PADDED_IO_DISABLED,
        )


class RowsDescriptor(Descriptor):
    """Packed rows of sequences whose lengths descend and are not zero."""

    def __init__(self, dtype: DType, lengths: np.ndarray, width: int) -> None:
        super().__init__("RNNData")
        lengths = np.ascontiguousarray(lengths, np.int32)
        sizes = int(lengths[0]), len(lengths), width
        library.load().cudnnSetRNNDataDescriptor(
            self, DATA_TYPES[dtype.name], SEQ_MAJOR_PACKED, *sizes, lengths.ctypes.data, None
        )


class TensorDescriptor(Descriptor):
    """A contiguous array of three axes. Without a shape, it is for cuDNN to fill in."""

    def __init__(self, dtype: DType, shape: tuple[int, int, int] | None = None) -> None:
        super().__init__("Tensor")
        if shape is not None:
            strides = (c_int * 3)(shape[1] * shape[2], shape[2], 1)
            library.load().cudnnSetTensorNdDescriptor(
                self, DATA_TYPES[dtype.name], 3, (c_int * 3)(*shape), strides
            )

    def shape(self) -> tuple[int, ...]:
        rank, shape, strides = c_int(), (c_int * 8)(), (c_int * 8)()
        library.load().cudnnGetTensorNdDescriptor(self, len(shape), c_int(), rank, shape, strides)
        return tuple(shape[: rank.value])
