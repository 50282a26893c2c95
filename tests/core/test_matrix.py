"""Every back end in every precision against the float64 reference."""

import subprocess
import sys

import numpy as np
import pytest

import cuprnn
from tests.core.oracles import DEEP, LAYOUTS, LENGTHS, MIXTURES, VARIANTS, each
from tests.support import (
    CELLS,
    CPU,
    CUDNN,
    FUSED,
    GPU_REFERENCE,
    assert_results_close,
    assert_same_bits,
    beyond_cudnn,
    check,
    dtype_of,
    everywhere,
    named,
    on,
    random_case,
    run,
    train,
    widened,
)

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")


def check_the_matrix(cell, precision, target):
    for num_layers in (1, 3):
        for bidirectional in (False, True):
            case = random_case(cell, precision=precision, num_layers=num_layers, bidirectional=bidirectional)
            check(case, target)
            check(case.but(lengths=LENGTHS), target)


@on(CPU, CUDNN, FUSED)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("cell", CELLS)
def test_cells_depths_directions_and_lengths(cell, precision, target):
    check_the_matrix(cell, precision, target)


@on(GPU_REFERENCE, CUDNN)
@pytest.mark.parametrize("cell", CELLS)
def test_float64(cell, target):
    check_the_matrix(cell, "float64", target)


@on(CPU, GPU_REFERENCE, CUDNN)
@pytest.mark.parametrize("precision", ["float64", *PRECISIONS])
def test_projection(precision, target):
    check(random_case(precision=precision, proj_size=9, lengths=LENGTHS, **DEEP), target)


@everywhere
@each(LAYOUTS)
def test_layouts(cell, settings, target):
    for precision in ("float32", "bfloat16"):
        case = random_case(cell, precision=precision, **settings)
        check(case, target)
        check(case.but(lengths=LENGTHS), target)


@beyond_cudnn
@each(VARIANTS + MIXTURES)
def test_variants_in_float32(cell, settings, target):
    # Layer norm amplifies rounding at each step: over seven, NumPy's own float32 comes near the bound.
    lengths = [3, 4, 0, 1, 2] if "layer_norm" in settings else LENGTHS
    case = random_case(cell, precision="float32", steps=max(lengths), lengths=lengths, **DEEP, **settings)
    check(case, target)


@beyond_cudnn
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@each([
    ("lstm", {"mask": True, "reset": True, "learned_state": True, "peephole": True}),
    ("gru", {"recurrent_dropout": 0.2, "zoneout": 0.2, "reset_after": False}),
    ("lstm", {"cell_clip": 0.8, "gate_activation": "hard_sigmoid_5"}),
    ("gru", {"layer_norm": True}),
])  # fmt: skip
def test_variants_in_half_types(cell, settings, precision, target):
    check(random_case(cell, precision=precision, lengths=LENGTHS, bidirectional=True, **settings), target)


@on(CUDNN, FUSED)
@pytest.mark.parametrize(
    ("cell", "precision", "input_size", "hidden_size", "size"),
    [
        ("lstm", "float32", 1, 1, 3),
        ("gru", "float16", 50, 37, 67),
        ("lstm", "bfloat16", 37, 256, 33),
        ("lstm", "float16", 50, 1150, 9),
        ("gru", "float32", 130, 300, 20),
    ],
)
def test_sizes(cell, precision, input_size, hidden_size, size, target):
    case = random_case(cell, precision=precision, input_size=input_size, hidden_size=hidden_size, size=size)
    check(case, target)
    check(case.but(lengths=np.random.default_rng(0).integers(1, 8, size)), target)


@on(CUDNN, FUSED)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_error_does_not_grow_over_2000_steps(precision, target):
    check(random_case(precision=precision, steps=2000), target)


@everywhere
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_packed_input_equals_padded(cell, target):
    case = random_case(cell, precision=target.precision, lengths=LENGTHS, dropout=0.3, **DEEP)
    expected = run(widened(case), CPU)
    for name in ("y", "dx"):
        expected[name] = cuprnn.pack_padded_sequence(expected[name], LENGTHS).data
    y, state, dw, dx, dstate = train(case.packed().to(target))
    assert isinstance(y, cuprnn.PackedSequence)
    assert isinstance(dx, cuprnn.PackedSequence)
    assert_results_close(named(y, state, dw, dx, dstate), expected, case)


@everywhere
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_results_have_the_weights_dtype_and_c_has_float32(precision, target):
    case = random_case(precision=precision, lengths=LENGTHS, num_layers=2, dropout=0.3).to(target)
    y, state, dw, dx, dstate = train(case, truncate=4)
    assert {a.dtype for a in (y, state.h, dw, dx, dstate.h)} == {dtype_of(precision)}
    assert {a.dtype for a in (state.c, dstate.c)} == {np.dtype("float32")}
    assert {type(a) for a in (y, *state, dw.flat, dx, *dstate)} == {type(case.x)}


@everywhere
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_repeating_a_call_gives_the_same_bits(precision, target):
    case = random_case(precision=precision, steps=20, size=40, dropout=0.3, **DEEP)
    assert_same_bits(run(case, target), run(case, target))


@pytest.mark.gpu
def test_float32_ignores_cupys_tf32_switch(pytestconfig, monkeypatch):
    monkeypatch.setenv("CUPY_TF32", "1")  # CuPy reads it once, so it takes a new process
    program = """
from tests.support import *
for target in (GPU_REFERENCE, CUDNN, FUSED):
    check(random_case(precision="float32", input_size=256, size=64), target)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=pytestconfig.rootpath)
