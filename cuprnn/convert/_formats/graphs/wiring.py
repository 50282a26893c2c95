"""What the operators around the layers make of them: their direction, their merge, and their `Wiring`."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from cuprnn.convert._combine import join_directions
from cuprnn.convert._formats.graphs.terms import RESHAPES, Run, Term
from cuprnn.convert._formats.graphs.views import View, Views
from cuprnn.convert._found import Found
from cuprnn.convert._guards import Budget
from cuprnn.convert._wiring import Mask, Other, State

Unit: TypeAlias = tuple[Run, ...]
"""A run, or a forward and a backward run that are joined."""

_UNFOLLOWED = Other("", "operators that cuprnn cannot follow")
_DEAD_END = Other("", "a branch that leads to no output")
_CUT_SHORT = Other("", "a loop that may stop before the last step")
_MOVING = (*RESHAPES, "transpose", "flip", "slice", "gather", "repeat", "cast")
_NEAREST = 64  # of the operators and layers before a layer, so that a residual graph takes linear time
_FLIPPED = "the graph flips time before it, which reverse stands for; cuprnn keeps y aligned with x"
_NOT_REVERSE = "the graph flips time {}, so flip x yourself and pass reverse=False"
_AS_X = (("", "T"), ("", "B"), ("", "H", "D", "DH"))  # a factor of size 1 has no name


def wired(
    terms: Iterable[Term],
    outputs: Sequence[Term],
    unfollowed: Sequence[Found] = (),
    keeps_specs: bool = False,
) -> list[Found]:
    """The layers as they act on the graph's own input, and then those whose place in it is not known."""
    layers = _Graph(runs_among(terms), outputs, keeps_specs).layers()
    if not layers and len(unfollowed) == 1:
        return list(unfollowed)
    for layer in unfollowed:
        layers.append(layer.rewired(sources=(len(layers) - 1,) if layers else (), before=(_UNFOLLOWED,)))
    return layers


def runs_among(terms: Iterable[Term]) -> list[Run]:
    """Those that have layers."""
    return list(dict.fromkeys(filter(None, map(_run_of, terms))))


def _run_of(term: Term) -> Run | None:
    return term.detail[0] if term.op in ("output", "step") and term.detail[0].layers else None


def _in_order(ends: Iterable[Term]) -> Iterator[Term]:
    """These terms and all that they use, each after what it uses."""
    seen, pending = set[Term](), [(term, False) for term in reversed(list(ends))]
    while pending:
        term, is_ready = pending.pop()
        if is_ready:
            yield term
        elif term not in seen:
            seen.add(term)
            used = run.inputs if (run := _run_of(term)) else term.args
            pending += [(term, True), *((arg, False) for arg in reversed(used))]


class _Graph:
    def __init__(self, runs: Sequence[Run], outputs: Sequence[Term], keeps_specs: bool) -> None:
        self._runs, self._views, self._budget = runs, Views(keeps_specs), Budget()
        inputs = [term for run in runs for term in run.inputs]
        ends = [*inputs, *outputs, *(bound for run in runs for bound in run.bounds)] if runs else []
        for term in _in_order(ends):
            self._views.add(term)
        self._reaching = set(map(_run_of, _in_order(outputs if runs else ())))
        self._feeding = set(_in_order(inputs))
        self._lower = set(map(_run_of, self._feeding))
        self._sources: dict[Term, frozenset[Run]] = {}  # of each term that the model's inputs reach, in order
        used = [*outputs, *inputs]
        for term in _in_order(ends):
            below = [self._sources[arg] for arg in term.args if arg in self._sources]
            if run := _run_of(term):
                self._sources[term] = frozenset([run])
            elif term.op in ("input", "state") or (below and term.op != "shape"):
                nearest = frozenset[Run]().union(*below)
                self._sources[term] = nearest if len(nearest) <= _NEAREST else max(below, key=len)
                used += () if term in self._views.rearranging else term.args
        self._places = {term: place for place, term in enumerate(self._sources)}
        self._uses = collections.defaultdict[Run, list[View]](list)
        for view in (self._views[term] for term in dict.fromkeys(used)):
            for run in view.runs if "C" not in "".join(view.names) else ():
                self._uses[run].append(view)
        self._units: dict[Run, Unit] = {run: (run,) for run in runs}
        self._found = {
            unit: [self._turned(run, each) for each in run.layers] for run, unit in self._units.items()
        }
        self._merges: dict[Unit, str] = {}
        for run in runs:
            self._join(run)
        self._shown: set[Term] = set()  # the rearrangements that do more than restore a layout
        self._show(term for term in used if not self._is_whole(self._views[term]))
        self._show(run.x for run in runs if run.x and not self._takes_it_as_it_is(run))

    def layers(self) -> list[Found]:
        units = list(dict.fromkeys(self._units.values()))
        tops, count, layers = dict[Run, range](), 0, list[Found]()
        for unit in units:
            start, count = count, count + len(self._found[unit])
            tops |= dict.fromkeys(unit, range(start if unit[0].directions == 2 else count - 1, count))
        after = collections.defaultdict[Run, list[Term]](list)
        for term, runs in self._sources.items():
            for run in runs if term not in self._feeding and self._is_listed(term) else ():
                after[self._units[run][0]].append(term)
        for unit in units:
            run, start = unit[0], len(layers)
            below = self._sources.get(run.x, frozenset()) if run.x else frozenset[Run]()
            sources = tuple(sorted({index for each in below for index in tops[each]}))
            axes = layers[sources[0]].wiring.axes if sources and sources[0] < start else self._axes(run)
            shared = {"mask": self._mask(run), "state": self._state(unit), "axes": axes}
            doubts = [_DEAD_END] * (run not in self._reaching)
            doubts += [_CUT_SHORT] * any(map(self._may_stop_early, unit))
            way_in = {"sources": sources, "before": (*self._before(run), *doubts)}
            for index, layer in enumerate(self._found[unit], start):
                layer = layer.rewired(**shared, **way_in)
                layers.append(self._with_way_out(layer, unit, after[run]) if index in tops[run] else layer)
                way_in = way_in if run.directions == 2 else {"sources": (index,)}
        return layers

    def _may_stop_early(self, run: Run) -> bool:
        steps = self._views.factors(run)["T"].size
        return any(bound in self._sources or self._views.is_short(bound, steps) for bound in run.bounds)

    def _turned(self, run: Run, layer: Found) -> Found:
        self._views.factors(run)
        if run not in self._views.flipped:
            return layer
        mask, x = self._mask(run), self._views.x_of(run)
        if run.directions == 2 or (mask and mask.is_lengths and x and not x.lengths):
            why = _NOT_REVERSE.format("before both directions" if run.directions == 2 else "with its padding")
            return layer.adding(unsupported={"reverse": why})
        return layer.respecified(reverse=not layer.spec.reverse).adding(_FLIPPED)

    def _join(self, run: Run) -> None:
        """Where the graph uses two directions only as merged in one way, that is the layer's merge."""

        def ways(run: Run) -> set[tuple[Unit, str]]:
            views = self._uses[run]
            merged = [v for v in views if len(v.runs) == 2 or v.merge != "concat"]
            return {(v.runs, v.merge) for v in merged + [v for v in views if not self._is_state(v)]}

        if len(own := ways(run)) != 1:
            return
        ((unit, merge),) = own
        if len(unit) == 1 and merge != "concat":
            self._found[unit], self._merges[unit] = [self._found[unit][0].respecified(merge=merge)], merge
        elif len(unit) == 2 and run is unit[0] and ways(unit[1]) == own:
            sides = [each.layers[0].respecified(reverse=each is not run) for each in unit]
            if len(joined := join_directions(run.name, sides[0], sides[1], merge)) == 1:
                self._units |= dict.fromkeys(unit, unit)
                self._found[unit], self._merges[unit] = joined, merge

    def _is_state(self, view: View) -> bool:
        return any(factor.name == "T" for factor in view.picks)

    def _is_whole(self, view: View) -> bool:
        """Whether this is all of a value, or of a layer's y or final h, but for the order of its axes."""
        if not view.runs:
            return not view.picks
        merge = self._merges.get(view.runs, "concat")
        is_merged_so = view.runs == self._units[view.runs[0]] and view.merge == merge
        is_apart = all(name in ("", "T", "B", "D", "H", "DH") for name in view.names)
        is_unflipped = all(factor.name == "T" for factor in view.flipped)
        return is_merged_so and is_apart and is_unflipped and (not view.picks or self._views.is_final(view))

    def _takes_it_as_it_is(self, run: Run) -> bool:
        """Whether the run's x is time, batch and features of one value."""
        x = self._views.x_of(run)
        if x is None or x.picks or not x.flipped <= set(x.axes[0]) or not self._is_whole(x):
            return False
        if x.runs:
            return all(name in own for name, own in zip(x.names, _AS_X, strict=True))
        return all(len(name) <= 1 for name in x.names)

    def _show(self, terms: Iterable[Term]) -> None:
        pending = list(terms)
        while pending:
            term = pending.pop()
            if term in self._views.rearranging and not _run_of(term) and term not in self._shown:
                self._shown.add(term)
                pending += term.args

    def _is_listed(self, term: Term) -> bool:
        is_nothing = term in self._views.rearranging and term not in self._shown
        return term.label is not None and term.op not in ("input", "state") and not is_nothing

    def _labels(self, terms: Iterable[Term]) -> tuple[Other, ...]:
        ordered = sorted(terms, key=self._places.__getitem__)
        return tuple(dict.fromkeys(term.label for term in ordered if term.label))

    def _before(self, run: Run) -> tuple[Other, ...]:
        """A flip counts only behind an operator through which `reverse` cannot stand for it."""
        x = self._views.x_of(run)
        if x and self._takes_it_as_it_is(run) and (isinstance(x.origin, tuple) or x.origin.op == "input"):
            return ()
        listed, seen = list[Term](), set[Term]()
        pending = collections.deque([(run.x, False)] if run.x else [])
        while pending and len(listed) < _NEAREST:
            term, is_behind = pending.popleft()
            self._budget.spend()
            if term in self._sources and term not in seen:
                seen.add(term)
                listed += [term] if self._is_listed(term) or (is_behind and term.op == "flip") else []
                is_behind |= term in self._views.barriers
                pending += () if _run_of(term) else ((arg, is_behind) for arg in term.args)
        return self._labels(listed) or (_UNFOLLOWED,)

    def _with_way_out(self, layer: Found, unit: Unit, after: Iterable[Term]) -> Found:
        views = [view for run in unit for view in self._uses[run]]
        ys = [view for view in views if not self._is_state(view)]
        finals = [view for view in views if self._is_whole(view) and self._is_state(view)]
        steps, state = self._views.factors(unit[0])["T"], layer.wiring.state
        # For a model that is called step by step, the final h is all of y.
        is_sequence = steps.size > 1 and not (state and state.is_input and steps.is_open)
        last_only = (
            is_sequence and bool(finals) and all(self._is_state(v) and self._views.is_final(v) for v in views)
        )
        flips_y = unit[0] not in self._lower and bool(ys) and all(view.flipped for view in ys)
        return layer.rewired(after=self._labels(after), last_only=last_only, flips_y=flips_y)

    def _axes(self, run: Run) -> str:
        """Those of the model's input, or else whether batch comes first where the front end ends."""
        x = self._views.x_of(run)
        if x is None or isinstance(x.origin, tuple) or not self._takes_it_as_it_is(run):
            return ""
        time, batch, features = ("".join(factor.name for factor in axis) for axis in x.axes)
        if x.origin.op == "input" and len(self._views[x.origin].axes) == 3 and (time or batch):
            spare = (at for at in "012" if at not in (time, batch, features))  # a reshape drops a size of 1
            letters = {time or next(spare): "T", batch or next(spare): "B", features or next(spare): "I"}
            return "".join(letters.get(at, "") for at in "012")
        if not time.isdigit() or "" < features < time:
            return ""
        return "BTI" if (batch or "0") < time else "TBI" if batch else ""

    def _mask(self, run: Run) -> Mask | None:
        x = self._views.x_of(run)
        term, mask = run.mask or (x and x.lengths, Mask("", is_lengths=True))
        if not term or (mask.is_lengths and self._views.is_whole(term, self._views.factors(run)["T"].size)):
            return None
        return mask._replace(origin=_origin(term))

    def _state(self, unit: Unit) -> State | None:
        pending, seen, given = [term for run in unit for term in run.starts], set[Term](), None
        while pending:
            self._budget.spend()
            if (root := pending.pop().behind(*_MOVING)) in seen:
                continue
            seen.add(root)
            if root.op in ("concat", "either"):
                pending += root.args
            elif root.op == "input":
                given = given or State(_origin(root), is_input=True)
            elif root.number() != 0:
                return State(_origin(root))
        return given


def _origin(term: Term) -> str:
    root = term.behind(*_MOVING)
    if run := _run_of(root):
        return f"the layer {run.name!r}"
    return str(root.label or term.label or "a value that the graph computes")
