"""Each element-wise operation against NumPy, and the floating-point mode."""

import ctypes
import ctypes.util
import platform

import ml_dtypes
import numpy as np
import pytest

import cuprnn
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn.backends.cpu.native import functions

UNNAMED = ("exact_divide", "to_float32", "to_float64")  # NumPy has no such functions
NAMES = [name for name in ELEMENTWISE if name not in ("where", "stop_gradient", *UNNAMED)]
EXPONENTS = (5, -7, 1.5, 2.25)
MOST_ULPS = 4


class Everything(cuprnn.Cell):
    """x is two halves, the arguments. y has each operation's result in turn."""

    def parameters(self, inputs, hidden):
        return {"unused": ()}

    def state_sizes(self, inputs, hidden):
        return (inputs // 2 * (len(NAMES) + len(EXPONENTS)),)

    def step(self, w, x, h):
        a, b = np.split(x, 2, axis=-1)
        found = [
            cuprnn.cells.sigmoid(a)
            if name == "sigmoid"
            else getattr(np, name)(*(a, b)[: ELEMENTWISE[name].arity])
            for name in NAMES
        ]
        return np.concatenate([1.0 * each for each in (*found, *(a**power for power in EXPONENTS))], axis=-1)


def arguments(dtype):
    form, rng = np.finfo(dtype), np.random.default_rng(0)
    edge = np.log(float(form.max))
    special = [
        0,
        0.5,
        1,
        1.5,
        2,
        2.5,
        17,
        40,
        edge - 0.01,
        edge + 0.01,
        -np.log(float(form.tiny)) - 0.01,
        1.01 * form.tiny,
        2.0**form.nmant + 1,
        form.max,
        np.inf,
        np.nan,
    ]
    special = np.array([*special, *np.negative(special)])
    sizes = [rng.uniform(0, high, 4000) for high in (1, 4, 25, edge)] + [10 ** rng.uniform(-12, 12, 4000)]
    drawn = np.concatenate(sizes) * rng.choice([-1, 1], 20000)
    pairs = np.repeat(special, len(special)), np.tile(special, len(special))
    return [np.resize(np.append(pair, rng.permutation(drawn)), (1100, 19)).astype(dtype) for pair in pairs]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_operation_is_right_to_a_few_ulps(dtype):
    (a, b), form = arguments(dtype), np.finfo(dtype)
    x = np.concatenate([a, b], axis=1)
    y = cuprnn.infer(cuprnn.init(Everything(), 38, 4, dtype=dtype), x[None], backend="cpu")[0][0]
    names = np.repeat([*NAMES, *(f"** {power}" for power in EXPONENTS)], 19)
    # In its lower tail the sigmoid is that of an argument which is off by an ulp.
    ulps = MOST_ULPS + (names == "sigmoid") * np.tile(np.clip(-a, 0, 1000), len(names) // 19)
    with np.errstate(all="ignore"):
        exact = Everything().step(None, x.astype(np.longdouble), None).astype(dtype)
        is_near = abs(y - exact) <= np.nan_to_num(ulps, nan=MOST_ULPS) * form.eps * abs(exact)
    is_near |= (abs(exact) < form.tiny) & (y == 0)  # a denormal may be flushed
    is_near &= (np.signbit(y) == np.signbit(exact)) | np.isin(names, ["maximum", "minimum"])  # ±0 may tie
    is_right = np.where(np.isfinite(exact), is_near, (y == exact) | (np.isnan(y) & np.isnan(exact)))
    wrong = {names[j]: (a[i, j % 19], b[i, j % 19], y[i, j], exact[i, j]) for i, j in np.argwhere(~is_right)}
    assert not wrong, str(wrong)


def test_no_operation_is_left_out():
    handled = {*functions.VECTORISED, *functions.IN_C_LIBRARY, *functions.COMPARISONS}
    assert handled == {*NAMES, *UNNAMED}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gates_saturate_exactly_and_never_overshoot(dtype):
    x = np.concatenate([np.linspace(-45, 45, 9_998), [-np.inf, np.inf]]).astype(dtype).reshape(1, -1, 1)
    for activation, ends in (("tanh", [-1, 1]), ("sigmoid", [0, 1])):
        w = cuprnn.init("rnn_tanh", 1, 1, dtype=dtype, activation=activation)
        w.flat, w["weight_ih_l0"] = 0, 1
        y = cuprnn.infer(w, x, backend="cpu")[0].ravel()
        assert [y.min(), y.max()] == ends == list(y[-2:])


class Adding(cuprnn.Cell):
    def parameters(self, inputs, hidden):
        return {"a": ()}

    def step(self, w, x, h):
        return w["a"] * h + x


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_half_state_is_rounded_only_on_its_way_out(dtype):
    w = cuprnn.init(Adding(), 64, 64, dtype=dtype)
    w["a_l0"] = 1
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        first = np.resize(every[~(abs(every.astype("float32")) < 1e-30)], (1024, 64))
        parts = np.random.default_rng(0).choice([2.0**-8, 2.0**-11, 0.3, -0.7], first.shape)
        x = np.stack([first, (first.astype("float32") * parts).astype(dtype), -first])
        expected = x.astype("float32").cumsum(axis=0).astype(dtype).astype("float32")
    actual = cuprnn.infer(w, x, backend="cpu")[0].astype("float32")
    assert np.array_equal(actual, expected, equal_nan=True)


def decayed():
    w = cuprnn.init(Adding(), 64, 64)
    w["a_l0"] = 0.75
    return cuprnn.infer(w, np.zeros((400, 1, 64), "float32"), np.ones((1, 1, 64), "float32"), backend="cpu")[
        0
    ]


def test_a_decaying_state_skips_the_denormals_and_the_caller_keeps_them():
    y, tiny = decayed(), np.finfo("float32").tiny
    assert tiny <= y[y > 0].min() < 2 * tiny
    assert not y[-1].any()
    assert tiny / np.float32(4) * np.float32(4) == tiny


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the constant is x86's")
def test_the_callers_rounding_neither_enters_nor_changes():
    library, upward, expected = ctypes.CDLL(ctypes.util.find_library("m")), 0x800, decayed()
    library.fesetround(upward)
    try:
        actual, sum_afterwards = decayed(), np.float32(1) + np.float32(1e-20)
    finally:
        library.fesetround(0)
    assert sum_afterwards > 1
    assert np.array_equal(actual, expected)
