"""Weights from and to Flax modules, in linen and in nnx."""

import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cuprnn._arrays import DType
from cuprnn._errors import Unsupported
from cuprnn.convert._assemble import Fields
from cuprnn.convert._flax_tree import SIDES, find_layers, live_leaves
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import require
from cuprnn.convert._layouts import to_arrays
from cuprnn.convert._load import AssumptionWarning, guesses
from cuprnn.convert._network import in_sequence
from cuprnn.convert._paths import Parts
from cuprnn.convert._pick import pick
from cuprnn.convert._select import Choice
from cuprnn.convert._wiring import Other
from cuprnn.spec import ACTIVATIONS, Spec, activations_of
from cuprnn.stack import Stack
from cuprnn.weights import Weights

_CLASSES = {4: "OptimizedLSTMCell", 3: "GRUCell", 1: "SimpleCell"}
_FUNCTION_FIELDS = {"activation": "activation_fn", "gate_activation": "gate_fn", "merge": "merge_fn"}
_PROBE = np.array([[-1e3, -7, -2.7, -1, -0.2, 0, 0.3, 1.5, 2.7, 7, 1e3]], np.float32)


def from_flax(
    source: object, variables: object = None, *, layer: Choice = None, device: str = "cpu", **overrides: Any
) -> Weights | Stack:
    """A copy of the weights of Flax's LSTM, GRU or simple cells.

    Args:
        source: An nnx module, a linen module, or only a tree of parameters from either.
        variables: A linen module's variables.
        layer: As in `load`. Only a `Sequential` shows that its layers run in turn.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`.
        **overrides: Fields of `Spec` that replace what the module says or what was assumed.

    Raises:
        Unsupported: The module does something that `Spec` cannot express.

    Warns:
        AssumptionWarning: Only a module knows its activations and direction; a tree does not.
    """
    module = None if isinstance(source, Mapping) else source
    leaves = live_leaves(source if module is None else _parameters(module, variables))
    contents = find_layers(leaves | _shared_sides(module, leaves), functools.partial(_refine, module))
    w, chosen, _ = pick(contents._replace(layers=_wired(module, contents)), layer, overrides)
    for guess in guesses(chosen):
        warnings.warn(guess, AssumptionWarning, stacklevel=2)
    return w.to(device)


def to_flax(w: Weights, api: str = "linen", *, time_major: bool = False) -> Any:
    """A Flax module with a copy of the weights: an `RNN`, a `Bidirectional`, or a `Sequential` of them.

    Args:
        w: The weights.
        api: `"linen"` gives the pair `module, variables`, and `"nnx"` a module.
        time_major: The module takes x as (T, B, I) rather than (B, T, I).

    Raises:
        Unsupported: Flax cannot express `w.spec`. The message names the fields.
    """
    tree, spec = to_arrays(w, "flax", api=api), w.spec
    flax, jax = require(f"flax.{api}", "to_flax", "flax"), require("jax", "to_flax", "flax")
    if jax.dtypes.canonicalize_dtype(w.dtype) != w.dtype:
        raise Unsupported(f"JAX cannot express dtype={w.dtype.name!r} without jax_enable_x64; use w.to()")
    tree = jax.tree.map(jax.numpy.asarray, tree)
    layers = [_layer(flax, spec, index, w.dtype, time_major) for index in range(spec.num_layers)]
    if api == "linen":
        return flax.Sequential(layers) if len(layers) > 1 else layers[0], {"params": tree}
    module = flax.Sequential(*layers) if len(layers) > 1 else layers[0]
    flax.update(module, tree)
    return module


def _layer(flax: ModuleType, spec: Spec, index: int, dtype: DType, time_major: bool) -> object:
    activation, gate = (_functions("activation")[name] for name in activations_of(spec))
    settings = {"activation_fn": activation, "dtype": dtype, "param_dtype": dtype}
    settings |= {"gate_fn": gate} if spec.num_gates > 1 else {}
    sizes = [spec.hidden_size]
    if flax.__name__.endswith("nnx"):  # it draws weights at once, and cannot draw orthogonal halves
        zeros = flax.initializers.zeros_init()
        settings |= {"rngs": flax.Rngs(0), "kernel_init": zeros, "recurrent_kernel_init": zeros}
        sizes.insert(0, spec.layer_input_size(index))
    cells = [getattr(flax, _CLASSES[spec.num_gates])(*sizes, **settings) for _ in range(spec.directions)]
    rnns = [flax.RNN(cell, time_major=time_major, reverse=spec.reverse, keep_order=True) for cell in cells]
    if not spec.bidirectional:
        return rnns[0]
    return flax.Bidirectional(
        *rnns, merge_fn=_functions("merge")[spec.layer_merge(index)], time_major=time_major
    )


@functools.cache
def _functions(field: str) -> dict[str, Callable[..., ArrayLike]]:
    """The JAX function for each value of a field of `Spec`."""
    jax = require("jax", "converting a Flax module", "flax")
    if field == "merge":
        return {
            "concat": lambda a, b: jax.numpy.concatenate([a, b], -1),
            "sum": jax.numpy.add,
            "mul": jax.numpy.multiply,
            "mean": lambda a, b: (a + b) / 2,
        }
    spelled = {
        "softsign": jax.nn.soft_sign,
        "identity": lambda x: x,
        "hard_sigmoid_5": lambda x: jax.numpy.clip(x / 5 + 0.5, 0, 1),
        "hard_sigmoid_6": jax.nn.hard_sigmoid,
        "gelu": functools.partial(jax.nn.gelu, approximate=False),
        "leaky_relu": functools.partial(jax.nn.leaky_relu, negative_slope=0.2),
        "exponential": jax.numpy.exp,
        "soft_shrink": lambda x: x - jax.numpy.clip(x, -0.5, 0.5),
        "hard_shrink": lambda x: jax.numpy.where(abs(x) <= 0.5, 0, x),
        "tanh_shrink": lambda x: x - jax.numpy.tanh(x),
    }
    return {name: spelled.get(name) or getattr(jax.nn, name) for name in ACTIVATIONS}


def _recognised(field: str, function: Callable[..., ArrayLike]) -> str | None:
    """A function's name in `Spec`, found from its values, since it may well be a lambda."""
    arguments = (_PROBE, 1 + _PROBE[:, ::-1] / 3) if field == "merge" else (_PROBE,)
    values = np.asarray(function(*arguments))
    for name, known in _functions(field).items():
        wanted = np.asarray(known(*arguments))
        if values.shape == wanted.shape and np.allclose(values, wanted, rtol=1e-6, atol=1e-6):
            return name
    return None


def _parameters(module: object, variables: object) -> object:
    nnx, linen = (require(f"flax.{api}", "from_flax", "flax") for api in ("nnx", "linen"))
    if isinstance(module, nnx.Module):
        return nnx.state(module, nnx.Param) if variables is None else variables
    if not isinstance(module, linen.Module):
        raise TypeError(f"source must be a Flax module or a tree of parameters; got {type(module).__name__}")
    if variables is None and module.scope is None:
        raise TypeError("a linen module holds no weights; call from_flax(module, variables)")
    return module.variables if variables is None else variables


def _module_at(module: object, path: Parts) -> object:
    """The submodule that owns the parameters at `path`, or `None` if it exists only during a call."""
    for key in path[1:] if path[:1] == ("params",) else path:
        listed = re.fullmatch(r"(?:(.+)_)?(\d+)", key)  # `layers/0` in nnx, `layers_0` in linen
        if module is None or hasattr(module, key) or not listed:
            module = getattr(module, key, None)
            continue
        items: Any = getattr(module, listed[1], None) if listed[1] else module
        module = items[int(listed[2])] if hasattr(items, "__getitem__") else None
    return module


def _shared_sides(module: object, leaves: Mapping[Parts, Stored]) -> dict[Parts, Stored]:
    """The other direction's parameters, where a `Bidirectional` runs one cell both ways."""
    shared: dict[Parts, Stored] = {}
    for path, leaf in leaves.items():
        if len(path) >= 4 and path[-4] in SIDES:
            forward, backward = (_module_at(module, (*path[:-4], side, "cell")) for side in SIDES)
            if forward is not None and forward is backward:
                shared |= {(*path[:-4], side, *path[-3:]): leaf for side in SIDES}
    return shared


def _refine(module: object, path: Parts, found: Found) -> Found:
    live = _module_at(module, path)
    if live is None:
        return found
    functions = {
        field: getattr(live, name) for field, name in _FUNCTION_FIELDS.items() if hasattr(live, name)
    }
    fields: Fields = {field: _recognised(field, function) for field, function in functions.items()}
    refused = {field: f"it is {functions[field]!r}" for field, name in fields.items() if name is None}
    if getattr(live, "residual", False):
        refused["residual"] = "the cell adds h before its activation"
    if not found.spec.bidirectional:
        rnn = _module_at(module, path[:-1]) if path[-1:] == ("cell",) else None
        fields["reverse"] = bool(getattr(rnn, "reverse", False))
    found = found.respecified(**{field: value for field, value in fields.items() if field not in refused})
    return found.adding(unsupported=refused)


def _wired(module: Any, contents: Contents) -> Sequence[Found]:
    """With the wiring of a `Sequential`. A bare tree counts as one if it numbers nothing but the layers."""
    layers = {found.name.replace("_", "/"): found for found in contents.layers}
    if module is None:
        is_whole = (
            list(layers) == [f"layers/{index}" for index in range(len(layers))] and not contents.tensors
        )
        return in_sequence(contents.layers) if is_whole else contents.layers
    if type(module).__name__ != "Sequential":
        return contents.layers
    model: list[Found | Other] = []
    for index, member in enumerate(module.layers):
        if found := layers.pop(f"layers/{index}", None):
            flips_y = found.spec.reverse and not getattr(member, "keep_order", True)
            model.append(
                found.rewired(flips_y=flips_y, axes="TBI" if getattr(member, "time_major", False) else "BTI")
            )
        elif type(member).__name__ != "Dropout":
            model.append(Other(f"layers/{index}", getattr(member, "__name__", type(member).__name__)))
    return contents.layers if layers else in_sequence(model)
