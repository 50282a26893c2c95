"""What becomes of the named views that an optimiser holds, when it is copied along with the weights.

Copied by itself a view is an array of its own, so the optimiser would go on without training anything.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from cuprnn._arrays import Array


class Copies(NamedTuple):
    """The views that were in use, as a copy of the weights gets them.

    Attributes:
        views: Under `deepcopy` the originals, and else their copies.
        memo: That of `deepcopy`.
    """

    views: dict[Hashable, Array]
    memo: dict[int, Any] | None = None

    def attach(self, view_of: Callable[[Any], Array]) -> None:
        """`view_of` gives the new weights' own view for a key."""
        for key, copied in self.views.items():
            own = view_of(key)
            if self.memo is not None:  # whatever is copied later takes it from there
                copied = self.memo.setdefault(id(copied), own)
            if copied is own:
                continue
            if isinstance(copied, np.ndarray):  # it cannot be pointed elsewhere, so a step must fail
                copied.flags.writeable = False
            else:
                _point(copied, own)


def _point(array: Array, target: Array) -> None:
    """Make a CuPy array a view like `target`. CuPy has no read-only arrays."""
    array.data.__init__(target.data.mem, target.data.ptr - target.data.mem.ptr)
    if array.strides != target.strides:  # in an ensemble
        array._set_shape_and_strides(target.shape, target.strides, True, True)


class HeldViews(dict[Hashable, "weakref.ref[Array]"]):
    """The views that weights have handed out. Its copy is `Copies`."""

    def held(self) -> dict[Hashable, Array]:
        return {key: view for key, reference in list(self.items()) if (view := reference()) is not None}

    def view(self, key: Hashable, make: Callable[[Any], Array]) -> Array:
        """The same array for as long as somebody holds it."""
        if (reference := self.get(key)) is None or (found := reference()) is None:
            found = make(key)
            self[key] = weakref.ref(found)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return Copies, (self.held(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Copies:
        return Copies(self.held(), memo)
