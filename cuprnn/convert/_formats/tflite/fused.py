"""The operators that run a whole LSTM or plain RNN. An LSTM has a matrix per gate, in the order i f g o."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuprnn.convert._assemble import Fields, Part, assemble, weights_dtype
from cuprnn.convert._combine import join_directions
from cuprnn.convert._formats.graphs.terms import Refused, Run, Term
from cuprnn.convert._formats.quantisation import ROUNDS_INPUTS
from cuprnn.convert._formats.tflite.model import Operator
from cuprnn.convert._found import Found
from cuprnn.convert._state_dict import spec_of

OPERATORS = {  # where each direction's weights start among the inputs, and which inputs no Spec covers
    "LSTM": ([1], range(20, 24)),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": ([1], range(20, 24)),
    "BIDIRECTIONAL_SEQUENCE_LSTM": ([1, 18], range(39, 48)),
    "RNN": ([1], range(0)),
    "UNIDIRECTIONAL_SEQUENCE_RNN": ([1], range(0)),
    "BIDIRECTIONAL_SEQUENCE_RNN": ([1, 5], range(9, 12)),
}
_ORIGINAL = "; load the model that it was made from"
QUANTISED = f"it is quantised, and computes in integers{_ORIGINAL}"
_ACTIVATIONS = {0: "identity", 1: "relu", 2: "hard_tanh", 3: "relu6", 4: "tanh"}
_LSTM_ARRAYS = 17
_BATCH_FIRST = "the operator takes x as (B, T, I), as batch_first=True does"
_KEEPS_STATE = "the interpreter carries the state from one call to the next, until its variables are reset"


def read(run: Run, operator: Operator, args: Sequence[Term | None], takes_floats: bool) -> None:
    """Give `run` the operator's layers."""
    starts, extras = OPERATORS[operator.kind]
    is_lstm = operator.kind.endswith("LSTM")
    if not takes_floats:
        raise Refused(QUANTISED)
    if any(args[extras.start : extras.stop]):
        what = "takes a second input" if len(starts) == 2 else "normalises each gate apart"
        raise Refused(f"it {what}, which no Spec covers{_ORIGINAL}")
    if operator.option("KernelType") or operator.option("DiagonalRecurrentTensors"):
        raise Refused(f"it is a basic or a diagonal LSTM, which is not read{_ORIGINAL}")
    time_first = "SEQUENCE" not in operator.kind or operator.option("TimeMajor")
    notes = (_KEEPS_STATE,) if time_first else (_KEEPS_STATE, _BATCH_FIRST)
    sides = [
        _side(run.name, args[start : start + (_LSTM_ARRAYS if is_lstm else 3)], operator, index == 1, notes)
        for index, start in enumerate(starts)
    ]
    run.layers = sides if len(sides) == 1 else join_directions(run.name, sides[0], sides[1])
    run.x, run.axis, run.directions = args[0], 0 if time_first else 1, len(sides)
    if len(sides) == 1 or operator.option("MergeOutputs"):
        run.layouts = {0: "T B DH" if time_first else "B T DH"}
    if args[0] and "SEQUENCE" not in operator.kind:
        run.x, run.layouts = Term("steps", args[0]), {0: "B H"}


def _side(
    name: str, args: Sequence[Term | None], operator: Operator, reverse: bool, notes: tuple[str, ...]
) -> Found:
    constants = [arg.constant for arg in args if arg and arg.constant]
    if len(constants) < len(list(filter(None, args))):
        raise Refused(f"its weights are not constants in the file{_ORIGINAL}")
    arrays: list[Any] = [arg and arg.value() for arg in args]
    code = operator.option("FusedActivationFunction")
    fields: Fields = {"reverse": reverse, "activation": _ACTIVATIONS.get(code)}
    unsupported = {} if code in _ACTIVATIONS else {"activation": f"it is TensorFlow Lite's number {code}"}
    if len(arrays) == _LSTM_ARRAYS:
        part, fields["cell_clip"] = _lstm_part(arrays), max(operator.option("CellClip"), 0) or None
        if "weight_hr" in part and (np.any(arrays[16]) or operator.option("ProjClip") > 0):
            unsupported["projection"] = "it has a bias or a clip"
        if "weight_hr" in part and len(part["weight_hr"]) >= part["weight_hr"].shape[-1]:
            raise Refused(f"its projection does not narrow h, as proj_size must{_ORIGINAL}")
    else:
        part = dict(zip(("weight_ih", "weight_hh", "bias_ih"), arrays, strict=True))
    spec = spec_of({f"{kind}_l0": array.shape for kind, array in part.items()}, **fields)
    for constant in constants:
        constant.claim()
    notes += (ROUNDS_INPUTS,) * any(constant.is_quantised for constant in constants)
    dtype = weights_dtype(*(array.dtype for array in part.values()))
    return Found(name, spec, dtype, lambda: assemble(spec, [part]), unsupported=unsupported, notes=notes)


def _lstm_part(arrays: Sequence[Any]) -> Part:
    groups = {
        "weight_ih": arrays[0:4],
        "weight_hh": arrays[4:8],
        "weight_ch": arrays[8:11],
        "bias_ih": arrays[11:15],
    }
    part = {
        # Without an input gate, i = 1 − f, which is the sigmoid of f's negated weights.
        kind: np.concatenate([-forget if first is None else first, forget, *rest])
        for kind, (first, forget, *rest) in groups.items()
        if forget is not None
    }
    return part if arrays[15] is None else part | {"weight_hr": arrays[15]}
