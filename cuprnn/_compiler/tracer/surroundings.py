"""What a step reads beside its arguments: attributes, globals, closures, and what those hold.

A trace has their values as constants. So it is wrong if the step changes them, and stale if the program does.
They are found from the names in the step's code, and in that of the user's functions that it can reach.
"""

import collections
import contextlib
import functools
import inspect
import io
import itertools
import numbers
import operator
import os
import pickle
import random
import sys
import types
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cuprnn._compiler.step import Traceable
from cuprnn._compiler.tracer.bytecode import names_read
from cuprnn._compiler.tracer.traced import Traced

_MOST_PLACES = 2_000
_MOST_ITEMS = 64  # that are followed in one container
_SAMPLE = 4096  # more elements than this are not compared whole in every call
_CONTAINERS = (dict, list, tuple, set, collections.deque)
_MISSING = object()
# Methods that run though no code names them.
_IMPLIED = (
    *("step", "__call__", "__getitem__", "__getattr__", "__iter__", "__array__"),
    *(f"__{side}{name}__" for name in ("add", "mul", "matmul") for side in ("", "r")),
)


class Place(NamedTuple):
    """
    Attributes:
        path: As the user would write it, such as `self.tau`.
        key: The same wherever two cells read the same variable.
        fetch: Gives what is there now. It is `None` where nothing else can be put.
    """

    path: str
    value: Any
    key: Hashable = None
    fetch: Callable[[], object] | None = None


def survey(cell: Any) -> list[Place]:
    return _Survey(cell).places


def makes_generator(cell: Traceable) -> bool:
    """Whether its code names one of the usual ways to."""
    found = _Survey(cell)
    names = {*found.names, *(place.path for place in found.places)}
    return not names.isdisjoint(("default_rng", "RandomState()", "Generator", "SystemRandom"))


def contents(cell: Traceable) -> dict[str, object]:
    """A summary of each place's value, and of the libraries' own random generators."""
    found: dict[str, Any] = {}
    for place in survey(cell):
        found.setdefault(place.path, []).append(_summary(place.value))
    found["random's generator"] = random.getstate()
    if "numpy.random" in sys.modules:
        found["np.random's generator"] = pickle.dumps(np.random.get_state(legacy=False))
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
        with contextlib.suppress(Exception):  # some of PyTorch's modes have no real tensors
            found["torch's generator"] = torch.get_rng_state().numpy().tobytes()  # type: ignore[union-attr]
    return found


def sensors(place: Place) -> Iterator[tuple[Hashable, Callable[[], bool]]]:
    """Keys, each with a quick function that says whether that is still as it is now."""
    value, fetch = place.value, place.fetch
    if fetch and not isinstance(value, types.ModuleType):
        yield place.key, lambda: fetch() is value
    if isinstance(value, np.ndarray):
        sample = value.tobytes if value.size <= _SAMPLE else _sampler(value)
        seen = sample()
        yield id(value), lambda: sample() == seen
    elif isinstance(value, types.FunctionType) and _package_of(value) != "cuprnn":
        code = value.__code__  # IPython's autoreload replaces it
        yield id(value), lambda: value.__code__ is code
    elif value is os.environ:  # it makes a new string for each reader
        variables = dict(value)
        yield id(value), lambda: value == variables
    elif isinstance(value, _CONTAINERS) and not isinstance(value, tuple):
        items = value.values() if isinstance(value, dict) else value
        count, first = len(value), list(itertools.islice(items, _SAMPLE))
        yield id(value), lambda: len(value) == count and all(map(operator.is_, items, first))


def whole_sensor(value: object, most: int) -> Callable[[], bool] | None:
    """For an array of up to `most` elements, of which `sensors` takes a sample."""
    if not isinstance(value, np.ndarray) or value.dtype.hasobject or not _SAMPLE < value.size <= most:
        return None

    def memory() -> memoryview:
        return np.asarray(value).ravel("K").view(np.uint8).data

    seen = bytearray(memory())  # it is compared by memcmp
    return lambda: seen == memory()


def is_frozen(owner: object) -> bool:
    """Whether its attributes cannot be set. A plain subclass of a frozen dataclass can set its own."""
    return bool(getattr(vars(type(owner)).get("__dataclass_params__"), "frozen", False))


def _sampler(array: np.ndarray) -> Callable[[], bytes]:
    """The places are drawn, since a stride may meet a single column."""
    chosen = np.random.default_rng(0).integers(0, array.size, _SAMPLE // 16)
    array = np.asarray(array.T if array.flags.f_contiguous else array)
    if array.ndim == 2 and max(array.shape) <= _SAMPLE and array.dtype.kind in "fiub":
        # A unit is cut off by clearing its row or column, so each has an element that is not zero.
        is_set, (rows, columns) = array.astype(bool), array.shape
        in_rows = np.arange(rows) * columns + is_set.argmax(axis=1)
        chosen = np.concatenate([chosen, in_rows, is_set.argmax(axis=0) * columns + np.arange(columns)])
    chosen, flat = np.unique(chosen), array.ravel() if array.flags.c_contiguous else array.flat
    return lambda: flat[chosen].tobytes()


def _summary(value: object) -> object:
    """Equal for equal values. A stand-in has none, since a step may keep its own results for a while."""
    if isinstance(value, numbers.Number | np.generic | str | bytes | None):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.flat[:: 1 + (value.size >> 22)].tobytes())
    if isinstance(value, _CONTAINERS):
        # Stand-ins that fill a queue up are a delay line.
        return len(value), sum(isinstance(item, Traced) for item in itertools.islice(value, 1 << 20))
    if isinstance(value, random.SystemRandom) or (
        isinstance(value, Iterator) and not isinstance(value, io.IOBase)
    ):
        return object()  # it cannot be looked into, and is there to give something new
    if isinstance(value, random.Random):
        return value.getstate()
    if "numpy.random" in sys.modules and isinstance(value, np.random.Generator | np.random.RandomState):
        return pickle.dumps(value)
    return None


class _Survey:
    """A function brings names, and a name may bring further functions."""

    def __init__(self, cell: Traceable) -> None:
        self.places: list[Place] = []
        self.names: dict[str, None] = dict.fromkeys(_IMPLIED)
        self._followed: set[int] = set()
        self._owners: list[tuple[str, object, set[str]]] = []  # each with the names that were looked up in it
        self._class, self._package = type(cell), _package_of(cell.step)
        self._pending = collections.deque([Place("self", cell)])
        while self._pending and len(self.places) < _MOST_PLACES:
            self.places.append(self._pending.popleft())
            self._follow(self.places[-1])
            for owner in () if self._pending else self._owners:
                self._pending.extend(self._attributes(*owner))

    def _follow(self, place: Place) -> None:
        path, value = place.path, place.value
        if id(value) in self._followed or isinstance(
            value, Traced | np.ndarray | numbers.Number | str | None
        ):
            return
        self._followed.add(id(value))
        if isinstance(value, _CONTAINERS) and not isinstance(value, set):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            self._pending += [Place(f"{path}[{key!r}]", v) for key, v in itertools.islice(items, _MOST_ITEMS)]
        elif isinstance(value, types.FunctionType):
            if self._is_users(value):
                self._pending += self._variables(value)
                self._owners += [(path, value, set())] if vars(value) else ()
            self._pending += [Place(path, value.__wrapped__)] if hasattr(value, "__wrapped__") else ()
        elif isinstance(value, functools.partial):
            self._pending += [Place(f"{path}.{part}", getattr(value, part)) for part in _PARTS_OF_PARTIAL]
        elif isinstance(value, property | staticmethod | classmethod | types.MethodType):
            self._pending.append(
                Place(path, getattr(value, "fget", None) or getattr(value, "__func__", None))
            )
        elif not isinstance(value, types.ModuleType) or self._is_users(value):
            self._owners.append((path, value, set()))
            if isinstance(value, type) and not issubclass(self._class, value):  # the step may make one
                self._pending.append(Place(f"{path}.__init__", value.__init__))  # type: ignore[misc]
            elif type(value).__module__.startswith("scipy.sparse") and hasattr(value, "data"):
                self.names["data"] = None
        if inspect.isroutine(value) and hasattr(value, "__self__"):
            self._pending.append(Place(f"{path}.__self__", value.__self__))

    def _variables(self, function: types.FunctionType) -> Iterator[Place]:
        code, scope = function.__code__, function.__globals__
        attributes, variables = names_read(code)
        self.names |= dict.fromkeys(attributes)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name in variables:
            if name in cells:
                yield _place(name, id(cells[name]), functools.partial(_content_of, cells[name]))
            elif name in scope:
                yield _place(name, (id(scope), name), functools.partial(scope.get, name, _MISSING))
        if not {"environ", "getenv"}.isdisjoint([*attributes, *variables]):
            yield Place("os.environ", os.environ)
        yield Place(f"{function.__name__}.__defaults__", function.__defaults__)
        yield Place(f"{function.__name__}.__kwdefaults__", function.__kwdefaults__)

    def _attributes(self, path: str, owner: Any, done: set[str]) -> Iterator[Place]:
        kind = owner if isinstance(owner, type) else type(owner)
        holders = [*kind.__mro__] if kind is owner else [owner, *kind.__mro__]
        names = [name for name in self.names if name not in done]
        done.update(names)
        for name in names if isinstance(owner, Mapping) else ():
            with contextlib.suppress(Exception):  # it may stand for a file that is closed by now
                if name in owner:
                    yield _place(f"{path}[{name!r}]", (id(owner), name), functools.partial(owner.get, name))
        for holder, name in itertools.product(holders, names):
            value = getattr(holder, "__dict__", {}).get(name, _MISSING)
            if value is _MISSING or (holder is not owner and name in getattr(owner, "__dict__", ())):
                continue
            is_code = (
                holder is not owner and hasattr(value, "__get__") and not inspect.ismemberdescriptor(value)
            )
            if is_code:
                yield Place(f"{path}.{name}", value)
                for each in (kind, holder):  # it may be overridden, or replaced
                    if _package_of(each) != "cuprnn":
                        yield _place(
                            f"{path}.{name}", (id(each), name), functools.partial(vars(each).get, name)
                        )
            elif is_frozen(owner) and (holder is owner or inspect.ismemberdescriptor(value)):
                yield Place(f"{path}.{name}", getattr(owner, name, None))
            else:
                yield _place(
                    f"{path}.{name}", (id(holder), name), functools.partial(getattr, owner, name, _MISSING)
                )

    def _is_users(self, value: types.FunctionType | types.ModuleType) -> bool:
        """Whether it is not a library's. The package that the step comes from counts as the user's."""
        package = _package_of(value)
        file = value.__code__.co_filename if inspect.isfunction(value) else vars(value).get("__file__")
        if package == "cuprnn":
            return str(file).endswith("_catalogue.py")
        is_library = package in sys.stdlib_module_names or "-packages" in str(file)
        return package == self._package or not is_library


_PARTS_OF_PARTIAL = ("func", "args", "keywords")


def _package_of(value: object) -> str:
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _place(path: str, key: Hashable, fetch: Callable[[], object]) -> Place:
    """What is made anew for each reader, such as a bound method, cannot be watched."""
    value = fetch()
    return Place(path, value, key, fetch if fetch() is value else None)


def _content_of(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # it is not assigned yet
        return _MISSING
