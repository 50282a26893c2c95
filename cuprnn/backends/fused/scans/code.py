"""Nests as the structs that `kernels/scan/` runs."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from cuprnn._compiler.graph import ROWS, SEQUENCES
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.scans.elements import patch_of
from cuprnn.backends.fused.scans.mapping import Lanes
from cuprnn.backends.fused.scans.statements import Arguments, Body, Homes
from cuprnn.backends.fused.scans.tiles import Tiles
from cuprnn.backends.nests import gemms
from cuprnn.backends.nests.fusion import Nest
from cuprnn.backends.nests.slices import Slicing

_HEAD = "template <class Io> static INLINE"


class Module:
    """One generated header. Each of its kernel's launches may have `Arguments` of its own."""

    def __init__(self, sizes: Sequence[str], slicing: Slicing) -> None:
        self._slicing, self._lines, self._tables = slicing, list[str](), [Arguments(sizes)]
        self._structs, self._looks_up_rows = 0, False

    @property
    def arguments(self) -> Arguments:
        return self._tables[-1]

    @property
    def most_buffers(self) -> int:
        return max(1, *(len(table.buffers) for table in self._tables))

    def new_arguments(self) -> None:
        self._tables.append(Arguments(self.arguments.sizes))

    def header(self, lists: Mapping[str, str], **constants: int) -> str:
        constants |= {"BUFFERS": self.most_buffers, "SIZES": max(1, len(self.arguments.sizes))}
        constants |= {"SLICES": self._slicing.count, "LOOKS_UP_ROWS": self._looks_up_rows}
        aliases = (f"using {name} = {members};" for name, members in lists.items())
        return "\n".join([*scalar.constants(**constants), *self._lines, *aliases, ""])

    def nest(self, nest: Nest, axis: int | None, lanes: Lanes, reads: Homes, writes: Homes) -> str:
        """Returns the struct's name. `axis` is the one of which a block takes its slice."""
        slicing, product = self._slicing, self.arguments.product
        patch = patch_of(nest, slicing, axis, lanes.wide, lanes.deep)
        assert patch is not None
        computing, storing = Body(self.arguments, slicing, reads), Body(self.arguments, slicing, writes)
        for body, flat, counters in (
            (computing, "i", patch.kept),
            (computing, "k", patch.reduced),
            (storing, "i", patch.kept),
        ):
            body.decode(flat, counters)
        for term, (results, targets) in enumerate(zip(patch.values, patch.places, strict=True)):
            names = [f"values[{term * lanes.wide + number}]" for number in range(lanes.wide)]
            computing.values([value for result in results for value in result])
            for name, result in zip(names, results, strict=True):
                value = functools.reduce("combined<COMBINE>({}, {})".format, computing.values(result))
                computing.lines.append(f"{name} = {value};")
            for places in targets:
                is_common = slicing.count > 1 and axis is None and places[0].array not in slicing.shares
                storing.store(places, names, is_common)

        rows = nest.shape[0] if nest.shape[0] in (ROWS, SEQUENCES) else "none"
        kept, summed = (
            (SEQUENCES, "steps")
            if nest.by_sequence
            else ("none", rows)
            if 0 in nest.reduced
            else (rows, "none")
        )
        self._looks_up_rows |= ROWS in (kept, summed) and computing.needs_sequence
        return self._struct(
            f"static constexpr Combine COMBINE = Combine::{nest.combine};",
            f"static constexpr Axis KEPT = Axis::{kept}, SUMMED = Axis::{summed};",
            _constants(
                results=len(nest.terms) * lanes.wide, has_depth=bool(patch.reduced), **lanes._asdict()
            ),
            f"{_HEAD} Word width(const Io& io) {{ return {product(each.size for each in patch.kept)}; }}",
            f"{_HEAD} Word depth(const Io& io) {{ return {product(each.size for each in patch.reduced)}; }}",
            *scalar.function(
                f"{_HEAD} void values(const Io& io, At at, Word i, Word k, Scalar* values)", computing.lines
            ),
            *scalar.function(
                f"{_HEAD} void put(const Io& io, At at, Word i, const Scalar* values)", storing.lines
            ),
        )

    def gemm(self, nest: Nest, tiles: Tiles, homes: Homes) -> str:
        (node,), (target,), arguments = nest.terms, nest.writes, self.arguments
        starred, groups, depth, width = gemms.sizes_of(node)
        arrays = [*((leaf.attribute, leaf.shape) for leaf in nest.factors), target[:2]]
        rows = dict(
            zip(
                ("left", "right", "result"),
                (arguments.row(homes(*own), own[1]) for own in arrays),
                strict=True,
            )
        )
        return self._struct(
            _constants(groups=groups, depth=depth, width=width, **tiles._asdict()),
            f"{_HEAD} int height(const Io& io) {{ return {arguments.product(starred)}; }}",
            *(
                f"{_HEAD} Scalar* {role}(const Io& io, At at) {{ return {row}; }}"
                for role, row in rows.items()
            ),
        )

    def _struct(self, *members: str) -> str:
        self._structs += 1
        self._lines += [f"struct Part{self._structs} {{", *(f"  {line}" for line in members), "};"]
        return f"Part{self._structs}"


def listed(members: Iterable[str], kind: str = "List") -> str:
    return f"{kind}<{', '.join(members)}>"


def _constants(**values: int) -> str:
    return f"static constexpr int {', '.join(f'{name.upper()} = {int(n)}' for name, n in values.items())};"
