"""A bad argument raises before any work, and the message says which it was and what to do."""

import os
import subprocess
import sys

import numpy as np
import pytest

import cuprnn
from tests.core.oracles import LENGTHS
from tests.support import CPU, check, everywhere, forward, on_gpu, random_case, train


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


BAD_FORWARD = [
    ({"x": ones(7, 5, 12)}, ValueError, r"x must be \(T, B, input_size = 11\); got \(7, 5, 12\)"),
    ({"x": ones(7, 11)}, ValueError, r"pass x\[:, None\]"),
    ({"x": ones(7, 11), "batch_first": True}, ValueError, r"\(B, T, .*pass x\[None\]"),
    ({"x": ones(7, 5, 11, dtype="float64")}, TypeError, "x must be float32; got float64.*astype"),
    ({"state": ones(2, 5, 24)}, ValueError, r"state.h must be .*\(1, 5, 24\); got \(2, 5, 24\)"),
    ({"state": ones(5, 1, 24)}, ValueError, "batch_first never applies to a state"),
    ({"state": (None, ones(1, 4, 24))}, ValueError, "state.c must be"),
    ({"state": (None, ones(24, dtype="float16"))}, TypeError, "state.c must be float32"),
    ({"lengths": [1, 8, 1, 1, 1]}, ValueError, r"0\.\.7; lengths\[1\] is 8"),
    ({"lengths": [1, 1, -1, 1, 1]}, ValueError, r"lengths\[2\] is -1"),
    ({"lengths": [1] * 7}, ValueError, "B = 5 sequences; got 7. Is batch_first right"),
    ({"lengths": [1.5] * 5}, TypeError, "lengths must hold integers"),
    ({"lengths": 7}, ValueError, "lengths must be a vector"),
    ({"mask": ones(5, 7, dtype=bool)}, ValueError, r"mask must be \(T, B\) = \(7, 5\); got \(5, 7\)"),
    ({"mask": ones(7, 5)}, TypeError, "mask must be bool"),
    ({"reset": ones(7, dtype=bool)}, ValueError, r"reset must be \(T, B\)"),
    ({"output": "final"}, ValueError, "output must be 'all', 'last' or a tuple of names; got 'final'"),
    ({"dropout": 1.0}, ValueError, "dropout must be at least 0 and below 1"),
    ({"zoneout": float("nan")}, ValueError, "zoneout must be"),
    ({"recurrent_dropout": True}, TypeError, "recurrent_dropout must be a number"),
    ({"seed": 2**64}, ValueError, "seed must be below"),
    ({"seed": 0.5}, TypeError, "seed must be an integer"),
    ({"tf32": "yes"}, TypeError, "tf32 must be True or False"),
    ({"length": [1] * 5}, TypeError, "length"),
]


@everywhere
def test_bad_arguments_of_forward_leave_the_device_usable(target):
    case = random_case(precision="float32")
    for changes, error, message in BAD_FORWARD:
        with pytest.raises(error, match=message):
            forward(case.but(**changes).to(target))
    check(case, target)


@on_gpu
@pytest.mark.parametrize("name", ["x", "state", "mask", "dy", "dstate"])
def test_a_host_array_beside_gpu_weights(name, target):
    case = random_case(precision="float32")
    stray = np.ones((7, 5), bool) if name == "mask" else getattr(case, name)
    with pytest.raises(TypeError, match=f"{name}.* is on cpu, but the weights are on cuda:0.*cupy.asarray"):
        train(case.to(target).but(**{name: stray}))
    check(case, target)


@pytest.mark.gpu
def test_a_gpu_array_beside_host_weights():
    import cupy

    with pytest.raises(TypeError, match=r"x is on cuda:0.*cupy\.asnumpy"):
        cuprnn.infer(cuprnn.init("gru", 2, 3), cupy.ones((1, 1, 2), "float32"))


W, X = cuprnn.init("gru", 2, 3), ones(4, 5, 2)
BOTH_WAYS, PACKED = (
    cuprnn.init("gru", 2, 3, bidirectional=True),
    cuprnn.pack_padded_sequence(X, [4, 1, 2, 2, 3]),
)


def backward(dy=None, *arguments, w=W, x=X, **options):
    return cuprnn.backward(cuprnn.forward(w, x)[2], dy, *arguments, **options)


def zeros(spec=W.spec, dtype="float32"):
    return cuprnn.Weights.zeros(spec, dtype=dtype)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cuprnn.infer(X, W), TypeError, "w must be cuprnn.Weights"),
        (lambda: cuprnn.infer(W, list(X)), TypeError, "got list.*pad_sequence"),
        (lambda: cuprnn.infer(W, X, (ones(3), ones(3))), ValueError, "only an LSTM.*pass h alone"),
        (lambda: cuprnn.infer(W, X, [ones(3)] * 3), ValueError, "got 3 parts"),
        (lambda: cuprnn.infer(BOTH_WAYS, X, ones(5, 3)), ValueError, r"\(2, 5, 3\); got \(5, 3\)"),
        (lambda: cuprnn.infer(W, PACKED, lengths=[1] * 5), ValueError, "carries its own"),
        (lambda: cuprnn.infer(W, PACKED._replace(data=ones(12, 3))), ValueError, "x.data must be"),
        (lambda: cuprnn.infer(W, X, backend="cuda"), ValueError, "backend must be one of"),
        (lambda: cuprnn.infer(W, X, backend="cudnn"), cuprnn.Unsupported, "needs a GPU"),
        (lambda: cuprnn.infer(W, X, backend="fused"), cuprnn.Unsupported, "needs a GPU"),
        (lambda: cuprnn.step(W, X), ValueError, "x_t must be .*use infer"),
        (lambda: cuprnn.step(W, ones(5, 3)), ValueError, r"x_t must be \(B, input_size = 2\); got \(5, 3\)"),
        (lambda: cuprnn.step(W, X[0], mask=ones(4, dtype=bool)), ValueError, r"mask must be \(B,\) = \(5,\)"),
        (lambda: cuprnn.step(BOTH_WAYS, X[0]), ValueError, "forward in time only"),
        (lambda: cuprnn.explain(W, X, length=[1]), TypeError, "options of forward; got length"),
        (lambda: cuprnn.backward(cuprnn.forward(W, X), None), TypeError, "third result of cuprnn.forward"),
        (lambda: backward(ones(4, 5, 2)), ValueError, r"y's shape, \(4, 5, 3\); got \(4, 5, 2\)"),
        (lambda: backward(ones(4, 5, 3, dtype="float64")), TypeError, "dy must be float32"),
        (lambda: backward(None, ones(1, 1, 3)), ValueError, "dstate.h must be"),
        (lambda: backward(ones(12, 3), x=PACKED), TypeError, "dy must be a PackedSequence"),
        (
            lambda: backward(cuprnn.pack_padded_sequence(ones(4, 5, 3), [1, 4, 2, 2, 3]), x=PACKED),
            ValueError,
            "another order",
        ),
        (lambda: backward(PACKED._replace(data=ones(11, 3)), x=PACKED), ValueError, "y's shape"),
        (lambda: backward(need=("w", "h")), ValueError, "need must be one of"),
        (lambda: backward(need=None), TypeError, "need must be"),
        (lambda: backward(truncate=0), ValueError, "truncate must be at least 1"),
        (lambda: backward(truncate=2, w=BOTH_WAYS), ValueError, "truncate needs one direction"),
        (lambda: backward(scale=float("inf")), ValueError, "scale must be finite"),
        (lambda: backward(into=W.flat), TypeError, "into must be cuprnn.Weights"),
        (lambda: backward(into=W), ValueError, "into is w itself"),
        (lambda: backward(into=zeros(BOTH_WAYS.spec)), ValueError, "the weights' spec"),
        (lambda: backward(into=zeros(dtype="float16")), TypeError, "into must be float32"),
        (lambda: backward(into=zeros(), need="x"), ValueError, "need leaves out 'w'"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_running_out_of_host_memory_gives_the_size():
    endless = np.broadcast_to(X[:1, :1], (2**40, 2**10, 2))  # more than any address space
    with pytest.raises(cuprnn.OutOfMemory, match=r"T = 1099511627776, B = 1024 .*8\.00 PiB"):
        cuprnn.infer(W, endless)
    check(random_case(precision="float32", lengths=LENGTHS), CPU)


def test_asking_for_a_gpu_where_there_is_none_points_to_the_check(pytestconfig):
    program = "import cuprnn; cuprnn.init('gru', 1, 1, device='cuda')"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "Unsupported" in done.stderr.splitlines()[-1]
    assert "`cuprnn check`" in done.stderr.splitlines()[-1]


def test_the_packages_errors_share_a_base():
    assert issubclass(cuprnn.Unsupported, cuprnn.Error)
    assert issubclass(cuprnn.OutOfMemory, cuprnn.Error)
    assert issubclass(cuprnn.OutOfMemory, MemoryError)
