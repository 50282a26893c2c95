"""A pass as commands. Only the flags, and GEMMs that go to BLAS, are left to the interpreter."""

from collections.abc import Callable

from cuprnn._compiler import step
from cuprnn.backends.affine import Number, constant_of
from cuprnn.backends.cpu import scan, time_loop
from cuprnn.backends.cpu.builder import CALL, Builder, Matrix, Words, bits_of
from cuprnn.backends.cpu.native.moves import ADD, MULTIPLY
from cuprnn.backends.passes.ir import LOOPS, POSITIONS, SCANS, Op


def lower(b: Builder) -> None:
    for op in b.described.ops:
        b.scratch.append(0)
        if op.kind in LOOPS:
            time_loop.lower(b, op)
        elif op.kind in SCANS:
            scan.lower(b, op)
        elif op.kind not in _MOVES:
            _interpret(b, op)
        for member in range(b.task.members * (op.kind in _MOVES)):
            _MOVES[op.kind](b, op, member)


def _interpret(b: Builder, op: Op) -> None:
    b.python(lambda run: run.machine.run(op, run.steps))


def _join(b: Builder, op: Op, member: int) -> None:
    joined = b.matrix(op.writes["w"], member)
    for part, start in b.described.parts_of_w().items():
        b.move(b.matrix(part, member), joined.cut(1, start, part.width), once=True)


def _learned(b: Builder, op: Op, member: int) -> None:
    for direction in range(b.task.spec.directions):
        for index in (index for index, starts in enumerate(b.task.learned) if starts):
            state = op.writes["first", index]
            row = b.parameter(op.reads["w"], step.learned(index, state.width), member, op.layer, direction)
            b.move(row, b.matrix(state, member, op.layer, direction), source_row=0)


def _pack(b: Builder, op: Op, member: int) -> None:
    if "target" in op.writes:
        _move_rows(b, op, member, *_ends(b, op, member))
    if "flags" in op.writes and not member:
        _interpret(b, op._replace(writes={"flags": op.writes["flags"]}))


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
        (first, second), merged = _halves(both), b.room(CALL.rows, op.reads["source"].width)
        factor = bits_of(0.5, b.wide) if how == "mean" else 0
        b.move(first, merged, factor=factor)
        b.move(second, merged, factor=factor, combine=MULTIPLY if how == "mul" else ADD)
    _move_rows(b, op, member, merged, target)


def _split(b: Builder, op: Op, member: int) -> None:
    (dy, both), how = _ends(b, op, member), b.task.spec.layer_merge(op.layer)
    for direction, target in enumerate([both] if how == "concat" else _halves(both)):
        _move_rows(b, op, member, dy, target, factor=bits_of(0.5, b.wide) if how == "mean" else 0)
        if how == "mul":
            b.move(_halves(b.matrix(op.reads["factors"], member))[1 - direction], target, combine=MULTIPLY)


def _ends(b: Builder, op: Op, member: int) -> tuple[Matrix, Matrix]:
    return b.matrix(op.reads["source"], member), b.matrix(op.writes["target"], member)


def _halves(both: Matrix) -> list[Matrix]:
    width = constant_of(both.shape[1]) // 2
    return [both.cut(1, start, width) for start in (0, width)]


def _move_rows(b: Builder, op: Op, member: int, *ends: Matrix, **options: Number | Words) -> None:
    """It packs or pads as the operation's buffers need, and does the dropout between layers."""
    packs, pads = op.reads["source"].rows == POSITIONS, op.writes["target"].rows == POSITIONS
    options |= {"from_positions": packs, "to_positions": pads, "lengths": b.lengths, "callers": b.callers}
    options |= {"size": CALL.size, "steps": CALL.padded_steps if pads else CALL.steps}
    if op.kind in ("merge", "split") and b.task.drops_after(op.layer):
        options["kept_factor"] = b.real("dropout", lambda scalars: 1 / (1 - scalars.rates.dropout))
        options["threshold"], options["stream"] = b.draws(member, op.layer, 0, step.DROPOUT)
    b.move(ends[0], ends[1], False, first_step=CALL.first_step, **options)


_MOVES: dict[str, Callable[[Builder, Op, int], None]] = {
    "join": _join,
    "learned": _learned,
    "pack": _pack,
    "unpack": _unpack,
    "merge": _merge,
    "split": _split,
}
