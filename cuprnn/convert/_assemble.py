"""Between `Weights` and the arrays of each layer and direction, and what a target cannot hold."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._errors import Unsupported
from cuprnn._layout import key, layout_of
from cuprnn.spec import Spec, cell_name, is_built_in, variant
from cuprnn.stack import Stack, parts_in
from cuprnn.weights import Weights, narrowed, shapes_of

Part = dict[str, Array]
"""One layer and direction: `weight_ih`, `bias_hh` and so on, with `h0` and `c0` as vectors."""

Fields: TypeAlias = dict[str, Any]
"""Some of the arguments of `Spec`."""

STATES = ("h0", "c0")
KINDS = (
    *("weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh", "weight_ch"),
    *("ln_ih", "ln_hh", "ln_c", "ln_c_bias"),
)
_ALWAYS_HELD = ("bias", "layer_norm_eps")
_CELL_OF_GATES = {4: "lstm", 3: "gru", 1: "rnn_tanh"}


def cell_of(rows: int, hidden_size: int) -> str:
    """The cell whose gates take `rows` rows. A plain RNN counts as tanh."""
    if hidden_size < 1 or rows % hidden_size or rows // hidden_size not in _CELL_OF_GATES:
        raise ValueError(
            f"a recurrent matrix has 4, 3 or 1 blocks of H = {hidden_size} units; got {rows} units. "
            "Is it transposed?"
        )
    return _CELL_OF_GATES[rows // hidden_size]


def weights_dtype(*dtypes: DType) -> DType:
    """The narrowest of the four float types that holds all of `dtypes`."""
    names = {np.dtype(dtype).name for dtype in dtypes}
    if not names <= set(_arrays.DTYPE_NAMES):
        others = ", ".join(sorted(names - set(_arrays.DTYPE_NAMES)))
        raise TypeError(f"weights must be one of {', '.join(_arrays.DTYPE_NAMES)}; got {others}")
    if len(names) == 1:
        return _arrays.as_dtype(names.pop())
    return np.dtype("float64" if "float64" in names else "float32")


def assemble(spec: Spec, parts: Sequence[Mapping[str, Array]], dtype: DType | None = None) -> Weights:
    """Weights from one part per layer and direction, in PyTorch's shapes and gate order.

    Entries that are `None` count as absent. The result is on the device of the arrays.
    """
    if len(parts) != spec.num_layers * spec.directions:
        raise ValueError(
            f"{spec.num_layers} layers in {spec.directions} directions need "
            f"{spec.num_layers * spec.directions} sets of arrays; got {len(parts)}"
        )
    named = {
        key(kind, *divmod(index, spec.directions)): array
        for index, part in enumerate(parts)
        for kind, array in part.items()
        if array is not None and kind not in STATES
    }
    for state in STATES:
        if any(part.get(state) is not None for part in parts):
            rows = [part[state].reshape(1, -1) for part in parts]
            named[state] = _arrays.namespace(rows[0]).stack(rows)
    return from_named(spec, named, dtype)


def from_named(spec: Spec, named: Mapping[str, Array], dtype: DType | None = None) -> Weights:
    """Weights from exactly the arrays that `spec` has. Shapes are checked before anything is allocated."""
    check_shapes(spec, {name: array.shape for name, array in named.items()})
    dtype = weights_dtype(*(array.dtype for array in named.values())) if dtype is None else dtype
    w = Weights.zeros(spec, dtype=dtype, device=next(map(_arrays.device_of, named.values()), "cpu"))
    for name, array in named.items():
        w[name] = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return w


def check_shapes(spec: Spec, shapes: Mapping[str, Sequence[int]]) -> None:
    """`shapes` must be those of the parameters of `spec`, under their names."""
    expected = shapes_of(spec)
    for name, shape in expected.items():
        if name not in shapes:
            raise ValueError(f"{name} is missing for {spec}")
        if tuple(shapes[name]) != shape:
            raise ValueError(f"{name} must have shape {shape} for {spec}; got {tuple(shapes[name])}")
    if extra := [name for name in shapes if name not in expected]:
        raise ValueError(f"{spec} has no place for {', '.join(extra)}")


def parts_of(w: Weights) -> list[Part]:
    """The inverse of `assemble`, as views of a NumPy copy."""
    refuse_unless_separable(w.spec, "a stack of separate layers")
    w, parts = w.to("cpu"), []
    for index in range(w.spec.num_layers * w.spec.directions):
        names = {kind: key(kind, *divmod(index, w.spec.directions)) for kind in KINDS}
        part = {kind: w[name] for kind, name in names.items() if name in w}
        parts.append(part | {state: w[state][index, 0] for state in STATES if state in w})
    return parts


def both_biases(part: Part) -> tuple[np.ndarray, np.ndarray]:
    """The input and the recurrent bias, with zeros for what is absent."""
    zeros = np.zeros(len(part["weight_hh"]), part["weight_hh"].dtype)
    return part.get("bias_ih", zeros), part.get("bias_hh", zeros.copy())


def single_bias(spec: Spec, part: Part, target: str) -> np.ndarray:
    """The one input-side bias that does the work of both, where there is one."""
    bias_ih, bias_hh = both_biases(part)
    if spec.cell == "gru" and spec.reset_after and bias_hh[2 * spec.hidden_size :].any():
        raise Unsupported(
            f"{target} cannot express bias={spec.bias!r}: it has no place for the recurrent bias of a "
            "GRU's candidate, which the reset gate multiplies"
        )
    return summed(bias_ih, bias_hh)


def summed(bias_ih: np.ndarray, bias_hh: np.ndarray) -> np.ndarray:
    """Raises ValueError where the sum is past the type's range."""
    wide = _arrays.accumulator(bias_ih.dtype)
    return narrowed(bias_ih.astype(wide) + bias_hh, bias_ih.dtype, "the sum of the two biases")


def refuse_unless(spec: Spec, target: str, holds: Collection[str], **impossible: bool) -> None:
    """Raise `Unsupported`, naming each field that is not at its default and not among `holds`.

    `impossible` is for fields of which the target has some values, but not this one.
    """
    if not is_built_in(spec):
        raise Unsupported(f"{target} cannot express the cell {cell_name(spec)}; cuprnn's own format can")
    if not spec.input_size:
        raise Unsupported(f"{target} cannot express input_size=0; cuprnn's own format can")
    lost = [name for name in variations(spec) if name not in (*_ALWAYS_HELD, *holds)]
    if lost := lost or [name for name, is_lost in impossible.items() if is_lost]:
        values = ", ".join(f"{name}={getattr(spec, name)!r}" for name in lost)
        raise Unsupported(f"{target} cannot express {values}")


def refuse_unless_separable(spec: Spec, target: str) -> None:
    """For a target that holds any built-in cell, but no ensemble."""
    refuse_unless(spec, target, vars(spec).keys() - {"ensemble"})


def variations(spec: Spec) -> Fields:
    """The fields that have a default, and differ from it."""
    values = ((field, getattr(spec, field.name)) for field in dataclasses.fields(spec))
    return {field.name: value for field, value in values if field.default not in (dataclasses.MISSING, value)}


def with_spec(w: Weights, spec: Spec) -> Weights:
    """The same arrays under `spec`, which may add a learned state of zeros or drop one."""
    if layout_of(spec) == layout_of(w.spec):
        return Weights(spec, w.flat)
    changed = Weights.zeros(spec, dtype=w.dtype, device=w.device)
    for name in changed.keys() & w.keys():
        changed[name] = w[name]
    return changed


def with_both_biases(w: Weights) -> Weights:
    """The same function with both biases or neither."""
    return with_spec(w, variant(w.spec, bias=w.spec.bias != "none"))


def as_torch(w: Weights) -> Weights:
    """The same function as `torch.nn` holds it."""
    refuse_unless(w.spec, "PyTorch", ("num_layers", "bidirectional", "proj_size"))
    return with_both_biases(w)


def map_parts(change: Callable[[Weights], Weights], w: Weights | Stack) -> Weights | Stack:
    return Stack(map(change, parts_in(w))) if isinstance(w, Stack) else change(w)
