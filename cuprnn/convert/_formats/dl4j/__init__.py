"""Deeplearning4j: a zip with the network as JSON and all its parameters as one vector without names."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cuprnn.convert._formats.dl4j.configuration import Vertex, layers_in
from cuprnn.convert._formats.dl4j.layers import Layer, Parameter, typed
from cuprnn.convert._formats.dl4j.nd4j import Vector
from cuprnn.convert._found import Contents, Found
from cuprnn.convert._guards import Damaged
from cuprnn.convert._layouts import dl4j as layout
from cuprnn.convert._network import Network, Value
from cuprnn.convert._source import Source
from cuprnn.convert._wiring import Other
from cuprnn.spec import Spec
from cuprnn.weights import Weights

_RESHAPES = ("rnntofeedforward", "feedforwardtornn")  # they only fold time into the batch and back


def read(source: Source) -> Contents:
    vertices = layers_in(source.zip.read_metadata("configuration.json"))
    vector = Vector(source.zip, "coefficients.bin")
    layers = [vertex.layer for vertex in vertices]
    found, tensors, skipped = {}, {}, {}
    for place, offset in enumerate(_offsets(layers, vector.size)):
        name, layer = vertices[place][:2]
        if offset is None:
            unknown = sorted({other.kind for other in layers if other.parameters is None})
            if layer.spec is not None:
                skipped[name] = f"it lies between layers whose sizes are not known ({', '.join(unknown)})"
        elif layer.spec is not None:
            found[place] = Found(
                name,
                layer.spec,
                vector.dtype,
                functools.partial(_weights, vector, layer, layer.spec, offset),
                unsupported=layer.unsupported,
                wiring=layer.wiring,
            )
        else:
            for parameter, start in _placed(layer, offset):
                tensors[f"{name}.{parameter.name}"] = functools.partial(_array, vector, parameter, start)
    return Contents(_wired(vertices, found), tensors, skipped)


def _wired(vertices: Sequence[Vertex], found: Mapping[int, Found]) -> list[Found]:
    network = Network(found)
    outputs: dict[int, Value] = collections.defaultdict(lambda: Value("the input"))
    for place, (name, layer, feeders, preprocessor) in enumerate(vertices):
        inputs = [outputs[feeder] for feeder in feeders or [-1]]
        kind = typed(preprocessor)[0] if preprocessor else ""
        if kind and kind.lower().removesuffix("preprocessor") not in _RESHAPES:
            inputs = [network.other(Other("", kind), inputs)]
        if len(inputs) > 1 and (place in found or layer.does_nothing):
            inputs = [network.other(Other("", "MergeVertex"), inputs)]
        if place in found:
            mask = layer.wiring.mask and layer.wiring.mask._replace(origin=f"MaskZeroLayer {name!r}")
            outputs[place] = network.recurrent(place, inputs[0], mask=mask)
        elif layer.does_nothing:
            outputs[place] = inputs[0]
        else:
            outputs[place] = network.other(Other(name, layer.kind), inputs)
    return network.wired()


def _offsets(layers: Sequence[Layer], total: int) -> list[int | None]:
    """Where each layer's parameters start. Behind a layer of unknown size, they count from the end."""
    sizes = [sum(math.prod(parameter.shape) for parameter in layer.parameters or ()) for layer in layers]
    unknown = [index for index, layer in enumerate(layers) if layer.parameters is None]
    spare = total - sum(sizes)
    if spare < 0 or (spare and not unknown):
        raise Damaged(f"its layers have {sum(sizes):,} parameters, but coefficients.bin holds {total:,}")
    offsets: list[int | None] = []
    start = 0
    for index, size in enumerate(sizes):
        if not spare or index < unknown[0]:
            offsets.append(start)
        else:
            offsets.append(start + spare if index > unknown[-1] else None)
        start += size
    return offsets


def _placed(layer: Layer, offset: int) -> Iterator[tuple[Parameter, int]]:
    for parameter in layer.parameters or ():
        yield parameter, offset
        offset += math.prod(parameter.shape)


def _array(vector: Vector, parameter: Parameter, start: int) -> np.ndarray:
    return vector.take(start, math.prod(parameter.shape)).reshape(parameter.shape, order=parameter.order)


def _weights(vector: Vector, layer: Layer, spec: Spec, offset: int) -> Weights:
    table = {parameter.name: _array(vector, parameter, start) for parameter, start in _placed(layer, offset)}
    return layout.from_arrays(table, **vars(spec))
