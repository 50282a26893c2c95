"""`struct Cell`: the arithmetic of one visit of the persistent loop, which `cell.cuh` describes.

A visit ends the step `before` and begins the step `after`. The steps are cut at a GEMM, since that is where
the wait is: forward at a step's first GEMM, backward at its last.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping

from cuprnn._compiler import graph, options
from cuprnn._compiler.graph import Node
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn._compiler.pieces import Piece
from cuprnn._compiler.stages import Lowering, View, without_variance
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.blocks import EXCHANGES, Blocks, MatrixBlock, Phases, walk
from cuprnn.backends.fused.codegen.scalar import Coordinate, Position
from cuprnn.backends.fused.plan import Workload

_MOST_TOTALS = 4  # that one exchange carries
_BEFORE, _AFTER = "io.before", "io.after"


class CellCode:
    """One pass.

    Args:
        derive: It computes the values of the parameters that the kernel cannot read where they lie.

    Attributes:
        header: The text.
        sources: The buffers that it reads parameters from, by their number in the text.
    """

    def __init__(self, blocks: Blocks, backward: bool, derive: Lowering) -> None:
        self._blocks, self._backward, self._derive = blocks, backward, derive
        self.sources: list[Hashable] = []
        self._staged: list[tuple[bool, int]] = []  # whether it is of the step after, and the slot
        self._dy: list[tuple[int, int]] = []
        self._vectors: list[Piece] = []
        self._fetched = {_AFTER if backward else _BEFORE}  # the steps whose row or flags are used
        self._exchanges, self._carried, self._count = 0, len(blocks.states), 0
        if backward:
            self.phases = Phases(blocks.cutter, blocks.backward_roots, blocks.forward)
        else:
            stored = [piece for pieces in blocks.shown for piece in pieces] + list(blocks.operand_slots)
            self.phases = Phases(blocks.cutter, [*blocks.new_states, *stored])
        visit = self._backward_visit() if backward else self._forward_visit()
        self.header = self._header(visit)

    def _forward_visit(self) -> list[str]:
        blocks = self._blocks
        begin = _Half(self, _AFTER, {piece: f"carried[{i}]" for i, piece in enumerate(blocks.states)})
        first_operand = [each[0] for each in self.phases.operands[0] if each] if self.phases.operands else []
        begin.compute(first_operand, first_operand)
        if first_operand:
            begin.lines.append(f"io.send({begin.operand(0)});")
        # The other half computes all else again, which takes fewer registers than carrying it.
        carried = [*blocks.states, *(piece for piece in begin.names if piece.op in EXCHANGES)]
        begin.lines += [f"carried[{i}] = {begin.names[p]};" for i, p in enumerate(carried) if i >= len(blocks.states)]
        self._carried = len(carried)

        end = _Half(self, _BEFORE, _in_carried(carried), is_sent=True)
        shown = [piece for pieces in blocks.shown for piece in pieces]
        later = [*shown, *blocks.saved, *blocks.operand_slots]
        end.compute([*blocks.new_states, *(p for p in walk(later) if p.op in EXCHANGES), *carried], later)
        end.lines += [f"carried[{i}] = {end.names[piece]};" for i, piece in enumerate(blocks.new_states)]
        end.lines += ["begin_step();", f"if (!{_BEFORE}.exists()) return;"]
        end.compute(later, later)
        for piece, (start, stop) in zip(blocks.shown[0], blocks.shown_spans[0], strict=True):
            end.lines.append(f"io.template show<{start}, {stop - start}>({end.stored(piece)});")
        if blocks.loop.switches.taps:
            end.lines += [f"io.trace({i}, {end.names[piece]});" for i, piece in enumerate(shown)]
        for piece, slot in blocks.saved.items():
            if piece not in blocks.feed_slots:
                how = "save_scalar" if not piece.width else "save_wide" if slot.wide else "save_bounded" if slot.bounded else "save"
                end.lines.append(f"io.{how}({slot.number}, {end.names[piece]});")
        for piece, number in blocks.operand_slots.items():
            end.lines.append(f"io.save_operand({number}, {end.stored(piece)});")
        return [
            "const auto begin_step = [&] {",
            *(f"  {line}" for line in ["if (!io.begins_step()) return;", *begin.lines]),
            "};",
            "if (!io.ends_step()) return begin_step();",
            *end.lines,
        ]

    def _backward_visit(self) -> list[str]:
        blocks, last = self._blocks, len(self.phases.operands) - 1
        everything = walk(blocks.backward_roots, blocks.recalled)
        late: set[Piece] = set()  # what waits for the last GEMM
        free: set[Piece] = set()  # what either half can compute from nothing
        for piece in everything:
            args = () if piece in blocks.recalled else piece.args
            if self.phases.places.get(piece, (None,))[0] == last or not late.isdisjoint(args):
                late.add(piece)
            elif piece not in blocks.recalled and piece.op not in EXCHANGES and piece.kind not in ("dy", "dstate"):
                free |= {piece} if free.issuperset(args) else set()
        used_late = [arg for p in everything if p in late and self.phases.places.get(p, (None,))[0] != last for arg in p.args]
        carried = [p for p in dict.fromkeys([*blocks.dstates, *used_late]) if p not in late and p not in free]
        self._carried = max(len(blocks.states), len(carried))

        # The tape's values are made ready while the GEMM is still under way.
        ready = _Half(self, _AFTER, {})
        used = [arg for p in everything if p not in blocks.forward and p not in late for arg in p.args]
        recalled = [p for p in dict.fromkeys([*used, *carried]) if (p in blocks.forward or p.kind == "dy") and p not in free]
        ready.compute(recalled, recalled)
        ready.lines += [f"pin({ready.names[p]});" for p in recalled if p not in blocks.recalled and p.args and p.width]

        end = _Half(self, _BEFORE, _in_carried(carried), is_sent=True)
        roots = [p for p in blocks.backward_roots if p in late]
        end.compute([*blocks.dstates, *roots], roots)
        end.lines += [f"carried[{i}] = {end.names[piece]};" for i, piece in enumerate(blocks.dstates)]
        self._finish_gradients(end, late.__contains__)

        begin = _Half(self, _AFTER, {piece: f"carried[{i}]" for i, piece in enumerate(blocks.dnew_states)})
        begin.names |= ready.names
        stores = [piece for piece, _, _ in blocks.gradient_slots] + blocks.gradient_vectors
        rest = [*carried, *(piece for piece in stores if piece not in late)]
        if last >= 0:
            begin.compute([each[0] for each in self.phases.operands[last] if each], rest)
            begin.lines.append(f"io.send({begin.operand(last)});")
        begin.compute(rest, rest)
        begin.lines += [f"carried[{i}] = {begin.names[piece]};" for i, piece in enumerate(carried)]
        self._finish_gradients(begin, lambda piece: piece not in late)
        return [*ready.lines, *scalar.function("if (io.ends_step())", end.lines), "if (!io.begins_step()) return;", *begin.lines]

    def _finish_gradients(self, half: "_Half", is_own: Callable[[Piece], bool]) -> None:
        for number, piece in enumerate(self._blocks.gradient_vectors):
            if is_own(piece):
                half.lines.append(f"io.add_gradient({number}, {half.names[piece]});")
        stores = [
            f"io.template store_gradient<{width}>({half.step}, {number}, {half.names[piece]});"
            for piece, number, width in self._blocks.gradient_slots
            if is_own(piece)
        ]
        if stores:
            self._fetched.add(half.step)
            half.lines += scalar.function(f"if ({half.step}.exists())", stores)

    def read(self, piece: Piece, step: str) -> str | None:
        """An expression for a piece that is not computed from others."""
        if self._backward and piece in self._blocks.recalled:
            slot = self._blocks.recalled[piece]
            if not piece.width:
                return f"io.scalar({slot.number})"
            halves = [_number(self._staged, (True, slot.number + part)) for part in range(1 + slot.wide)]
            return f"io.{'staged_bounded' if slot.bounded else 'staged'}({', '.join(map(str, halves))})"
        if piece.op in graph.DRAWS:
            return f"io.{piece.op}({step}, {int(piece.attribute.purpose)}, {int(piece.attribute.first_column)})"
        if piece.op == "constant":
            return scalar.literal(piece.attribute)
        match piece.kind:
            case "feed":
                self._fetched.add(step)
                return f"io.staged({_number(self._staged, (step == _AFTER, self._blocks.feed_slots[piece]))})"
            case "dy":
                return f"io.dy({_number(self._dy, (piece.attribute[1], piece.width))})"
            case "vector":
                return f"io.vector({_number(self._vectors, piece)}){'' if piece.width else '[0]'}"
            case "live" | "restart":
                self._fetched.add(step)
                return f"{step}.{'live' if piece.kind == 'live' else 'restarts'}"
            case "rate":
                return "io.zoneout" if piece.attribute[0] is options.ZONEOUT else "io.dropout_scale"
        return None

    def new_name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def count_exchange(self) -> None:
        self._exchanges += 1

    def _header(self, visit: list[str]) -> str:
        blocks, phases, loop = self._blocks, self.phases, self._blocks.loop
        vectors = [
            line
            for number, piece in enumerate(self._vectors)
            for line in scalar.function(f"if (number == {number})", self._vector(piece))
        ]
        matrix = [
            self._matrix_block(phases.matrix.get((accumulators, operand)))
            for accumulators in range(phases.accumulator_blocks)
            for operand in range(phases.operand_blocks)
        ]
        sizes = scalar.constants(
            BACKWARD=self._backward,
            HIDDEN=blocks.hidden,
            OUTPUTS=loop.states[0].width,
            STATES=len(loop.states),
            STATE_BLOCKS=len(blocks.states),
            CARRIED=self._carried,
            GEMMS=len(phases.operands),
            OPERAND_BLOCKS=max(1, phases.operand_blocks),
            ACCUMULATOR_BLOCKS=max(1, phases.accumulator_blocks),
            REDUCTIONS=self._exchanges,
            VECTORS=len(self._vectors),
            GRADIENT_VECTORS=len(blocks.gradient_vectors) if self._backward else 0,
            SOURCES=max(1, len(self.sources)),
            SLOTS=blocks.slots,
            SCALARS=blocks.scalars,
            TRACED=sum(map(len, blocks.shown)) * loop.switches.taps,
            STAGED=len(self._staged),
            DY_BLOCKS=len(self._dy),
            FETCHES_BEFORE=_BEFORE in self._fetched,
            FETCHES_AFTER=_AFTER in self._fetched,
        )
        states = [(index, start, stop - start, loop.states[index].width) for index, start, stop in blocks.state_spans]
        head = "template <class Io> static INLINE"
        members = [
            *scalar.function(f"{head} float vector(const Io& io, int number, int j)", [*vectors, "return 0;"]),
            *scalar.function(f"{head} void visit(Io& io, Blocks<CARRIED>& carried)", visit),
        ]
        return "\n".join([
            *sizes,
            *scalar.table("StateBlock", "state_block", states),
            *scalar.table("StagedBlock", "staged_block", self._staged),
            *scalar.table("Span", "dy_span", self._dy),
            *scalar.table("MatrixBlock", "matrix_block", matrix),
            *scalar.table("Source", "source", [[_is_derived(buffer)] for buffer in self.sources]),
            "struct Cell {", *(f"  {line}" for line in members), "};", "",
        ])  # fmt: skip

    def _vector(self, piece: Piece) -> list[str]:
        leaf, start = piece.attribute
        value = graph.cut(self._blocks.loop.vectors[leaf], start, start + max(1, piece.width))

        def read(node: Node, view: View | None, at: Position) -> str:
            assert view is not None
            return f"io.template read<{str(view.wide).lower()}>({_number(self.sources, view.buffer)}, {scalar.offset(view, at)})"

        (value,) = without_variance([value])
        at = Coordinate(), Coordinate("j" if piece.width else "")
        beyond = [f"if (j >= {piece.width}) return 0;"] if piece.width else []
        return [*beyond, *scalar.element(value, at, self._derive.sources([value]), read)]

    def _matrix_block(self, block: MatrixBlock | None) -> list[int]:
        if block is None:
            return []
        view = self._derive.factor(*without_variance([self._blocks.loop.matrices[block.matrix]]))
        view = view.transposed if block.transposed else view
        view = view.moved(0, block.operand_span[0]).moved(1, block.accumulator_span[0])
        depth, width = _widths([block.operand_span, block.accumulator_span])
        return [_number(self.sources, view.buffer), view.offset, *view.strides, depth, width]

    def workload(self, precision: str, mask: bool) -> Workload:
        blocks, phases, switches = self._blocks, self.phases, self._blocks.loop.switches
        staged = len(self._staged) + len(self._dy)
        gates = max(phases.operand_blocks, phases.accumulator_blocks)
        draws = sum(piece.op == "uniform" for piece in blocks.forward)
        return Workload(
            backward=self._backward,
            precision=precision,
            hidden=blocks.hidden,
            gemms=len(phases.operands),
            operand_blocks=max(1, phases.operand_blocks),
            accumulator_blocks=max(1, phases.accumulator_blocks),
            staged_blocks=staged,
            staged_words=len(self._fetched) * (1 + (mask or switches.reset)) + self._backward * blocks.scalars,
            carried=self._carried,
            held=len(self._vectors) + (len(blocks.gradient_vectors) if self._backward else 0),
            passing=max(gates * (2 + (self._backward and self._exchanges > 0)), staged) + 3,
            reductions=self._exchanges,
            switches=mask + switches.reset + switches.recurrent_dropout + 3 * switches.zoneout + draws,
        )


class _Half:
    """Straight-line code for one of a visit's two steps.

    Args:
        given: Expressions for the pieces that it starts from.
        is_sent: The operand of its first GEMM is under way already.
    """

    def __init__(self, code: CellCode, step: str, given: Mapping[Piece, str], is_sent: bool = False) -> None:
        self.step, self.lines, self.names = step, list[str](), dict[Piece, str]()
        self._code, self._given, self._is_sent = code, given, is_sent

    def compute(self, roots: Iterable[Piece], later: Iterable[Piece]) -> None:
        """All that can be done comes before each exchange, and the reductions of `later` join in."""
        roots, later = list(roots), list(later)
        while waiting := self._compute_ready(roots):
            totals = [piece for piece in self._ready_exchanges([*roots, *later]) if piece.op != "product"]
            if any(piece in totals for piece in waiting):
                self._reduce(sorted(totals, key=lambda piece: piece not in waiting)[:_MOST_TOTALS])
            else:
                self._multiply(min(self._code.phases.places[piece][0] for piece in waiting if piece.op == "product"))

    def operand(self, number: int) -> str:
        blocks = self._code.phases.operands[number]
        return "{" + ", ".join("0" if b is None else f"io.template real_part<{b[1]}>({self.stored(b[0])})" for b in blocks) + "}"

    def stored(self, piece: Piece) -> str:
        """Its value where it is about to be rounded to the weights' type anyway."""
        if piece.op == "narrow" and piece.args[0] in self.names:
            return self.names[piece.args[0]]
        return self.names[piece]

    def _args(self, piece: Piece) -> tuple[Piece, ...]:
        is_received = self._is_sent and piece in self._code.phases.places and self._is_awaited(piece)
        is_leaf = piece in self.names or piece in self._given or is_received or self._is_recalled(piece)
        return () if is_leaf else piece.args

    def _is_awaited(self, product: Piece) -> bool:
        phases = self._code.phases
        return phases.places[product][0] == (len(phases.operands) - 1 if self._code._backward else 0)

    def _is_recalled(self, piece: Piece) -> bool:
        return self._code._backward and piece in self._code._blocks.recalled

    def _below(self, roots: list[Piece]) -> list[Piece]:
        leaves = {piece for piece in walk(roots) if not self._args(piece)}
        return [piece for piece in walk(roots, leaves) if piece not in self.names]

    def _is_exchange(self, piece: Piece) -> bool:
        return piece.op in EXCHANGES and piece not in self._given and not self._is_recalled(piece)

    def _compute_ready(self, roots: list[Piece]) -> list[Piece]:
        """Returns the exchanges that are left."""
        waiting = []
        for piece in self._below(roots):
            if self._is_exchange(piece):
                waiting.append(piece)
            elif all(arg in self.names for arg in self._args(piece)):
                self._define(piece)
        return waiting

    def _ready_exchanges(self, roots: list[Piece]) -> list[Piece]:
        blocked, ready = set(), []
        for piece in self._below(roots):
            if not blocked.isdisjoint(self._args(piece)):
                blocked.add(piece)
            elif self._is_exchange(piece):
                blocked.add(piece)
                ready.append(piece)
        return ready

    def _define(self, piece: Piece) -> None:
        name = self.names[piece] = self._code.new_name()
        if (found := self._given.get(piece) or self._code.read(piece, self.step)) is not None:
            self.lines.append(f"const {'Units' if piece.width else 'float'} {name} = {found};")
            return
        assert piece.op in ELEMENTWISE
        value = scalar.call(piece.op, (self.names[arg] + "[u]" * bool(arg.width) for arg in piece.args))
        self.lines.append(f"Units {name}; EACH(u, WIDTH) {name}[u] = {value};" if piece.width else f"const float {name} = {value};")

    def _reduce(self, totals: list[Piece]) -> None:
        self._compute_ready([arg for piece in totals for arg in piece.args])
        shares = []
        for piece in totals:
            parts = [f"io.template own_{piece.op}<{w}>({self.names[a]})" for a, w in zip(piece.args, piece.attribute, strict=True)]
            shares.append(" + ".join(parts) if piece.op == "sum" else f"largest({', '.join(parts)})")
        name, maxima = self._code.new_name(), sum((piece.op == "max") << i for i, piece in enumerate(totals))
        self.lines += [f"float {name}[] = {{{', '.join(shares)}}};", f"io.template reduce_rows<{maxima}>({name});"]
        self.names |= {piece: f"{name}[{i}]" for i, piece in enumerate(totals)}
        self._code.count_exchange()

    def _multiply(self, number: int) -> None:
        phases, name = self._code.phases, self._code.new_name()
        own = {piece: block for piece, (phase, block) in phases.places.items() if phase == number}
        if self._is_sent and self._is_awaited(next(iter(own))):
            self.lines.append(f"const auto {name} = io.receive();")
        else:
            operand = [each[0] for each in phases.operands[number] if each]
            self.compute(operand, operand)
            self.lines.append(f"const auto {name} = io.gemm({self.operand(number)});")
        self.names |= {piece: f"{name}[{block}]" for piece, block in own.items()}


def _in_carried(pieces: list[Piece]) -> dict[Piece, str]:
    return {piece: f"carried[{i}]{'' if piece.width else '[0]'}" for i, piece in enumerate(pieces)}


def _number(items: list, item: object) -> int:
    """Its place in the list, which it joins if it is new."""
    if item not in items:
        items.append(item)
    return items.index(item)


def _widths(spans: Iterable[tuple[int, int]]) -> list[int]:
    return [stop - start for start, stop in spans]


def _is_derived(buffer: Hashable) -> int:
    """0 in the weights, 1 among what is derived from them, 2 a constant."""
    return {"derived": 1, "constant": 2}.get(buffer[0], 0)  # type: ignore[index]
