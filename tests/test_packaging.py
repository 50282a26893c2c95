import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HEAVY = ["cupy", "cuda.pathfinder", "torch", "jax", "flax", "keras", "tensorflow", "h5py", "onnx", "rich"]


def python(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that what either leaves out shows."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "hatchling", "build", "--target", "sdist", "--directory", folder)
    python("-m", "tarfile", "--extract", *folder.glob("*.tar.gz"), folder / "source")
    [source] = (folder / "source").iterdir()
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=source)
    [path] = folder.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    kinds = {".py", ".cu", ".cuh", ".ll", ".json", ".typed"}
    sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("cuprnn/**/*") if path.suffix in kinds}
    assert sources <= held
    assert all(name.startswith("cuprnn/") and "__pycache__" not in name for name in held)
    for ending in (".cu", ".cuh", "/commands.ll", "/seal.cu", "/shapes.json", "/py.typed"):
        assert any(name.endswith(ending) for name in held), ending


def test_the_wheel_runs_outside_the_checkout(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")
    outside = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    report = json.loads(python("-m", "cuprnn", "check", "--cpu", "--json", **outside))
    assert report["checks"][0]["paths"] == [str(tmp_path / "site" / "cuprnn")]
    assert "held-out loss" in python("-m", "cuprnn", "demo", "--device", "cpu", "--steps", "1", **outside)
    [entry_points] = tmp_path.glob("site/*.dist-info/entry_points.txt")
    assert "cuprnn = cuprnn.cli:main" in entry_points.read_text()


@pytest.mark.parametrize(
    ("code", "also_absent"),
    [
        ("import cuprnn", ["click", "safetensors", "ml_dtypes", "cuprnn.convert", "cuprnn.layers"]),
        ("import cuprnn, numpy; cuprnn.layers.LSTM(1, 1)(numpy.zeros((1, 1, 1), 'float32'))", []),
        ("import cuprnn.cli, cuprnn.convert", []),
    ],
    ids=["import", "cpu call", "command and converter"],
)
def test_neither_cupy_nor_a_framework_is_loaded(code, also_absent):
    script = f"import sys; at_start = set(sys.modules); {code}; print(*set(sys.modules) - at_start)"
    loaded = set(python("-c", script).split())
    assert "cuprnn" in loaded
    assert loaded & {*HEAVY, *also_absent} == set()
