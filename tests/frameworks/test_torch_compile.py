"""The registered operators, under `torch.compile`, `torch.export`, `torch.jit.trace` and on `meta`."""

import io
import warnings

import numpy as np
import pytest

from cuprnn import Error, cells
from tests import support
from tests.frameworks.torch_support import (
    Played,
    assert_all_close,
    assert_all_equal,
    assert_as_the_reference,
    leaves,
    loss_of,
    on_devices,
    ours,
    precision_on,
    torch,
    with_gradients,
)
from tests.frameworks.variants import BEYOND_BUILT_IN, VARIANTS

rnn = torch.nn.utils.rnn
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, device, graphs=None, **options):
    """Inductor needs a C++ compiler on the CPU. `graphs` receives each that Dynamo makes."""

    def backend(graph, inputs):
        if graphs is not None:
            graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if device == "cuda" else "aot_eager")(graph, inputs)

    return torch.compile(function, backend=backend, **options)


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes the calls of cuprnn's operators."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "cuprnn":
            self.seen.append((operator, arguments))
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize(
    ("options", "device"),
    [({"lengths": [2, 4], "seed": 1}, "cpu"), pytest.param({}, "cuda", marks=pytest.mark.gpu)],
    ids=["ragged-cpu", "cuda"],
)
@pytest.mark.slow
def test_the_operators_pass_opcheck(options, device):
    module = ours.LSTM(3, 8, 2, dropout=0.2 if options else 0, device=device)
    with Calls() as calls:
        loss_of(module(torch.randn(4, 2, 3, device=device), **options)).backward()
    (forward, given), (backward, later) = calls.seen
    leaf = torch.utils._pytree.tree_map_only
    given = leaf(
        torch.Tensor, lambda each: each.detach().clone().requires_grad_(each.is_floating_point()), given
    )
    later = leaf(torch.Tensor, lambda each: each.detach().clone(), later)
    mapped = torch.vmap(lambda x: forward(*given[:3], x, *given[4:])[0])(torch.stack([-given[3], given[3]]))
    assert_all_close(mapped[1], forward(*given)[0], "float32")
    assert set(torch.library.opcheck(forward, given).values()) == {"SUCCESS"}
    assert set(torch.library.opcheck(backward, later).values()) == {"SUCCESS"}


@on_devices
@pytest.mark.parametrize("name", ["deep", "own", "apart", "ensemble"])
@pytest.mark.slow
def test_a_whole_graph_follows_the_reference(name, device):
    case = support.random_case(precision=precision_on(device), **(VARIANTS | BEYOND_BUILT_IN)[name])
    played = Played(case, device)
    module = compiled(played.module, device, fullgraph=True)
    x, *state = played.inputs
    results = leaves(module(x, state if len(state) > 1 else state[0], **played.options))
    assert_as_the_reference(played.named(results), case)


@on_devices
def test_one_graph_serves_every_size_and_all_lengths(device):
    module, graphs = ours.Recurrent("lstm", 3, 8, 2, dropout=0.25, batch_first=True, device=device), []
    run = compiled(module, device, graphs, fullgraph=True, dynamic=True)
    counts = []
    for size, steps in [(4, 5), (2, 9), (7, 3)]:
        x = torch.randn(size, steps, 3, device=device)
        options = {"lengths": torch.randint(steps + 1, (size,)), "seed": torch.tensor(steps, device=device)}
        found, expected = (with_gradients(module, each(x, **options)) for each in (run, module))
        assert_all_close(found, expected, "float32")
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


@on_devices
@pytest.mark.skipif(torch.__version__ < "2.7", reason="this Dynamo cannot make a PackedSequence")
def test_packed_input_autocast_and_new_masks_in_one_graph(device):
    module, x = ours.Recurrent("lstm", 3, 8, zoneout=0.3, device=device), torch.randn(5, 3, 3, device=device)
    run, packed = (
        compiled(module, device, fullgraph=True),
        rnn.pack_padded_sequence(x, [2, 5, 3], False, False),
    )
    with torch.autocast(device, torch.bfloat16):
        found, expected = (each(packed, seed=1) for each in (run, module))
        assert not torch.equal(run(x)[0], run(x)[0])
    assert [each.dtype for each in leaves(found)] == [each.dtype for each in leaves(expected)]
    assert_all_close(with_gradients(module, found), with_gradients(module, expected), "bfloat16")


@on_devices
@pytest.mark.parametrize("allowed", [False, True])
def test_a_subclass_is_in_the_graph_if_dynamo_may_take_rnns(allowed, device):
    model = torch.nn.ModuleList(
        [torch.nn.Linear(3, 8), ours.LSTM(8, 16), ours.GRUCell(16, 2, bias="input")]
    ).to(device)

    def predict(x):
        y, (h, _) = model[1](model[0](x).tanh())
        model[1].flatten_parameters()
        return model[2]((y + h)[-1]).sigmoid()

    x, graphs = torch.randn(4, 2, 3, device=device), []
    has_switch = hasattr(torch._dynamo.config, "allow_rnn")
    if not (allowed or has_switch):
        pytest.skip("this Dynamo always takes them")
    with torch._dynamo.config.patch({"allow_rnn": allowed} if has_switch else {}):
        found = compiled(predict, device, graphs, fullgraph=allowed)(x)
    assert_all_close(with_gradients(model, found), with_gradients(model, predict(x)), "float32")
    assert any('"lstm"' in graph.code for graph in graphs) == allowed


@on_devices
@pytest.mark.skipif(getattr(torch._dynamo.config, "allow_rnn", True), reason="this Dynamo takes every RNN")
def test_the_compiler_keeps_out_of_an_eager_forward_and_backward(device):
    module, x = ours.GRU(3, 8, device=device), torch.randn(4, 2, 3, device=device, requires_grad=True)

    def step(x):
        return torch.autograd.grad(module(x)[0], x, torch.ones(4, 2, 8, device=device))

    graphs = []
    with torch.autograd.set_multithreading_enabled(False):  # or the compiler would not watch backward
        assert_all_equal(compiled(step, device, graphs)(x), step(x))
    assert not [
        graph
        for graph in graphs
        if "cuprnn" in graph.print_readable(print_output=False).replace(__file__, "")
    ]


@pytest.mark.slow
def test_transforms_inside_a_graph():
    module, x = ours.Recurrent("gru", 3, 4), torch.randn(2, 2, 3)

    def derivatives(x):
        slopes = torch.vmap(torch.func.grad(lambda x: module(x)[0].square().sum()))(x)
        return slopes, torch.func.jvp(lambda x: module(x)[0], (x,), (x,))[1]

    with torch.no_grad():
        assert_all_close(compiled(derivatives, "cpu", fullgraph=True)(x), derivatives(x), "float32")


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [None, "cpu", "cuda"])
def test_reduce_overhead_follows_new_values(lengths):
    module = ours.Recurrent("lstm", 16, 64, 2, dropout=0.25, device="cuda")
    run = torch.compile(module, mode="reduce-overhead", fullgraph=True)
    skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for index in range(5):
        x, options = torch.randn(9, 4, 16, device="cuda"), {"seed": torch.tensor(index, device="cuda")}
        if lengths:
            options["lengths"] = torch.randint(10, (4,), device=lengths)
        torch.compiler.cudagraph_mark_step_begin()
        found = [each.detach().clone() for each in with_gradients(module, run(x, **options))]
        assert_all_close(found, with_gradients(module, module(x, **options)), "float32")
    assert lengths == "cpu" or torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skipped


@on_devices
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_stored_and_runs_at_other_sizes(strict, device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.lstm = ours.Recurrent(cells.SLSTM(), 3, 8), ours.LSTM(8, 4, bidirectional=True)

        def forward(self, x):
            return self.lstm(self.own(x)[0])

    model, file = Model().to(device), io.BytesIO()
    sizes = {"x": {0: torch.export.Dim("T"), 1: torch.export.Dim("B")}}
    example, x = torch.randn(4, 2, 3, device=device), torch.randn(7, 5, 3, device=device)
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=sizes, strict=strict), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    found, expected = (
        [*leaves(results), *torch.autograd.grad(loss_of(results), [each.own.R_l0, each.lstm.bias_hh_l0])]
        for each in (loaded, model)
        for results in [each(x)]
    )
    assert_all_close(found, expected, "float32")
    with torch.autocast(device, torch.bfloat16):
        assert_all_close(loaded(x), model(x), "bfloat16")
        assert loaded(x)[0].dtype == torch.bfloat16


@on_devices
def test_a_trace_is_stored_and_runs_at_other_sizes(device):
    warnings.simplefilter("error", pytest.importorskip("torch.jit").TracerWarning)
    module, file = ours.LSTM(3, 8, 2, batch_first=True, device=device), io.BytesIO()
    torch.jit.save(torch.jit.trace(module, torch.randn(4, 2, 3, device=device)), file)
    loaded, x = torch.jit.load(io.BytesIO(file.getvalue())), torch.randn(7, 5, 3, device=device)
    assert_all_close(with_gradients(loaded, loaded(x)), with_gradients(module, module(x)), "float32")
    with pytest.raises(RuntimeError, match="x must have shape"):
        loaded(x[..., :2])


def test_the_meta_device_gives_shapes():
    module = ours.LSTM(3, 8, 2, bidirectional=True, proj_size=4, dropout=0.1, device="meta")
    y, (h, c) = module(torch.empty(5, 2, 3, device="meta"), lengths=[5, 1])
    assert (y.shape, h.shape, c.shape) == ((5, 2, 8), (4, 2, 4), (4, 2, 8)) and y.is_meta
    y.sum().backward()
    assert module.weight_hr_l1.grad.shape == (4, 8)


class Leaky(cells.Cell):
    tau = 3.0

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs)}

    def step(self, w, x, h):
        return h + (x @ w["W"].T - h) / self.tau


def test_a_graph_notices_a_changed_attribute_of_its_cell():
    cell, x = Leaky(), torch.ones(3, 2, 3)
    module = torch.compile(ours.Recurrent(cell, 3, 4), backend="eager")
    first, cell.tau = module(x)[0], 5.0
    with pytest.raises(Error, match=r"self\.tau, which has changed"):
        module(x)
    ours.Recurrent(cell, 3, 4)  # as in a sweep: the change was meant for this one
    assert torch.equal(module(x)[0], first)


GAIN = 2.0


class Scaled(cells.Cell):
    def __init__(self):
        self.rates = np.full(4, 0.5)

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs)}

    def step(self, w, x, h):
        return h * self.rates + GAIN * x @ w["W"].T


def test_a_graph_notices_a_changed_global_or_array(monkeypatch):
    cell, x = Scaled(), torch.ones(3, 2, 3)
    module, other = (torch.compile(ours.Recurrent(each, 3, 4), backend="eager") for each in (cell, Scaled()))
    first, others = module(x)[0], other(x)[0]
    cell.rates[1] = 0.25
    with pytest.raises(Error, match=r"self\.rates, which has changed"):
        module(x)
    assert torch.equal(other(x)[0], others)
    cell.rates[1] = 0.5
    assert torch.equal(module(x)[0], first)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    with pytest.raises(Error, match="GAIN, which has changed"):
        module(x)


def test_modules_with_equal_cells_share_a_graph():
    graphs = []
    run = compiled(lambda module: module(torch.ones(3, 2, 3))[0], "cpu", graphs, fullgraph=True)
    with torch.no_grad():
        for _ in range(2):
            run(ours.Recurrent(Leaky(), 3, 4))
    assert len(graphs) == 1
