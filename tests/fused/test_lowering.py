"""What a pass is lowered to on an H100. Set CUPRNN_WRITE_SNAPSHOTS=1 to accept a change."""

import os
from pathlib import Path

import numpy as np
import pytest

import cuprnn
from cuprnn.backends.batch import full_batch, ragged_batch
from cuprnn.backends.fused import schedule
from cuprnn.backends.fused.planner import Planner
from tests.core.test_prepared import WHERE_THEY_LIE, check_parameters_where_they_lie, through_operator
from tests.fused.conftest import HOST, passes_of
from tests.support import assert_close, random_case

SNAPSHOTS = {
    "ragged-dropout": (
        cuprnn.Spec("gru", 40, 256, 2, bidirectional=True),
        {"dropout": True},
        100,
        [100, 7] * 16,
    ),
    "wavefront": (cuprnn.Spec("lstm", 384, 384, 3), {}, 1000, 64),
    "one-step": (cuprnn.Spec("lstm", 256, 256), {}, 1, 64),
}


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_snapshots(planner_on, name):
    spec, switches, steps, size = SNAPSHOTS[name]
    batch = full_batch(steps, size) if isinstance(size, int) else ragged_batch(np.array(size), steps)
    found = "\n\n".join(
        each.listing() for each in passes_of(planner_on(spec, "bfloat16", **switches).task, batch)
    )
    path = Path(__file__).with_name("snapshots") / f"{name}.txt"
    if os.environ.get("CUPRNN_WRITE_SNAPSHOTS"):
        path.write_text(found + "\n", "utf-8")
    assert found + "\n" == path.read_text("utf-8")


@WHERE_THEY_LIE
def test_parameters_are_read_where_they_lie(host_gpu, settings, apart, wide):
    check_parameters_where_they_lie(HOST, settings, apart, wide)


@pytest.mark.parametrize(
    "settings", [{"bidirectional": True}, {"steps": 35, "size": 2}], ids=["directions", "waves"]
)
def test_cublas_takes_parameters_that_lie_apart(target, monkeypatch, settings):
    monkeypatch.setattr(schedule.Estimates, "is_unpadded", lambda *_: False)
    monkeypatch.setattr(Planner, "chunk", lambda *_: 16)
    cuprnn.clear_cache()
    case = random_case(precision="float32", num_layers=3, hidden_size=8, **settings)
    apart, flat = (through_operator(case, target, each, False) for each in (True, False))
    cuprnn.clear_cache()
    for name in flat:
        assert_close(apart[name], flat[name], "float32", name)
