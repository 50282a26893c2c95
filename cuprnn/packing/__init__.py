"""Between lists of sequences, padded arrays and packed ones, for NumPy and CuPy.

Sequences may have any trailing axes and come in any order of lengths, zeros included. Lengths and
indices stay on the host, so nothing here waits for the GPU.
"""

from cuprnn._public import claim_classes as _claim_classes
from cuprnn.packing._packed import PackedSequence
from cuprnn.packing._reshape import (
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
    unpad_sequence,
)

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpad_sequence",
]
_claim_classes(__name__)
