"""Stages of stores as the structs that `stores.cuh` runs."""

from collections.abc import Callable, Iterable

from cuprnn._compiler import graph, options
from cuprnn._compiler.graph import ROWS, Name, Node, Size
from cuprnn._compiler.stages import Store, View
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.scalar import Coordinate, Position

SEQUENCES, PARTIALS = "sequences", "partials"
RUN_TIME_SIZES = (ROWS, SEQUENCES, PARTIALS)  # a struct gives them as −1, −2 and −3

THREADS, SHARED_BYTES = 256, 26_000  # stores.cuh asserts that it needs no more
PER_THREAD = 8  # elements of a map, outside a time loop

_I, _J = Coordinate("i"), Coordinate("j")
_HEAD = "template <class Io> static INLINE"


class StoreWriter:
    """Writes one module's stores.

    Args:
        origin: For a view and a row, C++ for a further distance in its buffer that only `io` knows.

    Attributes:
        buffers: In the order of the kernel's table.
    """

    def __init__(self, origin: Callable[[View, str], str | None] = lambda view, row: None) -> None:
        self.buffers: list[Name] = []
        self._origin, self._structs, self._count, self._stages = origin, list[str](), 0, 0
        self._used: dict[int, None] = {}

    def add_stage(self, stores: Iterable[Store]) -> tuple[int, list[int]]:
        """Returns its number, and those of the buffers that it uses."""
        self._used = {}
        for store in stores:
            members = [f"static constexpr int STAGE = {self._stages};", *self._members(store)]
            self._structs += [f"struct Store{self._count} {{", *(f"  {line}" for line in members), "};"]
            self._count += 1
        self._stages += 1
        return self._stages - 1, list(self._used)

    def index(self, buffer: Name) -> int:
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        self._used[self.buffers.index(buffer)] = None
        return self.buffers.index(buffer)

    def header(self) -> str:
        each = (f"run(Store{number}{{}});" for number in range(self._count))
        lines = scalar.constants(BUFFERS=len(self.buffers), STAGES=self._stages)
        return "\n".join(
            [*lines, *self._structs, *scalar.function(f"{_HEAD} void for_stores(Io run)", each), ""]
        )

    def _members(self, store: Store) -> list[str]:
        node, target, kind, at = store.node, store.target, store.kind, (_I, _J)
        if kind == "matmul":
            values = {"left": node.args[0], "right": node.args[1]}
            sizes = *node.shape, node.args[0].width
        elif kind == "map":
            values, sizes = {"value": node}, (*node.shape, 1)
            if target.strides[0] == 1 < target.strides[1]:  # neighbouring threads write neighbours
                at, sizes = (_J, _I), (*node.shape[::-1], 1)
        else:
            values, sizes = {"value": node.args[0]}, (*node.args[0].shape, 1)
            kind = f"{'row' if node.attribute else 'column'}_{kind}"
        rows, columns, depth = map(_size, sizes)
        lines = [
            f"static constexpr Kind KIND = Kind::{kind};",
            f"static constexpr int ROWS = {rows}, COLUMNS = {columns}, DEPTH = {depth};",
        ]
        for name, value in values.items():
            body = scalar.element(value, at, store.sources, self._read)
            lines += scalar.function(f"{_HEAD} Scalar {name}(const Io& io, Index i, Index j)", body)
        put = f"io.template {self._writer(target)}({self._place(target, at)}, value);"
        return lines + scalar.function(
            f"{_HEAD} void put(const Io& io, Index i, Index j, Scalar value)", [put]
        )

    def _read(self, node: Node, view: View | None, at: Position) -> str:
        if view is not None:
            return f"io.template read<{str(view.wide).lower()}>({self._place(view, at)})"
        if node.op in graph.DRAWS:
            purpose, first_column = node.attribute
            return f"io.{node.op}({int(purpose)}, {at[0]}, {int(first_column)} + {at[1]})"
        if node in (options.LIVE, options.RESTART):
            flag = "UNMASKED" if node is options.LIVE else "RESTARTS"
            return f"io.flag({self.index('flags')}, {at[0]}, {flag})"
        return {options.DROPOUT_SCALE: "io.dropout_scale()", options.ZONEOUT: "io.zoneout()"}[node]

    def _place(self, view: View, at: Position) -> str:
        origin = self._origin(view, str(at[0]))
        moved = "" if origin is None else f"{origin} + "
        return f"{self.index(view.buffer)}, {moved}{scalar.offset(view, at)}"

    @staticmethod
    def _writer(target: View) -> str:
        kind = target.buffer[0] if isinstance(target.buffer, tuple) else target.buffer
        name = {"dw": "write_gradient", "dx": "write_dx", "dvector": "add"}.get(str(kind), "write")
        return f"{name}<{str(target.wide).lower()}>"


def _size(size: Size) -> int:
    return -1 - RUN_TIME_SIZES.index(size) if isinstance(size, str) else int(size)
