"""LLVM IR as text, written with Python's operators.

The text is in SSA form and as it should run, so no optimiser has to go over it. Pointers are typed, which
every supported LLVM reads. Only numbers and this package's own words get into it.
"""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuprnn._cache import cached

_BITS = {"i1": 1, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64}


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def itemsize(self) -> int:
        return _BITS.get(self.element, 64) // 8

    def of(self, element: str) -> "Type":
        return Type(element, self.lanes)

    def times(self, lanes: int) -> "Type":
        return Type(self.element, lanes)


INT, WORD, POINTER, VOID = map(Type, ("i64", "i32", "i8*", "void"))

Word: TypeAlias = Any
"""A routine's 64-bit argument: a `Value` in generated code, and a number where Python writes it."""


def real(itemsize: int) -> Type:
    return Type("double" if itemsize == 8 else "float")


def _arithmetic(of_ints: str, of_floats: str = "", swapped: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        if self.type == POINTER:
            return self.function.emit(POINTER, f"getelementptr i8, {self}, {self.function.value(other)}")
        left, right = (self.like(other), self) if swapped else (self, self.like(other))
        name = of_floats if self.type.is_float else of_ints
        return self.function.emit(self.type, f"{name} {left}, {right.name}")

    return method


def _comparison(of_ints: str, of_floats: str) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        name = f"fcmp {of_floats}" if self.type.is_float else f"icmp {of_ints}"
        return self.function.emit(self.type.of("i1"), f"{name} {self}, {self.like(other).name}")

    return method


class Value:
    """A register or a constant. A pointer moves by bytes, `>>` is unsigned, and `//` and `<` are signed."""

    def __init__(self, function: "Function", kind: Type, name: str) -> None:
        self.function, self.type, self.name = function, kind, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swapped=True)
    __floordiv__, __lshift__, __rshift__ = map(_arithmetic, ("sdiv", "shl", "lshr"))
    __and__, __or__, __xor__ = map(_arithmetic, ("and", "or", "xor"))
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals, differs = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __neg__(self) -> "Value":
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def like(self, other: Any) -> "Value":
        return self.function.value(other, self.type)

    def intrinsic(self, name: str, *others: Any) -> "Value":
        suffix = f"v{self.type.lanes}" * bool(self.type.lanes) + f"f{8 * self.type.itemsize}"
        return self.function.intrinsic(f"{name}.{suffix}", self.type, self, *map(self.like, others))

    def times_plus(self, factor: Any, term: Any) -> "Value":
        """One fused instruction, where the CPU has it."""
        return self.intrinsic("fmuladd", factor, term)

    def choose(self, yes: Any, no: Any, kind: Type = INT) -> "Value":
        kind = next((each.type for each in (yes, no) if isinstance(each, Value)), kind)
        yes, no = (self.function.value(each, kind) for each in (yes, no))
        return self.function.emit(kind, f"select {self}, {yes}, {no}")

    def at_most(self, limit: Any) -> "Value":
        """NaN stays."""
        return (self.like(limit) < self).choose(limit, self)

    def at_least(self, limit: Any) -> "Value":
        return (self.like(limit) > self).choose(limit, self)

    def cast(self, how: str, kind: Type) -> "Value":
        return self if kind == self.type else self.function.emit(kind, f"{how} {self} to {kind}")

    @property
    def bits(self) -> "Value":
        return self.cast("bitcast", self.type.of(f"i{8 * self.type.itemsize}"))

    def any(self) -> "Value":
        """Of a vector of conditions."""
        return self.function.intrinsic(f"vector.reduce.or.v{self.type.lanes}i1", Type("i1"), self)

    def lane(self, index: Any) -> "Value":
        return self.function.emit(self.type.times(0), f"extractelement {self}, {self.function.value(index)}")

    def with_lane(self, index: Any, value: "Value") -> "Value":
        return self.function.emit(self.type, f"insertelement {self}, {value}, {self.function.value(index)}")

    def shuffled(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """These lanes of the two vectors laid end to end."""
        if list(lanes) == list(range(self.type.lanes)):
            return self
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.function.emit(
            self.type.times(len(lanes)), f"shufflevector {self}, {other or self}, {mask}"
        )

    def spread(self, lanes: int) -> "Value":
        """A scalar, or a vector of one, in every lane."""
        if self.type.lanes == lanes:
            return self
        single = (
            self if self.type.lanes else Value(self.function, self.type.times(1), "undef").with_lane(0, self)
        )
        return single.shuffled([0] * lanes)

    def opaque(self) -> "Value":
        """The same value, which LLVM will keep in a register and not work out again inside a loop."""
        return self.function.emit(self.type, f"freeze {self}")

    def pointing_to(self, kind: Type) -> "Value":
        return self.cast("bitcast", Type(f"{kind}*"))

    def load(self, kind: Type = INT) -> "Value":
        return self.function.emit(kind, f"load {kind}, {self.pointing_to(kind)}, align {kind.itemsize}")

    def entry(self, index: "Value", default: "Value") -> "Value":
        """Of a table of 64-bit words, which may be null."""
        return self.function.either(self.differs(0), lambda: [(self + index * 8).load()], [default])[0]

    def prefetch(self) -> None:
        """Into the second cache. The address need not be valid."""
        options = (self.function.value(each, WORD) for each in (0, 2, 1))
        self.function.intrinsic("prefetch.p0i8", VOID, self, *options)

    def store(self, value: Any) -> None:
        value = self.function.value(value)
        self.function.do(f"store {value}, {self.pointing_to(value.type)}, align {value.type.itemsize}")


class Loop:
    """`values` are what it carries from one round to the next."""

    def __init__(self, function: "Function", initial: Sequence[Any]) -> None:
        self._function, self._entry = function, function.block
        self._head, self._exit = function.label(), function.label()
        self._initial = [function.value(each) for each in initial]
        function.do(f"br label %{self._head}")
        function.begin(self._head)
        self._first_phi = len(function.lines)
        self.values = [function.emit(each.type, "phi") for each in self._initial]

    def leave_unless(self, condition: Value) -> None:
        body = self._function.label()
        self._function.do(f"br {condition}, label %{body}, label %{self._exit}")
        self._function.begin(body)

    def repeat(self, *following: Any, provided: Value | None = None) -> None:
        """End the body. What comes next runs after the loop."""
        function = self._function
        for line, (first, later) in enumerate(zip(self._initial, following, strict=True), self._first_phi):
            sources = f"[{first.name}, %{self._entry}], [{first.like(later).name}, %{function.block}]"
            function.lines[line] += f" {first.type} {sources}"
        back = f"label %{self._head}"
        function.do(f"br {provided}, {back}, label %{self._exit}" if provided else f"br {back}")
        function.begin(self._exit)


class Function:
    """Its `arguments` are values, and `pointer` is its address. It returns nothing."""

    def __init__(self, module: "Module", name: str, kinds: Sequence[Type]) -> None:
        self.module, self.name, self.block = module, name, "entry"
        self.arguments = [Value(self, kind, f"%a{index}") for index, kind in enumerate(kinds)]
        self.lines, self._entry = list[str](), list[str]()
        self._numbers = itertools.count()

    def __str__(self) -> str:
        head = f"define void @{self.name}({', '.join(map(str, self.arguments))}) #0 {{\nentry:"
        return "\n".join([head, *self._entry, *self.lines, "ret void\n}"])

    @property
    def pointer(self) -> str:
        return f"bitcast ({_signature(VOID, self.arguments)}* @{self.name} to i8*)"

    def value(self, value: Any, kind: Type = INT) -> Value:
        """A number as a constant. A sequence has one for each lane."""
        if isinstance(value, Value):
            return value
        if isinstance(value, Function):
            return Value(self, POINTER, value.pointer)
        return Value(self, kind, _constant(value, kind))

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def emit(self, kind: Type, instruction: str) -> Value:
        result = Value(self, kind, f"%v{next(self._numbers)}")
        self.lines.append(f"{result.name} = {instruction}")
        return result

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        """What is written here runs before everything else. It has no branch."""
        later, self.lines = self.lines, self._entry
        yield
        self.lines = later

    def local(self, nbytes: int) -> Value:
        """Room on the stack. Call it before any loop or branch."""
        return self.emit(POINTER, f"alloca i8, i64 {nbytes}, align 16")

    def call(self, callee: "Function | Value", *arguments: Any, result: Type = VOID) -> Value:
        values = [self.value(each) for each in arguments]
        if isinstance(callee, Function):
            return self._call(f"@{callee.name}", result, values)
        return self._call(callee.cast("bitcast", Type(f"{_signature(result, values)}*")).name, result, values)

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        kinds = ", ".join(str(each.type) for each in arguments)
        self.module.globals[f"declare {result} @llvm.{name}({kinds})"] = None
        return self._call(f"@llvm.{name}", result, arguments)

    def _call(self, name: str, result: Type, arguments: Sequence[Value]) -> Value:
        instruction = f"call {result} {name}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.emit(result, instruction)
        self.do(instruction)
        return Value(self, VOID, "")

    def leave(self) -> None:
        self.do("ret void")
        self.begin(self.label())

    def loop(self, *initial: Any) -> Loop:
        return Loop(self, initial)

    @contextlib.contextmanager
    def each(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """As `range`, with a positive step."""
        loop = self.loop(start)
        (index,) = loop.values
        loop.leave_unless(index < stop)
        yield index
        loop.repeat(index + step)

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self.label(), self.label()
        self.do(f"br {condition}, label %{body}, label %{after}")
        self.begin(body)
        yield
        self.do(f"br label %{after}")
        self.begin(after)

    def either(
        self, condition: Value, compute: Callable[[], Sequence[Value]], otherwise: Sequence[Any]
    ) -> list[Value]:
        """What `compute` gives, which runs only if the condition holds."""
        before = self.block
        with self.when(condition):
            found, inside = compute(), self.block
        return [
            self.emit(yes.type, f"phi {yes.type} [{yes.name}, %{inside}], [{yes.like(no).name}, %{before}]")
            for yes, no in zip(found, otherwise, strict=True)
        ]


class Module:
    def __init__(self) -> None:
        self.globals: dict[str, None] = {}
        self._functions: list[Function] = []

    def __str__(self) -> str:
        # Without the widths, LLVM halves AVX-512's vectors on some CPUs.
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        return "\n".join([*self.globals, *map(str, self._functions), attributes])

    def function(self, name: str, *kinds: Type) -> Function:
        self._functions.append(Function(self, name, kinds))
        return self._functions[-1]

    def table(self, user: Function, name: str, functions: Sequence[Function]) -> Value:
        """The address of an array of these functions' addresses."""
        kind = f"[{len(functions)} x i8*]"
        entries = ", ".join(f"i8* {each.pointer}" for each in functions)
        self.globals[f"@{name} = internal constant {kind} [{entries}]"] = None
        return Value(user, POINTER, f"bitcast ({kind}* @{name} to i8*)")


def read(record: Any, address: Value, pointers: Sequence[str]) -> Any:
    """A named tuple of the 64-bit words at this address."""
    kinds = [POINTER if name in pointers else INT for name in record._fields]
    return record(*((address + 8 * index).load(kind) for index, kind in enumerate(kinds)))


def write(address: Value, words: Sequence[Any]) -> None:
    for index, word in enumerate(words):
        (address + 8 * index).store(word)


def _signature(result: Type, arguments: Sequence[Value]) -> str:
    return f"{result} ({', '.join(str(each.type) for each in arguments)})"


def _constant(value: Any, kind: Type) -> str:
    if not kind.lanes:
        return _number(value, kind)
    if isinstance(value, Sequence):
        return f"<{', '.join(f'{kind.element} {_number(each, kind)}' for each in value)}>"
    return f"<{', '.join([f'{kind.element} {_number(value, kind)}'] * kind.lanes)}>"


def _number(value: Any, kind: Type) -> str:
    if kind == POINTER:
        return "null"
    if kind.is_float:
        return _float(float(value).hex(), kind.itemsize)
    half = 1 << _BITS[kind.element] - 1
    return str((int(value) + half) % (2 * half) - half)


@cached(1024)
def _float(spelt: str, itemsize: int) -> str:
    with np.errstate(all="ignore"):
        rounded = float(np.dtype(f"f{itemsize}").type(float.fromhex(spelt)))
    return f"0x{struct.pack('>d', rounded).hex()}"
