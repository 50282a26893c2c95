"""One module per file format, with `read(source) -> Contents`, imported when such a file is met."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from cuprnn.convert._formats.sniff import sniff
from cuprnn.convert._found import Contents
from cuprnn.convert._guards import FileError, naming
from cuprnn.convert._source import Source

PathLike: TypeAlias = str | os.PathLike[str]

FORMATS = {  # module: what people call it
    "safetensors": "safetensors",
    "npz": "npz",
    "torch": "PyTorch",
    "keras": "Keras",
    "onnx": "ONNX",
    "flax": "Flax",
    "dl4j": "Deeplearning4j",
    "torch7": "Torch7",
    "flux": "Flux",
    "tmva": "TMVA",
}


class Opened(NamedTuple):
    path: Path
    format: str
    contents: Contents

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """The context for a lazy read, in which errors name the file."""
        return naming(self.path, self.format)


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path; got {type(path).__name__}")
    return Path(path)


@contextlib.contextmanager
def open_file(path: PathLike) -> Iterator[Opened]:
    """Find the format of `path` from its content and list what it holds."""
    path = as_path(path)
    if path.is_dir():
        raise FileError(f"{path}: is a folder; name the file in it that holds the weights")
    if path.exists() and not path.is_file():
        raise FileError(f"{path}: is not a regular file")
    with contextlib.ExitStack() as cleanup:
        source = Source(path, cleanup)
        with naming(path, "model"):
            module = sniff(source)
        with naming(path, FORMATS[module]):
            contents = importlib.import_module(f"{__name__}.{module}").read(source)
        yield Opened(path, FORMATS[module], contents)
