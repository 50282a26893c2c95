"""`Spec`: which function a set of weights defines."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

__all__ = ["Spec"]

GATE_LETTERS = {"lstm": "ifgo", "gru": "rzn", "rnn_tanh": "h", "rnn_relu": "h"}
MERGES = ("concat", "sum", "mul", "mean")
BIASES = ("both", "input", "recurrent", "none")
ACTIVATIONS = ("tanh", "sigmoid", "relu", "softsign", "identity", "hard_sigmoid_5", "hard_sigmoid_6")
_FLAGS = ("bidirectional", "reverse", "skip_input", "learned_state", "reset_after", "peephole", "layer_norm")
_DEFAULT_EPS = 1e-5


@dataclass(frozen=True)
class Spec:
    """The function that a set of weights defines. Equal functions have equal specs.

    Attributes:
        cell: `"lstm"`, `"gru"`, `"rnn_tanh"` or `"rnn_relu"`.
        input_size: Width I of x.
        hidden_size: Width H of the state.
        num_layers: Layers in the stack.
        bidirectional: Every layer runs in both directions.
        reverse: One direction, from each sequence's end. Outputs stay aligned with inputs.
        merge: How a layer joins its directions: `"concat"`, `"sum"`, `"mul"` or `"mean"`.
            One value, or one per layer.
        bias: `"both"`, `"input"`, `"recurrent"` or `"none"`. `True` and `False` mean both and none.
        proj_size: LSTM: h and y are projected to this width, which is below H. 0 is no projection.
        skip_input: The first layer has no input matrix and adds x to every gate. Needs I = H.
        learned_state: The weights hold `h0` (and `c0`), used where no state is passed.
        reset_after: GRU: `False` resets h before the recurrent product.
        activation: Acts on the candidate and on c. `None` is the cell's usual. One of `"tanh"`,
            `"sigmoid"`, `"relu"`, `"softsign"`, `"identity"`, `"hard_sigmoid_5"`, `"hard_sigmoid_6"`.
        gate_activation: Acts on the gates, with the same choices. `None` is the sigmoid.
        peephole: LSTM: i and f see the old c, and o the new, through `weight_ch`.
        cell_clip: LSTM: the new c is clamped to ± this before anything uses it.
        layer_norm: Normalise both products, and an LSTM's c on its way to h.
        layer_norm_eps: Added to the variance.
    """

    cell: str
    input_size: int
    hidden_size: int
    num_layers: int = 1
    _: KW_ONLY
    bidirectional: bool = False
    reverse: bool = False
    merge: str | Sequence[str] = "concat"
    bias: str | bool = "both"
    proj_size: int = 0
    skip_input: bool = False
    learned_state: bool = False
    reset_after: bool = True
    activation: str | None = None
    gate_activation: str | None = None
    peephole: bool = False
    cell_clip: float | None = None
    layer_norm: bool = False
    layer_norm_eps: float = _DEFAULT_EPS

    def __post_init__(self) -> None:
        self._check_fields()
        self._check_combinations()
        self._normalise()

    @property
    def directions(self) -> int:
        """D: 2 if bidirectional, else 1."""
        return 2 if self.bidirectional else 1

    @property
    def num_gates(self) -> int:
        """G: 4 for an LSTM, 3 for a GRU, 1 for a plain RNN."""
        return len(GATE_LETTERS[self.cell])

    @property
    def state_size(self) -> int:
        """Width of h: the projection's size if there is one, else H."""
        return self.proj_size or self.hidden_size

    @property
    def output_size(self) -> int:
        """Width of y."""
        return self.layer_input_size(self.num_layers)

    def layer_merge(self, layer: int) -> str:
        """How `layer` joins its directions."""
        return self.merge if isinstance(self.merge, str) else self.merge[layer]

    def layer_input_size(self, layer: int) -> int:
        """Width of what `layer` takes."""
        if layer == 0:
            return self.input_size
        return self.state_size * (self.directions if self.layer_merge(layer - 1) == "concat" else 1)

    def __repr__(self) -> str:
        fields = self.__dataclass_fields__
        changed = (f"{key}={value!r}" for key, value in vars(self).items() if value != fields[key].default)
        return f"Spec({', '.join(changed)})"

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check_fields(self) -> None:
        check_choice("cell", self.cell, tuple(GATE_LETTERS))
        for name, least in (("input_size", 1), ("hidden_size", 1), ("num_layers", 1), ("proj_size", 0)):
            self._set(name, check_integer(name, getattr(self, name), least))
        for name in _FLAGS:
            self._set(name, check_flag(name, getattr(self, name)))
        if isinstance(self.bias, bool | np.bool_):
            self._set("bias", "both" if self.bias else "none")
        check_choice("bias", self.bias, BIASES)
        for name in ("activation", "gate_activation"):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), ACTIVATIONS)
        if self.cell_clip is not None:
            self._set("cell_clip", _check_positive("cell_clip", self.cell_clip))
        self._set("layer_norm_eps", _check_positive("layer_norm_eps", self.layer_norm_eps))
        per_layer = isinstance(self.merge, list | tuple)
        if per_layer and len(self.merge) != self.num_layers:
            raise ValueError(f"merge must be one value or {self.num_layers}, one per layer; got {self.merge}")
        for merge in self.merge if per_layer else [self.merge]:
            check_choice("merge", merge, MERGES)

    def _check_combinations(self) -> None:
        for name in ("proj_size", "peephole", "cell_clip"):
            if getattr(self, name) and self.cell != "lstm":
                raise ValueError(f"{name} is for an LSTM, but cell is {self.cell!r}; leave it out")
        if not self.reset_after and self.cell != "gru":
            raise ValueError(f"reset_after=False is for a GRU, but cell is {self.cell!r}; leave it out")
        if self.gate_activation is not None and self.num_gates == 1:
            raise ValueError(f"gate_activation is set, but {self.cell!r} has no gates; use activation")
        if self.layer_norm and not self.reset_after:
            raise ValueError("layer_norm needs reset_after=True: it normalises one whole recurrent product")
        if self.bidirectional and self.reverse:
            raise ValueError("reverse=True is a single direction; leave it out when bidirectional=True")
        if self.proj_size >= self.hidden_size:
            raise ValueError(
                f"proj_size must be below hidden_size ({self.hidden_size}), or 0 for none; "
                f"got {self.proj_size}"
            )
        if self.skip_input and self.input_size != self.hidden_size:
            raise ValueError(
                f"skip_input adds x to the gates, so input_size must equal hidden_size "
                f"({self.hidden_size}); got {self.input_size}"
            )

    def _normalise(self) -> None:
        if self.num_gates == 1 and self.activation is not None:
            self._set("cell", "rnn_relu" if self.activation == "relu" else "rnn_tanh")
        if self.activation == ("relu" if self.cell == "rnn_relu" else "tanh"):
            self._set("activation", None)
        if self.gate_activation == "sigmoid":
            self._set("gate_activation", None)
        if not self.layer_norm:
            self._set("layer_norm_eps", _DEFAULT_EPS)
        if not self.bidirectional:
            self._set("merge", "concat")
        elif not isinstance(self.merge, str):
            self._set("merge", self.merge[0] if len(set(self.merge)) == 1 else tuple(self.merge))


def activations_of(spec: Spec) -> tuple[str, str]:
    """The candidate's and the gates' activation, with the defaults filled in."""
    usual = "relu" if spec.cell == "rnn_relu" else "tanh"
    return spec.activation or usual, spec.gate_activation or "sigmoid"


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")
    return int(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def check_number(name: str, value: Any) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite; got {value}")
    return float(value)


def check_seed(seed: Any) -> int:
    checked = check_integer("seed", seed, 0)
    if checked >> 64:
        raise ValueError(f"seed must be below 2**64; got {checked}")
    return checked


def check_rate(name: str, value: Any) -> float:
    rate = value if type(value) is float else check_number(name, value)
    if not 0 <= rate < 1:
        raise ValueError(f"{name} must be at least 0 and below 1; got {value}")
    return rate


def _check_positive(name: str, value: Any) -> float:
    if check_number(name, value) <= 0:
        raise ValueError(f"{name} must be above 0; got {value}")
    return float(value)
