"""Generated cells in both time loops against the float64 reference, on the host and on a GPU."""

import numpy as np
import pytest

import cuprnn
from cuprnn import backends, cells
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.plan import Limits
from cuprnn.backends.fused.planner import planner_of
from tests.cells.zoo import ZOO
from tests.fused.conftest import HOST, on_gpu
from tests.fused.families import ELEMENTWISE_FAMILIES, FAMILIES, REDUCING_FAMILIES, Family
from tests.fused.test_kernels import EVERY_OPTION, FEW_STEPS, RAGGED
from tests.support import CPU, check, infer, named, random_case, task_of, widened

SHORT = {"steps": 4, "size": 3, "lengths": [4, 0, 3], "input_size": 6, "hidden_size": 8}


class Gated(cuprnn.Cell):
    """h' = tanh(a)·h, whose backward needs the old h."""

    states = ("h",)

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs), "R": (hidden, hidden)}

    def step(self, w, x, h):
        return np.tanh(x @ w["W"].T + h @ w["R"].T) * h


class Normalised(cuprnn.Cell):
    """Row reductions, and no recurrent matrix."""

    states = ("h",)

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs)}

    def step(self, w, x, h):
        a = h + x @ w["W"].T
        return np.tanh(a - a.mean(axis=-1, keepdims=True)) + 0.1 * a.max(axis=-1, keepdims=True)


class Bottleneck(cuprnn.Cell):
    """Three rounds of GEMMs between values of four widths. Two GEMMs share the first."""

    states = ("h", "z")

    def state_sizes(self, inputs, hidden):
        return hidden, 11

    def parameters(self, inputs, hidden):
        shapes = {"W": (2 * hidden, inputs), "R": (2 * hidden, hidden), "A": (20, 11), "B": (20, hidden)}
        return shapes | {"C": (11, 20), "D": (1, 20)}

    def step(self, w, x, h, z):
        a, gate = np.split(x @ w["W"].T + h @ w["R"].T, 2, axis=-1)
        h = h + cells.sigmoid(gate) * (np.tanh(a) - h)
        narrow = np.tanh(z @ w["A"].T + h @ w["B"].T)
        return h * cells.sigmoid(narrow @ w["D"].T), np.tanh(narrow @ w["C"].T)


class Rescaled(Bottleneck):
    """One of its matrices is computed, so its GEMMs cannot all work on the weights where they lie."""

    def step(self, w, x, h, z):
        return super().step({**w, "C": np.tanh(w["C"])}, x, h, z)


class FedBack(cuprnn.Cell):
    """A GRU with a narrow input of its own making. Backward, the gates' two GEMMs are one."""

    def parameters(self, inputs, hidden):
        return {"W": (3 * hidden, inputs), "R": (3 * hidden, hidden), "Q": (3, hidden), "U": (3 * hidden, 3)}

    def step(self, w, x, h):
        r, z, n = np.split(x @ w["W"].T + np.tanh(h @ w["Q"].T) @ w["U"].T, 3, axis=-1)
        p, q, m = np.split(h @ w["R"].T, 3, axis=-1)
        return h + cells.sigmoid(z + q) * (np.tanh(n + cells.sigmoid(r + p) * m) - h)


def checked_obstacle(case, target, **backward_options):
    """What kept the case out of the persistent loop."""
    check(case, target, **backward_options)
    return planner_of(task_of(case.to(target))).obstacle


@pytest.mark.parametrize(
    ("family", "cell", "precision", "settings"),
    [
        (FAMILIES["block"], Gated(), "float32", {}),
        (FAMILIES["cluster"], cells.SLSTM(), "bfloat16", {"bidirectional": True}),
        (FAMILIES["l2-specialised"], cells.SLiGRU(), "float32", {"hidden_size": 43}),
        (FAMILIES["interleaved"], cells.LEM(), "float32", EVERY_OPTION),
        (FAMILIES["l2"], "lstm", "float32", {"proj_size": 20, "layer_norm": True, **FEW_STEPS}),
        (FAMILIES["interleaved-specialised"], cells.LeakyRNN(), "float32", {"ensemble": 2, "shared": False}),
        *((family, cells.MinGRU(), "float16", {"reset": True}) for family in ELEMENTWISE_FAMILIES.values()),
        *((family, Normalised(), "float32", {"hidden_size": 45}) for family in REDUCING_FAMILIES.values()),
    ],
)
def test_own_cells_in_the_persistent_loop(target, force, family, cell, precision, settings):
    force(family)
    case = random_case(cell, precision=precision, **{"hidden_size": 48} | RAGGED | settings)
    assert checked_obstacle(case, target) is None


@pytest.mark.parametrize(
    ("family", "precision", "settings"),
    [
        on_gpu(FAMILIES["block-tall"], "float32", {"mask": True}),
        on_gpu(FAMILIES["cluster"], "float16", {"bidirectional": True}),
        (FAMILIES["scatter"], "tf32", {"hidden_size": 43}),
        on_gpu(FAMILIES["l2-split"], "bfloat16", {"hidden_size": 61}),
        on_gpu(FAMILIES["interleaved-split"], "float32", EVERY_OPTION),
        on_gpu(Family("l2", 2, groups=1, matrix="streamed"), "float32", {}),
    ],
)
def test_each_gemm_on_its_own_matrix(target, force, family, precision, settings):
    force(family)
    case = random_case(Bottleneck(), precision=precision, **{"hidden_size": 48} | RAGGED | settings)
    assert checked_obstacle(case, target) is None


@pytest.mark.gpu
def test_gemms_of_like_operands_are_one(target):
    case = random_case(FedBack(), precision="float32", hidden_size=48, **RAGGED)
    assert checked_obstacle(case, target) is None
    shapes = planner_of(task_of(case.to(target))).workload(0, True, False).shapes
    assert [(len(each.depths), sorted(each.widths)) for each in shapes] == [(4, [3, 48]), (1, [48])]


@pytest.mark.gpu
def test_small_matrices_gradients_share_a_launch(target):
    case = random_case(
        Rescaled(), precision="float16", hidden_size=21, bidirectional=True, ensemble=2, **RAGGED
    )
    assert checked_obstacle(case, target) is None
    placed = case.to(target)
    backward = cuprnn.explain(placed.w, placed.x, **placed.options).passes.partition("backward:")[2]
    assert "grouped" in backward and ") by (N, " not in backward


@pytest.mark.parametrize(
    ("cell", "precision", "settings", "word"),
    [
        (
            "lstm",
            "float64",
            {"layer_norm": True, "proj_size": 5, "bidirectional": True, **EVERY_OPTION},
            "float64",
        ),
        (cells.HighwayRNN(depth=9), "float16", {"ensemble": 2}, "9 GEMMs"),
        pytest.param(
            ZOO["shifted_slices"],
            "float32",
            {"hidden_size": 40, "mask": True},
            "sideways",
            marks=pytest.mark.sample,
        ),
    ],
)
def test_what_runs_as_a_scan(target, cell, precision, settings, word):
    assert word in checked_obstacle(random_case(cell, precision=precision, **SHORT | settings), target)


def test_a_scan_truncates_and_needs_no_dy(target):
    case = random_case("gru", precision="float64", reverse=True, learned_state=True, **SHORT).but(
        dy=None, state=None
    )
    assert checked_obstacle(case, target, truncate=2, retain=True)


def test_an_ensemble_with_every_option(target):
    settings = {
        "ensemble": 3,
        "num_layers": 2,
        "bidirectional": True,
        "dropout": 0.3,
        **SHORT,
        **EVERY_OPTION,
    }
    assert checked_obstacle(random_case(precision="float32", **settings).but(state=None), target) is None


def test_a_display_gpu_is_given_no_kernel_that_its_watchdog_would_stop(host_gpu):
    case = random_case(precision="float32", **SHORT).to(HOST)
    host_gpu.has_watchdog = True
    assert checked_obstacle(case, HOST) is None
    assert "watchdog" in backends.refusal("fused", task_of(case), 3, 10**7)
    large = task_of(random_case(precision="float64", hidden_size=512, steps=1, size=1).to(HOST))
    assert backends.refusal("fused", large, 8, 100) is None
    assert "watchdog" in backends.refusal("fused", large, 512, 100)


def test_a_gpu_without_cooperative_launch_still_runs_a_scan(host_gpu):
    host_gpu.limits = Limits(61, 8, 49_152, cooperative=False)
    assert "8.0" in checked_obstacle(
        random_case("gru", precision="float32", **SHORT | {"hidden_size": 40}), HOST
    )


@pytest.mark.parametrize("tile_sequences", [(8, 32), (32, 8)])
def test_the_tape_does_not_depend_on_a_threads_width(target, monkeypatch, tile_sequences):
    """An own cell's further states take two slots in a half type, and each pass has its own tiling."""
    widths = {}

    def plan(workload, *problem):
        found = Family("block", 1, tile_sequences=tile_sequences[workload.backward]).plan(workload, *problem)
        widths[workload.backward] = found.tiling.width
        return found

    monkeypatch.setattr(planning, "best_plan", plan)
    cuprnn.clear_cache()
    try:
        check(random_case(cells.CoRNN(), precision="bfloat16", hidden_size=32, steps=4), target)
        check(random_case(cells.SLSTM(), precision="float16", hidden_size=32, steps=4), target)
    finally:
        cuprnn.clear_cache()
    assert widths[False] != widths[True]


def test_a_huge_float32_state_gives_no_nan(target):
    """netCDF fills its gaps with 1e37, and a GRU hands its h on."""
    case = random_case("gru", precision="float32", **SHORT)
    case.state.h[:, :, 3] = 9.97e36
    found, expected = (named(*infer(each))["y"] for each in (case.to(target), widened(case).to(CPU)))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, equal_nan=False)
