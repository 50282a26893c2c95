"""`Stream`: inference one step at a time, with the state kept on the device."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cuprnn import _arrays, backends
from cuprnn._arguments import check_choice, check_flag, check_integer, check_rate, check_seed
from cuprnn._arrays import Array
from cuprnn._core.call import check_zoneout_is_given
from cuprnn._core.given import Values, as_buffer, checked_for_batch, shapes_of
from cuprnn._core.in_turn import (
    joined_names,
    joined_state,
    mapped_state,
    seed_of_part,
    split_given,
    split_state,
)
from cuprnn._core.outputs import Choice, checked_output
from cuprnn._core.seeds import random_seed
from cuprnn._core.state import as_state, checked_array, checked_state, exact_h_of
from cuprnn._core.stepper import Stepper
from cuprnn._layout import learned_key
from cuprnn._steps import state_names, state_shapes
from cuprnn.packing._packed import host_integers
from cuprnn.spec import Spec, check_unchanged, is_built_in
from cuprnn.stack import Stack, StackSpec, parts_in
from cuprnn.weights import Weights

_FIXED = ("w", "weights", "batch_size", "output", "zoneout", "seed", "tf32", "backend")


class _Part(NamedTuple):
    """The stepper moves the arrays on in place."""

    w: Weights
    states: list[Array]
    exact_h: Array | None
    stepper: Stepper

    def copy_of_state(self) -> Any:
        exact_h = None if self.exact_h is None else self.exact_h.copy()
        return as_state(self.w.spec, [array.copy() for array in self.states], exact_h)

    def write(self, state: Sequence[Array | None], exact_h: Array | None, flags: Array | None) -> None:
        """Copy a checked state into the flagged rows."""
        xp, spec = _arrays.namespace(self.w.flat), self.w.spec
        new: list[Array] = list(state)
        for index, (name, shape) in enumerate(zip(state_names(spec), state_shapes(spec), strict=True)):
            if new[index] is None and spec.learned_state:
                new[index] = self.w[learned_key(name)].reshape(*self.states[0].shape[:-2], 1, *shape)
            elif new[index] is None:
                new[index] = xp.zeros((), self.w.dtype)
        pairs = list(zip(self.states, new, strict=True))
        if self.exact_h is not None:
            pairs.append((self.exact_h, new[0] if exact_h is None else exact_h))
        for target, values in pairs:
            values = values.astype(target.dtype)
            if flags is not None:
                axes = [None] * (target.ndim - self.states[0].ndim + 1)
                values = xp.where(flags[(..., None, slice(None), *axes)], values, target)
            target[...] = values


class Stream:
    """Step-by-step inference for live input: `y_t = stream(x_t)`.

    Args:
        w: Weights, or a `Stack`, that run forward in time. The stream keeps a snapshot: later changes do
            not reach it.
        batch_size: B, the number of sequences that advance together.
        state: Where to start, as for `cuprnn.infer`. `None` is the learned state if there is one, else zeros.
        given: As for `cuprnn.infer`. The stream keeps a copy.
        output: `"all"`, or a tuple of names of states and taps, which each step then returns.
        zoneout: The rate that the weights were trained with. It acts by its expectation.
        seed: For a cell with noise: the steps draw what one `cuprnn.infer` with this seed would.
            The noise goes on after a `reset`.
        tf32: As for `cuprnn.infer`.
        backend: `"auto"`; `"stepper"`, the GPU kernel that runs all layers of a spec in one launch;
            or a back end to run `cuprnn.step` on.

    Raises:
        Unsupported: The named back end cannot run this.
    """

    def __init__(
        self,
        w: Weights | Stack,
        batch_size: int = 1,
        *,
        state: Any = None,
        given: Values | None = None,
        output: Choice = "all",
        zoneout: float = 0.0,
        seed: int | None = None,
        tf32: bool = False,
        backend: str = "auto",
    ) -> None:
        parts_in(w)
        if w.spec.bidirectional or w.spec.reverse:
            raise ValueError("a Stream runs forward in time, but w is bidirectional or reversed; use infer")
        check_choice("backend", backend, ("auto", "stepper", *backends.NAMES))
        zoneout, tf32 = check_rate("zoneout", zoneout), check_flag("tf32", tf32)
        check_zoneout_is_given(w, zoneout)
        seed = int(random_seed()) if seed is None else check_seed(seed)
        if (output := checked_output(parts_in(w)[-1].spec, output)) == "last":
            raise ValueError("a Stream has no last step, so output must be 'all' or a tuple of names")
        self._options: dict[str, Any] = {"zoneout": zoneout, "seed": seed, "tf32": tf32, "backend": backend}
        self._output = output
        self._shape = check_integer("batch_size", batch_size, 1), w.spec.input_size
        self._w, self._dtype, xp = w.copy(), w.dtype, _arrays.namespace(w.flat)
        self._own_cells = [part.spec for part in parts_in(w) if not is_built_in(part.spec)]
        self._members = (w.spec.ensemble,) if w.spec.ensemble else ()
        self._array_type, self._gpu = xp.ndarray, None if xp is np else w.flat.data.device_id
        self._current_gpu: Any = None if xp is np else xp.cuda.runtime.getDevice
        self._start(self._copies_of(given), state, 0)

    def step(self, x_t: Array) -> Any:
        """Advance by x_t, (B, I), and return a fresh y_t. Calling the stream does the same.

        An ensemble's x_t may be (E, B, I), and its y_t is (E, B, ·).
        """
        for spec in self._own_cells:
            check_unchanged(spec)
        # A step takes microseconds, so input that is just right skips everything else.
        if (
            type(x_t) is self._array_type
            and x_t.shape == self._shape
            and x_t.dtype == self._dtype
            and x_t.flags.c_contiguous
            and (self._gpu is None or x_t.data.device_id == self._gpu == self._current_gpu())
        ):
            return self._advance(x_t)
        return self._checked_step(x_t)

    __call__ = step

    @property
    def spec(self) -> Spec | StackSpec:
        """The function that the stream computes."""
        return self._w.spec

    @property
    def batch_size(self) -> int:
        """B."""
        return self._shape[0]

    @property
    def backend(self) -> str:
        """What runs a step: `"stepper"`, `"fused"`, `"cudnn"`, `"cpu"` or `"reference"`."""
        return joined_names([part.stepper.backend for part in self._parts])

    @property
    def state(self) -> Any:
        """A copy of the current state. Assigning a state copies it in."""
        with _arrays.on_device(self._w.device):
            return joined_state(self._w, [part.copy_of_state() for part in self._parts])

    @state.setter
    def state(self, state: Any) -> None:
        self._write(state)

    @property
    def given(self) -> dict[str, Array]:
        """A copy of the given values. Assigning all of them copies them in, and leaves the state as it is."""
        with _arrays.on_device(self._w.device):
            return {name: array.copy() for name, array in self._given.items()}

    @given.setter
    def given(self, given: Values | None) -> None:
        new = self._copies_of(given)
        if shapes_of(new) != shapes_of(self._given):
            self._start(new, self.state, self._parts[0].stepper.time)
            return
        with _arrays.on_device(self._w.device):
            for name, array in new.items():
                self._given[name][...] = array

    def reset(self, rows: Any = None) -> None:
        """Start sequences afresh, from the learned state if there is one, else zeros.

        Args:
            rows: An index, a list of them, or (B,) flags: bool, which may stay on the GPU, or 0 and 1.
                `None` is all. An ensemble's flags may be (E, B).
        """
        self._write(None, None if rows is None else self._flags(rows))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_advance" in vars(self):
            raise AttributeError(
                f"a stream's {name} is fixed; make a new one: Stream(..., state=stream.state)"
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Stream({self._w}, batch_size={self.batch_size}, backend={self.backend!r})"

    def __getstate__(self) -> dict[str, Any]:
        state = mapped_state(self._w, self.state, lambda _, array: _arrays.to_host(array))
        time = self._parts[0].stepper.time
        fields = {"w": self._w, "batch_size": self.batch_size, "state": state, "time": time, **self._options}
        given = {name: _arrays.to_host(array) for name, array in self._given.items()}
        return fields | {"given": given, "output": self._output}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        w = fields["w"]
        fields = fields | {
            "state": mapped_state(w, fields["state"], lambda _, a: _arrays.to_device(a, w.device)),
            "given": {name: _arrays.to_device(a, w.device) for name, a in fields.get("given", {}).items()},
        }
        time = fields.pop("time", 0)
        Stream.__init__(self, **fields)
        for part in self._parts:
            part.stepper.time = time

    def _copies_of(self, given: Values | None) -> dict[str, Array]:
        checked: dict[str, Array | float] = {}
        for part, own in zip(parts_in(self._w), split_given(self._w, given), strict=True):
            checked |= checked_for_batch(own, part, self.batch_size)
        device = self._w.device
        with _arrays.on_device(device):
            return {name: as_buffer(name, each, self._dtype, device).copy() for name, each in checked.items()}

    def _start(self, given: dict[str, Array], state: Any, time: int) -> None:
        """Make the steppers, which hold on to `given`."""
        weights, parts, options = parts_in(self._w), [], self._options
        with _arrays.on_device(self._w.device):
            for index, (part, own) in enumerate(zip(weights, split_given(self._w, given), strict=True)):
                states, seed = self._zero_state(part), seed_of_part(options["seed"], index)
                settings = options["zoneout"], options["tf32"], options["backend"], seed
                output = self._output if part is weights[-1] and isinstance(self._output, tuple) else ()
                stepper = Stepper(part, states, *settings, own or {}, output)
                stepper.time = time
                parts.append(_Part(part, states, stepper.exact_h, stepper))
        self._parts, self._given = parts, given
        self._write(state)
        steppers = [part.stepper for part in parts]
        self._advance = steppers[0] if len(steppers) == 1 else functools.partial(_in_turn, steppers)

    def _zero_state(self, part: Weights) -> list[Array]:
        xp, leading = _arrays.namespace(part.flat), (*self._members, part.spec.num_layers, self.batch_size)
        return [
            xp.zeros((*leading, *shape), _arrays.accumulator(part.dtype) if index else part.dtype)
            for index, shape in enumerate(state_shapes(part.spec))
        ]

    def _checked_step(self, x_t: Any) -> Any:
        x_t, counts = _arrays.without_masked_steps(x_t, None)
        x_t = checked_array(x_t, "x_t", parts_in(self._w)[0], self._dtype)
        if x_t.shape not in (self._shape, (*self._members, *self._shape)):
            hint = "; pass x_t[None]" if (1, *x_t.shape) == self._shape else ""
            expected = f"(batch_size, input_size) = {self._shape}{self._or_each()}"
            raise ValueError(f"x_t must be {expected}; got {x_t.shape}{hint}")
        if counts is not None:  # a row that `numpy.ma` masks sits this step out
            before = self.state
            y_t = self._checked_step(_arrays.keep_where(counts[..., None], x_t))
            self._write(before, ~counts)
            if self._output == "all":
                return _arrays.keep_where(counts[..., None], y_t)
            axes = [(..., *[None] * (each.ndim - len(self._members) - 1)) for each in y_t]
            return tuple(_arrays.keep_where(counts[own], each) for own, each in zip(axes, y_t, strict=True))
        with _arrays.on_device(self._w.device):
            return self._advance(_arrays.namespace(x_t).ascontiguousarray(x_t))

    def _or_each(self) -> str:
        return f", or that after an axis E = {self.spec.ensemble}" if self._members else ""

    def _write(self, state: Any, flags: Array | None = None) -> None:
        passed = list(zip(self._parts, split_state(self._w, state), strict=True))
        checked = [checked_state(own, "state", part.w, self.batch_size) for part, own in passed]
        with _arrays.on_device(self._w.device):
            for (part, own), arrays in zip(passed, checked, strict=True):
                part.write(arrays, exact_h_of(own), flags)

    def _flags(self, rows: Any) -> Array:
        """`rows` as (B,) or (E, B) bool beside the weights."""
        size = self.batch_size
        is_array = hasattr(rows, "__dlpack_device__") and not isinstance(rows, np.generic)
        flags = _arrays.as_array(rows, "rows") if is_array else np.asarray(rows)
        if flags.dtype != bool:
            values = host_integers(flags.reshape(-1), "rows")
            fits = (flags.ndim and flags.size == size) or flags.shape == (*self._members, size)
            if fits and not isinstance(rows, range) and np.isin(values, (0, 1)).all():
                flags = _as_flags(values, size).reshape(flags.shape)
            elif ((values < -size) | (values >= size)).any():
                raise ValueError(f"rows must be indices below batch_size = {size}; got {values.tolist()}")
            else:
                flags = np.isin(np.arange(size), values % size)
        if flags.shape != (*self._members, size):
            flags = flags.reshape(-1)
            if flags.shape != (size,):
                raise ValueError(
                    f"rows as flags must be (batch_size,) = ({size},){self._or_each()}; got {flags.shape}"
                )
        return _arrays.to_device(flags, self._w.device)


def _as_flags(values: np.ndarray, size: int) -> np.ndarray:
    """0 or 1 for each row. As indices they would repeat a row or miss the batch, but for [0] and [0, 1]."""
    if sorted(values) == list(range(size)):
        raise ValueError(
            f"rows={values.tolist()} could be indices or flags. For flags pass np.asarray(rows, bool); "
            "for all rows call reset()"
        )
    return values.astype(bool)


def _in_turn(steppers: Sequence[Stepper], x_t: Array) -> Array:
    for stepper in steppers:
        x_t = stepper(x_t)
    return x_t
