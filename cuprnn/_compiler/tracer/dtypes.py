"""What `h.dtype` is in a trace, which has to serve weights of every type."""

import contextvars
import dataclasses
from collections.abc import Callable

import numpy as np

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn._compiler.step import Step

_MARK = {"of": "weights"}  # tells a.astype(h.dtype) from a.astype(np.float64)


@dataclasses.dataclass
class _Shown:
    name: str
    was_read: bool = False


_shown: contextvars.ContextVar[_Shown] = contextvars.ContextVar("shown")


def of_weights() -> np.dtype:
    """At first the widest, so that a constant cast to it loses nothing."""
    shown = _shown.get(_Shown("float64"))
    shown.was_read = True
    return np.dtype(shown.name, metadata=_MARK)


def is_the_weights(dtype: np.dtype) -> bool:
    return dtype.metadata == _MARK


def for_any_dtype(run: Callable[[], Step]) -> Step | None:
    """The trace that `run` makes, or `None` if it makes another where the values say they are float32."""

    def showing(shown: _Shown) -> Step:
        _shown.set(shown)
        return run()

    shown = _Shown("float64")
    wide = contextvars.copy_context().run(showing, shown)
    if not shown.was_read:
        return wide
    narrow = contextvars.copy_context().run(showing, _Shown("float32"))
    return wide if _are_alike(wide.roots, narrow.roots) else None


def _are_alike(wide: list[Node], narrow: list[Node]) -> bool:
    """But for the rounding of their constants."""
    pending, seen = list(zip(wide, narrow, strict=False)), set[tuple[Node, Node]]()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        if (a.op, a.shape, len(a.args)) != (b.op, b.shape, len(b.args)) or not _has_same_attribute(a, b):
            return False
        seen.add(pair)
        pending += zip(a.args, b.args, strict=True)
    return len(wide) == len(narrow)


def _has_same_attribute(wide: Node, narrow: Node) -> bool:
    if wide.op == "constant":  # 1 − epsneg is 1 in neither type, but rounds to 1 from float64
        near = np.isclose(wide.attribute, narrow.attribute, rtol=1e-6, atol=0)
        return bool(near and not 0 < abs(abs(wide.attribute) - 1) < 1e-12)
    if wide.op == "array":
        a, b = graph.values_of(wide), graph.values_of(narrow)
        return np.allclose(a, b, rtol=1e-5, atol=1e-5 * abs(a[np.isfinite(a)]).max(initial=0), equal_nan=True)
    return wide.attribute == narrow.attribute
