"""Choosing among the layers of an object in memory, as `load` does among those of a file."""

from collections.abc import Mapping
from typing import Any

from cuprnn._errors import Unsupported
from cuprnn.convert import _select
from cuprnn.convert._found import Contents, LayerInfo
from cuprnn.convert._load import _shares
from cuprnn.weights import Weights


def pick(
    contents: Contents, layer: _select.Choice, overrides: Mapping[str, Any], *, is_stack: bool
) -> tuple[Weights, list[LayerInfo]]:
    """The chosen layers as one stack. With `is_stack`, no choice means all of them."""
    _select.check_fields(overrides)
    if contents.skipped and (layer is None or not contents.layers):
        raise Unsupported(
            "; ".join(f"{name!r} is no layer of cuprnn's: {why}" for name, why in contents.skipped.items())
        )
    if not contents.layers:
        raise ValueError("no recurrent layer was found in it")
    infos = [found.info for found in contents.layers]
    indices = list(range(len(infos))) if layer is None and is_stack else _select.choose(infos, layer)
    shares = _shares(overrides, [infos[index].spec.num_layers for index in indices])
    chosen = [_select.overridden(infos[i], share) for i, share in zip(indices, shares, strict=True)]
    try:
        _select.stacked_spec([info.spec for info in chosen])
    except ValueError as error:
        raise ValueError(f"layers {[info.name for info in chosen]} do not form one stack: {error}") from None
    pairs = zip(indices, chosen, strict=True)
    return _select.stacked(
        [_select.with_spec(contents.layers[i].read(), info.spec) for i, info in pairs]
    ), chosen
