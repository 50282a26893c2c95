"""`Recurrence`: what a time loop and a scan both do around their kernels."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from cuprnn._compiler.graph import ROWS, Name
from cuprnn.backends.affine import Number
from cuprnn.backends.commands import Recorder
from cuprnn.backends.cpu import runtime
from cuprnn.backends.cpu.builder import CALL, Builder, Matrix, Run, Words
from cuprnn.backends.cpu.division import Division
from cuprnn.backends.cpu.native.moves import ADD
from cuprnn.backends.cpu.native.sharing import MAILBOX_BYTES
from cuprnn.backends.passes.ir import Op, shown_roles, walk

Arguments = dict[Hashable, "Number | Words"]
"""A kernel's, by name. It takes those that it needs."""


def rounds(b: Builder, division: Division) -> Iterator[list[tuple[int, int, int]]]:
    """The member, direction and place of the recurrences that run at once."""
    b.threads, task = max(b.threads, division.threads), b.task
    most: Number = 0
    for first in range(0, task.members, division.members):
        if not b.repeats:  # these members work in the memory of those before
            most, b.scratch[-1] = most or b.scratch[-1], 0
        members = range(first, min(first + division.members, task.members))
        ends = itertools.product(members, range(task.spec.directions))
        yield [(*each, place) for place, each in enumerate(ends)]
    b.scratch[-1] = most or b.scratch[-1]


def recorded(
    b: Builder, recorder: Recorder, kernel: runtime.Kernel, entry: str, shares: Sequence[Arguments], team: int
) -> list[Number]:
    """The arguments of `Library.run` for one of a kernel's functions, with so many threads on each share."""
    recorder.kept.append(kernel)
    items = [list(map((share | kernel.constants).__getitem__, kernel.slots)) for share in shares]
    return b.recorded(recorder, kernel.address(entry), items, min(b.threads // team, len(shares)), team)


class Recurrence:
    """That of one member in one direction. Making it adds the commands that come before the kernel.

    Args:
        widths: Of y and whatever else is shown.
        place: Among those that run at once.
    """

    def __init__(
        self,
        b: Builder,
        op: Op,
        division: Division,
        widths: list[int],
        member: int,
        direction: int,
        place: int,
    ) -> None:
        self._b, self._op, self._division, self._place = b, op, division, place
        self._member, self._direction, self._where = member, direction, (member, op.layer, direction)
        self._buffers = {
            role: it for each in walk([op]) for role, it in {**each.reads, **each.writes}.items()
        }
        self._shown = shown_roles(len(widths) - 1)
        self._rows = self._row_matrices(widths)
        self._states = [self._started(index) for index in range(len(b.task.state_sizes))]

    def store_states(self) -> None:
        b = self._b
        if "whole" in self._op.reads:
            b.python(self._cut_off)
        states: dict[int | str, Matrix] = dict([*enumerate(self._states), ("exact", self._states[0])])
        for index, state in states.items():
            if (last := self._matrix(("last", index))) and last != state:
                b.move(state, last, callers=b.callers, to_positions=1)

    def store_rows(self) -> None:
        if self._b.task.mode == "trace":
            self._b.python(self._trace)
        if self._direction and (dx := self._matrix("dx")):
            self._b.move(self._rows["dx"], dx, combine=ADD)

    def _matrix(self, role: Name) -> Matrix | None:
        return self._b.matrix(self._buffers[role], *self._where) if role in self._buffers else None

    def _row_matrices(self, widths: list[int]) -> dict[Name, Matrix]:
        b = self._b
        stored = {role: it for role, it in self._buffers.items() if it.rows == ROWS and it.home != "chip"}
        found = {role: b.matrix(each, *self._where) for role, each in stored.items()}
        for role, width in zip(self._shown, widths, strict=True):
            both = found.get(role) or b.room(CALL.rows, b.task.spec.directions * width)
            found[role] = both.cut(1, self._direction * width, width)
            if role not in stored and b.described.signature.backward:
                b.move(None, found[role])
        if self._direction and "dx" in found:
            found["dx"] = b.room(CALL.rows, stored["dx"].width)
        return found

    def _started(self, index: int) -> Matrix:
        """A state or its gradient, which the kernel moves on in place."""
        b, first, state = self._b, self._matrix(("first", index)), self._matrix(("last", index))
        if not (state and state.dtype == b.wide and b.bucket.in_order):
            state = b.room(CALL.size, b.task.state_sizes[index])
        exact = None if index else self._matrix(("first", "exact"))
        b.move(first, state, callers=b.callers, from_positions=1, exact=exact.address if exact else 0)
        return state

    def _cut_off(self, run: Run) -> None:
        """A truncated gradient reaches the initial states only of sequences that lie within its window."""
        is_whole = run.operands(self._op, self._member).read("whole")[:, 0]
        for state in self._states:
            run.array(state)[~is_whole] = 0

    def _trace(self, run: Run) -> None:
        run.machine.traced[self._member].append([run.array(self._rows[role]).copy() for role in self._shown])

    def _common(self, purposes: Iterable[int]) -> Arguments:
        """What every kernel takes. `purposes` are those of its random numbers."""
        b, division = self._b, self._division
        found: Arguments = {
            **{role: each.address for role, each in self._rows.items()},
            **dict(zip(("lengths", "offsets", "callers"), (b.lengths, b.offsets, b.callers), strict=True)),
            "backwards": (b.task.spec.reverse or self._direction > 0) != b.described.signature.backward,
            "threads": division.team,
        }
        found.update(CALL._asdict().items())
        if b.task.recurrent_dropout:
            found["dropout_scale"] = b.real("kept", lambda scalars: 1 / (1 - scalars.rates.recurrent_dropout))
        if b.task.zoneout:
            found["zoneout"] = b.real("zoneout", lambda scalars: scalars.rates.zoneout)
        for purpose in purposes:
            found["threshold", purpose], found["stream", purpose] = b.draws(*self._where, purpose)
        return found

    def _bounds(self, part: int) -> tuple[Arguments, Number]:
        """A share's sequences and its threads, and 1 unless it is empty."""
        b, division = self._b, self._division
        bounds: list[Number] = [0, CALL.size, division.group, 1]
        if division.is_cut:
            bounds = b.variables(division, 4 * division.parts, division.shares)
        first, stop, group, has_rows = bounds[4 * part : 4 * part + 4]
        mailbox = CALL.mailbox + (self._place * division.parts + part) * division.team * MAILBOX_BYTES
        changed: Arguments = {"sequence": first + CALL.zero, "done": CALL.zero}  # by the kernel
        return changed | {"mailbox": mailbox, "stop": stop, "group": group}, has_rows
