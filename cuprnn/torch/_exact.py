"""The digits that a half module's states are rounded by, kept from one call for the next.

Without them a unit that moves slowly would stick when it is stepped. They go with the state's storage, and so
through `detach` and `view`. They count only where they still round to the state, which may be written to.
"""

from torch import Tensor

_EXACT = "_cuprnn_exact"


def remember(rounded: Tensor, exact: Tensor) -> Tensor:
    setattr(rounded.untyped_storage(), _EXACT, exact)
    return rounded


def remembered(rounded: Tensor) -> Tensor | None:
    """For a contiguous tensor. A part of a state goes without."""
    exact: Tensor | None = getattr(rounded.untyped_storage(), _EXACT, None)
    if exact is None or exact.numel() != rounded.numel():
        return None
    return exact if exact.shape == rounded.shape else exact.view(rounded.shape)


def widened(rounded: Tensor, exact: Tensor | None) -> Tensor:
    """In float32: `exact` wherever it rounds to `rounded`."""
    rounded = rounded.detach()
    return rounded.float() if exact is None else exact.where(exact.to(rounded.dtype) == rounded, rounded)
