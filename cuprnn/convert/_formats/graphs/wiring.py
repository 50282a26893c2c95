"""The operators around a layer that change what it means: flips of time, and the merge of two directions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from cuprnn.convert._combine import amended, join_directions, respecified
from cuprnn.convert._formats.graphs.terms import ACTIVATIONS, RESHAPES, Term
from cuprnn.convert._found import Found

_MERGES = {"concat": "concat", "add": "sum", "mul": "mul"}
_REARRANGING = ("flip", "transpose", "squeeze", "unsqueeze")
_STEP_BY_STEP = ("add", "sub", "mul", "div", "min", "max", "each", *ACTIVATIONS)
_FLIPPED = "the graph flips time before it, which reverse stands for; cuprnn keeps y aligned with x"
_BOTH_FLIPPED = {"reverse": "the graph flips time before this bidirectional layer, so flip x yourself"}


@dataclass(eq=False)
class Run:
    """An operator or a loop that runs layers over `x`, whose `axis` is time."""

    name: str
    layers: list[Found] = field(default_factory=list)
    x: Term | None = None
    axis: int = 0
    direction_axes: Sequence[int] = ()
    """For each output, the axis that holds both directions, if they have one."""
    states: Sequence[int] = ()
    """The outputs that are a last state, not a sequence."""
    root: tuple[Term, int] | None = None
    """The term that x only rearranges, and its axis of time."""
    is_flipped: bool = False


def wired(runs: Sequence[Run], terms: Iterable[Term]) -> list[Found]:
    """The layers as they act on the graph's own input. `terms` are in the order of the graph."""
    for run in runs:
        if run.x is not None:
            _trace_time(run, run.x)
    layers = {run: [_flipped(layer) if run.is_flipped else layer for layer in run.layers] for run in runs}
    for (first, second), merge in _merges(terms).items():
        if first is second:
            layers[first] = [respecified(layer, merge=merge) for layer in layers[first]]
        elif len(layers[first]) == len(layers[second]) == 1:
            sides = [respecified(run.layers[0], reverse=run is second) for run in (first, second)]
            if len(joined := join_directions(first.name, sides[0], sides[1], merge)) == 1:
                layers[first], layers[second] = joined, []
    return [layer for own in layers.values() for layer in own]


def _flipped(layer: Found) -> Found:
    if layer.info.spec.bidirectional:
        return amended(layer, assumed={**layer.info.assumed, **_BOTH_FLIPPED})
    layer = respecified(layer, reverse=not layer.info.spec.reverse)
    return amended(layer, notes=(*layer.info.notes, _FLIPPED))


def _trace_time(run: Run, term: Term) -> None:
    """Follow the time axis back through whatever treats all steps alike, counting the flips."""
    axis, rank = run.axis % 3, 3
    while True:
        moving = [arg for arg in term.args if not arg.constant]
        if run.root is None and term.op not in _REARRANGING:
            run.root = term, axis
        match term:
            case Term("flip", _, flipped) if flipped % rank == axis:
                run.is_flipped ^= True
            case Term("transpose", _, order) if order and len(order) == rank:
                axis = order[axis] % rank
            case Term("squeeze", _, axes) if axes:
                rank += len(axes)
                axis = [at for at in range(rank) if at not in {a % rank for a in axes}][axis]
            case Term("unsqueeze", _, axes) if axis not in (added := {a % rank for a in axes}):
                axis, rank = axis - sum(at < axis for at in added), rank - len(added)
            case Term("output", _, (below, index)) if below.axis == axis and index not in below.states:
                run.is_flipped ^= below.is_flipped
                return
            case Term("matmul", (operand, _)) if moving == [operand] and axis < rank - 1:
                pass
            case Term("concat", _, joined) if joined % rank != axis:
                pass
            case Term(op) if op not in _STEP_BY_STEP:
                return
        if not moving:
            return
        term = moving[0]


def _merges(terms: Iterable[Term]) -> dict[tuple[Run, Run], str]:
    """The forward and the backward run of each pair that the graph joins. They may be one run."""
    merges, sums = {}, dict[Term, tuple[Run, Run]]()
    for term in terms:
        for a, b in term.operands(term.op) if term.op in _MERGES else ():
            if (pair := _pair(a, b, term.detail)) and (term.op != "concat" or a is term.args[0]):
                merges[pair] = _MERGES[term.op]
                sums |= {term: pair} if term.op == "add" else {}
        halved = [a for a, b in term.operands("mul") if a.behind("transpose") in sums and b.number() == 0.5]
        if term.op == "div" and term.args[0].behind("transpose") in sums and term.args[1].number() == 2:
            halved.append(term.args[0])
        merges |= {sums[total.behind("transpose")]: "mean" for total in halved}
    return merges


def _pair(a: Term, b: Term, concat_axis: int | None) -> tuple[Run, Run] | None:
    first, second = _side(a), _side(b)
    if first is None or second is None or concat_axis == 0:
        return None
    (forward, index), (backward, other) = first, second
    if forward is backward:
        is_whole = len(forward.layers) == 1 and forward.layers[0].info.spec.bidirectional
        return (forward, forward) if is_whole and (index, other) == (0, 1) else None
    specs = [layer.info.spec for run in (forward, backward) for layer in run.layers]
    is_pair = (
        forward.root and forward.root == backward.root and backward.is_flipped and not forward.is_flipped
    )
    return (forward, backward) if is_pair and not any(s.reverse or s.bidirectional for s in specs) else None


def _side(term: Term) -> tuple[Run, int | None] | None:
    """The run whose y this is, aligned in time, or whose last step; and which direction, if it has both."""
    flips, cuts, last = 0, 0, None
    while term.op in (*RESHAPES, "transpose", "flip", "slice", "gather"):
        flips, cuts = flips + (term.op == "flip"), cuts + (term.op in ("slice", "gather"))
        last, term = term, term.args[0]
    if term.op != "output":
        return None
    run, index = term.detail
    if last and last.op == "slice" and [last.detail[0]] == list(run.direction_axes[index : index + 1]):
        return run, next(iter(range(2)[last.detail[1](2)]), None)
    return (run, None) if cuts or index in run.states or flips % 2 == run.is_flipped else None
