"""The time loop of one layer in one direction: masks, restarts, recurrent dropout and zoneout."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._layout import key
from cuprnn.backends import noise, stack
from cuprnn.backends.noise import Purpose
from cuprnn.backends.problem import LayerTrace, Problem, Request, backward_rows
from cuprnn.backends.reference.cells import StepGradients, make_cell

_KINDS = (
    *("weight_ih", "weight_hh", "weight_hr", "weight_ch", "bias_ih", "bias_hh"),
    *("ln_ih", "ln_hh", "ln_c", "ln_c_bias"),
)


def working_dtype(problem: Problem) -> DType:
    # CUPY_TF32 would cost every float32 product its accuracy, and has no per-call switch.
    if problem.w.device != "cpu" and not problem.tf32 and os.environ.get("CUPY_TF32", "0") != "0":
        return np.dtype("float64")
    return _arrays.accumulator(problem.w.dtype)


def tape_bytes(problem: Problem) -> int:
    """About what one direction's closures hold: the gates and a few vectors of H for every row."""
    spec = problem.w.spec
    return problem.batch.rows * (2 * spec.num_gates + 4) * spec.hidden_size * working_dtype(problem).itemsize


class Direction:
    """Runs forward once, then backward any number of times. The state is a list: [h] or [h, c]."""

    def __init__(self, problem: Problem, layer: int, direction: int) -> None:
        w, spec = problem.w, problem.w.spec
        self.problem, self.layer, self.direction = problem, layer, direction
        self.index = layer * spec.directions + direction
        self.xp, self.dtype = _arrays.namespace(problem.x), working_dtype(problem)
        self.parts = {"h0": spec.state_size} | ({"c0": spec.hidden_size} if spec.cell == "lstm" else {})
        names = {kind: key(kind, layer, direction) for kind in _KINDS}
        self.cell = make_cell(spec, {kind: self._widen(w[name]) for kind, name in names.items() if name in w})
        offsets = problem.batch.offsets.tolist()
        self.steps = list(map(slice, offsets, offsets[1:]))
        if spec.reverse or direction:
            self.steps.reverse()
        self.step_backwards: list[Callable[[Array, Array], StepGradients]] = []
        self.nbytes = tape_bytes(problem)

    def forward(self, x: Array) -> tuple[LayerTrace, list[Array]]:
        """Every row's h (and c and gates, when tracing) without a direction axis, and the final state."""
        problem, spec, xp = self.problem, self.problem.w.spec, self.xp
        a = self._input_share(self._widen(x))
        state = self._take_state(problem.h0, problem.c0)
        fresh = [self._widen(problem.w[name][self.index]) if spec.learned_state else 0 for name in self.parts]
        kept, zoned = self._recurrent_dropout(), self._zoneout()
        widths = [*self.parts.values(), a.shape[1]] if problem.mode == "trace" else [spec.state_size]
        history = [xp.empty((len(x), width), self.dtype) for width in widths]

        for rows in self.steps:
            n = rows.stop - rows.start
            old = [part[:n].copy() for part in state]
            if problem.restart is not None:
                old = self._select(problem.restart[self.direction, rows], fresh, old)
            step = self.cell.step(a[rows], old[0] if kept is None else old[0] * kept[:n], old[0], old[-1])
            new: list[Array] = [step.h, step.c][: len(old)]
            for part, stays in enumerate(zoned):
                new[part] = stays[rows] * old[part] + (1 - stays[rows]) * new[part]
            # h is carried as it is returned, so that running in pieces equals running whole.
            new[0] = self._widen(new[0].astype(problem.w.dtype, copy=False))
            shown = [*new, self.cell.join(*step.gates)] if problem.mode == "trace" else new[:1]
            if problem.mask is not None:
                new = self._select(problem.mask[rows], new, old)
                shown = self._select(problem.mask[rows], shown, [0] * len(shown))
            for part, value in zip(state, new, strict=True):
                part[:n] = value
            for record, value in zip(history, shown, strict=True):
                record[rows] = value
            if problem.mode == "train":
                self.step_backwards.append(step.backward)
        return LayerTrace(history[0], history[1] if len(history) == 3 else None, history[-1]), state

    def backward(self, request: Request, dy: Array | None) -> tuple[Array | None, list[Array]]:
        """dx and the gradient of the initial state. Parameter gradients go to `request.dw`."""
        problem, spec, xp = self.problem, self.problem.w.spec, self.xp
        mask, restart = backward_rows(problem, request)
        self.cell.start_backward(need_weights=request.dw is not None)
        dstate = self._take_state(request.dh, request.dc)
        dfresh = [xp.zeros_like(part) for part in dstate]
        kept, zoned = self._recurrent_dropout(), self._zoneout()
        da = xp.empty((problem.batch.rows, spec.num_gates * spec.hidden_size), self.dtype)

        for rows, step_backward in zip(self.steps[::-1], self.step_backwards[::-1], strict=True):
            n = rows.stop - rows.start
            passing = [part[:n] for part in dstate]
            dnew = [passing[0] + (0 if dy is None else self._widen(dy[rows])), *passing[1:]]
            zeros = [0] * len(dnew)
            if mask is not None:
                dnew = self._select(mask[rows], dnew, zeros)
            dold: list[Any] = list(zeros)
            for part, stays in enumerate(zoned):
                dold[part], dnew[part] = stays[rows] * dnew[part], (1 - stays[rows]) * dnew[part]
            da[rows], dh_product, dh, dc = step_backward(dnew[0], dnew[-1])
            dh = dh + (dh_product if kept is None else dh_product * kept[:n])
            dold = [skipped + through for skipped, through in zip(dold, (dh, dc), strict=False)]
            if mask is not None:
                dold = self._select(mask[rows], dold, passing)
            if restart is not None:
                restarted = restart[self.direction, rows]
                for total, value in zip(dfresh, self._select(restarted, dold, zeros), strict=True):
                    total[:n] += value
                dold = self._select(restarted, zeros, dold)
            for part, value in zip(dstate, dold, strict=True):
                part[:n] = value

        dx = self._input_backward(da, need_input=self.layer > 0 or request.need_x)
        if request.dw is not None:
            for kind, gradient in self.cell.gradients().items():
                stack.store_gradient(request, request.dw[key(kind, self.layer, self.direction)], gradient)
            for name, total in zip(self.parts if spec.learned_state else (), dfresh, strict=False):
                stack.store_gradient(request, request.dw[name][self.index], total.sum(axis=0, keepdims=True))
        return dx, dstate

    def _input_share(self, x: Array) -> Array:
        """The input's share of the pre-activations, for all steps at once."""
        if "weight_ih" in self.cell.parameters:
            product, self._product_backward = self.cell.product("weight_ih", x)
        else:
            product = self.xp.tile(x, (1, self.problem.w.spec.num_gates))
        share, self._share_backward = self.cell.normalise_and_shift(product, "ln_ih", "bias_ih")
        return share

    def _input_backward(self, da: Array, need_input: bool) -> Array | None:
        dproduct = self._share_backward(da)
        if "weight_ih" in self.cell.parameters:
            return self._product_backward(dproduct, need_input)
        return sum(self.cell.split(dproduct)) if need_input else None

    def _recurrent_dropout(self) -> Array | None:
        """(B, P) factors on the h that enters the product."""
        p = self.problem.recurrent_dropout
        if not p:
            return None
        sequences = self.problem.batch.table("callers", self.problem.w.device)
        dropped = self._hits(Purpose.RECURRENT_DROPOUT, 0 * sequences, sequences, self.parts["h0"], p)
        return self._widen(~dropped) / (1 - p)

    def _zoneout(self) -> list[Array]:
        """For each part of the state, (N, ·): how much of the old value stays."""
        problem, p = self.problem, self.problem.zoneout
        if not p:
            return []
        if problem.mode != "train":
            return [self.xp.full((problem.batch.rows, 1), p, self.dtype)] * len(self.parts)
        counters = [problem.batch.table(name, problem.w.device) for name in ("row_steps", "row_callers")]
        purposes = zip((Purpose.ZONEOUT_H, Purpose.ZONEOUT_C), self.parts.values(), strict=False)
        return [
            self._widen(self._hits(purpose, counters[0], counters[1], width, p))
            for purpose, width in purposes
        ]

    def _hits(self, purpose: Purpose, steps: Array, sequences: Array, width: int, p: float) -> Array:
        layer_key = noise.layer_key(self.problem.seed, self.layer)
        return noise.hits(layer_key, purpose, self.direction, steps, sequences, width, p)

    def _take_state(self, h: Array | None, c: Array | None) -> list[Array]:
        """Writable copies of this direction's share of a state or its gradient."""
        size = self.problem.batch.size
        return [
            self.xp.zeros((size, width), self.dtype) if part is None else part[self.index].astype(self.dtype)
            for part, width in zip((h, c), self.parts.values(), strict=False)
        ]

    def _select(self, flags: Array, if_true: list[Any], if_false: list[Any]) -> list[Array]:
        """Choose by sequence. Unlike a product with the flags, this keeps NaN out."""
        return [self.xp.where(flags[:, None], *pair) for pair in zip(if_true, if_false, strict=True)]

    def _widen(self, array: Array) -> Array:
        return array.astype(self.dtype, copy=False)
