"""`Weights`: one flat vector with named views, and `init`, which draws one."""

import contextlib
import difflib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._errors import OutOfMemory, format_bytes
from cuprnn._layout import layout_of
from cuprnn.spec import GATE_LETTERS, Spec, check_integer

__all__ = ["Weights", "init"]

_DRAW_CHUNK = 1 << 22  # bounds the float64 scratch that `init` draws into


class Weights(Mapping[str, Array]):
    """Parameters, or their gradients: a mapping of writable views into one dense vector.

    Names, shapes and gate order are PyTorch's (LSTM i f g o, GRU r z n). Equality and hash go by
    identity.

    Args:
        spec: The function that the weights define.
        flat: A contiguous vector of the right size. It is used as it is, not copied.
    """

    __slots__ = ("__weakref__", "_device", "_flat", "_slots", "_spec")

    def __init__(self, spec: Spec, flat: Array) -> None:
        if not isinstance(spec, Spec):
            raise TypeError(f"spec must be a cuprnn.Spec; got {type(spec).__name__}")
        flat = _arrays.as_array(flat, "flat")
        if _arrays.as_dtype(flat.dtype) != flat.dtype:
            raise ValueError(f"flat must be in this machine's byte order; got {flat.dtype.str}")
        self._slots, size = layout_of(spec)
        if flat.shape != (size,) or not flat.flags.c_contiguous:
            raise ValueError(f"flat must be a contiguous vector of shape ({size},); got shape {flat.shape}")
        self._spec, self._flat, self._device = spec, flat, _arrays.device_of(flat)

    @classmethod
    def zeros(cls, spec: Spec, *, dtype: Any = "float32", device: str = "cpu") -> "Weights":
        """All zeros: a place to add gradients to, or to copy parameters into."""
        dtype, device = _arrays.as_dtype(dtype), _arrays.as_device(device)
        size = layout_of(spec).size
        with _room_for(size, dtype, device), _arrays.on_device(device):
            return cls(spec, (np if device == "cpu" else _arrays.cupy()).zeros(size, dtype))

    @property
    def spec(self) -> Spec:
        """The function that these weights define."""
        return self._spec

    @property
    def dtype(self) -> DType:
        """The type of every parameter."""
        dtype: DType = self._flat.dtype
        return dtype

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""
        return self._device

    @property
    def flat(self) -> Array:
        """Every parameter as one vector. Assigning to it copies in place."""
        return self._flat

    @flat.setter
    def flat(self, values: Any) -> None:
        if values is not self._flat:  # `w.flat -= step` has already written
            self._copy_in("flat", self._flat, values)

    def gate(self, name: str, gate: str) -> Array:
        """The view of one gate's rows, as in `w.gate("bias_ih_l0", "f")`."""
        view = self[name]
        letters = "ifo" if name.startswith("weight_ch") else GATE_LETTERS[self._spec.cell]
        if not name.startswith(("weight_ih", "weight_hh", "weight_ch", "bias", "ln_ih", "ln_hh")):
            raise ValueError(f"{name} is not divided into gates; use w[{name!r}]")
        if gate not in tuple(letters):
            raise ValueError(f"gate must be one of {', '.join(letters)} for {name}; got {gate!r}")
        start = letters.index(gate) * self._spec.hidden_size
        return view[start : start + self._spec.hidden_size]

    def to(self, device: str | None = None, dtype: Any = None) -> "Weights":
        """A copy on `device` in `dtype`. What is not named stays as it is."""
        device = self._device if device is None else _arrays.as_device(device)
        dtype = self.dtype if dtype is None else _arrays.as_dtype(dtype)
        with _room_for(self._flat.size, dtype, device), _arrays.on_device(self._device):
            cast = self._flat.astype(dtype, copy=device == self._device)
            return Weights(self._spec, _arrays.to_device(cast, device))

    def copy(self) -> "Weights":
        """An independent copy on the same device."""
        return self.to()

    def __getitem__(self, name: str) -> Array:
        slot = self._slots.get(name)
        if slot is None:
            nearest = difflib.get_close_matches(str(name), self._slots, cutoff=0)
            raise KeyError(f"no parameter {name!r}; the nearest names are {', '.join(nearest)}")
        return self._flat[slot.offset : slot.end].reshape(slot.shape)

    def __setitem__(self, name: str, values: Any) -> None:
        self._copy_in(name, self[name], values)

    def get(self, name: str, default: Any = None) -> Any:
        """The view `name`, or `default` where these weights have none."""
        return self[name] if name in self._slots else default

    def __contains__(self, name: object) -> bool:
        return name in self._slots

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Weights({self._spec}, {self._flat.size:,} {self.dtype.name} values on {self._device})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain values only, so that a pickle outlives changes to the classes.
        raw = _arrays.to_host(self._flat).view(np.uint8)
        return _unpickle, (dict(vars(self._spec)), raw, self.dtype.name, self._device)

    def _like(self, flat: Array) -> "Weights":
        """Other values in the same layout, without the constructor's checks."""
        twin = object.__new__(Weights)
        twin._spec, twin._slots, twin._device, twin._flat = self._spec, self._slots, self._device, flat
        return twin

    def _copy_in(self, name: str, target: Array, values: Any) -> None:
        is_array = hasattr(values, "__dlpack_device__")
        values = _arrays.as_array(values, name) if is_array else np.asarray(values)
        if values.shape not in ((), target.shape):
            hint = "; transpose it" if values.shape[::-1] == target.shape else ""
            raise ValueError(f"{name} has shape {target.shape}; got {values.shape}{hint}")
        if values.dtype.kind not in "fiub" and values.dtype.name != "bfloat16":
            raise TypeError(f"{name} takes real numbers; got {values.dtype}")
        with _arrays.on_device(self._device):
            target[...] = _arrays.to_device(values, self._device).astype(self.dtype, copy=False)


@contextlib.contextmanager
def _room_for(size: int, dtype: DType, device: str) -> Iterator[None]:
    """Refuse weights that could never fit, and give the same error where they do not fit now."""
    nbytes, what = size * dtype.itemsize, f"{size:,} {dtype.type.__name__} weights"
    _arrays.require_memory(nbytes, device, what)
    try:
        yield
    except MemoryError as error:
        raise OutOfMemory(f"{what} need {format_bytes(nbytes)}, more than is free on {device}") from error


def _unpickle(fields: dict[str, Any], raw: np.ndarray, dtype: str, device: str) -> Weights:
    flat = raw.view(_arrays.as_dtype(dtype))
    return Weights(Spec(**fields), _arrays.to_device(flat, _arrays.as_device(device)))


def init(
    cell: str,
    input_size: int,
    hidden_size: int,
    *,
    dtype: Any = "float32",
    device: str = "cpu",
    seed: int | None = None,
    **spec: Any,
) -> Weights:
    """Draw weights uniformly from ±1/√H. Gains start at 1; `ln_c_bias` and a learned state at 0.

    Args:
        cell: `"lstm"`, `"gru"`, `"rnn_tanh"` or `"rnn_relu"`.
        input_size: Width of x.
        hidden_size: Width of the state.
        dtype: float16, bfloat16, float32 or float64, by name or type.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`.
        seed: One seed gives the same values on every device.
        **spec: The other fields of `Spec`, such as `num_layers` or `bidirectional`.

    Raises:
        OutOfMemory: The weights cannot fit on the device.
    """
    generator = np.random.default_rng(None if seed is None else check_integer("seed", seed, 0))
    w = Weights.zeros(Spec(cell, input_size, hidden_size, **spec), dtype=dtype, device=device)
    bound = hidden_size**-0.5
    with _arrays.on_device(w.device):
        for name, view in w.items():
            if name.startswith(("weight", "bias")):
                for start in range(0, view.size, _DRAW_CHUNK):
                    chunk = view.reshape(-1)[start : start + _DRAW_CHUNK]
                    w._copy_in(name, chunk, generator.uniform(-bound, bound, chunk.size).astype(w.dtype))
            elif name.startswith("ln_") and not name.startswith("ln_c_bias"):
                w[name] = 1
    return w
