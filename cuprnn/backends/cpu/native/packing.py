"""`pack(arguments)`: a matrix, laid out for `gemm`.

A packed matrix is a row of panels. A panel holds one cache line of columns for every k, so a GEMM reads it
straight through.
"""

from typing import NamedTuple

from cuprnn.backends.cpu.native import ir
from cuprnn.backends.cpu.native.ir import INT, POINTER, Function, Module, Type, Value
from cuprnn.backends.target import LINE


class PackArguments(NamedTuple):
    """Strides are in bytes."""

    source: ir.Word
    k_stride: ir.Word
    column_stride: ir.Word
    depth: ir.Word
    columns: ir.Word
    target: ir.Word


def read_arguments(address: Value) -> PackArguments:
    return ir.read(PackArguments, address, ("source", "target"))


def define(module: Module, panel: Type) -> Function:
    """Returns `pack_panels(arguments, first, last, room)`, which packs those panels of one matrix."""
    pack_panels = _pack_panels(module, panel)
    f = module.function("pack", POINTER)
    m = read_arguments(f.arguments[0])
    f.call(pack_panels, f.arguments[0], 0, (m.columns + (panel.lanes - 1)) // panel.lanes, m.target)
    return pack_panels


def _pack_panels(module: Module, panel: Type) -> Function:
    f = module.function("pack_panels", POINTER, INT, INT, POINTER)
    arguments, first, last, room = f.arguments
    m, size, lanes = read_arguments(arguments), panel.itemsize, panel.lanes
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
