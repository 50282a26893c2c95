"""`Stepper`: one step of a `Stream`, on weights that were packed once."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from cuprnn.backends import noise
from cuprnn.backends.cpu import layer, runtime
from cuprnn.backends.cpu.launch import Launch, scratch_layout
from cuprnn.backends.cpu.runtime import Threads, address_of
from cuprnn.backends.interface import Inputs, Rates, Task
from cuprnn.backends.outer import Outer
from cuprnn.backends.problem import Problem
from cuprnn.weights import Weights


class Stepper:
    """Layers read x from, and write y to, arrays of its own, so that a step changes no address."""

    def __init__(self, task: Task, rates: Rates, inputs: Inputs) -> None:
        spec, size = task.spec, inputs.batch.size
        self._x = np.empty((size, spec.input_size), task.dtype)
        self._y = np.empty((task.members, size, spec.output_size), task.dtype)
        self._x_bytes, self._y_bytes = ((address_of(each), each.nbytes) for each in (self._x, self._y))
        self._work: list[Callable[[], Any]] = []
        self._clocks: list[np.ndarray] = []
        self._held: list[Any] = []
        for member in range(task.members):
            w = Weights(spec, inputs.weights)
            key, x = noise.member_key(inputs.seed, member), self._x
            problem = Problem(
                task,
                rates,
                w.member(member) if spec.ensemble else w,
                inputs.batch,
                x,
                [],
                None,
                None,
                key,
                0,
                {},
            )
            for index in range(spec.num_layers):
                states = [(each[member] if task.spec.ensemble else each)[index] for each in inputs.states]  # type: ignore[index]
                y = self._y[member] if index == spec.num_layers - 1 else np.empty_like(states[0])
                self._add_layer(problem, index, x, y, states)
                x = y

    def __call__(self, x: int, y: int, time: int, stream: int) -> None:
        address, nbytes = self._x_bytes
        ctypes.memmove(address, x, nbytes)
        for clock in self._clocks:
            clock[...] = time
        for work in self._work:
            work()
        ctypes.memmove(y, *self._y_bytes)

    def _add_layer(
        self, problem: Problem, index: int, x: np.ndarray, y: np.ndarray, states: list[np.ndarray]
    ) -> None:
        kernel, dtype = layer.forward_kernel(problem.task, index), problem.task.wide_dtype
        given = {"x": x, "y": y} | {("state", number): state for number, state in enumerate(states)}
        arrays = {name: each if each.dtype == dtype else each.astype(dtype) for name, each in given.items()}
        staged = [name for name in given if given[name] is not arrays[name]]
        self._work += [_copier(arrays[name], given[name]) for name in staged if name != "y"]
        if not kernel.program.takes_x:
            feeds, loop = [], kernel.program.loop
            for number, leaf in enumerate(loop.feeds):
                feeds.append(arrays.setdefault(("feed", number), np.empty((len(x), leaf.width), dtype)))
            outer = Outer(problem, loop, index, 0, arrays["x"], dtype)

            def feed() -> None:
                with np.errstate(all="ignore"):
                    for array, value in zip(feeds, outer.values(loop.feeds).values(), strict=True):
                        array[...] = value

            self._work.append(feed)

        division, addresses = layer.division_of(kernel, problem), layer.addresses_of(arrays)
        memory = runtime.aligned(scratch_layout(kernel, division).nbytes)
        with Threads(kernel.library, division.threads) as threads, np.errstate(all="ignore"):
            launch = Launch(kernel, division, problem, index, [addresses], memory, threads)
        self._work.append(launch.again())
        self._work += [_copier(given[name], arrays[name]) for name in staged if name != "x"]
        self._clocks += [launch.column("first_step")] if kernel.purposes else []
        self._held += [launch, arrays]


def _copier(target: np.ndarray, source: np.ndarray) -> Callable[[], None]:
    return lambda: target.__setitem__(..., source)
