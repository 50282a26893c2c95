"""Values at which a formula or a gradient is easily wrong, and refusals whose advice has to work."""

import dataclasses

import numpy as np
import pytest

import cuprnn
from cuprnn._compiler import graph
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.options import Switches
from cuprnn._steps import step_of
from cuprnn.cells import log_softmax, logsumexp, sigmoid, softmax
from cuprnn.cells._catalogue import CATALOGUE
from tests.cells.zoo import DENSE, Written, dense
from tests.support import (
    COMPILED_CPU,
    CPU,
    FUSED,
    assert_close,
    beyond_cudnn,
    check,
    host,
    on,
    random_case,
    run,
)

TINY = np.finfo("float32").tiny


def of_x(function, x, target=CPU, backend=None):
    """A step of x alone, for a vector or rows of x."""
    x = np.atleast_2d(x)
    width = np.shape(function(x))[1]
    cell = Written(lambda w, x, h: function(x), widths={"y": str(width)})
    w = target.put(cuprnn.init(cell, x.shape[1], width, dtype=x.dtype))
    return host(cuprnn.infer(w, target.put(x[None]), backend=backend or target.backend)[0])[0]


def exact(a):
    """Each of these has one right float."""
    found = [a // 0.1, -a // 0.1, a % (2 * np.pi), -a % 0.3, a % -7, np.fmod(-a, 1e-3), np.floor(a / 49)]
    found += [np.round(a, -1), np.ceil(np.log2(a)), np.floor(np.log2(a)), np.signbit(a % -1)]
    return np.hstack(found)


@beyond_cudnn
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_divisions_and_logarithms_before_a_jump_are_exact(target, dtype):
    x = np.array([1, 7, 8, 25, 49, 98, 1000, 2**13, 2**29, 1.1e6, 1e20], dtype)
    np.testing.assert_array_equal(of_x(exact, x, target)[0], exact(x[None])[0])


@beyond_cudnn
def test_a_mean_of_ones_is_one(target):
    for dtype, width in (("float32", 41), ("float64", 49)):
        found = of_x(lambda a: (a > 0).mean(-1, keepdims=True) == 1, np.ones(width, dtype), target)
        assert found.tolist() == [[1]]


def test_a_clip_of_bools_is_a_bool():
    def function(a):
        clipped = np.clip(a > 0, a > 2, a > 1)
        return 1.0 * (clipped + clipped)

    assert of_x(function, np.array([0.5, 1.5])).tolist() == [[0, 1]]


def test_a_remainder_has_its_slope_between_teeth_of_any_fineness():
    w = cuprnn.init(Written(lambda w, x, h: 1 % np.exp(x), widths={"y": "1"}), 1, 1, dtype="float64")
    y, _, tape = cuprnn.forward(w, np.full((1, 1, 1), -30.0))
    np.testing.assert_allclose(cuprnn.backward(tape, np.ones_like(y))[1], -1)  # −⌊e³⁰⌋·e⁻³⁰


def test_the_logarithm_of_a_gate_near_one_keeps_its_digits():
    found = of_x(lambda a: np.log(np.exp(a) / (np.exp(a) + 3)), np.array([49.0]))
    np.testing.assert_allclose(found, -3 * np.exp(-49), 1e-12)


def test_a_wave_has_its_slope_at_any_frequency():
    w = cuprnn.init(Written(lambda w, x, h: np.sinc(np.exp2(x)), widths={"y": "1"}), 1, 1, dtype="float64")
    y, _, tape = cuprnn.forward(w, np.full((1, 1, 1), 32.0))
    np.testing.assert_allclose(cuprnn.backward(tape, np.ones_like(y))[1], np.log(2))  # cos(2³²π)·ln 2


def extreme(a):
    quotient = 3 / (np.exp(np.tanh(a)) + TINY)
    return np.hstack([quotient, np.hypot(a, a), np.log(1e-30 + np.exp(np.tanh(a))), np.logaddexp(a, a)])


@beyond_cudnn
def test_large_and_small_values(target):
    x = np.array([1e-30, 0.01, 1, -3, 1e30, np.inf], "float32")
    np.testing.assert_allclose(of_x(extreme, x, target), extreme(x[None]), 1e-5, 1e-7)


@beyond_cudnn
def test_a_matrix_that_is_multiplied_by_and_reduced(target):
    cell = Written(lambda w, x, h: np.tanh(dense(w, x, h) + np.vecdot(w["R"], w["b"], axis=0)), DENSE)
    check(random_case(cell, precision=target.precision, input_size=3, hidden_size=3, steps=2), target)


def test_a_denormal_constant_is_not_flushed():
    def function(a):
        return np.hstack([np.log(a + 1e-38), a / (a + 1e-38)])

    x = np.array([0, 1], "float32")
    np.testing.assert_allclose(of_x(function, x, backend="auto"), function(x[None]), 1e-6)
    with pytest.raises(cuprnn.Error, match="flushes"):
        of_x(function, x, backend="cpu")


@beyond_cudnn
def test_a_cast_to_float32_rounds(target):
    x = np.array([0.1, 1 / 3, 1e-3])
    found = of_x(lambda a: a - a.astype(np.float32), x, target)
    assert found.all() and np.array_equal(found[0], x - x.astype(np.float32))


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.sin(2764.6 * a.astype(np.float64)),
        lambda a: np.sin(np.multiply(2764.6, a, dtype=float)),
        lambda a: a.sum(-1, dtype="float64", keepdims=True),
        lambda a: np.float_power(a, 2),
    ],
)
def test_a_cast_to_float64_needs_such_weights(function):
    x = 3600 + np.array([[0.013, 0.026]])
    np.testing.assert_allclose(of_x(function, x), function(x), 1e-9)
    with pytest.raises(cuprnn.TraceError, match=r'dtype="float64".*astype\(h.dtype\)'):
        of_x(function, x.astype("float32"))


def test_casts_that_change_nothing_are_taken():
    def function(a):
        counts = (a > 0).sum(-1, keepdims=True).astype(float) + np.where(a > 1, 1, 0).astype(np.float64)
        scale = np.cos(np.linspace(0, 9, 2, dtype=a.dtype)) * a.dtype.type(0.1)
        return counts.astype(a.dtype) * scale + a.astype(np.result_type(a, 1.0)) + np.zeros_like(a, float)

    x = np.array([[0.5, 2]], "float32")
    np.testing.assert_allclose(of_x(function, x), function(x), 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a / (abs(a) + np.finfo(a.dtype).tiny),
        lambda a: np.minimum(a, 1 - np.finfo(a.dtype).eps),
        lambda a: np.maximum(a, np.finfo(a.dtype.type).min),
        lambda a: a + np.full(2, np.finfo(a.dtype).eps) * [1, 2],
        lambda a: a + (1e-6 if a.dtype == np.float32 else 1e-12),
    ],
)
def test_a_step_that_depends_on_the_dtype_is_refused(function):
    with pytest.raises(cuprnn.TraceError, match=r"np.finfo\(np.float32\)"):
        of_x(function, np.ones(2, "float32"))


NOT_TAKEN = {
    "elu": lambda a, k: np.where(a > 0, a, k * np.expm1(a)),
    "root": lambda a, k: np.where(a > 0, k * np.sqrt(a), 0),
    "entropy": lambda a, k: np.select([a > 0], [a * np.log(a)], k),
    "quotient": lambda a, k: np.where(a > 0, k / np.maximum(a, 0), 0).clip(-5, 5),
    "clipped": lambda a, k: np.clip(k * np.exp(a), -5, 5),
    "masked": lambda a, k: np.sqrt(k * k * abs(a) * (a > 0)),
    "saturated": lambda a, k: np.exp(-np.exp(a)) + k / (np.exp(a) + 1e-9 + k * k) + np.sqrt(sigmoid(2 * a)),
}


def not_taken(w, x, h):
    a = dense(w, x, h)
    return np.tanh(0.01 * sum(function(a, w["b"]) for function in NOT_TAKEN.values()))


def with_gaps(w, x, h):
    return np.where(np.isnan(x[:, :1]), h, np.tanh(dense(w, x, h)))


def with_gaps_in_a_layer(w, x, h):
    return np.where(np.isnan(x[:, :1]), h, np.tanh(np.tanh(dense(w, np.tanh(x), h)) @ w["R"]))


def with_gaps_in_a_matrix(w, x, h):
    """The first unit has no inputs, so its row cannot be normalised."""
    rows = abs(w["R"]) * np.tri(3, k=-1)
    total = rows.sum(axis=1)
    return np.tanh(dense(w, x, h) + np.where(total > 0, (h + x) @ (rows / total[:, None]).T, 0))


def differences(case):
    """dw by central differences of a loop over the plain step, in float64."""
    w, found = case.w.to(dtype="float64"), []
    for nudge in 1e-6 * np.eye(w.flat.size):
        losses = []
        for flat in (w.flat + nudge, w.flat - nudge):
            own = {name.removesuffix("_l0"): value for name, value in cuprnn.Weights(w.spec, flat).items()}
            h, loss = host(case.state[0][0]), 0
            for x_t, dy_t in zip(case.x, case.dy, strict=True):
                with np.errstate(all="ignore"):
                    h = w.spec.cell.step(own, host(x_t), h)
                loss += np.vdot(h, dy_t)
            losses.append(loss)
        found.append((losses[0] - losses[1]) / 2e-6)
    return np.array(found)


def check_side_not_taken(function, target):
    case = random_case(Written(function, DENSE), precision="float32", input_size=3, hidden_size=3, steps=4)
    if function is not_taken:
        case.x[::2] *= 300
    elif function is not with_gaps_in_a_matrix:
        case.x[np.random.default_rng(0).random(case.x.shape[:2]) < 0.4] = np.nan
    found = run(case.but(dstate=None), target)
    assert all(np.isfinite(each).all() for each in found.values())
    dw = np.concatenate([found[f"dw.{name}"].ravel() for name in case.w])
    assert_close(dw, differences(case), "tf32")


@beyond_cudnn
@pytest.mark.parametrize("function", [not_taken, with_gaps, with_gaps_in_a_layer, with_gaps_in_a_matrix])
def test_the_side_not_taken_adds_nothing_to_a_gradient(target, function):
    check_side_not_taken(function, target)


@pytest.mark.parametrize("name", NOT_TAKEN)
def test_each_kind_of_side_on_its_own(name):
    def function(w, x, h):
        return np.tanh(0.01 * NOT_TAKEN[name](dense(w, x, h), w["b"]))

    case = random_case(Written(function, DENSE), precision="float32", input_size=3, hidden_size=3, steps=2)
    case.x[0] *= 300
    found = run(case.but(dstate=None), CPU)
    assert_close(np.concatenate([found[f"dw.{key}"].ravel() for key in case.w]), differences(case), "tf32")


def check_against_differences(function, target, change):
    """`change` writes to x. The first state is zero."""
    cell = Written(lambda w, x, h: np.tanh(h @ w["W"] + w["b"] + function(x, h, w["R"], w["b"])), DENSE)
    case = random_case(cell, precision="float32", input_size=3, hidden_size=3, steps=3, size=4)
    change(case.x)
    case.state[0][...] = 0
    found = run(case.but(dstate=None), target)
    assert all(np.isfinite(each).all() for each in found.values())
    assert_close(np.concatenate([found[f"dw.{key}"].ravel() for key in case.w]), differences(case), "tf32")


ROOTS = {
    "state": lambda x, h, R, b: np.sqrt((h * h) @ abs(R)),
    "input": lambda x, h, R, b: np.sqrt((x * x) @ np.exp(R)),
    "cube": lambda x, h, R, b: np.cbrt((x * x) @ np.exp(R)),
    "power": lambda x, h, R, b: ((x * x) @ np.exp(R)) ** sigmoid(b),
    "metric": lambda x, h, R, b: np.sqrt(np.einsum("bi,ij,bj->b", h, R @ R.T, h))[:, None],
    "squashed": lambda x, h, R, b: np.sqrt(np.tanh((x * x) @ np.exp(R)).max(-1, keepdims=True)),
    "angle": lambda x, h, R, b: np.arccos(np.exp(-(x * x) @ np.exp(R) / 9)),
    "distance": lambda x, h, R, b: np.arccosh(1 + (x * x) @ np.exp(R)),
}
LOGITS = {
    "softmax": lambda x, h, R, b: softmax((x + h) / np.exp(b)),
    "twice": lambda x, h, R, b: softmax(log_softmax(x + h @ R) * np.exp(b) * sigmoid(h)),
    "logsumexp": lambda x, h, R, b: logsumexp((x[:, :, None] + R) * np.exp(b), axis=1),
    "plain": lambda x, h, R, b: 1 / np.exp(x * np.exp(b)).sum(-1, keepdims=True),
    "max": lambda x, h, R, b: (x * np.exp(b)).max(-1, keepdims=True),
    "maximum": lambda x, h, R, b: np.maximum(x * np.exp(b), h),
}


@on(CPU, COMPILED_CPU)
@pytest.mark.parametrize("name", ROOTS)
def test_a_root_of_a_product_has_no_slope_at_zero(target, name):
    check_against_differences(ROOTS[name], target, lambda x: x[:, 0].fill(0))


@on(CPU, COMPILED_CPU)
@pytest.mark.parametrize("name", LOGITS)
def test_a_masked_logit_adds_nothing_to_its_temperature(target, name):
    check_against_differences(LOGITS[name], target, lambda x: x[:, :2, 1].fill(-np.inf))


@on(FUSED)
def test_roots_and_masked_logits_in_the_fused_kernels(target):
    check_against_differences(ROOTS["state"], target, lambda x: x[:, 0].fill(0))
    check_against_differences(LOGITS["softmax"], target, lambda x: x[:, :2, 1].fill(-np.inf))


def test_a_root_of_a_state_that_came_from_a_product():
    def function(w, x, h, c):
        return np.sqrt(c), (x * x) @ w["R"]

    w = cuprnn.init(Written(function, {"R": "I,H"}, {"y": "H", "c": "H"}), 1, 1, dtype="float64")
    w["R_l0"] = 4
    y, _, tape = cuprnn.forward(w, np.array([0.0, 3, 1]).reshape(3, 1, 1))
    dw, dx, _ = cuprnn.backward(tape, np.ones_like(y))
    np.testing.assert_allclose([*dw.flat, *dx.flat], [3 / 4, 0, 2, 0])  # the loss is 3·√R


def test_a_root_of_no_product_keeps_its_infinite_slope():
    w = cuprnn.init(Written(lambda w, x, h: np.sqrt(x), widths={"y": "2"}), 2, 2)
    y, _, tape = cuprnn.forward(w, np.array([[[0, 4]]], "float32"))
    np.testing.assert_allclose(cuprnn.backward(tape, np.ones_like(y))[1], [[[np.inf, 0.25]]])


class Attending(cuprnn.Cell):
    def parameters(self, inputs, hidden):
        return {"R": (hidden, hidden)}

    def given(self, inputs, hidden):
        return {"memory": ("S", hidden), "bias": ("S",), "temperature": ()}

    def step(self, w, x, h, *, memory, bias, temperature):
        scores = np.einsum("bsh,bh->bs", memory, x + h @ w["R"]) + bias
        return np.einsum("bs,bsh->bh", softmax(scores / temperature[:, None]), memory)


@on(CPU, COMPILED_CPU)
def test_a_memory_that_is_masked_has_the_gradients_of_one_that_is_cut(target):
    w, rng = cuprnn.init(Attending(), 3, 3, dtype="float64", seed=0), np.random.default_rng(0)
    x, memory, bias = rng.random((4, 2, 3)), rng.random((2, 5, 3)), np.array([0, 0, 0, -np.inf, -np.inf])

    def gradients(count):
        given = {"memory": memory[:, :count], "bias": bias[:count], "temperature": np.array([0.5, 2])}
        y, _, tape = cuprnn.forward(w, x, given=given, backend=target.backend)
        dw, dx, _, dgiven = cuprnn.backward(tape, y)
        return np.hstack([dw.flat, dx.ravel(), dgiven["temperature"], dgiven["memory"][:, :3].ravel()])

    np.testing.assert_allclose(gradients(5), gradients(3), 1e-10, equal_nan=False)


def steep(w, x, h, c):
    """The new c has an infinite slope where x is zero."""
    return np.tanh(dense(w, x, h) + c), np.sqrt(abs(w["b"]) + x[:, :1] - abs(w["b"]))


def check_option_drops_a_step(option, target):
    """Each option drops the c of the second step in its own way."""
    cell, second = Written(steep, DENSE, {"h": "H", "c": "H"}), np.arange(3)[:, None] == np.ones(2)
    options = {
        "mask": {"mask": ~second},
        "reset": {"reset": np.roll(second, 1, axis=0)},
        "lengths": {"lengths": [1, 1]},
        "zoneout": {"zoneout": 1 - 1e-6},
    }[option]
    case = random_case(cell, precision="float32", input_size=3, hidden_size=3, steps=3, size=2, **options)
    case.x[..., 0] = np.where(second, 0, 1)
    case.dstate.c[...] *= option != "reset"
    found, moved = run(case, target), case.x.copy()
    moved[1, :, 0] = 1e-6
    for name, expected in run(case.but(x=moved), CPU).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-4, equal_nan=False, err_msg=name)


@beyond_cudnn
@pytest.mark.parametrize("option", ["mask", "reset", "lengths", "zoneout"])
def test_what_an_option_drops_adds_nothing_to_a_gradient(target, option):
    check_option_drops_a_step(option, target)


def test_no_built_in_or_catalogue_cell_pays_for_selecting():
    specs = [cuprnn.Spec(cell(), 4, 8) for cell in CATALOGUE.values()]
    specs = [spec for spec in specs if not step_of(spec, 0).has_tensors]  # scans have no `Loop`
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        specs += [cuprnn.Spec(name, 4, 8), cuprnn.Spec(name, 4, 8, layer_norm=True)]
    lstm = cuprnn.Spec("lstm", 4, 8, cell_clip=1.0, peephole=True, proj_size=3)
    for spec in [*specs, lstm, dataclasses.replace(lstm, activation="softsign")]:
        for switches in (Switches(training=True), Switches(*[True] * 6)):
            loop = Loop(step_of(spec, 0), switches)
            assert not loop.hazards.doubtful and not loop.skips_gaps, spec


@pytest.mark.parametrize(
    ("function", "selects"),
    [
        (lambda a, h: np.exp(a) / np.exp(a).sum(-1, keepdims=True), 0),
        (lambda a, h: (h + a) / (1 + a * h) + np.log(a) * h + np.exp(a * h), 0),
        (lambda a, h: np.exp(-np.exp(a)) * h, 1),
        (lambda a, h: np.tanh(a) * h + np.sqrt(a) * sigmoid(a), 1),
    ],
)
def test_a_gradient_selects_only_where_a_finite_result_leaves_doubt(function, selects):
    cell = Written(lambda w, x, h: function(dense(w, x, h), h), DENSE)
    loop = Loop(step_of(cuprnn.Spec(cell, 4, 8), 0), Switches(training=True))
    nodes = graph.walk(node for group in loop.backward for node in group)
    assert sum(node.op == "where" for node in nodes) == selects


def switched_off(w, x, h):
    return np.sqrt(abs(np.tanh(dense(w, x, h))) * (abs(w["b"]) * (w["b"] > 0)))


def emptied_a_step_before(w, x, h, c):
    return np.tanh(dense(w, x, h) + np.sqrt(c)), sigmoid(dense(w, x, h)) * (x[:, :1] > 1)


def overflowed_a_step_before(w, x, h, c):
    return np.tanh(dense(w, x, h) + c), np.exp(300 * dense(w, x, h))


def emptied_a_layer_below(w, x, h):
    return sigmoid(dense(w, x, h) + np.sqrt(x)) * (h > 0)


@beyond_cudnn
@pytest.mark.parametrize(
    "function", [switched_off, emptied_a_step_before, overflowed_a_step_before, emptied_a_layer_below]
)
def test_a_zero_wins_over_an_infinity_from_beyond_the_step(target, function):
    states = dict.fromkeys("hc"[: function.__code__.co_argcount - 2], "H")
    w = cuprnn.init(Written(function, DENSE, states), 3, 3, num_layers=2, seed=0)
    w["b_l0"] = w["b_l1"] = [0.5, -0.5, 0.25]
    x = np.random.default_rng(0).uniform(0.1, 2, (4, 5, 3)).astype("float32")
    h = np.sign(x[:2] - 1)
    state = (h, np.ones_like(h))[: len(states)]
    y, _, tape = cuprnn.forward(
        *map(target.put, (w, x)), tuple(map(target.put, state)), backend=target.backend
    )
    dw, dx, _ = cuprnn.backward(tape, target.put(np.ones_like(x)))
    assert tape.backend == target.backend
    assert all(np.isfinite(host(each)).all() for each in (y, dx, dw.flat))


TABLE = np.arange(12.0).reshape(4, 3) ** 2
REMEDIES = [
    ("table[index]", "np.asarray(table, like=h)[index]", "table[index]"),
    ("np.take(table, index, 0)", "np.asarray(table, like=h)[index]", "table[index]"),
    (
        "a[np.arange(len(a)), index]",
        "np.take_along_axis(a, index[:, None], axis=1)",
        "a[range(5), index, None]",
    ),
    ("a[:, index]", "np.take_along_axis(a, index[:, None], axis=1)", "a[range(5), index, None]"),
    (
        "np.roll(a, shift, 1)",
        "np.take_along_axis(a, (np.arange(n) - shift[:, None]) % n, axis=1)",
        "list(map(np.roll, a, shift))",
    ),
    ("np.outer(a, b)", "a[:, :, None] * b[:, None, :]", "list(map(np.outer, a, b))"),
    ("np.diag(v)", "v[..., None] * np.eye(n)", "list(map(np.diag, v))"),
    ("a @ M", 'np.einsum("bi,bij->bj", a, M)', "list(map(np.dot, a, M))"),
    ("np.searchsorted(edges, a)", "(a[..., None] > edges).sum(-1)", "np.searchsorted(edges, a)"),
    *(
        (f"special.{name}(a, -1)", f"cuprnn.cells.{name}", f"special.{name}(a, -1)")
        for name in ("softmax", "log_softmax", "logsumexp")
    ),
]


@pytest.mark.parametrize(("code", "remedy", "meant"), REMEDIES)
def test_a_refusals_remedy_gives_what_was_meant(code, remedy, meant):
    scope = {"np": np, "n": 4, "table": TABLE, "edges": np.arange(4.0), "cuprnn": cuprnn}
    if "special" in code:
        scope["special"] = pytest.importorskip("scipy.special")

    def function(text):
        def run(a):
            own = dict.fromkeys("ahv", a) | {"b": a * a, "M": np.sin(a[:, None] - a[..., None] / 2)}
            own |= dict.fromkeys(("index", "shift"), a[:, 0].astype(int))
            value = eval(text, scope | own)
            value = value(a) if callable(value) else np.array(value) if isinstance(value, list) else value
            return value.reshape(a.shape[0], -1) * 1.0

        return run

    x = np.random.default_rng(0).uniform(0.1, 4, (5, 4))
    with pytest.raises(cuprnn.TraceError) as caught:
        cuprnn.Spec(Written(lambda w, x, h: function(code)(x)), 4, 4)
    assert remedy in str(caught.value)
    np.testing.assert_allclose(of_x(function(remedy), x), function(meant)(x), 1e-12)
