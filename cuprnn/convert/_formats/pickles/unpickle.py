"""Pickles as data. The opcodes are walked, and nothing that they name is imported or called.

`pickle.Unpickler` with stand-in classes would not do: it allocates what a damaged size or memo index
asks for, and hashes whatever it is given as a key.
"""

import math
import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, cast

from cuprnn.convert._guards import Budget, Damaged, check_depth, checked_shape

_HOLDS_OBJECTS = 1  # among the flags of a NumPy type
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
}


@dataclass(eq=False, slots=True)
class Inert:
    """A class or function that the pickle names, or the object that calling one would have made.

    Attributes:
        name: The dotted name of the class or function.
        args: What it would be called with.
        state: What the object's `__setstate__` or `__dict__` would get.
        items: What would be set or appended, if the object is a container.
    """

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[str, Any] = field(default_factory=dict)


PERSISTENT = "<persistent>"
"""The name of a reference to something outside the pickle. Its `args` are the reference."""


class Unpickled(NamedTuple):
    value: Any
    references: list[Inert]


def unpickle(stream: IO[bytes], end: int, budget: Budget, depth: int = 0) -> Unpickled:
    """The next pickle in `stream`, which is `end` bytes long. Keys become strings, and sets lists."""
    check_depth(depth)
    machine, bounded = _Machine(), cast("IO[bytes]", _Bounded(stream, end))
    for opcode, argument, _ in pickletools.genops(bounded):
        budget.spend()
        if opcode.name in _LITERALS:
            machine.stack.append(argument)
        else:
            machine.run(opcode.name, argument)
        if opcode.name == "BUILD" and machine.stack[-1].name.endswith("numpy_pickle.NumpyArrayWrapper"):
            wrapper = machine.stack[-1]
            array = _joblib_array(wrapper.state, bounded) or unpickle(stream, end, budget, depth + 1).value
            wrapper.name, wrapper.args, wrapper.state = array.name, array.args, array.state
    return Unpickled(machine.stack.pop(), machine.references)


def _joblib_array(header: dict[str, Any], stream: IO[bytes]) -> Inert | None:
    """joblib puts an array's bytes between the opcodes. For an array of objects, a whole pickle follows."""
    dtype, shape = header["dtype"], checked_shape(header["shape"], "an array of joblib's")
    code, (itemsize, _, flags) = dtype.args[0], dtype.state[5:8]
    if flags & _HOLDS_OBJECTS:
        return None
    if header.get("numpy_array_alignment_bytes") is not None:
        stream.read(stream.read(1)[0])
    data = stream.read(math.prod(shape) * (itemsize if itemsize >= 0 else abs(int(code[1:]))))
    return Inert("numpy._frombuffer", (data, dtype, shape, header["order"]))


class _Bounded:
    """Checks each length against the stream before anything is allocated for it."""

    def __init__(self, stream: IO[bytes], end: int) -> None:
        self._stream, self._end, self.readline = stream, end, stream.readline

    def read(self, count: int) -> bytes:
        if count > 8 and count > self._end - self._stream.tell():
            raise Damaged(f"truncated or damaged: a value of {count:,} bytes runs past the end of its pickle")
        return self._stream.read(count)


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.references: list[Inert] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "MARK":
                self._marks.append(len(stack))
            case "SETITEM" | "SETITEMS":
                self._set(self._take(2) if opcode == "SETITEM" else self._take_marked())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                self._append(self._take(1) if opcode == "APPEND" else self._take_marked())
            case "DICT":
                pairs = self._take_marked()
                stack.append({})
                self._set(pairs)
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "POP" if not self._marks or self._marks[-1] < len(stack):
                stack.pop()
            case "POP" | "POP_MARK":
                self._take_marked()
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                stack.append(self._make(opcode, argument))

    def _make(self, opcode: str, argument: Any) -> object:
        match opcode:
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "TUPLE":
                return tuple(self._take_marked())
            case "EMPTY_TUPLE":
                return ()
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(opcode[-1])))
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self._take_marked()
            case "EMPTY_DICT":
                return {}
            case "DUP":
                return self.stack[-1]
            case "GLOBAL":
                return Inert(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Inert(".".join(part[:200] for part in self._take(2)))
            case "EXT1" | "EXT2" | "EXT4":
                return Inert(f"<extension {argument}>")
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return called(*self._take(3 if opcode == "NEWOBJ_EX" else 2)[:2])
            case "INST":
                return Inert(argument.replace(" ", "."), tuple(self._take_marked()))
            case "OBJ":
                callee, *args = self._take_marked()
                return called(callee, tuple(args))
            case "BINPERSID" | "PERSID":
                reference = self.stack.pop() if opcode == "BINPERSID" else argument
                self.references.append(Inert(PERSISTENT, reference if type(reference) is tuple else ()))
                return self.references[-1]
        raise Damaged(f"its pickle uses {opcode}, for data that is not in the file")

    def _take(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        if count < 0 or start < 0:
            raise Damaged("its pickle takes a value that is not there")
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def _take_marked(self) -> list[Any]:
        return self._take(len(self.stack) - self._marks.pop())

    def _set(self, pairs: list[Any]) -> None:
        target = self.stack[-1].items if isinstance(self.stack[-1], Inert) else self.stack[-1]
        for key, value in zip(pairs[::2], pairs[1::2], strict=True):
            target[as_key(key, len(target))] = value

    def _append(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Inert):
            target.items.update({str(index): value for index, value in enumerate(values, len(target.items))})
        else:
            target.extend(values)


def called(callee: object, args: object) -> Inert:
    if not isinstance(callee, Inert) or not isinstance(args, tuple):
        raise Damaged("its pickle calls something that is no class or function")
    match callee:
        case Inert(name="<persistent>", args=("module", Inert() as cls, *_)):  # a legacy file's class
            callee = cls
    return Inert(callee.name, args)


def as_key(key: object, position: int) -> str:
    """A dictionary's key as part of a name. One that is no string or number goes by its position."""
    is_number = isinstance(key, float) or (isinstance(key, int) and key.bit_length() <= 64)
    return key if isinstance(key, str) else str(key) if is_number else f"#{position}"
