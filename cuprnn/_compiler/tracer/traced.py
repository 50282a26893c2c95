"""`Traced`: what `step` gets in place of an array."""

import contextvars
import enum
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike

from cuprnn._cache import cached
from cuprnn._compiler import graph, hooks
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.tracer import advice, dtypes
from cuprnn._errors import TraceError

Shape: TypeAlias = Any
"""As a step sees or passes one: ints, `BATCH` and `Size`s."""
Dims: TypeAlias = graph.Shape
"""The same in the graph's words: ints, `ROWS` and the names of sizes."""
Strides: TypeAlias = tuple[int, ...] | None
Axes: TypeAlias = int | Sequence[int] | None
F = TypeVar("F", bound=Callable[..., Any])

_FUNCTIONS: dict[object, Callable[..., Any]] = {}
_signature = cached(512)(inspect.signature)

labels: contextvars.ContextVar[Mapping[str, str]] = contextvars.ContextVar("labels")
"""What the cell calls each named size."""


class Kind(enum.IntEnum):
    """The graph holds all three as floats. Two kinds together give the greater."""

    BOOL, INTEGER, FLOAT = range(3)


def implements(*functions: object) -> Callable[[F], F]:
    """Register what stands for some of NumPy's functions. It takes their arguments."""

    def register(implementation: F) -> F:
        _FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
        raise TraceError(advice.for_caller(sys._getframe(1), message.format(size=self)))

    return refuse


class _Batch:
    """B in a shape. It has no value, since one trace serves every batch."""

    def __repr__(self) -> str:
        return "B"

    def __eq__(self, other: object) -> bool:
        return other is self or self._refuse()

    __hash__ = object.__hash__
    _refuse = _refusal(advice.BATCH_SIZE)
    __index__ = __int__ = __float__ = __bool__ = __array__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __mod__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse


BATCH = _Batch()


class Traced(NDArrayOperatorsMixin):
    """A node with the shape that the array would have. The node's own shape is `layout(dims)`.

    Attributes:
        base: Whose memory a view shows.
        strides: Those of NumPy's array, in elements, if they are known. They say which reshape is a view.
    """

    def __init__(self, node: Node, dims: Sequence[graph.Size], kind: Kind = Kind.FLOAT) -> None:
        self.dims, self.kind, self.base = tuple(dims), kind, self
        self.batch_axis = self.dims.index(ROWS) if ROWS in self.dims else None
        shape, strides = _in_memory(self.dims)
        node = graph.constant(0) if 0 in shape else node
        self._node = node if node.shape == shape else graph.broadcast(node, shape)
        self.is_writable = True
        self.strides: Strides = strides
        self._lens: tuple[Traced, Callable[[Node], Node], Callable[[Node, Node], Node] | None] | None = None
        self._writes = 0  # to the base, as far as the node has them
        self._aliases, self._is_stale = [self], False

    @property
    def node(self) -> Node:
        if self.base._is_stale:
            raise TraceError(advice.VIEW_OR_COPY)
        if self._lens and self._writes < self.base._writes:
            self._node, self._writes = self._lens[1](self._lens[0].node), self.base._writes
        return self._node

    def node_axis(self, axis: int) -> int:
        if self.batch_axis is None:
            return axis + (self.ndim == 1)
        return 0 if axis == self.batch_axis else axis + (axis < self.batch_axis)

    def node_among(self, dims: Dims) -> Node:
        """With its axes where a value of `dims` has those that they broadcast with."""
        shape = layout((1,) * (len(dims) - len(self.dims)) + self.dims, dims)
        return self.node if self._node.shape == shape else graph.reshape(self.node, shape)

    def view(
        self,
        dims: Dims,
        strides: Strides,
        get: Callable[[Node], Node],
        put: Callable[[Node, Node], Node] | None,
    ) -> "Traced":
        """`get` gives its node from this one's. `put(this one's, its new one)` follows a write to it."""
        if 0 in dims:
            return Traced(self.node, dims, self.kind)
        view = Traced(get(self.node), dims, self.kind)
        view.base, view._lens, view._writes = self.base, (self, get, put), self.base._writes
        view.is_writable, view.strides = self.is_writable and put is not None, strides
        return view

    def alias(self, node: Node, dims: Dims) -> "Traced":
        """NumPy may give a view or a copy. After a write to one of the two, the other cannot be read."""
        other = Traced(node, dims, self.kind)
        other.is_writable, other.strides, other._aliases = self.is_writable, None, self.base._aliases
        other._aliases.append(other)
        return other

    def write(self, value: "Traced") -> None:
        """`self[...] = value`, which is of its kind."""
        if not self.is_writable:
            raise TraceError(advice.READ_ONLY)
        target, node = self, _FUNCTIONS[np.broadcast_to](value, self.dims).node
        while target._lens and (put := target._lens[2]):
            target = target._lens[0]
            node = put(target.node, node)
        target._node, target._writes = node, target._writes + 1
        for other in target._aliases:
            other._is_stale |= other is not target

    def __array_function__(
        self, function: Any, types: object, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        return call(
            f"{function.__module__.replace('numpy', 'np')}.{function.__name__}", function, args, kwargs
        )

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: object, out: Sequence[object] = (), **kwargs: object
    ) -> "Traced":
        name = ufunc.__name__
        homes = {"np": np, "scipy.special": sys.modules.get("scipy.special")}
        home = next((key for key, module in homes.items() if getattr(module, name, None) is ufunc), None)
        name = ".".join(part for part in (home, name, method) if part not in (None, "__call__"))
        result: Traced = call(name, name, args, kwargs)
        for target in out:
            if not isinstance(target, Traced):
                raise TraceError(advice.WRITE_TO_ARRAY)
            if not target.dims and target.is_writable:
                break  # NumPy's scalars are immutable, so `a += b` makes a new one
            if result.kind > target.kind:
                raise TraceError(advice.WRITE_TO_INTEGERS if target.kind else advice.WRITE_TO_BOOL)
            target.write(result)
            return target
        return result

    def __getitem__(self, key: object) -> "Traced":
        return _FUNCTIONS["getitem"](self, key)

    def __setitem__(self, key: object, value: "Operand") -> None:
        _FUNCTIONS["setitem"](self, key, value)

    def __len__(self) -> int:
        if not self.dims:
            raise TypeError("a scalar has no len()")
        if self.batch_axis == 0:
            raise TraceError(advice.for_caller(sys._getframe(1), advice.LENGTH))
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
    def dtype(self) -> np.dtype:
        return dtypes.of_weights() if self.kind == Kind.FLOAT else np.dtype(int if self.kind else bool)

    def reshape(self, *shape: Shape) -> "Traced":
        return _FUNCTIONS[np.reshape](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Axes) -> "Traced":
        return _FUNCTIONS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self) -> "Traced":
        return Traced(self.node, self.dims, self.kind)

    def flatten(self) -> "Traced":
        return self.copy().reshape(-1)

    def __deepcopy__(self, memo: object) -> "Traced":
        return self.copy()

    shape, ndim = property(lambda self: shown(self.dims)), property(lambda self: len(self.dims))
    size, has_rows = property(lambda self: math.prod(self.shape)), property(lambda self: ROWS in self.dims)
    T, mT = property(transpose), property(lambda self: self.swapaxes(-1, -2))
    sum, mean, var, std, max, min = map(_method, (np.sum, np.mean, np.var, np.std, np.max, np.min))
    prod, cumsum, cumprod, any, all = map(_method, (np.prod, np.cumsum, np.cumprod, np.any, np.all))
    argmax, argmin, argsort, clip, round = map(_method, (np.argmax, np.argmin, np.argsort, np.clip, np.round))
    squeeze, swapaxes, repeat, take = map(_method, (np.squeeze, np.swapaxes, np.repeat, np.take))
    ravel, diagonal, trace, dot, astype = map(_method, (np.ravel, np.diagonal, np.trace, np.dot, np.astype))
    __copy__ = copy
    __bool__ = __contains__ = _refusal(advice.BRANCH)
    __float__ = __int__ = __index__ = __complex__ = __round__ = item = tolist = _refusal(advice.NUMBER)
    __array__ = __dlpack__ = __dlpack_device__ = __reduce__ = _refusal(advice.ARRAY)


class Size(Traced):
    """A named size in a shape. In arithmetic it is a scalar."""

    def __init__(self, name: str) -> None:
        super().__init__(graph.size(name), (), Kind.INTEGER)

    def __repr__(self) -> str:
        return labels.get({}).get(self._node.attribute, self._node.attribute)

    def __eq__(self, other: object) -> Any:
        return (isinstance(other, Size) and other._node is self._node) or super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return self.__eq__(other) is not True and super().__ne__(other)

    def __hash__(self) -> int:
        return hash(self._node)

    __float__ = __int__ = __index__ = __array__ = _refusal(advice.NAMED_SIZE)


Operand: TypeAlias = Traced | ArrayLike


def count_call() -> None:
    if active := hooks.current.get():
        active.count()


def call(name: str, function: object, args: Sequence[object], kwargs: dict[str, object]) -> Any:
    if function not in _FUNCTIONS:
        raise TraceError(advice.unknown(name))
    count_call()
    try:
        _signature(_FUNCTIONS[function]).bind(*args, **kwargs)
    except TypeError as error:
        raise TraceError(advice.ARGUMENTS.format(name=name, error=error)) from None
    result: Any = _FUNCTIONS[function](*args, **kwargs)
    # NumPy lays a result out like its operands.
    operands = (each for arg in args for each in (arg if isinstance(arg, list | tuple) else [arg]))
    if _order_of(result) and result.base is result and any(_order_of(each) == "other" for each in operands):
        result.strides = None
    return result


def _order_of(value: Any) -> str | None:
    """Of the axes in memory, if it is a stand-in with two that a reshape could merge."""
    if not isinstance(value, Traced) or len(value.dims) - value.has_rows < 2:
        return None
    axes = [axis for axis, size in enumerate(value.dims) if size not in (1, ROWS)]
    if len(axes) < 2:
        return None
    steps = [abs(value.strides[axis]) for axis in axes] if value.strides else None
    return "C" if steps and steps == sorted(steps, reverse=True) else "other"


def count(dims: Sequence[graph.Size], unknown: int = 1) -> int:
    """The product of the sizes, with a number for those that a call settles."""
    return math.prod(unknown if isinstance(size, str) else size for size in dims)


def lift(value: Any) -> Traced:
    """A stand-in itself, or one for a number or a constant array."""
    if isinstance(value, Traced):
        return value
    values = np.asanyarray(value.get() if hasattr(value, "__cuda_array_interface__") else value)
    is_real = values.dtype.kind in "fiub" or values.dtype.name == "bfloat16"
    if type(values) is not np.ndarray or not is_real:
        raise TraceError(f"a constant must be a real number or a plain array of them; got {value!r:.80}")
    node = graph.array(values.reshape(layout(values.shape))) if values.size else graph.constant(0)
    return Traced(node, values.shape, kind_of(values.dtype))


def kind_of(dtype: np.dtype) -> Kind:
    return Kind.BOOL if dtype.kind == "b" else Kind.INTEGER if dtype.kind in "iu" else Kind.FLOAT


@cached()
def _in_memory(dims: Dims) -> tuple[graph.Shape, Strides]:
    """The node's shape, and the strides in C order."""
    return layout(dims), tuple(count(dims[axis + 1 :], 2) for axis in range(len(dims)))


def layout(dims: Dims, among: Dims | None = None) -> graph.Shape:
    """The node's shape: the batch's axis first, and two axes at least. `among` may say which that is."""
    if ROWS not in (among := among or dims):
        return (1,) * (2 - len(dims)) + dims
    axis = among.index(ROWS)
    return dims[axis], *(dims[:axis] + dims[axis + 1 :] or (1,))


def shown(dims: Dims) -> tuple[Any, ...]:
    return tuple(BATCH if size == ROWS else Size(size) if isinstance(size, str) else size for size in dims)


def dims_of(shape: Shape) -> Dims:
    sizes = (
        shape if isinstance(shape, tuple | list) or (type(shape) is np.ndarray and shape.ndim) else [shape]
    )
    return tuple(map(_dim_of, sizes))


def _dim_of(size: Any) -> graph.Size:
    if isinstance(size, Traced) and size.node.op != "size":
        raise TraceError(advice.COMPUTED_SIZE)
    if isinstance(size, Traced):
        return size.node.attribute
    return ROWS if size is BATCH else size if isinstance(size, str) else operator.index(size)
