import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cuprnn.backends.affine import variable
from cuprnn.backends.commands import CommandList, address_of

pytest.importorskip("llvmlite")

A, B = variable("a"), variable("b")


def native(recorder, function, count):
    callback = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * count)(function)
    recorder.kept.append(callback)
    return address_of(callback)


def test_arguments_and_structs_follow_the_variables():
    class Pair(ctypes.Structure):
        _fields_ = (("small", ctypes.c_int32), ("words", ctypes.c_int64 * 2))

    def record(recorder):
        pair = recorder.struct(Pair, small=7, words=[A - B * 3, variable("c")])
        recorder.call(native(recorder, lambda *found: seen.append(found) or 0, 16), *range(15), A * 2 + B + 1)
        recorder.python(lambda context: seen.append((context, pair.small, *pair.words)))

    seen, commands = [], CommandList(["a", "b"], record, {"c": B + 10})
    commands.run([1, 2], "first")
    commands.run([2**40, 0], "second")
    assert seen == [(*range(15), 5), ("first", 7, -5, 12), (*range(15), 2**41 + 1), ("second", 7, 2**40, 10)]


def test_a_failure_that_is_mended_leaves_no_call_out_and_none_twice():
    def record(recorder):
        function = native(recorder, lambda index: seen.append(index) or -(index % 50 == 49), 1)
        for index in range(200):
            recorder.call(function, A + index, fail=lambda status, words: seen.append((status, words[0])))

    seen, commands = [], CommandList(["a"], record)
    for _ in range(2):
        commands.run([0])
        assert seen == [each for i in range(200) for each in [i, (2**32 - 1, i)][: 1 + (i % 50 == 49)]]
        seen.clear()


def test_a_failure_that_raises_stops_the_list():
    def fail(status, words):
        raise RuntimeError(status)

    def record(recorder):
        recorder.call(native(recorder, lambda status: status, 1), A, fail=fail)
        recorder.python(seen.append)

    seen, commands = [], CommandList(["a"], record)
    with pytest.raises(RuntimeError, match="3"):
        commands.run([3], "refused")
    commands.run([0], "run")
    assert seen == ["run"]


def test_threads_do_not_see_each_others_arguments():
    def fill(value):
        array = np.zeros(1 << 16, np.uint8)
        commands.run([array.ctypes.data, value])
        return set(array.tolist())

    def record(recorder):
        for start in range(0, 1 << 16, 1 << 9):
            recorder.call(address_of(ctypes.memset), A + start, B, 1 << 9)

    commands = CommandList(["a", "b"], record)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fill, range(40))) == [{value} for value in range(40)]
