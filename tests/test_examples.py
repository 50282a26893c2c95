import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "steps", "least", "most"),
    [
        ("training_loop", 100, 0, 0.1),  # squared error; forecasting zero gives 0.5
        ("tagger", 30, 0.95, 1),  # accuracy; one direction reaches about 0.5
        ("mixed_precision", 40, 0.85, 1),  # accuracy; chance is 0.5
        ("rollout", 40, 0.9, 1),  # reward; 0.6 without memory
        ("own_cell", 50, 0.85, 1),  # accuracy; chance is 0.33
        ("attention", 150, 0.9, 1),  # strings without a mistake; chance is under 0.01
        ("streaming", 20, 0, 1e-5),  # difference from whole runs
    ],
)
def test_the_last_figure_printed_shows_success(name, steps, least, most, device, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--device", device, "--steps", str(steps)])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert least <= float(capsys.readouterr().out.split()[-1]) <= most
