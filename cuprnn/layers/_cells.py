"""`LSTM`, `GRU` and `RNN`: a `Layer` for each built-in cell. `Recurrent` takes any."""

from typing import Any

from cuprnn._arguments import check_choice
from cuprnn.cells import Cell
from cuprnn.layers._layer import Layer


class LSTM(Layer):
    """A stack of LSTM layers. See `Layer` for the arguments and methods."""

    _cell = "lstm"


class GRU(Layer):
    """A stack of GRU layers. See `Layer` for the arguments and methods."""

    _cell = "gru"


class RNN(Layer):
    """A stack of plain recurrent layers. `nonlinearity` is `"tanh"` or `"relu"`; see `Layer` for the rest."""

    _cell = "rnn_tanh"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str | None = None,
        **options: Any,
    ) -> None:
        if nonlinearity is not None:
            check_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
            if options.setdefault("activation", nonlinearity) != nonlinearity:
                raise ValueError("nonlinearity and activation name the same thing; pass only one")
        super().__init__(input_size, hidden_size, num_layers, **options)


class Recurrent(Layer):
    """A stack of any cell: a `cuprnn.Cell`, or a built-in one's name. See `Layer` for the rest."""

    def __init__(
        self, cell: str | Cell, input_size: int, hidden_size: int, num_layers: int = 1, **options: Any
    ) -> None:
        self._build(cell, input_size, hidden_size, num_layers=num_layers, **options)
