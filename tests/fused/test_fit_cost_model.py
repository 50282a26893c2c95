"""The tool that fits the planner's weights, on timings that known weights have made."""

import json
import runpy
from dataclasses import asdict
from pathlib import Path

import pytest
from click.testing import CliRunner

from cuprnn.backends.fused import cost
from tests.fused.families import H100


def test_the_fit_follows_a_gpu_that_is_twice_as_slow(tmp_path, monkeypatch):
    pytest.importorskip("scipy")
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "fit_cost_model.py"))
    del tool["LAYERS"][4:]
    rows = [
        [layer, asdict(plan.tiling), plan[1:], 2 * plan.step_time]
        for layer, plan in tool["candidates"](H100, 6)
    ]
    path = tmp_path / "times.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(cost, "NANOSECONDS", cost.NANOSECONDS)  # the tool replaces it

    output = CliRunner().invoke(tool["main"], ["fit", str(path)], catch_exceptions=False).output
    assert "takes 1.000 times the best" in output
    timings = [each for group in tool["read_timings"](path).values() for each in group]
    assert len(timings) == len(rows)
    assert [plan.step_time for plan, _ in timings] == pytest.approx([time for _, time in timings], rel=0.01)
