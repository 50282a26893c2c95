"""The random numbers of `backends/noise.py`, as IR."""

from cuprnn.backends import noise
from cuprnn.backends.cpu.native.ir import WORD, Type, Value

_SIGN = 1 << 31


def row_hash(stream: Value, time: Value, sequence: Value) -> Value:
    """What the words of a row share. The arguments have 64 bits."""
    stream, time, sequence = (each.cast("trunc", WORD) for each in (stream, time, sequence))
    return noise.mix(noise.mix(stream ^ time) + sequence)


def words(row: Value, column: Value, lanes: int) -> Value:
    first = (row + column.cast("trunc", WORD) * noise.GOLDEN).spread(lanes)
    return noise.mix(first + [lane * noise.GOLDEN for lane in range(lanes)])


def hits(drawn: Value, threshold: Value) -> Value:
    return drawn ^ _SIGN < (threshold.cast("trunc", WORD) ^ _SIGN).spread(drawn.type.lanes)  # `<` is signed


def uniform(drawn: Value, kind: Type) -> Value:
    return ((drawn >> 9).cast("sitofp", kind) + 0.5) * 2.0**-23
