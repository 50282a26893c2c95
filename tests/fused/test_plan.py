"""The planner: a pure function whose plans fit the GPU and cover the problem."""

import numpy as np
import pytest

import cuprnn
from cuprnn.backends.batch import Batch, full_batch
from cuprnn.backends.fused.plan import best_plan, plans
from cuprnn.backends.fused.rival import lead_over_cudnn
from cuprnn.backends.fused.task import extent_of
from cuprnn.backends.fused.tiling import registers_of
from cuprnn.backends.fused.variant import variant_of
from tests.fused.families import A100, H100, RTX_4090


def variant(cell, hidden, dtype="float16", mode="train", **spec):
    return variant_of(cuprnn.Spec(cell, 8, hidden, **spec), np.dtype(dtype), False, mode)


@pytest.mark.parametrize("limits", [H100, A100, RTX_4090], ids=["H100", "A100", "RTX 4090"])
@pytest.mark.parametrize(
    "computed",
    [
        variant("rnn_tanh", 1),
        variant("gru", 37, "float32", reset_after=False),
        variant("lstm", 300, mode="backward", layer_norm=True),
        variant("lstm", 1150, "float32", "backward"),
        variant("gru", 6000),
    ],
    ids=lambda computed: f"{computed.cell.header}-{computed.hidden}",
)
def test_plans_fit_the_gpu_and_cover_the_problem(limits, computed):
    for sequences, directions in ((8, 1), (56, 2), (1000, 2), (100_000, 1)):
        plan = best_plan(computed, sequences, directions, limits)
        tiling, tiles = plan.tiling, -(-sequences // plan.tiling.rows)
        assert tiling.members * tiling.units >= computed.hidden
        assert plan.groups == tiles or (tiling.interleaved and plan.groups < tiles)
        assert tiling.shared_bytes <= limits.shared_bytes
        budget = registers_of(tiling)
        traded = 32 * tiling.cell_warps * budget.cell + tiling.threads * budget.product
        assert traded <= budget.launch * tiling.block_threads <= 65536
        if limits.architecture < 90:
            assert tiling.cluster == 1
            assert budget.cell == budget.product == budget.launch
        if tiling.route == "l2":  # its blocks wait for each other
            assert plan.side_by_side * plan.groups * tiling.members <= limits.resident_blocks(tiling.cluster)


def test_the_strategy_follows_the_size():
    def chosen(hidden, sequences):
        return best_plan(variant("lstm", hidden), sequences, 1, H100).tiling

    assert chosen(16, 512).members == 1
    assert chosen(256, 64).route == "cluster"
    assert (chosen(1024, 16).route, chosen(1024, 16).streamed_chunks) == ("l2", 0)
    assert chosen(1024, 1024).interleaved
    assert chosen(4096, 16).streamed_chunks


@pytest.mark.parametrize("sequences", [8, 72, 4096])
def test_the_search_finds_the_best_of_all(sequences):
    arguments = variant("gru", 200), sequences, 2, H100
    assert best_plan(*arguments).step_time == min(plan.step_time for plan in plans(*arguments))


def test_many_batch_sizes_share_few_kernels():
    tilings = {best_plan(variant("lstm", 256), size, 1, H100).tiling for size in range(8, 1025, 8)}
    assert len(tilings) <= 12


def test_spare_rows_are_few_and_only_for_small_batches():
    def ragged(rows):
        return Batch(np.array([rows, 0]), None, rows)

    extents = {rows: extent_of(ragged(rows), 10**6) for rows in range(1, 5000)}
    assert all(0 <= room - rows <= max(31, rows / 8) for rows, (_, room) in extents.items())
    assert len({extents[rows] for rows in range(900, 1100)}) <= 3
    assert extent_of(ragged(36_001), 10**7) == (36_001, 36_001)
    assert extent_of(full_batch(7, 3), 10**6) == (7, 21)


def test_a_layer_too_wide_for_the_gpu_has_no_plan():
    assert best_plan(variant("lstm", 40_000), 8, 1, H100) is None


@pytest.mark.parametrize(
    ("hidden", "sequences", "fused_wins"), [(256, 64, True), (1024, 32, True), (4096, 256, False)]
)
def test_only_large_products_are_left_to_cudnn(hidden, sequences, fused_wins):
    plan = best_plan(variant("lstm", hidden), sequences, 1, H100)
    assert (lead_over_cudnn(plan, sequences, 1) > 0) == fused_wins
