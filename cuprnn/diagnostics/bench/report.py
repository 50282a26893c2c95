"""`Report`: the results of a run, and their JSON."""

import contextlib
import json
import platform
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import cuprnn
from cuprnn import _arrays
from cuprnn._writing import replacing
from cuprnn.backends.cudnn import library
from cuprnn.diagnostics.bench.shapes import Shape

_FORMAT = 1
_OPTIONAL_FIELDS = ("first_seconds", "moved_bytes")  # left out when empty, as the first reports have none
_Record = TypeVar("_Record")


class Case(NamedTuple):
    """What contenders are compared on.

    Attributes:
        suite: The suite, or the part of one, that makes a table.
        factor: The steps of `shape` are this many times its usual ones.
        option: Which row of that table it is, where the shape does not say.
        floor_seconds: The least time that the GPU could take.
        moved_bytes: Where bandwidth is measured, what each contender reads and writes.
    """

    suite: str
    shape: Shape
    precision: str
    mode: str
    factor: float = 1.0
    option: str = ""
    floor_seconds: float | None = None
    moved_bytes: int | None = None


class Outcome(NamedTuple):
    """How a contender did. Only `"ok"` has a time.

    Attributes:
        status: `"ok"`, `"skipped"` or `"failed"`.
        note: Why it was skipped or failed.
        seconds: The median time from the call until the device has finished, unless its table says otherwise.
        peak_bytes: The most memory that a call holds beyond its arguments.
        error: The largest relative error of its results.
        rough: An error is beyond the tolerance, though too small to be a wrong result.
        first_seconds: For a whole job, the time of its first pass, which compiles.
    """

    status: str
    note: str = ""
    seconds: float | None = None
    repeats: int = 0
    peak_bytes: int | None = None
    error: float | None = None
    rough: bool = False
    first_seconds: float | None = None


Outcomes = dict[str, Outcome]


@dataclass
class Report:
    machine: dict[str, str]
    cases: dict[Case, Outcomes] = field(default_factory=dict)

    @property
    def failures(self) -> int:
        return sum(outcome.status == "failed" for each in self.cases.values() for outcome in each.values())

    def to_json(self) -> str:
        cases = [
            _fields(case)
            | {"shape": case.shape._asdict()}
            | {"contenders": {name: _fields(outcome) for name, outcome in outcomes.items()}}
            for case, outcomes in self.cases.items()
        ]
        return json.dumps({"format": _FORMAT, "machine": self.machine, "cases": cases}, indent=1)

    def save(self, path: Path) -> None:
        with replacing(path) as draft:
            draft.write_text(self.to_json(), encoding="utf-8")


def read(paths: list[Path]) -> Report:
    """Saved reports as one. Where two have the same case, the later one's is taken whole."""
    merged = Report({})
    for path in paths:
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] != _FORMAT:
                raise ValueError(f"its format is {saved['format']}")
            for name, value in saved["machine"].items():
                _check_type(name, value, str)
                known = merged.machine.setdefault(name, value)
                if value not in known.split(" / "):
                    merged.machine[name] = f"{known} / {value}"
            merged.cases |= dict(map(_read_case, saved["cases"]))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise cuprnn.Error(f"{path} is not a report of `cuprnn bench`: {cause:.200}") from error
    return merged


def describe_machine(device: str) -> dict[str, str]:
    import importlib.metadata  # here, to keep --help quick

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
    for name, package in {"PyTorch": "torch", "JAX": "jax", "ONNX Runtime": "onnxruntime"}.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(package)
    return found


def _fields(record: Case | Outcome) -> dict[str, Any]:
    given = record._asdict().items()
    return {name: value for name, value in given if value is not None or name not in _OPTIONAL_FIELDS}


def _read_case(fields: dict[str, Any]) -> tuple[Case, Outcomes]:
    outcomes = {name: _record(Outcome, outcome) for name, outcome in fields.pop("contenders").items()}
    return _record(Case, fields | {"shape": _record(Shape, fields["shape"])}), outcomes


def _record(kind: type[_Record], fields: dict[str, Any]) -> _Record:
    """A named tuple whose fields have the types that it declares. Null is empty text, where that is usual."""
    defaults, types = vars(kind)["_field_defaults"], get_type_hints(kind)
    given = {name: value for name, value in fields.items() if value is not None or defaults.get(name) != ""}
    record = kind(**given)
    for name, value in given.items():
        _check_type(name, value, types[name])
    return record


def _check_type(name: str, value: Any, declared: Any) -> None:
    choices = get_args(declared) if isinstance(declared, UnionType) else (declared,)
    types = tuple(get_origin(choice) or choice for choice in choices)
    if not isinstance(value, (*types, int) if float in types else types):  # JSON may write 1.0 as 1
        raise TypeError(f"{name} must be {types[0].__name__}; got {json.dumps(value)}")
