"""One call: its arguments checked once, and its arrays taken to a back end's rows and back."""

import operator
import os
import random
import warnings
from typing import Any, NamedTuple

import numpy as np

from cuprnn import _arrays, backends
from cuprnn._arrays import Array
from cuprnn._state import checked_array, checked_state, sorted_state, with_learned
from cuprnn.backends.batch import Batch, full_batch, ragged_batch
from cuprnn.backends.problem import Mode, Problem
from cuprnn.packing._packed import PackedSequence, batch_of_packed, checked_lengths
from cuprnn.spec import check_choice, check_flag, check_rate, check_seed
from cuprnn.weights import Weights

_SEEDS = random.Random()  # leaves the program's own generator alone
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_SEEDS.seed)

_BOOL = np.dtype(bool)
_BACKENDS = ("auto", *backends.NAMES)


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


class Call:
    """Checked arguments. Making one does no GPU work; `problem` does."""

    __slots__ = ("batch", "mask", "mode", "options", "packed", "rates", "reset", "seed", "state", "w", "x")

    def __init__(self, mode: Mode, w: Weights, x: Any, state: Any, options: Options) -> None:
        check_weights(w)
        self.mode, self.w, self.options = mode, w, options
        self._check_options()
        self.packed = x if isinstance(x, PackedSequence) else None
        self.batch = self._take_padded(x) if self.packed is None else self._take_packed(self.packed)
        self.state = checked_state(state, "state", w, self.batch.size)
        self.mask = None if options.mask is None else self._checked_flags(options.mask, "mask")
        self.reset = None if options.reset is None else self._checked_flags(options.reset, "reset")

    def problem(self) -> Problem:
        w, batch = self.w, self.batch
        x = self.to_rows(self.x)
        h0, c0 = sorted_state(self.state, w, batch)
        mask = restart = None
        if self.mask is not None:
            mask = self._flag_rows(self.mask)
        if self.reset is not None:
            restart = self._restarts(self._flag_rows(self.reset))
        tf32 = bool(self.options.tf32)
        return Problem(self.mode, w, batch, x, h0, c0, mask, restart, *self.rates, self.seed, tf32)

    def start_from_learned(self, problem: Problem, by_backend: bool) -> None:
        """Have the learned state stand in for the parts that were not passed."""
        if by_backend:
            problem.learned = self.state.h is None, self.state.c is None
        else:
            problem.h0, problem.c0 = sorted_state(with_learned(self.state, self.w), self.w, self.batch)

    def to_rows(self, array: Array) -> Array:
        """x or dy as rows (N, ·)."""
        if self.packed is not None:
            return _arrays.namespace(array).ascontiguousarray(array)
        return self.batch.pack(array.swapaxes(0, 1) if self.options.batch_first else array)

    def from_rows(self, rows: Array) -> Any:
        """y or dx in the form that x came in."""
        if self.packed is not None:
            return self.packed._replace(data=rows)
        padded = self.batch.pad(rows)
        return padded.swapaxes(0, 1) if self.options.batch_first else padded

    def checked_dy(self, dy: Any) -> Array:
        """The array in `dy`, which must have the form of y."""
        spec, batch = self.w.spec, self.batch
        shape = (batch.size,) if self.options.output == "last" else self.x.shape[:-1]
        if self.packed is not None and self.options.output == "all":
            self._check_packed_alike(dy, self.packed)
            dy = dy.data
        dy = checked_array(dy, "dy", self.w, self.w.dtype)
        if dy.shape != (*shape, spec.output_size):
            raise ValueError(f"dy must have y's shape, {(*shape, spec.output_size)}; got {dy.shape}")
        return dy

    def _check_packed_alike(self, dy: Any, x: PackedSequence) -> None:
        if not isinstance(dy, PackedSequence):
            raise TypeError("dy must be a PackedSequence, as y is. Use y._replace(data=gradient)")
        if all(map(operator.is_, dy[1:], x[1:])):
            return
        theirs, ours = batch_of_packed(dy, _arrays.as_array(dy.data, "dy")), self.batch
        if not (
            np.array_equal(theirs.lengths, ours.lengths) and np.array_equal(theirs.callers, ours.callers)
        ):
            raise ValueError(
                "dy is packed with other lengths or another order than y. Use y._replace(data=...)"
            )

    def _check_options(self) -> None:
        options = self.options
        check_flag("batch_first", options.batch_first)
        check_flag("tf32", options.tf32)
        check_choice("output", options.output, ("all", "last"))
        check_choice("backend", options.backend, _BACKENDS)
        self.rates = (
            check_rate("dropout", options.dropout),
            check_rate("recurrent_dropout", options.recurrent_dropout),
            check_rate("zoneout", options.zoneout),
        )
        if options.dropout and self.w.spec.num_layers == 1:
            warnings.warn("dropout acts between layers, so it does nothing with num_layers=1", stacklevel=4)
        if options.seed is None:
            self.seed = _SEEDS.getrandbits(63) if self.mode == "train" else 0
        else:
            self.seed = check_seed(options.seed)

    def _take_padded(self, x: Any) -> Batch:
        x = self.x = checked_array(x, "x", self.w, self.w.dtype)
        width, batch_first = self.w.spec.input_size, self.options.batch_first
        if x.ndim != 3 or x.shape[2] != width:
            axes = "B, T" if batch_first else "T, B"
            hint = (
                f"; for one sequence pass {'x[None]' if batch_first else 'x[:, None]'}" if x.ndim == 2 else ""
            )
            raise ValueError(f"x must be ({axes}, input_size = {width}); got {x.shape}{hint}")
        steps, size = x.shape[1::-1] if batch_first else x.shape[:2]
        if self.options.lengths is None:
            return full_batch(steps, size)
        return ragged_batch(checked_lengths(self.options.lengths, steps, size), steps)

    def _take_packed(self, packed: PackedSequence) -> Batch:
        if self.options.lengths is not None:
            raise ValueError("lengths was given, but a PackedSequence carries its own; leave it out")
        x = self.x = checked_array(packed.data, "x.data", self.w, self.w.dtype)
        if x.ndim != 2 or x.shape[1] != self.w.spec.input_size:
            raise ValueError(f"x.data must be (N, input_size = {self.w.spec.input_size}); got {x.shape}")
        return batch_of_packed(packed, x)

    def _checked_flags(self, flags: Any, name: str) -> Array:
        """A mask or the resets, as (T, B)."""
        flags = checked_array(flags, name, self.w, _BOOL)
        batch_first = self.options.batch_first
        shape = (self.batch.padded_steps, self.batch.size)[:: -1 if batch_first else 1]
        if flags.shape != shape:
            raise ValueError(
                f"{name} must be {'(B, T)' if batch_first else '(T, B)'} = {shape}; got {flags.shape}"
            )
        return flags.T if batch_first else flags

    def _flag_rows(self, flags: Array) -> Array:
        if self.batch.dense and flags.flags.c_contiguous:
            return flags.ravel()
        return self.batch.pack(flags[:, :, None]).ravel()

    def _restarts(self, reset: Array) -> Array:
        """(D, N). A cut before step t restarts the forward direction at t and the reverse one at t − 1."""
        spec = self.w.spec
        if not (spec.reverse or spec.bidirectional):
            return reset[None]
        behind = _arrays.take_rows(reset[:, None], self.batch.table("next_rows", self.w.device)).T
        return behind if spec.reverse else _arrays.namespace(reset).concatenate([reset[None], behind])


def check_weights(w: Any) -> None:
    if not isinstance(w, Weights):
        raise TypeError(f"w must be cuprnn.Weights, from init or load; got {type(w).__name__}")
