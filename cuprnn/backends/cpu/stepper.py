"""`Stepper`: one step of a `Stream`, on weights that were packed once."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cuprnn.backends import noise
from cuprnn.backends.cpu import kernels, runtime
from cuprnn.backends.cpu.launch import Bases, Launch
from cuprnn.backends.cpu.runtime import Scratch, Threads, address_of
from cuprnn.backends.interface import Rates, Task
from cuprnn.backends.legacy import Inputs
from cuprnn.backends.problem import Problem
from cuprnn.weights import Weights


class Stepper:
    """Its layers read x from arrays of its own, and write y to them, so that a step changes no address."""

    def __init__(self, task: Task, rates: Rates, inputs: Inputs) -> None:
        spec, batch = task.spec, inputs.batch
        self._x = np.empty((batch.size, spec.input_size), task.dtype)
        self._y = np.empty((task.members, batch.size, spec.output_size), task.dtype)
        self._x_bytes, self._y_bytes = ((address_of(each), each.nbytes) for each in (self._x, self._y))
        self._work: list[Callable[[], Any]] = []
        self._clocks: list[memoryview] = []
        self._held: list[Any] = []
        w = Weights(spec, inputs.weights.astype(task.wide_dtype, copy=False))
        for member in range(task.members):
            own, key = w.member(member) if spec.ensemble else w, noise.member_key(inputs.seed, member)
            problem, x = Problem(task, rates, own, batch, self._x, [], None, None, key, 0, {}), self._x
            for layer in range(spec.num_layers):
                states: list[Any] = [*inputs.states, inputs.exact_h]
                place = (member, layer) if spec.ensemble else layer
                *states, exact_h = [None if each is None else each[place] for each in states]
                y = self._y[member] if layer == spec.num_layers - 1 else np.empty_like(states[0])
                self._add_layer(
                    problem,
                    layer,
                    {"x": x, "y": y, **{("state", i): s for i, s in enumerate(states)}},
                    exact_h,
                )
                x = y

    def __call__(self, x: int, y: int, time: int, stream: int) -> None:
        address, nbytes = self._x_bytes
        ctypes.memmove(address, x, nbytes)
        for clock in self._clocks:
            clock[0] = time
        for work in self._work:
            work()
        ctypes.memmove(y, *self._y_bytes)

    def _add_layer(self, problem: Problem, layer: int, given: Bases, exact_h: np.ndarray | None) -> None:
        kernel, dtype = kernels.forward(problem.task, layer), problem.task.wide_dtype
        bases = {
            name: each if each.dtype == dtype else np.zeros(each.shape, dtype) for name, each in given.items()
        }
        if exact_h is not None:  # the stream reads and writes it
            bases["state", 0] = exact_h
        narrow = [name for name in given if given[name] is not bases[name]]
        self._work += [
            (_refiner if name == ("state", 0) and exact_h is not None else _copier)(bases[name], given[name])
            for name in narrow
            if name != "y"
        ]

        launch = Launch(kernel, problem.task, layer, problem.batch, runtime.allowed_threads(), False, True)
        memory, count = Scratch(launch.nbytes), launch.division.threads
        with Threads(kernel.library, count) as threads, np.errstate(all="ignore"):
            bases |= launch.bases_of(problem)
            launch.start(bases, memory, threads)

        teams = launch.column(memory, "team")

        def with_threads() -> None:
            with Threads(kernel.library, count) as threads:
                teams.fill(threads.team)
                launch.run(memory, threads)

        alone = functools.partial(kernel.library.run, 0, kernel.address, memory.address, 1)
        self._work.append(alone if count == 1 else with_threads)
        self._work += [_copier(given[name], bases[name]) for name in narrow if name != "x"]
        clocks = launch.column(memory, "first_step")
        self._clocks += [clocks[share:].data for share in range(len(clocks))]
        self._held += [launch, memory, bases]


def _copier(target: np.ndarray, source: np.ndarray) -> Callable[[], None]:
    """An overflow shows only in the results."""
    return np.errstate(all="ignore")(functools.partial(target.__setitem__, ..., source))


def _refiner(exact: np.ndarray, rounded: np.ndarray) -> Callable[[], None]:
    """`_copier` only where someone has written to the rounded values."""
    return np.errstate(all="ignore")(
        lambda: np.copyto(exact, rounded, "unsafe", exact.astype(rounded.dtype) != rounded)
    )
