"""`RNNBase`: the module that `LSTM`, `GRU` and `RNN` are."""

import dataclasses
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cuprnn import _arrays, backends
from cuprnn.spec import Spec, check_choice, check_flag, check_rate, check_seed
from cuprnn.torch import _autograd, _direct
from cuprnn.torch._autograd import Operands
from cuprnn.torch._compile import never_compiled
from cuprnn.torch._inputs import Inputs
from cuprnn.torch._job import FunctionalJob
from cuprnn.torch._parameters import FlatLayout, are_views, names_by_direction
from cuprnn.torch._repeat import Repeatable, signature_of
from cuprnn.torch._tensors import FLOAT_DTYPES, tf32_allowed, to_array, to_tensor
from cuprnn.weights import Weights

_RATES = ("dropout", "recurrent_dropout", "zoneout")
_OPTIONS = {"batch_first": False, **dict.fromkeys(_RATES, 0.0), "output": "all", "backend": "auto"}
_settings_of = operator.attrgetter("training", *_OPTIONS)
_NOT_SAVED = ("_layout", "_views", "_last_call")


class RNNBase(torch.nn.Module):
    """What `LSTM`, `GRU` and `RNN` share. The options stay attributes, and may be changed.

    Args:
        spec: The function that the parameters define.
        batch_first: Swaps the first two axes of the input, the output, `mask` and `reset`.
        dropout: Between layers, in training mode.
        recurrent_dropout: One mask per sequence on the h that enters the recurrent product.
        zoneout: Each unit keeps its old value with this probability. Eval mode takes the expectation.
        output: `"all"`, or `"last"` for the top layer's final h, (B, ·).
        backend: `"auto"`, `"fused"`, `"cudnn"` or `"reference"`.
        device: Where the parameters are made.
        dtype: Their type.
    """

    _views: Sequence[Tensor] = ()  # of `_flat`
    _last_call: Repeatable | None = None

    def __init__(
        self,
        spec: Spec,
        *,
        batch_first: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        output: str = "all",
        backend: str = "auto",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("output", output, ("all", "last"))
        check_choice("backend", backend, ("auto", *backends.NAMES))
        self.spec, self.output, self.backend = spec, output, backend
        self.batch_first = check_flag("batch_first", batch_first)
        self.dropout = check_rate("dropout", dropout)
        self.recurrent_dropout = check_rate("recurrent_dropout", recurrent_dropout)
        self.zoneout = check_rate("zoneout", zoneout)
        if dropout and spec.num_layers == 1:
            warnings.warn("dropout acts between layers, so it does nothing with num_layers=1", stacklevel=3)
        self.mode, self.bias = spec.cell.upper(), spec.bias != "none"
        self.input_size, self.hidden_size, self.proj_size = spec.input_size, spec.hidden_size, spec.proj_size
        self.num_layers, self.bidirectional = spec.num_layers, spec.bidirectional
        self._layout = FlatLayout(spec)
        self._flat: Tensor | None = self._make_parameters(torch.empty(0, device=device, dtype=dtype))
        self.flatten_parameters()
        self.reset_parameters()

    @classmethod
    def from_weights(cls, w: Weights, **options: Any) -> Self:
        """A module with a copy of `w`, on its device. `options` are those of `RNNBase`."""
        if not isinstance(w, Weights):
            raise TypeError(f"w must be cuprnn.Weights, from init or load; got {type(w).__name__}")
        family = w.spec.cell.partition("_")[0]
        if getattr(cls, "_family", family) != family:
            raise ValueError(f"w is for the cell {w.spec.cell!r}; use {family.upper()}.from_weights")
        values = to_tensor(_arrays.to_host(w.flat), torch.device("cpu"))
        module = cls.__new__(cls)
        RNNBase.__init__(module, w.spec, **{"device": w.device, "dtype": values.dtype} | options)
        module.load_state_dict(dict(zip(module._layout.names, module._layout.split(values), strict=True)))
        return module

    def to_weights(self) -> Weights:
        """A copy of the parameters on the CPU, for `cuprnn.save` or the functional API."""
        return Weights(self.spec, to_array(self._layout.join(self._current()).cpu()))

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction."""
        return [[getattr(self, name) for name in names] for names in names_by_direction(self.spec)]

    def reset_parameters(self) -> None:
        """Draw as `torch.nn` does, from ±1/√H. Gains start at 1; `ln_c_bias` and a learned state at 0."""
        bound = self.hidden_size**-0.5
        for name, parameter in self.named_parameters():
            if name.startswith(("h0", "c0", "ln_c_bias")):
                torch.nn.init.zeros_(parameter)
            elif name.startswith("ln_"):
                torch.nn.init.ones_(parameter)
            else:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Make the parameters views of one buffer again. Until then a replaced one costs a copy a call."""
        parameters = [self._parameters.get(name) for name in self._layout.names]
        self._flat, self._views = self._layout.flatten(self._flat, self._views, parameters)

    @never_compiled
    def forward(
        self,
        input: Any,
        hx: Any = None,
        *,
        lengths: Any = None,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
        seed: int | None = None,
    ) -> tuple[Any, Any]:
        """Run the layers. Returns the output and the final h, or (h, c) for an LSTM.

        Args:
            input: (T, B, I), (T, I) for one sequence, or PyTorch's `PackedSequence`.
            hx: h, or (h, c) for an LSTM, each (L·D, B, ·). `None` is the learned state, or zeros.
            lengths: B integers in 0..T, in any order. Best on the host: a GPU tensor costs a wait.
            mask: (T, B) bool. A false step leaves the state as it is, and its output is zero.
            reset: (T, B) bool. True cuts between t − 1 and t, as if the pieces were run apart.
            seed: Fixes the random masks. `None` draws it from PyTorch's CPU generator.
        """
        h, c = hx, None
        if hx is not None and self.mode == "LSTM":
            if not (isinstance(hx, tuple | list) and len(hx) == 2):
                raise TypeError(f"hx of an LSTM must be the pair (h, c); got {type(hx).__name__}")
            h, c = hx
        parameters, flat, given = self._current(), self._flat, (input, h, c, mask, reset)
        x = input.data if isinstance(input, PackedSequence) else input
        tracked = _autograd.is_tracked((x, *parameters, h, c))
        if flat is None or not are_views(parameters, self._views):
            flat = self._layout.join(parameters)

        signature = signature_of(flat, given, _settings_of(self), tracked, lengths is None)
        last = self._last_call
        if last is None or signature != last.signature or not _direct.is_current(last.job.device):
            return self._checked_call(flat, parameters, given, lengths, seed, tracked, signature)
        flat = flat if flat.dtype == last.job.dtype else flat.to(last.job.dtype)
        operands = Operands(flat, *given, _seed(seed, last.draws_masks))
        y, h, c = _autograd.run(last.job, operands, self._layout, parameters, tracked)
        return y, h if c is None else (h, c)

    def extra_repr(self) -> str:
        fields = dataclasses.fields(Spec)[3:]  # all after the cell and the two sizes
        settings = [(field.name, getattr(self.spec, field.name), field.default) for field in fields]
        settings += [(name, getattr(self, name), default) for name, default in _OPTIONS.items()]
        changed = [f"{name}={value!r}" for name, value, default in settings if value != default]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name not in _NOT_SAVED}
        return state | {"spec": dataclasses.asdict(self.spec)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        spec = Spec(**state["spec"])
        super().__setstate__(state | {"spec": spec, "_layout": FlatLayout(spec)})
        self.flatten_parameters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.flatten_parameters()
        return self

    def _make_parameters(self, like: Tensor) -> Tensor:
        if like.dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype must be float16, bfloat16, float32 or float64; got {like.dtype}")
        size = self._layout.size
        if like.is_cpu:  # where too large a request may be granted, and the process killed later
            _arrays.require_memory(size * like.element_size(), "cpu", f"{size:,} {like.dtype} weights")
        flat = like.new_empty(size)
        views = dict(zip(self._layout.names, self._layout.split(flat), strict=True))
        ordered = [name for names in names_by_direction(self.spec) for name in names]
        for name in dict.fromkeys([*ordered, *views]):
            parameter = torch.nn.Parameter(like.clone())
            parameter.data = views[name]  # unlike Parameter(view), this counts its writes apart
            self.register_parameter(name, parameter)
        return flat

    def _current(self) -> list[Any]:
        """The parameters in the layout's order, or what weight norm and the like put in their place."""
        own = self._parameters
        return [own[name] if name in own else getattr(self, name) for name in self._layout.names]

    def _checked_call(
        self,
        flat: Tensor,
        parameters: list[Any],
        given: tuple[Any, ...],
        lengths: Any,
        seed: int | None,
        tracked: bool,
        signature: list[Any],
    ) -> tuple[Any, Any]:
        """Check the arguments, choose a job and run it. The job is remembered if it can be repeated."""
        input, h, c, mask, reset = given
        inputs = Inputs(input, flat, self.batch_first)
        state = inputs.state(h, "h"), inputs.state(c, "c", may_be_float32=True)
        tensors = inputs.x, *state, inputs.flags(mask, "mask"), inputs.flags(reset, "reset")
        draws_masks, options = self._options(lengths)
        flat = flat if flat.dtype == inputs.dtype else flat.to(inputs.dtype)
        operands = Operands(flat, *tensors, _seed(seed, draws_masks))
        # A tape always draws zoneout's masks, whereas eval mode takes their expectation.
        taped = draws_masks or (tracked and not self.zoneout)

        direct = _direct.job_for(self.spec, inputs, operands, options, taped)
        if direct is not None and all(map(operator.is_, tensors, given)):
            vars(self)["_last_call"] = Repeatable(signature, direct, draws_masks)  # setattr is slow
        job = direct or FunctionalJob(self.spec, inputs.device, inputs.batch_sizes, options, taped)
        y, h, c = _autograd.run(job, operands, self._layout, parameters, tracked)

        y = inputs.in_callers_order(y, 0) if self.output == "last" else inputs.output(y)
        if c is None:
            return y, inputs.in_callers_order(h, 1)
        c = c if c.dtype == inputs.c_dtype else c.to(inputs.c_dtype)
        return y, (inputs.in_callers_order(h, 1), inputs.in_callers_order(c, 1))

    def _options(self, lengths: Any) -> tuple[bool, dict[str, Any]]:
        """Whether this call draws random masks, and its options for the functional API."""
        dropout = self.dropout if self.num_layers > 1 else 0.0
        draws_masks = bool(self.training and (dropout or self.recurrent_dropout or self.zoneout))
        options = {
            "lengths": lengths.cpu().numpy() if isinstance(lengths, Tensor) else lengths,
            "batch_first": self.batch_first,
            "output": self.output,
            "zoneout": self.zoneout,
            "tf32": tf32_allowed(),
            "backend": self.backend,
        }
        if draws_masks:
            options |= {"dropout": dropout, "recurrent_dropout": self.recurrent_dropout}
        return draws_masks, options


def _seed(given: int | None, draws_masks: bool) -> int:
    if given is not None:
        return check_seed(given)
    return int(torch.randint(1 << 62, (), device="cpu")) if draws_masks else 0
