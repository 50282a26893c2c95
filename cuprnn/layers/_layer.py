"""`Layer`: weights, their gradient and a carried state in one object."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Self

import numpy as np

from cuprnn import _arrays, functional
from cuprnn._arrays import Array
from cuprnn._core.call import random_seed
from cuprnn._core.state import as_state
from cuprnn._errors import Error, Unsupported
from cuprnn.functional import State, Tape
from cuprnn.layers._settings import Settings
from cuprnn.packing import PackedSequence
from cuprnn.spec import Spec, check_flag, check_integer, has_noise
from cuprnn.weights import Weights, drawn, init

_SETTINGS = tuple(field.name for field in dataclasses.fields(Settings))
_FIXED = tuple(field.name for field in dataclasses.fields(Spec))


class Layer:
    """What `LSTM`, `GRU`, `RNN` and `Recurrent` share. A layer starts in training mode.

    Args:
        input_size: Width of x.
        hidden_size: Width of the state.
        num_layers: Layers in the stack.
        dtype: The type of the weights.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`.
        seed: Fixes the first weights and the random masks of every call.
        **options: Any field of `Spec`; the options `batch_first`, `output`, `dropout`,
            `recurrent_dropout`, `zoneout`, `tf32` and `backend` of `forward`; `stateful=True`, to
            start each call from the last one's final state; and `compute_dtype`, to run in a half
            type on float32 weights.

    Attributes:
        training: Whether calls draw random masks and keep a tape. The options that are not fields of
            `Spec` are attributes too, and may be assigned to.
    """

    _cell: ClassVar[str]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        dtype: Any = "float32",
        device: str = "cpu",
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(self, "_cell"):
            raise TypeError("Layer has no cell of its own; use LSTM, GRU or RNN, or Recurrent")
        options |= {"num_layers": num_layers, "dtype": dtype, "device": device, "seed": seed}
        self._build(self._cell, input_size, hidden_size, **options)

    def _build(self, cell: Any, input_size: int, hidden_size: int, **options: Any) -> None:
        settings = Settings(**{name: options.pop(name) for name in _SETTINGS if name in options})
        self._adopt(init(cell, input_size, hidden_size, **options), settings, options.get("seed"))

    @classmethod
    def from_weights(cls, w: Weights, *, seed: int | None = None, **options: Any) -> Self:
        """A layer around `w` itself, not a copy. `options` are the constructor's, less those of `Spec`.

        `Layer.from_weights` and `Recurrent.from_weights` take any cell.
        """
        if not isinstance(w, Weights):
            raise TypeError(f"w must be cuprnn.Weights, from init or load; got {type(w).__name__}")
        family = w.spec.cell.partition("_")[0].upper() if isinstance(w.spec.cell, str) else "Recurrent"
        if hasattr(cls, "_cell") and not cls._cell.upper().startswith(family):
            raise ValueError(f"w is for the cell {w.spec.cell!r}; use {family}.from_weights")
        layer = cls.__new__(cls)
        layer._adopt(w, Settings(**options), seed)
        return layer

    def _adopt(self, w: Weights, settings: Settings, seed: int | None) -> None:
        settings.check_against(w)
        self._weights, self._settings, self.training = w, settings, True
        # Spawned, so that the masks are independent of the weights that the same seed drew.
        seed = None if seed is None else check_integer("seed", seed, 0)
        self._seeds = None if seed is None else np.random.default_rng(seed).spawn(1)[0]
        self._grad: Weights | None = None
        self._state: State | None = None
        self._last_call: Tape | Callable[[], Tape] | None = None

    @property
    def spec(self) -> Spec:
        """The function that the layer computes."""
        return self._weights.spec

    @property
    def weights(self) -> Weights:
        """The parameters. Assigning weights of the same spec copies them in."""
        return self._weights

    @weights.setter
    def weights(self, w: Weights) -> None:
        if not isinstance(w, Weights):
            raise TypeError(f"weights must be cuprnn.Weights; got {type(w).__name__}")
        if w.spec != self.spec:
            raise ValueError(f"weights must have the layer's spec, {self.spec}; got {w.spec}")
        self._weights.flat = w.flat

    @property
    def grad(self) -> Weights:
        """The sum of the weights' gradients since `zero_grad`. float32 when the weights are a half type."""
        if self._grad is None:  # a layer that only infers never pays for one
            w = self._weights
            self._grad = Weights.zeros(w.spec, dtype=_arrays.accumulator(w.dtype), device=w.device)
        return self._grad

    @property
    def state(self) -> State | None:
        """What a stateful layer's next call starts from. `None` after `reset_state`."""
        return self._state

    def forward(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        mask: Array | None = None,
        reset: Array | None = None,
        seed: int | None = None,
    ) -> tuple[Any, State]:
        """Run as `cuprnn.forward` does, and return y and the final state. Calling the layer does the same.

        A `state` that is passed replaces the carried one. Until `backward`, do not write to the
        weights, the arguments or y.
        """
        settings, w = self._settings, self._weights
        self._last_call = None  # its memory then serves this call
        if state is None and self._state is not None:
            state = self._carried_state(x)
        if settings.computed_in(w) != w.dtype:
            w = w.to(dtype=settings.compute_dtype)
        options = settings.options(self.training)
        options.update(lengths=lengths, mask=mask, reset=reset)
        if seed is None and (self.training or has_noise(w.spec)):
            seed = random_seed() if self._seeds is None else int(self._seeds.integers(1 << 63))
        if self.training:
            y, final, self._last_call = functional.forward(w, x, state, seed=seed, **options)
        else:
            y, final = functional.infer(w, x, state, seed=seed, **options)
            self._last_call = functools.partial(_run_again, w, x, state, seed=seed, **options)
        if settings.stateful:
            self._state = final
        return y, final

    def __call__(self, x: Any, state: Any = None, **options: Any) -> tuple[Any, State]:
        return self.forward(x, state, **options)

    def backward(
        self,
        dy: Any,
        dstate: Any = None,
        *,
        scale: float = 1.0,
        truncate: int | None = None,
        retain: bool = False,
        need: Collection[str] = ("w", "x", "state"),
    ) -> tuple[Any, Any]:
        """Add the latest call's weight gradient to `grad`, and return dx and dstate.

        The arguments are those of `cuprnn.backward`; leave `"w"` out of `need` for frozen weights.
        A call in evaluation mode kept no tape, so it is run once more first.

        Raises:
            Error: There is no call to go back through.
        """
        need = (need,) if isinstance(need, str) else tuple(need)
        tape, into = self._tape(), self.grad if "w" in need else None
        _, dx, dstate = functional.backward(
            tape, dy, dstate, into=into, scale=scale, truncate=truncate, retain=retain, need=need
        )
        if not retain:
            self._last_call = None
        return dx, dstate

    def zero_grad(self) -> None:
        """Set `grad` to zero, in place."""
        if self._grad is not None:
            with _arrays.on_device(self._grad.device):
                self._grad.flat.fill(0)

    def train(self, mode: bool = True) -> Self:
        """Enter training mode, or leave it with `False`. Returns the layer."""
        self.training = check_flag("mode", mode)
        return self

    def eval(self) -> Self:
        """Run calls as `cuprnn.infer` does: no dropout and no tape. Returns the layer."""
        return self.train(False)

    def to(self, device: str | None = None, dtype: Any = None) -> Self:
        """Move or cast `weights`, `grad` and `state`, which become new objects. Returns the layer."""
        w = self._weights.to(device, dtype)
        self._settings.check_against(w)
        grad = None if self._grad is None else self._grad.to(w.device, _arrays.accumulator(w.dtype))
        state = self._state_for(w, w.device)
        self._weights, self._grad, self._state, self._last_call = w, grad, state, None
        return self

    def reset_parameters(self, seed: int | None = None) -> None:
        """Draw the weights anew, in place, as `cuprnn.init` does."""
        self.weights = drawn(self.spec, self._weights.dtype, "cpu", seed)
        self._last_call = None

    def reset_state(self) -> None:
        """Forget the carried state. To restart single sequences, pass `reset` to a call."""
        self._state = None

    def __getattr__(self, name: str) -> Any:
        if name in _SETTINGS:
            return getattr(self._settings, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and "_settings" in vars(self):
            settings = dataclasses.replace(self._settings, **{name: value})
            settings.check_against(self._weights)
            vars(self).pop(name, None)  # an old pickle's attribute would hide the option
            self._settings = settings
            self._state = self._state_for(self._weights, self._weights.device) if settings.stateful else None
        else:
            if name in _FIXED and "_weights" in vars(self) and value != getattr(self.spec, name):
                warnings.warn(
                    f"{name} is part of the layer's spec, so setting it has no effect; make a new layer",
                    stacklevel=2,
                )
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        w = self._weights
        return f"{type(self).__name__}({w.spec}, dtype={w.dtype.name!r}, device={w.device!r})"

    def __getstate__(self) -> dict[str, Any]:
        # Plain values in place of private classes, so that a pickle outlives changes to those.
        state = self._state_for(self._weights, "cpu")
        return vars(self) | {
            "_settings": dataclasses.asdict(self._settings),
            "_state": None if state is None else tuple(state),
            "_last_call": None,
        }

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _settings=Settings(**fields["_settings"]))
        self._state = self._state_for(self._weights, self._weights.device)

    def _state_for(self, w: Weights, device: str) -> State | None:
        """The carried state on `device`, in the types that a call with `w` takes."""
        if self._state is None:
            return None
        dtype = self._settings.computed_in(w)
        with _arrays.on_device(device):
            first, *others = (_arrays.to_device(part, device) for part in self._state if part is not None)
            return as_state(
                w.spec, [first.astype(dtype), *(part.astype(_arrays.accumulator(dtype)) for part in others)]
            )

    def _carried_state(self, x: Any) -> State:
        assert self._state is not None
        carried, size = self._state[0].shape[-2], _batch_size(x, self._settings.batch_first)
        if size not in (None, carried):
            raise ValueError(
                f"x has B = {size}, but the layer carries the state of {carried} sequences. "
                "Call reset_state() first"
            )
        return self._state

    def _tape(self) -> Tape:
        if self._last_call is None:
            raise Error(
                "backward has no call to go back through: a layer keeps only its latest, for one backward "
                "unless retain=True. To use the same weights twice, use cuprnn.forward and cuprnn.backward"
            )
        if not isinstance(self._last_call, Tape):
            self._last_call = self._last_call()
        return self._last_call


def _run_again(*args: Any, zoneout: float, **options: Any) -> Tape:
    if zoneout:
        raise Unsupported("zoneout has no gradient in evaluation mode; call train() first")
    return functional.forward(*args, **options)[2]


def _batch_size(x: Any, batch_first: bool) -> int | None:
    """B, or `None` for an x that the call itself will refuse."""
    if not isinstance(x, PackedSequence):
        shape = getattr(x, "shape", ())
        return shape[-3 if batch_first else -2] if len(shape) >= 3 else None
    indices = x.unsorted_indices if x.sorted_indices is None else x.sorted_indices
    if indices is not None:
        return len(indices)
    return int(x.batch_sizes[0]) if len(x.batch_sizes) else 0
