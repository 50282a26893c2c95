"""How long a visit takes: a sum of terms, with weights that `tools/fit_cost_model.py` measures."""

from cuprnn.backends.fused.tiling import Tiling
from cuprnn.backends.fused.variant import ceil_div

# Nanoseconds on an H100. Only their ratios matter.
NANOSECONDS: dict[str, float] = {
    "apart_backward_cell": 8.42,
    "apart_block": 71.5,
    "apart_cluster": 72.7,
    "apart_exact_forward_cell": 8.88,
    "apart_exact_forward_cell_in_a_row": 4.73,
    "apart_forward_cell": 2.67,
    "apart_forward_cell_in_a_row": 0.78,
    "apart_l2": 457.0,
    "apart_l2_ragged_sectors": 90.2,
    "apart_late_inputs": 998.0,
    "apart_split": 86.9,
    "apart_tape": 18.1,
    "backward_cell": 6.29,
    "backward_cell_in_a_row": 4.38,
    "block": 119.0,
    "broadcast": 37.8,
    "cluster": 81.9,
    "cluster_norms": 132.0,
    "corrections": 7.79,
    "exact_forward_cell": 17.4,
    "forward_cell": 6.27,
    "l2": 540.0,
    "l2_interleaved": 563.0,
    "l2_norms": 429.0,
    "l2_operand": 6.01,
    "l2_posts": 29.7,
    "l2_ragged_sectors": 57.5,
    "l2_senders": 3.46,
    "l2_windows": 60.2,
    "late_inputs": 303.0,
    "mma": 1.57,
    "mma_in_a_row": 1.46,
    "norm_cell": 9.05,
    "norm_cell_in_a_row": 1.83,
    "norm_lanes": 95.9,
    "norm_peers": 10.9,
    "overlapped_backward_cell": 12.8,
    "overlapped_exact_forward_cell": 8.85,
    "overlapped_exact_forward_cell_in_a_row": 9.4,
    "overlapped_forward_cell": 9.91,
    "overlapped_l2_interleaved": 349.0,
    "overlapped_l2_ragged_sectors": 85.5,
    "partial_sums": 6.05,
    "peers": 14.4,
    "ragged_scatter": 15.4,
    "scatter": 32.4,
    "scatter_peers": 8.51,
    "shared_matrix": 1.37,
    "shared_operand": 1.09,
    "split": 113.0,
    "streamed_crowding": 0.0507,
    "streamed_matrix": 6.25,
    "tape": 10.8,
    "tape_crowding": 0.129,
    "warps": 4.15,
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
    found = {name: products * amount for name, amount in per_product.items()} | _norm_terms(tiling)
    cell = _cell_terms(tiling)
    if not tiling.cell_warps:
        return found | cell
    # With warps of its own, part of the cell's work is hidden, and so is part of the wait.
    kind = "overlapped" if tiling.interleaved else "apart"
    hidden = {name: found.pop(name) for name in _PARTLY_HIDDEN if name in found} | cell
    return found | {f"{kind}_{name}": amount for name, amount in hidden.items()}


def _product_terms(tiling: Tiling) -> dict[str, float]:
    warps, n_tiles, corrected = tiling.threads // 32, tiling.rows // 8, tiling.variant.precision == "float32"
    per_scheduler, streamed = warps / 4, tiling.streamed_chunks * tiling.chunk_bytes / 1024
    mma = 2 * tiling.m_tiles * tiling.chunks * n_tiles * (1 + corrected)
    return {
        "warps": warps,
        "mma": per_scheduler * mma,
        "mma_in_a_row": mma,
        "chunks_in_a_row": tiling.chunks,
        "corrections": corrected * per_scheduler * tiling.chunks * (2 * tiling.m_tiles + n_tiles),
        "shared_matrix": tiling.shared_chunks * tiling.chunk_bytes / 1024,
        "streamed_matrix": streamed,
        "streamed_crowding": streamed,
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
    size, meets_in_block = (
        tiling.rows * tiling.split * tiling.own_sums / 256,
        tiling.split == 1 or tiling.warps_k > 1,
    )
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
    work = tiling.width * (variant.cell.gates + 1)
    tape = tiling.rows * tiling.units * (variant.cell.gates + 1) * variant.itemsize / 1024
    return {
        f"{kind}_cell": work * ceil_div(tiling.cell_threads, 128),
        f"{kind}_cell_in_a_row": work,
        "tape": tape,
        "tape_crowding": tape,
        "late_inputs": tiling.stages == 1 and not tiling.interleaved,
    }


def _norm_terms(tiling: Tiling) -> dict[str, float]:
    variant = tiling.variant
    if not variant.layer_norm:
        return {}
    norms, work = 1 + variant.cell.has_c, tiling.width * (variant.cell.gates + 1)
    return {
        "norm_cell": work * ceil_div(tiling.cell_threads, 128),
        "norm_cell_in_a_row": work,
        "norm_lanes": norms * tiling.rows * tiling.row_lanes / 128,
        "l2_norms" if tiling.route == "l2" else "cluster_norms": norms * (tiling.members > 1),
        "norm_peers": norms * tiling.members,
    }
