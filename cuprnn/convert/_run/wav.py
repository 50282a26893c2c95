"""WAV files. The standard library's reader takes no floats."""

import struct

import numpy as np

from cuprnn.convert._guards import Damaged, check_span

_CHUNK, _FORMAT = struct.Struct("<4sI"), struct.Struct("<HHIIH")
_INTEGER, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_SIZES = {_INTEGER: (1, 2, 3, 4), _FLOAT: (4, 8)}
_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe gives this or more
_REPAIR = "Convert it to PCM, as with `ffmpeg -i FILE out.wav`"


def read(data: bytes) -> tuple[np.ndarray, int]:
    """(T, channels) from -1 to 1, and the sample rate."""
    if (data[:4], data[8:12]) != (b"RIFF", b"WAVE"):
        raise Damaged(f"it is no ordinary WAV file. {_REPAIR}")
    format, samples = _chunk(data, b"fmt "), _chunk(data, b"data")
    kind, channels, rate, _, frame = _FORMAT.unpack_from(format)
    if kind == _EXTENSIBLE:
        (kind,) = struct.unpack_from("<H", format, 24)
    if kind not in _SIZES or not channels or frame / channels not in _SIZES[kind]:
        raise Damaged(f"its sound is compressed or of an unknown kind (format {kind}). {_REPAIR}")
    size = frame // channels
    raw = np.frombuffer(samples, np.uint8, len(samples) // frame * frame).reshape(-1, size)
    if kind == _FLOAT:
        return raw.view(f"<f{size}").reshape(-1, channels), rate
    words = np.zeros((len(raw), 4), np.uint8)
    words[:, 4 - size :] = raw ^ 0x80 if size == 1 else raw  # only 8-bit sound is unsigned
    return words.view("<i4").reshape(-1, channels).astype("float32") / 2**31, rate


def _chunk(data: bytes, wanted: bytes) -> memoryview:
    start = 12
    while start + _CHUNK.size <= len(data):
        name, size = _CHUNK.unpack_from(data, start)
        start += _CHUNK.size
        if name == wanted:
            if size < _UNKNOWN_SIZE:
                check_span(start, size, len(data), f"the {wanted.decode().strip()} chunk")
            return memoryview(data)[start : start + size]
        start += size + size % 2
    raise Damaged(f"truncated or damaged: the WAV file has no {wanted.decode().strip()} chunk")
