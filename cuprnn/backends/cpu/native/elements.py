"""`Frame`: a nest's scalars as vector code, in a function that has a scan kernel's arguments.

One counter, `LANE`, runs along the vector. A value that does not depend on it has a single lane.
The others have a power of two, since LLVM takes other vectors apart. Lanes beyond the last one repeat it.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import ROWS, SEQUENCES, Name, Shape, Size, kind_of
from cuprnn._compiler.scan import PER_SEQUENCE
from cuprnn.backends import noise
from cuprnn.backends.affine import Number, constant_of, terms_of
from cuprnn.backends.batch import RESTARTS, UNMASKED
from cuprnn.backends.cpu.native import draws, functions, ir, sharing
from cuprnn.backends.cpu.native.ir import INT, POINTER, WORD, Type, Value
from cuprnn.backends.cpu.scan_plan import PITCHED, ScanPlan
from cuprnn.backends.nests import indices
from cuprnn.backends.nests.indices import Computed, Counter, Named, Quotient, Remainder
from cuprnn.backends.nests.scalars import Place, Scalar

LANE = "lane"
_FLAGS = {("live",): UNMASKED, ("restart",): RESTARTS}


class Row(NamedTuple):
    """Where a row is in the batch. `own` is its place in a group of sequences."""

    row: ir.Word = 0
    sequence: ir.Word = 0
    time: ir.Word = 0
    own: ir.Word = 0


class Needs(dict[Scalar, frozenset[Hashable]]):
    """The counters that each scalar depends on, and `ROWS` if it does on the row."""

    def __missing__(self, scalar: Scalar) -> frozenset[Hashable]:
        found: set[Hashable] = {atom for number in numbers_of(scalar) for atom in self._counters(number)}
        if scalar.op in graph.DRAWS or (scalar.op == "load" and has_rows(scalar.attribute.shape)):
            found.add(ROWS)
        return self.setdefault(scalar, frozenset(found.union(*(self[arg] for arg in scalar.args))))

    def lanes(self, scalar: Scalar) -> int:
        return _lanes_among(self[scalar])

    def lanes_of(self, number: Number) -> int:
        return _lanes_among(self._counters(number))

    def lanes_at(self, place: Place) -> tuple[int, bool]:
        """How many elements it is, and whether they lie side by side."""
        *outer, last = [
            number for number, size in indices.runs_of(place.position, place.shape) if size != 1
        ] or [0]
        varying = [(atom, factor) for atom, factor in terms_of(last).items() if self._is_varying(atom)]
        is_plain = all(isinstance(atom, Counter) and factor == 1 for atom, factor in varying)
        across = max(map(self.lanes_of, outer), default=1)
        return max(across, self.lanes_of(last)), is_plain and across == 1

    def is_uniform(self, number: Number, bound: int) -> bool:
        """Whether all lanes lie on one side of the bound."""
        terms = terms_of(number)
        varying = [atom for atom in terms if self._is_varying(atom)]
        if len(varying) != 1 or not isinstance(lane := varying[0], Counter) or terms[lane] != 1:
            return not varying
        unit = math.gcd(*(factor for atom, factor in terms.items() if atom != lane))
        return bool(unit) and (constant_of(number) - bound) % unit + lane.size <= unit

    def _is_varying(self, atom: Hashable) -> bool:
        return self.lanes_of(indices.variable(atom)) > 1

    def _counters(self, number: Number) -> set[Hashable]:
        atoms = list(indices.atoms_of(number))
        computed = (self[atom.value] for atom in atoms if isinstance(atom, Computed))  # type: ignore[index]
        return {atom for atom in atoms if isinstance(atom, Counter)}.union(*computed)


class Frame:
    """
    Args:
        slots: The place of each argument, by its name. It adds those that it reads first.

    Attributes:
        known: The value of each scalar and counter that is at hand.
        lanes: How many of a vector's count.
        mask: The lanes that may be read and written, if not all may.
    """

    def __init__(self, f: ir.Function, plan: ScanPlan, slots: dict[Hashable, int]) -> None:
        self.f, self.plan, self._slots, self.real = f, plan, slots, ir.real(plan.itemsize)
        self.needs, self.row, self.known = Needs(), Row(), dict[Hashable, Value]()
        self.lanes = 1
        self.mask: Value | None = None
        self._arguments: dict[Hashable, Value] = {}

    def word(self, name: Hashable) -> Value:
        """The address of an argument."""
        return self.f.arguments[0] + 8 * self._slots.setdefault(name, len(self._slots))

    def argument(self, name: Hashable, kind: Type = INT) -> Value:
        """As it was when the function began."""
        if name not in self._arguments:
            with self.f.at_entry():
                self._arguments[name] = self.word(name).load(kind)
        return self._arguments[name]

    def size(self, *sizes: Size) -> Value:
        """Their product."""
        named = (self.argument(("size", size)) for size in sizes if isinstance(size, str))
        return math.prod(
            named, start=self.f.value(math.prod(size for size in sizes if isinstance(size, int)))
        )

    def leave_if_stopped(self) -> None:
        """Another thread sets that word at Ctrl-C, and the call then has no result."""
        with self.f.when(sharing.read(self.argument("stopped", POINTER)).differs(0)):
            self.f.leave()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Around a loop or a branch, whose values are gone after it."""
        outer, self.known = (self.known, self.mask, self.row), dict(self.known)
        yield
        self.known, self.mask, self.row = outer

    def start(self, array: Name, shape: Shape) -> Value:
        """The address of the present row, if the array has rows."""
        first = self.argument(array[1] if array[0] == "rate" else array, POINTER)
        if not has_rows(shape):
            return first
        is_per_sequence = kind_of(array) in PER_SEQUENCE or shape[0] == SEQUENCES
        row = self.row.own if array in self.plan.private else self.row[is_per_sequence]
        pitch = self.argument(("pitch", array)) if kind_of(array) in PITCHED else self.size(*shape[1:])
        return first + pitch * row * self.real.itemsize

    def value(self, scalar: Scalar, lanes: int = 0) -> Value:
        if scalar.op == "constant":
            return self.f.value(scalar.attribute, self.real.times(lanes or 1))
        if scalar not in self.known:
            self.known[scalar] = self._computed(scalar, self.needs.lanes(scalar))
        return self.known[scalar].spread(lanes) if lanes else self.known[scalar]

    def index(self, number: Number, lanes: int = 0) -> Value:
        """In so many lanes, or as a scalar in the first."""
        total, vectors = self.f.value(constant_of(number)), []
        for atom, factor in terms_of(number).items():
            if lanes and self.needs.lanes_of(indices.variable(atom)) > 1:
                vectors.append(self._atom(atom, lanes) * factor)
            else:
                total += self._atom(atom, 0) * factor
        return sum(vectors, total.spread(lanes)) if lanes else total

    def load(self, place: Place) -> Value:
        if flag := _FLAGS.get(place.array):  # type: ignore[arg-type]
            flags = (self.argument("flags", POINTER) + self.row.row * WORD.itemsize).load(WORD)
            return (flags & flag).differs(0).choose(1, 0, self.real.times(1))
        (lanes, is_contiguous), address = self.needs.lanes_at(place), self._address(place)
        if lanes == 1 or not is_contiguous:
            return self._moved(address, lanes)
        return self._moved(address, self.lanes).shuffled(self._counted(lanes))

    def store(self, place: Place, value: Value) -> None:
        (lanes, is_contiguous), address = self.needs.lanes_at(place), self._address(place)
        count = min(lanes, self.lanes) if is_contiguous else lanes
        self._moved(address, count, value.spread(lanes).shuffled(range(count)))

    def _counted(self, lanes: int) -> list[int]:
        return [min(lane, self.lanes - 1) for lane in range(lanes)]

    def _moved(self, address: Value, lanes: int, *stored: Value) -> Value:
        """A load of so many lanes, or a store. `address` may have one for each."""
        kind, element = self.real.times(lanes), f"f{8 * self.real.itemsize}"
        if address.type != POINTER:
            name = f"{'scatter' if stored else 'gather'}.v{lanes}{element}.v{lanes}p0{element}"
        elif lanes > 1 and self.mask:
            name = f"{'store' if stored else 'load'}.v{lanes}{element}.p0v{lanes}{element}"
            address = address.pointing_to(kind)
        elif stored:
            address.store(*stored)
            return stored[0]
        else:
            return address.load(kind)
        mask = self.mask.shuffled(range(lanes)) if self.mask else self.f.value(1, kind.of("i1"))
        options = self.f.value(kind.itemsize, WORD), mask, *[self.f.value(0, kind)] * (not stored)
        return self.f.intrinsic(f"masked.{name}", ir.VOID if stored else kind, *stored, address, *options)

    def _address(self, place: Place) -> Value:
        """Or one for each lane, unless they are contiguous."""
        (lanes, is_contiguous), skipped = self.needs.lanes_at(place), has_rows(place.shape)
        lanes *= not is_contiguous
        offset = self.f.value(0, INT.times(lanes))
        for number, size in indices.runs_of(place.position[skipped:], place.shape[skipped:]):
            count = self.size(size)
            offset = offset * (count.spread(lanes) if lanes else count) + self.index(number, lanes)
        start = self.start(place.array, place.shape)
        if is_contiguous:
            return start + offset * self.real.itemsize
        pointers = Type(f"{self.real}*", lanes)
        return self.f.emit(pointers, f"getelementptr {self.real}, {start.pointing_to(self.real)}, {offset}")

    def _atom(self, atom: Hashable, lanes: int) -> Value:
        match atom:
            case Counter(name) if name == LANE:
                return self.f.value(self._counted(lanes) if lanes else 0, INT.times(lanes))
            case Named(name):
                return self.size(name)
            case Quotient(number, divisor):
                return self.index(number, lanes) // divisor
            case Remainder(number, divisor):
                return (whole := self.index(number, lanes)) - whole // divisor * divisor
            case Computed(Scalar() as scalar, size):
                real, last = self.value(scalar), self.size(size) - 1
                whole = (real > 0).choose(real.at_most(2.0**60), 0).cast("fptosi", real.type.of("i64"))
                return whole.at_most(last.spread(lanes)) if lanes else whole.lane(0).at_most(last)
        return self.known[atom]

    def _computed(self, scalar: Scalar, lanes: int) -> Value:
        kind, op = self.real.times(lanes), scalar.op
        if op == "load":
            return self.load(scalar.attribute)
        if op == "number":
            return self.index(scalar.attribute, lanes).cast("sitofp", kind)
        if op in graph.DRAWS:
            return self._draw(scalar, kind)
        if op == "choose":
            return self._chosen(scalar, kind)
        if op in functions.COMPARISONS:
            return self._condition(scalar, lanes).choose(1, 0, kind)
        args = [self.value(arg, lanes) for arg in scalar.args[op == "where" :]]
        if op == "where":
            return self._condition(scalar.args[0], lanes).choose(args[0], args[1])
        if name := functions.IN_C_LIBRARY.get(op):
            return functions.with_c_library(op, self.argument(("function", name), POINTER), *args)
        return functions.VECTORISED[op](*args)

    def _condition(self, scalar: Scalar, lanes: int) -> Value:
        if compare := functions.COMPARISONS.get(scalar.op):
            return compare(*(self.value(arg, lanes) for arg in scalar.args))
        return self.value(scalar, lanes).differs(0)

    def _chosen(self, scalar: Scalar, kind: Type) -> Value:
        """A side is computed only if some lane takes it, and reads only in those lanes."""
        number, bound = scalar.attribute
        is_uniform = self.needs.is_uniform(number, bound)
        is_below = self.index(number, 0 if is_uniform else kind.lanes) < bound

        def side(arg: Scalar, condition: Value, otherwise: Value) -> Value:
            def compute() -> list[Value]:
                return [condition.choose(self.value(arg, kind.lanes), otherwise)]

            with self.scope():
                if not is_uniform:
                    condition = self.mask = condition & self.mask if self.mask else condition
                return self.f.either(condition if is_uniform else condition.any(), compute, [otherwise])[0]

        return side(scalar.args[1], is_below ^ 1, side(scalar.args[0], is_below, self.f.value(0, kind)))

    def _draw(self, scalar: Scalar, kind: Type) -> Value:
        (purpose, column), (_, sequence, time, _) = scalar.attribute, self.row
        time = self.f.value(0) if purpose == step.RECURRENT_DROPOUT else self.argument("first_step") + time
        caller = self.argument("callers", POINTER).entry(sequence, sequence)
        row = draws.row_hash(self.argument(("stream", purpose)), time, caller).spread(kind.lanes)
        words = noise.mix(row + self.index(column, kind.lanes).cast("trunc", row.type) * noise.GOLDEN)
        if scalar.op == "uniform":
            return draws.uniform(words, kind)
        return draws.hits(words, self.argument(("threshold", purpose))).choose(1, 0, kind)


def widened(lanes: int) -> int:
    return 1 << (lanes - 1).bit_length()


def has_rows(shape: Shape) -> bool:
    return shape[0] in (ROWS, SEQUENCES)


def numbers_of(scalar: Scalar) -> tuple[Number, ...]:
    """The indices that it uses itself."""
    if scalar.op == "load":
        return scalar.attribute.position
    if scalar.op == "number":
        return (scalar.attribute,)
    return (scalar.attribute[scalar.op != "choose"],) if scalar.op in ("choose", *graph.DRAWS) else ()


def _lanes_among(counters: frozenset[Hashable] | set[Hashable]) -> int:
    return widened(
        next((each.size for each in counters if isinstance(each, Counter) and each.name == LANE), 1)
    )
