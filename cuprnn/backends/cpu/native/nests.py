"""A `Nest` as loops. One axis runs along the vectors, and a reduction may take several results at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, SEQUENCES, Shape, kind_of
from cuprnn.backends.affine import Number, terms_of
from cuprnn.backends.cpu.native import functions
from cuprnn.backends.cpu.native.elements import LANE, Frame, Needs, Row, has_rows, numbers_of
from cuprnn.backends.cpu.native.ir import POINTER, Value
from cuprnn.backends.nests import indices
from cuprnn.backends.nests.fusion import Nest
from cuprnn.backends.nests.indices import Quotient, Remainder, counter
from cuprnn.backends.nests.scalars import Place, Scalar, Scalars
from cuprnn.backends.target import Target

Element = list[tuple[Scalar, list[Place]]]

_COMBINED = {"sum": ("add", 0.0), "max": ("maximum", -math.inf), "prod": ("multiply", 1.0)}
_BLOCK = 64  # rows that a sum takes at a time, so that they stay in the cache, and it keeps its digits
_MOST_UNROLLED = 64  # scalars
_ENOUGH_TO_SHARE = 16  # rounds of a loop


class Shaping(NamedTuple):
    """The axis along the vectors and their lanes, and the axis that is unrolled so many times."""

    vector: int = -1
    lanes: int = 1
    unrolled: int = -1
    copies: int = 1


class Span(NamedTuple):
    """A part of an axis: `rounds` of `lanes`, from `start`. Along a named size the last one is masked."""

    axis: int
    rounds: graph.Size
    step: int
    start: int = 0

    @property
    def counter(self) -> Number:
        return counter(f"i{self.axis}", self.rounds)


class Loops:
    """Writes the function `work(arguments, first, last)`, which does those rounds of its `shared` axis."""

    def __init__(self, frame: Frame, nest: Nest, target: Target, in_body: bool) -> None:
        self._frame, self._f, self._nest, self._in_body = frame, frame.f, nest, in_body
        self._shaping = _shaping_of(nest, target, frame.real.itemsize)
        axes = sorted(range(len(nest.shape)), key=lambda axis: axis == self._shaping.vector)
        kept = [_spans(nest.shape, self._shaping, axis) for axis in axes if axis not in nest.reduced]
        self._reduced = [_spans(nest.shape, self._shaping, axis) for axis in axes if axis in nest.reduced]
        # In a step, threads keep to their columns, as they do in its GEMMs.
        wide = [first for first, *_ in kept if first.rounds != 1 and nest.combine != "scatter"]
        enough = [each for each in wide if isinstance(each.rounds, int) and each.rounds >= _ENOUGH_TO_SHARE]
        has_all_rows = not in_body and has_rows(nest.kept)
        self._shared = None if nest.by_sequence else next(iter(wide if has_all_rows else enough + wide), None)
        self._block: Value | None = None
        self._sequence: Value | None = None
        for spans in itertools.product(*kept):
            self._variant(spans)

    def count(self, frame: Frame) -> Value:
        """The rounds that threads can share, in the caller's frame."""
        if self._nest.by_sequence:
            return frame.size(SEQUENCES)
        return _rounds(frame, self._shared, self._nest.shape) if self._shared else frame.f.value(1)

    def _variant(self, kept: Sequence[Span]) -> None:
        f, frame, (_, first, last) = self._f, self._frame, self._f.arguments
        scalars, variants = Scalars(), list(itertools.product(*self._reduced))
        elements = [_element(self._nest, self._shaping, [*kept, *each], scalars) for each in variants]

        def inside(_: list[Value]) -> list[Value]:
            self._results(variants, elements)
            return []

        if self._shared and self._shared not in kept:  # the rest of that axis goes with its last round
            with f.when(last.equals(self.count(frame))):
                self._in_blocks(lambda: self._loops(kept, elements[0], [], inside))
        elif self._nest.by_sequence:
            with f.each(first, last) as self._sequence:
                self._in_blocks(lambda: self._loops(kept, elements[0], [], inside))
        else:
            self._in_blocks(lambda: self._loops(kept, elements[0], [], inside))

    def _in_blocks(self, write: Callable[[], object]) -> None:
        """A sum over the rows adds a block of them at a time to its result."""
        with self._frame.scope():
            if not (has_rows(self._nest.shape) and 0 in self._nest.reduced):
                write()
                return
            blocks = self._f.loop(0)
            (self._block,), count = blocks.values, self._summed_rows()
            self._frame.row = Row(sequence=self._sequence or 0)
            write()
            blocks.repeat(self._block + _BLOCK, provided=self._block + _BLOCK < count)

    def _summed_rows(self) -> Value:
        frame = self._frame
        if self._sequence:
            return frame.argument("lengths", POINTER).entry(self._sequence, frame.argument("steps"))
        return frame.size(self._nest.shape[0])

    def _results(self, variants: Sequence[Sequence[Span]], elements: Sequence[Element]) -> None:
        frame, combine = self._frame, self._nest.combine
        if combine == "scatter":
            ((total, _),) = elements[0]
            frame.store(total.args[0].attribute, frame.value(total))
            return
        partial = (
            [self._reduction(*each) for each in zip(variants, elements, strict=True)] if self._reduced else []
        )
        for (scalar, places), *totals in zip(elements[0], *partial, strict=True):
            value = totals[0] if totals else frame.value(scalar)
            if self._shaping.vector in self._nest.reduced:
                value = functions.folded(totals, _COMBINED[combine][0])
            for place in places:
                if kind_of(place.array) == "sum" or self._block:
                    old = frame.load(place)
                    old = (self._block > 0).choose(old, 0) if self._block else old
                    frame.store(place, old + value.spread(old.type.lanes))
                else:
                    frame.store(place, value)

    def _reduction(self, spans: Sequence[Span], element: Element) -> list[Value]:
        frame, (op, neutral) = self._frame, _COMBINED[self._nest.combine]
        own = [span.step for span in spans if span.axis == self._shaping.vector]

        def add(totals: list[Value]) -> list[Value]:
            found = []
            for (scalar, _), total in zip(element, totals, strict=True):
                lanes = total.type.lanes
                if op == "add" and scalar.op == "multiply":
                    left, right = (frame.value(arg, lanes) for arg in scalar.args)
                    new = left.times_plus(right, total)
                else:
                    new = functions.VECTORISED[op](total, frame.value(scalar, lanes))
                found.append(frame.mask.choose(new, total) if own and frame.mask else new)
            return found

        kinds = (frame.real.times(own[0] if own else frame.needs.lanes(scalar)) for scalar, _ in element)
        return self._loops(spans, element, [self._f.value(neutral, kind) for kind in kinds], add)

    def _loops(
        self,
        spans: Sequence[Span],
        element: Element,
        carried: list[Value],
        inside: Callable[[list[Value]], list[Value]],
    ) -> list[Value]:
        """Around `inside`, which gives the next values of those that are `carried`."""
        if not spans:
            return inside(carried)
        f, frame, (span, *others) = self._f, self._frame, spans
        start, stop = f.arguments[1:] if span == self._shared else (0, _rounds(frame, span, self._nest.shape))
        if span.axis == 0 and self._block:
            start, stop = self._block, self._summed_rows().at_most(self._block + _BLOCK)
        with frame.scope():
            if span.rounds == 1:
                self._enter(span, f.value(0))
                return self._loops(others, element, carried, inside)
            self._hoist(element)
            loop = f.loop(start, *carried)
            index, *carried = loop.values
            loop.leave_unless(index < stop)
            self._enter(span, index)
            loop.repeat(index + 1, *self._loops(others, element, carried, inside))
        return carried

    def _enter(self, span: Span, index: Value) -> None:
        frame, size = self._frame, self._nest.shape[span.axis]
        bound: list[Hashable] = [*terms_of(span.counter)]
        if size in (ROWS, SEQUENCES):
            frame.row, bound = self._row(index, size == ROWS), [ROWS]
        if span.axis == self._shaping.vector:
            bound += terms_of(lane := counter(LANE, span.step))
            if isinstance(size, str):
                frame.mask = frame.index(lane, span.step) < (frame.size(size) - index * span.step).spread(
                    span.step
                )
        frame.known |= dict.fromkeys(bound, index)

    def _row(self, index: Value, is_row: bool) -> Row:
        """What is not used of it costs nothing, since LLVM drops it."""
        argument = self._frame.argument
        if self._in_body:
            return Row(argument("row") + index, argument("sequence") + index, argument("time"), index)
        if not is_row:
            return Row(sequence=index)
        size = self._frame.size(SEQUENCES)
        if self._sequence:
            return Row(
                argument("offsets", POINTER).entry(index, index * size) + self._sequence,
                self._sequence,
                index,
            )
        if not _needs_sequence(self._nest):
            return Row(index)
        time = argument("row_steps", POINTER).entry(index, index // size)
        return Row(index, index - argument("offsets", POINTER).entry(time, time * size), time)

    def _hoist(self, element: Element) -> None:
        """Compute what the next loop does not change. Within a branch, it may not be safe to."""
        frame, roots = self._frame, [scalar for scalar, _ in element]
        branches = {each for each in graph.walk(roots) if each.op == "choose"}
        for scalar in graph.walk(roots, branches) if self._nest.combine != "scatter" else ():
            if frame.needs[scalar] <= frame.known.keys():
                frame.value(scalar)


def _needs_sequence(nest: Nest) -> bool:
    leaves = (node for node in graph.walk(nest.terms) if not node.args and node.shape[0] == ROWS)
    return any(
        n.op in graph.DRAWS or (n.op == "input" and n.attribute[0] in ("given", "context")) for n in leaves
    )


def _rounds(frame: Frame, span: Span, shape: Shape) -> Value:
    return (
        (frame.size(span.rounds) + (span.step - 1)) // span.step
        if isinstance(span.rounds, str)
        else frame.size(span.rounds)
    )


def _spans(shape: Shape, shaping: Shaping, axis: int) -> list[Span]:
    size = shape[axis]
    step = shaping.lanes if axis == shaping.vector else shaping.copies if axis == shaping.unrolled else 1
    if isinstance(size, str):
        return [Span(axis, size, step)]
    rest = size % step
    return [Span(axis, size // step, step), *[Span(axis, 1, rest, size - rest)] * (rest > 0)]


def _element(nest: Nest, shaping: Shaping, spans: Sequence[Span], scalars: Scalars) -> Element:
    def position(copy: int) -> Iterator[Number]:
        for span in sorted(spans):
            own = counter(LANE, span.step) if span.axis == shaping.vector else copy * (span.step > 1)
            yield 0 if span.rounds in (ROWS, SEQUENCES) else span.counter * span.step + own + span.start

    return [each for copy in range(shaping.copies) for each in nest.element(tuple(position(copy)), scalars)]


def _shaping_of(nest: Nest, target: Target, itemsize: int) -> Shaping:
    """The one with the fewest instructions for each element, by an estimate."""
    register = target.vector_bytes // itemsize
    axes = [axis for axis, size in enumerate(nest.shape) if size not in (1, ROWS, SEQUENCES)]

    @functools.cache
    def element(shaping: Shaping) -> tuple[list[Scalar], list[Place]]:
        spans = [_spans(nest.shape, shaping, axis)[0] for axis in range(len(nest.shape))]
        found = _element(nest, shaping, spans, Scalars())
        return graph.walk(scalar for scalar, _ in found), [place for _, places in found for place in places]

    def cost(shaping: Shaping) -> float:
        (scalars, stores), needs = element(shaping), Needs()
        registers, sums = -(-shaping.lanes // register), len(nest.terms) * shaping.copies

        def access(place: Place) -> int:
            lanes, is_contiguous = needs.lanes_at(place)
            return -(-lanes // register) if is_contiguous else 3 * lanes

        if nest.combine == "scatter" and needs.lanes_at(scalars[-1].args[0].attribute) != (
            shaping.lanes,
            True,
        ):
            return math.inf  # two lanes could add to one element
        total = 2.0
        for each in scalars:
            is_masked = each.op == "choose" and not needs.is_uniform(*each.attribute)
            own = registers if needs.lanes(each) > 1 else each.op != "constant"
            total += access(each.attribute) if each.op == "load" else own * (1 + 6 * is_masked)
        if nest.reduced:  # a sum waits for the one before it
            total = max(total, 12) + (sums * registers > target.registers * 3 // 4) * sums * registers
        terms = graph.elements(tuple(nest.shape[axis] for axis in nest.reduced))
        is_across = shaping.vector in nest.reduced
        ending = sum(map(access, stores)) + is_across * sums * (registers + 8)
        return (total + ending * (shaping.lanes if is_across else 1) / terms) / (
            shaping.lanes * shaping.copies
        )

    def widths(axis: int) -> set[int]:
        """Two registers hide each other's latency. One that divides the parts of the axis needs no mask."""
        if isinstance(size := nest.shape[axis], str):
            return {register}
        edges = [size]
        for scalar in element(Shaping())[0]:
            for number in (
                n for n in numbers_of(scalar) if indices.Counter(f"i{axis}", size) in indices.atoms_of(n)
            ):
                edges += [a.divisor for a in indices.atoms_of(number) if isinstance(a, Quotient | Remainder)]
                edges += [scalar.attribute[1] - indices.constant_of(number)] if scalar.op == "choose" else []
        dividing = max(lanes for lanes in range(1, 2 * register + 1) if math.gcd(*edges) % lanes == 0)
        return {size if size <= 3 * register else 2 * register, dividing}

    best = min(
        [Shaping(), *(Shaping(axis, lanes) for axis in axes for lanes in sorted(widths(axis)))], key=cost
    )
    most = min(8, _MOST_UNROLLED // len(element(best)[0])) if nest.reduced else 1
    unrolled = [
        best._replace(unrolled=axis, copies=copies)
        for axis in axes
        for copies in range(2, most + 1)
        if axis not in (best.vector, *nest.reduced)
        and isinstance(size := nest.shape[axis], int)
        and size % copies == 0
    ]
    return min([best, *unrolled], key=cost)
