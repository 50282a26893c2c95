"""Objects over the functional API: layers that own their weights, and step-by-step inference."""

from cuprnn._public import claim_classes as _claim_classes
from cuprnn.layers._cells import GRU, LSTM, RNN, Recurrent
from cuprnn.layers._layer import Layer
from cuprnn.layers._stream import Stream

__all__ = ["GRU", "LSTM", "RNN", "Layer", "Recurrent", "Stream"]
_claim_classes(__name__)
