"""`Stream`: inference one step at a time, with the state kept on the device."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from cuprnn import _arrays, backends
from cuprnn._arrays import Array
from cuprnn._core.call import random_seed
from cuprnn._core.state import State, as_state, checked_array, checked_state
from cuprnn._core.stepper import Stepper
from cuprnn._layout import learned_key
from cuprnn.packing._packed import host_integers
from cuprnn.spec import (
    Spec,
    check_choice,
    check_flag,
    check_integer,
    check_rate,
    check_seed,
    state_names,
    state_sizes,
)
from cuprnn.weights import Weights


class Stream:
    """Step-by-step inference for live input: `y_t = stream(x_t)`.

    Args:
        w: Weights that run forward in time. The stream keeps a snapshot: later changes do not reach it.
        batch_size: B, the number of sequences that advance together.
        state: Where to start, as for `cuprnn.infer`. `None` is the learned state if there is one, else zeros.
        zoneout: The rate that the weights were trained with. It acts by its expectation.
        seed: For a cell with noise: the steps draw what one `cuprnn.infer` with this seed would.
            The noise goes on after a `reset`.
        tf32: As for `cuprnn.infer`.
        backend: `"auto"`; `"stepper"`, the GPU kernel that runs the whole stack in one launch; or a
            back end to run `cuprnn.step` on.

    Attributes:
        backend: What runs a step: `"stepper"`, `"fused"`, `"cudnn"`, `"cpu"` or `"reference"`.

    Raises:
        Unsupported: The named back end cannot run this.
    """

    def __init__(
        self,
        w: Weights,
        batch_size: int = 1,
        *,
        state: Any = None,
        zoneout: float = 0.0,
        seed: int | None = None,
        tf32: bool = False,
        backend: str = "auto",
    ) -> None:
        if not isinstance(w, Weights):
            raise TypeError(f"w must be cuprnn.Weights, such as a layer's .weights; got {type(w).__name__}")
        if w.spec.bidirectional or w.spec.reverse:
            raise ValueError("a Stream runs forward in time, but w is bidirectional or reversed; use infer")
        check_choice("backend", backend, ("auto", "stepper", *backends.NAMES))
        self._options: dict[str, Any] = {
            "zoneout": check_rate("zoneout", zoneout),
            "seed": random_seed() if seed is None else check_seed(seed),
            "tf32": check_flag("tf32", tf32),
            "backend": backend,
        }
        self._shape = check_integer("batch_size", batch_size, 1), w.spec.input_size
        self._w, self._dtype, xp = w.copy(), w.dtype, _arrays.namespace(w.flat)
        self._members = (w.spec.ensemble,) if w.spec.ensemble else ()
        self._array_type, self._gpu = xp.ndarray, None if xp is np else w.flat.data.device_id
        self._current_gpu: Any = None if xp is np else xp.cuda.runtime.getDevice
        leading = *self._members, w.spec.num_layers, self.batch_size
        with _arrays.on_device(w.device):
            self._states = [
                xp.empty((*leading, width), _arrays.accumulator(w.dtype) if index else w.dtype)
                for index, width in enumerate(state_sizes(w.spec))
            ]
            self.state = state
            self._stepper = Stepper(self._w, self._states, **self._options)
        self.backend = self._stepper.backend

    def step(self, x_t: Array) -> Array:
        """Advance by x_t, (B, I), and return a fresh y_t. Calling the stream does the same.

        An ensemble's x_t may be (E, B, I), and its y_t is (E, B, ·).
        """
        # A step takes microseconds, so input that is just right skips everything else.
        if (
            type(x_t) is self._array_type
            and x_t.shape == self._shape
            and x_t.dtype == self._dtype
            and x_t.flags.c_contiguous
            and (self._gpu is None or x_t.data.device_id == self._gpu == self._current_gpu())
        ):
            return self._stepper(x_t)
        return self._checked_step(x_t)

    __call__ = step

    @property
    def spec(self) -> Spec:
        """The function that the stream computes."""
        return self._w.spec

    @property
    def batch_size(self) -> int:
        """B."""
        return self._shape[0]

    @property
    def state(self) -> State:
        """A copy of the current state. Assigning a state copies it in."""
        with _arrays.on_device(self._w.device):
            return as_state(self.spec, [part.copy() for part in self._states])

    @state.setter
    def state(self, state: Any) -> None:
        self._write(checked_state(state, "state", self._w, self.batch_size))

    def reset(self, rows: Any = None) -> None:
        """Start sequences afresh, from the learned state if there is one, else zeros.

        Args:
            rows: An index, a list of them, or (B,) bool flags, which may be on the GPU. `None` is all.
                An ensemble's flags may be (E, B).
        """
        self._write([None] * len(self._states), None if rows is None else self._flags(rows))

    def __repr__(self) -> str:
        return f"Stream({self._w}, batch_size={self.batch_size}, backend={self.backend!r})"

    def __getstate__(self) -> dict[str, Any]:
        state, time = list(map(_arrays.to_host, self._states)), self._stepper.time
        return {"w": self._w, "batch_size": self.batch_size, "state": state, "time": time, **self._options}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        device = fields["w"].device
        state = [None if part is None else _arrays.to_device(part, device) for part in fields["state"]]
        fields = fields | {"state": state}
        time = fields.pop("time", 0)
        Stream.__init__(self, **fields)
        self._stepper.time = time

    def _checked_step(self, x_t: Any) -> Array:
        x_t = checked_array(x_t, "x_t", self._w, self._dtype)
        if x_t.shape not in (self._shape, (*self._members, *self._shape)):
            hint = "; pass x_t[None]" if (1, *x_t.shape) == self._shape else ""
            expected = f"(batch_size, input_size) = {self._shape}{self._or_each()}"
            raise ValueError(f"x_t must be {expected}; got {x_t.shape}{hint}")
        with _arrays.on_device(self._w.device):
            return self._stepper(_arrays.namespace(x_t).ascontiguousarray(x_t))

    def _or_each(self) -> str:
        return f", or that after an axis E = {self.spec.ensemble}" if self._members else ""

    def _write(self, parts: Sequence[Array | None], flags: Array | None = None) -> None:
        """Copy a checked state into the flagged rows. In place, since the stepper holds these arrays."""
        xp = _arrays.namespace(self._w.flat)
        with _arrays.on_device(self._w.device):
            for name, target, part in zip(state_names(self.spec), self._states, parts, strict=True):
                if part is None:
                    part = (
                        self._w[learned_key(name)] if self.spec.learned_state else xp.zeros((), target.dtype)
                    )
                new = part.astype(target.dtype)
                target[...] = new if flags is None else xp.where(flags[..., None, :, None], new, target)

    def _flags(self, rows: Any) -> Array:
        """`rows` as (B,) or (E, B) bool beside the weights."""
        size = self.batch_size
        is_array = hasattr(rows, "__dlpack_device__") and not isinstance(rows, np.generic)
        rows = _arrays.as_array(rows, "rows") if is_array else np.asarray(rows)
        if rows.dtype != bool:
            indices = host_integers(rows.reshape(-1), "rows")
            if ((indices < -size) | (indices >= size)).any():
                raise ValueError(f"rows must be indices below batch_size = {size}; got {indices.tolist()}")
            # [0] and [0, 1] name every row once, as indices would.
            if len(indices) == size and len(set(indices.tolist())) < size and np.isin(indices, (0, 1)).all():
                warnings.warn(
                    f"rows are indices, so this resets {np.unique(indices).tolist()}. "
                    "If they were meant as flags, pass bool flags: np.asarray(rows, bool)",
                    stacklevel=3,
                )
            rows = np.isin(np.arange(size), indices % size)
        if rows.shape != (*self._members, size):
            rows = rows.reshape(-1)
            if rows.shape != (size,):
                raise ValueError(
                    f"rows as flags must be (batch_size,) = ({size},){self._or_each()}; got {rows.shape}"
                )
        return _arrays.to_device(rows, self._w.device)
