"""The graph's operations on tensors, against NumPy and finite differences."""

import numpy as np
import pytest

from cuprnn._compiler import graph
from cuprnn._compiler.evaluate import Evaluator
from cuprnn._compiler.gradient import gradients
from cuprnn._compiler.graph import ROWS

A, M = graph.leaf(("x",), (ROWS, "S", 3, 4)), graph.leaf(("parameter", "m"), (1, 1, 3, 4))
SIZES = {"S": 5}
PICKS = np.array([2.0, 0, 2, -7, 9, np.nan]).reshape(1, 1, 6, 1)
CLAMPED = [2, 0, 2, 0, 2, 0]

CASES = {
    "reshape": (graph.reshape(A * M, (ROWS, "S", 2, 6)), lambda a, m: (a * m).reshape(2, 5, 2, 6)),
    "permute": (graph.permute(A + M, (0, 2, 3, 1)), lambda a, m: (a + m).transpose(0, 2, 3, 1)),
    "flip": (graph.flip(graph.flip(A, 1) * M, 3), lambda a, m: (a[:, ::-1] * m)[..., ::-1]),
    "cut and join": (
        graph.concatenate([graph.cut(A, 1, 3, 2), A * M], 2),
        lambda a, m: np.concatenate([a[:, :, 1:3], a * m], 2),
    ),
    "mean": (graph.mean(A * M, 1), lambda a, m: (a * m).mean(1, keepdims=True)),
    "max": (graph.reduce("max", A * M, 2), lambda a, m: (a * m).max(2, keepdims=True)),
    "prod": (graph.reduce("prod", A + M * 0, 3), lambda a, m: a.prod(3, keepdims=True)),
    "contract": (graph.contract(A, M, [3]), lambda a, m: (a * m).sum(3, keepdims=True)),
    "contract one side": (graph.contract(M, A, [1, 2]), lambda a, m: (a * m).sum((1, 2), keepdims=True)),
    "iota": (A * M * graph.iota(A.shape, 1), lambda a, m: a * m * np.arange(5)[:, None, None]),
    "take": (graph.take(A * M, graph.array(PICKS), 2), lambda a, m: (a * m)[:, :, CLAMPED]),
    "take from a table": (
        graph.take(M, graph.apply("less", A, 0) * 2, 2) * A,
        lambda a, m: np.take_along_axis(m, (a < 0) * 2, 2) * a,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    (node, expected), rng = CASES[name], np.random.default_rng(0)
    values = [rng.standard_normal((2, 5, 3, 4)), rng.standard_normal((1, 1, 3, 4))]
    if name == "prod":
        values[0][0, 0, 0, 1] = values[0][1, 1, 1, :2] = 0
    g, dy = graph.leaf(("dy",), node.shape), rng.standard_normal(expected(*values).shape)
    roots, leaves = [node, *gradients([(node, g)], [A, M])], {A: values[0], M: values[1], g: dy}
    found = Evaluator(roots, np, np.float64)(leaves, 2, SIZES)
    np.testing.assert_allclose(found[0], expected(*values), 1e-12, equal_nan=False)
    for index, gradient in enumerate(found[1:]):
        change = rng.standard_normal(values[index].shape)
        ends = ([v + sign * 1e-6 * change * (i == index) for i, v in enumerate(values)] for sign in (1, -1))
        above, below = (np.vdot(expected(*end), dy) for end in ends)
        assert np.vdot(gradient, change) == pytest.approx((above - below) / 2e-6, rel=1e-6, abs=1e-8)
    sized = dict(zip(graph.with_sizes(leaves, SIZES), leaves.values(), strict=True))
    for got, want in zip(
        Evaluator(graph.with_sizes(roots, SIZES), np, np.float64)(sized, 2), found, strict=True
    ):
        np.testing.assert_allclose(got, want, 1e-12, 1e-14, equal_nan=False)


def test_a_named_size_stays_an_axis():
    for shape in [(ROWS, 3, "S", 4), (ROWS, 12), (ROWS, "S", 13)]:
        with pytest.raises(ValueError, match="cannot become"):
            graph.reshape(A, shape)
