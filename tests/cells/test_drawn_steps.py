"""Drawn steps against NumPy and finite differences, with values at the edges of float32 too.

CUPRNN_TEST_SEEDS=5000 draws more of them.
"""

import dataclasses
import os
import random
import re

import numpy as np
import pytest

import cuprnn
from cuprnn._compiler import graph
from cuprnn._compiler.options import Switches
from cuprnn._compiler.scan import Scan
from cuprnn._compiler.step import kind_of
from cuprnn._compiler.tracer import traced
from cuprnn._steps import step_of
from tests.cells.drawn import (
    ELEMENTWISE,
    IN_PLACE,
    ROWS,
    SHAPES,
    STRUCTURAL,
    WIDTH,
    Drawn,
    Flushing,
    Sawing,
    drawn,
    quiet,
)
from tests.cells.tensors import keeping_tensors
from tests.support import COMPILED_CPU, CPU, FUSED, host, on

SEEDS = int(os.environ.get("CUPRNN_TEST_SEEDS", "80"))
LINES = 5
FORM = np.finfo("float32")
EDGES = [0, 1, 2, 0.1, 0.5, 8, 49, 1000, 1e-7, 87, 89, 104, 2**24, 1e6, 1e20, 1e-23, FORM.max, np.inf, np.nan]
SUMS = "sum|mean|average|var|std|norm|reduce|@|mat|dot|inner"


def step_for(seed, shows_all):
    """Every template comes in turn, beside some that are drawn."""
    chance, every = random.Random(seed), ELEMENTWISE + STRUCTURAL
    templates = [every[(2 * seed + index) % len(every)] for index in range(2)]
    templates += [
        chance.choice(chance.choice([ELEMENTWISE, STRUCTURAL] * 3 + [IN_PLACE])) for _ in range(LINES - 2)
    ]
    chance.shuffle(templates)
    return drawn(seed, templates, shows_all)


def dtype_for(seed):
    return "float64" if seed % 3 == 2 else "float32"


def operands(rng, edges, scatter=0):
    """The parameters, x and h, which float32 holds exactly. The first rows are ordinary."""
    values = {name: rng.uniform(-2, 2, shape) for name, shape in SHAPES.items()}
    for name, width in (("x", 2 * WIDTH), ("h", WIDTH)):
        at_edge = rng.random((ROWS, width)) < np.linspace(-0.3, 1, ROWS)[:, None]
        edge = rng.choice(edges, at_edge.shape) * rng.choice([-1, 1], at_edge.shape)
        edge *= 1 + scatter * np.sin(np.arange(edge.size)).reshape(edge.shape)
        values[name] = np.where(at_edge, edge, rng.uniform(-2, 2, at_edge.shape))
    return {name: np.asarray(value, "float32").astype(float) for name, value in values.items()}


def in_numpy(cell, values, dtype, after=None, kind=np.ndarray):
    with quiet():
        own = {name: np.array(value, dtype).view(kind) for name, value in values.items()}
        return dataclasses.replace(cell, after=after).step(own, own["x"], None, own["h"])[0].astype(float)


def is_own_float(value):
    return isinstance(value, np.ndarray) and value.dtype != bool and value.flags.writeable


def moved(seed, size, spares_integers=True):
    """Moves each element of a line's result by up to this share, as rounding might. Even seeds flush."""
    rng = np.random.default_rng(seed)

    def after(value, line):
        if is_own_float(value):
            shift = size * rng.uniform(-1, 1, value.shape)
            if re.search(r"log.*(exp|sigmoid)|sinc", line):  # these cancel in NumPy
                value += shift * (1 + abs(value).clip(max=1e30))
            else:
                value *= np.where(spares_integers & (value == np.rint(value)), 1, 1 + shift)
            value[abs(value) < np.finfo(value.dtype).tiny] *= seed % 2

    return after


def cancelled(cell, near, dtype):
    """Zero for a sum that has no digit in common with that of `near`, as another order of adding may give."""
    theirs = []
    in_numpy(cell, near, dtype, lambda value, line: theirs.append(np.array(value)))

    def after(value, line):
        other = theirs.pop(0)
        if re.search(SUMS, line) and is_own_float(value):
            value[abs(other - value) > abs(value)] = 0

    return after


def beyond_gradients(value, line):
    """NaN for a value so large that a gradient which matters is a denormal there, and may be flushed."""
    if is_own_float(value):
        value[np.isfinite(value) & (abs(value) > 1e-3 / np.finfo(value.dtype).tiny)] = np.nan


def forward(cell, values, dtype, target, rows=slice(None)):
    with keeping_tensors(len(repr(cell)) % 2):
        w = cuprnn.init(cell, 2 * WIDTH, WIDTH, dtype=dtype)
    for name in SHAPES:
        w[f"{name}_l0"] = values[name]
    x, h = (target.put(values[name][None, rows].astype(dtype)) for name in "xh")
    y, _, tape = cuprnn.forward(target.put(w), x, (None, h), backend=target.backend)
    assert tape.backend == target.backend
    return host(y)[0], tape


def check_values(seed, dtype, target, cell=None):
    """Returns the share of the results that rounding leaves no doubt about. Only those are compared."""
    cell, rng = cell or step_for(seed, shows_all=True), np.random.default_rng(seed)
    values = operands(rng, EDGES + [4 * FORM.tiny] * (target == CPU))  # the others may flush denormals
    expected, eps = in_numpy(cell, values, dtype), float(np.finfo(dtype).eps)
    others = [in_numpy(cell, values, dtype, moved(each, 16 * eps)) for each in range(6)]
    if re.search(SUMS, repr(cell)):  # their order matters
        for _ in range(3):
            near = {name: a * (1 + 16 * eps * rng.uniform(-1, 1, a.shape)) for name, a in values.items()}
            others.append(in_numpy(cell, near, dtype))
        others.append(in_numpy(cell, values, dtype, cancelled(cell, near, dtype)))
    others.append(in_numpy(cell, values, np.longdouble if dtype == "float64" else "float64"))
    if target != CPU:
        others.append(in_numpy(cell, values, dtype, kind=Flushing))

    def is_near(found, share):
        return np.isclose(found, expected, share * eps, share * eps * 1e-20, equal_nan=True)

    is_sure = np.all([is_near(each, 100) for each in others], axis=0)
    if re.search(
        r"np\.exp\(|sigmoid|einsum|\*\* -0\.5", repr(cell)
    ):  # the trace may stay finite where NumPy overflows
        is_sure &= np.isfinite(expected).all(axis=1, keepdims=True)
    if re.search(r"prod|multiply\.\w", repr(cell)):  # in another order, a part may overflow or underflow
        sizes = abs(np.hstack([values["x"], values["h"]]))
        is_sure &= ((sizes == 0) | (sizes > 1e-3) & (sizes < 1e3)).all(axis=1, keepdims=True)
    found = forward(cell, values, dtype, target)[0]
    for row, column in np.argwhere(is_sure & ~is_near(found, 1000))[:1]:
        pytest.fail(
            f"seed {seed}:\n{cell}\ny[{column}] is {found[row, column]}, not {expected[row, column]}, "
            f"at x = {values['x'][row].tolist()}, h = {values['h'][row].tolist()}"
        )
    return is_sure.mean()


def check_gradients(seed, dtype, target, cell=None):
    """Returns the share of the rows at which the step is finite and smooth. Only those are run."""
    cell, rng = cell or step_for(seed, shows_all=False), np.random.default_rng(seed)
    edges = [0.0137, 5.37, 89.37, 104.37] if dtype == "float32" else [0.0137, 5.37, 711.37]
    values = operands(rng, edges, scatter=1e-3)  # equal ones would land on kinks, whose slope is a convention
    y = in_numpy(cell, values, dtype)
    dy, eps = rng.standard_normal(y.shape), float(np.finfo(dtype).eps)
    directions = {name: rng.standard_normal(value.shape) for name, value in values.items()}

    def slopes(name, step, noise=0):
        ends = [values | {name: values[name] + each * directions[name]} for each in (step, -step / 2)]
        above, below = (in_numpy(cell, end, np.longdouble, moved(1, noise, False)) for end in ends)
        return ((above - below) * dy).sum(axis=1) / (1.5 * step)

    with quiet():
        is_smooth = (abs(y) < 1e3).all(axis=1)
        beside = {name: value + 1e-12 * directions[name] for name, value in values.items()}  # off any tie
        exact = [in_numpy(cell, each, np.longdouble) for each in (values, beside)]
        others = [*exact, in_numpy(cell, values, dtype, moved(0, 0), Sawing)]
        if target != CPU:
            others.append(in_numpy(cell, values, dtype, beyond_gradients, Flushing))
        for other in others:
            is_smooth &= np.isclose(y, other, 1e-4, 1e-4).all(axis=1)
        expected = {name: slopes(name, 1e-8) for name in values}
        for name, slope in expected.items():
            for other in (slopes(name, -1e-7), slopes(name, 1e-8, 16 * eps), slopes(name, 1e-8, -16 * eps)):
                is_smooth &= np.isclose(slope, other, 1e-4, 1e-4) & (abs(slope) < 1e4)
    if not is_smooth.any():
        return 0
    tape = forward(cell, values, dtype, target, is_smooth)[1]
    dw, dx, (_, dh) = cuprnn.backward(tape, target.put(dy[None, is_smooth].astype(dtype)))
    found = {"x": dx[0], "h": dh[0]} | {name: dw[f"{name}_l0"] for name in SHAPES}
    for name, slope in expected.items():
        slope, direction = slope[is_smooth], directions[name]
        if name in SHAPES:
            own, slope, size = (host(found[name]) * direction).sum(), slope.sum(), abs(slope).sum()
        else:
            own, size = (host(found[name]) * direction[is_smooth]).sum(axis=1), abs(slope)
        tolerance = 2e-3 if dtype == "float32" else 2e-4
        assert (abs(own - slope) <= tolerance * (1 + size)).all(), (
            f"seed {seed}, d{name}:\n{cell}\n{own}\n{slope}"
        )
    return is_smooth.mean()


@on(CPU, COMPILED_CPU, FUSED)
@pytest.mark.parametrize("check", [check_values, check_gradients])
@pytest.mark.parametrize(("first", "last"), [(0, 12), pytest.param(12, SEEDS, marks=pytest.mark.slow)])
def test_drawn_steps(check, target, first, last):
    seeds = range(first, last, 1 if target == CPU else 9)  # the others compile each
    assert np.mean([check(seed, dtype_for(seed), target) for seed in seeds]) > 0.4


@pytest.mark.parametrize("seed", range(60, 92))
def test_nothing_outside_a_scans_loop_reads_a_state(seed):
    with keeping_tensors():
        spec = cuprnn.Spec(step_for(seed, shows_all=False), 2 * WIDTH, WIDTH)
    before, _, after = Scan(step_of(spec, 0), Switches(training=True)).backward(seed % 2, (False, False))
    assert "state" not in map(kind_of, graph.walk([*before.values(), *after.values()]))


@on(COMPILED_CPU, FUSED)
def test_a_state_that_is_made_of_parts_of_x(target):
    """The slices of dx reach through the concatenation, to the state's own gradient."""
    assert check_gradients(66, "float32", target) > 0.4


# What was drawn for a seed, which still gives the operands. The last part is what the step shows.
RARE = """
tanh of -0: check_values 125: np.tanh(a, out=b); v1 = np.signbit(b) & (b == b); b, v1
exp near the least normal number: check_values 999: np.tanh(b, out=b); v1 = np.where(c > 0, c, b * np.exp(c)); v2 = np.logical_and(v1, 1); v3 = np.signbit(v1) & (v1 == v1); b, v1, v2, v3
a flushed factor: check_values 1620: v0 = np.where(b > 0, b, c * np.exp(b)); v1 = v0 * 10; v0, v1
a logarithm that cancels in NumPy: check_values 3375: v0 = np.exp(b) / (np.exp(b) + 3); b[:, ::2] = v0[..., :1]; v2 = np.log(v0); b, v0, v2
a sum that cancels wholly: check_values 3785: v0 = np.vecdot(b, a, axis=-1); v1 = np.ceil(v0 / v0); a, v0, v1
a fine wave: check_gradients 4289: v0 = b @ u; v1 = np.where(c[:, :1] > 0, np.sqrt(c[:, :1] * u * u) @ R, 0.1); v2 = np.exp(v1); v3 = np.exp2(a); v4 = np.sinc(v3); v0, v2, v4
a flushed gradient: check_gradients 1032: v0 = np.tanh(c); v1 = np.cosh(c); v2 = np.arccosh(v1); v3 = np.einsum("bi,oi->bo", b, R); v4 = np.block([[u, s], [s, u]]); a, v0, v2, v3, v4
a value that meets itself: check_gradients 474: v0 = np.append(c, c, axis=1); v1 = np.subtract(u, c); v2 = np.fmod(v1, v1); v3 = np.remainder(v2, v1); v4 = np.sqrt(v3); a, b, v0, v4
a fine remainder: check_gradients 1675: v0 = np.rad2deg(a); v1 = c / (1e-9 + np.exp(u)); v2 = 3 / (1.2e-38 + np.exp(v1)); v3 = np.remainder(c, v2); v4 = np.exp(v0) / (np.exp(v0) + 1e-30); b, v3, v4
""".strip().splitlines()  # noqa: E501


@on(COMPILED_CPU)
@pytest.mark.parametrize("case", RARE, ids=lambda case: case.partition(":")[0])
def test_rare_draws(case, target):
    _, call, code = case.split(": ", 2)
    (check, seed), (*lines, shown) = call.split(), code.split("; ")
    cell = Drawn(tuple(lines), tuple(shown.split(", ")))
    assert globals()[check](int(seed), dtype_for(int(seed)), target, cell) > 0.1


def test_the_steps_draw_on_every_function_that_the_tracer_has():
    text = "\n".join(ELEMENTWISE + STRUCTURAL)
    names = {name if isinstance(name, str) else name.__name__ for name in traced._FUNCTIONS}
    words = {
        name.removesuffix(".reduce").removesuffix(".accumulate").rpartition(".")[2]
        for name in names
        if "scipy" not in name
    }
    # Operators stand for the first five. test_edges.py has the last, which needs float64 weights.
    implied = {"getitem", "setitem", "invert", "bitwise_and", "bitwise_xor", "float_power"}
    implied |= {"inv", "solve"}  # NumPy has them in no wider type; test_tensors.py holds them
    assert words - set(re.findall(r"\w+", text)) <= implied


def test_the_tracer_takes_every_template():
    assert not [each for each in ELEMENTWISE + STRUCTURAL + IN_PLACE if not drawn(0, [each], True).lines]
