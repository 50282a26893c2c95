"""The tiled loop against the float64 reference, on the host and on a GPU."""

import numpy as np
import pytest

import cuprnn
from cuprnn import cells
from cuprnn.backends.batch import full_batch
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.plan import Tile, TiledPlan
from cuprnn.backends.fused.runtime import gpu as gpus
from tests.fused.conftest import working_bytes
from tests.fused.families import A100, H100
from tests.fused.test_generated import Gated
from tests.fused.test_kernels import EVERY_OPTION
from tests.fused.test_stepper import misaligned
from tests.support import (
    CPU,
    FUSED,
    assert_results_close,
    check,
    host,
    infer,
    named,
    random_case,
    run,
    widened,
)

# Two row tiles of 64 sequences, the second shorter in both senses.
DENSE = {"steps": 3, "size": 70, "input_size": 8, "hidden_size": 40}
RAGGED = DENSE | {"lengths": [3, 0, 2, 1, 3] * 14, "input_size": 11, "hidden_size": 36}


@pytest.fixture
def force_tile(monkeypatch, target, loops_run):
    """`force_tile(tile, with_x)` gives both passes that tile. It returns the plans that run."""
    if not gpus.named("cuda:0").has_wgmma:
        pytest.skip("this GPU has no wgmma")

    def force(tile, with_x):
        monkeypatch.setattr(
            planning, "best_tiled_plan", lambda products, *_: TiledPlan(products[-with_x], tile, 0)
        )
        cuprnn.clear_cache()
        return loops_run

    yield force
    cuprnn.clear_cache()


@pytest.mark.parametrize(
    ("tile", "with_x", "cell", "precision", "settings"),
    [
        (Tile(2, 1, 2, 32, 8, across=2), True, "lstm", "bfloat16", DENSE),
        (Tile(2, 1, 1, 16, 4, down=2), True, "gru", "float16", RAGGED | {"bidirectional": True}),
        (Tile(1, 2, 1, 32, 4), False, "lstm", "tf32", RAGGED | EVERY_OPTION),
        (Tile(2, 1, 1, 32, 8), True, cells.SLSTM(), "float16", DENSE | {"reverse": True}),
        pytest.param(Tile(2, 1, 1, 32, 4, across=2), True, Gated(), "tf32", DENSE, marks=pytest.mark.sample),
    ],
)
def test_both_passes(target, force_tile, tile, with_x, cell, precision, settings):
    recorded = force_tile(tile, with_x)
    check(random_case(cell, precision=precision, **settings), target)
    kinds = {(plan.product.workload.backward, plan.product.inputs > 0) for plan in recorded}
    assert kinds == {(False, with_x), (True, False)}


def test_an_infinite_input_saturates(target, force_tile):
    recorded = force_tile(Tile(2, 1, 1, 16, 4), True)
    case = random_case("gru", precision="bfloat16", **DENSE)
    case.x[1, 2, 3] = -np.inf
    assert_results_close(named(*infer(case.to(target))), named(*infer(widened(case).to(CPU))), case)
    assert recorded[0].product.inputs


def test_a_layer_does_not_write_over_the_x_that_it_reads(target, force_tile):
    recorded = force_tile(Tile(2, 1, 1, 16, 4), True)
    sizes = {"steps": 16, "size": 3, "hidden_size": 16, "num_layers": 3, "bidirectional": True}
    case = random_case(precision="float16", **DENSE | sizes)
    assert_results_close(named(*infer(case.to(target))), named(*infer(widened(case).to(CPU))), case)
    assert all(plan.product.inputs for plan in recorded)


def test_inference_and_truncation(target, force_tile):
    recorded = force_tile(Tile(1, 2, 1, 16, 4, across=2), True)
    case = random_case("gru", precision="float16", num_layers=2, **RAGGED)
    exact = widened(case).to(CPU)
    assert_results_close(named(*infer(case.to(target))), named(*infer(exact)), case)
    assert [plan.product.inputs for plan in recorded] == [16, 40]
    assert_results_close(run(case, target, truncate=2), run(exact, CPU, truncate=2), case)
    assert recorded[-1].product.workload.backward


def test_an_x_that_is_not_aligned(target, force_tile):
    recorded = force_tile(Tile(2, 1, 1, 16, 4, down=2), True)
    case = random_case(precision="float16", **DENSE | {"hidden_size": 16})
    moved = case.to(target)
    moved = moved.but(x=misaligned(case.x, target))
    exact = widened(case).to(CPU)
    assert_results_close(named(*infer(moved)), named(*infer(exact)), case)
    assert_results_close(
        named(*cuprnn.forward(moved.w, moved.x, moved.state, **moved.options)[:2]), named(*infer(exact)), case
    )
    assert [plan.product.inputs for plan in recorded] == [8, 0]


def test_it_is_for_large_steps_on_hopper(planner_on):
    def takes(size, hidden, limits=H100, precision="bfloat16", **fields):
        planner = planner_on(cuprnn.Spec("lstm", hidden, hidden, **fields), precision, limits)
        return [planner.tiled_plan(0, backward, False, size, True) is not None for backward in (False, True)]

    assert takes(3000, 448) == takes(900, 1280, precision="tf32") == [True, True]
    assert takes(32, 448) == takes(3000, 448, A100) == takes(3000, 448, layer_norm=True) == [False, False]


def test_inference_stores_no_gates(planner_on):
    task = planner_on(cuprnn.Spec("lstm", 448, 448), "bfloat16", mode="infer").task
    short, long = (working_bytes(task, full_batch(steps, 3000)) for steps in (10, 20))
    assert (long - short) / (10 * 3000) < 2 * (2 * 448 + 1)  # bytes for each row: at most a copy of x and y


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cell", "precision", "settings"),
    [
        ("lstm", "bfloat16", {"size": 2100, "hidden_size": 392, "input_size": 200}),
        ("gru", "tf32", {"size": 1800, "hidden_size": 700, "input_size": 90, "lengths": [6, 1, 4] * 600}),
    ],
)
def test_what_the_planner_chooses_gives_the_same_bits_each_time(cell, precision, settings):
    if not gpus.named("cuda:0").has_wgmma:
        pytest.skip("this GPU has no wgmma")
    case = random_case(cell, precision=precision, steps=6, **settings)
    moved = case.to(FUSED)
    assert "tiled loop" in cuprnn.explain(moved.w, moved.x, **moved.options).how
    first, again = run(case, FUSED), run(case, FUSED)
    assert_results_close(first, run(widened(case), CPU), case)
    assert all(np.array_equal(host(first[name]), host(again[name])) for name in first)
