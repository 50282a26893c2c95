"""Plain inference straight on the caller's buffers. The general way costs as much as a small model does."""

import functools

import numpy as np

from cuprnn.backends.batch import Batch
from cuprnn.backends.cpu import kernels
from cuprnn.backends.cpu.launch import Bases, Launch, launch_of
from cuprnn.backends.interface import Memory, Task
from cuprnn.backends.legacy import Inputs, Outputs


@functools.lru_cache(maxsize=64)
def launches_for(task: Task, batch: Batch, threads: int) -> list[Launch]:
    """One for each layer, or none if the task needs array code. The batch is dense."""
    spec, layers = task.spec, range(task.spec.num_layers)
    has_options = task.mode != "infer" or task.mask or task.reset or any(task.learned) or spec.ensemble
    if has_options or task.dtype != task.wide_dtype or any(spec.layer_merge(i) != "concat" for i in layers):
        return []
    found = [
        launch_of(kernels.forward(task, layer), task, layer, batch, threads, False, False) for layer in layers
    ]
    return found if all(each.is_plain for each in found) else []


def infer(launches: list[Launch], memory: Memory, inputs: Inputs, outputs: Outputs) -> None:
    x, y, states = memory.array(inputs.x), memory.array(outputs.y), list(map(memory.array, outputs.states))
    for state, first in zip(states, inputs.states, strict=True):
        state[...] = 0 if first is None else memory.array(first)
    bases: Bases = {"weights": memory.array(inputs.weights), "y": x, "first_step": 0}
    directions = len(states[0]) // len(launches)
    for layer, launch in enumerate(launches):
        bases["x"], bases["y"] = bases["y"], y if launch is launches[-1] else np.empty_like(y)
        for index, state in enumerate(states):
            bases["state", index] = state[layer * directions]
        launch.run_through(bases)
