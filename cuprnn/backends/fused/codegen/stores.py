"""A stage of stores as the structs that outer.cu runs."""

import functools
from collections.abc import Sequence
from itertools import chain

from cuprnn._compiler import options
from cuprnn._compiler.graph import ROWS, Name, Node, Size, kind_of
from cuprnn._compiler.stages import Store, View
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.scalar import Coordinate, Position
from cuprnn.backends.fused.runtime.compiler import Source

SEQUENCES, PARTIALS = "sequences", "partials"
RUN_TIME_SIZES = (ROWS, SEQUENCES, PARTIALS)  # a struct gives them as −1, −2 and −3

THREADS, SHARED_BYTES = 256, 2048
PER_THREAD = 8  # elements of a map

_I, _J = Coordinate("i"), Coordinate("j")
_HEAD, _ARGUMENTS = "template <class Io> static INLINE", "const Io& io, Index i, Index j"
_FLAGS = {options.LIVE: "UNMASKED", options.RESTART: "RESTARTS"}
_WRITERS = {"dw": "write_gradient", "dx": "write_dx"}

_Places = list[tuple[int, int]]
"""The fields of a `Place`, for each matrix that a store reads or writes."""


class Stage:
    """One launch of outer.cu.

    Attributes:
        buffers: In the order of the kernel's table.
    """

    def __init__(self, stores: Sequence[Store], precision: str) -> None:
        self.stores, self.buffers = stores, list[Name]()
        # Each gate has its own store. As copies of one, they compile sooner and share the instruction cache.
        alike: dict[tuple[str, ...], list[_Places]] = {}
        for store in stores:
            alike.setdefault(self._members(store, places := _Places()), []).append(places)
        lines = scalar.constants(BUFFERS=len(self.buffers))
        for number, (members, copies) in enumerate(alike.items()):
            head, *rest = scalar.table("Place", "place", chain.from_iterable(copies))
            counts = f"static constexpr int COPIES = {len(copies)}, PLACES = {len(copies[0])};"
            body = counts, f"static {head}", *rest, *members
            lines += [f"struct Store{number} {{", *(f"  {line}" for line in body), "};"]
        each = (f"run(Store{number}{{}});" for number in range(len(alike)))
        lines += scalar.function("template <class Run> INLINE void for_stores(Run run)", each)
        settings: dict[str, int | str] = {"shared_bytes": SHARED_BYTES, "per_thread": PER_THREAD}
        self.source = Source.of("outer.cu", settings | {"precision": precision}, "\n".join([*lines, ""]))

    def _members(self, store: Store, places: _Places) -> tuple[str, ...]:
        """It fills `places`."""
        node, target, kind, at = store.node, store.target, store.kind, (_I, _J)
        if kind != "map":
            node, kind = node.args[0], f"{'row' if node.attribute else 'column'}_{kind}"
        rows, columns = map(_size, node.shape)
        if kind == "map" and target.strides[0] == 1 < target.strides[1]:  # neighbours write neighbours
            at, rows, columns = (_J, _I), columns, rows
        value = scalar.element(node, at, store.sources, functools.partial(self._read, places))
        writer = f"{_WRITERS.get(kind_of(target.buffer), 'write')}<{str(target.wide).lower()}>"
        put = f"io.template {writer}({self._place(places, target, at)}, value);"
        return (
            f"static constexpr Kind KIND = Kind::{kind};",
            f"static constexpr int ROWS = {rows}, COLUMNS = {columns};",
            *scalar.function(f"{_HEAD} Scalar value({_ARGUMENTS})", value),
            *scalar.function(f"{_HEAD} void put({_ARGUMENTS}, Scalar value)", [put]),
        )

    def _read(self, places: _Places, node: Node, view: View | None, at: Position) -> str:
        if view is None:
            return f"io.flag({self._place(places, View('flags', 0, (1, 0)), at)}, {_FLAGS[node]})"
        return f"io.template read<{str(view.wide).lower()}>({self._place(places, view, at)})"

    def _place(self, places: _Places, view: View, at: Position) -> str:
        places.append((self._number_of(view.buffer), view.moved(0, at[0].shift).moved(1, at[1].shift).offset))
        within = scalar.offset(
            view._replace(offset=0), (Coordinate(at[0].variable), Coordinate(at[1].variable))
        )
        return f"{len(places) - 1}, {within}"

    def _number_of(self, buffer: Name) -> int:
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        return self.buffers.index(buffer)


def _size(size: Size) -> int:
    return -1 - RUN_TIME_SIZES.index(size) if isinstance(size, str) else int(size)
