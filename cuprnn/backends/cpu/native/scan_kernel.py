"""A `ScanPlan` as a function `phase(arguments)` for each phase. The arguments are 64-bit words.

The thread may lead a team, which divides each nest that is large enough. "kernel" does one turn of the loop
for the sequences from "sequence" to "stop", group by group, and notes how far it has come.
"""

import itertools
from collections.abc import Callable, Hashable

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, SEQUENCES, Node
from cuprnn.backends.cpu.division import LEAST_SHARED_WORK, weight_of
from cuprnn.backends.cpu.native import ir
from cuprnn.backends.cpu.native.elements import Frame, Row
from cuprnn.backends.cpu.native.gemm import GemmArguments
from cuprnn.backends.cpu.native.ir import INT, POINTER, Value
from cuprnn.backends.cpu.native.nests import Loops
from cuprnn.backends.cpu.native.packing import PackArguments
from cuprnn.backends.cpu.native.sharing import Team
from cuprnn.backends.cpu.scan_plan import CHUNK, SHARES, Phase, ScanPlan, domain_of
from cuprnn.backends.nests.fusion import Nest
from cuprnn.backends.target import LINE, Target

Count = Callable[[Frame], Value]
"""The rounds of some work that threads can share, in its caller's frame."""


class Writer:
    """
    Attributes:
        text: The module.
        slots: The name of each argument. Those that start with "size" are `ROWS` and the named sizes.
    """

    def __init__(self, plan: ScanPlan, target: Target) -> None:
        self._plan, self._target, self._module = plan, target, ir.Module()
        self._slots, self._numbers = dict[Hashable, int](), itertools.count()
        for phase in plan.phases:
            frame = self._frame(phase)
            for nest in plan.phases[phase]:
                self._share(frame, nest, phase)
            if phase == "body":
                self._time_loop(frame.f)
        self.slots, self.text = list(self._slots), str(self._module)

    def _frame(self, name: str, *kinds: ir.Type) -> Frame:
        return Frame(self._module.function(name, POINTER, *kinds), self._plan, self._slots)

    def _share(self, caller: Frame, nest: Nest, phase: Phase) -> None:
        frame = self._frame(f"nest{next(self._numbers)}", INT, INT)
        threads = caller.argument("threads")
        if nest.combine == "pack":
            count = _pack(frame, nest)(caller)
        elif nest.combine == "gemm":
            count = _gemm(frame, nest, phase == "body")(caller)
            threads = (count + count > threads).choose(threads, 1)  # or else they divide each product
        else:
            count = Loops(frame, nest, self._target, phase == "body").count(caller)
        work = caller.size(*domain_of(nest), weight_of(nest))
        team = Team(caller.argument("mailbox", POINTER), threads.at_most(work // LEAST_SHARED_WORK))
        team.share(caller.argument("share_out", POINTER), frame.f, caller.f.arguments[0], count)

    def _time_loop(self, body: ir.Function) -> None:
        """The old and the new states swap places. A sequence's are there only while it has steps."""
        frame, exchange = self._frame("kernel"), self._exchange()
        f, (arguments,) = frame.f, frame.f.arguments
        steps, stop, group, size = map(frame.argument, ("steps", "stop", "group", ("size", SEQUENCES)))
        loop = f.loop(frame.argument("turn"), frame.argument("sequence"), frame.argument("done"), 0)
        left, sequence, done, present = loop.values
        loop.leave_unless(sequence < stop)
        length = frame.argument("lengths", POINTER).entry(sequence, steps)
        loop.leave_unless(length > 0)
        frame.word("sequence").store(sequence)
        frame.word("done").store(done)
        with f.when(left.equals(0)):
            f.call(exchange, arguments, present, 0)
            frame.argument("unfinished", POINTER).store(1)
            f.leave()
        time = frame.argument("backwards").differs(0).choose(length - 1 - done, done)
        start, end = (frame.argument("offsets", POINTER).entry(t, t * size) for t in (time, time + 1))
        count = ((end - start).at_most(stop) - sequence).at_most(group)
        for name, value in (("row", start + sequence), ("time", time), (("size", ROWS), count)):
            frame.word(name).store(value)
        with f.when(count.differs(present)):
            f.call(exchange, arguments, present, count)
        f.call(body, arguments)
        for index in range(len(self._plan.scan.states)):
            words = frame.word(("state", index)), frame.word(("new", index))
            for word, value in zip(words, [each.load() for each in reversed(words)], strict=True):
                word.store(value)
        ends = (done + 1).equals(length)
        with f.when(ends):
            f.call(exchange, arguments, count, 0)
        loop.repeat(
            left - 1, ends.choose(sequence + group, sequence), ends.choose(0, done + 1), ends.choose(0, count)
        )
        frame.word("sequence").store(stop)

    def _exchange(self) -> ir.Function:
        """Brings the sequences of a group whose states are present from one number to another."""
        frame = self._frame("exchange", INT, INT)
        f, (_, old, new), itemsize = frame.f, frame.f.arguments, self._plan.itemsize
        for index, state in enumerate(self._plan.scan.states):
            row = state.width * itemsize
            own, last = frame.argument(state.attribute, POINTER), frame.argument(("last", index), POINTER)
            last += frame.argument("sequence") * row
            source, target = (old < new).choose(last, own), (old < new).choose(own, last)
            start, stop = old.at_most(new) * row, old.at_least(new) * row
            whole = stop - (stop - start & LINE - 1)
            for first, end, step in ((start, whole, LINE), (whole, stop, itemsize)):
                with f.each(first, end, step) as offset:
                    (target + offset).store((source + offset).load(frame.real.times(step // itemsize)))
        return f


def _start(frame: Frame, factor: Node) -> Value:
    (leaf,) = (node for node in graph.walk([factor]) if node.op == "input")
    return frame.start(leaf.attribute, leaf.shape)


def _pack(frame: Frame, nest: Nest) -> Count:
    """A round is a panel."""
    ((matrix, (target,)),), (_, first, last) = nest.terms.items(), frame.f.arguments
    (_, groups, depth, padded), itemsize, lanes = target.shape, frame.plan.itemsize, frame.plan.lanes
    columns, panels = nest.shape[5 - nest.reduced[0]], padded // lanes
    strides = (itemsize, depth * itemsize) if nest.reduced == (3,) else (columns * itemsize, itemsize)
    arguments = frame.f.local(8 * len(PackArguments._fields))
    with frame.f.each(first, last) as index:
        group = index // panels
        column = (index - group * panels) * lanes
        source = _start(frame, matrix) + (group * (depth * columns * itemsize) + column * strides[1])
        room = frame.argument(target.array, POINTER) + index * (depth * LINE)
        ir.write(arguments, PackArguments(source, *strides, depth, (columns - column).at_most(lanes), room))
        frame.f.call(frame.argument("pack", POINTER), arguments)
    return lambda caller: caller.size(groups * panels)


def _gemm(frame: Frame, nest: Nest, in_body: bool) -> Count:
    """A round is one of the independent products, or a share of the rows of them all."""
    ((gemm, (target, *room)),), f, itemsize = nest.terms.items(), frame.f, frame.plan.itemsize
    (*starred, groups, width), padded, (_, first, last) = gemm.args[0].shape, nest.shape[-1], f.arguments
    arguments, unpacked = (f.local(8 * len(each._fields)) for each in (GemmArguments, PackArguments))
    frame.row = Row(frame.argument("row")) if in_body else Row()
    left, right = (_start(frame, each) for each in gemm.args)
    result, rows = frame.start(target.array, target.shape), frame.size(*starred)
    rounds = SHARES if nest.shape[0] == SHARES else 1 if room else groups
    team = (
        frame.argument("mailbox", POINTER),
        (last - first).equals(frame.size(rounds)).choose(frame.argument("threads"), 1),
    )

    def multiply(**given: ir.Word) -> None:
        ir.write(
            arguments,
            GemmArguments(**given, panels=padded * itemsize // LINE, mailbox=team[0], threads=team[1]),
        )
        f.call(frame.argument("gemm", POINTER), arguments)

    with f.each(first, last) as index:
        if not room:
            multiply(
                a=left + index * (width * itemsize), a_row=groups * width * itemsize, a_k=itemsize,
                b=right + index * (width * padded * itemsize), unpacked=0,
                c=result + index * (padded * itemsize), c_row=groups * padded * itemsize,
                rows=rows, depth=width, adds=0, backwards=frame.argument("time") & 1 if in_body else 0,
            )  # fmt: skip
        else:
            columns, (start, stop) = (
                gemm.args[1].shape[-1],
                (rows * i // frame.size(rounds) for i in (index, index + 1)),
            )
            own, size = result + index * (groups * width * padded * itemsize), width * padded * itemsize
            panels = frame.argument(room[0].array, POINTER) + index * (CHUNK * padded * itemsize)
            with f.when(start.equals(stop)), f.each(0, groups * size, LINE) as offset:
                (own + offset).store(f.value(0, frame.real.times(frame.plan.lanes)))
            with f.each(start, stop, CHUNK) as row, f.each(0, groups) as group:
                depth, at = (stop - row).at_most(CHUNK), (row * groups + group) * itemsize
                source = right + at * columns
                ir.write(
                    unpacked, PackArguments(source, groups * columns * itemsize, itemsize, depth, columns, 0)
                )
                multiply(
                    a=left + at * width, a_row=itemsize, a_k=groups * width * itemsize,
                    b=panels, unpacked=unpacked,
                    c=own + group * size, c_row=padded * itemsize,
                    rows=width, depth=depth, adds=row - start, backwards=0,
                )  # fmt: skip
    return lambda caller: caller.size(rounds)
