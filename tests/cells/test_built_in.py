"""The built-in cells, traced, against their gradients as derived by hand."""

import numpy as np
import pytest

import cuprnn
from cuprnn._compiler.loop import loop_of
from cuprnn._compiler.options import Switches
from cuprnn._steps import step_of
from tests.core.oracles import DEEP, EVERY_OPTION, LAYOUTS, LENGTHS, MIXTURES, VARIANTS, each, filled
from tests.oracle import PlainLoop, verify
from tests.support import CELLS, CPU, assert_close, random_case

PLAIN = [(cell, DEEP) for cell in CELLS]
PROJECTED = [
    ("lstm", {"proj_size": 9, **DEEP}),
    ("lstm", EVERY_OPTION | DEEP | {"proj_size": 9, "layer_norm": True}),
]
EARLY_RESET = [("gru", {"reset_after": False, "bias": bias}) for bias in ("input", "recurrent", "none")]


@each(PLAIN + LAYOUTS + VARIANTS + PROJECTED + EARLY_RESET + [(cell, DEEP | kept) for cell, kept in MIXTURES])
def test_every_variant_and_option(cell, settings):
    verify(random_case(cell, lengths=LENGTHS, **settings), CPU)


def test_the_oracle_sees_a_wrong_gradient(monkeypatch):
    backward = cuprnn.backward

    def wrong(*args):
        dw, dx, dstate = backward(*args)
        dw[list(dw)[-1]] *= -7
        return dw, dx, dstate

    monkeypatch.setattr(cuprnn, "backward", wrong)
    for case in (random_case(proj_size=9), random_case(cuprnn.cells.ProjectedLSTM(), steps=2)):
        with pytest.raises(AssertionError, match=r"dw\.b"):
            verify(case, CPU)


@pytest.mark.parametrize("cell", CELLS)
def test_trace_shows_the_activated_gates(cell):
    case = random_case(cell, lengths=LENGTHS, mask=True, **DEEP)
    traced = cuprnn.trace(case.w, case.x, case.state, **case.options)
    for name, expected in PlainLoop(case, training=False).traced.items():
        assert_close(getattr(traced, name), expected, "float64", name)


def test_a_cell_state_that_rests_on_its_limit_keeps_its_gradient():
    case = random_case(cell_clip=0.5, gate_activation="hard_sigmoid_5", steps=2)
    w = filled(case.w, bias_ih_l0=np.repeat([-9, 9, 0, 0], 24))  # i = 0 and f = 1
    case = case.but(w=w, state=case.state._replace(c=np.full_like(case.state.c, 0.5)))
    assert verify(case, CPU)["dc"].all()


@pytest.mark.parametrize(
    ("cell", "settings", "products", "vectors"),
    [("lstm", {}, 1, 4), ("gru", {}, 1, 4), ("gru", {"reset_after": False}, 2, 3), ("rnn_relu", {}, 1, 1)],
)
def test_the_input_gemm_and_the_sum_of_the_biases_leave_the_loop(cell, settings, products, vectors):
    loop = loop_of(step_of(cuprnn.Spec(cell, 3, 5, **settings), 0), Switches())
    assert [feed.op for feed in loop.feeds.values()] == ["matmul"]
    assert len(loop.products) == products
    assert sum(vector.width for vector in loop.vectors) == 5 * vectors
