"""`save`: every writer behind one door."""

import importlib
from pathlib import Path

from cuprnn._writing import replacing
from cuprnn.convert._formats import PathLike, as_path
from cuprnn.spec import check_choice
from cuprnn.weights import Weights

WRITERS = {"cuprnn": "own", "safetensors": "safetensors", "npz": "npz", "onnx": "onnx"}  # format: module
_BY_SUFFIX = {".npz": "npz", ".onnx": "onnx"}
_ONLY_READ = (".pt", ".pth", ".jit", ".h5", ".hdf5", ".keras", ".msgpack", ".t7", ".bson", ".jld2", ".xml")


def save(w: Weights, path: PathLike, format: str | None = None) -> None:
    """Write weights to a file. If anything fails, a file already at `path` stays as it was.

    Args:
        w: Weights on any device.
        path: The file.
        format: `"cuprnn"`: safetensors under PyTorch's names, with the spec and a format version in its
            metadata. It holds every spec. `"safetensors"` or `"npz"`: a state dict that `torch.nn`
            takes. `"onnx"`: a runnable model. `None` is `"npz"` or `"onnx"` if `path` ends so, and
            otherwise `"cuprnn"`.

    Raises:
        Unsupported: The format cannot express `w.spec`. The message names the fields.
    """
    if not isinstance(w, Weights):
        raise TypeError(f"w must be cuprnn.Weights; got {type(w).__name__}. The call is save(w, path)")
    format = format_for(as_path(path), format)
    with replacing(path) as draft:
        write(w, draft, format)


def format_for(path: Path, format: str | None) -> str:
    if format is not None:
        check_choice("format", format, tuple(WRITERS))
        return format
    if path.suffix.lower() in _ONLY_READ:
        raise ValueError(
            f"{path}: {path.suffix} files are read but not written. End the name in .safetensors or .npz "
            "(a state dict for PyTorch) or .onnx, or name the format"
        )
    return _BY_SUFFIX.get(path.suffix.lower(), "cuprnn")


def write(w: Weights, path: Path, format: str) -> None:
    writer = importlib.import_module(f"cuprnn.convert._formats.{WRITERS[format]}")
    writer.write(w if w.device == "cpu" else w.to("cpu"), path)
