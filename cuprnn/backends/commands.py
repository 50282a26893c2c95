"""`CommandList`: native calls that are recorded once, and then run for any addresses, T and lengths.

A small layer takes less time than Python needs to describe it. But every argument that differs between calls
is `Affine` in a few variables. So the arguments lie ready in memory, and one native function brings those
words up to date and makes the calls. No stream is captured.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from cuprnn._cache import cached
from cuprnn.backends import jit
from cuprnn.backends.affine import Affine, Number, substituted

Struct = TypeVar("Struct", bound=ctypes.Structure)
Fail = Callable[[int, list[int]], None]
"""Told of a status that is not 0, and of the call's arguments. It raises, or mends the matter."""

_MOST_ARGUMENTS, _WORD, _STATUS = 16, 2**64 - 1, 2**32 - 1
_CALL = ctypes.c_uint64 * (2 + _MOST_ARGUMENTS)
_CALL_BYTES = ctypes.sizeof(_CALL)
_NESTED = dict, tuple, list
_MOST_CALLS = 64  # between two looks at Python's signals


class Recorder:
    """Collects the calls. An argument, and a field of a struct, may be `Affine` if it has 64 bits.

    Args:
        known: Further variables, in terms of those that a run is given.
    """

    def __init__(self, known: Mapping[Hashable, Number]) -> None:
        self._known = known
        self.words: dict[int, Affine] = {}  # by address
        self.commands: list[tuple[int, Sequence[Number], Fail | None] | Callable[[Any], None]] = []
        self.kept: list[object] = []

    def call(self, function: int, *arguments: Number, fail: Fail | None = None) -> None:
        """A C function of integers and pointers. Without `fail`, its result is not looked at."""
        self.commands.append((function, arguments, fail))

    def python(self, work: Callable[[Any], None]) -> None:
        """It gets the run's context."""
        self.commands.append(work)

    def keep(self, value: Any) -> int:
        """The address of a ctypes object, which lives as long as the list."""
        self.kept.append(value)
        return ctypes.addressof(value)

    def struct(self, kind: type[Struct], **fields: object) -> Struct:
        """Inner structs are dicts or tuples, and arrays are lists."""
        made = kind()
        self.fill(kind, self.keep(made), fields)
        return made

    def array(self, *values: Number) -> int:
        """The address of so many words."""
        made = (ctypes.c_uint64 * len(values))()
        address = self.keep(made)
        for index, value in enumerate(values):
            if isinstance(value, Affine):
                self.fill(ctypes.c_uint64, address + 8 * index, value)
            elif value:
                made[index] = value
        return address

    def fill(self, kind: Any, address: int, value: Any) -> None:
        """The memory holds zeros, and so do most fields, which is why those are passed over."""
        if type(value) is Affine and type(value := substituted(value, self._known)) is Affine:
            assert ctypes.sizeof(kind) == 8
            self.words[address] = value
        elif not isinstance(value, _NESTED):
            kind.from_address(address).value = value
        else:
            parts = _parts_of(kind)
            for key, own in value.items() if isinstance(value, dict) else enumerate(value):
                own_kind, offset = parts[key]
                if own:
                    self.fill(own_kind, address + offset, own)


class CommandList:
    """Threads may run it at once: each then gets a recording of its own.

    Args:
        variables: In the order in which `run` gets their values, each from 0 to 2**64 − 1.
        record: It is first called by the first run.
        known: As for `Recorder`.
    """

    def __init__(
        self,
        variables: Sequence[Hashable],
        record: Callable[[Recorder], None],
        known: Mapping[Hashable, Number] = {},
    ) -> None:
        self._variables, self._record, self._known = variables, record, known
        self._pack = struct.Struct(f"{len(variables)}Q").pack
        self._idle: list[_Recording] = []

    def run(self, values: Sequence[int], context: object = None) -> None:
        try:
            recording = self._idle.pop()
        except IndexError:
            recording = None
        recording = recording or self._recorded()  # out here, so that its errors are not chained to that one
        packed, native = self._pack(*values), recording.native
        for segment, work in recording.segments:
            if failed := native(segment, packed):
                recording.recover(failed, segment)
            if work:
                work(context)
        self._idle.append(recording)

    def prepare(self) -> None:
        """Record now, and not in the next run."""
        if not self._idle:
            self._idle.append(self._recorded())

    def _recorded(self) -> "_Recording":
        self._record(recorder := Recorder(self._known))
        return _Recording(recorder, self._variables)


class _Recording:
    """The tables of `commands.ll`.

    Attributes:
        segments: The address of each, and the Python that follows it. The first patches every word.
    """

    def __init__(self, recorder: Recorder, variables: Sequence[Hashable]) -> None:
        self.native, self._kept = _native(), recorder  # it owns what the calls point to
        calls = [each for each in recorder.commands if not callable(each)]
        self._fails = [fail for *_, fail in calls]
        rows = [[function, _STATUS * bool(fail), *arguments] for function, arguments, fail in calls]
        self._calls = (_CALL * len(rows))()
        start = ctypes.addressof(self._calls)
        for index, row in enumerate(rows):
            recorder.fill(_CALL, start + index * _CALL_BYTES, row)

        # Unsigned arithmetic wraps, which gives negative factors their meaning.
        places, terms = {name: place for place, name in enumerate(variables)}, []
        for address, word in recorder.words.items():
            for index, (name, factor) in enumerate(word.terms.items()):
                keep, constant = (_WORD, 0) if index else (0, word.constant & _WORD)
                terms.append((address, keep, constant, factor & _WORD, places[name]))
        self._terms = np.array(terms, np.uint64)
        patches = self._terms.ctypes.data, self._terms.ctypes.data + self._terms.nbytes

        self.segments: list[tuple[int, Callable[[Any], None] | None]] = []
        end = start
        for command in [*recorder.commands, None]:
            end += _CALL_BYTES * isinstance(command, tuple)
            if not isinstance(command, tuple) or end - start == _MOST_CALLS * _CALL_BYTES:
                work = command if callable(command) else None
                self.segments.append((recorder.array(*patches, start, end), work))
                patches, start = (0, 0), end

    def recover(self, failed: int, segment: int) -> None:
        """Tell of a call's status, and make the segment's remaining calls."""
        rest = (ctypes.c_uint64 * 4)(0, 0, 0, (ctypes.c_uint64 * 4).from_address(segment)[3])
        while failed:
            index = (failed - ctypes.addressof(self._calls)) // _CALL_BYTES
            call, fail = self._calls[index], self._fails[index]
            status, call[1], rest[2] = call[1], _STATUS, failed + _CALL_BYTES
            assert fail is not None
            fail(status, call[2:])
            failed = self.native(rest, None)


@cached(512)
def _parts_of(kind: Any) -> dict[int | str, tuple[Any, int]]:
    """The type and offset of each element of an array, or of a struct's field by its number and its name."""
    if not hasattr(kind, "_fields_"):
        size = ctypes.sizeof(kind._type_)
        return {index: (kind._type_, index * size) for index in range(kind._length_)}
    named = {name: (own, getattr(kind, name).offset) for name, own in kind._fields_}
    return {**named, **dict(enumerate(named.values()))}


def address_of(function: Any) -> int:
    """Of a function in a ctypes library."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _native() -> Any:
    code = jit.Code(Path(__file__).with_suffix(".ll").read_text("utf-8"))
    address = code.address("run")
    code.keep_for_ever()
    return ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p, ctypes.c_char_p)(address)
