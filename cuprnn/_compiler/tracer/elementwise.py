"""Element-wise functions of stand-ins: broadcasting, and what NumPy does with bools and integers."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.operations import COMPARISONS
from cuprnn._compiler.tracer import advice, dtypes, formulas, integers
from cuprnn._compiler.tracer.formulas import Formula
from cuprnn._compiler.tracer.traced import (
    Dims,
    Kind,
    Operand,
    Shape,
    Traced,
    dims_of,
    implements,
    kind_of,
    layout,
    lift,
    shown,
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
_KEEP_INTEGERS = (
    *("add", "subtract", "multiply", "floor_divide", "remainder", "fmod", "power", "square", "sign"),
    *("negative", "positive", "conjugate", "maximum", "minimum", "fmax", "fmin", *_KEEP_BOOLS),
)
_COUNTING = ("add", "subtract", "multiply", "negative", "where", "sum", "concatenate", *graph.VIEWS)


def mapped(formula: Formula, *operands: Operand, kind: Kind = Kind.FLOAT) -> Traced:
    """`formula` of the operands' nodes, broadcast as NumPy would."""
    values = [lift(operand) for operand in operands]
    dims = common_dims([value.dims for value in values])
    return Traced(formula(*(value.node_among(dims) for value in values)), dims, kind)


def common_dims(shapes: Sequence[Dims]) -> Dims:
    columns = itertools.zip_longest(*(dims[::-1] for dims in shapes), fillvalue=1)
    axes = [set(column) - {1} or {1} for column in columns]
    common = tuple(next(iter(sizes)) for sizes in reversed(axes))
    if any(len(sizes) > 1 for sizes in axes) or common.count(ROWS) > 1:
        places = {dims[::-1].index(ROWS) for dims in shapes if ROWS in dims}
        hint = advice.LOST_AXIS if len(places) > 1 or 0 in places else ""
        raise TraceError(f"shapes {' and '.join(str(shown(dims)) for dims in shapes)} do not broadcast{hint}")
    return common


def _ufunc(name: str) -> Callable[..., Traced]:
    def run(*operands: Operand, dtype: DTypeLike | None = None) -> Traced:
        values = [lift(operand) for operand in operands]
        if dtype is not None and name not in formulas.PREDICATES:
            values = [astype(value, dtype) for value in values]
        kind = max(value.kind for value in values)
        op = name if kind else _ON_BOOLS.get(name, name)
        if kind == Kind.INTEGER and op in ("remainder", "fmod", "floor_divide"):
            values[0] = mapped(functools.partial(integers.dividend, op), *values, kind=kind)
        if op in formulas.PREDICATES:
            result = mapped(formulas.PREDICATES[op], *values, kind=Kind.BOOL)
        elif op in formulas.ARITHMETIC:
            least = Kind.BOOL if op in _KEEP_BOOLS else Kind.INTEGER if op in _KEEP_INTEGERS else Kind.FLOAT
            result = mapped(formulas.ARITHMETIC[op], *values, kind=max(kind, least))
            result = cast(result, Kind.INTEGER) if op == "reciprocal" and kind != Kind.FLOAT else result
        elif kind == Kind.INTEGER:
            raise TraceError(advice.BITS)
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
    return mapped(graph.where, condition, yes, no, kind=max(yes.kind, no.kind))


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
    a = lift(a).copy() if low is None else _ufunc("maximum")(a, low)
    return a if high is None else _ufunc("minimum")(a, high)


@implements(np.round, np.around)
def _round(a: Operand, decimals: int = 0) -> Traced:
    return mapped(lambda node: formulas.rounded(node, decimals), a, kind=lift(a).kind or Kind.FLOAT)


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
    return cast(_select([np.isnan(x), x == np.inf, x == -np.inf], [nan, posinf, neginf], x), lift(x).kind)


def cast(value: Operand, kind: Kind) -> Traced:
    value = lift(value)
    if value.kind <= kind:
        return Traced(value.node, value.dims, kind)
    return mapped(formulas.ARITHMETIC["trunc"] if kind else formulas.truth, value, kind=kind)


@implements(np.astype)
def astype(x: Traced, dtype: DTypeLike, /, *, copy: bool = True) -> Traced:
    dtype = np.dtype(dtype)
    kind, is_wide = kind_of(dtype), dtype in ("float32", "float64", "int32", "int64")
    if not (
        is_wide or dtype.kind == "b" or dtypes.is_the_weights(dtype) or (dtype.kind in "fiuV" and not x.kind)
    ):
        raise TraceError((advice.INTEGERS if kind == Kind.INTEGER else advice.CAST).format(dtype=dtype))
    if kind == x.kind == Kind.FLOAT and not dtypes.is_the_weights(dtype):
        return mapped(lambda node: node if _is_count(node) else graph.apply(f"to_{dtype.name}", node), x)
    return x if kind == x.kind and not copy else cast(x, kind)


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


@implements(np.broadcast_to)
def broadcast_to(array: Operand, shape: Shape) -> Traced:
    value, dims = lift(array), dims_of(shape)
    if any(isinstance(size, int) and size < 0 for size in dims) or common_dims([value.dims, dims]) != dims:
        raise TraceError(f"shape {value.shape} does not broadcast to {shown(dims)}")
    own = layout((1,) * (len(dims) - value.ndim) + value.dims, dims)
    return value.view(dims, None, lambda node: graph.broadcast(graph.reshape(node, own), layout(dims)), None)


@implements(np.result_type)
def _result_type(*types: Traced | DTypeLike) -> np.dtype:
    """Constants do not widen a step's arithmetic, so a value's type stays."""
    own = [each.dtype for each in types if isinstance(each, Traced) and each.kind == Kind.FLOAT]
    return (
        own[0]
        if own
        else np.result_type(*(each.dtype if isinstance(each, Traced) else each for each in types))
    )


implements(np.copy)(lambda a: a.copy())
