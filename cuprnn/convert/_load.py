"""`inspect`, `load` and `tensors`: reading any format through one door."""

import collections
import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cuprnn import _arrays
from cuprnn._errors import Unsupported
from cuprnn.convert import _pick, _select
from cuprnn.convert._formats import Opened, PathLike, open_file
from cuprnn.convert._found import Found, LayerInfo, distinct
from cuprnn.convert._guards import FileError
from cuprnn.convert._pick import Model
from cuprnn.convert._select import Choice
from cuprnn.convert._wiring import listing
from cuprnn.spec import activations_of
from cuprnn.stack import Stack
from cuprnn.weights import Weights

_ABSENCE = (
    "The model has none of its framework's recurrent layers. If it has a cell of its own, take the arrays "
    "from cuprnn.convert.tensors and pass them to from_arrays"
)


class AssumptionWarning(UserWarning):
    """`load` had to guess something that the file does not record."""


def inspect(path: PathLike) -> list[LayerInfo]:
    """The recurrent layers in a file, in the model's order. The format is found from the content.

    Where there are none, a warning gives the cause.

    Raises:
        FileError: The file is empty, truncated, damaged or of an unknown format.
    """
    with open_file(path) as file:
        layers = layers_of(file)
    _warn(file, omissions(file))
    if not layers:
        warnings.warn(file.about(absence(file)), stacklevel=2)
    return [layer.info() for layer in layers]


def load(
    path: PathLike,
    layer: Choice = None,
    *,
    device: str = "cpu",
    dtype: DTypeLike | None = None,
    **overrides: Any,
) -> Weights | Stack:
    """Read recurrent weights from a file of any supported format. Nothing in the file is run.

    Args:
        path: The file, a model's folder or a checkpoint's prefix. Its format is found from its content.
        layer: A name or an index from `inspect`, or a list of them that run in turn. The end of a name is
            enough if no other name ends so. `None` takes all, if the file shows that they run in turn.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`.
        dtype: `None` keeps the file's.
        **overrides: Fields of `Spec` that replace what the file says or what was assumed. Among several
            layers, one value goes to those that leave the field open, or else to all. A list has one each.

    Returns:
        `Weights`, or a `Stack` for layers that differ in size, cell or direction.

    Raises:
        FileError: The file is empty, truncated, damaged, unknown or without recurrent layers.
        Unsupported: The layer does something that `Spec` cannot express, or the file leaves a field open
            that has no usual value, such as a plain RNN's activation.
        ValueError: `layer` is wrong or ambiguous. The message lists the candidates. Or the model does more
            than run these layers in turn.

    Warns:
        AssumptionWarning: The file holds weights alone, so a gated cell has its framework's default
            activations, and takes x forwards.
    """
    device, dtype = _arrays.as_device(device), None if dtype is None else _arrays.as_dtype(dtype)
    with open_file(path) as file:
        model = read_model(file, layer, overrides)
    with _about(file):
        model.check_one_mask()
    _warn(file, guesses(model.layers))
    w = model.weights
    return w if device == "cpu" and (dtype is None or dtype == w.dtype) else w.to(device, dtype)


def tensors(path: PathLike, prefix: str = "") -> dict[str, np.ndarray]:
    """The arrays in a file that belong to no recurrent layer, such as embeddings and heads.

    Args:
        path: The file. Its format is found from its content.
        prefix: Read only the arrays whose names start with this.
    """
    with open_file(path) as file, file.reading():
        wanted = {name: read for name, read in file.contents.tensors.items() if name.startswith(prefix)}
        return {name: _native(read()) for name, read in wanted.items()}


def _warn(file: Opened, sentences: list[str]) -> None:
    for sentence in sentences:
        warnings.warn(file.about(sentence), AssumptionWarning, stacklevel=3)


def _native(array: np.ndarray) -> np.ndarray:
    return np.require(array, array.dtype.newbyteorder("="), ["C", "W", "O", "E"])


def layers_of(file: Opened) -> list[Found]:
    """The file's layers, under names that differ."""
    if file.contents.skipped and not file.contents.layers:
        raise FileError(file.about("; ".join(omissions(file))))
    names = distinct(layer.name for layer in file.contents.layers)
    return [layer.amended(name=name) for layer, name in zip(file.contents.layers, names, strict=True)]


def absence(file: Opened) -> str:
    """Why a file has no layer, and what to do."""
    names = list(file.contents.tensors)
    sample = f" among its {len(names)} arrays, such as {', '.join(map(repr, names[:3]))}" if names else ""
    advice = file.contents.absence or _ABSENCE
    return f"no recurrent layer was found in this {file.format} file{sample}. {advice}"


def omissions(file: Opened) -> list[str]:
    """One sentence for each reason why something that looks recurrent is not among the layers."""
    names = collections.defaultdict(list)
    for name, why in file.contents.skipped.items():
        names[why].append(repr(name))
    return [
        f"{listing(those)} cannot be read as {'a layer:' if len(those) == 1 else 'layers: for each,'} {why}"
        for why, those in names.items()
    ]


def read_model(file: Opened, layer: Choice, overrides: Mapping[str, object]) -> Model:
    """The chosen layers as one model, unless the file shows that it does not run them in turn."""
    _select.check_fields(overrides)
    layers = layers_of(file)
    if not layers:
        raise FileError(file.about(absence(file)))
    with _about(file):
        try:
            if layer is None and file.contents.skipped:
                raise ValueError(
                    f"not all of the model can be read; pass layer, {_select.candidates(layers)}"
                )
            indices = _pick.indices_of(layers, layer)
        except ValueError as error:
            raise ValueError(". ".join([str(error), *omissions(file)])) from None
        chain = _pick.chain_of(layers, indices, overrides)
    with file.reading():
        return _pick.model_of(file.contents, chain)


def guesses(layers: Sequence[LayerInfo], flag: str = "") -> list[str]:
    """One sentence for each thing that was assumed, however many of the layers share it."""
    names = collections.defaultdict(list)
    for info in layers:
        for field, why in info.assumed.items():
            names[field, assumed_value(info, field), why].append(repr(info.name))
    return [
        f"assumed {field}={value!r} for {', '.join(those)}: {why}. Pass {flag}{field} to confirm or change it"
        for (field, value, why), those in names.items()
    ]


def assumed_value(info: LayerInfo, field: str) -> object:
    """The field's value, with the usual activations spelled out."""
    spelled = dict(zip(("activation", "gate_activation"), activations_of(info.spec), strict=True))
    return spelled.get(field, getattr(info.spec, field))


@contextlib.contextmanager
def _about(file: Opened) -> Iterator[None]:
    try:
        yield
    except (ValueError, Unsupported) as error:
        raise type(error)(file.about(error)) from None
