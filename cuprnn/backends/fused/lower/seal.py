"""The launch of seal.cu. At the end of a pass's own launches it costs the host next to nothing."""

import ctypes

from cuprnn.backends import seal
from cuprnn.backends.affine import Number
from cuprnn.backends.fused.lower.scope import Scope
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.launches import Kernel, KernelLaunch


def launch(scope: Scope) -> KernelLaunch:
    signature, arguments = scope.described.signature, scope.described.arguments
    borrowed, results, most = seal.watched(signature, scope.task)

    def spans(names: list[str]) -> list[Number]:
        found = [
            (scope.bind(arguments[name]).address, scope.callers_bytes(arguments[name])) for name in names
        ]
        return [word for span in found for word in span] + [0] * 2 * (most - len(names))

    changed = seal.changed_at() if signature.backward else 0
    words = [scope.bind(arguments["seal"]).address, changed, *spans(borrowed), *spans(results)]
    struct = type("Arguments", (ctypes.Structure,), {"_fields_": [("words", ctypes.c_uint64 * len(words))]})
    kernel = Kernel(Source(str(seal.SOURCE), seal.macros(most)), "cuprnn_seal", seal.THREADS)
    return KernelLaunch(
        kernel, seal.ALWAYS_READ if signature.backward else len(borrowed), struct, {"words": words}
    )
