"""Given values, several outputs, states with axes, nested parameters, no input and checkpoints."""

import copy
import io

import numpy as np
import pytest

import cuprnn
from tests import support
from tests.cells.tensors import TENSOR_CELLS, MultiHeadAttention, RandomTensors
from tests.cells.zoo import Written
from tests.core.tensor_cells import Attention, FastWeights
from tests.core.test_tensors import OPTIONS, RAGGED, case_of
from tests.frameworks.tensor_cases import BACKENDS, CASES, Counter, each_checkpoint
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
    saved_and_loaded,
    torch,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference back end")
rnn, func, prune = torch.nn.utils.rnn, torch.func, pytest.importorskip("torch.nn.utils.prune")


def stepwise(played):
    """Forward mode makes a call run in plain operations."""
    with torch.autograd.forward_ad.dual_level():
        return played(*played.inputs)


def by_the_operator(played):
    return func.vjp(played, *played.inputs)[0]


@pytest.mark.parametrize(("cell", "which", "device"), CASES)
def test_options(cell, which, device):
    case = case_of(cell, precision=precision_on(device), **OPTIONS[which])
    played = Played(case, device, BACKENDS[device])
    for _ in range(2):  # the second time behind the guard
        assert_as_the_reference(played.named(played(*played.inputs)), case)
    assert_as_the_reference(played.named(played(*played.inputs), again=True), case)
    assert_as_the_reference(played.named(by_the_operator(played)), case)
    assert_as_the_reference(played.named(stepwise(played)), case)


@pytest.mark.slow
def test_the_compiled_cpu():
    case = case_of("attention", precision="float32", **RAGGED)
    played = Played(case, "cpu", "cpu")
    assert_as_the_reference(played.named(played(*played.inputs)), case)
    assert_as_the_reference(played.named(by_the_operator(played)), case)


@pytest.mark.slow
@on_devices
@pytest.mark.parametrize(("cell", "precision"), [("attention", "bfloat16"), ("fast_weights", "float16")])
def test_half_types(cell, precision, device):
    case = case_of(cell, precision=precision, num_layers=2, hidden_size=16, **RAGGED)
    played = Played(case, device, BACKENDS[device])
    assert_as_the_reference(played.named(played(*played.inputs)), case)
    assert_as_the_reference(played.named(by_the_operator(played)), case)


@on_devices
@each_checkpoint
def test_checkpoints(cell, settings, device):
    case = case_of(cell, precision=precision_on(device), steps=10, num_layers=2, dropout=0.2, **settings)
    played = Played(case, device, BACKENDS[device])
    for run in (lambda: played(*played.inputs), lambda: by_the_operator(played), lambda: stepwise(played)):
        assert_as_the_reference(played.named(run()), case.but(checkpoint=None))
    with torch.no_grad():
        found = played.module.eval()(played.inputs[0], **played.options)
        played.module.checkpoint = None
        assert_all_equal(found, played.module(played.inputs[0], **played.options))


@pytest.mark.gpu
def test_checkpoints_on_two_streams(shares_gpu):
    test_checkpoints("lstm", {"checkpoint": 3}, "cuda")


def test_checkpoints_keep_less_for_backward():
    module, x = ours.LSTM(2, 32, output="last"), torch.randn(400, 3, 2)

    def kept(checkpoint):
        module.checkpoint, sizes = checkpoint, []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.nbytes), lambda _: None):
            module(x)
        return sum(sizes)

    assert 8 * kept(True) < kept(None) and 4 * kept(True) < kept(1)
    with pytest.raises(ValueError, match="checkpoint"):
        kept(0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TENSOR_CELLS, *range(4)])
def test_every_operation_step_by_step(name, monkeypatch):
    monkeypatch.setattr("cuprnn._compiler.matrices.MOST_PIECES", 0)
    cell = TENSOR_CELLS.get(name) or RandomTensors(name)
    step = cuprnn.Spec(cell, 5, 8)._steps[5]
    output = (*step.states, *dict(step.taps))
    case = support.random_case(cell, steps=3, size=3, input_size=5, hidden_size=8, output=output, mask=True)
    played = Played(case, "cpu", "reference")
    assert_as_the_reference(played.named(stepwise(played)), case)


def decoder(device="cpu", **options):
    """A module, x, and its given values."""
    like = {"device": device, "dtype": getattr(torch, precision_on(device))}
    module = ours.Recurrent(
        Attention(), 3, 4, **{"output": ("weights", "h"), "backend": BACKENDS[device]} | options, **like
    )
    shapes = {"memory": (2, 5, 3), "bias": (5,), "sharpness": (2,)}
    given = {name: torch.randn(shape, **like, requires_grad=True) for name, shape in shapes.items()}
    return module, torch.randn(3, 2, 3, **like, requires_grad=True), given


def with_gradients(results, module, *sources):
    return [*leaves(results), *torch.autograd.grad(loss_of(results), [*sources, *module.parameters()])]


@pytest.mark.slow
def test_second_derivatives_and_forward_mode_of_given_values():
    module, x, given = decoder(bidirectional=True)

    def run(*values):
        return tuple(leaves(module(x.detach(), given=dict(zip(given, values, strict=True)), lengths=[3, 2])))

    checks = {"fast_mode": True}
    assert torch.autograd.gradcheck(run, [*given.values()], check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(run, [*given.values()], **checks)


@on_devices
def test_packed_and_unbatched_input(device):
    module, x, given = decoder(device, bidirectional=True)
    sources, precision = [x, *given.values()], precision_on(device)
    expected = with_gradients(module(x, lengths=[2, 3], given=given), module, *sources)
    for _ in range(2):
        ys, state = module(rnn.pack_padded_sequence(x, [2, 3], enforce_sorted=False), given=given)
        found = [rnn.pad_packed_sequence(y)[0] for y in ys], state
        assert_all_close(with_gradients(found, module, *sources), expected, precision)
    ys, state = module(x[:, 1], given=given | {name: given[name][1] for name in ("memory", "sharpness")})
    assert_all_close([*ys, *state], [each[:, 1] for each in expected[:4]], precision)


def test_a_state_with_axes_is_carried_on_shared_and_checked():
    module, x = (
        ours.Recurrent(FastWeights(), 3, 4, 2, output=("A",), backend="reference"),
        torch.randn(4, 2, 3),
    )
    (whole,), last = module(x)
    assert whole.shape == (4, 2, 2, 3, 4) and last.A.shape == (2, 2, 2, 3, 4)
    assert_all_close(module(x[2:], module(x[:2])[1]), [whole[2:], last], "float32")
    alone = module(x[:, 0], [part[:, 0] for part in last])
    assert_all_close(
        alone, [each[:, 0] for each in leaves(module(x, [part[:, :1] for part in last]))], "float32"
    )
    with pytest.raises(RuntimeError, match=r"size \(2, 2, 2, 3, 4\), got \[2, 2, 3, 2, 4\]"):
        module(x, (None, last.A.transpose(2, 3)))


@pytest.mark.parametrize("shape", [(3, 2, 1), (3, 1)])
def test_a_state_without_axes(shape):
    module, x = ours.Recurrent(Counter(), 1, 4, backend="reference"), torch.ones(shape)
    y, state = module(x, module(x)[1])
    assert state.count.shape == (1, *shape[1:-1]) and (state.count == 6).all() and (y[-1] == 5).all()


def test_numbers_new_sizes_and_a_part_of_the_gradients_behind_the_guard():
    module, x, given = decoder()
    w = module.to_weights()
    for length, sharpness in [(5, 0.5), (7, 2), (5, 1.5), (7, np.float32(0.25))]:
        values = {"sharpness": sharpness, "bias": torch.randn(length, 2).double()[:, 0]}
        values["memory"] = torch.randn(2, length, 3, dtype=torch.float64, requires_grad=True)
        ys, _ = module(x, given=values)
        arrays = {
            name: each.numpy(force=True) if name != "sharpness" else each for name, each in values.items()
        }
        expected, _, tape = cuprnn.forward(
            w, x.numpy(force=True), given=arrays, output=module.output, backend="reference"
        )
        dmemory = cuprnn.backward(tape, (expected[0], None))[3]["memory"]
        found = [*ys, *torch.autograd.grad(ys[0], values["memory"], ys[0])]
        assert_all_close(found, [*map(torch.from_numpy, (*expected, dmemory))], "float64")
    ys, _ = module(x, given=given)
    with torch.no_grad():
        given["memory"] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ys[1].sum().backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda given: None, ValueError, "needs the given value 'memory'"),
        (lambda given: given | {"other": 1}, ValueError, "given has 'other'"),
        (lambda given: list(given.values()), TypeError, "must be a dict"),
        (lambda given: given | {"bias": given["bias"][:4]}, ValueError, "has .* = 4, but"),
        (lambda given: given | {"memory": given["memory"][:1]}, RuntimeError, "leave out the axis"),
        (
            lambda given: given | {"bias": given["bias"].float()},
            TypeError,
            r"given\['bias'\] must be torch.float64",
        ),
        (lambda given: given | {"bias": np.zeros(5)}, TypeError, "must be a tensor"),
    ],
)
def test_bad_given_values_after_a_good_call(change, error, message):
    module, x, given = decoder()
    module(x, given=given)
    with pytest.raises(error, match=message):
        module(x, given=change(given))
    with pytest.raises(error, match=message):
        func.vmap(lambda x: module(x, given=change(given)))(x[None])


def test_bad_outputs():
    with pytest.raises(ValueError, match="output names 'd'"):
        ours.LSTM(3, 4, output=("h", "d"))
    module = ours.LSTM(3, 4)
    module.output = "c"
    with pytest.raises(ValueError, match=r"Write \('c',\)"):
        module(torch.ones(2, 3))
    with pytest.raises(ValueError, match="takes none"):
        ours.LSTM(3, 4)(torch.ones(2, 3), given={"a": 1})


@on_devices
def test_autocast(device):
    module, x, given = decoder(device)
    module, sources = (
        module.float(),
        [each.detach().float().requires_grad_() for each in (x, *given.values())],
    )
    x, given = sources[0], dict(zip(given, sources[1:], strict=True))
    expected = with_gradients(module(x, given=given), module, *sources)
    with torch.autocast(device, torch.bfloat16):
        results = module(x, given=given)
    assert {y.dtype for y in results[0]} == {torch.bfloat16}
    assert_all_close(with_gradients(results, module, *sources), expected, "bfloat16")


class Counted(cuprnn.Cell):
    """Whether the step's number is the given one."""

    states = ("h", "count")

    def parameters(self, inputs, hidden):
        return {"gain": ()}

    def given(self, inputs, hidden):
        return {"end": ()}

    def step(self, w, x, h, count, *, end):
        return w["gain"] * (count == end[:, None]), count + 1


@on_devices
@pytest.mark.parametrize("way", ["eager", "vjp", pytest.param("export", marks=pytest.mark.slow)])
def test_autocast_rounds_no_index(way, device):
    def delayed(w, x, h, word):
        return w["E"][word[:, 0].astype(int)], x

    looks_up = ours.Recurrent(Written(delayed, {"E": "302,1"}, {"h": "1", "word": "1"}), 1, 1, device=device)
    counts, x = ours.Recurrent(Counted(), 1, 1, device=device), torch.full((2, 1, 1), 301.0, device=device)

    class Model(torch.nn.ModuleList):
        def forward(self, x):
            # Autocast makes this input bfloat16.
            half = torch.nn.functional.linear(x, x[0])
            return self[0](x)[0][1], self[1](half, (None, x[:1] - 1), given={"end": x[0, 0]})[0]

    model = Model([looks_up, counts])
    model = torch.export.export(model, (x,)).module() if way == "export" else model
    with torch.autocast(device, torch.bfloat16):
        row, flags = func.vjp(model, x)[0] if way == "vjp" else model(x)
    assert row.item() == looks_up.E_l0[301].item()
    assert flags.flatten().tolist() == [0, counts.gain_l0.item()]


@pytest.mark.slow
@pytest.mark.parametrize("mapped", ["x", "bias", "x memory sharpness", "K_l0", "K_l0 bias"])
def test_vmap_is_like_a_loop(mapped):
    module, x, given = decoder()
    shared = {name: each.detach() for name, each in ({"x": x, "K_l0": module.K_l0} | given).items()}
    own = {name: torch.stack([shared[name], shared[name].cos()]) for name in mapped.split()}

    def loss(values):
        values = shared | values
        options = {"given": {name: values[name] for name in given}}
        results = func.functional_call(module, {"K_l0": values["K_l0"]}, values["x"], options)
        return loss_of(results), leaves(results)

    def gradients(wanted):
        def run(values):
            found, results = func.grad(lambda some: loss(values | some), has_aux=True)(
                {name: (shared | values)[name] for name in wanted}
            )
            return [*results, *found.values()]

        return run

    for run in (
        lambda values: loss(values)[1],
        gradients(["x", *given]),
        gradients(["K_l0"]),
        gradients(shared),
    ):
        each = [run({name: values[index] for name, values in own.items()}) for index in range(2)]
        expected = [*map(torch.stack, zip(*each, strict=True))]
        assert_all_close(func.vmap(run)(own), expected, "float64")
    together = func.grad(lambda own: func.vmap(loss)(own)[0].sum())(own)
    assert_all_close([*together.values()], func.vmap(gradients(own))(own)[-len(own) :], "float64")


@pytest.mark.slow
@on_devices
def test_one_compiled_graph_serves_every_named_size(device):
    torch.compiler.reset()
    module, graphs = decoder(device, bidirectional=True, batch_first=True)[0], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if device == "cuda" else "aot_eager")(graph, inputs)

    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    counts = []
    for size, steps, length in [(5, 6, 7), (9, 2, 11)]:
        shapes = (size, steps, 3), (size, length, 3), (length,)
        x, memory, bias = sources = [
            module.K_l0.new_empty(each).normal_().requires_grad_() for each in shapes
        ]
        given = {"memory": memory, "bias": bias, "sharpness": 0.5}
        found, expected = (
            with_gradients(run(x, given=given), module, *sources) for run in (compiled, module)
        )
        assert_all_close(found, expected, precision_on(device))
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["generator", "nested"])
def test_a_compiled_graph(cell):
    torch.compiler.reset()
    settings = {"precision": "float64", "num_layers": 2, "checkpoint": 2}
    if cell == "nested":
        case = support.random_case(MultiHeadAttention(), hidden_size=4, steps=3, **settings)
    else:
        case = case_of(cell, **settings)
    played = Played(case, "cpu", "reference")
    run = torch.compile(played, fullgraph=True, backend="aot_eager")
    assert_as_the_reference(played.named(run(*played.inputs)), case)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_at_other_sizes(strict):
    (module, x, given), file, dim = decoder(), io.BytesIO(), torch.export.Dim

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = module

        def forward(self, x, memory):
            return tuple(
                leaves(self.decoder(x, given={"memory": memory, "bias": memory[0, :, 0], "sharpness": 2}))
            )

    sizes = {0: dim("T"), 1: dim("B")}, {0: dim("B"), 1: dim("S")}
    program = torch.export.export(Model(), (x, given["memory"]), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    sources = [torch.randn(each, dtype=x.dtype, requires_grad=True) for each in ((6, 4, 3), (4, 9, 3))]
    found, expected = (
        [*run(*sources), *torch.autograd.grad(loss_of(run(*sources)), [*sources, run.decoder.K_l0])]
        for run in (loaded, Model())
    )
    assert_all_close(found, expected, "float64")


def test_the_meta_device_gives_shapes():
    module, x, given = decoder()
    found = module.to("meta")(x.to("meta"), given={name: each.to("meta") for name, each in given.items()})
    assert [each.shape for each in found[0]] == [(3, 2, 5), (3, 2, 4)]


def nested():
    module = ours.Recurrent(MultiHeadAttention(), 3, 4, 2, bidirectional=True, backend="reference")
    return module, (torch.randn(3, 2, 3),), {"given": {"memory": torch.randn(2, 5, 3), "share": 1.0}}


def test_nested_parameters_have_the_names_of_the_weights():
    module, arguments, options = nested()
    w, expected = module.to_weights(), module(*arguments, **options)
    assert module.state_dict().keys() == set(w) and "core.weight_ih_l1_reverse" in w
    assert module.core.weight_hh_l0.equal(torch.from_numpy(w["core.weight_hh_l0"]))
    assert {id(each) for each in leaves(module.all_weights)} == set(map(id, module.parameters()))
    loaded = nested()[0]
    assert_all_equal(func.functional_call(loaded, module.state_dict(), arguments, options), expected)
    loaded.load_state_dict(module.state_dict())
    for twin in (
        loaded,
        copy.deepcopy(module),
        saved_and_loaded(module),
        ours.Recurrent.from_weights(w, backend="reference"),
    ):
        assert_all_equal(twin(*arguments, **options), expected)
    assert np.array_equal(cuprnn.convert.from_torch(module).flat, w.flat)


@pytest.mark.parametrize(
    "compute", [lambda *at: prune.l1_unstructured(*at, 0.5), torch.nn.utils.parametrizations.weight_norm]
)
def test_a_nested_parameter_that_is_computed_stays_up_to_date(compute):
    module, arguments, options = nested()
    compute(module.core, "weight_hh_l0")
    for _ in range(2):
        module(*arguments, **options)[0].sum().backward()
        torch.optim.SGD(module.parameters(), 0.5).step()
    twins = [
        ours.Recurrent.from_weights(w, backend="reference")
        for w in (module.to_weights(), cuprnn.convert.from_torch(module))
    ]
    for twin in twins:
        assert_all_equal(module(*arguments, **options), twin(*arguments, **options))


class Readout(cuprnn.Cell):
    """Only a tap reads its inner parameter."""

    def __init__(self, group="head"):
        self.group = group

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs), "b": (hidden,), self.group: {"O": (2, hidden)}}

    def step(self, w, x, h):
        h = np.tanh(x @ w["W"].T + w["b"] + h)
        cuprnn.cells.tap("scores", h @ w[self.group]["O"].T)
        return h


@pytest.mark.parametrize("inputs", [3, 0])
def test_a_parameter_of_a_tap_has_a_gradient_only_if_that_is_an_output(inputs):
    module, x = ours.Recurrent(Readout(), inputs, 4, backend="reference"), torch.randn(3, 2, inputs)
    module(x)[0].sum().backward()
    assert module.head.O_l0.grad is None and module.W_l0.grad.shape == (4, inputs)
    module.output = ("h", "scores")
    h, scores = module(x)[0]
    scores.sum().backward()
    assert_all_close(module.head.O_l0.grad, h.sum((0, 1)).expand(2, 4), "float32")


def test_a_group_cannot_take_the_name_of_an_attribute():
    with pytest.raises(ValueError, match="Rename it"):
        ours.Recurrent(Readout("output"), 3, 4)


def test_onnx_refuses_several_outputs(tmp_path):
    pytest.importorskip("onnx")
    module = ours.LSTM(3, 4, output=("h", "c"))
    with pytest.raises(cuprnn.Unsupported, match="output="):
        torch.onnx.export(module, (torch.ones(2, 1, 3),), tmp_path / "m.onnx", dynamo=False)
    with pytest.raises(cuprnn.Unsupported, match="output="):
        cuprnn.save(module.to_weights(), tmp_path / "m.onnx")
