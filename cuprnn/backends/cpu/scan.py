"""A scan as commands: each phase of its kernel, and a place for every array that those name."""

import ctypes
from collections.abc import Iterable

from cuprnn._compiler import step
from cuprnn._compiler.graph import ROWS, SEQUENCES, Name, Node, Shape, kind_of
from cuprnn.backends.affine import Number, evaluated
from cuprnn.backends.batch import Batch
from cuprnn.backends.commands import Recorder
from cuprnn.backends.cpu import runtime
from cuprnn.backends.cpu.builder import CALL, Builder, Matrix, Run
from cuprnn.backends.cpu.division import Division, divide_scan, is_long
from cuprnn.backends.cpu.native.moves import ADD, WRITE
from cuprnn.backends.cpu.recurrence import Arguments, Recurrence, recorded, rounds
from cuprnn.backends.cpu.scan_plan import SHARES, Phase, ScanPlan, elements, plan_for
from cuprnn.backends.interface import Scalars
from cuprnn.backends.memory import address_of
from cuprnn.backends.nests.fusion import Nest
from cuprnn.backends.passes import place
from cuprnn.backends.passes.ir import Op


def lower(b: Builder, op: Op) -> None:
    plan = plan_for(b.described, op)
    division = divide_scan(plan, b.bucket, b.task, b.allowed, b.repeats)
    threads = division.parts * division.team

    def run(phase: Phase, scans: list[_Scan]) -> None:
        if phase == "body":
            entry, shares, team = "kernel", [share for scan in scans for share in scan.shares], division.team
        else:
            entry, shares, team = phase, [scan.whole for scan in scans], threads
        runs_long = is_long(plan, phase, b.bucket, b.task, threads)

        def record(recorder: Recorder) -> None:
            stopped = ctypes.c_int64()  # a recording that was interrupted is not used again
            own = [share | {"stopped": recorder.keep(stopped)} for share in shares]
            arguments = recorded(b, recorder, runtime.scan_kernel_for(plan), entry, own, team)

            def in_a_thread(run: Run) -> None:
                runtime.run_until_stopped(b.library, [evaluated(a, run.values) for a in arguments], stopped)

            if runs_long:
                recorder.python(in_a_thread)
            else:
                recorder.call(b.library.run, *arguments)

        if plan.phases[phase]:
            (b.setup if phase == "fixed" else b.commands).append(record)
            b.has_python |= runs_long

    for ends in rounds(b, division):
        scans = [_Scan(b, op, plan, division, *each) for each in ends]
        run("fixed", scans)
        run("before", scans)
        run("body", scans)
        for scan in scans:
            scan.store_states()
        run("after", scans)
        for scan in scans:
            scan.store_rows()
            scan.store_gradients()


class _Scan(Recurrence):
    """
    Attributes:
        shares: For the loop, one for each thread that takes some of the sequences.
        whole: For the other phases, on which all of those work together.
    """

    def __init__(self, b: Builder, op: Op, plan: ScanPlan, division: Division, *ends: int) -> None:
        threads = division.parts * division.team
        self._plan, self._sizes = plan, b.task.sizes | {SHARES: threads}
        super().__init__(b, op, division, [self._width(node.shape) for node in plan.scan.shown], *ends)
        self._gradients: dict[Name, tuple[Matrix, Matrix]] = {}  # where each is made, and where it goes
        common = self._common(plan.purposes) | self._inputs() | self._results()
        common |= self._scratch(
            [name for name in plan.arrays if not (name in common or name in plan.private)]
        )
        common |= {("size", name): size for name, size in self._sizes.items()}
        common |= {("size", ROWS): CALL.rows, ("size", SEQUENCES): CALL.size, "row": 0, "time": 0}
        common["row_steps"] = 0 if b.bucket.dense else b.variables("row_steps", 1, _row_steps)[0]
        self.shares = [common | self._share(part) for part in range(division.parts)]
        self.whole = self.shares[0] | {"threads": threads}
        self.whole |= {name: common["total", name] for name in plan.sums}

    def store_gradients(self) -> None:
        b, combine = self._b, ADD if self._b.described.signature.accumulate else WRITE
        for name, (source, target) in self._gradients.items():
            if kind_of(name) == "dw":
                b.move(source, target, factor=b.scale, combine=combine)
            else:
                b.move(source, target, callers=self._callers(target), to_positions=1)

    def _width(self, shape: Shape) -> int:
        return elements(shape, self._sizes)

    def _callers(self, matrix: Matrix) -> Number:
        return self._b.callers if matrix.shape[0] == CALL.size else 0

    def _is_in_place(self, matrix: Matrix) -> bool:
        """Whether a value for each sequence, or a shared one, lies as the kernel takes it."""
        return matrix.dtype == self._b.wide and (self._b.bucket.in_order or matrix.shape[0] == 1)

    def _parameters(self, role: str) -> dict[Node, Matrix]:
        b, cell = self._b, self._plan.scan.cell
        leaves = [step.parameter(*each) for each in cell.parameters]
        if b.task.spec.learned_state:
            leaves += [step.learned(*each) for each in enumerate(b.task.state_sizes)]
        return {leaf: b.parameter(self._buffers[role], leaf, *self._where) for leaf in leaves}

    def _inputs(self) -> Arguments:
        b = self._b
        name: Name
        found: Arguments = {leaf.attribute: each.address for leaf, each in self._parameters("w").items()}
        found |= {("last", index): each.address for index, each in enumerate(self._states)}
        found |= {(role,): self._rows[role].address for role in ("x", "dx") if role in self._rows}
        for index, role in enumerate(self._shown):
            name = "dshown" if b.described.signature.backward else "shown", index
            found[name] = self._rows[role].address
            found["pitch", name] = self._rows[role].strides[0] // b.wide.itemsize
        for name in (("given", each.name) for each in b.task.given):
            own = given = b.matrix(self._buffers[name], *self._where)
            if not self._is_in_place(given):
                own = b.room(given.shape[0], self._buffers[name].width)
                b.move(given, own, callers=self._callers(given), from_positions=1)
            found[name] = own.address
        before = 0  # each taped value has all its rows together
        for name, node in self._plan.scan.tape.items():
            found[name] = self._rows["saved"].address + CALL.rows * before
            before += self._width(node.shape) * b.wide.itemsize
        return found

    def _results(self) -> Arguments:
        """The gradients are made in place, where they need no cast, order, factor or sum."""
        b, found = self._b, Arguments()
        dgiven = (role for role in self._op.writes if kind_of(role) == "dgiven")
        targets = {role: b.matrix(self._buffers[role], *self._where) for role in dgiven}
        if "dw" in self._buffers:
            targets |= {("dw", *leaf.attribute): each for leaf, each in self._parameters("dw").items()}
        for name, target in targets.items():
            is_plain = target.dtype == b.wide and not (b.scale or b.described.signature.accumulate)
            own = target
            if not (is_plain if name[0] == "dw" else self._is_in_place(target)):
                own = b.room(target.shape[0], target.strides[0] // target.dtype.itemsize)
                self._gradients[name] = own, target
            found[name] = own.address
        for name in self._plan.sums:
            for slot in (name, ("total", name)):
                b.move(None, room := b.room(CALL.size, self._width(self._plan.arrays[name])))
                found[slot] = room.address
        return found

    def _scratch(self, names: list[Name]) -> Arguments:
        """Arrays share memory unless they are in use at the same time."""
        b, phases = self._b, self._plan.phases
        sizes = {name: self._bytes_of(self._plan.arrays[name]) for name in names}
        moments = [phases["body"], *([nest] for nest in phases["after"])]
        moments[:0] = [[nest] for nest in (*phases["fixed"], *phases["before"])]
        uses = [[name for nest in nests for name in _arrays_of(nest)] for nests in moments]
        most_rows = place.capacity_for(b.bucket.most_rows)
        placed = place.in_sequence(sizes) if b.repeats else place.by_lifetimes(uses, sizes, most_rows)
        start = b.reserve(placed.end)
        return {name: start + offset for name, offset in placed.offsets.items()}

    def _bytes_of(self, shape: Shape) -> Number:
        rows: dict[str, Number] = {ROWS: place.CAPACITY, SEQUENCES: self._b.bucket.size}
        return rows.get(shape[0], 1) * (self._width(shape) * self._b.wide.itemsize)

    def _share(self, part: int) -> Arguments:
        found, _ = self._bounds(part)
        for name, shape in self._plan.private.items():
            found[name] = self._b.room(self._division.group, self._width(shape)).address
        return found


def _arrays_of(nest: Nest) -> list[Name]:
    return [*(leaf.attribute for leaf in nest.reads), *(target.array for target in nest.writes)]


def _row_steps(batch: Batch, _: Scalars) -> Iterable[int]:
    return [address_of(batch.row_steps)]
