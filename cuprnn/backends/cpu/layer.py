"""One layer's forward and backward pass, as `stack` calls them. The problem's weights are wide."""

import functools
from typing import Any

import numpy as np

from cuprnn._compiler.step import DROPOUT
from cuprnn.backends import noise
from cuprnn.backends.cpu import kernels, runtime
from cuprnn.backends.cpu.launch import Bases, launch_of
from cuprnn.backends.cpu.native.library import DropArguments
from cuprnn.backends.cpu.program import Backward
from cuprnn.backends.cpu.runtime import Scratch, Threads, address_of
from cuprnn.backends.cpu.sums import Sums
from cuprnn.backends.outer import LoopGradients, Outer
from cuprnn.backends.problem import Cotangents, Problem


def forward(problem: Problem, layer: int, x: np.ndarray, final: list[np.ndarray]) -> tuple[np.ndarray, Any]:
    task, rows, dtype = problem.task, problem.batch.rows, problem.task.wide_dtype
    kernel, directions = kernels.forward(task, layer), range(task.spec.directions)
    loop, tape, width = kernel.program.loop, problem.tape, task.state_sizes[0]
    if layer and tape:
        tape["x", layer][...] = x  # no copy, if the layer below wrote it there
    room = problem.y if layer == task.spec.num_layers - 1 else tape.get(("x", layer + 1))
    x, y = np.ascontiguousarray(x, dtype), _in_or_new(room, (rows, len(directions) * width), dtype)
    bases: Bases = {"x": x, "y": y, **_started(problem, layer, problem.states, final)}
    shown = []
    for direction in directions:
        if tape:
            bases["tape", direction] = tape["loop", layer, direction]
        if kernel.program.uses_blas:
            feeds = Outer(problem, loop, layer, direction, x, dtype).values(loop.feeds).values()
            bases |= {(("feed", i), direction): np.ascontiguousarray(feed) for i, feed in enumerate(feeds)}
        if task.mode == "trace":
            others = [np.empty((rows, node.width), dtype) for node in loop.shown[1:]]
            bases |= {(("shown", index), direction): array for index, array in enumerate(others)}
            shown.append([y[:, direction * width : (direction + 1) * width], *others])

    launch = launch_of(kernel, task, layer, problem.batch, runtime.allowed_threads(), False, False)
    launch.run_through(bases | launch.bases_of(problem))
    return y.astype(task.dtype, copy=False), shown


def backward(
    problem: Problem,
    layer: int,
    _: Any,
    cotangents: Cotangents,
    dy: np.ndarray | None,
    dinitial: list[np.ndarray],
) -> np.ndarray | None:
    task, rows, dtype = problem.task, problem.batch.rows, problem.task.wide_dtype
    kernel = kernels.backward(task, layer, problem.mask is not None and not task.mask)
    program, directions, needs_x = kernel.program, range(task.spec.directions), layer > 0 or cotangents.need_x
    assert isinstance(program, Backward)
    x = np.ascontiguousarray(problem.tape.get(("x", layer), problem.x), dtype)
    dy = np.zeros((rows, len(directions) * task.state_sizes[0]), dtype) if dy is None else dy
    dw = None if cotangents.dw is None else cotangents.dw.flat
    bases: Bases = {"x": x, "dy": np.ascontiguousarray(dy, dtype), "dw": dw, "needs_dw": dw is not None}
    bases |= _started(problem, layer, cotangents.dstates, dinitial)
    for direction in directions:
        bases["tape", direction], bases["dx", direction] = problem.tape["loop", layer, direction], 0
        if program.uses_blas:
            bases |= {
                (name, direction): np.empty((rows, width), dtype) for name, width in program.widths.items()
            }
        elif needs_x:
            bases["dx", direction] = _in_or_new(None if layer or direction else cotangents.dx, x.shape, dtype)

    into_dw = dw is not None and dw.dtype == dtype and cotangents.scale == 1 and not cotangents.accumulate
    launch = launch_of(kernel, task, layer, problem.batch, runtime.allowed_threads(), into_dw, False)
    bases |= launch.bases_of(problem)
    with Scratch.of(launch.nbytes) as memory:
        sums = Sums(launch, memory, dw)
        with Threads(kernel.library, launch.division.threads) as threads:
            launch.start(bases, memory, threads)
            for more_follow in launch.turns(memory, threads):
                sums.after_turn(more_follow)
            if dw is not None:
                launch.add_up(memory, threads)
        for direction in directions:
            if program.uses_blas:
                dfeeds, operands, dproducts = (
                    [bases[name, direction] for name in each] for each in program.results
                )
                found = LoopGradients(dfeeds, sums.totals(direction)[1], operands, dproducts)
                outer = Outer(problem, program.loop, layer, direction, x, dtype)
                bases["dx", direction] = outer.backward(found, cotangents, needs_x)
            elif dw is not None:
                sums.store(problem, layer, direction, cotangents)
    if not needs_x:
        return None
    add = np.add if program.uses_blas else np.ndarray.__iadd__
    return functools.reduce(add, [bases["dx", each] for each in directions]).astype(task.dtype, copy=False)


def drop(problem: Problem, layer: int, rows: np.ndarray) -> np.ndarray:
    """As `noise.drop_between_layers`."""
    batch, rate, source = (
        problem.batch,
        problem.rates.dropout,
        np.ascontiguousarray(rows, problem.task.wide_dtype),
    )
    target, factor = np.empty_like(source), np.array([1 / (1 - rate)], source.dtype)
    stream = np.asarray(noise.stream_of(problem.key, layer, 0, DROPOUT)).item()
    addresses = tuple(map(address_of, (source, target, factor, batch.row_steps, batch.row_callers)))
    numbers = *source.shape, problem.first_step, stream, noise.threshold(rate)
    words = np.array(DropArguments._make(addresses + numbers), np.int64)
    library = runtime.library_for(source.itemsize)
    library.run(0, library.drop, address_of(words), 1)
    return target.astype(rows.dtype, copy=False)


def _in_or_new(room: np.ndarray | None, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    fits = room is not None and room.shape == shape and room.dtype == dtype
    return room if fits else np.empty(shape, dtype)  # type: ignore[return-value]


def _started(problem: Problem, layer: int, first: list[Any], last: list[np.ndarray]) -> Bases:
    """A layer's states or their gradients, which a kernel moves on in place from `first` to `last`."""
    directions = problem.task.spec.directions
    own = slice(layer * directions, (layer + 1) * directions)
    for start, end in zip(first, last, strict=True):
        end[own] = 0 if start is None else start[own]
    return {("state", index): end[own] for index, end in enumerate(last)}
