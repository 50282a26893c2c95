"""One call on NumPy or CuPy arrays: its arguments checked once, and its arrays as the operator takes them."""

import functools
import operator
import warnings
from typing import Any, NamedTuple

import numpy as np

from cuprnn import _arrays
from cuprnn._arguments import check_choice, check_flag, check_integer, check_seed
from cuprnn._arrays import Array
from cuprnn._core.operator import Inputs, Operator, operator_for
from cuprnn._core.seeds import Drawn, random_seed, settled
from cuprnn._core.state import as_returned, checked_array, checked_state, exact_h_of, full_size
from cuprnn.backends.batch import Batch, full_batch, ragged_batch
from cuprnn.backends.interface import Mode, shared_by_members
from cuprnn.packing._packed import PackedSequence, batch_of_packed, checked_lengths
from cuprnn.spec import check_unchanged
from cuprnn.weights import Weights

_BOOL, _ALL = np.dtype(bool), "all"
_shapes = functools.lru_cache(maxsize=256)(Operator.shapes)


class Options(NamedTuple):
    lengths: Any = None
    mask: Any = None
    reset: Any = None
    batch_first: bool = False
    output: str = "all"
    zoneout: float = 0.0
    seed: int | None = None
    tf32: bool = False
    backend: str = "auto"
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    first_step: int = 0


class Call:
    """Checked arguments. Making one does no GPU work; `inputs` may."""

    __slots__ = (
        "batch", "exact_h", "flags", "is_state_ready", "operator", "options", "packed", "seed", "shapes",
        "state", "w", "x",
    )  # fmt: skip
    seed: Any

    def __init__(self, mode: Mode, w: Weights, x: Any, state: Any, options: Options) -> None:
        check_weights(w)
        if type(w) is not Weights:
            check_zoneout_is_given(w, options.zoneout)
        if isinstance(x, np.ndarray) and type(x) is not np.ndarray:
            x, mask = _arrays.without_masked_steps(x, options.mask)
            options = options._replace(mask=mask)
        self.w, self.options = w, options
        self.operator = self._checked_operator(mode)
        self.packed = x if isinstance(x, PackedSequence) else None
        self.batch = batch = self._take_padded(x) if self.packed is None else self._take_packed(self.packed)
        if w.device == "cpu" and batch.padded_steps > 1:  # it takes longer than a pass over a mask anyway
            check_unchanged(w.spec, whole=True)
        self.shapes = _shapes(self.operator, batch.padded_steps, batch.size, self.packed and batch.rows)
        ready = as_returned(state, w.flat, self.shapes.states, self.operator.state_dtypes)
        self.state, self.is_state_ready = ready or checked_state(state, "state", w, batch.size), bool(ready)
        self.exact_h = None if state is None else self.exact_part(state)
        self.flags = [
            None if options.mask is None else self._checked_flags(options.mask, "mask"),
            None if options.reset is None else self._checked_flags(options.reset, "reset"),
        ]

    def inputs(self) -> Inputs:
        packed, (mask, reset) = self.packed is not None, self.flags
        return Inputs(
            self.w.flat,
            self.to_operator(self.x),
            self.state if self.is_state_ready else self.full_size(self.state),
            self.batch,
            packed,
            mask if mask is None else _contiguous(mask),
            reset if reset is None else _contiguous(reset),
            self.settled_seed() if self.operator.draws else 0,
            self.options.first_step,
            shared_by_members(self.x, packed, mask, reset) if self.w.spec.ensemble else (True, True, True),
            self.exact_h,
        )

    def exact_part(self, state: Any) -> Array | None:
        """What a checked state, or its gradient, remembers of h. One that the batch shares goes without."""
        found = exact_h_of(state) if self.operator.needs_exact_h else None
        return found if found is not None and found.shape == self.shapes.states[0] else None

    def settled_seed(self) -> Any:
        self.seed = settled(self.seed, self.w.device)
        return self.seed

    def full_size(self, parts: list[Array | None]) -> list[Array | None]:
        for part in parts:
            if part is not None:
                return full_size(parts, self.shapes.states, self.operator.state_dtypes)
        return parts

    def to_operator(self, array: Array) -> Array:
        """x or dy, contiguous and time first."""
        return _contiguous(array.swapaxes(-3, -2) if self.options.batch_first and not self.packed else array)

    def to_caller(self, array: Array) -> Any:
        """y or dx in the form that x came in."""
        if self.packed is not None:
            return self.packed._replace(data=array)
        return array.swapaxes(-3, -2) if self.options.batch_first else array

    def checked_dstate(self, dstate: Any) -> list[Array | None]:
        ready = as_returned(dstate, self.w.flat, self.shapes.states, self.operator.state_dtypes)
        return ready or checked_state(dstate, "dstate", self.w, self.batch.size, broadcast=False)

    def checked_dy(self, dy: Any) -> Array:
        """The array in `dy`, which must have the form of y."""
        shape = self.shapes.y
        if self.options.output == "last":
            shape = *self.shapes.states[0][:-3], self.batch.size, shape[-1]
        elif self.packed is not None:
            self._check_packed_alike(dy, self.packed)
            dy = dy.data
        elif self.options.batch_first:
            shape = *shape[:-3], shape[-2], shape[-3], shape[-1]
        if _arrays.has_masked_entries(dy):  # a loss leaves those out
            dy = dy.filled(0)
        dy = checked_array(dy, "dy", self.w, self.w.dtype)
        if dy.shape != shape:
            raise ValueError(f"dy must have y's shape, {shape}; got {dy.shape}")
        return dy

    def _check_packed_alike(self, dy: Any, x: PackedSequence) -> None:
        if not isinstance(dy, PackedSequence):
            raise TypeError("dy must be a PackedSequence, as y is. Use y._replace(data=gradient)")
        if all(map(operator.is_, dy[1:], x[1:])):
            return
        theirs, ours = self._batch_of(dy, _arrays.as_array(dy.data, "dy")), self.batch
        if not (
            np.array_equal(theirs.lengths, ours.lengths) and np.array_equal(theirs.callers, ours.callers)
        ):
            raise ValueError(
                "dy is packed with other lengths or another order than y. Use y._replace(data=...)"
            )

    def _checked_operator(self, mode: Mode) -> Operator:
        options, w = self.options, self.w
        if options.batch_first is not False:
            check_flag("batch_first", options.batch_first)
        if options.output is not _ALL:
            check_choice("output", options.output, (_ALL, "last"))
        if options.first_step != 0:
            check_first_step(options.first_step)
        settings = options.dropout, options.recurrent_dropout, options.zoneout, options.tf32, options.backend
        try:
            found = operator_for(w.spec, w.dtype, w.device, mode, *settings)
        except TypeError:  # an option cannot be hashed, and the checks will say which
            found = Operator(w.spec, w.dtype, w.device, mode, *settings)
        if options.dropout and w.spec.num_layers == 1:
            warnings.warn("dropout acts between layers, so it does nothing with num_layers=1", stacklevel=4)
        if options.seed is None:
            self.seed = random_seed() if mode == "train" or found.draws else 0
        else:
            self.seed = options.seed if type(options.seed) is Drawn else check_seed(options.seed)
        return found

    def _take_padded(self, x: Any) -> Batch:
        x = self.x = checked_array(x, "x", self.w, self.w.dtype)
        width, batch_first = self.w.spec.input_size, self.options.batch_first
        if not self._has_axes(x, 3) or x.shape[-1] != width:
            axes = "B, T" if batch_first else "T, B"
            hint = (
                f"; for one sequence pass {'x[None]' if batch_first else 'x[:, None]'}" if x.ndim == 2 else ""
            )
            raise ValueError(
                f"x must be ({axes}, input_size = {width}){self._or_each()}; got {x.shape}{hint}"
            )
        steps, size = x.shape[-2:-4:-1] if batch_first else x.shape[-3:-1]
        if self.options.lengths is None:
            return full_batch(steps, size)
        return ragged_batch(checked_lengths(self.options.lengths, steps, size), steps)

    def _take_packed(self, packed: PackedSequence) -> Batch:
        if self.options.lengths is not None:
            raise ValueError("lengths was given, but a PackedSequence carries its own; leave it out")
        x = self.x = checked_array(packed.data, "x.data", self.w, self.w.dtype)
        width = self.w.spec.input_size
        if not self._has_axes(x, 2) or x.shape[-1] != width:
            raise ValueError(f"x.data must be (N, input_size = {width}){self._or_each()}; got {x.shape}")
        return self._batch_of(packed, x)

    def _batch_of(self, packed: PackedSequence, data: Array) -> Batch:
        return batch_of_packed(packed, data[0] if self.w.spec.ensemble and data.ndim == 3 else data)

    def _checked_flags(self, flags: Any, name: str) -> Array:
        """A mask or the resets, time first."""
        flags = checked_array(flags, name, self.w, _BOOL)
        batch_first = self.options.batch_first
        shape = (self.batch.padded_steps, self.batch.size)[:: -1 if batch_first else 1]
        if not self._has_axes(flags, 2) or flags.shape[-2:] != shape:
            axes = "(B, T)" if batch_first else "(T, B)"
            raise ValueError(f"{name} must be {axes} = {shape}{self._or_each()}; got {flags.shape}")
        return flags.swapaxes(-2, -1) if batch_first else flags

    def _has_axes(self, array: Array, count: int) -> bool:
        """So many, or one more for the members of an ensemble."""
        return array.ndim == count or (array.ndim == count + 1 and 0 < len(array) == self.w.spec.ensemble)

    def _or_each(self) -> str:
        return f", or that after an axis E = {self.w.spec.ensemble}" if self.w.spec.ensemble else ""


def check_weights(w: Any) -> None:
    if not isinstance(w, Weights):
        raise TypeError(f"w must be cuprnn.Weights or a Stack, from init or load; got {type(w).__name__}")
    check_unchanged(w.spec)


def check_zoneout_is_given(w: object, zoneout: float) -> None:
    """Weights that come from a module of `cuprnn.torch` remember its options."""
    if (rate := getattr(w, "module_options", {}).get("zoneout")) and not zoneout:
        raise ValueError(
            f"these weights come from a module with zoneout={rate}, which changes its results. "
            f"Pass zoneout={rate} here too, or cuprnn.Weights(w.spec, w.flat) to run without"
        )


def check_first_step(value: Any) -> int:
    if check_integer("first_step", value, 0) >> 31:
        raise ValueError(f"first_step must be below 2**31; got {value}")
    return int(value)


def _contiguous(array: Array) -> Array:
    return array if array.flags.c_contiguous else _arrays.namespace(array).ascontiguousarray(array)
