"""Given values as tensors, and what their shapes settle. Those shapes may be symbolic."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cuprnn._core.given import as_buffer, checked_given, is_number
from cuprnn._steps import given_of
from cuprnn.backends.interface import Given
from cuprnn.spec import Spec
from cuprnn.torch._errors import ShapeError
from cuprnn.torch._memory import FLOAT_DTYPES


def as_tensors(spec: Spec, values: Sequence[Any], x: Tensor) -> list[Tensor]:
    """In the cell's order, as `values` are. A number becomes a scalar like x."""
    found = []
    for name, value in zip(given_of(spec), values, strict=True):
        if is_number(value) and x.dtype in FLOAT_DTYPES:
            value = float(as_buffer(name, value, FLOAT_DTYPES[x.dtype], "cpu"))
        found.append(value if isinstance(value, Tensor) else x.new_full((), value))
    return found


def forms_of(spec: Spec, given: Sequence[Tensor], size: Any) -> tuple[Given, ...]:
    """What `Operator` takes for `size` sequences. Only a size that the cell names stays symbolic."""
    declared = given_of(spec)
    try:
        found = checked_given(
            spec, {name: each.shape for name, each in zip(declared, given, strict=True)}, size
        )
    except ValueError as error:
        raise ShapeError(*error.args) from None
    return tuple(each._replace(shape=_settled(declared[each.name], each.shape)) for each in found)


def _settled(declared: Sequence[int | str], shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(own if isinstance(size, str) else size for size, own in zip(declared, shape, strict=True))
