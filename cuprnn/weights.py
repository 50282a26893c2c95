"""`Weights`: one flat vector with named views, and `init`, which draws one."""

import contextlib
import difflib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn._arguments import check_integer
from cuprnn._arrays import Array, DType
from cuprnn._compiler.nesting import flattened, nested_like
from cuprnn._errors import OutOfMemory, format_bytes
from cuprnn._layout import key, layout_of, learned_key
from cuprnn._steps import cell_of, parameters_of, state_names
from cuprnn._views import Copies, HeldViews
from cuprnn.cells import Cell, _built_in
from cuprnn.spec import Spec, is_built_in, with_ensemble

__all__ = ["Weights", "init"]

_DRAW_CHUNK = 1 << 22  # bounds the float64 scratch that `init` draws into
_LARGEST = {
    "float16": 65504.0,
    "bfloat16": 2.0**128 - 2.0**120,
    "float32": 2.0**128 - 2.0**104,
    "float64": math.inf,
}


class Weights(Mapping[str, Array]):
    """Parameters, or their gradients: a mapping of writable views into one dense vector.

    For the built-in cells, names, shapes and gate order are PyTorch's (LSTM i f g o, GRU r z n). Another
    cell's `R` is `w["R_l0"]`, `w["R_l1_reverse"]` and so on, and an inner cell's `w["core.R_l0"]`. In an
    ensemble every view has a leading axis E. Equality and hash go by identity.

    Args:
        spec: The function that the weights define.
        flat: A contiguous vector of the right size. It is used as it is, not copied.
    """

    __slots__ = ("__weakref__", "_device", "_flat", "_slots", "_spec", "_views")

    def __init__(self, spec: Spec, flat: Array) -> None:
        if not isinstance(spec, Spec):
            raise TypeError(f"spec must be a cuprnn.Spec; got {type(spec).__name__}")
        flat = _arrays.as_array(flat, "flat")
        if _arrays.as_dtype(flat.dtype) != flat.dtype:
            raise ValueError(f"flat must be in this machine's byte order; got {flat.dtype.str}")
        self._slots, size = layout_of(spec).slots, size_of(spec)
        if flat.shape != (size,) or not flat.flags.c_contiguous:
            raise ValueError(f"flat must be a contiguous vector of shape ({size},); got shape {flat.shape}")
        self._spec, self._flat, self._device = spec, flat, _arrays.device_of(flat)
        self._views = HeldViews()

    @classmethod
    def zeros(cls, spec: Spec, *, dtype: Any = "float32", device: str = "cpu") -> "Weights":
        """All zeros: a place to add gradients to, or to copy parameters into."""
        dtype, device = _arrays.as_dtype(dtype), _arrays.as_device(device)
        size = size_of(spec)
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
        return self._named((name, gate))

    def _gate(self, name: str, gate: str) -> Array:
        view, cell, kind = self._view(name), cell_of(self._spec, 0), name.rpartition("_l")[0]
        letters = cell.gates_of(kind) if isinstance(cell, _built_in.BuiltIn) and kind else ""
        if not letters:
            raise ValueError(f"{name} is not divided into gates; use w[{name!r}]")
        if gate not in tuple(letters):
            raise ValueError(f"gate must be one of {', '.join(letters)} for {name}; got {gate!r}")
        start = letters.index(gate) * self._spec.hidden_size
        rows = slice(start, start + self._spec.hidden_size)
        return view[:, rows] if self._spec.ensemble else view[rows]

    def member(self, index: int) -> "Weights":
        """One model of an ensemble, as a view."""
        count = self._spec.ensemble
        if not count:
            raise ValueError("these weights are a single model, not an ensemble")
        if check_integer("index", index, -count) >= count:
            raise ValueError(f"index must be below ensemble = {count}; got {index}")
        return Weights(with_ensemble(self._spec, 0), self._flat.reshape(count, -1)[index])

    def to(self, device: str | None = None, dtype: Any = None) -> "Weights":
        """A copy on `device` in `dtype`. What is not named stays as it is.

        Raises:
            ValueError: A weight is too large for `dtype`.
        """
        device = self._device if device is None else _arrays.as_device(device)
        dtype = self.dtype if dtype is None else _arrays.as_dtype(dtype)
        with _room_for(self._flat.size, dtype, device), _arrays.on_device(self._device):
            values = _arrays.to_device(narrowed(self._flat, dtype, "a weight"), device)
            return Weights(self._spec, values.copy() if values is self._flat else values)

    def copy(self) -> "Weights":
        """An independent copy on the same device."""
        return self.to()

    def __getitem__(self, name: str) -> Array:
        return self._views.view(name, self._view)

    def _named(self, which: str | tuple[str, str]) -> Array:
        """A parameter's view, or that of one of its gates."""
        if isinstance(which, str):
            return self[which]
        return self._views.view(which, lambda both: self._gate(*both))

    def _view(self, name: str) -> Array:
        slot = self._slots.get(name)
        if slot is None:
            nearest = difflib.get_close_matches(str(name), self._slots, cutoff=0)
            raise KeyError(f"no parameter {name!r}; the nearest names are {', '.join(nearest)}")
        if count := self._spec.ensemble:
            return self._flat.reshape(count, -1)[:, slot.offset : slot.end].reshape(count, *slot.shape)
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
        # The very array, so that an optimiser that is copied along with the weights still holds theirs.
        return Weights, (self._spec, self._flat), self._views if self._views.held() else None

    def __setstate__(self, views: Copies | HeldViews) -> None:
        if isinstance(views, Copies):  # a shallow copy has the same vector
            views.attach(self._named)

    def _members(self) -> list["Weights"]:
        return [self.member(index) for index in range(self._spec.ensemble)] or [self]

    def _like(self, flat: Array) -> "Weights":
        """Other values in the same layout, without the constructor's checks."""
        twin = object.__new__(Weights)
        twin._spec, twin._slots, twin._device, twin._flat = self._spec, self._slots, self._device, flat
        twin._views = HeldViews()
        return twin

    def _copy_in(self, name: str, target: Array, values: Any) -> None:
        is_array = hasattr(values, "__dlpack_device__")
        values = _arrays.as_array(values, name) if is_array else np.asarray(values)
        if values.shape not in ((), target.shape):
            hint = "; transpose it" if values.shape[::-1] == target.shape else ""
            raise ValueError(f"{name} has shape {target.shape}; got {values.shape}{hint}")
        if values.dtype.kind not in "fiub" and values.dtype.name != "bfloat16":
            raise TypeError(f"{name} takes real numbers; got {values.dtype}")
        with _arrays.on_device(_arrays.device_of(values)):
            values = narrowed(values, self.dtype, f"a value for {name}")
        with _arrays.on_device(self._device):
            target[...] = _arrays.to_device(values, self._device)


def narrowed(values: Array, dtype: DType, what: str) -> Array:
    """`values` in `dtype`, or themselves if they have it. Raises ValueError where a number would become inf.

    On a GPU that waits for it, except from float32 to bfloat16, which has its range, and during a capture.
    """
    if np.can_cast(values.dtype, dtype) or not values.size:
        return values.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        cast = values.astype(dtype)
    if _arrays.device_of(values) != "cpu" and (
        (values.dtype == np.float32 and dtype != np.float16)
        or _arrays.cupy().cuda.get_current_stream().is_capturing()
    ):
        return cast
    wide = values.astype(np.float32) if values.itemsize == 2 else values
    largest = _LARGEST[dtype.type.__name__]
    if not (-largest <= float(wide.min()) and float(wide.max()) <= largest):
        before, after = (_arrays.to_host(each).astype(np.float64) for each in (wide, cast))
        if (lost := before[np.isfinite(before) & np.isinf(after)]).size:
            raise ValueError(
                f"{what} is {lost[0]:.6g}, which would be inf in {dtype.name}, whose largest number is "
                f"{largest:.6g}. Use {'bfloat16 or float32' if dtype == np.float16 else 'float64'}"
            )
    return cast


@contextlib.contextmanager
def _room_for(size: int, dtype: DType, device: str) -> Iterator[None]:
    """Refuse weights that could never fit, and give the same error where they do not fit now."""
    nbytes, what = size * dtype.itemsize, f"{size:,} {dtype.type.__name__} weights"
    _arrays.require_memory(nbytes, device, what)
    try:
        yield
    except MemoryError as error:
        raise OutOfMemory(f"{what} need {format_bytes(nbytes)}, more than is free on {device}") from error


def size_of(spec: Spec) -> int:
    """That of `Weights.flat`."""
    return layout_of(spec).size * max(1, spec.ensemble)


def shapes_of(spec: Spec) -> dict[str, tuple[int, ...]]:
    """Those of the named arrays."""
    members = (spec.ensemble,) if spec.ensemble else ()
    return {name: (*members, *slot.shape) for name, slot in layout_of(spec).slots.items()}


def _unpickle(spec: Spec | dict[str, Any], raw: np.ndarray, dtype: str, device: str) -> Weights:
    """Pickles of version 0.1 name this function."""
    flat = raw.view(_arrays.as_dtype(dtype))
    return Weights(
        spec if isinstance(spec, Spec) else Spec(**spec), _arrays.to_device(flat, _arrays.as_device(device))
    )


def init(
    cell: str | Cell,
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
        cell: `"lstm"`, `"gru"`, `"rnn_tanh"`, `"rnn_relu"`, or a `Cell`, which may `initialize` otherwise.
        input_size: Width of x.
        hidden_size: Width of the state.
        dtype: float16, bfloat16, float32 or float64, by name or type.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`.
        seed: One seed gives the same values on every device.
        **spec: The other fields of `Spec`, such as `num_layers` or `bidirectional`.

    Raises:
        OutOfMemory: The weights cannot fit on the device.
        TraceError: The cell's step cannot be traced.
    """
    return drawn(Spec(cell, input_size, hidden_size, **spec), dtype, device, seed)


def drawn(spec: Spec, dtype: Any, device: str, seed: int | None) -> Weights:
    """`init` for a spec. An ensemble's members are drawn in turn, so the first is the seed's single model."""
    generator = np.random.default_rng(None if seed is None else check_integer("seed", seed, 0))
    w = Weights.zeros(spec, dtype=dtype, device=device)
    bound, fixed = initial_bound(spec), fixed_values(spec)
    for member in w._members():
        for name, view in member.items():
            if name in fixed:
                member[name] = fixed[name]
                continue
            for start in range(0, view.size, _DRAW_CHUNK):
                chunk = view.reshape(-1)[start : start + _DRAW_CHUNK]
                w._copy_in(name, chunk, generator.uniform(-bound, bound, chunk.size).astype(w.dtype))
        initialize(member, generator)
    return w


def initial_bound(spec: Spec) -> float:
    """Parameters are drawn uniformly from ± this."""
    return float(spec.hidden_size**-0.5)


def fixed_values(spec: Spec) -> dict[str, float]:
    """The parameters that are not drawn, and the value that each starts at."""
    values = {learned_key(state): 0.0 for state in state_names(spec) if spec.learned_state}
    for layer, direction in itertools.product(range(spec.num_layers), range(spec.directions)):
        for kind in parameters_of(spec, layer).keys() & _built_in.FIRST_VALUES if is_built_in(spec) else ():
            values[key(kind, layer, direction)] = _built_in.FIRST_VALUES[kind]
    return values


def has_initializer(spec: Spec) -> bool:
    """Whether `initialize` does anything."""
    return (
        not is_built_in(spec)
        and getattr(cell_of(spec, 0).initialize, "__func__", None) is not Cell.initialize
    )


def initialize(w: Weights, generator: "np.random.Generator") -> None:
    """Let the cell write its own first values over those drawn, for each member, layer and direction."""
    spec = w.spec
    if not has_initializer(spec):
        return
    places = itertools.product(w._members(), range(spec.num_layers), range(spec.directions))
    for member, layer, direction in places:
        names = {kind: key(kind, layer, direction) for kind in parameters_of(spec, layer)}
        # On the host in float64, so that all of NumPy works, and one seed serves every device.
        cell, flat = cell_of(spec, layer), {kind: _on_host(member[name]) for kind, name in names.items()}
        arrays = _FirstValues(
            nested_like(cell.parameters(spec.layer_input_size(layer), spec.hidden_size), flat)
        )
        row = layer * spec.directions + direction
        starts = [learned_key(state) for state in state_names(spec) if spec.learned_state]
        arrays.learned = {name: _on_host(member[name][row, 0]) for name in starts if name not in names}
        returned = cell.initialize(arrays, generator)  # type: ignore[func-returns-value]
        flat = dict(flattened(arrays))
        if (
            returned is not None and returned is not arrays
        ) or flat.keys() - arrays.learned.keys() != names.keys():
            raise ValueError(
                f"{type(spec.cell).__name__}.initialize must write into w, as in w[name][...] = values, "
                f"and return nothing. The names are {', '.join(names)}"
            )
        for kind, name in names.items():
            member[name] = flat[kind]
        for name in arrays.learned:
            member._copy_in(name, member[name][row, 0], arrays[name])


def _on_host(view: Array) -> np.ndarray:
    return _arrays.to_host(view).astype(np.float64)


class _FirstValues(dict[str, Any]):
    """Learned states are there for whoever names them. A loop over the parameters leaves them at 0."""

    learned: dict[str, np.ndarray]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.learned

    def __missing__(self, name: str) -> np.ndarray:
        if name not in self.learned:
            raise KeyError(
                f"initialize has no {name!r}; the names are {', '.join(self | self.learned)}. "
                "A state such as 'h0' is there with learned_state=True: ask with `'h0' in w`"
            )
        return self.learned[name]
