"""`Cell`: the base of every cell."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cuprnn._errors import TraceError

Shapes: TypeAlias = Mapping[str, "tuple[int, ...] | Shapes"]
StateSizes: TypeAlias = Sequence[int | tuple[int, ...]]
Value: TypeAlias = np.ndarray  # or its stand-in, in a trace
Parameters = Mapping[str, Any]  # values, or the dicts of inner cells
Arrays = dict[str, Any]


class Cell:
    """One step of a recurrence, written in NumPy. cuprnn traces it, and derives its gradient and kernels.

    Define `parameters` and `step`, and pass an instance wherever a cell's name goes. Attributes that `step`
    reads are constants: their values at `init` become part of the function. After a change to one, weights
    that were made before it raise, unless new ones have been made with the changed cell.

    Attributes:
        states: The states' names. The first is the output.
    """

    states: Sequence[str] = ("h",)

    def parameters(self, inputs: int, hidden: int) -> Shapes:
        """The names and shapes of one layer and direction's parameters, with `()` for a scalar.

        A dict in place of a shape holds those of an inner cell. `Weights` joins the names with a dot.
        """
        raise TraceError("define parameters(self, inputs, hidden), which returns a dict of names and shapes")

    if TYPE_CHECKING:  # each cell has its own arguments
        step: Callable[..., Any]
    else:

        def step(self, w: Parameters, x: Value, *states: Value) -> Value | Sequence[Value]:
            """The new states in order, or the only one, from x (B, I) and each old state (B, *shape).

            Given values come by keyword, each (B, *shape).
            """
            raise TraceError("define step(self, w, x, *states), which returns the new states")

    def state_sizes(self, inputs: int, hidden: int) -> StateSizes:
        """The states' widths, the same in every layer. By default each is `hidden`.

        Any but the first may have a shape instead.
        """
        return (hidden,) * len(self.states)

    def given(self, inputs: int, hidden: int) -> Mapping[str, tuple[int | str, ...]]:
        """The names and one sequence's shapes of the values that a call gives, the same at every step.

        A string such as `"S"` is a size that each call settles.
        """
        return {}

    def initialize(self, w: Arrays, rng: "np.random.Generator") -> None:
        """Write other first values into `w`, one layer and direction's arrays. They come drawn from ±1/√H.

        With `learned_state=True`, `w["h0"]` and its like are this layer and direction's vectors, and 0.
        """

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
