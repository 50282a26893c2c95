"""Random changes of layout between two ONNX nodes, against ONNX Runtime."""

import math

import numpy as np
import pytest

import cuprnn
from tests.convert.equations import draw

onnx = pytest.importorskip("onnx")
parser = pytest.importorskip("onnx.parser")
runtime = pytest.importorskip("onnxruntime")

X = np.random.default_rng(0).standard_normal((4, 4, 3)).astype("float32")
WEIGHTS = draw(0, "float32", W=(2, 2, 3), R=(2, 2, 2), V=(1, 4, 4))


def moves(rng):
    """Nodes from `v0`, with the arrays that they need, that end in the shape of a layer's x."""
    shape, lines, arrays = [4, 2, 4, 2], [], {}  # sizes are alike, so that none gives a wrong layout away
    for n in range(count := int(rng.integers(1, 5))):
        kind, at = rng.integers(4), int(rng.integers(len(shape)))
        if kind < 2 or n == 0:
            order = [0, 2, 1, 3] if n == 0 and kind else rng.permutation(len(shape)).tolist()
            node, shape = f"Transpose <perm = {order}> (v{n})", [shape[axis] for axis in order]
        elif kind == 2:
            shape[at : at + 2] = [math.prod(shape[at : at + 2])]
            node, arrays[f"a{n}"] = f"Reshape(v{n}, a{n})", np.array(shape)
        else:
            node, arrays[f"a{n}"] = f"Unsqueeze(v{n}, a{n})", np.array([at])
            shape.insert(at, 1)
        lines.append(f"v{n + 1} = {node}")
    return [*lines, f"u = Reshape(v{count}, cube)"], arrays | {"cube": np.array([4, 4, 4])}


@pytest.mark.slow
def test_two_layers_load_as_one_exactly_if_the_layout_is_restored(tmp_path):
    rng, path, loaded = np.random.default_rng(0), tmp_path / "model.onnx", 0
    for _ in range(80):
        lines, arrays = moves(rng)
        model = parser.parse_model(
            '<ir_version: 9, opset_import: ["" : 17]> g (float[4, 4, 3] x) => (float[] y) { '
            'v0 = RNN <hidden_size = 2, direction = "bidirectional"> (x, W, R) '
            f"{' '.join(lines)} y = RNN <hidden_size = 4> (u, V, V) }}"
        )
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(a, n) for n, a in (WEIGHTS | arrays).items()
        )
        onnx.save(model, path)
        (expected,) = runtime.InferenceSession(path).run(None, {"x": X})
        y = X
        for index in (0, 1):
            y, _ = cuprnn.infer(cuprnn.load(path, index), y)
        if np.allclose(y, expected[:, 0], rtol=0, atol=1e-5):
            loaded += cuprnn.load(path).spec.num_layers == 2
        else:
            with pytest.raises(ValueError, match="between"):
                cuprnn.load(path, [0, 1])
    assert 10 < loaded < 70
