"""One call of a module: `torch.nn`'s forms of input checked and made the operator's, and the way back.

Dynamo traces this file, and an eager call runs it with Dynamo switched off.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cuprnn.torch import _eager, _general, _onnx, _private, _unrolled
from cuprnn.torch._errors import KindError, ShapeError
from cuprnn.torch._parameters import FlatLayout


class Form:
    """The device and types that a call's tensors must have. Under autocast they are cast to them.

    Attributes:
        state_dtype: Of the states after the first. The next layer of a half model cannot take float32, except
            under autocast.
        h_dtype: Of the first. Under autocast it is float32 too where rounding it would stop a slow unit.
    """

    __slots__ = ("autocast", "device", "dtype", "h_dtype", "state_dtype")

    def __init__(self, like: Tensor, module: Any) -> None:
        self.device, self.dtype = like.device, like.dtype
        kind = "cuda" if like.is_cuda else "cpu"
        self.autocast = torch.is_autocast_enabled(kind) and self.dtype != torch.float64
        self.state_dtype = torch.float32 if self.autocast else self.dtype
        self.h_dtype = self.dtype
        if self.autocast:
            self.dtype = torch.get_autocast_dtype(kind)
            is_wide = module._layout.carries_h or getattr(module, "zoneout", 0)
            self.h_dtype = torch.float32 if is_wide else self.dtype

    def checked(self, tensor: Any, name: str, dtype: torch.dtype) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise KindError(f"{name} must be a tensor; got {type(tensor).__name__}")
        if tensor.device != self.device:
            raise KindError(
                f"{name} is on {tensor.device}, but the module is on {self.device}: "
                "the tensors are not at the same device. Move one with .to()"
            )
        if tensor.dtype == dtype:
            return tensor
        if self.autocast and dtype.is_floating_point and tensor.is_floating_point():
            return tensor.to(dtype, memory_format=torch.contiguous_format)
        raise KindError(f"{name} must be {dtype}; got {tensor.dtype}. Cast it with .to({dtype})")

    def state(self, part: Any, index: int, name: str) -> Tensor:
        if not index:
            return self.checked(part, name, self.h_dtype)
        is_wide = self.dtype.itemsize == 2 and isinstance(part, Tensor) and part.dtype == torch.float32
        return self.checked(part, name, torch.float32 if is_wide else self.state_dtype)


def layers(
    module: Any, input: Any, hx: Any, lengths: Any, mask: Any, reset: Any, seed: Any, first_step: Any
) -> tuple[Any, Sequence[Tensor]]:
    """The output and the final states of an `RNNBase`."""
    layout, parameters = module._layout, module._in_use()
    parts = _parts(hx, layout)
    x, batch_sizes, order, inverse = input, None, None, None
    if isinstance(input, PackedSequence):  # by name, since Dynamo cannot unpack it in PyTorch 2.6
        x, batch_sizes = input.data, input.batch_sizes
        order, inverse = input.sorted_indices, input.unsorted_indices
    form = Form(parameters[0] if parameters else x, module)
    unbatched, swapped = False, module.batch_first
    if batch_sizes is not None:
        x = form.checked(x, "input.data", form.dtype)
        _check_input(x, layout, 2, "(N, ")
        if lengths is not None:
            raise ValueError("lengths was given, but a PackedSequence carries its own; leave it out")
        steps, size = batch_sizes.shape[0], _packed_size(batch_sizes, order, parts[0])
        if order is not None and order.shape != (size,):
            raise ShapeError(f"sorted_indices must have B = {size} entries; got shape {tuple(order.shape)}")
    else:
        rank = x.dim() if isinstance(x, Tensor) else 0
        unbatched = rank == 2
        x = form.checked(x.transpose(-3, -2) if swapped and rank > 2 else x, "input", form.dtype)
        x = x.unsqueeze(1) if unbatched else x
        _check_input(x, layout, 3, "(B, T, " if swapped else "(T, B, ", input)
        *_, steps, size, _ = x.shape

    # Packed sequences run in their sorted order. Its indices lie on the GPU, where PyTorch needs no wait.
    states = list(parts)
    for index, part in enumerate(parts):
        if part is not None:
            state = form.state(part, index, layout.state_names[index])
            shape = *layout.members, layout.depth, size, layout.state_sizes[index]
            if unbatched or state.shape != shape:
                state = _full_state(state, index, layout, shape, unbatched)
            states[index] = state if order is None else state.index_select(-2, order)
    if mask is not None or reset is not None:
        how = form, layout, (steps, size), swapped, unbatched, order
        mask, reset = _flags(mask, "mask", *how), _flags(reset, "reset", *how)

    y: Any
    y, *states = compute(
        module, form, parameters, x, states, size, lengths, batch_sizes, mask, reset, seed, first_step
    )
    if inverse is not None:
        states = [state.index_select(-2, inverse) for state in states]
    if module.output != "all":
        y = _last(states[0], layout, module.output).to(form.dtype)
    elif batch_sizes is not None:
        y = PackedSequence(y, batch_sizes, order, inverse)
    elif swapped and not unbatched:
        y = y.transpose(-3, -2)
    return (y.squeeze(-2), [state.squeeze(-2) for state in states]) if unbatched else (y, states)


def cell(module: Any, input: Any, hx: Any) -> Sequence[Tensor]:
    """The new states of a cell module."""
    layout, parameters = module._layout, module._in_use()
    parts = _parts(hx, layout)
    form = Form(parameters[0], module)
    x = form.checked(input, "input", form.dtype)
    if x.dim() not in (1, 2) or x.shape[-1] != layout.input_size:
        raise ShapeError(
            f"input must be (B, input_size = {layout.input_size}), or one vector; got shape {tuple(x.shape)}"
        )
    states, unbatched = list(parts), x.dim() == 1
    for index, part in enumerate(parts):
        if part is not None:
            name, shape = layout.state_names[index], (*x.shape[:-1], layout.state_sizes[index])
            state = form.state(part, index, name)
            if state.shape != shape:
                raise ShapeError(f"{name} must have shape {shape}; got {tuple(state.shape)}")
            states[index] = state[None, None] if unbatched else state.unsqueeze(0)
    x = x[None, None] if unbatched else x.unsqueeze(0)
    _, *states = compute(module, form, parameters, x, states, x.shape[1], None, None, None, None, None, 0)
    return [state.squeeze((0, 1) if unbatched else 0) for state in states]


def compute(
    module: Any,
    form: Form,
    parameters: list[Tensor],
    x: Tensor,
    states: list[Any],
    size: Any,
    lengths: Any,
    batch_sizes: Any,
    mask: Any,
    reset: Any,
    seed: Any,
    first_step: Any,
) -> Sequence[Tensor]:
    """y and the final states, by the way that suits the tensors and what PyTorch is doing with them."""
    options, compiling = module._options(), torch.compiler.is_compiling()
    is_half = form.state_dtype.itemsize == 2
    widens = is_half and any(state is not None and state.dtype.itemsize > 2 for state in states)
    if widens:
        states = [states[0], *(state if state is None else state.float() for state in states[1:])]
    if isinstance(lengths, Tensor) and lengths.is_cuda and (compiling or _general.is_capturing(lengths)):
        _check_lengths(lengths, size)  # the host cannot wait for them here
        _private.check_later(((lengths >= 0) & (lengths <= x.shape[-3])).all(), "lengths must lie in 0..T")
        within = torch.arange(x.shape[-3], device=x.device)[:, None] < lengths
        lengths, (mask, reset) = None, _unrolled.masked_beyond(within, mask, reset)
    rest = batch_sizes, mask, reset, seed, first_step

    if not compiling and _eager.can_run(x, mask, reset, *states, *parameters):
        kinds = is_half and not widens, form.h_dtype is not form.dtype
        results = _eager.run(module._buffer, options, kinds, parameters, x, states, lengths, *rest)
    else:
        layout = module._layout
        layout.check(parameters)
        shapes = [(*layout.members, layout.depth, size, width) for width in layout.state_sizes]
        dtypes = [form.h_dtype] + [torch.float32 if widens else form.state_dtype] * (len(states) - 1)
        states = _general.filled(states, layout.learned, parameters, shapes, dtypes, x)
        if lengths is not None:
            lengths = _check_lengths(torch.as_tensor(lengths, device="cpu"), size)
        given = options, parameters, x, states, lengths
        if _onnx.is_exporting():
            results = _onnx.run(layout.spec, *given, PackedSequence=batch_sizes, mask=mask, reset=reset)
        else:
            results = _general.run(layout.description, *given, *rest, _private.in_forward_mode())
    return [*results[:2], *(state.to(x.dtype) for state in results[2:])] if widens else results


@torch.compiler.disable
def uncompiled(function: Any, *arguments: Any) -> Any:
    """Where Dynamo has given up on a module, it would still try each function that the module calls."""
    if not _private.is_tracing():
        return function(*arguments)
    with warnings.catch_warnings():  # the checks look at sizes, but the trace does not depend on them
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        return function(*arguments)


def _parts(hx: Any, layout: FlatLayout) -> list[Any]:
    """One entry for each of the cell's states, `None` where it was not given."""
    count = len(layout.state_names)
    if hx is None:
        return [None] * count
    is_sequence = isinstance(hx, (tuple, list))
    if layout.is_own:
        parts = list(hx) if is_sequence else [hx]
        if not 1 <= len(parts) <= count:
            raise KindError(f"hx must be ({', '.join(layout.state_names)}); got {len(parts)} parts")
        return parts + [None] * (count - len(parts))
    if count == 1:
        return [hx]
    if not is_sequence or len(hx) != 2:
        raise KindError(
            f"hx of an LSTM must be the pair (h, c) of two hidden states; got {type(hx).__name__}"
        )
    return list(hx)


def _check_input(x: Tensor, layout: FlatLayout, rank: int, axes: str, given: Any = None) -> None:
    shape = x.shape
    has_axes = len(shape) == rank or (len(shape) == rank + 1 and shape[:1] == layout.members)
    if has_axes and shape[-1] == layout.input_size:
        return
    wanted = f"{axes}input_size = {layout.input_size})"
    if layout.members:
        wanted += f", or that after an axis E = {layout.members[0]}"
    found = tuple(shape if given is None else given.shape)
    if has_axes:
        raise ShapeError(f"input.size(-1) must be equal to input_size: input must be {wanted}; got {found}")
    raise ShapeError(
        f"input must have {rank} axes, {wanted}{', or 2 for one sequence' * (rank - 2)}; got {found}"
    )


def _packed_size(batch_sizes: Tensor, order: Tensor | None, state: Any) -> Any:
    """B."""
    if torch.compiler.is_compiling() or _private.is_tracing():  # these follow a shape better than a value
        if order is not None:
            return order.shape[0]
        if isinstance(state, Tensor) and state.dim() > 2 and state.shape[-2] != 1:
            return state.shape[-2]
        return batch_sizes[0].item() if torch.compiler.is_compiling() else batch_sizes[0]
    return batch_sizes[0].item() if batch_sizes.shape[0] else 0


def _full_state(
    state: Tensor, index: int, layout: FlatLayout, shape: tuple[Any, ...], unbatched: bool
) -> Tensor:
    """One state may serve every sequence, or every member."""
    name, rank, given = layout.state_names[index], 2 if unbatched else 3, state.shape
    if len(given) != rank and len(given) != rank + len(layout.members):
        form = "unbatched" if unbatched else "batched"
        raise ShapeError(f"{name} must have {rank} axes for {form} input; got shape {tuple(given)}")
    state = state.unsqueeze(-2) if unbatched else state
    *leading, size, width = state.shape
    if (
        tuple(leading) != shape[-2 - len(leading) : -2]
        or width != shape[-1]
        or (size != 1 and size != shape[-2])
    ):
        hidden = f"hidden[{index}]" if len(layout.state_names) > 1 else "hidden"
        axes = f"{'E, ' * len(layout.members)}layers·directions, B, width"
        raise ShapeError(
            f"Expected {hidden} size {shape}, got {list(state.shape)}. "
            f"{name} is ({axes}), also with batch_first"
        )
    return state.expand(shape)


def _flags(
    flags: Any,
    name: str,
    form: Form,
    layout: FlatLayout,
    grid: Any,
    swapped: bool,
    unbatched: bool,
    order: Any,
) -> Tensor | None:
    """A mask or the resets, time first."""
    if flags is None:
        return None
    flags = form.checked(flags, name, torch.bool)
    axes, shape = ("(T,)", grid[:1]) if unbatched else ("(B, T)", grid[::-1]) if swapped else ("(T, B)", grid)
    if flags.shape != shape and flags.shape != (*layout.members, *shape):
        raise ShapeError(f"{name} must be {axes} = {shape}; got {tuple(flags.shape)}")
    flags = flags.unsqueeze(-1) if unbatched else flags.transpose(-2, -1) if swapped else flags
    return flags if order is None else flags.index_select(-1, order)


def _check_lengths(lengths: Tensor, size: Any) -> Tensor:
    """Their values are checked when the operator runs."""
    if lengths.shape != (size,):
        raise ShapeError(
            f"lengths must have one entry for each of the B = {size} sequences; got {lengths.shape}"
        )
    if (lengths.is_floating_point() or lengths.dtype == torch.bool) and size:
        raise KindError(f"lengths must hold integers; got {lengths.dtype}")
    return lengths


def _last(h: Tensor, layout: FlatLayout, output: Any) -> Tensor:
    """The top layer's final h."""
    if output != "last":
        raise ValueError(f"output must be one of 'all', 'last'; got {output!r}")
    if layout.directions == 1:
        return h.select(-3, -1).clone()
    return _unrolled.merged(torch.cat(h.unbind(-3)[-2:], -1), layout.last_merge)
