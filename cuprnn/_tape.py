"""`Tape`, and the backward pass around a back end's: last outputs, truncation, the learned state."""

from typing import Any

import numpy as np

from cuprnn import _arrays, backends
from cuprnn._arrays import Array
from cuprnn._call import Call
from cuprnn._errors import Error
from cuprnn._memory import held_bytes
from cuprnn._state import State, sorted_state, summed_to, unsorted_state
from cuprnn.backends import stack
from cuprnn.backends.problem import Gradients, Problem, Request
from cuprnn.weights import Weights


class Tape:
    """What `forward` keeps for `backward`.

    It borrows w, x, the state and y: do not write to them before its last backward.

    Attributes:
        backend: The name of the back end that ran.
        seed: The seed of the random masks. Pass it to `forward` to draw them again.
    """

    __slots__ = ("_record", "backend", "seed")

    def __init__(self, record: "Record") -> None:
        self._record: Record | None = record
        self.backend, self.seed = record.backend, record.call.seed

    @property
    def nbytes(self) -> int:
        """Bytes of the arrays that backward needs; 0 once the tape is spent."""
        return 0 if self._record is None else held_bytes([self._record.saved, self._record.problem.x])

    def __repr__(self) -> str:
        return (
            f"Tape(backend={self.backend!r}, {'spent' if self._record is None else f'nbytes={self.nbytes}'})"
        )

    def _open(self) -> "Record":
        if self._record is None:
            raise Error("this tape is spent. Pass retain=True to every backward but the last")
        return self._record


class Record:
    """The content of a tape."""

    __slots__ = ("backend", "call", "last", "problem", "saved")

    def __init__(self, call: Call, problem: Problem, backend: str, saved: Any, last: Array | None) -> None:
        self.call, self.problem, self.backend, self.saved = call, problem, backend, saved
        self.last = last  # (B, D·P) the top layer's final h, where its directions are multiplied

    def backward(
        self, request: Request, dstate: State, truncate: int | None
    ) -> tuple[Weights | None, Any, Any]:
        """`request.dy` comes in the caller's form, and `request.dw` is `into`."""
        call, problem, w = self.call, self.problem, self.problem.w
        request.dh, request.dc = sorted_state(dstate, w, call.batch)
        if request.dy is not None and call.options.output == "last":
            request.dh, request.dy = self._with_last(request.dh, request.dy), None
        elif request.dy is not None:
            request.dy = call.to_rows(request.dy)
        need_state = request.need_state
        learned = request.dw is not None and w.spec.learned_state
        request.need_state = need_state or learned

        whole = None
        if truncate is not None and truncate < call.batch.steps:
            request.truncate = truncate
            request.window, whole = self._window(truncate)
        elif learned:
            request.learned = problem.learned
        if call.batch.rows:
            dx, dh0, dc0 = backends.get(self.backend).backward(problem, self.saved, request)
        else:
            dx, dh0, dc0 = self._without_rows(request)
        if whole is not None and request.need_state:
            dh0, dc0 = (None if part is None else _arrays.keep_where(whole, part) for part in (dh0, dc0))
        if learned and not any(request.learned):
            self._add_to_learned(request, State(dh0, dc0))

        dstate0 = None
        if need_state:
            dh0, dc0 = unsorted_state(dh0, dc0, call.batch)
            dstate0 = State(summed_to(dh0, call.state.h), summed_to(dc0, call.state.c))
        return request.dw, call.from_rows(dx) if request.need_x else None, dstate0

    def _with_last(self, dh: Array | None, dy: Array) -> Array:
        """`dh` plus the gradient of `output="last"`."""
        spec, batch = self.problem.w.spec, self.call.batch
        both = stack.unmerge(batch.sort(dy[None])[0], spec.layer_merge(spec.num_layers - 1), self.last)
        total = filled_state(self.problem, dh, None).h
        total[-spec.directions :] += both.reshape(batch.size, spec.directions, spec.state_size).swapaxes(0, 1)
        return total

    def _window(self, steps: int) -> tuple[Array, Array]:
        """(N,) the rows within each sequence's last `steps` unmasked ones, and who has no more."""
        problem, batch, xp = self.problem, self.call.batch, _arrays.namespace(self.problem.x)
        counted = xp.ones(batch.rows, bool) if problem.mask is None else problem.mask
        unmasked = batch.pad(counted[:, None]).astype(np.int32)
        # A reversed layer ends at step 0.
        remaining = unmasked.cumsum(axis=0) if problem.w.spec.reverse else unmasked[::-1].cumsum(axis=0)[::-1]
        whole = batch.sort(unmasked.sum(axis=0, keepdims=True) <= steps)
        return batch.pack(remaining <= steps).ravel(), whole

    def _without_rows(self, request: Request) -> Gradients:
        if request.dw is not None and not request.accumulate:
            request.dw.flat.fill(0)
        return Gradients(self.problem.x.copy(), *filled_state(self.problem, request.dh, request.dc))

    def _add_to_learned(self, request: Request, dstate0: State) -> None:
        assert request.dw is not None
        request.accumulate = True  # the back end has written the share that comes from resets
        for name, gradient, given in zip(("h0", "c0"), dstate0, self.call.state, strict=True):
            if gradient is not None and given is None:
                total = gradient.astype(_arrays.accumulator(gradient.dtype)).sum(axis=1, keepdims=True)
                stack.store_gradient(request, request.dw[name], total)


def filled_state(problem: Problem, h: Array | None, c: Array | None) -> State:
    """A fresh full state that holds these parts, and zeros for a missing one."""
    state = State(*stack.empty_state(problem))
    for target, part in zip(state, (h, c), strict=True):
        if target is not None:
            target[...] = 0 if part is None else part
    return state
