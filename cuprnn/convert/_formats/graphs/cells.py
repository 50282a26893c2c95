"""Layers made of plain operators in a loop that runs cells over a sequence."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cuprnn.convert._assemble import assemble
from cuprnn.convert._combine import join_stack
from cuprnn.convert._formats.graphs.step import Step, bare, steps
from cuprnn.convert._formats.graphs.terms import ACTIVATIONS, RESHAPES, Run, Term
from cuprnn.convert._formats.quantisation import ROUNDS_INPUTS
from cuprnn.convert._found import Found
from cuprnn.convert._wiring import Mask
from cuprnn.spec import Spec

UNKNOWN_LOOP = (
    "it is a loop of plain nodes that looks like a cell, but is no LSTM, GRU or plain RNN that a Spec "
    "covers; use the model that was exported"
)
_MASKED = "the loop skips the steps that its mask hides, as mask does"
_MAX_STATES = 200


class Carried(NamedTuple):
    """A loop's state: its first value, what a step makes of it, and which output gives its last."""

    first: Term
    next: Term
    output: int


class _Choice(NamedTuple):
    mask: Term
    new: Term
    old: Term


def read_loop(
    run: Run,
    carried: Mapping[Term, Carried],
    counters: Iterable[Term] = (),
    scanned: Mapping[int, Term] | None = None,
) -> None:
    """Give `run` the layers of a loop, unless a cell in it is not understood.

    The loop stacks each step's values of `scanned`, as the outputs of those indices.
    """
    if len(carried) > _MAX_STATES:
        return
    counters = {*counters, *(state for state, values in carried.items() if _counts(state, values))}
    choices = {state: _choice(values.next, counters) for state, values in carried.items()}
    masked = {state: choice for state, choice in choices.items() if choice and choice.old is state}
    unmasked = {s: masked[s].new if s in masked else bare(values.next) for s, values in carried.items()}
    cells = {}
    for state, new in unmasked.items():
        for step in steps(new):
            if step.h is state and (step.c is None or unmasked.get(step.c) is step.new_c):
                cells[bare(step.x)] = step
    inputs = [x for x in cells if _is_picked(x, counters)]
    stack = [cells.pop(inputs[0])] if len(inputs) == 1 else []
    while stack and unmasked[stack[-1].h] in cells:
        stack.append(cells.pop(unmasked[stack[-1].h]))
    if not stack or cells or _multiplied(carried) - {step.h for step in stack}:
        return
    states = [state for step in stack for state in step.states.values()]
    masks = {masked[state].mask if state in masked else None for state in states}
    if len(masks) > 1:
        return
    mask, top = masks.pop(), stack[-1]
    starts = [{letter: carried[state].first for letter, state in step.states.items()} for step in stack]
    layers = [layer_of(run, *pair, [_MASKED] * bool(mask)) for pair in zip(stack, starts, strict=True)]
    run.layers, run.x, run.axis = join_stack(run.name, layers), inputs[0].args[0], inputs[0].detail
    run.layouts = layouts = {carried[state].output: f"B {k.upper()}" for k, state in top.states.items()}
    emitted = {values.output: values.next for state, values in carried.items() if state not in states}
    sequences = dict(scanned or {})
    sequences |= {n: new.args[1] for n, new in emitted.items() if _is_written_into(new, carried)}
    is_zeroed = False
    for index, term in (emitted | sequences).items():
        choice = _choice(term, counters)
        if (choice.new if choice else bare(term)) is unmasked[top.h] and (choice and choice.mask) is mask:
            layouts[index] = "T B H" if index in sequences else "D B H" if term.op in RESHAPES else "B H"
            is_zeroed |= bool(choice and choice.old.behind("repeat").number() == 0)
    run.mask = (mask, Mask("", skipped="zeros" if is_zeroed else "repeated")) if mask else None


def _is_written_into(new: Term, carried: Mapping[Term, Carried]) -> bool:
    """Whether a step puts its second argument in a sequence. A concatenation has the rest on both sides."""
    if new.op == "concat" and len(new.args) == 3:
        return all(rest.op == "other" and carried.keys() & rest.args for rest in new.args[::2])
    return new.op == "update"


def looks_like_a_cell(carried: Mapping[Term, Carried]) -> bool:
    """Whether a loop has an activation, and multiplies a value that it carries by a matrix."""
    terms = _varying(carried)
    has_activation = any(term.op in (*ACTIVATIONS, "max", "each", "other") for term in terms)
    operands = [term.args[0] for term in terms if term.op == "matmul"]
    return has_activation and any(
        operand.behind(*RESHAPES).op != "gather" and operand.varies for operand in operands
    )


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


def _choice(new: Term, counters: set[Term]) -> _Choice | None:
    """The term as a choice that a sequence from outside the loop makes. It may be written as two products."""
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
        if _is_picked(step := mask.behind(*RESHAPES, "repeat", "cast"), counters):
            return _Choice(step.args[0], bare(value), bare(old))
    return None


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


def layer_of(run: Run, step: Step, starts: Mapping[str, Term], notes: Sequence[str]) -> Found:
    """The cell as one of the run's layers. A start that is not constant is added to the run's."""
    size, states, fed = step.fields["hidden_size"], {}, []
    for letter, start in starts.items():
        source = start if start.constant else start.behind(*RESHAPES, "repeat")
        values = source.value() if source.constant else np.empty(0)
        rows = np.full((1, size), values.item()) if values.size == 1 else values
        rows = rows.reshape(-1, size) if rows.shape[-1:] == (size,) else np.empty(0)
        is_known = rows.size and (rows == rows[0]).all()
        states[f"{letter}0"] = rows[0] if is_known else np.zeros(size)
        fed += [] if is_known else [letter]
        run.starts = [*run.starts, *[start] * (not is_known)]
        if is_known and source.constant:
            source.constant.claim()
    notes = (*notes, *fed_state_notes("cell", fed))
    states = states if any(state.any() for state in states.values()) else {}
    for constant in step.constants:
        constant.claim()
    spec = Spec(**step.fields, learned_state=bool(states))
    notes = (*notes, *[ROUNDS_INPUTS] * any(constant.is_quantised for constant in step.constants))
    return Found(
        run.name, spec, step.dtype, lambda: assemble(spec, [step.part() | states], step.dtype), notes=notes
    )


def fed_state_notes(what: str, letters: Sequence[str]) -> list[str]:
    note = f"the graph feeds the {what} its initial {' and '.join(letters)}; pass a state unless that is zero"
    return [note] if letters else []
