"""`move(arguments, first, last)`: a copy that can also pack, pad, sort, cast, scale, drop out and add.

It goes through `steps` steps of `size` sequences, and copies those from `first` to `last`. Each end has
either a row for every step within a sequence's length, in the batch's order, or one for every position of the
caller's (T, B).
"""

from collections.abc import Callable
from typing import NamedTuple

from cuprnn._arrays import DType, accumulator
from cuprnn.backends.cpu.native import draws, ir
from cuprnn.backends.cpu.native.ir import INT, POINTER, Type, Value

WRITE, ADD, MULTIPLY = range(3)
_POINTERS = "source", "exact", "target", "lengths", "callers", "factor", "kept_factor"
_INFINITY, _REBIAS = 0x7F800000, 112 << 23  # float32's bits, and its exponent's bias less float16's


class MoveArguments(NamedTuple):
    """Distances are in bytes. What is null is left out."""

    source: ir.Word  # null for zeros
    source_row: ir.Word
    source_column: ir.Word
    target: ir.Word
    target_row: ir.Word
    width: ir.Word
    size: ir.Word
    steps: ir.Word = 1
    combine: ir.Word = WRITE
    factor: ir.Word = 0
    exact: ir.Word = 0  # a half source in float32, which stands in wherever it rounds to that
    lengths: ir.Word = 0
    callers: ir.Word = 0
    from_positions: ir.Word = 0
    to_positions: ir.Word = 0
    kept_factor: ir.Word = 0  # this and the rest are dropout's
    threshold: ir.Word = 0
    stream: ir.Word = 0
    first_step: ir.Word = 0


def text(source: DType, target: DType) -> str:
    module = ir.Module()
    f = module.function("move", POINTER, INT, INT)
    address, first_rank, last_rank = f.arguments
    m = ir.read(MoveArguments, address, _POINTERS)
    to_positions = m.to_positions.differs(0)
    times = f.loop(0, 0, m.size)
    time, first_row, live_before = times.values
    times.leave_unless(time < m.steps)
    ending = f.loop(live_before)
    (live,) = ending.values
    ending.leave_unless(live > 0)
    ending.repeat(live - 1, provided=m.lengths.entry(live - 1, m.steps) <= time)
    ranks = f.loop(first_rank)
    (rank,) = ranks.values
    ranks.leave_unless(rank < to_positions.choose(last_rank, last_rank.at_most(live)))
    is_live, row = rank < live, first_row + rank
    caller = m.callers.entry(rank, rank)
    position = time * m.size + caller
    index = m.from_positions.differs(0).choose(position, row)
    (hashed,) = f.either(
        m.kept_factor.differs(0), lambda: [draws.row_hash(m.stream, time + m.first_step, caller)], [0]
    )
    own = m._replace(
        source=(is_live & m.source.differs(0)).choose(m.source + index * m.source_row, 0),
        exact=m.exact.differs(0).choose(m.exact + index * m.width * 4, 0),
        target=m.target + to_positions.choose(position, row) * m.target_row,
    )
    first, together = f.value(0), m.source_column.equals(source.itemsize).choose(m.width, 0)
    for lanes, last in ((16, together & -16), (4, together & -4), (1, m.width)):
        with f.each(first, last, lanes) as column:
            _move_columns(own, source, target, hashed, column, lanes)
        first = last
    ranks.repeat(rank + 1)
    times.repeat(time + 1, first_row + live, live)
    return str(module)


def _move_columns(
    m: MoveArguments, source: DType, target: DType, hashed: Value, column: Value, lanes: int
) -> None:
    f, kind = column.function, ir.real(accumulator(target).itemsize).times(lanes)
    address = m.target + column * target.itemsize

    def change(condition: Value, compute: Callable[[], Value]) -> Value:
        return f.either(condition, lambda: [compute()], [value])[0]

    def scaled(factor: Value) -> Value:
        return value * factor.load(kind.times(0)).spread(lanes)

    def refined() -> Value:
        exact = (m.exact + column * 4).load(kind)
        return _widened(_narrowed(exact, source), source).equals(value).choose(exact, value)

    value = f.value(0, kind)
    value = change(m.source.differs(0), lambda: _load(m.source + column * m.source_column, source, kind))
    if source.itemsize == 2:
        value = change(m.exact.differs(0), refined)
    value = change(m.factor.differs(0), lambda: scaled(m.factor))
    value = change(
        m.kept_factor.differs(0),
        lambda: draws.hits(draws.words(hashed, column, lanes), m.threshold).choose(0, scaled(m.kept_factor)),
    )
    value = change(m.combine.equals(ADD), lambda: value + _load(address, target, kind))
    value = change(m.combine.equals(MULTIPLY), lambda: value * _load(address, target, kind))
    address.store(_narrowed(value, target) if target.itemsize == 2 else value)


def _load(address: Value, dtype: DType, kind: Type) -> Value:
    if dtype.itemsize == 2:
        return _widened(address.load(kind.of("i16")), dtype)
    return address.load(ir.real(dtype.itemsize).times(kind.lanes)).cast("fptrunc", kind)


# Not every CPU has instructions for the half types. These need none, and meet no denormal float32.


def _widened(half: Value, dtype: DType) -> Value:
    kind, bits = half.type.of("float"), half.cast("zext", half.type.of("i32"))
    if dtype.name == "float16":
        size = bits & 0x7FFF
        large = (size < 0x7C00).choose((size << 13) + _REBIAS, size << 13 | _INFINITY)
        small = (size.cast("sitofp", kind) * 2.0**-24).bits
        return ((size < 0x400).choose(small, large) | (bits ^ size) << 16).cast("bitcast", kind)
    return (bits << 16).cast("bitcast", kind)


def _narrowed(value: Value, dtype: DType) -> Value:
    """To the nearest, and on a tie to the even one."""

    def rounded(bits: Value, dropped: int) -> Value:
        return bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped

    size, nan = abs(value).bits, 0x7E00 if dtype.name == "float16" else 0x7FC0
    if dtype.name == "float16":
        small = (abs(value) + 0.5).bits - 0x3F000000  # the sum's last place is that of a denormal float16
        half = (abs(value) < 2.0**-14).choose(small, rounded(size - _REBIAS, 13).at_most(0x7C00))
    else:
        half = rounded(size, 16)
    signed = (size > _INFINITY).choose(nan, half) | (value.bits ^ size) >> 16
    return signed.cast("trunc", value.type.of("i16"))
