"""The three modules, with `torch.nn`'s arguments in `torch.nn`'s order."""

import dataclasses
from typing import Any

import torch

from cuprnn.spec import Spec, check_choice
from cuprnn.torch._base import RNNBase

_SPEC_FIELDS = tuple(field.name for field in dataclasses.fields(Spec) if field.kw_only)


def _take_spec(cell: str, sizes: tuple[int, int, int], extras: dict[str, Any], **fields: Any) -> Spec:
    """The spec, with its other fields taken out of `extras`."""
    fields |= {name: extras.pop(name) for name in _SPEC_FIELDS if name in extras}
    return Spec(cell, *sizes, **fields)


class LSTM(RNNBase):
    """`torch.nn.LSTM`. `extras` are the other fields of `cuprnn.Spec` and the options of `RNNBase`."""

    _family = "lstm"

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
        spec = _take_spec("lstm", sizes, extras, bias=bias, bidirectional=bidirectional, proj_size=proj_size)
        super().__init__(spec, batch_first=batch_first, dropout=dropout, device=device, dtype=dtype, **extras)


class GRU(RNNBase):
    """`torch.nn.GRU`. `extras` are the other fields of `cuprnn.Spec` and the options of `RNNBase`."""

    _family = "gru"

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
        spec = _take_spec("gru", sizes, extras, bias=bias, bidirectional=bidirectional)
        super().__init__(spec, batch_first=batch_first, dropout=dropout, device=device, dtype=dtype, **extras)


class RNN(RNNBase):
    """`torch.nn.RNN`. `extras` are the other fields of `cuprnn.Spec` and the options of `RNNBase`."""

    _family = "rnn"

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
        check_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        sizes = input_size, hidden_size, num_layers
        spec = _take_spec(f"rnn_{nonlinearity}", sizes, extras, bias=bias, bidirectional=bidirectional)
        super().__init__(spec, batch_first=batch_first, dropout=dropout, device=device, dtype=dtype, **extras)

    @property
    def nonlinearity(self) -> str:
        """The name of the activation."""
        return self.spec.activation or self.spec.cell.removeprefix("rnn_")

    def extra_repr(self) -> str:
        return super().extra_repr() + (", nonlinearity='relu'" if self.nonlinearity == "relu" else "")
