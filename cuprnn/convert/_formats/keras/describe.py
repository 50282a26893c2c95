"""What a Keras layer computes: from its configuration where there is one, else from its arrays."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuprnn.convert._assemble import Fields, assemble, weights_dtype
from cuprnn.convert._clues import with_named_direction
from cuprnn.convert._combine import join_directions, join_stack
from cuprnn.convert._formats.keras.config import Config
from cuprnn.convert._found import Found, Stored
from cuprnn.convert._guards import Damaged
from cuprnn.convert._layouts.keras import fields_of, fits, is_cudnn, part_of
from cuprnn.convert._wiring import Wiring
from cuprnn.spec import ACTIVATIONS, Spec
from cuprnn.weights import Weights

MERGES = {"concat": "concat", "sum": "sum", "mul": "mul", "ave": "mean"}
_ACTIVATIONS = {name: name for name in ACTIVATIONS}
_ACTIVATIONS |= {"linear": "identity", "celu": "elu", "swish": "silu", "hard_swish": "hard_silu"}
_ACTIVATIONS |= {f"cuprnn>{name}": name for name in ("hard_sigmoid_5", "hard_sigmoid_6")}  # from to_keras
_SAME_EVERYWHERE = ("tanh", "sigmoid", "relu", "softsign", "linear", "selu", "silu", "swish", "relu6")
_CONSTANTS = {"alpha": 0, "negative_slope": 0, "max_value": None, "threshold": 0}  # and what leaves each out
_LAYERS = {"ReLU()": "relu", "ReLU(max_value=6)": "relu6", "ELU(alpha=1)": "elu"}  # given as an activation
_LAYERS |= dict.fromkeys(
    ("LeakyReLU(alpha=0.2)", "LeakyReLU(negative_slope=0.2)", "ReLU(negative_slope=0.2)"), "leaky_relu"
)
_SETTINGS = {"activation": "activation", "gate_activation": "recurrent_activation"}
_NO_CONFIG = "the file has no configuration for it"
_UNKNOWN_SLOPE = "pass hard_sigmoid_5 if Keras 2 wrote the file, or hard_sigmoid_6 for Keras 3"


class Cell(NamedTuple):
    """Kernel, recurrent kernel and perhaps a bias; for a PeepholeLSTMCell, also three vectors i f o."""

    arrays: Sequence[Stored]
    peepholes: Sequence[Stored] = ()

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in self.arrays]

    @property
    def is_whole(self) -> bool:
        return fits(self.shapes)


Sides = Sequence[Sequence[Cell]]
"""The cells of each direction, from the bottom up."""


def sides_of(config: Config, cells: Sequence[Cell]) -> Sides:
    """A layer's cells, in the order of its weights, by direction."""
    first = len(config.sides()[0].cells())
    return [cells[:first], cells[first:]] if len(config.sides()) == 2 else [cells]


def configured(name: str, config: Config, sides: Sides, version: str | None) -> list[Found]:
    """The layer that `config` describes, given the version of Keras that wrote it."""
    expected = [len(side.cells()) for side in config.sides()]
    if [len(cells) for cells in sides] != expected:
        raise Damaged(f"layer {name!r} lacks weights that its configuration calls for")
    stacks: list[list[Found]] = []
    for side, cells in zip(config.sides(), sides, strict=True):
        reverse = bool(side.settings.get("go_backwards"))
        pairs = zip(side.cells(), cells, strict=True)
        stacks.append([_configured_cell(name, *pair, version, reverse) for pair in pairs])
    merge = config.settings.get("merge_mode", "concat")
    settings = config.sides()[0].settings
    notes = ["merge_mode is None: Keras returns the two halves of y apart"] * (merge is None)
    notes += ["Keras carries the state from one call to the next"] * bool(settings.get("stateful"))
    # What a layer's own settings say. The model's configuration adds the rest.
    last_only = not settings.get("return_sequences", True)
    wiring = Wiring(
        axes="TBI" if settings.get("time_major") else "BTI",
        last_only=last_only,
        flips_y=bool(settings.get("go_backwards")) and not last_only,
    )
    layers = _joined(name, stacks, MERGES[merge or "concat"])
    return [layer.adding(*notes).amended(wiring=wiring) for layer in layers]


def guessed(name: str, sides: Sides, version: str | None, **doubts: str) -> list[Found]:
    """The layer that these arrays make under the defaults of the version that wrote them."""
    stacks = [
        [_guessed_cell(name, cell, version, reverse=index == 1, is_alone=len(sides) == 1) for cell in cells]
        for index, cells in enumerate(sides)
    ]
    layers = [layer.adding(assumed=doubts) for layer in _joined(name, stacks, "concat")]
    if len(sides) == 1:
        return [with_named_direction(layer, name.rpartition("/")[2]) for layer in layers]
    return [
        each.adding(assumed={"merge": _NO_CONFIG}) if each.spec.bidirectional else each for each in layers
    ]


def hard_sigmoid_of(version: str) -> str:
    """Keras 3, and its preview numbered 0.x, changed the slope from 1/5 to 1/6."""
    return "hard_sigmoid_5" if version_numbers(version)[0] in (1, 2) else "hard_sigmoid_6"


def _joined(name: str, stacks: Sequence[Sequence[Found]], merge: str) -> list[Found]:
    if len(stacks) == 1:
        return join_stack(name, stacks[0])
    forward, backward = join_stack(f"{name}/forward", stacks[0]), join_stack(f"{name}/backward", stacks[1])
    if len(forward) == len(backward) == 1:
        return join_directions(name, forward[0], backward[0], merge)
    return forward + backward


def _configured_cell(name: str, config: Config, cell: Cell, version: str | None, reverse: bool) -> Found:
    fields, settings = fields_of(cell.shapes) | {"reverse": reverse}, config.settings
    stated = {"cell": config.cell, "hidden_size": settings.get("units")}
    if config.cell == "gru":  # a configuration from before the setting existed resets before
        stated["reset_after"] = bool(settings.get("reset_after", is_cudnn(cell.shapes)))
    if fields | stated != stated | fields or len(cell.arrays) != config.array_count:
        raise Damaged(f"the arrays of layer {name!r}, {cell.shapes}, do not fit its configuration")
    unsupported = {}
    for field in _activation_fields(fields, cell):
        activation = _function_name(settings[_SETTINGS[field]])
        if activation == "hard_sigmoid":
            if writer := version or _version_in(settings):
                fields[field] = hard_sigmoid_of(writer)
            else:
                unsupported[field] = _UNKNOWN_SLOPE
        elif activation == "gelu" and (1,) <= version_numbers(version or "3") < (2, 4):
            unsupported[field] = f"Keras {version} had no gelu, so this is its user's own"
        elif activation in _ACTIVATIONS:
            fields[field] = _ACTIVATIONS[activation]
        else:
            unsupported[field] = f"Keras's {_SETTINGS[field]} is {activation!r}"
    return _found(name, cell, fields | stated, unsupported=unsupported)


def _guessed_cell(name: str, cell: Cell, version: str | None, reverse: bool, is_alone: bool) -> Found:
    fields = fields_of(cell.shapes) | {"reverse": reverse}
    assumed = dict.fromkeys(_activation_fields(fields, cell), _NO_CONFIG)
    has_old_defaults = _has_old_defaults(version, fields)
    if "gate_activation" in assumed and has_old_defaults:
        fields["gate_activation"] = "hard_sigmoid_5"
        assumed["gate_activation"] += f", and this was the default of Keras {version}"
    if fields["cell"] == "gru" and "reset_after" not in fields:
        fields["reset_after"] = not has_old_defaults
        assumed["reset_after"] = f"{_NO_CONFIG}, and no bias whose shape would tell"
    if is_alone:
        assumed["reverse"] = _NO_CONFIG
    return _found(name, cell, fields, assumed=assumed, wiring=Wiring(axes="BTI"))


def _has_old_defaults(version: str | None, fields: Fields) -> bool:
    """Whether gates defaulted to the hard sigmoid, as before Keras 2.3 and TensorFlow 2."""
    if version is None:
        return False
    if version == "2.2.4-tf":  # TensorFlow 1.13 to 2.1 all say this; only 1.x resets before by default
        return fields.get("reset_after") is False
    return (1,) <= version_numbers(version) < (2, 3)


def _version_in(settings: Mapping[str, object]) -> str | None:
    """Each major version has settings that the other lacks."""
    return "2" if {"implementation", "time_major"} & settings.keys() else "3" if "seed" in settings else None


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2]) or (3,)


def _activation_fields(fields: Fields, cell: Cell) -> list[str]:
    """The activations that this cell lets its user choose."""
    if is_cudnn(cell.shapes):
        return []
    return ["activation"] if fields["cell"] == "rnn_tanh" else ["activation", "gate_activation"]


def _function_name(entry: object) -> str:
    if not isinstance(entry, Mapping):
        return "linear" if entry is None else str(entry)
    if entry.get("class_name") == "function":  # not Keras's own, and others' gelu or leaky_relu differ
        name = str(entry.get("config"))
        return name if ">" in name or name in _SAME_EVERYWHERE else f"the function {name}"
    kind, settings = Config.parse(entry)
    if kind == "Activation" and isinstance(settings.get("activation"), str):
        return str(settings["activation"])
    constants = {key: settings[key] for key in _CONSTANTS if settings.get(key) not in (None, _CONSTANTS[key])}
    call = f"{kind}({', '.join(f'{key}={float(value):g}' for key, value in constants.items())})"
    return _LAYERS.get(call, call)


def _found(name: str, cell: Cell, fields: Fields, **remarks: Any) -> Found:
    spec = Spec(**fields, peephole=bool(cell.peepholes))

    def read() -> Weights:
        part = part_of([array.read() for array in cell.arrays])
        if cell.peepholes:
            part["weight_ch"] = np.concatenate([vector.read() for vector in cell.peepholes])
        return assemble(spec, [part])

    dtype = weights_dtype(*(array.dtype for array in (*cell.arrays, *cell.peepholes)))
    return Found(name, spec, dtype, read, **remarks)
