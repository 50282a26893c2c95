"""`configuration.json`: a network's layers, in the order in which their parameters are stored."""

import collections
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from cuprnn.convert._formats.dl4j.layers import Layer, describe, typed
from cuprnn.convert._guards import Damaged


class Vertex(NamedTuple):
    """A layer, the places in the list of those that feed it (-1 is an input), and its preprocessor."""

    name: str
    layer: Layer
    inputs: list[int]
    preprocessor: Any


def layers_in(text: bytes) -> list[Vertex]:
    try:
        network = json.loads(text.decode("utf-8", "replace"))  # old versions wrote the platform's encoding
    except ValueError as error:
        raise Damaged(f"configuration.json is not valid JSON ({error})") from error
    except RecursionError:
        raise Damaged("configuration.json nests too deep") from None
    if isinstance(network, dict) and "confs" in network:
        preprocessors = network.get("inputPreProcessors") or {}
        return [
            Vertex(
                str(typed(conf["layer"])[1].get("layername") or f"layer{index}"),
                _layer(conf),
                [index - 1] if index else [],
                preprocessors.get(str(index)),
            )
            for index, conf in enumerate(network["confs"])
        ]
    if isinstance(network, dict) and "vertices" in network:
        vertices = network["vertices"]
        order = network.get("topologicalOrderStr") or _topological_order(network)
        if sorted(name for name in order if name in vertices) != sorted(vertices):
            raise Damaged("the graph has a cycle, or its order does not list each vertex once")
        places = {name: place for place, name in enumerate(filter(vertices.__contains__, order))}
        feeders = network.get("vertexInputs") or {}
        return [
            _vertex(name, vertices[name], [places.get(other, -1) for other in feeders.get(name) or ()])
            for name in places
        ]
    raise Damaged("configuration.json describes neither a MultiLayerNetwork nor a ComputationGraph")


def _layer(conf: dict[str, Any]) -> Layer:
    return describe(conf["layer"], has_parameters=conf.get("variables") != [])


def _vertex(name: str, value: Any, inputs: list[int]) -> Vertex:
    kind, fields = typed(value)
    while kind == "FrozenVertex":
        kind, fields = typed(fields["underlying"])
    if "layerconf" in fields:
        return Vertex(name, _layer(fields["layerconf"]), inputs, fields.get("preprocessor"))
    built_in = value.get("@class", "org.deeplearning4j.").startswith("org.deeplearning4j.")
    return Vertex(name, Layer(kind, () if built_in and kind != "AttentionVertex" else None), inputs, None)


def _topological_order(network: dict[str, Any]) -> list[str]:
    """The order that Deeplearning4j computes on loading a graph from before it was recorded.

    Ties must fall as they do there. `defaultConfiguration.variables` does not help: it lists the vertices
    as they were added.
    """
    names = [*network["networkInputs"], *network["vertices"]]
    numbers = {name: number for number, name in enumerate(names)}
    waiting, consumers = [0] * len(names), collections.defaultdict(list)
    for name in network["vertices"]:
        for producer in set(network["vertexInputs"].get(name) or ()):
            consumers[numbers[producer]].append(numbers[name])
            waiting[numbers[name]] += 1
    order = [number for number, count in enumerate(waiting) if count == 0]
    for done in order:  # the list is also the queue
        for consumer in _as_java_iterates(consumers[done]):
            waiting[consumer] -= 1
            if waiting[consumer] == 0:
                order.append(consumer)
    return [names[number] for number in order]


def _as_java_iterates(numbers: list[int]) -> Iterable[int]:
    """A `HashSet<Integer>` goes bucket by bucket, and doubles its 16 buckets when three quarters full."""
    buckets = 16
    while 4 * len(numbers) > 3 * buckets:
        buckets *= 2
    return sorted(numbers, key=lambda number: number % buckets)
