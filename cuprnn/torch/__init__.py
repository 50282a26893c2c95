"""`LSTM`, `GRU` and `RNN` that replace those of `torch.nn`, on the CPU and the GPU."""

from cuprnn._public import claim_classes as _claim_classes
from cuprnn.torch._base import RNNBase
from cuprnn.torch._layers import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "RNNBase"]
_claim_classes(__name__)
