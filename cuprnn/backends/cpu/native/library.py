"""The routines that every cell shares, for one float type. All their sizes come at run time.

A packed matrix is a row of panels. A panel holds one cache line of columns for every k, so a GEMM reads it
straight through. A GEMM adds in the same order whatever its rows and threads are.

    gemm(arguments)             C = A·B, or C += A·B. `GemmArguments` says where they are
    pack(arguments, share)      a share of each matrix in a list; see `PackArguments`
    add_rows(total, rows, stride, count, panels)    total, in float64, += the sum of the rows
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cuprnn.backends.cpu.native import ir, sharing
from cuprnn.backends.cpu.native.ir import INT, POINTER, Function, Module, Type, Value
from cuprnn.backends.cpu.native.target import LINE, Target

_DEPTH = 256  # of a block of k: that much of a panel stays in the first cache
_BLOCK_BYTES = 160 << 10  # so much of A stays in the second
_MOST_ROWS, _MOST_PANELS = 6, 6  # of a tile, each of which takes a register for its address
_LEAST_SHARED_WORK = 1 << 11  # rows·k·panels


class GemmArguments(NamedTuple):
    """64-bit words. Distances are in bytes. Whole panels of C are written."""

    a: Any
    a_row: Any
    a_k: Any
    b: Any
    b_k: Any
    b_panel: Any
    c: Any
    c_row: Any
    rows: Any
    depth: Any
    panels: Any
    adds: Any
    backwards: Any  # start with the last panels, which the previous step left in the cache
    team: Any
    shares: Any


class PackArguments(NamedTuple):
    """64-bit words. `pack` takes the number of shares, that of matrices, and then these for each."""

    source: Any
    k_stride: Any
    column_stride: Any
    depth: Any
    columns: Any
    target: Any


def text(target: Target, itemsize: int) -> str:
    module, panel = Module(), ir.real(itemsize).times(LINE // itemsize)
    _gemm(module, sharing.define(module, target), _gemm_share(module, target, panel))
    _pack(module, panel)
    _add_rows(module, panel)
    return str(module)


def _read(record: Any, address: Value, pointers: Sequence[str]) -> Any:
    kinds = [POINTER if name in pointers else INT for name in record._fields]
    return record(*((address + 8 * index).load(kind) for index, kind in enumerate(kinds)))


def _read_gemm(address: Value) -> GemmArguments:
    return _read(GemmArguments, address, ("a", "b", "c", "team"))


def _gemm(module: Module, share_out: Function, gemm_share: Function) -> None:
    f = module.function("gemm", POINTER)
    (address,) = f.arguments
    g = _read_gemm(address)
    is_shared = (g.shares > 1) & (g.rows * g.depth * g.panels >= _LEAST_SHARED_WORK)
    with f.when(is_shared):
        f.call(share_out, g.team, gemm_share, address, g.shares)
    with f.when(is_shared ^ 1):
        f.call(gemm_share, address, -1)


def _next_count(left: Value, most: Any) -> Value:
    """At most `most`, and such that the last two counts are nearly equal."""
    return (left > most).choose((left + 1 >> 1).at_most(most), left)


def _gemm_share(module: Module, target: Target, panel: Type) -> Function:
    """Share −1 is the whole."""
    accumulators = target.registers * 3 // 4 * target.vector_bytes // LINE
    most_rows = min(accumulators, _MOST_ROWS)
    widest = [min(accumulators // rows, _MOST_PANELS) for rows in range(1, most_rows + 1)]
    tiles = []
    for rows, most in enumerate(widest, 1):
        own = [_tile(module, panel, rows, panels) for panels in range(1, most + 1)]
        tiles += own + own[-1:] * (_MOST_PANELS - most)

    f = module.function("gemm_share", POINTER, INT)
    address, share = f.arguments
    bounds, g, table = f.local(24), _read_gemm(address), module.table(f, "tiles", tiles)
    # Divisions are slow, and the smallest GEMMs need none.
    for index, value in enumerate((0, g.panels, g.rows)):
        (bounds + 8 * index).store(value)
    with f.when(share >= 0):
        for index in range(2):
            (bounds + 8 * index).store((share + index) * g.panels // g.shares)
    with f.when(g.rows > 8 * most_rows):
        fitting = f.value(_BLOCK_BYTES // panel.itemsize // most_rows) // g.depth
        (bounds + 16).store(fitting.at_least(8) * most_rows)
    first_panel, last_panel, block_rows = ((bounds + 8 * index).load() for index in range(3))
    most_panels = f.value(widest[-1])
    for rows in range(most_rows - 1, 0, -1):
        most_panels = g.rows.equals(rows).choose(widest[rows - 1], most_panels)

    blocks = f.loop(0)
    (first_row,) = blocks.values
    last_row = first_row + _next_count(g.rows - first_row, block_rows)
    strips = f.loop(last_panel - first_panel)
    (left,) = strips.values
    strips.leave_unless(left > 0)
    panels = _next_count(left, most_panels)
    start = g.backwards.differs(0).choose(first_panel + left - panels, last_panel - left)
    with f.each(0, g.depth, _DEPTH) as k:
        a, b, c = g.a + k * g.a_k, g.b + (start * g.b_panel + k * g.b_k), g.c + start * LINE
        depth, adds = (g.depth - k).at_most(_DEPTH), g.adds | k
        down = f.loop(first_row)
        (row,) = down.values
        rows = _next_count(last_row - row, most_rows)
        tile = (table + (rows * _MOST_PANELS + panels - (_MOST_PANELS + 1)) * 8).load(POINTER)
        f.call(tile, address, a + row * g.a_row, b, c + row * g.c_row, depth, adds)
        down.repeat(row + rows, provided=row + rows < last_row)
    strips.repeat(left - panels)
    blocks.repeat(last_row, provided=last_row < g.rows)
    return f


def _tile(module: Module, panel: Type, rows: int, panels: int) -> Function:
    """So much of C, with its sums in registers."""
    f = module.function(f"tile_{rows}x{panels}", POINTER, POINTER, POINTER, POINTER, INT, INT)
    address, a, b, c, depth, adds = f.arguments
    g = _read_gemm(address)
    a_rows = [a + g.a_row * row for row in range(rows)]
    b_panels = [b + g.b_panel * index for index in range(panels)]
    end = depth * g.b_k
    loop = f.loop(0, 0, *[f.value(0, panel)] * (rows * panels))
    in_a, in_b, *sums = loop.values
    if rows == 1:
        factor = (a + in_a).load(panel.times(0)).spread(panel.lanes)
        sums = [factor.times_plus((each + in_b).load(panel), sums[i]) for i, each in enumerate(b_panels)]
    else:
        lines = [(each + in_b).load(panel) for each in b_panels]
        for row, start in enumerate(a_rows):
            factor = (start + in_a).load(panel.times(0)).spread(panel.lanes)
            for index, line in enumerate(lines, row * panels):
                sums[index] = factor.times_plus(line, sums[index])
    in_b = in_b + g.b_k
    loop.repeat(in_a + g.a_k, in_b, *sums, provided=in_b.differs(end))
    c_rows = [c + g.c_row * row for row in range(rows)]
    places = [start + index * LINE for start in c_rows for index in range(panels)]
    with f.when(adds.differs(0)):
        for place, total in zip(places, sums, strict=True):
            place.store(total + place.load(panel))
        f.do("ret void")
        f.begin(f.label())
    for place, total in zip(places, sums, strict=True):
        place.store(total)
    return f


def _pack(module: Module, panel: Type) -> None:
    f = module.function("pack", POINTER, INT)
    address, share = f.arguments
    shares, count, size, lanes = address.load(), (address + 8).load(), panel.itemsize, panel.lanes
    with f.each(0, count) as index:
        m = _read(
            PackArguments, address + (index * (8 * len(PackArguments._fields)) + 16), ("source", "target")
        )
        panels = (m.columns + (lanes - 1)) // lanes
        with f.each(share * panels // shares, (share + 1) * panels // shares) as which:
            source, target = m.source + which * lanes * m.column_stride, m.target + which * m.depth * LINE
            columns = (m.columns - which * lanes).at_most(lanes)
            copied = (columns.equals(lanes) & m.column_stride.equals(size)).choose(m.depth, 0)
            with f.each(0, copied) as k:
                (target + k * LINE).store((source + k * m.k_stride).load(panel))
            # The last column stands in for those beyond it.
            starts = [source + (columns - 1).at_most(column) * m.column_stride for column in range(lanes)]
            side = 16 // size
            turned = (m.k_stride.equals(size) & copied.equals(0)).choose(m.depth & -side, 0)
            with f.each(0, turned, side) as k:
                lines = _transposed([(start + k * size).load(panel.times(side)) for start in starts])
                for offset, line in enumerate(lines):
                    (target + (k + offset) * LINE).store(line)
            with f.each(copied + turned, m.depth) as k:
                for column, start in enumerate(starts):
                    (target + (k * LINE + column * size)).store((start + k * m.k_stride).load(panel.times(0)))


def _transposed(pieces: list[Value]) -> list[Value]:
    """Lane i of every 16-byte piece, for each i. No shuffle but the joins crosses 16 bytes."""
    side, lanes = pieces[0].type.lanes, len(pieces)
    lines = [_joined(pieces[first::side]) for first in range(side)]
    for _ in range(side.bit_length() - 1):
        pairs = zip(lines[: side // 2], lines[side // 2 :], strict=True)
        lines = [
            first.shuffled(
                [i - i % side + half + i % side // 2 + i % 2 * lanes for i in range(lanes)], second
            )
            for first, second in pairs
            for half in (0, side // 2)
        ]
    return lines


def _joined(pieces: list[Value]) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    first, second = _joined(pieces[: len(pieces) // 2]), _joined(pieces[len(pieces) // 2 :])
    return first.shuffled(range(2 * first.type.lanes), second)


def _add_rows(module: Module, panel: Type) -> None:
    f = module.function("add_rows", POINTER, POINTER, INT, INT, INT)
    total, rows, stride, count, panels = f.arguments
    wide, group = panel.of("double"), 16
    # A few rows are added in their own type, which loses next to nothing.
    with f.each(0, count, group) as first, f.each(0, panels) as which:
        last, start = (first + group).at_most(count), rows + which * LINE
        loop = f.loop(first, f.value(0, panel))
        row, partial = loop.values
        partial, row = partial + (start + row * stride).load(panel), row + 1
        loop.repeat(row, partial, provided=row < last)
        place = total + which * (8 * panel.lanes)
        place.store(place.load(wide) + partial.cast("fpext", wide))
