"""Division of integers. They are held as floats, and a remainder is made of the digits that those lose."""

import itertools
import math

import numpy as np

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node, apply

_BASE = 4096  # float32 holds the product of two such digits
_PRODUCTS = ("multiply", "power", "prod", *graph.PRODUCTS)
_SUMS = ("add", "subtract", "sum")
_CHOICES = ("abs", "max", "maximum", "minimum", "take")
_CONGRUENT = (*_SUMS, "multiply", "negative", "concatenate", "where", *graph.VIEWS)


def dividend(op: str, a: Node, divisor: Node) -> Node:
    """What to divide in place of `a`, so that the result is exact or NaN."""
    sources = graph.below(a, lambda node: node.args if node.op in _CHOICES else _terms_of(node))
    if all(node.op not in (*_PRODUCTS, *_SUMS) for node in sources):
        return a
    if op != "remainder" or set(divisor.shape) != {1}:
        return _whole(a)
    divisor, smaller = graph.reshape(divisor, (1, 1)), dict[Node, Node]()
    for node in filter(graph.below(a, _terms_of).__contains__, graph.walk([a])):
        own = [_rest(smaller[arg], divisor) for arg in _terms_of(node)]
        if node.op == "multiply":
            smaller[node] = _product(own[0], own[1], divisor)
        else:
            new = graph.rebuild(node, [*node.args[: len(node.args) - len(own)], *own])
            smaller[node] = _whole(new) if node.op in (*_SUMS, *_PRODUCTS, *_CHOICES) else new
    return smaller[a]


def _rest(a: Node, divisor: Node) -> Node:
    """That of a constant is taken here, before it is rounded."""
    if a.op == "array" and divisor.op == "constant" and divisor.attribute:
        return graph.array(np.fmod(graph.values_of(a), divisor.attribute))
    return apply("fmod", a, divisor)


def _terms_of(node: Node) -> tuple[Node, ...]:
    """The arguments of which only the remainders matter to its own."""
    return node.args[node.op == "where" :] if node.op in _CONGRUENT else ()


def _product(a: Node, b: Node, divisor: Node) -> Node:
    """With the remainder of a · b, by long multiplication."""
    if divisor.op == "constant" and abs(divisor.attribute) <= _BASE:
        return a * b
    pairs = itertools.product(*(enumerate(_digits(each)) for each in (a, b)))
    parts = [apply("fmod", _whole(p * q) * _BASE ** (i + j), divisor) for (i, p), (j, q) in pairs]
    return _whole(sum(parts[1:], parts[0]))


def _digits(a: Node) -> tuple[Node, Node]:
    low = apply("fmod", a, _BASE)
    return low, (a - low) * (1 / _BASE)


def _whole(a: Node) -> Node:
    """NaN where it is too large to have its last digit."""
    size = apply("abs", a)
    return graph.where(apply("equal", size + 1 - size, 1), a, math.nan)
