"""One `TensorProto` as an array, with its size checked first and its external file kept to the folder."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from cuprnn.convert._found import dtype_named
from cuprnn.convert._guards import Damaged, array_from, checked_shape
from cuprnn.convert._paths import Location, inside, read_span
from cuprnn.convert._source import Source

Attributes: TypeAlias = Mapping[str, Any]
"""A node's, by name: numbers, bytes, tensors, and lists of those."""


def dtype_for(code: int) -> np.dtype | None:
    """The type that ONNX numbers so, or `None` for strings and for types narrower than a byte."""
    if code == TensorProto.BFLOAT16:
        return dtype_named("bfloat16")
    if code not in range(1, TensorProto.BFLOAT16):
        return None
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    return None if dtype.hasobject else dtype


def _dtype_of(proto: TensorProto) -> np.dtype:
    dtype = dtype_for(proto.data_type)
    if dtype is None:
        raise Damaged(f"tensor {proto.name!r} has ONNX's data type {proto.data_type}, which is not read")
    return dtype


def nbytes_of(proto: TensorProto) -> int:
    return _dtype_of(proto).itemsize * math.prod(checked_shape(list(proto.dims), f"tensor {proto.name!r}"))


def external_file(proto: TensorProto, source: Source) -> Location | None:
    if proto.data_location != proto.EXTERNAL:
        return None
    return inside(source.path.parent, _external(proto).get("location", ""))


def read(proto: TensorProto, source: Source) -> np.ndarray:
    what, nbytes, dtype = f"tensor {proto.name!r}", nbytes_of(proto), _dtype_of(proto)
    if (path := external_file(proto, source)) is not None:
        offset = int(_external(proto).get("offset", 0))
        if int(_external(proto).get("length", nbytes)) != nbytes:
            raise Damaged(f"{what} has a length in {path.name} that does not fit its shape")
        return array_from(read_span(path, offset, nbytes, what), dtype, list(proto.dims), what)
    if proto.HasField("raw_data"):
        return array_from(proto.raw_data, dtype, list(proto.dims), what)
    if proto.data_type == TensorProto.BFLOAT16:  # onnx gives these as bfloat16 only from 1.19 on
        return array_from(np.array(proto.int32_data, np.uint16).tobytes(), dtype, list(proto.dims), what)
    return numpy_helper.to_array(proto)


def _external(proto: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.external_data}
