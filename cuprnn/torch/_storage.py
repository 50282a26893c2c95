"""Where a module's parameters lie. The operator takes one vector, so a call is quickest if they are in order.

A call only reads them: in place if they lie in order, and else through a copy. They are moved into order only
while nothing else can see their memory.
"""

import collections
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cuprnn.torch import _private
from cuprnn.torch._memory import dense
from cuprnn.torch._parameters import FlatLayout

_WHOLE = "_cuprnn_whole"  # on a slice of a storage: the storage that it was cut from
_PLAIN = frozenset({torch.nn.Parameter})
_address, _is_dense, _form = Tensor.data_ptr, Tensor.is_contiguous, operator.attrgetter("dtype", "shape")


class FlatBuffer:
    """Finds the vector that a module's parameters make up, and remembers the last one."""

    def __init__(self, layout: FlatLayout) -> None:
        self.layout = layout
        self.bundle: Any = None  # a weak reference, for `_bundle`
        self._last: tuple[list[Any], Tensor] | None = None

    def find(self, parameters: Sequence[Tensor]) -> Tensor | None:
        """The vector over their own memory, or `None` if they do not lie in order."""
        last = self._last
        places = [*map(_address, parameters), *map(_form, parameters), *map(_is_dense, parameters)]
        if last is not None and places == last[0] and last[1].data_ptr() == places[0]:
            return last[1]
        flat = _vector_under(self.layout, parameters)
        # The memory of any other tensor is not the module's to keep alive.
        is_kept = flat is not None and not _PLAIN.isdisjoint(map(type, parameters))
        self._last = (places, flat) if is_kept else None  # type: ignore[assignment]
        return flat

    def weights(self, flat: Tensor | None, parameters: Sequence[Tensor], x: Tensor) -> Tensor:
        """What the operator takes beside x. `flat` is from `find`."""
        if flat is None:
            self.layout.check(parameters)
            is_plain = parameters and not self.layout.members
            with torch.no_grad():
                flat = dense(_private.flattened(parameters) if is_plain else self.layout.join(parameters, x))
        return flat if flat.dtype is x.dtype and flat.device == x.device else flat.to(x)

    def arrange(self, parameters: Sequence[Any], were_private: bool = False) -> None:
        """Move them into order, if that cuts nothing loose.

        Args:
            were_private: What `are_private` said before they were pickled. The unpickler still holds them.
        """
        if self._is_as_found(parameters):  # some models ask before each call
            return
        if not _are_alike(parameters) or self.layout.members:  # an ensemble's would have gaps
            self._last = None
            return
        first = parameters[0]
        if self.find(parameters) is not None and (first.is_cuda or hasattr(first.untyped_storage(), _WHOLE)):
            return
        is_new = were_private and not any(_is_shared(each.untyped_storage()) for each in parameters)
        if [each.shape for each in parameters] == self.layout.shapes and (
            is_new or self.are_private(parameters)
        ):
            self._last = None
            with torch.inference_mode(first.is_inference()):
                for parameter, part in zip(parameters, _new_parts(self.layout, first), strict=True):
                    parameter.data = part.copy_(parameter.data)

    def _is_as_found(self, parameters: Sequence[Any]) -> bool:
        last = self._last
        return (
            last is not None and _PLAIN.issuperset(map(type, parameters)) and self.find(parameters) is last[1]
        )

    def are_private(self, parameters: Sequence[Any]) -> bool:
        """Whether no other tensor, array, file or process can see their memory."""
        self._last = None  # it would count as another tensor
        if not _are_alike(parameters):
            return False
        for storage, count in collections.Counter(each.untyped_storage() for each in parameters).items():
            is_borrowed = not (
                storage.resizable() or hasattr(storage, _WHOLE)
            )  # from NumPy, DLPack or a file
            if is_borrowed or _is_shared(storage) or _private.tensors_on(storage) != count:
                return False
        # DLPack holds the tensor itself, and takes none that needs a gradient.
        return not any(_private.is_held(each) for each in parameters if not each.requires_grad)


def _are_alike(parameters: Sequence[Any]) -> bool:
    """Whether they are plain parameters of one type and device, and none is tied to another."""
    if set(map(type, parameters)) != _PLAIN:
        return False
    first = parameters[0]
    return (
        (first.is_cpu or first.is_cuda)
        and all(each.dtype == first.dtype and each.device == first.device for each in parameters)
        and len(set(map(_address, parameters))) == len(parameters)
    )


def _is_shared(storage: torch.UntypedStorage) -> bool:
    """With another process. PyTorch's own answer for a GPU is always yes."""
    return not storage.resizable() if storage.is_cuda else storage.is_shared()


def _new_parts(layout: FlatLayout, like: Tensor) -> list[Tensor]:
    """Room for each parameter, in order.

    On the CPU each has a storage of its own, so that saving one writes no other. On a GPU they share one, as
    `torch.nn`'s do: `record_stream` would ignore a slice of a storage, and no other process could receive it.
    """
    views = layout.views(like.new_empty(layout.size))
    if like.is_cuda:
        return views
    whole, parts = views[0].untyped_storage(), []
    for view in views:
        start = view.data_ptr() - whole.data_ptr()
        storage = whole[start : start + view.nbytes]
        setattr(storage, _WHOLE, whole)
        parts.append(like.new_empty(0).set_(storage, 0, view.shape, view.stride()))
    return parts


def _vector_under(layout: FlatLayout, parameters: Sequence[Tensor]) -> Tensor | None:
    if len(parameters) < 2 or not layout.lie_at(parameters, parameters[0].data_ptr()):
        return None
    first, size, storage = parameters[0], parameters[0].element_size(), parameters[0].untyped_storage()
    if first.is_cpu and storage.resizable():  # once NumPy had read it, its owner could not resize it
        return None
    whole = getattr(storage, _WHOLE, storage)
    start = first.data_ptr() - whole.data_ptr()
    # Two allocations may be neighbours by chance.
    if start % size or not 0 <= start <= whole.nbytes() - layout.size * size:
        return None
    return first.new_empty(0).set_(whole, start // size, (layout.size,), (1,))
