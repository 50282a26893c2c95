"""`check_unchanged` among a graph's guards, so that a compiled call notices a change to an own cell.

Dynamo does not trace a Python module's `__getattr__`: it calls it, and again before each run of the graph.
"""

import types
import weakref

from cuprnn._errors import Error
from cuprnn.spec import Spec, check_unchanged


class CellWatch:
    """Modules with equal cells share their graphs, so those ask about all of them until one has changed."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self._equals, self._own = spec, f"equal_to_{abs(hash(spec))}", f"only_{id(self)}"
        self._groups = [_groups.setdefault(name, _Group()) for name in (self._equals, self._own)]
        for group in self._groups:
            group[id(self)] = self

    def check(self) -> None:
        """For Dynamo to trace."""
        if getattr(_refusals, self._equals) and (message := getattr(_refusals, self._own)):
            raise Error(message)


def _refusal(name: str) -> str:
    """For the first of that group's cells that has become another function; or empty."""
    if name.startswith("_"):
        raise AttributeError(name)
    try:
        for reference in _groups[name].valuerefs() if name in _groups else ():
            if watch := reference():
                check_unchanged(watch.spec)
    except Error as error:
        return str(error)
    return ""


_Group = weakref.WeakValueDictionary[int, CellWatch]
_groups = weakref.WeakValueDictionary[str, _Group]()
_refusals = types.ModuleType("refusals")
vars(_refusals)["__getattr__"] = _refusal
