"""Parameters of cells inside cells: nested dicts for the cell, and names joined by dots for all else."""

from collections.abc import Iterator, Mapping
from typing import Any


def flattened(nested: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in nested.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def nested_like(declared: Mapping[str, Any], flat: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values of `flat`, where `declared` has their shapes."""
    return {
        name: nested_like(own, flat, f"{prefix}{name}.") if isinstance(own, Mapping) else flat[prefix + name]
        for name, own in declared.items()
    }
