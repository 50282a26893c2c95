"""Finding each layer's `Wiring`, by following a model's layers from call to call."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from cuprnn.convert._found import Found
from cuprnn.convert._wiring import Mask, Other

_Key = TypeVar("_Key")
_MOST_SOURCES = 16  # in a residual network each layer has all earlier ones as sources


@dataclass(eq=False)
class Value:
    """What one layer hands to another.

    Attributes:
        origin: What made it, in words.
        sources: As in `Wiring`.
        other: The layer that made it, unless that is a recurrent one.
        inputs: What that layer took.
        mask: The mask that travels with it.
        axes: Their order, if a recurrent layer made it.
    """

    origin: str
    sources: tuple[int, ...] | None = ()
    other: Other | None = None
    inputs: Sequence["Value"] = ()
    mask: Mask | None = None
    axes: str = ""


def unknown() -> Value:
    """The input of a part of a model, where the file does not show what calls that part."""
    return Value("the caller", sources=None)


class Network(Generic[_Key]):
    """A reader calls `other` and `recurrent` in the order in which the model runs its layers."""

    def __init__(self, layers: Mapping[_Key, Found]) -> None:
        self._layers, self._indices = list(layers.values()), {key: index for index, key in enumerate(layers)}
        self._calls: dict[int, dict[str, Any]] = {}
        self._others: dict[Value, int] = {}  # each with its place in the model
        self._listed: set[Value] = set()

    def other(self, other: Other, inputs: Sequence[Value], mask: Mask | None = None) -> Value:
        known = [x.sources for x in inputs if x.sources is not None]
        sources = tuple(sorted(set().union(*known))[-_MOST_SOURCES:]) if known or not inputs else None
        value = Value(str(other), sources, other, inputs, mask)
        self.use([*inputs, value])
        return value

    def use(self, values: Iterable[Value]) -> None:
        """A value that a reader made itself, such as a final state, is listed once something takes it."""
        for value in values:
            self._others.setdefault(value, len(self._others))

    def recurrent(self, key: _Key, x: Value, **fields: Any) -> Value:
        """That layer's y. `fields` are those of `Wiring` that the layer itself settles."""
        info = self._layers[index := self._indices[key]]
        if index in self._calls:
            return self.other(Other(info.name, "another call of"), [x], x.mask)
        axes = fields.get("axes", info.wiring.axes)
        if x.axes and axes and x.axes != axes:
            x = self.other(Other("", f"a change of axes from {x.axes} to {axes}"), [x])
        self._calls[index] = {"sources": x.sources, "before": self._leading_to(x), **fields}
        return Value(repr(info.name), (index,), axes=axes)

    def leave_out(self, value: Value) -> None:
        """For a layer that `Wiring` describes in another way, as it does one that only makes a mask."""
        self._listed.add(value)

    def _leading_to(self, x: Value) -> tuple[Other, ...]:
        """What several layers share is listed whole for the first, and by its last layer for the rest."""
        met, waiting = set[Value](), [x]
        while waiting:
            value = waiting.pop()
            met.add(value)
            if value not in self._listed:
                self._listed.add(value)
                waiting += value.inputs
        return tuple(v.other for v in sorted(met, key=lambda v: self._others.get(v, 0)) if v.other)

    def wired(self) -> list[Found]:
        """The layers with their wiring. Those that were never called stay as they are."""
        after: dict[int, list[Other]] = {index: [] for index in self._calls}
        for value in self._others:
            if after and value.other and value.sources is not None and value not in self._listed:
                after[max(value.sources or [next(reversed(after))])].append(value.other)
        return [
            layer.rewired(**self._calls[at], after=tuple(after[at])) if at in after else layer
            for at, layer in enumerate(self._layers)
        ]


def in_sequence(model: Iterable[Found | Other], *, is_recorded: bool = True, **fields: Any) -> list[Found]:
    """The recurrent layers of a model in which each layer feeds the next, with their wiring.

    Args:
        model: All its layers, in order.
        is_recorded: `False` where the file shows only an order of weights.
        **fields: Fields of `Wiring` that all the layers share.
    """
    layers: list[Found] = []
    others: list[Other] = []
    for layer in model:
        if isinstance(layer, Other):
            others.append(layer)
            continue
        sources = ((len(layers) - 1,) if layers else ()) if is_recorded else None
        layers.append(layer.rewired(sources=sources, before=tuple(others), **fields))
        others = []
    return [*layers[:-1], *(top.rewired(after=tuple(others)) for top in layers[-1:])]
