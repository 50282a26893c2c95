"""Whether one trace can stand for a step. A loop over the plain step defines the function."""

import contextvars
import copy
import sys
import threading
import time
from collections.abc import Container, Mapping

import numpy as np

from cuprnn._compiler import hooks, probe, step
from cuprnn._compiler.nesting import nested_like
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn._compiler.step import Step, Traceable
from cuprnn._compiler.tracer import advice, dtypes
from cuprnn._compiler.tracer.recording import KEPT, located, record
from cuprnn._compiler.tracer.surroundings import contents, makes_generator
from cuprnn._compiler.tracer.traced import Traced
from cuprnn._errors import TraceError

_RUNS_IF_CHANGING = 4
_RUNS_IF_UNSURE = 32
_MOST_PROBED = 1 << 23  # elements in all of a trace's values. More would slow `init` down
_SMALL = 24  # many counts of heads and gates divide it
_NUDGES = 4
_NUDGE = 1e-6  # above the rounding of float32, which a step may cast to
_TOLERANCE = 1e-4

_REPAIRS = (
    "For noise use cuprnn.cells.normal(h) or uniform(h); make a state of a count of steps, "
    "or of a value that is kept from another call; and draw a fixed mask once, outside step"
)


def trace(cell: Traceable, inputs: int, hidden: int) -> Step:
    """One layer of a `Cell`, for an x of width `inputs`."""
    first = dtypes.for_any_dtype(lambda: record(cell, inputs, hidden))
    if first is None:
        raise located(cell, advice.DTYPE)
    _check_repeats(cell, hidden, first)
    _check_seeds(cell, hidden, first)
    if probe.elements_of(first) <= _MOST_PROBED:
        _check_on_arrays(cell, hidden, first)
    else:
        _check_smaller(cell, inputs, hidden)
    return first


def _check_repeats(cell: Traceable, hidden: int, first: Step) -> None:
    """What only the first run changes, such as a cache, does no harm."""

    def changes_in_a_run() -> list[str]:
        before = contents(cell)
        if record(cell, first.inputs, hidden) != first:
            message = (
                "it computes something else each time it is called, and a trace would freeze one of those"
            )
            raise located(cell, f"{message}. {_REPAIRS}")
        return _changes(before, contents(cell))

    start = time.perf_counter()
    changing = changes_in_a_run()
    for _ in range(_RUNS_IF_CHANGING):
        changing = changing and [path for path in changes_in_a_run() if path in changing]
    if changing and threading.active_count() > 1:  # another thread may be at the same generator
        before = contents(cell)
        time.sleep(time.perf_counter() - start)
        by_others = [path for path in _changes(before, contents(cell)) if path.endswith("generator")]
        changing = [path for path in changing if path not in by_others]
        for _ in range(0 if changing else _RUNS_IF_UNSURE):
            changes_in_a_run()
    if changing:
        message = f"it changes {changing[0]} each time it is called, and a trace would freeze that"
        raise located(cell, f"{message}. {_REPAIRS}")


def _check_seeds(cell: Traceable, hidden: int, first: Step) -> None:
    """A generator that the step makes for itself leaves no sign, but that it asks the system for a seed."""
    if sys.getprofile() is not None or not makes_generator(cell):
        return
    called: set[str] = set()
    sys.setprofile(lambda frame, event, function: called.add(function.__name__ if event == "c_call" else ""))
    try:
        record(cell, first.inputs, hidden)
    finally:
        sys.setprofile(None)
    if "urandom" in called:
        raise located(
            cell, f"it makes a generator without a seed, and a trace would freeze its draws. {_REPAIRS}"
        )


def _changes(before: dict[str, object], after: dict[str, object]) -> list[str]:
    return [path for path, summary in after.items() if summary != before.get(path)]


def _check_smaller(cell: Traceable, inputs: int, hidden: int) -> None:
    """What tells arrays from stand-ins does so at any size."""
    inputs, hidden = min(inputs, _SMALL), min(hidden, _SMALL)
    try:
        cell = copy.copy(cell)  # it may keep its sizes
        traced = record(cell, inputs, hidden)
    except Exception:  # it need not take these sizes
        return
    if probe.elements_of(traced) <= _MOST_PROBED:
        _check_on_arrays(cell, hidden, traced)


def _check_on_arrays(cell: Traceable, hidden: int, traced: Step) -> None:
    rng, sizes = np.random.default_rng(0), probe.sizes_for(traced)
    evaluate = probe.evaluated(traced, sizes)

    def both(leaves: probe.Leaves) -> np.ndarray:
        """The plain step's new states and taps side by side, over those of the trace."""
        plain = contextvars.copy_context().run(_run_plain, cell, hidden, traced, leaves, sizes)
        return np.stack([np.hstack(plain), np.hstack([a.reshape(len(a), -1) for a in evaluate(leaves)])])

    leaves = probe.leaves_for(traced, 1, rng, sizes)
    try:
        with np.errstate(all="ignore"):
            found = both(leaves)
            error = np.where(np.isfinite(found).all(axis=0), abs(found[0] - found[1]), 0)
            error = error[error > _TOLERANCE * (1 + abs(found[0]))].max(initial=0)
            # At a tie, or in a chaotic step, rounding alone moves the result. Then so does a nudge.
            for _ in range(_NUDGES if error else 0):
                nudged = {leaf: v * (1 + _NUDGE * rng.standard_normal(v.shape)) for leaf, v in leaves.items()}
                error *= bool(error > 10 * np.nanmax(abs(both(nudged) - found)))
    except TraceError:
        raise located(cell, KEPT) from None
    except Exception:  # it does not run on these values, so there is nothing to compare
        return
    if error:
        raise located(
            cell,
            f"on arrays it computes something else than it did while it was traced, by {error:.2g}. "
            "Take out what tells the two apart, such as a try, isinstance or hasattr",
        )


def _run_plain(
    cell: Traceable, hidden: int, traced: Step, leaves: probe.Leaves, sizes: Mapping[str, int]
) -> list[np.ndarray]:
    hooks.current.set(active := _OnArrays(sizes.values()))
    w = {name: leaves[step.parameter(name, shape)].reshape(shape).copy() for name, shape in traced.parameters}
    pairs = zip(traced.old_states, traced.state_shapes, strict=True)
    states = [leaves[leaf].reshape(-1, *shape).copy() for leaf, shape in pairs]
    given = {
        name: leaves[step.given(name, shape)][:, ... if shape else 0].copy() for name, shape in traced.given
    }
    nested = nested_like(cell.parameters(traced.inputs, hidden), w)
    results = cell.step(nested, leaves[step.x(traced.inputs)].copy(), *states, **given)
    results = results if isinstance(results, tuple | list) else [results]
    if any(isinstance(each, Traced) for each in results):
        raise TraceError(KEPT)
    new = [np.broadcast_to(each, old.shape) for each, old in zip(results, states, strict=True)]
    for value, (_, node) in zip(active.taps, traced.taps, strict=True):
        shape = probe.shape_of(node, sizes)
        new.append(np.broadcast_to(value.reshape(-1, *shape[1:]), shape))
    return [each.reshape(probe.ROWS, -1) for each in new]


class _OnArrays:
    """The `Hooks` that give a plain step the same noise as its trace."""

    def __init__(self, named: Container[object]) -> None:
        self._purpose, self._named = step.FIRST_NOISE - 1, named
        self.taps: list[np.ndarray] = []

    def is_named(self, size: object) -> bool:
        return size in self._named

    def apply(self, op: str, a: np.ndarray) -> np.ndarray:
        return ELEMENTWISE[op].compute(np, copy.copy(a))

    def tap(self, name: str, value: np.ndarray) -> None:
        self.taps.append(np.array(value))

    def count(self) -> None:
        pass

    def uniform(self, like: np.ndarray) -> np.ndarray:
        self._purpose += 1
        return probe.noise(self._purpose, like.size // probe.ROWS).reshape(like.shape)
