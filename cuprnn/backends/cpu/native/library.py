"""The routines that every cell shares, for one float type. All their sizes come at run time.

Beside those of `gemm`, `packing` and `sharing`:

    add_rows(arguments, first, last)    for these panels: total, in float64, += the sum of the rows
"""

from typing import NamedTuple

from cuprnn.backends.cpu.native import gemm, ir, packing, sharing
from cuprnn.backends.cpu.native.ir import INT, POINTER, Module, Type
from cuprnn.backends.target import LINE, Target


class RowsArguments(NamedTuple):
    total: ir.Word
    rows: ir.Word
    stride: ir.Word
    size: ir.Word


def text(target: Target, itemsize: int) -> str:
    module, panel = Module(), ir.real(itemsize).times(LINE // itemsize)
    gemm.define(module, target, panel, sharing.define(module, target), packing.define(module, panel))
    _add_rows(module, panel)
    return str(module)


def _add_rows(module: Module, panel: Type) -> None:
    f = module.function("add_rows", POINTER, INT, INT)
    address, first_panel, last_panel = f.arguments
    total, rows, stride, count = ir.read(RowsArguments, address, ("total", "rows"))
    wide, group = panel.of("double"), 16
    # A few rows are added in their own type, which loses next to nothing.
    with f.each(0, count, group) as first, f.each(first_panel, last_panel) as which:
        last, start = (first + group).at_most(count), rows + which * LINE
        loop = f.loop(first, f.value(0, panel))
        row, partial = loop.values
        partial, row = partial + (start + row * stride).load(panel), row + 1
        loop.repeat(row, partial, provided=row < last)
        place = total + which * (8 * panel.lanes)
        place.store(place.load(wide) + partial.cast("fpext", wide))
