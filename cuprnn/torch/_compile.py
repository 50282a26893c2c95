"""Keeping `torch.compile` out of a function."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo import decorators

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, whose host time is paid only while the compiler is watching."""
    disabled = torch.compiler.disable(function)

    @decorators.skip  # the graph breaks here
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (function if get_eval_frame_callback() is None else disabled)(*arguments, **keywords)

    return cast(Function, call)
