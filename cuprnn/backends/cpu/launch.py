"""`Launch`: a kernel with its scratch memory, packed weights and table of arguments, for one layer."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuprnn._compiler import options, step
from cuprnn._compiler.graph import Node
from cuprnn.backends import noise, parameters
from cuprnn.backends.cpu.division import Division
from cuprnn.backends.cpu.kernels import Kernel
from cuprnn.backends.cpu.native.kernel import SPAN_BYTES
from cuprnn.backends.cpu.native.library import PackArguments
from cuprnn.backends.cpu.native.target import LINE
from cuprnn.backends.cpu.runtime import Threads, address_of
from cuprnn.backends.outer import evaluator_of
from cuprnn.backends.problem import Problem

Addresses = dict[Hashable, int]


class Layout(NamedTuple):
    """Where things lie in scratch memory, for each direction and for each share."""

    directions: list[Addresses]
    shares: list[Addresses]
    nbytes: int


@functools.lru_cache(maxsize=256)
def layout_of(kernel: Kernel, shares: int, group: int, chunk_rows: int) -> Layout:
    program, nbytes = kernel.program, 0
    form = program.form

    def placed(sizes: dict[Hashable, int]) -> Addresses:
        nonlocal nbytes
        found = {}
        for name, elements in sizes.items():
            found[name] = nbytes
            nbytes += form.padded(elements) * form.itemsize + LINE  # a sum may read a line too far
        return found

    def by_panels(kind: str, matrices: Sequence[Node]) -> dict[Hashable, int]:
        return {(kind, index): each.shape[0] * form.padded(each.width) for index, each in enumerate(matrices)}

    shared = {"vectors": program.vector_row.width, **by_panels("matrix", list(program.matrices))}
    own = {
        "step": group * program.step.width,
        "chunk": chunk_rows * program.chunk.width,
        "dvectors": sum(form.padded(width) for _, width in program.vector_gradients) * 8 // form.itemsize,
        **by_panels("dmatrix", [each.value for each in program.matrix_gradients]),
    }
    return Layout(
        [placed(shared) for _ in range(form.directions)], [placed(own) for _ in range(shares)], nbytes
    )


def scratch_layout(kernel: Kernel, division: Division) -> Layout:
    return layout_of(kernel, len(division.shares), division.group, division.chunk_rows)


def parameter_leaves(problem: Problem, leaves: Sequence[Node], layer: int, direction: int) -> dict[Node, Any]:
    """In the type of the arithmetic."""
    spec, flat, dtype = problem.w.spec, problem.w.flat, problem.task.wide_dtype
    return {
        leaf: parameters.view_of(spec, flat, leaf, layer, direction).astype(dtype, copy=False)
        for leaf in leaves
    }


class Launch:
    """Making one packs the weights as they are now.

    Args:
        arrays: For each direction, the addresses of the buffers that are not scratch.
    """

    def __init__(
        self,
        kernel: Kernel,
        division: Division,
        problem: Problem,
        layer: int,
        arrays: list[Addresses],
        memory: np.ndarray,
        threads: Threads,
    ) -> None:
        self.kernel, self.division, self.memory, self._threads = kernel, division, memory, threads
        self.layout, self._base = scratch_layout(kernel, division), address_of(memory)
        self._dtype = problem.task.wide_dtype
        self._pack(problem, layer)
        common = kernel.constants | {
            "team": threads.team,
            "gemm_shares": division.threads if division.by_units else 1,
            "chunk_rows": division.chunk_rows,
            "adds": 0,
        }
        rows = []
        for (direction, spans), own in zip(division.shares, self.layout.shares, strict=True):
            values = {name: self._base + at for name, at in (self.layout.directions[direction] | own).items()}
            values |= common | self._flags_and_noise(problem, layer, direction) | arrays[direction]
            values["spans"], values["span_count"] = address_of(spans), len(spans)
            rows.append([values[name] for name in kernel.slots])
        self.table = np.array(rows, np.int64)

    def column(self, name: Hashable) -> np.ndarray:
        """That argument of every share, to be written."""
        return self.table[:, self.kernel.slots.index(name)]

    def view(self, offset: int, shape: tuple[int, int], dtype: Any = None) -> np.ndarray:
        return np.ndarray(shape, dtype or self._dtype, self.memory, offset)

    def turns(self) -> Iterator[None]:
        """Run the kernel, and come back to Python every few hundredths of a second."""
        division, table = self.division, address_of(self.table)
        counts = [len(share.spans) for share in division.shares]
        for done in range(0, max(counts), division.turn):
            if max(counts) > division.turn:
                self.column("spans")[:] += bool(done) * division.turn * SPAN_BYTES
                self.column("span_count")[:] = [min(count - done, division.turn) for count in counts]
            self._threads.wake()
            team = 0 if division.by_units else self._threads.team
            self.kernel.library.run(team, self.kernel.address, table, len(counts))
            yield

    def again(self) -> Callable[[], None]:
        """What runs all the spans at once, any number of times."""
        library, division, table = self.kernel.library, self.division, address_of(self.table)
        work = self.kernel.address, table, len(self.table)
        if division.threads == 1:
            return functools.partial(library.run, 0, *work)

        def with_threads() -> None:
            with Threads(library, division.threads) as threads:
                if division.by_units and "team" in self.kernel.slots:
                    self.column("team")[:] = threads.team
                threads.wake()
                library.run(0 if division.by_units else threads.team, *work)

        return with_threads

    def _pack(self, problem: Problem, layer: int) -> None:
        program, rates, dtype = self.kernel.program, problem.rates, self._dtype
        roots = (*program.matrices.values(), *(value for value, _ in program.vectors))
        evaluator = evaluator_of(roots, "cpu", dtype, problem.task.dtype)
        shares = self.division.threads
        words, held = [shares, len(program.matrices) * len(self.layout.directions)], []
        for direction, offsets in enumerate(self.layout.directions):
            leaves = parameter_leaves(problem, program.loop.parameters, layer, direction)
            if program.loop.switches.recurrent_dropout or program.loop.switches.zoneout:
                leaves[options.DROPOUT_SCALE] = np.full((1, 1), 1 / (1 - rates.recurrent_dropout), dtype)
                leaves[options.ZONEOUT] = np.full((1, 1), rates.zoneout, dtype)
            values = evaluator(leaves)
            held.append(values)
            for index, matrix in enumerate(values[: len(program.matrices)]):
                target = self._base + offsets["matrix", index]
                words += PackArguments(address_of(matrix), *matrix.strides, *matrix.shape, target)
            row = self.view(offsets["vectors"], (1, program.vector_row.width))
            for (value, column), vector in zip(program.vectors, values[len(program.matrices) :], strict=True):
                row[:, column : column + value.width] = vector
        arguments = np.array(words, np.int64)
        self._threads.run(self.kernel.library.pack, address_of(arguments), shares)

    def _flags_and_noise(self, problem: Problem, layer: int, direction: int) -> Addresses:
        found: Addresses = {}
        if problem.mask is not None:
            found["live"] = address_of(problem.mask)
        if problem.restart is not None:
            found["restart"] = address_of(problem.restart[direction])
        for purpose in self.kernel.purposes:
            rates = problem.rates
            rate = rates.recurrent_dropout if purpose == step.RECURRENT_DROPOUT else rates.zoneout
            found["stream", purpose] = np.asarray(
                noise.stream_of(problem.key, layer, direction, purpose)
            ).item()
            found["threshold", purpose] = noise.threshold(rate)
            found["first_step"], found["callers"] = problem.first_step, address_of(problem.batch.callers)
        return found
