"""`Settings`: all of a call that is neither a tensor nor a size, and the text that a graph holds it as."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

from cuprnn._compiler.stored import Limits
from cuprnn.cells import _stored
from cuprnn.spec import Spec, cell_name, has_noise, steps_of


class Settings(NamedTuple):
    """Attributes:
    masks: Whether dropout and zoneout draw masks. If not, the dropouts are 0.
    """

    spec: Spec
    masks: bool
    dropout: float
    recurrent_dropout: float
    zoneout: float
    backend: str
    tf32: bool
    deterministic: bool

    @property
    def draws(self) -> bool:
        """Whether the seed matters."""
        return self.masks or has_noise(self.spec)


def describe(spec: Spec) -> str:
    """JSON from which another process can make the spec, without an own cell's class."""
    defaults = {field.name: field.default for field in dataclasses.fields(Spec)}
    named = vars(spec) | {"cell": cell_name(spec)}
    fields = {name: value for name, value in named.items() if value != defaults[name]}
    return json.dumps(fields | ({"traces": _stored.to_data(steps)} if (steps := steps_of(spec)) else {}))


@functools.lru_cache(maxsize=256)
def to_text(description: str, *options: Any) -> str:
    """`options` are the fields of `Settings` after the spec. Exported programs hold this text."""
    named = dict(zip(Settings._fields[1:], options, strict=True))
    return json.dumps({"spec": json.loads(description)} | named)


@functools.lru_cache(maxsize=256)
def from_text(text: str) -> Settings:
    named = json.loads(text)
    fields = named.pop("spec")
    if "traces" in fields:
        traces = fields.pop("traces")
        fields["cell"] = _stored.from_data(fields["cell"], fields["hidden_size"], traces, Limits())
    return Settings(Spec(**fields), **named)


@functools.lru_cache(maxsize=256)
def with_members(text: str, count: int) -> str:
    """The same for an ensemble of `count`."""
    named = json.loads(text)
    named["spec"]["ensemble"] = count
    return json.dumps(named)
