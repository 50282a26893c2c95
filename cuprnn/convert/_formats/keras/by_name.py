"""Keras's layers among weights that carry their scope in their names, as `lstm/lstm_cell/kernel:0` does."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from cuprnn.convert._clues import with_merges_checked
from cuprnn.convert._formats.keras.calls import in_file_order, weightless, wired
from cuprnn.convert._formats.keras.config import Config
from cuprnn.convert._formats.keras.describe import Cell, Sides, configured, guessed, sides_of
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._paths import Parts, split
from cuprnn.convert._wiring import Other

PEEPHOLES = [f"{gate}_gate_peephole_weights" for gate in ("input", "forget", "output")]
_CELL_SCOPE = re.compile(r"((peephole_)?lstm_cell|gru_cell|simple_rnn_cell|stacked_rnn_cells)(_\d+)*")


class Weight(NamedTuple):
    scope: Parts
    role: str
    path: Parts
    array: Stored

    @classmethod
    def named(cls, name: str, array: Stored, group: Parts = ()) -> "Weight":
        path = split(name) or ("",)
        return cls(path[:-1], path[-1].partition(":")[0], group + path, array)


class _Run(NamedTuple):
    """A cell's arrays, which follow each other in a layer's list of weights."""

    scope: Parts
    cell: Cell

    @property
    def layer_scope(self) -> Parts:
        return without_cells(self.scope)


def grouped(groups: Mapping[str, Sequence[Weight]], model: Config, version: str | None) -> Contents:
    """The layers of a model whose weights are listed by top-level layer, each list in Keras's order."""
    configs = {layer.name: layer for layer in model.children()}
    members: list[Found | Other] = []
    tensors = {}
    for name, weights in groups.items():
        held = list(_layers(name, configs.get(name), list(_runs(weights)), version))
        taken = _arrays_of(cell for _, sides in held for side in sides for cell in side)
        firsts, layers = {sides[0][0].arrays[0] for _, sides in held}, (found for found, _ in held)
        for weight in weights:
            members += next(layers, ()) if weight.array in firsts else ()
            if weight.array not in taken:
                owner = "/".join((name, *_below(name, weight.scope)))
                members += [] if Other(owner, "") in members[-1:] else [Other(owner, "")]
                key = f"{owner}/{weight.role}"
                tensors["/".join(weight.path) if key in tensors else key] = weight.array
        members += () if weights else weightless(name)
    skipped = {name: layer.refusal for name, layer in model.listed() if not layer.is_standard}
    return wired(in_file_order(members, tensors, skipped), model, version)


def flat(weights: Sequence[Weight], model: Config, version: str | None) -> Contents:
    """The layers of a model whose weights are one list. Layers may come in any order, so names decide."""
    runs, listed = list(_runs(weights)), model.listed()
    layers, skipped, taken = [], {}, set[Stored]()
    for name, layer in listed:
        count = len(layer.all_cells())
        own = runs if len(listed) == 1 and len(runs) == count else _runs_of(name, layer, runs)
        if layer.is_standard and len(own) == count:
            cells = [run.cell for run in sorted(own, key=lambda run: _is_side(run.layer_scope, "backward"))]
            layers += configured(name, layer, sides_of(layer, cells), version)
            taken |= _arrays_of(cells)
        else:
            skipped[name] = layer.refusal
        if not layer.is_standard or len(own) == count:
            runs = [run for run in runs if run not in own]
    for scope, sides in _grouped([run for run in runs if run.cell.is_whole]):
        layers += guessed("/".join(scope) or "rnn", sides, version)
        taken |= _arrays_of(itertools.chain(*sides))
    others = {"/".join((*each.scope, each.role)): each.array for each in weights if each.array not in taken}
    layers = with_merges_checked(layers, [layer.name for layer in layers], others)
    tensors = {name: array.read for name, array in others.items()}
    return wired(Contents(layers, tensors, skipped), model, version)


def without_cells(scope: Parts) -> Parts:
    return tuple(name for name in scope if not _CELL_SCOPE.fullmatch(name))


def _arrays_of(cells: Iterable[Cell]) -> set[Stored]:
    return {array for cell in cells for array in itertools.chain(*cell)}


def _runs_of(name: str, layer: Config, runs: Sequence[_Run]) -> list[_Run]:
    """The cells under the layer's full name, else under its own, else under those of its two sides."""
    for names in ([name], [layer.name], [side.name for side in layer.sides()]):
        own = [run for run in runs if any(f"/{n}/" in f"/{'/'.join(run.scope)}/" for n in names)]
        if len(own) > len(layer.all_cells()):  # a nested model has a layer of the same name
            own = [run for run in own if len(run.scope) == min(len(other.scope) for other in own)]
        if own:
            return own
    return []


def _runs(weights: Sequence[Weight]) -> Iterator[_Run]:
    roles = [re.sub(r"_\d+$", "", weight.role) for weight in weights]  # TensorFlow numbers repeated names
    for start, first in enumerate(weights):
        if roles[start : start + 2] != ["kernel", "recurrent_kernel"]:
            continue
        has_bias = roles[start + 2 : start + 3] == ["bias"] and weights[start + 2].scope == first.scope
        end = start + 2 + has_bias
        peepholes = weights[end : end + 3] if roles[end : end + 3] == PEEPHOLES else []
        cell = Cell([weight.array for weight in weights[start:end]], [weight.array for weight in peepholes])
        if len(cell.shapes[1]) <= 2:  # a ConvLSTM's weights have the same names
            yield _Run(first.scope, cell)


def _layers(
    name: str, config: Config | None, runs: list[_Run], version: str | None
) -> Iterator[tuple[list[Found], Sides]]:
    """The recurrent layers within one top-level layer, which may be a whole model."""
    listed = list(config.recurrent_layers()) if config else []
    shares = _share_out([layer for _, layer in listed], runs)
    for (above, layer), share in zip(listed, shares, strict=True):
        if layer.is_standard:
            sides = sides_of(layer, [run.cell for run in share])
            yield configured("/".join((*above, layer.name)), layer, sides, version), sides
    rest = [run for run in runs if run.cell.is_whole and not any(run in share for share in shares)]
    if config is not None:  # a custom layer's own weights mean what its code says; layers inside it do not
        rest = [run for run in rest if _below(name, run.scope)]
    for scope, sides in _grouped(rest):
        yield guessed("/".join((name, *_below(name, scope))), sides, version), sides


def _share_out(layers: Sequence[Config], runs: list[_Run]) -> list[list[_Run]]:
    """Each layer's cells: by name where the names agree, else in the order in which Keras saves them."""
    counts = [len(layer.all_cells()) * layer.is_standard for layer in layers]
    named = [[run for run in runs if layer.name in run.scope] for layer in layers]
    if len(layers) == 1 and not counts[0] and not named[0]:
        return [runs]
    is_complete = all(len(share) == count for share, count in zip(named, counts, strict=True) if count)
    if is_complete or sum(counts) != len(runs):
        return named
    remaining = iter(runs)
    trainable_first = sorted(range(len(layers)), key=lambda i: not layers[i].settings.get("trainable", True))
    shares = {index: list(itertools.islice(remaining, counts[index])) for index in trainable_first}
    return [shares[index] for index in range(len(layers))]


def _grouped(runs: Sequence[_Run]) -> Iterator[tuple[Parts, Sides]]:
    """Cells sorted into layers by their names alone."""
    stacks = [
        (scope, [run.cell for run in group])
        for scope, group in itertools.groupby(runs, key=lambda run: run.layer_scope)
    ]
    while stacks:
        scope, cells = stacks.pop(0)
        if _is_side(scope, "forward") and stacks and _is_side(stacks[0][0], "backward"):
            yield scope[:-1], [cells, stacks.pop(0)[1]]
        else:
            yield scope, [cells]


def _is_side(scope: Parts, side: str) -> bool:
    return bool(scope) and scope[-1].startswith(f"{side}_")


def _below(name: str, scope: Parts) -> Parts:
    """What is left of a weight's scope after its top-level layer's name, which TensorFlow may number."""
    own = split(name)  # a name may hold slashes
    for start in range(len(scope)):
        if scope[start : start + len(own)] == own:
            return scope[start + len(own) :]
    is_numbered = re.fullmatch(rf"{re.escape(name)}(_\d+)+", "/".join(scope[: len(own)]))
    return scope[len(own) :] if is_numbered else scope
