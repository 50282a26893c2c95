"""Sharing the GPU with PyTorch: its streams, its allocator, its TF32 switch."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import support
from tests.frameworks.torch_support import assert_all_equal, host, ours, torch, twins, with_gradients

pytestmark = pytest.mark.gpu
backends = pytest.mark.parametrize("backend", ["fused", "cudnn"])
held = torch.cuda.memory_allocated


@backends
@pytest.mark.parametrize("packed", [False, True])
def test_work_is_ordered_on_each_threads_current_stream(backend, packed):
    def in_form(padded):
        return torch.nn.utils.rnn.pack_padded_sequence(padded, range(30, 22, -1)) if packed else padded

    module, x = ours.LSTM(16, 64, 2, device="cuda", backend=backend), torch.randn(30, 8, 16, device="cuda")
    expected = with_gradients(module, module(in_form(x)))
    torch.cuda.synchronize()
    # Their own parameters, since a parameter's gradient node stays with the stream that first used it.
    modules = [ours.LSTM.from_weights(module.to_weights(), device="cuda", backend=backend) for _ in range(2)]
    torch.cuda.synchronize()

    def late_on_a_side_stream(own):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):  # the first rounds may wait for the GPU while handles are made
                given = torch.full_like(x, torch.nan)
                torch.cuda._sleep(100_000_000)  # work on any other stream would read the NaN
                results = with_gradients(own, own(in_form(given.copy_(x))))
            return [result.cpu() for result in results]

    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(late_on_a_side_stream, modules):
            assert_all_equal(results, expected)


@backends
def test_memory_comes_from_pytorch_and_goes_back(backend):
    import cupy

    module, x = ours.LSTM(64, 128, device="cuda", backend=backend), torch.randn(200, 64, 64, device="cuda")
    module(x)[0].sum().backward()
    pool, allocator, before = cupy.get_default_memory_pool(), cupy.cuda.get_allocator(), held()
    pooled = pool.used_bytes()

    y, state = module(x)
    assert held() - before > 2 * y.nbytes and pool.used_bytes() <= pooled
    y.sum().backward()
    assert held() - before < 2 * y.nbytes, "backward lets the tape go"
    del y, state
    for _ in range(10):
        module(x)
    assert held() - before < x.nbytes and cupy.cuda.get_allocator() == allocator


@backends
def test_a_warm_module_can_be_captured_in_a_graph(backend):
    module, x = ours.GRU(16, 64, device="cuda", backend=backend), torch.randn(30, 8, 16, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(stream):
            module(x)
        with torch.cuda.graph(graph, stream=stream):
            results = module(x)
        x.normal_()
        graph.replay()
        assert_all_equal(results, module(x))


@backends
def test_a_graph_of_packed_input_outlives_other_batches(backend):
    def packed(*lengths):
        return torch.nn.utils.rnn.pack_sequence([torch.randn(each, 16, device="cuda") for each in lengths])

    module, x = ours.GRU(16, 64, device="cuda", backend=backend), packed(9, 7, 4)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(stream):
        module(x)
        with torch.cuda.graph(graph, stream=stream):
            results = module(x)
        for longest in range(3, 20):  # their tables would take the place of freed ones
            module(packed(longest, 2, 1))
        x.data.normal_()
        graph.replay()
        assert_all_equal(results, module(x))


def test_results_own_memory_of_pytorchs_allocator():
    y, _ = ours.GRU(16, 32, device="cuda")(torch.randn(5, 4, 16, device="cuda"))
    assert y.untyped_storage().resizable(), "a tensor from DLPack is not, and ignores record_stream"


@backends
def test_float32_follows_the_tf32_switch(backend):
    module, theirs = twins("LSTM", "cuda", 256, 256)
    module.backend, x = backend, torch.randn(16, 64, 256)
    expected, errors = host(theirs(x.double())[0]), {}
    for allowed in (False, True):
        torch.backends.cudnn.allow_tf32 = allowed
        errors[allowed] = support.relative_error(host(module(x.cuda())[0]), expected)
    assert errors[False] <= support.TOLERANCES["float32"] < errors[True] <= support.TOLERANCES["tf32"]


def test_running_out_of_memory_is_pytorchs_error_and_the_next_call_works():
    module, x = ours.LSTM(16, 64, device="cuda"), torch.randn(5, 4, 16, device="cuda")
    expected = module(x)
    with pytest.raises(torch.OutOfMemoryError, match="GiB"):
        module(x[:1, :1].expand(1 << 20, 1 << 14, 16))
    assert_all_equal(module(x), expected)


def test_a_module_on_another_gpu_runs_there():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    module, x = ours.LSTM(16, 64, device="cuda:0"), torch.randn(5, 4, 16)
    expected = with_gradients(module, module(x.to("cuda:0")))
    found = with_gradients(module, module.to("cuda:1")(x.to("cuda:1")))
    assert {part.device.index for part in found} == {1} and torch.cuda.current_device() == 0
    assert_all_equal(found, expected)
