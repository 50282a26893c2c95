"""Which values only rearrange another, and how. Exporters spell one change of layout in many ways.

An axis is a product of factors, such as direction times units. Operators move, regroup, flip and pick them.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from cuprnn.convert._formats.graphs.terms import ACTIVATIONS, RESHAPES, Cut, Run, Term, literal
from cuprnn.convert._guards import MAX_DEPTH

_STEP_BY_STEP = ("add", "sub", "mul", "div", "min", "max", "each", "matmul", "concat", *ACTIVATIONS)
_MERGES = {"add": "sum", "mul": "mul", "concat": "concat"}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.floordiv}
_NONSENSE = (ValueError, LookupError, TypeError, ArithmeticError)
_OPEN = 1 << 40  # each size that a file leaves open gets a number of its own from here on
_MAX_RANK = 8
_MAX_PARTS = 32
_NO_BOUND = [2**31 - 1]
_FINAL = -1


class Factor(NamedTuple):
    """`name` is a letter of `Run.layouts`, or else the number of the axis that it was at first."""

    name: str
    size: int

    @property
    def is_open(self) -> bool:
        return self.size >= _OPEN


Axes: TypeAlias = tuple[tuple[Factor, ...], ...]


class View(NamedTuple):
    """A value as a rearrangement of `origin`: a term, or the results of one run or of a pair of directions.

    Attributes:
        picks: The index that was taken of each factor that is gone. Time counts as in the model's input.
        flipped: The factors that run backwards.
        merge: How two directions were joined, unless they lie side by side.
        lengths: Those within which time was flipped.
    """

    origin: Term | tuple[Run, ...]
    axes: Axes
    picks: Mapping[Factor, int] = MappingProxyType({})
    flipped: frozenset[Factor] = frozenset()
    merge: str = "concat"
    lengths: Term | None = None

    @property
    def runs(self) -> tuple[Run, ...]:
        return self.origin if isinstance(self.origin, tuple) else ()

    @property
    def sizes(self) -> list[int]:
        return [math.prod(factor.size for factor in axis) for axis in self.axes]

    @property
    def names(self) -> list[str]:
        """Of each axis's factors, without those of size 1."""
        return ["".join(factor.name for factor in axis if factor.size > 1) for axis in self.axes]

    def time_first(self, axis: int) -> "View":
        return self._replace(axes=(self.axes[axis], *self.axes[:axis], *self.axes[axis + 1 :]))


class Views(dict[Term, View]):
    """The view of each term that was added. A term comes after those that it uses.

    With `keeps_specs`, flips and merges are operators like any other, and never part of a layer.

    Attributes:
        rearranging: The terms that only rearrange their arguments.
        barriers: The terms through which time cannot be followed.
        flipped: The runs that get their x flipped in time.
    """

    def __init__(self, keeps_specs: bool) -> None:
        self._keeps_specs = keeps_specs
        self.rearranging: set[Term] = set()
        self.barriers: set[Term] = set()
        self.flipped: set[Run] = set()
        self._factors: dict[Run, dict[str, Factor]] = {}
        self._numbers: dict[Term, list[int]] = {}
        self._open = itertools.count(_OPEN)
        self._given: set[int] = set()  # the sizes of the model's inputs

    def add(self, term: Term) -> None:
        for rule, kind in ((self._rearranged, self.rearranging), (self._step_by_step, set())):
            with contextlib.suppress(*_NONSENSE):
                if (view := rule(term)) and len(view.axes) <= _MAX_RANK:
                    self[term] = view
                    kind.add(term)
                    return
        self.barriers.add(term)
        self[term] = self._fresh(term)

    def __missing__(self, term: Term) -> View:
        return self.setdefault(term, self._fresh(term))

    def x_of(self, run: Run) -> View | None:
        """The run's x, time first."""
        view = self[run.x] if run.x else None
        return view.time_first(run.axis % 3) if view and len(view.axes) == 3 else None

    def factors(self, run: Run) -> dict[str, Factor]:
        """By the letters of `Run.layouts`."""
        if run not in self._factors:
            x, spec = self.x_of(run), run.layers[-1].spec
            steps, batch, _ = x.sizes if x else itertools.islice(self._open, 3)
            if run.x and run.x.op == "steps":
                steps = len(run.x.args)
            sizes = steps, batch, spec.num_layers, run.directions, spec.proj_size or spec.hidden_size
            self._factors[run] = {f.name: f for f in map(Factor, "TBLDHC", (*sizes, spec.hidden_size))}
            self.flipped |= {run} if x and x.flipped & set(x.axes[0]) else set()
        return self._factors[run]

    def is_final(self, view: View) -> bool:
        """Whether this is a final state of the top layer, and nothing else is picked."""
        own = self.factors(view.runs[0])
        ends = {_FINAL}
        if len(view.runs) == view.runs[0].directions == 1:
            ends.add(0 if self._goes_back(view.runs[0]) else own["T"].size - 1)
        top = {own["L"]: own["L"].size - 1} if own["L"].size > 1 else {}
        others = {factor: index for factor, index in view.picks.items() if factor != own["T"]}
        return view.picks.get(own["T"]) in ends and others in ({}, top) and "L" not in "".join(view.names)

    def is_whole(self, lengths: Term, steps: int) -> bool:
        """Whether every one of these lengths is surely all the steps."""
        with contextlib.suppress(*_NONSENSE):
            source = lengths.behind("repeat", "cast", *RESHAPES)
            return source.number() == steps or self._integers(source) == [steps]
        return False

    def is_short(self, count: Term, steps: int) -> bool:
        """Whether it is seen to be fewer. A size that an unknown operator leaves open may be any."""
        with contextlib.suppress(*_NONSENSE):
            numbers = self._integers(count)
            return (steps < _OPEN or steps in self._given) and numbers != _NO_BOUND and numbers[0] < steps
        return False

    def _goes_back(self, run: Run) -> bool:
        return run.layers[-1].spec.reverse != (run in self.flipped)

    def _fresh(self, term: Term) -> View:
        rank = len(term.detail) if term.op == "transpose" and isinstance(term.detail, list) else 3
        sizes = (term.shape or [0] * rank)[:_MAX_RANK]
        view = View(term, tuple((Factor(str(at), n or next(self._open)),) for at, n in enumerate(sizes)))
        self._given.update(view.sizes if term.op == "input" else ())
        return view

    def _rearranged(self, term: Term) -> View | None:
        if term.op in ("output", "step"):
            return self._result(term)
        if term.op in ("concat", "steps") and (whole := self._restored(term)):
            return whole
        if term.op in (*_MERGES, "div"):
            return None if self._keeps_specs else self._merged(term)
        if not term.args or term.args[0].constant:
            return None
        self._cut_from_part(term)
        view = self[term.args[0]]
        axes, rank = view.axes, len(view.axes)
        match term:
            case Term("transpose", _, order):
                if isinstance(order, dict):
                    order = [order.get(at, order.get(at - rank, at)) for at in range(rank)]
                order = [at % rank for at in order or range(rank)[::-1]]
                return view._replace(axes=tuple(axes[at] for at in order)) if _is_order(order, rank) else None
            case Term("squeeze", _, which):
                gone = {at % rank for at in which or [at for at in range(rank) if view.sizes[at] == 1]}
                kept = tuple(axis for at, axis in enumerate(axes) if at not in gone)
                return view._replace(axes=kept) if all(view.sizes[at] == 1 for at in gone) else None
            case Term("unsqueeze", _, which):
                for at in sorted(at % (rank + len(which)) for at in which[:_MAX_RANK]):
                    axes = (*axes[:at], (), *axes[at:])
                return view._replace(axes=axes)
            case Term("reshape", (_, *target)):
                with contextlib.suppress(*_NONSENSE):
                    sizes = self._integers(target[0])
                    return _regrouped(view, [n or view.sizes[at] for at, n in enumerate(sizes)])
                return _regrouped(view, [n or -1 for n in term.shape]) if term.shape else None
            case Term("flip", (_, *lengths), at) if not self._keeps_specs:
                ragged = [each for each in lengths if not self.is_whole(each, view.sizes[at])]
                flipped = view.flipped ^ {factor for factor in axes[at] if factor.size > 1}
                return view._replace(flipped=flipped, lengths=ragged[0] if ragged else view.lengths)
            case Term("slice", _, cut):
                return _picked(view, cut.axis, range(view.sizes[cut.axis])[cut.of(view.sizes[cut.axis])])
            case Term("gather", (_, index), at):
                (number,) = self._integers(index)
                one = _picked(view, at, range(view.sizes[at])[number : number + 1 or None])
                if one and not (index.constant and index.value().ndim):
                    return one._replace(axes=one.axes[: at % rank] + one.axes[at % rank + 1 :])
                return one
        return None

    def _cut_from_part(self, term: Term) -> None:
        """A cut of a concatenation that lies within one part is a cut of that part, as with h[-1] in ONNX."""
        whole = term.args[0]
        if term.op not in ("slice", "gather") or whole.op != "concat" or whole in self.rearranging:
            return
        axis = term.detail.axis if term.op == "slice" else term.detail
        if len(whole.args) > _MAX_PARTS or axis != whole.detail or any(part.constant for part in whole.args):
            return
        bounds = [0, *itertools.accumulate(self[part].sizes[axis] for part in whole.args)]
        if term.op == "slice":
            chosen, is_dropped = range(bounds[-1])[term.detail.of(bounds[-1])], False
        else:
            (number,), index = self._integers(term.args[1]), term.args[1]
            chosen, is_dropped = range(bounds[-1])[number : number + 1 or None], not index.value().ndim
        for part, (start, stop) in zip(whole.args, itertools.pairwise(bounds), strict=True):
            if start <= chosen.start < chosen.stop <= stop < _OPEN:
                if is_dropped:
                    term.become("gather", part, literal(chosen.start - start), detail=axis)
                else:
                    term.become("slice", part, detail=Cut(axis, chosen.start - start, chosen.stop - start))

    def _result(self, term: Term) -> View | None:
        run, index, *letter = term.detail
        if not run.layers or not (letter or index in run.layouts):
            return None
        own = self.factors(run)
        # Both directions of a flipped x are no layer on the model's x, so their time stays their own.
        flipped = frozenset([own["T"]] if run in self.flipped and run.directions == 1 else [])
        if letter:
            leading = self[term.args[0]].sizes[:-1] or [1]
            batch = max(range(len(leading)), key=leading.__getitem__)
            axes = *((own["B"],) * (at == batch) for at in range(len(leading))), (own[letter[0]],)
            step = own["T"].size - 1 - index if flipped else index
            return View((run,), axes, {own["T"]: step} if own["T"].size > 1 else {})
        layout = run.layouts[index]
        axes = tuple(tuple(own[name] for name in axis) for axis in layout.split())
        return View((run,), axes, {}, flipped) if "T" in layout else View((run,), axes, {own["T"]: _FINAL})

    def _restored(self, term: Term) -> View | None:
        """Every pick of one factor, joined in order or in reverse."""
        views = [self[arg] for arg in term.args]
        first, count = views[0], len(views)
        differing = [factor for factor, index in first.picks.items() if views[-1].picks.get(factor) != index]
        added: tuple[Factor, ...] = ()
        if count == 1:
            whole = first
        elif len(differing) == 1 and (differing[0].size == count or differing[0].is_open):
            (factor,) = added = tuple(differing)
            order = [view.picks.get(factor) for view in views]
            rests = [v._replace(picks={f: i for f, i in v.picks.items() if f != factor}) for v in views]
            if any(rest != rests[0] for rest in rests) or list(range(count)) not in (order, order[::-1]):
                return None
            whole = rests[0]._replace(flipped=first.flipped | set(added if order[0] else ()))
        else:
            return None
        *leading, last = axes = list(whole.axes)
        if term.op == "steps":
            return whole._replace(axes=(added, sum(leading, ()), last))
        axes[term.detail] = added + axes[term.detail]
        return whole._replace(axes=tuple(axes))

    def _merged(self, term: Term) -> View | None:
        """Two directions, joined."""
        halved = [a for a, b in term.operands("mul") if b.number() == 0.5]
        halved += [term.args[0]] if term.op == "div" and term.args[1].number() == 2 else []
        if halved:
            return self[halved[0]]._replace(merge="mean") if self[halved[0]].merge == "sum" else None
        orders = list(term.operands(term.op)) if term.op in _MERGES else []
        for a, b in orders[: 1 if term.op == "concat" else 2]:
            if not (joint := self._joint(self[a], self[b])):
                continue
            if term.op != "concat":
                return joint._replace(merge=_MERGES[term.op])
            axes = list(joint.axes)
            axes[term.detail] = (Factor("D", 2), *axes[term.detail])
            return joint._replace(axes=tuple(axes))
        return None

    def _joint(self, a: View, b: View) -> View | None:
        is_alike = (a.names, a.sizes, a.flipped) == (b.names, b.sizes, b.flipped)
        if not is_alike or len(a.runs) != 1 or len(b.runs) != 1:
            return None
        (forward,), (backward,), side = a.runs, b.runs, Factor("D", 2)
        if any(len(run.layers) > 1 or run.layers[0].spec.num_layers > 1 for run in (forward, backward)):
            return None
        if forward is backward:
            time = self.factors(forward)["T"]
            if (a.picks, b.picks) == ({side: 0, time: time.size - 1}, {side: 1, time: 0}):
                return a._replace(picks={time: _FINAL})
            picks = {factor: index for factor, index in a.picks.items() if factor != side}
            are_sides = (a.picks, b.picks) == (picks | {side: 0}, picks | {side: 1})
            return a._replace(picks=picks) if are_sides else None
        xs = [
            (x := self.x_of(run)) and (x.origin, x.names, x.picks, x.merge, x.flipped - set(x.axes[0]))
            for run in (forward, backward)
        ]
        ways = [(run.directions, self._goes_back(run)) for run in (forward, backward)]
        if not xs[0] or xs[0] != xs[1] or ways != [(1, False), (1, True)]:
            return None
        if self.is_final(a) and self.is_final(b):
            return a._replace(origin=(forward, backward), picks={self.factors(forward)["T"]: _FINAL})
        return a._replace(origin=(forward, backward)) if a.picks == b.picks else None

    def _step_by_step(self, term: Term) -> View | None:
        """A new value, whose time runs as that of its arguments does."""
        views = [self[arg] for arg in term.args if not arg.constant]
        is_embedding = term.op == "gather" and term.args[0].constant and term.detail == 0
        if not (term.op in _STEP_BY_STEP or is_embedding) or len({view.flipped for view in views}) != 1:
            return None
        axes = min(views, key=lambda view: sum(size >= _OPEN for size in view.sizes)).axes
        if term.op == "concat" and term.detail % len(axes) != len(axes) - 1:
            return None
        if term.op in ("matmul", "concat", "gather"):
            stated = term.shape or (term.args[1].shape if term.op == "matmul" else ())
            width = Factor("I", (stated or [0])[-1] or next(self._open))
            axes = (*(axes if is_embedding else axes[:-1]), (width,))
        view = View(term, axes, flipped=views[0].flipped & set(sum(axes, ())), lengths=views[0].lengths)
        return view if len(term.shape) in (0, len(axes)) else _regrouped(view, [n or -1 for n in term.shape])

    def _integers(self, term: Term, depth: int = 0) -> list[int]:
        """The value of a term that computes sizes."""
        if term not in self._numbers:
            self._numbers[term] = []
            numbers = list(self._computed(term, depth + 1)) if depth < MAX_DEPTH else []
            if len(numbers) <= _MAX_RANK and all(abs(n) < _OPEN**_MAX_RANK for n in numbers):
                self._numbers[term] = numbers
        if not self._numbers[term]:
            raise ValueError("it is not known before the model runs")
        return self._numbers[term]

    def _computed(self, term: Term, depth: int) -> Iterable[int]:
        if term.constant:
            return map(operator.index, term.value().flat[: _MAX_RANK + 1])
        if term.op == "shape":
            return self[term.args[0]].sizes
        args = [self._integers(arg, depth) for arg in term.args]
        match term.op:
            case "cast" | "reshape" | "squeeze" | "unsqueeze":
                return args[0]
            case "concat":
                return itertools.chain(*args)
            case "slice":
                return args[0][term.detail.of(len(args[0]))]
            case "gather":
                return [args[0][index] for index in args[1]]
            case "min" if _NO_BOUND in args:
                return [size for sizes in args if sizes != _NO_BOUND for size in sizes]
            case op if op in _ARITHMETIC:
                return itertools.starmap(_ARITHMETIC[op], zip(*args, strict=True))
        return ()


def _is_order(order: Sequence[int], rank: int) -> bool:
    return sorted(order) == list(range(rank))


def _regrouped(view: View, sizes: Sequence[int]) -> View | None:
    """The same factors as axes of these sizes, unless that splits one. One size may be -1."""
    factors, axes = [factor for axis in view.axes for factor in axis if factor.size > 1], []
    rest = math.prod(view.sizes) // abs(math.prod(sizes))
    for size in sizes:
        axis, size = list[Factor](), rest if size == -1 else size
        while factors and size > 1 and size % factors[0].size == 0:
            size //= factors[0].size
            axis.append(factors.pop(0))
        if size != 1:
            raise ValueError("it splits a factor")
        axes.append(tuple(axis))
    return None if factors else view._replace(axes=tuple(axes))


def _picked(view: View, axis: int, chosen: range) -> View | None:
    """All of an axis, or one element."""
    if chosen.stop - chosen.start == view.sizes[axis]:
        return view
    if chosen.stop - chosen.start != 1:
        return None
    picks, rest, axes = dict(view.picks), chosen.start, list(view.axes)
    for factor in (factor for factor in reversed(axes[axis]) if factor.size > 1):
        rest, index = divmod(rest, factor.size)
        picks[factor] = factor.size - 1 - index if factor in view.flipped else index
    flipped, axes[axis] = view.flipped - set(axes[axis]), ()
    return view._replace(axes=tuple(axes), picks=picks, flipped=flipped)
