"""For layouts that keep each layer in a table of named arrays, with one bias on the input side."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.convert._assemble import Fields, Part, assemble, cell_of
from cuprnn.spec import Spec
from cuprnn.weights import Weights

_T = TypeVar("_T")
Table = Mapping[str, Any]


def as_tables(layers: Any, layout: str) -> list[Table]:
    """One table per layer, from a list of them or from a lone one."""
    tables = list(layers) if isinstance(layers, list | tuple) else [layers]
    if not tables or not all(isinstance(table, Mapping) for table in tables):
        got = ", ".join(type(table).__name__ for table in tables) or "an empty list"
        raise TypeError(f"the {layout} layout is one mapping from names to arrays per layer; got {got}")
    return tables


def entry(table: Table, name: str) -> object:
    if name not in table:
        raise ValueError(f"{name} is missing among {', '.join(map(str, table)) or 'no entries'}")
    return table[name]


def matrix(table: Table, name: str) -> Array:
    array = _arrays.as_array(entry(table, name), name)
    if array.ndim != 2:
        raise ValueError(f"{name} must be a matrix; got shape {array.shape}")
    return array


def vector(value: object, name: str) -> Array:
    """A vector, which frameworks also hold as a single row or column."""
    array = _arrays.as_array(value, name)
    if array.size not in array.shape:
        raise ValueError(f"{name} must be a vector, a row or a column; got shape {array.shape}")
    return array.reshape(-1)


def joined(arrays: Sequence[Array]) -> Array:
    with _arrays.on_device(_arrays.device_of(arrays[0])):
        return _arrays.namespace(arrays[0]).concatenate(arrays)


def agreed(field: str, values: Sequence[_T]) -> _T:
    """The value that every layer of a stack has."""
    if len(set(values)) > 1:
        raise ValueError(f"the layers differ in {field}, so they are not one stack; convert them one by one")
    return values[0]


def stack_of(parts: Sequence[Part], shown: Fields, given: Fields) -> Weights:
    """Weights with the spec that the parts imply, that the layout has `shown`, and the caller has `given`."""
    first = parts[0]
    rows, hidden_size = first["weight_hh"].shape
    implied = {
        "cell": cell_of(rows, hidden_size),
        "input_size": first["weight_ih"].shape[1],
        "hidden_size": hidden_size,
        "num_layers": len(parts) // (2 if shown.get("bidirectional") else 1),
        "bias": "input" if "bias_ih" in first else "none",
        "peephole": "weight_ch" in first,
        "learned_state": "h0" in first,
        "layer_norm": "ln_ih" in first,
    }
    return assemble(Spec(**{**implied, **shown, **given}), parts)
