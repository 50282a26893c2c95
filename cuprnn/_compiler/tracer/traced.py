"""`Traced`: what `step` gets in place of an array."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from cuprnn._cache import cached
from cuprnn._compiler import graph, hooks
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.tracer import advice, dtypes
from cuprnn._errors import TraceError

MOST_PIECES = 128  # back ends generate code for each
Shape: TypeAlias = tuple[Any, ...]
Axes: TypeAlias = int | Sequence[int] | None
F = TypeVar("F", bound=Callable[..., Any])

_FUNCTIONS: dict[object, Callable[..., Any]] = {}
_signature = cached(512)(inspect.signature)


class _Batch:
    """B in a shape. It has no value, since one trace serves every batch."""

    def __repr__(self) -> str:
        return "B"

    def __eq__(self, other: object) -> bool:
        return other is self or self._refuse()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TraceError(advice.for_caller(sys._getframe(1), advice.BATCH_SIZE))

    __hash__ = object.__hash__
    __index__ = __int__ = __float__ = __bool__ = __array__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __mod__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse


BATCH: Any = _Batch()


def implements(*functions: object) -> Callable[[F], F]:
    """Register what stands for some of NumPy's functions. It takes their arguments."""

    def register(implementation: F) -> F:
        _FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise TraceError(advice.for_caller(sys._getframe(1), message))

    return refuse


class Traced(NDArrayOperatorsMixin):
    """A node with the shape that the array would have.

    A row value has `BATCH` once in its shape, and its node's columns are the other axes, flattened. Any other
    value comes of parameters and constants alone, has at most two axes, and is laid out as its node is.
    """

    def __init__(self, node: Node, shape: Shape, is_bool: bool = False) -> None:
        self._node, self.shape, self.is_bool = node, tuple(shape), is_bool
        self.batch_axis = batch_axis_of(shape)
        if self.batch_axis is None and len(shape) > 2:
            raise TraceError(advice.THREE_AXES.format(shape=shape))
        self.is_writable = True
        self.base = self  # whose memory a view shows
        self._columns: np.ndarray | None = None  # a view's, in its base

    @property
    def node(self) -> Node:
        return self._node if self._columns is None else gather(self.base._node, self._columns)

    @property
    def has_rows(self) -> bool:
        return self.batch_axis is not None

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape for a batch of one."""
        return sizes_of(self.shape)

    @property
    def flat_node(self) -> Node:
        """With one sequence's elements, or all of a parameter's, in a row."""
        node = self.node
        if self.has_rows or node.shape[0] == 1:
            return node
        if node.op == "array":
            return graph.array(graph.values_of(node).reshape(1, -1))
        if node.width == 1:
            return graph.transpose(node)
        check_pieces(node.shape[0])
        return graph.concatenate(graph.cut(node, row, row + 1, 0) for row in range(node.shape[0]))

    def positions(self) -> np.ndarray:
        """Each element's column in `flat_node`."""
        return np.arange(math.prod(self.sizes)).reshape(self.sizes)

    def rearranged(self, function: Callable[[np.ndarray], np.ndarray], batch_axis: int) -> "Traced":
        """A row value's elements, moved as `function` moves an array's. It is a view where NumPy's is."""
        before = self.positions() if self._columns is None else self._columns
        columns = function(before)
        shape = (*columns.shape[:batch_axis], BATCH, *columns.shape[batch_axis + 1 :])
        result = Traced(gather(self.base._node, columns), shape, self.is_bool)
        if np.may_share_memory(before, columns):
            result.base, result._columns = self.base, columns
        return result

    def viewed_as(self, node: Node, shape: Shape) -> "Traced":
        """A view of a value without rows. Writes are not followed between the two, so both refuse them."""
        view = Traced(node, shape, self.is_bool)
        view.is_writable = self.is_writable = False
        return view

    def write(self, value: "Traced") -> None:
        """`self[...] = value`."""
        if not self.base.is_writable:
            raise TraceError(advice.WRITE_TO_PARAMETER)
        if self.is_bool and not value.is_bool:
            raise TraceError(advice.WRITE_TO_BOOL)
        node = _FUNCTIONS["spread"](value, self.shape).node
        if self._columns is not None:
            old = self.base._node
            order = np.arange(old.width)
            order[self._columns.ravel()] = old.width + np.arange(node.width)
            node = gather(graph.concatenate([old, node]), order)
        self.base._node = node

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> object:
        name = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
        if function not in _FUNCTIONS:
            raise TraceError(advice.unknown(name))
        return call(name, _FUNCTIONS[function], args, kwargs)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: object, out: Sequence[object] = (), **kwargs: object
    ) -> "Traced":
        name = ufunc.__name__
        homes = {"np": np, "scipy.special": sys.modules.get("scipy.special")}
        home = next((key for key, module in homes.items() if getattr(module, name, None) is ufunc), None)
        name = ".".join(part for part in (home, name, method) if part not in (None, "__call__"))
        if name not in _FUNCTIONS:
            raise TraceError(advice.unknown(name))
        result = call(name, _FUNCTIONS[name], args, kwargs)
        for target in out:
            if not isinstance(target, Traced):
                raise TraceError(advice.WRITE_TO_ARRAY)
            if not target.shape and target.is_writable:
                break  # NumPy's scalars are immutable, so `a += b` makes a new one
            target.write(result)
            return target
        return result

    def __getitem__(self, key: object) -> "Traced":
        return _FUNCTIONS["getitem"](self, key)

    def __setitem__(self, key: object, value: "Operand") -> None:
        target = self[key]
        if self.has_rows and target.base is not self.base:
            raise TraceError(advice.WRITE_BY_LIST)
        target.write(lift(value))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no len()")
        return int(self.shape[0])

    def __iter__(self) -> Iterator["Traced"]:
        if self.batch_axis == 0:
            raise TraceError(advice.for_caller(sys._getframe(1), advice.LOOP_OVER_BATCH))
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(advice.unknown(f".{name}"))

    def __repr__(self) -> str:
        return f"Traced{self.shape}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(bool) if self.is_bool else dtypes.of_weights()

    def reshape(self, *shape: "int | Shape") -> "Traced":
        return _FUNCTIONS[np.reshape](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Axes) -> "Traced":
        return _FUNCTIONS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "Traced":
        return _FUNCTIONS[np.astype](self, dtype, copy=copy)

    def flatten(self) -> "Traced":
        return self.copy().reshape(-1)

    def __deepcopy__(self, memo: object) -> "Traced":
        return self.copy()

    T, mT = property(transpose), property(lambda self: self.swapaxes(-1, -2))
    sum, mean, var, std, max, min = map(_method, (np.sum, np.mean, np.var, np.std, np.max, np.min))
    any, all, clip, round, dot, copy = map(_method, (np.any, np.all, np.clip, np.round, np.dot, np.copy))
    squeeze, swapaxes, repeat, take = map(_method, (np.squeeze, np.swapaxes, np.repeat, np.take))
    ravel, diagonal, trace = map(_method, (np.ravel, np.diagonal, np.trace))
    __copy__ = copy
    __bool__ = __contains__ = _refusal(advice.BRANCH)
    __float__ = __int__ = __index__ = __complex__ = __round__ = item = tolist = _refusal(advice.NUMBER)
    __array__ = __dlpack__ = __dlpack_device__ = __reduce__ = _refusal(advice.ARRAY)


Operand: TypeAlias = Traced | ArrayLike


def call(
    name: str, implementation: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object]
) -> Any:
    if active := hooks.current.get():
        active.count()
    try:
        _signature(implementation).bind(*args, **kwargs)
    except TypeError as error:
        raise TraceError(advice.ARGUMENTS.format(name=name, error=error)) from None
    return implementation(*args, **kwargs)


def lift(value: Operand) -> Traced:
    """A stand-in itself, or one for a number or a constant array."""
    if isinstance(value, Traced):
        return value
    values = np.asanyarray(value.get() if hasattr(value, "__cuda_array_interface__") else value)  # type: ignore[union-attr]
    is_real = values.dtype.kind in "fiub" or values.dtype.name == "bfloat16"
    if type(values) is not np.ndarray or not is_real or not values.size:
        raise TraceError(f"a constant must be a real number or a plain array of them; got {value!r:.80}")
    node = graph.array(values.reshape(-1, values.shape[-1] if values.ndim else 1))
    return Traced(node, values.shape, values.dtype == bool)


def from_flat(node: Node, shape: Shape, is_bool: bool = False) -> Traced:
    """The inverse of `Traced.flat_node`."""
    if batch_axis_of(shape) is not None:
        return Traced(graph.broadcast(node, (ROWS, math.prod(sizes_of(shape)))), shape, is_bool)
    rows, columns = (1, 1, *shape)[-2:]
    if columns == 1:
        return Traced(graph.transpose(node) if rows > 1 else node, shape, is_bool)
    check_pieces(rows)
    parts = (graph.cut(node, row * columns, (row + 1) * columns) for row in range(rows))
    return Traced(graph.concatenate(parts, 0), shape, is_bool)


def batch_axis_of(shape: Shape) -> int | None:
    return next((axis for axis, size in enumerate(shape) if size is BATCH), None)


def sizes_of(shape: Shape) -> tuple[int, ...]:
    return tuple(1 if size is BATCH else int(size) for size in shape)


def gather(node: Node, indices: np.ndarray, axis: int = 1) -> Node:
    """The node's columns or rows at `indices`, as a concatenation of slices."""
    indices = indices.ravel()
    if not indices.size:
        raise TraceError("this selects nothing, and a value needs at least one element; check the widths")
    strides, pieces, start = np.diff(indices), [], 0
    while start < len(indices):
        stride = strides[start] if start < len(strides) else None
        count = 1 + int(np.append(strides[start:] != stride, True).argmax()) if stride in (0, 1) else 1
        first = int(indices[start])
        piece = graph.cut(node, first, first + (count if stride == 1 else 1), axis)
        pieces.append(graph.broadcast(piece, graph.resized(node.shape, axis, count)))
        check_pieces(len(pieces))
        start += count
    return graph.concatenate(pieces, axis)


def check_pieces(count: int) -> None:
    if count > MOST_PIECES:
        raise TraceError(advice.MANY_PIECES.format(most=MOST_PIECES))
