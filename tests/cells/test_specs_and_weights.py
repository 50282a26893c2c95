"""`Spec` and `Weights` of a cell of one's own."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest

import cuprnn
from cuprnn import Spec
from cuprnn._layout import layout_of
from cuprnn.cells import LEM, CoRNN, LeakyRNN
from tests.cells.zoo import ZOO, Written
from tests.support import assert_same_bits, host, on_both_devices

X = np.sin(np.arange(24, dtype="float32")).reshape(3, 2, 4)


@dataclasses.dataclass
class Decaying(cuprnn.Cell):
    rate: float = 0.5
    note: object = None

    def parameters(self, inputs, hidden):
        return {"gain": (), "b": (hidden,), "W": (hidden, inputs)}

    def initialize(self, w, rng):
        w["gain"] = 2 + rng.random()
        w["b"][:2] = 1

    def step(self, w, x, h):
        return self.rate * h + w["gain"] * np.tanh(x @ w["W"].T + w["b"])


def test_specs_are_equal_where_the_traces_are():
    class Other(Decaying):
        pass

    spec = Spec(Decaying(), 4, 6)
    for same in (Decaying(note=[]), Other()):
        assert {spec: "found"}[Spec(same, 4, 6)] == "found"
    assert spec != Spec(Decaying(0.6), 4, 6)
    assert spec != Spec(Decaying(), 4, 6, reverse=True)
    assert Spec(LeakyRNN(connections=np.tri(6)), 4, 6) == Spec(
        LeakyRNN(connections=np.tri(6, dtype=bool)), 4, 6
    )
    assert Spec(LeakyRNN(connections=np.tri(6)), 4, 6) != Spec(LeakyRNN(connections=np.tri(6).T), 4, 6)
    assert Spec(**vars(spec)) == dataclasses.replace(spec) == spec
    assert repr(spec) == "Spec(cell=Decaying(rate=0.5, note=None), input_size=4, hidden_size=6)"


def test_a_change_of_the_cell_for_another_model_leaves_the_first_alone():
    cell = Decaying()
    w = cuprnn.init(cell, 4, 6, ensemble=2, seed=0)
    cell.rate = 0.9
    assert Spec(cell, 4, 6) == Spec(Decaying(0.9), 4, 6)
    expected = cuprnn.infer(cuprnn.init(Decaying(), 4, 6, ensemble=2, seed=0), X)[0]
    for twin in (w, w.copy(), copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert_same_bits(cuprnn.infer(twin, X)[0], expected)
    assert w.member(0).spec == Spec(Decaying(), 4, 6)


@pytest.mark.parametrize(
    "field",
    [{"bias": False}, {"proj_size": 2}, {"activation": "relu"}, {"layer_norm": True}, {"skip_input": True}],
    ids=str,
)
def test_the_fields_of_a_built_in_cell_raise(field):
    with pytest.raises(ValueError, match=f"{next(iter(field))} varies a built-in cell"):
        Spec(Decaying(), 6, 6, **field)


def test_a_class_is_not_a_cell():
    with pytest.raises(TypeError, match=r"write Decaying\(\)"):
        Spec(Decaying, 4, 6)


@on_both_devices
def test_names_and_first_values(target):
    w = cuprnn.init(
        Decaying(), 4, 9, num_layers=2, bidirectional=True, learned_state=True, seed=1, device=target.device
    )
    assert [w[name].shape for name in ("gain_l0", "W_l0_reverse", "W_l1", "h0")] == [
        (),
        (9, 4),
        (9, 18),
        (4, 1, 9),
    ]
    assert len({float(view) for name, view in w.items() if name.startswith("gain") and 2 <= view <= 3}) == 4
    assert host(w["b_l1_reverse"])[:2].tolist() == [1, 1]
    assert 0.25 < abs(host(w["W_l1"])).max() <= 1 / 3
    assert not w["h0"].any()
    assert_same_bits(w.flat, cuprnn.init(**vars(w.spec), seed=1).flat)
    w["gain_l0"] = np.float64(5)
    assert w["gain_l0"] == 5
    with pytest.raises(ValueError, match="not divided into gates"):
        w.gate("W_l0", "f")


@pytest.mark.parametrize(
    ("initialize", "message"),
    [
        (lambda self, w, rng: {"b": 1}, "return nothing"),
        (lambda self, w, rng: w.update(bias=1), "The names are gain, b, W"),
        (lambda self, w, rng: w.update(W=np.ones((4, 6))), "transpose it"),
    ],
)
def test_an_initialize_that_would_be_lost(initialize, message):
    with pytest.raises(ValueError, match=message):
        cuprnn.init(type("Wrong", (Decaying,), {"initialize": initialize})(), 4, 6)


def test_matrices_are_aligned_without_gaps():
    cell = Written(lambda w, x, h: h, {"s": "", "odd": "3,3", "b": "H", "W": "H,I", "R": "H,H"})
    slots, size = layout_of(Spec(cell, 5, 8, 2))
    assert all(slot.offset % 8 == 0 for name, slot in slots.items() if name[0] in "WR")
    assert [0, *(slot.end for slot in slots.values())] == [*(slot.offset for slot in slots.values()), size]


def test_a_learned_state_may_not_hide_a_parameter():
    cell = Written(lambda w, x, h: h, {"R": "H"}, {"R_l": "H"})
    with pytest.raises(ValueError, match="both be called R_l0"):
        cuprnn.init(cell, 4, 6, learned_state=True)


def test_a_pickle_keeps_a_class_that_can_be_imported():
    assert pickle.loads(pickle.dumps(cuprnn.init(CoRNN(dt=0.3), 4, 6))).spec.cell == CoRNN(dt=0.3)


def test_a_pickle_keeps_the_trace_of_any_other():
    class Local(Decaying):
        pass

    for cell in (Local(), Decaying(note=lambda: 0), ZOO["noisy"], Written(lambda w, x, h: h + x[:, :1])):
        w = cuprnn.init(cell, 4, 6, num_layers=2)
        twin = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(w))))
        assert twin.spec == w.spec
        assert_same_bits(cuprnn.infer(twin, X, seed=1)[0], cuprnn.infer(w, X, seed=1)[0])
        assert copy.deepcopy(w).spec.cell is cell


def test_a_state_pickles():
    state = cuprnn.infer(cuprnn.init(LEM(), 4, 6), X)[1]
    twin = pickle.loads(pickle.dumps(state))
    assert_same_bits(twin._asdict(), state._asdict())


def test_a_cell_from_a_prompt_reaches_another_process(pytestconfig):
    program = """
import pickle, sys, cuprnn
class Typed(cuprnn.Cell):
    def parameters(self, inputs, hidden): return {}
    def step(self, w, x, h): return 0.5 * h + x
sys.stdout.buffer.write(pickle.dumps(cuprnn.init(Typed(), 4, 4)))
"""
    done = subprocess.run(
        [sys.executable, "-"],
        input=program.encode(),
        capture_output=True,
        check=True,
        cwd=pytestconfig.rootpath,
    )
    assert_same_bits(cuprnn.infer(pickle.loads(done.stdout), X)[0][1], 0.5 * X[0] + X[1])
