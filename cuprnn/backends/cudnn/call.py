"""One cuDNN call, made to follow the back ends' contract.

cuDNN zeroes the state of an empty sequence, keeps c in the data's type, wants aligned arrays, spoils
its reserve space in backward, and may refuse a persistent algorithm as late as the call itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn.backends.batch import Batch
from cuprnn.backends.cudnn import tuning
from cuprnn.backends.cudnn.descriptors import Algorithm, Net
from cuprnn.backends.cudnn.library import CudnnError
from cuprnn.backends.cudnn.plan import Plan, StatePair, aligned, is_aligned

_in_graphs: set[Plan] = set()  # a replay may read their descriptors, so they outlive `clear_cache`


class Saved(NamedTuple):
    """The arrays of a forward call, as cuDNN had them. h and c are the initial state."""

    plan: Plan
    x: Array
    h: Array | None
    c: Array | None
    y: Array
    reserve: Array

    def mapped(self, function: Callable[[Array], Array]) -> "Saved":
        return Saved(self.plan, *[None if each is None else function(each) for each in self[1:]])


def forward(
    net: Net, weights: Array, batch: Batch, x: Array, start: StatePair, y: Array, train: bool
) -> tuple[StatePair, Saved]:
    """Write y, and return the final state and what `backward` needs."""
    plan = _plan_for(net, batch, train)
    arrays = weights, aligned(x), _state_in(plan, start), _room_for(y)
    try:
        end, saved = _run(plan, *arrays)
    except CudnnError as error:
        end, saved = _run(_fall_back(plan, batch, error), *arrays)
    if saved.y is not y:
        y[...] = saved.y
    return _state_out(batch, end, start), saved


def backward(
    weights: Array, batch: Batch, saved: Saved, dy: Array, dend: StatePair,
    dx: Array, dweights: Array | None, retain: bool,
) -> StatePair:  # fmt: skip
    """Write dx, add to `dweights`, and return the gradient of the initial state."""
    plan, x, h, c, y, reserve = saved
    spaces = plan.empty_work(), reserve.copy() if retain else reserve
    own_dx, dstart = _room_for(dx), plan.empty_state()
    try:
        plan.backward_data(weights, (h, c), y, aligned(dy), _state_in(plan, dend), own_dx, dstart, *spaces)
        if dweights is not None:
            plan.backward_weights(x, h, y, dweights, *spaces)
    except CudnnError as error:
        # One algorithm cannot read another's reserve space, so the forward pass is run again.
        _, saved = _run(_fall_back(plan, batch, error), weights, x, (h, c), y.copy())
        return backward(weights, batch, saved, dy, dend, dx, dweights, retain=False)
    if own_dx is not dx:
        dx[...] = own_dx
    return _state_out(batch, dstart, dend)


def live_lengths(batch: Batch) -> np.ndarray:
    return batch.lengths[: np.count_nonzero(batch.lengths)]


@cached()
def _slot_for(net: Net, train: bool, device: int, lengths: bytes) -> list[Plan]:
    """Empty until there is a plan. Its key is not the batch, which would keep its tables on the GPU."""
    return []


def _plan_for(net: Net, batch: Batch, train: bool, instead: Plan | None = None) -> Plan:
    """With `instead`, that one from now on."""
    cuda = _arrays.cupy().cuda
    slot = _slot_for(net, train, cuda.runtime.getDevice(), batch.lengths.tobytes())
    plan = instead or (slot[0] if slot else _fastest_plan(net, batch, train))
    if cuda.get_current_stream().is_capturing():
        _in_graphs.add(plan)  # but not in the slot, since it may have been made without a timing
    else:
        slot[:] = [plan]
    return plan


def _fastest_plan(net: Net, batch: Batch, train: bool) -> Plan:
    lengths = live_lengths(batch)
    try:
        return Plan(net, tuning.fastest(net, lengths, train), lengths, train)
    except (CudnnError, MemoryError):
        return Plan(net, Algorithm.STANDARD, lengths, train)


def _fall_back(refused: Plan, batch: Batch, error: CudnnError) -> Plan:
    if refused.algorithm is Algorithm.STANDARD or not error.refused:
        raise error
    plan = Plan(refused.net, Algorithm.STANDARD, live_lengths(batch), refused.train)
    return _plan_for(plan.net, batch, plan.train, instead=plan)


def _run(plan: Plan, weights: Array, x: Array, start: StatePair, y: Array) -> tuple[StatePair, Saved]:
    end, reserve = plan.empty_state(), plan.empty_reserve()
    plan.forward(weights, x, start, y, end, plan.empty_work(), reserve)
    return end, Saved(plan, x, *start, y, reserve)


def _room_for(result: Array) -> Array:
    return result if is_aligned(result) else _arrays.cupy().empty(result.shape, result.dtype)


def _state_in(plan: Plan, state: StatePair) -> StatePair:
    """A state or its gradient as cuDNN takes it: of the sequences that have steps, in the net's dtype."""
    live = (None if part is None else part[:, : plan.size] for part in state)
    h, c = (None if part is None else aligned(part.astype(plan.net.dtype, copy=False)) for part in live)
    return h, c


def _state_out(batch: Batch, computed: StatePair, passing: StatePair) -> StatePair:
    """The inverse of `_state_in`. Sequences without steps get their share of `passing`."""

    def whole(part: Array | None, rest: Array | None) -> Array | None:
        if part is None or part.shape[1] == batch.size:
            return part
        (depth, live, width), wide = part.shape, _arrays.accumulator(part.dtype)
        full = _arrays.cupy().zeros((depth, batch.size, width), wide) if rest is None else rest.astype(wide)
        full[:, :live] = part
        return full

    return whole(computed[0], passing[0]), whole(computed[1], passing[1])
