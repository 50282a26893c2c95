"""ONNX's activations: a name, and for some an alpha and a beta from two lists that all of them share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuprnn.convert._formats.onnx.tensor import Attributes

FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "tanh": ("Tanh",),
    "sigmoid": ("Sigmoid",),
    "relu": ("Relu",),
    "softsign": ("Softsign",),
    "identity": ("Affine", 1.0, 0.0),
    "hard_sigmoid_5": ("HardSigmoid", 1 / 5, 0.5),
    "hard_sigmoid_6": ("HardSigmoid", 1 / 6, 0.5),
    "sparse_sigmoid": ("HardSigmoid", 0.5, 0.5),
    "elu": ("Elu", 1.0),
    "leaky_relu": ("LeakyRelu", 0.2),
    "softplus": ("Softplus",),
}
_OTHER_SPELLINGS = [("tanh", ("ScaledTanh", 1.0, 1.0)), ("relu", ("LeakyRelu", 0.0))]
_OTHER_SPELLINGS += [("relu", ("ThresholdedRelu", 0.0)), ("identity", ("LeakyRelu", 1.0))]
_DEFAULTS = {  # alpha, and beta where there is one
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
}


def names_in(attributes: Attributes) -> list[str]:
    """A node's activations by the names that `Spec` has, or else as ONNX spells them."""
    lists = [iter(attributes.get(f"activation_{letter}", ())) for letter in ("alpha", "beta")]
    names = []
    for function in map(bytes.decode, attributes.get("activations", ())):
        defaults = _DEFAULTS.get(function.lower(), ())
        numbers = [next(values, default) for values, default in zip(lists, defaults, strict=False)]
        matches = (
            name
            for name, (known, *wanted) in (*FUNCTIONS.items(), *_OTHER_SPELLINGS)
            if known.lower() == function.lower() and np.allclose(numbers, wanted, rtol=1e-6, atol=0)
        )
        names.append(next(matches, f"{function}({', '.join(f'{n:g}' for n in numbers)})"))
    return names


def attributes_for(names: Sequence[str]) -> dict[str, list[object]]:
    """The attributes of a node with these activations."""
    functions = [FUNCTIONS[name] for name in names]
    keys = ("activations", "activation_alpha", "activation_beta")
    columns = {key: [f[index] for f in functions if index < len(f)] for index, key in enumerate(keys)}
    return {key: column for key, column in columns.items() if column}
