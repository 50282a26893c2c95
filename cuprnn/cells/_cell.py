"""`Cell`: the base of every cell."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cuprnn._errors import TraceError

Shapes = Mapping[str, tuple[int, ...]]
Value: TypeAlias = np.ndarray  # or its stand-in, in a trace
Parameters = Mapping[str, Value]
Arrays = dict[str, np.ndarray]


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
        """The names and shapes of one layer and direction's matrices, vectors and scalars `()`."""
        raise TraceError("define parameters(self, inputs, hidden), which returns a dict of names and shapes")

    if TYPE_CHECKING:  # each cell has its own arguments
        step: Callable[..., Any]
    else:

        def step(self, w: Parameters, x: Value, *states: Value) -> Value | Sequence[Value]:
            """The new states in order, or the only one, from x (B, I) and each old state (B, width)."""
            raise TraceError("define step(self, w, x, *states), which returns the new states")

    def state_sizes(self, inputs: int, hidden: int) -> Sequence[int]:
        """The states' widths, the same in every layer. By default each is `hidden`."""
        return (hidden,) * len(self.states)

    def initialize(self, w: Arrays, rng: "np.random.Generator") -> None:
        """Write other first values into `w`, one layer and direction's arrays. They come drawn from ±1/√H.

        With `learned_state=True`, `w["h0"]` and its like are this layer and direction's vectors, and 0.
        """

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
