import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import cuprnn
from cuprnn import Weights
from tests.support import (
    CPU,
    assert_results_close,
    assert_same_bits,
    dtype_of,
    everywhere,
    host,
    named,
    on_both_devices,
    random_case,
    run,
    train,
    widened,
)

DTYPES = ("float16", "bfloat16", "float32", "float64")


def test_names_and_shapes():
    w = cuprnn.init("lstm", 3, 4, proj_size=2, peephole=True, layer_norm=True, learned_state=True)
    assert {name: view.shape for name, view in w.items()} == {
        "weight_ih_l0": (16, 3),
        "weight_hh_l0": (16, 2),
        "weight_hr_l0": (2, 4),
        "bias_ih_l0": (16,),
        "bias_hh_l0": (16,),
        "weight_ch_l0": (12,),
        "ln_ih_l0": (16,),
        "ln_hh_l0": (16,),
        "ln_c_l0": (4,),
        "ln_c_bias_l0": (4,),
        "h0": (1, 1, 2),
        "c0": (1, 1, 4),
    }
    assert all((w[f"{kind}_l0"] == 1).all() for kind in ("ln_ih", "ln_hh", "ln_c"))
    assert not any(w[name].any() for name in ("ln_c_bias_l0", "h0", "c0"))
    lone = cuprnn.init("gru", 4, 4, reverse=True, skip_input=True, bias="recurrent")
    assert list(lone) == ["weight_hh_l0", "bias_hh_l0"]


def test_the_views_tile_the_flat_vector_in_cudnns_order():
    w = cuprnn.init("gru", 3, 4, num_layers=2, bidirectional=True)
    w.flat = np.arange(w.flat.size)
    places = [f"l{layer}{suffix}" for layer in "01" for suffix in ("", "_reverse")]
    names = [f"{kind}_{side}_{at}" for kind in ("weight", "bias") for at in places for side in ("ih", "hh")]
    assert np.concatenate([w[name].ravel() for name in names]).tolist() == list(range(w.flat.size))


def test_init_is_uniform_within_one_over_root_h():
    values = cuprnn.init("lstm", 100, 64, seed=0).flat * 8
    assert abs(values).max() <= 1
    assert np.allclose(np.quantile(values, [0, 0.25, 0.5, 0.75, 1]), [-1, -0.5, 0, 0.5, 1], atol=0.03)


@on_both_devices
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_seed_gives_the_same_values_on_every_device(dtype, target):
    def drawn(**arguments):
        return cuprnn.init("lstm", 3, 4, layer_norm=True, **arguments)

    w = drawn(seed=1, dtype=dtype, device=target.device)
    assert (w.dtype, w.device) == (dtype_of(dtype), "cpu" if target.device == "cpu" else "cuda:0")
    assert_same_bits(w.flat, drawn(seed=1, dtype="float64").flat.astype(dtype_of(dtype)))
    assert len({drawn(seed=seed).flat.tobytes() for seed in (1, 2, None, None)}) == 4


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.dtype("float32"), float])
def test_a_dtype_may_be_a_type(dtype):
    assert cuprnn.init("gru", 1, 1, dtype=dtype).dtype == dtype


@on_both_devices
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_way_of_writing_lands_in_the_same_vector(dtype, target):
    w = cuprnn.init("lstm", 1, 2, peephole=True, dtype=dtype, device=target.device)
    flat, view = w.flat, w["bias_ih_l0"]
    w.flat = np.full(flat.size, 3.0)
    w.flat -= Weights(w.spec, target.put(np.ones(flat.size, w.dtype))).flat
    w.gate("bias_ih_l0", "f")[...] = 5
    w.gate("weight_ch_l0", "o")[...] = 6
    w["weight_ih_l0"] = [[row] for row in range(8)]
    assert w.flat is flat
    assert host(view).tolist() == [2, 2, 5, 5, 2, 2, 2, 2]
    assert host(w["weight_ch_l0"]).tolist() == [2, 2, 2, 2, 6, 6]
    assert host(flat[:8]).tolist() == list(range(8))


@everywhere
def test_a_write_to_a_view_shows_in_the_next_call(target):
    case = random_case(precision=target.precision)
    moved = case.to(target)
    train(moved)
    for w in (case.w, moved.w):
        w.gate("weight_hh_l0", "g")[...] *= -2
    assert_results_close(named(*train(moved)), run(widened(case), CPU), case)


@on_both_devices
@pytest.mark.parametrize("dtype", DTYPES)
def test_copies_and_pickles_are_equal_and_independent(dtype, target):
    merge = ("sum", "mul")
    w = cuprnn.init(
        "gru", 3, 4, num_layers=2, bidirectional=True, merge=merge, dtype=dtype, device=target.device
    )
    values = host(w.flat)
    for twin in (
        w.copy(),
        w.to(),
        w.to(target.device, dtype),
        copy.deepcopy(w),
        pickle.loads(pickle.dumps(w)),
    ):
        assert (twin.spec, twin.dtype, twin.device) == (w.spec, w.dtype, w.device)
        assert_same_bits(twin.flat, values)
        assert twin != w
        twin.flat = 0
        assert_same_bits(w.flat, values)
    assert {w: 1}[w] == 1
    for other in DTYPES:
        assert_same_bits(w.to("cpu", other).flat, values.astype(dtype_of(other)))


def test_the_keys_are_fixed():
    w = cuprnn.init("gru", 3, 4)
    assert (len(w), "c0" in w, w.get("c0"), w.get("bias_ih_l0").shape) == (4, False, None, (12,))
    with pytest.raises(KeyError, match="nearest names are weight_ih_l0"):
        w["weight_ih"] = 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: w.__setitem__("weight_ih_l0", np.ones((3, 12))), ValueError, "transpose it"),
        (lambda w: w.__setitem__("weight_ih_l0", np.ones(3)), ValueError, r"shape \(12, 3\); got \(3,\)"),
        (lambda w: w.__setitem__("bias_ih_l0", 1j), TypeError, "real numbers"),
        (lambda w: setattr(w, "flat", np.ones(5)), ValueError, "flat has shape"),
        (lambda w: w.gate("bias_ih_l0", "f"), ValueError, "one of r, z, n"),
        (lambda w: w.gate("h0", "r"), ValueError, "not divided into gates"),
        (lambda w: w.to("gpu"), ValueError, "'cpu', 'cuda' or 'cuda:N'"),
        (lambda w: w.to(dtype="int32"), ValueError, "dtype must be one of"),
        (lambda w: Weights(w.spec, w.flat[1:]), ValueError, "contiguous vector"),
        (lambda w: Weights(w.spec, w.flat[::-1]), ValueError, "contiguous vector"),
        (lambda w: Weights(w.spec, w.flat.astype(">f4")), ValueError, "byte order"),
        (lambda w: Weights("gru", w.flat), TypeError, "cuprnn.Spec"),
        (lambda w: cuprnn.init("gru", 3, 4, seed=-1), ValueError, "seed must be at least 0"),
        (lambda w: cuprnn.init("gru", 3, 4, layers=2), TypeError, "layers"),
    ],
)
def test_bad_arguments_change_nothing(call, error, message):
    w = cuprnn.init("gru", 3, 4, learned_state=True)
    before = w.flat.copy()
    with pytest.raises(error, match=message):
        call(w)
    assert_same_bits(w.flat, before)


@pytest.mark.gpu
def test_a_gpu_that_is_not_there():
    with pytest.raises(ValueError, match="the GPUs are cuda:0"):
        cuprnn.init("gru", 3, 4, device="cuda:99")
