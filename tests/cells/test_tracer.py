"""What researchers type: it gives NumPy's numbers and the right gradient, or an error that helps."""

import contextlib
import dataclasses
import math
import random
import threading

import numpy as np
import pytest

import cuprnn
from cuprnn.cells import normal, sigmoid, softplus, stop_gradient, tap, uniform
from tests.cells.zoo import Written
from tests.oracle import verify
from tests.support import CPU, assert_close, named, random_case

SHAPES = {"W": "H,I", "R": "H,H", "u": "H", "U": "2,H", "s": ""}
GENERATOR = np.random.default_rng(0)


def cell_of(code):
    """Lines of a step in x (B, 4), h (B, 6) and the parameters. The last is the new h, or a part of it."""
    *lines, last = code.split("; ")
    source = "\n    ".join(
        ["def step(w, x, h):", "W, R, u, U, s = w.values()", *lines, f"return ({last}) + np.zeros_like(h)"]
    )
    scope = dict(globals(), random=random, normal=normal, stop_gradient=stop_gradient)
    exec(compile(source, "<typed>", "exec"), scope)
    return Written(scope["step"], SHAPES)


IDIOMS = """
h @ (R - R.T) + h @ (U.T @ U) + x.dot(W.T) + np.dot(h, R) + np.matmul(h, R.transpose()) + np.inner(x, W)
(W @ x.T + R @ h.T + u[:, None]).T + np.tanh(np.dot(R, h.T)).T + (u @ h.T)[:, None]
h @ (R * (u / np.linalg.norm(R, axis=1))[:, None]).T + h @ R / np.linalg.norm(R) + u @ R + R @ u + u @ u
h @ (np.outer(u, U[0]) + np.diag(u) + np.tril(R, -1) + np.triu(R)) + np.diag(R) * np.trace(R)
h @ np.linalg.matrix_power(R, 3) + h @ (R / R.sum(axis=0, keepdims=True).max()) + R.var() + R.std(axis=1)
h @ np.block([[R[:2, :2], R[:2, 2:]], [W[:4, :2], W[2:]]]) + h @ np.vstack([U, U, u, u]) + np.stack([u, u])[1]
h @ np.roll(R, 1, axis=0)[::-1] + h @ np.tile(U, (3, 1)) + W.reshape(-1)[3:9] + R.T.ravel()[:6] + R.min(axis=0)
np.einsum("bi,oi->bo", x, W) + np.einsum("...i,ij->...j", h, R) + np.einsum("ij,bj,i->bi", R, h, u)
np.einsum("bi,bi->b", h, h)[:, None] + np.vecdot(h, u)[..., None] + np.einsum("ij,jk->ki", R, R)[0]
h / np.linalg.norm(h, axis=-1, keepdims=True) + np.linalg.norm(x, 1, -1, True) + np.linalg.norm(x, np.inf, 1)[:, None]
(h - h.mean(-1, keepdims=True)) / np.std(h, axis=1, keepdims=True, ddof=1) + np.amax(x, axis=-1)[:, np.newaxis]
np.logaddexp.reduce(h, axis=-1, keepdims=True) + np.average(x, 1)[:, None] + np.real(h)
np.add.reduce(h, axis=1, keepdims=True) + np.expand_dims(x.min(1), -1) + x.sum(-1).reshape(-1, 1)
(h > 0).sum(-1, keepdims=True) * h + np.any(x > 1, axis=1, keepdims=True) + (x > -1).all(-1)[:, None] * h
x[:, 0:1] * h + x[:, -1, None] + x[..., 2][:, None] + np.column_stack([x[:, 1], x, h[:, 0]])
np.hstack([h[:, -2:], h[:, :-2]]) + np.roll(h, -1, axis=1) + h[:, ::-1] + np.flip(h, -1) + h[:, [0, 0, 5, 2, 3, 1]]
np.concatenate((h[:, ::2], h[:, 1::2]), 1) + np.repeat(x[:, :2], 3, axis=1) + np.tile(x[:, 1:], 2) + np.take(h, [1], 1)
np.pad(x, ((0, 0), (1, 1)), constant_values=2) + np.append(np.diff(h), x[:, :1], axis=1)
a, b, c = np.array_split(np.hstack([h, x]), [6, 7], axis=1); p, q = np.hsplit(h, 2); a * b + np.hstack([c * p, q])
a = (h @ R).reshape(-1, 2, 3); np.hstack([a[:, 1] * a[:, 0], a.sum(axis=1)]) + a.var((1, 2))[:, None]
a = h.reshape(h.shape[0], 2, -1); ((a - a.mean(-1, keepdims=True)) * u.reshape(2, 3)).reshape(h.shape)
a = h.reshape(-1, 3, 2); (a @ U[:, :2]).swapaxes(1, 2).reshape(-1, 6) * np.tile(a.var(-1), 2) + np.tile(a.max(1), 3)
a = h.reshape(-1, 2, 3); np.hstack([(a @ a.mT).reshape(-1, 4), (a @ x[:, :3, None]).squeeze(-1)])
a, b = np.moveaxis(h.reshape(-1, 2, 3), 1, 0); np.stack([a * b, b], axis=-1).reshape(-1, 6) + np.stack([h, h * h]).mean(0)
np.concatenate([x, np.broadcast_to(u[:2], (x.shape[0], 2))], axis=-1) + np.tile(u, (h.shape[0], 1))
np.ones_like(h) * s + np.full_like(h, 0.3) + np.zeros_like(x, shape=(*x.shape[:-1], 6)) + np.ones(h.shape[-1]) / x.shape[1]
[1, 2, 3, 4, 5, 6] * h + np.arange(6) ** s + np.float32(2) * h + h @ np.eye(6, k=1) + np.eye(6)[:1] + True
((h > 0) + (h > -1)) * h + ((h > 0) & ~(h > 1) | (h < -1) ^ (u > 0)) * u + (1 - (h > 0)) * h + (h > 0) * (u > 0) * s
((h > 0).astype(h.dtype) + (h > -1).astype(int)) * h + h.astype(bool) + np.where(h > 0, h > 1, h < -1) + np.logical_not(h)
h % 0.7 + h // 0.7 + np.fmod(h, -0.6) + 3 % (2 + u) + np.round(h, 1) + np.fix(h) + np.sinc(h) + abs(h) ** s - +h
np.clip(h, -0.5, None) + h.clip(max=0.2) + np.clip(0.1, h, 1) + np.clip(h, u, u + 0.5) + np.select([h > 1, h > 0], [h, u], s)
np.where(np.isnan(h) | np.isinf(h), 0, h) * np.isfinite(h) + np.nan_to_num(h, posinf=1, neginf=0) + np.signbit(h)
2 / (3 + np.exp(h)) + np.exp(u * h) / (np.exp(u * h) + 1) + (1 + np.exp(-h)) ** -1 + np.log(2 + np.exp(h)) + np.log(sigmoid(h))
a = h @ R; a += x @ W.T; a *= s; a -= u; a /= 2; np.tanh(a, out=a); a
a = h @ R; b = a; a += 1; b * a
a = h @ R; p, q = np.split(a, 2, axis=1); p *= q; q += 1; a + np.hstack([q, p])
a = h @ R; view = a[:, 1:4]; a *= a; np.tile(view, 2)
a = h @ R; copy = a[:, [1, 2, 3]]; rolled = np.roll(a, 0, 1); a *= a; np.tile(copy, 2) + rolled
a = np.empty_like(h); a[:, :4] = x; a[..., 4:] = s; a[:, 0] += h[:, 1]; a[:, 1:] = a[:, :-1]; a
a = h.copy(); a.T[2] = 0; a.reshape(-1, 2, 3)[:, 1] *= x[:, :3]; h += a; h
b = np.broadcast_to(h, h.shape); h += 1; M = R * 2; row = M[0]; M[:, ::2] += 1; h[h < 0.1] = s; b * row
M = R * 2; M += np.eye(6); k = s * 2; j = k; k += 1; total = 0; total += h; total @ M * j * k
(np.zeros_like(h) + u).sum(-1, keepdims=True) + np.ones_like(h) * h + np.repeat((np.ones_like(h) * u)[:, :2], 3, 1)
h @ np.inner(s, R) + np.inner(s, h) + np.vecdot(R, u, axis=0) + h @ R.T + R.T.sum(1) + h @ R
a = stop_gradient(u * 0) + h; sum([a, h, u]) + max(2, 3) * math.sqrt(h.shape[-1]) + h.ndim + u.size + np.shape(x)[1]
""".strip().splitlines()  # noqa: E501


@pytest.mark.parametrize("code", IDIOMS)
def test_idioms(code):
    verify(random_case(cell_of(code), input_size=4, hidden_size=6, steps=1, size=3), CPU)


def test_scipys_sigmoid():
    special = pytest.importorskip("scipy.special")
    cell = Written(lambda w, x, h: special.expit(h) + special.log_expit(h) + special.logit(sigmoid(h)))
    verify(random_case(cell, steps=1), CPU)
    with pytest.raises(cuprnn.TraceError, match="GELU"):
        cuprnn.Spec(Written(lambda w, x, h: special.erf(h)), 4, 6)


MISTAKES = {
    "h if h.max(-1, keepdims=True) > 0 else -h": "np.where",
    "max(h, 0)": "np.maximum",
    "0 < h < 1": "&, |",
    "h * float(s)": "Python number",
    "h * math.exp(s)": "those of math",
    "h * s.item()": "Python number",
    "np.asarray(h)": "Use a itself",
    "np.array([h, h]).sum(0)": "np.concatenate",
    "h - h.mean()": "across the batch.*axis=-1, keepdims=True",
    "h - h.sum(axis=0)": "across the batch",
    "h / np.linalg.norm(h)": "across the batch",
    "h * h.sum(-1)": "keepdims=True",
    "h * x[:, 0]": r"x\[:, :1\]",
    "h[0]": r"a\[:, :n\]",
    "h[::-1]": "across the batch",
    "h[:100]": "across the batch",
    "np.split(h, 2)[0]": "axis=-1",
    "np.concatenate([x, x[:, :2]])": "axis=-1",
    "np.roll(h, 1)": "axis=-1",
    "np.flip(h)": "axis=-1",
    "np.tile(h, (2, 1))": "across the batch",
    "np.pad(x, 1)": r"\(0, 0\)",
    "h.reshape(-1, 3)": "cannot merge the batch's axis",
    "h.T.reshape(-1, 6)": "cannot merge",
    "h.ravel()": "cannot merge",
    "R @ h": r"h @ R\.T",
    "h @ h.T @ h": "do not broadcast",
    "h @ (h.T @ h)": "across the batch",
    'np.einsum("bi,cj->bj", h, h)': "across the batch",
    'np.einsum("bi->i", h)': "across the batch",
    "x @ W": r"transpose the matrix",
    "x + h": r"\(B, 4\) and \(B, 6\)",
    "h * R": "do not broadcast",
    "np.split(h, 4, axis=1)[0]": "6 does not split into 4",
    "h[:, 6:]": r"\(B, 0\) and \(B, 6\)",
    "a, b, c = h; a": "loops over the batch",
    "h / len(h)": "batch size",
    "h / x.shape[0]": "batch size",
    "h if x.shape[0] == 1 else -h": "batch size",
    "np.zeros(h.shape)": "np.zeros_like",
    "h + np.random.randn(*h.shape)": r"cells\.normal",
    "h + GENERATOR.normal(size=h.shape)": r"cells\.normal",
    "h + GENERATOR.normal(size=6)": "each time it is called",
    "h + np.random.default_rng().normal()": "each time it is called",
    "h * (random.random() < 0.5)": "each time it is called",
    "h + normal(u)": "for each sequence",
    "np.cumsum(h)": "across the batch",
    "np.argmax(h)": "across the batch",
    "np.median(h, -1)": "a slice of np.sort",
    "h.reshape(len(h), 2, 3)": r"a\.shape\[0\] or -1",
    "np.linalg.pinv(R)[0]": "np.linalg.pinv cannot be traced",
    "np.fft.fft(h)": "cannot be traced",
    "np.nextafter(h, 0)": "np.nextafter cannot be traced",
    "np.hypot.accumulate(h, axis=1)": "np.hypot.accumulate cannot be traced",
    "np.frompyfunc(math.tanh, 1, 1)(h)": "cannot be traced",
    "np.vectorize(math.tanh)(h)": "np.vectorize cannot be traced",
    "np.add(h, h, where=u > 0)": "these arguments",
    "h.sum(-1, keepdims=True, initial=1)": "these arguments",
    "h.detach()": "stop_gradient",
    "h.astype(np.int8)": "wrap around",
    "h.astype(np.float16)": "sets the precision",
    "b = np.broadcast_to(h, h.shape); b += 1; b": "read-only",
    "h & h": "take comparisons",
    "h * 1j": "real number",
    "h * np.ma.masked_less(np.arange(6), 2)": "plain array",
    "h[h > 0]": "np.where",
    "h[h < 0] = h; h": "np.where",
    "h[:, [0, 1]] = 0; h": "only slices",
    "R *= 2; h": "writes into a parameter",
    "u[0] = 1; h": "writes into a parameter",
    "s += 1; h": "writes into a parameter",
    "a = h.reshape(-1, 2, 3).mT * 2; b = a.reshape(-1, 6); b += 1; a[:, 0]": r"copy\(\) after the",
    "k = h.argmax(-1, keepdims=True); k += 0.5; k": "fractions into integers",
    "R[x[:, 0]]": r"astype\(int\)",
    "R[[1, 6]]": "out of",
    "h[:, : x.argmax(-1)]": "cannot be computed",
    "h.reshape(-1, 2, 3) * x": "batch's axis in its place",
    'np.einsum("bi,ij->bk", h, R)': "does not fit",
    "a = np.zeros(6); a += h; a": r"a = a \+ b",
    "a = h > 0; a *= h; a": "comparison",
    "w['V']": "The parameters are W, R",
    "tap('h', h)": "a state's name",
    "tap('a', h) + tap('a', h)": "there already",
    "tap('not a name', h)": "identifier",
}


@pytest.mark.parametrize(("code", "advice"), MISTAKES.items())
def test_mistakes(code, advice):
    with pytest.raises(cuprnn.Error, match=advice) as caught:
        cuprnn.init(cell_of(code), 4, 6)
    assert "Written.step" in str(caught.value)


def test_the_error_shows_the_users_line_in_a_helper():
    def activation(a):
        return a if a > 0 else 0.1 * a

    with pytest.raises(cuprnn.TraceError) as caught:
        cuprnn.init(Written(lambda w, x, h: activation(h)), 4, 6)
    line = activation.__code__.co_firstlineno + 1
    assert str(caught.value).endswith(f'File "{__file__}", line {line}\n    return a if a > 0 else 0.1 * a')


def test_a_refusal_that_the_step_swallows_still_counts():
    def step(w, x, h):
        with contextlib.suppress(Exception):
            h = np.unique(h)
        return h

    with pytest.raises(cuprnn.TraceError, match="unique"):
        cuprnn.init(Written(step), 4, 6)


def test_a_value_that_is_kept_from_another_layer():
    kept = []

    def step(w, x, h):
        kept.append(w["W"].sum(axis=1))
        return h + kept[0]

    with pytest.raises(cuprnn.TraceError, match="kept from another call"):
        cuprnn.init(Written(step, SHAPES), 4, 6, num_layers=2)


class Sound(cuprnn.Cell):
    def parameters(self, inputs, hidden):
        return {"u": (hidden,)}

    def step(self, w, x, h):
        return h * w["u"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"states": "h"}, "tuple"),
        ({"states": ("h", "h")}, "different names"),
        ({"states": ("class",)}, "identifier"),
        ({"states": ("h", "c")}, r"step\(self, w, x, h, c\)"),
        ({"parameters": cuprnn.Cell.parameters}, "define parameters"),
        ({"step": cuprnn.Cell.step}, "define step"),
        ({"parameters": lambda *_: [("u", (6,))]}, "dict"),
        ({"parameters": lambda *_: {"u": 6}}, r"\(width,\)"),
        ({"parameters": lambda *_: {"u": (6.0,)}}, "shape"),
        ({"parameters": lambda *_: {"u": (1,) * 9}}, "shape"),
        ({"parameters": lambda *_: {"u v": (6,)}}, "identifier"),
        ({"parameters": lambda *_: {"u": (10**10,)}}, "at most 16,777,216"),
        ({"state_sizes": lambda *_: (6, 6)}, "a width for each"),
        ({"step": lambda *_: None}, "got 0 values"),
        ({"step": lambda self, w, x, h: (h, h)}, "got 2 values"),
        ({"step": lambda self, w, x, h: x}, r"must be \(B, 6\); got \(B, 4\).*state_sizes"),
        ({"step": lambda self, w, x, h: h.T}, r"got \(6, B\)"),
        (
            {
                "states": ("h", "c"),
                "state_sizes": lambda _, inputs, hidden: (hidden, inputs),
                "step": lambda self, w, x, h, c: (h, x),
            },
            "same widths in every layer",
        ),
    ],
)
def test_a_class_that_is_wrong(members, message):
    with pytest.raises(cuprnn.TraceError, match=message):
        cuprnn.init(type("Wrong", (Sound,), members)(), 4, 6, num_layers=2)


def slopes(function, at, dtype="float32"):
    """y and its derivative."""
    w = cuprnn.init(Written(lambda w, x, h: function(x)), len(at), len(at), dtype=dtype)
    y, _, tape = cuprnn.forward(w, np.array([[at]], dtype), backend="reference")
    return y.ravel().tolist(), cuprnn.backward(tape, np.ones_like(y))[1].ravel().tolist()


@pytest.mark.parametrize(
    "function",
    [
        sigmoid,
        lambda a: 1 / (1 + np.exp(-a)),
        lambda a: 1.0 / (np.exp(-1.0 * a) + 1.0),
        lambda a: np.reciprocal(1 + np.exp(-a)),
        lambda a: (1 + np.exp(-a)) ** -1,
        lambda a: np.exp(a) / (1 + np.exp(a)),
        lambda a: 1 - 1 / (1 + np.exp(a)),
    ],
)
def test_a_saturated_sigmoid_has_a_finite_gradient(function):
    assert slopes(function, [-1e4, 0, 1e4]) == ([0, 0.5, 1], [0, 0.25, 0])


@pytest.mark.parametrize(
    "function",
    [
        softplus,
        lambda a: np.logaddexp(0, a),
        lambda a: np.log(1 + np.exp(a)),
        lambda a: np.log1p(np.exp(a)),
        lambda a: -np.log(sigmoid(-a)),
        lambda a: np.logaddexp(a + 1, 1) - 1,
        lambda a: np.logaddexp(1, a + 1) - 1,
    ],
)
def test_softplus_at_its_ends_and_at_the_tie(function):
    assert slopes(function, [-1e4, 0, 1e4]) == (pytest.approx([0, math.log(2), 1e4]), [0, 0.5, 1])


def test_logaddexp_takes_minus_infinity():
    assert slopes(lambda a: np.logaddexp(a, a[:, :1]), [-np.inf, 2])[0] == [-np.inf, 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.maximum(a, 0),
        lambda a: np.maximum(0, a),
        lambda a: np.clip(a, 0, 5),
        lambda a: -np.minimum(0, -a),
    ],
)
def test_relu_has_no_slope_at_zero(function):
    assert slopes(function, [-1, 0, 1]) == ([0, 0, 1], [0, 0, 1])


@pytest.mark.parametrize("function", [np.linalg.norm, np.std])
def test_a_norm_has_no_slope_at_a_state_of_zeros(function):
    assert slopes(lambda a: a + function(a, axis=-1, keepdims=True), [0, 0]) == ([0, 0], [1, 1])


def test_equal_maxima_share_the_gradient():
    assert slopes(lambda a: 0 * a + a.max(-1, keepdims=True), [2, 1, 2])[1] == [1.5, 0, 1.5]


def test_a_long_step_needs_no_recursion():
    def step(w, x, h):
        for _ in range(1500):
            h = h * 0.999
        return h + x

    w = cuprnn.init(Written(step), 2, 2, dtype="float64")
    y, _, tape = cuprnn.forward(w, np.ones((2, 1, 2)), backend="reference")
    assert_close(
        named(dx=cuprnn.backward(tape, np.ones_like(y))[1])["dx"][0], [[1 + 0.999**1500] * 2], "float64"
    )


def test_threads_trace_apart():
    meeting, specs = threading.Barrier(2, timeout=10), {}

    @dataclasses.dataclass
    class Waiting(Sound):
        name: str

        def step(self, w, x, h):
            h = tap(self.name, h + uniform(h))
            meeting.wait()
            return h

    def make(name):
        specs[name] = cuprnn.Spec(Waiting(name), 2, 2)

    threads = [threading.Thread(target=make, args=name) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for name in "ab":
        assert cuprnn.trace(cuprnn.Weights.zeros(specs[name]), np.ones((1, 1, 2), "float32"))._fields == (
            "h",
            name,
        )
