"""The names that a function reads, but for those that only serve a count, a history or a message."""

import dis
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import TypeAlias

from cuprnn._cache import cached

Run: TypeAlias = list[dis.Instruction]

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_VARIABLES = ("LOAD_GLOBAL", "LOAD_DEREF")
_FILLERS = ("EXTENDED_ARG", "RESUME", "NOP", "NOT_TAKEN", "COPY_FREE_VARS", "MAKE_CELL", "PRECALL")
_ENDS = ("STORE_", "POP_", "RETURN_", "JUMP_", "FOR_ITER")
_MESSAGES = ("print", "debug", "info", "warning")


@cached()
def names_read(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those of attributes and keys, and those of variables."""
    read = list(_instructions_that_count(code))
    attributes = [each.argval for each in read if each.opname in _ATTRIBUTES]
    for constant in (each.argval for each in read if each.opname == "LOAD_CONST"):
        attributes += constant if isinstance(constant, tuple) else [constant]
    variables = [each.argval for each in read if each.opname in _VARIABLES]
    # With a seed it asks the system for one too, so only the call tells the two apart.
    calls = itertools.pairwise(each for each in read if each.opname != "PUSH_NULL")
    attributes += ["RandomState()" for a, b in calls if a.argval == "RandomState" and b.opname == "CALL"]
    for inner in filter(inspect.iscode, code.co_consts):
        attributes += names_read(inner)[0]
        variables += names_read(inner)[1]
    return tuple(dict.fromkeys(a for a in attributes if isinstance(a, str))), tuple(dict.fromkeys(variables))


def _instructions_that_count(code: types.CodeType) -> Iterator[dis.Instruction]:
    runs: list[Run] = [[]]  # each is a statement, or a part of one up to a branch
    for each in dis.get_instructions(code):
        runs[-1].append(each)
        if each.opname.startswith(_ENDS):
            runs.append([])
    runs = [run for run in runs if run]
    for index, run in enumerate(runs):
        if _is_message(run) or _only_decides_a_report(run, runs[index + 1 :]):
            continue
        written = set(map(_name_of, _written(run)))
        yield from (each for each in _essential(run) if _name_of(each) not in written)


def _name_of(instruction: dis.Instruction) -> tuple[bool, str]:
    """A variable is not the attribute of that name."""
    return instruction.opname.endswith(("_GLOBAL", "_DEREF")), str(instruction.argval)


def _essential(run: Run) -> Run:
    return [each for each in run if each.opname not in _FILLERS]


def _is_statement(run: Run) -> bool:
    """Whether it leaves no value for what follows."""
    return not sum(dis.stack_effect(each.opcode, each.arg, jump=False) for each in run)


def _leading_names(run: Run) -> Run:
    """`self.log.append(a)` gives log and append. Local variables are left out."""
    first, *others = [each for each in _essential(run) if each.opname != "PUSH_NULL"]
    chain = [first, *itertools.takewhile(lambda each: each.opname in _ATTRIBUTES, others)]
    return [each for each in chain if each.opname in _ATTRIBUTES + _VARIABLES]


def _is_message(run: Run) -> bool:
    names = _leading_names(run) if run[-1].opname == "POP_TOP" else []
    return bool(names) and names[-1].argval in _MESSAGES and _is_statement(run)


def _history(run: Run) -> Run:
    """The names of what a statement appends to."""
    methods = {"append", "extend"} & {each.argval for each in run if each.opname in _ATTRIBUTES}
    if run[-1].opname != "POP_TOP" or not methods or not _is_statement(run):
        return []
    return [each for each in _leading_names(run) if each.argval not in methods]


def _written(run: Run) -> Run:
    """What a statement reads of these goes back into them, as in `self.calls += 1`."""
    last = run[-1]
    if last.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF") and _is_statement(run):
        return [last]
    if last.opname == "STORE_SUBSCR" and _is_statement(run) and run[-2].opname == "SWAP":
        return _leading_names(run)[-1:]
    return _history(run)


def _only_decides_a_report(test: Run, following: list[Run]) -> bool:
    """As in `if self.calls % 100 == 0: print(a)`."""
    if not test[-1].opname.startswith("POP_JUMP") or not _is_statement(test):
        return False
    body = list(itertools.takewhile(lambda run: run[0].offset < test[-1].argval, following))
    return bool(body) and all(_is_message(run) or _history(run) for run in body)
