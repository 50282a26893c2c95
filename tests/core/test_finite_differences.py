"""The hand-derived gradients of what torch.nn lacks."""

import pytest

from tests.core.oracles import (
    DEEP,
    EVERY_OPTION,
    LAYOUTS,
    MIXTURES,
    VARIANTS,
    assert_gradients_match_differences,
    each,
)
from tests.support import map_arrays, random_case

SMALL = {"steps": 4, "size": 3, "lengths": [3, 0, 4]}


@each(LAYOUTS + VARIANTS)
def test_each_option(cell, settings):
    assert_gradients_match_differences(random_case(cell, **SMALL, **settings))


@each([*MIXTURES, ("lstm", EVERY_OPTION | {"proj_size": 9, "peephole": True, "layer_norm": True})])
def test_options_together(cell, settings):
    assert_gradients_match_differences(random_case(cell, **SMALL, **DEEP, **settings))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_learned_state(cell):
    case = random_case(cell, learned_state=True, reset=True, bidirectional=True, **SMALL)
    assert_gradients_match_differences(case.but(state=None))


def test_a_state_that_the_batch_shares():
    case = random_case(bidirectional=True, **SMALL)
    assert_gradients_match_differences(case.but(state=map_arrays(lambda a: a[:, :1].copy(), case.state)))
