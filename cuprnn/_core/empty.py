"""A pass over a batch without a single step, in which the states pass through."""

from collections.abc import Sequence

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._steps import state_names
from cuprnn.backends import stack
from cuprnn.backends.interface import Buffer, Inputs, Memory, Outputs, Request, Task
from cuprnn.backends.problem import Cotangents
from cuprnn.weights import Weights


def forward(task: Task, memory: Memory, inputs: Inputs, outputs: Outputs) -> None:
    memory.array(outputs.y).fill(0)
    learned = _learned(task, memory, inputs.weights)
    for index, (given, final) in enumerate(zip(inputs.states, outputs.states, strict=True)):
        _copy(memory.array(final), learned.get(index) if given is None else memory.array(given))
    _pass_on_exact(memory, outputs.states, inputs.exact_h, outputs.exact_h)


def backward(task: Task, memory: Memory, inputs: Inputs, request: Request) -> None:
    dfinal = [None if part is None else memory.array(part) for part in request.dfinal]
    if request.dx is not None:
        memory.array(request.dx).fill(0)
    for target, part in zip(request.dstates or (), dfinal, strict=False):
        _copy(memory.array(target), part)
    _pass_on_exact(memory, request.dstates or (), request.exact_dfinal, request.exact_dh)
    if request.dw is None:
        return
    if not request.accumulate:
        memory.array(request.dw).fill(0)
    adding = Cotangents(None, [], None, accumulate=True, scale=request.scale)
    for index, target in _learned(task, memory, request.dw).items():
        if (part := dfinal[index]) is not None:
            stack.store_gradient(adding, target, _arrays.exact_sum(part, -2))


def _pass_on_exact(memory: Memory, states: Sequence[Buffer], given: Buffer, target: Buffer) -> None:
    if target is not None:
        h = memory.array(states[0])
        _copy(memory.array(target), h if given is None else _arrays.refined(h, memory.array(given)))


def _learned(task: Task, memory: Memory, flat: Buffer) -> dict[int, Array]:
    w, names = Weights(task.spec, memory.array(flat)), state_names(task.spec)
    return {index: w[f"{names[index]}0"] for index, starts in enumerate(task.learned) if starts}


def _copy(target: Array, source: Array | None) -> None:
    target[...] = 0 if source is None else source.astype(target.dtype, copy=False)
