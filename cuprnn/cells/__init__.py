"""Cells: `Cell`, to write your own; the functions that a step may use besides NumPy's; and a catalogue."""

import importlib
from typing import TYPE_CHECKING

from cuprnn._public import claim_classes as _claim_classes
from cuprnn.cells._built_in import GRU, LSTM, RNN
from cuprnn.cells._cell import Cell
from cuprnn.cells._helpers import (
    categorical,
    conv,
    layer_norm,
    log_softmax,
    logsumexp,
    normal,
    one_hot,
    sigmoid,
    softmax,
    softplus,
    stop_gradient,
    tap,
    uniform,
)

if TYPE_CHECKING:
    from cuprnn.cells._catalogue import (
        CATALOGUE,
        LEM,
        MGU,
        SLSTM,
        SRU,
        AdaptiveLIF,
        BlockGRU,
        ConvLSTM,
        CoRNN,
        DeltaNet,
        HighwayRNN,
        IndRNN,
        LeakyRNN,
        LiGRU,
        MinGRU,
        ProjectedLSTM,
        SelectiveScan,
        SLiGRU,
    )

__all__ = [
    "CATALOGUE",
    "GRU",
    "LEM",
    "LSTM",
    "MGU",
    "RNN",
    "SLSTM",
    "SRU",
    "AdaptiveLIF",
    "BlockGRU",
    "Cell",
    "CoRNN",
    "ConvLSTM",
    "DeltaNet",
    "HighwayRNN",
    "IndRNN",
    "LeakyRNN",
    "LiGRU",
    "MinGRU",
    "ProjectedLSTM",
    "SLiGRU",
    "SelectiveScan",
    "categorical",
    "conv",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "normal",
    "one_hot",
    "sigmoid",
    "softmax",
    "softplus",
    "stop_gradient",
    "tap",
    "uniform",
]
_claim_classes(__name__)


def __getattr__(name: str) -> object:
    """Load the catalogue on first use, to keep `import cuprnn` quick."""
    if name not in __all__:
        raise AttributeError(f"module 'cuprnn.cells' has no attribute {name!r}")
    catalogue = importlib.import_module("cuprnn.cells._catalogue").CATALOGUE
    globals().update(catalogue, CATALOGUE=catalogue)
    _claim_classes(__name__)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
