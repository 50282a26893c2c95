"""Every kernel compiles for sm_80 and sm_90 without spilling registers. Needs NVRTC, but no GPU."""

import re

import pytest

import cuprnn
from cuprnn.backends.fused import compiler, norms
from cuprnn.backends.fused.plan import best_plan
from cuprnn.backends.fused.task import Task
from cuprnn.backends.fused.tiling import registers_of
from cuprnn.backends.fused.variant import Switches, variant_of
from cuprnn.backends.fused.waves import best_order
from cuprnn.diagnostics.bench.shapes import shipped
from tests.fused.families import A100, FAMILIES, H100
from tests.support import dtype_of

pytest.importorskip("cupy")

on_both = pytest.mark.parametrize("limits", [A100, H100], ids=["sm_80", "sm_90"])


def registers_used(source, settings, limits, kernel):
    """Fails if `kernel` spills."""
    _, report = compiler.compile_source(source, settings, limits.architecture)
    found = re.search(
        rf"properties for {kernel}\n.*?(\d+) bytes stack frame.*\n.*Used (\d+) registers", report
    )
    assert found, report
    assert int(found[1]) == 0, report
    return int(found[2])


def check_tiling(tiling, limits):
    used, budget = (
        registers_used(tiling.variant.source, tiling.settings(), limits, "recur"),
        registers_of(tiling),
    )
    # A block that started with fewer registers than its warps trade would wait for ever.
    assert used == budget.launch or budget.cell == budget.product == budget.launch


def check_both_passes(planner, spec, precision, sequences, limits, switches=()):
    for mode in ("train", "backward"):
        variant = variant_of(spec, dtype_of(precision), precision == "tf32", mode, Switches(*switches))
        check_tiling(planner(variant, sequences, spec.directions, limits).tiling, limits)


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        (name, limits)
        for name in FAMILIES
        for limits in (A100, H100)
        if FAMILIES[name].suits(limits.architecture)
    ],
    ids=lambda value: value if isinstance(value, str) else f"sm_{value.architecture}",
)
def test_families(name, limits):
    precision = ("float16", "bfloat16", "tf32", "float32")[list(FAMILIES).index(name) % 4]
    check_both_passes(FAMILIES[name].plan, cuprnn.Spec("lstm", 8, 48), precision, 24, limits)


@on_both
@pytest.mark.parametrize("shape", shipped().values(), ids=lambda shape: shape.name)
def test_the_plans_of_real_models(shape, limits):
    spec = cuprnn.Spec(
        shape.cell, shape.input, shape.hidden, shape.layers, bidirectional=shape.directions == 2
    )
    task = Task(
        "cuda:0", spec, dtype_of("float16"), False, "train", shape.batch, shape.steps, shape.lengths.sum()
    )
    for mode in ("train", "backward"):
        check_tiling(best_order(task, task.variant._replace(mode=mode), limits).plan.tiling, limits)


@on_both
@pytest.mark.parametrize(
    "spec",
    [
        cuprnn.Spec("lstm", 8, 200, layer_norm=True, peephole=True, cell_clip=1, learned_state=True),
        cuprnn.Spec(
            "gru", 8, 200, reset_after=False, activation="softsign", gate_activation="hard_sigmoid_5"
        ),
    ],
    ids=["lstm", "gru"],
)
def test_every_option_at_once(spec, limits):
    check_both_passes(best_plan, spec, "bfloat16", 32, limits, [True] * 4)


@on_both
def test_the_other_kernels(limits):
    for cell in ("lstm", "gru"):
        normed = variant_of(
            cuprnn.Spec(cell, 8, 256, layer_norm=True), dtype_of("float16"), False, "backward"
        )
        registers_used("norms.cu", norms.settings_of(normed, False), limits, "norms")
    for a_along_k, b_along_k in ((True, True), (True, False), (False, False)):
        registers_used(
            "float32_product.cu", {"a_along_k": a_along_k, "b_along_k": b_along_k}, limits, "multiply"
        )
    variant = variant_of(cuprnn.Spec("lstm", 192, 160), dtype_of("float32"), False, "infer")
    registers_used("step.cu", variant.settings() | {"inputs": 192, "width": 2}, limits, "step")
    registers_used("repitch.cu", {"precision": "bfloat16"}, limits, "repitch")
    link = {
        "precision": "float16",
        "merge": "mul",
        "drops": True,
        "hidden": 37,
        "directions": 2,
        "output_pitch": 40,
    }
    for backward in (False, True):
        registers_used("link.cu", link | {"backward": backward}, limits, "link_rows")


def test_machine_code_is_compiled_once_and_errors_are_clear(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPRNN_CACHE_DIR", str(tmp_path))
    with pytest.raises(cuprnn.Error, match=r"NVRTC could not compile repitch\.cu"):
        compiler.machine_code("repitch.cu", {"precision": "int4"}, 80)
    first = compiler.machine_code("repitch.cu", {"precision": "float16"}, 80)
    assert first.startswith(b"\x7fELF")
    monkeypatch.setattr(compiler, "compile_source", None)
    assert compiler.machine_code("repitch.cu", {"precision": "float16"}, 80) == first
