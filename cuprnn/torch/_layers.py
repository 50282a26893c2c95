"""The layers. The first takes any cell; the others have `torch.nn`'s arguments in `torch.nn`'s order."""

from typing import Any

import torch

from cuprnn.cells import Cell
from cuprnn.torch._base import RNNBase
from cuprnn.torch._module import plain_rnn, spec_of


class Recurrent(RNNBase):
    """Layers of any cell: a `cuprnn.Cell`, or a built-in one's name.

    `extras` are the other fields of `cuprnn.Spec` and the options of `RNNBase`.
    """

    def __init__(
        self, cell: str | Cell, input_size: int, hidden_size: int, num_layers: int = 1, **extras: Any
    ) -> None:
        spec = spec_of(cell, (input_size, hidden_size, num_layers), extras, needs_input=False)
        super().__init__(spec, **extras)

    def extra_repr(self) -> str:
        return f"{self.spec.cell!r}, {super().extra_repr()}"


class LSTM(RNNBase, torch.nn.LSTM):
    """`torch.nn.LSTM`. `extras` are the other fields of `cuprnn.Spec` and the options of `RNNBase`."""

    _family = "LSTM"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool | str = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **extras: Any,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        spec = spec_of("lstm", sizes, extras, bias=bias, bidirectional=bidirectional, proj_size=proj_size)
        super().__init__(spec, batch_first=batch_first, dropout=dropout, device=device, dtype=dtype, **extras)


class GRU(RNNBase, torch.nn.GRU):
    """`torch.nn.GRU`. `extras` are the other fields of `cuprnn.Spec` and the options of `RNNBase`."""

    _family = "GRU"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool | str = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **extras: Any,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        spec = spec_of("gru", sizes, extras, bias=bias, bidirectional=bidirectional)
        super().__init__(spec, batch_first=batch_first, dropout=dropout, device=device, dtype=dtype, **extras)


class RNN(RNNBase, torch.nn.RNN):
    """`torch.nn.RNN`. `extras` are the other fields of `cuprnn.Spec` and the options of `RNNBase`."""

    _family = "RNN"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool | str = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **extras: Any,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        spec = spec_of(plain_rnn(nonlinearity), sizes, extras, bias=bias, bidirectional=bidirectional)
        super().__init__(spec, batch_first=batch_first, dropout=dropout, device=device, dtype=dtype, **extras)

    @property
    def nonlinearity(self) -> str:
        """The name of the activation."""
        return self.spec.activation or str(self.spec.cell).removeprefix("rnn_")

    def extra_repr(self) -> str:
        return super().extra_repr() + (", nonlinearity='relu'" if self.nonlinearity == "relu" else "")
