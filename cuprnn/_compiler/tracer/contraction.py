"""Products of stand-ins: `@`, `einsum` and their kin."""

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS
from cuprnn._compiler.tracer import advice
from cuprnn._compiler.tracer.elementwise import broadcast_to, cast, common_dims, where
from cuprnn._compiler.tracer.indexing import fixed_size, iota, moveaxis, own_axis, reshape, transpose
from cuprnn._compiler.tracer.structure import concatenate, offsets
from cuprnn._compiler.tracer.traced import Kind, Operand, Traced, count, implements, lift
from cuprnn._errors import TraceError

_LETTERS = string.ascii_letters


class _Term(NamedTuple):
    """A value with a letter for each axis."""

    value: Traced
    letters: str

    def among(self, letters: str) -> Traced:
        """With an axis for each of these."""
        order = [self.letters.index(each) for each in letters if each in self.letters]
        return reshape(transpose(self.value, order), [self.size(each) for each in letters])

    def size(self, letter: str) -> graph.Size:
        return self.value.dims[self.letters.index(letter)] if letter in self.letters else 1

    def reduced(self, wanted: str) -> "_Term":
        """With the diagonal for a letter that it has twice, and summed over those that are not wanted."""
        value, letters = self
        while twice := next((each for each in letters if letters.count(each) > 1), None):
            first = letters.index(twice)
            value = value.diagonal(0, first, letters.index(twice, first + 1))
            letters = letters.replace(twice, "", 2) + twice
        if summed := tuple(axis for axis, each in enumerate(letters) if each not in wanted):
            value = value.sum(summed)
        return _Term(value, "".join(each for each in letters if each in wanted))


def _is_gemm(a: Traced, b: Traced) -> bool:
    """Whether `matmul` takes their sizes: only the rows of `a` may be unknown."""
    return all(isinstance(size, int) and size for size in (*(own for own in a.dims if own != ROWS), *b.dims))


def _product(a: _Term, b: _Term, wanted: str) -> _Term:
    if b.value.has_rows and not a.value.has_rows:
        a, b = b, a
    letters = "".join(dict.fromkeys(a.letters + b.letters))
    kept = "".join(each for each in letters if each in wanted)
    left, right = a.among(letters), b.among(letters)
    whole = Traced(graph.constant(0), common_dims([left.dims, right.dims]))
    summed = [axis for axis, each in enumerate(letters) if each not in kept]
    if whole.batch_axis in summed:
        raise advice.mixing("this product", advice.ROWS_APART)
    dims = [whole.dims[letters.index(each)] for each in kept]
    if 0 in whole.dims:
        return _Term(Traced(graph.constant(0), dims), kept)
    inner = letters[summed[0]] if len(summed) == 1 else None
    is_matrix = len(b.letters) == 2 >= len(a.letters) and len(kept) == len(a.letters)
    if inner and is_matrix and a.size(inner) == b.size(inner) and _is_gemm(a.value, b.value):
        product = graph.matmul(a.among(kept[:-1] + inner).node, b.among(inner + kept[-1]).node)
        return _Term(Traced(product, dims), kept)
    nodes = left.node_among(whole.dims), right.node_among(whole.dims)
    node = graph.contract(*nodes, map(whole.node_axis, summed))
    ones = [1 if axis in summed else size for axis, size in enumerate(whole.dims)]
    return _Term(reshape(Traced(node, ones), dims), kept)


def _contracted(values: Sequence[Traced], inputs: Sequence[str], result: str) -> Traced:
    """Pair by pair. The next operand is the one that leaves the smallest product."""
    terms = [_Term(cast(value, Kind.FLOAT), letters) for value, letters in zip(values, inputs, strict=True)]

    def wanted_beside(*chosen: _Term) -> str:
        return result + "".join(term.letters for term in terms if all(term is not each for each in chosen))

    def size_with(term: _Term) -> int:
        letters = {*total.letters, *term.letters} & set(wanted_beside(term))
        return count([total.size(each) if each in total.letters else term.size(each) for each in letters])

    total, *terms = [term.reduced(wanted_beside(term)) for term in terms]
    while terms:
        chosen = min(terms, key=size_with)
        terms = [term for term in terms if term is not chosen]
        total = _product(total, chosen, wanted_beside())
    product = Traced(total.among(result).node, [total.size(each) for each in result])
    kind = max(value.kind for value in values)
    return Traced(product.node, product.dims, kind) if kind else cast(product, kind)


@implements(np.einsum)
def _einsum(subscripts: str, *operands: Operand, optimize: object = False) -> Traced:
    if not isinstance(subscripts, str):
        raise TraceError('np.einsum is traced with its subscripts as text, as in "bi,oi->bo"')
    values = [lift(operand) for operand in operands]
    left, arrow, result = subscripts.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(each for each in _LETTERS if left.count(each) == 1))
    # "..." gets letters of its own, from the right.
    spare, inputs = "".join(letter for letter in _LETTERS if letter not in subscripts), left.split(",")
    counts = [
        value.ndim - len(own) + 3 if "..." in own else 0 for own, value in zip(inputs, values, strict=False)
    ]
    *inputs, result = (
        own.replace("...", spare[: max(0, length)][::-1])
        for own, length in zip([*inputs, result], [*counts, max(counts)], strict=False)
    )
    letters = set("".join(inputs))
    is_sound = len(set(result)) == len(result) and letters & set(spare) <= set(result) <= letters
    if not is_sound or list(map(len, inputs)) != [value.ndim for value in values]:
        raise TraceError(f"{subscripts!r} does not fit {' and '.join(str(value.shape) for value in values)}")
    product = _contracted(values, inputs, result)
    if len(values) == 1 and len(result) == len(set(inputs[0])):
        return values[0].alias(product.node, product.dims)
    product.strides = None
    return product


@implements("np.matmul", np.linalg.matmul)
def matmul(left: Operand, right: Operand, /) -> Traced:
    a, b = lift(left), lift(right)
    if not (a.ndim and b.ndim):
        raise TraceError("@ takes no scalar; write *")
    inner = max(b.ndim - 2, 0)
    is_spread = a.has_rows and b.has_rows and a.ndim == 2 < b.ndim  # each sequence would meet every matrix
    if a.batch_axis == a.ndim - 1 or b.batch_axis == inner or is_spread:
        raise advice.mixing(f"{a.shape} @ {b.shape}", advice.ROWS_APART)
    if a.dims[-1] != b.dims[inner]:
        hint = "; transpose the matrix with .T" if b.ndim == 2 and a.dims[-1] == b.dims[1] else ""
        raise TraceError(f"shapes {a.shape} and {b.shape} cannot be multiplied{hint}")
    if a.ndim == b.ndim == 2 and a.kind == Kind.FLOAT and _is_gemm(a, b):  # the usual case, and quicker
        return Traced(graph.matmul(a.node, b.node), (a.dims[0], b.dims[1]))
    stacks = [_LETTERS[3 : 1 + each.ndim][::-1] for each in (a, b)]
    rows, columns = "a" * (a.ndim > 1), "c" * (b.ndim > 1)
    inputs = f"{stacks[0]}{rows}b", f"{stacks[1]}b{columns}"
    return _contracted([a, b], inputs, max(stacks, key=len) + rows + columns)


@implements(np.tensordot)
def _tensordot(a: Operand, b: Operand, axes: Any = 2) -> Traced:
    a, b = lift(a), lift(b)
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    of_a, of_b = (normalize_axis_tuple(each, value.ndim) for each, value in zip(pairs, (a, b), strict=True))
    if [a.dims[axis] for axis in of_a] != [b.dims[axis] for axis in of_b]:
        raise TraceError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    shared = dict(zip(of_b, of_a, strict=True))
    right = "".join(_LETTERS[shared.get(axis, a.ndim + axis)] for axis in range(b.ndim))
    both = _LETTERS[: a.ndim] + right
    return _contracted([a, b], [both[: a.ndim], right], "".join(own for own in both if both.count(own) == 1))


@implements(np.dot)
def _dot(a: Operand, b: Operand) -> Traced:
    a, b = lift(a), lift(b)
    if not (a.ndim and b.ndim):
        return a * b
    return _tensordot(a, b, (-1, -2)) if b.ndim > 2 else matmul(a, b)


@implements(np.inner)
def _inner(a: Operand, b: Operand, /) -> Traced:
    a, b = lift(a), lift(b)
    return _tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.outer)
def _outer(a: Operand, b: Operand) -> Traced:
    a, b = lift(a), lift(b)
    if a.has_rows or b.has_rows:
        instead = "For each sequence's, write a[:, :, None] * b[:, None, :]"
        raise advice.mixing("np.outer", instead)
    return reshape(a, (-1, 1)) * reshape(b, -1)


@implements(np.linalg.matrix_power)
def _matrix_power(a: Traced, n: int) -> Traced:
    if n < 1 or a.ndim < 2 or a.dims[-1] != a.dims[-2]:
        raise TraceError("np.linalg.matrix_power is traced with square matrices, and a power of 1 or more")
    result = a
    for digit in f"{n:b}"[1:]:
        result = matmul(matmul(result, result), a) if digit == "1" else matmul(result, result)
    return result


@implements(np.linalg.solve)
def _solve(a: Operand, b: Operand) -> Traced:
    """Gauss and Jordan's elimination with partial pivoting. It is unrolled, and so for small matrices."""
    a, b = lift(a), lift(b)
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    if a.ndim < 2 or ROWS in a.dims[-2:] + b.dims[-2:] or not a.dims[-1] == a.dims[-2] == b.dims[-2]:
        raise TraceError(f"this takes matrices (..., n, n) and (..., n, k); got {a.shape} and {b.shape}")
    stack, size = common_dims([a.dims[:-2], b.dims[:-2]]), fixed_size(a, a.ndim - 1, "np.linalg.solve")
    rows = concatenate([broadcast_to(each, stack + each.dims[-2:]) for each in (a, b)], -1)
    index = iota((size, 1), 0)
    for done in range(size):
        is_pivot = index == where(index >= done, abs(rows[..., :1]), -1).argmax(-2, keepdims=True)
        pivot = where(is_pivot, rows, 0).sum(-2, keepdims=True)
        rows, pivot = where(is_pivot, rows[..., done : done + 1, :], rows), pivot[..., 1:] / pivot[..., :1]
        rows = where(index == done, pivot, rows[..., 1:] - rows[..., :1] * pivot)
    return rows


@implements("np.vecdot", np.linalg.vecdot)
def _vecdot(a: Operand, b: Operand, /, *, axis: int = -1) -> Traced:
    """`axis` counts in each operand, before they broadcast."""
    a, b = (moveaxis(value, own_axis(value, axis, "np.vecdot"), -1) for value in map(lift, (a, b)))
    return _einsum("...i,...i->...", a, b)


implements(np.linalg.inv)(lambda a: _solve(a, offsets(a, "np.linalg.inv") == 0))
implements("np.matvec")(lambda a, b, /: _einsum("...ij,...j->...i", a, b))
implements("np.vecmat")(lambda a, b, /: _einsum("...i,...ij->...j", a, b))
