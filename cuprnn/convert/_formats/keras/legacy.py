"""The `.h5` layout of Keras 2, which Keras 3 still writes: one group per layer, listed in attributes."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cuprnn._errors import Unsupported
from cuprnn.convert._formats.keras.config import Config
from cuprnn.convert._formats.keras.describe import NOT_STANDARD, Cell, Sides, configured, guessed, sides_of
from cuprnn.convert._formats.keras.hdf5 import Hdf5, Path, split
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import Damaged
from cuprnn.convert._layouts.keras import fits

_OWN_WEIGHTS = "top_level_model_weights"
_PEEPHOLES = [f"{gate}_gate_peephole_weights" for gate in ("input", "forget", "output")]
_CELL_SCOPE = re.compile(r"((peephole_)?lstm_cell|gru_cell|simple_rnn_cell|stacked_rnn_cells)(_\d+)*")


class _Weight(NamedTuple):
    scope: Path
    role: str
    path: Path
    array: Stored


class _Run(NamedTuple):
    """A cell's arrays, which follow each other in a layer's list of weights."""

    scope: Path
    cell: Cell

    @property
    def layer_scope(self) -> Path:
        return tuple(name for name in self.scope if not _CELL_SCOPE.fullmatch(name))


def recognises(file: Hdf5) -> bool:
    root = file.groups[_root(file)]
    return "layer_names" in root.attrs or "layer_names0" in root.attrs


def read(file: Hdf5) -> Contents:
    root = _root(file)
    version = file.text(root, "keras_version") or file.text((), "keras_version")
    if version and version.startswith("1."):
        raise Unsupported(f"Keras {version} wrote it; only files of Keras 2 and 3 are read")
    model = Config.parse(json.loads(file.text((), "model_config") or "{}"))
    configs = {layer.name: layer for layer in model.children()}
    names = file.texts(root, "layer_names") + [_OWN_WEIGHTS] * ((*root, _OWN_WEIGHTS) in file.groups)
    layers, tensors = [], {}
    for name in dict.fromkeys(names):
        weights = list(_weights(file, root + split(name)))
        taken = set()
        for found, sides in _layers(name, configs.get(name), list(_runs(weights)), version):
            layers += found
            taken |= {array for cells in sides for cell in cells for array in itertools.chain(*cell)}
        for weight in weights:
            if weight.array not in taken:
                key = "/".join((name, *_below(name, weight.scope), weight.role))
                tensors["/".join(weight.path) if key in tensors else key] = weight.array.read
    listed = [pair for config in configs.values() for pair in config.recurrent_layers()]
    skipped = {"/".join((*above, c.name)): NOT_STANDARD for above, c in listed if not c.is_standard}
    return Contents(layers, tensors, skipped)


def _root(file: Hdf5) -> Path:
    return ("model_weights",) if ("model_weights",) in file.groups else ()


def _weights(file: Hdf5, group: Path) -> Iterator[_Weight]:
    """A layer's weights in Keras's order, which is not the alphabetical one of HDF5."""
    if group not in file.groups:
        raise Damaged(f"it lists the layer {'/'.join(group)!r}, which is missing")
    for name in file.texts(group, "weight_names"):
        path = split(name)
        if group + path in file.arrays:
            yield _Weight(path[:-1], path[-1].partition(":")[0], group + path, file.arrays[group + path])
        elif name not in file.groups[group]:
            raise Damaged(f"it lists the weight {name!r}, which is missing")


def _runs(weights: Sequence[_Weight]) -> Iterator[_Run]:
    roles = [re.sub(r"_\d+$", "", weight.role) for weight in weights]  # TensorFlow numbers repeated names
    for start, first in enumerate(weights):
        if roles[start : start + 2] != ["kernel", "recurrent_kernel"]:
            continue
        has_bias = roles[start + 2 : start + 3] == ["bias"] and weights[start + 2].scope == first.scope
        end = start + 2 + has_bias
        peepholes = weights[end : end + 3] if roles[end : end + 3] == _PEEPHOLES else []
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
    rest = [run for run in runs if fits(run.cell.shapes) and not any(run in share for share in shares)]
    if config is not None:  # a custom layer's own weights mean what its code says; layers inside it do not
        rest = [run for run in rest if _below(name, run.scope)]
    for scope, sides in _grouped(rest):
        yield guessed("/".join((name, *_below(name, scope))), sides, version), sides


def _share_out(layers: Sequence[Config], runs: list[_Run]) -> list[list[_Run]]:
    """Each layer's cells: by name where the names agree, else in the order in which Keras saves them."""
    counts = [layer.cell_count * layer.is_standard for layer in layers]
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


def _grouped(runs: Sequence[_Run]) -> Iterator[tuple[Path, Sides]]:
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


def _is_side(scope: Path, side: str) -> bool:
    return bool(scope) and scope[-1].startswith(f"{side}_")


def _below(name: str, scope: Path) -> Path:
    """What is left of a weight's scope after its top-level layer's name, which TensorFlow may number."""
    own = split(name)  # a name may hold slashes
    for start in range(len(scope)):
        if scope[start : start + len(own)] == own:
            return scope[start + len(own) :]
    is_numbered = re.fullmatch(rf"{re.escape(name)}(_\d+)+", "/".join(scope[: len(own)]))
    return scope[len(own) :] if is_numbered else scope
