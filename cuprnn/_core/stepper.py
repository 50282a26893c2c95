"""`Stepper`: the operator one step at a time, on a state that it moves on in place."""

from cuprnn import backends
from cuprnn._arrays import Array
from cuprnn._core import caches, choice
from cuprnn._core.operator import Inputs, Outputs, operator_for
from cuprnn._errors import Unavailable, Unsupported
from cuprnn.backends import interface
from cuprnn.backends.batch import full_batch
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

    Attributes:
        backend: What runs a step.
        time: The number of the next step, for a cell's noise.
    """

    def __init__(
        self, w: Weights, states: list[Array], zoneout: float, tf32: bool, backend: str, seed: int = 0
    ) -> None:
        wanted = "auto" if backend == "stepper" else backend
        self._operator = operator_for(w.spec, w.dtype, w.device, "infer", 0.0, 0.0, zoneout, tf32, wanted)
        self._memory, self._states, self.time = memory_on(w.device), states, 0
        exact_h = states[0].astype("float32") if self._operator.needs_exact_h else None
        batch = full_batch(1, states[0].shape[-2])
        self._inputs = Inputs(w.flat, None, states, batch, seed=seed, exact_h=exact_h)
        shape = self._operator.shapes(1, self._inputs.batch.size).y
        self._y_shape, self._dtype = (*shape[:-3], *shape[-2:]), w.dtype
        self._next_y: tuple[Array, int | None] = None, None
        self._on_gpu = w.device != "cpu"
        self._draws_on_gpu = self._on_gpu and self._operator.draws
        self._short_way: interface.Stepper | None = None
        self.backend = self._choose(backend)

    def __call__(self, x: Array) -> Array:
        memory, time = self._memory, self.time & _LAST_TIME
        if self._draws_on_gpu and memory.xp.cuda.get_current_stream().is_capturing():
            raise Unsupported("a captured Stream would repeat its noise in every replay. Capture cuprnn.step")
        self.time += 1
        if self._short_way is None or x.ndim == 3:
            return caches.run_on(self._operator.device, self._inputs.batch, self._whole_call, x, time)
        stream, (y, made_on) = memory.stream(), self._next_y
        if made_on != stream:  # memory belongs to a stream
            y = memory.empty(self._y_shape, self._dtype)
        self._short_way(memory.address(x), memory.address(y), time, stream)
        if stream and memory.xp.cuda.runtime.streamIsCapturing(stream):
            caches.keep_for_graph(y)
        self._next_y = memory.empty(self._y_shape, self._dtype), stream  # while the kernel runs
        return y

    def _choose(self, wanted: str) -> str:
        operator, inputs = self._operator, self._inputs
        task = operator.task(False, False, inputs.states)
        if wanted == "stepper" or (wanted == "auto" and self._on_gpu):
            reason = backends.refusal("fused", task, inputs.batch.size, 1) or self._try_short_way("fused")
            if reason is None:
                return "stepper"
            if wanted == "stepper":
                raise Unsupported(f"backend='stepper' cannot run this: {reason}. Use backend='auto'")
        name = choice.choose(task, inputs.batch, operator.backend, False, self._memory)
        if not self._on_gpu:
            self._try_short_way(name)
        return name

    def _try_short_way(self, name: str) -> str | None:
        task = self._operator.task(False, False, self._states)
        try:
            found = backends.get(name).stepper(task, self._operator.rates, self._inputs)
        except Unavailable as error:
            return str(error)
        if isinstance(found, str):
            return found
        self._short_way = found
        return None

    def _whole_call(self, x: Array, time: int) -> Array:
        y, states = self._memory.empty(self._y_shape, self._dtype), [part.copy() for part in self._states]
        inputs = self._inputs._replace(
            x=x[..., None, :, :], states=states, first_step=time, shared=(x.ndim == 2, True, True)
        )
        self._operator.forward(
            self._memory, inputs, Outputs(y[..., None, :, :], self._states, inputs.exact_h)
        )
        return y
