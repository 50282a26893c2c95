"""Every private call into PyTorch. Each has no public twin, or one that takes many times as long."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.multiprocessing import reductions

_C: Any = torch._C
_guards = _C._dynamo.guards

in_transform: Callable[[], bool] = _C._are_functorch_transforms_active
is_tracing: Callable[[], bool] = getattr(_C, "_is_tracing", lambda: False)  # it goes with `torch.jit`
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
current_backward: Callable[[], int] = _C._current_graph_task_id
will_run: Callable[[object], bool] = _C._will_engine_execute_node  # in the current backward
is_old_batched: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor  # of `vectorize=True`
is_wrapped: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
has_no_storage: Callable[[Tensor], bool] = Tensor._is_zerotensor
in_any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
# Inductor's own, which go past the dispatcher. The first two take sizes, strides and a dtype.
empty_on_cpu: Callable[..., Tensor] = _guards._empty_strided_cpu
empty_on_current_gpu: Callable[..., Tensor] = _guards._empty_strided_cuda
alias: Callable[..., Tensor] = _guards._reinterpret_tensor  # from a tensor, sizes, strides and an offset
check_later: Callable[[Tensor, str], None] = torch._assert_async  # on the GPU, as for an index
# An operator's tags. Before the last came, a CPU tensor among a graph's inputs kept it out of CUDA graphs.
ANYWHERE = [torch.Tag.pt2_compliant_tag]
ON_THE_HOST = ANYWHERE + ([torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [])
_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack


@torch.compiler.assume_constant_result  # or Dynamo would read the level once for a whole graph
def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether something has to see each operation: a transform, a tracer or a dispatch mode."""
    return bool(in_transform() or _dispatch_modes() or is_tracing() or forward_ad._current_level >= 0)


def guard_of(tensor: Tensor | float | None, free_axis: int | None = None) -> Callable[[object], bool]:
    """Whether a value has this one's class, dtype, device, shape, strides and need of a gradient.

    It compares the dispatch keys too, and so a lazy sign or a lack of storage.
    With `free_axis`, that size and the strides may differ. Of a number only the class counts.
    """
    if tensor is None:
        return functools.partial(operator.is_, None)
    if not isinstance(tensor, Tensor):
        return lambda value: type(value) is type(tensor)
    sizes: list[int | None] = list(tensor.shape)
    strides: list[int | None] = list(tensor.stride())
    if free_axis is not None:
        sizes[free_axis], strides = None, [None] * len(sizes)
    return _guards.TensorGuards(tensor, dynamic_dims_sizes=[sizes], dynamic_dims_strides=[strides]).check


def guard_of_all(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """`guard_of` for as many arguments, in one call."""
    if len(set(map(id, tensors))) < len(tensors):  # a joint guard refuses a tensor that comes twice
        guards = [*map(guard_of, tensors)]
        return lambda *values: all(map(operator.call, guards, values))
    sizes, strides = [[*each.shape] for each in tensors], [[*each.stride()] for each in tensors]
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def version_of(tensor: Tensor) -> int | None:
    """How often it has been written to, if that is counted."""
    return None if tensor.is_inference() else tensor._version


def holders_of(storage: torch.UntypedStorage) -> int:
    """How many tensors lie in it."""
    return _C._storage_Use_Count(storage._cdata) - 1


def is_sent(storage: torch.UntypedStorage) -> bool:
    """Whether another process may see it. `is_shared` says so of all memory on a GPU."""
    if not storage.is_cuda:
        return storage.is_shared()
    return any(each.cdata == storage._cdata for each in reductions.shared_cache.values())


def current_stream(index: int) -> int:
    return _C._cuda_getCurrentRawStream(index)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its search for the tensors of `torch.func`. Its node skips one for `vjp`."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def has_saved_tensor_hooks() -> bool:
    if _top_hooks is not None:
        return _top_hooks(False) is not None
    try:  # before PyTorch 2.8, only this refusal tells
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are on"):
            return False
    except RuntimeError:
        return True


def tf32_allowed() -> bool:
    """The switch that `torch.nn.LSTM` follows."""
    # From PyTorch 2.9 on, reading allow_tf32 raises once convolutions and RNNs are set apart.
    return torch.backends.cudnn.allow_tf32 if _precision is None else _precision("cuda", "rnn") == "tf32"


_top_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
_precision = getattr(_C, "_get_fp32_precision_getter", None)
