"""The arrays that `cuprnn run` reads and writes."""

import contextlib
import json
from pathlib import Path

import numpy as np

from cuprnn._writing import replacing
from cuprnn.convert._formats import npz
from cuprnn.convert._guards import Damaged, blaming, naming
from cuprnn.convert._paths import Member
from cuprnn.convert._run import table, wav
from cuprnn.convert._source import ZIP_STARTS, Source
from cuprnn.convert._wiring import listing

_DELIMITERS = {"csv": ",", "tsv": "\t", "txt": " "}
_NOT_WRITTEN = ("wav", "json", "xlsx", "xls", "ods", "mat", "h5", "pt", "pkl", "parquet", "safetensors", "gz")


def given(path: Path, width: int, options: table.Options) -> tuple[dict[str, np.ndarray], str]:
    """x with the other arrays of its npz file, and for a table or sound, a description."""
    return _read(path, "x", width, options)


def expected(path: Path, shape: tuple[int, ...], axes: str, decimal: str | None) -> np.ndarray:
    """The array that a y of this shape is to match."""
    arrays, has_rows = _read(path, "y", shape[axes.index("H")], table.Options(decimal=decimal))
    return arrays["y"].T if has_rows and axes.endswith("T") else arrays["y"]


def _read(path: Path, name: str, width: int, options: table.Options) -> tuple[dict[str, np.ndarray], str]:
    """The content gives the format. `width` is how many columns a table should have."""
    data = path.read_bytes()  # once and in order, since it may be a pipe
    with naming(path):
        if data.startswith((np.lib.format.MAGIC_PREFIX, *ZIP_STARTS)):
            if options.columns or options.skip_lines:
                raise Damaged("--columns and --skip-lines are for CSV and WAV files, and this is NumPy's")
            return _from_numpy(data, name), ""
        if data.startswith((b"RIFF", b"RIFX", b"RF64")):
            with blaming("WAV"):
                sound, rate = wav.read(data)
            return {name: _channels(sound, width, options)}, f"sound at {rate:,} Hz"
        text = data.decode(json.detect_encoding(data), "replace")  # only names have letters outside ASCII
        if "\0" in text:
            raise Damaged("it is not npy, npz, WAV or text. Save a table as CSV")
        values, where = table.read(text, width, options)
        return {name: values}, where


def _from_numpy(data: bytes, name: str) -> dict[str, np.ndarray]:
    with blaming("npy"), contextlib.ExitStack() as cleanup:
        arrays = npz.arrays_in(Source(Member.holding(data), cleanup, npz.read))
        if not arrays:
            raise Damaged("this archive holds no arrays. Save a spreadsheet as CSV")
        if len(arrays) == 1:
            arrays = {name: arrays.popitem()[1]}
        if name not in arrays:
            raise Damaged(f"expected an array named {name!r}; it has {listing(map(repr, arrays))}")
        arrays = arrays if name == "x" else {name: arrays[name]}
        for key, array in arrays.items():
            if array.dtype.kind not in "fiub":
                raise Damaged(f"{key} must be real numbers; got {array.dtype}")
        return {key: np.asarray(array.read()) for key, array in arrays.items()}


def _channels(sound: np.ndarray, width: int, options: table.Options) -> np.ndarray:
    count = sound.shape[1]
    if options.columns:
        return sound[:, table.picked(options.columns, (), count)]
    if count != width:
        repair = "Compute the model's features, and give those"
        repair = "Pick channels with --columns" if count > width else repair
        raise Damaged(
            f"expected {width} values for each step, but the sound's channels give {count}. {repair}"
        )
    return sound


def format_for(path: Path, shape: tuple[int, ...], axes: str) -> str:
    """The format that the name asks for, if it can hold such a y."""
    format = path.suffix[1:].lower()
    if format in _NOT_WRITTEN:
        raise ValueError(
            f"{path}: y is not written as {path.suffix}; end the name in .npy, .npz, .csv or .tsv"
        )
    if format in _DELIMITERS and sum(n > 1 for n, axis in zip(shape, axes, strict=True) if axis != "H") > 1:
        raise ValueError(f"{path}: a table holds one sequence, and y has several; end the name in .npy")
    return format if format in (*_DELIMITERS, "npz") else "npy"


def write(path: Path, y: np.ndarray, axes: str, overwrite: bool) -> str:
    """Returns the format."""
    format = format_for(path, y.shape, axes)
    with replacing(path, overwrite) as draft, draft.open("wb") as file:
        if format == "npy":
            np.save(file, np.ascontiguousarray(y))
        elif format == "npz":
            np.savez(file, y=np.ascontiguousarray(y))
        else:
            width, delimiter = y.shape[axes.index("H")], _DELIMITERS[format]
            rows = np.moveaxis(y, axes.index("H"), -1).reshape(-1, width)
            header = delimiter.join(f"y{index}" for index in range(width))
            digits = 17 if y.dtype == np.float64 else 9
            np.savetxt(file, rows, f"%.{digits}g", delimiter, header=header, comments="")
    return format
