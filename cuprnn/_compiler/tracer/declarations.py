"""What a cell declares beside its step: the names and shapes of its parameters, states and given values."""

import keyword
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cuprnn import _limits
from cuprnn._compiler import step
from cuprnn._compiler.graph import Shape
from cuprnn._compiler.nesting import flattened
from cuprnn._errors import TraceError

MOST_STATES = step.FIRST_NOISE - step.FIRST_ZONEOUT
Named = tuple[tuple[str, Shape], ...]


def check_name(what: str, name: object) -> None:
    """States and taps become the fields of named tuples."""
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name[0] == "_":
        raise TraceError(f"the name of {what} must be an identifier with no _ in front; got {name!r:.80}")


def check_states(names: object) -> tuple[str, ...]:
    if not isinstance(names, tuple | list) or not 1 <= len(names) <= MOST_STATES:
        raise TraceError(
            f'states must be a tuple of 1 to {MOST_STATES} names, such as ("h",); got {names!r:.80}'
        )
    for name in names:
        check_name("a state", name)
    if len(set(names)) < len(names):
        raise TraceError(f"states must have different names; got {names!r}")
    return tuple(names)


def check_state_shapes(names: tuple[str, ...], sizes: object) -> tuple[Shape, ...]:
    if not isinstance(sizes, tuple | list) or len(sizes) != len(names):
        raise TraceError(f"state_sizes must return a width for each of {names}; got {sizes!r:.80}")
    shapes = tuple(
        _shape(
            f"state_sizes must give {name!r} a width or", size if isinstance(size, tuple | list) else (size,)
        )
        for name, size in zip(names, sizes, strict=True)
    )
    if len(shapes[0]) != 1:
        raise TraceError(
            f"the first state is the output, and is flat; got {shapes[0]} for {names[0]!r}. "
            "Give it its width, and reshape it in the step"
        )
    _check_width(max(map(math.prod, shapes)))
    return shapes


def check_parameters(shapes: object) -> Named:
    if not isinstance(shapes, Mapping):
        raise TraceError(f"parameters must return a dict of names and shapes; got {type(shapes).__name__}")
    flat = list(flattened(shapes))
    for name, _ in flat:
        if not all(part.isidentifier() for part in name.split(".")):
            raise TraceError(f"the name of a parameter must be an identifier; got {name!r:.80}")
    if len(dict(flat)) < len(flat):
        raise TraceError("two parameters have the same name, once dots join those of nested dicts")
    # Where there is no input, its matrix has no columns.
    return tuple((name, _shape(f"parameters must give {name!r}", shape, least=0)) for name, shape in flat)


def check_given(shapes: object) -> tuple[Named, tuple[str, ...]]:
    """The shapes with the graph's names for sizes, and the cell's own names in that order."""
    if not isinstance(shapes, Mapping) or len(shapes) > _limits.GIVEN:
        raise TraceError(
            f"given must return a dict of up to {_limits.GIVEN} names and shapes; got {shapes!r:.80}"
        )
    names: dict[str, str] = {}
    for name in shapes:
        check_name("a given value", name)
    found = tuple((name, _shape(f"given must give {name!r}", shape, names)) for name, shape in shapes.items())
    return found, tuple(names)


def _shape(what: str, shape: Any, names: dict[str, str] | None = None, least: int = 1) -> Shape:
    """With `names` a size may be a name, which is added there."""

    def is_size(size: object) -> bool:
        if isinstance(size, str):
            return names is not None and size.isidentifier()
        return isinstance(size, int | np.integer) and not isinstance(size, bool) and int(size) >= least

    if not isinstance(shape, tuple | list) or len(shape) > _limits.AXES or not all(map(is_size, shape)):
        sizes = "integers" if names is None else 'integers or names such as "S"'
        raise TraceError(
            f"{what} a shape such as (rows, columns), (width,) or (), of up to {_limits.AXES} {sizes}; "
            f"got {shape!r:.80}"
        )
    return tuple(
        names.setdefault(size, step.size_name(len(names)))
        if names is not None and isinstance(size, str)
        else _check_width(int(size))
        for size in shape
    )


def _check_width(width: int) -> int:
    if width > _limits.WIDTH:
        raise TraceError(f"a width may be at most {_limits.WIDTH:,}; got {width:,}")
    return width
