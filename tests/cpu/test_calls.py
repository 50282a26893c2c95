"""Prepared calls: what they take, what they leave to Python, and what they prepare anew."""

import ml_dtypes
import numpy as np
import pytest

import cuprnn
from cuprnn._core.operator import operator_for
from cuprnn.backends.batch import full_batch
from cuprnn.backends.cpu import executable
from cuprnn.backends.interface import Signature
from cuprnn.backends.memory import memory_on
from tests.support import COMPILED_CPU, CPU, assert_results_close, check, random_case, run, widened

HALVES = [np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)]


class Copy(cuprnn.Cell):
    """y is x times a vector."""

    def parameters(self, inputs, hidden):
        return {"gain": (hidden,)}

    def step(self, w, x, h):
        return x * w["gain"]


def forward(spec, dtype, parameters, x, **fields):
    """y, from a call that takes these buffers for the weights."""
    operator = operator_for(spec, dtype, "cpu", "infer", backend="cpu")
    y_shape, (h_shape,), *_ = operator.shapes(*x.shape[:2])
    buffers = {**parameters, "x": x, "y": np.empty(y_shape, dtype), "final[0]": np.empty(h_shape, dtype)}
    call, batch = operator.prepare(Signature(tuple(buffers), **fields)), full_batch(*x.shape[:2])
    assert call.forward(memory_on("cpu"), batch, list(buffers.values()), operator.scalars).backend == "cpu"
    return buffers["y"]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_number_is_read_and_rounded_as_numpy_does(dtype):
    """The gains make ties, their neighbours, overflows and denormals. 23 columns take every vector width."""
    unit = float(ml_dtypes.finfo(dtype).eps)
    gain = np.float32([1, 1 + unit / 2, 1 + unit / 2 + 2**-20, 1.5, 0.5, 0.3, 3, 2**-10] * 3)[:23]
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype).repeat(23).reshape(1, -1, 23)
    y = forward(cuprnn.init(Copy(), 23, 23).spec, dtype, {"w": gain}, x, wide_w=True)
    with np.errstate(all="ignore"):
        wide, tiny = x.astype("float32"), np.finfo("float32").tiny
        expected = wide * gain
        expected[(abs(wide) < tiny) | (abs(expected) < tiny)] *= 0
        expected = expected.astype(dtype)
        is_nan = np.isnan(expected)
        assert (np.isnan(y) == is_nan).all()
    assert (y.view(np.uint16) == expected.view(np.uint16))[~is_nan].all()


@pytest.mark.parametrize("wide_w", [False, True])
@pytest.mark.parametrize("dtype", [np.dtype("float32"), HALVES[0]], ids=str)
def test_parameters_in_buffers_of_their_own(dtype, wide_w):
    w = cuprnn.init("gru", 5, 7, num_layers=2, bidirectional=True, learned_state=True, dtype=dtype, seed=0)
    x = np.random.default_rng(0).standard_normal((4, 3, 5)).astype(dtype)
    apart = {f"w.{name}": w[name].astype("float32" if wide_w else dtype) for name in w}
    assert (forward(w.spec, dtype, apart, x, wide_w=wide_w) == cuprnn.infer(w, x, backend="cpu")[0]).all()


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh"])
@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 1},
        {"num_layers": 2, "bidirectional": True, "merge": "mean", "dropout": 0.3, "lengths": [3, 7, 0, 1, 5]},
        {"precision": "float16", "ensemble": 2},
    ],
    ids=["step", "deep", "half"],
)
def test_a_common_call_runs_no_array_code(cell, settings, monkeypatch):
    monkeypatch.setattr(executable, "Run", None)
    check(random_case(cell, **settings), COMPILED_CPU)


def test_other_steps_sizes_and_lengths_are_lowered_once_for_each_power_of_two(divisions):
    rng = np.random.default_rng(0)
    for steps, size in [(9, 16), (15, 13), (16, 16), (10, 14)]:
        for lengths in (None, rng.permutation([steps, 0, *[steps - 1] * (size - 2)])):
            case = random_case("gru", steps=steps + 2 * (steps < 12), size=size, lengths=lengths)
            assert_results_close(run(case, COMPILED_CPU), run(widened(case), CPU), case)
    assert len(divisions) <= 6  # forward and backward: dense, and ragged in two ranges of rows
