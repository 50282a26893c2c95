"""`Pass`, `Op` and `Buffer`.

    kind                 reads                         writes
    join                 the parameters                w: one vector, in the task's type
    pack                 source, mask, reset           target: x as rows; flags
    learned              w                             ("first", i): a layer's share of a learned state
    append               source, given, mask           target: x with the given values as further columns
    input_gemm           x, w                          ("feed", i)
    recurrent_gemm       ("first", 0), w               product: that of a first and only step
    time_loop            feeds, ("first", i), w        y, ("output", k), ("last", i), saved
    merge                source                        target: the directions joined, after dropout
    truncate             flags                         flags: within the last steps; whole: who has no more
    split                source, factors               target: the gradient of `merge`
    time_loop_backward   y (its gradient), saved, ...  ("dfeed", i), ("dvector", i), ("operand", i), ...
    dx_gemm, dh_gemm     those                         dx; ("last", 0), which it adds to
    dw_gemm              those, x                      dw: the layer's share
    detach               source                        target, ("dgiven", name): the gradient of `append`
    unpack               source                        target: dx, summed over the members that share x
    scan                 x, w, ("first", i), given     y, ("output", k), ("last", i), saved
    scan_backward        y, ("output", k), saved, ...  ("last", i), dx, dw, ("dgiven", name)

A scan is a whole layer of any step: it stands for a time loop and the GEMMs around it. Backward it reads x, w
and each ("given", name) again, and under the roles of y and the outputs their gradients.
"first" and "last" are where a time loop starts and ends: backward, the final states' gradient is first.
A `wavefront` and a `one_launch` only hold other operations.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cuprnn._arrays import DType
from cuprnn._compiler.graph import ROWS, Name, Node
from cuprnn._layout import layout_of
from cuprnn.backends import parameters
from cuprnn.backends.interface import Signature, Task
from cuprnn.spec import cell_name

POSITIONS, SEQUENCES, WINDOW = "positions", "sequences", "window"
MOVES = ("pack", "merge", "split", "unpack")
LOOPS, SCANS = ("time_loop", "time_loop_backward"), ("scan", "scan_backward")
_SIZES: dict[str | int, str] = {ROWS: "N", POSITIONS: "T·B", SEQUENCES: "B", WINDOW: "chunk·B"}

Home = Literal["caller", "tape", "workspace", "chip", "heap"]
"""A buffer "on chip" is one that a time loop has taken in: it never reaches memory. One on the heap is
allocated apart when it is first used, so that a library can keep it."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array (members, copies, rows, blocks, pitch), of which `width` columns of each block count.

    Attributes:
        rows: A number, or the batch's `ROWS`, the caller's `POSITIONS`, a state's `SEQUENCES`, or a `WINDOW`:
            the rows of one chunk of a wavefront.
        copies: One for each direction; in a state or a given value's gradient, for each layer and direction.
        blocks: The directions of y or of an output, side by side.
        padding: Further columns of each block, which hold zeros. Array code leaves them out.
        shared: All members of an ensemble have the same.
    """

    name: str
    rows: str | int
    width: int
    dtype: DType
    home: Home = "workspace"
    copies: int = 1
    blocks: int = 1
    padding: int = 0
    shared: bool = False

    @property
    def pitch(self) -> int:
        return self.width + self.padding

    @property
    def row_bytes(self) -> int:
        return self.blocks * self.pitch * self.dtype.itemsize

    def __repr__(self) -> str:
        width = f"{self.width} + {self.padding}" if self.padding else str(self.width)
        axes = [self.copies, _SIZES.get(self.rows, self.rows), self.blocks]
        return f"{self.name} ({', '.join([*(str(axis) for axis in axes if axis != 1), width])}) {self.home}"


Roles = dict[Name, Buffer]


class Op(NamedTuple):
    """It does its work for every member and direction.

    Attributes:
        reads, writes: By their roles. What is zeros, or not wanted, is left out.
        inner: What it holds. A time loop does these itself: forward before each step, and backward after.
        chunk: The steps that each layer takes in a wave of a wavefront.
    """

    kind: str
    layer: int = 0
    reads: Mapping[Name, Buffer] = {}
    writes: Mapping[Name, Buffer] = {}
    inner: tuple["Op", ...] = ()
    chunk: int = 0

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for op in walk([self]) for buffer in (*op.reads.values(), *op.writes.values())]

    def renamed(self, new: Callable[[Buffer], Buffer]) -> "Op":
        reads, writes = ({role: new(each) for role, each in own.items()} for own in (self.reads, self.writes))
        return self._replace(reads=reads, writes=writes, inner=tuple(op.renamed(new) for op in self.inner))


class Pass(NamedTuple):
    """A backward pass keeps the forward operations too, so that both agree on the tape.

    Attributes:
        arguments: The caller's buffers, by the names in the signature.
    """

    task: Task
    signature: Signature
    arguments: Mapping[str, Buffer]
    forward: tuple[Op, ...]
    backward: tuple[Op, ...] = ()

    @property
    def ops(self) -> tuple[Op, ...]:
        """Those that run."""
        return self.backward if self.signature.backward else self.forward

    @property
    def tape(self) -> list[Buffer]:
        """By name, since no rewrite of the forward operations alone may move them."""
        taped = (each for each in buffers_of(self.forward) if each.home == "tape")
        return sorted(taped, key=lambda each: each.name)

    def with_ops(self, ops: Iterable[Op]) -> "Pass":
        if self.signature.backward:
            return self._replace(backward=tuple(ops))
        return self._replace(forward=tuple(ops))

    def renamed(self, new: Mapping[Buffer, Buffer]) -> "Pass":
        def each_of(ops: Iterable[Op]) -> tuple[Op, ...]:
            return tuple(op.renamed(lambda old: new.get(old, old)) for op in ops)

        return self._replace(forward=each_of(self.forward), backward=each_of(self.backward))

    def locate(self, w: Buffer, leaf: Node, layer: int, direction: int) -> tuple[Buffer, int]:
        """Where a parameter of `w` or of dw lies: in which buffer, and after how many elements."""
        name, start = parameters.slot_of(self.task.spec, leaf, layer, direction)
        if w.name == "w" and "w" not in self.arguments:
            return self.arguments[f"w.{name}"], start
        return w, layout_of(self.task.spec).slots[name].offset + start

    def parts_of_w(self) -> dict[Buffer, int]:
        """The caller's parameters, and after how many elements of the flat vector each starts."""
        if "w" in self.arguments:
            return {self.arguments["w"]: 0}
        slots = layout_of(self.task.spec).slots
        return {self.arguments[f"w.{name}"]: slot.offset for name, slot in slots.items()}

    def title(self) -> str:
        spec, direction = self.task.spec, "backward" if self.signature.backward else "forward"
        layers = f"{spec.num_layers} {'bidirectional ' * spec.bidirectional}layer"
        layers += "s" * (spec.num_layers > 1)
        members = f", {spec.ensemble} members" * bool(spec.ensemble)
        return f"{direction}: {cell_name(spec)}, {layers}{members}, {self.task.dtype.name}"

    def __str__(self) -> str:
        return "\n".join([self.title(), *(line for op in self.ops for line in lines_of(op))])


def shown_roles(outputs: int) -> list[Name]:
    """Of y and of so many further outputs."""
    return ["y", *(("output", index) for index in range(outputs))]


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        yield from walk(op.inner)


def buffers_of(ops: Iterable[Op]) -> list[Buffer]:
    """Each once, in the order of their first use."""
    return list(dict.fromkeys(buffer for op in ops for buffer in op.buffers))


def lines_of(op: Op, indent: str = "  ", with_buffers: bool = True) -> Iterator[str]:
    reads, writes = (", ".join(each.name for each in own.values()) for own in (op.reads, op.writes))
    if op.reads or op.writes:
        yield f"{indent}{writes or '_'} = {op.kind}({reads})"
    else:
        yield f"{indent}{op.kind}{f' in chunks of {op.chunk} steps' * bool(op.chunk)}"
    if with_buffers:
        yield from (f"{indent}    {each}" for each in op.writes.values() if each.home != "caller")
    for inner in op.inner:
        yield from lines_of(inner, indent + "  | ", with_buffers)
