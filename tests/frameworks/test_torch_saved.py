"""What a call keeps for backward, among PyTorch's ways to keep less."""

import functools

import pytest

from tests.frameworks.torch_support import (
    assert_all_close,
    assert_all_equal,
    beside,
    loss_of,
    on_devices,
    ours,
    precision_on,
    torch,
    twins,
    with_gradients,
)

checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
hooks = torch.autograd.graph.saved_tensors_hooks
without_reentry = functools.partial(checkpoint, use_reentrant=False)


def offloaded(block, x):
    with torch.autograd.graph.save_on_cpu(pin_memory=x.is_cuda):
        return block(x)


def selectively(block, x):
    """Its dispatch mode makes the layer take the registered operator."""
    contexts = functools.partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, [])
    return without_reentry(block, x, context_fn=contexts)


def add_to_output(layer, x):
    y = layer(x)[0]
    y += x
    return y.sin()


def add_to_input(layer, x):
    z, h = x * 1, x[:1] * 1
    y, (last, _) = layer(z, (h, h))
    z += y
    h += last
    return z.sin() + h.sin()


def add_to_copies(layer, x):
    y, (last, _) = layer(x, (x[:1], x[:1]))
    return (x + y).sin() + (x[:1] + last).sin()


@on_devices
@pytest.mark.parametrize(
    "wrap", [without_reentry, selectively, offloaded], ids=["checkpoint", "selective", "save_on_cpu"]
)
@pytest.mark.parametrize(
    ("block", "plain"),
    [(add_to_output, lambda layer, x: (layer(x)[0] + x).sin()), (add_to_input, add_to_copies)],
    ids=["output", "input"],
)
def test_a_write_in_place_under_hooks_leaves_the_gradient_right(block, plain, wrap, device):
    (module, theirs), x = twins("LSTM", device, 8, 8), torch.randn(5, 3, 8)
    given, exact = beside(module, x), beside(theirs, x)
    found = with_gradients(module, wrap(functools.partial(block, module), given), given)
    assert_all_close(found, with_gradients(theirs, plain(theirs, exact), exact), precision_on(device))


@on_devices
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_masks(reentrant, device):
    module = ours.GRU(3, 8, 2, dropout=0.5, device=device)
    x = beside(module, torch.randn(4, 2, 3))

    def gradients(call):
        torch.manual_seed(1)
        module.zero_grad()
        loss_of(call(x)).backward()
        return [parameter.grad for parameter in module.parameters()]

    assert_all_equal(gradients(lambda x: checkpoint(module, x, use_reentrant=reentrant)), gradients(module))


@on_devices
def test_backward_reads_nothing_but_what_hooks_hand_back(device):
    module, x = ours.LSTM(8, 16, 2, device=device), torch.randn(5, 3, 8, device=device)
    expected, seen = with_gradients(module, module(x))[3:], []

    def pack(tensor):
        seen.append(tensor)
        return tensor.clone()

    with hooks(pack, lambda tensor: tensor):
        results = module(x)
    assert any(tensor.dtype == torch.uint8 for tensor in seen), "the tape"
    for tensor in seen:
        tensor.data.fill_(77)
    for _ in range(2):
        found = torch.autograd.grad(loss_of(results), list(module.parameters()), retain_graph=True)
        assert_all_equal(found, expected)


def bytes_held_by(work, device):
    """How much more memory is in use while the result of `work` lives."""
    work()
    if device == "cuda":
        before, result = torch.cuda.memory_allocated(), work()
        return torch.cuda.memory_allocated() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        result = work()
    del result
    return sum(event.self_cpu_memory_usage for event in profile.events())


@on_devices
def test_checkpointing_frees_the_tape(device):
    module, x = ours.LSTM(8, 32, 3, device=device), torch.randn(20, 16, 8, device=device)
    y_bytes = 20 * 16 * 32 * 4
    assert bytes_held_by(lambda: module(x)[0], device) > 5 * y_bytes
    assert bytes_held_by(lambda: without_reentry(module, x)[0], device) < 1.2 * y_bytes


@on_devices
@pytest.mark.parametrize("cause", ["autocast", "vector_to_parameters"])
def test_a_loop_over_steps_holds_no_copies_of_the_weights(cause, device):
    module, x = ours.LSTM(4096, 64, 2, device=device), torch.randn(1, 1, 4096, device=device)
    vector = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
    if cause == "vector_to_parameters":
        torch.nn.utils.vector_to_parameters(vector, module.parameters())

    def loop():
        state = None
        with torch.autocast(device, torch.bfloat16, enabled=cause == "autocast"):
            for _ in range(10):
                y, state = module(x, state)
        return y

    assert 0 < bytes_held_by(loop, device) < vector.nbytes
