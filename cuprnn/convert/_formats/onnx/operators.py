"""The operators that exporters put between a stored array and a recurrent node, on NumPy arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuprnn.convert._formats.onnx.tensor import Attributes, dtype_for
from cuprnn.convert._formats.quantisation import dequantised
from cuprnn.convert._guards import Damaged, Expansion


class Call(NamedTuple):
    """A node's inputs and attributes, and which of its outputs is wanted."""

    inputs: Sequence[Any]
    attributes: Attributes
    output: int
    outputs: int

    @property
    def x(self) -> np.ndarray:
        array: np.ndarray = self.inputs[0]
        return array

    def optional(self, position: int) -> np.ndarray | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def integers(self, position: int, attribute: str = "") -> list[int]:
        """Newer operator sets take as an input what older ones take as an attribute."""
        given = self.optional(position)
        return list(self.attributes.get(attribute, [])) if given is None else given.reshape(-1).tolist()

    def axis(self, default: int = 0) -> int:
        return int(self.attributes.get("axis", default))


def evaluate(operator: str, call: Call, expansion: Expansion) -> np.ndarray:
    """The operator's result. Its size is spent before it is made."""
    count = _SIZES[operator](call) if operator in _SIZES else call.x.size
    itemsize = max(array.itemsize for array in call.inputs if array is not None)
    expansion.spend(max(count, 0) * itemsize, "its constants")
    with np.errstate(all="ignore"):
        return np.asarray(OPERATORS[operator](call))


def _slice(call: Call) -> np.ndarray:
    starts, ends = call.integers(1, "starts"), call.integers(2, "ends")
    axes, steps = call.integers(3, "axes") or range(len(starts)), call.integers(4) or [1] * len(starts)
    index = [slice(None)] * call.x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(start, end, step)
    return call.x[tuple(index)]


def _split(call: Call) -> np.ndarray:
    length = call.x.shape[call.axis()]
    sizes = call.integers(1, "split") or [-(-length // call.outputs)] * call.outputs
    start = sum(sizes[: call.output])
    return np.split(call.x, [start, start + sizes[call.output]], call.axis())[1]


def _reshape(call: Call) -> np.ndarray:
    keeps = not call.attributes.get("allowzero")
    shape = call.integers(1, "shape")
    return call.x.reshape([call.x.shape[axis] if keeps and n == 0 else n for axis, n in enumerate(shape)])


def _cast(call: Call) -> np.ndarray:
    if (dtype := dtype_for(call.attributes["to"])) is None:
        raise Damaged(f"weights are cast to ONNX's data type {call.attributes['to']}, which is not read")
    return call.x.astype(dtype)


def _divide(call: Call) -> np.ndarray:
    return (call.x / call.inputs[1]).astype(call.x.dtype)  # integers round towards zero


def _dequantise(call: Call) -> np.ndarray:
    def spread(array: np.ndarray) -> np.ndarray:
        axis = call.axis(1) % max(call.x.ndim, 1)
        if array.size == 1:
            return array.reshape(())
        if block := call.attributes.get("block_size"):
            return array.take(np.arange(call.x.shape[axis]) // block, axis).reshape(call.x.shape)
        return array.reshape([n if index == axis else 1 for index, n in enumerate(call.x.shape)])

    scale, zero = call.inputs[1], call.optional(2)
    return dequantised(call.x, spread(scale), 0 if zero is None else spread(zero)).astype(scale.dtype)


def _norm(call: Call) -> np.ndarray:
    axes = tuple(call.integers(1, "axes")) or None
    return np.sqrt(np.square(call.x).sum(axes, keepdims=bool(call.attributes.get("keepdims", 1))))


def _expanded_shape(call: Call) -> tuple[int, ...]:
    return np.broadcast_shapes(call.x.shape, tuple(call.integers(1)))


def _broadcast_size(call: Call) -> int:
    return math.prod(np.broadcast_shapes(*(array.shape for array in call.inputs)))


OPERATORS: dict[str, Callable[[Call], np.ndarray]] = {
    "Identity": lambda call: call.x,
    "Slice": _slice,
    "Split": _split,
    "Gather": lambda call: call.x.take(call.inputs[1], call.axis()),
    "Concat": lambda call: np.concatenate(call.inputs, call.axis()),
    "Reshape": _reshape,
    "Flatten": lambda call: call.x.reshape(math.prod(call.x.shape[: call.axis(1)]), -1),
    "Squeeze": lambda call: call.x.squeeze(tuple(call.integers(1, "axes")) or None),
    "Unsqueeze": lambda call: np.expand_dims(call.x, tuple(call.integers(1, "axes"))),
    "Transpose": lambda call: call.x.transpose(call.attributes.get("perm")),
    "Expand": lambda call: np.broadcast_to(call.x, _expanded_shape(call)),
    "Tile": lambda call: np.tile(call.x, call.integers(1)),
    "Shape": lambda call: np.array(
        call.x.shape[call.attributes.get("start") : call.attributes.get("end")], np.int64
    ),
    "ConstantOfShape": lambda call: np.full(call.integers(0), call.attributes["value"]),
    "Cast": _cast,
    "CastLike": lambda call: call.x.astype(call.inputs[1].dtype),
    "DequantizeLinear": _dequantise,
    "Add": lambda call: call.x + call.inputs[1],
    "Sub": lambda call: call.x - call.inputs[1],
    "Mul": lambda call: call.x * call.inputs[1],
    "Div": _divide,
    "Neg": lambda call: -call.x,
    "ReduceL2": _norm,
}
_VIEWS = ("Identity", "Slice", "Split", "Squeeze", "Unsqueeze", "Transpose", "Shape")
_SIZES: dict[str, Callable[[Call], int]] = {  # where the result can be larger than the first input
    "Gather": lambda call: call.x.size // max(call.x.shape[call.axis()], 1) * call.inputs[1].size,
    "Concat": lambda call: sum(array.size for array in call.inputs),
    "Expand": lambda call: math.prod(_expanded_shape(call)),
    "Tile": lambda call: call.x.size * math.prod(max(abs(n), 1) for n in call.integers(1)),
    "ConstantOfShape": lambda call: math.prod(call.integers(0)),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _broadcast_size),
    **dict.fromkeys(_VIEWS, lambda call: 0),
}
