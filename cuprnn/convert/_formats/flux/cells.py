"""Recognising Flux's cells: by type in a model, by field names in a `Flux.state`, by shapes in a list."""

from collections.abc import Iterator, Mapping
from typing import Any

from cuprnn.convert._assemble import cell_of, weights_dtype
from cuprnn.convert._formats.flux.tree import Struct
from cuprnn.convert._found import Found, Stored
from cuprnn.convert._guards import Damaged
from cuprnn.convert._layouts import flux as layout
from cuprnn.convert._layouts.flux import CANDIDATE
from cuprnn.spec import Spec
from cuprnn.weights import Weights

_GATES = {"LSTMCell": 4, "GRUCell": 3, "GRUv3Cell": 3, "RNNCell": 1}
_FIELDS = {"σ", "Wi", "Wh", CANDIDATE, "b", "bias", "state0", "h", "c"}


def is_cell(struct: Struct) -> bool:
    """Whether it is, or may be, a recurrent cell. `why_not` has the last word."""
    has_matrices = all(isinstance(struct.fields.get(name), Stored) for name in ("Wi", "Wh"))
    return has_matrices or (struct.is_from_flux and struct.name in _GATES)


def why_not(cell: Struct) -> str | None:
    """The reason why this is not one of Flux's cells with its weights, if there is one."""
    fields = _fields(cell)
    if cell.kind and cell.name not in _GATES:
        return f"{cell.kind} is not one of Flux's cells"
    if others := [
        name for name, value in fields.items() if name not in _FIELDS and isinstance(value, Stored)
    ]:
        return f"it has arrays that Flux's cells lack: {', '.join(others)}"
    if not all(
        isinstance(fields.get(name), Stored) and len(fields[name].shape) == 2 for name in ("Wi", "Wh")
    ):
        return "its weights are not plain matrices; a model must be moved to the CPU before it is saved"
    rows, size = fields["Wi"].shape[0], fields["Wh"].shape[1]
    if not cell.kind and rows not in (size, 3 * size, 4 * size):
        return f"none of Flux's cells has {rows} rows for {size} units"
    return None


def _fields(cell: Struct) -> dict[str, Any]:
    fields = dict(cell.fields)
    if isinstance(fields.get("state0"), Struct):
        fields["state0"] = list(fields["state0"].fields.values())
    return fields


def found(name: str, cell: Struct, assumed: Mapping[str, str]) -> Found:
    fields, assumed, unsupported = _fields(cell), dict(assumed), {}
    (rows, inputs), size = fields["Wi"].shape, fields["Wh"].shape[1]
    arrays = {key: fields[key] for key in ("Wi", "Wh", CANDIDATE) if key in fields}
    if (bias := layout.bias_of(fields)) is not None:
        arrays["b"] = bias
    states = layout.states_of(fields)
    _check_shapes(name, cell, arrays, rows, size)
    if cell.kind and not cell.is_from_flux:
        assumed["cell"] = f"{cell.kind} is taken to compute what Flux's {cell.name} does"

    kind, activation = cell_of(rows, size), None
    is_one_state = all(isinstance(state, Stored) and state.shape in ((size,), (size, 1)) for state in states)
    if states and (not is_one_state or len(states) != 1 + (kind == "lstm")):
        states, unsupported["learned_state"] = [], "its initial state is not one vector for every sequence"
    if kind == "rnn_tanh":
        function = fields["σ"].name.lstrip("#") if isinstance(fields.get("σ"), Struct) else ""
        activation = layout.ACTIVATIONS.get(function)
        if not function:
            assumed["activation"] = "the file holds the cell's arrays, but not its function"
        elif activation is None:
            unsupported["activation"] = f"it is {function}"
        elif activation == "hard_sigmoid_6":
            assumed["activation"] = "hardσ is hard_sigmoid_5 in early versions of NNlib, then hard_sigmoid_6"
    spec = Spec(
        kind,
        inputs,
        size,
        bias="none" if bias is None else "input",
        learned_state=bool(states),
        reset_after=CANDIDATE not in arrays,
        activation=activation,
    )

    def read() -> Weights:
        table = {key: array.read() for key, array in arrays.items()}
        return layout.from_arrays(table | {"state0": [state.read() for state in states]}, **vars(spec))

    dtype = weights_dtype(*(array.dtype for array in (*arrays.values(), *states)))
    return Found(name, spec, dtype, read, assumed=assumed, unsupported=unsupported)


def _check_shapes(name: str, cell: Struct, arrays: Mapping[str, Stored], rows: int, size: int) -> None:
    allowed: dict[str, list[tuple[int, ...]]]
    allowed = {"Wh": [(rows, size)], "b": [(rows,), (rows, 1)], CANDIDATE: [(size, size)]}
    if CANDIDATE in arrays:
        allowed["Wh"].append((2 * size, size))
    elif cell.name == "GRUv3Cell":
        raise Damaged(f"{name} is a GRUv3Cell without {CANDIDATE}")
    if cell.kind and rows != _GATES[cell.name] * size:
        raise Damaged(f"{name} is a {cell.name} of {size} units, but its Wi has {rows} rows")
    for key, shapes in allowed.items():
        if key in arrays and (shape := getattr(arrays[key], "shape", None)) not in shapes:
            raise Damaged(f"{key} of {name} has shape {shape} where {shapes[0]} is needed")


def runs_in(values: Struct) -> Iterator[tuple[str, Struct]]:
    """The cells in a saved `params(model)`, a bare list of arrays, each with the key of its first."""
    keys, arrays = list(values.fields), list(values.fields.values())
    if values.kind or not all(key.isdecimal() for key in keys):
        return
    shapes = [array.shape if isinstance(array, Stored) else () for array in arrays]
    for start, (inputs, recurrent, bias) in enumerate(zip(shapes, shapes[1:], shapes[2:], strict=False)):
        if len(inputs) != 2 or len(recurrent) != 2 or bias != inputs[:1]:
            continue
        rows, size = inputs[0], recurrent[1]
        after = shapes[start + 3 : start + 5]
        names = ["Wi", "Wh", "b"]
        if (rows, recurrent[0], after[:1]) == (3 * size, 2 * size, [(size, size)]):
            names += [CANDIDATE, "state0"] if after[1:] == [(size, 1)] else [CANDIDATE]
        elif recurrent[0] != rows or rows not in (size, 3 * size, 4 * size):
            continue
        else:
            states = ["h", "c"] if rows == 4 * size else ["h"]
            if after[: len(states)] in ([(size,)] * len(states), [(size, 1)] * len(states)):
                names += states
        yield keys[start], Struct("", dict(zip(names, arrays[start:], strict=False)))
