"""Torch7's serialisation, read as data: objects keep their class as a name, and bytecode is skipped."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuprnn.convert._formats.torch7.streams import Ascii, Binary, Stream
from cuprnn.convert._guards import Budget, Damaged, check_span, extent, strided
from cuprnn.convert._source import Source

MAX_NESTING = 20_000
"""Far above the limit for other formats, because nngraph stores each node inside the one before it."""

_NIL, _NUMBER, _STRING, _TABLE, _OBJECT, _BOOLEAN, _FUNCTION = range(7)
_SHARED_FUNCTIONS = (7, 8)
_ELEMENTS = {
    "": "<f4",
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",  # a plain CudaTensor is float
    "Byte": "u1",
    "Char": "i1",
    "Short": "<i2",
    "Int": "<i4",
    "Long": "long",
}

_Steps: TypeAlias = Generator[None, Any, Any]
"""Reads one value. It yields whenever it needs the next value in the file, and is sent that value."""


@dataclass(eq=False)
class Table:
    """A Lua table, or an object of the class `kind`."""

    kind: str = ""
    fields: dict[Any, Any] = field(default_factory=dict)


class Storage(NamedTuple):
    dtype: np.dtype
    size: int
    read: Callable[[int, int], np.ndarray]


class Tensor(NamedTuple):
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.storage.dtype

    def read(self) -> np.ndarray:
        """Only this view's part of the storage, which often holds the whole model."""
        values = self.storage.read(self.offset, extent(self.shape, self.strides, "a tensor"))
        return strided(values, self.shape, self.strides, "a tensor")


def parse(source: Source) -> object:
    """The file's value. Empty tensors and functions come back as `None`."""
    if source.head[:1].isdigit():
        return _Parser(Ascii(source)).run()
    try:
        return _Parser(Binary(source, long_bytes=8)).run()
    except Damaged:
        # The file does not say how wide the writer's C long was. A wrong width seldom ends at the file's end.
        narrow = Binary(source, long_bytes=4)
        with contextlib.suppress(Damaged):
            value = _Parser(narrow).run()
            if narrow.is_at_end:
                return value
        raise


class _Parser:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._budget = stream, Budget()
        self._seen: dict[int, Any] = {}

    def run(self) -> object:
        """Keeps its own stack, as real files nest deeper than Python recurses."""
        stack, value = [self._value()], None
        while stack:
            try:
                stack[-1].send(value)
            except StopIteration as finished:
                stack.pop()
                value = finished.value
                continue
            self._budget.spend()
            if len(stack) >= MAX_NESTING:
                raise Damaged(f"values nest deeper than the limit of {MAX_NESTING:,} levels")
            stack.append(self._value())
            value = None
        return value

    def _value(self) -> _Steps:
        kind = self._stream.integer()
        if kind == _NIL:
            return None
        if kind == _NUMBER:
            return self._stream.number()
        if kind == _STRING:
            return self._string()
        if kind == _BOOLEAN:
            return self._stream.integer() == 1
        if kind == _FUNCTION:
            return (yield from self._function())
        if kind not in (_TABLE, _OBJECT, *_SHARED_FUNCTIONS):
            raise Damaged(f"damaged, or holds a class with a format of its own: a value has type {kind}")
        index = self._stream.integer()
        if index not in self._seen:
            table = self._seen[index] = Table()  # known before it is filled, since it may hold itself
            if kind == _TABLE:
                yield from self._pairs(table, self._stream.integer())
            else:
                self._seen[index] = yield from self._object(table) if kind == _OBJECT else self._function()
        return self._seen[index]

    def _string(self) -> str:
        return self._stream.text(self._stream.integer()).decode("utf-8", "replace")

    def _function(self) -> _Steps:
        self._stream.text(self._stream.integer())
        yield  # its upvalues

    def _pairs(self, table: Table, count: int) -> _Steps:
        if count < 0:
            raise Damaged(f"a table has {count} entries")
        for _ in range(count):
            key = yield
            table.fields[key] = yield

    def _object(self, table: Table) -> _Steps:
        version = self._string()
        table.kind = self._string() if version.startswith("V ") else version
        if table.kind.startswith("torch."):
            name = table.kind.removeprefix("torch.").removeprefix("Cuda").removeprefix("Cl")
            if name.endswith("Tensor") and name.removesuffix("Tensor") in _ELEMENTS:
                return (yield from self._tensor())
            if name.endswith("Storage") and name.removesuffix("Storage") in _ELEMENTS:
                return self._storage(_ELEMENTS[name.removesuffix("Storage")])
        if table.kind == "tds.Hash":
            yield from self._pairs(table, self._stream.long())
        elif table.kind == "tds.Vec":
            for position in range(self._stream.long()):
                table.fields[position + 1.0] = yield
        else:
            if table.kind == "nn.DataParallelTable" and version in ("V 2", "V 3"):
                yield  # its GPUs come before its fields
            fields = yield
            table.fields = fields.fields if isinstance(fields, Table) else {}
        return table

    def _storage(self, element: str) -> Storage:
        dtype = self._stream.long_dtype if element == "long" else np.dtype(element)
        size = self._stream.long()
        return Storage(dtype, size, self._stream.elements(dtype, size))

    def _tensor(self) -> _Steps:
        rank = self._stream.integer()
        shape, strides = self._stream.longs(rank), self._stream.longs(rank)
        offset = self._stream.long() - 1
        storage = yield
        if rank == 0 or 0 in shape:
            return None
        if not isinstance(storage, Storage):
            raise Damaged("a tensor has no storage")
        count, width = extent(shape, strides, "a tensor"), storage.dtype.itemsize
        check_span(offset * width, count * width, storage.size * width, f"a tensor of shape {shape}")
        return Tensor(storage, offset, shape, strides)
