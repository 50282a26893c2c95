"""The dl4j, cudnn.torch, torch-rnn, flux and tmva layouts."""

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import from_arrays, to_arrays
from cuprnn.convert._layouts import LAYOUTS
from tests.convert import equations
from tests.convert.equations import assert_computes, chained, draw
from tests.support import CELLS


def dl4j_stack(table):
    def layer(index, x):
        forward = equations.dl4j(table, x, f"{index}_{{}}" if "0_W" in table else f"{index}_f{{}}")
        if "0_W" in table:
            return forward
        return np.concatenate([forward, equations.dl4j(table, x[::-1], f"{index}_b{{}}")[::-1]], -1)

    return chained(layer, [0, 1])


FUNCTIONS = {
    "dl4j": dl4j_stack,
    "cudnn.torch": lambda module: chained(equations.cudnn_torch, [module]),
    "torch-rnn": lambda layers: chained(equations.torch_rnn, layers),
    "flux": lambda layers: chained(equations.flux, layers),
    "tmva": lambda layers: chained(equations.tmva, layers),
}
EXPRESSIBLE = [
    *((layout, "lstm", {"bias": bias}) for layout in FUNCTIONS for bias in ("both", "recurrent", "none")),
    *((layout, "rnn_tanh", {}) for layout in FUNCTIONS),
    *(("cudnn.torch", cell, {"bidirectional": True}) for cell in CELLS),
    *((layout, "gru", {"bias": "input"}) for layout in ("flux", "tmva")),
    *((layout, "gru", {"reset_after": False}) for layout in ("flux", "tmva")),
    ("flux", "lstm", {"learned_state": True}),
    ("flux", "gru", {"learned_state": True, "reset_after": False, "bias": "none"}),
    ("dl4j", "lstm", {"peephole": True}),
    ("dl4j", "lstm", {"peephole": True, "bidirectional": True}),
    ("dl4j", "rnn_tanh", {"layer_norm": True, "layer_norm_eps": 1e-24}),
]


@pytest.mark.parametrize("input_size", [3, 5])  # with I = H, a mix-up of matrices raises no error
@pytest.mark.parametrize(("layout", "cell", "spec"), EXPRESSIBLE, ids=str)
def test_arrays_compute_the_same_by_the_frameworks_equations_and_come_back(
    layout, cell, spec, input_size, random_weights, assert_same_function
):
    w = random_weights(cell, input_size, 5, num_layers=2, **spec)
    arrays = to_arrays(w, layout)
    assert_computes(w, FUNCTIONS[layout](arrays))
    told = {"cell": cell} if layout == "torch-rnn" or cell == "rnn_tanh" else {}
    assert_same_function(from_arrays(layout, arrays, **told), w)


@pytest.mark.parametrize(
    ("layout", "cell", "unseen"),
    [
        ("dl4j", "lstm", {"activation": "softsign", "gate_activation": "hard_sigmoid_5"}),
        ("dl4j", "rnn_relu", {"merge": ("mul", "mean")}),
        ("flux", "rnn_tanh", {"activation": "sigmoid"}),
    ],
)
def test_what_arrays_do_not_show_is_given_by_name(layout, cell, unseen, random_weights, assert_same_function):
    w = random_weights(cell, num_layers=2, bidirectional="merge" in unseen, **unseen)
    assert_same_function(from_arrays(layout, to_arrays(w, layout), cell=cell, **unseen), w)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("layout", FUNCTIONS)
def test_a_round_trip_keeps_type_and_bits(layout, dtype, random_weights):
    w = random_weights(
        "lstm", num_layers=11, dtype=dtype, bias="both" if layout == "cudnn.torch" else "input"
    )
    back = from_arrays(layout, to_arrays(w, layout))
    assert (back.spec, back.dtype, back.flat.tobytes()) == (w.spec, w.dtype, w.flat.tobytes())
    assert not np.shares_memory(back.flat, w.flat)


@pytest.mark.parametrize(
    ("layout", "cell", "spec"),
    [
        *((layout, "lstm", {"proj_size": 2}) for layout in FUNCTIONS),
        *((layout, "lstm", {"reverse": True}) for layout in FUNCTIONS),
        *((layout, "lstm", {"cell_clip": 1.0}) for layout in FUNCTIONS),
        *((layout, "lstm", {"layer_norm": True}) for layout in FUNCTIONS),
        *((layout, "lstm", {"activation": "hard_sigmoid_6"}) for layout in FUNCTIONS),
        *((layout, "lstm", {"gate_activation": "hard_sigmoid_6"}) for layout in FUNCTIONS),
        *((layout, "lstm", {"bidirectional": True}) for layout in ("torch-rnn", "flux", "tmva")),
        *((layout, "gru", {"bias": "both"}) for layout in ("flux", "tmva")),
        *((layout, "gru", {}) for layout in ("dl4j", "torch-rnn")),
        *((layout, "rnn_relu", {}) for layout in ("tmva", "torch-rnn")),
        ("cudnn.torch", "gru", {"reset_after": False}),
        ("dl4j", "lstm", {"learned_state": True}),
        ("dl4j", "rnn_tanh", {"layer_norm": True, "layer_norm_eps": 0.001}),
    ],
    ids=str,
)
def test_what_a_layout_cannot_express_is_refused_by_name(layout, cell, spec, random_weights):
    field, value = [("cell", cell), *spec.items()][-1]
    with pytest.raises(cuprnn.Unsupported, match=f"cannot express.*{field}={value!r}"):
        to_arrays(random_weights(cell, **spec), layout)


def test_flux_versions_have_their_own_fields(random_weights):
    w = random_weights("gru", 3, 5, reset_after=False)
    (old,), (new,) = (to_arrays(w, "flux", version=version) for version in ("0.14", "0.16"))
    shapes = {"Wi": (15, 3), "Wh": (15, 5), "b": (15,), equations.CANDIDATE: (5, 5)}
    assert [(name, a.shape) for name, a in new.items()] == list(shapes.items())
    assert [(name, a.shape) for name, a in old.items()] == [
        *(shapes | {"Wh": (10, 5)}).items(),
        ("state0", (5, 1)),
    ]
    assert to_arrays(random_weights("lstm", bias=False), "flux")[0]["bias"] is False
    with pytest.raises(cuprnn.Unsupported, match=r"Flux 0\.16 cannot express learned_state"):
        to_arrays(random_weights("lstm", learned_state=True), "flux", version="0.16")


def test_cudnn_torch_takes_a_bare_weight_and_skips_the_input(random_weights, assert_same_function):
    w = random_weights("gru", 5, 5, num_layers=2, skip_input=True)
    module = to_arrays(w, "cudnn.torch")
    assert module["inputMode"] == "CUDNN_SKIP_INPUT"
    assert_same_function(from_arrays("cudnn.torch", module), w)
    assert_same_function(from_arrays("cudnn.torch", module["weight"], **vars(w.spec)), w)


@pytest.mark.parametrize(
    ("layout", "arrays", "error", "message"),
    [
        ("dl4j", np.zeros(3), TypeError, "mapping"),
        ("dl4j", {}, ValueError, "W, RW and b"),
        ("dl4j", draw(W=(3, 20), RW=(20, 5), b=20), ValueError, r"RW must be \(H, 4H\)"),
        ("dl4j", draw(W=(3, 20), RW=(5, 20), bias=20), ValueError, "bias"),
        ("torch-rnn", [], TypeError, "empty"),
        ("torch-rnn", draw(weight=(8, 5), bias=5), ValueError, "cell='rnn_tanh'"),
        ("torch-rnn", draw(weight=(8, 20)), ValueError, "bias is missing"),
        ("flux", draw(Wi=(3, 20), Wh=(5, 20), b=20), ValueError, "transposed"),
        ("flux", draw(Wi=(20, 3), Wh=(20, 5), b=(4, 5)), ValueError, "vector"),
        (
            "tmva",
            draw(InputWeights=5, StateWeights=(5, 5), Biases=5),
            ValueError,
            "InputWeights must be a matrix",
        ),
        ("cudnn.torch", draw(weight=9) | {"mode": "LSTM"}, ValueError, "CUDNN_LSTM"),
    ],
)
def test_wrong_arrays_get_a_clear_error(layout, arrays, error, message):
    with pytest.raises(error, match=message):
        from_arrays(layout, arrays)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_names_an_argument_that_is_no_field(layout, random_weights):
    with pytest.raises(TypeError, match="'batch_first' is not a field of Spec"):
        from_arrays(layout, to_arrays(random_weights("lstm"), layout), batch_first=True)


def test_layers_of_different_kinds_are_not_one_stack(random_weights):
    early, late = (
        to_arrays(random_weights("gru", 5, bias="input", reset_after=r), "tmva") for r in (False, True)
    )
    with pytest.raises(ValueError, match="differ in reset_after"):
        from_arrays("tmva", early + late)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", FUNCTIONS)
def test_arrays_on_the_gpu_give_weights_there(layout, random_weights):
    import cupy

    def moved(value):
        if isinstance(value, list):
            return list(map(moved, value))
        return {name: cupy.asarray(a) if isinstance(a, np.ndarray) else a for name, a in value.items()}

    w = random_weights("lstm", num_layers=2, peephole=layout == "dl4j")
    on_gpu = from_arrays(layout, moved(to_arrays(w.to("cuda"), layout)))
    assert on_gpu.device.startswith("cuda")
    np.testing.assert_array_equal(on_gpu.flat.get(), from_arrays(layout, to_arrays(w, layout)).flat)
