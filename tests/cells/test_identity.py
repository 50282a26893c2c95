"""A set of weights keeps its function wherever it travels."""

import copy
import itertools
import pickle

import numpy as np
import pytest

import cuprnn
from cuprnn import Spec
from cuprnn.cells import LeakyRNN
from cuprnn.spec import same_function, variant
from tests.cells.zoo import ZOO, Written
from tests.support import assert_same_bits, host, on_both_devices

X = np.sin(np.arange(24.0)).reshape(3, 2, 4)


class Leaky(cuprnn.Cell):
    def __init__(self, tau=4.0):
        self.tau = tau

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs), "R": (hidden, hidden)}

    def step(self, w, x, h):
        return h + (np.tanh(x @ w["W"].T + h @ w["R"].T) - h) / self.tau


def init(cell, **fields):
    return cuprnn.init(cell, 4, 6, dtype="float64", seed=0, **fields)


def run(w):
    return cuprnn.infer(w, X, backend="reference")[0]


def test_specs_are_equal_where_their_functions_are():
    masks = [LeakyRNN(connections=mask) for mask in (np.tri(6), np.tri(6).T)]
    cells = ["lstm", "gru", Leaky(), Leaky(2.0), *masks, ZOO["noisy"], ZOO["tapped"]]
    fields = [{}, {"reverse": True}, {"ensemble": 2}, {"num_layers": 2, "bidirectional": True}]
    specs = [Spec(cell, 4, 6, **each) for cell in cells for each in fields]
    assert len(set(specs)) == len(specs)
    for spec in specs:
        assert pickle.loads(pickle.dumps(spec)) == spec
    assert Spec(type("Renamed", (Leaky,), {})(), 4, 6) == Spec(Leaky(), 4, 6)


def test_a_variant_keeps_the_traces():
    cell = Leaky()
    spec = Spec(cell, 4, 6, 2)
    cell.tau = 2.0
    assert variant(spec, reverse=True, num_layers=1) == Spec(Leaky(), 4, 6, reverse=True)
    assert variant(Spec("gru", 4, 6), cell="lstm", bias=False) == Spec("lstm", 4, 6, bias="none")
    with pytest.raises(ValueError, match="single direction"):
        variant(spec, reverse=True, bidirectional=True)


def test_only_the_same_function_takes_the_place_of_a_saved_one():
    shapes = {"W": "H,I", "R": "H,H"}
    spec = Spec(Leaky(), 4, 6)
    rewritten = Written(lambda w, x, h: 0.75 * h + 0.25 * np.tanh(x @ w["W"].T + h @ w["R"].T), shapes)
    assert variant(spec, cell=rewritten) == spec
    assert variant(spec, cell=rewritten).cell is rewritten
    clipped = Written(lambda w, x, h: np.clip(Leaky().step(w, x, h), -50, 50), shapes)
    for other in (Leaky(4.001), clipped, LeakyRNN()):
        assert not same_function(spec, Spec(other, 4, 6))
        with pytest.raises(ValueError, match="computes something else"):
            variant(spec, cell=other)


@pytest.mark.parametrize("edited", [lambda self, w, x, h: -h, lambda self, w, x, h: self.new * h, None])
def test_a_pickle_outlives_an_edit_of_the_class(edited, monkeypatch):
    w = init(Leaky())
    pickled, expected = pickle.dumps(w), run(w)
    assert type(pickle.loads(pickled).spec.cell) is Leaky
    monkeypatch.setattr(Leaky, "step", edited)
    assert_same_bits(run(pickle.loads(pickled)), expected)


def test_no_wrong_bit_in_a_stored_trace_goes_unseen(tmp_path):
    path = tmp_path / "w.safetensors"
    cuprnn.save(init(Leaky()), path)
    data = path.read_bytes()
    first = data.index(b"traces")
    for place in range(first, data.index(b"}]", first), 3):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with pytest.raises(cuprnn.Error):
            cuprnn.load(path)


@on_both_devices
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_an_optimiser_that_is_copied_with_the_weights_holds_theirs(clone, dtype, target):
    w = cuprnn.init("gru", 3, 3, dtype=dtype, device=target.device)
    before, twin, after = clone(([w.flat], w, [w.flat]))
    assert before[0] is twin.flat is after[0] is not w.flat
    assert_same_bits(twin.flat, w.flat)


@on_both_devices
@pytest.mark.parametrize(
    ("wide", "narrow", "fits", "too_large"),
    [
        ("float32", "float16", 65519, 65520),
        ("bfloat16", "float16", 65280, -65536),
        ("float64", "float32", -3.4e38, -3.5e38),
        ("float64", "bfloat16", 3.39e38, 3.4e38),
    ],
)
def test_no_weight_becomes_inf_unnoticed(wide, narrow, fits, too_large, target):
    w = cuprnn.init("rnn_tanh", 1, 3, dtype=wide, device=target.device)
    w["bias_ih_l0"] = [np.nan, np.inf, fits]
    half = w.to(dtype=narrow)
    assert np.isinf(host(half.flat).astype(float)).sum() == 1
    w["bias_hh_l0"], before = too_large, host(half.flat).copy()
    for narrowing in (
        lambda: w.to(dtype=narrow),
        lambda: w.to("cpu", narrow),
        lambda: setattr(half, "flat", w.flat),
        lambda: half.__setitem__("bias_hh_l0", too_large),
    ):
        with pytest.raises(ValueError, match=f"would be inf in {narrow}"):
            narrowing()
    assert host(half.flat).tobytes() == before.tobytes()


def with_initializer(initialize):
    return type("Started", (Leaky,), {"initialize": lambda self, w, rng: initialize(w)})()


def test_a_first_value_that_would_be_inf():
    with pytest.raises(ValueError, match=r"R_l0 is 100000, which would be inf"):
        cuprnn.init(with_initializer(lambda w: w["R"].fill(1e5)), 4, 6, dtype="float16")


@on_both_devices
def test_initialize_sets_each_row_of_a_learned_state(target):
    rows = itertools.count()
    for write in (lambda w: w["h0"].fill(next(rows) % 8), lambda w: w.update(h0=next(rows) % 8)):
        fields = {"num_layers": 2, "bidirectional": True, "ensemble": 2, "device": target.device}
        w = init(with_initializer(write), learned_state=True, **fields)
        assert (host(w["h0"]) == np.arange(8).reshape(2, 4, 1, 1)).all()


def test_initialize_touches_a_learned_state_only_by_name():
    def fill_all(w):
        assert "h0" in w
        for values in w.values():
            values.fill(1)

    assert not init(with_initializer(fill_all), learned_state=True)["h0"].any()
    with pytest.raises(KeyError, match="learned_state=True"):
        init(with_initializer(lambda w: w["h0"].fill(1)))


def test_a_pickle_of_version_0_1_opens_although_its_step_is_now_refused():
    shapes, fields = {"W": "H,I"}, {"num_layers": 2, "bidirectional": True}
    named, asked = (
        Written(lambda w, x, h, of=of: x @ w["W"].T / (abs(h) + np.finfo(of(h)).eps), shapes)
        for of in (lambda h: np.float64, lambda h: h.dtype)
    )
    with pytest.raises(cuprnn.TraceError):
        Spec(asked, 4, 6)
    expected, spec = Spec(named, 4, 6, **fields), object.__new__(Spec)
    spec.__setstate__(vars(expected) | {"cell": asked})
    assert spec == expected
