"""Modules that replace the recurrent ones of `torch.nn`, on the CPU and the GPU.

A call passes the guard in `_call`, or else the checks of `_form`. It then takes one of two ways:

    _eager       plain tensors: one autograd node, and no dispatcher; the steps of a loop share a `_bundle`
    _general     all else: `_library`'s registered operators, with their `_gradients` and `_vmap`'s rules,
                 and `_unrolled` for forward mode and gradients of gradients

Both end in `_passes`, which allocates the results and runs the prepared calls with `_memory`'s `Memory`.
`_parameters` says how the parameters make up one vector, and `_given` what given values settle. `_exact`
keeps a half state's digits for the next call, `_indices` keeps autocast from rounding an index, and `_watch`
makes a compiled graph notice a change to an own cell.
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
