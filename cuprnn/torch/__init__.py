"""Modules that replace the recurrent ones of `torch.nn`, on the CPU and the GPU.

A module checks its arguments in `_call`, and then takes one of two ways to the operator:

    _eager       plain tensors: one autograd node, and no dispatcher; the steps of a loop share a `_bundle`
    _general     all else: `_library`'s registered operators, with `_vmap`'s rules, and `_unrolled` for
                 forward mode and gradients of gradients

Both end in `_passes`, which allocates the results and hands the operator `_memory`'s `Memory`.
`_parameters` says how the parameters make up one vector, and `_storage` where they lie.
`_attributes` makes a compiled graph notice a change to an own cell.
"""

from cuprnn._public import claim_classes as _claim_classes
from cuprnn.torch._accelerate import accelerate, restore
from cuprnn.torch._base import RNNBase
from cuprnn.torch._cells import GRUCell, LSTMCell, RNNCell
from cuprnn.torch._layers import GRU, LSTM, RNN, Recurrent

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNBase",
    "RNNCell",
    "Recurrent",
    "accelerate",
    "restore",
]
_claim_classes(__name__)
