"""Writes Python values as BSON.jl and JLD2 do, for the tests of the readers.

A `dict` inside the top one is a named tuple, a `tuple` a tuple, and a `list` a vector.
"""

import io
from dataclasses import dataclass

import numpy as np
import pytest

JLD2_HEADER = b"HDF5-based Julia Data Format, version 0.1.1\x00"


@dataclass(eq=False)
class Struct:
    kind: str
    fields: dict
    mutable: bool = False


class Dict(dict):
    """A `Dict{String, Any}`."""


def function(name):
    return Struct(f"Base.#{name}", {})


def as_bson(values):
    bson = pytest.importorskip("bson")
    shared, refs = [], {}

    def datatype(name, *params):
        return {"tag": "datatype", "name": name.split("."), "params": list(params)}

    def struct(of, fields):
        shared.append(of)
        of = {"tag": "backref", "ref": len(shared)}
        return {"tag": "struct", "type": of, "data": list(map(lower, fields))}

    def lower(value):
        match value:
            case np.ndarray():
                kind = datatype(f"Core.{value.dtype.name.title().replace('Bf', 'BF')}")
                return {"tag": "array", "type": kind, "size": list(value.shape), "data": value.tobytes("F")}
            case Struct(mutable=True):
                if value not in refs:
                    shared.append(None)
                    refs[value] = len(shared)
                    shared[refs[value] - 1] = struct(datatype(value.kind), value.fields.values())
                return {"tag": "backref", "ref": refs[value]}
            case Struct():
                return struct(datatype(value.kind), value.fields.values())
            case Dict():
                return struct(datatype("Main.Base.Dict"), [list(value), list(value.values())])
            case dict():
                keys = {"tag": "tuple", "data": [{"tag": "symbol", "name": key} for key in value]}
                return struct(datatype("Core.NamedTuple", keys), value.values())
            case tuple():
                return {"tag": "tuple", "data": list(map(lower, value))}
            case list():
                return list(map(lower, value))
        return value

    return bson.encode({name: lower(value) for name, value in values.items()} | {"_backrefs": shared})


def as_jld2(values, lists_all_fields=False, **storage):
    """`lists_all_fields` gives types the attributes of JLD2 0.4.54 and later."""
    h5py = pytest.importorskip("h5py")
    stream, refs = io.BytesIO(), {}
    julia_type = np.dtype([("name", h5py.string_dtype()), ("parameters", h5py.vlen_dtype(h5py.ref_dtype))])

    def described(name, *parameters):
        record = np.empty((), julia_type)
        record["name"], record["parameters"][()] = name, np.array(parameters, h5py.ref_dtype)
        return record

    def hidden():
        return f"_types/{len(file['_types']):08}"

    def as_struct(value):
        if isinstance(value, tuple):
            return Struct("Core.Tuple", {str(n): entry for n, entry in enumerate(value, start=1)})
        return Struct("Core.NamedTuple", value) if type(value) is dict else value

    def compound(struct):
        """The record and its committed type."""
        fields = {name: as_struct(value) for name, value in struct.fields.items()}
        ghosts = {
            name: value for name, value in fields.items() if isinstance(value, Struct) and not value.fields
        }
        members = {name: member(value) for name, value in fields.items() if name not in ghosts}
        record = np.empty((), [(name, value.dtype) for name, (value, _) in members.items()])
        for name, (value, _) in members.items():
            record[name] = value
        parameters = [
            file.create_dataset(hidden(), data=described(ghost.kind)).ref for ghost in ghosts.values()
        ]
        file[path := hidden()] = record.dtype
        attributes, names = file[path].attrs, list(fields if lists_all_fields else members)
        attributes.create("julia_type", described(struct.kind, *parameters))
        types = [members.get(name, (None, None))[1] for name in names]
        types = np.array([one.ref if one else h5py.Reference() for one in types], h5py.ref_dtype)
        attributes.update(
            {"field_names": names, "field_types": types} if lists_all_fields else {"field_datatypes": types}
        )
        return record, file[path]

    def member(value):
        if isinstance(value, Struct) and not value.mutable:
            return compound(value)
        if isinstance(value, bool | float | str):
            return np.array(value, h5py.string_dtype() if isinstance(value, str) else None), None
        return np.array(reference(value), h5py.ref_dtype), None

    def reference(value):
        if id(value) not in refs:
            refs[id(value)] = dataset(value, None).ref, value
        return refs[id(value)][0]

    def dataset(value, path):
        value = as_struct(value)
        if isinstance(value, Dict):
            value = [Struct("Core.Pair", {"first": key, "second": entry}) for key, entry in value.items()]
        if isinstance(value, list):
            data = np.array(list(map(reference, value)), h5py.ref_dtype)
            return file.create_dataset(path or hidden(), data=data)
        if isinstance(value, Struct):
            record, committed = compound(value)
            return file.create_dataset(path or hidden(), data=record, dtype=committed)
        return file.create_dataset(path or hidden(), data=value.T, **storage)

    with h5py.File(stream, "w", userblock_size=512, libver=("v108", "v110")) as file:
        file.create_group("_types")
        for name, value in values.items():
            dataset(value, name)
    return JLD2_HEADER + stream.getvalue()[len(JLD2_HEADER) :]
