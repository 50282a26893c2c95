"""Random numbers from a counter-based generator, so that none is stored and all back ends agree.

A draw is a hash of seed, member, purpose, layer, direction, step, sequence and unit. The fused kernels
compute the same hash in `hash.cuh`. A key is an int or, if the seed lies in memory, an array of one uint32.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._compiler.graph import Node
from cuprnn._compiler.step import DROPOUT, RECURRENT_DROPOUT
from cuprnn.backends.batch import Batch
from cuprnn.backends.interface import Rates

WORD = 0xFFFFFFFF
GOLDEN = 0x9E3779B9


def mix(word: Any) -> Any:
    """MurmurHash3's 32-bit finaliser, for an int or a uint32 array."""
    word = (word ^ (word >> 16)) * 0x85EBCA6B & WORD
    word = (word ^ (word >> 13)) * 0xC2B2AE35 & WORD
    return word ^ (word >> 16)


def member_key(seed: Any, member: int = 0) -> Any:
    """The part of the hash that a whole stack shares. Member 0 draws as a model on its own does."""
    low, high = (
        (seed & WORD, seed >> 32) if isinstance(seed, int) else seed.reshape(1).view(np.uint32)[:, None]
    )
    return mix(mix(low ^ GOLDEN) ^ high) ^ mix(member)


def stream_of(key: Any, layer: int, direction: int, purpose: int) -> Any:
    return mix(mix(key ^ layer) ^ (2 * purpose + direction))


def threshold(probability: float) -> int:
    """A draw below this is a hit."""
    return min(int(probability * 2**32), WORD)


def words(stream: Any, steps: Array, sequences: Array, width: int, first_column: int = 0) -> Array:
    """(len(steps), width) uint32."""
    columns = _arrays.namespace(steps).arange(first_column, first_column + width, dtype=np.uint32)
    rows = mix(mix(steps.astype(np.uint32) ^ stream) + sequences.astype(np.uint32))
    return mix(rows[:, None] + columns * GOLDEN)


class Noise(NamedTuple):
    """One member's draws for the rows of a batch."""

    batch: Batch
    device: str
    key: Any
    first_step: int
    rates: Rates

    def drawn(self, leaf: Node, layer: int, direction: int) -> Array:
        """(N, width): a "hits" leaf as bool, or a "uniform" one as float32."""
        (purpose, first_column), (steps, sequences) = leaf.attribute, self._counters(slice(None))
        if purpose == RECURRENT_DROPOUT:  # one mask serves all steps
            steps = 0 * steps
        found = words(
            stream_of(self.key, layer, direction, purpose), steps, sequences, leaf.width, first_column
        )
        if leaf.op == "uniform":
            return ((found >> 9).astype(np.float32) + 0.5) * 2.0**-23
        return found < threshold(
            self.rates.recurrent_dropout if purpose == RECURRENT_DROPOUT else self.rates.zoneout
        )

    def dropped(self, layer: int, values: Array, rows: slice = slice(None)) -> Array:
        """`values` of those rows times the dropout mask on `layer`'s output. It serves gradients alike."""
        (steps, sequences), p = self._counters(rows), self.rates.dropout
        stream, wide = stream_of(self.key, layer, 0, DROPOUT), _arrays.accumulator(values.dtype)
        factor, width = wide.type(1 / (1 - p)), values.shape[1]
        if self.device == "cpu":
            hits = words(stream, steps, sequences, width) < threshold(p)
            return np.where(hits, 0, values.astype(wide, copy=False) * factor).astype(
                values.dtype, copy=False
            )
        stream = np.uint32(stream) if isinstance(stream, int) else stream
        return _dropout_kernel(wide.itemsize)(
            values, steps, sequences, width, stream, np.uint32(threshold(p)), factor
        )

    def _counters(self, rows: slice) -> tuple[Array, Array]:
        steps, sequences = (
            self.batch.table(name, self.device)[rows] for name in ("row_steps", "row_callers")
        )
        return steps + self.first_step if self.first_step else steps, sequences


@functools.cache
def _dropout_kernel(factor_bytes: int) -> Any:
    """`words` and the product in one pass: as array code it would take a dozen."""
    # CuPy does not infer a type from a scalar argument, so the factor's is spelled out.
    dtype, wide = ("float64", "double") if factor_bytes == 8 else ("float32", "float")
    return _arrays.cupy().ElementwiseKernel(
        "T value, raw int64 steps, raw int64 sequences, int64 width, uint32 key, uint32 threshold, "
        f"{dtype} factor",
        "T kept",
        f"""const unsigned row = mix(mix(unsigned(steps[i / width]) ^ key) + unsigned(sequences[i / width]));
        const bool dropped = mix(row + unsigned(i % width) * {GOLDEN}u) < threshold;
        kept = T(dropped ? {wide}(0) : {wide}(value) * factor);""",
        "cuprnn_dropout",
        preamble="""__device__ unsigned mix(unsigned word) {
            word = (word ^ word >> 16) * 0x85EBCA6Bu;
            word = (word ^ word >> 13) * 0xC2B2AE35u;
            return word ^ word >> 16;
        }""",
    )
