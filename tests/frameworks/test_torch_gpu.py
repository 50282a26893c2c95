"""Sharing the GPU with PyTorch: its streams, its allocator, its TF32 switch."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuprnn
from tests import support
from tests.frameworks.torch_support import (
    assert_all_close,
    assert_all_equal,
    host,
    ours,
    torch,
    twins,
    with_gradients,
)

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


def captured(work):
    """A graph of `work` after a warm-up, and the results that a replay writes."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        return graph, work()


@backends
def test_each_replay_of_a_training_step_draws_new_masks(backend):
    module = ours.LSTM(16, 64, 2, dropout=0.5, device="cuda", backend=backend)
    x = torch.randn(10, 8, 16, device="cuda")
    graph, results = captured(lambda: [each.detach() for each in with_gradients(module, module(x))])
    torch.cuda.manual_seed(5)
    graph.replay()
    first = [each.clone() for each in results]
    graph.replay()
    assert not torch.equal(results[0], first[0])
    torch.cuda.manual_seed(5)
    seed = int(torch.randint(1 << 62, (), device="cuda"))
    assert_all_close(first, with_gradients(module, module(x, seed=seed)), "float32")


@backends
def test_a_deleted_graph_with_lengths_gives_its_memory_back(backend):
    module, x = ours.GRU(16, 64, device="cuda", backend=backend), torch.randn(200, 64, 16, device="cuda")
    stream, after = torch.cuda.Stream(), []
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(stream):
        for shortest in range(100, 124):
            lengths, graph = list(range(shortest, shortest + 64)), torch.cuda.CUDAGraph()
            expected = module(x, lengths=lengths)
            with torch.cuda.graph(graph, stream=stream):
                results = module(x, lengths=lengths)
            graph.replay()
            assert_all_equal(results, expected)
            del graph, results, expected
            gc.collect(0)
            after.append(held())
    assert after[-1] - after[11] < 200_000, "the caches are full after twelve"


def test_a_graph_follows_lengths_that_lie_on_the_gpu():
    module, x = ours.GRU(16, 64, bidirectional=True, device="cuda"), torch.randn(9, 3, 16, device="cuda")
    lengths = torch.tensor([9, 2, 5], device="cuda")
    with torch.no_grad():
        module(x, mask=x[..., 0] > 0)  # which is how they run in a graph
        graph, results = captured(lambda: module(x, lengths=lengths))
        lengths.copy_(torch.tensor([0, 7, 9]))
        graph.replay()
        assert_all_close(results, module(x, lengths=[0, 7, 9]), "float32")


@backends
def test_the_host_does_not_wait_for_the_gpu(backend):
    module = ours.LSTM(16, 64, 2, batch_first=True, dropout=0.1, device="cuda", backend=backend)
    x, lengths = torch.randn(4, 9, 16, device="cuda"), [3, 9, 1, 5]
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, False)
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            found = [module(packed)[0].data, module(x, lengths=lengths)[0]]
            torch.autograd.backward([each.sum() for each in found])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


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


def test_a_graph_uses_no_tf32_once_that_is_turned_off():
    module, x = ours.Recurrent("lstm", 256, 256, device="cuda"), torch.randn(16, 64, 256, device="cuda")
    expected = module(x)
    torch.compiler.reset()
    torch.backends.cudnn.allow_tf32 = True
    program, run = torch.export.export(module, (x,)).module(), torch.compile(module, backend="aot_eager")
    run(x)
    torch.backends.cudnn.allow_tf32 = False
    assert_all_close(program(x), expected, "float32")
    try:
        assert_all_close(run(x), expected, "float32")  # if this PyTorch makes a new graph
    except cuprnn.Unsupported as error:
        assert "torch.compiler.reset" in str(error)


def test_a_graph_checks_lengths_that_lie_on_the_gpu():
    code = """if True:
        import torch, cuprnn.torch
        module, x = cuprnn.torch.Recurrent("gru", 4, 8, device="cuda"), torch.ones(3, 2, 4, device="cuda")
        run = torch.compile(module, backend="aot_eager", fullgraph=True)
        for longest in 3, 4:
            run(x, lengths=torch.tensor([1, longest], device="cuda"))[0].cpu()
            print("ran", longest, flush=True)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert "ran 3" in done.stdout and "ran 4" not in done.stdout
    assert "lengths must lie" in done.stdout + done.stderr
