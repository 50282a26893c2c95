"""Specs, shapes and options drawn by Hypothesis, from fixed seeds."""

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from cuprnn.spec import ACTIVATIONS, BIASES, MERGES
from tests.core.oracles import assert_gradients_match_differences
from tests.support import CELLS, CPU, CUDNN, FUSED, beyond_cudnn, check, on, random_case

RATES = st.sampled_from([0.1, 0.5])
YES = st.just(True)


def drawn(examples):
    # Shrinking would compile a kernel for each attempt.
    checks = list(HealthCheck)
    return settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=checks,
    )


@st.composite
def problems(draw, variants):
    """Arguments for `random_case`. Without `variants` they need no kernel but the plain cells'."""
    cell, steps, size = draw(st.sampled_from(CELLS)), draw(st.integers(1, 9)), draw(st.integers(1, 20))
    problem = {"cell": cell, "steps": steps, "size": size, "data_seed": draw(st.integers(0, 1000))}
    problem |= {"input_size": draw(st.integers(4, 40)), "num_layers": draw(st.integers(1, 3))}
    problem |= draw(st.sampled_from([{}, {"reverse": True}, {"bidirectional": True}]))
    choices = {
        "merge": st.sampled_from(MERGES),
        "bias": st.sampled_from(BIASES),
        "batch_first": YES,
        "output": st.just("last"),
        "lengths": st.lists(st.integers(0, steps), min_size=size, max_size=size),
        "seed": st.integers(0, 2**64 - 1),
    }
    if problem["num_layers"] > 1:
        choices["dropout"] = RATES
    if variants:
        problem["hidden_size"] = draw(st.sampled_from([24, 37]))
        choices |= {"mask": YES, "reset": YES, "learned_state": YES, "zoneout": RATES}
        choices |= {"recurrent_dropout": RATES, "activation": st.sampled_from(ACTIVATIONS)}
        choices |= {
            "lstm": {"peephole": YES, "cell_clip": st.just(0.7)},
            "gru": {"reset_after": st.just(False)},
        }.get(cell, {})
    return problem | {name: draw(choice) for name, choice in choices.items() if draw(st.booleans())}


@seed(0)
@drawn(25)
@given(problems(variants=True), st.booleans())
@pytest.mark.slow
def test_gradients_on_the_cpu(problem, layer_norm):
    small = {"steps": 3, "size": 2, "lengths": [2, 3], "num_layers": min(problem["num_layers"], 2)}
    layer_norm &= problem.get("reset_after", True)
    assert_gradients_match_differences(random_case(**problem | small, layer_norm=layer_norm), step=1e-7)


@on(CPU, CUDNN, FUSED)
@seed(1)
@drawn(40)
@given(problem=problems(variants=False))
def test_plain_cells_in_float32(target, problem):
    check(random_case(precision="float32", **problem), target)


@beyond_cudnn
@pytest.mark.parametrize("draw_seed", range(4))
def test_variants_in_float32(draw_seed, target):
    @seed(draw_seed)
    @drawn(6)
    @given(problems(variants=True))
    def compare(problem):
        check(random_case(precision="float32", **problem), target)

    compare()
