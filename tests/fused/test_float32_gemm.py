"""Our GEMMs on float32 arrays: every layout, ragged edges, split-K, and its accuracy."""

from types import SimpleNamespace

import numpy as np
import pytest

from cuprnn.backends.commands import CommandList
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.lower import float32_gemm
from cuprnn.backends.fused.runtime import gpu as gpus
from cuprnn.backends.fused.runtime.launches import GemmForm, GemmLaunch
from cuprnn.backends.memory import memory_on
from tests.support import FUSED, host, relative_error

# float32 itself, summed in order, comes to about this over a few thousand terms.
BOUND = 2e-6
WORKSPACE = 1 << 20


@pytest.fixture(params=[80, 90])
def architecture(request):
    """Whose kernel runs. That of sm_80 runs on later cards too."""
    return request.param


def multiplied(target, architecture, a, b, c, transposed, scale=1.0, accumulate=False, precision="float32"):
    gpu, memory = gpus.named("cuda:0"), memory_on("cpu" if target.device == "cpu" else "cuda:0")
    if gpu.architecture < 80 or architecture not in (80, gpu.architecture):
        pytest.skip("this GPU cannot run that kernel")
    if target.device == "cpu":
        gpu.limits = planning.H100  # for its shared memory
    flips = zip((a, b, c), (*transposed, False), strict=True)
    stored = [target.put((each.swapaxes(1, 2) if flip else each).copy()) for each, flip in flips]
    form = GemmForm(precision, *transposed, tuple(each.shape[2] for each in stored), False)
    shape, workspace = (*c.shape[1:], a.shape[2]), memory.allocate(WORKSPACE)
    places = tuple(map(memory.address, stored)), tuple(each[0].nbytes for each in stored)
    gemm = GemmLaunch(
        form, shape, shape, len(a), *places, 16, True, accumulate, memory.address(workspace), WORKSPACE
    )
    card = SimpleNamespace(has_fast_tf32=True, architecture=architecture)
    few_sms = gpu.limits._replace(sms=3)  # so that a block has several jobs
    launches = float32_gemm.instead_of(gemm, card, few_sms)
    assert launches
    commands = CommandList(["stream", "scale_64"], lambda recorder: gpu.record(launches, recorder))
    commands.run([memory.stream(), np.float64(scale).view(np.uint64).item()])
    return host(stored[2])


def factors(shape, count=1, mean=0):
    (m, n, k), rng = shape, np.random.default_rng(0)
    return [rng.normal(mean, 1, (count, *size)).astype("float32") for size in ((m, k), (k, n), (m, n))]


@pytest.mark.parametrize(
    ("shape", "transposed", "parts", "count", "scale", "accumulate"),
    [
        ((131, 136, 40), (False, True), 1, 3, 1.0, False),
        pytest.param((5, 24, 104), (False, False), 1, 1, 1.0, True, marks=pytest.mark.sample),
        ((136, 8, 133), (True, False), 4, 2, 0.5, True),
    ],
)
def test_layouts_edges_and_splits(
    target, architecture, monkeypatch, shape, transposed, parts, count, scale, accumulate
):
    monkeypatch.setattr(planning, "best_split", lambda *_: parts)
    a, b, c = factors(shape, count)
    expected = scale * host(a) @ host(b) + accumulate * c
    found = multiplied(target, architecture, a, b, c, transposed, scale, accumulate)
    assert relative_error(found, expected) < BOUND


@pytest.mark.parametrize("parts", [1, 2])
def test_infinite_and_huge_factors_give_no_nan(target, architecture, monkeypatch, parts):
    monkeypatch.setattr(planning, "best_split", lambda *_: parts)
    a, b, c = factors((3, 8, 64))
    a[0, 0, 5], a[0, 1, 7] = -np.inf, 1e36
    found = multiplied(target, architecture, a, b, c, (False, True))
    np.testing.assert_allclose(found, a @ b, 1e-5, 1e-4, equal_nan=False)


@pytest.mark.parametrize(("shape", "parts", "count"), [((260, 136, 171), 1, 2), ((12, 8, 70), 4, 1)])
def test_tf32_rounds_its_factors(target, monkeypatch, shape, parts, count):
    """Cutting them off would leave these positive products 7e-4 short."""
    monkeypatch.setattr(planning, "best_split", lambda *_: parts)
    a, b, c = factors(shape, count, mean=4)
    found = multiplied(target, 90, a, b, c, (True, False), 0.5, True, "tf32")
    assert relative_error(found, 0.5 * host(a) @ host(b) + c) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("mean", [0, 1])
def test_long_sums_do_not_drift(architecture, monkeypatch, mean):
    monkeypatch.setattr(planning, "best_split", lambda *_: 4)
    a, b, c = factors((128, 128, 100_000), mean=mean)
    assert relative_error(multiplied(FUSED, architecture, a, b, c, (True, False)), host(a) @ host(b)) < BOUND


def test_only_deep_gemms_are_split_and_small_ones_stay_with_cublas():
    def parts(m, n, k, room=32 << 20, precision="float32"):
        return planning.best_split(planning.GemmProblem(m, n, k), precision, planning.H100, room)

    assert parts(16, 32, 8) == 0
    assert parts(50_000, 4096, 1024) == 1
    assert parts(512, 128, 93_441) > 4
    assert parts(512, 128, 93_441, 8 << 20) * 512 * 128 * 4 <= 8 << 20
    assert parts(1536, 384, 100_000, precision="tf32") > 1
    assert parts(1024, 256, 600, precision="tf32") == 0
