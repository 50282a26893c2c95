"""The run of a cell's `step`, the checks around it, and the errors that name the user's line."""

import contextvars
import copy
import keyword
import linecache
import math
import operator
import traceback
from collections.abc import Mapping

import numpy as np

from cuprnn import _limits
from cuprnn._compiler import graph, hooks, step
from cuprnn._compiler.graph import ROWS, Draw, Node
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn._compiler.step import Step, Traceable
from cuprnn._compiler.tracer.elementwise import mapped
from cuprnn._compiler.tracer.traced import BATCH, Operand, Traced, from_flat, lift
from cuprnn._errors import TraceError, Unsupported, refusals

MOST_STATES = step.FIRST_NOISE - step.FIRST_ZONEOUT
KEPT = "it uses a value that was kept from another call; compute it anew, or make it a state"
_OWN_MODULES = ("cuprnn._compiler.", "cuprnn.cells._helpers", "numpy.", "scipy.", "torch.", "jax.", "cupy.")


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
        return mapped(lambda node: graph.apply(op, node), a, is_bool=a.is_bool and op == "stop_gradient")

    def tap(self, name: str, value: Operand) -> None:
        check_name("a tap", name)
        if name in self.taps:
            raise TraceError(f"the tap {name!r} is there already; give each its own name")
        value = lift(value)
        if value.ndim > 2 or value.batch_axis == 1 or (not value.has_rows and value.node.shape[0] > 1):
            raise TraceError(f"a tap must be (B, width); {name!r} is {value.shape}")
        self.taps[name] = graph.broadcast(value.node, (ROWS, value.node.width))

    def uniform(self, like: Operand) -> Traced:
        like = lift(like)
        if not like.has_rows:
            raise TraceError(
                f"noise is drawn for each sequence: pass a value such as h, not one of {like.shape}"
            )
        self._draws += 1
        which = Draw(step.FIRST_NOISE + self._draws - 1)
        return from_flat(graph.draw("uniform", which, math.prod(like.sizes)), like.shape)


def record(cell: Traceable, inputs: int, hidden: int) -> Step:
    """One run of a `Cell`'s step, for an x of width `inputs`."""
    return contextvars.copy_context().run(_record, cell, inputs, hidden)


def check_name(what: str, name: object) -> None:
    """States and taps become the fields of named tuples."""
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name[0] == "_":
        raise TraceError(f"the name of {what} must be an identifier with no _ in front; got {name!r:.80}")


def check_states(names: object) -> tuple[str, ...]:
    if not isinstance(names, tuple | list) or not 1 <= len(names) <= MOST_STATES:
        raise TraceError(
            f'states must be a tuple of 1 to {MOST_STATES} names, such as ("h",); got {names!r:.80}'
        )
    for name in names:
        check_name("a state", name)
    if len(set(names)) < len(names):
        raise TraceError(f"states must have different names; got {names!r}")
    return tuple(names)


def check_parameters(shapes: object) -> tuple[tuple[str, tuple[int, ...]], ...]:
    if not isinstance(shapes, Mapping):
        raise TraceError(f"parameters must return a dict of names and shapes; got {type(shapes).__name__}")
    for name, shape in shapes.items():
        if not isinstance(name, str) or not name.isidentifier():
            raise TraceError(f"the name of a parameter must be an identifier; got {name!r:.80}")
        if not isinstance(shape, tuple | list) or len(shape) > 2 or not all(map(_is_size, shape)):
            raise TraceError(
                f"parameters must give {name!r} a shape: (rows, columns), (width,) or (); got {shape!r:.80}"
            )
    return tuple((name, tuple(map(int, shape))) for name, shape in shapes.items())


def _is_size(size: object) -> bool:
    return isinstance(size, int | np.integer) and not isinstance(size, bool) and operator.index(size) > 0


def _record(cell: Traceable, inputs: int, hidden: int) -> Step:
    name = type(cell).__name__
    try:
        states = check_states(cell.states)
        parameters = check_parameters(cell.parameters(inputs, hidden))
        widths = cell.state_sizes(inputs, hidden)
        if (
            not isinstance(widths, tuple | list)
            or len(widths) != len(states)
            or not all(map(_is_size, widths))
        ):
            raise TraceError(f"state_sizes must return a width for each of {states}; got {widths!r}")
        if (
            widest := max(inputs, *widths, *(size for _, shape in parameters for size in shape))
        ) > _limits.WIDTH:
            raise TraceError(f"a width may be at most {_limits.WIDTH:,}; got {widest:,}")
    except TraceError as error:
        raise TraceError(f"{name}: {error}") from None
    w = {key: Traced(step.parameter(key, shape), shape) for key, shape in parameters}
    for value in w.values():
        value.is_writable = False
    leaves = [step.x(inputs), *(step.state(index, int(width)) for index, width in enumerate(widths))]
    recording = Recording()
    hooks.current.set(recording)
    refusals.set([])
    try:
        results = cell.step(dict(w), *(Traced(leaf, (BATCH, leaf.width)) for leaf in leaves))
        for caught in filter(_was_caught, refusals.get()):
            raise caught
        new_states = _new_states(results, states, [leaf.width for leaf in leaves[1:]])
        given = {*leaves, *(value.node for value in w.values())}
        nodes = graph.walk([*new_states, *recording.taps.values()])
        if any(node.op == "input" and node not in given for node in nodes):
            raise TraceError(KEPT)
        if clash := recording.taps.keys() & states:
            raise TraceError(f"the tap {clash.pop()!r} has a state's name; states are traced already")
    except MemoryError:
        raise
    except _TooLong:
        raise _too_large(cell, f"it calls NumPy more than {_limits.CALLS:,} times") from None
    except Exception as error:
        raise located(cell, _explained(error, states, w), error) from error
    if len(nodes) > _limits.OPERATIONS:
        raise _too_large(cell, f"it has {len(nodes):,} operations, and may have {_limits.OPERATIONS:,}")
    return Step(inputs, parameters, states, new_states, tuple(recording.taps.items()))


def _was_caught(error: TraceError) -> bool:
    """Other than by the tracer, or by NumPy, which tries out what an object can do."""
    catcher = error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__")
    return bool(catcher) and not f"{catcher}.".startswith(("cuprnn._compiler.", "numpy."))


def _too_large(cell: Traceable, reason: str) -> Unsupported:
    return Unsupported(
        f"{type(cell).__name__}.step is too large: {reason}. Work on whole rows rather than unit by unit. "
        "For many substeps, repeat each row of x and take fewer in a step"
    )


def _new_states(results: Operand | None, names: tuple[str, ...], widths: list[int]) -> tuple[Node, ...]:
    values = results if isinstance(results, tuple | list) else [] if results is None else [results]
    if len(values) != len(names):
        raise TraceError(
            f"it must return the new {', '.join(names)}, as `states` says; got {len(values)} values"
        )
    nodes = []
    for name, value, width in zip(names, map(lift, values), widths, strict=True):
        fits = [(1, width)] if value.batch_axis == 0 else [] if value.has_rows else [(1, width), (width,), ()]
        if value.sizes not in fits:
            raise TraceError(
                f"the new {name} must be (B, {width}); got {value.shape}. "
                "For another width, define state_sizes(self, inputs, hidden)"
            )
        nodes.append(graph.broadcast(value.node, (ROWS, width)))
    return tuple(nodes)


def _explained(error: BaseException, states: tuple[str, ...], w: Mapping[str, Traced]) -> str:
    # NumPy wraps some errors in its own.
    for each in (error, error.__cause__, error.__context__):
        if isinstance(each, TraceError):
            return str(each)
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, KeyError):
        return f"{text}. The parameters are {', '.join(w) or 'none'}"
    if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:
        return f"{text}. It is called as step(self, w, x, {', '.join(states)})"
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
