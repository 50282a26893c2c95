"""The layout of `.keras` and `.weights.h5`, in which a path follows the attributes of Python objects.

A layer's group is named after its class and numbered, so `layers/lstm_1` may hold the layer named `lstm`.
"""

import collections
import re
from collections.abc import Callable, Collection, Iterator, Mapping

from cuprnn.convert._formats.keras.calls import acts, in_file_order, wired
from cuprnn.convert._formats.keras.config import Config
from cuprnn.convert._formats.keras.describe import Cell, Sides, configured, guessed
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import check_depth
from cuprnn.convert._paths import Parts
from cuprnn.convert._wiring import Other

_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")  # the second is Keras 2.12's and 2.13's
_SIDES = ("forward_layer", "backward_layer")
_STANDARD_CELL = re.compile(r"(lstm|gru|simple_rnn)_cell(_\d+)?")
_TRAINING_STATE = ("optimizer", "metrics", "_metrics", "compiled_metrics", "_compile_metrics")


def read(tree: "Tree", model: Config, version: str | None) -> Contents:
    configs = dict(tree.match(model, ()))
    held = {path: sides for path in tree.layer_paths() if (sides := tree.sides(path))}
    members: list[Found | Other] = []
    taken = set()
    for path in tree.in_order({*held, *tree.other_layers(held)}, list(configs)):
        if path not in held:
            members.append(Other(tree.name(path, configs), ""))
            continue
        config, sides, name = configs.get(path), held[path], tree.name(path, configs)
        if config is not None and config.is_recurrent and config.is_standard:
            members += configured(name, config, sides, version)
        elif not (config and config.is_recurrent) and all(c.is_whole for cells in sides for c in cells):
            members += guessed(name, sides, version, **tree.doubt(path))
        else:
            members.append(Other(name, ""))
            continue
        taken |= {array for cells in sides for cell in cells for array in cell.arrays}
    recurrent = {path: config for path, config in configs.items() if config.is_recurrent}
    # A layer that two models share is saved only once.
    saved = {config.name for path, config in recurrent.items() if path in held}
    skipped = {
        tree.name(path, configs): config.refusal
        for path, config in recurrent.items()
        if not config.is_standard or config.name not in saved
    }
    tensors = {}
    for path, array in tree.arrays.items():
        if array not in taken and path[0] not in _TRAINING_STATE:
            key = f"{tree.name(path[:-2], configs)}/{path[-1]}".lstrip("/")
            tensors[key if path[-2:-1] == ("vars",) and key not in tensors else "/".join(path)] = array
    return wired(in_file_order(members, tensors, skipped), model, version)


class Tree:
    """The saved objects: which lie below which, and the variables of each.

    Args:
        arrays: By their paths.
        offsets: Where in the file each group and array lies.
        name_at: The name that a group records.
    """

    def __init__(
        self,
        arrays: Mapping[Parts, Stored],
        offsets: Mapping[Parts, int],
        name_at: Callable[[Parts], str | None] = lambda path: None,
    ) -> None:
        self.arrays, self._offsets, self._name_at = arrays, offsets, name_at
        self._children: dict[Parts, dict[str, None]] = collections.defaultdict(dict)
        for path in sorted(offsets, key=arrays.__contains__):
            for depth, name in enumerate(path):
                self._children[path[:depth]][name] = None

    def match(self, config: Config, path: Parts) -> Iterator[tuple[Parts, Config]]:
        """The path of every layer that the configuration lists, in the model's order."""
        check_depth(len(path))
        yield path, config
        if config.is_recurrent:
            return
        if wrapped := config.child("layer"):
            yield from self.match(wrapped, (*path, "layer"))
        folder = next(((*path, name) for name in _LAYER_LISTS if name in self._children[path]), None)
        if folder is not None:
            layers = config.children()
            for layer, group in zip(layers, self._groups(folder, layers), strict=True):
                yield from self.match(layer, (*folder, group))

    def _groups(self, folder: Parts, layers: list[Config]) -> Iterator[str]:
        """The group of each layer in a list of them."""
        by_name = {self._saved_name((*folder, group)): group for group in self._children[folder]}
        totals = collections.Counter(layer.group for layer in layers)
        present = collections.defaultdict(list)
        for group in sorted(self._children[folder], key=lambda group: _stem_and_number(group)[1]):
            present[_stem_and_number(group)[0]].append(group)
        seen: collections.Counter[str] = collections.Counter()
        for layer in layers:
            stem, rank = layer.group, seen[layer.group]
            seen[stem] += 1
            if layer.name in by_name:
                yield by_name[layer.name]
            elif len(present[stem]) == totals[stem]:  # Keras 2.13 numbers them 0, 2, 4
                yield present[stem][rank]
            else:
                yield f"{stem}_{rank}" if rank else stem

    def layer_paths(self) -> Iterator[Parts]:
        """Whatever may be a recurrent layer, or a cell that a custom layer steps itself."""
        for path, children in list(self._children.items()):
            if {"cell", *_SIDES} & set(path):
                continue
            if {"cell", *_SIDES} & set(children) or self._is_lone_cell(path):
                yield path

    def other_layers(self, recurrent: Collection[Parts]) -> Iterator[Parts]:
        """The members of the lists of layers that hold no recurrent layer, unless they do nothing."""
        around = {path[:depth] for path in recurrent for depth in range(len(path) + 1)}
        for folder in around - set(recurrent):
            for group in list(self._children[folder]) if folder[-1:] and folder[-1] in _LAYER_LISTS else ():
                if (path := (*folder, group)) not in around and acts(group):
                    yield path

    def sides(self, path: Parts) -> Sides:
        """The cells of each direction, or nothing where some are absent."""
        owners = self._owners(path)
        sides = [[Cell(self._variables(cell)) for cell in self._cell_paths(owner)] for owner in owners]
        return sides if all(cells and all(cell.arrays for cell in cells) for cells in sides) else []

    def doubt(self, path: Parts) -> dict[str, str]:
        """Why the cells at `path` may be the user's own, although their arrays are as Keras's."""
        names = [self._saved_name(cell) for owner in self._owners(path) for cell in self._cell_paths(owner)]
        odd = [name for name in names if name and not _STANDARD_CELL.fullmatch(name)]
        return {"cell": f"its cell is named {odd[0]!r}, so it may not be one of Keras's"} if odd else {}

    def _owners(self, path: Parts) -> list[Parts]:
        return [(*path, side) for side in _SIDES] if _SIDES[0] in self._children[path] else [path]

    def _cell_paths(self, path: Parts) -> list[Parts]:
        if self._is_lone_cell(path):
            return [path]
        folder = (*path, "cell", "cells")
        stacked = [(*folder, name) for name in self._children[folder]]
        if len({_stem_and_number(cell[-1])[0] for cell in stacked}) > 1:
            return sorted(stacked, key=self._position)
        return sorted(stacked, key=lambda cell: _stem_and_number(cell[-1])) or [(*path, "cell")]

    def _is_lone_cell(self, path: Parts) -> bool:
        names = (*path[-1:], self._saved_name(path) or "")
        return bool(self._variables(path)) and any(map(_STANDARD_CELL.fullmatch, names))

    def _variables(self, path: Parts) -> list[Stored]:
        paths = [(*path, "vars", str(index)) for index in range(len(self._children[(*path, "vars")]))]
        return [self.arrays[path] for path in paths if path in self.arrays]

    def in_order(self, paths: Collection[Parts], listed: list[Parts]) -> list[Parts]:
        """The configuration's order. Without one, the order of writing is the only trace of the model's."""
        ranks = {path: rank for rank, path in enumerate(listed)}

        def place(path: Parts) -> tuple[int, int]:
            return max(ranks.get(path[:depth], 0) for depth in range(len(path) + 1)), self._position(path)

        return sorted(sorted(paths), key=place)

    def _position(self, path: Parts) -> int:
        """How far into the file the group at `path` reaches."""
        below = (self._position((*path, name)) for name in self._children[path])
        return max([self._offsets.get(path, 0), *below])

    def name(self, path: Parts, configs: Mapping[Parts, Config]) -> str:
        """The names of the layers along `path`, or of their groups where the file omits them."""
        names = []
        for depth, group in enumerate(path, start=1):
            config = configs.get(path[:depth])
            if group not in _LAYER_LISTS:
                names.append((config and config.name) or self._saved_name(path[:depth]) or group)
        return "/".join(names) if path else self._saved_name(path) or ""

    def _saved_name(self, path: Parts) -> str | None:
        return self._name_at((*path, "vars"))


def _stem_and_number(group: str) -> tuple[str, int]:
    stem, _, number = group.rpartition("_")
    return (stem, int(number)) if number.isdecimal() else (group, 0)
