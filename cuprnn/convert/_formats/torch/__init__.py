"""PyTorch's files: zip and legacy checkpoints, whole models, TorchScript, exports, and plain pickles."""

import re
from collections.abc import Collection

from cuprnn._layout import key
from cuprnn.convert._combine import amended
from cuprnn.convert._formats import named
from cuprnn.convert._formats.foreign import DISTRIBUTED_CHECKPOINT
from cuprnn.convert._formats.keras import pickled
from cuprnn.convert._formats.quantisation import ROUNDS_INPUTS
from cuprnn.convert._formats.torch import export, operators, quantised, sequential, storages
from cuprnn.convert._formats.torch.records import Records
from cuprnn.convert._formats.torch.script import Code
from cuprnn.convert._formats.torch.trace import Trace
from cuprnn.convert._formats.torch.tree import Tree, children, pickled_module, unused
from cuprnn.convert._formats.torch.unpickle import Inert
from cuprnn.convert._found import Contents, Stored
from cuprnn.convert._guards import Budget, Damaged
from cuprnn.convert._source import Source

_DISTRIBUTED_METADATA = "torch.distributed.checkpoint.metadata.Metadata"
_FROZEN = {
    "the frozen model": "its code is damaged or cannot be followed; use the model from before freezing"
}


def read(source: Source) -> Contents:
    budget, root = Budget(), _zip_root(source)
    if root is None and _is_zip(source):
        return export.read(source)
    container = _container(source, root, budget)
    if isinstance(container.value, Inert) and container.value.name == _DISTRIBUTED_METADATA:
        raise Damaged(f"this is {DISTRIBUTED_CHECKPOINT}")
    records = Records(source.size, budget)
    tree = Tree(records, Budget(), pickled.Finder(source, records, container).model_in)
    tree.walk(container.value, container)
    if root is not None and f"{root}/constants.pkl" in source.zip.names:
        return _script_contents(
            tree,
            container.value,
            Code(source.zip, root),
            storages.from_zip(source.zip, root, "constants", budget),
        )
    modules = {name: pickled_module(value) for name, value in tree.objects.items()}
    is_model = isinstance(container.value, Inert) and "_parameters" in dict(children(container.value.state))
    wrappers = [] if is_model else [name for name, _ in children(container.value) if name not in tree.arrays]
    contents = sequential.with_wiring(_contents(tree, modules, wrappers), tree.objects)
    if tree.models:
        return pickled.beside(contents, tree.models)
    if root is None and isinstance(container.value, Inert):
        return contents._replace(absence=f"It is a pickled {container.value.name}. {contents.absence}")
    return contents


def arrays_in(source: Source) -> dict[str, Stored]:
    budget = Budget()
    container, tree = (
        _container(source, _zip_root(source), budget),
        Tree(Records(source.size, budget), Budget()),
    )
    tree.walk(container.value, container)
    return tree.arrays


def _container(source: Source, root: str | None, budget: Budget) -> storages.Container:
    if root is None:
        return storages.from_stream(source.file, source.size, budget)
    return storages.from_zip(source.zip, root, "data", budget)


def _is_zip(source: Source) -> bool:
    return source.read(0, 2, "the start") == b"PK"


def _zip_root(source: Source) -> str | None:
    """The archive's one folder, which is named after the file as it was first saved."""
    members = (name.partition("/") for name in (source.zip.names if _is_zip(source) else ()))
    return next((root for root, _, rest in members if rest == "data.pkl"), None)


def _contents(tree: Tree, modules: dict[str, named.Module], wrappers: Collection[str] = ()) -> Contents:
    arrays = quantised.unpacked(tree.arrays, modules)
    contents = named.contents(arrays, modules, wrappers)
    rounding = {name.rpartition(".")[0] for name, array in arrays.items() if array in tree.records.quantised}
    layers = [
        amended(layer, notes=(*layer.info.notes, ROUNDS_INPUTS))
        if (*layer.info.aliases, layer.info.name)[0] in rounding
        else layer
        for layer in contents.layers
    ]
    return contents._replace(layers=layers)


def _script_contents(tree: Tree, model: Inert, code: Code, constants: storages.Container) -> Contents:
    tree.walk(constants.value, constants, "CONSTANTS")
    trace, outputs, skipped = Trace(tree, code), [], {}
    try:
        methods = trace.methods(model)
        # A frozen layer is found only by its call, in whichever method.
        for method in ["forward"] if "forward" in methods and named.groups_in(tree.arrays) else methods:
            outputs += trace.follow(model, method)
    except operators.CANNOT_FOLLOW:
        outputs, skipped = [], {} if named.groups_in(tree.arrays) or not constants.value else _FROZEN
    arrays = quantised.unpacked(tree.arrays, {})
    owners = [prefix[:-1] for prefix in named.groups_in(arrays) if prefix[:-1] in tree.objects]
    modules = {name: _scripted_module(code, tree.objects[name]) for name in owners}
    calls, frozen = [], dict[tuple[str, ...], str]()
    for call in trace.operators.calls:
        names = trace.operators.names_of(call)
        name = names[0].rpartition(".")[0] if names and names[0] in arrays else call.module
        if names and all(each.startswith("CONSTANTS.") for each in names):
            attribute = re.fullmatch(
                r"self_(\w+?)__flat_weights\d*", trace.variables.get(id(call.weights), "")
            )
            wanted = attribute[1] if attribute else call.settings.fields["cell"].partition("_")[0]
            name = frozen.setdefault(names, unused(wanted, modules))
            _thaw(tree.arrays, names, name, call)
        modules[name] = call.settings
        calls.append((name, call))
    for name in {name for names in frozen for name in names}:
        tree.arrays.pop(name, None)
    contents = operators.with_wiring(_contents(tree, modules), calls, outputs)
    return contents._replace(skipped={**contents.skipped, **skipped})


def _scripted_module(code: Code, module: Inert) -> named.Module:
    """A quantised one keeps its settings as attributes."""
    settings = pickled_module(module)
    return settings if settings.fields else code.module(module.name)


def _thaw(arrays: dict[str, Stored], constants: tuple[str, ...], name: str, call: operators.Call) -> None:
    """`torch.jit.freeze` makes a layer's parameters nameless constants. Name them again."""
    if constants[0] not in arrays:
        for entry, constant in enumerate(constants):
            for part in (
                f"_packed_weight_{side}.{role}" for side in ("ih", "hh") for role in ("weight", "bias")
            ):
                if array := arrays.pop(f"{constant}.{part}", None):
                    arrays[f"{name}._all_weight_values.{entry}.param.{part}"] = array
        return
    directions = 1 + call.settings.fields.get("bidirectional", 0)
    width = len(constants) // (call.settings.fields.get("num_layers", 1) * directions)
    kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * call.has_biases, "weight_hr"]
    for index, constant in enumerate(constants):
        arrays[f"{name}.{key(kinds[index % width], *divmod(index // width, directions))}"] = arrays[constant]
