"""The records from which PyTorch and NumPy rebuild an array, read as descriptions of one."""

import contextlib
import io
import math
import re
from typing import Any, Literal

import numpy as np

from cuprnn._arrays import DType
from cuprnn.convert._formats.pickles.storages import Container, Storage, from_stream, storage_of
from cuprnn.convert._formats.pickles.unpickle import Inert, called
from cuprnn.convert._formats.quantisation import dequantised
from cuprnn.convert._found import Stored, dtype_named
from cuprnn.convert._guards import (
    Budget,
    Expansion,
    array_from,
    check_depth,
    check_expansion,
    check_span,
    checked_shape,
    extent,
    strided,
)

_PLAIN_NUMBERS = re.compile(r"[biufc]\d{1,2}")
_WRAPPERS = (
    *("Parameter", "Variable", "_rebuild_parameter", "_rebuild_parameter_with_state"),
    *("_rebuild_device_tensor_from_numpy", "_rebuild_device_tensor_from_cpu_tensor"),
)


class Records:
    """Reads one file's records. Views can repeat a storage at will, so their total size has a limit."""

    def __init__(self, file_size: int, budget: Budget) -> None:
        self._budget, self._expansion = budget, Expansion(file_size)
        self.quantised: set[Stored] = set()

    def array(self, record: object, container: Container, name: str, depth: int = 0) -> Stored | None:
        """The array that `record` stands for, if it stands for a dense one of numbers."""
        check_depth(depth)
        if not isinstance(record, Inert):
            return None
        library, function = record.name.partition(".")[0], record.name.rpartition(".")[2]
        match library, function, record.args:
            case "torch", "_rebuild_tensor" | "_rebuild_tensor_v2", (_, _, _, _, *rest):
                return self._tensor(record.args, None, rest[2:], container, name)
            case "torch", "_rebuild_tensor_v3", (_, _, _, _, _, _, Inert(name=dtype), *flags):
                known = _newer_dtype(dtype.removeprefix("torch."))
                return None if known is None else self._tensor(record.args, known, flags, container, name)
            case "torch", "_rebuild_qtensor", (storage, _, _, _, scheme, *_) if _is_whole_bytes(storage):
                steps = self._tensor(record.args, None, [], container, name)
                return self._dequantised(steps, scheme, container, name)
            case "torch", "_rebuild_from_type" | "_rebuild_from_type_v2", (rebuild, _, args, _):
                return self.array(called(rebuild, args), container, name, depth + 1)
            case "torch", _, args if function in _WRAPPERS:
                inner = args or record.state  # before 0.4, a parameter's tensor came first in its state
                return self.array(inner[0], container, name, depth + 1) if type(inner) is tuple else None
            case "numpy", "_frombuffer", (data, dtype, shape, "C" | "F" as order):
                return self._ndarray(data, dtype, shape, order, name)
            case "numpy", "_reconstruct", _ if type(record.state) is tuple and len(record.state) == 5:
                _, shape, dtype, by_column, data = record.state
                return self._ndarray(data, dtype, shape, "F" if by_column else "C", name)
        return None

    def _tensor(
        self, args: tuple[object, ...], given: DType | None, flags: list[Any], container: Container, name: str
    ) -> Stored:
        reference, offset, shape, strides = args[:4]
        match reference:
            case Inert(name="torch.storage._load_from_bytes", args=(payload,)):  # from `pickle.dump`
                data = self._bytes(payload)
                container = from_stream(io.BytesIO(data), len(data), self._budget)
                reference = container.value
        storage = storage_of(reference)
        storage = storage if given is None else storage._replace(dtype=given)
        array = self.view(storage, offset, shape, strides, container, name)
        pending = flags[0] if flags and isinstance(flags[0], dict) else {}

        def read() -> np.ndarray:
            values: np.ndarray = array.read().conj() if pending.get("conj") else array.read()
            return -values if pending.get("neg") else values

        return array._replace(read=read)

    def _dequantised(self, steps: Stored, scheme: tuple[Any, ...], container: Container, name: str) -> Stored:
        """A scale and a zero point for the whole tensor, or for each index of one axis."""
        _, scale, zero, *axis = scheme
        shape = [-1 if [at] == axis else 1 for at in range(len(steps.shape))]

        def spread(record: Any) -> np.ndarray:
            stored = self.array(record, container, name)
            return np.reshape(stored.read() if stored else float(record), shape)

        array = Stored(
            steps.shape, np.dtype("float32"), lambda: dequantised(steps.read(), spread(scale), spread(zero))
        )
        self.quantised.add(array)
        return array

    def view(
        self, storage: Storage, offset: Any, shape: Any, strides: Any, container: Container, name: str
    ) -> Stored:
        """A tensor as a view of a storage, checked against that storage's size."""
        dtype = storage.dtype
        shape, count = checked_shape(shape, name), extent(shape, strides, name)
        start = sum(checked_shape((storage.offset, offset), name)) * dtype.itemsize
        nbytes = count * dtype.itemsize
        if count:
            check_span(start, nbytes, container.size(storage.key), name)
        check_expansion(math.prod(shape) * dtype.itemsize, nbytes, name)

        def read() -> np.ndarray:
            self._expansion.spend(math.prod(shape) * dtype.itemsize, "its tensors")
            vector = np.frombuffer(container.read(storage.key, start, nbytes) if count else b"", dtype)
            return strided(vector.byteswap() if container.big_endian else vector, shape, strides, name)

        return Stored(shape, dtype, read)

    def _ndarray(
        self, payload: object, dtype: object, shape: object, order: Literal["C", "F"], name: str
    ) -> Stored | None:
        match dtype:
            case Inert(args=(str() as code, *_), state=(_, "<" | ">" | "|" as byte_order, *_)):
                if _PLAIN_NUMBERS.fullmatch(code):
                    array = array_from(self._bytes(payload), byte_order + code, shape, name, order)
                    return Stored.of(array)
        return None

    def _bytes(self, payload: Any) -> bytes:
        """Python 2 wrote bytes as text, and protocol 2 writes a call that encodes text."""
        if isinstance(payload, Inert):
            payload = payload.args[0] if payload.args else b""
        self._expansion.spend(len(payload), "its tensors")
        return payload.encode("latin-1") if isinstance(payload, str) else bytes(memoryview(payload))


def _is_whole_bytes(storage: Any) -> bool:
    """The narrowest quantised types pack several values into a byte."""
    return not re.search(r"\dx\dStorage", storage.args[1].name)


def _newer_dtype(name: str) -> DType | None:
    """Only the newer types are given by name. ml_dtypes has PyTorch's names for the 8-bit floats."""
    with contextlib.suppress(TypeError):  # NumPy lacks it
        return dtype_named(name) if re.fullmatch(r"u?int(16|32|64)|float8_\w+", name) else None
    return None
