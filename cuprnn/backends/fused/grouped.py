"""Launching grouped.cu: the GEMMs of `direct.py`, and the sums of their parts."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cuprnn._compiler.graph import ROWS
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.direct import Gemm, Spanned
from cuprnn.backends.fused.frame import Frame, Span
from cuprnn.backends.fused.plan import GemmProblem, ceil_div, padded
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.script import SCALE_64, Number
from cuprnn.backends.fused.runtime.structs import struct

if TYPE_CHECKING:
    from cuprnn.backends.fused.layout import Placed
    from cuprnn.backends.fused.program import Program

_FILE, _MOST_JOBS, _THREADS, _SHARED_BYTES = "grouped.cu", 6, 128, 64 << 10


class Job(NamedTuple):
    """`fields` are those of the kernel's struct."""

    problem: GemmProblem
    fields: dict[str, Any]


class Parts(NamedTuple):
    """Partial products in floats. `matrix` has the fields of a `Matrix`, for the first part."""

    matrix: tuple[Any, ...]
    number: int
    stride: int


def source_of(precision: str) -> Source:
    return Source.of(_FILE, {"precision": precision, "most_jobs": _MOST_JOBS, "shared_bytes": _SHARED_BYTES})


def problem_of(program: "Program", gemm: Gemm, rows: int) -> GemmProblem:
    task, itemsize = program.task, program.task.dtype.itemsize
    terms = (1 if gemm.c.step else gemm.spans) * (task.spec.directions if gemm.c.view.buffer == "dx" else 1)
    m, n, k = (rows if size == ROWS else size for size in gemm.shape)
    a, b = (math.gcd(16, itemsize * max(each.view.strides)) for each in (gemm.a, gemm.b))
    return GemmProblem(m, n, k, task.members * task.spec.directions * gemm.spans // terms, terms, (a, b))


def job_of(
    program: "Program", placed: "Placed", gemm: Gemm, frame: Frame, span: Span, as_it_is: bool = False
) -> Job:
    if gemm.c.view.strides[1] != 1 and not as_it_is:  # neighbouring threads are to write neighbours
        m, n, k = gemm.shape
        gemm = Gemm(gemm.b.transposed, gemm.a.transposed, gemm.c.transposed, (n, m, k), gemm.spans)
    task, target, problem = program.task, gemm.c.view.buffer, problem_of(program, gemm, span.most_rows)
    to_dw = isinstance(target, tuple) and target[0] == "dw"
    is_wide = frame.wide_dw if to_dw else gemm.c.view.wide

    def matrix(own: Spanned, wide: bool = False) -> tuple[Any, ...]:
        binding, size = placed.bindings[own.view.buffer], 4 if wide else task.dtype.itemsize
        strides = [frame.at(binding.member), frame.at(binding.direction), own.step * size]
        return (
            binding.start(frame, span) + own.view.offset * size,
            strides,
            *own.view.strides,
            _is_padded(own),
        )

    fields = {
        "a": matrix(gemm.a),
        "b": matrix(gemm.b),
        "c": matrix(gemm.c, is_wide),
        **{name: span.rows if size == ROWS else size for name, size in zip("mnk", gemm.shape, strict=True)},
        "is_given": frame.bases["state", 0] if gemm.a.view.buffer == ("first", 0) else 1,
        "counts": [task.members, task.spec.directions, gemm.spans],
        "terms": problem.terms,
        "wide": is_wide,
        "scaled": to_dw,
        "adds": frame.accumulate if to_dw else target == ("last", 0),
    }
    return Job(problem, fields)


def record(
    program: "Program", frame: Frame, jobs: Sequence[Job], summed: Sequence[tuple[Job, Parts]] = ()
) -> None:
    """One launch, and a second if a depth is split. The results of `summed` are there already, in parts."""
    if not (jobs or summed):
        return
    problems = tuple(job.problem for job in jobs)
    splits = planning.best_cut(problems, program.precision, frame.workspace_bytes, program.gpu.limits).parts
    first, later, free = [], [], frame.workspace
    for job, count in zip(jobs, splits, strict=True):
        first.append(job.fields | {"parts": count, "blocks": count * job.problem.tiles})
        if count > 1:
            parts = _room_for(job, count, free)
            first[-1] |= {"c": parts.matrix, "part_bytes": parts.stride, "wide": 1, "scaled": 0, "adds": 0}
            later.append(_sum(job, parts))
            free += count * parts.stride
    first.sort(key=lambda fields: fields["blocks"])  # few blocks are deep ones, and should start first
    for fields in ([*(_sum(*each) for each in summed), *first], later):
        for start in range(0, len(fields), _MOST_JOBS):
            _launch(program, frame, fields[start : start + _MOST_JOBS])


def _is_padded(matrix: Spanned) -> bool:
    return matrix.view.buffer in ("slots", "spent", "products")


def _room_for(job: Job, count: int, address: Number) -> Parts:
    problem, (_, directions, spans) = job.problem, job.fields["counts"]
    # Only the first of the terms that share a result is asked where that lies.
    term_bytes = problem.part_bytes // problem.results
    strides = [
        own * term_bytes // problem.terms * (own >= problem.terms) for own in (directions * spans, spans, 1)
    ]
    return Parts((address, strides, padded(problem.n), 1, True), count, problem.part_bytes)


def _sum(job: Job, parts: Parts) -> dict[str, Any]:
    problem = job.problem
    lanes = min(32, 1 << (ceil_div(parts.number, 8) - 1).bit_length())
    blocks = ceil_div(problem.results * problem.m * ceil_div(problem.n, 4), _THREADS // lanes)
    own = {"a": parts.matrix, "b": (), "k": parts.number, "part_bytes": parts.stride}
    return job.fields | own | {"parts": lanes, "blocks": blocks, "is_sum": 1}


def _launch(program: "Program", frame: Frame, jobs: list[dict[str, Any]]) -> None:
    arguments = frame.script.struct(struct(_FILE, MOST_JOBS=_MOST_JOBS), jobs=jobs, scale=SCALE_64)
    kernel = program.gpu.kernel(source_of(program.precision), "grouped", _THREADS, _SHARED_BYTES)
    kernel.record(frame.script, sum(job["blocks"] for job in jobs), arguments)
