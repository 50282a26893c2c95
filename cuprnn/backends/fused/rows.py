"""Launching rows.cu: x into the first layer, y and its gradient between layers, and the batch's tables."""

import ctypes
from typing import TYPE_CHECKING

from cuprnn.backends.fused.frame import Binding, Frame, Span
from cuprnn.backends.fused.plan import ceil_div
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.script import Number
from cuprnn.backends.fused.runtime.structs import struct

if TYPE_CHECKING:
    from cuprnn.backends.fused.program import Program

_FILE, _THREADS, _CHUNK, _BLOCKS_PER_SM, _UPLOAD_WORDS = "rows.cu", 256, 8, 16, 1000
_CALLERS = ("x", "y", "dx")
_MERGES = ("concat", "sum", "mean", "mul")


def source_of(precision: str) -> Source:
    return Source.of(_FILE, {"precision": "float32" if precision == "tf32" else precision})


def upload(program: "Program", table: bytes, address: int, stream: int) -> None:
    kernel = program.gpu.kernel(program.rows_source, "upload", _THREADS)
    args = struct(_FILE, "Upload", UPLOAD_WORDS=_UPLOAD_WORDS)()
    for start in range(0, len(table), 4 * _UPLOAD_WORDS):
        part = table[start : start + 4 * _UPLOAD_WORDS]
        args.target, args.count = address + start, len(part) // 4
        ctypes.memmove(args.words, part, len(part))
        kernel.launch(1, args, stream)


class Move:
    """One use of `move_rows`.

    Args:
        source, target: One that lies in the caller's buffer is padded unless the call is packed.
        fields: Others of its arguments.
    """

    def __init__(
        self,
        program: "Program",
        source: Binding,
        target: Binding,
        width: int,
        merge: str = "concat",
        factors: Binding = Binding(),  # noqa: B008
        **fields: int,
    ) -> None:
        self._program, self._ends = program, {"source": source, "target": target, "factors": factors}
        lanes = min(32, 1 << (ceil_div(width, _CHUNK) - 1).bit_length())
        own = {"members": program.task.members, "directions": 1, "width": width, "lanes": lanes}
        self._fields = own | {"merge": _MERGES.index(merge)} | fields

    def record(self, frame: Frame, span: Span, is_padded: bool = False, **fields: Number) -> None:
        program, itemsize = self._program, self._program.task.dtype.itemsize
        ends = {
            name: (
                each.origin(frame, span),
                each.row_bytes // itemsize,
                frame.at(each.member),
                is_padded and each.place.base in _CALLERS,
            )
            for name, each in self._ends.items()
        }
        steps = {
            "batch": frame.batch,
            "noise": frame.noise,
            "first_step": span.first_step,
            "steps": span.steps,
        }
        arguments = frame.script.struct(struct(_FILE), **steps, **ends, **self._fields, **fields)
        threads = self._fields["members"] * span.most_rows * self._fields["lanes"]
        blocks = min(_BLOCKS_PER_SM * program.gpu.limits.sms, ceil_div(threads, _THREADS))
        program.gpu.kernel(program.rows_source, "move_rows", _THREADS).record(frame.script, blocks, arguments)
