"""Other CPUs, later processes, and a machine without llvmlite."""

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import cuprnn
from cuprnn._compiler.options import Switches
from cuprnn._compiler.scan import Scan
from cuprnn._core.operator import operator_for
from cuprnn._steps import step_of
from cuprnn.backends import jit
from cuprnn.backends.cpu import loop_nest, runtime
from cuprnn.backends.cpu.native import library, scan_kernel
from cuprnn.backends.cpu.native.kernel import Writer
from cuprnn.backends.cpu.scan_plan import ScanPlan
from cuprnn.backends.target import Target
from tests.cells.tensors import TENSOR_CELLS
from tests.cpu import test_functions
from tests.support import COMPILED_CPU, check, random_case

OPTIONS = {"layer_norm": True, "zoneout": 0.2, "mask": True, "hidden_size": 37}
BASELINE = Target("x86_64-unknown-linux-gnu", "generic", "")
OTHERS = {
    "NEON": (Target("aarch64-unknown-linux-gnu", "generic", ""), "fmla"),
    "Apple": (Target("arm64-apple-darwin", "apple-m1", ""), "fmla"),
    "AVX-512": (BASELINE._replace(cpu="skylake-avx512", features="+avx,+avx512f"), "%zmm"),
}


def assembly(text, target):
    return jit.machine_for(target).emit_assembly(jit.parsed(text, target))


def kernel_texts(target):
    w = cuprnn.init("lstm", 11, 37, layer_norm=True)
    task = operator_for(w.spec, w.dtype, "cpu", "train", 0.0, 0.0, 0.2).task(True, False, ())
    loop, layout = task.loop(0), loop_nest.DataLayout(4, 1)
    return [
        Writer(each, target).text
        for each in (loop_nest.Forward(loop, layout), loop_nest.Backward(loop, layout, False))
    ]


@pytest.mark.parametrize("name", OTHERS)
def test_it_compiles_to_other_cpus_vector_instructions(name):
    target, instruction = OTHERS[name]
    routines, forward, backward = (
        assembly(each, target) for each in (library.text(target, 4), *kernel_texts(target))
    )
    assert instruction in routines
    assert instruction in forward
    assert ("%zmm" if target.is_x86 else ".4s") in backward
    assert ("ldmxcsr" if target.is_x86 else "FPCR") in routines


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_a_scan_with_masks_and_gathers_compiles_for_them_too(name):
    target, instruction = OTHERS[name]
    step = step_of(cuprnn.init(TENSOR_CELLS["pointer"], 5, 32).spec, 0)
    text = scan_kernel.Writer(ScanPlan(Scan(step, Switches()), 4, None), target).text
    assert "llvm.masked" in text
    assert instruction in assembly(text, target)


@pytest.fixture
def pretend(fresh, monkeypatch):
    """`pretend(target)` has kernels and routines made for that one."""

    def use(target):
        monkeypatch.setattr(jit, "host", lambda: target)
        monkeypatch.setattr(runtime, "library_for", functools.cache(runtime.Library))
        monkeypatch.setattr(runtime, "move_for", functools.cache(runtime.move_for.__wrapped__))

    return use


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86 code")
def test_it_runs_without_avx(pretend):
    pretend(BASELINE._replace(triple=jit.host().triple))
    assert "%ymm" not in assembly(library.text(jit.host(), 4), jit.host())
    for size in (1, 2, 7):
        check(random_case("lstm", precision="float32", size=size, steps=3, **OPTIONS), COMPILED_CPU)
    test_functions.test_every_operation_is_right_to_a_few_ulps("float32")


@pytest.mark.parametrize("width", [16, 64], ids=["NEON", "AVX-512"])
def test_other_cpus_tiles_and_widths_in_this_ones_instructions(width, pretend):
    class Other(Target):
        vector_bytes, registers = width, 32

    pretend(Other(*jit.host()))
    for size in range(1, 8):
        check(random_case("lstm", precision="float32", size=size, steps=3, **OPTIONS), COMPILED_CPU)


def in_new_process(code, cache):
    start = (
        "import sys, numpy as np, cuprnn\nw, x = cuprnn.init('gru', 3, 4, seed=0), np.ones((2, 1, 3), 'f')\n"
    )
    environment = os.environ | {"CUPRNN_CACHE_DIR": str(cache)}
    folder = Path(cuprnn.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", start + code], env=environment, cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_later_process_compiles_only_what_is_damaged(tmp_path):
    code = """
assert "llvmlite" not in sys.modules
from llvmlite.binding import TargetMachine
emit = TargetMachine.emit_object
TargetMachine.emit_object = lambda *arguments: print("compiled") or emit(*arguments)
print(cuprnn.infer(w, x, backend="cpu")[0].sum())
cuprnn.infer(w, np.ones((9, 50, 3), "f"), backend="cpu")
"""
    *compiled, result = in_new_process(code, tmp_path).split()
    assert len(compiled) == len(list(tmp_path.iterdir())) == 4
    assert in_new_process(code, tmp_path).split() == [result]
    entry = next(tmp_path.iterdir())
    entry.write_bytes(entry.read_bytes()[:-9])
    assert in_new_process(code, tmp_path).split() == ["compiled", result]


def test_another_cpu_gets_its_own_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPRNN_CACHE_DIR", str(tmp_path))
    host = jit.host()
    for target in (host, host._replace(cpu="generic", features="+sse2" if host.is_x86 else "+neon"), host):
        monkeypatch.setattr(jit, "host", lambda target=target: target)
        jit.Code("define void @nothing() { ret void }")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("module", "reason"), [("llvmlite", "not installed"), ("llvmlite.binding", "did not load")]
)
def test_without_a_working_llvmlite_the_reference_runs(module, reason, tmp_path):
    code = f"""
sys.modules["{module}"] = None
assert cuprnn.layers.Stream(w)(x[0]).shape == (1, 4)
assert cuprnn.forward(w, x)[2].backend == "reference"
print(cuprnn.explain(w, x).rejected["cpu"])
try:
    cuprnn.infer(w, x, backend="cpu")
except cuprnn.Error as error:
    print(error)
"""
    assert [reason in line for line in in_new_process(code, tmp_path).splitlines()] == [True, True]
