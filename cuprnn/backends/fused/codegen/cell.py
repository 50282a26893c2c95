"""`struct Cell`: the arithmetic of one iteration of the persistent loop, which `cell.cuh` describes.

An iteration ends the step `before` and begins the step `after`. The steps are cut at a GEMM, since that is
where the wait is: forward at a step's first GEMM, backward at its last.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

from cuprnn._compiler import graph, options
from cuprnn._compiler.graph import Name, Node, kind_of, walk
from cuprnn._compiler.pieces import Piece
from cuprnn._compiler.stages import Lowering, View, without_variance
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.blocks import EXCHANGES, Blocks, MatrixBlock, Phases
from cuprnn.backends.fused.codegen.scalar import Coordinate, Position
from cuprnn.backends.fused.codegen.statements import Statements, Store
from cuprnn.backends.fused.plan import Workload, padded

_BEFORE, _AFTER = "io.before", "io.after"
# In additions: what the costly operations take, and what a built-in cell takes for each gate in each pass.
_COSTS = {"uniform": 12, **dict.fromkeys(("log1p", "expm1", "power", "sin", "arctan"), 10)}
_USUAL_COSTS = 6, 9
_Item = TypeVar("_Item")


class CellCode:
    """One pass.

    Args:
        derive: It computes the values of the parameters that the kernel cannot read where they lie.

    Attributes:
        header: The text.
        waiting: Backward, the pieces that go from one iteration to the next.
        stores_late: Backward, some of the gradients for the tape wait for the last GEMM.
        awaited_round: The round of GEMMs that lies between two iterations.
        most_alive: The most blocks that wait in registers while a GEMM runs in the middle of the cell.
        sources: The buffers that it reads parameters from, by their number in the text.
    """

    def __init__(self, blocks: Blocks, backward: bool, derive: Lowering) -> None:
        self.blocks, self.backward, self._derive = blocks, backward, derive
        self.sources: list[Name] = []
        self._staged: list[tuple[bool, int, int]] = []  # the fields of a `StagedBlock`
        self._dy: list[tuple[int, int, int]] = []  # the fields of a `Span`
        self._vectors: list[Piece] = []
        self._fetched = {_AFTER if backward else _BEFORE}  # the steps whose row or flags are used
        self.exchanges, self.most_alive, self._carried, self._count = 0, 0, len(blocks.states), 0
        if backward:
            self.phases = Phases(blocks.cutter, blocks.backward_roots, blocks.forward)
        else:
            stored = [piece for pieces in blocks.shown for piece in pieces] + list(blocks.operand_slots)
            self.phases = Phases(blocks.cutter, [*blocks.new_states, *stored])
        self.awaited_round = len(self.phases.operands) - 1 if backward else 0
        iteration = self._backward_iteration() if backward else self._forward_iteration()
        self.header = self._header(iteration)

    @property
    def operand_is_h(self) -> bool:
        """Whether forward's first GEMM is of the whole first state, as it lies in memory."""
        sent, h = [each[0] for own in self.phases.operands[:1] for each in own if each], self.blocks.states[0]
        return sent == [h] and h.width == self.blocks.loop.states[0].width

    def _forward_iteration(self) -> list[str]:
        blocks = self.blocks
        begin = Statements(self, _AFTER, {piece: f"carried[{i}]" for i, piece in enumerate(blocks.states)})
        first_operand = [each[0] for each in self.phases.operands[0] if each] if self.phases.operands else []
        begin.compute(first_operand, first_operand)
        if first_operand:
            begin.lines.append(f"io.send({begin.operand(0)});")
        # The other step computes all else again, which takes fewer registers than carrying it.
        carried = [*blocks.states, *(piece for piece in begin.names if piece.op in EXCHANGES)]
        begin.lines += [
            f"carried[{i}] = {begin.names[p]};" for i, p in enumerate(carried) if i >= len(blocks.states)
        ]
        self._carried = len(carried)

        end = Statements(self, _BEFORE, _in_carried(carried), self._forward_stores(), is_sent=True)
        later = [
            *(piece for pieces in blocks.shown for piece in pieces),
            *blocks.saved,
            *blocks.operand_slots,
        ]
        end.compute([*blocks.new_states, *(p for p in walk(later) if p.op in EXCHANGES), *carried], later)
        end.lines += [f"carried[{i}] = {end.names[piece]};" for i, piece in enumerate(blocks.new_states)]
        end.lines += ["begin_step();", f"if (!{_BEFORE}.exists()) return;"]
        end.compute(later, later)
        end.lines += end.ready_stores()
        return [
            "const auto begin_step = [&] {",
            *(f"  {line}" for line in ["if (!io.begins_step()) return;", *begin.lines]),
            "};",
            "if (!io.ends_step()) return begin_step();",
            *end.lines,
        ]

    def _forward_stores(self) -> list[Store]:
        blocks, stores = self.blocks, []
        numbers = [0] * blocks.loop.switches.taps + list(range(len(blocks.shown)))  # a trace has y twice
        for place, number in enumerate(numbers):
            for piece, (start, stop) in zip(blocks.shown[number], blocks.shown_spans[number], strict=True):
                stores.append(Store(piece, f"io.template show<{place}, {start}, {stop - start}>({{}});"))
        for piece, slot in blocks.saved.items():
            if piece not in blocks.feed_slots:
                how = "save_wide" if slot.wide else "save_bounded" if slot.bounded else "save"
                value = "from_nearer_end({})" if slot.two_ended else "{}"
                text = f"io.{how if piece.width else 'save_scalar'}({slot.number}, {value});"
                stores.append(self._to_tape(piece, piece.width, text))
        for piece, number in blocks.operand_slots.items():
            stores.append(self._to_tape(piece, piece.width, f"io.save_operand({number}, {{}});"))
        return stores

    def _to_tape(self, piece: Piece, width: int, text: str) -> Store:
        """With several GEMMs, where widths differ most, a value leaves the rest of its slot as it is."""
        is_narrow = len(self.phases.gemms) > 1 and 0 < padded(width) < self.blocks.hidden
        return Store(piece, f"if (io.holds({width})) {text}" if is_narrow else text)

    def _backward_iteration(self) -> list[str]:
        blocks, last = self.blocks, len(self.phases.operands) - 1
        everything = walk(blocks.backward_roots, blocks.recalled)
        late: set[Piece] = set()  # what waits for the last GEMM
        free: set[Piece] = set()  # what either step can compute from nothing
        for piece in everything:
            args = () if piece in blocks.recalled else piece.args
            if self.phases.places.get(piece, (None,))[0] == last or not late.isdisjoint(args):
                late.add(piece)
            elif not (piece in blocks.recalled or piece.op in EXCHANGES or piece.kind in ("dy", "dstate")):
                free |= {piece} if free.issuperset(args) else set()
        after_last = (p for p in everything if p in late and self.phases.places.get(p, (None,))[0] != last)
        used_late = [arg for p in after_last for arg in p.args]
        carried = [p for p in dict.fromkeys([*blocks.dstates, *used_late]) if p not in late and p not in free]
        self.stores_late = any(piece in late for piece, _, _ in blocks.gradient_slots)
        self.waiting, self._carried = carried, max(len(blocks.states), len(carried))

        # The tape's values are made ready while the GEMM is still under way.
        ready = Statements(self, _AFTER, {})
        used = [arg for p in everything if p not in blocks.forward and p not in late for arg in p.args]
        needed = dict.fromkeys([*used, *carried])
        recalled = [p for p in needed if (p in blocks.forward or p.kind == "dy") and p not in free]
        if last > 0:  # each round makes ready what the next needs
            recalled = []
        ready.compute(recalled, recalled)
        ready.lines += [
            f"pin({ready.names[p]});" for p in recalled if p not in blocks.recalled and p.args and p.width
        ]

        last_stores = self._gradient_stores(_BEFORE, late.__contains__)
        end = Statements(self, _BEFORE, _in_carried(carried), last_stores, is_sent=True)
        roots = [p for p in blocks.backward_roots if p in late]
        end.compute([*blocks.dstates, *roots], roots)
        end.lines += [f"carried[{i}] = {end.names[piece]};" for i, piece in enumerate(blocks.dstates)]
        self._finish_gradients(end, late.__contains__)

        given = {piece: f"carried[{i}]" for i, piece in enumerate(blocks.dnew_states)}
        begin = Statements(
            self, _AFTER, given, self._gradient_stores(_AFTER, lambda piece: piece not in late)
        )
        begin.names |= ready.names
        stores = [piece for piece, _, _ in blocks.gradient_slots] + blocks.gradient_vectors
        rest = [*carried, *(piece for piece in stores if piece not in late)]
        if last >= 0:
            begin.compute([each[0] for each in self.phases.operands[last] if each], rest)
            begin.lines.append(f"io.send({begin.operand(last)});")
        begin.compute(rest, rest)
        begin.lines += [f"carried[{i}] = {begin.names[piece]};" for i, piece in enumerate(carried)]
        self._finish_gradients(begin, lambda piece: piece not in late)
        return [
            *ready.lines,
            *scalar.function("if (io.ends_step())", end.lines),
            "if (!io.begins_step()) return;",
            *begin.lines,
        ]

    def _gradient_stores(self, step: str, is_own: Callable[[Piece], bool]) -> list[Store]:
        stores = []
        for piece, number, width in (each for each in self.blocks.gradient_slots if is_own(each[0])):
            text = f"io.template store_gradient<{width}>({step}, {number}, {{}});"
            is_summed = number < len(self.blocks.feed_slots)  # dx sums over a feed's padding too
            stores.append(Store(piece, text) if is_summed else self._to_tape(piece, width, text))
        self._fetched |= {step} if stores else set()
        return stores

    def _finish_gradients(self, code: Statements, is_own: Callable[[Piece], bool]) -> None:
        for number, piece in enumerate(self.blocks.gradient_vectors):
            if is_own(piece):
                code.lines.append(f"io.add_gradient({number}, {code.names[piece]});")
        code.store_if_exists()

    def read(self, piece: Piece, step: str) -> str | None:
        """An expression for a piece that is not computed from others."""
        if self.backward and piece in self.blocks.recalled:
            slot = self.blocks.recalled[piece]
            if not piece.width:
                return f"io.scalar({slot.number})"
            halves = [
                _number(self._staged, (True, slot.number + part, piece.width))
                for part in range(1 + slot.wide)
            ]
            value = f"io.{'staged_bounded' if slot.bounded else 'staged'}({', '.join(map(str, halves))})"
            return f"as_gate({value})" if slot.two_ended else value
        if piece.op in graph.DRAWS:
            return (
                f"io.{piece.op}({step}, {int(piece.attribute.purpose)}, {int(piece.attribute.first_column)})"
            )
        if piece.op == "constant":
            return scalar.literal(piece.attribute)
        match piece.kind:
            case "feed":
                self._fetched.add(step)
                block = step == _AFTER, self.blocks.feed_slots[piece], piece.width
                return f"io.staged({_number(self._staged, block)})"
            case "dy":
                leaf, start = piece.attribute
                return f"io.dy({_number(self._dy, (leaf.attribute[1], start, piece.width))})"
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

    def _header(self, iteration: list[str]) -> str:
        blocks, phases, loop = self.blocks, self.phases, self.blocks.loop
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
            BACKWARD=self.backward,
            HIDDEN=blocks.hidden,
            OUTPUTS=loop.states[0].width,
            STATES=len(loop.states),
            STATE_BLOCKS=len(blocks.states),
            CARRIED=self._carried,
            GEMMS=len(phases.gemms),
            AWAITED_ROUND=self.awaited_round,
            OPERAND_BLOCKS=max(1, phases.operand_blocks),
            ACCUMULATOR_BLOCKS=max(1, phases.accumulator_blocks),
            REDUCTIONS=self.exchanges,
            VECTORS=len(self._vectors),
            GRADIENT_VECTORS=len(blocks.gradient_vectors) if self.backward else 0,
            SOURCES=max(1, len(self.sources)),
            SLOTS=blocks.slots,
            SCALARS=blocks.scalars,
            TRACES=loop.switches.taps,
            FURTHER=max(1, len(blocks.further)),
            STAGED=len(self._staged),
            DY_BLOCKS=len(self._dy),
            FETCHES_BEFORE=_BEFORE in self._fetched,
            FETCHES_AFTER=_AFTER in self._fetched,
        )
        states = [
            (index, start, stop - start, loop.states[index].width)
            for index, start, stop in blocks.state_spans
        ]
        gemms = list(enumerate(phases.gemms))
        head = "template <class Io> static INLINE"
        members = [
            *scalar.function(
                f"{head} float vector(const Io& io, int number, int j)", [*vectors, "return 0;"]
            ),
            *scalar.function(f"{head} void iterate(Io& io, Blocks<CARRIED>& carried)", iteration),
        ]
        return "\n".join([
            *sizes,
            *scalar.table("StateBlock", "state_block", states),
            *scalar.table("StagedBlock", "staged_block", self._staged),
            *scalar.table("Span", "dy_span", self._dy),
            *scalar.table("int", "further_width", [[node.width] for node in blocks.further]),
            *scalar.table("int", "round_of", [[gemm.round] for gemm in phases.gemms]),
            *scalar.table("GemmBlock", "operand_block", [(i, n) for i, own in gemms for n in own.depths]),
            *scalar.table("GemmBlock", "accumulator_block", [(i, n) for i, own in gemms for n in own.widths]),
            *scalar.table("MatrixBlock", "matrix_block", matrix),
            *scalar.table("Source", "source", [[_is_derived(buffer)] for buffer in self.sources]),
            "struct Cell {", *(f"  {line}" for line in members), "};", "",
        ])  # fmt: skip

    def _vector(self, piece: Piece) -> list[str]:
        leaf, start = piece.attribute
        value = graph.cut(self.blocks.loop.vectors[leaf], start, start + max(1, piece.width))

        def read(node: Node, view: View | None, at: Position) -> str:
            assert view is not None
            source = _number(self.sources, view.buffer)
            return f"io.template read<{str(view.wide).lower()}>({source}, {scalar.offset(view, at)})"

        (value,) = without_variance([value])
        at = Coordinate(), Coordinate("j" if piece.width else "")
        beyond = [f"if (j >= {piece.width}) return 0;"] if piece.width else []
        return [*beyond, *scalar.element(value, at, self._derive.sources([value]), read)]

    def _matrix_block(self, block: MatrixBlock | None) -> list[int]:
        if block is None:
            return []
        view = self._derive.factor(*without_variance([self.blocks.loop.matrices[block.matrix]]))
        view = view.transposed if block.transposed else view
        view = view.moved(0, block.operand_span[0]).moved(1, block.accumulator_span[0])
        depth, width = _widths([block.operand_span, block.accumulator_span])
        return [_number(self.sources, view.buffer), view.offset, *view.strides, depth, width]

    def workload(self, precision: str, mask: bool) -> Workload:
        blocks, phases, switches = self.blocks, self.phases, self.blocks.loop.switches
        staged = len(self._staged) + len(self._dy)
        gates = max((len(side) for _, *sides in phases.gemms for side in sides), default=0)
        # An odd y in a half type may come shifted, and then takes a further word.
        edges = [edge for spans in blocks.shown_spans for span in spans for edge in span]
        words = blocks.scalars + len(self._dy) * any(edge % 2 for edge in edges)
        draws = sum(piece.op == "uniform" for piece in blocks.forward)
        own = walk(blocks.backward_roots, blocks.recalled) if self.backward else blocks.forward
        cost = sum(_COSTS.get(p.op, bool(p.args)) for p in own if p.width and p.op not in EXCHANGES)
        has_heavy_cost = (
            bool(phases.operands) and not self.exchanges
        )  # the others have estimates of their own
        on = mask + switches.reset + switches.recurrent_dropout + 3 * switches.zoneout
        passing = max(gates * (2 + (self.backward and self.exchanges > 0)), staged) + 3
        if len(phases.gemms) > 1:
            passing = self.most_alive
        return Workload(
            backward=self.backward,
            precision=precision,
            hidden=blocks.hidden,
            gemms=len(phases.operands),
            operand_blocks=max(1, phases.operand_blocks),
            accumulator_blocks=max(1, phases.accumulator_blocks),
            staged_blocks=staged,
            staged_words=len(self._fetched) * (1 + (mask or switches.reset)) + self.backward * words,
            carried=self._carried,
            held=len(self._vectors) + (len(blocks.gradient_vectors) if self.backward else 0),
            passing=passing,
            reductions=self.exchanges,
            switches=on + draws + len(switches.outputs),
            heavy=max(0, cost - _USUAL_COSTS[self.backward] * (gates + 1)) * has_heavy_cost,
            shapes=tuple(phases.gemms) if len(phases.gemms) > 1 else (),
        )


def _in_carried(pieces: list[Piece]) -> dict[Piece, str]:
    return {piece: f"carried[{i}]{'' if piece.width else '[0]'}" for i, piece in enumerate(pieces)}


def _number(items: list[_Item], item: _Item) -> int:
    """Its place in the list, which it joins if it is new."""
    if item not in items:
        items.append(item)
    return items.index(item)


def _widths(spans: Iterable[tuple[int, int]]) -> list[int]:
    return [stop - start for start, stop in spans]


def _is_derived(buffer: Name) -> int:
    """0 in the weights, 1 among what is derived from them, 2 a constant."""
    return {"derived": 1, "constant": 2}.get(kind_of(buffer), 0)
