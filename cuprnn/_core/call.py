"""`Call`: a call on NumPy or CuPy arrays, checked and prepared once for all that pass the same guard."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuprnn import _arrays
from cuprnn._arguments import check_flag, check_integer
from cuprnn._arrays import FLOAT32, Array
from cuprnn._cache import cached
from cuprnn._core.given import Values, as_buffer, checked_given, checked_values, is_number, shapes_of
from cuprnn._core.guard import SEQUENCES
from cuprnn._core.operator import Operator, operator_for
from cuprnn._core.outputs import Choice, checked_output
from cuprnn._core.prepared import PreparedCall
from cuprnn._core.state import (
    Parts,
    checked_array,
    checked_state,
    exact_h_of,
    full_size,
    parts_of,
    remember,
    state_type,
)
from cuprnn._steps import state_names
from cuprnn.backends import seal
from cuprnn.backends.interface import Given, Mode, Signature, given_buffer, output_buffers, state_buffers
from cuprnn.backends.memory import form_of, memory_on
from cuprnn.packing._packed import PackedSequence, batch_of_packed
from cuprnn.spec import check_unchanged, is_built_in
from cuprnn.weights import Weights

Rows: TypeAlias = Array | PackedSequence
"""x, y or a gradient of one, in the caller's form."""

_BOOL, _new_tuple = np.dtype(bool), tuple.__new__


class Options(NamedTuple):
    """From `batch_first` on, they are part of the guard."""

    lengths: Array | None = None
    mask: Array | None = None
    reset: Array | None = None
    seed: int | None = None
    first_step: int = 0
    given: Values | None = None
    batch_first: bool = False
    output: Choice = "all"
    zoneout: float = 0.0
    tf32: bool = False
    backend: str = "auto"
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    checkpoint: int | bool | None = None


class Call:
    """Making one does no GPU work. It keeps no array.

    Args:
        x, parts, options: As `as_arrays` gives them.
        is_step: x, mask, reset and y have no axis T.

    Attributes:
        shown_results: The forms of y and the further outputs. If x `is_packed`, they are for its first N.
        state_results: Those of the final states and, if that is needed, the exact h.
        results: Those that forward allocates.
        given_shapes, passed_shapes: Of the given values and of the state's parts, as they were passed.
        is_ready: The arrays lie as the prepared call takes them.
        others_are_ready: All but the given values do.
        signatures: Of the inputs, for a state without and with an exact h.
        forward: The prepared call for each of those.
        needs_more_checks: Some do not depend on the forms alone.
    """

    def __init__(
        self,
        mode: Mode,
        w: Weights,
        x: Rows,
        parts: Sequence[Array | None],
        options: Options,
        is_step: bool = False,
    ) -> None:
        self.spec, self.device, self.dtype, self.is_step = w.spec, w.device, w.dtype, is_step
        self.batch_first = check_flag("batch_first", options.batch_first)
        self.output = checked_output(w.spec, options.output)
        self.memory = memory_on(w.device)
        self.is_packed = isinstance(x, PackedSequence)
        x = self._checked_x(w, x)
        states = checked_state(parts, "state", w, self.size)
        both = {"mask": options.mask, "reset": options.reset}
        flags = {name: self._checked_flags(w, each, name) for name, each in both.items() if each is not None}
        given = checked_values(options.given, w)
        self.given_shapes = shapes_of(given)
        self.passed_shapes = [None if part is None else part.shape for part in states]
        forms = checked_given(w.spec, self.given_shapes, self.size) if given else ()
        self.operator = _checked_operator(mode, w, options, self.output, forms)
        self._find_results(x)
        self._prepare({"x": x, **flags}, states)

        self.swaps = self.batch_first and not self.is_packed
        lie_in_order = all(each.flags.c_contiguous for each in (x, *flags.values()))
        is_time_first = not (self.swaps or (self.batch_first and flags))
        self.others_are_ready = lie_in_order and is_time_first and self.are_ready(states)
        are_arrays = all(not is_number(each) and each.flags.c_contiguous for each in given.values())
        self.is_ready = self.others_are_ready and are_arrays
        is_plain = type(w) is Weights and is_built_in(w.spec)
        self.needs_more_checks = not is_plain or bool(options.dropout and w.spec.num_layers == 1)

    def check_again(self, w: Weights, options: Options, steps: int) -> None:
        check_zoneout_is_given(w, options.zoneout)
        check_unchanged(w.spec)
        if self.device == "cpu" and steps > 1:  # it takes longer than a pass over a mask anyway
            check_unchanged(w.spec, whole=True)
        if options.dropout and w.spec.num_layers == 1:
            warnings.warn("dropout acts between layers, so it does nothing with num_layers=1", stacklevel=4)

    def are_ready(self, parts: Sequence[Array | None]) -> bool:
        """Whether a checked state, or its gradient, is just as a call returns one."""
        return all(
            part is None or (part.shape == shape and part.dtype == dtype and part.flags.c_contiguous)
            for part, shape, dtype in zip(parts, self.state_shapes, self.operator.state_dtypes, strict=True)
        )

    def made_ready(self, x: Array, others: Sequence[Array]) -> list[Array]:
        """x, and then the given values, the states that were passed, the mask and the resets."""
        rest = iter(others)
        given = [as_buffer(name, next(rest), self.dtype, self.device) for name in self.given_shapes]
        if self.others_are_ready:
            return [x, *given, *rest]
        states = self.full_size([None if shape is None else next(rest) for shape in self.passed_shapes])
        flags = [_arrays.contiguous(self.flags_time_first(each)) for each in rest]
        x = _arrays.contiguous(self.time_first(x))
        return [x, *given, *(each for each in states if each is not None), *flags]

    def full_size(self, parts: Sequence[Array | None]) -> list[Array | None]:
        return full_size(parts, self.state_shapes, self.operator.state_dtypes)

    def time_first(self, array: Array) -> Array:
        """x or y, or a gradient, from the caller's form or back to it."""
        return array.swapaxes(-3, -2) if self.swaps else array

    def flags_time_first(self, flags: Array) -> Array:
        return flags.swapaxes(-2, -1) if self.batch_first else flags

    def exact_part(self, state: object) -> tuple[Array, ...]:
        """What a state, or its gradient, remembers of h. One that the batch shares goes without."""
        found = exact_h_of(state)
        return (found,) if found is not None and found.shape == self.state_shapes[0] else ()

    def as_state(self, parts: list[Array]) -> Parts:
        """`parts` may end with the exact h."""
        if self.is_exact:
            remember(parts[0], parts.pop())
        kind = self.state_type
        return _new_tuple(kind, parts if len(parts) == len(kind._fields) else (*parts, None))

    def checked_dy(self, w: Weights, dy: Any, x: PackedSequence | None) -> list[Array | None]:
        """The array in `dy`, which must have the form of y; or one for each output that has a name."""
        outputs = self.operator.outputs
        if dy is None:
            return [None] * max(len(outputs), 1)
        if not outputs:
            return [self._checked_gradient(w, dy, x, "", self.y_shape[-1:])]
        is_sequence = isinstance(dy, SEQUENCES) and not isinstance(dy, PackedSequence)
        if not is_sequence or len(dy) != len(outputs):
            raise (ValueError if is_sequence else TypeError)(
                f"dy must be a tuple with a gradient, or None, for each of output={self.output}; "
                f"got {f'{len(dy)} items' if is_sequence else type(dy).__name__}"
            )
        return [
            None if each is None else self._checked_gradient(w, each, x, f"[{index}]", output.shape)
            for index, (each, output) in enumerate(zip(dy, outputs, strict=True))
        ]

    def _checked_gradient(
        self, w: Weights, dy: Any, x: PackedSequence | None, which: str, own: tuple[int, ...]
    ) -> Array:
        """`own` is its shape in one row."""
        rows = self.y_shape[:-1]
        if self.output == "last":
            rows = *self.state_shapes[0][:-3], self.size
        elif x is not None:
            _check_packed_alike(dy, x, which)
            dy, rows = dy.data, (*rows[:-1], x.data.shape[-2])
        elif self.swaps:
            rows = *rows[:-2], rows[-1], rows[-2]
        if _arrays.has_masked_entries(dy):  # a loss leaves those out
            dy = dy.filled(0)
        dy = checked_array(dy, f"dy{which}", w, w.dtype)
        if dy.shape != rows + own:
            raise ValueError(f"dy{which} must have y{which}'s shape, {rows + own}; got {dy.shape}")
        return dy

    def _find_results(self, x: Array) -> None:
        spec, operator = self.spec, self.operator
        shapes = operator.shapes(self.steps, self.size, x.shape[-2] if self.is_packed else None)
        shown = [each[:-3] + each[-2:] if self.is_step else each for each in (shapes.y, *shapes.outputs)]
        self.y_shape, self.state_shapes, self.is_exact = shown[0], shapes.states, operator.needs_exact_h
        self.dgiven_shapes = dict(zip((each.name for each in operator.given), shapes.dgiven, strict=True))
        self.state_results = list(map(form_of, self.state_shapes, operator.state_dtypes))
        if self.is_exact:
            self.state_results.append(form_of(self.state_shapes[0], FLOAT32))
        self.has_y = not (operator.checkpoint and self.output == "last")  # nothing else would grow with T
        self.shown_results = [form_of(each, self.dtype) for each in shown]
        self.results = self.shown_results * self.has_y + self.state_results
        self.state_type, self.top_merge = state_type(spec), spec.layer_merge(spec.num_layers - 1)

    def _prepare(self, arrays: dict[str, Array], states: Sequence[Array | None]) -> None:
        """`arrays` are x, and the mask and the resets if there are any."""
        ranks = {"x": 2 if self.is_packed else 3, "mask": 2, "reset": 2}
        own = tuple(name for name, each in arrays.items() if each.ndim + self.is_step > ranks[name])
        x, *flags = arrays
        names = "w", x, *map(given_buffer, self.given_shapes), *state_buffers("initial", states), *flags
        found = _prepared(self.operator, Signature(names, self.is_packed, own), self.has_y)
        self.signatures, self.forward, self.seal_bytes, self.always_read = found

    def _checked_x(self, w: Weights, x: Rows) -> Array:
        """It settles T and B."""
        if isinstance(x, PackedSequence):
            packed, x = x, checked_array(x.data, "x.data", w, w.dtype)
            self._check_x_shape(x, "x.data", "N")
            batch = batch_of_packed(packed, x.shape[-2])
            self.steps, self.size = batch.padded_steps, batch.size
        elif self.is_step:
            if w.spec.bidirectional or w.spec.reverse:
                reason = "step runs forward in time only, but w is bidirectional or reversed"
                raise ValueError(f"{reason}; use infer")
            self._check_x_shape(x, "x_t", "B", ". For whole sequences use infer" * (x.ndim == 3))
            self.steps, self.size = 1, checked_array(x, "x", w, w.dtype).shape[-2]
        else:
            axes, alone = ("B, T", "x[None]") if self.batch_first else ("T, B", "x[:, None]")
            hint = f"; for one sequence pass {alone}" * (x.ndim == 2)
            self._check_x_shape(checked_array(x, "x", w, w.dtype), "x", axes, hint)
            self.steps, self.size = x.shape[-2:-4:-1] if self.batch_first else x.shape[-3:-1]
        return x

    def _check_x_shape(self, x: Array, name: str, axes: str, hint: str = "") -> None:
        width = self.spec.input_size
        if not self._has_axes(x, axes.count(",") + 2) or x.shape[-1] != width:
            wanted = f"({axes}, input_size = {width}){self._or_each()}"
            raise ValueError(f"{name} must be {wanted}; got {x.shape}{hint}")

    def _checked_flags(self, w: Weights, flags: Array, name: str) -> Array:
        flags = checked_array(flags, name, w, _BOOL)
        shape: tuple[int, ...]
        if self.is_step:
            axes, shape = "(B,)", (self.size,)
        elif self.batch_first:
            axes, shape = "(B, T)", (self.size, self.steps)
        else:
            axes, shape = "(T, B)", (self.steps, self.size)
        if not self._has_axes(flags, len(shape)) or flags.shape[-len(shape) :] != shape:
            what = f"{axes} = {shape}{' for one step' * self.is_step}{self._or_each()}"
            raise ValueError(f"{name} must be {what}; got {flags.shape}")
        return flags

    def _has_axes(self, array: Array, count: int) -> bool:
        """So many, or one more for the members of an ensemble."""
        return array.ndim == count or (array.ndim == count + 1 and 0 < len(array) == self.spec.ensemble)

    def _or_each(self) -> str:
        return f", or that after an axis E = {self.spec.ensemble}" if self.spec.ensemble else ""


@cached(1024)
def _prepared(
    operator: Operator, inputs: Signature, has_y: bool
) -> tuple[list[Signature], list[PreparedCall], int, int]:
    """The attributes of a `Call` that another T or B leaves as they are."""
    task, is_exact = operator.task(False, False, ()), operator.needs_exact_h
    is_sealed = operator.mode == "train" and operator.device != "cpu"
    signatures = [
        inputs._replace(buffers=(*inputs.buffers, *exact, *["seal"] * is_sealed))
        for exact in ((), ("initial[exact]",))[: 1 + is_exact]
    ]
    results = *["y", *output_buffers(task)] * has_y, *state_buffers("final", task.states, is_exact or None)
    forward = [operator.prepare(each._replace(buffers=each.buffers + results)) for each in signatures]
    return signatures, forward, seal.checksum_bytes(task) * is_sealed, seal.always_read(task)


def as_arrays(
    w: Weights, x: Rows, state: object, options: Options, name: str
) -> tuple[Rows, list[Array | None], Options]:
    """x, the state's parts and the options, in which each array is now a plain one of NumPy or CuPy."""
    check_weights(w)
    mask = options.mask
    if not isinstance(x, PackedSequence):
        x, mask = _arrays.without_masked_steps(x, mask)
        x = _arrays.as_array(x, name)
    elif options.lengths is not None:
        raise ValueError("lengths was given, but a PackedSequence carries its own; leave it out")
    else:
        x = x._replace(data=_arrays.as_array(x.data, "x.data"))
    labels = (f"state.{each}" for each in state_names(w.spec))
    parts = list(map(_as_array, parts_of(state, "state", w.spec), labels))
    mask, reset = _as_array(mask, "mask"), _as_array(options.reset, "reset")
    given, output = checked_values(options.given, w) or None, checked_output(w.spec, options.output)
    return x, parts, options._replace(mask=mask, reset=reset, given=given, output=output)


def _check_packed_alike(dy: Rows, x: PackedSequence, which: str) -> None:
    if not isinstance(dy, PackedSequence):
        raise TypeError(
            f"dy{which} must be a PackedSequence, as y{which} is. Use y{which}._replace(data=gradient)"
        )
    if all(map(operator.is_, dy[1:], x[1:])):
        return
    theirs, ours = batch_of_packed(dy), batch_of_packed(x)
    if not (np.array_equal(theirs.lengths, ours.lengths) and np.array_equal(theirs.callers, ours.callers)):
        raise ValueError("dy is packed with other lengths or another order than y. Use y._replace(data=...)")


def _as_array(value: object, name: str) -> Array | None:
    return None if value is None else _arrays.as_array(value, name)


def _checked_operator(
    mode: Mode, w: Weights, options: Options, output: Choice, given: tuple[Given, ...]
) -> Operator:
    settings = options.dropout, options.recurrent_dropout, options.zoneout, options.tf32, options.backend
    names = () if isinstance(output, str) else output
    further: dict[str, Any] = {"checkpoint": options.checkpoint, "output": names, "given": given}
    try:
        return operator_for(w.spec, w.dtype, w.device, mode, *settings, **further)
    except TypeError:  # an option cannot be hashed, and the checks will say which
        return Operator(w.spec, w.dtype, w.device, mode, *settings, **further)


def check_weights(w: object) -> None:
    if not isinstance(w, Weights):
        raise TypeError(f"w must be cuprnn.Weights or a Stack, from init or load; got {type(w).__name__}")


def check_zoneout_is_given(w: object, zoneout: float) -> None:
    """Weights that come from a module of `cuprnn.torch` remember its options."""
    if (rate := getattr(w, "module_options", {}).get("zoneout")) and not zoneout:
        raise ValueError(
            f"these weights come from a module with zoneout={rate}, which changes its results. "
            f"Pass zoneout={rate} here too, or cuprnn.Weights(w.spec, w.flat) to run without"
        )


def check_first_step(value: object) -> int:
    if (checked := check_integer("first_step", value, 0)) >> 31:
        raise ValueError(f"first_step must be below 2**31; got {value}")
    return checked
