"""One layer's forward and backward pass, as `stack` calls them."""

import functools
from typing import Any

import numpy as np

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn.backends import parameters, stack
from cuprnn.backends.cpu import kernels, runtime
from cuprnn.backends.cpu.division import Division, divide
from cuprnn.backends.cpu.kernels import Kernel
from cuprnn.backends.cpu.launch import Addresses, Launch, parameter_leaves, scratch_layout
from cuprnn.backends.cpu.program import Backward, Form, Program
from cuprnn.backends.cpu.runtime import Threads, address_of
from cuprnn.backends.interface import Task
from cuprnn.backends.outer import LoopGradients, Outer, evaluator_of
from cuprnn.backends.problem import Cotangents, Problem

_MOST_ROWS_IN_A_SUM = 1 << 13  # after so many, float32 gradients move into float64 ones


@functools.lru_cache(maxsize=1024)
def form_of(task: Task) -> Form:
    return Form(task.wide_dtype.itemsize, task.dtype.name, task.spec.directions)


@functools.lru_cache(maxsize=256)
def forward_kernel(task: Task, layer: int) -> Kernel:
    return kernels.forward_kernel(task.loop(layer), form_of(task))


@functools.lru_cache(maxsize=256)
def backward_kernel(task: Task, layer: int, masked: bool) -> Kernel:
    return kernels.backward_kernel(task.loop(layer), form_of(task), masked)


def division_of(kernel: Kernel, problem: Problem) -> Division:
    spec, is_backward = problem.w.spec, isinstance(kernel.program, Backward)
    backwards = (is_backward, not is_backward) if spec.bidirectional else (spec.reverse != is_backward,)
    return divide(kernel.cost, problem.batch, backwards, runtime.allowed_threads())


def forward(problem: Problem, layer: int, x: np.ndarray, final: list[np.ndarray]) -> tuple[np.ndarray, Any]:
    task, kernel = problem.task, forward_kernel(problem.task, layer)
    loop, rows, dtype = kernel.program.loop, problem.batch.rows, task.wide_dtype
    if ("x", layer) in problem.tape:
        problem.tape["x", layer][...] = x
    x, states = np.ascontiguousarray(x, dtype), _States(problem, layer, problem.states, final)
    y, width = np.empty((rows, task.spec.directions * task.state_sizes[0]), dtype), task.state_sizes[0]
    arrays, held, shown = [], [], []
    for direction in range(task.spec.directions):
        shown.append([y[:, direction * width :][:, :width]])
        shown[-1] += [np.empty((rows, node.width), dtype) for node in loop.shown[1:]]
        named = {"x": x, "y": shown[-1][0], **states.of(direction)}
        named |= {("shown", index): array for index, array in enumerate(shown[-1][1:])}
        if problem.tape:
            named["tape"] = problem.tape["loop", layer, direction]
        if not kernel.program.takes_x:
            feeds = Outer(problem, loop, layer, direction, x, dtype).values(loop.feeds).values()
            named |= {("feed", index): np.ascontiguousarray(feed) for index, feed in enumerate(feeds)}
        held.append(named)
        arrays.append(addresses_of(named))

    division = division_of(kernel, problem)
    with (
        runtime.scratch(scratch_layout(kernel, division).nbytes) as memory,
        Threads(kernel.library, division.threads) as threads,
    ):
        for _ in Launch(kernel, division, problem, layer, arrays, memory, threads).turns():
            pass
    states.finish()
    return y.astype(task.dtype, copy=False), shown if task.mode == "trace" else []


def backward(
    problem: Problem,
    layer: int,
    _: Any,
    cotangents: Cotangents,
    dy: np.ndarray | None,
    dinitial: list[np.ndarray],
) -> np.ndarray | None:
    task, rows, dtype = problem.task, problem.batch.rows, problem.task.wide_dtype
    kernel = backward_kernel(task, layer, problem.mask is not None and not task.mask)
    program, width, needs_x = kernel.program, task.state_sizes[0], layer > 0 or cotangents.need_x
    assert isinstance(program, Backward)
    x = np.ascontiguousarray(problem.tape.get(("x", layer), problem.x), dtype)
    dy = (
        np.zeros((rows, task.spec.directions * width), dtype)
        if dy is None
        else np.ascontiguousarray(dy, dtype)
    )
    dstates, arrays, held = _States(problem, layer, cotangents.dstates, dinitial), [], []
    for direction in range(task.spec.directions):
        named = {"x": x, "dy": dy[:, direction * width :], "tape": problem.tape["loop", layer, direction]}
        if not program.takes_x:
            named |= {name: np.empty((rows, own), dtype) for name, own in program.result_widths.items()}
        elif needs_x:
            named["dx"] = np.empty_like(x)
        held.append(named | dstates.of(direction))
        arrays.append({"dx": 0, "needs_dw": cotangents.dw is not None} | addresses_of(held[-1]))

    division = division_of(kernel, problem)
    with runtime.scratch(scratch_layout(kernel, division).nbytes) as memory:
        with Threads(kernel.library, division.threads) as threads:
            sums = _Sums(
                Launch(kernel, division, problem, layer, arrays, memory, threads), cotangents.dw is not None
            )
        for direction, named in enumerate(held):
            if not program.takes_x:
                dfeeds, operands, dproducts = ([named[name] for name in group] for group in program.results)
                found = LoopGradients(dfeeds, sums.vectors(direction), operands, dproducts)
                outer = Outer(problem, program.loop, layer, direction, x, dtype)
                named["dx"] = outer.backward(found, cotangents, needs_x)
            elif cotangents.dw is not None:
                values = [*sums.matrices(direction), *sums.vectors(direction)]
                _store_gradients(program, problem, (layer, direction), values, cotangents)
    dstates.finish()
    if not needs_x:
        return None
    return functools.reduce(np.add, [named["dx"] for named in held]).astype(task.dtype, copy=False)


def addresses_of(arrays: dict[Any, np.ndarray]) -> Addresses:
    return {name: address_of(array) for name, array in arrays.items()}


class _States:
    """A layer's states or their gradients, which a kernel moves on in place from `first` to `last`."""

    def __init__(self, problem: Problem, layer: int, first: list[Any], last: list[np.ndarray]) -> None:
        directions = problem.task.spec.directions
        own = slice(layer * directions, (layer + 1) * directions)
        self._last = [state[own] for state in last]
        self._wide = [np.empty(s.shape, np.float32) if s.itemsize == 2 else s for s in self._last]
        for wide, state in zip(self._wide, first, strict=True):
            wide[...] = 0 if state is None else state[own]

    def of(self, direction: int) -> dict[Any, np.ndarray]:
        return {("state", index): state[direction] for index, state in enumerate(self._wide)}

    def finish(self) -> None:
        for last, wide in zip(self._last, self._wide, strict=True):
            if last is not wide:
                last[...] = wide


class _Sums:
    """Runs a backward kernel, and collects what its shares add up over the rows."""

    def __init__(self, launch: Launch, needs_dw: bool) -> None:
        program, division = launch.kernel.program, launch.division
        self._program, self._directions = program, [share.direction for share in division.shares]
        padded = program.form.padded
        total = sum(padded(width) for _, width in program.vector_gradients)
        self._vectors = [launch.view(own["dvectors"], (1, total), np.float64) for own in launch.layout.shares]
        for vectors in self._vectors:
            vectors[...] = 0
        shapes = [each.value.shape for each in program.matrix_gradients] * needs_dw
        self._matrices = [
            [launch.view(own["dmatrix", i], (m, padded(n)))[:, :n] for i, (m, n) in enumerate(shapes)]
            for own in launch.layout.shares
        ]
        self._run(launch)

    def _run(self, launch: Launch) -> None:
        division, earlier = launch.division, None
        period = max(1, _MOST_ROWS_IN_A_SUM // (division.turn * division.group))
        for turn, _ in enumerate(launch.turns(), 1):
            goes_on = [len(share.spans) > turn * division.turn for share in division.shares]
            launch.column("adds")[:] = 1
            if turn % period == 0 and any(goes_on):
                earlier = earlier or [[np.zeros(each.shape) for each in own] for own in self._matrices]
                for totals, own in zip(earlier, self._matrices, strict=True):
                    for total, matrix in zip(totals, own, strict=True):
                        total += matrix
                        matrix[...] = 0
        for totals, own in zip(earlier, self._matrices, strict=True) if earlier else ():
            for total, matrix in zip(totals, own, strict=True):
                matrix += total

    def matrices(self, direction: int) -> list[np.ndarray]:
        first, *others = self._of(direction, self._matrices)
        for other in others:
            for total, matrix in zip(first, other, strict=True):
                total += matrix
        return first

    def vectors(self, direction: int) -> list[np.ndarray]:
        form, found, start = self._program.form, [], 0
        total = functools.reduce(np.add, self._of(direction, self._vectors)).astype(f"f{form.itemsize}")
        for _, width in self._program.vector_gradients:
            found.append(total[:, start : start + width])
            start += form.padded(width)
        return found

    def _of(self, direction: int, by_share: list[Any]) -> list[Any]:
        return [each for each, own in zip(by_share, self._directions, strict=True) if own == direction]


def _store_gradients(
    program: Program, problem: Problem, place: tuple[int, int], sums: list[np.ndarray], cotangents: Cotangents
) -> None:
    leaves, roots = _gradient_graph(program)
    dw, own = cotangents.dw, program.loop.parameters
    assert dw is not None
    evaluator = evaluator_of(roots, "cpu", problem.task.wide_dtype, problem.task.dtype)
    needed = [leaf for leaf in evaluator.leaves if leaf in own]
    values = parameter_leaves(problem, needed, *place) | dict(zip(leaves, sums, strict=True))
    for leaf, gradient in zip(own, evaluator(values), strict=True):
        stack.store_gradient(cotangents, parameters.view_of(dw.spec, dw.flat, leaf, *place), gradient)


@functools.lru_cache(maxsize=256)
def _gradient_graph(program: Program) -> tuple[list[Node], tuple[Node, ...]]:
    """Leaves for the kernel's sums, and the parameters' gradients in those."""
    values = [*(each.value for each in program.matrix_gradients), *program.loop.vectors.values()]
    leaves = [graph.leaf(("sum", index), value.shape) for index, value in enumerate(values)]
    found = program.loop.outer_gradients(zip(values, leaves, strict=True))
    return leaves, tuple(found[leaf] for leaf in program.loop.parameters)
