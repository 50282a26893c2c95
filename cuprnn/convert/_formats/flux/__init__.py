"""Flux.jl: a model, its `Flux.state` or its `params`, saved with BSON.jl or JLD2."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cuprnn.convert._formats.flux import bson, cells, jld2
from cuprnn.convert._formats.flux.tree import Struct
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import MAX_METADATA, Budget
from cuprnn.convert._source import Source

_JLD2_HEADERS = (b"HDF5-based Julia", b"Julia data file")
_BY_SHAPES = {"cell": "the file is a bare list of arrays, and these have the shapes of a cell's"}


def read(source: Source) -> Contents:
    is_jld2 = source.read(0, min(source.size, 16), "the start").startswith(_JLD2_HEADERS)
    search = _Search()
    search.visit("", (jld2 if is_jld2 else bson).parse(source))
    return Contents(search.layers, search.tensors, search.skipped)


class _Search:
    """Goes through the whole tree, since cells may sit inside anyone's structs."""

    def __init__(self) -> None:
        self.layers: list[Found] = []
        self.tensors: dict[str, Callable[[], np.ndarray]] = {}
        self.skipped: dict[str, str] = {}
        self._seen: set[Struct] = set()
        self._letters = Budget(MAX_METADATA)

    def visit(self, path: str, value: Any) -> None:
        self._letters.spend(len(path))
        if isinstance(value, Stored):
            self.tensors[path] = value.read
        elif isinstance(value, Struct) and value not in self._seen:
            self._seen.add(value)
            if cells.is_cell(value):
                name = path.removesuffix(".cell")
                if (reason := cells.why_not(value)) is None:
                    self.layers.append(cells.found(name or "cell", value))
                    return
                self.skipped[name] = reason
            self._visit_fields(f"{path}." if path else "", value)

    def _visit_fields(self, prefix: str, struct: Struct) -> None:
        taken: set[str] = set()
        for keys, cell in cells.runs_in(struct):
            if taken.isdisjoint(keys):
                self.layers.append(cells.found(prefix + keys[0], cell, _BY_SHAPES))
                taken.update(keys)
        if isinstance(inner := struct.fields.get("cell"), Struct) and cells.is_cell(inner):
            taken |= {"state", "init"}  # a Recur's: what its last call left, and the cell's state again
        for key, value in struct.fields.items():
            if key not in taken:
                self.visit(prefix + key, value)
