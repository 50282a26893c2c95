"""Layers that compute nothing. No autograd function written in Python makes a job faster than these do."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shapes: list[tuple[int, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
        context.inputs = inputs
        return tuple(inputs[0].new_empty(shape) for shape in shapes)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(context.inputs, context.needs_input_grad[1:], strict=True)
        return None, *(torch.empty_like(given) if is_wanted else None for given, is_wanted in wanted)


def _call(
    layer: torch.nn.RNNBase, x: Tensor | PackedSequence, state: tuple[Tensor, ...], states: int
) -> tuple[Any, ...]:
    """y and each state, of the right shapes."""
    directions, width = 1 + layer.bidirectional, layer.proj_size or layer.hidden_size
    if isinstance(x, PackedSequence):
        rows, batch = x.data, int(x.batch_sizes[0])
    else:
        rows, batch = x, x.shape[0 if layer.batch_first else 1]
    shapes = [
        (*rows.shape[:-1], directions * width),
        *[(layer.num_layers * directions, batch, width)] * states,
    ]
    y, *final = _Nothing.apply(shapes, rows, *state, *layer._flat_weights)
    return x._replace(data=y) if isinstance(x, PackedSequence) else y, *final


class LSTM(torch.nn.LSTM):
    def forward(self, x: Any, state: Any = None) -> Any:
        y, h, c = _call(self, x, state or (), 2)
        return y, (h, c)


class GRU(torch.nn.GRU):
    def forward(self, x: Any, state: Any = None) -> Any:
        return _call(self, x, () if state is None else (state,), 1)
