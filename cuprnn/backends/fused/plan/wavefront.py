"""Whether the layers of a stack should run one after the other, or all at once in a wavefront.

In each launch of a wavefront every layer takes a chunk of steps, one launch behind the layer that feeds it.
That pays where one layer leaves the GPU mostly waiting, and T is long. It also bounds inference's memory,
which is worth having for a single layer too.
"""

import math
from collections.abc import Sequence

from cuprnn.backends.fused.plan import rates
from cuprnn.backends.fused.plan.arithmetic import ceil_div
from cuprnn.backends.fused.plan.cost import Plan
from cuprnn.backends.fused.plan.workload import L2_BYTES

_CHUNK_MULTIPLE = 16  # of every ring's slots, so that a launch finds the rings as the last one left them
_LEAST_GAIN = 1.15  # for speed
_MOST_LOSS, _MOST_LOSS_IF_LARGE, _LARGE_BYTES = 1.04, 1.08, 256 << 20  # for memory
_MOST_SHARE, _MOST_SHARE_IF_LARGE = 0.5, 0.6  # of the feeds that chunks hold; the second allows two halves
_TIE = 1.005  # within which the shorter chunk wins, for its memory


def wave_plan(alone: Plan, together: Plan | None, layers: int) -> Plan:
    """`together`, which has the layers as chains, or else a launch for each layer."""
    in_turn = alone._replace(side_by_side=1, step_time=layers * alone.step_time)
    if together is None or together.tiling.streamed_bytes:
        return in_turn
    return together if _LEAST_GAIN * together.step_time < in_turn.step_time else in_turn


def wavefront_chunk(alone: Sequence[Plan], wave: Plan, steps: int, drops: bool, step_bytes: int = 0) -> int:
    """The steps of a chunk, or 0 if a wavefront does not pay.

    `alone` are the layers' plans without one, and `wave` is from `wave_plan`. `drops` says whether dropout
    lies between them. Short chunks cost launches; with long ones, layers idle at both ends. `step_bytes` is
    what a layer's feeds take for each step, if only a chunk of them need be held.
    """
    layers, step = len(alone), wave.step_time
    overlaps = wave.side_by_side > 1
    overhead = _overhead(wave) * (1 if overlaps else layers) + drops * (layers - 1) * rates.LAUNCH
    host = rates.HOST_WAVE + drops * layers * rates.HOST_DROPOUT

    def time(chunk: int) -> float:
        launches = ceil_div(steps, chunk) + (layers - 1) * overlaps
        return max((steps + (layers - 1) * chunk * overlaps) * step + launches * overhead, launches * host)

    in_turn = sum(steps * plan.step_time + _overhead(plan) for plan in alone)
    if overlaps:
        # The GPU's best chunk, unless the host could not launch those quickly enough.
        ideal = max(math.sqrt(overhead * steps / ((layers - 1) * step)), (host - overhead) / step)
        chunk = min(_rounded(ideal), _rounded(ideal) + _CHUNK_MULTIPLE, key=time)
        if step_bytes and time(shorter := _rounded(chunk - 1)) < _TIE * time(chunk):
            chunk = shorter
        if _LEAST_GAIN * time(chunk) < in_turn:
            return chunk
    chunk = _rounded(min(L2_BYTES / step_bytes, steps / 4) / layers) if step_bytes else steps
    feed_bytes = steps * step_bytes
    while layers * chunk < steps * (_MOST_SHARE_IF_LARGE if 2 * feed_bytes > _LARGE_BYTES else _MOST_SHARE):
        if time(chunk) < (_MOST_LOSS_IF_LARGE if feed_bytes > _LARGE_BYTES else _MOST_LOSS) * in_turn:
            return chunk
        chunk += _rounded(chunk / 4)
    return 0


def _rounded(steps: float) -> int:
    return max(1, int(steps / _CHUNK_MULTIPLE)) * _CHUNK_MULTIPLE


def _overhead(plan: Plan) -> float:
    """What a launch takes beside its steps: starting it and the GEMMs, and loading the matrix."""
    tiling = plan.tiling
    loads = 1 if tiling.interleaved else plan.iterations
    loading = rates.MATRIX_LOAD_BYTE * loads * tiling.matrix_bytes
    return rates.LOOP_LAUNCH + rates.CUBLAS_CALL + loading
