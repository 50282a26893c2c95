"""A pass as commands. Only the flags, and GEMMs that go to BLAS, are left to the interpreter."""

from collections.abc import Callable

from cuprnn._compiler import step
from cuprnn._layout import layout_of
from cuprnn.backends.affine import Number
from cuprnn.backends.cpu import time_loop
from cuprnn.backends.cpu.builder import FIRST_STEP, PADDED_T, B, Builder, Matrix, N, T, Words
from cuprnn.backends.cpu.native.moves import ADD, MULTIPLY
from cuprnn.backends.passes.ir import LOOPS, POSITIONS, Op


def lower(b: Builder) -> None:
    for op in b.described.ops:
        b.scratch.append(0)
        if op.kind in LOOPS:
            time_loop.lower(b, op)
        elif op.kind in _MOVES and "flags" not in op.writes:
            for member in range(b.task.members):
                _MOVES[op.kind](b, op, member)
        else:
            b.python(lambda run, op=op: run.machine.run(op, range(run.batch.steps)))  # type: ignore[misc]


def _join(b: Builder, op: Op, member: int) -> None:
    slots, joined = layout_of(b.task.spec).slots, b.matrix(op.writes["w"], member)
    for name, start in {"w": 0, **{f"w.{name}": slot.offset for name, slot in slots.items()}}.items():
        if part := b.described.arguments.get(name):
            b.move(b.matrix(part, member), joined.cut(1, start, part.width), once=True)


def _learned(b: Builder, op: Op, member: int) -> None:
    for direction in range(b.task.spec.directions):
        for (_, index), state in op.writes.items():  # type: ignore[misc]
            row = b.parameter(op.reads["w"], step.learned(index, state.width), member, op.layer, direction)
            b.move(row, b.matrix(state, member, op.layer, direction), source_row=0)


def _pack(b: Builder, op: Op, member: int) -> None:
    _move_rows(b, op, member, *_ends(b, op, member))


def _unpack(b: Builder, op: Op, member: int) -> None:
    """Members that share x add their gradients to the first one's."""
    owner = 0 if op.writes["target"].shared else member
    total, target = _ends(b, op, owner)
    if member != owner:
        b.move(_ends(b, op, member)[0], total, combine=ADD)
    if member == b.task.members - 1 or not op.writes["target"].shared:
        _move_rows(b, op, member, total, target)


def _merge(b: Builder, op: Op, member: int) -> None:
    (both, target), how = _ends(b, op, member), b.task.spec.layer_merge(op.layer)
    merged = both
    if how != "concat":
        (first, second), merged = _halves(b, both), b.room(N, b.task.state_sizes[0])
        factor = b.constant(0.5) if how == "mean" else 0
        b.move(first, merged, factor=factor)
        b.move(second, merged, factor=factor, combine=MULTIPLY if how == "mul" else ADD)
    _move_rows(b, op, member, merged, target)


def _split(b: Builder, op: Op, member: int) -> None:
    (dy, both), how = _ends(b, op, member), b.task.spec.layer_merge(op.layer)
    for direction, target in enumerate([both] if how == "concat" else _halves(b, both)):
        _move_rows(b, op, member, dy, target, factor=b.constant(0.5) if how == "mean" else 0)
        if how == "mul":
            b.move(_halves(b, b.matrix(op.reads["factors"], member))[1 - direction], target, combine=MULTIPLY)


def _ends(b: Builder, op: Op, member: int) -> tuple[Matrix, Matrix]:
    return b.matrix(op.reads["source"], member), b.matrix(op.writes["target"], member)


def _halves(b: Builder, both: Matrix) -> list[Matrix]:
    width = b.task.state_sizes[0]
    return [both.cut(1, start, width) for start in (0, width)]


def _move_rows(
    b: Builder, op: Op, member: int, source: Matrix, target: Matrix, factor: Words | int = 0
) -> None:
    """It packs or pads as the operation's buffers need, and does the dropout between layers."""
    pads = op.writes["target"].rows == POSITIONS
    options: dict[str, Number | Words] = {
        "from_positions": op.reads["source"].rows == POSITIONS,
        "to_positions": pads,
    }
    options |= {"size": B, "steps": PADDED_T if pads else T, "lengths": b.lengths, "callers": b.callers}
    if op.kind in ("merge", "split") and b.task.dropout and op.layer < b.task.spec.num_layers - 1:
        options["kept_factor"] = b.real("dropout", lambda scalars: 1 / (1 - scalars.rates.dropout))
        options["threshold"], options["stream"] = b.draws(member, op.layer, 0, step.DROPOUT)
    b.move(source, target, factor=factor, first_step=FIRST_STEP, **options)


_MOVES: dict[str, Callable[[Builder, Op, int], None]] = {
    "join": _join,
    "learned": _learned,
    "pack": _pack,
    "unpack": _unpack,
    "merge": _merge,
    "split": _split,
}
