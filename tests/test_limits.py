"""The limits that docs/limits.md states: what is just within them runs, and what is past them is refused."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import cuprnn
from cuprnn import _limits
from cuprnn._compiler import stored
from cuprnn._compiler.tracer import declarations
from cuprnn._steps import operations_of
from tests.cells.zoo import Written
from tests.support import CPU, FUSED, assert_close, host, on

X = np.full((1, 1, 2), 0.5, "float32")


def chain(length):
    """A step of so many operations, which adds x to h again and again."""

    def step(w, x, h):
        for _ in range(length - 2):
            h = h + x
        return h

    return Written(step)


def test_the_manual_states_the_limits_of_the_code():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text(encoding="utf-8")
    stated = [int(each.replace(",", "")) for each in re.findall(r"^\|[^|]+\| ([\d,]+) \|$", page, re.M)]
    held = [value for name, value in vars(_limits).items() if name.isupper()]
    held += [declarations.MOST_STATES, stored.Limits().constants]
    assert sorted(stated) == sorted(held)


@pytest.mark.parametrize("cell", ["lstm", cuprnn.cells.LiGRU()], ids=str)
@pytest.mark.parametrize(
    ("field", "most"),
    [("num_layers", _limits.LAYERS), ("ensemble", _limits.MEMBERS), ("input_size", _limits.WIDTH)],
)
def test_counts(cell, field, most):
    fields = {"cell": cell, "input_size": 2, "hidden_size": 2}
    assert getattr(cuprnn.Spec(**fields | {field: most}), field) == most
    for count in (most + 1, 10**30):
        with pytest.raises(ValueError, match=f"{field} may be at most {most:,}"):
            cuprnn.init(**fields | {field: count})


def test_weights_within_the_counts_that_no_machine_holds():
    with pytest.raises(cuprnn.OutOfMemory):
        cuprnn.init("lstm", _limits.WIDTH, _limits.WIDTH, num_layers=_limits.LAYERS, ensemble=_limits.MEMBERS)


def test_too_many_parameters():
    cell = Written(lambda w, x, h: h, {f"b{index}": "H" for index in range(21)})
    with pytest.raises(ValueError, match="210,000 parameters"):
        cuprnn.Spec(cell, 2, 2, num_layers=5_000, bidirectional=True)


@pytest.mark.slow
def test_the_longest_step_runs_and_is_saved(tmp_path):
    w = cuprnn.init(chain(_limits.OPERATIONS), 2, 2)
    assert operations_of(w.spec) == _limits.OPERATIONS
    cuprnn.save(w, tmp_path / "w.safetensors")
    y, _, tape = cuprnn.forward(cuprnn.load(tmp_path / "w.safetensors"), X, backend="reference")
    assert_close(y, X * (_limits.OPERATIONS - 2), "float32")
    assert (cuprnn.backward(tape, np.ones_like(y))[1] == _limits.OPERATIONS - 2).all()
    with pytest.raises(cuprnn.Unsupported, match="10,001 operations"):
        cuprnn.Spec(chain(_limits.OPERATIONS + 1), 2, 2)


def test_a_named_size():
    class Reading(cuprnn.Cell):
        parameters, given = (lambda *_: {}), (lambda *_: {"m": ("S",)})

        def step(self, w, x, h, *, m):
            return m[:, -1:]

    with pytest.raises(ValueError, match="at most 16,777,216; got S = 16,777,217"):
        cuprnn.infer(cuprnn.init(Reading(), 2, 1), X, given={"m": np.zeros(_limits.PLACES + 1, "float32")})


def test_endless_slicing_is_stopped(monkeypatch):
    monkeypatch.setattr(_limits, "CALLS", 500)
    with pytest.raises(cuprnn.Unsupported, match="more than 500 times"):
        cuprnn.Spec(Written(lambda w, x, h: np.array_split(h, 10**12, 1)[0]), 2, 2)


def test_a_step_without_end_is_stopped(monkeypatch):
    def step(w, x, h):
        for _ in itertools.count():
            try:
                h = -h
            except Exception:
                continue

    monkeypatch.setattr(_limits, "CALLS", 500)
    with pytest.raises(cuprnn.Unsupported, match="more than 500 times"):
        cuprnn.Spec(Written(step), 2, 2)


@pytest.mark.gpu
def test_a_step_that_is_too_long_to_compile_for_the_gpu():
    w, x = FUSED.put(cuprnn.init(chain(_limits.GPU_OPERATIONS + 1), 2, 2)), FUSED.put(X)
    with pytest.raises(cuprnn.Unsupported, match="at most 2,000 operations"):
        cuprnn.infer(w, x, backend="fused")
    with pytest.warns(RuntimeWarning, match="at most 2,000 operations"):
        assert_close(host(cuprnn.infer(w, x)[0]), X * (_limits.GPU_OPERATIONS - 1), "float32")


@on(FUSED)
@pytest.mark.parametrize("fields", [{"num_layers": _limits.LAYERS}, {"ensemble": _limits.MEMBERS}], ids=str)
def test_the_most_layers_and_members(fields, target):
    """The last member, or the top layer, is held against the CPU's."""
    w = cuprnn.Weights.zeros(cuprnn.Spec("gru", 2, 2, **fields))
    w.flat = np.random.default_rng(0).uniform(-0.7, 0.7, w.flat.size)
    y, _, tape = cuprnn.forward(target.put(w), target.put(X), backend=target.backend)
    dw = cuprnn.backward(tape, y)[0]
    if w.spec.ensemble:
        w, y, dw = w.member(-1), y[-1], dw.member(-1)
    expected, _, tape = cuprnn.forward(w, X, backend=CPU.backend)
    assert_close(host(y), expected, "float32")
    assert_close(host(dw.flat), cuprnn.backward(tape, expected)[0].flat, "float32")
