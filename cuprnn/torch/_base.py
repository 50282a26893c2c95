"""`RNNBase`: the module that `LSTM`, `GRU`, `RNN` and `Recurrent` are."""

import dataclasses
import numbers
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from cuprnn import backends
from cuprnn._arguments import check_choice, check_flag, check_rate
from cuprnn._core.checkpoint import spacing
from cuprnn._core.outputs import checked_output
from cuprnn._core.state import named_tuple
from cuprnn.spec import Spec, cell_name, is_built_in
from cuprnn.stack import refuse_stack
from cuprnn.torch import _call
from cuprnn.torch._errors import KindError
from cuprnn.torch._module import FlatModule, as_flag, attribute_of
from cuprnn.torch._parameters import names_by_direction
from cuprnn.torch._watch import CellWatch
from cuprnn.weights import Weights

OWN_OPTIONS = {
    "recurrent_dropout": 0.0,
    "zoneout": 0.0,
    "output": "all",
    "backend": "auto",
    "checkpoint": None,
}
_AS_IN_THE_SPEC = ("input_size", "hidden_size", "proj_size", "num_layers", "bidirectional")
_OPTIONS = {"batch_first": False, "dropout": 0.0, **OWN_OPTIONS}


class RNNBase(FlatModule, torch.nn.RNNBase):
    """What `LSTM`, `GRU`, `RNN` and `Recurrent` share. The options stay attributes, and may be changed.

    Args:
        spec: The function that the parameters define.
        batch_first: Swaps T and B in the input, the output, `mask` and `reset`.
        dropout: Between layers, in training mode.
        recurrent_dropout: One mask per sequence on the h that enters the recurrent product.
        zoneout: Each unit keeps its old value with this probability. Eval mode takes the expectation.
        output: `"all"`, or `"last"` for the top layer's final h, (B, ·). Or a tuple that names states and
            taps, for a tuple of the top layer's at every step.
        backend: `"auto"`, `"fused"`, `"cudnn"`, `"cpu"` or `"reference"`.
        checkpoint: Keep only the states of every so many steps for backward. `True` chooses how many.
        device: Where the parameters are made.
        dtype: Their type.
    """

    checkpoint: int | bool | None = None  # for the pickles of release 0.1
    _option_values = operator.attrgetter("training", *_OPTIONS, "checkpoint.__class__")  # True equals 1

    def __init__(
        self,
        spec: Spec,
        *,
        batch_first: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        output: str | tuple[str, ...] = "all",
        backend: str = "auto",
        checkpoint: int | bool | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        spacing.checked(checkpoint)
        check_choice("backend", backend, ("auto", *backends.NAMES))
        self.output, self.backend, self.checkpoint = checked_output(spec, output), backend, checkpoint
        self.batch_first = check_flag("batch_first", as_flag(batch_first))
        self.dropout = _checked_dropout(dropout, spec)
        self.recurrent_dropout = check_rate("recurrent_dropout", recurrent_dropout)
        self.zoneout = check_rate("zoneout", zoneout)
        if dropout and spec.num_layers == 1:
            warnings.warn(
                "dropout acts between layers, so it does nothing with num_layers=1. "
                "A non-zero dropout expects num_layers greater than 1",
                stacklevel=3,
            )
        self._take_spec(spec)
        self._make_parameters(device, dtype)

    @classmethod
    def from_weights(cls, w: Weights, **options: Any) -> Self:
        """A module with a copy of `w`, on its device. `options` are those of `RNNBase`."""
        refuse_stack(w, f"{cls.__name__}.from_weights")
        if not isinstance(w, Weights):
            raise TypeError(f"w must be cuprnn.Weights, from init or load; got {type(w).__name__}")
        family = cell_name(w.spec).partition("_")[0].upper() if is_built_in(w.spec) else "Recurrent"
        if getattr(cls, "_family", family) != family:
            raise ValueError(f"w is for the cell {w.spec.cell!r}; use {family}.from_weights")
        module = cls.__new__(cls)
        defaults = {"device": w.device, "dtype": getattr(torch, w.dtype.name)}
        defaults["zoneout"] = getattr(w, "module_options", {}).get("zoneout", 0.0)
        RNNBase.__init__(module, w.spec, **defaults | options)
        module._copy_in(w)
        return module

    def to_weights(self) -> Weights:
        """A copy of the parameters on the CPU, for `cuprnn.save` or the functional API."""
        w, names = super().to_weights(), ("batch_first", "output", "zoneout")
        changed = {name: getattr(self, name) for name in names if getattr(self, name) != _OPTIONS[name]}
        return _WeightsOfModule(w, changed) if changed else w

    # No argument is keyword-only, since the older ONNX exporter passes every default by position.
    def forward(
        self,
        input: Any,
        hx: Any = None,
        lengths: Any = None,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
        seed: int | Tensor | None = None,
        first_step: int = 0,
        given: Mapping[str, Tensor | float] | None = None,
    ) -> tuple[Any, Any]:
        """Run the layers. Returns the output and the final h, (h, c) for an LSTM, or a `Cell`'s named tuple.

        Args:
            input: (T, B, I), (T, I) for one sequence, or PyTorch's `PackedSequence`.
            hx: In the form of the final state, each part (L·D, B, ·). `None` is the learned state, or zeros.
            lengths: B integers in 0..T, in any order. Best on the host: a GPU tensor costs a wait.
            mask: (T, B) bool. A false step leaves the state as it is, and its output is zero.
            reset: (T, B) bool. True cuts between t − 1 and t, as if the pieces were run apart.
            seed: Fixes the random masks. `None` draws it from PyTorch's generator.
            first_step: The time of the input's first step, so that calls with one `seed` continue each other.
            given: The cell's given values, each (B, *shape), or without B if all sequences share it.
        """
        is_own = self._layout.is_own
        if torch.compiler.is_compiling():
            if is_own:
                self._cell_watch.check()
            y, *states = _call.checked(
                self, self._in_use(), input, hx, lengths, mask, reset, seed, first_step, given
            )
        else:
            y, *states = _call.guarded(self, input, hx, lengths, mask, reset, seed, first_step, given)
        return y, self._state_type(*states) if is_own else tuple(states) if len(states) > 1 else states[0]

    def extra_repr(self) -> str:
        fields = dataclasses.fields(Spec)[3:]  # all after the cell and the two sizes
        settings = [(field.name, getattr(self.spec, field.name), field.default) for field in fields]
        settings += [(name, getattr(self, name), default) for name, default in _OPTIONS.items()]
        changed = [f"{name}={value!r}" for name, value, default in settings if value != default]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])

    @property
    def all_weights(self) -> list[list[Any]]:
        """The parameters of each layer and direction."""
        return [[attribute_of(self, name) for name in names] for names in self._all_weights]

    @property
    def _flat_weights(self) -> list[Any]:
        """`torch.nn` keeps this list up to date by hand, and libraries read and write it."""
        return _FlatWeights(_attribute(self, name) for name in self._flat_weights_names)

    @_flat_weights.setter
    def _flat_weights(self, values: Sequence[Any]) -> None:
        pairs = zip(self._flat_weights_names, values, strict=True)
        if changed := [name for name, value in pairs if not _is_attribute(self, name, value)]:
            raise ValueError(f"_flat_weights follows the attributes; set {changed[0]} instead")

    def _init_flat_weights(self) -> None:
        pass

    def _weights_have_changed(self) -> bool:
        return False

    def _take_spec(self, spec: Spec) -> None:
        super()._take_spec(spec)
        vars(self).update(
            {name: getattr(spec, name) for name in _AS_IN_THE_SPEC},
            mode=cell_name(spec) if self._layout.is_own else cell_name(spec).upper(),
            bias=spec.bias != "none",
        )
        self._all_weights = names_by_direction(spec)
        self._flat_weights_names = [name for names in self._all_weights for name in names]
        self._flat_weight_refs = []
        if self._layout.is_own:
            names = self._layout.state_names
            self._state_type = type(named_tuple("State", names, names))
            self._cell_watch = CellWatch(spec)

    def _options(self) -> tuple[Any, ...]:
        """What `checked_options` takes."""
        others = self.backend, self.output, self.checkpoint
        if not self.training:
            return False, 0.0, 0.0, self.zoneout, *others
        dropout = (
            0.0 if self.num_layers == 1 or (self.dropout == 1 and not self._layout.is_own) else self.dropout
        )
        rates = dropout, self.recurrent_dropout, self.zoneout
        return rates != (0, 0, 0), *rates, *others

    def _in_use(self) -> list[Any]:
        parameters = FlatModule._in_use(self)
        if self.dropout != 1 or not self.training:
            return parameters
        # The operator has no dropout of 1. The upper layers then see zeros, as they do without input weights.
        return [
            parameter * 0
            if name.startswith("weight_ih") and not name.startswith("weight_ih_l0")
            else parameter
            for name, parameter in zip(self._names, parameters, strict=True)
        ]


class _WeightsOfModule(Weights):
    """They remember the options that change inference, so that no file drops them unnoticed."""

    __slots__ = ("module_options",)

    def __init__(self, w: Weights, options: dict[str, Any]) -> None:
        super().__init__(w.spec, w.flat)
        self.module_options = options

    def to(self, device: str | None = None, dtype: Any = None) -> Weights:
        return _WeightsOfModule(super().to(device, dtype), self.module_options)

    def member(self, index: int) -> Weights:
        return _WeightsOfModule(super().member(index), self.module_options)


class _FlatWeights(list[Any]):
    """A copy, so a weight that was put into it would never be used."""

    def __setitem__(self, index: Any, value: Any) -> None:
        if self[index] is not value:
            raise ValueError("_flat_weights follows the attributes; set the weight's attribute instead")


def _checked_dropout(value: Any, spec: Spec) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise KindError(f"dropout should be a number in range [0, 1]; got {value!r}")
    return float(value) if is_built_in(spec) else check_rate("dropout", value)


def _attribute(module: torch.nn.Module, name: str) -> Any:
    return attribute_of(module, name) if "." in name else getattr(module, name, None)


def _is_attribute(module: torch.nn.Module, name: str, value: Any) -> bool:
    """A parametrization computes a new tensor each time."""
    return _attribute(module, name) is value or torch.nn.utils.parametrize.is_parametrized(module, name)
