"""A `Nest` as loops: first over the axes that it keeps, and within those over the ones that it reduces."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, SEQUENCES, kind_of
from cuprnn._compiler.scan import PER_SEQUENCE
from cuprnn.backends.affine import terms_of
from cuprnn.backends.cpu.native import functions
from cuprnn.backends.cpu.native.elements import LANE, Frame, Row, has_rows, widened
from cuprnn.backends.cpu.native.ir import POINTER, Value
from cuprnn.backends.cpu.native.shaping import Element, Span, shaping_of
from cuprnn.backends.nests.fusion import Nest
from cuprnn.backends.nests.indices import counter
from cuprnn.backends.nests.scalars import Scalars
from cuprnn.backends.target import Target

Carry = Callable[[list[Value]], list[Value]]
"""Writes the innermost round, and gives the next values of those that the loops carry."""

_COMBINED = {"sum": ("add", 0.0), "max": ("maximum", -math.inf), "prod": ("multiply", 1.0)}
_BLOCK = 64  # rows that a sum takes at a time, so that they stay in the cache, and it keeps its digits
_ENOUGH_TO_SHARE = 4  # rounds of a loop
_LONG, _UNKNOWN = 1 << 16, 1 << 12  # rounds: of loops that look whether to stop, and of a named size


class Loops:
    """Writes the function `work(arguments, first, last)`, which does those of its `count` rounds."""

    def __init__(self, frame: Frame, nest: Nest, target: Target, in_body: bool) -> None:
        self._frame, self._f, self._nest, self._in_body = frame, frame.f, nest, in_body
        self._shaping = shaping = shaping_of(nest, target, frame.real.itemsize)
        axes = sorted(enumerate(nest.shape), key=lambda each: each[0] == shaping.vector)
        kept = [shaping.spans(axis, size) for axis, size in axes if axis not in nest.reduced]
        reduced = [shaping.spans(axis, size) for axis, size in axes if axis in nest.reduced]
        self._reduced = list(itertools.product(*reduced))
        shared = [each for each, *_ in kept if each.rounds != 1 and nest.combine != "scatter"]
        if in_body or not has_rows(nest.kept):  # in a step, threads keep to their columns, as in its GEMMs
            shared.sort(key=lambda each: isinstance(each.rounds, str) or each.rounds < _ENOUGH_TO_SHARE)
        self._shared = shared[0] if shared and not nest.by_sequence else None
        self._block: Value | None = None  # its first row, in a sum over the rows
        self._sequence: Value | None = None  # in a sum over one sequence's rows
        for spans in itertools.product(*kept):
            self._variant(spans)

    def count(self, frame: Frame) -> Value:
        """In the caller's frame."""
        if self._nest.by_sequence:
            return frame.size(SEQUENCES)
        return _rounds(frame, self._shared) if self._shared else frame.size()

    def _variant(self, kept: Sequence[Span]) -> None:
        f, frame, nest, scalars = self._f, self._frame, self._nest, Scalars()
        elements = [self._shaping.element(nest, [*kept, *each], scalars) for each in self._reduced]
        with frame.scope(), contextlib.ExitStack() as around:
            if self._shared and self._shared not in kept:  # the rest of that axis goes with its last round
                around.enter_context(f.when(f.arguments[2].equals(self.count(frame))))
            if nest.by_sequence:
                self._sequence = around.enter_context(f.each(*f.arguments[1:]))
                frame.row = Row(sequence=self._sequence)
            if has_rows(nest.shape) and 0 in nest.reduced:
                self._block = around.enter_context(f.each(0, self._summed_rows().at_least(1), _BLOCK))
            self._loops(kept, elements[0], [], lambda _: self._results(elements))

    def _summed_rows(self) -> Value:
        frame = self._frame
        if self._sequence:
            return frame.argument("lengths", POINTER).entry(self._sequence, frame.argument("steps"))
        return frame.size(self._nest.shape[0])

    def _results(self, elements: Sequence[Element]) -> list[Value]:
        """`elements` has one for the whole rounds of the reduced axes, and one for any rest."""
        frame, nest = self._frame, self._nest
        partial = map(self._reduction, self._reduced, elements) if nest.reduced else ()
        for (scalar, places), *totals in zip(elements[0], *partial, strict=True):
            value = totals[0] if totals else frame.value(scalar)
            if self._shaping.vector in nest.reduced:
                value = functions.folded(totals, _COMBINED[nest.combine][0])
            for place in [scalar.args[0].attribute] if nest.combine == "scatter" else places:
                if kind_of(place.array) == "sum" or self._block:
                    old = frame.load(place)
                    old = (self._block > 0).choose(old, 0) if self._block else old
                    frame.store(place, old + value.spread(old.type.lanes))
                else:
                    frame.store(place, value)
        return []

    def _reduction(self, spans: Sequence[Span], element: Element) -> list[Value]:
        frame, (op, neutral) = self._frame, _COMBINED[self._nest.combine]
        across = next((span.step for span in spans if span.axis == self._shaping.vector), 0)

        def add(totals: list[Value]) -> list[Value]:
            found = []
            for (scalar, _), total in zip(element, totals, strict=True):
                if op == "add" and scalar.op == "multiply":
                    left, right = (frame.value(arg, total.type.lanes) for arg in scalar.args)
                    new = left.times_plus(right, total)
                else:
                    new = functions.VECTORISED[op](total, frame.value(scalar, total.type.lanes))
                found.append(frame.mask.choose(new, total) if across and frame.mask else new)
            return found

        kinds = (frame.real.times(widened(across) if across else frame.needs.lanes(s)) for s, _ in element)
        totals = self._loops(spans, element, [self._f.value(neutral, kind) for kind in kinds], add)
        return [total.shuffled(range(across)) for total in totals] if across else totals

    def _loops(
        self, spans: Sequence[Span], element: Element, carried: list[Value], inside: Carry
    ) -> list[Value]:
        if not spans:
            return inside(carried)
        f, frame, (span, *others) = self._f, self._frame, spans
        start, stop = f.arguments[1:] if span == self._shared else (0, _rounds(frame, span))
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
            inner = () if span.axis in self._nest.reduced else self._reduced[0]
            if _may_be_long([*spans, *inner]):
                frame.leave_if_stopped()
            self._enter(span, index)
            loop.repeat(index + 1, *self._loops(others, element, carried, inside))
        return carried

    def _enter(self, span: Span, index: Value) -> None:
        frame, bound = self._frame, list[Hashable](terms_of(span.counter))
        if span.rounds in (ROWS, SEQUENCES):
            frame.row, bound = self._row(index) if span.rounds == ROWS else Row(sequence=index), [ROWS]
        if span.axis == self._shaping.vector:
            bound += terms_of(lane := counter(LANE, span.step))
            frame.lanes = span.step
            if isinstance(span.rounds, str):
                left = frame.size(span.rounds) - index * span.step
                frame.mask = frame.index(lane, span.step) < left.spread(span.step)
        frame.known |= dict.fromkeys(bound, index)

    def _row(self, index: Value) -> Row:
        argument, size = self._frame.argument, self._frame.size(SEQUENCES)
        if self._in_body:
            return Row(argument("row") + index, argument("sequence") + index, argument("time"), index)
        if self._sequence:
            first = argument("offsets", POINTER).entry(index, index * size)
            return Row(first + self._sequence, self._sequence, index)
        leaves = (node for node in graph.walk(self._nest.terms) if not node.args and node.shape[0] == ROWS)
        if not any(
            n.op in graph.DRAWS or (n.op == "input" and n.attribute[0] in PER_SEQUENCE) for n in leaves
        ):
            return Row(index)
        time = argument("row_steps", POINTER).entry(index, index // size)
        return Row(index, index - argument("offsets", POINTER).entry(time, time * size), time)

    def _hoist(self, element: Element) -> None:
        """Compute what the next loop does not change, but for a branch's sides and what a scatter adds to."""
        frame, roots = self._frame, [scalar for scalar, _ in element]
        branches = {each for each in graph.walk(roots) if each.op == "choose"}
        for scalar in graph.walk(roots, branches) if self._nest.combine != "scatter" else ():
            if frame.needs[scalar] <= frame.known.keys():
                frame.value(scalar)


def _may_be_long(loops: Sequence[Span]) -> bool:
    return math.prod(_UNKNOWN if isinstance(each.rounds, str) else each.rounds for each in loops) > _LONG


def _rounds(frame: Frame, span: Span) -> Value:
    size = frame.size(span.rounds)
    return (size + (span.step - 1)) // span.step if isinstance(span.rounds, str) else size
