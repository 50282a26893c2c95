"""`FlatModule`: the care of the parameters, which layers and cells share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cuprnn import _arrays, weights
from cuprnn._errors import Unsupported
from cuprnn.spec import Spec, is_built_in
from cuprnn.torch._errors import KindError
from cuprnn.torch._memory import FLOAT_DTYPES, from_numpy, to_numpy
from cuprnn.torch._parameters import FlatLayout, names_by_direction
from cuprnn.weights import Weights

SPEC_FIELDS = tuple(field.name for field in dataclasses.fields(Spec) if field.kw_only)
_FIXED = frozenset({"spec", "mode", "nonlinearity", *(field.name for field in dataclasses.fields(Spec))})
DERIVED = ("_layout", "_names", "_groups", "_state_type", "_cell_watch", "_is_stock")


class Group(torch.nn.Module):
    """An inner cell's parameters. It is called only for its hooks, such as those that prune."""

    def forward(self) -> None:
        pass


class FlatModule(torch.nn.Module):
    """Its methods go past those of `torch.nn`'s recurrent classes."""

    spec: Spec
    output: str | tuple[str, ...]
    _layout: FlatLayout
    _is_step = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_layout" in vars(self) and not isinstance(value, Tensor | torch.nn.Module):
            now = vars(self).get(name, vars(self.spec).get(name, getattr(self, name, None)))
            if value != now:
                raise AttributeError(
                    f"{name} is fixed when the module is made. Make a new one with {name}={value!r} and load "
                    "this one's state dict, or give an attribute of your own another name"
                )
        torch.nn.Module.__setattr__(self, name, value)

    def to_weights(self) -> Weights:
        """A copy of the parameters on the CPU, for `cuprnn.save` or the functional API."""
        with torch.no_grad():
            flat = self._layout.join(self._up_to_date(), torch.empty(0, device="cpu"))
        return Weights(self.spec, to_numpy(flat.to("cpu", copy=True).contiguous()))

    def reset_parameters(self) -> None:
        """Draw as `torch.nn` does, from ±1/√H. Gains start at 1; `ln_c_bias` and a learned state at 0.

        A `Cell` may then `initialize` them otherwise.
        """
        bound = weights.initial_bound(self.spec)
        fixed = {self._name_of(name): value for name, value in weights.fixed_values(self.spec).items()}
        for name, parameter in self.named_parameters():
            own = name.removeprefix("parametrizations.").partition(".")[0]
            if own in fixed:
                torch.nn.init.constant_(parameter, fixed[own])
            else:
                torch.nn.init.uniform_(parameter, -bound, bound)
        if weights.has_initializer(self.spec) and not any(each.is_meta for each in self.parameters()):
            w = self.to_weights()
            weights.initialize(w, np.random.default_rng(int(torch.randint(1 << 62, (), device="cpu"))))
            self._copy_in(w)

    def flatten_parameters(self) -> None:
        """Does nothing: a call reads the parameters where they lie."""

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value for name, value in torch.nn.Module.__getstate__(self).items() if name not in DERIVED
        }
        # As plain fields, `cuprnn.load` can read it without running the pickle.
        state["spec"] = dict(vars(self.spec)) if is_built_in(self.spec) else self.spec
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = {name: value for name, value in state.items() if name not in ("_flat", "_were_private")}
        torch.nn.Module.__setstate__(self, own)
        spec = state["spec"]
        self._take_spec(spec if isinstance(spec, Spec) else Spec(**spec))

    def __prepare_scriptable__(self) -> Self:
        raise Unsupported("torch.jit.script cannot compile cuprnn's modules. Call cuprnn.torch.restore first")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The arrays do not show the function, so `cuprnn.load` reads it from the metadata."""
        torch.nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
        if (metadata := getattr(destination, "_metadata", {}).get(prefix[:-1])) is not None:
            fields = dict(vars(self.spec)) if is_built_in(self.spec) else None
            metadata["cuprnn"] = {"spec": fields, "zoneout": float(getattr(self, "zoneout", 0))}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return torch.nn.Module._apply(self, fn, recurse)

    def _replicate_for_data_parallel(self) -> Self:
        return torch.nn.Module._replicate_for_data_parallel(self)

    def _name_of(self, key: str) -> str:
        """The attribute for one of the names in `Weights`."""
        return key

    def _take_spec(self, spec: Spec) -> None:
        vars(self).update(spec=spec, _layout=FlatLayout(spec))
        self._names = list(map(self._name_of, self._layout.names))
        self._groups = list(dict.fromkeys(name.rpartition(".")[0] for name in self._names if "." in name))

    def _make_parameters(self, device: Any, dtype: torch.dtype | None) -> None:
        layout, like = self._layout, torch.empty(0, device=device, dtype=dtype)
        if like.dtype not in FLOAT_DTYPES:
            raise KindError(f"dtype must be float16, bfloat16, float32 or float64; got {like.dtype}")
        if like.is_cpu:  # where too large a request may be granted, and the process killed later
            nbytes = layout.size * like.element_size()
            _arrays.require_memory(nbytes, "cpu", f"{layout.size:,} {like.dtype} weights")
        shapes = dict(zip(layout.names, layout.shapes, strict=True))
        ordered = [name for names in names_by_direction(self.spec) for name in names]
        for name in dict.fromkeys([*ordered, *shapes]):
            *path, own = self._name_of(name).split(".")
            holder: torch.nn.Module = self
            for group in path:
                holder = _group_in(holder, group)
            holder.register_parameter(own, torch.nn.Parameter(like.new_empty(shapes[name])))
        self.reset_parameters()

    def _copy_in(self, w: Weights) -> None:
        values = self._layout.views(from_numpy(_arrays.to_host(w.flat).copy()))
        with torch.no_grad():
            for parameter, value in zip(self._current(), values, strict=True):
                parameter.copy_(value)

    def _current(self) -> list[Any]:
        """The parameters in the layout's order, or what weight norm and the like put in their place."""
        own = self._parameters
        return [own[name] if name in own else attribute_of(self, name) for name in self._names]

    def _in_use(self) -> list[Any]:
        """What a call computes with. A gradient of zeros, unlike none, would let an optimiser decay one."""
        for path in self._groups:
            if (group := attribute_of(self, path))._forward_pre_hooks:
                group()
        parameters = self._current()
        for index, taps in self._layout.constants:
            if isinstance(self.output, str) or not any(name in self.output for name in taps):
                parameters[index] = parameters[index].detach()
        return parameters

    def _up_to_date(self) -> list[Tensor]:
        """`_current`, with what a hook would compute before the next call."""
        places, found = [name.rpartition(".")[::2] for name in self._names], {}
        for path in ("", *self._groups):
            holder = self.get_submodule(path)
            groups = [name for name, each in holder.named_children() if isinstance(each, Group)]
            found[path] = _computed(holder, [name for own, name in places if own == path], groups)
        return [found[path][name] for path, name in places]


def attribute_of(module: torch.nn.Module, path: str) -> Any:
    """`getattr` for a name with dots."""
    found: Any = module
    for name in path.split("."):
        found = getattr(found, name)
    return found


def _group_in(module: torch.nn.Module, name: str) -> torch.nn.Module:
    if not isinstance(module._modules.get(name), Group):
        if hasattr(module, name):
            raise ValueError(
                f"the cell nests parameters under {name!r}, but that is an attribute of a PyTorch module. "
                f"Rename it in the cell's parameters, as to '{name}_cell'"
            )
        module.add_module(name, Group())
    return module.get_submodule(name)


def _computed(holder: torch.nn.Module, names: list[str], groups: Sequence[str]) -> dict[str, Tensor]:
    """Its own parameters, with what a hook would compute before the next call."""
    if holder._parameters.keys() >= set(names):
        return {name: getattr(holder, name) for name in names}
    from cuprnn.convert._live.torch import current_tensors  # slow to import, and rarely needed

    tensors = {
        name: each for name, each in current_tensors(holder).items() if name.split(".")[0] not in groups
    }
    unknown = [name for name in names if name not in tensors]
    if unknown and (holder._forward_pre_hooks or tensors.keys() - names):
        raise Unsupported(
            f"{unknown[0]} seems to be computed at each call, so it may be out of date. "
            "Compute it with torch.nn.utils.parametrize, or assign its value as a Parameter"
        )
    return {name: tensors[name] if name in tensors else getattr(holder, name) for name in names}


def spec_of(
    cell: Any, sizes: tuple[Any, ...], extras: dict[str, Any], needs_input: bool = True, **fields: Any
) -> Spec:
    """The spec, with its other fields taken out of `extras`. `torch.nn`'s modules need an input."""
    fields |= {name: extras.pop(name) for name in SPEC_FIELDS if name in extras}
    flags = {name: as_flag(fields[name]) for name in ("bias", "bidirectional") if name in fields}
    for name, size in zip(("input_size", "hidden_size", "num_layers"), sizes, strict=False):
        may_be_zero = name == "input_size" and size == 0 and not needs_input
        if isinstance(size, int) and size < 1 and not may_be_zero:
            raise KindError(f"{name} must be greater than zero; got {size}")
    if fields.get("proj_size") and cell in ("gru", "rnn_tanh", "rnn_relu"):
        raise ValueError("proj_size argument is only supported for LSTM, not RNN or GRU; leave it out")
    try:
        return Spec(cell, *sizes, **fields | flags)
    except ValueError as error:
        if not isinstance(fields.get("bias", True), str | int | np.integer | np.bool_):
            raise KindError(*error.args) from None
        raise


def plain_rnn(nonlinearity: Any) -> str:
    """The cell's name."""
    if nonlinearity not in ("tanh", "relu"):
        raise KindError(f"Unknown nonlinearity {nonlinearity!r}; it must be one of 'tanh', 'relu'")
    return f"rnn_{nonlinearity}"


def as_flag(value: Any) -> Any:
    """Programs for `torch.nn` pass integers."""
    return bool(value) if isinstance(value, int | np.integer) else value
