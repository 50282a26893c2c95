"""The tool that fits the planner's weights."""

import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner

from cuprnn.backends.fused.plan import cost
from tests.fused.families import H100


@pytest.fixture
def tool():
    return runpy.run_path(str(Path(__file__).parents[2] / "tools" / "fit_cost_model.py"))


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
    assert all(0.2 < timing.time / timing.plan.step_time < 10 for timing in forward + backward)
