"""Outputs, states and every gradient against torch.nn in float64."""

import pytest

import cuprnn
from tests.support import CELLS, CPU, assert_results_close, infer, named, random_case, run

torch = pytest.importorskip("torch")

UNSORTED = [3, 7, 2, 1, 5]


def torch_results(case):
    spec, rnn = case.w.spec, torch.nn.utils.rnn
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(spec.cell, torch.nn.RNN)
    extra = {"lstm": {"proj_size": spec.proj_size}, "rnn_relu": {"nonlinearity": "relu"}}.get(spec.cell, {})
    batch_first, lengths = case.options.get("batch_first", False), case.options.get("lengths")
    module = kind(
        spec.input_size,
        spec.hidden_size,
        spec.num_layers,
        bias=spec.bias == "both",
        bidirectional=spec.bidirectional,
        batch_first=batch_first,
        dtype=torch.float64,
        **extra,
    )
    module.load_state_dict({name: torch.tensor(view) for name, view in case.w.items()})
    x, *state = (torch.tensor(a, requires_grad=True) for a in (case.x, *case.state) if a is not None)
    fed = x if lengths is None else rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
    y, final = module(fed, tuple(state) if spec.cell == "lstm" else state[0])
    y = y if lengths is None else rnn.pad_packed_sequence(y, batch_first)[0]
    outputs = (y, *final) if spec.cell == "lstm" else (y, final)
    torch.autograd.backward(outputs, [torch.tensor(a) for a in (case.dy, *case.dstate) if a is not None])
    found = dict(zip(("y", "h", "c"), outputs, strict=False))
    found |= {name: leaf.grad for name, leaf in zip(("dx", "dh", "dc"), (x, *state), strict=False)}
    found |= {f"dw.{name}": parameter.grad for name, parameter in module.named_parameters()}
    return {name: value.detach().numpy() for name, value in found.items()}


def assert_agrees(case):
    expected = torch_results(case)
    assert_results_close(run(case, CPU), expected, case)
    outputs = {name: value for name, value in expected.items() if name[0] != "d"}
    assert_results_close(named(*infer(case.to(CPU))), outputs, case)


@pytest.mark.parametrize("lengths", [None, UNSORTED], ids=["full", "ragged"])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("num_layers", [1, 3])
@pytest.mark.parametrize("cell", CELLS)
def test_the_matrix(cell, num_layers, bidirectional, lengths):
    assert_agrees(random_case(cell, num_layers=num_layers, bidirectional=bidirectional, lengths=lengths))


@pytest.mark.parametrize("settings", [{"proj_size": 9}, {"bias": False}, {"batch_first": True}], ids=str)
def test_the_other_arguments_of_torch(settings):
    assert_agrees(random_case(num_layers=3, bidirectional=True, lengths=UNSORTED, **settings))


def test_packed_sequences_are_laid_out_alike():
    x = random_case().x
    theirs = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), UNSORTED, enforce_sorted=False)
    for ours, field in zip(cuprnn.pack_padded_sequence(x, UNSORTED), theirs, strict=True):
        assert ours.tolist() == field.tolist()
    assert cuprnn.pad_packed_sequence(cuprnn.PackedSequence(*theirs))[1].tolist() == UNSORTED
