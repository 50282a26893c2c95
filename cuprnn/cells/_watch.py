"""`Watch`: notices when a program changes what a cell's step read while it was traced."""

import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable

from cuprnn._compiler import graph
from cuprnn._compiler.step import Step
from cuprnn._compiler.tracer import record
from cuprnn._compiler.tracer.surroundings import is_frozen, sensors, survey, whole_sensor
from cuprnn._errors import Error
from cuprnn.cells._cell import Cell

_Sensors = dict[Hashable, tuple[str, Callable[[], bool]]]

_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_lock = threading.RLock()


class Watch:
    """It ends if a new model is made after a change, as in a sweep: the change was meant for that one."""

    def __init__(self, cell: Cell, hidden: int, steps: Iterable[Step]) -> None:
        self._cell, self._hidden, self._steps = cell, hidden, list(steps)
        nodes = graph.walk(node for each in self._steps for node in each.new_states)
        self._largest = max(math.prod(n for n in node.shape if not isinstance(n, str)) for node in nodes)
        self._look()
        with _lock:
            older = list(_watches)
            _watches.add(self)
        for each in older:
            theirs = each._sensors | each._whole
            if not all(theirs[key][1]() for key in theirs.keys() & self._sensors.keys()):
                each._sensors, each._whole = {}, {}
                if each.holds():
                    each._look_again()

    def check(self, whole: bool) -> None:
        """Raise if the cell has become another function. Only after a change does this trace it."""
        for path, is_unchanged in (self._whole if whole else self._sensors).values():
            if not is_unchanged():
                self._check_change(path)
                break

    def holds(self) -> bool | None:
        """Whether the cell still gives the same traces. `None` if it gives none."""
        try:
            return all(record(self._cell, each.inputs, self._hidden) == each for each in self._steps)
        except Exception:  # a changed cell may raise anything
            return None

    def _look(self) -> None:
        places = survey(self._cell)
        found = {key: (place.path, test) for place in places for key, test in sensors(place)}
        # An array that is larger than any of the step's values would take longer to compare than the call.
        self._whole: _Sensors = {
            id(place.value): (place.path, test)
            for place in places
            if (test := whole_sensor(place.value, self._largest))
        }
        # A new attribute may hide a default, or a function of the class.
        own = getattr(self._cell, "__dict__", None)
        if own is not None and not is_frozen(self._cell):
            count = len(own)
            found[id(own)] = "self", lambda: len(own) == count
        self._sensors: _Sensors = found

    def _look_again(self) -> None:
        """What a run of the step itself replaces is scratch. Two models would wake each other up with it."""
        self._look()
        self.holds()
        self._sensors, self._whole = (
            {key: (path, test) for key, (path, test) in each.items() if test()}
            for each in (self._sensors, self._whole)
        )

    def _check_change(self, path: str) -> None:
        holds = self.holds()
        # A variable that the step cannot use any more has been given another job.
        if holds or (holds is None and not path.startswith("self")):
            self._look_again()
            return
        raise Error(
            f"{type(self._cell).__name__}.step reads {path}, which has changed since `init`. "
            "Put the old value back, or give the weights the new function with "
            "cuprnn.Weights(dataclasses.replace(w.spec), w.flat). "
            "For a value that changes from call to call, declare it in the cell's `given`"
        )
