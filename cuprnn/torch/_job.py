"""One call of a module through the functional API, which takes every form of input and every back end."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuprnn import functional
from cuprnn.functional import Tape
from cuprnn.packing import PackedSequence
from cuprnn.spec import Spec
from cuprnn.torch._autograd import Results, Wishes
from cuprnn.torch._tensors import call_on, to_array, to_tensor
from cuprnn.weights import Weights


class FunctionalJob(NamedTuple):
    """A `Job` that hands the tensors to `functional` as arrays."""

    spec: Spec
    flat: Tensor  # the parameters' values, in x's dtype
    batch_sizes: Any  # of a packed x
    mask: Tensor | None
    reset: Tensor | None
    options: dict[str, Any]

    def forward(self, x: Tensor, h: Any, c: Any, taped: bool) -> tuple[Results, Tape | None]:
        return call_on(x.device, self._forward, x, h, c, taped)

    def backward(self, tape: Tape, given: tuple[Any, ...], wishes: Wishes) -> list[Any]:
        return call_on(self.flat.device, self._backward, tape, given, wishes)

    def _forward(self, x: Tensor, h: Any, c: Any, taped: bool) -> tuple[Results, Tape | None]:
        w = Weights(self.spec, to_array(self.flat))
        state = None if h is None and c is None else (to_array(h), to_array(c))
        options = self.options | {"mask": to_array(self.mask), "reset": to_array(self.reset)}
        if taped:
            y, final, tape = functional.forward(w, self._in_form(x), state, **options)
        else:
            (y, final), tape = functional.infer(w, self._in_form(x), state, **options), None
        return (self._tensor_of(y), self._tensor_of(final.h), self._tensor_of(final.c)), tape

    def _backward(self, tape: Tape, given: tuple[Any, ...], wishes: Wishes) -> list[Any]:
        dy, dh, dc = given
        parts = {"x": wishes.x, "state": wishes.h or wishes.c, "w": wishes.dw_dtype is not None}
        total = None
        if wishes.dw_dtype not in (None, self.flat.dtype):
            total = torch.zeros_like(self.flat, dtype=wishes.dw_dtype)
        if dy is not None:
            dy = to_array(dy) if self.options["output"] == "last" else self._in_form(dy)
        dw, dx, dstate = functional.backward(
            tape,
            dy,
            None if dh is None and dc is None else (to_array(dh), to_array(dc)),
            into=None if total is None else Weights(self.spec, to_array(total)),
            retain=wishes.retain,
            need=[part for part, needed in parts.items() if needed],
        )
        arrays = zip((dx, *(dstate or (None, None))), wishes, strict=False)
        gradients = [self._tensor_of(array) if needed else None for array, needed in arrays]
        return [*gradients, total if dw is None or total is not None else self._tensor_of(dw.flat)]

    def _in_form(self, tensor: Tensor) -> Any:
        """x or dy as the functional API takes it."""
        array = to_array(tensor)
        return array if self.batch_sizes is None else PackedSequence(array, self.batch_sizes)

    def _tensor_of(self, result: Any) -> Any:
        return to_tensor(result.data if isinstance(result, PackedSequence) else result, self.flat.device)
