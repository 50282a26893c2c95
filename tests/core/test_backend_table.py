"""The tables in docs/backends.md against the code."""

import dataclasses
import re

import pytest

import cuprnn
from cuprnn import backends
from cuprnn._core.call import Options
from tests.core.test_checkpoint import Attending
from tests.support import CPU, GPU_REFERENCE, KINKED_GRADIENT_TOLERANCES, TOLERANCES, on, random_case, task_of

# The settings of `random_case` that use each feature.
FEATURES = {name: {"precision": name} for name in TOLERANCES} | {
    "bidirectional": {"bidirectional": True},
    "reverse": {"reverse": True},
    "merge": {"bidirectional": True, "merge": "mul"},
    "bias": {"bias": "input"},
    "skip_input": {"skip_input": True, "input_size": 24},
    "learned_state": {"learned_state": True},
    "lengths": {"lengths": [3, 7, 0, 1, 5]},
    "batch_first": {"batch_first": True},
    "output": {"output": "last"},
    "dropout": {"dropout": 0.5, "num_layers": 2},
    "proj_size": {"proj_size": 9},
    "mask": {"mask": True},
    "reset": {"reset": True},
    "recurrent_dropout": {"recurrent_dropout": 0.5},
    "zoneout": {"zoneout": 0.5},
    "reset_after": {"cell": "gru", "reset_after": False},
    "activation": {"activation": "softsign"},
    "gate_activation": {"gate_activation": "hard_sigmoid_6"},
    "peephole": {"peephole": True},
    "cell_clip": {"cell_clip": 1.0},
    "layer_norm": {"layer_norm": True},
    "trace": {},
    "cell": {"cell": cuprnn.cells.LiGRU()},
    "ensemble": {"ensemble": 2},
    "checkpoint": {"checkpoint": 2},
    "given": {"cell": Attending()},
    "tuple": {"output": ("h", "c")},
    "first_step": {"first_step": 3},
}


@pytest.fixture
def table(pytestconfig):
    """Reads the table under a heading, as {feature: {column: cell}}."""
    page = (pytestconfig.rootpath / "docs" / "backends.md").read_text(encoding="utf-8")

    def read(heading):
        section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
        header, _, *rows = (line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|"))
        columns = [column.strip(" `") for column in header[1:]]
        return {
            feature: dict(zip(columns, map(str.strip, cells), strict=True))
            for first, *cells in rows
            for feature in re.findall(r"`([a-z]\w*)`", first)
        }

    return read


def refusal(backend, feature, target):
    case = random_case(**{"precision": "float32"} | FEATURES[feature]).to(target)
    return backends.get(backend).refusal(task_of(case, "trace" if feature == "trace" else "train"), 5, 7)


def test_the_table_has_every_field_and_option(table):
    universal = {"input_size", "hidden_size", "num_layers", "layer_norm_eps", "seed", "backend"}
    names = {field.name for field in dataclasses.fields(cuprnn.Spec)} | set(Options._fields)
    assert names - universal <= table("Which runs what").keys() == FEATURES.keys()


@on(CPU, GPU_REFERENCE)
@pytest.mark.parametrize("backend", backends.NAMES)
def test_each_back_end_refuses_what_the_table_says(backend, target, table):
    if (backend, target.device) in (("fused", "cpu"), ("cpu", "cuda")):
        pytest.skip("it runs on the other kind of device")
    if target is CPU and backend == "cudnn" and (reason := refusal(backend, "float32", CPU)):
        pytest.skip(reason)
    found = {feature: "no" if refusal(backend, feature, target) else "yes" for feature in FEATURES}
    assert found == {feature: row[backend] for feature, row in table("Which runs what").items()}


def test_the_stated_bounds_are_the_tested_ones(table):
    stated = {name: tuple(map(float, row.values())) for name, row in table("Accuracy").items()}
    assert stated == {name: (bound, KINKED_GRADIENT_TOLERANCES[name]) for name, bound in TOLERANCES.items()}
