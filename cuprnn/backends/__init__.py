"""The back ends. Internal: programs choose one by name, with `backend=`."""

import functools
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cuprnn.backends.interface import Backend, Task

NAMES = ("fused", "cudnn", "cpu", "reference")
GPU_ONLY = ("fused", "cudnn")


@functools.cache
def get(name: str) -> "Backend":
    backend: Backend = importlib.import_module(f"{__name__}.{name}").BACKEND
    return backend


def refusal(name: str, task: "Task", size: int, steps: int) -> str | None:
    """Why the back end `name` cannot run the task on such a batch, or `None` if it can."""
    if name in GPU_ONLY and task.device == "cpu":
        return "it needs a GPU, and the arrays are on the CPU"
    if name == "cpu" and task.device != "cpu":
        return "it is for the CPU, and the arrays are on a GPU"
    return get(name).refusal(task, size, steps)
