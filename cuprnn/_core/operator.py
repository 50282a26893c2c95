"""The operator: layers with their options. It gives the shapes of results and buffers, and prepares calls.

A front end checks its arguments, allocates the results, and hands its own buffers to a prepared call,
together with a `Memory` that opens them. `backends/interface.py` gives their forms.
"""

from collections.abc import Sequence

from cuprnn import backends
from cuprnn._arguments import check_choice, check_flag, check_rate
from cuprnn._arrays import DType
from cuprnn._cache import cached
from cuprnn._compiler import precision
from cuprnn._compiler.graph import Size
from cuprnn._compiler.options import takes_recurrent_dropout
from cuprnn._core import choice
from cuprnn._core.checkpoint import spacing
from cuprnn._core.outputs import outputs_of
from cuprnn._core.prepared import PreparedCall, prepared_for
from cuprnn._steps import has_noise, step_of
from cuprnn.backends.interface import (
    Given,
    Mode,
    Rates,
    Scalars,
    Signature,
    Task,
    state_buffer,
)
from cuprnn.spec import Spec


class Operator:
    """Layers with their options. `operator_for` makes each once, and it may be shared between threads.

    Args:
        device: `"cpu"` or `"cuda:N"`.
        mode: `"train"` keeps a tape and draws masks. `"infer"` has no dropout, and zoneout's expectation.
        deterministic: `auto` goes by its estimate alone, and times nothing.
        narrow_states: Every state is in `dtype`. Otherwise all but the first are at least float32.
        checkpoint: As for `cuprnn.forward`. It counts only in training.
        output: The states and taps that are asked for by name, as `checked_output` gives them.
        given: As `checked_given` gives them.

    Attributes:
        outputs: An `Output` for each name.
        shapes: `Task.shapes`.
        state_dtypes: Of the states and their gradients. x, y and theirs are in `dtype`.
        draws: Whether the seed matters.
        needs_exact_h: As in `Task`.
        scalars: Those of a call that draws nothing.
    """

    def __init__(
        self,
        spec: Spec,
        dtype: DType,
        device: str,
        mode: Mode,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        tf32: bool = False,
        backend: str = "auto",
        deterministic: bool = False,
        narrow_states: bool = False,
        checkpoint: int | bool | None = None,
        output: tuple[str, ...] = (),
        given: tuple[Given, ...] = (),
    ) -> None:
        check_choice("backend", backend, ("auto", *backends.NAMES))
        rates = Rates(*map(check_rate, Rates._fields, (dropout, recurrent_dropout, zoneout)))
        steps = [step_of(spec, layer) for layer in range(spec.num_layers)]
        if rates.recurrent_dropout and not all(map(takes_recurrent_dropout, steps)):
            raise ValueError(
                "recurrent_dropout masks the first state on its way into a matrix product, "
                "and in this cell it reaches none; leave it out"
            )
        if mode != "train":
            rates = Rates(zoneout=rates.zoneout)
        elif spec.num_layers == 1:
            rates = rates._replace(dropout=0.0)
        self.spec, self.dtype, self.device, self.mode, self.rates = spec, dtype, device, mode, rates
        self.backend, self.deterministic = backend, deterministic
        self.checkpoint = spacing.checked(checkpoint) * (mode == "train")
        self.draws = (mode == "train" and any(rates)) or has_noise(spec)
        is_half = dtype.itemsize == 2
        rounds = check_flag("tf32", tf32) and dtype == "float32"
        self._plain = Task(
            spec,
            dtype,
            device,
            mode,
            tf32=rounds,
            dropout=rates.dropout > 0,
            recurrent_dropout=rates.recurrent_dropout > 0,
            zoneout=rates.zoneout > 0,
            narrow_states=narrow_states and is_half,
            rounds_steps=backend == "cudnn" and is_half,
            outputs=tuple(name for name in output if name != steps[-1].states[0]),
            given=given,
        )
        for step in steps:
            precision.check(step, dtype, output if step is steps[-1] else (), self._plain.sizes)
        self.output, self.given, self.shapes = output, given, self._plain.shapes
        self.outputs = outputs_of(self._plain, output) if output else []
        self.needs_exact_h, self.scalars = self._plain.needs_exact_h, Scalars(rates=rates)
        self.state_dtypes = [dtype for _, dtype in self._plain.states]

    def tape_bytes(self, steps: Size, size: Size, mask: bool, reset: bool, states: Sequence[object]) -> Size:
        """A size that serves any lengths and any back end that `forward` may choose.

        The sizes may be symbolic. Of `states` it matters only which are `None`.
        """
        task = self.task(mask, reset, states)
        if self.checkpoint:
            return spacing.most_tape_bytes(task, self.checkpoint, steps, size)
        names = choice.candidates(task, self.backend)

        def most(*sizes: int) -> int:
            """What these sizes add to the largest of the tapes."""
            tapes = [backends.get(name).tape_bytes for name in names]
            return max(tape(task, *sizes) - any(sizes) * tape(task, 0, 0, 0) for tape in tapes)

        return most(0, 0, 0) + size * most(1, 0, 0) + steps * most(0, 1, 0) + steps * size * most(0, 0, 1)

    @cached(1024)
    def prepare(self, signature: Signature) -> PreparedCall:
        """That takes microseconds: the back end is chosen, and compiled, when the call first runs."""
        names = signature.buffers
        states = [state_buffer("initial", index) in names or None for index in range(len(self.state_dtypes))]
        task = self.task("mask" in names, "reset" in names, states)
        signature = signature._replace(checkpoint=self.checkpoint)
        return prepared_for(task, signature, self.backend, self.deterministic)

    def task(self, mask: bool, reset: bool, states: Sequence[object]) -> Task:
        learned = tuple(state is None for state in states) if self.spec.learned_state else ()
        return self._plain._replace(mask=mask, reset=reset, learned=learned)

    def for_inference(self) -> "Operator":
        settings = *self.rates, self._plain.tf32, self.backend
        return Operator(
            self.spec, self.dtype, self.device, "infer", *settings, output=self.output, given=self.given
        )


operator_for = cached(typed=True)(Operator)
