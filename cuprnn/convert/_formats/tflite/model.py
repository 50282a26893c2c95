"""A model's FlatBuffer: its operators, and the tensors that have values."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tflite

from cuprnn.convert._formats.graphs.terms import Constant
from cuprnn.convert._formats.quantisation import dequantised
from cuprnn.convert._guards import Budget, Damaged, Expansion, array_from, check_span

_MAX_ITEMS = 1_000_000
_DTYPES = {0: "<f4", 1: "<f2", 2: "<i4", 3: "u1", 4: "<i8", 6: "?", 7: "<i2", 9: "i1", 10: "<f8"}


class Operator(NamedTuple):
    """`inputs` and `outputs` index the subgraph's tensors. An input that is left out is -1."""

    kind: str
    inputs: list[int]
    outputs: list[int]
    options: Any

    def option(self, name: str) -> Any:
        """0 where the file leaves the options out, or their kind has no such one."""
        return getattr(self.options, name, int)()


class Tensor(NamedTuple):
    name: str
    is_float: bool
    constant: Constant | None
    shape: Sequence[int] = ()


class Model:
    def __init__(self, data: bytes) -> None:
        self._data, self._root = data, tflite.Model.GetRootAs(data)
        self._budget, self._expansion = Budget(_MAX_ITEMS), Expansion(len(data))
        self._unclaimed: dict[int, tuple[str, Constant]] = {}
        self._claimed: set[int] = set()
        kinds, self._options = (
            {number: name for name, number in vars(names).items() if not name.startswith("_")}
            for names in (tflite.BuiltinOperator, tflite.BuiltinOptions)
        )
        self._kinds = [
            (code.CustomCode() or b"").decode() or kinds.get(code.BuiltinCode(), "")
            for code in self._each(self._root, "OperatorCodes")
        ]
        self.subgraphs = list(self._each(self._root, "Subgraphs"))
        for buffer in self._each(self._root, "Buffers"):  # so that a truncated file never passes for whole
            self._bytes(buffer)

    def ends(self, subgraph: tflite.SubGraph | tflite.Operator) -> tuple[list[int], list[int]]:
        """The indices of its inputs and of its outputs."""
        return list(self._each(subgraph, "Inputs")), list(self._each(subgraph, "Outputs"))

    def operators(self, subgraph: tflite.SubGraph) -> Iterator[Operator]:
        for operator in self._each(subgraph, "Operators"):
            options, table = None, operator.BuiltinOptions()
            if table is not None and operator.BuiltinOptionsType() in self._options:
                options = getattr(tflite, self._options[operator.BuiltinOptionsType()])()
                options.Init(table.Bytes, table.Pos)
            yield Operator(self._kinds[operator.OpcodeIndex()], *self.ends(operator), options)

    def tensors(self, subgraph: tflite.SubGraph) -> list[Tensor]:
        return [self._tensor(tensor) for tensor in self._each(subgraph, "Tensors")]

    def unclaimed(self) -> dict[str, Callable[[], np.ndarray]]:
        """The weights that no recurrent layer took. Shapes and indices are left out."""
        arrays: dict[str, Callable[[], np.ndarray]] = {}
        for buffer, (name, constant) in self._unclaimed.items():
            if buffer not in self._claimed:
                arrays[f"{name}#{buffer}" if name in arrays else name] = constant.read
        return arrays

    def _each(self, table: object, field: str) -> Iterator[Any]:
        count = getattr(table, f"{field}Length")()
        check_span(0, 4 * count, len(self._data), f"its list of {field.lower()}")
        self._budget.spend(count)
        return map(getattr(table, field), range(count))

    def _bytes(self, buffer: tflite.Buffer) -> bytes | memoryview | np.ndarray:
        if buffer.Offset() > 1:  # past 2 GiB, values follow the FlatBuffer
            check_span(buffer.Offset(), buffer.Size(), len(self._data), "a buffer")
            return memoryview(self._data)[buffer.Offset() :][: buffer.Size()]
        return buffer.DataAsNumpy() if buffer.DataLength() else b""

    def _tensor(self, tensor: tflite.Tensor) -> Tensor:
        name = (tensor.Name() or b"")[:1000].decode(errors="replace").partition(";")[0]
        number = tensor.Buffer()
        if number >= self._root.BuffersLength():
            raise Damaged(f"tensor {name!r} refers to a buffer that is missing")
        data, dtype = self._bytes(self._root.Buffers(number)), _DTYPES.get(tensor.Type(), "")
        if not len(data) or not dtype or tensor.Sparsity():
            field = "ShapeSignature" if tensor.ShapeSignatureLength() else "Shape"
            return Tensor(name, "f" in dtype, None, [max(size, 0) for size in self._each(tensor, field)])
        stored = array_from(data, dtype, list(self._each(tensor, "Shape")), f"tensor {name!r}")
        scales = tensor.Quantization()
        is_quantised = "f" not in dtype and scales is not None and scales.ScaleLength() > 0
        read = functools.partial(self._values, stored, scales if is_quantised else None)
        constant = Constant(read, functools.partial(self._claimed.add, number), is_quantised)
        if is_quantised or "f" in dtype:
            self._unclaimed.setdefault(number, (name, constant))
        return Tensor(name, "f" in dtype, constant)

    def _values(self, stored: np.ndarray, scales: tflite.QuantizationParameters | None) -> np.ndarray:
        """Narrow weights are widened to float32, as the interpreter does."""
        self._expansion.spend(4 * stored.size, "its tensors")
        if scales is None:
            return stored.astype("float32") if stored.dtype == "float16" else stored
        shape = [-1 if axis == scales.QuantizedDimension() else 1 for axis in range(stored.ndim)]
        zero = scales.ZeroPointAsNumpy().reshape(shape) if scales.ZeroPointLength() else 0
        return dequantised(stored, scales.ScaleAsNumpy().reshape(shape), zero)
