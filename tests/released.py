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


class Own(cuprnn.Cell):
    """It has noise, a tap, constants, reductions and slices, for a stored trace to hold."""

    states = ("h", "c")

    def parameters(self, inputs, hidden):
        return {"W": (2 * hidden, inputs), "R": (hidden, hidden), "b": (hidden,), "gain": ()}

    def step(self, w, x, h, c):
        cells = cuprnn.cells
        z, n = np.split(x @ w["W"].T, 2, axis=-1)
        n = cells.tap("drive", cells.layer_norm(n + h @ (w["R"] * np.tri(3)) + w["b"]))
        c = np.where(z > 0, c, np.hypot(c, n) - n.max(axis=-1, keepdims=True)) + 0.1 * cells.normal(h)
        mixed = np.logaddexp(np.roll(c, 1, axis=-1), n % 0.7) - n.mean(axis=-1, keepdims=True)
        return cells.sigmoid(z) * np.tanh(cells.stop_gradient(w["gain"]) * mixed), c


def results_of(w):
    """y and dw, side by side."""
    y, _, tape = cuprnn.forward(w, np.sin(np.arange(16.0)).reshape(4, 2, 2), seed=3, backend="reference")
    return np.concatenate([y.ravel(), cuprnn.backward(tape, np.cos(y))[0].flat])


def _record_cells(folder, version):
    """`Own` is in `__main__` here, so its pickle holds the trace. That of the catalogue's holds the class."""
    cells = {"own": Own(), "catalogue": cuprnn.cells.LeakyRNN(connections=np.tri(3))}
    models = {name: cuprnn.init(cell, 2, 3, dtype="float64", seed=1, **_DEEP) for name, cell in cells.items()}
    cuprnn.save(models["own"], folder / f"cell_{version}.safetensors")
    saved = {name: (w, results_of(w)) for name, w in models.items()}
    (folder / f"cells_{version}.pickle").write_bytes(pickle.dumps(saved))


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
    _record_cells(folder, version)


if __name__ == "__main__":
    _record(Path(sys.argv[1]), ".".join(cuprnn.__version__.split(".")[:2]))
