"""Layers among variables that have only their names: Keras's, and the cells of TensorFlow 1's `rnn_cell`."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cuprnn.convert._assemble import Part, assemble, weights_dtype
from cuprnn.convert._clues import counting_order, with_named_direction
from cuprnn.convert._combine import join_directions
from cuprnn.convert._formats.keras import by_name
from cuprnn.convert._formats.keras.by_name import Weight
from cuprnn.convert._formats.keras.config import Config
from cuprnn.convert._formats.tensorflow.graph import Use, uses_in
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._gates import reorder_gates
from cuprnn.convert._wiring import Wiring
from cuprnn.spec import Spec
from cuprnn.weights import Weights

_CELL_VARIABLE = re.compile(
    r"(?P<scope>(.*/)?(?i:\w*(?P<kind>lstm|gru|rnn)_?cell)(_\d+)?)/"
    r"(?P<role>((gates|candidate|projection)/)?(kernel|bias|weights|biases)|w_[ifo]_diag|(input|state)/gamma)",
)
_OLD_ROLES = {"weights": "kernel", "biases": "bias"}  # before TensorFlow 1.2
_KERAS_ROLES = ("kernel", "recurrent_kernel", "bias", *by_name.PEEPHOLES)
_TRAINING_STATE = re.compile(
    r"(Adam|AdamW|Adamax|Nadam|RMS[Pp]rop|SGD|Momentum|Adagrad|Adadelta|Ftrl|ExponentialMovingAverage"
    r"|beta[12]_power|seed_generator_state)(_\d+)?"
)
_NOT_SAVED = "a checkpoint does not record it"
_FORGET_BIAS = (
    "only the graph has the cell's forget_bias and cell_clip, so put the checkpoint's .meta file beside it. "
    "Without one, the default of 1 is added to w.gate('bias_ih_l0', 'f'), where you can correct it"
)
_CLIPPED = "the graph has a cell_clip in this cell, or a proj_clip, which no Spec expresses"
_NO_TANH = "the graph has no tanh in this cell, so pass the activation that it has"
_NOT_A_CELL = "its variables are not those of a plain cell of tf.nn.rnn_cell; they are in `tensors`"
_OPAQUE = "it is cuDNN's opaque vector, whose sizes are not saved; pass it to from_arrays('cudnn', ...)"
_ABSENCE = (
    "No variable is named as a recurrent cell's of Keras or of tf.nn.rnn_cell. If a cell's arrays are there "
    "under other names, take them from cuprnn.convert.tensors and pass them to from_arrays"
)


def read(variables: Sequence[tuple[str, Stored]], graph_def: Callable[[], bytes] = bytes) -> Contents:
    """`graph_def` reads the graph that uses the variables, where there is one."""
    weights = [Weight.named(name, array) for name, array in variables]
    weights = [weight for weight in weights if not any(map(_TRAINING_STATE.fullmatch, weight.path))]
    keras = by_name.flat(_in_keras_order(weights), Config("", {}), None)
    cells: dict[str, dict[str, Stored]] = collections.defaultdict(dict)
    for name, array in variables:
        if name in keras.tensors and (match := _CELL_VARIABLE.fullmatch(name)):
            folder, slash, role = match["role"].rpartition("/")
            cells[match["scope"]][folder + slash + _OLD_ROLES.get(role, role)] = array
    cells = {scope: held for scope, held in cells.items() if f"{scope}/recurrent_kernel" not in keras.tensors}
    uses, scopes = uses_in(graph_def()) if cells else {}, sorted(cells, key=counting_order)
    layers = ((scope, _layer(scope, cells[scope], uses.get(scope, Use()))) for scope in scopes)
    found = {scope: with_named_direction(layer, scope) for scope, layer in layers if layer}
    skipped = {scope: _NOT_A_CELL for scope in cells if scope not in found}
    tensors = {name: read for name, read in keras.tensors.items() if not _is_of(name, found)}
    skipped |= {name: _OPAQUE for name in tensors if name.endswith("opaque_kernel")}
    return Contents([*keras.layers, *_paired(found)], tensors, skipped, _ABSENCE)


def _is_of(name: str, found: Mapping[str, Found]) -> bool:
    match = _CELL_VARIABLE.fullmatch(name)
    return match is not None and match["scope"] in found


def _in_keras_order(weights: Sequence[Weight]) -> list[Weight]:
    """A bundle sorts its keys, which puts the bias first, and the backward side before the forward one."""
    ranks: dict[tuple[str, ...], int] = {}

    def place(weight: Weight) -> tuple[int, bool, int, int]:
        sides = [at for at, name in enumerate(weight.scope) if name.startswith(("forward_", "backward_"))]
        layer = weight.scope[: sides[-1]] if sides and sides[-1] else weight.scope
        is_backward = bool(sides) and weight.scope[sides[-1]].startswith("b")
        role = _KERAS_ROLES.index(weight.role) if weight.role in _KERAS_ROLES else len(_KERAS_ROLES)
        rank = ranks.setdefault(layer, len(ranks))
        return rank, is_backward, ranks.setdefault(weight.scope, len(ranks)), role

    is_sorted = [weight.path for weight in weights] == sorted((w.path for w in weights), key="/".join)
    return sorted(weights, key=place) if is_sorted else list(weights)


def _paired(found: Mapping[str, Found]) -> list[Found]:
    """`bidirectional_dynamic_rnn` puts its cells under `fw` and `bw`. Two stacks stay apart."""
    layers = []
    for scope, layer in found.items():
        forward, backward = (re.sub(r"(^|/)[fb]w/", rf"\1{side}/", scope) for side in ("fw", "bw"))
        if forward == backward or "multi_rnn_cell" in scope or not {forward, backward} <= found.keys():
            layers.append(layer)
        elif scope == forward:
            layers += join_directions(re.sub(r"/?(?<![^/])fw/.*", "", scope) or "rnn", layer, found[backward])
    return layers


def _layer(scope: str, held: Mapping[str, Stored], use: Use) -> Found | None:
    """A cell multiplies x and h, side by side, by one kernel. A GRU has a second for its candidate."""
    kernel = held.get("kernel") or held.get("gates/kernel")
    if kernel is None or len(kernel.shape) != 2:
        return None
    is_lstm = "lstm" in scope.rpartition("/")[2].lower()
    cell = "gru" if "gates/kernel" in held else "lstm" if is_lstm else "rnn_tanh"
    rows, size = kernel.shape[0], kernel.shape[1] // {"lstm": 4, "gru": 2, "rnn_tanh": 1}[cell]
    state = held["projection/kernel"].shape[-1] if "projection/kernel" in held else size
    if cell == "gru":
        shapes = {"gates/kernel": (rows, 2 * size), "gates/bias": (2 * size,)}
        shapes |= {"candidate/kernel": (rows, size), "candidate/bias": (size,)}
    else:
        width = size * (4 if cell == "lstm" else 1)
        shapes = {"kernel": (rows, width), "bias": (width,)}
    if cell == "lstm":
        shapes |= {f"w_{gate}_diag": (size,) for gate in "ifo" if "w_i_diag" in held}
        shapes |= {"projection/kernel": (size, state)} if state < size else {}
    if {role: array.shape for role, array in held.items()} != shapes or not 0 < state < rows:
        return None
    is_backward = "bw" in scope.split("/")
    spec = Spec(
        cell,
        rows - state,
        size,
        bias="input",
        reverse=is_backward,
        reset_after=cell != "gru",
        proj_size=state % size,
        peephole="w_i_diag" in held,
    )
    has_default = cell == "lstm" and "cudnn_compatible" not in scope
    is_known = len(use.forget_biases) == 1
    (forget_bias,) = use.forget_biases if is_known else [float(has_default)]
    assumed = {"activation": _NOT_SAVED} | ({"bias": _FORGET_BIAS} if has_default and not is_known else {})
    assumed |= {"cell_clip": _CLIPPED} if use.is_clipped and cell == "lstm" else {}
    dtype = weights_dtype(*(array.dtype for array in held.values()))
    return Found(
        scope,
        spec,
        dtype,
        lambda: _weights(spec, {role: a.read() for role, a in held.items()}, forget_bias),
        assumed=assumed,
        unsupported={"activation": _NO_TANH} if use.lacks_tanh and cell != "rnn_tanh" else {},
        wiring=Wiring(axes="BTI"),
    )


def _weights(spec: Spec, arrays: Mapping[str, np.ndarray], forget_bias: float) -> Weights:
    kernel, bias = (
        np.concatenate(
            [arrays[name] for name in (role, f"gates/{role}", f"candidate/{role}") if name in arrays], -1
        )
        for role in ("kernel", "bias")
    )
    matrix = kernel.T
    if spec.cell == "lstm":
        matrix, bias = (reorder_gates(array, "igfo", "cuprnn", cell="lstm") for array in (matrix, bias))
        bias[spec.hidden_size : 2 * spec.hidden_size] += forget_bias
    part: Part = {"weight_ih": matrix[:, : spec.input_size], "weight_hh": matrix[:, spec.input_size :]}
    if spec.proj_size:
        part["weight_hr"] = arrays["projection/kernel"].T
    if spec.peephole:
        part["weight_ch"] = np.concatenate([arrays[f"w_{gate}_diag"] for gate in "ifo"])
    return assemble(spec, [part | {"bias_ih": bias}])
