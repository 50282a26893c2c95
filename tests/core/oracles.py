"""Other ways to a case's results, and the lists of cases that several tests go through."""

import numpy as np
import pytest

import cuprnn
from tests.support import CPU, assert_results_close, forward, host, named, run, widened

LENGTHS = [3, 7, 0, 1, 5]  # for `random_case`'s seven steps of five sequences
DEEP = {"num_layers": 2, "bidirectional": True}

# Each is a cell, and the settings of `random_case`.
LAYOUTS = [
    ("lstm", {"reverse": True, "num_layers": 2}),
    ("gru", {"merge": "sum", **DEEP}),
    ("lstm", {"merge": "mul", **DEEP}),
    ("gru", {"merge": ("mean", "concat"), **DEEP}),
    ("gru", {"bias": "input", **DEEP}),
    ("gru", {"bias": "recurrent", **DEEP}),
    ("lstm", {"bias": "none", **DEEP}),
    ("gru", {"skip_input": True, "input_size": 24, **DEEP}),
    ("lstm", {"skip_input": True, "input_size": 24}),
    ("lstm", {"output": "last", **DEEP}),
    ("gru", {"output": "last", "merge": "mul", **DEEP}),
    ("lstm", {"batch_first": True, **DEEP}),
    ("lstm", {"dropout": 0.3, "num_layers": 3, "bidirectional": True}),
]
VARIANTS = [
    ("lstm", {"mask": True}),
    ("gru", {"mask": True}),
    ("lstm", {"reset": True}),
    ("gru", {"reset": True}),
    ("lstm", {"reset": True, "learned_state": True}),
    ("lstm", {"recurrent_dropout": 0.3}),
    ("gru", {"recurrent_dropout": 0.3}),
    ("lstm", {"zoneout": 0.3}),
    ("gru", {"zoneout": 0.3}),
    ("gru", {"reset_after": False}),
    ("lstm", {"peephole": True}),
    ("lstm", {"cell_clip": 0.4}),
    ("lstm", {"layer_norm": True}),
    ("gru", {"layer_norm": True}),
    ("rnn_tanh", {"layer_norm": True}),
    ("lstm", {"activation": "softsign", "gate_activation": "hard_sigmoid_5"}),
    ("gru", {"activation": "relu", "gate_activation": "hard_sigmoid_6"}),
    ("lstm", {"activation": "identity", "gate_activation": "tanh"}),
    ("rnn_tanh", {"activation": "sigmoid"}),
]
EVERY_OPTION = {"mask": True, "reset": True, "dropout": 0.2, "recurrent_dropout": 0.2, "zoneout": 0.2}
MIXTURES = [
    ("lstm", EVERY_OPTION | {"learned_state": True, "peephole": True, "cell_clip": 0.8, "layer_norm": True}),
    (
        "gru",
        EVERY_OPTION | {"learned_state": True, "reset_after": False, "merge": "mul", "batch_first": True},
    ),
    ("rnn_relu", EVERY_OPTION | {"skip_input": True, "input_size": 24, "output": "last"}),
]


def each(cases):
    """Parametrise a test's `cell` and `settings`."""
    names = ["-".join([cell, *(f"{key}={value}" for key, value in kept.items())]) for cell, kept in cases]
    return pytest.mark.parametrize(("cell", "settings"), cases, ids=names)


def assert_gradients_match_differences(case, step=1e-6):
    """A central difference along a random direction in each parameter, in x and in the state."""
    case, rng = case.to(CPU), np.random.default_rng(5)
    gradients = run(case, CPU)

    def loss():
        y, state, _ = forward(case)
        pairs = zip((y, *state), (case.dy, *case.dstate), strict=True)
        return sum(np.vdot(value, weight) for value, weight in pairs if value is not None)

    inputs = {"dx": case.x} | dict(zip(("dh", "dc"), case.state or (), strict=False))
    for name, array in (inputs | {f"dw.{name}": view for name, view in case.w.items()}).items():
        if array is None:
            continue
        start, direction, losses = array.copy(), rng.standard_normal(array.shape), []
        for sign in (1, -1):
            array[...] = start + sign * step * direction
            losses.append(loss())
        array[...] = start
        slope = (losses[0] - losses[1]) / (2 * step)
        assert np.vdot(gradients[name], direction) == pytest.approx(slope, rel=1e-6, abs=1e-7), name


def assert_equals_pieces_run_apart(case, target):
    """`lengths`, `mask` and `reset` against plain calls, one for each piece of each sequence."""
    results = run(case, target)
    exact = widened(case)
    expected = {name: np.zeros_like(value) for name, value in results.items()}
    for sequence in range(case.x.shape[1]):
        _add_sequence(exact, sequence, expected)
    assert_results_close(results, expected, case)


def _add_sequence(case, b, totals):
    spec, options = case.w.spec, case.options
    length = options["lengths"][b] if "lengths" in options else len(case.x)
    cuts = np.flatnonzero(options["reset"][:length, b]) if "reset" in options else []
    pieces = np.split(np.arange(length), cuts)
    backwards = np.tile([spec.reverse, True][: spec.directions], spec.num_layers)[:, None]
    # A cut before step 0 leaves an empty piece, which only the forward direction visits.
    first_visited = np.where(backwards, len(pieces) - 1, 0)
    last_visited = np.where(backwards, int(len(cuts) > 0 and cuts[0] == 0), len(pieces) - 1)
    parts = "hc" if spec.cell == "lstm" else "h"

    for index, steps in enumerate(pieces):
        steps = steps[options["mask"][steps, b]] if "mask" in options else steps
        starts, ends = first_visited == index, last_visited == index
        state, dstate = [], []
        for part, given, gradient in zip(parts, case.state, case.dstate, strict=False):
            fresh = case.w[f"{part}0"][:, 0] if spec.learned_state else 0
            state.append(np.where(starts, given[:, b], fresh)[:, None])
            dstate.append(np.where(ends, gradient[:, b], 0)[:, None])
        y, final, tape = cuprnn.forward(case.w, case.x[steps, b, None], state)
        piece = named(y, final, *cuprnn.backward(tape, case.dy[steps, b, None], dstate))
        totals["y"][steps, b], totals["dx"][steps, b] = piece["y"][:, 0], piece["dx"][:, 0]
        for name in case.w:
            totals[f"dw.{name}"] += piece[f"dw.{name}"]
        for part in parts:
            totals[part][:, b] += ends * piece[part][:, 0]
            totals[f"d{part}"][:, b] += starts * piece[f"d{part}"][:, 0]
            if spec.learned_state:
                totals[f"dw.{part}0"][:, 0] += ~starts * piece[f"d{part}"][:, 0]


def filled(w, **parameters):
    """Weights like `w` that are zero but for these parameters."""
    other = cuprnn.Weights.zeros(w.spec, dtype=w.dtype)
    for name, value in parameters.items():
        other[name] = value
    return other


def assert_zero(array):
    assert host(array).size
    assert not host(array).any()
