"""`Settings`: all of a call that is neither a tensor nor a size, and the text that a graph holds it as."""

import dataclasses
import inspect
import json
from typing import Any, NamedTuple

from cuprnn._arrays import FLOAT32
from cuprnn._cache import cached
from cuprnn._compiler.stored import Limits
from cuprnn._core.checkpoint import spacing
from cuprnn._core.outputs import checked_output
from cuprnn._steps import has_noise, state_names
from cuprnn.backends import interface
from cuprnn.backends.interface import Given, Task
from cuprnn.spec import Spec, plain_fields, restored_fields


class _SymbolicTask(Task):
    @property
    def sizes(self) -> dict[str, int]:
        """Past the cache, since a symbolic size has no hash."""
        return inspect.unwrap(interface._sizes)(self.spec, self.given) if self.given else {}


class Settings(NamedTuple):
    """Attributes:
    masks: Whether dropout and zoneout draw masks. If not, the dropouts are 0.
    output: The states and taps that are asked for by name. `None` wants none, and y is then 0 wide.
    checkpoint: As `Signature` has it.
    """

    spec: Spec
    masks: bool
    dropout: float
    recurrent_dropout: float
    zoneout: float
    backend: str
    output: tuple[str, ...] | None
    checkpoint: int
    tf32: bool
    deterministic: bool

    @property
    def draws(self) -> bool:
        """Whether the seed matters."""
        return self.masks or has_noise(self.spec)

    @property
    def further_outputs(self) -> tuple[str, ...]:
        """Those that follow y among the results."""
        return tuple(name for name in self.output or () if name != state_names(self.spec)[0])

    def task(self, given: tuple[Given, ...]) -> Task:
        """One that knows the shapes of the results, for symbolic sizes too, and nothing else."""
        return _SymbolicTask(self.spec, FLOAT32, "cpu", "infer", outputs=self.further_outputs, given=given)


def checked_options(spec: Spec, options: tuple[Any, ...]) -> tuple[Any, ...]:
    """A module's `_options` as the fields of `Settings` from `masks` to `checkpoint`."""
    masks, *rates, backend, output, checkpoint = options
    output, checkpoint = checked_output(spec, output), spacing.checked(checkpoint)
    # With checkpoints, y would be all of the call's own memory that grows with T.
    names = None if output == "last" and checkpoint else () if isinstance(output, str) else output
    return bool(masks), *map(float, rates), backend, names, checkpoint


def describe(spec: Spec) -> str:
    """JSON from which another process can make the spec, without an own cell's class."""
    defaults = {field.name: field.default for field in dataclasses.fields(Spec)}
    fields = plain_fields(spec).items()
    return json.dumps({name: value for name, value in fields if value != defaults.get(name, ())})


@cached()
def described(description: str) -> Spec:
    """The inverse of `describe`."""
    return Spec(**restored_fields(json.loads(description), Limits()))


@cached()
def to_text(description: str, *options: Any) -> str:
    """`options` are the fields of `Settings` after the spec. Exported programs hold this text."""
    named = dict(zip(Settings._fields[1:], options, strict=True))
    return json.dumps({"spec": json.loads(description)} | named)


@cached()
def from_text(text: str) -> Settings:
    named = {"output": [], "checkpoint": 0} | json.loads(text)  # release 0.1 wrote neither
    named["output"] = named["output"] if named["output"] is None else tuple(named["output"])
    return Settings(described(json.dumps(named.pop("spec"))), **named)


@cached()
def changed(text: str, members: int | None = None, **options: object) -> str:
    """The same with other options, or for an ensemble of `members`."""
    named = json.loads(text) | options
    named["spec"] |= {} if members is None else {"ensemble": members}
    return json.dumps(named)
