"""What only the graph says of a TensorFlow 1 cell: its forget bias, its clips and its activation."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from google.protobuf.message import Message

from cuprnn.convert._formats.tensorflow import messages

_BLOCKS = ("LSTMBlockCell", "BlockLSTM")
_READS = ("Enter", "RefEnter", "Identity", "ReadVariableOp")
_CLIPS = ("Minimum", "ClipByValue")
_MOST_READS = 8


@dataclass
class Use:
    """What the calls of one cell do, all together."""

    forget_biases: set[float] = field(default_factory=set)
    is_clipped: bool = False
    lacks_tanh: bool = False


def uses_in(graph_def: bytes) -> dict[str, Use]:
    """By the scope of each cell's variables."""
    graph = messages.parse("GraphDef", graph_def)
    functions = {function.signature.name: function for function in graph.library.function}
    loops = {_attribute(node, "body").func.name: node for node in graph.node if node.op.endswith("While")}
    outer, found = {node.name: node for node in graph.node}, collections.defaultdict[str, Use](Use)
    uses = list(_uses(outer))
    for name in loops.keys() & functions.keys():
        arguments = (each.name for each in functions[name].signature.input_arg)
        given = dict(zip(arguments, loops[name].input, strict=False))
        inner = {node.name: node for node in functions[name].node_def}
        uses += [(given.get(bias, ""), use) for bias, use in _uses(inner)]
    for bias, use in uses:
        whole = found[_source(outer, bias).rpartition("/")[0].removesuffix("/candidate")]
        whole.forget_biases |= use.forget_biases
        whole.is_clipped |= use.is_clipped
        whole.lacks_tanh |= use.lacks_tanh
    return dict(found)


def _uses(nodes: Mapping[str, Message]) -> Iterator[tuple[str, Use]]:
    """Each with its cell's bias. The forget bias is added to the third of the gates i g f o."""
    operators = collections.defaultdict[str, set[str]](set)
    for name, node in nodes.items():
        operators[_scope(name)].add(node.op)
    for name, node in nodes.items():
        if node.op in _BLOCKS and _attribute(node, "forget_bias").ByteSize():
            use = Use({_attribute(node, "forget_bias").f}, _attribute(node, "cell_clip").f > 0)
            yield _source(nodes, _inputs(node)[-1]), use
        elif node.op == "BiasAdd":
            beside = operators[_scope(name)]
            use = Use(is_clipped=not beside.isdisjoint(_CLIPS), lacks_tanh="Tanh" not in beside)
            yield _source(nodes, _inputs(node)[1]), use
        elif node.op in ("Add", "AddV2") and _inputs(node)[0].endswith(":2"):
            split, constant = (nodes.get(_source(nodes, each)) for each in _inputs(node))
            total = nodes.get(_source(nodes, _inputs(split)[1])) if split and split.op == "Split" else None
            if total and total.op == "BiasAdd" and constant and constant.op == "Const":
                tensor = _attribute(constant, "value").tensor
                yield _source(nodes, _inputs(total)[1]), Use({*tensor.float_val, *tensor.double_val})


def _scope(name: str) -> str:
    """That of the call which made a node. A clip has a scope of its own within it."""
    return name.partition("clip_by_value")[0].rpartition("/")[0]


def _source(nodes: Mapping[str, Message], value: str) -> str:
    """The name of the node or argument that a value is read from."""
    name = value.partition(":")[0]
    for _ in range(_MOST_READS):
        if name in nodes and nodes[name].op in _READS:
            name = _inputs(nodes[name])[0].partition(":")[0]
    return name


def _inputs(node: Message) -> list[str]:
    """Without those that only order the nodes."""
    return [name for name in node.input if not name.startswith("^")]


def _attribute(node: Message, key: str) -> Message:
    return next((each.value for each in node.attr if each.key == key), messages.parse("AttrValue", b""))
