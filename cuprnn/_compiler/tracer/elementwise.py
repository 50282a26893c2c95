"""Element-wise functions of stand-ins: broadcasting, and what NumPy does with bools."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn._compiler.operations import COMPARISONS
from cuprnn._compiler.tracer import advice, dtypes, formulas
from cuprnn._compiler.tracer.formulas import Formula
from cuprnn._compiler.tracer.traced import (
    BATCH,
    Operand,
    Shape,
    Traced,
    batch_axis_of,
    from_flat,
    gather,
    implements,
    lift,
    sizes_of,
)
from cuprnn._errors import TraceError

# On bools alone, NumPy takes these for logic.
_ON_BOOLS = {
    **dict.fromkeys(("add", "maximum", "fmax", "bitwise_or"), "logical_or"),
    **dict.fromkeys(("multiply", "minimum", "fmin", "bitwise_and"), "logical_and"),
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
_KEEP_BOOLS = ("absolute", "floor", "ceil", "trunc")
_COUNTING = ("add", "subtract", "multiply", "negative", "where", "sum", "slice", "concatenate", "broadcast")


def mapped(formula: Formula, *operands: Operand, is_bool: bool = False) -> Traced:
    """`formula` of the operands' nodes, broadcast as NumPy would."""
    values = [lift(operand) for operand in operands]
    shape = _common_shape([value.shape for value in values])
    return _filled(formula(*(_aligned(value, shape) for value in values)), shape, is_bool)


def _filled(node: Node, shape: Shape, is_bool: bool) -> Traced:
    if batch_axis_of(shape) is not None:
        return from_flat(node, shape, is_bool)
    rows, columns = (1, 1, *shape)[-2:]
    return Traced(graph.broadcast(node, (rows, columns)), shape, is_bool)


def _aligned(value: Traced, shape: Shape) -> Node:
    """A node that the graph's own broadcasting takes to that of `shape`."""
    if batch_axis_of(shape) is None:
        return value.node
    if math.prod(value.sizes) in (1, math.prod(sizes_of(shape))):
        return value.flat_node
    return gather(value.flat_node, np.broadcast_to(value.positions(), sizes_of(shape)))


def _common_shape(shapes: list[Shape]) -> Shape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    axes = [{size for size in column if size is BATCH or size != 1} or {1} for column in columns]
    shape = tuple(next(iter(sizes)) for sizes in reversed(axes))
    if any(len(sizes) > 1 for sizes in axes) or sum(size is BATCH for size in shape) > 1:
        lost_axis = any(each and each[-1] is BATCH for each in shapes)
        hint = ". Keep the last axis, with keepdims=True or a slice such as x[:, :1]" if lost_axis else ""
        raise TraceError(f"shapes {' and '.join(map(str, shapes))} do not broadcast{hint}")
    return shape


def _ufunc(name: str) -> Callable[..., Traced]:
    def run(*operands: Operand, dtype: DTypeLike | None = None) -> Traced:
        values = [lift(operand) for operand in operands]
        if dtype is not None and name not in formulas.PREDICATES:
            values = [astype(value, dtype) for value in values]
        on_bools = all(value.is_bool for value in values)
        op = _ON_BOOLS.get(name, name) if on_bools else name
        if op in formulas.PREDICATES:
            result = mapped(formulas.PREDICATES[op], *values, is_bool=True)
        elif op in formulas.ARITHMETIC:
            result = mapped(formulas.ARITHMETIC[op], *values, is_bool=on_bools and op in _KEEP_BOOLS)
        else:
            raise TraceError("&, |, ^ and ~ take comparisons, each in its brackets: (a > 0) & (a < 1)")
        return result if dtype is None else astype(result, dtype)

    return run


for _name in {*formulas.ARITHMETIC, *formulas.PREDICATES, *_ON_BOOLS}:
    implements(f"np.{_name}")(_ufunc(_name))
for _name, _formula in formulas.SCIPY.items():
    implements(f"scipy.special.{_name}")(lambda a, /, *, _formula=_formula: mapped(_formula, a))


@implements(np.where)
def where(condition: Operand, yes: Operand, no: Operand, /) -> Traced:
    yes, no = lift(yes), lift(no)
    return mapped(graph.where, condition, yes, no, is_bool=yes.is_bool and no.is_bool)


@implements(np.select)
def _select(condlist: Sequence[Operand], choicelist: Sequence[Operand], default: Operand = 0) -> Traced:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = where(condition, choice, default)
    return lift(default)


@implements(np.clip)
def _clip(
    a: Operand,
    a_min: Operand | None = None,
    a_max: Operand | None = None,
    *,
    min: Operand | None = None,
    max: Operand | None = None,
) -> Traced:
    low, high = a_min if min is None else min, a_max if max is None else max
    a = _copy(a) if low is None else _ufunc("maximum")(a, low)
    return a if high is None else _ufunc("minimum")(a, high)


@implements(np.round, np.around)
def _round(a: Operand, decimals: int = 0) -> Traced:
    return mapped(lambda node: formulas.rounded(node, decimals), a)


implements(np.fix)(lambda x: np.trunc(x))
implements(np.sinc)(lambda x: mapped(formulas.sinc, x))


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Traced:
    return (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)


@implements(np.nan_to_num)
def _nan_to_num(
    x: Operand, *, nan: float = 0.0, posinf: Operand | None = None, neginf: Operand | None = None
) -> Traced:
    if posinf is None or neginf is None:
        raise TraceError(
            "np.nan_to_num needs posinf= and neginf=, since the largest number depends on the type; "
            "or write np.where(np.isnan(a), 0, a)"
        )
    return cast_like(_select([np.isnan(x), x == np.inf, x == -np.inf], [nan, posinf, neginf], x), lift(x))


@implements(np.astype)
def astype(x: Traced, dtype: DTypeLike, /, *, copy: bool = True) -> Traced:
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return x if x.is_bool and not copy else mapped(formulas.truth, x, is_bool=True)
    if dtypes.is_the_weights(dtype) or (dtype.kind in "fiV" and x.is_bool):
        return Traced(x.node, x.shape) if copy or x.is_bool else x
    if dtype not in ("float32", "float64"):
        raise TraceError(advice.INTEGERS if dtype.kind in "iu" else advice.CAST.format(dtype=dtype))
    return mapped(lambda node: node if _is_count(node) else graph.apply(f"to_{dtype.name}", node), x)


def _is_count(root: Node) -> bool:
    """Whether it is made of comparisons and small whole numbers, which every float holds."""
    counts: set[Node] = set()
    for node in graph.walk([root]):
        if node.op in ("constant", "array"):
            values = graph.values_of(node) if node.op == "array" else np.float64(node.attribute)
            is_count = (np.rint(values.clip(-256, 256)) == values).all()
        else:
            terms = node.args[node.op == "where" :]
            is_count = node.op in (*COMPARISONS, "sign") or (
                node.op in _COUNTING and counts.issuperset(terms)
            )
        counts.update([node] * bool(is_count))
    return root in counts


@implements(np.copy)
def _copy(a: Operand) -> Traced:
    a = lift(a)
    return Traced(a.node, a.shape, a.is_bool)


@implements("spread")
def broadcast_to(array: Operand, shape: Shape | int) -> Traced:
    value, shape = lift(array), tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    common = _common_shape([value.shape, shape])
    if (sizes_of(common), batch_axis_of(common)) != (sizes_of(shape), batch_axis_of(shape)):
        raise TraceError(f"shape {value.shape} does not broadcast to {shape}")
    return _filled(_aligned(value, shape), shape, value.is_bool)


@implements(np.broadcast_to)
def _broadcast_view(array: Traced, shape: Shape | int) -> Traced:
    array.base.is_writable = False  # NumPy's view would show a later write
    return broadcast_to(array, shape)


@implements(np.full_like)
def _full_like(
    a: Traced, fill_value: Operand, dtype: DTypeLike | None = None, *, shape: Shape | int | None = None
) -> Traced:
    filled = broadcast_to(fill_value, a.shape if shape is None else shape)
    return cast_like(filled, a) if dtype is None else astype(filled, dtype)


def cast_like(value: Operand, *others: Traced) -> Traced:
    """A bool if all the others are, and else a number."""
    value = lift(value)
    return astype(value, bool) if all(each.is_bool for each in others) else Traced(value.node, value.shape)


def _like(fill: float) -> Callable[..., Traced]:
    return lambda a, dtype=None, *, shape=None: _full_like(a, fill, dtype, shape=shape)


implements(np.zeros_like)(_like(False))
implements(np.ones_like)(_like(True))
implements(np.empty_like)(_like(math.nan))


@implements(np.result_type)
def _result_type(*types: Traced | DTypeLike) -> np.dtype:
    """Constants do not widen a step's arithmetic, so a value's type stays."""
    own = [each.dtype for each in types if isinstance(each, Traced) and not each.is_bool]
    return own[0] if own else np.result_type(*(bool if isinstance(each, Traced) else each for each in types))
