"""What one LSTM, GRU or RNN node computes."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from onnx import NodeProto

from cuprnn.convert._assemble import Fields, Part, assemble, weights_dtype
from cuprnn.convert._combine import join_directions
from cuprnn.convert._formats.graphs.cells import fed_state_notes
from cuprnn.convert._formats.graphs.terms import NotConstant, Refused, Run, Term
from cuprnn.convert._formats.onnx.activations import names_in
from cuprnn.convert._formats.onnx.graph import Scope
from cuprnn.convert._formats.onnx.tensor import Attributes
from cuprnn.convert._formats.quantisation import ROUNDS_INPUTS, dequantised
from cuprnn.convert._found import Found
from cuprnn.convert._guards import Damaged
from cuprnn.convert._layouts.onnx import directions_of, fields_of
from cuprnn.convert._wiring import Mask
from cuprnn.spec import ACTIVATIONS, Spec
from cuprnn.weights import Weights

CELLS = {"LSTM": "lstm", "GRU": "gru", "RNN": "rnn_tanh", "DynamicQuantizeLSTM": "lstm"}
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "h0", "c0", "P", "W_scale", "W_zero", "R_scale", "R_zero")
_OUTPUTS = ("T D B H", "D B H", "D B C"), ("B T D H", "B D H", "B D C")  # by the attribute `layout`
_REVERSED = {b"forward": [False], b"reverse": [True], b"bidirectional": [False, True]}
_USUAL = {"lstm": ["sigmoid", "tanh", "tanh"], "gru": ["sigmoid", "tanh"], "rnn_tanh": ["tanh"]}
_SYMMETRIC_GATES = ("sigmoid", "hard_sigmoid_5", "hard_sigmoid_6")  # 1 − f(a) = f(−a)


def read(run: Run, node: NodeProto, scope: Scope, term_of: Callable[[str], Term]) -> None:
    """Give `run` the node as a layer, or as two where its directions differ. Its weights must be constant."""
    name = run.name
    inputs, attributes = dict(zip(_INPUTS, node.input, strict=False)), scope.attributes(node)
    arrays = {key: a for key in "WRBP" if (a := scope.take(inputs.get(key, ""))) is not None}
    is_quantised = node.op_type == "DynamicQuantizeLSTM"
    for key in "WR" * is_quantised:  # (D, I, G·H), with a scale for each direction or each column
        factors = (scope.take(inputs[f"{key}_{what}"]) for what in ("scale", "zero"))
        spread = [np.reshape(0 if a is None else a, (len(arrays[key]), 1, -1)) for a in factors]
        arrays[key] = dequantised(arrays[key], *spread).swapaxes(1, 2)
    fields = fields_of(arrays)
    directions = _REVERSED.get(attributes.get("direction", b"forward"), [])
    stated = (CELLS[node.op_type], attributes.get("hidden_size", fields["hidden_size"]), len(directions))
    if stated != (fields["cell"], fields["hidden_size"], len(arrays["R"])):
        raise Damaged(f"node {name!r} has attributes that do not fit its R of shape {arrays['R'].shape}")
    states, fed, unsupported = _initial_states(inputs, attributes, scope, arrays["R"].shape)
    notes = fed_state_notes("node", [state[0] for state in fed])
    notes += [ROUNDS_INPUTS] * is_quantised
    if scope.branches:
        notes.append(f"the node runs only in {', within '.join(reversed(scope.branches))}")
    if attributes.get("layout"):
        notes.append("the node takes x as (B, T, I), as batch_first=True does")
    if inputs.get("sequence_lens"):
        notes.append("the node takes each sequence's length, as lengths does")
    if np.isfinite(attributes.get("clip", np.inf)):
        unsupported["clip"] = "ONNX clamps the input of every activation, which cell_clip does not"
    fields |= {"bidirectional": False, "learned_state": bool(states)}
    if fields["cell"] == "gru":
        fields["reset_after"] = bool(attributes.get("linear_before_reset"))
    width = len(_USUAL[fields["cell"]])
    functions = names_in(attributes) or _USUAL[fields["cell"]] * 2
    if len(functions) < width * len(directions):
        raise Damaged(f"node {name!r} lists {len(functions)} activations, not {width * len(directions)}")
    sides, dtype = [], weights_dtype(*(array.dtype for array in arrays.values()))
    for index, reverse in enumerate(directions):
        chosen, refused = _activations(functions[index * width :][:width], attributes)
        spec = Spec(**fields, **chosen, reverse=reverse)
        weights = functools.partial(_side, spec, index, arrays, states, bool(attributes.get("input_forget")))
        sides.append(Found(name, spec, dtype, weights, unsupported=unsupported | refused, notes=tuple(notes)))
    run.layers = sides if len(sides) == 1 else join_directions(name, sides[0], sides[1])
    run.x, run.axis, run.directions = term_of(inputs["X"]), int(bool(attributes.get("layout"))), len(sides)
    run.layouts, run.starts = dict(enumerate(_OUTPUTS[run.axis])), [term_of(inputs[state]) for state in fed]
    if lengths := inputs.get("sequence_lens"):
        run.mask = term_of(lengths), Mask("", is_lengths=True)


def _activations(functions: Sequence[str], attributes: Attributes) -> tuple[Fields, dict[str, str]]:
    """One direction's activations as fields of `Spec`, and those that it cannot take."""
    wanted = {"activation": functions[0]}
    if len(functions) > 1:
        wanted = {"gate_activation": functions[0], "activation": functions[1]}
    refused = {field: f"the node's is {name}" for field, name in wanted.items() if name not in ACTIVATIONS}
    if len(functions) == 3 and functions[1] != functions[2]:
        refused["activation"] = f"the node applies {functions[1]} to the candidate but {functions[2]} to c"
    if attributes.get("input_forget") and functions[0] not in _SYMMETRIC_GATES:
        refused["input_forget"] = f"no weights make f = 1 − i with {functions[0]} gates"
    return {field: name for field, name in wanted.items() if field not in refused}, refused


def _initial_states(
    inputs: Mapping[str, str], attributes: Attributes, scope: Scope, shape: Sequence[int]
) -> tuple[dict[str, np.ndarray], list[str], dict[str, str]]:
    """A constant initial state that is not zero, as (D, H) arrays; those fed; what is unsupported."""
    count, rows, hidden_size = shape
    names = ("h0", "c0") if rows == 4 * hidden_size else ("h0",)
    states, fed, unsupported = {name: np.zeros((count, hidden_size)) for name in names}, [], {}
    for name in names:
        source = inputs.get(name, "")
        _check_width(name, scope.declared_width(source), hidden_size)
        try:
            state = scope.take(source, one_row=True)
            _check_width(name, state.shape[2] if state is not None and state.ndim == 3 else 0, hidden_size)
            by_row = _rows_of(state, attributes, count, hidden_size)
        except (NotConstant, ValueError, IndexError):  # the last two: it needed the batch's real size
            fed += [] if scope.is_zero(source) else [name]
            continue
        if (by_row != by_row[0]).any():
            unsupported["learned_state"] = "the node's constant initial state differs from row to row"
        states[name] = by_row[0]
    is_learned = not unsupported and any(state.any() for state in states.values())
    return states if is_learned else {}, fed, unsupported


def _check_width(name: str, width: int, hidden_size: int) -> None:
    """PyTorch exports an LSTM with a projection as a node of that width, and cuts the matrices to fit."""
    if name == "c0" and width > hidden_size:
        raise Refused(
            f"its initial c is {width} wide, but its hidden size is {hidden_size}. That is how PyTorch "
            "miswrites an LSTM with proj_size, which ONNX lacks; use the checkpoint"
        )


def _rows_of(state: np.ndarray | None, attributes: Attributes, count: int, size: int) -> np.ndarray:
    """An initial state as (B, D, H), with B at least 1."""
    if state is None or (state.size and not state.any()):
        return np.zeros((1, count, size))
    state = state.reshape((1,) * (3 - state.ndim) + state.shape)
    by_row = state if attributes.get("layout") else state.swapaxes(0, 1)
    return np.broadcast_to(by_row, (max(len(by_row), 1), count, size))


def _side(
    spec: Spec, index: int, arrays: Mapping[str, np.ndarray], states: Part, couples_gates: bool
) -> Weights:
    (part,) = directions_of({name: array[index : index + 1] for name, array in arrays.items()})
    if couples_gates:  # input_forget: f = 1 − i, which is i's function of the negated weights
        for array in part.values():
            array[spec.hidden_size : 2 * spec.hidden_size] = -array[: spec.hidden_size]
    dtype = weights_dtype(*(array.dtype for array in arrays.values()))
    return assemble(spec, [part | {name: state[index].astype(dtype) for name, state in states.items()}])
