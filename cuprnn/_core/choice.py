"""Which back end runs a task. Within a process the same question always gets the same answer."""

import functools
import os
import sys
import warnings
from typing import Any, cast
from weakref import WeakKeyDictionary

from cuprnn import backends
from cuprnn._errors import Unsupported
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import Memory, Task

_ruled_out: WeakKeyDictionary[Task, dict[str, str]] = WeakKeyDictionary()
_warned: set[str] = set()


def choose(
    task: Task, batch: Batch, wanted: str, deterministic: bool, memory: Memory, quietly: bool = False
) -> str:
    """The name of the back end to run. A named one that cannot raises `Unsupported`."""
    name, is_uncertain = estimate(task, batch.size, batch.steps.bit_length(), wanted)
    if is_uncertain and batch.rows and not deterministic and os.environ.get("CUPRNN_AUTOTUNE") != "0":
        from cuprnn._core import contest  # with the disk cache, it would double the time of `import cuprnn`

        return contest.winner(task, batch.size, name, memory)
    if name == "reference" and wanted == "auto" and task.device != "cpu" and batch.rows and not quietly:
        _warn_of_fallback(task, batch)
    return name


@functools.lru_cache(maxsize=4096)
def estimate(task: Task, size: int, step_bits: int, wanted: str) -> tuple[str, bool]:
    """The back end that should be fastest, and whether `fused` and `cudnn` are too close to tell."""
    steps = most_steps(step_bits)
    if wanted != "auto":
        if reason := backends.refusal(wanted, task, size, steps):
            raise Unsupported(f"backend={wanted!r} cannot run this: {reason}. Use backend='auto'")
        return wanted, False
    name = next(name for name in backends.NAMES if refusal(name, task, size, steps) is None)
    if name != "fused" or not size:
        return name, False
    is_faster, is_certain = cast(Any, backends.get("fused")).against_cudnn(task, size)
    if (is_faster and is_certain) or refusal("cudnn", task, size, steps):
        return name, False
    return name if is_faster else "cudnn", not is_certain


def most_steps(step_bits: int) -> int:
    """Limits on T are asked about this, so that a new T needs no new answer."""
    return (1 << step_bits) - 1


def refusal(name: str, task: Task, size: int, steps: int) -> str | None:
    return _ruled_out.get(task, {}).get(name) or backends.refusal(name, task, size, steps)


def candidates(task: Task, wanted: str) -> list[str]:
    """All that `choose` may answer for some batch."""
    names = backends.NAMES if wanted == "auto" else (wanted, "reference")
    return [name for name in names if backends.refusal(name, task, 1, 1) is None]


def rule_out(name: str, task: Task, error: Exception) -> None:
    """Have `auto` go on without a back end that failed to compile or launch."""
    _ruled_out.setdefault(task, {})[name] = str(error).partition("\n")[0]
    estimate.cache_clear()


def is_ruled_out(task: Task, name: str) -> bool:
    """For no name, whether any back end is."""
    return bool(_ruled_out) and any(name in ("", each) for each in _ruled_out.get(task, ()))


def _warn_of_fallback(task: Task, batch: Batch) -> None:
    """Say, once for each set of reasons, that a GPU is running the slow path."""
    steps = most_steps(batch.steps.bit_length())
    reasons = "; ".join(f"{name}: {refusal(name, task, batch.size, steps)}" for name in ("fused", "cudnn"))
    if reasons not in _warned:
        _warned.add(reasons)
        warnings.warn(
            f"cuprnn is running the slow reference back end on the GPU ({reasons}). "
            "Pass backend='reference' to accept that",
            RuntimeWarning,
            stacklevel=_depth_in_package(),
        )


def _depth_in_package() -> int:
    frame, depth = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_globals["__name__"].startswith("cuprnn."):
        frame, depth = frame.f_back, depth + 1
    return depth
