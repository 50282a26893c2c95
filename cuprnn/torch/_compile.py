"""Keeping `torch.compile` out of a function."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import decorators

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """What `torch.compiler.disable` does, in less of the host's time."""

    @decorators.skip  # the graph breaks here
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        compiler = set_eval_frame(None)  # PyTorch 2.6's getter loses a reference, and in time crashes Python
        try:
            return function(*arguments, **keywords)
        finally:
            set_eval_frame(compiler)

    return cast(Function, call)
