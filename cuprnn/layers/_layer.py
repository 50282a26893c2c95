"""`Layer`: weights, their gradient and a carried state in one object."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Self

import numpy as np

from cuprnn import _arrays, functional
from cuprnn._arguments import check_flag, check_integer
from cuprnn._arrays import Array
from cuprnn._core.given import Values
from cuprnn._core.in_turn import mapped_state, seed_of_part, split_state
from cuprnn._core.seeds import Drawn, random_seed
from cuprnn._core.state import exact_h_of, remember
from cuprnn._errors import Error, Unsupported
from cuprnn._steps import has_noise
from cuprnn.functional import Tape
from cuprnn.layers._settings import Settings
from cuprnn.packing import PackedSequence
from cuprnn.spec import Spec, activations_of
from cuprnn.stack import Stack, StackSpec, parts_in
from cuprnn.weights import Weights, drawn, init, narrowed

_SETTINGS = tuple(field.name for field in dataclasses.fields(Settings))
_FIXED = (*(field.name for field in dataclasses.fields(Spec)), "nonlinearity", "dtype", "device")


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
            `recurrent_dropout`, `zoneout`, `checkpoint`, `tf32` and `backend` of `forward`;
            `stateful=True`, to start each call from the last one's final state; and `compute_dtype`, to run
            in a half type on float32 weights.

    Attributes:
        training: Whether calls draw random masks and keep a tape. The options that are not fields of
            `Spec` are attributes too, and may be assigned to.
    """

    _cell: ClassVar[str]
    _tape: Tape | None  # of the training call that waits for backward
    _evaluation: Tape | Callable[[], Tape] | None  # of a later call in evaluation mode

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
    def from_weights(cls, w: Weights | Stack, *, seed: int | None = None, **options: Any) -> Self:
        """A layer around `w` itself, not a copy. `options` are the constructor's, less those of `Spec`.

        `Layer.from_weights` and `Recurrent.from_weights` take any cell, and any `Stack`.
        """
        cells = [part.spec.cell for part in parts_in(w)]
        families = {
            cell.partition("_")[0].upper() if isinstance(cell, str) else "Recurrent" for cell in cells
        }
        family = families.pop() if len(families) == 1 else "Recurrent"
        if hasattr(cls, "_cell") and not cls._cell.upper().startswith(family):
            raise ValueError(f"w is for the cell {', '.join(map(repr, cells))}; use {family}.from_weights")
        layer = cls.__new__(cls)
        layer._adopt(w, Settings(**options), seed)
        return layer

    def _adopt(self, w: Weights | Stack, settings: Settings, seed: int | None) -> None:
        settings.check_against(w)
        self._weights, self._settings, self.training = w, settings, True
        self._grad: Weights | Stack | None = None
        self._state: Any = None
        self._reseed(seed)
        self.forget()

    def _reseed(self, seed: int | None) -> None:
        # Spawned, so that the masks are independent of the weights that the same seed drew.
        self._seeds = (
            None if seed is None else np.random.default_rng(check_integer("seed", seed, 0)).spawn(1)[0]
        )

    @property
    def spec(self) -> Spec | StackSpec:
        """The function that the layer computes."""
        return self._weights.spec

    @property
    def weights(self) -> Weights | Stack:
        """The parameters. Assigning weights of the same spec copies them in."""
        return self._weights

    @weights.setter
    def weights(self, w: Weights | Stack) -> None:
        parts_in(w, "weights")
        if w.spec != self.spec:
            raise ValueError(f"weights must have the layer's spec, {self.spec}; got {w.spec}")
        self._weights.flat = w.flat

    @property
    def grad(self) -> Weights | Stack:
        """The sum of the weights' gradients since `zero_grad`. float32 when the weights are a half type."""
        if self._grad is None:  # a layer that only infers never pays for one
            w: Any = self._weights
            self._grad = type(w).zeros(w.spec, dtype=_arrays.accumulator(w.dtype), device=w.device)
        return self._grad

    @property
    def state(self) -> Any:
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
        given: Values | None = None,
        seed: int | None = None,
    ) -> tuple[Any, Any]:
        """Run as `cuprnn.forward` does, and return y and the final state. Calling the layer does the same.

        A `state` that is passed replaces the carried one.
        """
        settings, w = self._settings, self._weights
        self._evaluation = None
        if self.training:
            self._tape = None  # its memory then serves this call
        if state is None and self._state is not None:
            state = self._carried_state(x)
        if (dtype := settings.computed_in(w)) != w.dtype:
            with _arrays.on_device(w.device):  # on a GPU, a check for overflow would be a wait in every call
                w = w._like(
                    narrowed(w.flat, dtype, "a weight") if w.device == "cpu" else w.flat.astype(dtype)
                )
        options = settings.options(self.training)
        given = dict(given) if type(given) is dict else given  # backward may run this call again
        options.update(lengths=lengths, mask=mask, reset=reset, given=given)
        if seed is None and (self.training or any(has_noise(part.spec) for part in parts_in(w))):
            seed = random_seed() if self._seeds is None else Drawn(self._seeds.integers(1 << 63))
        if self.training:
            y, final, self._tape = functional.forward(w, x, state, seed=seed, **options)
        else:
            y, final = functional.infer(w, x, state, seed=seed, **options)
            self._evaluation = functools.partial(_run_again, y, w, x, state, seed=seed, **options)
        if settings.stateful:
            with _arrays.on_device(w.device):
                self._state = tuple(map(_copied, final)) if type(w) is Stack else _copied(final)
        return y, final

    def __call__(self, x: Any, state: Any = None, **options: Any) -> tuple[Any, Any]:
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
    ) -> tuple[Any, ...]:
        """Add the latest call's weight gradient to `grad`, and return dx, dstate and any dgiven.

        The arguments are those of `cuprnn.backward`; leave `"w"` out of `need` for frozen weights.
        A training call waits for its `backward` while others run in evaluation mode. Such a call kept
        no tape, so to go back through it, it is run once more first.

        Raises:
            Error: There is no call to go back through, or it is not clear which is meant.
        """
        need = (need,) if isinstance(need, str) else tuple(need)
        tape, into = self._waiting(), self.grad if "w" in need else None
        _, *found = functional.backward(
            tape, dy, dstate, into=into, scale=scale, truncate=truncate, retain=retain, need=need
        )
        if not retain:
            self.forget()
        return tuple(found)

    def forget(self) -> None:
        """Let go of the calls that `backward` could go back through, and of their memory."""
        self._tape = self._evaluation = None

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
        self._weights, self._grad, self._state = w, grad, self._state_for(w, w.device, self._settings)
        self.forget()
        return self

    def reset_parameters(self, seed: int | None = None) -> None:
        """Draw the weights anew, in place, as `cuprnn.init` does."""
        for index, part in enumerate(parts_in(self._weights)):
            own = seed if seed is None or not index else seed_of_part(seed, index)
            part.flat = drawn(part.spec, part.dtype, "cpu", own).flat
        self.forget()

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
            w = self._weights
            self._state = self._state_for(w, w.device, settings) if settings.stateful else None
            self._settings = settings
            return
        if name in _FIXED and "_weights" in vars(self):
            _refuse_change(self._weights, name, value)
        elif name == "seed":
            self._reseed(value)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        w = self._weights
        return f"{type(self).__name__}({w.spec}, dtype={w.dtype.name!r}, device={w.device!r})"

    def __getstate__(self) -> dict[str, Any]:
        # Plain values in place of private classes, so that a pickle outlives changes to those.
        return vars(self) | {
            "_settings": dataclasses.asdict(self._settings),
            "_state": self._state_for(self._weights, "cpu", self._settings),
            "_tape": None,
            "_evaluation": None,
        }

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # A pickle of 0.1 may hold an attribute that would hide the option of that name.
        kept = {name: value for name, value in fields.items() if name not in (*_SETTINGS, "_last_call")}
        vars(self).update(kept, _settings=Settings(**fields["_settings"]))
        self._state = self._state_for(self._weights, self._weights.device, self._settings)
        self.forget()

    def _state_for(self, w: Weights | Stack, device: str, settings: Settings) -> Any:
        """The carried state on `device`, in the types that a call with `w` takes."""
        if self._state is None:
            return None
        dtype = settings.computed_in(w)

        def moved(index: int, array: Array) -> Array:
            wanted = _arrays.accumulator(dtype) if index else dtype
            return narrowed(_arrays.to_device(array, device), wanted, "the carried state")

        with _arrays.on_device(device):
            return mapped_state(w, self._state, moved)

    def _carried_state(self, x: Any) -> Any:
        carried = split_state(self._weights, self._state)[0][0].shape[-2]
        size = _batch_size(x, self._settings.batch_first)
        if size not in (None, carried):
            raise ValueError(
                f"x has B = {size}, but the layer carries the state of {carried} sequences. "
                "Call reset_state() first"
            )
        return self._state

    def _waiting(self) -> Tape:
        """The tape of the call that `backward` means."""
        if self._tape is not None:
            if self._evaluation is not None and not self.training:
                raise Error(
                    "backward could mean the call in training mode that still waits for it, or the later one "
                    "in evaluation mode. For the first, call train(); for the second, run it after forget()"
                )
            return self._tape
        if self._evaluation is None:
            raise Error(
                "backward has no call to go back through: a layer keeps only its latest, for one backward "
                "unless retain=True. To use the same weights twice, use cuprnn.forward and cuprnn.backward"
            )
        if not isinstance(self._evaluation, Tape):
            self._evaluation = self._evaluation()
        return self._evaluation


def _copied(state: Any) -> Any:
    twin = state._make([None if array is None else array.copy() for array in state])
    remember(twin[0], exact_h_of(state))
    return twin


def _refuse_change(w: Weights | Stack, name: str, value: Any) -> None:
    """A subclass may store the value that holds anyway."""
    if name in ("dtype", "device"):
        if value != getattr(w, name):
            raise AttributeError(f"{name} cannot be set; call layer.to({name}={value!r})")
        return
    for part in parts_in(w):
        fixed = activations_of(part.spec)[0] if name == "nonlinearity" else getattr(part.spec, name)
        if not np.array_equal(value, fixed):
            raise AttributeError(
                f"{name} is part of the layer's spec, and stays {fixed!r}. Make a new layer with "
                f"{name}={value!r}, and copy the weights: new.weights[name] = layer.weights[name]"
            )


def _run_again(y: Any, *args: Any, zoneout: float, **options: Any) -> Tape:
    """The tape of an evaluation call. Its y shows whether the arguments have changed, at no cost till now."""
    if zoneout:
        raise Unsupported("zoneout has no gradient in evaluation mode; call train() first")
    pairs = zip(_bytes_of(functional.infer(*args, **options)[0]), _bytes_of(y), strict=True)
    if not all((new == old).all() for new, old in pairs):
        raise Error(
            "a weight, an argument or y was written to since the call in evaluation mode, and the gradient "
            "needs the old values. Write to them after backward, or use a copy"
        )
    return functional.forward(*args, **options)[2]


def _bytes_of(y: Any) -> list[Array]:
    """Of each output."""
    outputs = y if type(y) is tuple else (y,)
    return [
        (each.data if isinstance(each, PackedSequence) else each).ravel().view("uint8") for each in outputs
    ]


def _batch_size(x: Any, batch_first: bool) -> int | None:
    """B, or `None` for an x that the call itself will refuse."""
    if not isinstance(x, PackedSequence):
        shape = getattr(x, "shape", ())
        return shape[-3 if batch_first else -2] if len(shape) >= 3 else None
    indices = x.unsorted_indices if x.sorted_indices is None else x.sorted_indices
    if indices is not None:
        return len(indices)
    return int(x.batch_sizes[0]) if len(x.batch_sizes) else 0
