"""How long a visit takes: a sum of terms, with weights that `tools/fit_cost_model.py` measures."""

from cuprnn.backends.fused.tiling import Tiling
from cuprnn.backends.fused.variant import ceil_div

# Nanoseconds on an H100. Only their ratios matter.
NANOSECONDS: dict[str, float] = {
    "backward_cell": 7.92,
    "backward_cell_in_a_row": 4.93,
    "block": 119.0,
    "broadcast": 39.3,
    "cluster": 76.2,
    "cluster_norms": 334.0,
    "corrections": 9.01,
    "exact_forward_cell": 19.3,
    "forward_cell": 8.0,
    "l2": 582.0,
    "l2_interleaved": 499.0,
    "l2_norms": 559.0,
    "l2_operand": 7.09,
    "l2_posts": 13.5,
    "l2_ragged_sectors": 45.2,
    "l2_senders": 2.44,
    "l2_windows": 34.9,
    "late_inputs": 185.0,
    "mma": 1.8,
    "mma_in_a_row": 1.24,
    "partial_sums": 7.48,
    "peers": 12.6,
    "ragged_scatter": 13.8,
    "scatter": 36.5,
    "scatter_peers": 13.5,
    "second_meeting": 36.9,
    "shared_matrix": 1.46,
    "shared_operand": 1.6,
    "split": 44.8,
    "streamed_matrix": 14.1,
    "tape": 3.71,
    "tape_crowding": 0.101,
    "warps": 4.19,
    "apart_backward_cell": 6.732,
    "overlapped_backward_cell": 3.168,
    "apart_backward_cell_in_a_row": 4.190499999999999,
    "overlapped_backward_cell_in_a_row": 1.972,
    "apart_block": 101.14999999999999,
    "overlapped_block": 47.6,
    "apart_cluster": 64.77,
    "overlapped_cluster": 30.480000000000004,
    "apart_cluster_norms": 283.9,
    "overlapped_cluster_norms": 133.6,
    "apart_exact_forward_cell": 16.405,
    "overlapped_exact_forward_cell": 7.720000000000001,
    "apart_forward_cell": 6.8,
    "overlapped_forward_cell": 3.2,
    "apart_l2": 494.7,
    "overlapped_l2": 232.8,
    "apart_l2_interleaved": 424.15,
    "overlapped_l2_interleaved": 199.60000000000002,
    "apart_l2_norms": 475.15,
    "overlapped_l2_norms": 223.60000000000002,
    "apart_l2_posts": 11.475,
    "overlapped_l2_posts": 5.4,
    "apart_l2_ragged_sectors": 38.42,
    "overlapped_l2_ragged_sectors": 18.080000000000002,
    "apart_late_inputs": 157.25,
    "overlapped_late_inputs": 74.0,
    "apart_split": 38.08,
    "overlapped_split": 17.919999999999998,
    "apart_tape": 1.113,
    "overlapped_tape": 1.484,
    "apart_tape_crowding": 0.0303,
    "overlapped_tape_crowding": 0.040400000000000005
}

_PARTLY_HIDDEN = ("block", "cluster", "l2", "l2_interleaved", "split", "l2_posts", "l2_ragged_sectors")


def visit_time(tiling: Tiling) -> tuple[float, float]:
    """µs for one step of one tile: on an idle GPU, and the extra for each block that works beside it."""
    times = {name: NANOSECONDS.get(name, 0) * amount / 1000 for name, amount in terms(tiling).items()}
    crowding = sum(times.pop(name) for name in list(times) if name.endswith("crowding"))
    return sum(times.values()), crowding


def terms(tiling: Tiling) -> dict[str, float]:
    """How much of each thing a visit does. Sizes are in KiB; crowding is for each block at work."""
    per_product = _product_terms(tiling) | _operand_terms(tiling) | _sums_terms(tiling)
    products = tiling.variant.cell.products
    found = {name: products * amount for name, amount in per_product.items()}
    cell = _cell_terms(tiling)
    if not tiling.cell_warps:
        return found | cell
    # With warps of its own, part of the cell's work is hidden, and so is part of the wait.
    kind = "overlapped" if tiling.interleaved else "apart"
    hidden = {name: found.pop(name) for name in _PARTLY_HIDDEN if name in found} | cell
    return found | {f"{kind}_{name}": amount for name, amount in hidden.items()}


def _product_terms(tiling: Tiling) -> dict[str, float]:
    warps, n_tiles, corrected = tiling.threads // 32, tiling.rows // 8, tiling.variant.precision == "float32"
    per_scheduler = warps / 4
    mma = 2 * tiling.m_tiles * tiling.chunks * n_tiles * (1 + corrected)
    return {
        "warps": warps,
        "mma": per_scheduler * mma,
        "mma_in_a_row": mma,
        "chunks_in_a_row": tiling.chunks,
        "corrections": corrected * per_scheduler * tiling.chunks * (2 * tiling.m_tiles + n_tiles),
        "shared_matrix": tiling.shared_chunks * tiling.chunk_bytes / 1024,
        "streamed_matrix": tiling.streamed_chunks * tiling.chunk_bytes / 1024,
    }


def _operand_terms(tiling: Tiling) -> dict[str, float]:
    sent, read = tiling.slice_bytes / 1024, tiling.slice_bytes * tiling.warps_m / 1024
    # A block's part that ends in mid-sector is written in pieces.
    ragged_sectors = tiling.units * tiling.variant.itemsize % 32 > 0
    if tiling.route == "block":
        return {"block": 1, "shared_operand": read}
    if tiling.route == "cluster":
        return {"cluster": 1, "shared_operand": read, "broadcast": sent, "peers": tiling.members}
    return {
        "l2_interleaved" if tiling.interleaved else "l2": 1,
        "l2_operand": read,
        "l2_windows": ceil_div(tiling.chunks, tiling.window) - 1,
        "l2_senders": tiling.members // tiling.split * (not tiling.interleaved),
        "l2_posts": tiling.rows * tiling.own_words / 256,
        "l2_ragged_sectors": ragged_sectors * tiling.rows / 8,
    }


def _sums_terms(tiling: Tiling) -> dict[str, float]:
    size, meets_in_block = tiling.rows * tiling.split * tiling.own_sums / 256, tiling.split == 1 or tiling.warps_k > 1
    sources = tiling.split if tiling.split > 1 else tiling.warps_k
    found = {
        "partial_sums": meets_in_block * tiling.warps_k * size,
        "sums_in_a_row": sources * tiling.own_sums // tiling.units * tiling.width,
    }
    if tiling.split == 1:
        return found
    ragged_lines = tiling.own_sums % 32 > 0 or (tiling.m_tiles % 2 and not meets_in_block)
    scatter = {"scatter": size, "ragged_scatter": ragged_lines * size, "scatter_peers": tiling.split}
    return found | scatter | {"split": 1, "second_meeting": meets_in_block}


def _cell_terms(tiling: Tiling) -> dict[str, float]:
    variant = tiling.variant
    kind = "backward" if variant.backward else "forward" if variant.itemsize == 2 else "exact_forward"
    work = tiling.width * (variant.cell.gates + 1) * (1 + variant.layer_norm)
    norms = variant.layer_norm * (1 + variant.cell.has_c) * (tiling.members > 1)
    tape = tiling.rows * tiling.units * (variant.cell.gates + 1) * variant.itemsize / 1024
    return {
        f"{kind}_cell": work * ceil_div(tiling.cell_threads, 128),
        f"{kind}_cell_in_a_row": work,
        "tape": tape,
        "tape_crowding": tape,
        "late_inputs": tiling.stages == 1 and not tiling.interleaved,
        "l2_norms" if tiling.route == "l2" else "cluster_norms": norms,
    }
