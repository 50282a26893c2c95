"""Keeping `torch.compile` out of a function."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import decorators

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, whose 6 µs a call are paid only while the compiler is watching."""
    disabled = torch.compiler.disable(function)
    watcher = getattr(eval_frame, "get_eval_frame_callback", None)
    if watcher is None:
        return cast(Function, disabled)

    @decorators.skip  # the graph breaks here
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (function if watcher() is None else disabled)(*arguments, **keywords)

    return cast(Function, call)
