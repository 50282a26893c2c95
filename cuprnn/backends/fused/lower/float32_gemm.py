"""True float32 GEMMs on the tensor cores, where that beats cuBLAS's on the plain ones."""

from cuprnn.backends.affine import alignment_of
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.plan import FLOAT32_DEPTH, FLOAT32_TILE, ceil_div
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.gpu import Gpu
from cuprnn.backends.fused.runtime.launches import (
    SCALE_64,
    GemmForm,
    GemmLaunch,
    Kernel,
    KernelLaunch,
    Launch,
)
from cuprnn.backends.fused.runtime.structs import struct

_FILE, _THREADS = "float32_gemm.cu", 256
_SHARED_BYTES = 3 * 2 * FLOAT32_TILE * FLOAT32_DEPTH * 4


def source_for(form: GemmForm, gpu: Gpu) -> Source | None:
    """`None` if it never serves such GEMMs."""
    if form.precision != "float32" or not gpu.has_fast_tf32 or any(pitch % 4 for pitch in form.pitches):
        return None
    return Source.of(_FILE, {"a_along_k": not form.a_transposed, "b_along_k": form.b_transposed})


def instead_of(gemm: GemmLaunch, gpu: Gpu) -> list[Launch]:
    """None for what is small, thin or not aligned."""
    form, count = gemm.form, gemm.matrices
    (m, n, k), (rows, columns, depth) = gemm.shape, gemm.bucket
    widths = m if form.a_transposed else k, k if form.b_transposed else n, n
    source = source_for(form, gpu)
    if not source or min(gemm.alignment, alignment_of([each * 4 for each in widths])) < 16:
        return []
    if not (parts := planning.best_split(rows, columns, depth, count, gpu.limits.sms, gemm.workspace_bytes)):
        return []
    fields: dict[str, object] = {"m": m, "n": n, "k": k, "count": count, "parts": parts}
    fields |= {"scale": SCALE_64 if gemm.is_scaled else 1.0, "accumulate": gemm.accumulate}
    fields["partials"] = gemm.workspace if parts > 1 else 0
    for name, start, pitch, stride in zip("abc", gemm.starts, form.pitches, gemm.strides, strict=True):
        fields |= {name: start, f"of_{name}": (pitch, stride // 4)}
    tiles = count * ceil_div(rows, FLOAT32_TILE) * ceil_div(columns, FLOAT32_TILE)
    multiply = Kernel(source, "multiply", _THREADS, _SHARED_BYTES), min(gpu.limits.sms, parts * tiles)
    add = Kernel(source, "add_parts", _THREADS), ceil_div(count * rows * columns, 4 * _THREADS)
    return [KernelLaunch(*each, struct(_FILE), fields) for each in (multiply, add)[: 1 + (parts > 1)]]
