"""Which algorithm is fastest. Either persistent one can be ten times faster or slower than STANDARD.

Each is timed at two lengths. The line through those times serves every T, and is kept on disk, so
that a later process makes the same choice and gets the same bits.
"""

import contextlib
import json
import math
import threading
import time
from typing import NamedTuple

import numpy as np

from cuprnn import _arrays
from cuprnn._cache import cached
from cuprnn.backends import disk_cache
from cuprnn.backends.batch import size_class
from cuprnn.backends.cudnn import library
from cuprnn.backends.cudnn.descriptors import Algorithm, Net
from cuprnn.backends.cudnn.plan import BareCall, Plan

_SHORT, _LONG = 8, 72
_REPEATS = 3
_ROUND_SIZE = 32
_HOPELESS = 4  # times STANDARD's cost: such a run is not repeated
_MOST_PROBE_UNITS = 1 << 21  # B·H·L·D: beyond it a step fills the GPU, and persistence has nothing to save

_lock = threading.Lock()


class Cost(NamedTuple):
    """Seconds for a pass of T steps: `fixed + per_step · T`."""

    fixed: float
    per_step: float

    @classmethod
    def through(cls, short: float, long: float) -> "Cost":
        per_step = max(long - short, 0) / (_LONG - _SHORT)
        return cls(long - per_step * _LONG, per_step)


def fastest(net: Net, lengths: np.ndarray, train: bool) -> Algorithm:
    """The algorithm for sequences of these lengths, which descend, on the current GPU.

    Where no timing is possible now, it raises `CudnnError` or `MemoryError`, and so caches nothing.
    """
    size = size_class(len(lengths))
    units = size * net.hidden_size * net.layers * net.directions
    plain = net.dtype != np.float64 and net.state_size == net.hidden_size and lengths[0] == lengths[-1]
    if not plain or units > _MOST_PROBE_UNITS or net.most_steps(size) < _LONG:
        return Algorithm.STANDARD
    with _lock:
        return cheapest(costs(net, size, train, _arrays.cupy().cuda.runtime.getDevice()), int(lengths[0]))


def trusted_algorithms(hidden_size: int) -> list[Algorithm]:
    """The persistent ones that may be used.

    In cuDNN 9.19, PERSIST_STATIC's float16 backward returns NaN now and then at H = 24, 40 and 136.
    In float32 both round their activations so coarsely that the error passes 1e-5 at the smallest H.
    """
    if hidden_size < _ROUND_SIZE:
        return []
    return [Algorithm.PERSIST_STATIC] * (hidden_size % _ROUND_SIZE == 0) + [Algorithm.PERSIST_STATIC_SMALL_H]


def cheapest(known: dict[Algorithm, Cost], steps: int) -> Algorithm:
    return min(known, key=lambda algorithm: known[algorithm].fixed + known[algorithm].per_step * steps)


@cached()
def costs(net: Net, size: int, train: bool, device: int) -> dict[Algorithm, Cost]:
    name = disk_cache.timed_entry("cudnn", (library.version(), net, size, train), "costs")
    if (stored := disk_cache.read(name)) is not None:
        return {Algorithm(int(number)): Cost(*cost) for number, cost in json.loads(stored).items()}
    if _arrays.cupy().cuda.get_current_stream().is_capturing():
        raise library.CudnnError("nothing can be timed under graph capture")
    measured = _measure(net, size, train)
    disk_cache.write(name, json.dumps({int(number): cost for number, cost in measured.items()}).encode())
    return measured


def _measure(net: Net, size: int, train: bool) -> dict[Algorithm, Cost]:
    def timed(algorithm: Algorithm, limit: float) -> Cost:
        plans = (Plan(net, algorithm, np.full(size, steps), train) for steps in (_SHORT, _LONG))
        return Cost.through(*(_seconds(plan, limit) for plan in plans))

    standard = timed(Algorithm.STANDARD, math.inf)
    measured = {Algorithm.STANDARD: standard}
    for algorithm in trusted_algorithms(net.hidden_size):
        with contextlib.suppress(library.CudnnError):
            measured[algorithm] = timed(algorithm, _HOPELESS * (standard.fixed + standard.per_step * _LONG))
    return measured


def _seconds(plan: Plan, limit: float) -> float:
    """The least time from call to result. STANDARD is bound by its launches, so the host's share counts."""
    cupy, net = _arrays.cupy(), plan.net
    weights = cupy.zeros(plan.weight_bytes // net.dtype.itemsize, net.dtype)
    x, dy = (cupy.zeros((plan.rows, width), net.dtype) for width in (net.input_size, net.output_size))
    call, stream = BareCall(plan, weights, x, dy), cupy.cuda.get_current_stream()
    call()  # loads the kernels
    least = math.inf
    for _ in range(_REPEATS):
        stream.synchronize()
        start = time.perf_counter()
        call()
        stream.synchronize()
        least = min(least, time.perf_counter() - start)
        if least > limit:
            break
    return least
