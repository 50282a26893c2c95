"""Finding recurrent cells in a tree of Flax parameters, by the names that linen and nnx give them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from cuprnn import _arrays
from cuprnn.convert._assemble import assemble, cell_of, weights_dtype
from cuprnn.convert._clues import with_merges_checked, with_named_direction, with_numbered_neighbours
from cuprnn.convert._combine import join_directions
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import Budget, Damaged, check_depth
from cuprnn.convert._paths import Parts
from cuprnn.convert._wiring import Wiring
from cuprnn.spec import Spec
from cuprnn.weights import Weights

Refine = Callable[[Parts, Found], Found]
"""Adds what a live module says to the cell, or the `Bidirectional`, at a path."""

GATE_NAMES = {4: ("i", "f", "g", "o"), 3: ("r", "z", "n"), 1: ("",)}
SIDES = ("forward_rnn", "backward_rnn")

_ENTRIES = (  # the dense layers that make a cell: those on x, then those on h
    (("dense_i",), ("dense_h",)),
    (("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")),
    *(tuple(tuple(side + gate for gate in gates) for side in "ih") for gates in GATE_NAMES.values()),
)
_OTHER_CELLS = {
    frozenset({"if", "in", "hf", "hn"}): "it is an MGUCell, which is neither an LSTM nor a GRU",
    frozenset({"ih", "hh"}): "it is a ConvLSTMCell",
}
_BOXES = ("value", "raw_value")
_OPTIMISER = ("opt_state", "optimizer_state", "param_states")
_NOT_STORED = "Flax stores only parameters"


def leaves_of(tree: object) -> dict[Parts, Stored]:
    """The arrays in nested mappings and lists, by path. Boxes around them, as in nnx, are opened."""
    return dict(_walk(tree, (), Budget()))


def live_leaves(tree: object) -> dict[Parts, Stored]:
    """The same for a caller's own tree, where no file is to blame."""
    try:
        return leaves_of(tree)
    except Damaged as error:
        raise ValueError(f"in the tree of parameters, {error}") from None


def _walk(tree: Any, path: Parts, budget: Budget) -> Iterator[tuple[Parts, Stored]]:
    check_depth(len(path))
    budget.spend()
    if hasattr(type(tree), "get_value"):
        tree = tree.get_value()
    elif hasattr(type(tree), "unbox") or type(tree).__module__.startswith("flax.nnx.variable"):
        tree = tree.value
    if isinstance(tree, Stored):
        yield path[:-1] if path[-1:] in [(box,) for box in _BOXES] else path, tree
    elif isinstance(tree, Mapping | list | tuple):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _walk(child, (*path, str(key)), budget)
    elif isinstance(getattr(tree, "dtype", None), np.dtype):  # a random key has a type of its own
        stays = type(tree).__module__.startswith("cupy")
        stored = Stored(tuple(tree.shape), tree.dtype, lambda: tree if stays else np.asarray(tree))
        yield from _walk(stored, path, budget)


def find_layers(leaves: Mapping[Parts, Stored], refine: Refine = lambda path, found: found) -> Contents:
    """The cells among `leaves`, with the two of a `Bidirectional` joined."""
    modules: dict[Parts, dict[str, dict[str, Stored]]] = {}
    for path in _in_order(leaves):
        if len(path) >= 2 and path[-1] in ("kernel", "bias") and not _is_optimisers(path):
            modules.setdefault(path[:-2], {}).setdefault(path[-2], {})[path[-1]] = leaves[path]
    cells, skipped = {}, {}
    for path, entries in modules.items():
        if why := _OTHER_CELLS.get(frozenset(entries)):
            skipped[name_of(path)] = why
        for on_x, on_h in _ENTRIES:
            if {*on_x, *on_h} == set(entries):
                try:
                    cells[path] = _cell(path, [entries[name] for name in on_x], [entries[n] for n in on_h])
                except (ValueError, TypeError) as error:
                    skipped[name_of(path)] = str(error)
    arrays = {
        "/".join(path): leaf
        for path, leaf in leaves.items()
        if not (path[:-2] in cells and path[-1] in ("kernel", "bias"))
    }
    layers = [
        with_named_direction(layer, layer.name.rpartition("/")[2]) if "reverse" in layer.assumed else layer
        for layer in _paired({path: refine(path, cell) for path, cell in cells.items()}, refine)
    ]
    names = [layer.name for layer in layers]
    others = {n.removeprefix("params/"): a for n, a in arrays.items() if not _is_optimisers(n.split("/"))}
    layers = with_numbered_neighbours(with_merges_checked(layers, names, others), names, others)
    return Contents(layers, {name: array.read for name, array in arrays.items()}, skipped)


def _is_optimisers(path: Iterable[str]) -> bool:
    return not set(path).isdisjoint(_OPTIMISER)


def name_of(path: Parts) -> str:
    """The path without `params` before it and without the `cell` that an `RNN` puts after it."""
    inner = path[1:] if path[:1] == ("params",) else path
    return "/".join(inner[:-1] if inner[-1:] == ("cell",) else inner) or "rnn"


def _in_order(paths: Mapping[Parts, Stored]) -> list[Parts]:
    """The tree's own order, but `layers_10` after `layers_9`: JAX sorts keys as text."""
    ranks: dict[tuple[Parts, str], int] = {}

    def place(path: Parts) -> Iterator[tuple[int, int]]:
        for depth, key in enumerate(path):
            stem = re.sub(r"\d{1,9}\Z", "", key)
            yield ranks.setdefault((path[:depth], stem), len(ranks)), int(key[len(stem) :] or -1)

    return sorted(paths, key=lambda path: list(place(path)))


def _paired(cells: Mapping[Parts, Found], refine: Refine) -> Iterator[Found]:
    for path, cell in cells.items():
        sides = [(*path[:-2], side, "cell") for side in SIDES]
        if path not in sides or not all(side in cells for side in sides):
            yield cell
        elif path == sides[0]:
            forward, backward = (cells[side].respecified(reverse=side != path) for side in sides)
            layers = join_directions(name_of(path[:-2]), forward, backward)
            if len(layers) == 1:
                layers = [refine(path[:-2], layers[0].adding(assumed={"merge": _NOT_STORED}))]
            yield from layers


def _cell(path: Parts, on_x: list[dict[str, Stored]], on_h: list[dict[str, Stored]]) -> Found:
    spec = _spec_of(on_x, on_h)
    dtype = weights_dtype(*(array.dtype for entry in on_x + on_h for array in entry.values()))

    def read() -> Weights:
        part = {}
        for side, entries in (("ih", on_x), ("hh", on_h)):
            kernels = [entry["kernel"].read() for entry in entries]
            xp = _arrays.namespace(kernels[0])
            part[f"weight_{side}"] = xp.concatenate([kernel.T for kernel in kernels])
            if any("bias" in entry for entry in entries):
                zeros = xp.zeros_like(kernels[0][0])
                part[f"bias_{side}"] = xp.concatenate(
                    [e["bias"].read() if "bias" in e else zeros for e in entries]
                )
        return assemble(spec, [part], dtype)

    fields = ["activation"] if spec.num_gates == 1 else ["activation", "gate_activation"]
    return Found(
        name_of(path),
        spec,
        dtype,
        read,
        assumed=dict.fromkeys([*fields, "reverse"], _NOT_STORED),
        notes=("Flax carries an LSTM's state as (c, h)",) * (spec.cell == "lstm"),
        wiring=Wiring(axes="BTI"),
        aliases=("/".join(path),) if path else (),
    )


def _spec_of(on_x: list[dict[str, Stored]], on_h: list[dict[str, Stored]]) -> Spec:
    kernels = [
        {entry["kernel"].shape if "kernel" in entry else () for entry in side} for side in (on_x, on_h)
    ]
    shapes = [shape for side in kernels for shape in side]
    if [len(shape) for shape in shapes] != [2, 2] or shapes[0][1] != shapes[1][1]:
        raise ValueError(f"its kernels must be (I, ·) and (H, ·) alike; got {shapes}")
    (input_size, width), (hidden_size, _) = shapes
    if any(entry["bias"].shape != (width,) for entry in on_x + on_h if "bias" in entry):
        raise ValueError(f"its biases must have shape ({width},)")
    if len(on_h) > 1 and width != hidden_size:
        raise ValueError(f"each gate's recurrent kernel must be square; got {shapes[1]}")
    has_input, has_recurrent = (any("bias" in entry for entry in side) for side in (on_x, on_h))
    bias = (("none", "recurrent"), ("input", "both"))[has_input][has_recurrent]
    return Spec(cell_of(width * len(on_h), hidden_size), input_size, hidden_size, bias=bias)
