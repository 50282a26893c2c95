"""cuDNN at its best: bare calls on buffers that already exist, or their replay from a CUDA graph."""

import contextlib
from collections.abc import Iterator
from typing import Any

from cuprnn import _arrays
from cuprnn._errors import Unsupported
from cuprnn.backends.cudnn.descriptors import Algorithm
from cuprnn.backends.cudnn.library import CudnnError
from cuprnn.backends.cudnn.part import part_of
from cuprnn.backends.cudnn.plan import BareCall, Plan
from cuprnn.backends.problem import Cotangents
from cuprnn.diagnostics.bench.measure import Runner
from cuprnn.diagnostics.bench.workload import Results, Workload


@contextlib.contextmanager
def called(algorithm: Algorithm, workload: Workload, mode: str) -> Iterator[Runner]:
    if workload.device == "cpu":
        raise Unsupported("it needs a GPU")
    w, pool, train = workload.w, _arrays.cupy().get_default_memory_pool(), mode == "train"
    part = part_of(w.spec, w.dtype, workload.options["tf32"], None, None)

    def results(_: Any) -> Results:
        found = {"y": call.y, "h": call.end[0]}
        if train:
            dw = w.copy()
            part.space.store_gradient(Cotangents(None, [], dw), call.dweights)
            found |= {"dx": call.dx, "dw": dw.flat}
        return found

    try:
        plan, weights = Plan(part.net, algorithm, workload.batch.lengths, train), part.space.weights(w.flat)
        before = pool.used_bytes()
        call = BareCall(plan, weights, workload.x, workload.dy)
        _poison(results(None))
        yield Runner(call, results, pool.used_bytes() - before)
    except CudnnError as error:
        if not error.refused:
            raise
        raise Unsupported(f"cuDNN refuses it: {error}") from error


@contextlib.contextmanager
def replayed(workload: Workload, mode: str) -> Iterator[Runner]:
    with called(Algorithm.STANDARD, workload, mode) as bare:
        cuda = _arrays.cupy().cuda
        cuda.runtime.deviceSynchronize()
        with cuda.Stream(non_blocking=True) as stream:
            bare.run()  # whatever cuDNN sets up on first use must not happen in the capture
            stream.synchronize()
            stream.begin_capture()
            try:
                bare.run()
            finally:
                graph = stream.end_capture()
        _poison(bare.results(None))
        yield bare._replace(run=lambda: graph.launch(stream))


def _poison(results: Results) -> None:
    """Fill with NaN, so that what an earlier run left in this memory cannot pass the check."""
    for array in results.values():
        array.data.memset_async(0xFF, array.nbytes)
