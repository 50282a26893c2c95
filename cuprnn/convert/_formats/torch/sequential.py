"""The wiring that a pickled model records. Its classes are only named, but an `nn.Sequential` is a chain."""

from collections.abc import Iterator, Mapping

from cuprnn.convert._formats.graphs.wiring import wired
from cuprnn.convert._formats.pickles.tree import dotted_name
from cuprnn.convert._formats.pickles.unpickle import Inert
from cuprnn.convert._found import Contents, Found
from cuprnn.convert._network import in_sequence
from cuprnn.convert._wiring import Other

_SEQUENTIAL = "torch.nn.modules.container.Sequential"
_NOTHING = ("torch.nn.modules.dropout.", "torch.nn.modules.linear.Identity")


def with_wiring(contents: Contents, objects: Mapping[str, Inert]) -> Contents:
    """Where every layer is a member of one `nn.Sequential`, or of others in it."""
    layers = {dotted_name(layer): layer for layer in contents.layers}

    def members(name: str, module: Inert) -> Iterator[Found | Other]:
        if module.name == _SEQUENTIAL and name in objects:  # else it is used a second time
            table = module.state["_modules"]
            for key, member in (table.items if isinstance(table, Inert) else table).items():
                yield from members(f"{name}.{key}".removeprefix("."), member) if member else ()
        elif not module.name.startswith(_NOTHING):
            yield layers.get(name) or Other(name, module.name.rpartition(".")[2])

    first = next(iter(layers), "")
    for name, module in objects.items():
        if module.name.startswith("torch.fx.graph_module."):  # its code is Python's, which is not followed
            return contents._replace(layers=wired((), (), contents.layers))
        if module.name == _SEQUENTIAL and first.startswith(name):
            chain = in_sequence(members(name, module))
            if len(chain) == len(layers):
                return contents._replace(layers=chain)
    return contents
