"""Files that PyTorch writes during the test, read without it and compared with it."""

import argparse
import io
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors
from tests.convert.torch_writers import exported
from tests.support import assert_close

torch = pytest.importorskip("torch")
nn = torch.nn

pytestmark = [
    pytest.mark.filterwarnings("ignore"),  # PyTorch deprecates some of what people's files were made with
    pytest.mark.filterwarnings("error::cuprnn.convert.AssumptionWarning"),
]

WRITERS = {
    "zip": torch.save,
    "zip, protocol 5": lambda value, file: torch.save(value, file, pickle_protocol=5),
    "legacy": lambda value, file: torch.save(value, file, _use_new_zipfile_serialization=False),
    "pickle": pickle.dump,
    "pickle, protocol 2": lambda value, file: pickle.dump(value, file, 2),
}


def dumps(value, writer="zip"):
    buffer = io.BytesIO()
    WRITERS[writer](value, buffer)
    return buffer.getvalue()


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)

    def write(value, writer="zip"):
        (tmp_path / "model.tar").write_bytes(value if isinstance(value, bytes) else dumps(value, writer))
        return tmp_path / "model.tar"

    return write


def model():
    return nn.Sequential(
        nn.RNN(3, 4, nonlinearity="relu"),
        nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2),
        nn.GRU(3, 4, bias=False),
        nn.Linear(2, 2),
    ).double()


def assert_agrees(w, module):
    x = torch.randn(5, 2, 3, dtype=torch.float64)
    with torch.no_grad():
        expected = module(x[0]) if isinstance(module, nn.RNNCellBase) else module(x)
    expected = expected[0] if isinstance(expected, tuple) else expected
    y = cuprnn.infer(w, x.numpy())[0]
    assert_close(y if expected.ndim == 3 else y[0], expected.numpy(), "float64")


def rezipped(data, change):
    """The archive with `change(name, content)` in place of each member's content."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return buffer.getvalue()


@pytest.mark.parametrize("writer", WRITERS)
def test_a_checkpoint_with_foreign_objects(saved, writer):
    net = model()
    path = saved(
        {
            "args": argparse.Namespace(rate=np.float64(0.1), tags={"a"}, sizes=torch.Size([2]), kind=nn.ReLU),
            "state_dict": nn.DataParallel(net).state_dict(),
            "optimizer": {"state": {0: {"step": torch.tensor(7)}}, (1, 2): None},
            "mean": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
        },
        writer,
    )
    assert [info.name for info in cuprnn.inspect(path)] == ["0", "1", "2"]
    assert_agrees(cuprnn.load(path, "0", cell="rnn_relu"), net[0])
    assert_agrees(cuprnn.load(path, "state_dict.module.1"), net[1])
    assert_agrees(cuprnn.load(path, "module.2"), net[2])
    others = tensors(path)
    assert len(others) == 4 and others["optimizer.state.0.step"] == 7
    assert others["mean"].tolist() == [[0, 1, 2], [3, 4, 5]]
    np.testing.assert_array_equal(others["state_dict.module.3.weight"], net[3].weight.detach())


@pytest.mark.parametrize("writer", WRITERS)
def test_a_whole_model_says_which_rnn_it_is(saved, writer):
    net = (
        model().extend([nn.RNNCell(3, 4, nonlinearity="relu"), nn.LSTMCell(3, 4), nn.GRUCell(3, 4)]).double()
    )
    path = saved(net, writer)
    for name in "012456":
        assert_agrees(cuprnn.load(path, name), net[int(name)])
    assert list(tensors(path)) == ["3.weight", "3.bias"]


def test_a_cuprnn_module_says_its_whole_spec(saved, random_weights):
    w = random_weights("gru", bidirectional=True, merge="mul", reset_after=False, learned_state=True)
    module = cuprnn.torch.GRU.from_weights(w)
    path = saved(module)
    for back in cuprnn.load(path), cuprnn.convert.from_torch(module):
        assert back.spec == w.spec and back.flat.tobytes() == w.flat.tobytes()
    assert tensors(path) == {}


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.RNN(3, 4, nonlinearity="relu")
        self.second = nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2)
        self.third = nn.GRUCell(3, 4)
        self.fourth = nn.RNNCell(3, 4, nonlinearity="relu", bias=False)

    def forward(self, x):
        return self.first(x)[0], self.second(x)[0], self.third(x[0]), self.fourth(x[0])


class Single(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRUCell(2, 2)

    def forward(self, x):
        return self.rnn(x)


def scripted(net, how):
    pytest.importorskip("torch.jit")
    script = torch.jit.trace(net, torch.zeros(2, 2, 3).double()) if "trace" in how else torch.jit.script(net)
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.freeze(script) if "frozen" in how else script, buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(("how", "count"), [("script", 4), ("trace", 4), ("frozen", 4), ("frozen trace", 2)])
def test_torchscript(saved, how, count):
    net = Scripted().double().eval()
    path = saved(scripted(net, how))
    assert len(cuprnn.inspect(path)) == count  # tracing dissolves a cell, and freezing then drops its names
    for index, module in enumerate(list(net.children())[:count]):
        assert_agrees(cuprnn.load(path, index), module)


def with_forward(body):
    """A traced model whose own `forward` is this text."""

    def change(name, content):
        head, found, _ = content.partition(b"  def forward(")
        is_root = name.endswith(".py") and b"class Scripted(" in head
        return head + found + f"self, x):\n    {body}\n".encode() if is_root else content

    return rezipped(scripted(Scripted().double().eval(), "trace"), change)


BODIES = {
    "a call": "open({!r}, 'w').close()",
    "nesting": "return " + "[" * 5000,
    "a long name": "return x" + ".a" * 50_000,
    "recursion": "return self.forward(x)",
    "doubling": "x = [x, x]; " * 40 + "return x",
}


@pytest.mark.parametrize("body", BODIES)
def test_code_is_never_run_and_need_not_make_sense(saved, tmp_path, body):
    path = saved(with_forward(BODIES[body].format(str(tmp_path / "made"))))
    assert len(cuprnn.inspect(path)) == 4 and not (tmp_path / "made").exists()
    with pytest.raises(ValueError, match="cannot follow"):
        cuprnn.load(path, [0, 1])


@pytest.mark.parametrize("writer", ["zip", "legacy"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_views_of_one_storage(saved, writer, dtype):
    flat = torch.randn(400).to(getattr(torch, dtype))
    state = {
        "weight_ih_l0": flat[7:43].view(3, 12).T,
        "weight_hh_l0": flat[100:196].view(12, 8)[:, ::2],
        "bias_ih_l0": flat[300].expand(12),
        "bias_hh_l0": flat[388:]._neg_view(),
    }
    w = cuprnn.load(saved(state, writer))
    assert w.dtype.name == dtype
    for name, tensor in state.items():
        np.testing.assert_array_equal(w[name].astype("float64"), tensor.double().resolve_neg())


def pruned(module, name):
    from torch.nn.utils import prune

    prune.random_unstructured(module, name, 0.5)


REPARAMETRISATIONS = {
    "weight norm": nn.utils.weight_norm,
    "weight norm by column": lambda module, name: nn.utils.weight_norm(module, name, dim=1),
    "parametrised weight norm": nn.utils.parametrizations.weight_norm,
    "parametrised norm of all": lambda module, name: nn.utils.parametrizations.weight_norm(
        module, name, None
    ),
    "spectral norm": nn.utils.spectral_norm,
    "parametrised spectral norm": nn.utils.parametrizations.spectral_norm,
    "pruning": pruned,
}


@pytest.mark.parametrize("how", REPARAMETRISATIONS)
def test_parameters_stored_in_pieces(saved, how):
    module = nn.GRU(3, 4).double().eval()
    REPARAMETRISATIONS[how](module, "weight_hh_l0")
    with torch.no_grad():
        for parameter in module.parameters():  # at first the pieces give just the old weight
            parameter.mul_(torch.rand_like(parameter) + 0.5)
    assert_agrees(cuprnn.load(saved(nn.ModuleDict({"rnn": module}).state_dict()), "rnn"), module)


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2).double()
        self.gru = nn.GRU(4, 4).double()
        self.register_buffer("table", torch.arange(12, dtype=torch.bfloat16).view(3, 4)[1:].T)
        self.scale = torch.rand(4, dtype=torch.float64)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0] * self.scale + self.table.sum()


@pytest.mark.slow
def test_a_torch_export_archive(saved, survives_mutation):
    module = Chain()
    data = exported(module)
    path = saved(data)
    assert [info.name for info in cuprnn.inspect(path)] == ["lstm", "gru"]
    assert_agrees(cuprnn.load(path, "lstm"), module.lstm)
    others = tensors(path)
    assert others["table"].dtype.name == "bfloat16" and others["table"].tolist() == module.table.tolist()
    np.testing.assert_array_equal(others["scale"], module.scale.numpy(), strict=True)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        (table,) = (name for name in archive.namelist() if name.endswith("_weights_config.json"))
        content = archive.read(table)
    survives_mutation(
        content, wrap=lambda new: rezipped(data, lambda name, old: new if name == table else old)
    )
    graph = table.replace("data/weights/model_weights_config", "models/model")
    survives_mutation(
        zipfile.ZipFile(io.BytesIO(data)).read(graph),
        count=40,
        wrap=lambda new: rezipped(data, lambda name, old: new if name == graph else old),
    )
    with pytest.raises(FileError, match=r"needs .* bytes"):
        cuprnn.inspect(
            saved(rezipped(data, lambda name, old: old[:-8] if name.endswith("weight_0") else old))
        )


def test_a_model_traced_by_fx_keeps_its_names(saved):
    module = Chain()
    path = saved(torch.fx.symbolic_trace(module))
    assert [info.name for info in cuprnn.inspect(path)] == ["lstm", "gru"]
    assert_agrees(cuprnn.load(path, "lstm"), module.lstm)
    with pytest.raises(ValueError, match="cannot follow"):
        cuprnn.load(path, ["lstm", "gru"])


def test_weight_drop_takes_the_weight_without_its_mask(saved):
    module = nn.LSTM(3, 4).double()
    state = {f"rnn.module.{name}": tensor for name, tensor in module.state_dict().items()}
    state |= {"rnn.weight_hh_l0_raw": module.weight_hh_l0, "rnn.module.weight_hh_l0": module.weight_hh_l0 * 0}
    assert_agrees(cuprnn.load(saved(state)), module)


def test_what_needs_code_is_refused_by_name(saved):
    module = nn.utils.parametrizations.orthogonal(nn.GRU(3, 4), "weight_hh_l0")
    with pytest.raises(FileError, match="weight_hh_l0 is computed from original"):
        cuprnn.load(saved(module.state_dict()))


def test_newer_types_and_subclasses(saved):
    state = {
        "a": torch.arange(3).to(torch.uint16),
        "b": torch.arange(3).to(torch.float8_e5m2),
        "c": torch.arange(3),
    }
    state["c"].remark = "an attribute changes how it is pickled"
    found = tensors(saved(state | {"empty": torch.zeros(0, 2)}))
    assert found.pop("empty").shape == (0, 2)
    assert {name: a.astype(int).tolist() for name, a in found.items()} == {name: [0, 1, 2] for name in "abc"}


def test_a_big_endian_archive(saved):
    def swap(name, content):
        if "/data/" in name:
            return np.frombuffer(content, "f8").byteswap().tobytes()
        return b"big" if name.endswith("/byteorder") else content

    module = nn.GRU(3, 4).double()
    assert_agrees(cuprnn.load(saved(rezipped(dumps(module.state_dict()), swap))), module)


def test_checksums_count_unless_they_were_left_out(saved):
    module = nn.GRU(3, 4).double()
    data = dumps(module.state_dict())
    with pytest.raises(FileError, match="CRC"):
        cuprnn.load(saved(data.replace(module.bias_hh_l0.detach().numpy().tobytes()[:8], bytes(8))))
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(module.state_dict())
    finally:
        torch.serialization.set_crc32_options(True)
    assert_agrees(cuprnn.load(path), module)


@pytest.mark.parametrize("writer", ["zip", "legacy"])
def test_only_the_chosen_part_of_a_storage_is_read(saved, writer):
    flat = torch.ones(6 << 20)
    path = saved(
        {"all": flat, "weight_ih": flat[:36].view(12, 3), "weight_hh": flat[-48:].view(12, 4)}, writer
    )
    cuprnn.inspect(path)  # imports the reader
    tracemalloc.start()
    try:
        assert cuprnn.load(path).flat.sum() == 84
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("writer", ["zip", "legacy", "pickle"])
def test_mutations(writer, survives_mutation):
    torch.manual_seed(0)
    survives_mutation(dumps({"model": nn.GRU(2, 2), "mean": np.ones(2)}, writer), count=100)


@pytest.mark.parametrize("member", ["/data.pkl", ".py"])
def test_mutations_behind_the_checksums(member, survives_mutation):
    torch.manual_seed(0)
    data = scripted(Single().eval(), "frozen") if member == ".py" else dumps(nn.GRU(2, 2).state_dict())
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        target = next(name for name in archive.namelist() if name.endswith(member))
        content = archive.read(target)

    def wrap(new):
        return rezipped(data, lambda name, old: new if name == target else old)

    survives_mutation(content, count=100, wrap=wrap)
