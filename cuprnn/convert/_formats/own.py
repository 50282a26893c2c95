"""cuprnn's own format: safetensors under PyTorch's names, with the spec and a version in its metadata.

Every version that was ever written must stay readable. A new field of `Spec` needs no new version,
as long as its default keeps the old meaning. A cell that is not built in has its class's name as `cell`, and
its traces as one more field.

Version 2 adds a list of specs for a `Stack`, and how the model is called. A file has the lowest version that
reads it right.
"""

import collections
import dataclasses
import json
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from cuprnn import _arrays
from cuprnn._compiler.stored import Limits
from cuprnn._errors import TraceError, Unsupported, format_bytes
from cuprnn._steps import step_of
from cuprnn.convert._assemble import Fields, check_shapes, from_named, weights_dtype
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import Damaged
from cuprnn.convert._network import in_sequence
from cuprnn.convert._state_dict import default_name
from cuprnn.convert._wiring import Mask, State, Wiring
from cuprnn.spec import TRACES, Spec, cell_name, is_built_in, plain_fields, restored_fields
from cuprnn.stack import Stack, StackSpec, parts_in
from cuprnn.weights import Weights

_VERSION = 2
_VERSION_KEY, _SPEC_KEY, _CALL_KEY = "cuprnn_format_version", "cuprnn_spec", "cuprnn_call"
_FIELDS = {field.name: field.default for field in dataclasses.fields(Spec)} | {TRACES: None}
_CALL_FIELDS = ("axes", "mask", "state", "last_only", "flips_y")  # of `Wiring`
_DTYPE_KEY = "cuprnn_dtype"  # for a cell without parameters
_FOR_PYTORCH = {"format": "pt"}
_MOST_TEXT = 90_000_000  # safetensors takes a header of 100 MB
_FREE_COUNT = 256  # of layers and of members, where no array vouches for them


def write(w: Weights | Stack, path: Path, called: Wiring) -> None:
    # safetensors ignores strides, and an ensemble's views have gaps.
    arrays = {name: np.asarray(view, order="C") for name, view in w.items()}
    # Through bytes, so that a full disk is an OSError like any other.
    path.write_bytes(safetensors.numpy.save(arrays, _FOR_PYTORCH | metadata_for(w, called)))


def write_npz(w: Weights | Stack, path: Path, called: Wiring) -> None:
    """The metadata is the archive's comment, which adds no key to the state dict."""
    comment = json.dumps(_FOR_PYTORCH | metadata_for(w, called)).encode()
    if len(comment) >> 16:
        raise Unsupported("an npz file has no room for the specs of so many parts; use .safetensors")
    with path.open("wb") as file:
        np.savez(file, **(w.to(dtype="float32") if w.dtype.name == "bfloat16" else w))  # npy has no bfloat16
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = comment


def metadata_for(w: Weights | Stack, called: Wiring) -> dict[str, str]:
    """Defaults are left out, so that an older cuprnn refuses only the files that use what it lacks."""
    limits = _shared_limits(sum(not is_built_in(part.spec) for part in parts_in(w)))
    specs = [_fields_of(part.spec, limits) for part in parts_in(w)]
    text = json.dumps(specs if isinstance(w, Stack) else specs[0])
    if len(text) > _MOST_TEXT:
        raise _too_large(w.spec, f"its constants take {format_bytes(len(text))}")
    call = {name: value for name in _CALL_FIELDS if (value := getattr(called, name))}
    call |= {name: value._asdict() for name, value in call.items() if isinstance(value, Mask | State)}
    is_plain = isinstance(w, Weights) and call in ({}, {"axes": "TBI"})
    metadata = {_VERSION_KEY: "1" if is_plain else "2", _SPEC_KEY: text}
    return (
        metadata | ({_CALL_KEY: json.dumps(call)} if call else {}) | ({} if w else {_DTYPE_KEY: w.dtype.name})
    )


def _shared_limits(own_cells: int) -> Limits:
    """Constants are compressed, so a small file of many parts could otherwise ask for any memory."""
    return Limits(constants=Limits().constants // max(own_cells, 1))


def _fields_of(spec: Spec, limits: Limits) -> Fields:
    fields = {name: value for name, value in plain_fields(spec).items() if value != _FIELDS[name]}
    try:
        restored_fields(fields, limits)
    except ValueError as error:
        raise _too_large(spec, str(error)) from None
    return fields


def _too_large(spec: Spec | StackSpec, why: str) -> Unsupported:
    what = f"the cell {cell_name(spec)}" if isinstance(spec, Spec) else "the Stack"
    return Unsupported(
        f"{what} is too large to be read back from a file: {why}. "
        "Make a large constant a parameter, under stop_gradient"
    )


def is_own(metadata: Mapping[str, str]) -> bool:
    return _VERSION_KEY in metadata or _SPEC_KEY in metadata


def contents(metadata: Mapping[str, str], arrays: Mapping[str, Stored]) -> Contents:
    """A `Stack`'s parts are its layers, and their names are those that their arrays start with."""
    _check_version(metadata)
    saved, dtypes = json.loads(metadata[_SPEC_KEY]), [array.dtype for array in arrays.values()]
    dtype = weights_dtype(*dtypes) if dtypes else _arrays.as_dtype(metadata.get(_DTYPE_KEY))
    if is_stack := isinstance(saved, list):
        layers = _parts(saved, arrays, dtype)
    else:
        layers = [_layer(_spec_of(saved, Limits()), arrays, dtype)]
    called = _called(json.loads(metadata.get(_CALL_KEY, "{}")))
    layers = in_sequence(layers, is_recorded=is_stack, axes=called.axes)
    if mask := called.mask:
        for index in range(len(layers))[: mask.parts or None]:  # only the first layer's x shows the mask
            layers[index] = layers[index].rewired(
                mask=mask._replace(value=None if index else mask.value, parts=0)
            )
    layers[0] = layers[0].rewired(state=called.state)
    layers[-1] = layers[-1].rewired(last_only=called.last_only, flips_y=called.flips_y)
    return Contents(layers, {}, is_stack=is_stack)


def _parts(saved: list[Fields], arrays: Mapping[str, Stored], dtype: np.dtype) -> list[Found]:
    if len(saved) > len(arrays) + _FREE_COUNT:
        raise Damaged(f"its stack has {len(saved)} parts, but it holds only {len(arrays)} arrays")
    groups = collections.defaultdict[str, dict[str, Stored]](dict)
    for name, array in arrays.items():
        index, _, own_name = name.partition(".")
        groups[index][own_name] = array
    limits = _shared_limits(sum(TRACES in fields for fields in saved))
    specs = StackSpec(_spec_of(fields, limits) for fields in saved)
    layers = [_layer(spec, groups.pop(str(index), {}), dtype, str(index)) for index, spec in enumerate(specs)]
    if groups:
        raise Damaged(f"it holds arrays for a part {next(iter(groups))!r}, which its stack lacks")
    return layers


def _layer(spec: Spec, arrays: Mapping[str, Stored], dtype: np.dtype, name: str = "") -> Found:
    _check_counts(spec, len(arrays))
    check_shapes(spec, {key: array.shape for key, array in arrays.items()})
    return Found(
        name or default_name(spec),
        spec,
        dtype,
        lambda: from_named(spec, {key: a.read() for key, a in arrays.items()}, dtype),
    )


def _check_counts(spec: Spec, arrays: int) -> None:
    """Before anything is laid out, since a short spec can ask for any number of layers."""
    layers = range(spec.num_layers)
    if spec.num_layers > arrays + _FREE_COUNT or (
        not is_built_in(spec) and sum(len(step_of(spec, layer).parameters) for layer in layers) > arrays
    ):
        raise Damaged(f"its spec has {spec.num_layers} layers, but it holds only {arrays} arrays")
    if not arrays and spec.ensemble > _FREE_COUNT:
        raise Damaged(f"its spec has {spec.ensemble} members, but it holds no arrays")


def _check_version(metadata: Mapping[str, str]) -> None:
    version = metadata.get(_VERSION_KEY, "")
    if not version.isdecimal() or int(version) < 1 or _SPEC_KEY not in metadata:
        raise Damaged("its cuprnn metadata lacks a format version or a spec")
    if int(version) > _VERSION:
        raise Unsupported(f"it has format version {version}; this cuprnn reads up to {_VERSION}. Upgrade it")


def _check_known(fields: Mapping[str, object], known: Collection[str], what: str) -> None:
    if unknown := [name for name in fields if name not in known]:
        raise Unsupported(f"its {what} has the field {unknown[0]!r}, which this cuprnn lacks. Upgrade it")


def _spec_of(fields: Fields, limits: Limits) -> Spec:
    _check_known(fields, _FIELDS, "spec")
    try:
        return Spec(**restored_fields(fields, limits))
    except (ValueError, TraceError) as error:
        raise Damaged(f"its spec is damaged or past a limit: {error}") from error


def _called(fields: dict[str, Any]) -> Wiring:
    _check_known(fields, _CALL_FIELDS, "call")
    kinds = {"mask": Mask, "state": State}
    called = Wiring(**fields | {name: kind(**fields[name]) for name, kind in kinds.items() if name in fields})
    match called.axes, called.mask or Mask(""), called.state or State(""), called.last_only, called.flips_y:
        case (
            str(axes),
            (str(), None | float() | int(), bool(), "zeros" | "repeated" | "reset", int(parts)),
            (str(), bool()),
            bool(),
            bool(),
        ) if sorted(axes) in ([], list("BIT")) and parts >= 0:
            return called
    raise Damaged(f"its record of how the model is called is damaged: {fields}")
