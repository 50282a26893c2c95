"""Each rewrite gives the results of the plain pass, interpreted in memory that starts as NaN."""

import functools

import numpy as np
import pytest

import cuprnn
from cuprnn.backends import reference
from cuprnn.backends.memory import memory_on
from cuprnn.backends.passes import rewrites, stepping
from cuprnn.backends.passes.build import build
from tests.cells.outputs import Conditioned, Tapped
from tests.core.tensor_cells import Attention, FastWeights, Generator
from tests.support import CPU, assert_results_close, infer, named, random_case, run

DEEP = {"num_layers": 3, "hidden_size": 5, "input_size": 3}
RAGGED = {"lengths": [3, 7, 0, 1, 5]}
ANY = [
    ("lstm", DEEP),
    ("gru", DEEP | RAGGED | {"bidirectional": True}),
    ("lstm", {"num_layers": 2, "hidden_size": 8, "input_size": 16, "bidirectional": True, "merge": "mul"}),
    ("gru", DEEP | {"mask": True, "reset": True, "dropout": 0.3, "zoneout": 0.2, "ensemble": 2}),
    ("lstm", DEEP | {"reset": True, "learned_state": True, "proj_size": 4, "reverse": True}),
]
ONE_WAY = [each for each in ANY if not each[1].get("bidirectional")]


@pytest.fixture
def results(monkeypatch):
    """`results(case, rewrite)` are those of training and of inference, and the passes that gave them."""

    def poisoned(shape, dtype):
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8).fill(0xFF)
        return array

    def interpret(case, rewrite, as_scan=False, **backward_options):
        def pass_of(task, signature, is_dense):
            passes.append(
                rewrite(build(task, signature, is_dense, lambda _: stepping.saved_row(task), as_scan))
            )
            return passes[-1]

        passes = []
        monkeypatch.setattr(reference, "_pass_of", pass_of)
        cuprnn.clear_cache()
        return run(case, CPU, **backward_options), named(*infer(case.to(CPU))), list(map(str, passes))

    monkeypatch.setattr(memory_on("cpu"), "empty", poisoned)
    yield interpret
    cuprnn.clear_cache()


def assert_changes_only_the_pass(results, cell, settings, rewrite, **backward_options):
    case = random_case(cell, **settings)
    case = case.but(state=None) if settings.get("learned_state") else case
    (*before, plain), (*after, rewritten) = (
        results(case, each, **backward_options) for each in (lambda same: same, rewrite)
    )
    assert rewritten != plain
    for actual, expected in zip(after, before, strict=True):
        assert_results_close(actual, expected, case)
    return rewritten


@pytest.mark.parametrize(
    ("cell", "own"),
    [
        (Tapped(), {"output": Tapped.taps}),
        (Conditioned(), {"without_batch": ("gain",), "ensemble": 2}),
        (Conditioned(), {"input_size": 0}),
        (Generator(), {"input_size": 0}),
    ],
)
@pytest.mark.parametrize("settings", [{}, RAGGED | {"mask": True, "bidirectional": True, "num_layers": 2}])
def test_a_time_loop_gives_the_results_of_a_scan(results, cell, own, settings):
    case = random_case(cell, hidden_size=5, **own, **settings)
    (*looped, passes), (*scanned, _) = (results(case, lambda same: same, each) for each in (False, True))
    assert "time_loop_backward" in "".join(passes)
    for actual, expected in zip(looped, scanned, strict=True):
        assert_results_close(actual, expected, case)


@pytest.mark.parametrize(("cell", "settings"), ANY)
def test_without_copies(results, cell, settings):
    assert_changes_only_the_pass(results, cell, settings, rewrites.without_copies)


@pytest.mark.parametrize(("cell", "settings"), ANY)
def test_with_padding(results, cell, settings):
    def rewrite(plain):
        return rewrites.without_copies(rewrites.with_padding(plain, 8))

    assert_changes_only_the_pass(results, cell, settings, rewrite)


@pytest.mark.parametrize("kinds", [["input_gemm"], ["dw_gemm"], ["input_gemm", "dx_gemm", "dw_gemm"]])
@pytest.mark.parametrize(("cell", "settings"), ANY)
def test_gemms_inside(results, cell, settings, kinds):
    rewrite = functools.partial(rewrites.gemms_inside, kinds=kinds, layers=[0, 1])
    assert "chip" in "".join(assert_changes_only_the_pass(results, cell, settings, rewrite))


@pytest.mark.parametrize(
    "settings", [DEEP, DEEP | {"bidirectional": True, "learned_state": True, "mask": True}]
)
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh"])
def test_recurrent_gemm_outside(results, cell, settings):
    assert_changes_only_the_pass(results, cell, settings | {"steps": 1}, rewrites.recurrent_gemm_outside)


@pytest.mark.parametrize(
    ("chunk", "whole_first_gemm", "truncate"), [(1, False, None), (3, True, 4), (9, False, None)]
)
@pytest.mark.parametrize(("cell", "settings"), ONE_WAY)
def test_as_wavefront(results, cell, settings, chunk, whole_first_gemm, truncate):
    def rewrite(plain):
        return rewrites.as_wavefront(rewrites.without_copies(plain), chunk, whole_first_gemm)

    passes = assert_changes_only_the_pass(results, cell, settings, rewrite, truncate=truncate)
    assert all("chunk·B" in each for each in passes)


@pytest.mark.parametrize(("cell", "settings"), ANY)
def test_as_one_launch(results, cell, settings):
    assert_changes_only_the_pass(results, cell, settings, rewrites.as_one_launch)


@pytest.mark.parametrize("inside", [[], [1], [0, 1, 2]])
@pytest.mark.parametrize("chunk", [0, 2])
def test_in_callers_y(results, inside, chunk):
    def rewrite(plain):
        inner = rewrites.gemms_inside(rewrites.without_copies(plain), ["input_gemm"], [] if chunk else inside)
        shared = rewrites.in_callers_y(inner)
        return rewrites.as_wavefront(shared, chunk, False, not plain.signature.backward) if chunk else shared

    *_, inference = assert_changes_only_the_pass(results, "lstm", DEEP, rewrite)
    assert inference.count(" y, final") == (2 if inside and not chunk else 3)


@pytest.mark.parametrize("inside", [[], [1]])
@pytest.mark.parametrize(("cell", "settings"), ANY)
def test_dx_over_x(results, cell, settings, inside):
    def rewrite(plain):
        return rewrites.dx_over_x(rewrites.gemms_inside(plain, ["dw_gemm"], inside), [0, 1])

    _, backward, _ = assert_changes_only_the_pass(results, cell, settings, rewrite)
    assert "\n  x_l1 = dx_gemm" in backward


@pytest.mark.parametrize(("cell", "settings"), ANY)
def test_a_scan_is_a_time_loop_with_its_gemms(results, cell, settings):
    case = random_case(cell, **settings)
    (*loops, _), (*scans, passes) = (results(case, lambda same: same, as_scan) for as_scan in (False, True))
    assert all("= scan" in each and "gemm" not in each for each in passes)
    for actual, expected in zip(scans, loops, strict=True):
        assert_results_close(actual, expected, case)


@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        (Attention(), {"output": ("weights", "c"), "dropout": 0.3}),
        (FastWeights(), RAGGED | {"output": ("A",), "bidirectional": True, "merge": "mul", "num_layers": 2}),
        (Generator(), {"input_size": 0, "mask": True}),
    ],
)
def test_every_rewrite_leaves_scans_right(results, cell, settings):
    def rewrite(plain):
        lean = rewrites.without_copies(rewrites.with_padding(plain, 5))
        lean = rewrites.in_callers_y(rewrites.gemms_inside(lean, ["input_gemm", "dw_gemm"], [0, 1]))
        return rewrites.as_one_launch(rewrites.as_wavefront(rewrites.recurrent_gemm_outside(lean), 2, False))

    assert_changes_only_the_pass(results, cell, DEEP | settings, rewrite, as_scan=True)
