"""`Step`: one layer's cell as a graph, and the leaves that it is written in."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, Node, Shape

# The purposes of random numbers. Zoneout has one for each state, and a cell's noise one for each draw.
DROPOUT, RECURRENT_DROPOUT, FIRST_ZONEOUT, FIRST_NOISE = 0, 1, 2, 64


class Traceable(Protocol):
    """A `Cell`, as the tracer sees it."""

    states: Sequence[str]
    step: Callable[..., Any]

    def parameters(self, inputs: int, hidden: int) -> Mapping[str, Any]: ...

    def state_sizes(self, inputs: int, hidden: int) -> Sequence[Any]: ...

    def given(self, inputs: int, hidden: int) -> Mapping[str, Shape]: ...


class Step(NamedTuple):
    """Equal functions are equal steps.

    Attributes:
        inputs: The width of x.
        parameters: Each one's name and NumPy shape, in order.
        states: The states' names.
        new_states: Each (ROWS, its width), in the leaves `x`, `state`, `parameter` and `given`.
        taps: Row values by name, for `cuprnn.trace` and as outputs.
        given: Each given value's name and one sequence's shape, in which a named size is a `size_name`.
        shapes: The states' shapes as a call has them, or none if they are all flat.
        size_names: What the cell calls each `size_name`.
    """

    inputs: int
    parameters: tuple[tuple[str, tuple[int, ...]], ...]
    states: tuple[str, ...]
    new_states: tuple[Node, ...]
    taps: tuple[tuple[str, Node], ...] = ()
    given: tuple[tuple[str, Shape], ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    size_names: tuple[str, ...] = ()

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.shapes or tuple((new.width,) for new in self.new_states)

    @property
    def declared_given(self) -> dict[str, Shape]:
        """As the cell's `given` has them."""
        names = {size_name(index): name for index, name in enumerate(self.size_names)}
        return {name: tuple(names.get(size, size) for size in shape) for name, shape in self.given}

    @property
    def has_tensors(self) -> bool:
        """Whether it is more than matrices, and so runs as a `Scan`."""
        return bool(self.given) or _has_tensors(tuple(self.roots))

    @property
    def old_states(self) -> list[Node]:
        return [state(index, new.width) for index, new in enumerate(self.new_states)]

    @property
    def roots(self) -> list[Node]:
        """The new states, and then the taps."""
        return [*self.new_states, *(node for _, node in self.taps)]

    def with_roots(self, roots: Sequence[Node]) -> "Step":
        """The same step with other nodes for its `roots`."""
        count = len(self.states)
        taps = tuple(zip(dict(self.taps), roots[count:], strict=True))
        return self._replace(new_states=tuple(roots[:count]), taps=taps)

    @property
    def draws(self) -> bool:
        """Whether it has noise."""
        return any(node.op in graph.DRAWS for node in graph.walk(self.roots))

    @property
    def carries_h(self) -> bool:
        """Whether the first state reaches the new ones other than through a GEMM."""
        gemms = {node for node in graph.walk(self.new_states) if node.op == "matmul"}
        return self.old_states[0] in graph.walk(self.new_states, gemms)


@cached(512)
def _has_tensors(roots: tuple[Node, ...]) -> bool:
    return any(len(node.shape) > 2 or node.op in graph.TENSOR_OPERATIONS for node in graph.walk(roots))


def x(width: int) -> Node:
    return graph.leaf(("x",), (ROWS, width))


def state(index: int, width: int) -> Node:
    return graph.leaf(("state", index), (ROWS, width))


def parameter(name: str, shape: tuple[int, ...]) -> Node:
    """As a matrix, whose columns are its last axis."""
    return graph.leaf(("parameter", name), (math.prod(shape[:-1]), shape[-1] if shape else 1))


def given(name: str, shape: Shape, shared: bool = False) -> Node:
    return graph.leaf(("given", name), (1 if shared else ROWS, *(shape or (1,))))


def size_name(index: int) -> str:
    """What the graph calls the cell's named size of that number. Generated code may hold it."""
    return f"size{index}"


def learned(index: int, width: int) -> Node:
    """One layer and direction's row of a learned state."""
    return graph.leaf(("learned", index), (1, width))


def kind_of(node: Node) -> str | None:
    """The first word of an input's name."""
    return node.attribute[0] if node.op == "input" else None
