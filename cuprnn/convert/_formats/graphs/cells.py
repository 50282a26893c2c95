"""Layers made of plain operators: a loop that runs cells over a sequence, or one step that is called anew."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cuprnn.convert._assemble import assemble
from cuprnn.convert._combine import join_stack
from cuprnn.convert._formats.graphs.step import Step, bare, steps
from cuprnn.convert._formats.graphs.terms import ACTIVATIONS, RESHAPES, Term
from cuprnn.convert._formats.graphs.wiring import Run
from cuprnn.convert._found import Found, LayerInfo
from cuprnn.spec import Spec

UNKNOWN_LOOP = (
    "it is a loop of plain nodes that looks like a cell, but is no LSTM, GRU or plain RNN that a Spec "
    "covers; use the model that was exported"
)
UNROLLED = (
    "it is unrolled into plain operators, step by step; load the Keras or PyTorch model that it was made "
    "from, or export that again without unroll=True"
)
QUANTISED_WEIGHTS = {
    "cell": "its weights are dequantised here, but the runtime also rounds what it multiplies them by, so "
    "outputs differ by that rounding"
}
_MASKED = "the loop skips the steps that its mask hides, as mask does"
_ONE_STEP = "the graph holds one step, and its caller feeds the state back"
_MAX_STATES = 200


class Carried(NamedTuple):
    """A loop's state: its first value, what a step makes of it, and which output gives its last."""

    first: Term
    next: Term
    output: int


def read_loop(run: Run, carried: Mapping[Term, Carried], counters: Iterable[Term] = ()) -> None:
    """Give `run` the layers of a loop, unless a cell in it is not understood."""
    if len(carried) > _MAX_STATES:
        return
    counters = {*counters, *(state for state, values in carried.items() if _counts(state, values))}
    unmasked = {state: _unmasked(state, values.next, counters) for state, values in carried.items()}
    cells = {}
    for state, new in unmasked.items():
        for step in steps(new):
            if step.h is state and (step.c is None or unmasked.get(step.c) is step.new_c):
                cells[step.x] = step
    inputs = [x for x in cells if _is_picked(x, counters)]
    stack = [cells.pop(inputs[0])] if len(inputs) == 1 else []
    while stack and unmasked[stack[-1].h] in cells:
        stack.append(cells.pop(unmasked[stack[-1].h]))
    if not stack or cells or _multiplied(carried) - {step.h for step in stack}:
        return
    notes = (_MASKED,) * (unmasked[stack[0].h] is not bare(carried[stack[0].h].next))
    starts = [{k: carried[s].first for k, s in (("h", step.h), ("c", step.c)) if s} for step in stack]
    run.layers = join_stack(
        run.name, [_layer(run.name, *pair, notes) for pair in zip(stack, starts, strict=True)]
    )
    run.x, run.axis = inputs[0].args[0], inputs[0].detail
    run.states = [carried[state].output for step in stack for state in (step.h, step.c) if state]


def looks_like_a_cell(carried: Mapping[Term, Carried]) -> bool:
    """Whether a loop has an activation, and multiplies a value that it carries by a matrix."""
    terms = _varying(carried)
    has_activation = any(term.op in (*ACTIVATIONS, "max", "each", "other") for term in terms)
    operands = [term.args[0] for term in terms if term.op == "matmul"]
    return has_activation and any(
        operand.behind(*RESHAPES).op != "gather" and operand.varies for operand in operands
    )


def read_steps(named: Mapping[Term, str]) -> tuple[list[Found], dict[str, str]]:
    """The cells that a graph runs once on a state that it is fed, or else the one that it unrolls."""
    layers = []
    for term, name in named.items():
        found = list(steps(term, gated_only=True))  # one step of a plain RNN is just a dense layer
        fed = [step for step in found if _feed(step.h) and (step.c is None or _feed(step.c))]
        if len({step.h for step in fed}) > 1:  # x is fed too, and as wide as h
            fed = [step for step in fed if step.c and _feed(step.c) is _feed(step.h)]
        if len({step.h for step in fed}) == 1:
            layers.append(_layer(name, fed[0], {}, (_ONE_STEP,)))
        elif found:
            return [], {name: UNROLLED}
    return layers, {}


def _feed(term: Term) -> Term | None:
    """The graph's input of which this term is a part."""
    whole = term.behind(*RESHAPES, "slice", "gather", "transpose")
    return whole if whole.op == "input" else None


def _counts(state: Term, values: Carried) -> bool:
    return (
        any(a is state and b.number() == 1 for a, b in values.next.operands("add"))
        and values.first.number() == 0
    )


def _is_picked(term: Term, counters: set[Term]) -> bool:
    """Whether this is the current step of a sequence from outside the loop."""
    return (
        term.op == "gather" and not term.args[0].varies and term.args[1].behind(*RESHAPES, "cast") in counters
    )


def _unmasked(state: Term, new: Term, counters: set[Term]) -> Term:
    """What becomes of a state at a step that no mask hides. A choice may be written as two products."""
    new = bare(new)
    choices = [new.args] if new.op == "select" else []
    for taken, kept in new.operands("add"):
        for mask, value in taken.operands("mul"):
            choices += [
                (mask, value, old)
                for no, old in kept.operands("mul")
                if no.op == "not" and no.args[0] is mask
            ]
    for mask, value, old in choices:
        if bare(old) is state and _is_picked(mask.behind(*RESHAPES, "repeat", "cast"), counters):
            return bare(value)
    return new


def _varying(carried: Mapping[Term, Carried]) -> set[Term]:
    """The terms on the way from one step's state to the next's."""
    seen, pending = set(), [values.next for values in carried.values()]
    while pending:
        if (term := pending.pop()).varies and term not in seen:
            seen.add(term)
            pending += term.args
    return seen


def _multiplied(carried: Mapping[Term, Carried]) -> set[Term]:
    return {bare(term.args[0]) for term in _varying(carried) if term.op == "matmul"} & carried.keys()


def _layer(name: str, step: Step, starts: Mapping[str, Term], notes: Sequence[str]) -> Found:
    size, states, fed = step.fields["hidden_size"], {}, []
    for letter, start in starts.items():
        source = start if start.constant else start.behind(*RESHAPES, "repeat")
        values = source.value() if source.constant else np.empty(0)
        rows = np.full((1, size), values.item()) if values.size == 1 else values
        rows = rows.reshape(-1, size) if rows.shape[-1:] == (size,) else np.empty(0)
        is_known = rows.size and (rows == rows[0]).all()
        states[f"{letter}0"] = rows[0] if is_known else np.zeros(size)
        fed += [] if is_known else [letter]
        if is_known and source.constant:
            source.constant.claim()
    if fed:
        notes = (
            *notes,
            f"the graph feeds the loop its initial {' and '.join(fed)}; pass a state unless that is zero",
        )
    states = states if any(state.any() for state in states.values()) else {}
    for constant in step.constants:
        constant.claim()
    spec = Spec(**step.fields, learned_state=bool(states))
    assumed = QUANTISED_WEIGHTS if any(constant.is_quantised for constant in step.constants) else {}
    info = LayerInfo(name, spec, step.dtype, assumed=assumed, notes=tuple(notes))
    return Found(info, lambda: assemble(spec, [step.part | states], step.dtype))
