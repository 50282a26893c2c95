"""Joining layers that a model keeps apart: two directions into one layer, layers into one stack."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from cuprnn.convert._assemble import assemble, parts_of, weights_dtype
from cuprnn.convert._found import Found, LayerInfo
from cuprnn.convert._select import stacked, stacked_spec, with_spec
from cuprnn.convert._wiring import Other
from cuprnn.spec import Spec, variant


def amended(found: Found, **changes: Any) -> Found:
    """The same arrays with other fields of `LayerInfo`."""
    info = dataclasses.replace(found.info, **changes)
    return Found(info, lambda: with_spec(found.read(), info.spec))


def respecified(found: Found, **fields: Any) -> Found:
    """The same arrays with these fields of `Spec`, which are then no longer assumed."""
    assumed = {field: why for field, why in found.info.assumed.items() if field not in fields}
    return amended(found, spec=variant(found.info.spec, **fields), assumed=assumed)


def rewired(found: Found, **fields: Any) -> Found:
    """The same layer with these fields of `Wiring`."""
    wiring = dataclasses.replace(found.info.wiring, **fields)
    return found._replace(info=dataclasses.replace(found.info, wiring=wiring))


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
        layers.append(rewired(layer, sources=sources, before=tuple(others), **fields))
        others = []
    return [*layers[:-1], *(rewired(top, after=tuple(others)) for top in layers[-1:])]


def join_directions(name: str, forward: Found, backward: Found, merge: str = "concat") -> list[Found]:
    """One bidirectional layer, or `name/forward` and `name/backward` where no `Spec` covers both."""
    spec = forward.info.spec
    if spec.reverse or spec.num_layers > 1 or backward.info.spec != dataclasses.replace(spec, reverse=True):
        note = f"one side of {name!r}: run both sides on the same input and merge them by {merge!r}"
        sides = {"forward": forward, "backward": backward}
        return [
            amended(side, name=f"{name}/{label}", notes=(*side.info.notes, note))
            for label, side in sides.items()
        ]
    info = _joint(name, dataclasses.replace(spec, bidirectional=True, merge=merge), [forward, backward])
    return [Found(info, lambda: assemble(info.spec, parts_of(forward.read()) + parts_of(backward.read())))]


def join_stack(name: str, layers: Sequence[Found]) -> list[Found]:
    """One stack, or `name/0`, `name/1` and so on where no `Spec` covers them all."""
    try:
        spec = stacked_spec([layer.info.spec for layer in layers])
    except ValueError:
        return [amended(layer, name=f"{name}/{index}") for index, layer in enumerate(layers)]
    return [Found(_joint(name, spec, layers), lambda: stacked([layer.read() for layer in layers]))]


def _joint(name: str, spec: Spec, members: Sequence[Found]) -> LayerInfo:
    infos = [member.info for member in members]
    return LayerInfo(
        name,
        spec,
        weights_dtype(*(info.dtype for info in infos)),
        assumed={field: why for info in infos for field, why in info.assumed.items()},
        unsupported={field: why for info in infos for field, why in info.unsupported.items()},
        notes=tuple(dict.fromkeys(note for info in infos for note in info.notes)),
        wiring=infos[0].wiring,
    )
