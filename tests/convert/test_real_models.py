"""Files that other people trained and saved, against the outputs of their own frameworks."""

import json
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import cuprnn
from tests.support import CUDNN, FUSED, GPU_REFERENCE, host, on

ROOT = Path(__file__).resolve().parents[2]
FRAMEWORKS = ("torch", "keras", "tensorflow", "jax", "flax", "onnxruntime", "ROOT")


def run_case(folder):
    """The largest error, or `None` for a case that has no output to compare with."""
    case = json.loads((folder / "case.json").read_text())
    path, layer = folder / case["file"], case["layer"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cuprnn.convert.AssumptionWarning)
        names = layer if isinstance(layer, list) else [layer]
        chains = [[cuprnn.load(path, layer=name) for name in names]]
        if len({w.spec.cell for w in chains[0]}) == 1:
            chains.append([cuprnn.load(path, layer=layer)])
    cuprnn.convert.tensors(path)
    if not (folder / "expected.npz").exists():
        return None
    errors = []
    with np.load(folder / "expected.npz") as expected:
        for chain in chains:
            y = expected["x"]
            for w in chain:
                y = cuprnn.infer(w, y.astype(w.dtype))[0]
            assert y.shape == expected["y"].shape
            errors.append(np.abs(y - expected["y"]).max())
    assert np.max(errors) <= case["atol"], f"{folder.name}: error {errors}"
    return float(np.max(errors))


@pytest.mark.slow
@pytest.mark.parametrize("cases", ["models", "more_models"])
def test_every_case_gives_its_output_without_its_framework(shared, cases):
    for library in ("h5py", "onnx", "bson", "tflite", "google_crc32c"):
        pytest.importorskip(library)
    command = [sys.executable, "-m", "tests.convert.test_real_models", shared / cases]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    errors = json.loads(child.stdout)
    assert len(errors) == len(list(shared.glob(f"{cases}/*/case.json")))
    assert (
        sum(error is not None for error in errors.values())
        == len(list(shared.glob(f"{cases}/*/expected.npz")))
        > 0
    )


@pytest.mark.parametrize(
    ("name", "time"), [("back_lstm", slice(None, None, -1)), ("gru_before", slice(None))]
)
def test_what_tf2onnx_wrote_gives_the_output_of_keras(shared, name, time):
    pytest.importorskip("onnx")
    path = shared / "more_models" / "small" / name
    with np.load(path.with_suffix(".npz")) as expected:
        y, _ = cuprnn.infer(cuprnn.load(path.with_suffix(".onnx")), expected["x"], batch_first=True)
        np.testing.assert_allclose(y[:, time], expected["y"], rtol=0, atol=1e-6, equal_nan=False)


@on(GPU_REFERENCE, CUDNN, FUSED)
def test_voice_activity_lstm_on_the_gpu(shared, target):
    folder = shared / "models" / "silero_lstmcell_safetensors"
    w = cuprnn.load(folder / "silero_vad_16k.safetensors", layer="lstm_cell", device="cuda")
    with np.load(folder / "expected.npz") as expected:
        y, _ = cuprnn.infer(w, target.put(expected["x"].astype("float32")), backend=target.backend)
        np.testing.assert_allclose(host(y), expected["y"], rtol=0, atol=1e-4, equal_nan=False)


def test_the_whole_model_example(shared, monkeypatch, capsys):
    checkpoint = shared / "models" / "g2p_gru_npz" / "checkpoint20.npz"
    monkeypatch.setattr(sys, "argv", ["whole_model.py", str(checkpoint), "cat", "Network"])
    runpy.run_path(str(ROOT / "examples" / "whole_model.py"), run_name="__main__")
    assert capsys.readouterr().out == "cat: K AE1 T\nNetwork: N EH1 T W ER2 K\n"


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(FRAMEWORKS))  # `None` there makes an import fail
    print(
        json.dumps(
            {case.parent.name: run_case(case.parent) for case in Path(sys.argv[1]).glob("*/case.json")}
        )
    )
