import json

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors
from tests.convert import equations
from tests.convert.equations import assert_computes, chained, draw

pytest_plugins = ["tests.convert.model_file"]

GATES = {
    "LSTM": ("Input", "Forget", "Candidate", "Output"),
    "GRU": ("Reset", "Update", "Candidate"),
    "RNN": ("",),
}


def layer_of(kind, inputs=3, size=4, **attributes):
    """The matrices under their tags, which are filled in order whatever they say."""
    widths = iter([inputs] * len(GATES[kind]) + [size] * len(GATES[kind]))
    shapes = {}
    for gate in GATES[kind]:
        first = {"": "Input", "Output": "Ouput"}.get(gate, gate)
        shapes |= {f"{tag}Weights": (size, next(widths)) for tag in (first, f"{gate}State")}
        shapes[f"{gate}Biases"] = (size, 1)
    return (
        {"StateSize": size, "InputSize": inputs, "ReturnSequence": 1}
        | attributes
        | draw(0, "float32", **shapes)
    )


def document(*layers, transformations=""):
    body = ""
    for kind, layer in layers:
        arrays = {tag: a for tag, a in layer.items() if isinstance(a, np.ndarray)}
        body += (
            f"<{kind}Layer " + " ".join(f'{key}="{layer[key]}"' for key in layer if key not in arrays) + ">\n"
        )
        for tag, a in arrays.items():
            values = "  ".join(f"{value:.9e}" for value in a.flat)
            body += f'<{tag} Rows="{a.shape[0]}" Columns="{a.shape[1]}">\n{values}\n</{tag}>\n'
        body += f"</{kind}Layer>\n"
    return (
        f'<?xml version="1.0"?>\n<MethodSetup Method="DL::test">'
        f"<Transformations>{transformations}</Transformations>"
        f'<Weights NetDepth="{len(layers)}">{body}</Weights></MethodSetup>'
    ).encode()


@pytest.mark.parametrize("inputs", [3, 4])
@pytest.mark.parametrize(
    ("kind", "attributes"),
    [("LSTM", {}), ("RNN", {}), ("GRU", {}), ("GRU", {"ResetGateAfter": 0}), ("GRU", {"ResetGateAfter": 1})],
)
def test_layers_compute_what_tmva_does(kind, attributes, inputs, as_file):
    layers = [layer_of(kind, inputs, **attributes), layer_of(kind, 4, **attributes)]
    w = cuprnn.load(as_file(document(*((kind, layer) for layer in layers))), [0, 1])
    assert w.dtype == "float32"
    assert_computes(w, chained(equations.tmva, layers))


def test_layers_run_in_turn_unless_something_lies_between(as_file):
    first, second = ("LSTM", layer_of("LSTM")), ("GRU", layer_of("GRU", 4, 2))
    assert [spec.cell for spec in cuprnn.load(as_file(document(first, second))).spec] == ["lstm", "gru"]
    with pytest.raises(ValueError, match="BatchNormLayer"):
        cuprnn.load(as_file(document(first, ("BatchNorm", {}), second)), [0, 1])
    with pytest.raises(ValueError, match="only its final h"):
        cuprnn.load(as_file(document(("LSTM", layer_of("LSTM", ReturnSequence=0)), second)))


def test_other_layers_are_tensors_and_calling_conventions_are_noted(as_file):
    dense = draw(1, "float32", Weights=(2, 4), Biases=(2, 1))
    layers = ("GRU", layer_of("GRU", ReturnSequence=0, RememberState=1)), ("Reshape", {}), ("Dense", dense)
    path = as_file(document(*layers, transformations='<Transform Name="Normalize"/>'))
    (info,) = cuprnn.inspect(path)
    assert (info.name, len(info.notes), info.assumed) == ("GRULayer_0", 1, {})
    assert info.wiring.last_only and "Normalize" in str(info.wiring.before[0])
    assert [other.kind for other in info.wiring.after] == ["ReshapeLayer", "DenseLayer"]
    np.testing.assert_equal(tensors(path), {f"DenseLayer_2.{tag}": a for tag, a in dense.items()})


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"</MethodSetup>", b"", "truncated or damaged XML"),
        (b"MethodSetup", b"svg", "root is <svg>"),
        (b'StateSize="4"', b'StateSize="-4"', "needs a size as StateSize"),
        (b'StateSize="4"', b'StateSize="4000000"', r"has shape \(4, 3\) where"),
        (b"\n</Biases>", b" 1</Biases>", r"Biases has shape \(4, 1\), but 5 values"),
        (b"</RNNLayer>", b"<More/></RNNLayer>", "4 matrices where 3"),
        (b"e-01", b"e+99", "overflow"),
        (b"<MethodSetup", b'<!DOCTYPE MethodSetup [<!ENTITY a "b">]><MethodSetup', "DOCTYPE"),
        (b"<Transformations>", b"<a>" * 500 + b"</a>" * 500 + b"<Transformations>", "nest deeper"),
        (b"RNNLayer", b"DenseLayer", "no recurrent layer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(old, new, cause, as_file):
    with pytest.raises(FileError, match=f"model.bin: .*{cause}"):
        cuprnn.load(as_file(document(("RNN", layer_of("RNN"))).replace(old, new)))


def test_mutated_files(survives_mutation):
    survives_mutation(document(("GRU", layer_of("GRU", 2, 2)), ("Dense", draw(Weights=(1, 2)))))


def test_a_real_model_finished_in_numpy_gives_tmvas_scores(shared):
    folder = shared / "models/tmva_lstm_gru_stack"
    case = json.loads((folder / "case.json").read_text())
    path, y = folder / case["file"], np.load(folder / "expected.npz")["x"].astype("float32")
    for layer in (0, 1):
        y, _ = cuprnn.infer(cuprnn.load(path, layer), y)
    weight, bias = tensors(path).values()
    scores = equations.sigmoid(np.hstack(y) @ weight.T + bias)
    np.testing.assert_allclose(scores.ravel(), case["tmva_scores"], atol=1e-6)
