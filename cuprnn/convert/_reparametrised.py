"""Parameters that PyTorch stores in pieces: weight norm, spectral norm, pruning and weight drop."""

import re
from collections.abc import Callable, Mapping

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.convert._assemble import weights_dtype
from cuprnn.convert._found import Stored

_SUFFIXED = re.compile(r"(?P<name>.+)_(?P<piece>g|v|u|orig|mask|raw)")
_PARAMETRISED = re.compile(r"(?P<module>(.*\.)?)parametrizations\.(?P<name>[^.]+)\.(?P<piece>.+)")


def split(name: str) -> tuple[str, str]:
    """The parameter that an array belongs to, and which piece of it this is: `""` for the whole."""
    if match := _PARAMETRISED.fullmatch(name):
        return match["module"] + match["name"], match["piece"]
    if match := _SUFFIXED.fullmatch(name):
        return match["name"], match["piece"]
    return name, ""


def joined(name: str, pieces: Mapping[str, Stored]) -> Stored:
    """The parameter as the module computes it in evaluation mode."""
    if "raw" in pieces:  # weight drop may also store a copy with its last mask applied
        return pieces["raw"]
    if list(pieces) == [""]:
        return pieces[""]
    for names, combine in _RECIPES.items():
        if set(names) == set(pieces) - {""}:
            return _computed(combine, [pieces[piece] for piece in names])
    raise ValueError(f"{name} is computed from {', '.join(pieces)} by code that is not in the file")


def _computed(combine: Callable[..., Array], pieces: list[Stored]) -> Stored:
    dtype = weights_dtype(pieces[0].dtype)

    def read() -> Array:
        arrays = [piece.read() for piece in pieces]
        with _arrays.on_device(_arrays.device_of(arrays[0])):
            return combine(*(array.astype("float64") for array in arrays)).astype(dtype)

    return Stored(pieces[0].shape, dtype, read)


def _weight_norm(v: Array, g: Array) -> Array:
    """g has one value for each slice that was normalised, and so shows the axes of the norm."""
    axes = tuple(axis for axis in range(v.ndim) if g.ndim == 0 or g.shape[axis] == 1)
    return v * _fitting(g, v) / (v * v).sum(axes, keepdims=True) ** 0.5


def _spectral_norm(weight: Array, u: Array, v: Array) -> Array:
    return weight / (u @ (weight if len(u) == len(weight) else weight.T) @ v)


def _pruned(weight: Array, mask: Array) -> Array:
    return weight * _fitting(mask, weight)


def _fitting(factor: Array, weight: Array) -> Array:
    """Raises rather than let the product grow beyond the weight's shape."""
    return _arrays.namespace(factor).broadcast_to(factor, weight.shape)


_RECIPES: dict[tuple[str, ...], Callable[..., Array]] = {
    ("v", "g"): _weight_norm,
    ("original1", "original0"): _weight_norm,
    ("orig", "u", "v"): _spectral_norm,
    ("original", "0._u", "0._v"): _spectral_norm,
    ("orig", "mask"): _pruned,
}
