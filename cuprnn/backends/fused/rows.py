"""Launching rows.cu: x into the first layer, y and its gradient between layers, and the batch's tables."""

import ctypes
from typing import TYPE_CHECKING, Any

from cuprnn.backends.fused.frame import Binding, Frame, Span
from cuprnn.backends.fused.plan import ceil_div
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.structs import struct

if TYPE_CHECKING:
    from cuprnn.backends.fused.program import Program

_FILE, _THREADS, _CHUNK, _BLOCKS_PER_SM, _UPLOAD_WORDS = "rows.cu", 256, 8, 16, 1000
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
        kernel(1, args, stream)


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
        self._program, self._ends, self._itemsize = program, (source, target, factors), program.task.dtype.itemsize
        self._is_callers = [each.place.base in ("x", "y", "dx") for each in self._ends]
        lanes = min(32, 1 << (ceil_div(width, _CHUNK) - 1).bit_length())
        fields = {"members": program.task.members, "directions": 1} | fields
        self._kind, self._members = struct(_FILE), fields["members"]
        self._fixed = bytes(self._kind(width=width, merge=_MERGES.index(merge), lanes=lanes, **fields))
        self._tokens, self._most = _THREADS // lanes, _BLOCKS_PER_SM * program.gpu.limits.sms

    def arguments(self, frame: Frame, span: Span, is_padded: bool) -> Any:
        args = self._kind.from_buffer_copy(self._fixed)
        args.batch, args.noise, args.first_step, args.steps = frame.batch, frame.noise, span.first_step, span.steps
        args.source, args.target, args.factors = [
            (each.origin(frame, span), each.row_bytes // self._itemsize, frame.at(each.member), is_padded and callers)
            for each, callers in zip(self._ends, self._is_callers, strict=True)
        ]
        return args

    def launch(self, frame: Frame, args: Any) -> None:
        blocks = min(self._most, ceil_div(self._members * args.steps * frame.size, self._tokens))
        self._program.gpu.kernel(self._program.rows_source, "move_rows", _THREADS)(blocks, args, frame.stream)

    def run(self, frame: Frame, span: Span, is_padded: bool = False) -> None:
        self.launch(frame, self.arguments(frame, span, is_padded))
