"""The file at which to start, for models that are several files."""

import contextlib
import re
from pathlib import Path

from cuprnn.convert._formats.foreign import DISTRIBUTED_CHECKPOINT, ORBAX
from cuprnn.convert._guards import Damaged, check_depth
from cuprnn.convert._paths import Location, Member, inside

SHARD_INDEX = r".+\.(safetensors|bin)\.index\.json"
MAIN_FILES = (
    *(r"saved_model\.pb", r"model\.json", r"model\.weights\.h5", r"policy\.pth", r".+\.index"),
    *(r"model\.safetensors(\.index\.json)?", r"pytorch_model\.bin(\.index\.json)?", r"model_weights\.ckpt"),
)
"""The names that frameworks give to the main file of a folder. The first that is there counts."""
# These have no signature of their own, so only their names tell what they belong to.
_COMPANIONS = {
    r"(.+)\.(data-\d{5}-of-\d{5}|meta)": r"\1.index",
    r"(keras_metadata|fingerprint)\.pb": "saved_model.pb",
    r"saved_model\.pbtxt": "variables/variables.index",
    r"group\d+-shard\d+of\d+(\.bin)?|weights\.bin": "model.json",
    r"(.+)\.weights\.bin": r"\1.json",
    r"(.+)-\d{5}-of-\d{5}\.(safetensors|bin)": r"\1.\2.index.json",
}
_CONFIGURATION = r"(model_)?config\.(json|ya?ml)"
_WEIGHTS = r".+\.(safetensors|bin|pth?|ckpt|nemo|onnx|tflite|keras|h5|msgpack)"
_OF_ORBAX = ("_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt", ".zarray")
_LISTED = 5


def main_file(path: Location) -> Location:
    """For a folder, a checkpoint's prefix or one of a model's lesser files, its main file; else `path`."""
    if path.is_dir():
        return _main_file_in(path, 0)
    if not path.is_file():
        index = path.parent / f"{path.name}.index"
        return index if index.is_file() else path
    if path.name in _OF_ORBAX:
        raise Damaged(f"this is part of {ORBAX}")
    for pattern, main in _COMPANIONS.items():
        if match := re.fullmatch(pattern, path.name):
            name = match.expand(main)
            has_main = (path.parent / name).is_file()
            is_common_name = path.name.endswith((".meta", "weights.bin"))
            if has_main and is_common_name and name.endswith(".json"):
                has_main = b"weightsManifest" in (path.parent / name).read_bytes()
            if has_main:
                return beside(path.parent, name)
            if not is_common_name:
                raise Damaged(f"it is one part of a model, and needs {name} beside it")
    return path


def beside(folder: Location, name: str) -> Location:
    """As `inside`. A hub's cache alone may link out of the folder, from a snapshot to the model's blobs."""
    if isinstance(folder, Path) and Path(name).name == name:
        snapshots, file = folder.resolve().parent, folder / name
        if snapshots.name == "snapshots" and file.resolve().parent == snapshots.parent / "blobs":
            return file
    return inside(folder, name)


def _main_file_in(folder: Location, depth: int) -> Location:
    check_depth(depth)
    held = {item.name: item for item in folder.iterdir() if not item.name.startswith((".", "__MACOSX"))}
    files = sorted(name for name, item in held.items() if item.is_file())
    folders = sorted(name for name, item in held.items() if item.is_dir())
    if any(name.endswith(".distcp") for name in files):
        raise Damaged(f"this is {DISTRIBUTED_CHECKPOINT}")
    has_configuration = any(re.fullmatch(_CONFIGURATION, name) for name in files)
    for pattern in (*MAIN_FILES, *[SHARD_INDEX, _WEIGHTS] * has_configuration):
        names = [name for name in files if re.fullmatch(pattern, name)]
        if len(names) == 1:
            return beside(folder, names[0])
        if names and "checkpoint" in files:  # it says which is the latest
            return inside(folder, "checkpoint")
        if names:
            raise _no_choice(folder, names)
    if any((place / name).is_file() for place in (folder, *(held[n] for n in folders)) for name in _OF_ORBAX):
        raise Damaged(f"this is {ORBAX}")
    manifests = [name for name in files if name.endswith(".json") and f"{name[:-5]}.weights.bin" in files]
    if len(manifests) == 1:
        return inside(folder, manifests[0])
    models = [name for name in files if not re.fullmatch(r"(?i).*\.(md|txt)|licen[cs]e", name)]
    if len(folders) == 1:
        with contextlib.suppress(*[Damaged] if models else []):  # the model may be one of these files
            return _main_file_in(folder / folders[0], depth + 1)
    models = models or files
    if isinstance(folder, Member) and len(models) == 1 and not folders:
        return folder / models[0]
    raise _no_choice(folder, files + folders)


def _no_choice(folder: Location, names: list[str]) -> Damaged:
    listed = ", ".join(names[:_LISTED]) + (", ..." if len(names) > _LISTED else "") or "nothing"
    if isinstance(folder, Member):
        return Damaged(f"an archive that holds {listed}; unpack it and name the file that has the weights")
    return Damaged(
        f"is a folder, and {folder.name or '.'} holds {listed}; name the file that has the weights"
    )
