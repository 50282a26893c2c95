"""`State`, and the way between a caller's state and a back end's."""

from typing import Any, NamedTuple

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn.backends.batch import Batch
from cuprnn.weights import Weights


class State(NamedTuple):
    """A recurrent state, or its gradient.

    Attributes:
        h: (L·D, B, H), or P wide with a projection.
        c: (L·D, B, H) for an LSTM, else `None`. float32 when the weights are a half type.
    """

    h: Array
    c: Array | None = None


_NO_STATE = State(None, None)


def checked_array(value: Any, name: str, w: Weights, dtype: DType) -> Array:
    """`value` as an array, which must be of `dtype` and beside the weights."""
    array = _arrays.as_array(value, name)
    if _arrays.device_of(array) != w.device:
        mover = "cupy.asnumpy" if w.device == "cpu" else "cupy.asarray"
        raise TypeError(
            f"{name} is on {_arrays.device_of(array)}, but the weights are on {w.device}. "
            f"Move it with {mover}, or the weights with w.to(device)"
        )
    if array.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}; got {array.dtype}. Cast it with .astype('{dtype}')")
    return array


def checked_state(state: Any, name: str, w: Weights, size: int, broadcast: bool = True) -> State:
    """A caller's state or state gradient, checked, in the shapes it was given. Parts may be `None`."""
    if state is None:
        return _NO_STATE
    spec = w.spec
    parts = state if isinstance(state, tuple | list) else (state,)
    if not 1 <= len(parts) <= 2:
        raise ValueError(f"{name} must be h or (h, c); got {len(parts)} parts")
    h, c = (*parts, None)[:2]
    if c is not None and spec.cell != "lstm":
        raise ValueError(
            f"{name} has a c, but only an LSTM has one and the cell is {spec.cell!r}; pass h alone"
        )
    depth = spec.num_layers * spec.directions
    if h is not None:
        h = checked_array(h, f"{name}.h", w, w.dtype)
        _check_shape(h, f"{name}.h", (depth, size, spec.state_size), broadcast)
    if c is not None:
        c = _arrays.as_array(c, f"{name}.c")
        c = checked_array(c, f"{name}.c", w, w.dtype if c.dtype == w.dtype else _arrays.accumulator(w.dtype))
        _check_shape(c, f"{name}.c", (depth, size, spec.hidden_size), broadcast)
    return State(h, c)


def _check_shape(part: Array, name: str, full: tuple[int, int, int], broadcast: bool) -> None:
    if part.shape == full:
        return
    depth, size, width = full
    shared = [(depth, 1, width), *([(1, width), (width,)] if depth == 1 else [])]
    if part.shape not in (shared if broadcast else []) and (depth, part.shape) != (1, (size, width)):
        hint = "; batch_first never applies to a state" if part.shape == (size, depth, width) else ""
        raise ValueError(f"{name} must be (layers·directions, B, width) = {full}; got {part.shape}{hint}")


def sorted_state(state: State, w: Weights, batch: Batch) -> State:
    """Full-size, contiguous parts in the batch's order, with c in its accumulator type."""
    if state is _NO_STATE:
        return state
    h, c = state
    if c is not None:
        c = c.astype(_arrays.accumulator(w.dtype), copy=False)
    return State(_sorted_part(h, batch), _sorted_part(c, batch))


def _sorted_part(part: Array | None, batch: Batch) -> Array | None:
    if part is None:
        return None
    if part.ndim != 3 or part.shape[1] != batch.size:
        depth = len(part) if part.ndim == 3 else 1
        part = _arrays.namespace(part).broadcast_to(part, (depth, batch.size, part.shape[-1]))
    return batch.sort(part)


def with_learned(state: State, w: Weights) -> State:
    """The learned state in place of the parts that were not passed."""
    if not w.spec.learned_state:
        return state
    return State(w["h0"] if state.h is None else state.h, w.get("c0") if state.c is None else state.c)


def unsorted_state(h: Array, c: Array | None, batch: Batch) -> State:
    return State(batch.unsort(h), None if c is None else batch.unsort(c))


def summed_to(gradient: Array | None, given: Array | None) -> Array | None:
    """A part's gradient (L·D, B, ·) in the shape that the part was given."""
    if gradient is None or given is None or given.shape == gradient.shape:
        return gradient
    if given.size != gradient.size:
        total = gradient.astype(_arrays.accumulator(gradient.dtype), copy=False).sum(axis=1)
        gradient = total.astype(gradient.dtype, copy=False)
    return gradient.reshape(given.shape)
