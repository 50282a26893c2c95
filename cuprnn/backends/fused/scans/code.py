"""Nests as the structs that `kernels/scan/` runs."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, SEQUENCES, Name, Shape, Size, kind_of
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn.backends.affine import Number, constant_of, terms_of
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.scans.mapping import Lanes, counters_of
from cuprnn.backends.fused.scans.tiles import Tiles
from cuprnn.backends.nests import gemms, indices
from cuprnn.backends.nests.fusion import Nest
from cuprnn.backends.nests.indices import Computed, Counter, Named, Quotient, Remainder
from cuprnn.backends.nests.scalars import Place, Scalar
from cuprnn.backends.nests.slices import Slicing

_HEAD = "template <class Io> static INLINE"
_AXES = {ROWS: "rows", SEQUENCES: "sequences"}
_RATES = {"dropout_scale": "recurrent_scale", "zoneout": "zoneout"}
_FLAGS = {"live": "UNMASKED", "restart": "RESTARTS"}


class Home(NamedTuple):
    """Where generated code finds an array.

    Attributes:
        buffer: Or its offset in shared memory.
        row: C++ for the row that an element lies in.
        is_unchanging: Nothing in this launch writes it.
        axis: Along which it holds only the block's slice.
        adds: A store adds to it.
        has_shares: It has a part for each slice.
    """

    buffer: Name | int
    row: str = "0"
    wide: bool = True
    is_unchanging: bool = False
    axis: int | None = None
    adds: bool = False
    has_shares: bool = False


Homes = Callable[[Name, Shape], Home]


class Module:
    """One generated header.

    Attributes:
        buffers: In the order of the kernel's table. `new_table` starts another.
    """

    def __init__(self, sizes: Sequence[str], slicing: Slicing) -> None:
        self._sizes, self._slicing, self._lines = sizes, slicing, list[str]()
        self._structs = self.most_buffers = 0
        self.buffers: list[Name] = []
        self._looks_up_rows = False

    def new_table(self) -> None:
        self.buffers = []

    def header(self, lists: dict[str, str], **constants: int) -> str:
        sizes = {"BUFFERS": max(1, self.most_buffers), "SIZES": max(1, len(self._sizes))}
        own = {"SLICES": self._slicing.count, "LOOKS_UP_ROWS": self._looks_up_rows}
        aliases = (f"using {name} = {members};" for name, members in lists.items())
        return "\n".join([*scalar.constants(**sizes, **own, **constants), *self._lines, *aliases, ""])

    def nest(self, nest: Nest, axis: int | None, lanes: Lanes, reads: Homes, writes: Homes) -> str:
        """Returns the struct's name. `axis` is the one of which a block takes its slice."""
        shape = self._slicing.local_shape(nest.shape, axis)
        position, kept, reduced = counters_of(shape, nest.reduced)
        element = nest.element(self._slicing.moved(position, nest.shape, axis))
        values, put = _Function(self, reads), _Function(self, writes)
        values.lines += [*self._decoded("i", kept), *self._decoded("k", reduced)]
        put.lines += self._decoded("i", kept)
        for index, (value, places) in enumerate(element):
            values.lines.append(f"values[{index}] = {values.value(value)};")
            for place in places:
                is_common = (
                    self._slicing.count > 1 and axis is None and place.array not in self._slicing.shares
                )
                put.store(place, f"values[{index}]", is_common)
        rows = _AXES.get(shape[0], "none")
        summed = "steps" if nest.by_sequence else rows if 0 in nest.reduced else "none"
        rows = "sequences" if nest.by_sequence else "none" if 0 in nest.reduced else rows
        self._looks_up_rows |= "rows" in (rows, summed) and any(
            "at.sequence" in line or "(at," in line for line in values.lines
        )
        return self._struct(
            f"static constexpr Combine COMBINE = Combine::{nest.combine};",
            f"static constexpr Axis KEPT = Axis::{rows}, SUMMED = Axis::{summed};",
            *_constants(TERMS=len(element), **{name.upper(): n for name, n in lanes._asdict().items()}),
            f"{_HEAD} Word width(const Io& io) {{ return {self.product(each.size for each in kept)}; }}",
            f"{_HEAD} Word depth(const Io& io) {{ return {self.product(each.size for each in reduced)}; }}",
            *scalar.function(
                f"{_HEAD} void values(const Io& io, const At& at, Word i, Word k, Scalar* values)",
                values.lines,
            ),
            *scalar.function(
                f"{_HEAD} void put(const Io& io, const At& at, Word i, const Scalar* values)",
                put.lines,
            ),
        )

    def gemm(self, nest: Nest, tiles: Tiles, homes: Homes) -> str:
        (node,), (target,) = nest.terms, nest.writes
        starred, groups, depth, width = gemms.sizes_of(node)
        arrays = [*((leaf.attribute, leaf.shape) for leaf in nest.factors), (target.array, target.shape)]
        lines = []
        for role, (name, shape) in zip(("left", "right", "result"), arrays, strict=True):
            home = homes(name, shape)
            start = f"io.template start<Scalar>({self.index(home.buffer)})"
            start += f" + Index({home.row}) * {self.width(shape)}"
            lines.append(f"{_HEAD} Scalar* {role}(const Io& io, const At& at) {{ return {start}; }}")
        return self._struct(
            *_constants(GROUPS=groups, DEPTH=depth, WIDTH=width),
            *_constants(**{name.upper(): value for name, value in tiles._asdict().items()}),
            f"{_HEAD} int height(const Io& io) {{ return {self.product(starred[1:])}; }}",
            *lines,
        )

    def index(self, buffer: Name | int) -> int:
        assert not isinstance(buffer, int)
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        self.most_buffers = max(self.most_buffers, len(self.buffers))
        return self.buffers.index(buffer)

    def product(self, sizes: Iterable[Size]) -> str:
        sizes = list(sizes)
        named = (f"io.size({self._sizes.index(size)})" for size in sizes if isinstance(size, str))
        return " * ".join([str(math.prod(int(size) for size in sizes if not isinstance(size, str))), *named])

    def width(self, shape: Shape) -> str:
        """The elements of a row."""
        return self.product(size for size in shape if size not in _AXES)

    def local(self, place: Place, axis: int | None) -> Place:
        shape, position = self._slicing.local_shape(place.shape, axis), place.position
        return Place(place.array, shape, self._slicing.moved(position, place.shape, axis, -1))

    def _decoded(self, flat: str, counters: Sequence[Counter]) -> list[str]:
        lines = []
        for index, own in enumerate(counters):
            wrapped = f" % Word({self.product([own.size])})" if index else ""
            after = self.product(each.size for each in counters[index + 1 :])
            lines.append(f"const int {own.name} = {flat} / Word({after}){wrapped};")
        return lines

    def _struct(self, *members: str) -> str:
        self._structs += 1
        self._lines += [f"struct Part{self._structs} {{", *(f"  {line}" for line in members), "};"]
        return f"Part{self._structs}"


def listed(members: Iterable[str], kind: str = "List") -> str:
    return f"{kind}<{', '.join(members)}>"


def _constants(**values: int) -> list[str]:
    return [f"static constexpr int {', '.join(f'{name} = {int(value)}' for name, value in values.items())};"]


class _Function:
    """The statements of one. What a branch has computed is forgotten after it."""

    def __init__(self, module: Module, homes: Homes) -> None:
        self._module, self._homes, self.lines = module, homes, list[str]()
        self._names: dict[Hashable, str] = {}

    def value(self, own: Scalar) -> str:
        if own.op == "constant":
            return scalar.literal(own.attribute)
        if own not in self._names:
            self._names[own] = (
                self._chosen(own) if own.op == "choose" else self._named("Scalar", self._computed(own))
            )
        return self._names[own]

    def store(self, place: Place, value: str, is_common: bool) -> None:
        """With `is_common`, every slice has computed the same."""
        kind, home = kind_of(place.array), self._homes(place.array, place.shape)
        if kind == "leave":
            text = f"io.leave({self._in_state(place)}, {value})"
        elif isinstance(home.buffer, int):
            text = f"{self._on_chip(place, home)} {'+=' if home.adds else '='} {value}"
        else:
            plain = f"template {'add' if home.adds else 'write'}<{str(home.wide).lower()}>"
            how = {"dw": "write_gradient", "dx": "write_dx"}.get(kind, plain)
            text = f"io.{how}({self._in_buffer(place, home)}, {value})"
        is_private = isinstance(home.buffer, int) or "owner" in home.row
        once = is_common and (home.has_shares if home.adds else not (is_private or home.has_shares))
        self.lines.append(f"{'if (io.slice == 0) ' * once}{text};")

    def _computed(self, own: Scalar) -> str:
        if own.op in ELEMENTWISE:
            return scalar.call(own.op, [self.value(arg) for arg in own.args])
        if own.op == "number":
            return self._number(own.attribute)
        if own.op in graph.DRAWS:
            return f"io.{own.op}(at, {int(own.attribute[0])}, {self._number(own.attribute[1])})"
        place: Place = own.attribute
        kind, home = kind_of(place.array), self._homes(place.array, place.shape)
        if isinstance(home.buffer, int):
            return self._on_chip(place, home)
        if kind in _FLAGS:
            return f"io.flag({self._module.index('flags')}, at.row, {_FLAGS[kind]})"
        if kind == "rate":
            return f"io.args.noise.{_RATES[str(place.array[1])]}"
        if kind == "enter":
            return f"io.enter({self._in_state(place)})"
        plain = f"template {'unchanging' if home.is_unchanging else 'read'}<{str(home.wide).lower()}>"
        return f"io.{'optional' if kind == 'dshown' else plain}({self._in_buffer(place, home)})"

    def _chosen(self, own: Scalar) -> str:
        test, name = f"{self._number(own.attribute[0])} < {int(own.attribute[1])}", f"v{len(self.lines)}"
        self.lines.append(f"Scalar {name};")
        for head, side in zip((f"if ({test}) {{", "} else {"), own.args, strict=False):
            known = dict(self._names)
            self.lines.append(head)
            self.lines.append(f"{name} = {self.value(side)};")
            self._names = known
        self.lines.append("}")
        return name

    def _named(self, kind: str, expression: str) -> str:
        self.lines.append(f"const {kind} v{len(self.lines)} = {expression};")
        return f"v{len(self.lines) - 1}"

    def _in_state(self, place: Place) -> str:
        return f"{int(place.array[1])}, at, {self._module.width(place.shape)}, {self._offset(place)}"

    def _on_chip(self, place: Place, home: Home) -> str:
        place = self._module.local(place, home.axis)
        row = f"({home.row}) * {self._module.width(place.shape)}"
        return f"io.chip()[{home.buffer} + {row} + {self._offset(place)}]"

    def _in_buffer(self, place: Place, home: Home) -> str:
        place = self._module.local(place, home.axis)
        row = f"Index({home.row}) * ({self._module.width(place.shape)})"
        return f"{self._module.index(home.buffer)}, {row} + ({self._offset(place)})"

    def _offset(self, place: Place) -> str:
        text = ""
        for index, size in indices.runs_of(place.position, place.shape):
            if size not in (1, *_AXES):
                text = f"({text}) * {self._module.product([size])} + " if text else ""
                text += f"({self._number(index)})"
        return text or "0"

    def _number(self, number: Number) -> str:
        terms = [f"{self._atom(atom)}{f' * {int(n)}' * (n != 1)}" for atom, n in terms_of(number).items()]
        constant = constant_of(number)
        return " + ".join([*terms, *[str(int(constant))] * (constant != 0 or not terms)])

    def _atom(self, atom: Hashable) -> str:
        if atom not in self._names:
            match atom:
                case Counter(name):
                    return "io.slice" if name == "slice" else name
                case Named(name):
                    return self._module.product([name])
                case Quotient(number, divisor) | Remainder(number, divisor):
                    sign = "/" if isinstance(atom, Quotient) else "%"
                    text = f"Word({self._number(number)}) {sign} {int(divisor)}u"
                case Computed(Scalar() as index, size):
                    text = f"io.clamped({self.value(index)}, {self._module.product([size])})"
            self._names[atom] = self._named("int", text)
        return self._names[atom]
