"""From the layers of a file or of a live object to one model: which of them, in which order, and whether."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cuprnn._errors import Unsupported
from cuprnn.convert import _select, _wiring
from cuprnn.convert._assemble import Fields
from cuprnn.convert._combine import in_turn
from cuprnn.convert._found import Contents, Found, LayerInfo
from cuprnn.convert._wiring import Wiring
from cuprnn.spec import variant
from cuprnn.stack import Stack
from cuprnn.weights import Weights

_APART = (
    "Load each layer by itself, and do in your own code what the model does between them. "
    "If it does nothing there, cuprnn.Stack joins them"
)


class Model(NamedTuple):
    """Layers that run in turn. `wiring` is theirs as a whole: what feeds the first, and follows the last."""

    weights: Weights | Stack
    layers: list[Found]
    wiring: Wiring

    def check_one_mask(self) -> None:
        """For callers who get the weights alone, since a call gives its mask to every layer."""
        if (mask := self.wiring.mask) and mask.parts:
            lower, upper = self.layers[mask.parts - 1 : mask.parts + 1]
            raise ValueError(
                f"{lower.name!r} gets a mask from {mask.origin}, but {upper.name!r} gets no mask. "
                "`cuprnn run` and `convert` keep that. In Python, load each layer by itself; "
                "to mask all of them or none, join them with cuprnn.Stack"
            )


def pick(contents: Contents, layer: _select.Choice, overrides: Mapping[str, object]) -> Model:
    """The chosen layers of an object in memory."""
    _select.check_fields(overrides)
    if layer is None or not contents.layers:
        refuse_skipped(contents)
    if not contents.layers:
        raise ValueError("no recurrent layer was found in it")
    chain = chain_of(contents.layers, indices_of(contents.layers, layer), overrides)
    model = model_of(contents, chain)
    model.check_one_mask()
    return model


def refuse_skipped(contents: Contents) -> None:
    if reasons := [f"{name!r} is no layer of cuprnn's: {why}" for name, why in contents.skipped.items()]:
        raise Unsupported("; ".join(reasons))


def indices_of(layers: Sequence[LayerInfo], layer: _select.Choice) -> list[int]:
    """As `choose`, but no choice means all the layers where they are known to form one plain chain."""
    if layer is not None or len(layers) == 1:
        return _select.choose(layers, 0 if layer is None else layer)
    cause = ", and the file does not record how the model calls them"
    if all(info.wiring.sources is not None for info in layers[1:]):
        order = _in_order_of_calls(layers)
        if (gap := _gap(layers, order)) is None:
            return order
        cause = f", which are no plain chain, since {gap}"
    raise ValueError(
        f"there are {len(layers)} recurrent layers{cause}; pass layer, {_select.candidates(layers)}, "
        "or a list of those that run in turn"
    )


def _in_order_of_calls(layers: Sequence[LayerInfo]) -> list[int]:
    """A model may list its layers in another order than it calls them."""
    followers = {info.wiring.sources or (): index for index, info in enumerate(layers)}
    order = [followers[()]] if () in followers else []
    while order and (order[-1],) in followers and len(order) < len(layers):
        order.append(followers[order[-1],])
    return order if len(order) == len(layers) else list(range(len(layers)))


def _gap(layers: Sequence[LayerInfo], order: Sequence[int]) -> str | None:
    names, wirings = [info.name for info in layers], [info.wiring for info in layers]
    return next(
        filter(None, (_wiring.gap(names, wirings, *pair) for pair in itertools.pairwise(order))), None
    )


def chain_of(layers: Sequence[Found], indices: Sequence[int], overrides: Mapping[str, object]) -> list[Found]:
    """Each chosen layer as it runs in turn with the others, with the overrides applied."""
    if gap := _gap(layers, indices):
        raise ValueError(f"the layers do not form one stack: {gap}. {_APART}")
    chosen, chain, is_flipped = [layers[index] for index in indices], list[Found](), False
    for layer, share in zip(chosen, _shares(overrides, chosen), strict=True):
        layer = _select.overridden(_on_flipped_time(layer) if is_flipped else layer, share)
        if chain and layer.spec.input_size != chain[-1].spec.output_size:
            raise ValueError(
                f"the layers do not form one stack: {layer.name!r} takes {layer.spec.input_size} inputs, "
                f"but {chain[-1].name!r} gives {chain[-1].spec.output_size}"
            )
        is_flipped ^= layer.wiring.flips_y
        chain.append(layer)
    return chain


def _on_flipped_time(info: Found) -> Found:
    """The layer that does to x in its own order what this one does to x flipped."""
    if info.spec.bidirectional:
        raise ValueError(
            f"the layers do not form one stack: {info.name!r} is bidirectional, and gets its x flipped in "
            f"time by a layer that goes backwards. {_APART}"
        )
    return info.amended(spec=variant(info.spec, reverse=not info.spec.reverse))


def _shares(overrides: Mapping[str, object], layers: Sequence[LayerInfo]) -> list[Fields]:
    """The overrides for each layer. One value goes to those that leave the field open, or else to all."""
    shares: list[Fields] = [{} for _ in layers]
    for field, value in overrides.items():
        if isinstance(value, list | tuple):
            takers = dict(enumerate(_one_each(field, value, layers)))
        else:
            undecided = [at for at, info in enumerate(layers) if _select.is_open(info, field)]
            takers = dict.fromkeys(undecided or range(len(layers)), value)
        for index, own in takers.items():
            shares[index][field] = own
    return shares


def _one_each(field: str, values: Sequence[object], layers: Sequence[LayerInfo]) -> Sequence[object]:
    """Only `merge` may differ within an entry that is itself a stack."""
    counts = [info.spec.num_layers if field == "merge" else 1 for info in layers]
    if len(values) != sum(counts):
        raise ValueError(f"{field} must be one value or {sum(counts)}, one per layer; got {values}")
    rest = iter(values)
    return [list(itertools.islice(rest, count)) for count in counts] if field == "merge" else values


def model_of(contents: Contents, chain: list[Found]) -> Model:
    """Read the weights."""
    wiring = _wiring.joined([layer.wiring for layer in chain])
    is_saved_stack = contents.is_stack and len(chain) == len(contents.layers)
    apart = is_saved_stack or bool(wiring.mask and wiring.mask.parts)
    return Model(in_turn([layer.weights() for layer in chain], apart=apart), chain, wiring)
