"""The input and output arrays of `cuprnn run`."""

import contextlib
from pathlib import Path

import numpy as np

from cuprnn._writing import replacing
from cuprnn.convert._formats import npz
from cuprnn.convert._guards import Damaged, blaming, naming
from cuprnn.convert._paths import Member
from cuprnn.convert._source import Source


def read_array(path: Path, name: str) -> np.ndarray:
    """The numbers in an npy file, or in an npz file's only array or its array `name`."""
    content = Member.holding(path.read_bytes())  # once and in order, since it may be a pipe
    with naming(path), blaming("npy"), contextlib.ExitStack() as cleanup:
        arrays = npz.arrays_in(Source(content, cleanup))
        if name not in arrays and len(arrays) != 1:
            raise Damaged(f"expected an npy file, or an npz file with an array named {name!r}")
        array = arrays[name] if name in arrays else next(iter(arrays.values()))
        if array.dtype.kind not in "fiub":
            raise Damaged(f"expected real numbers; got {array.dtype}")
        return np.asarray(array.read())


def write_array(path: Path, array: np.ndarray, name: str) -> str:
    """Write npz, with the array as `name`, if the path ends so, and else npy. Returns which."""
    format = "npz" if path.suffix.lower() == ".npz" else "npy"
    with replacing(path) as draft, draft.open("wb") as file:
        if format == "npz":
            np.savez(file, **{name: array})  # type: ignore[arg-type]
        else:
            np.save(file, array)
    return format
