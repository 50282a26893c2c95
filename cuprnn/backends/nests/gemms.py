"""Contractions as the operation "gemm", whose arguments and result are dense matrices side by side.

    form            left              right             result
    "nt"            (*M, G, K)        (1, G, N, K)      (*M, G, N)
    "nn"            (*M, G, K)        (1, G, K, N)      (*M, G, N)
    "tn"            (*K, G, M)        (*K, G, N)        (1, G, M, N)
    "scatter"       (*K, 1, 1)        (*K, 1, N)        (1, 1, M, N)

G counts the independent products. The axes behind a star may be any number, named ones too. A "scatter"
is a "tn" whose left side is one-hot, and is given by its indices.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node, Shape, Size


def as_gemm(node: Node, packs: int = 0) -> Node | None:
    """The same value, or `None` if it is no contraction that has one of the forms.

    With `packs`, the form is "nt", and K is padded to a multiple of that.
    """
    if node.op != "contract":
        return None
    left, right = sorted(node.args, key=lambda arg: not isinstance(arg.shape[0], str))
    groups: dict[str, list[int]] = {"G": [], "M": [], "N": [], "K": [], "": []}
    for axis, (a, b) in enumerate(zip(left.shape, right.shape, strict=True)):
        if axis in node.attribute and a != b:
            return None
        groups[
            "K"
            if axis in node.attribute
            else ""
            if a == b == 1
            else "G"
            if a == b
            else "M"
            if b == 1
            else "N"
        ].append(axis)
    g, m, n, k, ones = groups.values()
    sizes = graph.broadcast_shape([left.shape, right.shape])
    is_tall = any(isinstance(sizes[axis], str) for axis in k)
    if (
        not (m and n)
        or any(isinstance(sizes[axis], str) for axis in (*g, *n, *m * is_tall))
        or (is_tall and packs)
    ):
        return None
    if is_tall:
        factors = _arranged(left, k, g, m), _arranged(right, k, g, n)
        shape, order = (1, *factors[0].shape[-2:], factors[1].shape[-1]), [*g, *m, *n]
        product = graph.operation("gemm", factors, shape, "tn")
    else:
        form = "nt" if packs or n[0] < k[0] else "nn"
        factors = _arranged(left, m, g, k), _arranged(right, [], g, *((n, k) if form == "nt" else (k, n)))
        if packs:
            depth = factors[0].shape[-1] + -factors[0].shape[-1] % packs
            factors = tuple(graph.pad(each, depth, len(each.shape) - 1) for each in factors)  # type: ignore[assignment]
        shape, order = (*factors[0].shape[:-1], math.prod(sizes[axis] for axis in n)), [*m, *g, *n]
        product = graph.operation("gemm", factors, shape, form)
    order += [*k, *ones]
    whole = graph.reshape(product, tuple(node.shape[axis] for axis in order))
    return graph.permute(whole, [order.index(axis) for axis in range(len(order))])


def as_scatter(node: Node) -> Node | None:
    """The same for the gradient of a table of which whole rows were taken."""
    if node.op != "scatter":
        return None
    (values, index), end = node.args, node.attribute + 1
    is_plain = index.shape == (*values.shape[:end], *[1] * (len(values.shape) - end))
    if not is_plain or set(node.shape[: end - 1]) - {1} or node.shape[end:] != values.shape[end:]:
        return None
    if any(isinstance(size, str) for size in node.shape[end:]):
        return None
    width = math.prod(node.shape[end:])
    sides = [
        graph.reshape(side, (*values.shape[:end], 1, size)) for side, size in ((index, 1), (values, width))
    ]
    return graph.reshape(
        graph.operation("gemm", sides, (1, 1, node.shape[end - 1], width), "scatter"), node.shape
    )


def split(gemm: Node, count: int, product: Callable[[Node, Node, Shape], Node]) -> Node:
    """An "nt" as the sum of `count` parts of K. `product(left, right, shape)` makes their one "gemm"."""
    (left, right), (starred, groups, depth, width) = gemm.args, sizes_of(gemm)
    left = graph.reshape(left, (*starred, groups * count, depth // count))
    right = graph.permute(graph.reshape(right, (1, groups, width, count, depth // count)), (0, 1, 3, 2, 4))
    right = graph.reshape(right, (1, groups * count, width, depth // count))
    whole = graph.reshape(
        product(left, right, (*starred, groups * count, width)), (*starred, groups, count, width)
    )
    parts = [graph.cut(whole, part, part + 1, len(starred) + 1) for part in range(count)]
    return graph.reshape(functools.reduce(operator.add, parts), gemm.shape)


def sizes_of(gemm: Node) -> tuple[Sequence[Size], int, int, int]:
    """The starred axes, G, the last size of the left side, and N."""
    *starred, groups, width = gemm.args[0].shape
    return starred, groups, width, gemm.shape[-1]


def _arranged(node: Node, starred: list[int], *merged: list[int]) -> Node:
    order = [*starred, *(axis for axes in merged for axis in axes)]
    moved = graph.permute(node, [*order, *(axis for axis in range(len(node.shape)) if axis not in order)])
    sizes = (math.prod(node.shape[axis] for axis in axes) for axes in merged)
    return graph.reshape(moved, (*([node.shape[axis] for axis in starred] or [1]), *sizes))
