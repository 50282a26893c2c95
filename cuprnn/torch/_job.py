"""One call of a module through the functional API, which takes every form of input and every back end."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuprnn import functional
from cuprnn.functional import Tape
from cuprnn.packing import PackedSequence
from cuprnn.spec import Spec
from cuprnn.torch._autograd import Operands, Results, Wishes
from cuprnn.torch._tensors import call_on, to_array, to_tensor
from cuprnn.weights import Weights


class FunctionalJob(NamedTuple):
    """A `Job` that hands the tensors to `functional` as arrays. Its tape is theirs, and the flat weights."""

    spec: Spec
    device: torch.device
    batch_sizes: Any  # of a packed x
    options: dict[str, Any]
    taped: bool

    def forward(self, operands: Operands) -> tuple[Results, tuple[Tape, Tensor] | None]:
        return call_on(self.device, self._forward, *operands)

    def backward(self, tape: tuple[Tape, Tensor], given: tuple[Any, ...], wishes: Wishes) -> list[Any]:
        return call_on(self.device, self._backward, *tape, given, wishes)

    def _forward(
        self, flat: Tensor, x: Tensor, h: Any, c: Any, mask: Any, reset: Any, seed: int
    ) -> tuple[Results, tuple[Tape, Tensor] | None]:
        w = Weights(self.spec, to_array(flat))
        state = None if h is None and c is None else (to_array(h), to_array(c))
        options: dict[str, Any] = dict(self.options, mask=to_array(mask), reset=to_array(reset), seed=seed)
        if self.taped:
            y, final, tape = functional.forward(w, self._in_form(x), state, **options)
        else:
            (y, final), tape = functional.infer(w, self._in_form(x), state, **options), None
        results = self._tensor_of(y), self._tensor_of(final.h), self._tensor_of(final.c)
        return results, None if tape is None else (tape, flat)

    def _backward(self, tape: Tape, flat: Tensor, given: tuple[Any, ...], wishes: Wishes) -> list[Any]:
        dy, dh, dc = given
        parts = {"x": wishes.x, "state": wishes.h or wishes.c, "w": wishes.dw_dtype is not None}
        total = None
        if wishes.dw_dtype not in (None, flat.dtype):
            total = torch.zeros_like(flat, dtype=wishes.dw_dtype)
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
        return to_tensor(result.data if isinstance(result, PackedSequence) else result, self.device)
