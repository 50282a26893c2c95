"""The routines that every cell shares, for one float type. All their sizes come at run time.

A packed matrix is a row of panels. A panel holds one cache line of columns for every k, so a GEMM reads it
straight through. A GEMM adds in the same order whatever its rows and threads are.

    gemm(arguments)             C = A·B, or C += A·B. `GemmArguments` says where they are
    pack(arguments, share)      a share of each matrix in a list; see `PackArguments`
    add_rows(total, rows, stride, count, panels)    total, in float64, += the sum of the rows
    drop(arguments, share)      dropout between layers; see `DropArguments`
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cuprnn.backends.cpu.native import draws, functions, ir, sharing
from cuprnn.backends.cpu.native.ir import INT, POINTER, Function, Module, Type, Value
from cuprnn.backends.cpu.native.target import LINE, Target

_DEPTH = 512  # of a block of k: that much of a panel stays in the first cache
_BLOCK_BYTES = 160 << 10  # so much of A stays in the second
MOST_TILE_ROWS, _MOST_PANELS = 6, 6  # each takes a register for its address
MOST_DOT_ROWS, LEAST_DOT_DEPTH = 8, 128  # within these, dot products beat packing
_LEAST_SHARED_WORK = 1 << 11  # rows·k·panels


class GemmArguments(NamedTuple):
    """64-bit words. Distances are in bytes. Whole panels of C are written."""

    a: Any
    a_row: Any
    a_k: Any
    b: Any
    unpacked: Any  # null, or `PackArguments`: then `b` is only room for it, as it must be if A is transposed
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


class DropArguments(NamedTuple):
    """64-bit words. The first five are addresses."""

    source: Any
    target: Any
    factor: Any
    steps: Any
    sequences: Any
    rows: Any
    width: Any
    first_step: Any
    stream: Any
    threshold: Any


def text(target: Target, itemsize: int) -> str:
    module, panel = Module(), ir.real(itemsize).times(LINE // itemsize)
    pack_panels = _pack_panels(module, panel)
    _gemm(module, sharing.define(module, target), _gemm_share(module, target, panel, pack_panels))
    _pack(module, panel, pack_panels)
    _add_rows(module, panel)
    _drop(module, panel)
    return str(module)


def _read(record: Any, address: Value, pointers: Sequence[str]) -> Any:
    kinds = [POINTER if name in pointers else INT for name in record._fields]
    return record(*((address + 8 * index).load(kind) for index, kind in enumerate(kinds)))


def _read_gemm(address: Value) -> GemmArguments:
    return _read(GemmArguments, address, ("a", "b", "unpacked", "c", "team"))


def _read_pack(address: Value) -> PackArguments:
    return _read(PackArguments, address, ("source", "target"))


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


def _gemm_share(module: Module, target: Target, panel: Type, pack_panels: Function) -> Function:
    """A strip of B stays in the first cache while a block of A's rows passes. Share −1 is the whole."""
    accumulators = target.registers * 3 // 4 * target.vector_bytes // LINE
    most_rows = min(accumulators, MOST_TILE_ROWS)
    widest = [min(accumulators // rows, _MOST_PANELS) for rows in range(1, most_rows + 1)]
    tiles = []
    for count, most in enumerate(widest, 1):
        own = [_tile(module, panel, count, panels) for panels in range(1, most + 1)]
        tiles += own + own[-1:] * (_MOST_PANELS - most)

    f = module.function("gemm_share", POINTER, INT)
    address, share = f.arguments
    g, table = _read_gemm(address), module.table(f, "tiles", tiles)
    # Divisions are slow, and the smallest GEMMs need none.
    first_panel, last_panel = f.either(
        share >= 0, lambda: [edge * g.panels // g.shares for edge in (share, share + 1)], [0, g.panels]
    )
    is_turned, is_unpacked = g.a_k.differs(panel.itemsize), g.unpacked.differs(0)
    is_few = is_unpacked & (is_turned ^ 1) & (g.rows <= MOST_DOT_ROWS) & (g.depth >= LEAST_DOT_DEPTH)
    with f.when(is_few), f.when(_read_pack(g.unpacked).k_stride.equals(panel.itemsize)):
        f.call(_dots(module, target, panel), address, first_panel, last_panel)
        f.leave()
    fitting = f.value(_BLOCK_BYTES // panel.itemsize // most_rows)
    (block_rows,) = f.either(
        g.rows > 8 * most_rows, lambda: [(fitting // g.depth).at_least(8) * most_rows], [g.rows]
    )
    with f.when(is_turned):
        f.call(pack_panels, g.unpacked, first_panel, last_panel, g.b + first_panel * g.depth * LINE)
    is_unpacked = is_unpacked ^ is_turned
    most_panels = f.value(widest[-1])
    for count, most in enumerate(widest[:-1], 1):
        most_panels = g.rows.equals(count).choose(most, most_panels)
    most_panels = is_unpacked.choose(most_panels.at_most(4 * target.vector_bytes // LINE), most_panels)
    is_backwards = g.backwards.differs(0) & (g.rows <= most_rows)

    blocks = f.loop(0)
    (first_row,) = blocks.values
    last_row = first_row + _next_count(g.rows - first_row, block_rows)
    strips = f.loop(last_panel - first_panel)
    (left,) = strips.values
    strips.leave_unless(left > 0)
    panels = _next_count(left, most_panels)
    start = is_backwards.choose(first_panel + left - panels, last_panel - left)
    strip, c = g.b + is_unpacked.choose(first_panel, start) * g.depth * LINE, g.c + start * LINE
    with f.when(is_unpacked):
        f.call(pack_panels, g.unpacked, start, start + panels, strip)
    with f.each(0, g.depth, _DEPTH) as k:
        a, b, depth = g.a + k * g.a_k, strip + k * LINE, (g.depth - k).at_most(_DEPTH)
        down = f.loop(first_row)
        (row,) = down.values
        rows = _next_count(last_row - row, most_rows)
        tile = (table + (rows * _MOST_PANELS + panels - (_MOST_PANELS + 1)) * 8).load(POINTER)
        f.call(tile, address, a + row * g.a_row, b, c + row * g.c_row, depth, g.adds | k)
        down.repeat(row + rows, provided=row + rows < last_row)
    strips.repeat(left - panels)
    blocks.repeat(last_row, provided=last_row < g.rows)
    return f


def _tile(module: Module, panel: Type, rows: int, panels: int) -> Function:
    """So much of C, with its sums in registers."""
    f = module.function(f"tile_{rows}x{panels}", POINTER, POINTER, POINTER, POINTER, INT, INT)
    address, a, b, c, depth, adds = f.arguments
    g = _read_gemm(address)
    a_rows = [(a + g.a_row * row).opaque() for row in range(rows)]
    b_panels = [(b + g.depth * (index * LINE)).opaque() for index in range(panels)]
    end = depth * LINE
    loop = f.loop(0, 0, *[f.value(0, panel)] * (rows * panels))
    in_a, in_b, *sums = loop.values
    for each in b_panels if rows > 2 else ():  # with fewer rows the loads alone keep the memory busy
        (each + in_b + 32 * LINE).prefetch()
    lines = [(each + in_b).load(panel) for each in b_panels]
    for row, start in enumerate(a_rows):
        factor = (start + in_a).load(panel.times(0)).spread(panel.lanes)
        for index, line in enumerate(lines, row * panels):
            sums[index] = factor.times_plus(line, sums[index])
    in_b = in_b + LINE
    loop.repeat(in_a + g.a_k, in_b, *sums, provided=in_b.differs(end))
    places = [c + (g.c_row * row + index * LINE) for row in range(rows) for index in range(panels)]
    sums = f.either(
        adds.differs(0), lambda: [s + p.load(panel) for p, s in zip(places, sums, strict=True)], sums
    )
    for place, total in zip(places, sums, strict=True):
        place.store(total)
    return f


def _dots(module: Module, target: Target, panel: Type) -> Function:
    """Some panels of C from a B that is read where it lies, column by column. It serves a few rows of A."""
    f = module.function("dots", POINTER, INT, INT)
    address, first, last = f.arguments
    g, size = _read_gemm(address), panel.itemsize
    m, vector, end = _read_pack(g.unpacked), panel.times(target.vector_bytes // size), g.depth * size
    whole = end & -target.vector_bytes
    with f.each(first * panel.lanes, last * panel.lanes, 4) as left, f.each(0, g.rows, 2) as top:
        # The last row and column stand in for those beyond them.
        rows = [(top + row).at_most(g.rows - 1) for row in range(2)]
        a_rows = [(g.a + row * g.a_row).opaque() for row in rows]
        b_columns = [
            (m.source + (left + i).at_most(m.columns - 1) * m.column_stride).opaque() for i in range(4)
        ]
        sums = [f.value(0, panel.times(1))] * 8
        for start, stop, kind in ((whole, end, panel.times(1)), (0, whole, vector)):
            loop = f.loop(start, *[f.value(0, kind)] * 8)
            offset, *partial = loop.values
            loop.leave_unless(offset < stop)
            pairs = itertools.product(
                *([(each + offset).load(kind) for each in side] for side in (a_rows, b_columns))
            )
            loop.repeat(
                offset + kind.lanes * size,
                *(a.times_plus(b, s) for (a, b), s in zip(pairs, partial, strict=True)),
            )
            sums = [functions.folded([total, each], "add") for total, each in zip(sums, partial, strict=True)]
        for (row, column), total in zip(itertools.product(rows, range(4)), sums, strict=True):
            (g.c + (row * g.c_row + (left + column) * size)).store(total)
    return f


def _pack(module: Module, panel: Type, pack_panels: Function) -> None:
    f = module.function("pack", POINTER, INT)
    address, share = f.arguments
    shares, count = address.load(), (address + 8).load()
    with f.each(0, count) as index:
        arguments = address + (index * (8 * len(PackArguments._fields)) + 16)
        m = _read_pack(arguments)
        panels = (m.columns + (panel.lanes - 1)) // panel.lanes
        first, last = (edge * panels // shares for edge in (share, share + 1))
        f.call(pack_panels, arguments, first, last, m.target + first * m.depth * LINE)


def _pack_panels(module: Module, panel: Type) -> Function:
    f = module.function("pack_panels", POINTER, INT, INT, POINTER)
    arguments, first, last, room = f.arguments
    m, size, lanes = _read_pack(arguments), panel.itemsize, panel.lanes
    whole = m.column_stride.equals(size).choose((m.columns // lanes).at_most(last).at_least(first), first)
    with (
        f.each(0, m.depth, 8) as top,
        f.each(first, whole) as which,
        f.each(top, (top + 8).at_most(m.depth)) as k,
    ):
        line = m.source + (k * m.k_stride + which * LINE)
        (line + 8 * m.k_stride).prefetch()
        (room + ((which - first) * m.depth + k) * LINE).store(line.load(panel))
    with f.each(whole, last) as which:
        source, target = m.source + which * lanes * m.column_stride, room + (which - first) * m.depth * LINE
        columns = (m.columns - which * lanes).at_most(lanes)
        # Half a panel at a time: more rows than that would not fit one set of the cache.
        side, half = 16 // size, lanes // 2
        turned = m.k_stride.equals(size).choose(m.depth & -side, 0)
        with f.each(0, lanes, half) as left:
            # The last column stands in for those beyond it.
            starts = [
                source + (columns - 1).at_most(left + column) * m.column_stride for column in range(half)
            ]
            own = target + left * size
            with f.each(0, turned, side) as k:
                lines = _transposed([(start + k * size).load(panel.times(side)) for start in starts])
                for offset, line in enumerate(lines):
                    (own + (k + offset) * LINE).store(line)
            with f.each(turned, m.depth) as k:
                for column, start in enumerate(starts):
                    (own + (k * LINE + column * size)).store((start + k * m.k_stride).load(panel.times(0)))
    return f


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


def _drop(module: Module, panel: Type) -> None:
    f = module.function("drop", POINTER, INT)
    d = _read(DropArguments, f.arguments[0], DropArguments._fields[:5])
    factor, whole = d.factor.load(panel.times(0)), d.width & -panel.lanes
    with f.each(0, d.rows) as row:
        time, sequence = ((table + row * 8).load() for table in (d.steps, d.sequences))
        shared = draws.row_hash(d.stream, time + d.first_step, sequence)
        for first, last, lanes in ((0, whole, panel.lanes), (whole, d.width, 1)):
            with f.each(first, last, lanes) as column:
                offset = (row * d.width + column) * panel.itemsize
                kept = (d.source + offset).load(panel.times(lanes)) * factor.spread(lanes)
                (d.target + offset).store(
                    draws.hits(draws.words(shared, column, lanes), d.threshold).choose(0, kept)
                )
