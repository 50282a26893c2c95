"""TensorFlow 2's graph of saved objects, in which a layer holds its cell and a cell its variables."""

from collections.abc import Mapping, Sequence

from google.protobuf.message import Message

from cuprnn.convert._clues import with_merges_checked, with_numbered_neighbours
from cuprnn.convert._formats.keras.by_name import PEEPHOLES, without_cells
from cuprnn.convert._formats.keras.calls import wired
from cuprnn.convert._formats.keras.config import Config
from cuprnn.convert._formats.keras.describe import Cell, configured, guessed
from cuprnn.convert._formats.tensorflow import variables
from cuprnn.convert._found import Contents, Found, Stored
from cuprnn.convert._guards import check_depth
from cuprnn.convert._paths import Parts, split

_ROLES = ("kernel", "recurrent_kernel", "bias")
_SIDES = ("forward_layer", "backward_layer")
_TRAINING_STATE = ("optimizer", "keras_api", "save_counter")
_STEP_COUNTS = {"iter", "_iterations"}  # an optimiser has one, whatever name it is saved under
_VERSION = "2.4"  # only Keras 2 puts configurations into a SavedModel


def read(nodes: Sequence[Message], arrays: Mapping[str, Stored], configs: Mapping[int, Config]) -> Contents:
    graph = _Graph(nodes, arrays, configs)
    graph.visit(0, (), ())
    free = {number: pair for number, pair in graph.variables.items() if graph.is_free(number)}
    rest = variables.read([pair for number, pair in free.items() if number not in graph.refused])
    refused = {name: array.read for number, (name, array) in free.items() if number in graph.refused}
    # Keras numbers the layers that have weights, in the model's order.
    places = {graph.places[number]: array for number, (_, array) in free.items()}
    layers = with_merges_checked(graph.layers, graph.paths, places)
    contents = rest._replace(
        layers=[*with_numbered_neighbours(layers, graph.paths, places), *rest.layers],
        tensors={**rest.tensors, **refused},
        skipped={**graph.skipped, **rest.skipped},
    )
    return wired(contents, configs.get(0, Config("", {})), _VERSION)


class _Graph:
    def __init__(
        self, nodes: Sequence[Message], arrays: Mapping[str, Stored], configs: Mapping[int, Config]
    ) -> None:
        self.layers: list[Found] = []
        self.paths: list[str] = []  # of the layers
        self.places: dict[int, str] = {}  # the path of every node
        self.skipped: dict[str, str] = {}
        self.refused: set[int] = set()  # the variables of skipped layers, which must not be guessed at
        self.variables: dict[int, tuple[str, Stored]] = {}
        self._configs, self._seen, self._reached, self._taken = configs, set[int](), set[int](), set[int]()
        self._children = [{child.local_name: child.node_id for child in node.children} for node in nodes]
        for number, node in enumerate(nodes):
            for value in node.attributes:
                if value.name == "VARIABLE_VALUE" and value.checkpoint_key in arrays:
                    key = value.checkpoint_key.partition("/.ATTRIBUTES/")[0]
                    name = value.full_name if "/" in value.full_name or key[-1:].isdecimal() else key
                    self.variables[number] = name or key, arrays[value.checkpoint_key]

    def is_free(self, variable: int) -> bool:
        """Whether it belongs to the model, but to none of its recurrent layers."""
        return variable in self._seen and variable not in self._taken

    def visit(self, node: int, path: Parts, above: Parts) -> None:
        """`path` follows the attributes, and `above` names the nested models on the way."""
        check_depth(len(path))
        if node in self._seen or _STEP_COUNTS & self._children[node].keys():
            return
        self._seen.add(node)
        self.places[node] = "/".join(path)
        config, children = self._configs.get(node), self._children[node]
        if node not in self._reached:
            self._add(node, path, above, config)
        above += (config.name,) if path and config else ()
        for name, child in children.items():
            if name not in _TRAINING_STATE:
                self.visit(child, (*path, name), above)

    def _add(self, node: int, path: Parts, above: Parts, config: Config | None) -> None:
        children = self._children[node]
        owners = [children[side] for side in _SIDES] if set(_SIDES) <= set(children) else [node]
        numbers = [self._cells_of(owner) for owner in owners]
        sides = [[self._cell(cell) for cell in cells] for cells in numbers]
        is_whole = all(cells and all(cell.is_whole for cell in cells) for cells in sides)
        is_described = config is not None and config.is_recurrent
        if not is_whole and not is_described:
            return
        cells = [cell for side in numbers for cell in side]
        self._reached |= {*owners, *cells, *(self._children[owner].get("cell", owner) for owner in owners)}
        if config is not None and is_described:
            name = "/".join((*above, config.name))
            if not config.is_standard or not is_whole:
                self.skipped[name] = config.refusal
                self.refused |= {child for cell in cells for child in self._children[cell].values()}
                return
            layers = configured(name, config, sides, _VERSION)
        else:
            scope = without_cells(split(self.variables[self._children[cells[0]]["kernel"]][0])[:-1])
            name = "/".join(scope[:-1] if len(sides) == 2 else scope).removesuffix("/cell") or "/".join(path)
            layers = guessed(name, sides, None, **self._doubt(cells))
        self.layers += [f.amended(aliases=("/".join(path),)) if f.name == name else f for f in layers]
        self.paths += ["/".join(path)] * len(layers)
        self._taken |= {self._children[cell].get(role, 0) for cell in cells for role in (*_ROLES, *PEEPHOLES)}

    def _cells_of(self, owner: int) -> list[int]:
        """A layer's cell or stack of cells. A CuDNN layer, like a lone cell, holds its variables itself."""
        cell = self._children[owner].get("cell", owner)
        stack = self._children[cell].get("cells") if cell != owner else None
        return [cell] if stack is None else list(self._children[stack].values())

    def _cell(self, node: int) -> Cell:
        held = {role: self.variables[n][1] for role, n in self._children[node].items() if n in self.variables}
        if "recurrent_kernel" not in held or "kernel" not in held:
            return Cell([])
        return Cell(*([held[role] for role in roles if role in held] for roles in (_ROLES, PEEPHOLES)))

    def _doubt(self, cells: Sequence[int]) -> dict[str, str]:
        """A variable or a normalisation that Keras's cells lack is a sign of the user's own."""
        for cell in cells:
            for name, child in self._children[cell].items():
                is_extra = child in self.variables and name not in (*_ROLES, *PEEPHOLES)
                if is_extra or "gamma" in self._children[child]:
                    return {"cell": f"its cell also holds {name!r}, so it may not be one of Keras's"}
        return {}
