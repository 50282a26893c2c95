"""`check_unchanged` in a form that Dynamo can trace, so that a change to a cell fails the graph's guards."""

import weakref
from typing import Any

import torch

from cuprnn._compiler.tracer.surroundings import survey
from cuprnn._errors import Error
from cuprnn.spec import Spec, check_unchanged

_specs: "weakref.WeakValueDictionary[str, Spec]" = weakref.WeakValueDictionary()


class CellAttributes:
    """The numbers and strings that an own cell's step reads through `self`."""

    def __init__(self, spec: Spec) -> None:
        self._cell, self._key = spec.cell, str(id(spec))  # Dynamo would make an integer symbolic
        _specs[self._key] = spec
        self._values = [
            (names[1:], place.value)
            for place in (survey(spec.cell) if spec._watch else ())
            if (names := place.path.split("."))[0] == "self"
            and place.fetch
            and type(place.value) in (bool, int, float, str, type(None))
            and all(map(str.isidentifier, names))
        ]

    def check(self) -> None:
        """Only a change reads the key, so modules with equal cells share their graphs."""
        for names, value in self._values:
            found: Any = self._cell
            for name in names:
                found = getattr(found, name, None)
            if found != value and (message := _refusal(self._key)):
                raise Error(message)


@torch.compiler.assume_constant_result
def _refusal(key: str) -> str:
    """Empty where the change was meant for a newer model, or leaves the function as it was."""
    try:
        check_unchanged(_specs[key])
    except Error as error:
        return str(error)
    return ""
