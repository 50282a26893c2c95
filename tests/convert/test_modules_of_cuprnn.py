"""PyTorch's files of `cuprnn.torch`'s own modules, whose arrays do not show what they compute."""

import pytest

import cuprnn
from cuprnn.cells import GRU
from cuprnn.convert import FileError, from_torch
from tests.convert.torch_writers import exported
from tests.support import assert_same_bits

torch = pytest.importorskip("torch")
ours = pytest.importorskip("cuprnn.torch")

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch deprecates tracing

X = (torch.zeros(2, 1, 3),)


def export(model, path):
    exported(torch.nn.Identity())  # it skips where archives have the older form
    model.register_forward_hook(lambda module, x, results: results[0])  # PyTorch stores no named tuple
    torch.export.save(torch.export.export(model, X), path)


WRITERS = {
    "state dict": lambda model, path: torch.save(model.state_dict(), path),
    "checkpoint": lambda model, path: torch.save({"epoch": 1, "model": model.state_dict()}, path),
    "whole": torch.save,
    "trace": lambda model, path: torch.jit.trace(model, X).save(str(path)),
    "export": export,
}
each_writer = pytest.mark.parametrize(
    "writer", [pytest.param(name, marks=[pytest.mark.slow] * (name == "export")) for name in WRITERS]
)
alone_or_within = pytest.mark.parametrize(
    "wrap", [lambda each: each, torch.nn.Sequential], ids=["alone", "in"]
)


class Doubled(cuprnn.Cell):
    """Its arrays have the names and shapes of a GRU's."""

    def parameters(self, inputs, hidden):
        return {"core": GRU().parameters(inputs, hidden)}

    def step(self, w, x, h):
        return 2 * GRU().step(w["core"], x, h)


def written(writer, model, folder):
    if writer == "trace" and not hasattr(torch, "jit"):
        pytest.skip("this PyTorch has no TorchScript")
    WRITERS[writer](model, folder / "model.pt2")
    return folder / "model.pt2"


@each_writer
@alone_or_within
@pytest.mark.parametrize(
    "fields", [{"reset_after": False, "reverse": True}, {"bidirectional": True, "merge": "mul"}], ids=str
)
def test_a_variant_loads_as_itself(writer, wrap, fields, tmp_path):
    module = ours.GRU(3, 4, **fields)
    for w in cuprnn.load(written(writer, wrap(module), tmp_path)), from_torch(wrap(module).state_dict()):
        assert w.spec == module.spec
        assert_same_bits(w.flat, module.to_weights().flat)


@each_writer
@alone_or_within
@pytest.mark.parametrize(
    ("cell", "zoneout", "cause"), [(Doubled(), 0, "your own"), ("gru", 0.5, "zoneout=0.5")]
)
def test_what_weights_do_not_hold_is_refused(writer, wrap, cell, zoneout, cause, tmp_path):
    model = wrap(ours.Recurrent(cell, 3, 4, zoneout=zoneout)).eval()
    with pytest.raises(FileError, match=rf"{cause}.*to_weights\(\)"):
        cuprnn.load(written(writer, model, tmp_path))
    with pytest.raises(cuprnn.Unsupported, match=cause):
        from_torch(model.state_dict())


def test_the_metadata_passes_a_safe_load_and_torchs_own_module(tmp_path):
    module, theirs = ours.RNN(3, 4, nonlinearity="relu"), torch.nn.RNN(3, 4, nonlinearity="relu")
    path = written("state dict", module, tmp_path)
    theirs.load_state_dict(torch.load(path, weights_only=True))
    assert torch.equal(theirs.weight_hh_l0, module.weight_hh_l0)
    assert cuprnn.load(path).spec.cell == "rnn_relu"
