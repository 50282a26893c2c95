"""The back ends and the choice between them. Internal: programs choose one by name, with `backend=`."""

import functools
import importlib
import warnings
from typing import Any, cast

from cuprnn._errors import Unsupported
from cuprnn.backends.problem import Backend, Problem

NAMES = ("fused", "cudnn", "reference")


@functools.cache
def get(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def refusal(name: str, problem: Problem) -> str | None:
    """Why the back end `name` cannot run the problem, or `None` if it can."""
    if name != "reference" and problem.w.device == "cpu":
        return "it needs a GPU, and the arrays are on the CPU"
    return get(name).refusal(problem)


def choose(problem: Problem, wanted: str) -> str:
    """The name of the back end to run. A named one that cannot raises `Unsupported`."""
    if wanted != "auto":
        reason = refusal(wanted, problem)
        if reason is not None:
            raise Unsupported(f"backend={wanted!r} cannot run this: {reason}. Use backend='auto'")
        return wanted
    if refusal("fused", problem) is not None:
        return "cudnn" if refusal("cudnn", problem) is None else "reference"
    if not problem.batch.rows or cast(Any, get("fused")).outruns_cudnn(problem):
        return "fused"
    return "cudnn" if refusal("cudnn", problem) is None else "fused"


_warned: set[str] = set()


def warn_of_fallback(problem: Problem) -> None:
    """Say, once for each set of reasons, that a GPU is running the slow path."""
    reasons = "; ".join(f"{name}: {refusal(name, problem)}" for name in NAMES[:-1])
    if reasons not in _warned:
        _warned.add(reasons)
        warnings.warn(
            f"cuprnn is running the slow reference back end on the GPU ({reasons}). "
            "Pass backend='reference' to accept that",
            RuntimeWarning,
            stacklevel=6,
        )
