"""The forms that arguments may take, `step`, `explain` and the choice of back end."""

import subprocess
import sys
import warnings

import numpy as np
import pytest

import cuprnn
from cuprnn import backends
from cuprnn._core import choice, contest
from cuprnn.backends import disk_cache
from cuprnn.backends.cudnn import library
from cuprnn.backends.fused.runtime import compiler
from tests.core.oracles import DEEP, LENGTHS
from tests.support import (
    CPU,
    FUSED,
    assert_close,
    assert_results_close,
    assert_same_bits,
    beyond_cudnn,
    check,
    everywhere,
    host,
    infer,
    map_arrays,
    named,
    on,
    on_both_devices,
    random_case,
    run,
    widened,
)


@everywhere
@pytest.mark.parametrize("shape", [(1, 1, 24), (1, 24), (24,), (5, 24)], ids=str)
def test_a_smaller_state_is_broadcast_and_its_gradient_has_its_shape(shape, target):
    case = random_case(precision=target.precision, lengths=LENGTHS)
    small = map_arrays(lambda part: part.ravel()[: np.prod(shape)].reshape(shape), case.state)
    expected = run(widened(case.but(state=map_arrays(lambda a: np.broadcast_to(a, (1, 5, 24)), small))), CPU)
    for name in ("dh", "dc"):
        expected[name] = (expected[name] if shape == (5, 24) else expected[name].sum(axis=1)).reshape(shape)
    assert_results_close(run(case.but(state=small), target), expected, case)


@everywhere
def test_a_missing_state_or_part_is_zeros(target):
    case = random_case(precision=target.precision, lengths=LENGTHS, **DEEP)
    (h, c), zeros = case.state, np.zeros_like(case.state.h)
    for given, meant in [(None, (zeros, zeros)), (h, (h, zeros)), ((None, c), (zeros, c))]:
        expected = run(widened(case.but(state=meant)), CPU)
        assert_results_close(run(case.but(state=given), target), expected, case)


@everywhere
def test_a_half_c_is_accepted(target):
    case = random_case(precision="bfloat16")
    check(case.but(state=map_arrays(lambda part: part.astype(case.w.dtype), case.state)), target)


@beyond_cudnn
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_stepping_equals_running_whole(cell, precision, target):
    case = random_case(cell, precision=precision, num_layers=2).to(target)
    state, outputs = case.state, []
    for x_t in case.x:
        y_t, state = cuprnn.step(case.w, x_t, state, backend=target.backend)
        outputs.append(host(y_t))
    assert_results_close(named(np.stack(outputs), state), named(*infer(case)), case)


@beyond_cudnn
def test_step_takes_one_row_of_a_mask_and_of_resets(target):
    case = random_case(precision=target.precision, mask=True, reset=True).to(target)
    state, (y, _) = case.state, infer(case)
    for t, x_t in enumerate(case.x):
        flags = {name: case.options[name][t] for name in ("mask", "reset")}
        y_t, state = cuprnn.step(case.w, x_t, state, backend=target.backend, **flags)
        assert_close(y_t, y[t], case.precision)


@on_both_devices
def test_lengths_may_be_any_integers_on_either_device(target):
    case = random_case(precision=target.precision, lengths=LENGTHS)
    expected = run(case, target)
    for lengths in (tuple(LENGTHS), np.array(LENGTHS, np.uint8), target.put(np.array(LENGTHS, np.int32))):
        assert_same_bits(run(case.but(lengths=lengths), target), expected)


@on(CPU, FUSED)
def test_another_librarys_arrays_come_through_dlpack(target):
    torch = pytest.importorskip("torch")
    if target is not CPU and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    case = random_case(precision="float32").to(target)
    y, state = infer(case.mapped(torch.from_dlpack))
    assert type(y) is type(case.x)
    assert_same_bits(named(y, state), named(*infer(case)))


def test_the_cpu_runs_what_explain_says_without_a_warning():
    case = random_case()
    explanation = cuprnn.explain(case.w, case.x)
    with warnings.catch_warnings(action="error"):
        assert cuprnn.forward(case.w, case.x)[2].backend == explanation.backend
    assert {explanation.backend, *explanation.rejected} == {"fused", "cudnn", "cpu", "reference"}
    assert explanation.backend in ("cpu", "reference")
    assert "not cudnn: it needs a GPU" in str(explanation)


@everywhere
def test_explain_gives_memory_of_the_right_order(target):
    case = random_case(precision=target.precision, steps=100, size=64, num_layers=2).to(target)
    explanation = cuprnn.explain(case.w, case.x, **case.options)
    y, _, tape = cuprnn.forward(case.w, case.x, **case.options)
    assert explanation.backend == tape.backend
    assert y.nbytes <= explanation.inference_memory <= explanation.memory
    assert tape.nbytes <= explanation.memory


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({"precision": "float32"}, ("fused", "cudnn")),
        ({"precision": "float32", "mask": True}, ("fused",)),
        ({"precision": "float32", "proj_size": 9}, ("fused", "cudnn")),
        ({"precision": "float64"}, ("fused", "cudnn")),
    ],
    ids=str,
)
def test_auto_runs_what_explain_names(settings, allowed):
    case = random_case(**settings)
    moved = case.to(FUSED).but(backend="auto")
    y, _, tape = cuprnn.forward(moved.w, moved.x, moved.state, **moved.options)
    assert tape.backend in allowed
    assert cuprnn.explain(moved.w, moved.x, moved.state, **moved.options).backend == tape.backend
    assert_close(y, run(widened(case), CPU)["y"], case.precision)


@pytest.mark.gpu
def test_auto_goes_on_where_fused_cannot_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPRNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_OPTIONS", (*compiler._OPTIONS, "--no-such-option"))
    monkeypatch.setattr(choice, "_warned", set())
    plain, case = (random_case(precision="float32", hidden_size=29, peephole=each) for each in (False, True))
    moved = plain.to(FUSED)
    y, _, tape = cuprnn.forward(moved.w, moved.x, moved.state)
    assert tape.backend == "cudnn"
    assert_close(y, run(widened(plain), CPU)["y"], "float32")
    assert "could not compile" in cuprnn.explain(moved.w, moved.x).rejected["fused"]

    case = case.to(FUSED)
    with pytest.warns(RuntimeWarning, match="reference") as caught:
        tapes = [cuprnn.forward(case.w, case.x)[2] for _ in range(2)]
    assert [tape.backend for tape in tapes] == ["reference"] * 2
    assert [warning.filename for warning in caught] == [__file__]
    for backend, reason in (("fused", "could not compile"), ("cudnn", "peephole")):
        with pytest.raises(cuprnn.Error, match=reason):
            cuprnn.infer(case.w, case.x, backend=backend)


@pytest.mark.gpu
def test_auto_times_an_uncertain_choice_once_unless_told_not_to(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPRNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backends.get("fused"), "against_cudnn", lambda task, size: (False, False))
    timed, seconds = [], contest._seconds
    monkeypatch.setattr(
        contest, "_seconds", lambda name, *rest: timed.append(seconds(name, *rest)) or name != "fused"
    )
    case = random_case(precision="float32", hidden_size=30).to(FUSED)
    monkeypatch.setenv("CUPRNN_AUTOTUNE", "0")
    assert cuprnn.forward(case.w, case.x)[2].backend == "cudnn" and not timed
    monkeypatch.delenv("CUPRNN_AUTOTUNE")
    for _ in range(2):
        monkeypatch.setattr(contest, "_winners", {})  # as in a new process
        assert cuprnn.forward(case.w, case.x)[2].backend == "fused"
    assert len(timed) == 2 and all(0 < each < np.inf for each in timed)
    runtime = pytest.importorskip("cupy").cuda.runtime
    upgrades = (disk_cache, "_digest_of_back_ends", ""), (library, "version", (9, 99, 0))
    for count, (owner, name, version) in enumerate([*upgrades, (runtime, "driverGetVersion", 99_000)], 2):
        monkeypatch.setattr(owner, name, lambda version=version: version)
        monkeypatch.setattr(contest, "_winners", {})
        cuprnn.forward(case.w, case.x)
        assert len(timed) == 2 * count


@pytest.mark.gpu
def test_memory_is_reported_and_let_go():
    case = random_case(precision="float32", steps=500, size=64).to(FUSED)
    cuprnn.forward(case.w, case.x, **case.options)
    before = cuprnn.memory_info()
    assert before.cache_entries["fused"] > 0
    tape = cuprnn.forward(case.w, case.x, **case.options)[2]
    assert cuprnn.memory_info().used >= before.used + (tape.nbytes - case.x.nbytes) // 2
    del tape
    cuprnn.clear_cache()
    after = cuprnn.memory_info()
    assert after.used <= before.used
    assert after.cache_entries["fused"] < before.cache_entries["fused"]


def test_work_on_the_cpu_loads_neither_cupy_nor_a_framework(pytestconfig):
    program = """
import sys, numpy, cuprnn
y, _, tape = cuprnn.forward(cuprnn.init("lstm", 2, 3), numpy.ones((4, 1, 2), "float32"))
cuprnn.backward(tape, y)
cuprnn.clear_cache()
assert cuprnn.memory_info()[:3] == (0, 0, 0)
assert not {"cupy", "torch", "jax", "keras", "click", "cuprnn.convert"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=pytestconfig.rootpath)


@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"mask": True}, {"ensemble": 2}], ids=str)
def test_the_masked_steps_of_a_masked_array_are_left_out(options):
    case = random_case(**options).to(CPU)
    missing = np.random.default_rng(0).random(case.x.shape[:2]) < 0.4
    x = np.ma.masked_equal(np.where(missing[..., None], -999, case.x), -999)
    assert_same_bits(
        run(case.but(x=x), CPU), run(case.but(mask=case.options.get("mask", True) & ~missing), CPU)
    )


def test_masked_entries_of_dy_are_zeros_and_others_are_refused():
    case = random_case().to(CPU)
    dy = np.ma.masked_less(case.dy, 0)
    assert_same_bits(run(case.but(dy=dy), CPU), run(case.but(dy=np.maximum(case.dy, 0)), CPU))
    with pytest.raises(ValueError, match=r"only some features of x\[0, 0\]"):
        cuprnn.infer(case.w, np.ma.masked_less(case.x, 0))
    with pytest.raises(ValueError, match=r"state\.h is a numpy\.ma array"):
        cuprnn.infer(case.w, case.x, np.ma.masked_less(case.state.h, 0))
    with pytest.raises(ValueError, match="masked entries"):
        cuprnn.pad_sequence([np.ma.masked_less(case.x[:, 0], 0)])
