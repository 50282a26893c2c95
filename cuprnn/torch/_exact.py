"""The digits that a half module's states are rounded by, kept from one call for the next.

Without them a unit that moves slowly would stick when it is stepped. They go with the state's storage, and so
with every view of it. They count only where they still round to the state, which may be written to.

A tensor that is computed from a state, such as `h * keep`, has another storage. So a module also keeps the
digits of the states that it returned last, and a row that equals one of those takes them. A tensor subclass
could follow the state instead, but `torch.compile` fails on one.

An eager call reads and leaves the digits itself. Any other runs on float32 states between two `recast`s.
"""

from typing import Any

import torch
from torch import Tensor

from cuprnn.torch import _private
from cuprnn.torch._seeds import is_capturing

_OWN, _TAKEN, _LAST, _CAPTURED = (f"_cuprnn_{name}" for name in ("own", "taken", "last", "captured"))


def remember(rounded: Tensor, exact: Tensor, owner: Tensor | None, slot: int) -> Tensor:
    """Returns `rounded`, which is new and contiguous, as `exact` is.

    Args:
        owner: The module's first parameter, whose storage keeps the last digits.
        slot: The state's index, or `~index` for its gradient.
    """
    is_captured = is_capturing(exact)
    setattr(rounded.untyped_storage(), _OWN, (is_captured, exact))
    if owner is not None:
        kept, key = vars(owner.untyped_storage()), _last_of(owner, slot)
        if is_captured and _are_alike(kept.get(key), exact):  # the next replay reads this memory
            kept.setdefault(_CAPTURED, {})[id(kept[key])] = kept[key]
            with torch.inference_mode():
                kept[key].copy_(exact)
        else:
            kept[key] = exact
    return rounded


def remembered(rounded: Tensor, owner: Tensor | None, slot: int, compares: bool = True) -> Tensor:
    """In float32. Without an `owner`, a computed state gets what the last look with one has found.

    Unless it `compares`, the caller does: the result counts only where it rounds to `rounded`.
    """
    storage = rounded.untyped_storage()
    is_captured, own = getattr(storage, _OWN, (False, None))
    exact = _part_of(rounded, own)
    if exact is not None and owner is not None and not is_captured and is_capturing(rounded):
        exact = _with_last(
            rounded, exact, owner, slot
        )  # it is a graph's input, which is filled for each replay
    elif exact is None:
        # What a tensor has taken may be freed before a graph is.
        is_kept = rounded.nbytes == storage.nbytes() and rounded.is_contiguous() and not is_capturing(rounded)
        version, taken = getattr(storage, _TAKEN, (None, None)) if is_kept else (None, None)
        exact, now = _part_of(rounded, taken), _private.version_of(rounded)
        if owner is not None and (now is None or now != version):
            is_new, exact = exact is None, _with_last(rounded, exact, owner, slot)
            compares &= not is_new
            if is_kept:  # so that another call on it gives the same, and need not look
                setattr(storage, _TAKEN, (now, exact))
    return widened(rounded, exact) if compares or exact is None else exact


def widened(rounded: Tensor, exact: Tensor | None) -> Tensor:
    """In float32: `exact` wherever it rounds to `rounded`."""
    rounded = rounded.detach()
    return rounded.float() if exact is None else exact.where(exact.to(rounded.dtype) == rounded, rounded)


def reordered(state: Tensor, order: Tensor) -> Tensor:
    """Its sequences in another order."""
    found = state.index_select(-2, order)
    if state.dtype.itemsize > 2 or torch.compiler.is_compiling() or _private.is_intercepted():
        return found
    exact = (
        _part_of(state, getattr(state.untyped_storage(), _OWN, (0, None))[1])
        if type(state) is Tensor
        else None
    )
    return found if exact is None else remember(found, exact.index_select(-2, order), None, 0)


def recast(tensor: Tensor, dtype: torch.dtype, owner: Tensor | None, slot: int) -> Tensor:
    """`tensor.to(dtype)` between float32 and a half type, which loses no digit of a state or its gradient."""
    if tensor.dtype == dtype:
        return tensor
    return _recast(tensor, dtype, None if owner is None else owner.detach(), slot, _private.in_forward_mode())


def _with_last(rounded: Tensor, exact: Tensor | None, owner: Tensor, slot: int) -> Tensor | None:
    """The module's last digits in the rows that round to those of `rounded`, and `exact` in the others."""
    last = getattr(owner.untyped_storage(), _last_of(owner, slot), None)
    if last is None or not _are_alike(last, rounded):
        return exact
    rounded = rounded.detach()
    is_same = (last.to(rounded.dtype) == rounded).all(-1, keepdim=True)
    return last.where(is_same, rounded if exact is None else exact).contiguous()


def _part_of(rounded: Tensor, exact: Tensor | None) -> Tensor | None:
    """Its part of the digits of its whole storage."""
    if exact is None or 2 * exact.numel() != rounded.untyped_storage().nbytes():  # it may have been resized
        return None
    if rounded.shape == exact.shape and rounded.is_contiguous():
        return exact
    return exact.as_strided(rounded.shape, rounded.stride(), rounded.storage_offset())


def _last_of(owner: Tensor, slot: int) -> str:
    """An attribute of the owner's storage, which other modules may lie in too."""
    return f"{_LAST}_{owner.storage_offset()}_{slot}"


def _are_alike(exact: Tensor | None, other: Tensor) -> bool:
    return exact is not None and exact.shape == other.shape and exact.device == other.device


@torch.compiler.allow_in_graph
def _recast(
    tensor: Tensor, dtype: torch.dtype, owner: Tensor | None, slot: int, forward_mode: bool
) -> Tensor:
    run = Recast.apply if forward_mode or _private.in_transform() else torch.ops.cuprnn.recast
    return run(tensor, dtype, owner, slot)


class Recast(torch.autograd.Function):
    """`torch.ops.cuprnn.recast` for `torch.func`."""

    @staticmethod
    def forward(tensor: Tensor, dtype: torch.dtype, owner: Tensor | None, slot: int) -> Tensor:
        return torch.ops.cuprnn.recast(tensor, dtype, owner, slot)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        tensor, ctx.target, owner, ctx.slot = inputs
        ctx.source = tensor.dtype
        ctx.save_for_backward(owner)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return recast(gradient, ctx.source, ctx.saved_tensors[0], ~ctx.slot), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: object) -> Tensor:
        return recast(tangent, ctx.target, None, 0)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], tensor: Tensor, *others: Any) -> tuple[Tensor, int | None]:
        if axes[0] is None:
            return recast(tensor, *others), None
        return recast(tensor.movedim(axes[0], 0), *others), 0


@torch.compiler.disable
def _recast_kernel(tensor: Tensor, dtype: torch.dtype, owner: Tensor | None, slot: int) -> Tensor:
    if dtype == torch.float32:
        return widened(tensor, remembered(tensor, owner, slot, compares=False)).contiguous()
    exact = tensor.detach().clone(memory_format=torch.contiguous_format)  # a graph reuses its buffers
    return remember(exact.to(dtype), exact, owner, slot)


def _register() -> None:
    name, schema = "cuprnn::recast", "(Tensor tensor, ScalarType dtype, Tensor? owner, int slot) -> Tensor"
    torch.library.define(name, schema, tags=_private.ON_THE_HOST)
    torch.library.impl(name, "CompositeExplicitAutograd", _recast_kernel)
    torch.library.register_fake(name, lambda tensor, dtype, *_: tensor.new_empty(tensor.shape, dtype=dtype))
    torch.library.register_autograd(name, Recast.backward, setup_context=Recast.setup_context)
    torch.library.register_vmap(name, Recast.vmap)


_register()
