"""`Stepper`: the operator one step at a time, on a state that it moves on in place."""

from collections.abc import Mapping

from cuprnn import backends
from cuprnn._arrays import Array
from cuprnn._core import caches, choice
from cuprnn._core.given import checked_given, shapes_of
from cuprnn._core.operator import operator_for
from cuprnn._errors import Unavailable, Unsupported
from cuprnn.backends import interface
from cuprnn.backends.batch import full_batch
from cuprnn.backends.interface import Signature, output_buffers, state_buffers
from cuprnn.backends.memory import memory_on
from cuprnn.weights import Weights

_LAST_TIME = 2**31 - 1


class Stepper:
    """Call it with x (B, I), contiguous and checked, while the weights' device is current. It returns y.

    An ensemble's x may be (E, B, I).

    Args:
        w: They must not change afterwards.
        states: As the operator's, and full size. Others may write to them between steps.
        backend: A name, `"auto"`, or `"stepper"` for the GPU's one-launch kernel.
        given: Checked, and contiguous arrays. Others may write to them between steps.
        output: The names of states and taps that it returns in place of y.

    Attributes:
        backend: What runs a step.
        exact_h: In a half type, h in float32, if the cell needs that.
        time: The number of the next step, for a cell's noise.
    """

    def __init__(
        self,
        w: Weights,
        states: list[Array],
        zoneout: float,
        tf32: bool,
        backend: str,
        seed: int = 0,
        given: Mapping[str, Array] = {},
        output: tuple[str, ...] = (),
    ) -> None:
        settings = 0.0, 0.0, zoneout, tf32, "auto" if backend == "stepper" else backend
        forms = checked_given(w.spec, shapes_of(given), states[0].shape[-2])
        self._operator = operator_for(
            w.spec, w.dtype, w.device, "infer", *settings, output=output, given=forms
        )
        self._given = [given[each.name] for each in forms]
        self._memory, self._states, self.time = memory_on(w.device), states, 0
        self._w, self._scalars = w.flat, self._operator.scalars._replace(seed=seed)
        self.exact_h = states[0].astype("float32") if self._operator.needs_exact_h else None
        self._batch = full_batch(1, states[0].shape[-2])
        shapes = self._operator.shapes(1, self._batch.size)
        shown = "y", *output_buffers(self._operator.task(False, False, states))
        ends = (state_buffers(end, states, self.exact_h) for end in ("initial", "final"))
        others = *(each.buffer for each in forms), *(name for names in ends for name in names)
        signature = Signature(("w", "x", *shown, *others))
        self._calls = [self._operator.prepare(signature._replace(own=own)) for own in ((), ("x",))]
        self._shapes = [(*shape[:-3], *shape[-2:]) for shape in (shapes.y, *shapes.outputs)]
        self._y_shape, self._dtype = self._shapes[0], w.dtype
        self._next_y: tuple[Array, int | None] = None, None
        self._on_gpu = w.device != "cpu"
        self._draws_on_gpu = self._on_gpu and self._operator.draws
        self._short_way: interface.Stepper | None = None
        self.backend = self._choose(backend)

    def __call__(self, x: Array) -> Array | tuple[Array, ...]:
        memory, time = self._memory, self.time & _LAST_TIME
        if self._draws_on_gpu and memory.xp.cuda.get_current_stream().is_capturing():
            raise Unsupported("a captured Stream would repeat its noise in every replay. Capture cuprnn.step")
        self.time += 1
        if self._short_way is None or x.ndim == 3:
            return caches.run_on(self._operator.device, self._batch, self._whole_call, x, time)
        stream, (y, made_on) = memory.stream(), self._next_y
        if made_on != stream:  # memory belongs to a stream
            y = memory.empty(self._y_shape, self._dtype)
        self._short_way(memory.address(x), memory.address(y), time, stream)
        if stream and memory.xp.cuda.runtime.streamIsCapturing(stream):
            caches.keep_for_graph(y)
        self._next_y = memory.empty(self._y_shape, self._dtype), stream  # while the kernel runs
        return y

    def _choose(self, wanted: str) -> str:
        task = self._calls[0].task
        if wanted == "stepper" or (wanted == "auto" and self._on_gpu):
            reason = backends.refusal("fused", task, self._batch.size, 1) or self._try_short_way("fused")
            if reason is None:
                return "stepper"
            if wanted == "stepper":
                raise Unsupported(f"backend='stepper' cannot run this: {reason}. Use backend='auto'")
        name = choice.choose(task, self._batch.bucket, self._operator.backend, self._memory)
        if not self._on_gpu:
            self._try_short_way(name)
        return name

    def _try_short_way(self, name: str) -> str | None:
        if self._given or self._operator.output:
            return "it takes no given values, and gives out only y"
        try:
            found = backends.get(name).stepper(
                self._calls[0].task, self._scalars, self._w, self._states, self.exact_h
            )
        except Unavailable as error:
            return str(error)
        if isinstance(found, str):
            return found
        self._short_way = found
        return None

    def _whole_call(self, x: Array, time: int) -> Array | tuple[Array, ...]:
        shown = [self._memory.empty(shape, self._dtype) for shape in self._shapes]
        exact = [self.exact_h] * (self.exact_h is not None)
        states = *(part.copy() for part in self._states), *exact, *self._states, *exact
        buffers = [self._w, x, *shown, *self._given, *states]
        self._calls[x.ndim == 3].forward(
            self._memory, self._batch, buffers, self._scalars._replace(first_step=time)
        )
        return tuple(each.from_buffer(shown[each.index]) for each in self._operator.outputs) or shown[0]
