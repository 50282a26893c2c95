"""Which back end runs a task. Within a process the same question always gets the same answer."""

import os
import sys
import warnings
from typing import Any, cast

from cuprnn import backends
from cuprnn._cache import cached
from cuprnn._errors import Unsupported
from cuprnn.backends.batch import Bucket
from cuprnn.backends.interface import Memory, Task

_ruled_out: dict[Task, dict[str, str]] = {}
_warned: set[str] = set()


def choose(task: Task, bucket: Bucket, wanted: str, timed_in: Memory | None, quietly: bool = False) -> str:
    """The name of the back end to run. A named one that cannot raises `Unsupported`.

    Args:
        timed_in: Where the estimate cannot tell, it times both back ends in this memory.
    """
    name, is_uncertain = estimate(task, bucket, wanted)
    if is_uncertain and timed_in and os.environ.get("CUPRNN_AUTOTUNE") != "0":
        from cuprnn._core import contest  # with the disk cache, it would double the time of `import cuprnn`

        return contest.winner(task, bucket.size, name, timed_in)
    if name == "reference" and wanted == "auto" and task.device != "cpu" and bucket.steps and not quietly:
        _warn_of_fallback(task, bucket)
    return name


def estimate(task: Task, bucket: Bucket, wanted: str) -> tuple[str, bool]:
    """The back end that should be fastest, and whether `fused` and `cudnn` are too close to tell."""
    return _estimate(task, bucket.size, _most_steps(bucket), wanted)


def refusal(name: str, task: Task, bucket: Bucket) -> str | None:
    return _refusal(name, task, bucket.size, _most_steps(bucket))


@cached(4096)
def _estimate(task: Task, size: int, steps: int, wanted: str) -> tuple[str, bool]:
    if wanted != "auto":
        if reason := backends.refusal(wanted, task, size, steps):
            raise Unsupported(f"backend={wanted!r} cannot run this: {reason}. Use backend='auto'")
        return wanted, False
    name = next(name for name in backends.NAMES if _refusal(name, task, size, steps) is None)
    if name != "fused" or not size or task.needs_scan or task.outputs:
        return name, False
    is_faster, is_certain = cast(Any, backends.get("fused")).against_cudnn(task, size)
    if (is_faster and is_certain) or _refusal("cudnn", task, size, steps):
        return name, False
    return name if is_faster else "cudnn", not is_certain and steps > 0


def _most_steps(bucket: Bucket) -> int:
    """Limits on T are asked about this, so that a new T needs no new answer."""
    return (1 << bucket.steps.bit_length()) - 1


def _refusal(name: str, task: Task, size: int, steps: int) -> str | None:
    return _ruled_out.get(task, {}).get(name) or backends.refusal(name, task, size, steps)


def candidates(task: Task, wanted: str) -> list[str]:
    """All that `choose` may answer for some batch."""
    names = backends.NAMES if wanted == "auto" else (wanted, "reference")
    return [name for name in names if backends.refusal(name, task, 1, 1) is None]


def rule_out(name: str, task: Task, error: Exception) -> None:
    """Have `auto` go on without a back end that failed to compile or launch."""
    _ruled_out.setdefault(task, {})[name] = str(error).partition("\n")[0]
    _estimate.cache_clear()  # type: ignore[attr-defined]


def is_ruled_out(task: Task, name: str) -> bool:
    """For no name, whether any back end is."""
    return bool(_ruled_out) and any(name in ("", each) for each in _ruled_out.get(task, ()))


def _warn_of_fallback(task: Task, bucket: Bucket) -> None:
    """Say, once for each set of reasons, that a GPU is running the slow path."""
    reasons = "; ".join(f"{name}: {refusal(name, task, bucket)}" for name in ("fused", "cudnn"))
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
