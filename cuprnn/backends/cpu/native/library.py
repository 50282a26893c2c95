"""The routines that every cell shares, for one float type. All their sizes come at run time.

Beside those of `gemm`, `packing` and `sharing`:

    add_rows(total, rows, stride, count, panels)    total, in float64, += the sum of the rows
    add_up(arguments, share)                        adds matrices to others, in order; see `AddArguments`
    drop(arguments, share)                          dropout between layers; see `DropArguments`
"""

from typing import Any, NamedTuple

from cuprnn.backends.cpu.native import draws, gemm, ir, packing, sharing
from cuprnn.backends.cpu.native.ir import INT, POINTER, Module, Type
from cuprnn.backends.target import LINE, Target


class AddArguments(NamedTuple):
    """64-bit words. `add_up` takes the number of shares, that of additions, and then these for each."""

    target: Any
    source: Any
    lines: Any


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
    gemm.define(module, target, panel, sharing.define(module, target), packing.define(module, panel))
    _add_rows(module, panel)
    _add_up(module, panel)
    _drop(module, panel)
    return str(module)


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


def _add_up(module: Module, panel: Type) -> None:
    f = module.function("add_up", POINTER, INT)
    address, share = f.arguments
    shares, count = address.load(), (address + 8).load()
    with f.each(0, count) as index:
        a = ir.read(
            AddArguments, address + (index * (8 * len(AddArguments._fields)) + 16), ("target", "source")
        )
        first, last = (edge * a.lines // shares * LINE for edge in (share, share + 1))
        with f.each(first, last, LINE) as offset:
            (a.target + offset).store((a.target + offset).load(panel) + (a.source + offset).load(panel))


def _drop(module: Module, panel: Type) -> None:
    f = module.function("drop", POINTER, INT)
    d = ir.read(DropArguments, f.arguments[0], DropArguments._fields[:5])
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
