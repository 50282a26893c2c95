"""`torch.export` archives: raw storages, JSON that lays the named tensors over them, and the graph."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from cuprnn._errors import Unsupported
from cuprnn.convert._formats.graphs.terms import Term
from cuprnn.convert._formats.pickles.records import Records
from cuprnn.convert._formats.pickles.storages import Storage, in_zip
from cuprnn.convert._formats.torch.operators import CANNOT_FOLLOW, Operators, with_wiring
from cuprnn.convert._found import Contents, Stored, dtype_named
from cuprnn.convert._guards import Budget
from cuprnn.convert._source import Archive, Source
from cuprnn.convert._state_dict import Module, layers_among
from cuprnn.convert._wiring import Other

_TABLE = re.compile(
    r"(?P<root>[^/]*)/data/(?P<kind>weights|constants)/(?P<model>[^/]+)_(?P=kind)_config\.json"
)
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32"}
_DTYPES |= {8: "float64", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16"}
_DTYPES |= {28: "uint16", 34: "uint32", 35: "uint64"}


def read(source: Source) -> Contents:
    tables = [match for match in map(_TABLE.fullmatch, source.zip.names) if match]
    if not tables:
        raise Unsupported(
            "this torch.export archive has no table of its weights; save the model's state dict"
        )
    records, arrays = Records(source.size, Budget()), {}
    has_several = len({table["model"] for table in tables}) > 1
    for table in tables:
        for name, array in _tensors(source.zip, table, records):
            arrays[f"{table['model']}.{name}" if has_several else name] = array
    operators, outputs, modules = Operators(arrays), list[Term](), dict[str, Module]()
    for root, model in dict.fromkeys((table["root"], table["model"]) for table in tables):
        program = json.loads(source.zip.read_metadata(f"{root}/models/{model}.json"))["graph_module"]
        modules |= _modules_of_cuprnn(program, f"{model}." * has_several)
        with contextlib.suppress(*CANNOT_FOLLOW):
            outputs += _follow(program, operators, arrays, f"{model}." * has_several)
    calls = [
        (names[0].rpartition(".")[0], call) for call in operators.calls if (names := operators.names_of(call))
    ]
    modules |= {name: call.settings for name, call in calls}
    return with_wiring(layers_among(arrays, modules), calls, outputs)


def _modules_of_cuprnn(program: Any, prefix: str) -> Iterator[tuple[str, Module]]:
    """The first argument of cuprnn's own operator says what the module computes."""
    for node in program["graph"]["nodes"]:
        if node["target"].startswith("torch.ops.cuprnn.forward"):
            settings = json.loads(node["inputs"][0]["arg"]["as_string"])
            yield (prefix + _module_of(node)[0]).removesuffix("."), Module.of_cuprnn(settings)


def _module_of(node: Any) -> list[str]:
    """The dotted name and the class of the innermost module."""
    return str(node["metadata"].get("nn_module_stack", ",,")).rpartition(";")[2].split(",", 2)[1:]


def _follow(program: Any, operators: Operators, arrays: Mapping[str, Stored], prefix: str) -> list[Term]:
    """The graph's outputs."""
    graph, values = program["graph"], dict[str, Any]()

    def value(argument: object) -> object:
        match argument:
            case list():
                return list(map(value, argument))
            case {"as_none": _}:
                return None
            case {"name": str() as name} | {"as_name": str() as name}:
                return values[name] if name in values else Term("other")
            case dict() if len(argument) == 1:
                return value(*argument.values())
        return argument

    def define(argument: object, term: object) -> None:
        for name in _names(argument):
            values[name] = term
            if isinstance(term, Term) and not term.shape and name in graph["tensor_values"]:
                term.shape = [int(size.get("as_int", 0)) for size in graph["tensor_values"][name]["sizes"]]

    for (spec,) in (each.values() for each in program["signature"]["input_specs"]):
        stored = prefix + next((name for key, name in spec.items() if key.endswith("_name")), "")
        label = Other("".join(_names(spec.get("arg"))), "the input")
        define(spec.get("arg"), operators.stored(stored) if stored in arrays else Term("input", label=label))
    for node in graph["nodes"]:
        op = node["target"].removeprefix("torch.ops.").split(".")[1]
        module, kind = _module_of(node)
        is_leaf = kind.startswith("torch.") and "container" not in kind
        label = Other(module, kind.rpartition(".")[2] if is_leaf else op)
        result = operators.apply(op, [value(each["arg"]) for each in node["inputs"]], label)
        for index, output in enumerate(node["outputs"]):
            define(output, result[index] if isinstance(result, list) else result)
    return list(operators.terms_in(value(graph["outputs"])))


def _names(argument: object) -> Iterator[str]:
    match argument:
        case {"name": str() as name} | {"as_name": str() as name}:
            yield name
        case dict() | list():
            for part in argument.values() if isinstance(argument, dict) else argument:
                yield from _names(part)


def _tensors(archive: Archive, table: re.Match[str], records: Records) -> Iterator[tuple[str, Stored]]:
    container = in_zip(archive, table[0].rpartition("/")[0])
    for name, entry in json.loads(archive.read_metadata(table[0]))["config"].items():
        meta = entry["tensor_meta"]
        if entry["use_pickle"] or meta["dtype"] not in _DTYPES:  # such as a quantised subclass of Tensor
            continue
        storage = Storage(entry["path_name"], dtype_named(_DTYPES[meta["dtype"]]), 0)
        shape, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        yield name, records.view(storage, meta["storage_offset"]["as_int"], shape, strides, container, name)
