"""The run of a cell's `step`, the checks around it, and the errors that name the user's line."""

import contextlib
import contextvars
import copy
import linecache
import math
import traceback
from collections.abc import Mapping

import numpy as np

from cuprnn import _limits
from cuprnn._compiler import graph, hooks, step
from cuprnn._compiler.graph import ROWS, Draw, Node, Shape
from cuprnn._compiler.matrices import as_matrices
from cuprnn._compiler.nesting import nested_like
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn._compiler.step import Step, Traceable
from cuprnn._compiler.tracer import declarations
from cuprnn._compiler.tracer.creation import taking_named_sizes
from cuprnn._compiler.tracer.elementwise import broadcast_to, mapped
from cuprnn._compiler.tracer.traced import Dims, Kind, Operand, Size, Traced, labels, layout, lift, shown
from cuprnn._errors import TraceError, Unsupported, refusals

KEPT = "it uses a value that was kept from another call; compute it anew, or make it a state"
_OWN_MODULES = (
    "cuprnn._compiler.",
    "cuprnn.cells._helpers",
    "cuprnn.cells._built_in",
    "numpy.",
    "scipy.",
    "torch.",
    "jax.",
    "cupy.",
)


class _TooLong(BaseException):
    """It passes a step's own `except Exception`."""


class Recording:
    """The `Hooks` of a trace."""

    def __init__(self) -> None:
        self.taps: dict[str, Node] = {}
        self._draws = self._calls = 0

    def count(self) -> None:
        self._calls += 1
        if self._calls > _limits.CALLS:
            raise _TooLong

    def apply(self, op: str, a: Operand) -> Operand:
        if not isinstance(a, Traced):
            return ELEMENTWISE[op].compute(np, copy.copy(a))
        return mapped(
            lambda node: graph.apply(op, node), a, kind=a.kind if op == "stop_gradient" else Kind.FLOAT
        )

    def is_named(self, size: object) -> bool:
        return isinstance(size, Size)

    def tap(self, name: str, value: Operand) -> None:
        declarations.check_name("a tap", name)
        if name in self.taps:
            raise TraceError(f"the tap {name!r} is there already; give each its own name")
        value = lift(value)
        if value.batch_axis or (not value.has_rows and value.node.shape[0] != 1):
            raise TraceError(
                f"a tap must have the batch's axis first, as in (B, width); {name!r} is {value.shape}"
            )
        self.taps[name] = graph.broadcast(value.node, (ROWS, *value.node.shape[1:]))

    def uniform(self, like: Operand) -> Traced:
        like = lift(like)
        if not like.has_rows:
            raise TraceError(
                f"noise is drawn for each sequence: pass a value such as h, not one of {like.shape}"
            )
        if any(isinstance(size, Size) for size in like.shape):
            raise TraceError(
                f"noise has a fixed shape, which {like.shape} is not. Draw it for the other axes alone"
            )
        self._draws += 1
        which = Draw(step.FIRST_NOISE + self._draws - 1)
        return stand_in(graph.draw("uniform", which, like.node.width), like.dims)


def stand_in(leaf: Node, dims: Dims, is_writable: bool = True) -> Traced:
    value = Traced(graph.reshape(leaf, layout(dims)), dims)
    value.is_writable = is_writable
    return value


def record(cell: Traceable, inputs: int, hidden: int) -> Step:
    """One run of a `Cell`'s step, for an x of width `inputs`."""
    return contextvars.copy_context().run(_record, cell, inputs, hidden)


def _record(cell: Traceable, inputs: int, hidden: int) -> Step:
    try:
        states = declarations.check_states(cell.states)
        parameters = declarations.check_parameters(declared := cell.parameters(inputs, hidden))
        shapes = declarations.check_state_shapes(states, cell.state_sizes(inputs, hidden))
        given, size_names = declarations.check_given(cell.given(inputs, hidden))
    except TraceError as error:
        raise TraceError(f"{type(cell).__name__}: {error}") from None
    w = {name: stand_in(step.parameter(name, shape), shape, False) for name, shape in parameters}
    rows = [stand_in(step.x(inputs), (ROWS, inputs))]
    rows += [
        stand_in(step.state(index, math.prod(shape)), (ROWS, *shape)) for index, shape in enumerate(shapes)
    ]
    keywords = {name: stand_in(step.given(name, shape), (ROWS, *shape), False) for name, shape in given}
    leaves = set(graph.walk(value.node for value in (*w.values(), *rows, *keywords.values())))
    recording = Recording()
    hooks.current.set(recording)
    refusals.set([])
    labels.set({step.size_name(index): name for index, name in enumerate(size_names)})
    try:
        with taking_named_sizes() if size_names else contextlib.nullcontext():
            results = cell.step(nested_like(declared, w), *rows, **keywords)
        for caught in filter(_was_caught, refusals.get()):
            raise caught
        new_states = tuple(_new_states(results, states, shapes))
        nodes = graph.walk([*new_states, *recording.taps.values()])
        if any(node.op == "input" and node not in leaves for node in nodes):
            raise TraceError(KEPT)
        if any(len(node.shape) > _limits.VALUE_AXES for node in nodes):
            raise TraceError(f"a value may have at most {_limits.VALUE_AXES} axes")
        if (longest := max(map(_places_in, nodes))) > _limits.PLACES:
            raise TraceError(f"an index counts to at most {_limits.PLACES:,}, and this axis has {longest:,}")
        if any(0 in node.shape for node in nodes):
            raise TraceError("it taps or looks up a value that has no elements")
        if clash := recording.taps.keys() & states:
            raise TraceError(f"the tap {clash.pop()!r} has a state's name; states are traced already")
    except MemoryError:
        raise
    except _TooLong:
        raise _too_large(cell, f"it calls NumPy more than {_limits.CALLS:,} times") from None
    except Exception as error:
        arguments = [*states, *["*"] * bool(keywords), *keywords]
        raise located(cell, _explained(error, arguments, w), error) from error
    if len(nodes) > _limits.OPERATIONS:
        raise _too_large(cell, f"it has {len(nodes):,} operations, and may have {_limits.OPERATIONS:,}")
    shapes = shapes if any(len(shape) != 1 for shape in shapes) else ()
    taps = tuple(recording.taps.items())
    found = Step(inputs, parameters, states, new_states, taps, given, shapes, size_names)
    return found if given else found.with_roots(as_matrices(found.roots))


def _places_in(node: Node) -> int:
    """Of the axis along which it counts or looks up."""
    if node.op not in ("iota", "take"):
        return 0
    return graph.elements(((node.args or [node])[0].shape[node.attribute],))


def _was_caught(error: TraceError) -> bool:
    """Other than by the tracer, or by NumPy, which tries out what an object can do."""
    catcher = error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__")
    return bool(catcher) and not f"{catcher}.".startswith(("cuprnn._compiler.", "numpy."))


def _too_large(cell: Traceable, reason: str) -> Unsupported:
    return Unsupported(
        f"{type(cell).__name__}.step is too large: {reason}. Work on whole rows rather than unit by unit. "
        "For many substeps, repeat each row of x and take fewer in a step"
    )


def _new_states(results: Operand | None, names: tuple[str, ...], shapes: tuple[Shape, ...]) -> list[Node]:
    values = results if isinstance(results, tuple | list) else [] if results is None else [results]
    if len(values) != len(names):
        raise TraceError(
            f"it must return the new {', '.join(names)}, as `states` says; got {len(values)} values"
        )
    nodes = []
    for name, value, shape in zip(names, map(lift, values), shapes, strict=True):
        dims = (ROWS, *shape)
        if value.dims not in (dims, (1, *shape), shape, ()):
            raise TraceError(
                f"the new {name} must be {shown(dims)}; got {value.shape}. "
                "For another shape, define state_sizes(self, inputs, hidden)"
            )
        nodes.append(graph.reshape(broadcast_to(value, dims).node, (ROWS, math.prod(shape))))
    return nodes


def _explained(error: BaseException, arguments: list[str], w: Mapping[str, Traced]) -> str:
    # NumPy wraps some errors in its own.
    for each in (error, error.__cause__, error.__context__):
        if isinstance(each, TraceError):
            return str(each)
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, KeyError):
        return f"{text}. The parameters are {', '.join(w) or 'none'}"
    if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:
        return f"{text}. It is called as step(self, w, x, {', '.join(arguments)})"
    if isinstance(error, TypeError) and "Traced" in text:
        return f"{text}. A step is written with NumPy's functions and those of cuprnn.cells"
    return text


def located(cell: Traceable, message: str, error: BaseException | None = None) -> TraceError:
    """The error with the innermost line that is the user's, or else that of `def step`."""
    code = getattr(cell.step, "__code__", None)
    places = [(code.co_filename, code.co_firstlineno)] if code else []
    for frame, line in traceback.walk_tb(error.__traceback__ if error else None):
        if not f"{frame.f_globals.get('__name__')}.".startswith(_OWN_MODULES):
            places.append((frame.f_code.co_filename, line))
    text = f"{type(cell).__name__}.step: {message}"
    for file, line in places[-1:]:
        text += f'\n  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()
    return TraceError(text)
