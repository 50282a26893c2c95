"""`Builder`: an ONNX graph under construction."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, TypeProto, helper, numpy_helper

Shape = Sequence[int | str | None]


class Builder:
    """Values go by their names. Those that need none are numbered, through all graphs of a model.

    Args:
        outer: The graph that this one is the body of a node in.
    """

    def __init__(self, outer: "Builder | None" = None) -> None:
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count()
        self.proto = GraphProto(name=self.fresh("graph"))

    def fresh(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def node(self, operator: str, inputs: list[str], outputs: list[str], name: str = "", **rest: Any) -> None:
        self.proto.node.append(helper.make_node(operator, inputs, outputs, name, **rest))

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = self.fresh(operator)
        self.node(operator, list(inputs), [output], **attributes)
        return output

    def constant(self, array: np.ndarray, name: str = "") -> str:
        """With a name it is an initializer."""
        if not name:
            return self.add("Constant", value=numpy_helper.from_array(array))
        self.proto.initializer.append(numpy_helper.from_array(array, name))
        return name

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def scalar(self, value: float, dtype: np.dtype | str = "int64") -> str:
        return self.constant(np.array(value, dtype))

    def cast(self, value: str, dtype: np.dtype | str) -> str:
        return self.add("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def cut(self, value: str, start: int, stop: int, axis: int = 0) -> str:
        return self.add("Slice", value, *map(self.integers, (start, stop, axis)))

    def unsqueezed(self, value: str, *axes: int) -> str:
        return self.add("Unsqueeze", value, self.integers(*axes))

    def arranged(self, value: str, axes: str, wanted: str) -> str:
        """Each axis has a letter."""
        return value if axes == wanted else self.add("Transpose", value, perm=list(map(axes.index, wanted)))

    def input(self, name: str, dtype: np.dtype | str, shape: Shape) -> str:
        self.proto.input.add(name=name, type=self._type(dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: np.dtype, shape: Shape) -> None:
        self.node("Identity", [value], [name])
        self.proto.output.add(name=name, type=self._type(dtype, shape))

    def optional(self, name: str, default: str, dtype: np.dtype, shape: Shape) -> str:
        """Declare an input that may be left out, and return the name of its value, or else of `default`'s.

        ONNX Runtime warns of an initializer that serves as a default.
        """
        kind = self._type(dtype, shape)
        self.proto.input.add(name=name, type=helper.make_optional_type_proto(kind))

        def branch(operator: str, source: str, result: str) -> GraphProto:
            node = helper.make_node(operator, [source], [result])
            return helper.make_graph([node], result, [], [helper.make_value_info(result, kind)])

        given = branch("OptionalGetElement", name, f"{name}/given")
        absent = branch("Identity", default, f"{name}/absent")
        return self.add("If", self.add("OptionalHasElement", name), then_branch=given, else_branch=absent)

    def _type(self, dtype: np.dtype | str, shape: Shape) -> TypeProto:
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
