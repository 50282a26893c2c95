"""The launch of seal.cu. At the end of a pass's own launches it costs the host next to nothing."""

import ctypes

from cuprnn.backends import seal
from cuprnn.backends.affine import Number, variable
from cuprnn.backends.fused.lower.scope import Scope
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.launches import Kernel, KernelLaunch


def launch(scope: Scope) -> KernelLaunch:
    def span_of(name: str) -> tuple[Number, Number]:
        return variable(name), scope.callers_bytes(scope.described.arguments[name])

    blocks, words = seal.arguments(scope.signature, scope.task, span_of, not scope.signature.backward)
    struct = type("Arguments", (ctypes.Structure,), {"_fields_": [("words", ctypes.c_uint64 * len(words))]})
    source = Source(str(seal.SOURCE), seal.macros(scope.task))
    return KernelLaunch(Kernel(source, "cuprnn_seal", seal.THREADS), blocks, struct, {"words": words})
