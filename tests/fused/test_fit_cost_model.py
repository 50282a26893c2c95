"""The tools that fit the planner's estimates."""

import json
import math
import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner

import cuprnn
from cuprnn.backends.fused.loops.tiled import TiledLaunch, products_of
from cuprnn.backends.fused.plan import cost, tiled_cost
from cuprnn.backends.fused.plan.tiled import tiles_for
from cuprnn.backends.fused.runtime import gpu as gpus
from tests.fused.families import H100

TOOLS = Path(__file__).parents[2] / "tools"


@pytest.fixture
def tool():
    return runpy.run_path(str(TOOLS / "fit_cost_model.py"))


def test_the_fit_follows_a_gpu_that_is_twice_as_slow(tool, tmp_path, monkeypatch):
    pytest.importorskip("scipy")
    tool["LAYERS"][:] = [tool["Layer"]("lstm", 128, 256), tool["Layer"]("gru", 1024, 320, 2)]
    timings = [
        tool["Timing"](layer, plan, 2 * plan.step_time)
        for layer, plans in tool["candidates"](H100, 6)
        for plan in plans
    ]
    assert {timing.plan.tiling.interleaved for timing in timings} == {False, True}
    (path := tmp_path / "times.jsonl").write_text("\n".join(map(tool["line_of"], timings)))
    assert [timing for group in tool["read_timings"](path) for timing in group] == timings
    monkeypatch.setattr(cost, "NANOSECONDS", cost.NANOSECONDS)  # the tool replaces it

    output = CliRunner().invoke(tool["main"], ["fit", str(path)], catch_exceptions=False).output
    assert "takes 1.000 times the best" in output
    refitted = [tool["estimate"](tool["binding"](timing)) for timing in timings]
    assert refitted == pytest.approx([timing.time for timing in timings], rel=0.01)


@pytest.mark.gpu
def test_it_times_the_plans_that_it_names(tool, tmp_path):
    tool["LAYERS"][:] = [tool["Layer"]("gru", 96, 16, layer_norm=True)]
    path = tmp_path / "times.jsonl"
    CliRunner().invoke(tool["main"], ["measure", str(path), "--count", "2"], catch_exceptions=False)
    forward, backward = tool["read_timings"](path)
    assert (len(forward), len(backward)) == (2, 2)
    assert all(math.isfinite(timing.time) for timing in forward + backward)


@pytest.fixture
def tiled_tool():
    return runpy.run_path(str(TOOLS / "fit_tiled_model.py"))


def test_the_tiled_fit_follows_a_gpu_that_is_twice_as_slow(tiled_tool, program_on, tmp_path, monkeypatch):
    pytest.importorskip("scipy")
    layer, timings = program_on(cuprnn.Spec("lstm", 512, 512), "bfloat16").layers[0], []
    for size in (256, 2048):
        products = products_of(layer, False, False, True)
        problem = tiled_tool["Problem"](products[-1], size, 1, H100)
        for product, tile in [
            (products[0], None),
            *((p, t) for p in products for t in tiles_for(p, H100)[::4]),
        ]:
            timing = tiled_tool["Timing"](problem, product, tile, 0)
            timings.append(timing._replace(time=2 * timing.estimate()))
    (path := tmp_path / "tiled.jsonl").write_text("\n".join(map(json.dumps, timings)))
    assert [timing for group in tiled_tool["read_timings"](path) for timing in group] == timings
    monkeypatch.setattr(tiled_cost, "RATES", tiled_cost.RATES)  # the tool replaces it

    CliRunner().invoke(tiled_tool["main"], ["fit", str(path)], catch_exceptions=False)
    assert [timing.estimate() for timing in timings] == pytest.approx([t.time for t in timings], rel=0.02)


@pytest.mark.gpu
def test_it_times_both_loops(tiled_tool, monkeypatch):
    if not gpus.named("cuda:0").has_wgmma:
        pytest.skip("this GPU has no wgmma")
    tiled_tool["timings"].__globals__["tiles_for"] = lambda *problem: tiles_for(*problem)[:1]
    launched, record = [], TiledLaunch.record
    monkeypatch.setattr(
        TiledLaunch, "record", lambda self, *rest: (launched.append(self.plan[:2]), record(self, *rest))
    )
    timings = list(tiled_tool["timings"](("gru", 64, 128, 1, "bfloat16"), (512,)))
    assert [timing.tile is None for timing in timings] == [True, False, False, True, False]
    assert launched == [(timing.product, timing.tile) for timing in timings if timing.tile]
    assert all(timing.time > 0 for timing in timings)
