"""A half module's states keep their float32 digits from call to call, whatever the loop around it does."""

import copy
import functools
import itertools

import pytest

from tests.frameworks.torch_support import assert_all_equal, on_devices, ours, slow_gru, slow_lstm, torch

PackedSequence = torch.nn.utils.rnn.PackedSequence
each_cell = pytest.mark.parametrize("cell", ["gru", "lstm"])
STEPS = 40


def slow_unit(cell, device, dtype):
    """A step of the slow state, and a start from which it moves by less than bfloat16 can hold."""
    slowed = slow_gru if cell == "gru" else slow_lstm
    module = slowed(lambda: ours.Recurrent(cell, 1, 1)).to(device, dtype).requires_grad_(False)
    x = torch.ones(1, 2, 1, device=device, dtype=dtype)

    def step(state, x=x):
        return module(x, state)[1] if cell == "gru" else module(x, (None, state))[1][1]

    return step, x.new_tensor([[[0.75], [0.625]]])


def assert_as_in_float32(cell, device, wrap, with_gradient=False):
    """`wrap` makes the loop's body of a step."""

    def results(dtype):
        step, first = slow_unit(cell, device, dtype)
        body, state = wrap(step), first.requires_grad_(with_gradient)
        for _ in range(STEPS):
            state = body(state)
        assert state.dtype == dtype and (state - first).min() > 0.015
        return [state, *(torch.autograd.grad(state.sum(), first) if with_gradient else ())]

    for found, expected in zip(results(torch.bfloat16), results(torch.float32), strict=True):
        assert (found.float() - expected).abs().max() <= 2**-8


def keep(state):
    return torch.ones(2, 1, device=state.device, dtype=state.dtype)


@functools.cache
def buffer_like(device, dtype):
    return torch.empty(1, 2, 1, device=device, dtype=dtype)


BETWEEN_CALLS = {
    "product": lambda state: keep(state) * state * keep(state),
    "where": lambda state: torch.where(keep(state) == 0, 0, state),
    "restacked": lambda state: torch.stack(state.unbind(1), 1).clone(),
}
WITHOUT_GRADIENT = {
    "detached": lambda state: state.detach().data * keep(state),
    "buffer": lambda state: torch.empty_like(state).copy_(state),
    "one buffer": lambda state: buffer_like(state.device, state.dtype).copy_(state),
    "deepcopy": copy.deepcopy,
}


@on_devices
@each_cell
@pytest.mark.parametrize("name", BETWEEN_CALLS | WITHOUT_GRADIENT)
def test_what_a_loop_computes_from_a_state(name, cell, device):
    between = (BETWEEN_CALLS | WITHOUT_GRADIENT)[name]
    for with_gradient in {False, name in BETWEEN_CALLS}:
        assert_as_in_float32(cell, device, lambda step: lambda state: step(between(state)), with_gradient)


def packed(step):
    def body(state):
        return step(state, torch.nn.utils.rnn.pack_sequence([keep(state)[:1]] * 2, enforce_sorted=False))

    return body


def mapped(step):
    return lambda state: torch.func.vmap(step)(state[None])[0]


WAYS = {
    "packed": packed,
    "vmap": mapped,
    "vjp": lambda step: lambda state: torch.func.vjp(step, state)[0],
    "jvp": lambda step: lambda state: torch.func.jvp(step, (state,), (state,))[0],
}


@on_devices
@each_cell
@pytest.mark.parametrize("way", WAYS)
def test_packed_input_and_transforms(way, cell, device):
    assert_as_in_float32(cell, device, WAYS[way], with_gradient=way in ("packed", "vmap"))


@pytest.mark.slow
@on_devices
@each_cell
def test_a_compiled_step(cell, device):
    def compiled(step):
        torch.compiler.reset()
        backend = "aot_eager" if device == "cpu" else "inductor"
        return torch.compile(lambda h: step(h * keep(h)), fullgraph=True, backend=backend)

    assert_as_in_float32(cell, device, compiled, with_gradient=True)


@pytest.mark.gpu
@each_cell
@pytest.mark.parametrize("is_returned", [False, True])
def test_steps_that_are_replayed(cell, is_returned):
    def replayed(step):
        graph, buffer = torch.cuda.CUDAGraph(), []

        def body(state):
            if not buffer:
                buffer.append(step(state) if is_returned else state.clone())
                buffer[0].copy_(step(buffer[0]))
                with torch.cuda.graph(graph):
                    buffer[0].copy_(step(buffer[0]))
            else:
                graph.replay()
            return buffer[0]

        return body

    assert_as_in_float32(cell, "cuda", replayed)


@pytest.mark.gpu
@each_cell
def test_steps_that_the_compiler_has_replayed(cell):
    def compiled(step):
        torch.compiler.reset()
        run = torch.compile(step, mode="reduce-overhead")
        return lambda state: run(state).clone()

    assert_as_in_float32(cell, "cuda", compiled)


def test_calls_repeat_whatever_the_module_returned_last():
    module, x = ours.LSTM(3, 64, zoneout=0.1, dtype=torch.bfloat16).eval(), torch.randn(1, 50, 3).bfloat16()
    fresh = torch.randn(2, 1, 50, 64).bfloat16()
    first = module(x, [*fresh.clone()])
    assert_all_equal(module(x, [*fresh.clone()]), first)
    computed = [part * 1 for part in first[1]]
    assert_all_equal(module(x, computed), module(x, computed))
    assert_all_equal(module(x, computed), module(x, first[1]))


@each_cell
def test_packed_sequences_in_a_new_order_at_each_call(cell):
    def shuffled(step):
        orders = itertools.cycle(torch.tensor([[0, 1], [1, 0]]))
        return lambda state: step(state, PackedSequence(keep(state), torch.tensor([2]), next(orders)))

    assert_as_in_float32(cell, "cpu", shuffled)
