"""The modules that take one step, with `torch.nn`'s arguments in `torch.nn`'s order."""

import operator
from typing import Any

import torch
from torch import Tensor

from cuprnn import backends
from cuprnn._arguments import check_choice
from cuprnn.spec import Spec
from cuprnn.torch import _call, _private
from cuprnn.torch._form import autocast_dtype
from cuprnn.torch._module import FlatModule, plain_rnn, spec_of

_OF_LAYERS = ("bidirectional", "reverse", "merge", "ensemble")


class CellBase(FlatModule):
    """One layer on one step. `extras` are the fields of `cuprnn.Spec` that vary a cell, and `backend`.

    For a cell that `torch.nn` has, `backend="auto"` takes PyTorch's own kernels. A step is so little work
    that the call's own time decides, and theirs is C++.
    """

    _is_step, _option_values = True, operator.attrgetter("backend")

    def __init__(
        self, cell: str, sizes: tuple[int, int], bias: Any, device: Any, dtype: Any, extras: dict[str, Any]
    ) -> None:
        if 0 in sizes and not extras and CellBase in type(self).__bases__:  # no spec has such a size
            self.__class__ = type(self).__bases__[-1]
            type(self).__init__(self, *sizes, bias, device=device, dtype=dtype)  # type: ignore[call-arg, arg-type]
            return
        if bias == "relu" != cell.removeprefix("rnn_"):  # `torch.nn` takes it for True, and runs tanh
            raise ValueError("the third argument is bias, and got 'relu'; write nonlinearity='relu'")
        torch.nn.Module.__init__(self)
        extras = dict(extras)
        self.backend = extras.pop("backend", "auto")
        check_choice("backend", self.backend, ("auto", *backends.NAMES))
        unknown = [name for name in _OF_LAYERS if name in extras]
        spec = spec_of(cell, sizes, extras, bias=bias in ("tanh", "relu") or bias)
        if unknown := [*unknown, *extras]:
            raise TypeError(f"{type(self).__name__} takes no argument {unknown[0]!r}")
        self._take_spec(spec)
        self._make_parameters(device, dtype)
        for name in {"bias_ih", "bias_hh"} - set(self._names):
            self.register_parameter(name, None)

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The new h, or (h, c), from input (B, I) or (I,) and the old one."""
        compiling = torch.compiler.is_compiling()
        is_theirs = self._is_stock and self.backend == "auto" and (compiling or not _private.is_intercepted())
        # In a half type they would round a gated cell's states at every step, which stops a slow unit.
        if is_theirs and not (self._is_gated and _is_half(input)):
            return super().forward(input, hx)
        passed = input, hx, None, None, None, None, 0, None
        _, *states = (
            _call.checked(self, self._in_use(), *passed) if compiling else _call.guarded(self, *passed)
        )
        return tuple(states) if len(states) > 1 else states[0]

    def _name_of(self, key: str) -> str:
        return key.removesuffix("_l0")

    def _take_spec(self, spec: Spec) -> None:
        super()._take_spec(spec)
        vars(self).update(input_size=spec.input_size, hidden_size=spec.hidden_size, bias=spec.bias != "none")
        self._is_stock = spec == Spec(spec.cell, spec.input_size, spec.hidden_size, bias=spec.bias != "none")
        self._is_gated = spec.num_gates > 1

    def _options(self) -> tuple[Any, ...]:
        return False, 0.0, 0.0, 0.0, self.backend, "all", None


class LSTMCell(CellBase, torch.nn.LSTMCell):
    """`torch.nn.LSTMCell`. `extras` are the fields of `cuprnn.Spec` that vary an LSTM, and `backend`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool | str = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **extras: Any,
    ) -> None:
        super().__init__("lstm", (input_size, hidden_size), bias, device, dtype, extras)


class GRUCell(CellBase, torch.nn.GRUCell):
    """`torch.nn.GRUCell`. `extras` are the fields of `cuprnn.Spec` that vary a GRU, and `backend`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool | str = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **extras: Any,
    ) -> None:
        super().__init__("gru", (input_size, hidden_size), bias, device, dtype, extras)


class RNNCell(CellBase, torch.nn.RNNCell):
    """`torch.nn.RNNCell`. `extras` are the fields of `cuprnn.Spec` that vary a plain RNN, and `backend`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool | str = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: torch.dtype | None = None,
        **extras: Any,
    ) -> None:
        super().__init__(plain_rnn(nonlinearity), (input_size, hidden_size), bias, device, dtype, extras)
        vars(self)["nonlinearity"] = extras.get("activation") or nonlinearity


def _is_half(input: object) -> bool:
    return isinstance(input, Tensor) and (input.dtype.itemsize == 2 or autocast_dtype(input) is not None)
