"""Writing a file's layers in another format, with a proof that the copy computes what they do."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from cuprnn._core.in_turn import given_in
from cuprnn._errors import Error
from cuprnn._writing import replacing
from cuprnn.backends.interface import given_buffer
from cuprnn.convert._formats import open_file
from cuprnn.convert._load import read_model
from cuprnn.convert._pick import Model
from cuprnn.convert._run.call import FileCall, difference
from cuprnn.convert._save import write
from cuprnn.convert._wiring import Wiring
from cuprnn.stack import Stack
from cuprnn.weights import Weights

_SHAPE = (12, 3)  # T, B
_NAMED_SIZE = 4
TOLERANCE = 1e-6


class Proof(NamedTuple):
    """The copy as it was read back, and the largest difference of its y from the source's."""

    copy: Model
    difference: float


def save_proven(model: Model, path: Path, format: str, dtype: str | None, overwrite: bool) -> Proof:
    """Save, but only if what is read back differs by no more than the rounding to `dtype`."""
    rng = np.random.default_rng(0)
    arrays = {"x": rng.standard_normal((*_SHAPE, model.weights.spec.input_size))}
    for name, shape in given_in(model.weights).items():  # positive, since a step may divide by one
        sizes = [_NAMED_SIZE if isinstance(size, str) else size for size in shape]
        arrays[given_buffer(name)] = rng.uniform(0.5, 1, (_SHAPE[1], *sizes))

    def y_of(w: Weights | Stack) -> np.ndarray:
        with np.errstate(all="ignore"):
            y = FileCall(w, Wiring(), arrays).run()
        if not np.isfinite(y).all():
            raise Error(
                f"{path} was not written: the weights give NaN or infinity, so no copy can be checked"
            )
        return y

    cast = model.weights.to(dtype=dtype) if dtype else model.weights
    original = y_of(model.weights)
    with replacing(path, overwrite) as draft:
        write(cast, draft, format, model.wiring)
        with open_file(draft) as file:
            copy = read_model(file, range(len(file.contents.layers)), {})
        if _call_of(copy.wiring) != _call_of(model.wiring):
            raise Error(
                f"{path} was not written: read back, it has other axes, another mask or another output"
            )
        y = y_of(copy.weights)
        if (gap := difference(y, y_of(cast) if dtype else original)) > TOLERANCE:
            raise Error(f"{path} was not written: read back, its output differs by {gap:.2g}")
    return Proof(copy, difference(y, original))


def _call_of(wiring: Wiring) -> tuple[object, ...]:
    state = wiring.state if wiring.state and not wiring.state.is_input else None
    return wiring.axes or "TBI", wiring.mask, state, wiring.last_only, wiring.flips_y
