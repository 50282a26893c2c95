"""A loop as blocks of hidden units: what each pass computes, its GEMM phases, and what the tape keeps."""

import functools
from collections.abc import Container, Iterable
from typing import NamedTuple, TypeVar

from cuprnn._compiler import tape
from cuprnn._compiler.graph import Node, walk
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.options import LIVE
from cuprnn._compiler.pieces import Cutter, Piece, matrix_of
from cuprnn._compiler.stages import without_variance
from cuprnn.backends.fused.plan import GemmShape

EXCHANGES = ("product", "sum", "max")  # they need other threads, so backward never computes them again
_SATURATING = ("sigmoid", "tanh")
_LINEAR = ("add", "subtract", "multiply", "where")
_Item = TypeVar("_Item")


class Slot(NamedTuple):
    """Where the tape keeps a value."""

    number: int  # a block of the row; or, for one number a row, its place among those
    wide: bool = False  # it takes this block and the next, for all the bits of a float
    bounded: bool = False  # it lies in −1..1, so also bfloat16 keeps it as float16
    two_ended: bool = False  # it lies in 0..1, and its distance to 1 counts as much as that to 0


class Blocks:
    """The pieces of both passes. Lists of lists have one list for each node, in the loop's order.

    Args:
        half: The weights are a half type.
        wide_states: What depends on a state beyond the first is taped as float32.

    Attributes:
        states, new_states, dstates, dnew_states: Flat, and in step with `state_spans`.
        saved: The forward pieces that backward reads from the tape, beside `operand_slots`.
        operand_slots, gradient_slots: The factors of the weights' gradients, from forward and backward.
        slots, scalars: Blocks in a row of the tape, and numbers beside it.

    Raises:
        Misaligned: The loop has no such form.
    """

    def __init__(self, loop: Loop, half: bool, wide_states: bool) -> None:
        self.loop, self._half, self._wide_states = loop, half, half and wide_states
        trains = loop.switches.training
        groups = [loop.new_states, loop.shown, loop.products, *(loop.backward if trains else [[]] * 5)]
        plain = iter(without_variance([node for group in groups for node in group], one_pass=half))
        groups = [[next(plain) for _ in group] for group in groups]
        new_states, shown, self.products, dstates, dfeeds, dvectors, operands, dproducts = groups
        alike = [
            *zip(loop.states, new_states, strict=True),
            (loop.states[0], shown[0]),
            *zip([loop.states[0], *shown[1:]], loop.dshown, strict=False),
            *zip(loop.states * 2, [*loop.dnew_states, *dstates], strict=False),
            *zip(
                [*loop.feeds, *loop.vectors, *self.products], [*dfeeds, *dvectors, *dproducts], strict=False
            ),
            *zip([product.args[0] for product in self.products], operands, strict=False),
        ]
        self.cutter = cutter = Cutter([*loop.states, *(node for group in groups for node in group)], alike)

        def cut(nodes: Iterable[Node], likes: Iterable[Node]) -> list[list[Piece]]:
            return list(map(cutter.pieces, nodes, likes))

        self.state_spans = [(i, *span) for i, state in enumerate(loop.states) for span in cutter.spans(state)]
        self.states = _flat(cut(loop.states, loop.states))
        self.new_states = _flat(cut(new_states, loop.states))
        self.shown_spans = [cutter.spans(node) for node in (loop.states[0], *shown[1:])]
        self.shown = cut(shown, [loop.states[0], *shown[1:]])
        self.feeds = cut(loop.feeds, loop.feeds)
        self.feed_slots = {piece: number for number, piece in enumerate(_flat(self.feeds))}
        self.saved: dict[Piece, Slot] = {}
        self.operand_slots: dict[Piece, int] = {}
        self.gradient_slots: list[tuple[Piece, int, int]] = []  # with the width that is not padding
        self.slots, self.scalars = max(1, len(self.feed_slots)), 0
        self.forward = set(walk([*self.new_states, *_flat(self.shown)]))
        if not trains:
            return
        self.dnew_states = _flat(cut(loop.dnew_states, loop.states))
        self.operands = [
            cutter.pieces(operand, p.args[0]) for operand, p in zip(operands, self.products, strict=True)
        ]
        self.forward |= set(walk(_flat(self.operands)))
        polish = _BackwardPolish(cutter, self.forward)
        self.dstates = polish(_flat(cut(dstates, loop.states)))
        self.dfeeds, self.dvectors, self.dproducts = (
            list(map(polish, cut(*pair)))
            for pair in ((dfeeds, loop.feeds), (dvectors, loop.vectors), (dproducts, self.products))
        )
        self._lay_out_tape()

    @property
    def forward_roots(self) -> list[Piece]:
        return [*self.new_states, *_flat(self.shown), *self.saved, *self.operand_slots]

    @property
    def further(self) -> list[Node]:
        """What the loop writes beside y: the outputs, or in a trace all that is shown."""
        return self.loop.shown[not self.loop.switches.taps :]

    @property
    def backward_roots(self) -> list[Piece]:
        return [*self.dstates, *_flat([*self.dfeeds, *self.dvectors, *self.dproducts])]

    @functools.cached_property
    def hidden(self) -> int:
        """The widest piece."""
        nodes = [*self.loop.feeds, *self.loop.states, *self.products, *(p.args[0] for p in self.products)]
        spans = [span for node in nodes for span in self.cutter.spans(node)] + _flat(self.shown_spans)
        pieces = walk(self.backward_roots if self.loop.switches.training else ()) + list(self.forward)
        reduced = [width for piece in pieces if piece.op in ("sum", "max") for width in piece.attribute]
        return max(*(stop - start for start, stop in spans), *(piece.width for piece in pieces), *reduced)

    @functools.cached_property
    def gradient_vectors(self) -> list[Piece]:
        """The distinct gradients that the loop adds up over the steps."""
        return list(dict.fromkeys(piece for piece in _flat(self.dvectors) if not is_zero(piece)))

    def _lay_out_tape(self) -> None:
        """Saved values overwrite the feeds, and gradients overwrite those. Operands stay to the end."""
        operands = list(dict.fromkeys(_flat(self.operands)))
        # Backward does not care what a skipped step's value was.
        as_operand = {
            each: operand for operand in operands for each in (operand, _unmasked(operand)) if each.width
        }
        kept = tape.cheapest(
            [*self.new_states, *_flat(self.shown), *operands, *self.states],
            self.backward_roots,
            lambda piece: piece.op in EXCHANGES or piece.kind in ("state", "feed") or piece in as_operand,
            lambda piece: 0 if piece in as_operand else self._cost(piece),
        )

        in_place = {piece: Slot(self.feed_slots[piece]) for piece in kept if piece in self.feed_slots}
        self.saved, taken, number = dict(in_place), {slot.number for slot in in_place.values()}, 0
        for piece in kept:
            if not piece.width:
                self.saved[piece], self.scalars = Slot(self.scalars), self.scalars + 1
            elif piece not in in_place and piece not in as_operand:
                wide, bounded = self._is_wide(piece), self._is_bounded(piece)
                while not taken.isdisjoint(range(number, number + 1 + wide)):
                    number += 1
                self.saved[piece] = Slot(number, wide, bounded, bounded and piece in self._forget_gates)
                number += 1 + wide

        spans = _flat([self.cutter.spans(node) for node in (*self.loop.feeds, *self.products)])
        self._gradient_slot: dict[tuple[Piece, int], int] = {}
        for index, (piece, (start, stop)) in enumerate(
            zip(_flat(self.dfeeds + self.dproducts), spans, strict=True)
        ):
            if index < len(self.feed_slots) or (piece, stop - start) not in self._gradient_slot:
                self._gradient_slot.setdefault((piece, stop - start), len(self.gradient_slots))
                self.gradient_slots.append((piece, len(self.gradient_slots), stop - start))
        first = max(number, len(self.gradient_slots))
        self.operand_slots = {piece: first + index for index, piece in enumerate(operands)}
        self.slots = max(1, first + len(operands))
        self.recalled = self.saved | {each: Slot(self.operand_slots[o]) for each, o in as_operand.items()}

    def gradient_slot(self, piece: Piece, width: int) -> int:
        return self._gradient_slot[piece, width]

    def _cost(self, piece: Piece) -> int:
        if not piece.width:
            return 10
        return 100 * (1 + self._is_wide(piece)) - self._is_bounded(piece)

    def _is_bounded(self, piece: Piece) -> bool:
        """In bfloat16 a gate near 1 would round to 1, and lose its slope."""
        return self._half and piece.op in _SATURATING

    @functools.cached_property
    def _forget_gates(self) -> set[Piece]:
        """The sigmoids that multiply a state. How long it remembers depends on their distance to 1."""
        carried, found = set[Piece](), set[Piece]()
        for piece in walk(self.new_states):
            if piece.kind == "state" or (piece.op in _LINEAR and not carried.isdisjoint(piece.args)):
                carried.add(piece)
                found.update(arg for arg in piece.args if piece.op == "multiply" and arg.op == "sigmoid")
        return found

    def _is_wide(self, piece: Piece) -> bool:
        if not self._wide_states or self._is_bounded(piece):
            return False
        below = walk([piece], {each for each in self.forward if each.op == "product"})
        return any(each.kind == "state" and each.attribute[0] is not self.loop.states[0] for each in below)


class _BackwardPolish:
    """A skipped step sends zeros into each GEMM. Its product is then zero, and needs no flag."""

    def __init__(self, cutter: Cutter, forward: Container[Piece]) -> None:
        self._cutter, self._forward, self._new = cutter, forward, dict[Piece, Piece]()
        self._live, self._zero = cutter.pieces(LIVE)[0], cutter.constant(0)

    def __call__(self, roots: list[Piece]) -> list[Piece]:
        for piece in walk(roots, self._forward):
            if piece not in self._new:
                self._new[piece] = (
                    piece if piece in self._forward or not piece.args else self._polished(piece)
                )
        return [self._new[root] for root in roots]

    def _polished(self, piece: Piece) -> Piece:
        make, args = self._cutter.make, [self._new[arg] for arg in piece.args]
        if piece.op == "product":
            args = [make("where", self._live, arg, self._zero) for arg in args]
        elif piece.op == "where" and args[0] is self._live:
            terms = args[1].args if args[1].op == "add" else (args[1], self._zero)
            for product, rest in (terms, terms[::-1]):
                if product.op == "product" and product not in self._forward:
                    return make("add", product, make("where", self._live, rest, args[2]))
        return make(piece.op, *args, width=piece.width, attribute=piece.attribute)


class MatrixBlock(NamedTuple):
    """The part of a matrix that takes one block of the operand to one block of accumulators."""

    matrix: Node  # one of `Loop.matrices`
    transposed: bool
    operand_span: tuple[int, int]
    accumulator_span: tuple[int, int]


class Phases:
    """A pass's GEMMs in rounds. Those that do not wait for each other share a round.

    Products of like operands are one GEMM. So are all those of a step's only round, since the fastest
    loops take just one. The blocks of all operands are numbered together, and so are the accumulators'.

    Attributes:
        operands: For each round, the piece and width in each block of its operand, or `None` in another's.
        places: For each piece of a product, its round and block of accumulators.
        matrix: By block of accumulators and of the operand. What is not listed is zero.
    """

    def __init__(self, cutter: Cutter, roots: Iterable[Piece], given: Container[Piece] = ()) -> None:
        depth: dict[Piece, int] = {}
        for piece in walk(roots, given):
            below = 0 if piece in given else max((depth[arg] for arg in piece.args), default=0)
            depth[piece] = below + (piece.op == "product" and piece not in given)
        products = [piece for piece in depth if piece.op == "product" and piece not in given]
        rounds = [[p for p in products if depth[p] == n + 1] for n in range(max(depth.values(), default=0))]
        gemms = [_gemms_of(cutter, own) for own in rounds] if len(rounds) > 1 else [[own] for own in rounds]

        self.gemms: list[GemmShape] = []
        self.places: dict[Piece, tuple[int, int]] = {}
        self.matrix: dict[tuple[int, int], MatrixBlock] = {}
        sent: list[tuple[int, tuple[Piece, int]]] = []
        for number, own in ((number, own) for number, each in enumerate(gemms) for own in each):
            operand = _joint_operand(cutter, own)
            for block, piece in enumerate(own, len(self.places)):
                self.places[piece], (node, start) = (number, block), piece.attribute
                for each, span in zip(_operand_of(cutter, piece), cutter.operand_spans(node), strict=True):
                    part = MatrixBlock(*matrix_of(node), span, (start, start + piece.width))
                    self.matrix[block, len(sent) + operand.index(each)] = part
            sent += [(number, each[:2]) for each in operand]
            self.gemms.append(_shape_of(cutter, own, number))
        self.operands = [
            [block if own == number else None for own, block in sent] for number in range(len(rounds))
        ]
        self.operand_blocks, self.accumulator_blocks = len(sent), len(self.places)


def _gemms_of(cutter: Cutter, products: list[Piece]) -> list[list[Piece]]:
    """Two share a GEMM if that adds at most a third to their matrices, as with a GRU's two gradients."""
    by_operand: dict[object, list[Piece]] = {}
    for piece in products:
        by_operand.setdefault(_operand_of(cutter, piece), []).append(piece)
    gemms: list[list[Piece]] = []
    for own in by_operand.values():
        for other in gemms:
            apart = _shape_of(cutter, other).size + _shape_of(cutter, own).size
            if 3 * _shape_of(cutter, other + own).size <= 4 * apart:
                other += own
                break
        else:
            gemms.append(own)
    return gemms


def _shape_of(cutter: Cutter, products: list[Piece], number: int = 0) -> GemmShape:
    depths = tuple(width for _, width, _ in _joint_operand(cutter, products))
    return GemmShape(number, depths, tuple(piece.width for piece in products))


def _joint_operand(cutter: Cutter, products: list[Piece]) -> list[tuple[Piece, int, int]]:
    return list(dict.fromkeys(each for piece in products for each in _operand_of(cutter, piece)))


def _operand_of(cutter: Cutter, product: Piece) -> tuple[tuple[Piece, int, int], ...]:
    """Each piece with its width, and how often it came before: [h, h] takes two blocks."""
    spans = cutter.operand_spans(product.attribute[0])
    pieces = product.args
    return tuple((pieces[i], b - a, pieces[:i].count(pieces[i])) for i, (a, b) in enumerate(spans))


def is_zero(piece: Piece) -> bool:
    return piece.op == "constant" and piece.attribute == 0


def _unmasked(operand: Piece) -> Piece:
    return operand.args[1] if operand.op == "where" and operand.args[0].kind == "live" else operand


def _flat(lists: Iterable[Iterable[_Item]]) -> list[_Item]:
    return [item for each in lists for item in each]
