"""Weights that a file holds as integers."""

import numpy as np
from numpy.typing import ArrayLike

ROUNDS_INPUTS = (
    "its weights are dequantised; the runtime also rounds what it multiplies them by, so its outputs differ"
)


def dequantised(steps: np.ndarray, scale: ArrayLike, zero: ArrayLike) -> np.ndarray:
    """In float32. A damaged scale or zero point cannot make the result larger than `steps`."""
    scale, zero = (np.broadcast_to(np.asarray(a, "float32"), steps.shape) for a in (scale, zero))
    with np.errstate(all="ignore"):
        return np.asarray((steps.astype("float32") - zero) * scale)
