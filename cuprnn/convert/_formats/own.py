"""cuprnn's own format: safetensors under PyTorch's names, with the spec and a version in its metadata.

Every version that was ever written must stay readable. A new field of `Spec` needs no new version,
as long as its default keeps the old meaning. A cell that is not built in has its class's name as `cell`, and
its traces as one more field.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from cuprnn import _arrays
from cuprnn._compiler.stored import Limits
from cuprnn._errors import TraceError, Unsupported, format_bytes
from cuprnn.convert._assemble import check_shapes, from_named, weights_dtype
from cuprnn.convert._found import Contents, Found, LayerInfo, Stored
from cuprnn.convert._guards import Damaged
from cuprnn.convert._state_dict import default_name
from cuprnn.spec import TRACES, Spec, cell_name, is_built_in, plain_fields, restored_fields, step_of
from cuprnn.weights import Weights

_VERSION = 1
_VERSION_KEY, _SPEC_KEY = "cuprnn_format_version", "cuprnn_spec"
_FIELDS = {field.name: field.default for field in dataclasses.fields(Spec)} | {TRACES: None}
_DTYPE_KEY = "cuprnn_dtype"  # for a cell without parameters
_MOST_TEXT = 90_000_000  # safetensors takes a header of 100 MB
_FREE_COUNT = 256  # of layers and of members, where no array vouches for them


def write(w: Weights, path: Path) -> None:
    metadata = metadata_for(w.spec) | ({} if w else {_DTYPE_KEY: w.dtype.name})
    # safetensors ignores strides, and an ensemble's views have gaps.
    arrays = {name: np.asarray(view, order="C") for name, view in w.items()}
    # Through bytes, so that a full disk is an OSError like any other.
    path.write_bytes(safetensors.numpy.save(arrays, metadata))


def metadata_for(spec: Spec) -> dict[str, str]:
    """Defaults are left out, so that an older cuprnn refuses only the files that use what it lacks."""
    fields = {name: value for name, value in plain_fields(spec).items() if value != _FIELDS[name]}
    text = json.dumps(fields)
    try:
        if len(text) > _MOST_TEXT:
            raise ValueError(f"its constants take {format_bytes(len(text))}")
        restored_fields(fields, Limits())
    except ValueError as error:
        raise Unsupported(
            f"the cell {cell_name(spec)} is too large to be read back from a file: {error}. "
            "Make a large constant a parameter, under stop_gradient"
        ) from None
    return {"format": "pt", _VERSION_KEY: str(_VERSION), _SPEC_KEY: text}


def is_own(metadata: Mapping[str, str]) -> bool:
    return _VERSION_KEY in metadata or _SPEC_KEY in metadata


def contents(metadata: Mapping[str, str], arrays: Mapping[str, Stored]) -> Contents:
    spec = _spec_in(metadata)
    _check_counts(spec, len(arrays))
    check_shapes(spec, {name: array.shape for name, array in arrays.items()})
    dtypes = [array.dtype for array in arrays.values()]
    dtype = weights_dtype(*dtypes) if dtypes else _arrays.as_dtype(metadata.get(_DTYPE_KEY))
    info = LayerInfo(default_name(spec), spec, dtype)
    found = Found(info, lambda: from_named(spec, {k: a.read() for k, a in arrays.items()}, dtype))
    return Contents([found], {})


def _check_counts(spec: Spec, arrays: int) -> None:
    """Before anything is laid out, since a short spec can ask for any number of layers."""
    layers = range(spec.num_layers)
    if spec.num_layers > arrays + _FREE_COUNT or (
        not is_built_in(spec) and sum(len(step_of(spec, layer).parameters) for layer in layers) > arrays
    ):
        raise Damaged(f"its spec has {spec.num_layers} layers, but it holds only {arrays} arrays")
    if not arrays and spec.ensemble > _FREE_COUNT:
        raise Damaged(f"its spec has {spec.ensemble} members, but it holds no arrays")


def _spec_in(metadata: Mapping[str, str]) -> Spec:
    version = metadata.get(_VERSION_KEY, "")
    if not version.isdecimal() or int(version) < 1 or _SPEC_KEY not in metadata:
        raise Damaged("its cuprnn metadata lacks a format version or a spec")
    if int(version) > _VERSION:
        raise Unsupported(f"it has format version {version}; this cuprnn reads up to {_VERSION}. Upgrade it")
    fields = json.loads(metadata[_SPEC_KEY])
    if unknown := [name for name in fields if name not in _FIELDS]:
        raise Unsupported(f"its spec has the field {unknown[0]!r}, which this cuprnn lacks. Upgrade it")
    try:
        return Spec(**restored_fields(fields, Limits()))
    except (ValueError, TraceError) as error:
        raise Damaged(f"its spec is damaged or past a limit: {error}") from error
