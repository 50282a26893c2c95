"""A call from PyTorch runs on PyTorch's threads."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")

import torch

import cuprnn.torch
from cuprnn.backends.cpu import division, runtime

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the helpers are cuprnn's own")


@pytest.fixture
def four_threads(fresh, monkeypatch):
    """However few cores and how little work there is."""
    monkeypatch.setattr(runtime, "allowed_threads", lambda: 4)
    monkeypatch.setattr(runtime, "usable_cores", lambda: 4)
    for name in ("_THREAD_COST", "_LEAST_THREADED_WORK", "_TRAVEL", "_MOVED_BY_A_THREAD"):
        monkeypatch.setattr(division, name, 1)
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def results_of(layer, x):
    y = layer(x)[0]
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], y.detach())]


@pytest.mark.parametrize(("parts", "team"), [(1, 4), (2, 2), (3, 1)])
@pytest.mark.parametrize("steps", [1, 5])
def test_they_give_the_bits_of_our_own_helpers(steps, parts, team, four_threads, monkeypatch):
    monkeypatch.setattr(division, "_over_threads", lambda *_: (parts, team, True))
    layer, x = cuprnn.torch.GRU(70, 96), torch.randn(steps, 30, 70, requires_grad=True)
    assert runtime.helpers_for(x)[0] is not runtime.pool()
    found = [results_of(layer, x) for _ in range(20)]
    monkeypatch.setattr(runtime, "_pool_of", lambda _: runtime.pool())
    expected = results_of(layer, x)
    assert all(all(map(torch.equal, each, expected)) for each in found)


def test_our_own_helpers_serve_where_both_have_cores(four_threads, monkeypatch):
    monkeypatch.setattr(runtime, "usable_cores", lambda: 7)
    assert runtime.helpers_for(torch.ones(1)) == (runtime.pool(), 4)


def test_they_keep_their_denormals(four_threads):
    """Those too that the call itself starts."""
    torch.set_num_threads(7)
    results_of(cuprnn.torch.GRU(70, 96), torch.randn(5, 30, 70, requires_grad=True))
    assert (torch.full((1 << 20,), 1e-30) * 1e-10).view(torch.int32).all()


@pytest.mark.parametrize(("asked", "expected"), [(1, 1), (2, 2), (6, 4)])
def test_set_num_threads_is_a_limit(asked, expected, four_threads, divisions):
    torch.set_num_threads(asked)
    results_of(cuprnn.torch.GRU(70, 96), torch.randn(5, 48, 70, requires_grad=True))
    assert {each.threads for each in divisions} == {expected}


FORKS = """
import os, signal, sys, torch
torch.set_num_threads(2)
torch.ones(1 << 20).sum()

def call():
    import cuprnn.torch
    from cuprnn.backends.cpu import runtime
    runtime.allowed_threads = runtime.usable_cores = lambda: 2
    with torch.no_grad():
        cuprnn.torch.GRU(32, 64)(torch.ones(20, 24, 32))

if sys.argv[1] == "after":
    call()
if not os.fork():
    signal.alarm(60)
    call()
    os._exit(0)
sys.exit(os.wait()[1] != 0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_child_does_not_wait_for_its_parents_threads(when):
    """It is forked before or after the first call."""
    subprocess.run([sys.executable, "-c", FORKS, when], check=True)
