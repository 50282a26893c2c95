"""`checkpoint=` against the same call without it."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import cuprnn
from cuprnn._core.state import exact_h_of
from cuprnn.cells import softmax, tap
from tests import support
from tests.cells import zoo
from tests.support import COMPILED_CPU, CPU, CUDNN, beyond_cudnn, everywhere, random_case

SIZES = {"input_size": 3, "hidden_size": 8, "steps": 11}
RAGGED = {"lengths": [7, 10, 0, 1, 4]}
BOTH = {"bidirectional": True, "num_layers": 2}
FLAGS = {"mask": True, "reset": True, "learned_state": True}
NOISY = {"dropout": 0.3, "recurrent_dropout": 0.3, "zoneout": 0.2, "first_step": 5}
PLAIN = {
    "deep": {"num_layers": 2, "dropout": 0.3},
    "ragged": RAGGED | {"batch_first": True},
    "last": RAGGED | BOTH | {"output": "last", "merge": "mul"},
    "reverse": RAGGED | {"reverse": True, "learned_state": True},
    "ensemble": RAGGED | {"ensemble": 2},
}
BEYOND = {
    "noise": NOISY | RAGGED | FLAGS | {"num_layers": 2},
    "both": NOISY | RAGGED | FLAGS | BOTH | {"num_layers": 3},
    "members": FLAGS | RAGGED | {"ensemble": 2, "shared": False, "reverse": True},
}


def check(case, target, checkpoint=3, **options):
    expected = support.run(support.widened(case), CPU, **options)
    found = support.run(case.but(checkpoint=checkpoint), target, **options)
    support.assert_results_close(found, expected, case)


@everywhere
@pytest.mark.parametrize("name", PLAIN)
def test_the_gradient_is_the_same(target, name):
    case = random_case(precision=target.precision, **SIZES, **PLAIN[name])
    check(case, target)
    check(case.but(state=None, dstate=None), target, scale=0.5)
    if "lengths" in case.options and not case.options.get("batch_first"):
        check(case.packed(), target)


@beyond_cudnn
@pytest.mark.parametrize("name", BEYOND)
def test_so_it_is_with_noise_masks_and_resets(target, name):
    case = random_case("gru", precision=target.precision, **SIZES, **BEYOND[name])
    check(case, target)
    check(case.but(state=None), target, scale=0.5)


@everywhere
@pytest.mark.parametrize("name", ["deep", "ragged", "reverse", "noise", "members"])
def test_truncation(target, name):
    if target == CUDNN and name in BEYOND:
        pytest.skip("cuDNN has no mask")
    case = random_case("gru", precision=target.precision, **SIZES, **(PLAIN | BEYOND)[name])
    for truncate in (1, 3, 5):
        check(case, target, truncate=truncate)
    check(case.but(state=None), target, truncate=4)


@pytest.mark.parametrize("seed", range(20))
def test_drawn_options(seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    steps, way = one_of(2, 7, 12), one_of({}, {"reverse": True}, {"bidirectional": True, "merge": "mul"})
    options = {"steps": steps, "num_layers": one_of(2, 3), "ensemble": one_of(0, 1, 2), "data_seed": seed}
    for some in ({"lengths": rng.integers(0, steps + 1, 5)}, NOISY, *({name: True} for name in FLAGS)):
        options |= one_of({}, some)
    case = random_case(one_of("lstm", "gru"), **SIZES | options | way, shared=one_of(True, False))
    truncate = None if "bidirectional" in way else one_of(None, 1, 4)
    check(case, CPU, one_of(1, 2, 3, 5), truncate=truncate)


@pytest.mark.parametrize("checkpoint", [1, 10, 11, 50, True])
def test_any_spacing(checkpoint):
    check(random_case(**SIZES, **BOTH, **FLAGS), CPU, checkpoint)


@everywhere
@pytest.mark.parametrize(("steps", "size"), [(0, 2), (3, 0)])
def test_without_steps(target, steps, size):
    check(random_case(precision=target.precision, steps=steps, size=size, **BOTH), target)


@beyond_cudnn
def test_a_cell_draws_the_same_noise(target):
    check(random_case(zoo.ZOO["noisy"], precision=target.precision, **SIZES), target)


class Attending(cuprnn.Cell):
    states = ("h", "seen")

    def state_sizes(self, inputs, hidden):
        return hidden, (2, hidden)

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs + hidden)}

    def given(self, inputs, hidden):
        return {"memory": ("S", hidden), "gain": ()}

    def step(self, w, x, h, seen, *, memory, gain):
        weights = tap("weights", softmax(np.einsum("bsh,bh->bs", memory, h + seen[:, 0]) * gain[:, None]))
        h = np.tanh(np.concatenate([x, np.einsum("bs,bsh->bh", weights, memory)], -1) @ w["W"].T)
        return h, np.stack([0.5 * seen[:, 1], h], 1)


@beyond_cudnn
@pytest.mark.parametrize(
    ("inputs", "fields", "truncate"),
    [(3, BOTH | {"ensemble": 2, "learned_state": True}, None), (0, {"reverse": True}, 4)],
)
def test_given_values_and_several_outputs(target, inputs, fields, truncate):
    rng, dtype = np.random.default_rng(0), target.precision
    w = cuprnn.init(Attending(), inputs, 4, dtype=dtype, seed=0, **fields)
    x, memory = (rng.standard_normal(shape).astype(dtype) for shape in [(11, 5, inputs), (5, 3, 4)])
    reset = rng.random((11, 5)) < 0.2

    def results(target, **options):
        given, backend = {"memory": target.put(memory), "gain": 0.5}, target.backend
        options |= RAGGED | {"given": given, "reset": target.put(reset), "output": ("weights", "h", "seen")}
        y, state, tape = cuprnn.forward(target.put(w), target.put(x), backend=backend, **options)
        dw, dx, dstate, dgiven = cuprnn.backward(tape, (y[0], None, y[2]), state, truncate=truncate)
        return *y, *state, dw.flat, dx, *dstate, *dgiven.values()

    for found, expected in zip(results(target, checkpoint=3), results(CPU), strict=True):
        support.assert_close(found, expected, dtype)


@beyond_cudnn
@pytest.mark.parametrize("checkpoint", [1, 4])
def test_nothing_is_rounded_between_pieces(target, checkpoint):
    case = random_case("gru", precision="bfloat16", **SIZES | {"steps": 40}).but(dy=None)
    case.w["bias_ih_l0"][8:16] = 7  # slow units, whose updates bfloat16 would lose

    def results(case):
        into = target.put(cuprnn.Weights.zeros(case.w.spec, dtype="float32"))
        _, state, dw, _, dstate = support.train(case.to(target), into=into)
        return [exact_h_of(state), exact_h_of(dstate), dw.flat]

    h, dh, dw = map(support.relative_error, results(case.but(checkpoint=checkpoint)), results(case))
    assert h < 1e-4 and dh < 1e-4
    assert dw < 5e-4  # a few gates round the other way on a bfloat16 tape; rounding dw once costs over 1e-3


def test_into_need_and_retain():
    case = random_case(**SIZES, **BOTH).to(CPU)
    dw, dx, _ = support.train(case)[2:]
    tape, into = support.forward(case.but(checkpoint=4))[2], cuprnn.Weights(dw.spec, dw.flat.copy())
    _, found, dstate = cuprnn.backward(tape, case.dy, case.dstate, need="x", retain=True)
    support.assert_close(found, dx, "float64")
    assert dstate is None
    cuprnn.backward(tape, case.dy, case.dstate, into=into, need="w")
    support.assert_close(into.flat, 2 * dw.flat, "float64")


def test_a_mask_that_was_written_to_is_noticed():
    case = random_case(**SIZES, mask=True, checkpoint=4).to(CPU)
    tape = support.forward(case)[2]
    case.options["mask"][...] = True
    with pytest.raises(cuprnn.Error, match="written to"):
        cuprnn.backward(tape, case.dy)


def test_it_saves_memory_as_explain_says():
    case = random_case(precision="float32", input_size=4, hidden_size=32, steps=4000, size=4, output="last")

    def peak(case):
        support.train(case)
        tracemalloc.start()
        support.train(case)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert found < 1.2 * cuprnn.explain(case.w, case.x, case.state, **case.options).memory
        return found

    assert peak(case.but(checkpoint=True).to(COMPILED_CPU)) < peak(case.to(COMPILED_CPU)) / 10


@everywhere
def test_backward_leaves_nothing_to_the_garbage_collector(target):
    case = random_case(precision="float32", **SIZES).but(checkpoint=3).to(target)
    support.train(case)
    gc.disable()
    try:
        dx = weakref.ref(support.train(case)[3])
        assert dx() is None
    finally:
        gc.enable()


def test_a_layer_takes_it():
    x, grads = np.ones((40, 2, 3), "float32"), []
    for checkpoint in (None, 8):
        layer = cuprnn.layers.GRU(3, 8, 2, seed=0, dropout=0.5, checkpoint=checkpoint)
        y, _ = layer(x)
        grads.append((layer._tape.nbytes, layer.backward(y), layer.grad.flat))
    assert grads[1][0] < grads[0][0] / 4
    support.assert_close(grads[1][2], grads[0][2], "float32")


@pytest.mark.parametrize(
    ("value", "error"), [(0, ValueError), (-1, ValueError), (2.0, TypeError), ([2], TypeError)]
)
def test_a_bad_value_is_refused(value, error):
    case = random_case(**SIZES)
    with pytest.raises(error, match="checkpoint must be"):
        cuprnn.forward(case.w, case.x, checkpoint=value)
    with pytest.raises(error, match="checkpoint must be"):
        cuprnn.layers.LSTM(3, 8, checkpoint=value)
