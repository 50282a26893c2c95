"""One layer's JSON: which parameters it stores, and for a recurrent one, which function it computes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from cuprnn.convert._assemble import Fields
from cuprnn.convert._guards import Damaged, check_depth, checked_shape
from cuprnn.convert._layouts import dl4j as layout
from cuprnn.convert._wiring import Mask, Wiring
from cuprnn.spec import Spec

Settings = dict[str, Any]

# Kinds are in lower case and without "Layer", where the old short names and the class names agree.
_RECURRENT = ("lstm", "graveslstm", "gravesbidirectionallstm", "simplernn")
_WRAPPERS = ("frozen", "frozenlayerwithbackprop", "maskzero", "lasttimestep", "timedistributed")
_DENSE = ("dense", "output", "rnnoutput", "embedding", "embeddingsequence")
_CONVOLUTIONS = ("convolution", "convolution1d", "convolution2d")
_MERGES = {"CONCAT": "concat", "ADD": "sum", "MUL": "mul", "AVERAGE": "mean"}


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    order: Literal["C", "F"] = "F"


@dataclasses.dataclass(frozen=True)
class Layer:
    """`parameters` is in the order stored, and `None` if not known. Only recurrent layers have a `spec`."""

    kind: str
    parameters: Sequence[Parameter] | None
    spec: Spec | None = None
    unsupported: Mapping[str, str] = dataclasses.field(default_factory=dict)
    wiring: Wiring = dataclasses.field(default_factory=Wiring)
    does_nothing: bool = False


def typed(value: object) -> tuple[str, Settings]:
    """The class and the fields, in lower case, of `{"@class": name, ...}`, `{name: {...}}` or a bare name."""
    if isinstance(value, str):
        name, fields = value, {}
    elif isinstance(value, dict) and "@class" in value:
        name, fields = value["@class"], value
    elif isinstance(value, dict) and len(value) == 1:
        ((name, fields),) = value.items()
    else:
        raise Damaged("configuration.json has a layer or an activation without a type")
    return name.rpartition(".")[2], {key.lower(): field for key, field in fields.items()}


def describe(value: object, has_parameters: bool, depth: int = 0) -> Layer:
    check_depth(depth)
    name, fields = typed(value)
    kind = name.lower().removesuffix("layer")
    if kind in _WRAPPERS:
        inner = describe(fields.get("underlying") or fields["layer"], has_parameters, depth + 1)
        wiring = dataclasses.replace(inner.wiring, last_only=inner.wiring.last_only or kind == "lasttimestep")
        if kind == "maskzero":
            mask = Mask(name, float(fields.get("maskingvalue", 0)), skipped="reset")
            wiring = dataclasses.replace(wiring, mask=mask)
        return dataclasses.replace(inner, wiring=wiring)
    if kind == "bidirectional":
        forward, backward = (describe(fields[key], has_parameters, depth + 1) for key in ("fwd", "bwd"))
        if forward.spec is None or forward.spec.bidirectional:
            return Layer(f"{name}({forward.kind})", None)
        if backward.spec != forward.spec:
            raise Damaged(f"the directions of a layer differ: {forward.spec} and {backward.spec}")
        return _both_ways(forward, layout.BIDIRECTIONAL, _MERGES[fields.get("mode", "CONCAT")])
    if kind in _RECURRENT:
        layer = _recurrent(name, kind, fields)
        return _both_ways(layer, layout.GRAVES_BIDIRECTIONAL, "sum") if "bidirectional" in kind else layer
    parameters = _feed_forward(kind, fields)
    function = fields.get("activationfn") or fields.get("activationfunction") or "identity"
    does_nothing = kind == "dropout" or (kind == "activation" and _activation(function)[0] == "identity")
    return Layer(
        name, parameters if parameters is not None or has_parameters else (), does_nothing=does_nothing
    )


def _sizes(fields: Settings) -> tuple[int, ...]:
    return checked_shape([fields.get("nin"), fields.get("nout")], f"the layer {fields.get('layername')!r}")


def _recurrent(name: str, kind: str, fields: Settings) -> Layer:
    inputs, size = _sizes(fields)
    simple, peephole = kind == "simplernn", kind.startswith("graves")
    width = size if simple else 4 * size
    has_bias = fields.get("usebias", True) or not simple
    layer_norm = simple and fields.get("haslayernorm", False)
    parameters = [Parameter("W", (inputs, width)), Parameter("RW", (size, width + 3 * peephole))]
    parameters += [Parameter("b", (width,))] * has_bias + [Parameter("g", (2 * size,))] * layer_norm

    stated = {
        "activation": fields.get("activationfn") or fields.get("activationfunction"),
        "gate_activation": None if simple else fields.get("gateactivationfn"),  # once always the sigmoid
    }
    activations: Fields = {}
    unsupported = {}
    for field, function in stated.items():
        if function is not None:
            activations[field], label = _activation(function)
            if activations[field] is None:
                unsupported[field] = f"it is {label}"
    if stated["activation"] is None:
        unsupported["activation"] = "the configuration names none, so pass it"
    spec = Spec(
        "rnn_tanh" if simple else "lstm",
        inputs,
        size,
        bias="input" if has_bias else "none",
        peephole=peephole,
        layer_norm=layer_norm,
        layer_norm_eps=layout.LAYER_NORM_EPS,
        **activations,
    )
    wiring = Wiring(axes="BTI" if fields.get("rnndataformat") == "NWC" else "BIT")
    return Layer(name, parameters, spec, unsupported, wiring)


def _activation(function: object) -> tuple[str | None, str]:
    """cuprnn's name for an activation if it has one, and Deeplearning4j's."""
    name, fields = typed(function)
    changed = [key for key in ("max", "threshold", "negativeslope") if fields.get(key)]
    if changed := changed + ["alpha"] * (fields.get("alpha", 1) != 1):
        return None, f"{name} with {' and '.join(changed)}"
    return layout.ACTIVATIONS.get(name.lower().removeprefix("activation")), name


def _both_ways(layer: Layer, names: Sequence[str], merge: str) -> Layer:
    assert layer.spec is not None and layer.parameters is not None
    return dataclasses.replace(
        layer,
        parameters=[one._replace(name=name.format(one.name)) for name in names for one in layer.parameters],
        spec=dataclasses.replace(layer.spec, bidirectional=True, merge=merge),
    )


def _feed_forward(kind: str, fields: Settings) -> list[Parameter] | None:
    """The parameters of the common layers, which a recurrent layer's place in the vector depends on."""
    if kind not in (*_DENSE, *_CONVOLUTIONS, "batchnormalization"):
        return None
    inputs, outputs = _sizes(fields)
    bias = [Parameter("b", (outputs,))] if fields.get("hasbias", True) else []
    if kind in _DENSE:
        gains = [Parameter("g", (outputs,))] if fields.get("haslayernorm") else []
        return [Parameter("W", (inputs, outputs)), *bias, *gains]
    if kind in _CONVOLUTIONS:
        kernel = checked_shape(fields["kernelsize"], "a convolution")
        return [*bias, Parameter("W", (outputs, inputs, *kernel), "C")]
    learned = () if fields.get("lockgammabeta") else ("gamma", "beta")
    spread = "log10stdev" if fields.get("uselogstd") else "var"
    return [Parameter(name, (outputs,)) for name in (*learned, "mean", spread)]
