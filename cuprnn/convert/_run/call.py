"""Calling a file's layers as its model does: with its order of axes, its mask and its kind of output."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from cuprnn import _arrays
from cuprnn._core.in_turn import given_in, joined_state
from cuprnn._steps import state_names
from cuprnn.backends.interface import given_buffer
from cuprnn.convert._wiring import Wiring, listing
from cuprnn.functional import infer
from cuprnn.stack import Stack, parts_in
from cuprnn.weights import Weights

_FLAGS = ("mask", "reset")


class FileCall:
    """A checked call. Raises ValueError for an array that it cannot place, and for one that is missing.

    Args:
        w: The layers, on the device that is to run them.
        wiring: How the model calls them.
        arrays: `x`, and any states, `lengths`, `mask`, `reset` and `given.NAME`, on the host.
        dtype: `None` is float32, unless x or the weights are float64.

    Attributes:
        x_axes, y_axes: A letter for each axis, such as `"BTI"` and `"BTH"`.
    """

    def __init__(
        self, w: Weights | Stack, wiring: Wiring, arrays: Mapping[str, np.ndarray], dtype: str | None = None
    ) -> None:
        self.w, self.wiring, self.arrays = w, wiring, arrays
        x, size, order = arrays["x"], w.spec.input_size, wiring.axes or "TBI"
        self._dtype = dtype or ("float64" if "float64" in (x.dtype.name, w.dtype.name) else "float32")
        self.x_axes = {1: "T", 2: "TI", 3: order}.get(x.ndim, "")
        if not self.x_axes or dict(zip(self.x_axes, x.shape, strict=True)).get("I", 1) != size:
            shapes = [spelled(axes).replace("I", str(size)) for axes in (order, "TI", *["T"] * (size == 1))]
            raise ValueError(f"x must be {' or '.join(shapes)}; got {x.shape}")
        self._x = _arranged(x, self.x_axes, "TBI")
        y_axes = (order if x.ndim == 3 else "TI").replace("I", "H")
        self.y_axes = "E" * bool(w.spec.ensemble) + (y_axes.replace("T", "") if wiring.last_only else y_axes)
        self._state_keys = [
            [f"{index}.{name}0" if isinstance(w, Stack) else f"{name}0" for name in state_names(part.spec)]
            for index, part in enumerate(parts_in(w))
        ]
        self._check_names()
        self._flags = {name: self._flag(name) for name in _FLAGS if name in arrays}
        if wiring.mask and wiring.mask.value is not None and "mask" not in arrays:
            # The model compares in its own type, in which 0.1 is not float64's.
            model_dtype = _arrays.accumulator(w.dtype)
            self._flags["mask"] = (self._x.astype(model_dtype) != model_dtype.type(wiring.mask.value)).any(-1)

    @property
    def y_shape(self) -> tuple[int, ...]:
        sizes = dict(
            zip("TB", self._x.shape, strict=False), E=self.w.spec.ensemble, H=self.w.spec.output_size
        )
        return tuple(sizes[axis] for axis in self.y_axes)

    def run(self) -> np.ndarray:
        """y on the host."""
        wiring, members = self.wiring, "E" * bool(self.w.spec.ensemble)
        w = self.w if self.w.dtype == self._dtype else self.w.to(dtype=self._dtype)
        states = [tuple(map(self._state, keys)) for keys in self._state_keys]
        x, flags = self._x.astype(self._dtype, copy=False), dict(self._flags)
        if masked := wiring.mask and wiring.mask.parts:
            x = self._infer(Stack(parts_in(w)[:masked]), x, states[:masked], flags, last_only=False)
            w, states = Stack(parts_in(w)[masked:]), states[masked:]
            del flags["mask"]
        y = self._infer(w, x, states, flags, wiring.last_only)
        if wiring.last_only:
            return _arranged(y, members + "BH", self.y_axes)
        return _arranged(np.flip(y, -3) if wiring.flips_y else y, members + "TBH", self.y_axes)

    def _infer(
        self,
        w: Weights | Stack,
        x: np.ndarray,
        states: Sequence[tuple[_arrays.Array | None, ...]],
        flags: Mapping[str, np.ndarray],
        last_only: bool,
    ) -> np.ndarray:
        """y of layers that get the same flags."""
        lengths = self.arrays.get("lengths")
        skipped = self.wiring.mask.skipped if self.wiring.mask and "mask" in flags else "zeros"
        if skipped == "reset":
            after_gap = flags["mask"] & ~np.concatenate([flags["mask"][:1], flags["mask"][:-1]])
            flags = {**flags, "reset": after_gap | flags.get("reset", False)}
        mask, reset = (_arrays.to_device(flags[name], w.device) if name in flags else None for name in _FLAGS)
        given = {name: self.arrays[given_buffer(name)].astype(self._dtype) for name in given_in(w)}
        y, _ = infer(
            w, _arrays.to_device(x, w.device), joined_state(w, states),
            lengths=None if lengths is None else np.atleast_1d(lengths), mask=mask, reset=reset,
            given={name: _arrays.to_device(array, w.device) for name, array in given.items()},
            output="last" if last_only else "all", seed=0,
        )  # fmt: skip
        y = _arrays.to_host(y)
        if skipped == "repeated" and not last_only:
            return _repeated(y, flags["mask"], parts_in(w)[-1].spec.reverse)
        return y

    def _check_names(self) -> None:
        mask, state, given = self.wiring.mask, self.wiring.state, self.arrays.keys()
        needed = list(map(given_buffer, given_in(self.w)))
        known = ["x", *needed, *(key for keys in self._state_keys for key in keys), "lengths", *_FLAGS]
        if unknown := sorted(given - {*known, "y"}):  # one file may serve as the input and the expected y
            raise ValueError(
                f"there is no place for {listing(map(repr, unknown))}; these layers take {', '.join(known)}"
            )
        if not given >= set(needed):
            raise ValueError(f"the cell takes given values. Give an npz with x and {', '.join(needed)}")
        # Lengths end a sequence for every layer, so they cannot stand for a mask that only some get.
        sources = ("mask",) if mask and mask.parts else ("mask", "lengths")
        if mask and mask.value is None and given.isdisjoint(sources):
            raise ValueError(
                f"the model skips steps, by {mask.origin}, and x does not show which. "
                f"Give an npz with x and {' or '.join(sources)}, or pass --no-mask if no step is skipped"
            )
        if state and not state.is_input and given.isdisjoint(self._state_keys[0]):
            raise ValueError(
                f"the model takes the initial state from {state.origin}, which is not run. "
                f"Give an npz with x and {', '.join(self._state_keys[0])}"
            )

    def _flag(self, name: str) -> np.ndarray:
        """(T, B) bool."""
        given, axes = self.arrays[name], self.x_axes.replace("I", "")
        shape = tuple(self._x.shape["TB".index(axis)] for axis in axes)
        if given.shape != shape:
            raise ValueError(f"{name} must be {spelled(axes)} = {shape}, like x; got {given.shape}")
        if not np.isin(given, (0, 1)).all():
            raise ValueError(f"{name} must hold only true and false, or 1 and 0")
        return _arranged(given, axes, "TB").astype(bool)

    def _state(self, key: str) -> _arrays.Array | None:
        if (given := self.arrays.get(key)) is None:
            return None
        if given.ndim == 2 and "B" not in self.x_axes:
            given = given[:, None]
        return _arrays.to_device(given.astype(self._dtype), self.w.device)


def spelled(axes: str) -> str:
    """`"TB"` as `(T, B)`."""
    return f"({', '.join(axes)}{',' * (len(axes) == 1)})"


def _arranged(a: np.ndarray, axes: str, wanted: str) -> np.ndarray:
    """With the `wanted` axes. One that only one side has is of size 1."""
    sizes = dict(zip(axes, a.shape, strict=True))
    order = sorted(range(a.ndim), key=lambda index: wanted.find(axes[index]))
    return a.transpose(order).reshape([sizes.get(axis, 1) for axis in wanted])


def _repeated(y: np.ndarray, mask: np.ndarray, reverse: bool) -> np.ndarray:
    """Each skipped step takes the y of the step that ran before it."""
    if reverse:
        return np.flip(_repeated(np.flip(y, -3), mask[::-1], False), -3)
    steps = np.maximum.accumulate(np.where(mask, np.arange(len(mask))[:, None], 0), axis=0)
    return y[..., steps, np.arange(mask.shape[1]), :]


def difference(y: np.ndarray, expected: np.ndarray) -> float:
    """The largest, relative where `expected` is beyond ±1. Infinite for NaN, and for other shapes.

    Axes of size 1, as for a batch of one, may be left out on either side.
    """
    y, expected = y.squeeze(), expected.squeeze().astype("float64")
    if y.shape != expected.shape or not (np.isfinite(y).all() and np.isfinite(expected).all()):
        return math.inf
    return float(np.max(abs(y - expected) / np.maximum(1, abs(expected)), initial=0))
