"""`save`: every writer behind one door."""

from pathlib import Path

from cuprnn._arguments import check_choice
from cuprnn._errors import Unsupported
from cuprnn._writing import replacing
from cuprnn.convert._assemble import as_torch, map_parts
from cuprnn.convert._formats import PathLike, as_path
from cuprnn.convert._guards import require
from cuprnn.convert._wiring import Wiring
from cuprnn.stack import Stack
from cuprnn.weights import Weights

_FORMATS = ("cuprnn", "safetensors", "npz", "onnx")
_STATE_DICTS = ("safetensors", "npz")
_BY_SUFFIX = {".npz": "npz", ".onnx": "onnx"}
_ONLY_READ = (".pt", ".pth", ".jit", ".h5", ".hdf5", ".keras", ".msgpack", ".t7", ".bson", ".jld2", ".xml")


def save(w: Weights | Stack, path: PathLike, format: str | None = None) -> None:
    """Write weights to a file. If anything fails, a file already at `path` stays as it was.

    Args:
        w: Weights or a `Stack`, on any device.
        path: The file.
        format: `"cuprnn"`: safetensors under PyTorch's names, with the spec and a format version in its
            metadata. It holds every spec. `"safetensors"` or `"npz"`: a state dict that `torch.nn`
            takes. `"onnx"`: a runnable model. `None` is `"npz"` or `"onnx"` if `path` ends so, and
            otherwise `"cuprnn"`.

    Raises:
        Unsupported: The format cannot express `w.spec`. The message names the fields.
    """
    if not isinstance(w, Weights | Stack):
        raise TypeError(f"w must be cuprnn.Weights or a Stack, as in save(w, path); got {type(w).__name__}")
    format = format_for(as_path(path), format)
    with replacing(path) as draft:
        write(w, draft, format, _as_its_module_calls(w, format))


def format_for(path: Path, format: str | None) -> str:
    if format is not None:
        check_choice("format", format, _FORMATS)
        return format
    if path.suffix.lower() in _ONLY_READ:
        raise ValueError(
            f"{path}: {path.suffix} files are read but not written. End the name in .safetensors or .npz "
            "(a state dict for PyTorch) or .onnx, or name the format"
        )
    return _BY_SUFFIX.get(path.suffix.lower(), "cuprnn")


def write(w: Weights | Stack, path: Path, format: str, called: Wiring | None = None) -> None:
    """`called` is how the model that `w` came from calls it. Every format keeps that, or refuses."""
    w = w if w.device == "cpu" else w.to("cpu")
    if format in _STATE_DICTS:
        w = map_parts(as_torch, w)
    if format == "onnx":
        writer = require("cuprnn.convert._formats.onnx.writer", "writing an ONNX file").write
    else:
        from cuprnn.convert._formats import own  # safetensors is slow to import

        writer = own.write_npz if format == "npz" else own.write
    writer(w, path, called or Wiring())


def _as_its_module_calls(w: Weights | Stack, format: str) -> Wiring:
    """Weights that come from a module of `cuprnn.torch` remember its options."""
    options = getattr(w, "module_options", {})
    if rate := options.get("zoneout"):
        raise Unsupported(
            f"no file holds zoneout={rate}, which these weights' module has. To save the parameters alone, "
            f"pass cuprnn.Weights(w.spec, w.flat), and give zoneout={rate} to each call"
        )
    if format == "onnx" and not isinstance(output := options.get("output", "all"), str):
        raise Unsupported(
            f"ONNX's layers give only h at every step, but these weights' module has output={output}. "
            "To save them so, pass cuprnn.Weights(w.spec, w.flat)"
        )
    return Wiring(axes="BTI" if options.get("batch_first") else "", last_only=options.get("output") == "last")
