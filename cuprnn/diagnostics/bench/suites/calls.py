"""The host's time for one small call through each interface, in units of an empty launch.

A call passes its state, as one in a loop does, and backward stays on the calling thread.
"""

import itertools
from functools import partial

import numpy as np

import cuprnn
from cuprnn.diagnostics.bench.contenders import own, pytorch
from cuprnn.diagnostics.bench.harness import Method, Runner, in_turn, start
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites.suite import Measured, Settings, Suite
from cuprnn.diagnostics.bench.table import View
from cuprnn.diagnostics.bench.workload import Contender, Workload

_LONG, _SHORT = (Shape(f"{steps}x16x128", input=128, hidden=128, batch=16, steps=steps) for steps in (8, 1))
_QUEUED = 50  # few enough that the GPU's queue never holds the host up
_CAPTION = f"Calls are queued {_QUEUED} at a time, in turn with as many empty launches from CuPy."


def _functional(interface: str, workload: Workload) -> Runner:
    w, x, x_t, dy, tf32 = workload.w, workload.x, workload.x[0], workload.dy, workload.tf32
    zeros = cuprnn.infer(w, x, tf32=tf32)[1]
    for part in zeros:
        part[...] = workload.xp.zeros_like(part)

    def train() -> tuple[object, ...]:
        y, state, tape = cuprnn.forward(w, x, zeros, tf32=tf32)
        return y, state, *cuprnn.backward(tape, dy)

    runs = {
        "infer": lambda: cuprnn.infer(w, x, zeros, tf32=tf32),
        "step": lambda: cuprnn.step(w, x_t, zeros, tf32=tf32),
        "train": train,
    }
    return workload.runner(runs[interface], own.results_of)


def _new_lengths(workload: Workload) -> Runner:
    """The first, which are checked, are the workload's own."""
    w, x, shape, tf32 = workload.w, workload.x, workload.shape, workload.tf32
    drawn = np.random.default_rng(0).integers(shape.steps, size=(_QUEUED * Method().most + 1, shape.batch))
    lengths = iter([shape.lengths, *drawn + 1])
    return workload.runner(
        lambda: cuprnn.infer(w, x, lengths=next(lengths), tf32=tf32),
        lambda returned: {"y": workload.rows(returned[0]), "h": returned[1].h},
    )


def _stream(workload: Workload) -> Runner:
    stream, x_t = cuprnn.layers.Stream(workload.w, workload.shape.batch, tf32=workload.tf32), workload.x[0]
    return workload.runner(lambda: stream(x_t), lambda y: {"y": y})


def _empty_launch(workload: Workload) -> Runner:
    if workload.device == "cpu":
        raise cuprnn.Unsupported("it needs a GPU")
    kernel = workload.xp.RawKernel('extern "C" __global__ void nothing() {}', "nothing")
    return Runner(lambda: kernel((1,), (1,), ()))


_MODULES: dict[str, Contender] = {
    name: partial(pytorch.module, package, threads=False, state=True)
    for name, package in {"cuprnn": "cuprnn.torch", "torch.nn": "torch.nn"}.items()
}
# Each interface's shapes, modes and contenders.
_INTERFACES: dict[str, tuple[list[Shape], list[str], dict[str, Contender]]] = {
    "infer": ([_LONG], ["infer"], {"cuprnn": partial(_functional, "infer")}),
    "new-lengths": ([_LONG._replace(ragged=True)], ["infer"], {"cuprnn": _new_lengths}),
    "step": ([_SHORT], ["infer"], {"cuprnn": partial(_functional, "step")}),
    "Stream": ([_SHORT], ["infer"], {"cuprnn": _stream}),
    "forward-backward": ([_LONG], ["train"], {"cuprnn": partial(_functional, "train")}),
    "cuprnn.torch": ([_SHORT, _LONG], ["infer", "train"], _MODULES),
}


def _run(settings: Settings) -> Measured:
    for precision, name in itertools.product(settings.precisions, settings.chosen(_INTERFACES)):
        shapes, modes, contenders = _INTERFACES[name]
        for mode, shape in itertools.product([each for each in modes if each in settings.modes], shapes):
            case = Case("calls", shape, precision, mode, option=name)
            entries = Workload.entries(case, settings.device, contenders | {"launch": _empty_launch})
            yield case, in_turn(start(entries, settings.device), Method(settings.seconds, queued=_QUEUED))


_FIGURES = {"in launches": ("launch", "cuprnn"), "speed-up ×": ("cuprnn", "torch.nn")}
_VIEW = View("calls", "The host's time for a small call", _FIGURES, _CAPTION, option="interface", unit="µs")
SUITE = Suite(_run, [_VIEW], precisions=["float32"], modes=["infer", "train"], rows=list(_INTERFACES))
