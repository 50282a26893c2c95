"""`gemm(arguments)`: C = A·B, or C += A·B, in tiles whose sums stay in registers.

Except in `_dots`, it adds in the same order, whatever the rows and the threads are.
"""

import itertools
from typing import Any, NamedTuple

from cuprnn.backends.cpu.native import functions, ir, packing
from cuprnn.backends.cpu.native.ir import INT, POINTER, Function, Module, Type, Value
from cuprnn.backends.cpu.native.sharing import Team
from cuprnn.backends.target import LINE, Target

_DEPTH = 512  # of a block of k: that much of a panel stays in the first cache
_BLOCK_BYTES = 160 << 10  # so much of A stays in the second
_SLAB_PANELS = 16  # memory is slow to give shorter runs of a row
MOST_TILE_ROWS, _MOST_PANELS = 6, 6  # each takes a register for its address
MOST_DOT_ROWS, LEAST_DOT_DEPTH = 8, 128  # within these, dot products beat packing
_MOST_SWEPT_ROWS, _SWEPT = 4, 8  # of A, and the rows of B that are read side by side
_LEAST_SHARED_WORK = 1 << 11  # rows·k·panels


class GemmArguments(NamedTuple):
    """Distances are in bytes. Whole panels of C are written."""

    a: ir.Word
    a_row: ir.Word
    a_k: ir.Word
    b: ir.Word
    unpacked: (
        ir.Word
    )  # null, or `PackArguments`: then `b` is only room for it, as it must be if A is transposed
    c: ir.Word
    c_row: ir.Word
    rows: ir.Word
    depth: ir.Word
    panels: ir.Word
    adds: ir.Word
    backwards: ir.Word  # start with the last panels, which the previous step left in the cache
    mailbox: ir.Word  # these two are a `Team`
    threads: ir.Word


def define(module: Module, target: Target, panel: Type, share_out: Function, pack_panels: Function) -> None:
    """A team divides C's longer side, since every thread reads all of the other side's operand."""
    columns = _columns(module, target, panel, pack_panels)
    f = module.function("gemm", POINTER)
    (address,) = f.arguments
    g = _read_gemm(address)
    is_turned = g.a_k.differs(panel.itemsize)
    with f.when(g.threads.equals(1) & (is_turned ^ 1)):  # the smallest GEMMs would notice the rest
        f.call(columns, address, 0, g.panels)
        f.leave()
    g = _read_gemm(address)
    team = Team(g.mailbox, (g.rows * g.depth * g.panels >= _LEAST_SHARED_WORK).choose(g.threads, 1))
    with f.when(is_turned):
        team.share(share_out, _pack_columns(module, pack_panels), address, g.panels)
    with f.when((team.size > 1) & (g.rows > g.panels * panel.lanes) & (is_turned | g.unpacked.equals(0))):
        f.call(share_out, team.mailbox, 1, team.size, _rows(module, columns), address, g.rows)
        f.leave()
    team.share(share_out, columns, address, g.panels)


def _read_gemm(address: Value) -> GemmArguments:
    return ir.read(GemmArguments, address, ("a", "b", "unpacked", "c", "mailbox"))


def _pack_columns(module: Module, pack_panels: Function) -> Function:
    f = module.function("pack_columns", POINTER, INT, INT)
    address, first, last = f.arguments
    g = _read_gemm(address)
    f.call(pack_panels, g.unpacked, first, last, g.b + first * g.depth * LINE)
    return f


def _rows(module: Module, columns: Function) -> Function:
    """Some rows of C, from a packed B."""
    f = module.function("rows", POINTER, INT, INT)
    address, first, last = f.arguments
    g, own = _read_gemm(address), f.local(8 * len(GemmArguments._fields))
    ir.write(own, g._replace(a=g.a + first * g.a_row, c=g.c + first * g.c_row, rows=last - first))
    f.call(columns, own, 0, g.panels)
    return f


def _next_count(left: Value, most: Any) -> Value:
    """At most `most`, and such that the last two counts are nearly equal."""
    return (left > most).choose((left + 1 >> 1).at_most(most), left)


def _columns(module: Module, target: Target, panel: Type, pack_panels: Function) -> Function:
    """Some panels of C. A strip of B stays in the first cache while a block of A's rows passes."""
    accumulators = target.registers * 3 // 4 * target.vector_bytes // LINE
    most_rows = min(accumulators, MOST_TILE_ROWS)
    widest = [min(accumulators // rows, _MOST_PANELS) for rows in range(1, most_rows + 1)]
    tiles = []
    for count, most in enumerate(widest, 1):
        own = [_tile(module, panel, count, panels) for panels in range(1, most + 1)]
        tiles += own + own[-1:] * (_MOST_PANELS - most)

    f = module.function("columns", POINTER, INT, INT)
    address, first_panel, last_panel = f.arguments
    g, table = _read_gemm(address), module.table(f, "tiles", tiles)
    is_unpacked = g.unpacked.differs(0) & g.a_k.equals(panel.itemsize)
    with f.when(is_unpacked):
        m, is_deep = packing.read_arguments(g.unpacked), g.depth >= LEAST_DOT_DEPTH
        with f.when(m.k_stride.differs(panel.itemsize)):
            is_few = is_deep & (g.rows <= _MOST_SWEPT_ROWS) & m.column_stride.equals(panel.itemsize)
            swept = is_few.choose((m.columns // panel.lanes).at_most(last_panel), 0).at_least(first_panel)
            f.call(_sweeps(module, target, panel), address, first_panel, swept)
            f.call(_slabs(module, f, pack_panels), address, swept, last_panel)
            f.leave()
        with f.when(is_deep & (g.rows <= MOST_DOT_ROWS)):
            f.call(_dots(module, target, panel), address, first_panel, last_panel)
            f.leave()
    fitting = f.value(_BLOCK_BYTES // panel.itemsize // most_rows)
    # Divisions are slow, and the smallest GEMMs need none.
    (block_rows,) = f.either(
        (g.rows > 8 * most_rows) & (is_unpacked ^ 1),  # each block would pack B anew
        lambda: [(fitting // g.depth).at_least(8) * most_rows],
        [g.rows],
    )
    # A shallow gradient takes the time of its stores, and memory is slow to take those in tall strips.
    shallow = block_rows.at_most(((g.depth >> 2) + 1) * most_rows)
    block_rows = g.a_k.equals(panel.itemsize).choose(block_rows, shallow)
    most_panels = f.value(widest[-1])
    for count, most in enumerate(widest[:-1], 1):
        most_panels = g.rows.equals(count).choose(most, most_panels)
    most_panels = is_unpacked.choose(most_panels.at_most(4 * target.vector_bytes // LINE), most_panels)
    is_backwards = g.backwards.differs(0) & (g.rows <= most_rows)
    # A small B is in the cache already.
    fetches_next = (g.rows > most_rows) & (g.depth * g.panels > _BLOCK_BYTES // LINE)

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

    def next_in_source() -> list[Value]:
        m = packing.read_arguments(g.unpacked)
        return [m.source + ((start + panels) * panel.lanes * m.column_stride + k * LINE)]

    def fetching() -> list[Value]:
        """A block's tiles fetch the B that follows: a panel each, or a half or a quarter if they are many."""
        packed = (k + depth < g.depth).choose(b + depth * LINE, strip + panels * g.depth * LINE)
        (next_b,) = f.either(is_unpacked, next_in_source, [packed])
        halvings = sum((last_row - first_row > (panels * n - 1) * most_rows).choose(1, 0) for n in (2, 4))
        which, pace = number >> halvings, f.value(LINE) >> halvings
        place = which * g.depth * LINE + (number - (which << halvings)) * depth * pace
        return [(which < panels).choose(next_b + place, b), pace]

    with f.each(0, g.depth, _DEPTH) as k:
        a, b, depth = g.a + k * g.a_k, strip + k * LINE, (g.depth - k).at_most(_DEPTH)
        down = f.loop(first_row, 0)
        row, number = down.values
        rows = _next_count(last_row - row, most_rows)
        tile = (table + (rows * _MOST_PANELS + panels - (_MOST_PANELS + 1)) * 8).load(POINTER)
        ahead = f.either(fetches_next, fetching, [b + 32 * LINE, LINE])
        f.call(tile, address, a + row * g.a_row, b, c + row * g.c_row, depth, g.adds | k, *ahead)
        down.repeat(row + rows, number + 1, provided=row + rows < last_row)
    strips.repeat(left - panels)
    blocks.repeat(last_row, provided=last_row < g.rows)
    return f


def _slabs(module: Module, columns: Function, pack_panels: Function) -> Function:
    """Some panels of C from a B that lies row by row. It packs a wide slab at a time."""
    f = module.function("slabs", POINTER, INT, INT)
    address, first, last = f.arguments
    own, part = (f.local(8 * len(each._fields)) for each in (GemmArguments, packing.PackArguments))
    g = _read_gemm(address)
    m, room = packing.read_arguments(g.unpacked), g.b + first * g.depth * LINE
    with f.each(0, g.depth, _DEPTH) as k, f.each(first, last, _SLAB_PANELS) as start:
        depth, stop = (g.depth - k).at_most(_DEPTH), (start + _SLAB_PANELS).at_most(last)
        ir.write(part, m._replace(source=m.source + k * m.k_stride, depth=depth))
        f.call(pack_panels, part, start, stop, room)
        ends = g._replace(a=g.a + k * g.a_k, b=room, unpacked=0, c=g.c + start * LINE)
        ir.write(own, ends._replace(depth=depth, panels=stop - start, adds=g.adds | k))
        f.call(columns, own, 0, stop - start)
    return f


def _sweeps(module: Module, target: Target, panel: Type) -> Function:
    """Some whole panels of C from a B that is read where it lies, row by row. It serves a few rows of A."""
    f = module.function("sweeps", POINTER, INT, INT)
    address, first, last = f.arguments
    g, size = _read_gemm(address), panel.itemsize
    m, vector = packing.read_arguments(g.unpacked), panel.times(target.vector_bytes // size)
    # The sums lie where B would have been packed.
    width, room = (last - first) * LINE, g.b + first * g.depth * LINE
    with f.when(width > 0), f.each(0, g.depth, _DEPTH) as top:
        with f.each(0, g.rows * width, target.vector_bytes) as at:
            (room + at).store(f.value(0, vector))
        bottom = (top + _DEPTH).at_most(g.depth)
        for start, stop, count in ((top, bottom & -_SWEPT, _SWEPT), (bottom & -_SWEPT, bottom, 1)):
            with f.each(start, stop, count) as k, f.each(0, g.rows) as row:
                a, sums = g.a + (row * g.a_row + k * size), (room + row * width).opaque()
                factors = [(a + i * size).load(panel.times(0)).spread(vector.lanes) for i in range(count)]
                lines = [(m.source + ((k + i) * m.k_stride + first * LINE)).opaque() for i in range(count)]
                with f.each(0, width, target.vector_bytes) as at:
                    total = (sums + at).load(vector)
                    for factor, line in zip(factors, lines, strict=True):
                        total = factor.times_plus((line + at).load(vector), total)
                    (sums + at).store(total)
        with f.each(0, g.rows) as row, f.each(0, width, target.vector_bytes) as at:
            total, place = (room + (row * width + at)).load(vector), g.c + (row * g.c_row + first * LINE + at)
            place.store((g.adds | top).differs(0).choose(total + place.load(vector), total))
    return f


def _tile(module: Module, panel: Type, rows: int, panels: int) -> Function:
    """So much of C, with its sums in registers. For each k, it fetches `pace` bytes from `ahead` on."""
    f = module.function(f"tile_{rows}x{panels}", POINTER, POINTER, POINTER, POINTER, INT, INT, POINTER, INT)
    address, a, b, c, depth, adds, ahead, pace = f.arguments
    g = _read_gemm(address)
    a_rows = [(a + g.a_row * row).opaque() for row in range(rows)]
    b_panels = [(b + g.depth * (index * LINE)).opaque() for index in range(panels)]
    end = depth * LINE
    loop = f.loop(0, 0, ahead, *[f.value(0, panel)] * (rows * panels))
    in_a, in_b, ahead, *sums = loop.values
    if rows > 2:  # with fewer rows the loads alone keep the memory busy
        ahead.prefetch()
    lines = [(each + in_b).load(panel) for each in b_panels]
    for row, start in enumerate(a_rows):
        factor = (start + in_a).load(panel.times(0)).spread(panel.lanes)
        for index, line in enumerate(lines, row * panels):
            sums[index] = factor.times_plus(line, sums[index])
    in_b = in_b + LINE
    loop.repeat(in_a + g.a_k, in_b, ahead + pace, *sums, provided=in_b.differs(end))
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
    m = packing.read_arguments(g.unpacked)
    vector = panel.times(target.vector_bytes // size)
    end = g.depth * size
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
