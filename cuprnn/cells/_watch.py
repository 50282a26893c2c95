"""`Watch`: notices when a program changes what a cell's step read while it was traced."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable

from cuprnn._compiler.step import Step
from cuprnn._compiler.tracer import record
from cuprnn._compiler.tracer.surroundings import is_frozen, sensors, survey
from cuprnn._errors import Error
from cuprnn.cells._cell import Cell

_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_lock = threading.RLock()


class Watch:
    """It ends if a new model is made after a change, as in a sweep: the change was meant for that one."""

    def __init__(self, cell: Cell, hidden: int, steps: Iterable[Step]) -> None:
        self._cell, self._hidden, self._steps = cell, hidden, list(steps)
        self._look()
        with _lock:
            older = list(_watches)
            _watches.add(self)
        for each in older:
            shared = each._sensors.keys() & self._sensors.keys()
            if not all(each._sensors.get(key, self._sensors[key])[1]() for key in shared):
                each._sensors = {}
                if each.holds():
                    each._look_again()

    def check(self) -> None:
        """Raise if the cell has become another function. Only after a change does this trace it."""
        for path, is_unchanged in self._sensors.values():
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
        found = {key: (place.path, test) for place in survey(self._cell) for key, test in sensors(place)}
        # A new attribute may hide a default, or a function of the class.
        own = getattr(self._cell, "__dict__", None)
        if own is not None and not is_frozen(self._cell):
            count = len(own)
            found[id(own)] = "self", lambda: len(own) == count
        self._sensors: dict[Hashable, tuple[str, Callable[[], bool]]] = found

    def _look_again(self) -> None:
        """What a run of the step itself replaces is scratch. Two models would wake each other up with it."""
        self._look()
        self.holds()
        self._sensors = {key: (path, test) for key, (path, test) in self._sensors.items() if test()}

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
            "A value that changes during a run is a scalar parameter under stop_gradient"
        )
