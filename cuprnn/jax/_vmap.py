"""V mapped calls as one: a larger batch if they share their weights, else an ensemble.

Random numbers depend on a sequence's place in the batch and on the member, so calls that draw any run in a
loop. So do the members of an ensemble with different lengths, given values or gradients of those. A mapped
array has V first.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cuprnn import _arrays
from cuprnn._compiler.graph import Shape
from cuprnn._steps import given_of
from cuprnn.jax._operands import Like, Need, Operands, Settings, gradients_like, results_like
from cuprnn.spec import with_ensemble


def forward(
    run: Callable[..., Any], size: int, is_mapped: Any, operands: Operands, *, settings: Settings, need: Any
) -> Any:
    (mapped,) = is_mapped
    one_by_one = functools.partial(_loop, lambda each: run(settings, each, need), is_mapped, operands)
    if size and need is None and operands.seed is None and not mapped.w:
        shown, states, _ = run(settings, _as_batch(size, settings, mapped, operands))
        return jax.tree.map(lambda array: _from_batch(size, array), (shown, states))
    if not _fits_ensemble(size, mapped, operands, need):
        return one_by_one()
    ensemble = _Ensemble(size, settings, mapped, operands)
    shown, states, _ = run(ensemble.settings, ensemble.operands(need), need)
    # A mapped result must hold each call's own, and an ensemble's tape cannot be cut up. `backward` leaves
    # these unread, so XLA drops the loop.
    tapes = None if need is None else one_by_one()[2]
    return jax.tree.map(ensemble.split, (shown, states), results_like(settings, ensemble.one)), tapes


def backward(
    run_forward: Callable[..., Any],
    run: Callable[..., Any],
    size: int,
    is_mapped: Any,
    operands: Operands,
    tape: Any,
    cotangents: Any,
    *,
    settings: Settings,
    need: Need,
) -> Any:
    """Each call has a gradient of the weights, so they cannot be one batch."""
    mapped, _, mapped_cotangents = is_mapped
    if not _fits_ensemble(size, mapped, operands, need):
        each = functools.partial(run, settings=settings, need=need)
        return _loop(each, is_mapped, operands, tape, cotangents)
    ensemble = _Ensemble(size, settings, mapped, operands)
    joined = ensemble.operands(need)
    tape = run_forward(ensemble.settings, joined, need)[2]  # XLA merges this with `forward`'s, if it can
    cotangents = jax.tree.map(ensemble.join, cotangents, mapped_cotangents)
    found = run(joined, tape, cotangents, settings=ensemble.settings, need=need)
    return jax.tree.map(ensemble.split, found, gradients_like(settings, need, ensemble.one))


def _fits_ensemble(size: int, mapped: Operands, operands: Operands, need: Need | None) -> bool:
    have_their_own = mapped.lengths or any(mapped.given) or (need is not None and any(need.given))
    return size > 0 and operands.seed is None and not have_their_own and any(jax.tree.leaves(mapped))


def _loop(function: Callable[..., Any], is_mapped: Any, *arguments: Any) -> Any:
    def one(sliced: Any) -> Any:
        return function(*jax.tree.map(lambda whole, own: whole if own is None else own, arguments, sliced))

    return jax.lax.map(
        one, jax.tree.map(lambda array, mapped: array if mapped else None, arguments, is_mapped)
    )


def _with_calls(size: int, array: jax.Array, mapped: bool) -> jax.Array:
    return array if mapped else jnp.broadcast_to(array, (size, *array.shape))


def _as_batch(size: int, settings: Settings, mapped: Operands, operands: Operands) -> Operands:
    def join(axis: int, array: jax.Array, is_mapped: bool) -> jax.Array:
        array = jnp.moveaxis(_with_calls(size, array, is_mapped), 0, axis - 1)
        return jax.lax.collapse(array, array.ndim + axis - 1, array.ndim + axis + 1)

    x, states = jax.tree.map(functools.partial(join, -2), operands[1:3], mapped[1:3])
    lengths, mask, reset = jax.tree.map(functools.partial(join, -1), operands[4:7], mapped[4:7])

    def join_given(array: jax.Array, is_mapped: bool, shape: Shape) -> jax.Array:
        if array.ndim == len(shape) + is_mapped:  # a call's sequences share it
            return jnp.repeat(array, operands.x.shape[-2], 0) if is_mapped else array
        return jax.lax.collapse(_with_calls(size, array, is_mapped), 0, 2)

    given = tuple(map(join_given, operands.given, mapped.given, given_of(settings.spec).values()))
    return Operands(operands.w, x, states, given, lengths, mask, reset)


def _from_batch(size: int, array: jax.Array) -> jax.Array:
    *leading, sequences, width = array.shape
    return jnp.moveaxis(array.reshape(*leading, size, sequences // size, width), -3, 0)


class _Ensemble:
    """The calls as members. If they are ensembles themselves, it has all their members.

    Attributes:
        one: The shapes of one call's operands.
    """

    def __init__(self, size: int, settings: Settings, mapped: Operands, operands: Operands) -> None:
        self._size, self._each = size, settings.spec.ensemble or 1
        self._mapped, self._operands = mapped, operands
        self.settings = settings._replace(spec=with_ensemble(settings.spec, size * self._each))
        self.one = jax.tree.map(lambda array, skip: Like(array.shape[skip:], array.dtype), operands, mapped)

    def operands(self, need: Need | None) -> Operands:
        own, mapped = self._operands, self._mapped
        return own._replace(
            w=_with_calls(self._size, own.w, mapped.w).reshape(-1),
            x=self.join(own.x, mapped.x, may_share=need is None or not need.x),
            states=jax.tree.map(self.join, own.states, mapped.states),
            mask=self.join(own.mask, mapped.mask, 2, may_share=True),
            reset=self.join(own.reset, mapped.reset, 2, may_share=True),
        )

    def join(self, array: Any, is_mapped: bool, axes: int = 3, may_share: bool = False) -> Any:
        """With one leading axis for all members. A member's part has `axes` axes."""
        if array is None or (may_share and not is_mapped and array.ndim == axes):
            return array
        array, own = _with_calls(self._size, array, is_mapped), array.shape[-axes:]
        if array.ndim == axes + 1:
            array = jnp.broadcast_to(array[:, None], (self._size, self._each, *own))
        return array.reshape(self._size * self._each, *own)

    def split(self, array: jax.Array, like: Like) -> jax.Array:
        """A result with V first, from the shape of one call's."""
        if array.size > self._size * like.size:  # the gradient of an x that a call's members share
            array = array.reshape(self._size, self._each, *like.shape)
            return array.sum(axis=1, dtype=_arrays.accumulator(like.dtype)).astype(like.dtype)
        return array.reshape(self._size, *like.shape)
