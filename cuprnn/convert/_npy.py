"""The input and output arrays of `cuprnn run`."""

from pathlib import Path

import numpy as np

from cuprnn.convert._guards import Damaged, naming
from cuprnn.convert._load import tensors
from cuprnn.convert._save import replacing


def read_array(path: Path, name: str) -> np.ndarray:
    """The numbers in an npy file, or in an npz file's only array or its array `name`."""
    with path.open("rb") as file:
        magic = file.read(6)
    arrays = tensors(path) if magic.startswith(b"PK") else {}
    with naming(path, "npy"):
        if magic == np.lib.format.MAGIC_PREFIX:  # mapping checks the shape against the file first
            arrays = {name: np.array(np.load(path, mmap_mode="r"))}
        if name not in arrays and len(arrays) != 1:
            raise Damaged(f"expected an npy file, or an npz file with an array named {name!r}")
        array = arrays[name] if name in arrays else next(iter(arrays.values()))
        if array.dtype.kind not in "fiub":
            raise Damaged(f"expected real numbers; got {array.dtype}")
    return array


def write_array(path: Path, array: np.ndarray) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        np.save(file, array)
