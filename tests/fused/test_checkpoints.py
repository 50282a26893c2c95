"""`checkpoint=` on the kernels, where a piece's size may choose another route than the whole takes."""

import pytest

from tests import support
from tests.core.test_checkpoint import check


@pytest.mark.parametrize("checkpoint", [1, 4])
def test_a_half_type_in_pieces(target, checkpoint):
    sizes = {"input_size": 8, "hidden_size": 16, "steps": 6, "size": 3}
    check(support.random_case(precision="bfloat16", **sizes), target, checkpoint)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[600] * 32, [600 - 17 * index for index in range(32)]])
def test_a_graph_replays_it(lengths):
    import cupy

    case = support.random_case(precision="float32", input_size=64, hidden_size=128, steps=600, size=32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        case = case.but(lengths=lengths, checkpoint=40).packed().to(support.FUSED)
        first = support.train(case)
        stream.begin_capture()
        captured = support.train(case)
        stream.end_capture().launch(stream)
        support.assert_same_bits(support.named(*first), support.named(*captured))
        support.assert_results_close(
            support.named(*captured), support.named(*support.train(case.but(checkpoint=None))), case
        )
