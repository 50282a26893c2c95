"""`cuprnn.jax.apply` and its gradient against the reference."""

import functools
import re

import numpy as np
import pytest

import cuprnn
from cuprnn._core.prepared import PreparedCall
from tests import support
from tests.core.test_slow_units import expected_y, slow
from tests.frameworks import jax_support
from tests.frameworks.jax_support import check, enable_x64, jax, jnp, loss, on_devices, ours, small
from tests.frameworks.variants import over_variants

device, passes, pytestmark = jax_support.device, jax_support.passes, jax_support.pytestmark


@on_devices
@over_variants
def test_results_and_gradients_follow_the_reference(settings, device):
    check(support.random_case(precision="float32", **settings), device)


@support.everywhere
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32"])
def test_each_back_end_and_dtype(precision, target, passes):
    with jax.default_device(jax.devices(target.device)[0]):
        check(support.random_case(precision=precision, num_layers=2), target.device, target.backend)
    assert passes[-2].backend == target.backend


@support.beyond_cudnn
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SLSTM", {"num_layers": 2, "learned_state": True, "reset": True, "lengths": [3, 7, 0, 1, 5]}),
        ("LeakyRNN", {"ensemble": 2, "first_step": 9, "output": "last", "bidirectional": True}),
        ("LEM", {"ensemble": 3, "shared": False, "mask": True, "batch_first": True}),
    ],
)
def test_own_cells_and_ensembles(name, settings, target, passes):
    case = support.random_case(cuprnn.cells.CATALOGUE[name](), precision="float32", **settings)
    with jax.default_device(jax.devices(target.device)[0]):
        check(case, target.device, target.backend)
    assert passes[-2].backend == target.backend


@on_devices
def test_training_runs_forward_once_and_computes_only_the_gradients_that_are_asked_for(device, passes):
    case, params = small()
    jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(params, case.x))
    jax.block_until_ready(jax.grad(loss, 1)(params, case.x))
    jax.block_until_ready(loss(params, case.x))
    assert [each.name for each in passes] == ["train", "dw", "train", "dx", "infer"]


@on_devices
def test_a_tape_serves_many_backward_passes(device):
    case, params = small()
    _, pull_back = jax.vjp(lambda params: ours.apply(params, case.x)[0], params)
    first, second = (pull_back(case.dy)[0].flat for _ in range(2))
    support.assert_same_bits(second, first)
    support.assert_close(
        first, cuprnn.backward(cuprnn.forward(case.w, case.x)[2], case.dy)[0].flat, "float32"
    )


def test_backward_may_take_the_tape_as_it_does_on_a_gpu(monkeypatch):
    """Here it wipes the tape. XLA must copy one that is read again, and no other."""
    backward = PreparedCall.backward

    def wiping(self, memory, batch, buffers, scalars, saved):
        assert not self.signature.retain
        backward(self, memory, batch, buffers, scalars, saved)
        saved.buffers[0][...] = 255

    case, params = small(hidden_size=13)
    expected = cuprnn.backward(cuprnn.forward(case.w, case.x)[2], case.dy)[0].flat
    monkeypatch.setattr("cuprnn.jax._callback._TAKE_THE_TAPE", ("cpu",))
    monkeypatch.setattr(PreparedCall, "backward", wiping)

    def gradients(params, dys):
        _, pull_back = jax.vjp(lambda params: ours.apply(params, case.x)[0], params)
        return [pull_back(dy)[0].flat for dy in dys]

    for function in (gradients, jax.jit(gradients)):
        for found in function(params, [case.dy, case.dy]):
            support.assert_close(found, expected, "float32")
    program = jax.jit(gradients).lower(params, [case.dy]).compile().as_text()
    assert "output_to_operand_aliasing" in program and not re.search(r"u32\S+ copy\(", program)


def test_a_tape_may_pass_two_gigabytes():
    params = jax.eval_shape(lambda: ours.init(jax.random.key(0), "lstm", 8, 1024))
    x = jax.ShapeDtypeStruct((4096, 256, 8), "float32")
    _, pull_back = jax.eval_shape(lambda params, x: jax.vjp(loss, params, x), params, x)
    (tape,) = (leaf for leaf in jax.tree.leaves(pull_back) if leaf.dtype == np.uint32)
    assert 4 * tape.size > 2**32 and max(tape.shape) < 2**31
    compiled = jax.jit(jax.grad(loss)).lower(params, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes >= 4 * tape.size


def test_a_tape_that_was_sized_for_another_platform_is_made_again(monkeypatch, passes):
    monkeypatch.setattr(
        "cuprnn.jax._primitives.tape_like_on", lambda *_: jax.ShapeDtypeStruct((1, 64), "uint32")
    )
    check(small("gru", steps=9, hidden_size=17)[0], "cpu")
    assert sorted(each.name for each in passes[-3:]) == ["dw dx dstates", "infer", "train"]


@pytest.mark.gpu
def test_arrays_on_the_device_that_is_not_the_default():
    case, _ = small()
    check(case, "cuda")
    with jax.default_device(jax.devices("cuda")[0]):
        check(case, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fused", "cudnn"])
def test_no_memory_comes_from_cupys_pool(backend, monkeypatch):
    from cuprnn.jax import _memory

    case = support.random_case(precision="float32", num_layers=2, lengths=[3, 7, 2, 1, 5], dropout=0.2)
    cuprnn.clear_cache()
    before, allocator, borrowed = cuprnn.memory_info(), _memory._allocator, []

    def spy(*place):
        return lambda nbytes: borrowed.append(nbytes) or allocator(*place)(nbytes)

    monkeypatch.setattr(_memory, "_allocator", spy)
    with jax.default_device(jax.devices("cuda")[0]):
        check(case, "cuda", backend)
    after = cuprnn.memory_info()
    assert after.used + after.pooled <= before.used + before.pooled
    assert bool(borrowed) == (backend == "cudnn")


def test_float64_needs_jaxs_switch():
    case = support.random_case("gru", num_layers=2, dropout=0.3, seed=(1 << 40) + 5)
    with enable_x64(True):
        check(case, "cpu")
    with enable_x64(False), pytest.raises(TypeError, match="jax_enable_x64"):
        ours.Params.from_weights(case.w)


@on_devices
def test_grad_outside_jit_and_without_a_state(device):
    case, params = small()
    y, _, tape = cuprnn.forward(case.w, case.x)
    support.assert_close(jax.grad(loss)(params, case.x).flat, cuprnn.backward(tape, 2 * y)[0].flat, "float32")


def test_a_broadcast_state_and_a_half_c_get_gradients_of_their_own_form():
    case = support.random_case(precision="bfloat16")
    check(case.but(state=cuprnn.State(case.state.h[0, 0], case.state.c[:, :1].astype(case.w.dtype))), "cpu")


@on_devices
def test_pieces_in_a_rematerialised_scan_equal_the_whole(device):
    case, params = small(steps=6)

    def in_pieces(params):
        piece = jax.checkpoint(lambda state, x: ours.apply(params, x, state)[::-1])
        _, ys = jax.lax.scan(piece, case.state, case.x.reshape(3, 2, *case.x.shape[1:]))
        return jnp.square(ys).sum()

    whole = jax.grad(loss)(params, case.x, state=case.state)
    support.assert_close(jax.jit(jax.grad(in_pieces))(params).flat, whole.flat, "float32")


@pytest.mark.parametrize(("steps", "size"), [(0, 2), (3, 0)])
def test_empty_input(steps, size):
    check(small(steps=steps, size=size)[0], "cpu")


def test_a_key_or_an_integer_fixes_the_masks():
    case, params = small(num_layers=2)
    keys = jax.random.key(0), jax.random.PRNGKey(0), jax.random.key(1), (1 << 63) + 7
    typed, raw, other, large = (ours.apply(params, case.x, dropout=0.5, seed=key)[0] for key in keys)
    assert np.array_equal(typed, raw) and not np.array_equal(typed, other)
    support.assert_same_bits(large, cuprnn.forward(case.w, case.x, dropout=0.5, seed=keys[-1])[0])


@on_devices
def test_pieces_with_a_traced_first_step_draw_what_the_whole_does(device):
    case, params = small(steps=6, num_layers=2)
    noise = {"dropout": 0.3, "recurrent_dropout": 0.2, "zoneout": 0.2, "seed": 5}

    def piece(state, inputs):
        return ours.apply(params, inputs[0], state, first_step=inputs[1], **noise)[::-1]

    _, ys = jax.lax.scan(piece, case.state, (case.x.reshape(3, 2, 5, -1), jnp.arange(0, 6, 2)))
    support.assert_close(
        ys.reshape(6, 5, -1), cuprnn.forward(case.w, case.x, case.state, **noise)[0], "float32"
    )


def test_zoneout_without_a_seed_is_its_expectation_and_has_no_gradient():
    case, params = small()
    expected, _ = cuprnn.infer(case.w, case.x, zoneout=0.3)
    support.assert_same_bits(ours.apply(params, case.x, zoneout=0.3)[0], expected)
    with pytest.raises(cuprnn.Unsupported, match="seed"):
        jax.grad(loss)(params, case.x, zoneout=0.3)
    frozen = jax.grad(lambda x: x.sum() + jax.lax.stop_gradient(loss(params, x, zoneout=0.3)))(case.x)
    assert (frozen == 1).all()


def test_bad_arguments_raise_while_tracing():
    case, params = small(num_layers=2)
    for error, message, options in [
        (ValueError, "state.h must be", {"state": case.state.h[:1]}),
        (TypeError, "must be float32", {"state": case.state.h.astype("float16")}),
        (ValueError, "0..7", {"lengths": [8, 1, 1, 1, 1]}),
        (ValueError, "one entry for each", {"lengths": jnp.ones(4, int)}),
        (ValueError, "mask must be", {"mask": np.ones((5, 7), bool)}),
        (ValueError, "needs a seed", {"dropout": 0.5}),
        (ValueError, "seed must be", {"dropout": 0.5, "seed": -1}),
        (ValueError, "first_step must be", {"first_step": -1}),
        (TypeError, "first_step must be", {"first_step": jnp.zeros(2, int)}),
        (ValueError, "spec is", {"spec": cuprnn.Spec("gru", 11, 24)}),
        (ValueError, "output", {"output": "first"}),
    ]:
        with pytest.raises(error, match=message):
            jax.eval_shape(functools.partial(loss, **options), params, case.x)
    with pytest.raises(TypeError, match="from_weights"):
        ours.apply(case.w, case.x)
    with pytest.raises(TypeError, match="must be padded"):
        ours.apply(params, cuprnn.pack_padded_sequence(case.x, [7] * 5))
    with pytest.raises(cuprnn.Unsupported, match="needs a GPU"):
        ours.apply(params, case.x, backend="fused")
    with pytest.raises(ValueError, match="has noise, which needs a seed"):
        ours.apply(small(cuprnn.cells.LeakyRNN())[1], case.x)


def test_traced_lengths_are_checked_when_the_call_runs():
    case, params = small()
    with pytest.raises(Exception, match=r"lengths must lie in 0\.\.T"):
        jax.jit(loss)(params, case.x, lengths=np.array([8, 1, 1, 1, 1])).block_until_ready()


def test_forward_mode_and_a_gradient_of_a_gradient_raise():
    case, params = small()
    with pytest.raises(cuprnn.Unsupported, match=r"cuprnn\.jax\.step"):
        jax.grad(lambda x: jax.grad(loss, 1)(params, x).sum())(case.x)
    with pytest.raises(cuprnn.Unsupported, match="JVP"):
        jax.jvp(functools.partial(loss, params), (case.x,), (case.x,))


def test_with_jit_switched_off():
    with jax.disable_jit():
        check(small("gru")[0], "cpu")


@on_devices
def test_a_float32_h_keeps_its_digits_from_call_to_call(device):
    w, x, h, _ = slow("gru", "bfloat16")

    def in_pieces(params, h):
        def one(h, piece):
            y, state = ours.apply(params, piece, h, output="last")
            return state.h, y

        h, ys = jax.lax.scan(one, h, x[:, None])
        return h.sum(), ys[-1]

    both_ways = jax.jit(jax.grad(in_pieces, (0, 1), has_aux=True))
    (dw, dh), y = both_ways(ours.Params.from_weights(w), h.astype("float32"))
    assert (y.dtype, dw.flat.dtype, dh.dtype) == (w.dtype, w.dtype, "float32")
    support.assert_close(y, expected_y(w, x, h, {})[-1], "bfloat16")
