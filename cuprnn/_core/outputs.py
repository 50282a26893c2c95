"""`output=`: its check, and the way between a caller's outputs and the operator's flat buffers."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from cuprnn._steps import step_of
from cuprnn.backends.interface import Storage, Task, output_buffers
from cuprnn.spec import Spec, cell_name

Choice: TypeAlias = str | tuple[str, ...]
"""`"all"`, `"last"`, or names of states and taps."""


class Output(NamedTuple):
    """One that was asked for by name. Its methods take any array that has `reshape` and `swapaxes`.

    Attributes:
        index: Its place among y and the task's outputs.
        buffer: Its name in a `Signature`. That of its gradient has a "d" in front.
        shape: In one row, with the directions merged.
        blocks: The directions that lie one after the other in its buffer, but side by side in its last axis.
    """

    index: int  # type: ignore[assignment]
    buffer: str
    shape: tuple[int, ...]
    blocks: int

    def from_buffer(self, flat: Storage) -> Storage:
        if len(self.shape) == 1:
            return flat
        rows = flat.shape[:-1]
        if self.blocks > 1:
            leading, width = math.prod(self.shape[:-1]), self.shape[-1] // self.blocks
            flat = flat.reshape(*rows, self.blocks, leading, width).swapaxes(-3, -2)
        return flat.reshape(*rows, *self.shape)

    def to_buffer(self, gradient: Storage) -> Storage:
        """The inverse. It need not be contiguous."""
        if len(self.shape) == 1:
            return gradient
        rows = gradient.shape[: len(gradient.shape) - len(self.shape)]
        if self.blocks > 1:
            leading, width = math.prod(self.shape[:-1]), self.shape[-1] // self.blocks
            gradient = gradient.reshape(*rows, leading, self.blocks, width).swapaxes(-3, -2)
        return gradient.reshape(*rows, math.prod(self.shape))


def outputs_of(task: Task, names: tuple[str, ...]) -> list[Output]:
    """`names` are the task's outputs, and perhaps the first state."""
    shapes = task.shown_shapes(task.spec.num_layers - 1)
    order, buffers = [next(iter(shapes)), *task.outputs], ["y", *output_buffers(task)]
    found, blocks = [], task.merged_width(())
    for name in names:
        index, shape = order.index(name), shapes[name]
        if blocks > 1:  # the directions of a scalar get an axis
            shape = *shape[:-1], blocks * math.prod(shape[-1:])
        found.append(Output(index, buffers[index], shape, blocks if len(shape) > 1 else 1))
    return found


def checked_output(spec: Spec, output: object) -> Choice:
    if isinstance(output, str) and output in ("all", "last"):
        return output
    step = step_of(spec, spec.num_layers - 1)
    known = [*step.states, *dict(step.taps)]
    has = f"{cell_name(spec)} has the states {_listed(step.states)}"
    has += f" and the taps {_listed(dict(step.taps))}" if step.taps else " and no taps"
    if not isinstance(output, tuple | list) or not output:
        hint = f". Write ({output!r},)" if isinstance(output, str) and output in known else f". {has}"
        raise ValueError(f"output must be 'all', 'last' or a tuple of names; got {output!r}{hint}")
    for index, name in enumerate(output):
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"output names {name!r}, but {has}")
        if name in output[:index]:
            raise ValueError(f"output names {name!r} twice")
    return tuple(output)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
