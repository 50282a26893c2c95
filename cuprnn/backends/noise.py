"""Random masks from a counter-based generator, so that no mask is stored and all back ends agree.

A draw is a hash of seed, purpose, layer, direction, step, sequence and unit. The fused kernels
compute the same hash in `hash.cuh`.
"""

import enum
import functools
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends.problem import Problem

_WORD = 0xFFFFFFFF
_GOLDEN = 0x9E3779B9


class Purpose(enum.IntEnum):
    DROPOUT = 0
    RECURRENT_DROPOUT = 1
    ZONEOUT_H = 2
    ZONEOUT_C = 3


def mix(word: Any) -> Any:
    """MurmurHash3's 32-bit finaliser, for an int or a uint32 array."""
    word = (word ^ (word >> 16)) * 0x85EBCA6B & _WORD
    word = (word ^ (word >> 13)) * 0xC2B2AE35 & _WORD
    return word ^ (word >> 16)


def seed_key(seed: int) -> int:
    """The part of the hash that a whole stack shares."""
    return int(mix(mix(seed & _WORD ^ _GOLDEN) ^ seed >> 32))


def layer_key(seed: int, layer: int) -> int:
    return int(mix(seed_key(seed) ^ layer))


def threshold(probability: float) -> int:
    """A draw below this is a hit."""
    return min(int(probability * 2**32), _WORD)


def hits(
    key: int, purpose: Purpose, direction: int, steps: Array, sequences: Array, width: int, p: float
) -> Array:
    """(len(steps), width) bool, each true with probability `p`."""
    xp = _arrays.namespace(steps)
    stream = mix(key ^ (2 * purpose + direction))
    rows = mix(mix(steps.astype(np.uint32) ^ stream) + sequences.astype(np.uint32))
    return mix(rows[:, None] + xp.arange(width, dtype=np.uint32) * _GOLDEN) < threshold(p)


def drop_between_layers(problem: Problem, layer: int, rows: Array) -> Array:
    """`rows` (N, F) times the dropout mask on `layer`'s output. Serves values and gradients alike."""
    device, p = problem.w.device, problem.dropout
    steps, sequences = problem.batch.table("row_steps", device), problem.batch.table("row_callers", device)
    key = layer_key(problem.seed, layer)
    wide = _arrays.accumulator(rows.dtype)
    factor = wide.type(1 / (1 - p))
    if device == "cpu":
        dropped = hits(key, Purpose.DROPOUT, 0, steps, sequences, rows.shape[1], p)
        return np.where(dropped, 0, rows.astype(wide, copy=False) * factor).astype(rows.dtype, copy=False)
    stream = mix(key ^ 2 * Purpose.DROPOUT)
    return _dropout_kernel(wide.itemsize)(
        rows, steps, sequences, rows.shape[1], np.uint32(stream), np.uint32(threshold(p)), factor
    )


@functools.cache
def _dropout_kernel(factor_bytes: int) -> Any:
    """`hits` and the product in one pass: as array code it would take a dozen."""
    # CuPy does not infer a type from a scalar argument, so the factor's is spelled out.
    dtype, wide = ("float64", "double") if factor_bytes == 8 else ("float32", "float")
    return _arrays.cupy().ElementwiseKernel(
        "T value, raw int64 steps, raw int64 sequences, int64 width, uint32 key, uint32 threshold, "
        f"{dtype} factor",
        "T kept",
        f"""const unsigned row = mix(mix(unsigned(steps[i / width]) ^ key) + unsigned(sequences[i / width]));
        const bool dropped = mix(row + unsigned(i % width) * {_GOLDEN}u) < threshold;
        kept = T(dropped ? {wide}(0) : {wide}(value) * factor);""",
        "cuprnn_dropout",
        preamble="""__device__ unsigned mix(unsigned word) {
            word = (word ^ word >> 16) * 0x85EBCA6Bu;
            word = (word ^ word >> 13) * 0xC2B2AE35u;
            return word ^ word >> 16;
        }""",
    )
