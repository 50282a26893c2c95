import json
import os
import signal
import sys
import time

import numpy as np
import pytest
from click.testing import CliRunner

import cuprnn
from cuprnn.cli import main
from cuprnn.diagnostics import check
from cuprnn.diagnostics.check import agreement, components
from cuprnn.diagnostics.check.diagnosis import Machine, diagnose
from cuprnn.diagnostics.check.isolation import Child
from tests.support import CELLS

CUDA_12, CUDA_13 = Machine(12, 12, 90), Machine(13, 13, 90)
CUDNN_PARTS_MISSING = "Unable to load any of {libcudnn_ops.so.9.1.0, libcudnn_ops.so.9.1, libcudnn_ops.so.9}"


def command(*arguments):
    return CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False)


def checks_of(result):
    return {entry["name"]: entry for entry in json.loads(result.stdout)["checks"]}


def say_and_die(message):
    print(message, flush=True)
    os.kill(os.getpid(), signal.SIGTERM)


def test_the_cpu_path_works():
    result = command("--cpu", "--json")
    checks = checks_of(result)
    assert result.exit_code == 0
    assert json.loads(result.stdout)["ok"] is True
    assert {name: entry["status"] for name, entry in checks.items()} == dict.fromkeys(
        ["cuprnn", "NumPy", *(f"cpu {cell} float32" for cell in CELLS)], "ok"
    )
    assert checks["NumPy"]["detail"] == np.__version__
    assert checks["cuprnn"]["paths"] == [os.path.dirname(cuprnn.__file__)]


def test_without_a_gpu_it_fails_and_gives_a_repair(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = command()
    assert result.exit_code == 1
    assert "sudo ubuntu-drivers install" in result.output or "unset CUDA_VISIBLE_DEVICES" in result.output
    assert result.output.endswith("The GPU path does not work. The CPU path works.\n")
    assert "Traceback" not in result.output


@pytest.mark.gpu
def test_the_gpu_path_works():
    result = command("--json")
    checks = checks_of(result)
    assert [entry for entry in checks.values() if entry["status"] != "ok"] == []
    assert result.exit_code == 0
    assert {f"{name} {cell} float32" for name in ("fused", "cudnn", "reference") for cell in CELLS} <= {
        *checks
    }
    assert any("libcuda.so" in path for path in checks["driver"]["paths"])


def test_libraries_are_reported_with_the_files_that_were_loaded():
    pytest.importorskip("cupy")
    pytest.importorskip("nvidia.cudnn")
    wanted = {"CuPy": "cupy", "NVRTC": "libnvrtc.so", "cuBLAS": "libcublas.so", "cuDNN": "libcudnn_adv.so"}
    outcomes = list(check.run(probe for probe in check.probes(gpu=True) if probe.name in wanted))
    paths = [path for outcome in outcomes for path in outcome.paths]
    assert [(outcome.name, outcome.status) for outcome in outcomes] == [(name, "ok") for name in wanted]
    assert outcomes[-1].detail.startswith("9.")
    assert all(os.path.exists(path) for path in paths)
    assert all(any(os.path.basename(path).startswith(file) for path in paths) for file in wanted.values())


def test_two_cupy_packages_are_found(tmp_path, monkeypatch):
    for name in ("cupy_cuda12x", "cupy_cuda13x"):
        (tmp_path / f"{name}-14.0.dist-info").mkdir()
        (tmp_path / f"{name}-14.0.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 14.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    [outcome] = check.run([check.Probe("CuPy", components.cupy)])
    assert "cupy-cuda12x, cupy-cuda13x" in outcome.detail
    assert outcome.repair[0].startswith("pip uninstall")


def import_without(module, probe):
    sys.modules[module] = None
    return getattr(components, probe)()


@pytest.mark.parametrize(
    ("name", "module", "probe"),
    [("cuda-bindings", "cuda.bindings", "bindings"), ("llvmlite", "llvmlite", "llvmlite")],
)
def test_a_library_that_fused_lacks_is_named(name, module, probe):
    [outcome] = check.run([check.Probe(name, import_without, (module, probe))])
    assert outcome.cause.startswith(f"{name} is missing")
    assert outcome.repair[0].startswith(f'pip install "{name}>=')
    waiting = {each.name.split()[0] for each in check.probes(gpu=True) if name in each.needs}
    assert waiting == {"fused"}


def test_a_crash_is_diagnosed_and_the_other_probes_still_run():
    crashed, dependent, other = outcomes = list(
        check.run([
            check.Probe("cuDNN", say_and_die, (CUDNN_PARTS_MISSING,)),
            check.Probe("dependent", components.numpy, needs=("cuDNN",)),
            check.Probe("other", components.numpy),
        ])
    )  # fmt: skip
    assert (crashed.status, dependent.status, other.status) == ("failed", "skipped", "ok")
    assert "the process died" in crashed.detail
    assert CUDNN_PARTS_MISSING in crashed.detail
    assert "cannot find its own parts" in crashed.cause
    assert not check.works(outcomes)


def test_the_child_is_kept_until_a_call_fails():
    with Child() as child:
        first = child.call(os.getpid).value
        assert child.call(print, "noise").output.endswith("noise\n")
        assert child.call(os.getpid).value == first != os.getpid()
        assert child.call(int, "x").error.startswith("ValueError: invalid literal")
        assert child.call(os.getpid).value != first
        assert child.call(sys.exit, 3).error == "the process died (exit status 3)."


def test_a_hang_is_ended():
    with Child(timeout=0.2) as child:
        assert child.call(time.sleep, 600).error == "no answer in 0.2 s."


@pytest.mark.parametrize("actual", [[1.0, 2.001], [1.0, np.nan], [np.inf, 2.0]])
def test_wrong_numbers_fail(actual):
    with pytest.raises(agreement.WrongResult, match="dx"):
        agreement.require_close({"dx": np.array(actual)}, {"dx": np.array([1.0, 2.0])}, 1e-5)


def test_a_wrong_gradient_of_the_reference_itself_fails(monkeypatch):
    backward = cuprnn.backward
    monkeypatch.setattr(cuprnn, "backward", lambda tape, dy: backward(tape, dy, scale=1.001))
    with pytest.raises(agreement.WrongResult, match="slope"):
        agreement.on_cpu("gru")


@pytest.mark.parametrize(
    ("probe", "text", "machine", "cause", "repair"),
    [
        ("cuDNN", CUDNN_PARTS_MISSING, CUDA_12, "stray copy", 'install "nvidia-cudnn-cu12'),
        ("cuDNN", "CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH", CUDA_13, "two different", "ldconfig"),
        ("run", "Could not load library libcublasLt.so.12", CUDA_13, "major", 'install "nvidia-cudnn-cu13'),
        ("launch", "CuPy failed to load libnvrtc.so.12", CUDA_12, "missing", "cupy-cuda12x[ctk]"),
        ("launch", 'cannot open source file "vector_types.h"', CUDA_13, "headers", "cupy-cuda13x[ctk]"),
        ("launch", "cudaErrorInsufficientDriver", Machine(), "no NVIDIA driver", "--gpus all"),
        ("launch", "cudaErrorInsufficientDriver", Machine(11, 12, 80), "too old", "ubuntu-drivers"),
        ("launch", "cudaErrorInsufficientDriver", Machine(12, 13, 90), "too old", "cupy-cuda12x[ctk]"),
        ("launch", "cudaErrorNoDevice", CUDA_12, "sees no GPU", "unset CUDA_VISIBLE_DEVICES"),
        ("launch", "cudaErrorInitializationError: initialization error", CUDA_12, "forked", "spawn"),
        ("launch", "CUDA_ERROR_NO_BINARY_FOR_GPU", Machine(13, 12, 120), "Blackwell", "--upgrade"),
        ("launch", "CUDA_ERROR_NO_BINARY_FOR_GPU", Machine(13, 13, 70), "Volta", "cudnn-cu12>=9,<9.11"),
        ("CuPy", "multiple CuPy packages are installed", Machine(), "Two CuPy", "pip uninstall"),
        ("run", "CUDNN_STATUS_INTERNAL_ERROR", CUDA_12, "memory", "PREALLOCATE=false"),
        ("CuPy", "No module named 'cupy'", Machine(13, None, 90), "not installed", "cupy-cuda13x[ctk]"),
        ("CuPy", "No module named 'cupy'", Machine(), "not installed", "cupy-cuda12x[ctk]"),
        ("cuDNN", "DynamicLibNotFoundError", Machine(13, 12, 90), "missing", 'install "nvidia-cudnn-cu12'),
        ("CuPy", "No module named 'cupy'", CUDA_13, "not installed", '"cuda-bindings>=13"'),
        ("llvmlite", "does not let a process run code that it made", CUDA_12, "forbids", "SELinux"),
        ("run", "something new", CUDA_12, "not a known fault", "cuprnn check --json"),
    ],
)
def test_each_known_failure_has_a_cause_and_a_repair(probe, text, machine, cause, repair):
    diagnosis = diagnose(probe, text, machine)
    assert cause in diagnosis.cause
    assert any(repair in line for line in diagnosis.repair)
