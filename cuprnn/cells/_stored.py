"""`StoredCell`: a cell that has its traces in place of its class."""

import contextlib
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np

from cuprnn import _limits
from cuprnn._compiler import graph, step, stored
from cuprnn._compiler.evaluate import Evaluator
from cuprnn._compiler.graph import ROWS, Node, Shape
from cuprnn._compiler.nesting import flattened
from cuprnn._compiler.step import Step
from cuprnn._compiler.tracer import record, trace
from cuprnn._compiler.tracer.traced import Traced, dims_of, layout, lift
from cuprnn._errors import TraceError
from cuprnn.cells._built_in import BY_NAME
from cuprnn.cells._cell import Cell, Parameters, Shapes, Value
from cuprnn.cells._helpers import tap, uniform
from cuprnn.cells._watch import Watch


class StoredCell(Cell):
    """What `load` gives for a cell of one's own. It runs at the sizes that it was traced for."""

    def __init__(self, name: str, hidden: int, steps: Iterable[Step]) -> None:
        self.name, self._hidden, self._steps = name, hidden, {each.inputs: each for each in steps}
        self.states = next(iter(self._steps.values())).states

    def traced(self, inputs: int, hidden: int) -> Step:
        if hidden != self._hidden or inputs not in self._steps:
            raise TraceError(
                f"{self.name} is stored for {' or '.join(map(str, self._steps))} inputs and a hidden_size of "
                f"{self._hidden}; got {inputs} and {hidden}. For other sizes, use the cell's own class"
            )
        return self._steps[inputs]

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        return dict(self.traced(inputs, hidden).parameters)

    def state_sizes(self, inputs: int, hidden: int) -> list[int | tuple[int, ...]]:
        return [shape[0] if len(shape) == 1 else shape for shape in self.traced(inputs, hidden).state_shapes]

    def given(self, inputs: int, hidden: int) -> dict[str, Shape]:
        return self.traced(inputs, hidden).declared_given

    def step(self, w: Parameters, x: Value, /, *states: Value, **given: Value) -> Value | tuple[Value, ...]:
        cell, flat = self.traced(x.shape[-1], self._hidden), dict(flattened(w))
        known = dict(zip([step.x(cell.inputs), *cell.old_states], [x, *states], strict=True))
        known |= {step.parameter(name, shape): flat[name] for name, shape in cell.parameters}
        known |= {step.given(name, shape): given[name] for name, shape in cell.given}
        known |= _noise([node for node in graph.walk(cell.roots) if node.op == "uniform"], x)
        pairs = (zip((ROWS, *shape), dims_of(given[name].shape), strict=True) for name, shape in cell.given)
        sizes = {name: size for pair in pairs for name, size in pair if isinstance(name, str)}
        shapes = [*cell.state_shapes, *(node.shape[1:] for _, node in cell.taps)]
        shapes = [(ROWS, *(sizes.get(size, size) for size in shape)) for shape in shapes]
        values = (_inlined if isinstance(x, Traced) else _evaluated)(cell.roots, shapes, known, sizes)
        for (name, _), value in zip(cell.taps, values[len(states) :], strict=True):
            tap(name, value)
        return values[0] if len(states) == 1 else tuple(values[: len(states)])

    def __reduce__(self) -> tuple[object, ...]:
        return from_data, (self.name, self._hidden, to_data(self._steps.values()))

    def __repr__(self) -> str:
        return f"<stored {self.name}>"


def _inlined(
    roots: list[Node], shapes: list[Shape], known: dict[Node, Value], sizes: dict[str, Any]
) -> list[Any]:
    """Inside another cell's step."""
    leaves = zip(graph.with_sizes(known, sizes), known.values(), strict=True)
    replacements = {leaf: graph.reshape(lift(value).node, leaf.shape) for leaf, value in leaves}
    nodes = graph.rewrite(graph.with_sizes(roots, sizes), replacements)
    return [Traced(graph.reshape(node, layout(dims)), dims) for node, dims in zip(nodes, shapes, strict=True)]


def _evaluated(
    roots: list[Node], shapes: list[Shape], known: dict[Node, Value], sizes: dict[str, Any]
) -> list[Any]:
    x = next(iter(known.values()))
    sizes = sizes | {ROWS: len(x)}
    leaves = {
        leaf: np.reshape(value, [sizes[n] if isinstance(n, str) else n for n in leaf.shape])
        for leaf, value in known.items()
    }
    values = Evaluator(roots, np, x.dtype)(leaves, len(x), sizes)
    return [value.reshape(len(x), *shape[1:]).copy() for value, shape in zip(values, shapes, strict=True)]


def _noise(draws: list[graph.Node], x: Value) -> dict[graph.Node, Value]:
    """A value for each leaf. Those of one purpose are columns of one draw."""
    ends: dict[int, int] = {}
    for node in sorted(draws, key=lambda node: node.attribute.purpose):
        purpose, first = node.attribute
        ends[purpose] = max(ends.get(purpose, 0), first + node.width)
    whole = {purpose: uniform(np.zeros_like(x, shape=(x.shape[0], end))) for purpose, end in ends.items()}
    return {n: whole[n.attribute.purpose][:, n.attribute.first_column :][:, : n.width] for n in draws}


def to_data(steps: Iterable[Step]) -> list[dict[str, object]]:
    return [stored.to_data(each) for each in steps]


def from_data(name: object, hidden: int, traces: object, limits: stored.Limits | None = None) -> StoredCell:
    """Raises ValueError for what `to_data` cannot have made. Pickles name this function."""
    limits = limits or stored.NO_LIMITS
    if not isinstance(name, str) or not name.isidentifier() or len(name) > limits.name:
        raise ValueError(f"the name of a cell must be an identifier; got {name!r:.80}")
    # A layer's x is the stack's, or one direction's h, or two.
    if not isinstance(traces, list) or not 1 <= len(traces) <= 3:
        raise ValueError("a cell has one to three traces")
    return StoredCell(name, hidden, [stored.from_data(each, limits) for each in traces])


def name_of(cell: Cell) -> str:
    name = cell.name if isinstance(cell, StoredCell) else type(cell).__name__
    return name if name.isidentifier() else "Cell"


def traced(cell: Cell, inputs: int, hidden: int) -> Step:
    """One layer of any cell."""
    if isinstance(cell, StoredCell):
        return cell.traced(inputs, hidden)
    return (record if type(cell) in BY_NAME.values() else trace)(cell, inputs, hidden)


def check_layers(cell: Cell, steps: list[Step], count: int) -> None:
    """That `count` layers and directions with these traces can make one stack."""
    if (total := count * max(len(each.parameters) for each in steps)) > _limits.ARRAYS:
        raise ValueError(
            f"{cell!r} has {total:,} parameters in all its layers, and may have {_limits.ARRAYS:,}. "
            "Join them into matrices"
        )
    for what, of_layer in (
        ("states of the same widths", lambda each: dict(zip(each.states, each.state_shapes, strict=True))),
        ("the same given values", lambda each: each.declared_given),
    ):
        if len({tuple(of_layer(each).items()) for each in steps}) > 1:
            found = " and ".join(f"{of_layer(each)} for {each.inputs} inputs" for each in steps)
            raise TraceError(f"{cell!r} must have {what} in every layer; got {found}")


def unverified(cell: Cell, inputs: int, hidden: int) -> Cell:
    """What one run of the step gives, for each width that a layer's x may have."""
    steps = [record(cell, inputs, hidden)]
    for directions in (1, 2):
        with contextlib.suppress(TraceError):
            steps.append(record(cell, directions * steps[0].new_states[0].width, hidden))
    return StoredCell(name_of(cell), hidden, steps)


def watch_of(cell: Cell, hidden: int, steps: list[Step]) -> Watch | None:
    return None if isinstance(cell, StoredCell) else Watch(cell, hidden, steps)


def is_portable(cell: Cell) -> bool:
    """Whether another process can unpickle the cell."""
    if isinstance(cell, StoredCell) or type(cell).__module__ in ("__main__", "__mp_main__"):
        return False
    try:
        pickle.loads(pickle.dumps(cell))
    except Exception:  # pickling a user's object may raise anything
        return False
    return True
