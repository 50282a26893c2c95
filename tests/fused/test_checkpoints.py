"""`checkpoint=` on the kernels, where a piece's size may choose another route than the whole takes."""

import pytest

from tests import support
from tests.core.test_checkpoint import check


@pytest.mark.parametrize("checkpoint", [1, 4])
def test_a_half_type_in_pieces(target, checkpoint):
    sizes = {"input_size": 8, "hidden_size": 16, "steps": 6, "size": 3}
    check(support.random_case(precision="bfloat16", **sizes), target, checkpoint)
