"""One module per file format, with `read(source) -> Contents`, imported when such a file is met."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from cuprnn.convert._formats.entry import main_file
from cuprnn.convert._formats.sniff import sniff
from cuprnn.convert._found import Contents
from cuprnn.convert._guards import FileError, blaming, naming, one_line, require, within
from cuprnn.convert._source import Source

PathLike: TypeAlias = str | os.PathLike[str]

FORMATS = {  # module: what people call it
    "safetensors": "safetensors",
    "npz": "npz",
    "torch": "PyTorch",
    "keras_hdf5": "Keras",
    "tensorflow": "TensorFlow",
    "tflite": "TensorFlow Lite",
    "json_models": "JSON",
    "onnx": "ONNX",
    "flax": "Flax",
    "dl4j": "Deeplearning4j",
    "torch7": "Torch7",
    "flux": "Flux",
    "tmva": "TMVA",
    "shards": "sharded checkpoint",
    "archives": "archive",
    "compressed": "compressed",
}


class Opened(NamedTuple):
    path: Path
    contents: Contents

    @property
    def format(self) -> str:
        return self.contents.format

    def about(self, sentence: object) -> str:
        return one_line(f"{self.path}: {sentence}")

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """The context for a lazy read, in which errors name the file."""
        with naming(self.path), blaming(self.format):
            yield


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path; got {type(path).__name__}")
    return Path(path)


@contextlib.contextmanager
def open_file(path: PathLike) -> Iterator[Opened]:
    """Find the format of `path` from its content and list what it holds."""
    path = as_path(path)
    if path.exists() and not path.is_file() and not path.is_dir():
        raise FileError(f"{path}: is not a regular file")
    with contextlib.ExitStack() as cleanup:
        with naming(path):
            main = main_file(path)
            with within("" if main is path else main.name):
                contents = Source(main, cleanup, read_any).contents()
        yield Opened(path, contents)


def read_any(source: Source) -> Contents:
    """What a file of any format holds."""
    with blaming("model"):
        module = sniff(source)
    with blaming(FORMATS[module]):
        article = "an" if module == "onnx" else "a"
        reader = require(f"{__name__}.{module}", f"reading {article} {FORMATS[module]} file")
        contents: Contents = reader.read(source)
    return contents._replace(format=contents.format or FORMATS[module])
