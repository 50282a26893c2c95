"""Steps with any axes: NumPy's numbers, the right gradients, and traces that do not grow with the sizes."""

import os

import pytest

from tests.cells.tensors import TENSOR_CELLS, Problem, RandomTensors
from tests.support import CPU

SEEDS = int(os.environ.get("CUPRNN_TEST_SEEDS", "30"))


@pytest.mark.parametrize("name", TENSOR_CELLS)
def test_cells(name):
    Problem(TENSOR_CELLS[name], steps=2).verify(CPU)


@pytest.mark.parametrize(("first", "last"), [(0, 5), pytest.param(5, SEEDS, marks=pytest.mark.slow)])
def test_random_steps(first, last):
    for seed in range(first, last):
        Problem(RandomTensors(seed, jumps=True), steps=2, keeps_tensors=seed % 4 > 1).verify(CPU)
