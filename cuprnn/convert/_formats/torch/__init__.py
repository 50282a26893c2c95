"""PyTorch's files: zip and legacy checkpoints, whole models, TorchScript, exports, and plain pickles."""

from cuprnn.convert._formats import named
from cuprnn.convert._formats.foreign import DISTRIBUTED_CHECKPOINT
from cuprnn.convert._formats.keras import pickled
from cuprnn.convert._formats.torch import export, storages
from cuprnn.convert._formats.torch.records import Records
from cuprnn.convert._formats.torch.script import Code
from cuprnn.convert._formats.torch.tree import Tree, children, pickled_module, unused
from cuprnn.convert._formats.torch.unpickle import Inert
from cuprnn.convert._found import Contents
from cuprnn.convert._guards import Budget, Damaged
from cuprnn.convert._source import Source

_DISTRIBUTED_METADATA = "torch.distributed.checkpoint.metadata.Metadata"


def read(source: Source) -> Contents:
    is_zip = source.read(0, 2, "the start") == b"PK"
    budget, root = Budget(), _zip_root(source) if is_zip else None
    if is_zip and root is None:
        return export.read(source)
    if root is None:
        container = storages.from_stream(source.file, source.size, budget)
    else:
        container = storages.from_zip(source.zip, root, "data", budget)
    if isinstance(container.value, Inert) and container.value.name == _DISTRIBUTED_METADATA:
        raise Damaged(f"this is {DISTRIBUTED_CHECKPOINT}")
    records = Records(source.size, budget)
    tree = Tree(records, Budget(), pickled.Finder(source, records, container).model_in)
    tree.walk(container.value, container)
    if root is not None and f"{root}/constants.pkl" in source.zip.names:
        return _script_contents(
            tree, Code(source.zip, root), storages.from_zip(source.zip, root, "constants", budget)
        )
    modules = {name: pickled_module(value) for name, value in tree.objects.items()}
    is_model = isinstance(container.value, Inert) and "_parameters" in dict(children(container.value.state))
    wrappers = [] if is_model else [name for name, _ in children(container.value) if name not in tree.arrays]
    contents = named.contents(tree.arrays, modules, wrappers)
    if tree.models:
        return pickled.beside(contents, tree.models)
    if root is None and isinstance(container.value, Inert):
        return contents._replace(absence=f"It is a pickled {container.value.name}. {contents.absence}")
    return contents


def _zip_root(source: Source) -> str | None:
    """The archive's one folder, which is named after the file as it was first saved."""
    members = (name.partition("/") for name in source.zip.names)
    return next((root for root, _, rest in members if rest == "data.pkl"), None)


def _script_contents(tree: Tree, code: Code, constants: storages.Container) -> Contents:
    owners = [prefix[:-1] for prefix in named.groups_in(tree.arrays)]
    modules = {name: code.module(tree.objects[name].name) for name in owners if name in tree.objects}
    tree.walk(constants.value, constants, "CONSTANTS")
    used = set()
    for layer in code.frozen_layers() if constants.value else ():
        name = unused(layer.name, modules)
        modules[name] = layer.module
        for parameter, index in layer.indices.items():
            tree.arrays[f"{name}.{parameter}"] = tree.arrays[f"CONSTANTS.{index}"]
            used.add(f"CONSTANTS.{index}")
    return named.contents({name: array for name, array in tree.arrays.items() if name not in used}, modules)
