"""What a file of weights alone still shows of its model, by names, order and widths."""

import bisect
import collections
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from cuprnn.convert._found import Found, Stored
from cuprnn.convert._wiring import Other

_MOST_NEIGHBOURS = 64
_NUMBER = re.compile(r"(\d{1,9})(?=[./]|\Z)")
_IN_ORDER = re.compile(r"(layers[_/]|layer_with_weights-)\d")  # the members of a Flax or a Keras model
_ON_THE_INPUT = ("kernel", "scale", "gamma")
_BACKWARDS = re.compile(r"backward|(?<![a-z])(bwd?|rev(ersed?)?)(?![a-z])", re.IGNORECASE)


def with_named_direction(layer: Found, name: str) -> Found:
    """A layer with such a name goes backwards, or else its model flips x. Only its user knows which."""
    if layer.spec.bidirectional or layer.spec.reverse or not _BACKWARDS.search(name):
        return layer
    why = f"the file does not record it, but the name {name!r} says that it runs backwards"
    return layer.respecified(reverse=True).adding(assumed={"reverse": why})


def with_merge_checked(layer: Found, follower: Found | Stored) -> Found:
    """The width that the next layer takes tells a concatenation from the other merges."""
    size, width = layer.spec.state_size, _input_width(follower)
    is_maybe_parallel = isinstance(follower, Found) and layer.spec.input_size == width == size
    if "merge" not in layer.assumed or width not in (size, 2 * size) or is_maybe_parallel:
        return layer
    if width != size:
        return layer.respecified(merge="concat")
    why = f"what follows it takes {size} features, so its directions are not concatenated"
    return layer.respecified(merge="sum").adding(assumed={"merge": why})


def with_merges_checked(
    layers: Sequence[Found], paths: Sequence[str], arrays: Mapping[str, Stored]
) -> list[Found]:
    """The same where the paths show the order. Elsewhere the others must take just one of the widths."""
    takers: list[tuple[str, Found | Stored]] = [*zip(paths, layers, strict=True)]
    takers += [(path, array) for path, array in arrays.items() if path.endswith(_ON_THE_INPUT)]
    ordered = sorted(
        (pair for pair in takers if _IN_ORDER.match(pair[0])), key=lambda p: counting_order(p[0])
    )
    followers = {path: follower for (path, _), (_, follower) in itertools.pairwise(ordered)}
    by_width, checked = collections.defaultdict(list), []
    for _, taker in takers:
        by_width[_input_width(taker)].append(taker)
    for path, layer in zip(paths, layers, strict=True):
        size, follower = layer.spec.state_size, followers.get(path)
        if not _IN_ORDER.match(path):
            narrow, wide = (
                next((each for each in by_width[width] if each is not layer), None)
                for width in (size, 2 * size)
            )
            follower = None if narrow and wide else narrow or wide
        checked.append(with_merge_checked(layer, follower) if follower else layer)
    return checked


def _input_width(taker: Found | Stored) -> int:
    """A kernel is (..., inputs, outputs), and a normalisation has a value for each input."""
    return taker.spec.input_size if isinstance(taker, Found) else (*taker.shape[-2:], 0)[0]


def with_numbered_neighbours(
    layers: Sequence[Found], paths: Sequence[str], arrays: Iterable[str]
) -> list[Found]:
    """For weights alone: a container numbers its members, so `net.1.weight` lies between `net.0` and `net.2`.

    Args:
        layers: In the file's order.
        paths: The full name of each.
        arrays: The full names of the other arrays.
    """
    names, wired = sorted(arrays), list(layers[:1])
    members: dict[str, list[tuple[int, str]]] = {}
    for layer, pair in zip(layers[1:], itertools.pairwise(paths), strict=True):
        stem = os.path.commonprefix(pair).rstrip("0123456789")  # noqa: RUF071
        first, last = (_NUMBER.match(path, len(stem)) for path in pair)
        if first and last and layer.wiring.sources is None:
            if stem not in members:
                members[stem] = _members(names, stem)
            start, stop = (bisect.bisect(members[stem], (n,)) for n in (int(first[1]), int(last[1]) + 1))
            between = members[stem][start : min(stop, start + _MOST_NEIGHBOURS)]
            layer = layer.rewired(before=layer.wiring.before or tuple(Other(n, "") for _, n in between))
        wired.append(layer)
    return wired


def _members(names: Sequence[str], stem: str) -> list[tuple[int, str]]:
    """The modules whose names go on from `stem` with a number, by that number."""
    nearby = names[bisect.bisect_left(names, f"{stem}0") : bisect.bisect_left(names, f"{stem}:")]
    numbers = ((_NUMBER.match(name, len(stem)), name) for name in nearby)
    return sorted({(int(number[1]), module_of(name)) for number, name in numbers if number})


def module_of(array: str) -> str:
    """An array's name without its last part."""
    return array[: max(array.rfind("."), array.rfind("/"), 0)] or array


def counting_order(name: str) -> list[str]:
    """A key that sorts `rnn.2` before `rnn.10`."""
    return [piece.zfill(10) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]
