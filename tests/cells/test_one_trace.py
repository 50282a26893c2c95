"""Steps that one trace cannot stand for are refused, and those that only look so are not."""

import collections  # noqa: F401 (the steps use these)
import contextlib  # noqa: F401
import dataclasses
import functools  # noqa: F401
import itertools  # noqa: F401
import os  # noqa: F401
import random  # noqa: F401
import threading
import types  # noqa: F401

import numpy as np
import pytest

import cuprnn
from cuprnn.cells import normal, sigmoid, uniform  # noqa: F401
from cuprnn.spec import check_unchanged
from tests.cells.zoo import RandomCell
from tests.support import assert_close

X = np.sin(np.arange(40.0)).reshape(5, 2, 4)
PRELUDE = """
count, options, generator, ticks = 0, {"gain": 2.0, "t": 0}, np.random.default_rng(0), itertools.count()
draw, log, queue = np.random.random, [], collections.deque([0] * 50, 50)

def tick():
    global count
    count += 1
    return count

settings, long = collections.UserDict(gain=2.0), [1.0] * 100

def squash(a, *, by=np.ones(6)):
    return np.tanh(a * by)

class Scale:
    def __init__(self):
        self.by = options["gain"]

    def __getitem__(self, index):
        return self.by

scale = Scale()

@functools.cache
def mask(size):
    return np.tri(size)

class Own(cuprnn.Cell):
    t, rate, cache = 0, 0.5, None
    activation = staticmethod(np.tanh)

    def __init__(self):
        self.gain, self.rng, self.clock = 2.0, random.Random(0), np.zeros(1)
        self.config, self.scales = types.SimpleNamespace(t=0, gain=2.0), [1.0, 2.0]
        self.small, self.large = np.ones(6), np.ones((100, 100))

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs), "R": (hidden, hidden)}

    @property
    def doubled(self):
        return 2 * self.gain

    def step(self, w, x, h):
        a = x @ w["W"].T + h @ w["R"].T
"""


def scope_with(code):
    """`;` parts the step's lines, and the last is what it returns."""
    *lines, result = code.split("; ")
    scope = dict(globals())
    exec(PRELUDE + "".join(f"        {line}\n" for line in [*lines, f"return {result}"]), scope)
    return scope


REFUSED = {
    "self.t += 1; a if self.t % 1000 else h": "changes self.t",
    "type(self).t += 1; a if self.t < 10**9 else h": "changes self.t",
    "self.config.t += 1; a if self.config.t % 1000 else h": "changes self.config.t",
    "self.clock[0] += 1; a if self.clock[0] % 1000 else h": "changes self.clock",
    "options['t'] += 1; a if options['t'] % 1000 else h": r"changes options\['t'\]",
    "self.t = k = self.t + 1; a if k < 1000 else h": "changes self.t",
    "self.t += 1; print(self.t); a if self.t < 1000 else h": "changes self.t",
    "self.t += 1; if self.t > 1000: a = h; a": "changes self.t",
    "self.t += 1; parts = []; parts.append(a * (self.t < 1000)); parts[0]": "changes self.t",
    "tick.n = getattr(tick, 'n', 0) + 1; a if tick.n < 1000 else h": "changes tick.n",
    "a if np.random.RandomState().rand() > 1e-9 else h": "without a seed",
    "log.append(0); a if len(log) % 1000 else h": "changes log",
    "log.append(h); a + (log[-50] if len(log) > 50 else 0)": "changes log",
    "queue.append(h); a + queue[0]": "changes queue",
    "a if tick() % 1000 else h": "changes count",
    "a if next(ticks) < 1000 else h": "changes ticks",
    "a if np.random.random() > 1e-9 else h": "np.random's generator",
    "a if draw() > 1e-9 else h": "generator|draw",
    "a if generator.random() > 1e-9 else h": "changes generator",
    "a if random.random() > 1e-9 else h": "random's generator",
    "a if self.rng.random() > 1e-9 else h": "changes self.rng",
    "a if np.random.default_rng().random() > 1e-9 else h": "without a seed",
    "old, self.old = getattr(self, 'old', h), h; a + old": "kept from another call",
    "with contextlib.suppress(Exception): a = a / 2 if abs(a).max() > 1e9 else a; a": "batch|branch",
    "with contextlib.suppress(cuprnn.Error): a = np.asarray(a) * 1e-9 + a; a": "asarray",
    "with contextlib.suppress(AttributeError): a = a.conj() / 2; a": "on arrays it computes",
    "a / (abs(a) + np.finfo(a.dtype).tiny)": "depends on a value's dtype",
    "np.tanh(a) if isinstance(a, np.ndarray) else a": "on arrays it computes",
}
ACCEPTED = [
    "self.t += 1; np.tanh(a)",
    "self.t = self.t + 1; print('call', self.t); np.tanh(a)",
    "self.n = getattr(self, 'n', 0) + 1; if self.n % 100 == 0: print(self.n); np.tanh(a)",
    "options['t'] += 1; self.rate += a.shape[-1]; np.tanh(a)",
    "self.scales += [a]; if self.scales is not None: self.scales.extend([a, h]); np.tanh(a)",
    "options.setdefault('seen', []).append(a); np.tanh(a)",
    "np.tanh(a * np.random.RandomState(self.t).rand(6))",
    "log.append(0); log.append(a); np.tanh(a)",
    "self.z = sigmoid(a); self.z * h + np.tanh(a)",
    "self.parts = np.split(a, 2, axis=-1); np.tanh(np.hstack(self.parts[::-1]))",
    "self.cache = np.tri(6) if self.cache is None else self.cache; np.tanh(a @ self.cache)",
    "self.made = np.tri(6); np.tanh(a @ self.made @ mask(6))",
    "np.tanh(a * np.random.default_rng(0).random(6))",
    "np.tanh(a * np.linspace(0, 1, 6, dtype=a.dtype))",
    "self.cache = np.eye(6, dtype=a.dtype) if self.cache is None else self.cache; np.tanh(a @ self.cache)",
    "h += a; np.tanh(h)",
    "np.tanh(a) + 0 * (a == a.max(-1, keepdims=True))",
]
# Rounding decides these, so the plain step and the trace do differ.
UNSTABLE = [
    "np.sign((a - a.mean(-1, keepdims=True)).sum(-1, keepdims=True)) + 0 * a",
    "np.floor((np.exp(a) / np.exp(a).sum(-1, keepdims=True)).mean(-1, keepdims=True) * 6) + 0 * a",
    "functools.reduce(lambda z, _: 4 * z * (1 - z), range(200), 1 / (1 + np.exp(-a)))",
    "np.sin(1e15 * a.mean(-1, keepdims=True)) + a",
    "np.sin(1e4 * np.exp(a.astype(np.float32)))",
    "np.log(a) + np.sqrt(h) / (a - a)",
    "a + normal(h) * uniform(x).sum(-1, keepdims=True) + normal(h.reshape(-1, 2, 3)).reshape(-1, 6)",
]


@pytest.mark.parametrize(("code", "message"), REFUSED.items())
def test_refused(code, message):
    with pytest.raises(cuprnn.TraceError, match=message):
        cuprnn.Spec(scope_with(code)["Own"](), 4, 6)


def test_a_large_step_is_compared_at_smaller_sizes():
    with pytest.raises(cuprnn.TraceError, match="on arrays it computes"):
        cuprnn.Spec(scope_with("np.tanh(a) if isinstance(a, np.ndarray) else a")["Own"](), 5000, 5000)
    cell = scope_with("self.size = h.shape[1]; np.tanh(a)")["Own"]()
    assert cuprnn.Spec(cell, 5000, 5000).state_size == cell.size == 5000
    assert cuprnn.Spec(scope_with("a * np.arange(5000)")["Own"](), 5000, 5000).state_size == 5000


@pytest.mark.parametrize("code", ACCEPTED)
def test_accepted_and_right(code):
    cell = scope_with(code)["Own"]()
    w, h = cuprnn.init(cell, 4, 6, num_layers=2, dtype="float64", seed=0), np.zeros((2, 6))
    for x_t in X:
        h = cell.step({"W": w["W_l0"], "R": w["R_l0"]}, x_t, h)
    assert_close(cuprnn.infer(w, X, backend="reference")[1].h[0], h, "float64")


@pytest.mark.parametrize("code", UNSTABLE)
def test_ties_chaos_and_noise_are_no_reason(code):
    for inputs in range(1, 12):
        assert cuprnn.Spec(scope_with(code)["Own"](), inputs, 6).state_size == 6


@pytest.mark.slow
def test_no_random_step_is_refused():
    for seed in range(25):
        assert cuprnn.Spec(RandomCell(seed, 30, jumps=True), 5, 6).hidden_size == 6


def test_another_thread_may_draw_meanwhile():
    asked, done = threading.Event(), threading.Event()

    def draw_on():
        while not done.wait(1e-4):
            np.random.random()
            asked.set()

    cell = scope_with("asked.clear(); asked.wait(); asked.clear(); asked.wait(); a")
    cell["asked"], thread = asked, threading.Thread(target=draw_on)
    thread.start()
    try:
        assert cuprnn.Spec(cell["Own"](), 4, 6).state_size == 6
    finally:
        done.set()
        thread.join()


def test_tracing_leaves_the_programs_generators_alone():
    np.random.seed(0)
    expected = np.random.random()
    np.random.seed(0)
    cuprnn.Spec(scope_with("a + normal(h)")["Own"](), 4, 6)
    assert np.random.random() == expected


CHANGES = {
    "a * self.gain": "cell.gain = 3.0",
    "a * self.doubled": "cell.gain = 3.0",
    "a * self.rate": "cell.rate = 3.0",
    "a / self.rate": "Own.rate = 3.0",
    "a * getattr(self, 'missing', 2)": "cell.missing = 3.0",
    "self.activation(a)": "cell.activation = np.sin",
    "a * self.config.gain": "cell.config.gain = 3.0",
    "a * self.scales[1]": "cell.scales[1] = 3.0",
    "a * self.small": "cell.small[2] = 0",
    "a * self.large.sum()": "cell.large[50:] = 0",
    "a * options['gain']": "options['gain'] = 3.0",
    "a + count": "count = 3",
    "self.count = count; a + self.count": "count = 3",
    "a * settings['gain']": "settings['gain'] = 3.0",
    "a * sum(long)": "long[-1] = 3.0",
    "a * scale[0]": "scale.by = 3.0",
    "a * Scale().by": "options['gain'] = 3.0",
    "a * self.large[17].sum()": "cell.large[17] = 0",
    "a * self.large[:, 71].sum()": "cell.large[:, 71] = 0",
    "squash(a)": "def squash(a): return a",
    "squash(h + a)": "squash.__code__ = (lambda a, *, by: a).__code__",
    "squash(h - a)": "squash.__kwdefaults__['by'][0] = 2",
    "a": "Own.step = lambda self, w, x, h: -h",
}


@pytest.mark.parametrize(("code", "change"), CHANGES.items())
def test_a_changed_setting_raises_until_a_model_is_made_with_it(code, change):
    scope = scope_with(code)
    scope["cell"] = scope["Own"]()
    old = cuprnn.Spec(scope["cell"], 4, 6)
    check_unchanged(old)
    exec(change, scope)
    for _ in range(2):
        with pytest.raises(cuprnn.Error, match="has changed since"):
            check_unchanged(old)
    new = dataclasses.replace(old)
    assert new != old
    check_unchanged(new)
    check_unchanged(old)


@pytest.mark.parametrize("read", ["os.environ['GAIN']", "os.getenv('GAIN')"])
def test_a_changed_environment_variable_raises(read, monkeypatch):
    monkeypatch.setenv("GAIN", "2")
    spec = cuprnn.Spec(scope_with(f"a * float({read})")["Own"](), 4, 6)
    monkeypatch.setenv("ANOTHER", "3")
    check_unchanged(spec)
    monkeypatch.setenv("GAIN", "3")
    with pytest.raises(cuprnn.Error, match=r"os\.environ"):
        check_unchanged(spec)


def test_a_call_on_the_cpu_notices_one_element_of_a_large_mask():
    mask = np.tri(100)
    cell = scope_with("a @ self.large")["Own"]()
    cell.large = mask
    w = cuprnn.init(cell, 4, 100, dtype="float64")
    cuprnn.infer(w, X, backend="reference")
    mask[57, 31] = 0
    with pytest.raises(cuprnn.Error, match=r"self\.large"):
        cuprnn.infer(w, X, backend="reference")


def test_a_change_that_leaves_the_function_alone_is_looked_at_once():
    scope = scope_with("log.append(0); self.z = a; self.z * self.gain")
    cell = scope["Own"]()
    spec, other = cuprnn.Spec(cell, 4, 6), cuprnn.Spec(cell, 5, 6)
    cell.gain, cell.note = 2, "tuned"
    for _ in range(2):
        scope["log"].clear()
        check_unchanged(spec)
        check_unchanged(other)
    assert not scope["log"]

    cell.gain = 3
    cuprnn.Spec(scope["Own"](), 4, 6)
    with pytest.raises(cuprnn.Error, match=r"self\.gain"):
        check_unchanged(spec)
    cell.gain = 2
    check_unchanged(spec)


def test_every_call_notices_a_changed_setting_and_nothing_is_lost(tmp_path):
    cell = scope_with("np.tanh(a) * self.gain")["Own"]()
    w = cuprnn.init(cell, 4, 6, dtype="float64", ensemble=2)
    layer = cuprnn.layers.Recurrent(cell, 4, 6, dtype="float64")
    stream, (expected, _, tape) = (
        cuprnn.layers.Stream(layer.weights, 2),
        cuprnn.forward(w, X, backend="reference"),
    )
    cell.gain = 3.0
    for call in (
        lambda: cuprnn.infer(w, X),
        lambda: cuprnn.forward(w.member(0), X),
        lambda: cuprnn.step(w.copy(), X[0]),
        lambda: layer(X),
        lambda: stream(X[0]),
    ):
        with pytest.raises(cuprnn.Error, match=r"Own.step reads self\.gain"):
            call()
    assert cuprnn.backward(tape, expected)[0].flat.any()
    cuprnn.save(w, tmp_path / "w.safetensors")
    saved = cuprnn.load(tmp_path / "w.safetensors")
    assert_close(cuprnn.infer(saved, X, backend="reference")[0], expected, "float64")
