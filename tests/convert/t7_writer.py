"""Writes Python values as Torch7 does, for the tests of the reader."""

import struct
from dataclasses import dataclass

import numpy as np

TYPES = {"float16": "Half", "float32": "Float", "float64": "Double", "uint8": "Byte", "int64": "Long"}


@dataclass(eq=False)
class Object:
    """An instance of a class, which writes `parts` in turn. Most write one table."""

    kind: str
    parts: list
    version: str | None = "V 1"


@dataclass
class Longs:
    values: tuple


@dataclass
class Int:
    value: int


@dataclass(eq=False)
class Function:
    code: int
    upvalues: list


def module(kind, **fields):
    return Object(kind, [fields])


def storage(values, prefix=None):
    return Object(
        f"torch.{prefix or TYPES[values.dtype.name]}Storage", [Longs((values.size,)), values.ravel().data]
    )


def view(store, offset, shape, strides):
    kind = store.kind.replace("Storage", "Tensor")
    return Object(kind, [Int(len(shape)), Longs(shape), Longs(strides), Longs((offset + 1,)), store])


def tensor(array, prefix=None):
    array = np.ascontiguousarray(array)
    return view(storage(array, prefix), 0, array.shape, [step // array.itemsize for step in array.strides])


def dumps(value, mode="binary"):
    """`mode` is "binary", "binary32" (4-byte longs) or "ascii"."""
    out, indices = bytearray(), {}
    long = "i" if mode == "binary32" else "q"

    def numbers(code, *values):
        if mode != "ascii":
            out.extend(struct.pack(f"<{len(values)}{code}", *values))
        elif values:
            out.extend(" ".join(map(repr, values)).encode() + b"\n")

    def raw(data):
        out.extend(data + b"\n" * (mode == "ascii" and len(data) > 0))

    def string(data):
        numbers("i", len(data))
        raw(data)

    def is_new(code, value):
        new = id(value) not in indices
        numbers("i", code)
        numbers("i", indices.setdefault(id(value), (len(indices) + 1, value))[0])
        return new

    def write(value):
        match value:
            case None:
                numbers("i", 0)
            case bool():
                numbers("i", 5)
                numbers("i", int(value))
            case int() | float():
                numbers("i", 1)
                numbers("d", value)
            case str():
                numbers("i", 2)
                string(value.encode())
            case Int():
                numbers("i", value.value)
            case Longs():
                numbers(long, *value.values)
            case memoryview() if value.itemsize == 1:
                raw(value.tobytes())
            case memoryview():
                numbers(long if value.format in "lq" else value.format, *np.asarray(value).tolist())
            case np.ndarray():
                write(tensor(value))
            case Function():
                if value.code == 6:
                    numbers("i", 6)
                if value.code == 6 or is_new(value.code, value):
                    string(b"\x1bLJ\x02\n not to be run")
                    write(value.upvalues)
            case Object() if is_new(4, value):
                for word in filter(None, (value.version, value.kind)):
                    string(word.encode())
                for part in value.parts:
                    write(part)
            case dict() | list() if is_new(3, value):
                numbers("i", len(value))
                for key, entry in value.items() if isinstance(value, dict) else enumerate(value, start=1):
                    write(key)
                    write(entry)

    write(value)
    return bytes(out)
