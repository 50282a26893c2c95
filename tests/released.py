"""What a release promises, read from whichever cuprnn is imported. Run it in a release to record that.

python tests/released.py tests/data
"""

import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np

import cuprnn
from cuprnn.cli import main

MODULES = ("", ".convert", ".functional", ".layers", ".packing", ".spec", ".weights", ".torch", ".jax")
_DEEP = {"num_layers": 2, "bidirectional": True}
_SEEDED = {
    "lstm": {"peephole": True, "layer_norm": True, "learned_state": True, "proj_size": 3, **_DEEP},
    "gru": {"reset_after": False, **_DEEP},
    "rnn_relu": {"num_layers": 3, "reverse": True, "bias": "input"},
}


def parameters_of(function):
    """[name, kind, default] for each. It is `None` for what is not called."""
    if not (inspect.isfunction(function) or inspect.ismethod(function) or inspect.isclass(function)):
        return None
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in found
    ]


def signatures(module):
    """Of a module's public names, and of the members that cuprnn gives its classes."""
    package, found = importlib.import_module(f"cuprnn{module}"), {}
    for name in package.__all__:
        value = getattr(package, name)
        found[name] = parameters_of(value)
        owners = [each for each in getattr(value, "__mro__", ()) if each.__module__.startswith("cuprnn")]
        for member in sorted({member for each in owners for member in vars(each) if member[0] != "_"}):
            found[f"{name}.{member}"] = parameters_of(getattr(value, member))
    return found


def flags():
    return {
        name: sorted(
            flag for each in command.params for flag in each.opts + each.secondary_opts if flag[0] == "-"
        )
        for name, command in {"": main, **main.commands}.items()
    }


def seeded(**options):
    """The weights that seeds give, and results that depend on every kind of random mask."""
    x, found = np.sin(np.arange(60.0)).reshape(5, 4, 3), {}
    rates = {"dropout": 0.3, "recurrent_dropout": 0.2, "zoneout": 0.25}
    for cell, spec in _SEEDED.items():
        w = cuprnn.init(cell, 3, 4, dtype="float64", seed=7, **spec)
        y, _, tape = cuprnn.forward(w, x, lengths=[2, 5, 0, 4], seed=2**40 + 11, **rates, **options)
        found |= {f"{cell} w": w.flat, f"{cell} y": y, f"{cell} dw": cuprnn.backward(tape, np.cos(y))[0].flat}
    layer = cuprnn.layers.LSTM(3, 4, 2, dtype="float64", seed=5, **rates, **options)
    first, _, second = layer(x)[0], layer.eval()(x), layer.train()(x)[0]
    return found | {"layer y": np.stack([first, second])}


def _record(folder, version):
    interface = {"modules": {module: signatures(module) for module in MODULES}, "flags": flags()}
    lines = json.dumps(interface).replace("]], ", "]],\n")
    (folder / f"interface_{version}.json").write_text(lines + "\n")
    np.savez(folder / f"seeded_{version}.npz", **seeded())

    w = cuprnn.Weights.zeros(cuprnn.Spec("lstm", 2, 3, peephole=True))
    w.flat = np.sin(np.arange(w.flat.size))
    packed = cuprnn.pack_sequence([np.ones((1, 2), "float32"), np.ones((3, 2), "float32")])
    values = {
        "spec": w.spec,
        "packed": packed,
        "state": cuprnn.infer(w, packed)[1],
        "half": w.to(dtype="bfloat16"),
    }
    (folder / f"values_{version}.pickle").write_bytes(pickle.dumps(values))
    (folder / f"params_{version}.pickle").write_bytes(pickle.dumps(cuprnn.jax.Params.from_weights(w)))


if __name__ == "__main__":
    _record(Path(sys.argv[1]), ".".join(cuprnn.__version__.split(".")[:2]))
