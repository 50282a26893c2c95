"""The one kind of cache: what can be made again is kept by its arguments, up to a number of entries.

`functools.cache` is only for what a process has once and never lets go, such as a loaded library.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_caches: list[Any] = []


def cached(entries: int = 256, typed: bool = False) -> Callable[[Function], Function]:
    """`functools.lru_cache`, emptied by `cuprnn.clear_cache`. With `typed`, 1 and True are different keys."""

    def decorate(function: Function) -> Function:
        _caches.append(functools.lru_cache(entries, typed)(function))
        return _caches[-1]

    return decorate


def clear() -> None:
    for cache in _caches:
        cache.cache_clear()


def count(package: str) -> int:
    """The entries of the caches in that package."""
    return sum(cache.cache_info().currsize for cache in _caches if cache.__module__.startswith(package))
