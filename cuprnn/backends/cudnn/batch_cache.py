"""What is worked out once for a batch: plans, and its division into pieces.

An entry goes when its batch does, and the core keeps only a few batches, so a new T on every call
leaves nothing behind. A value must not refer to its batch.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from cuprnn import _arrays
from cuprnn.backends.batch import Batch

Value = TypeVar("Value")

_MOST_PER_BATCH = 64

_entries: WeakKeyDictionary[Batch, dict[Hashable, Any]] = WeakKeyDictionary()
_in_graphs: WeakKeyDictionary[Batch, list[Any]] = WeakKeyDictionary()


def get(batch: Batch, key: Hashable, make: Callable[[], Value]) -> Value:
    known = _entries.get(batch)
    value: Value | None = None if known is None else known.get(key)
    if _arrays.cupy().cuda.get_current_stream().is_capturing():
        # A replay may read it, so it outlives `clear`. It is not cached: it was made without timing.
        value = make() if value is None else value
        _in_graphs.setdefault(batch, []).append(value)
    elif value is None:
        value = make()
        put(batch, key, value)
    return value


def put(batch: Batch, key: Hashable, value: Any) -> None:
    known = _entries.setdefault(batch, {})
    if len(known) >= _MOST_PER_BATCH:
        known.clear()
    known[key] = value


def count() -> int:
    return sum(len(_entries.get(batch, ())) for reference in _entries.keyrefs() if (batch := reference()))


def clear() -> None:
    _entries.clear()
