"""Those cases of `tests.core.test_tensors` in which a front end has work of its own."""

import pytest

import cuprnn

# A front end's own work is the same on every back end, and the reference compiles nothing.
BACKENDS = {"cpu": "reference", "cuda": "fused"}

_QUICK = [("attention", "everything")]
_SLOW = [
    *(("attention", which) for which in ("only_y", "last", "shared", "own_x", "one_step")),
    *(("fast_weights", which) for which in ("sum", "own_x")),
    ("generator", "ensemble"),
    ("lstm", "mul"),
]
_ON_A_GPU = [*_QUICK, ("generator", "ensemble")]  # each compiles for some seconds
CASES = [(*each, "cpu") for each in _QUICK]
CASES += [pytest.param(*each, "cpu", marks=pytest.mark.slow) for each in _SLOW]
CASES += [pytest.param(*each, "cuda", marks=pytest.mark.gpu) for each in _ON_A_GPU]
each_checkpoint = pytest.mark.parametrize(
    ("cell", "settings"),
    [
        pytest.param("attention", {"checkpoint": 3}, marks=pytest.mark.slow, id="outputs"),
        pytest.param("lstm", {"checkpoint": True, "output": "last"}, id="last"),
    ],
)


class Counter(cuprnn.Cell):
    """Its second state has no axis but the batch's."""

    states = ("h", "count")

    def parameters(self, inputs, hidden):
        return {}

    def state_sizes(self, inputs, hidden):
        return hidden, ()

    def step(self, w, x, h, count):
        return 0 * h + count[:, None], count + x[:, 0]


def without_dstate(results):
    """Where no state is passed, a framework has nothing to give its gradient to."""
    return {name: each for name, each in results.items() if not name.startswith(("dstate", "dh", "dc"))}
