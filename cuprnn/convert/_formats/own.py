"""cuprnn's own format: safetensors under PyTorch's names, with the spec and a version in its metadata.

Every version that was ever written must stay readable. A new field of `Spec` needs no new version,
as long as its default keeps the old meaning.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.numpy

from cuprnn._errors import Unsupported
from cuprnn.convert._assemble import check_shapes, from_named, weights_dtype
from cuprnn.convert._found import Contents, Found, LayerInfo, Stored
from cuprnn.convert._guards import Damaged
from cuprnn.convert._state_dict import default_name
from cuprnn.spec import Spec
from cuprnn.weights import Weights

_VERSION = 1
_VERSION_KEY, _SPEC_KEY = "cuprnn_format_version", "cuprnn_spec"
_FIELDS = {field.name: field.default for field in dataclasses.fields(Spec)}


def write(w: Weights, path: Path) -> None:
    # Through bytes, so that a full disk is an OSError like any other.
    path.write_bytes(safetensors.numpy.save(dict(w), metadata_for(w.spec)))


def metadata_for(spec: Spec) -> dict[str, str]:
    """Defaults are left out, so that an older cuprnn refuses only the files that use what it lacks."""
    fields = {name: value for name, value in vars(spec).items() if value != _FIELDS[name]}
    return {"format": "pt", _VERSION_KEY: str(_VERSION), _SPEC_KEY: json.dumps(fields)}


def is_own(metadata: Mapping[str, str]) -> bool:
    return _VERSION_KEY in metadata or _SPEC_KEY in metadata


def contents(metadata: Mapping[str, str], arrays: Mapping[str, Stored]) -> Contents:
    spec = _spec_in(metadata)
    if spec.num_layers > len(arrays):
        raise Damaged(f"its spec has {spec.num_layers} layers, but it holds only {len(arrays)} arrays")
    check_shapes(spec, {name: array.shape for name, array in arrays.items()})
    info = LayerInfo(default_name(spec), spec, weights_dtype(*(array.dtype for array in arrays.values())))
    return Contents([Found(info, lambda: from_named(spec, {k: a.read() for k, a in arrays.items()}))], {})


def _spec_in(metadata: Mapping[str, str]) -> Spec:
    version = metadata.get(_VERSION_KEY, "")
    if not version.isdecimal() or int(version) < 1 or _SPEC_KEY not in metadata:
        raise Damaged("its cuprnn metadata lacks a format version or a spec")
    if int(version) > _VERSION:
        raise Unsupported(f"it has format version {version}; this cuprnn reads up to {_VERSION}. Upgrade it")
    fields = json.loads(metadata[_SPEC_KEY])
    if unknown := [name for name in fields if name not in _FIELDS]:
        raise Unsupported(f"its spec has the field {unknown[0]!r}, which this cuprnn lacks. Upgrade it")
    return Spec(**fields)
