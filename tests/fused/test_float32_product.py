"""The float32 product on tensor cores: every layout, ragged edges, cuts along k, and its accuracy."""

import numpy as np
import pytest

from cuprnn.backends.fused import float32_product
from cuprnn.backends.fused import gpu as gpus
from cuprnn.backends.fused.cublas import Product, Strided
from cuprnn.backends.fused.float32_product import Cut, best_cut
from cuprnn.backends.fused.script import Addresses, Place, Script
from tests.support import FUSED, relative_error

# float32 itself, summed in order, comes to about this over a few thousand terms.
BOUND = 2e-6


def error_of(target, shape, transposed, count=1, scale=1.0, accumulate=False, mean=0):
    (m, n, k), rng, gpu = shape, np.random.default_rng(0), gpus.named("cuda:0")
    a, b, c = (rng.normal(mean, 1, (count, *size)).astype("float32") for size in ((m, k), (k, n), (m, n)))
    expected = scale * a.astype(float) @ b.astype(float) + (c if accumulate else 0)
    flips = *transposed, False
    stored = [
        target.put((each.swapaxes(1, 2) if flip else each).copy())
        for each, flip in zip((a, b, c), flips, strict=True)
    ]
    views = (
        Strided(Place(name), each.shape[2], each[0].size, flip)
        for name, each, flip in zip(("weights", "x", "y"), stored, flips, strict=True)
    )
    script = Script()
    assert float32_product.try_add(script, gpu, Product("float32", shape, *views, count, scale, accumulate))
    scratch = gpu.allocate(script.scratch.nbytes)
    weights, x, y = gpu.addresses(stored)
    script.run(Addresses(scratch.ptr, weights=weights, x=x, y=y), gpu.stream())
    return relative_error(stored[2], expected)


@pytest.mark.parametrize(
    ("shape", "transposed", "cut", "options"),
    [
        ((131, 136, 40), (False, True), Cut(1, 64), {"count": 3}),
        ((5, 24, 104), (False, False), Cut(1, 128), {"accumulate": True}),
        ((136, 8, 133), (True, False), Cut(3, 64), {"count": 2, "scale": 0.5, "accumulate": True}),
    ],
)
def test_layouts_edges_and_cuts(target, monkeypatch, shape, transposed, cut, options):
    monkeypatch.setattr(float32_product, "best_cut", lambda *_: cut)
    assert error_of(target, shape, transposed, **options) < BOUND


@pytest.mark.gpu
@pytest.mark.parametrize("mean", [0, 1])
def test_long_sums_do_not_drift(monkeypatch, mean):
    monkeypatch.setattr(float32_product, "best_cut", lambda *_: Cut(4, 25_024))
    assert error_of(FUSED, (128, 128, 100_000), (True, False), mean=mean) < BOUND


def test_cuts_cover_k_and_small_products_stay_with_cublas():
    assert best_cut(16, 32, 8, 1, 132) is None
    assert best_cut(50_000, 4096, 1024, 1, 132) == Cut(1, 1024)
    for k in (40_000, 93_441, 2**31 - 1):
        parts, depth = best_cut(512, 128, k, 1, 132)
        assert parts > 1
        assert (parts - 1) * depth < k <= parts * depth
