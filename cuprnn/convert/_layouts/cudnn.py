"""cuDNN's weight space: every matrix by layer, then direction, and then every bias likewise.

That is `Weights.flat`, for the specs that cuDNN has.
"""

from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._layout import layout_of
from cuprnn.convert._assemble import refuse_unless, weights_dtype
from cuprnn.spec import Spec
from cuprnn.weights import Weights

_HOLDS = ("num_layers", "bidirectional", "proj_size", "skip_input", "cell_clip")


def from_arrays(flat: Array, /, **fields: Any) -> Weights:
    """A flat buffer shows nothing of its spec: `cell`, `input_size` and `hidden_size` are needed."""
    flat = _arrays.as_array(flat, "flat")
    if missing := [name for name in ("cell", "input_size", "hidden_size") if name not in fields]:
        raise TypeError(f"a flat buffer does not show its sizes; pass {', '.join(missing)}")
    spec = Spec(**fields)
    refuse_unless(spec, "cuDNN", _HOLDS)
    size = layout_of(spec).size
    if flat.size != size or size not in flat.shape:
        raise ValueError(
            f"{spec} takes a vector of {size:,} values; got shape {flat.shape}. "
            "Check num_layers, bidirectional and bias"
        )
    with _arrays.on_device(_arrays.device_of(flat)):
        return Weights(spec, flat.astype(weights_dtype(flat.dtype), order="C").reshape(size))


def to_arrays(w: Weights) -> np.ndarray:
    refuse_unless(w.spec, "cuDNN", _HOLDS)
    return np.asarray(w.to("cpu").flat)
