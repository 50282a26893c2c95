"""The operator: the shapes of results and buffers, forward, and backward.

A front end checks its arguments, allocates the results, and hands over its own buffers together with a
`Memory` that opens them. `backends/interface.py` gives their forms. Nothing here is keyed on T, the lengths,
the seed or `scale`, and nothing waits for the device once a back end has been chosen and compiled.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cuprnn import _arrays, backends
from cuprnn._arguments import check_choice, check_flag, check_rate
from cuprnn._arrays import DType
from cuprnn._compiler import precision
from cuprnn._compiler.options import takes_recurrent_dropout
from cuprnn._core import choice, empty
from cuprnn._errors import Unavailable
from cuprnn._steps import carries_h, step_of
from cuprnn.backends.interface import (
    Buffer,
    Inputs,
    Memory,
    Mode,
    Outputs,
    Rates,
    Request,
    Saved,
    Task,
    task_of,
)
from cuprnn.spec import Spec

__all__ = ["Inputs", "Memory", "Operator", "Outputs", "Request", "Saved", "Shapes", "operator_for"]


class Shapes(NamedTuple):
    """Of `Outputs`, and of their gradients."""

    y: tuple[Any, ...]
    states: list[tuple[Any, ...]]


class Operator:
    """Layers with their options. `operator_for` makes each once, and it may be shared between threads.

    Args:
        device: `"cpu"` or `"cuda:N"`.
        mode: `"train"` keeps a tape and draws masks. `"infer"` has no dropout, and zoneout's expectation.
        deterministic: `auto` goes by its estimate alone, and times nothing.
        narrow_states: Every state is in `dtype`. Otherwise all but the first are at least float32.

    Attributes:
        state_dtypes: Of the states and their gradients. x, y and theirs are in `dtype`.
        draws: Whether the seed matters.
        needs_exact_h: Whether small updates of h would be lost between calls without `Inputs.exact_h`.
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
    ) -> None:
        check_choice("backend", backend, ("auto", *backends.NAMES))
        rates = Rates(*map(check_rate, Rates._fields, (dropout, recurrent_dropout, zoneout)))
        steps = [step_of(spec, layer) for layer in range(spec.num_layers)]
        for step in steps:
            precision.check(step, dtype)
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
        self.draws = (mode == "train" and any(rates)) or any(step.draws for step in steps)
        is_half = dtype.itemsize == 2
        self.needs_exact_h = is_half and (rates.zoneout > 0 or carries_h(spec))
        rounds = check_flag("tf32", tf32) and dtype == "float32"
        self._fields = (
            spec,
            dtype,
            device,
            mode,
            rounds,
            *map(bool, rates),
            narrow_states and is_half,
            backend == "cudnn" and is_half,
        )
        self._tasks: dict[tuple[Any, ...], Task] = {}
        plain = self.task(False, False, ())
        self._widths, self._output_size = plain.state_sizes, spec.output_size
        self._members, self._depth = (spec.ensemble,) * (spec.ensemble > 0), spec.num_layers * spec.directions
        self.state_dtypes = [dtype, *[dtype if narrow_states else plain.wide_dtype] * (len(self._widths) - 1)]

    def shapes(self, steps: Any, size: Any, packed_rows: Any = None) -> Shapes:
        """For x of (steps, size), or packed in so many rows. The sizes may be symbolic."""
        rows = (steps, size) if packed_rows is None else (packed_rows,)
        states = [(*self._members, self._depth, size, width) for width in self._widths]
        return Shapes((*self._members, *rows, self._output_size), states)

    def tape_bytes(self, steps: Any, size: Any, mask: bool, reset: bool, states: Sequence[Any]) -> Any:
        """A size that serves any lengths and any back end that `forward` may choose.

        The sizes may be symbolic. Of `states` it matters only which are `None`.
        """
        task = self.task(mask, reset, states)
        names = choice.candidates(task, self.backend)

        def most(*sizes: int) -> int:
            """What these sizes add to the largest of the tapes."""
            tapes = [backends.get(name).tape_bytes for name in names]
            return max(tape(task, *sizes) - any(sizes) * tape(task, 0, 0, 0) for tape in tapes)

        return most(0, 0, 0) + size * most(1, 0, 0) + steps * most(0, 1, 0) + steps * size * most(0, 0, 1)

    def workspace_bytes(
        self, steps: int, size: int, mask: bool, reset: bool, states: Sequence[Any], backward: bool
    ) -> int:
        """The most that a pass takes from `Memory.allocate` beside the tape, whatever the lengths."""
        task = self.task(mask, reset, states)
        name = choice.estimate(task, size, steps.bit_length(), self.backend)[0]
        return backends.get(name).workspace_bytes(task, size, steps, backward) if steps * size else 0

    def forward(self, memory: Memory, inputs: Inputs, outputs: Outputs, tape: Buffer | None = None) -> Saved:
        """Write `outputs`. In training it fills `tape`, or else allocates one that is just large enough.

        A caller that can keep only `tape` passes `Saved("", [tape])` to `backward`.
        """
        batch, task = (
            inputs.batch,
            self.task(inputs.mask is not None, inputs.reset is not None, inputs.states),
        )
        name = choice.choose(task, batch, self.backend, self.deterministic, memory)
        if not batch.rows:
            memory.call(empty.forward, task, memory, inputs, outputs)
            return Saved(name, [memory.allocate(0) if tape is None else tape])
        try:
            return backends.get(name).forward(task, self.rates, memory, inputs, outputs, tape)
        except Unavailable as error:
            if self.backend != "auto":
                raise
            choice.rule_out(name, task, error)
        return self.forward(memory, inputs, outputs, tape)

    def backward(self, memory: Memory, inputs: Inputs, saved: Saved, request: Request) -> bool:
        """Write the gradients that `request` has room for. `inputs` are those of `forward`, unchanged.

        Returns whether it read the states and the flags too, and not only x and the weights.
        """
        batch, task = (
            inputs.batch,
            self.task(inputs.mask is not None, inputs.reset is not None, inputs.states),
        )
        if not batch.rows:
            memory.call(empty.backward, task, memory, inputs, request)
            return False
        if request.truncate is not None and request.truncate >= batch.steps:
            request = request._replace(truncate=None)
        name = saved.backend or choice.choose(task, batch, self.backend, self.deterministic, memory)
        # A tape without a name may be from a back end that has been ruled out since.
        if self.backend != "auto" or not choice.is_ruled_out(task, saved.backend):
            try:
                backends.get(name).backward(task, self.rates, memory, inputs, saved, request)
                return name == "cudnn"
            except Unavailable as error:
                if self.backend != "auto":
                    raise
                choice.rule_out(name, task, error)
        again = self.forward(memory, inputs, memory.call(self._room_for_outputs, memory, inputs))
        self.backward(memory, inputs, again, request)
        return True

    def _room_for_outputs(self, memory: Memory, inputs: Inputs) -> Outputs:
        batch, xp = inputs.batch, _arrays.namespace_on(self.device)
        y, states = self.shapes(batch.padded_steps, batch.size, batch.rows if inputs.packed else None)
        y, *states = map(memory.adopt, map(xp.empty, (y, *states), (self.dtype, *self.state_dtypes)))
        return Outputs(y, states)

    def task(self, mask: bool, reset: bool, states: Sequence[Any]) -> Task:
        learned = tuple([state is None for state in states]) if self.spec.learned_state else ()
        task = self._tasks.get((mask, reset, learned))
        if task is None:
            task = self._tasks[mask, reset, learned] = task_of(*self._fields, mask, reset, learned)
        return task


operator_for = functools.lru_cache(maxsize=256, typed=True)(Operator)
