"""How the helpers of a step reach the trace that is running. They need not import the tracer for it."""

import contextvars
from typing import Any, Protocol


class Hooks(Protocol):
    def apply(self, op: str, a: Any) -> Any:
        """One of `operations.ELEMENTWISE` that NumPy lacks."""

    def count(self) -> None:
        """Another call of NumPy, so that a step without end is stopped."""

    def is_named(self, size: object) -> bool:
        """Whether only a call settles that size."""

    def tap(self, name: str, value: Any) -> None: ...

    def uniform(self, like: Any) -> Any: ...


current: contextvars.ContextVar[Hooks | None] = contextvars.ContextVar("hooks", default=None)
