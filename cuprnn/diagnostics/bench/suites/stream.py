"""One step at a time: a `Stream` against `torch.nn`. An outcome's time is for all the steps."""

from cuprnn.diagnostics.bench.contenders import own, pytorch
from cuprnn.diagnostics.bench.shapes import Shape
from cuprnn.diagnostics.bench.suites.suite import Measured, Settings, Suite
from cuprnn.diagnostics.bench.table import View
from cuprnn.diagnostics.bench.workload import Workload

_SHAPES = [Shape("stream", "lstm", layers=3, input=192, hidden=160, batch=1, steps=200)]
_CONTENDERS = {"Stream": own.stream, "torch.nn": pytorch.stepped}
_CAPTION = "Queued steps are waited for once, at the end; awaited ones each finish before the next."


def _run(settings: Settings) -> Measured:
    for case in settings.cases("stream", ["queued", "awaited"]):
        if case.shape.directions == 2 or case.shape.ragged:
            raise ValueError(
                f"--stream needs one direction and equal lengths, which {case.shape.name} has not"
            )
        yield case, settings.measure(Workload.entries(case, settings.device, _CONTENDERS))


_VIEW = View(
    "stream", "Streaming, a step", {"speed-up ×": ("Stream", "torch.nn")}, _CAPTION, unit="µs a step"
)
SUITE = Suite(_run, [_VIEW], _SHAPES, ["float16", "float32"], on_cpu=_SHAPES)
