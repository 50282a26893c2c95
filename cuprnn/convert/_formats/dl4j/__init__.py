"""Deeplearning4j: a zip with the network as JSON and all its parameters as one vector without names."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from cuprnn.convert._formats.dl4j.configuration import layers_in
from cuprnn.convert._formats.dl4j.layers import Layer, Parameter
from cuprnn.convert._formats.dl4j.nd4j import Vector
from cuprnn.convert._found import Contents, Found, LayerInfo
from cuprnn.convert._guards import Damaged
from cuprnn.convert._layouts import dl4j as layout
from cuprnn.convert._source import Source
from cuprnn.spec import Spec
from cuprnn.weights import Weights


def read(source: Source) -> Contents:
    layers = layers_in(source.zip.read_metadata("configuration.json"))
    vector = Vector(source.zip, "coefficients.bin")
    found, tensors, skipped = [], {}, {}
    for (name, layer), offset in zip(
        layers, _offsets([layer for _, layer in layers], vector.size), strict=True
    ):
        if offset is None:
            unknown = sorted({other.kind for _, other in layers if other.parameters is None})
            if layer.spec is not None:
                skipped[name] = f"it lies between layers whose sizes are not known ({', '.join(unknown)})"
        elif layer.spec is not None:
            info = LayerInfo(
                name,
                layer.spec,
                vector.dtype,
                unsupported=layer.unsupported,
                notes=layer.notes,
            )
            found.append(Found(info, functools.partial(_weights, vector, layer, layer.spec, offset)))
        else:
            for parameter, start in _placed(layer, offset):
                tensors[f"{name}.{parameter.name}"] = functools.partial(_array, vector, parameter, start)
    return Contents(found, tensors, skipped)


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
