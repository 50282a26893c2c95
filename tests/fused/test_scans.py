"""Both time loops of a scan against the float64 reference, on the host and on a GPU."""

import numpy as np
import pytest

import cuprnn
from cuprnn._compiler import graph
from cuprnn._compiler.options import Switches
from cuprnn._compiler.scan import Scan
from cuprnn.backends.fused.plan import H100, rates
from cuprnn.backends.fused.planner import Planner
from cuprnn.backends.fused.runtime.compiler import compile_source
from cuprnn.backends.fused.scans import blocks, grid, layer, outer
from cuprnn.backends.interface import Given
from tests.cells.tensors import JUMPY, TENSOR_CELLS, Problem, RandomTensors
from tests.fused.families import A100
from tests.support import FUSED

EVERY_OPTION = {
    "lengths": [4, 0, 3],
    "bidirectional": True,
    "learned_state": True,
    "mask": True,
    "reset": True,
}
WAYS = ("blocks", "slices", "by_row", "spread")


@pytest.fixture
def way(request, monkeypatch):
    """Forces one way to run the loop, with GEMMs and slices even at small sizes. Gives the loops that ran."""
    kind, loops = blocks.block_loop if request.param in WAYS[:2] else grid.GridLoop, []
    monkeypatch.setattr(Planner, "_layers", lambda self: ([], "a test forces it"))
    monkeypatch.setattr(layer, "LOOPS", [lambda *problem: loops.append(kind(*problem)) or loops[-1]])
    monkeypatch.setattr(blocks, "SLICE_ELEMENTS", (1, 1) if request.param == "slices" else (1 << 30,) * 2)
    monkeypatch.setattr(rates, "SCAN_GRID_BARRIER", -1e9 if request.param == "spread" else 1e9)
    monkeypatch.setattr(blocks, "MOST_PLANS", 1)
    monkeypatch.setattr(grid, "LEAST_GEMM", 0)
    monkeypatch.setattr(outer, "LEAST_GEMM", 0)
    cuprnn.clear_cache()
    yield loops
    cuprnn.clear_cache()
    assert loops


class Channels(cuprnn.Cell):
    """It never mixes its channels, which are its state's last axis. All of them read b and a given gain."""

    states = ("y", "s")

    def state_sizes(self, inputs, hidden):
        return hidden, (3, hidden)

    def parameters(self, inputs, hidden):
        return {"W": (hidden + 3, inputs), "decay": (3, hidden), "mix": (3, 3), "c": (3,)}

    def given(self, inputs, hidden):
        return {"gain": (3,)}

    def step(self, w, x, y, s, *, gain):
        u, b = np.split(x @ w["W"].T, [y.shape[1]], -1)
        s = cuprnn.cells.sigmoid(w["decay"]) * np.tanh(w["mix"] @ s) + (b * gain)[:, :, None] * u[:, None]
        return np.einsum("n,bnh->bh", w["c"], s) + 0.1 * cuprnn.cells.normal(y), s


@pytest.mark.parametrize("way", ["slices"], indirect=True)
@pytest.mark.parametrize(
    "settings", [pytest.param({}, marks=pytest.mark.sample), EVERY_OPTION | {"zoneout": 0.2, "ensemble": 2}]
)
def test_slices_add_up_what_they_share(target, way, settings):
    Problem(Channels(), hidden_size=6, **settings).check(target)
    assert {loop.blocks for loop in way} == {6}


@pytest.mark.parametrize(
    ("way", "cell", "precision", "settings"),
    [
        ("blocks", "attention", "float32", EVERY_OPTION),
        ("blocks", "sampler", "float64", {}),
        ("by_row", "pointer", "float64", {"lengths": [2, 4, 1]}),
        ("by_row", "runge_kutta", "bfloat16", {"ensemble": 2, "hidden_size": 10}),
        ("spread", "conv_gru", "tf32", {"lengths": [4, 0, 3], "reverse": True}),
    ],
    indirect=["way"],
)
def test_some_ways(target, way, cell, precision, settings):
    Problem(TENSOR_CELLS[cell], precision, **settings).check(target)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("way", "cell"),
    [(WAYS[(n + k) % 4], cell) for n, cell in enumerate(TENSOR_CELLS) for k in (0, 2)],
    indirect=["way"],
)
def test_every_cell_in_both_loops(way, cell):
    precision = "float64" if cell in JUMPY else "float32"
    Problem(TENSOR_CELLS[cell], precision, **EVERY_OPTION).check(FUSED)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
@pytest.mark.parametrize("cell", sorted(TENSOR_CELLS.keys() - JUMPY))
def test_larger_sizes_as_planned(cell, precision):
    Problem(TENSOR_CELLS[cell], precision, 3, 37, named=(45, 19), input_size=33, hidden_size=70).check(FUSED)


@pytest.mark.gpu
@pytest.mark.parametrize(("way", "seed"), [(WAYS[seed % 4], seed) for seed in range(16)], indirect=["way"])
def test_drawn_steps(way, seed):
    options = {"lengths": [4, 0, 3], "mask": True} if seed % 3 == 0 else {}
    Problem(RandomTensors(seed, jumps=True), **options).check(FUSED)


class Viterbi(cuprnn.Cell):
    """Its maxima, in the loop and before it, are of sums that a GPU can round in more than one way."""

    def parameters(self, inputs, hidden):
        return {"A": (hidden, hidden), "gain": (hidden, hidden), "W": (3 * hidden, inputs)}

    def step(self, w, x, h):
        scores = h[:, :, None] * w["gain"] + w["A"]
        chosen = np.argmax(0.7 * h + w["A"][0], -1)[:, None] == np.arange(h.shape[1])
        return np.tanh(scores.max(1) + (x @ w["W"].T).reshape(-1, 3, h.shape[1]).max(1)) + chosen


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["blocks", "spread"], indirect=True)
def test_a_maximum_finds_its_own_term(way):
    Problem(Viterbi(), "float32", size=9, hidden_size=20).check(FUSED)


def test_a_compared_maximum_stays_in_the_kernel_that_compares():
    scan = Scan(cuprnn.Spec(Viterbi(), 5, 200)._steps[5], Switches(training=True))
    _, body, after = scan.backward(False, ())
    for stores in (body, after):
        tests = [node for node in graph.walk(stores.values()) if node.op == "equal"]
        assert tests
        assert all(any(each.op == "max" for each in graph.walk([test.args[1]])) for test in tests)


def passes_for(planner, size):
    return [planner.scan_pass(0, backward, False, size) for backward in (False, True)]


def test_a_named_size_changes_no_code(planner_on):
    spec = cuprnn.Spec(TENSOR_CELLS["attention"], 5, 8)
    declared, sources = spec._steps[5].declared_given, set()
    for size in (1, 7, 300):
        shapes = {
            name: tuple(size if isinstance(n, str) else n for n in shape) for name, shape in declared.items()
        }
        planner = planner_on(spec, "float32", given=tuple(Given(*each) for each in shapes.items()))
        sources.add(tuple((each.source, each.loop.kernel.source) for each in passes_for(planner, 3)))
    assert len(sources) == 1


def test_code_does_not_grow_with_the_sizes(planner_on):
    def lines(hidden):
        planner = planner_on(cuprnn.Spec(cuprnn.cells.SelectiveScan(), hidden, hidden), "float32")
        return sum(each.loop.kernel.source.generated.count("\n") for each in passes_for(planner, 8))

    assert lines(4096) < 1.2 * lines(256)


def test_heads_are_preferred_to_a_thin_slice_of_every_head(planner_on):
    planner = planner_on(cuprnn.Spec(cuprnn.cells.DeltaNet(heads=16), 64, 1024), "tf32")
    assert [(each.loop.by_sequence, each.loop.blocks) for each in passes_for(planner, 8)] == [(True, 16)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("limits", [A100, H100], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("way", ["slices", "by_row"], indirect=True)
def test_it_compiles(planner_on, limits, way):
    pytest.importorskip("cupy")
    planner = planner_on(cuprnn.Spec(Channels(), 64, 64), "bfloat16", limits, given=(Given("gain", (3,)),))
    for each in passes_for(planner, 8):
        assert all(
            compile_source(source, limits.architecture)[0]
            for source in (each.source, each.loop.kernel.source)
        )
