"""Edge values and selecting gradients in the generated kernels, on the host. tests/cells uses a GPU."""

import numpy as np
import pytest

from tests.cells import test_drawn_steps as drawn
from tests.cells import test_edges as edges
from tests.fused.conftest import HOST

pytestmark = pytest.mark.usefixtures("host_gpu")


def test_exact_divisions():
    x = np.array([1, 7, 49, 2**13, 1.1e6], "float32")
    np.testing.assert_array_equal(edges.of_x(edges.exact, x, HOST)[0], edges.exact(x[None])[0])


@pytest.mark.parametrize("function", [edges.not_taken, edges.with_gaps])
def test_the_side_not_taken(function):
    edges.check_side_not_taken(function, HOST)


def test_a_drawn_step():
    assert drawn.check_gradients(0, "float32", HOST) > 0.4
