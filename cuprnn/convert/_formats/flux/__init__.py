"""Flux.jl: a model, its `Flux.state` or its `params`, saved with BSON.jl or JLD2."""

from collections.abc import Callable

import numpy as np

from cuprnn.convert._clues import with_numbered_neighbours
from cuprnn.convert._formats.flux import cells, chains
from cuprnn.convert._formats.flux.tree import Julia, Struct
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import MAX_METADATA, Budget, require
from cuprnn.convert._source import Source

_JLD2_HEADERS = (b"HDF5-based Julia", b"Julia data file")
_BY_SHAPES = {"cell": "the file is a bare list of arrays, and these have the shapes of a cell's"}


def read(source: Source) -> Contents:
    is_jld2 = source.head.startswith(_JLD2_HEADERS)
    kind = "JLD2" if is_jld2 else "BSON"
    root = require(f"{__name__}.{kind.lower()}", f"reading a {kind} file").parse(source)
    search = _Search(root, by_shapes=False)
    search = search if search.layers or search.skipped else _Search(root, by_shapes=True)
    layers = chains.wired(search.layers, search.paths, omits_functions=is_jld2)
    layers = with_numbered_neighbours(layers, [layer.name for layer in layers], search.tensors)
    return Contents(layers, search.tensors, search.skipped)


class _Search:
    """Goes through the whole tree, since cells may sit inside anyone's structs. Shared values count once."""

    def __init__(self, root: Julia, by_shapes: bool) -> None:
        self._by_shapes = by_shapes
        self.layers: dict[Struct, Found] = {}
        self.paths: dict[Struct, str] = {}
        self.tensors: dict[str, Callable[[], np.ndarray]] = {}
        self.skipped: dict[str, str] = {}
        self._seen: set[int] = set()
        self._letters = Budget(MAX_METADATA)
        self._visit("", root)

    def _visit(self, path: str, value: Julia) -> None:
        if not isinstance(value, Stored | Struct) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        self._letters.spend(len(path))
        if isinstance(value, Stored):
            self.tensors[path] = value.read
            return
        self.paths[value] = path
        if cells.is_cell(value):
            name = path.removesuffix(".cell") or "cell"
            if (reason := cells.why_not(value)) is None:
                self._add(name, value, {})
                return
            self.skipped[name] = reason
        self._visit_fields(f"{path}." if path else "", value)

    def _visit_fields(self, prefix: str, struct: Struct) -> None:
        for first, cell in cells.runs_in(struct) if self._by_shapes else ():
            if self._seen.isdisjoint(map(id, cell.fields.values())):
                self._add(prefix + first, cell, _BY_SHAPES)
        is_recur = isinstance(inner := struct.fields.get("cell"), Struct) and cells.is_cell(inner)
        for key, value in struct.fields.items():
            if not (is_recur and key in ("state", "init")):  # what its last call left, and state0 again
                self._visit(prefix + key, value)

    def _add(self, name: str, cell: Struct, assumed: dict[str, str]) -> None:
        self.layers[cell] = cells.found(name, cell, assumed)
        self._seen.update(map(id, cell.fields.values()))
