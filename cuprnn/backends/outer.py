"""What comes before a time loop and after its backward, as array code."""

import functools
from typing import NamedTuple

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._compiler import graph, step
from cuprnn._compiler.evaluate import Evaluator
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.loop import Loop
from cuprnn._compiler.options import LIVE
from cuprnn.backends import parameters, stack
from cuprnn.backends.problem import Cotangents, Problem


class LoopGradients(NamedTuple):
    """The fields of `loop.Backward` as arrays over all rows. `dvectors` are (1, ·): added up already."""

    dfeeds: list[Array]
    dvectors: list[Array]
    operands: list[Array]
    dproducts: list[Array]


class Outer:
    """One layer and direction's work outside the time loop, in `dtype`. x is the layer's input."""

    def __init__(
        self, problem: Problem, loop: Loop, layer: int, direction: int, x: Array, dtype: DType
    ) -> None:
        self._problem, self._loop, self._place, self._dtype = problem, loop, (layer, direction), dtype
        self._leaves = {step.x(loop.cell.inputs): x.astype(dtype, copy=False)}
        for leaf in loop.parameters:
            view = parameters.view_of(problem.w.spec, problem.w.flat, leaf, layer, direction)
            self._leaves[leaf] = view.astype(dtype, copy=False)
        if problem.mask is not None:
            self._leaves[LIVE] = problem.mask[:, None].astype(dtype)

    def values(self, leaves: dict[Node, Node]) -> dict[Node, Array]:
        """Those of the loop's feeds, vectors or matrices."""
        return dict(zip(leaves, self._evaluate(tuple(leaves.values()), {}), strict=True))

    def backward(self, found: LoopGradients, cotangents: Cotangents, need_x: bool) -> Array | None:
        """Fill this direction's part of dw, and return dx if it is needed."""
        leaves, dx, dparameters = _gradient_graph(self._loop)
        given = dict(zip(leaves, (array for group in found for array in group), strict=True))
        results = self._evaluate((dx,) * need_x + dparameters * (cotangents.dw is not None), given)
        if cotangents.dw is not None:
            for leaf, gradient in zip(self._loop.parameters, results[need_x:], strict=True):
                target = parameters.view_of(cotangents.dw.spec, cotangents.dw.flat, leaf, *self._place)
                stack.store_gradient(cotangents, target, gradient)
        return results[0] if need_x else None

    def _evaluate(self, roots: tuple[Node, ...], given: dict[Node, Array]) -> list[Array]:
        device = self._problem.task.device
        evaluator = evaluator_of(roots, device, self._dtype)
        return evaluator(self._leaves | given, self._problem.batch.rows)


def evaluator_of(roots: tuple[Node, ...], device: str, dtype: DType) -> Evaluator:
    # On a GPU an evaluator's constants belong to the stream that made them.
    if device == "cpu":
        return _host_evaluator(roots, np, dtype)
    return Evaluator(roots, _arrays.cupy(), dtype, special={"log2": _log2_on_gpu})


def _log2_on_gpu(values: Array) -> Array:
    """CUDA's misses some powers of two by a unit, which `floor` would show."""
    cupy = _arrays.cupy()
    found = cupy.log2(values)
    return cupy.where(cupy.exp2(cupy.rint(found)) == values, cupy.rint(found), found)


_host_evaluator = functools.lru_cache(maxsize=256)(Evaluator)


@functools.lru_cache(maxsize=128)
def _gradient_graph(loop: Loop) -> tuple[list[Node], Node, tuple[Node, ...]]:
    """The leaves for `LoopGradients`, dx, and the gradients of `loop.parameters`."""
    dfeeds = [graph.leaf(("dfeed", i), feed.shape) for i, feed in enumerate(loop.feeds)]
    dvectors = [graph.leaf(("dvector", i), vector.shape) for i, vector in enumerate(loop.vectors)]
    operands = [graph.leaf(("operand", i), (ROWS, p.args[0].width)) for i, p in enumerate(loop.products)]
    dproducts = [graph.leaf(("dproduct", i), p.shape) for i, p in enumerate(loop.products)]
    seeds = [*zip([*loop.feeds.values(), *loop.vectors.values()], [*dfeeds, *dvectors], strict=True)]
    for product, operand, dproduct in zip(loop.products, operands, dproducts, strict=True):
        seeds.append((loop.matrices[product.args[1]], graph.matmul(graph.transpose(operand), dproduct)))
    dx, *dparameters = loop.outer_gradients(seeds).values()
    return [*dfeeds, *dvectors, *operands, *dproducts], dx, tuple(dparameters)
