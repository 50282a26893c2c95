"""`Tape`, and the passes of a call on NumPy or CuPy arrays."""

from typing import Any

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._core import caches
from cuprnn._core.call import Call
from cuprnn._core.operator import Outputs, Request
from cuprnn._core.seal import GpuSeal, HostSeal
from cuprnn._core.state import as_state, summed_to
from cuprnn._errors import Error
from cuprnn.backends import stack
from cuprnn.backends.memory import memory_on


class Tape:
    """What `forward` keeps for `backward`.

    It borrows w, x and the state. Where `backward` finds that one of them was written to, it raises, or on
    a GPU gives NaN and has the next call raise.

    Attributes:
        backend: The name of the back end that ran.
        seed: The seed of the random masks. Pass it to `forward` to draw them again. Where a CUDA graph
            draws one at each replay, it is an array on the GPU.
    """

    __slots__ = ("_record", "backend", "seed")

    def __init__(self, record: "Record") -> None:
        self._record: Record | None = record
        seed = record.call.seed
        self.backend, self.seed = record.saved.backend, int(seed) if isinstance(seed, int) else seed

    @property
    def nbytes(self) -> int:
        """Bytes of the arrays that backward needs; 0 once the tape is spent."""
        if self._record is None:
            return 0
        held = {id(array): array.nbytes for array in (*self._record.saved.buffers, self._record.inputs.x)}
        return int(sum(held.values()))

    def __repr__(self) -> str:
        return (
            f"Tape(backend={self.backend!r}, {'spent' if self._record is None else f'nbytes={self.nbytes}'})"
        )

    def _open(self) -> "Record":
        if self._record is None:
            raise Error("this tape is spent. Pass retain=True to every backward but the last")
        self._record.seal.check_before()
        return self._record


class Record:
    """The content of a tape."""

    __slots__ = ("call", "inputs", "last", "memory", "saved", "seal", "stream")

    def __init__(self, call: Call) -> None:
        self.call, self.inputs, self.memory = call, call.inputs(), memory_on(call.w.device)
        self.last: Array | None = None  # (B, D·P) the top layer's final h

    def forward(self) -> tuple[Any, Any]:
        """y and the final state."""
        call, inputs, memory = self.call, self.inputs, self.memory
        operator = call.operator
        spec, y, states = operator.spec, memory.empty(call.shapes.y, operator.dtype), self._empty_states()
        exact_h = memory.empty(states[0].shape, _arrays.FLOAT32) if operator.needs_exact_h else None
        self.saved = operator.forward(memory, inputs, Outputs(y, states, exact_h))
        if operator.mode == "train":
            seal, self.stream = HostSeal if operator.device == "cpu" else GpuSeal, memory.stream()
            borrowed = inputs.weights, inputs.x, *inputs.states, inputs.mask, inputs.reset
            self.seal = seal(borrowed, operator.device, self.stream)
        if call.options.output == "all":
            return call.to_caller(y), as_state(spec, states, exact_h)
        tops = [states[0][..., index, :, :] for index in range(-spec.directions, 0)]
        self.last = self.memory.xp.concatenate(tops, axis=-1)
        return stack.merge(self.last, spec.layer_merge(spec.num_layers - 1)), as_state(spec, states, exact_h)

    def backward(self, request: Request, dw: Array | None, need_x: bool, need_state: bool) -> tuple[Any, Any]:
        """dx and dstate. `request` comes with dy and dfinal as the caller gave them, and without room."""
        call, memory, dy = self.call, self.memory, request.dy
        dfinal = call.full_size([*request.dfinal])
        if dy is not None and call.options.output == "last":
            dfinal[0], dy = self._with_last(dfinal[0], dy), None
        elif dy is not None:
            dy = call.to_operator(dy)
        dx = memory.empty(self.inputs.x.shape, call.w.dtype) if need_x else None
        dstates = self._empty_states() if need_state else None
        is_exact = dstates is not None and call.operator.needs_exact_h
        exact_dh = memory.empty(call.shapes.states[0], _arrays.FLOAT32) if is_exact else None
        request = Request(dy, dfinal, dw, dx, dstates, *request[5:-1], exact_dh)
        all_were_read = call.operator.backward(memory, self.inputs, self.saved, request)
        self.seal.check_after((dw, dx, *(dstates or ())), all_were_read, stream := memory.stream())
        if stream != self.stream:  # forward's pool must not reuse the tape while this one reads it
            caches.hold_until_done(self)
        if dstates and not call.is_state_ready:
            dstates = list(map(summed_to, dstates, call.state))
        dstate = dstates and as_state(call.w.spec, dstates, exact_dh)
        return None if dx is None else call.to_caller(dx), dstate

    def _empty_states(self) -> list[Array]:
        return list(map(self.memory.empty, self.call.shapes.states, self.call.operator.state_dtypes))

    def _with_last(self, dh: Array | None, dy: Array) -> Array:
        """`dh` plus the gradient of `output="last"`."""
        spec = self.call.w.spec
        both = stack.unmerge(dy, spec.layer_merge(spec.num_layers - 1), self.last)
        total = _arrays.namespace(dy).zeros(self.call.shapes.states[0], dy.dtype) if dh is None else dh.copy()
        by_direction = both.reshape(*both.shape[:-1], spec.directions, spec.state_size)
        total[..., -spec.directions :, :, :] += by_direction.swapaxes(-3, -2)
        return total
