"""What a TensorFlow 1 LSTM adds to its forget gate. That is no variable, but a constant of the graph."""

import collections
from collections.abc import Iterator, Mapping

from google.protobuf.message import Message

from cuprnn.convert._formats.tensorflow import messages

_BLOCKS = ("LSTMBlockCell", "BlockLSTM")
_READS = ("Enter", "RefEnter", "Identity", "ReadVariableOp")
_MOST_READS = 8


def forget_biases(graph_def: bytes) -> dict[str, float]:
    """By the scope of each cell's variables, where all uses of the cell agree."""
    graph = messages.parse("GraphDef", graph_def)
    functions = {function.signature.name: function for function in graph.library.function}
    loops = {_attribute(node, "body").func.name: node for node in graph.node if node.op.endswith("While")}
    outer, found = {node.name: node for node in graph.node}, collections.defaultdict[str, set[float]](set)
    uses = list(_uses(outer))
    for name in loops.keys() & functions.keys():
        arguments = (each.name for each in functions[name].signature.input_arg)
        given = dict(zip(arguments, loops[name].input, strict=False))
        inner = {node.name: node for node in functions[name].node_def}
        uses += [(given.get(bias, ""), value) for bias, value in _uses(inner)]
    for bias, value in uses:
        found[_source(outer, bias).rpartition("/")[0]].add(value)
    return {scope: values.pop() for scope, values in found.items() if len(values) == 1}


def _uses(nodes: Mapping[str, Message]) -> Iterator[tuple[str, float]]:
    """Each cell's bias, and the number that is added to the third of the gates i g f o."""
    for node in nodes.values():
        if node.op in _BLOCKS and _attribute(node, "forget_bias").ByteSize():
            yield _source(nodes, _inputs(node)[-1]), _attribute(node, "forget_bias").f
        elif node.op in ("Add", "AddV2") and _inputs(node)[0].endswith(":2"):
            split, constant = (nodes.get(_source(nodes, name)) for name in _inputs(node))
            total = nodes.get(_source(nodes, _inputs(split)[1])) if split and split.op == "Split" else None
            if total and total.op == "BiasAdd" and constant and constant.op == "Const":
                tensor = _attribute(constant, "value").tensor
                bias = _source(nodes, _inputs(total)[1])
                yield from ((bias, value) for value in (*tensor.float_val, *tensor.double_val))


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
