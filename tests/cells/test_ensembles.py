"""An ensemble against its members."""

import numpy as np
import pytest

import cuprnn
from cuprnn.cells import LEM, SLSTM, IndRNN, LeakyRNN
from tests.cells.zoo import ZOO
from tests.oracle import verify
from tests.support import (
    COMPILED_CPU,
    CPU,
    FUSED,
    GPU_REFERENCE,
    assert_close,
    assert_results_close,
    assert_same_bits,
    check,
    host,
    infer,
    named,
    on,
    on_both_devices,
    random_case,
    run,
)

SMALL = {"input_size": 5, "hidden_size": 6, "steps": 4, "size": 3, "ensemble": 3}
FLAGS = {"mask": True, "reset": True, "lengths": [3, 0, 4], "learned_state": True}

each_back_end = on(CPU, COMPILED_CPU, GPU_REFERENCE, FUSED)
shared_or_not = pytest.mark.parametrize("shared", [True, False], ids=["shared", "apart"])


@each_back_end
@shared_or_not
@pytest.mark.parametrize("cell", ["lstm", SLSTM()], ids=str)
def test_each_member_runs_as_it_would_alone(cell, shared, target):
    case = random_case(cell, shared=shared, num_layers=2, bidirectional=True, **SMALL, **FLAGS)
    members = []
    for index in range(3):
        alone = case.mapped(lambda array, index=index: array[index]).but(w=case.w.member(index))
        flags = {name: case.options[name][() if shared else index] for name in ("mask", "reset")}
        members.append(run(alone.but(x=case.x if shared else alone.x, **flags), CPU))
    expected = {name: np.stack([member[name] for member in members]) for name in members[0]}
    if shared:
        expected["dx"] = expected["dx"].sum(axis=0)
    assert_results_close(run(case, target), expected, case)


@each_back_end
@shared_or_not
@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        ("gru", {"batch_first": True, "dropout": 0.2, "recurrent_dropout": 0.2, "zoneout": 0.2, **FLAGS}),
        ("lstm", {"output": "last", "bidirectional": True, "merge": "mul", "proj_size": 4}),
        (ZOO["noisy"], {"batch_first": True, "steps": 2}),
    ],
    ids=["masks", "last", "noise"],
)
def test_options(cell, settings, shared, target):
    verify(random_case(cell, shared=shared, num_layers=2, **SMALL | settings), target)


@on(FUSED)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("cell", ["lstm", "gru", LEM()], ids=str)
@pytest.mark.parametrize("ensemble", [1, 5, 150])
def test_many_members(ensemble, cell, precision, target):
    check(random_case(cell, precision=precision, ensemble=ensemble, steps=4, lengths=[3, 4, 0, 1, 2]), target)


@each_back_end
@shared_or_not
def test_packed_input_equals_padded(shared, target):
    case = random_case("gru", shared=shared, lengths=[3, 1, 4], **SMALL)
    expected = run(case, CPU)
    packed = case.but(x=expected["dx"], dy=expected["y"]).packed()
    assert_results_close(
        run(case.packed(), target), expected | {"dx": packed.x.data, "y": packed.dy.data}, case
    )


@each_back_end
@shared_or_not
def test_steps_equal_the_whole(shared, target):
    case = random_case(LeakyRNN(), shared=shared, mask=True, **SMALL).to(target)
    options, state, ys = dict(case.options), case.state, []
    mask = options.pop("mask")
    for t in range(4):
        y, state = cuprnn.step(
            case.w, case.x[..., t, :, :], state, mask=mask[..., t, :], first_step=t, **options
        )
        ys.append(host(y))
    assert_results_close(named(np.stack(ys, 1), state), named(*infer(case)), case)


def test_members_with_the_same_weights_draw_their_own_masks():
    case = random_case("gru", zoneout=0.5, **SMALL).but(state=None)
    case.w.flat = np.tile(case.w.member(0).flat, 3)
    first, second, third = run(case, CPU)["y"]
    assert not np.allclose(first, second)
    assert not np.allclose(second, third)


@on_both_devices
def test_the_weights(target):
    w = cuprnn.init(
        "lstm", 3, 4, ensemble=3, layer_norm=True, learned_state=True, seed=0, device=target.device
    )
    single = cuprnn.init("lstm", 3, 4, layer_norm=True, learned_state=True, seed=0)
    assert {name: view.shape for name, view in w.items()} == {
        name: (3, *view.shape) for name, view in single.items()
    }
    assert w.member(-1).spec == single.spec != w.spec
    assert_same_bits(w.flat.reshape(3, -1)[0], single.flat)
    assert len({host(member).tobytes() for member in w["weight_hh_l0"]}) == 3
    assert (w["ln_c_l0"] == 1).all()

    w["weight_hh_l0"][1] = 7
    w.gate("bias_ih_l0", "f")[2] = 8
    assert (w.member(1)["weight_hh_l0"] == 7).all()
    assert (w.member(2).gate("bias_ih_l0", "f") == 8).all()
    assert int((w.flat == 7).sum()) == 64
    assert int((w.flat == 8).sum()) == 4


def test_each_member_is_initialised_by_the_cell():
    u = cuprnn.init(IndRNN(), 3, 50, ensemble=2, seed=0)["u_l0"]
    assert u.min() >= 0
    assert u.max(axis=1).min() > 0.5
    assert (u[0] != u[1]).all()


def test_an_ensemble_of_one_keeps_its_axis():
    case = random_case(**SMALL | {"ensemble": 1})
    assert_close(cuprnn.infer(case.w, case.x)[0], cuprnn.infer(case.w.member(0), case.x)[0][None], "float64")


def test_bad_arguments():
    case = random_case(**SMALL)
    with pytest.raises(ValueError, match="E = 3"):
        cuprnn.infer(case.w, np.stack([case.x] * 2))
    with pytest.raises(ValueError, match="E = 3"):
        cuprnn.infer(case.w, case.x, mask=np.ones((2, 4, 3), bool))
    with pytest.raises(ValueError, match="below ensemble = 3"):
        case.w.member(3)
    with pytest.raises(ValueError, match="not an ensemble"):
        case.w.member(0).member(0)
    with pytest.raises(ValueError, match="ensemble must be at least 0"):
        cuprnn.Spec("gru", 3, 4, ensemble=-1)
