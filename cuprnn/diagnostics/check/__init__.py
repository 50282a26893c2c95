"""`cuprnn check`: probe each part of the installation in a child process, and explain what fails."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from cuprnn.diagnostics.check import agreement, components
from cuprnn.diagnostics.check.diagnosis import Machine, diagnose
from cuprnn.diagnostics.check.isolation import Child
from cuprnn.spec import GATE_LETTERS

_NEEDS = {
    "reference": ("launch",),
    "cudnn": ("launch", "cuDNN"),
    "fused": ("launch", "cuda-bindings", "llvmlite"),
}


class Probe(NamedTuple):
    name: str
    function: Callable[..., components.Finding]
    arguments: tuple[Any, ...] = ()
    needs: tuple[str, ...] = ()


@dataclass
class Outcome:
    """What one probe found. Its fields are the keys of the command's JSON."""

    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    paths: list[str] = field(default_factory=list)  # what was first seen loaded at this probe
    cause: str | None = None
    repair: list[str] = field(default_factory=list)


def probes(gpu: bool) -> list[Probe]:
    """What to try, in order."""
    found = [Probe("cuprnn", components.package), Probe("NumPy", components.numpy)]
    if gpu:
        found += [
            Probe("driver", components.driver),
            Probe("GPU", components.devices, needs=("driver",)),
            Probe("CuPy", components.cupy),
            Probe("NVRTC", components.nvrtc, needs=("CuPy",)),
            Probe("cuBLAS", components.cublas, needs=("CuPy",)),
            Probe("cuDNN", components.cudnn, needs=("CuPy",)),
            Probe("cuda-bindings", components.bindings, needs=("CuPy",)),
            Probe("llvmlite", components.llvmlite),
            Probe("launch", components.launch, needs=("GPU", "NVRTC", "cuBLAS")),
        ]
    found += [Probe(f"cpu {cell} float32", agreement.on_cpu, (cell,)) for cell in GATE_LETTERS]
    # The fused back end compiles once for each of these, so one cell stands for the other types.
    # float64 runs as a scan.
    cases = [*((cell, "float32") for cell in GATE_LETTERS), ("lstm", "float16"), ("lstm", "float64")]
    if gpu:
        found += [
            Probe(" ".join((backend, *case)), agreement.on_gpu, (backend, *case), needs)
            for backend, needs in _NEEDS.items()
            for case in cases
        ]
        found += [
            Probe("fused single step", agreement.at_size, (1, 5, 24), _NEEDS["fused"]),
            Probe("fused large batch", agreement.at_size, (3, 1536, 384), _NEEDS["fused"]),
        ]
    return found


def run(wanted: Iterable[Probe]) -> Iterator[Outcome]:
    """Each probe's outcome, as soon as it is known."""
    passed: set[str] = set()
    seen: set[str] = set()
    machine = Machine()
    with Child() as child:
        for probe in wanted:
            if missing := [name for name in probe.needs if name not in passed]:
                yield Outcome(probe.name, "skipped", f"needs {' and '.join(missing)}")
                continue
            reply = child.call(probe.function, *probe.arguments)
            finding = reply.value or components.Finding("")
            paths = sorted({*finding.paths, *reply.libraries} - seen)
            seen.update(paths)
            if reply.error is not None:
                cause, repair = diagnose(probe.name, f"{reply.error}\n{reply.output}", machine)
                yield Outcome(probe.name, "failed", reply.summary(), paths, cause, repair)
            else:
                passed.add(probe.name)
                machine = machine._replace(**finding.facts or {})
                yield Outcome(probe.name, "ok", finding.detail, paths)


def works(outcomes: Iterable[Outcome]) -> bool:
    """A probe is skipped only after a failure."""
    return all(outcome.status != "failed" for outcome in outcomes)
