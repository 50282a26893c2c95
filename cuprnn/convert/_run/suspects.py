"""The usual mistakes that make y differ from the expected one."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cuprnn.convert._run.call import FileCall, difference
from cuprnn.convert._wiring import Wiring
from cuprnn.spec import MERGES, Spec, activations_of, is_built_in, variant
from cuprnn.stack import Stack, parts_in
from cuprnn.weights import Weights

_ROUNDING_SPREAD = 10  # how much more another program's float32 may err than this one's
_SIGMOIDS = ("hard_sigmoid_5", "hard_sigmoid_6", "sigmoid")


class _Reading(NamedTuple):
    """A way in which x and the expected y may have been meant."""

    advice: str
    wiring: Wiring
    flip_x: bool = False
    swap_y: bool = False


def suspect(call: FileCall, expected: np.ndarray, tolerance: float) -> str | None:
    """The mistake, or pair of them, that turns the output into `expected`."""
    if call.w.spec.ensemble:
        return None
    trials = itertools.product([("", call.w), *_variants(call.w)], _readings(call))
    with np.errstate(all="ignore"):  # a wrong guess, such as ReLU, may overflow
        for (change, w), reading in sorted(trials, key=lambda t: bool(t[0][0]) + bool(t[1].advice))[1:]:
            if _tried(call, w, reading, expected) <= tolerance:
                return "; and ".join(filter(None, (change, reading.advice)))
        return _rounding(call, expected)


def _readings(call: FileCall) -> Iterator[_Reading]:
    wiring = call.wiring
    flipped = dataclasses.replace(wiring, flips_y=not wiring.flips_y)
    yield _Reading("", wiring)
    if call.x_axes in ("TBI", "BTI"):
        axes, flag = ("BTI", "--batch-first") if call.x_axes == "TBI" else ("TBI", "--time-first")
        swapped = dataclasses.replace(wiring, axes=axes)
        yield _Reading(f"batch first and time first are mixed up: pass {flag}", swapped)
        yield _Reading("only the expected y has batch and time the other way round", wiring, swap_y=True)
        yield _Reading("only x has batch and time the other way round", swapped, swap_y=True)
    yield _Reading("time is flipped: the layer runs backwards, as with --set reverse=true", flipped, True)
    yield _Reading("time is flipped in x, as with Keras's go_backwards", wiring, flip_x=True)
    yield _Reading("time is flipped in the expected y, as Keras's go_backwards gives it", flipped)
    yield _Reading(
        "the expected y is "
        + ("every step: pass --all-steps" if wiring.last_only else "the final h: pass --final-h"),
        dataclasses.replace(wiring, last_only=not wiring.last_only),
    )
    if wiring.mask:
        yield _Reading("no step was skipped: pass --no-mask", dataclasses.replace(wiring, mask=None))


def _tried(call: FileCall, w: Weights | Stack, reading: _Reading, expected: np.ndarray) -> float:
    x = np.flip(call.arrays["x"], call.x_axes.index("T")) if reading.flip_x else call.arrays["x"]
    wanted = expected.swapaxes(0, 1) if reading.swap_y and expected.ndim == 3 else expected
    try:
        trial = FileCall(w, reading.wiring, {**call.arrays, "x": x})
        return difference(trial.run(), wanted) if math.prod(trial.y_shape) == wanted.size else math.inf
    except ValueError:  # the states or lengths do not fit this reading
        return math.inf


def _rounding(call: FileCall, expected: np.ndarray) -> str | None:
    """Trained weights can magnify rounding so much that no two float32 programs agree."""
    single, double = (
        FileCall(call.w, call.wiring, call.arrays, dtype).run() for dtype in ("float32", "float64")
    )
    own = difference(single, double)
    if not difference(double, expected) <= _ROUNDING_SPREAD * own < math.inf:
        return None
    return f"rounding, which alone moves y by {own:.2g} on this input; compute both sides in float64"


def _variants(w: Weights | Stack) -> Iterator[tuple[str, Weights | Stack]]:
    """The layers with one thing changed in each that has it."""
    changes = [dict(_changes(part.spec)) for part in parts_in(w)]
    for advice in dict.fromkeys(itertools.chain(*changes)):
        parts = [
            Weights(variant(part.spec, **own.get(advice, {})), part.flat)
            for part, own in zip(parts_in(w), changes, strict=True)
        ]
        yield advice, Stack(parts) if isinstance(w, Stack) else parts[0]


def _changes(spec: Spec) -> Iterator[tuple[str, Mapping[str, object]]]:
    if not is_built_in(spec):
        return
    options: list[tuple[str, str, Any]] = []
    if spec.cell == "gru" and not spec.layer_norm:
        options.append(("the other reset", "reset_after", not spec.reset_after))
    activation, gates = activations_of(spec)
    if spec.num_gates > 1:
        others = [name for name in _SIGMOIDS if name != gates]
        options += [
            (f"the {'hard' if 'hard' in n else 'plain'} sigmoid", "gate_activation", n) for n in others
        ]
    options += [("another activation", "activation", name) for name in ("tanh", "relu") if name != activation]
    if spec.merge in MERGES[1:]:
        options += [("another merge", "merge", merge) for merge in MERGES[1:] if merge != spec.merge]
    for what, name, value in options:
        yield f"{what}: --set {name}={str(value).lower()}", {name: value}
