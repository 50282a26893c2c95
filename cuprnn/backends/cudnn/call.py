"""One cuDNN call, made to follow the back ends' contract.

cuDNN zeroes the state of an empty sequence, keeps c in the data's type, wants aligned arrays, spoils
its reserve space in backward, and may refuse a persistent algorithm as late as the call itself.
"""

from typing import NamedTuple

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.backends.batch import Batch
from cuprnn.backends.cudnn import batch_cache, tuning
from cuprnn.backends.cudnn.descriptors import Algorithm, Net
from cuprnn.backends.cudnn.library import CudnnError
from cuprnn.backends.cudnn.plan import Plan, StatePair

ALIGNMENT = 16


class Saved(NamedTuple):
    plan: Plan
    x: Array
    start: StatePair
    y: Array
    reserve: Array


def forward(
    net: Net, weights: Array, batch: Batch, x: Array, start: StatePair, train: bool
) -> tuple[Array, StatePair, Saved]:
    """y, the final state, and what `backward` needs."""
    plan = batch_cache.get(batch, _key(net, train, x), lambda: _fastest_plan(net, batch, train))
    x, taken = aligned(x), _state_in(plan, start)
    try:
        end, saved = _run(plan, weights, x, taken)
    except CudnnError as error:
        end, saved = _run(_fall_back(plan, batch, x, error), weights, x, taken)
    return saved.y, _state_out(batch, end, start), saved


def backward(
    weights: Array,
    batch: Batch,
    saved: Saved,
    dy: Array,
    dend: StatePair,
    dweights: Array | None,
    retain: bool,
) -> tuple[Array, StatePair]:
    """dx and the gradient of the initial state. That of the weights is added to `dweights`."""
    plan, x, start, y, reserve = saved
    reserve, work = reserve.copy() if retain else reserve, plan.empty_work()
    dx, dstart = plan.empty_rows(plan.net.input_size), plan.empty_state()
    try:
        plan.backward_data(weights, start, y, aligned(dy), _state_in(plan, dend), dx, dstart, work, reserve)
        if dweights is not None:
            plan.backward_weights(x, start[0], y, dweights, work, reserve)
    except CudnnError as error:
        # One algorithm cannot read another's reserve space, so the forward pass is run again.
        _, saved = _run(_fall_back(plan, batch, x, error), weights, x, start)
        return backward(weights, batch, saved, dy, dend, dweights, retain=False)
    return dx, _state_out(batch, dstart, dend)


def is_aligned(array: Array) -> bool:
    return bool(array.data.ptr % ALIGNMENT == 0)


def aligned(array: Array) -> Array:
    return array if is_aligned(array) else array.copy()


def live_lengths(batch: Batch) -> np.ndarray:
    return batch.lengths[: np.count_nonzero(batch.lengths)]


def _key(net: Net, train: bool, x: Array) -> tuple[Net, bool, int]:
    return net, train, x.data.device_id


def _fastest_plan(net: Net, batch: Batch, train: bool) -> Plan:
    lengths = live_lengths(batch)
    try:
        return Plan(net, tuning.fastest(net, lengths, train), lengths, train)
    except CudnnError:
        return Plan(net, Algorithm.STANDARD, lengths, train)


def _fall_back(refused: Plan, batch: Batch, x: Array, error: CudnnError) -> Plan:
    if refused.algorithm is Algorithm.STANDARD or not error.refused:
        raise error
    plan = Plan(refused.net, Algorithm.STANDARD, live_lengths(batch), refused.train)
    batch_cache.put(batch, _key(plan.net, plan.train, x), plan)
    return plan


def _run(plan: Plan, weights: Array, x: Array, start: StatePair) -> tuple[StatePair, Saved]:
    y, end, reserve = plan.empty_rows(plan.net.output_size), plan.empty_state(), plan.empty_reserve()
    plan.forward(weights, x, start, y, end, plan.empty_work(), reserve)
    return end, Saved(plan, x, start, y, reserve)


def _state_in(plan: Plan, state: StatePair) -> StatePair:
    """A state or its gradient as cuDNN takes it: of the sequences that have steps, in the net's dtype."""

    def taken(part: Array | None) -> Array | None:
        if part is None:
            return None
        live = part if part.shape[1] == plan.size else part[:, : plan.size]
        return aligned(live.astype(plan.net.dtype, order="C", copy=False))

    return taken(state[0]), taken(state[1])


def _state_out(batch: Batch, computed: StatePair, passing: StatePair) -> StatePair:
    """The inverse of `_state_in`. Sequences without steps get their share of `passing`."""

    def whole(part: Array, rest: Array | None) -> Array:
        depth, live, width = part.shape
        if live == batch.size:
            return part
        full = _arrays.cupy().zeros((depth, batch.size, width), part.dtype) if rest is None else rest.copy()
        full[:, :live] = part
        return full

    h, c = computed
    if c is not None:
        c = whole(c.astype(_arrays.accumulator(c.dtype), copy=False), passing[1])
    return whole(h, passing[0]), c
