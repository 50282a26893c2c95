"""Steps with any axes: NumPy's numbers, the right gradients, and traces that do not grow with the sizes."""

import copy
import functools
import json
import os
import pickle
import random
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import cuprnn
from cuprnn import cells
from cuprnn._compiler import graph, probe, stored
from cuprnn._steps import step_of
from tests.cells.tensors import TENSOR_CELLS, Problem, RandomTensors, keeping_tensors
from tests.cells.zoo import Written
from tests.support import COMPILED_CPU, CPU, FUSED, assert_close, assert_same_bits, dtype_of, host, on

SEEDS = int(os.environ.get("CUPRNN_TEST_SEEDS", "30"))
DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("name", TENSOR_CELLS)
def test_cells(name):
    Problem(TENSOR_CELLS[name], steps=2).verify(CPU)


@pytest.mark.parametrize(("first", "last"), [(0, 3), pytest.param(3, SEEDS, marks=pytest.mark.slow)])
def test_random_steps(first, last):
    for seed in range(first, last):
        Problem(RandomTensors(seed, jumps=True), steps=2, keeps_tensors=seed % 4 > 1).verify(CPU)


@dataclass
class Typed(cuprnn.Cell):
    """Lines in h (B, 4), M (B, 2, 3, 4), m (B, S, 4), b (B, S), k (B,) from 0 to 3, and the parameters."""

    code: str
    states = ("h", "M")

    def state_sizes(self, inputs, hidden):
        return 4, (2, 3, 4)

    def given(self, inputs, hidden):
        return {"m": ("S", 4), "b": ("S",)}

    def parameters(self, inputs, hidden):
        return {"E": (4, 4), "T": (2, 4, 3)}

    def step(self, w, x, h, M, *, m, b):
        scope = vars(cells) | w | {"np": np, "x": x, "h": h, "M": M, "m": m, "b": b}
        scope |= {"k": h.argmax(-1), "B": h.shape[0], "S": m.shape[1]}
        *lines, last = self.code.split("; ")
        exec("\n".join(lines), scope)
        values = eval(f"[{last}]", scope)
        for index, value in enumerate(values):
            cells.tap(f"value{index}", 1.0 * value[..., None])
        return h, M


IDIOMS = """
M[:, 1, ::-1], M[..., 1::3, None, -1], M[:, :, 2:0:-1, ::-3], M[:, [1, 0], :, [2, 3]].swapaxes(0, 1), M[:, 0, [[0], [2]], [1, 3]]
M[:, :, np.array([True, False, True])], M[:, np.eye(2, 3, dtype=bool)], h[:, [-1, 0, 1]], np.take(M, [[5, -1]], 2, mode="clip")
E[k], E[k - 4, 1], E[k, h.argmin(-1)], T[:, k].swapaxes(0, 1), T[1, M.argmax(-1)], np.take(E, k + 7, 1, mode="wrap").T
np.take_along_axis(M, M.argsort(2), 2), np.sort(h)[:, -2:], np.take_along_axis(T[None], k[:, None, None, None], 2)
M @ T[0], M @ T, T @ M, M @ M.mT, M @ E[0], E[0, :3] @ M, np.dot(M, T), np.inner(M, E), np.tensordot(M, T, ([1, 3], [0, 1]))
np.einsum("bgij,gjk,bj->bki", M, T, h), np.einsum("...ij,...kj", M, M), np.einsum("bgii->bg", M[..., 1:]), np.einsum("bi,bj,ij->b", h, h, E)
M.prod(-1), M.cumsum(2), M.cumprod(1), np.tile(h, 10).cumsum(-1), (1 + np.tile(M, 9) / 9).cumprod(-1), np.maximum.accumulate(np.tile(h, 9), 1)
M.max((1, 3)), M.var((1, 3), ddof=1), M.std((2, 3)), np.linalg.norm(M, axis=(2, 3)), np.count_nonzero(M > 0, 2), np.ptp(M, 1)
np.roll(M, (1, -1), (2, 3)), np.flip(M, (1, 3)), np.repeat(M, [1, 0, 2], 2), np.tile(M, (2, 1, 1)), np.pad(M, ((0, 0), (0, 0), (4, 1), (1, 0)), "reflect")
np.tril(M, 1), np.diagonal(M, 1, 2, 3), np.trace(M, axis1=3, axis2=1), np.linalg.matrix_power(M[..., :3], 3), np.moveaxis(M, (1, 2), (3, 1))
a = M.copy(); v = a.swapaxes(1, 3)[:, ::-2, 1]; v *= h[:, :2, None]; a[:, 0, :, 1::2] = 2; a[a < -1] = 0; a.reshape(B, -1)[:, 5] += 1; a, v
a = np.zeros_like(h, shape=(B, 2, 4)); a[:, 1] = h; i = np.zeros_like(k); i[...] = 3 * h[:, 0]; i += 1; a, i // 2, i % 2, i / 2
a = M.copy(); p, q, r = a[..., ::2].reshape(B, -1), a[..., :2].reshape(B, 6, 2), a.mT.reshape(B, -1); s = a[..., :2].reshape(B, -1); p += 1; q *= 2; r -= 3; s /= 4; a, p, q, r, s
a = m.copy(); first = a[:, 0]; a[:, -1, ::2] = h[:, :2]; a *= 2; a[:, :1] += 1; a, first
np.linalg.solve(M[..., :3], M[..., 2:]), np.linalg.inv(M[:, 0, :, 1:]), np.linalg.solve(E, h[..., None]), np.linalg.solve(M[..., 1:], E[0, :3])
np.concatenate([h[:, :0], h], 1), h[:, 4:] @ E[4:], M[:, :0].sum(1), np.split(h, [0, 4], 1)[1]
softmax(M, 2), log_softmax(b), logsumexp(M, (1, 2)), logsumexp(m, 1, keepdims=True), one_hot(k, 3), one_hot(b.argmax(1), S), categorical(M)
m.reshape(-1, S, 2, 2), m.reshape(B, -1, 4, 1), m.mean(1), m.var(1, ddof=1), m.max((1, 2)), m.cumsum(1), b.prod(1), np.sort(b), m @ m.mT
b + np.arange(S), b * np.arange(1, S + 1) / S, b + np.arange(S - 1, -1, -1), b / np.sqrt(S) + S**2, b[..., None] * np.eye(S) + np.tri(S)
np.zeros_like(h, shape=(B, S)) + np.ones(S), np.broadcast_to(h[:, None], (B, S, 4)), np.repeat(h[:, None], S, 1), np.zeros(m.shape), b + np.full(S, 2)
m[:, 0], m[:, -1], m[:, :1], m[:, [2, -2]], m[:, ::-1], np.roll(m, 2, 1), np.roll(h, S, 1), np.tril(b[:, None] * b[..., None])
np.reciprocal(k + 1), np.mean(h.argsort(), 1, dtype=int), np.roll(M, np.array([1, 2]), (2, 3)), (5 * k + 1) % 3, h @ np.linalg.matrix_power(E, 13)
sum(np.pad(h, ((0, 0), (0, 12)))[:, i : i + 4] * h[:, i % 4, None] for i in range(12)), conv(M, np.tile(T[:, None], (5, 1, 1, 1)))
assert m.shape[:2] == b.shape and not m.shape[1] != S; conv(m, T), conv(M, T[None]), conv(m[:, :, None] * M[:, :1, :, :], T[:, None])
""".strip().splitlines()  # noqa: E501


@pytest.mark.parametrize("code", IDIOMS)
def test_idioms(code):
    Problem(Typed(code), steps=1, hidden_size=4).verify(CPU)


MISTAKES = {
    "m[:, 1:]": "this slice needs the number S.*mask it",
    "np.concatenate([b, h], 1)": "np.concatenate needs the number S",
    "np.pad(b, ((0, 0), (1, 1)))": "np.pad needs the number S",
    "m.reshape(B, -1)": r"\(B, S, 4\) cannot become \(B, -1\). A named size stays an axis",
    "m.reshape(-1, 4)": "cannot merge the batch's axis",
    "m.reshape(B, S * 4)": "cannot be computed",
    "b * np.arange(2 * S)": "cannot be computed",
    "sum(m[:, i] for i in range(S))": "needs the number S.*whole axis",
    "b / float(S)": r"np.sqrt\(S\)",
    "b if S > 1 else -b": "cannot branch",
    "b + h": r"\(B, S\) and \(B, 4\) do not broadcast",
    "b + uniform(b)": r"fixed shape, which \(B, S\) is not",
    "b += 1; b": "a given value",
    "m[:, k]": "np.take_along_axis",
    "a = h.copy(); a[:, k] = 1; a": "one_hot",
    "conv(h, T)": r"conv takes \(B, length, C\)",
    "h[:, :0]": "no elements",
    "h[:, 4]": r"index 4 is out of range for axis 1 of \(B, 4\)",
    "h[:, [0, -5]]": "index -5 is out of range",
    "h[:, np.array([True, False])]": "mask of 2 elements does not fit",
    "M[..., np.eye(2, 4, dtype=bool)]": "mask of 2 elements does not fit",
    "np.einsum('b...,b...->b', M, M)": "does not fit",
    "k & 1": "a % 2",
    "np.tile(h, 10**7).argmax(1)": "counts to at most 16,777,216",
    "h if isinstance(h, np.ndarray) else -h": "on arrays it computes something else",
}


@pytest.mark.parametrize(("code", "advice"), MISTAKES.items())
def test_mistakes(code, advice):
    with pytest.raises(cuprnn.TraceError, match=advice):
        cuprnn.Spec(Typed(code), 2, 4)
    assert type(np) is types.ModuleType


def test_only_the_step_sees_the_functions_that_take_a_named_size(monkeypatch):
    seen, ones = [], functools.partial(np.ones)
    monkeypatch.setattr(np, "ones", ones)  # as a profiler might

    class Threaded(Typed):
        def step(self, *args, **given):
            with ThreadPoolExecutor() as pool:
                seen.append(pool.submit(getattr, np, "ones").result())
            return super().step(*args, **given)

    cuprnn.Spec(Threaded("b + np.ones(S)"), 2, 4)
    assert {*seen, np.ones} == {ones}


@on(CPU, COMPILED_CPU, FUSED)
def test_a_root_of_the_distance_to_an_extreme(target):
    """The least element meets itself, so the root's infinite slope there adds nothing."""
    cell = Written(
        lambda w, x, h: (
            np.sqrt(x - x.min(1, keepdims=True))
            + np.sqrt(np.fmod(x, x))
            + np.sqrt(1 - x / x.max(1, keepdims=True))
        )
    )
    x = target.put(np.array([[[7, 3, 12, 16]]], "float32"))
    y, _, tape = cuprnn.forward(target.put(cuprnn.init(cell, 4, 4)), x, backend=target.backend)
    below, above = 0.5 / np.sqrt([4, np.inf, 9, 13]), 0.5 / 16 / np.sqrt([9 / 16, 13 / 16, 4 / 16, np.inf])
    expected = below - above + [0, -below.sum(), 0, above @ [7, 3, 12, 0] / 16]
    assert_close(
        host(cuprnn.backward(tape, target.put(np.ones(y.shape, "float32")))[1])[0, 0], expected, "float32"
    )


@on(CPU, COMPILED_CPU, FUSED)
def test_a_remainder_of_a_product_is_exact(target):
    def hashes(w, x, h):
        k = x.astype(int)
        a, b, mixed = k[:, 0], k[:, 1], (k * [2654435761, 97]).sum(1)
        found = [(a * 50257 + b) % 4096, (a * b - b * b) % 1000003, mixed % -65537, a * b // 7]
        return np.stack(found, 1)

    x = np.array([[[333, 20], [-333, 7], [50001, 49999], [-(2**24), 12345]]], "float32")
    y = cuprnn.infer(target.put(cuprnn.init(Written(hashes), 2, 4)), target.put(x), backend=target.backend)[0]
    expected = hashes(None, x[0], None).astype(float)
    expected[2:, 3] = np.nan  # float32 does not hold these quotients
    np.testing.assert_array_equal(host(y)[0], expected)


@on(CPU, COMPILED_CPU, FUSED)
def test_a_remainder_of_a_sum_is_exact(target):
    def sums(w, x, h):
        a, b = x[:, 0].astype(int), x[:, 1].astype(int)
        return np.stack([(a + b + 1) % 2, (a + 1013904223) % 1000, (-a - b) % 7, (a + b + 1) // 3], 1)

    x = np.array([[[333, 20], [-7, 5], [2**24, 2**24 - 2]]], "float32")
    y = cuprnn.infer(target.put(cuprnn.init(Written(sums), 2, 4)), target.put(x), backend=target.backend)[0]
    expected = sums(None, x[0], None).astype(float)
    expected[2, 3] = np.nan  # float32 does not hold this dividend
    np.testing.assert_array_equal(host(y)[0], expected)


@pytest.mark.parametrize(
    "index", ["b.argmax(1)", "np.where(k > 0, categorical(np.tile(h, 75)), k)", "np.argsort(-b)[:, 0]"]
)
def test_an_index_that_an_output_would_round(index):
    def infer(code, dtype):
        given = {"m": np.zeros((300, 4), dtype), "b": (np.arange(300) == 299).astype(dtype)}
        w, x = cuprnn.init(Typed(code), 0, 4, dtype=dtype), np.zeros((1, 1, 0), dtype)
        return cuprnn.infer(w, x, given=given, output=("value0", "value1"), seed=0, backend="reference")[0]

    with pytest.raises(cuprnn.Unsupported, match=r"'value1' is an index of up to 299.*index // 256"):
        infer(f"b + np.arange(S), {index}", dtype_of("bfloat16"))
    high, low = map(host, infer(f"i = {index}; i // 256, i % 256", dtype_of("bfloat16")))
    assert 256 * high + low == infer(f"b, {index}", "float16")[1]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"given": lambda *_: ["m"]}, "given must return a dict"),
        ({"given": lambda *_: {"m": "S"}}, "given must give 'm' a shape"),
        ({"given": lambda *_: {"m": ("S; trap()",)}}, "given must give 'm' a shape"),
        ({"given": lambda *_: {"a b": ()}}, "identifier"),
        ({"given": lambda *_: {"m": ("S", 4)}}, r"step\(self, w, x, h, M, \*, m\)"),
        ({"given": lambda _, inputs, hidden: {"m": ("S", inputs), "b": ("S",)}}, "same given values"),
        ({"state_sizes": lambda *_: ((2, 2), 3)}, "first state is the output, and is flat"),
        ({"state_sizes": lambda *_: (4, ("S",))}, "state_sizes must give 'M'"),
        ({"state_sizes": lambda *_: (4, (1 << 13, 1 << 13))}, "at most 16,777,216"),
        ({"parameters": lambda *_: {"a": {"b": ()}, "a.b": ()}}, "same name"),
        ({"step": lambda _, w, x, h, M, m, b: (h, M[:, 0])}, r"must be \(B, 2, 3, 4\); got \(B, 3, 4\)"),
    ],
)
def test_a_class_that_is_wrong(members, message):
    with pytest.raises(cuprnn.TraceError, match=message):
        cuprnn.Spec(type("Wrong", (Typed,), members)("h"), 2, 4, 2)


@on(CPU, COMPILED_CPU, FUSED)
def test_an_index_out_of_range_gives_nan(target):
    w = cuprnn.init(Written(lambda w, x, h: w["E"][x[:, 0].astype(int)], {"E": "3,H"}), 1, 2)
    x = np.array([0, 2, -1, -3, 3, -4, 1e30, np.nan], "float32").reshape(1, -1, 1)
    y = cuprnn.infer(target.put(w), target.put(x), backend=target.backend)[0][0]
    assert_same_bits(y[:4], w["E_l0"][[0, 2, 2, 0]])
    assert np.isnan(host(y[4:])).all()


@pytest.mark.parametrize("name", TENSOR_CELLS)
def test_a_trace_does_not_grow_with_the_sizes(name):
    def size_of(hidden):
        return len(json.dumps(stored.to_data(step_of(cuprnn.Spec(TENSOR_CELLS[name], 1 << 22, hidden), 0))))

    tracemalloc.start()
    small, large = size_of(1024), size_of(4096)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert large < 1.2 * small and most < 2e6


@pytest.mark.parametrize(
    ("function", "has_tensors"),
    [
        (lambda w, x, h: cells.layer_norm(h.reshape(-1, 8, 64)).reshape(h.shape) @ np.eye(512), False),
        (lambda w, x, h: (h.reshape(-1, 8, 64) @ w["G"][0, :64, :64]).reshape(h.shape), True),
        (lambda w, x, h: np.einsum("bgi,gio->bgo", h.reshape(-1, 4, 128), w["G"]).reshape(h.shape), False),
        (lambda w, x, h: np.roll(h, 1, 1) + np.tile(h[:, :128] @ w["G"][2].T, 4), False),
        (lambda w, x, h: cells.one_hot(h.argmax(-1), 512), False),
        (lambda w, x, h: cells.layer_norm(h.reshape(-1, 64, 8).mT).mT.reshape(h.shape), True),
        (lambda w, x, h: h[:, ::-1], True),
        (lambda w, x, h: h.cumsum(-1), True),
    ],
)
def test_few_pieces_stay_matrices(function, has_tensors):
    assert step_of(cuprnn.Spec(Written(function, {"G": "4,128,128"}), 3, 512), 0).has_tensors == has_tensors


@pytest.mark.parametrize("chosen", [lambda a: a.max(1)[:, None], lambda a: np.sort(a)[:, -2:-1]])
def test_a_quotient_is_compared_with_its_own_extreme(chosen):
    """A GPU's quick quotient may differ from the exact one, which a comparison otherwise takes."""
    step = step_of(cuprnn.Spec(Written(lambda w, x, h: h / x >= chosen(h / x)), 4, 4), 0)
    assert step.new_states[0].args[1].op == "divide"


@pytest.mark.slow
def test_the_helpers_on_arrays():
    special, signal = pytest.importorskip("scipy.special"), pytest.importorskip("scipy.signal")
    rng = np.random.default_rng(0)
    a = np.array([[1000, 999, -np.inf], [-1000, 0, 3]])
    for name in ("softmax", "log_softmax", "logsumexp"):
        for axis in (0, 1):
            np.testing.assert_allclose(
                getattr(cells, name)(a, axis), getattr(special, name)(a, axis), 0, 1e-12
            )
    assert cells.logsumexp(np.full(2, -np.inf)) == -np.inf
    assert cells.one_hot([2, 3], 3).tolist() == [[0, 0, 1], [0, 0, 0]]
    picture, kernel = rng.standard_normal((1, 5, 6, 2)), rng.standard_normal((3, 4, 2, 1))
    whole = sum(signal.correlate(picture[0, ..., c], kernel[..., c, 0]) for c in range(2))
    assert_close(cells.conv(picture, kernel)[0, ..., 0], whole[1:-1, 2:-1], "float64")


@pytest.mark.parametrize("size", [4, "S"])
def test_categorical_draws_by_its_probabilities(size):
    class Drawing(cuprnn.Cell):
        parameters, given = (lambda *_: {}), (lambda *_: {"logits": (size,)})

        def step(self, w, x, h, *, logits):
            return cells.one_hot(cells.categorical(logits), 4)

    logits, x = np.array([0, -np.inf, 2, 1], "float32"), np.zeros((2, 10_000, 0), "float32")
    y = cuprnn.infer(cuprnn.init(Drawing(), 0, 4), x, given={"logits": logits}, seed=0, backend="reference")[
        0
    ]
    np.testing.assert_allclose(y.mean((0, 1)), cells.softmax(logits), 0.06)


@pytest.mark.parametrize(
    ("cell", "name", "fields"),
    [
        (cells.LSTM, "lstm", {"layer_norm": True, "proj_size": 3, "bias": False}),
        (cells.GRU, "gru", {"reset_after": False}),
        (cells.RNN, "rnn_tanh", {"activation": "relu"}),
    ],
)
def test_a_built_in_cell_by_itself_and_inside_another(cell, name, fields):
    inner = cell(**fields)

    class Outer(cuprnn.Cell):
        states, state_sizes = inner.states, inner.state_sizes

        def parameters(self, inputs, hidden):
            return {"a": {"b": inner.parameters(inputs, hidden)}, "none": {}}

        def initialize(self, w, rng):
            inner.initialize(w["a"]["b"], rng)

        def step(self, w, x, *states):
            inner.step(w["a"]["b"] | w["none"], x, *states)  # a second use must not clash with the first
            return inner.step(w["a"]["b"], x, *states)

    named, outer = (
        cuprnn.init(each, 2, 4, num_layers=2, **own) for each, own in ((name, fields), (Outer(), {}))
    )
    assert cuprnn.Spec(inner, 2, 4, 2) == named.spec
    assert all((outer[f"a.b.{key}"] == named[key]).all() for key in named if key.startswith("ln"))
    for key, value in named.items():
        outer[f"a.b.{key}"] = value
    x = np.sin(np.arange(12, dtype="float32")).reshape(3, 2, 2)
    assert_same_bits(*(cuprnn.infer(w, x, backend="reference")[0] for w in (outer, named)))


def test_a_built_in_cell_checks_its_fields():
    with pytest.raises(ValueError, match="peephole is for an LSTM"):
        cells.GRU(peephole=True)
    assert cuprnn.Spec(cells.GRU(bias=False), 3, 4, bias=False) == cuprnn.Spec("gru", 3, 4, bias="none")
    assert cuprnn.Spec(cells.MinGRU(), 3, 4, bias=True) == cuprnn.Spec(cells.MinGRU(), 3, 4)
    with pytest.raises(ValueError, match="leave one out"):
        cuprnn.Spec(cells.GRU(bias="input"), 2, 4, bias="none")


@pytest.mark.parametrize("name", TENSOR_CELLS)
def test_files_and_pickles(name, tmp_path):
    problem = Problem(TENSOR_CELLS[name], steps=2, input_size=0)
    cuprnn.save(problem.w, tmp_path / "w.safetensors")
    for w in (pickle.loads(pickle.dumps(problem.w)), loaded := cuprnn.load(tmp_path / "w.safetensors")):
        assert (w.spec, w.flat.tobytes()) == (problem.w.spec, problem.w.flat.tobytes())
    assert cuprnn.load(tmp_path / "w.safetensors", cell=problem.cell).spec.cell is problem.cell
    members = ("states", "parameters", "state_sizes", "given", "step")
    with keeping_tensors():  # the stored cell's own step, in a trace and on arrays
        outer = type("Outer", (cuprnn.Cell,), {each: getattr(loaded.spec.cell, each) for each in members})
        assert cuprnn.Spec(outer(), 0, 8) == problem.w.spec


def test_the_stored_trace_of_version_0_2():
    """The file is `cuprnn.save` of these weights. It has every operation that a step's trace can."""
    code = "E[k], M.prod(1), M[:, ::-1].mT @ T.mT, m.mean(1) * np.arange(4), one_hot(categorical(b), S)"
    w = cuprnn.load(DATA / "tensors_0.2.safetensors", cell=Typed(code))  # it raises for another function
    assert_same_bits(w.flat, cuprnn.init(Typed(code), 0, 4, seed=0).flat)
    assert {*graph.TENSOR_OPERATIONS} - {node.op for node in graph.walk(step_of(w.spec, 0).roots)} == {
        "scatter"
    }


@pytest.mark.parametrize("name", ["attention", "memory_network", "sampler"])
def test_a_damaged_trace_is_refused_or_sound(name):
    original, chance, outcomes = stored.to_data(Problem(TENSOR_CELLS[name]).step), random.Random(0), set()
    for _ in range(60):
        data = {key: copy.deepcopy(value) for key, value in original.items() if key != "checksum"}
        entry = chance.choice(
            [*data["nodes"], *data.get("shapes", ()), *(shape for _, shape in data.get("given", ()) if shape)]
        )
        entry[chance.randrange(len(entry))] = chance.choice(
            [-2, -1, 0, 1, 2, 3, 2**70, "a b", "flip", "take"]
        )
        try:
            step = stored.from_data(data | {"checksum": stored._digest(data)}, stored.Limits())
        except ValueError:
            outcomes.add("refused")
        else:
            sizes = probe.sizes_for(step)
            with np.errstate(all="ignore"):
                found = probe.evaluated(step, sizes)(
                    probe.leaves_for(step, 1, np.random.default_rng(0), sizes)
                )
            assert [a.shape for a in found] == [probe.shape_of(node, sizes) for node in step.roots]
            outcomes.add("ran")
    assert outcomes == {"refused", "ran"}
