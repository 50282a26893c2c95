"""`Report`: the results of a run, and their JSON."""

import importlib.metadata
import json
import platform
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cuprnn
from cuprnn import _arrays
from cuprnn.backends.cudnn import library
from cuprnn.diagnostics.bench.measure import Outcome
from cuprnn.diagnostics.bench.shapes import Shape

_FORMAT = 1


class Case(NamedTuple):
    """What contenders are compared on.

    Attributes:
        suite: `"shapes"`, `"options"` or `"stream"`.
        factor: The steps of `shape` are this many times its usual ones.
        option: In the suite of options, which one.
        floor_seconds: The least time that the GPU could take.
    """

    suite: str
    shape: Shape
    precision: str
    mode: str
    factor: float = 1.0
    option: str = ""
    floor_seconds: float | None = None


@dataclass
class Report:
    machine: dict[str, str]
    cases: dict[Case, dict[str, Outcome]] = field(default_factory=dict)

    @property
    def failures(self) -> int:
        return sum(outcome.status == "failed" for each in self.cases.values() for outcome in each.values())

    def to_json(self) -> str:
        cases = [
            case._asdict()
            | {"shape": case.shape._asdict()}
            | {"contenders": {name: outcome._asdict() for name, outcome in outcomes.items()}}
            for case, outcomes in self.cases.items()
        ]
        return json.dumps({"format": _FORMAT, "machine": self.machine, "cases": cases}, indent=1)

    def save(self, path: Path) -> None:
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(self.to_json(), encoding="utf-8")
        partial.replace(path)


def read(paths: list[Path]) -> Report:
    """Saved reports as one. Where two have the same case, the later one's is taken whole."""
    merged = Report({})
    for path in paths:
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
            if saved["format"] != _FORMAT:
                raise ValueError(f"its format is {saved['format']}")
            for name, value in saved["machine"].items():
                known = merged.machine.setdefault(name, value)
                if value not in known.split(" / "):
                    merged.machine[name] = f"{known} / {value}"
            merged.cases |= dict(map(_read_case, saved["cases"]))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise cuprnn.Error(f"{path} is not a report of `cuprnn bench`: {error!r}") from error
    return merged


def describe_machine(device: str) -> dict[str, str]:
    found = {"device": f"CPU ({platform.machine()})", "cuprnn": cuprnn.__version__}
    if device != "cpu":
        cupy = _arrays.cupy()
        found["device"] = cupy.cuda.runtime.getDeviceProperties(int(device[5:]))["name"].decode()
        cuda = cupy.cuda.runtime.runtimeGetVersion()
        found |= {"CuPy": cupy.__version__, "CUDA": f"{cuda // 1000}.{cuda % 1000 // 10}"}
        try:
            found["cuDNN"] = ".".join(map(str, library.version()))
        except cuprnn.Unsupported:
            found["cuDNN"] = "absent"
    try:
        return found | {"PyTorch": importlib.metadata.version("torch")}
    except importlib.metadata.PackageNotFoundError:
        return found


def _read_case(fields: dict[str, Any]) -> tuple[Case, dict[str, Outcome]]:
    outcomes = {name: Outcome(**outcome) for name, outcome in fields.pop("contenders").items()}
    return Case(shape=Shape(**fields.pop("shape")), **fields), outcomes
