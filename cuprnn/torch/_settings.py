"""`Settings`: all of a call that is neither a tensor nor a size, and the text that a graph holds it as."""

import dataclasses
import json
from typing import Any, NamedTuple

from cuprnn._cache import cached
from cuprnn._compiler.stored import Limits
from cuprnn._steps import has_noise
from cuprnn.spec import Spec, plain_fields, restored_fields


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
    fields = plain_fields(spec).items()
    return json.dumps({name: value for name, value in fields if value != defaults.get(name, ())})


@cached()
def to_text(description: str, *options: Any) -> str:
    """`options` are the fields of `Settings` after the spec. Exported programs hold this text."""
    named = dict(zip(Settings._fields[1:], options, strict=True))
    return json.dumps({"spec": json.loads(description)} | named)


@cached()
def from_text(text: str) -> Settings:
    named = json.loads(text)
    return Settings(Spec(**restored_fields(named.pop("spec"), Limits())), **named)


@cached()
def changed(text: str, members: int | None = None, **options: object) -> str:
    """The same with other options, or for an ensemble of `members`."""
    named = json.loads(text) | options
    named["spec"] |= {} if members is None else {"ensemble": members}
    return json.dumps(named)
