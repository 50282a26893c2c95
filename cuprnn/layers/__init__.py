"""Objects over the functional API: layers that own their weights, and step-by-step inference."""

from cuprnn.layers._cells import GRU, LSTM, RNN
from cuprnn.layers._layer import Layer
from cuprnn.layers._stream import Stream

__all__ = ["GRU", "LSTM", "RNN", "Layer", "Stream"]

# Pickles then name this package, and outlive a move between its private modules.
for _class in (GRU, LSTM, RNN, Layer, Stream):
    _class.__module__ = __name__
