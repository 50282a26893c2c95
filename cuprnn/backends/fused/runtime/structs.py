"""The kernels' argument structs as ctypes classes, read from the sources, where each is written once."""

import ctypes
import functools
import re
from typing import Any

from cuprnn.backends.fused.runtime.compiler import KERNELS

_NUMBERS = {
    "Index": ctypes.c_int64,
    "Word": ctypes.c_uint32,
    "int": ctypes.c_int32,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}
_DECLARATION = re.compile(r"\s*(?:const )?([\w<>]+)(\*?) (.+)", re.DOTALL)


@functools.cache
def struct(file: str, name: str = "Arguments", **sizes: int) -> Any:
    """The struct `name` of `file` or of a shared header. `sizes` are the constants in its arrays' lengths."""
    fields = []
    for declaration in _body(file, name).split(";")[:-1]:
        kind, is_pointer, names = _DECLARATION.fullmatch(declaration).groups()  # type: ignore[union-attr]
        for field in names.split(","):
            own, *lengths = re.findall(r"\w+", field)
            member: Any = ctypes.c_uint64 if is_pointer else _NUMBERS.get(kind) or struct(file, kind, **sizes)
            for length in reversed(lengths):
                member = member * (int(length) if length.isdecimal() else sizes[length])
            fields.append((own, member))
    return _class(name, tuple(fields))


@functools.cache
def _class(name: str, fields: tuple[tuple[str, Any], ...]) -> Any:
    """Equal structs are one class, so that a value serves every kernel that takes it."""
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


@functools.cache
def _body(file: str, name: str) -> str:
    """Its data members, which come before its functions."""
    for path in (KERNELS / file, *sorted(KERNELS.glob("*.cuh"))):
        text = re.sub(r"//.*", "", path.read_text("utf-8"))
        if found := re.search(rf"struct {name} {{(.*?)(?:INLINE|}};)", text, re.DOTALL):
            return found[1]
    raise LookupError(name)
