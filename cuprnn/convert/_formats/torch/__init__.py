"""PyTorch's files: zip and legacy checkpoints, whole models, TorchScript, exports, and plain pickles."""

from cuprnn.convert._formats.foreign import DISTRIBUTED_CHECKPOINT
from cuprnn.convert._formats.keras import pickled
from cuprnn.convert._formats.pickles.records import Records
from cuprnn.convert._formats.pickles.storages import Container, from_stream, from_zip
from cuprnn.convert._formats.pickles.tree import Tree, children, modules_among
from cuprnn.convert._formats.pickles.unpickle import Inert
from cuprnn.convert._formats.torch import export, quantised, scripted, sequential
from cuprnn.convert._formats.torch.trace import Code
from cuprnn.convert._found import Contents, Stored
from cuprnn.convert._guards import Budget, Damaged
from cuprnn.convert._source import Source

_DISTRIBUTED_METADATA = "torch.distributed.checkpoint.metadata.Metadata"


def read(source: Source) -> Contents:
    budget, root = Budget(), _zip_root(source)
    if root is None and source.is_zip:
        return export.read(source)
    container = _container(source, root, budget)
    if isinstance(container.value, Inert) and container.value.name == _DISTRIBUTED_METADATA:
        raise Damaged(f"this is {DISTRIBUTED_CHECKPOINT}")
    records = Records(source.size, budget)
    tree = Tree(records, Budget(), pickled.Finder(source, records, container).model_in)
    tree.walk(container.value, container)
    if root is not None and f"{root}/constants.pkl" in source.zip.names:
        constants = from_zip(source.zip, root, "constants", budget)
        return scripted.contents(tree, container.value, Code(source.zip, root), constants)
    modules = modules_among(tree.objects)
    is_model = isinstance(container.value, Inert) and "_parameters" in dict(children(container.value.state))
    wrappers = [] if is_model else [name for name, _ in children(container.value) if name not in tree.arrays]
    contents = sequential.with_wiring(quantised.contents(tree, modules, wrappers), tree.objects)
    if tree.models:
        return pickled.beside(contents, tree.models)
    if root is None and isinstance(container.value, Inert):
        return contents._replace(absence=f"It is a pickled {container.value.name}. {contents.absence}")
    return contents


def arrays_in(source: Source) -> dict[str, Stored]:
    budget = Budget()
    container = _container(source, _zip_root(source), budget)
    tree = Tree(Records(source.size, budget), Budget())
    tree.walk(container.value, container)
    return tree.arrays


def _container(source: Source, root: str | None, budget: Budget) -> Container:
    if root is None:
        return from_stream(source.file, source.size, budget)
    return from_zip(source.zip, root, "data", budget)


def _zip_root(source: Source) -> str | None:
    """The archive's one folder, which is named after the file as it was first saved."""
    members = (name.partition("/") for name in (source.zip.names if source.is_zip else ()))
    return next((root for root, _, rest in members if rest == "data.pkl"), None)
