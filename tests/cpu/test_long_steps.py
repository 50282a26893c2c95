"""Steps so long that their loops and functions are cut up, or that run as scans."""

import ctypes
import re
import sys
import types

import numpy as np
import pytest

import cuprnn
from cuprnn._core.operator import operator_for
from cuprnn.backends import jit
from cuprnn.backends.cpu import loop_nest, loops, schedule
from cuprnn.backends.cpu.native import kernel
from cuprnn.backends.target import Target
from cuprnn.cells import layer_norm
from tests.cells.zoo import DENSE, ZOO, RandomCell, Written, dense
from tests.support import COMPILED_CPU, check, random_case

WINDOWS = Target("x86_64-pc-windows-msvc-elf", "haswell", "+avx,+avx2")  # as llvmlite names it for its JIT


def repeated(function, count):
    def step(w, x, h):
        a = dense(w, x, h)
        for _ in range(count):
            h = function(w, a, h)
        return h

    return Written(step, DENSE)


def forward_text(cell, target):
    w = cuprnn.init(cell, 5, 64)
    task = operator_for(w.spec, w.dtype, "cpu", "train").task(False, False, ())
    return kernel.Writer(
        loop_nest.Forward(loops.for_kernel(task.loop(0)), loop_nest.DataLayout(4, 1)), target
    ).text


@pytest.mark.parametrize(
    "cell", ["lstm", ZOO["noisy"], *(RandomCell(seed, 25, kinks=False) for seed in (0, 4, 5))], ids=str
)
def test_cutting_everything_up_changes_no_result(cell, fresh, monkeypatch):
    monkeypatch.setattr(schedule, "_LONGEST", 4)
    monkeypatch.setattr(schedule, "_SHORT", 3)
    monkeypatch.setattr(kernel, "_MOST_LINES", 200)
    check(random_case(cell, hidden_size=10, steps=3, zoneout=0.2, seed=1), COMPILED_CPU)


def test_a_long_step():
    check(random_case(repeated(lambda w, a, h: 0.9 * h + 0.1 * np.tanh(a), 250), steps=2), COMPILED_CPU)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [lambda w, a, h: np.tanh(h + a), lambda w, a, h: layer_norm(h + a), lambda w, a, h: h @ w["R"] + a],
)
def test_no_function_grows_with_the_step(function):
    text = forward_text(repeated(function, 600), jit.host())
    lengths = [each.count("\n") for each in text.split("define void")]
    assert sum(lengths) > 15_000
    assert max(lengths) < 12_000


@pytest.mark.slow
def test_a_step_of_many_pieces_runs_as_a_scan():
    case = random_case(repeated(lambda w, a, h: 0.9 * np.roll(h, 1, -1) + a, 30), hidden_size=64, steps=2)
    check(case, COMPILED_CPU)
    assert "scan" in cuprnn.explain(case.w, case.x).how


def test_windows_is_given_the_function_that_a_large_frame_calls(monkeypatch):
    def many_values_at_once(w, x, h):
        parts = [h * number for number in range(2, 90)]
        total = sum(parts)
        return sum(part * total for part in parts)

    text = forward_text(Written(many_values_at_once), WINDOWS)
    with jit.machine_for(WINDOWS) as machine:
        called = set(re.findall(r"\b__\w+", machine.emit_assembly(jit.parsed(text, WINDOWS))))
    assert called == {"__chkstk"}

    given, ntdll = {}, types.SimpleNamespace(__chkstk=ctypes.c_void_p(64))
    monkeypatch.setattr(jit._llvm(), "add_symbol", given.__setitem__)
    monkeypatch.setattr(jit, "c_function", jit.c_function.__wrapped__)
    monkeypatch.setattr(ctypes, "CDLL", {"ntdll": ntdll}.get)
    monkeypatch.setattr(sys, "platform", "win32")
    jit._llvm.__wrapped__()
    assert given == {"__chkstk": 64}
