"""`Step`: one layer's cell as a graph, and the leaves that it is written in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, Node

# The purposes of random numbers. Zoneout has one for each state, and a cell's noise one for each draw.
DROPOUT, RECURRENT_DROPOUT, FIRST_ZONEOUT, FIRST_NOISE = 0, 1, 2, 64


class Traceable(Protocol):
    """A `Cell`, as the tracer sees it."""

    states: Sequence[str]
    step: Callable[..., Any]

    def parameters(self, inputs: int, hidden: int) -> Mapping[str, tuple[int, ...]]: ...

    def state_sizes(self, inputs: int, hidden: int) -> Sequence[int]: ...


class Step(NamedTuple):
    """Equal functions are equal steps.

    Attributes:
        inputs: The width of x.
        parameters: Each one's name and NumPy shape, in order.
        states: The states' names.
        new_states: Each (ROWS, its width), in the leaves `x`, `state` and `parameter`.
        taps: Row values by name, for `cuprnn.trace`.
    """

    inputs: int
    parameters: tuple[tuple[str, tuple[int, ...]], ...]
    states: tuple[str, ...]
    new_states: tuple[Node, ...]
    taps: tuple[tuple[str, Node], ...] = ()

    @property
    def old_states(self) -> list[Node]:
        return [state(index, new.width) for index, new in enumerate(self.new_states)]

    @property
    def roots(self) -> list[Node]:
        """The new states, and then the taps."""
        return [*self.new_states, *(node for _, node in self.taps)]

    @property
    def draws(self) -> bool:
        """Whether it has noise."""
        return any(node.op in graph.DRAWS for node in graph.walk(self.roots))

    @property
    def carries_h(self) -> bool:
        """Whether the first state reaches the new ones other than through a GEMM."""
        gemms = {node for node in graph.walk(self.new_states) if node.op == "matmul"}
        return self.old_states[0] in graph.walk(self.new_states, gemms)


def x(width: int) -> Node:
    return graph.leaf(("x",), (ROWS, width))


def state(index: int, width: int) -> Node:
    return graph.leaf(("state", index), (ROWS, width))


def parameter(name: str, shape: tuple[int, ...]) -> Node:
    rows, columns = (1, 1, *shape)[-2:]
    return graph.leaf(("parameter", name), (rows, columns))


def learned(index: int, width: int) -> Node:
    """One layer and direction's row of a learned state."""
    return graph.leaf(("learned", index), (1, width))


def kind_of(node: Node) -> str | None:
    """The first word of an input's name."""
    return node.attribute[0] if node.op == "input" else None
