"""Layers whose steps a graph spells out one after another, or of which it holds one step."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cuprnn.convert._formats.graphs.cells import layer_of
from cuprnn.convert._formats.graphs.step import Step, bare, folded_start, steps
from cuprnn.convert._formats.graphs.terms import RESHAPES, Run, Term

_UNKNOWN = (
    "it is unrolled into plain operators, and its steps are not all alike, as with a mask or with an initial "
    "state that was folded into them; use the model that it was made from, or export that without unroll=True"
)
_ONE_STEP = "the graph holds one step, and its caller feeds the state back"
_TERMS_IN_A_STEP = 100


class _Link(NamedTuple):
    """A step that gives `new_h`, and the one before it."""

    step: Step
    new_h: Term
    before: "_Link | None"


def read_unrolled(terms: Iterable[Term], has_loops: bool) -> dict[str, str]:
    """Make the steps of each layer the results of a run. Returns why other steps are no layer."""
    links, continued = dict[Term, list[_Link]](), set[Term]()
    for term in terms:
        for step in () if term.varies else steps(term):
            before = next((link for link in links.get(step.h, ()) if step.follows(link.step)), None)
            links.setdefault(term, []).append(_Link(step, term, before))
            continued |= {step.h} if before else set()
    rows, skipped, taken = [], dict[str, str](), set[Term]()
    for term in (term for term in links if term not in continued):
        row = _row(links[term], taken, has_loops)
        if row:
            rows.append(row)
        elif row is None and not skipped:
            skipped[_name(term)] = _UNKNOWN
    for row in rows:  # only now, since one layer's h is another's x
        _make_run(*row)
    return skipped


class _Row(NamedTuple):
    """`start` is the first step's x, if that step's zero state was folded away."""

    links: Sequence[_Link]
    start: Term | None


def _row(readings: Sequence[_Link], taken: set[Term], has_loops: bool) -> "_Row | tuple[()] | None":
    """The steps that end so. Empty if they are no cell at all, and `None` if they are not understood."""
    for link in sorted(readings, key=lambda link: link.before is None):
        links = [link]
        while (before := links[-1].before) and before.new_h not in taken:
            links.append(before)
            taken.add(before.new_h)
        first = links[-1].step
        if start := folded_start(first):
            return _Row(links[::-1], start)
        if link.before:
            return None if _is_within_a_layer(first) else _Row(links[::-1], None)
    gated = [link for link in readings if link.step.fields["cell"] != "rnn_tanh"]  # else it is a dense layer
    if not gated or has_loops:  # before a loop, Keras runs one step only to learn its shapes
        return ()
    fed = [link for link in gated if all(_given(state) for state in link.step.states.values())]
    if len({link.step.h for link in fed}) > 1:  # x is fed too, and as wide as h
        fed = [link for link in fed if link.step.c and _given(link.step.c) is _given(link.step.h)]
    return _Row(fed[:1], None) if len({link.step.h for link in fed}) == 1 else None


def _given(state: Term) -> Term | None:
    """The graph's input or the constant of which this state is a part."""
    whole = state.behind(*RESHAPES, "slice", "gather", "transpose", "repeat")
    return whole if whole.op in ("input", "constant") else None


def _is_within_a_layer(step: Step) -> bool:
    """Whether the step's h comes from the same weights, in a way that was not recognised as a step."""
    pending = collections.deque([step.h])
    for _ in range(_TERMS_IN_A_STEP):
        if not pending:
            break
        if (term := pending.popleft()).op == "matmul" and term.args[1].constant in step.constants:
            return True
        pending += itertools.islice(term.args, 3)
    return False


def _name(term: Term) -> str:
    return term.label.name if term.label else "cell"


def _make_run(links: Sequence[_Link], start: Term | None) -> None:
    first, last = links[0].step, links[-1]
    rows = [(start, first.h, first.c)] if start else []
    rows += [(link.step.x, link.new_h, link.step.new_c) for link in links]
    run = Run(_name(last.new_h), x=Term("steps", *(x for x, _, _ in rows)))
    run.layers = [layer_of(run, first, {} if start else first.states, [_ONE_STEP] * (len(rows) == 1))]
    for constant in (constant for link in links for constant in link.step.constants):
        constant.claim()
    for index, (x, *states) in enumerate(rows):
        for letter, state in zip("HC", states, strict=True):
            if state:
                bare(state).become("step", x, detail=(run, index, letter))
                bare(state).label = None
