"""cuDNN at its best: bare calls on buffers that already exist, or their replay from a CUDA graph."""

import contextlib
from collections.abc import Callable, Iterator

from cuprnn import _arrays
from cuprnn._errors import Unsupported
from cuprnn.backends.cudnn.descriptors import Algorithm
from cuprnn.backends.cudnn.library import CudnnError
from cuprnn.backends.cudnn.part import part_of
from cuprnn.backends.cudnn.plan import BareCall, Plan
from cuprnn.diagnostics.bench import memory
from cuprnn.diagnostics.bench.harness import Runner
from cuprnn.diagnostics.bench.workload import Results, Workload


def called(algorithm: Algorithm, workload: Workload, from_graph: bool = False) -> Runner:
    if workload.device == "cpu":
        raise Unsupported("it needs a GPU")
    w, train = workload.w, workload.train
    x, dy = workload.rows(workload.x), workload.rows(workload.dy) if train else None
    part = part_of(w.spec, w.dtype, workload.tf32, None, None)

    def results(_: object) -> Results:
        found = {"y": call.y, "h": call.end[0]}
        if train:
            dw = w.copy()
            for ours, theirs in part.space.pairs(dw.flat, call.dweights):
                ours[...] = theirs
            found |= {"dx": call.dx, "dw": dw.flat}
        return found

    with _refusal_skipped():
        plan = Plan(part.net, algorithm, workload.shape.lengths, train)
        weights = part.space.weights(w.flat, w.dtype)
        with memory.watched(workload.device) as held:
            call = BareCall(plan, weights, x, dy)
        run = _captured(call) if from_graph else call
    for array in results(None).values():  # what an earlier run left in this memory must not pass
        array.data.memset_async(0xFF, array.nbytes)  # NaN
    return workload.runner(run, results, held.nbytes)._replace(around=_refusal_skipped)


@contextlib.contextmanager
def _refusal_skipped() -> Iterator[None]:
    try:
        yield
    except CudnnError as error:
        if not error.refused:
            raise
        raise Unsupported(f"cuDNN refuses it: {error}") from error


def _captured(call: Callable[[], None]) -> Callable[[], None]:
    cuda = _arrays.cupy().cuda
    cuda.runtime.deviceSynchronize()
    with cuda.Stream(non_blocking=True) as stream:
        call()  # whatever cuDNN sets up on first use must not happen in the capture
        stream.synchronize()
        stream.begin_capture()
        try:
            call()
        finally:
            graph = stream.end_capture()
    return lambda: graph.launch(stream)
