"""JLD2's files: HDF5 in which a struct is a compound value, and an array or mutable field a reference.

Julia's types are attributes of the HDF5 types. Fields without data, such as functions, are left out.
"""

import io
from collections.abc import Sequence
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5s, h5t

from cuprnn.convert._formats.flux.tree import Julia, Struct, kind_of, numbered
from cuprnn.convert._formats.hdf5_storage import CheckedStream, check_storage
from cuprnn.convert._found import Stored
from cuprnn.convert._guards import Budget, Expansion, check_depth
from cuprnn.convert._source import Source

_MAX_OBJECTS = 1_000_000


class _Type(NamedTuple):
    """What is known of a struct's type: its name, its inline fields' types, an RNNCell's activation."""

    name: str
    fields: dict[str, h5py.HLObject]
    activation: str | None = None


def parse(source: Source) -> Julia:
    file = source.keep(h5py.File(CheckedStream(source.file, source.size), "r"))
    return _Reader(file, source.size).value(file, 0)


class _Reader:
    def __init__(self, file: h5py.File, size: int) -> None:
        self._file, self._size = file, size
        self._budget, self._expansion = Budget(_MAX_OBJECTS), Expansion(size)
        self._done: dict[object, Julia] = {}
        self._types: dict[object, _Type] = {}

    def value(self, node: h5py.HLObject, depth: int) -> Julia:
        check_depth(depth)
        if isinstance(node, h5py.Datatype):
            return None
        if node.id not in self._done:
            self._done[node.id] = None  # what a value that holds itself finds there
            convert = self._group if isinstance(node, h5py.Group) else self._dataset
            self._done[node.id] = convert(node, depth)
        return self._done[node.id]

    def _group(self, group: h5py.Group, depth: int) -> Struct:
        fields = {}
        for name in group:
            self._budget.spend()
            is_local = isinstance(group.get(name, getlink=True), h5py.HardLink)
            if is_local and name != "_types":
                fields[name] = self.value(group[name], depth + 1)
        return Struct("", fields)

    def _dataset(self, dataset: h5py.Dataset, depth: int) -> Julia:
        datatype = dataset.id.get_type()
        if not dataset.size:
            return None
        self._expansion.spend(dataset.size * datatype.get_size(), "its arrays")
        if datatype.get_class() in (h5t.FLOAT, h5t.INTEGER):
            return self._array(dataset) if dataset.shape and datatype.get_size() <= 8 else None
        dtype = self._readable(datatype, depth)
        if dtype is None:
            return None
        check_storage(dataset, self._size, "a value")
        self._budget.spend(dataset.size)
        records = np.empty(dataset.shape, dtype)
        dataset.id.read(h5s.ALL, h5s.ALL, records)
        committed = h5py.Datatype(datatype) if datatype.committed() else None
        values = [self._inline(record, committed, depth + 1) for record in records.reshape(-1)]
        return _collection(values) if dataset.shape else values[0]

    def _array(self, dataset: h5py.Dataset) -> Stored:
        def read() -> np.ndarray:
            check_storage(dataset, self._size, "an array")
            return np.asarray(dataset[()]).T  # Julia's axes run the other way

        return Stored(dataset.shape[::-1], dataset.dtype, read)

    def _readable(self, datatype: h5t.TypeID, depth: int) -> np.dtype | None:
        """The part of a type that can lead to an array or name one. h5py cannot read all of the rest."""
        check_depth(depth)
        if datatype.get_class() == h5t.REFERENCE:
            return np.dtype(h5py.ref_dtype)
        if datatype.get_class() == h5t.STRING:
            return np.dtype(datatype.dtype)
        if datatype.get_class() != h5t.COMPOUND:
            return None
        kept = [
            (datatype.get_member_name(index).decode(), dtype)
            for index in range(datatype.get_nmembers())
            if (dtype := self._readable(datatype.get_member_type(index), depth + 1)) is not None
        ]
        return np.dtype(kept) if kept else None

    def _inline(self, record: object, committed: h5py.HLObject | None, depth: int) -> Julia:
        if isinstance(record, bytes):
            return record.decode("utf-8", "replace")
        if not isinstance(record, np.void):
            return self.value(self._file[record], depth) if record else None
        julia, names = self._type(committed), record.dtype.names or ()
        self._budget.spend(len(names))
        fields = {name: self._inline(record[name], julia.fields.get(name), depth + 1) for name in names}
        if julia.name.endswith(".TrackedArray"):  # before Flux 0.10
            return fields.get("data")
        if julia.activation is not None:
            fields.setdefault("σ", Struct(julia.activation))
        return Struct(kind_of(julia.name), fields)

    def _type(self, committed: h5py.HLObject | None) -> _Type:
        if not isinstance(committed, h5py.Datatype) or "julia_type" not in committed.attrs:
            return _Type("", {})
        if committed.id not in self._types:
            attributes, name = committed.attrs, self._name(committed)
            members = [committed.id.get_member_name(index) for index in range(committed.id.get_nmembers())]
            # JLD2 0.4.54 renamed the attribute, and began to list the fields that have no data too.
            names = [_text(field) for field in attributes.get("field_names", members)]
            types = attributes.get("field_types", attributes.get("field_datatypes", ()))
            fields = {field: self._file[ref] for field, ref in zip(names, types, strict=False) if ref}
            parameters = self._parameters(committed) if name.endswith(".RNNCell") else ()
            activation = self._name(self._file[parameters[0]]) if len(parameters) else None
            self._types[committed.id] = _Type(name, fields, activation)
        return self._types[committed.id]

    def _name(self, node: h5py.HLObject) -> str:
        """The name of a Julia type, which is either a value of its own or an HDF5 type's attribute."""
        record = np.empty((), [("name", h5py.string_dtype())])
        if isinstance(node, h5py.Datatype):
            node.attrs.get_id("julia_type").read(record)
        elif node.shape == ():
            node.id.read(h5s.ALL, h5s.ALL, record)
        return _text(record["name"].item() or "")

    def _parameters(self, committed: h5py.Datatype) -> Sequence[h5py.Reference]:
        """References to a type's parameters.

        h5py does not know JLD2's version of the reference type inside a list. So HDF5 itself converts the
        list, into a file in memory from which h5py can read it.
        """
        attribute = committed.attrs.get_id("julia_type")
        if attribute.shape != ():
            return ()
        references = h5t.vlen_create(h5t.STD_REF_OBJ)
        holder = h5t.create(h5t.COMPOUND, references.get_size())
        holder.insert(b"parameters", 0, references)
        raw = np.zeros((), f"V{holder.get_size()}")
        attribute.read(raw, holder)
        with h5py.File(io.BytesIO(), "w") as scratch:
            h5a.create(scratch.id, b"type", holder, attribute.get_space()).write(raw, holder)
            return scratch.attrs["type"]["parameters"]


def _text(value: object) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)


def _collection(values: list[Julia]) -> Struct:
    """A vector, or a dictionary, which is stored as a vector of pairs."""
    pairs = [value.fields for value in values if isinstance(value, Struct) and value.name == "Pair"]
    named = {pair["first"]: pair.get("second") for pair in pairs if isinstance(pair.get("first"), str)}
    return Struct("", named if len(named) == len(values) else numbered(values))
