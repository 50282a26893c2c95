"""`Workload`: random data for a case, and how far a result is from the exact one."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

import cuprnn
from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._compiler import graph
from cuprnn._steps import step_of
from cuprnn.backends import noise
from cuprnn.diagnostics.bench.harness import Entry, Failed, Runner, Verdict, failed, judge, waiter
from cuprnn.diagnostics.bench.report import Case
from cuprnn.weights import drawn

Results = dict[str, Array]
"""Any of y and dx without their padding, the final h, and dw as one vector."""
Contender = Callable[["Workload"], Runner]
_Returned = TypeVar("_Returned")

TOLERANCES = {"float32": 1e-5, "tf32": 3e-3, "float16": 3e-3, "bfloat16": 2e-2}
# Rounding carries some units across a kink, where the slope jumps.
_KINKED_GRADIENT_TOLERANCES = {"float32": 3e-3, "tf32": 6e-2, "float16": 6e-2, "bfloat16": 1.5e-1}
_KINKS = {"maximum", "minimum", "where", "abs", "max"}
CHECKED_STEPS = 4

_FLAG_SHARES = {"mask": 0.9, "reset": 0.05}
_MOST_GATES_AT_ONCE = 1 << 29  # bounds the memory of the float64 run


class Workload:
    """Every contender gets the same weights, x and dy.

    Args:
        checked: Only so many first steps are compared with exact results, where all would take too long. dy
            is zero after them, so the call that is timed has the gradients of a short one. With 0 nothing is
            compared. Every result must be finite all the same.
        variant: Fields of `Spec` and options. `mask=True` and `reset=True` draw those.
    """

    def __init__(self, case: Case, device: str, checked: int | None = None, **variant: Any) -> None:
        self.shape, self.precision, self.mode, self.device = case.shape, case.precision, case.mode, device
        self.train, self.tf32, shape = case.mode in ("train", "update"), case.precision == "tf32", case.shape
        if checked and (shape.directions == 2 or shape.ragged):
            raise cuprnn.Unsupported("this suite takes one direction and equal lengths")
        self.xp, self._plain = _arrays.namespace_on(device), not variant and checked is None
        self._checked = shape.steps if checked is None else checked
        self._random = self.xp.random.RandomState(0)
        fields = {name: variant.pop(name) for name in variant.keys() & cuprnn.Spec.__dataclass_fields__}
        self.w = self._draw_weights(shape.spec(**fields), "float32" if self.tf32 else case.precision)
        self.x = self._draw((), shape.input, shape.steps)
        members = (self.w.spec.ensemble,) if self.w.spec.ensemble else ()
        width = self.w.spec.output_size
        self.dy: Array = self._draw(members, width, checked or shape.steps) if self.train else None
        for name in _FLAG_SHARES.keys() & variant.keys():
            variant[name] = self._random.random_sample((shape.steps, shape.batch)) < _FLAG_SHARES[name]
        self.options: dict[str, Any] = {"tf32": self.tf32, "seed": 0, **variant}

    @classmethod
    def entries(
        cls, case: Case, device: str, contenders: Mapping[str, Callable[[Self], Runner]], **variant: Any
    ) -> dict[str, Entry]:
        """The contenders on one workload. If that cannot be made, they share the failure."""
        try:
            workload = cls(case, device, **variant)
            _ = workload.exact  # while no contender holds any memory
        except Exception as failure:
            status, note = failed(failure)[:2]
        else:
            return {name: functools.partial(contender, workload) for name, contender in contenders.items()}

        def unprepared() -> NoReturn:
            error = Failed if status == "failed" else cuprnn.Unsupported
            raise error(f"preparing the data and its exact results: {note}")

        return dict.fromkeys(contenders, unprepared)

    def runner(
        self, run: Callable[[], _Returned], results: Callable[[_Returned], Results], held: int | None = 0
    ) -> Runner:
        """`results` turns what `run` returned into arrays to check."""
        return Runner(run, lambda returned: self.judge(results(returned)), held)

    def packed(self, padded: Array) -> Array | cuprnn.PackedSequence:
        """x or dy as the contenders take it, which is packed where the batch is ragged."""
        if not self.shape.ragged:
            return padded
        return cuprnn.PackedSequence(*cuprnn.pack_padded_sequence(padded, self.shape.lengths)[:2])

    def rows(self, padded: Array) -> Array:
        """(N, ·), without the padding."""
        return self.packed(padded).data if self.shape.ragged else padded.reshape(-1, padded.shape[-1])

    def noise(self, layer: int, purpose: int, width: int, first_column: int = 0) -> Array:
        """(T, B, width) uint32: the words that the back ends draw in the forward direction."""
        steps, batch = self.shape.steps, self.shape.batch
        stream = noise.stream_of(noise.member_key(self.options["seed"]), layer, 0, purpose)
        row = self.xp.arange(steps * batch)
        return noise.words(stream, row // batch, row % batch, width, first_column).reshape(steps, batch, -1)

    def judge(self, results: Results) -> Verdict:
        waiter(self.device)()
        errors = {}
        for name, result in results.items():
            found = self.xp.asarray(result.astype(np.float32, copy=False))
            if not self.xp.isfinite(found).all():
                raise Failed(f"wrong {name}: it is not finite")
            if name in self.exact:
                if name != "dw" and self._checked < self.shape.steps:
                    sizes = self.shape.steps, self.shape.batch, self.exact[name].shape[-1]
                    found = found.reshape(-1, *sizes)[:, : self._checked]
                errors[name] = relative_error(found, self.exact[name])
        return judge(errors, self._tolerance)

    @functools.cached_property
    def exact(self) -> Results:
        """The results in float64, kept as float32. On a GPU cuDNN gives a whole plain layer's quicker."""
        if not self._checked:
            return {}
        shape, w, backend, at_once = self.shape, self.w.to(dtype="float64"), "reference", self.shape.batch
        if self._plain and self.device != "cpu" and _cudnn_runs(w):
            gates = self._checked * shape.layers * shape.directions * w.spec.num_gates * shape.hidden
            backend, at_once = "cudnn", max(_MOST_GATES_AT_ONCE // gates, 1)
        starts = range(0, shape.batch, at_once)
        pieces = [self._in_float64(w, slice(first, first + at_once), backend) for first in starts]
        exact = {}
        for name in list(pieces[0]):
            parts = [piece.pop(name) for piece in pieces]
            whole = sum(parts) if name == "dw" else self.xp.concatenate(parts, axis=-2)
            exact[name] = self.rows(whole) if name in ("y", "dx") else whole
        if self._checked < shape.steps:
            exact.pop("h", None)  # the call's own comes later
        return exact

    def _in_float64(self, w: cuprnn.Weights, sequences: slice, backend: str) -> Results:
        def piece(padded: Array) -> Array:
            return padded[..., : self._checked, sequences, :].astype(np.float32).astype(np.float64)

        lengths = np.minimum(self.options.get("lengths", self.shape.lengths)[sequences], self._checked)
        options: dict[str, Any] = self.options | {"lengths": lengths, "tf32": False, "backend": backend}
        options |= {name: options[name][: self._checked] for name in _FLAG_SHARES if name in options}
        y, state, tape = cuprnn.forward(w, piece(self.x), **options)
        results = {"y": y, "h": state[0]}
        if self.train:
            dw, dx, _ = cuprnn.backward(tape, piece(self.dy))
            results |= {"dx": dx, "dw": dw.flat}
        return {name: exact.astype(np.float32) for name, exact in results.items()}

    def _tolerance(self, name: str) -> float:
        spec, is_gradient = self.w.spec, name[0] == "d"
        if isinstance(spec.cell, str):
            kinked = spec.cell == "rnn_relu" or spec.cell_clip or "hard" in (spec.gate_activation or "")
            is_loose = bool(kinked and is_gradient)
        else:  # a spike is a jump, which rounding moves in y as well
            operations = {node.op for node in graph.walk(step_of(spec, 0).new_states)}
            is_loose = "stop_gradient" in operations or bool(operations & _KINKS and is_gradient)
        return (_KINKED_GRADIENT_TOLERANCES if is_loose else TOLERANCES)[self.precision]

    def _draw_weights(self, spec: cuprnn.Spec, dtype: str) -> cuprnn.Weights:
        """An own cell may have first values of its own. Others are drawn on the device, which is quicker."""
        if not isinstance(spec.cell, str):
            return drawn(spec, dtype, self.device, seed=0)
        w = cuprnn.Weights.zeros(spec, device=self.device)
        w.flat = self._random.uniform(-1, 1, w.flat.shape) * spec.hidden_size**-0.5
        for name, view in w.items():
            if name.startswith("ln_") and not name.startswith("ln_c_bias"):
                view += 1
        return w.to(dtype=dtype)

    def _draw(self, members: tuple[int, ...], width: int, steps: int) -> Array:
        """(*members, T, B, width), and zero after `steps`."""
        padded = self.xp.zeros((*members, self.shape.steps, self.shape.batch, width), np.float32)
        first = padded[..., :steps, :, :]
        first[...] = self._random.standard_normal(first.shape)
        return padded.astype(self.w.dtype, copy=False)


def relative_error(found: Array, exact: Array) -> float:
    """In the L2 norm. It is infinite where there is a NaN."""
    if found.size != exact.size:
        return math.inf
    xp, exact = _arrays.namespace(exact), exact.ravel()
    distance = float(xp.linalg.norm(found.astype(np.float32, copy=False).ravel() - exact))
    error = distance and distance / (float(xp.linalg.norm(exact)) or math.nan)
    return error if math.isfinite(error) else math.inf


def _cudnn_runs(w: cuprnn.Weights) -> bool:
    x = _arrays.cupy().zeros((1, 1, w.spec.input_size), w.dtype)
    try:
        cuprnn.explain(w, x, backend="cudnn")
    except cuprnn.Unsupported:
        return False
    return True
