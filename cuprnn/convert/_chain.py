"""Layers of a file run one after another: proving a conversion, and explaining a mismatch."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cuprnn import _arrays
from cuprnn._errors import Error
from cuprnn._writing import replacing
from cuprnn.convert._formats import open_file
from cuprnn.convert._load import read_layer
from cuprnn.convert._save import write
from cuprnn.functional import infer
from cuprnn.spec import MERGES, Spec, activations_of, is_built_in
from cuprnn.weights import Weights

_PROOF_SHAPE = (12, 3)  # T, B
_PROOF_TOLERANCE = 1e-6
_ROUNDING_SPREAD = 10  # how much more another program's float32 may err than this one's
_SIGMOIDS = ("hard_sigmoid_5", "hard_sigmoid_6", "sigmoid")


def run(chain: Sequence[Weights], x: np.ndarray, batch_first: bool = False) -> np.ndarray:
    """y on the host. The weights are cast to the type of x."""
    y = _arrays.to_device(x, chain[0].device)
    for w in chain:
        y = infer(w.to(dtype=x.dtype), y, batch_first=batch_first, seed=0)[0]
    return _arrays.to_host(y)


def difference(y: np.ndarray, expected: np.ndarray) -> float:
    """The largest, relative where `expected` is beyond ±1. Infinite for other shapes and for NaN."""
    if y.shape != expected.shape or not (np.isfinite(y).all() and np.isfinite(expected).all()):
        return math.inf
    expected = expected.astype("float64")
    return float((abs(y - expected) / np.maximum(1, abs(expected))).max(initial=0))


def save_proven(w: Weights, path: Path, format: str) -> float:
    """Save, but only if what is read back computes the same function. Returns the difference."""
    x = np.random.default_rng(0).standard_normal((*_PROOF_SHAPE, w.spec.input_size))
    with replacing(path) as draft, np.errstate(all="ignore"):
        write(w, draft, format)
        with open_file(draft) as file:
            copy = [read_layer(file, index, found.info) for index, found in enumerate(file.contents.layers)]
        y = run([w], x)
        if not np.isfinite(y).all():
            raise Error(
                f"{path} was not written: the weights give NaN or infinity, so no copy can be checked"
            )
        gap = difference(run(copy, x), y) if copy else math.inf
        if gap > _PROOF_TOLERANCE:
            raise Error(f"{path} was not written: read back, its output differs by {gap:.2g}")
    return gap


class _Reading(NamedTuple):
    """A way in which the axes of x and of the expected y may have been meant."""

    advice: str = ""
    swap_x: bool = False
    swap_y: bool = False
    flip_x: bool = False
    flip_y: bool = False


_READINGS = (
    _Reading(),
    _Reading("batch first and time first are mixed up: add or drop --batch-first", True, True),
    _Reading(
        "time is flipped: the layer runs backwards, as with --set reverse=true", flip_x=True, flip_y=True
    ),
    _Reading("time is flipped in x, as with Keras's go_backwards", flip_x=True),
    _Reading("time is flipped in the expected y, as Keras's go_backwards gives it", flip_y=True),
    _Reading("only the expected y has batch and time the other way round (batch first)", swap_y=True),
    _Reading("only x has batch and time the other way round (batch first)", swap_x=True),
)


def suspect(
    chain: Sequence[Weights], x: np.ndarray, expected: np.ndarray, batch_first: bool, tolerance: float
) -> str | None:
    """The usual mistake, or pair of them, that turns the output into `expected`."""
    if expected.ndim != 3 or any(w.spec.ensemble for w in chain):
        return None
    if batch_first:
        x, expected = x.swapaxes(0, 1), expected.swapaxes(0, 1)
    trials = itertools.product([("", chain), *_variants(chain)], _READINGS)
    for (change, variant), reading in sorted(trials, key=lambda t: bool(t[0][0]) + bool(t[1].advice))[1:]:
        given = _arranged(x, reading.swap_x, reading.flip_x)
        wanted = _arranged(expected, reading.swap_y, reading.flip_y)
        if given.shape[:2] == wanted.shape[:2] and difference(_tried(variant, given), wanted) <= tolerance:
            return "; and ".join(filter(None, (change, reading.advice)))
    return _rounding(chain, x, expected)


def _tried(chain: Sequence[Weights], x: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # a wrong guess, such as ReLU, may overflow
        return run(chain, x)


def _rounding(chain: Sequence[Weights], x: np.ndarray, expected: np.ndarray) -> str | None:
    """Trained weights can magnify rounding so much that no two float32 programs agree."""
    single, double = (_tried(chain, x.astype(dtype)) for dtype in ("float32", "float64"))
    own = difference(single, double)
    if not difference(double, expected) <= _ROUNDING_SPREAD * own < math.inf:
        return None
    return f"rounding, which alone moves y by {own:.2g} on this input; compute both sides in float64"


def _arranged(a: np.ndarray, swap: bool, flip: bool) -> np.ndarray:
    a = a.swapaxes(0, 1) if swap else a
    return a[::-1] if flip else a


def _variants(chain: Sequence[Weights]) -> Iterator[tuple[str, Sequence[Weights]]]:
    """The chain with one thing changed in each layer that has it."""
    changes = [dict(_changes(w.spec)) for w in chain]
    for advice in dict.fromkeys(itertools.chain(*changes)):
        specs = [
            dataclasses.replace(w.spec, **own.get(advice, {})) for w, own in zip(chain, changes, strict=True)
        ]
        yield advice, [Weights(spec, w.flat) for spec, w in zip(specs, chain, strict=True)]


def _changes(spec: Spec) -> Iterator[tuple[str, Mapping[str, Any]]]:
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
