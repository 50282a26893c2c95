"""`LoopNest`: all that a kernel does for one layer in one pass, and the buffers that it names.

A kernel takes a few hundred rows at a time, a chunk. The GEMMs outside the time loop run chunk by chunk
beside it, so that their results never leave the cache. Where those GEMMs are large they are left to
BLAS, and the kernel has only the loop.
"""

import collections
import functools
from typing import NamedTuple

from cuprnn._cache import cached
from cuprnn._compiler import graph, options, step, tape
from cuprnn._compiler.gradient import gradients
from cuprnn._compiler.graph import Name, Node
from cuprnn._compiler.loop import Loop
from cuprnn.backends.batch import RESTARTS, UNMASKED
from cuprnn.backends.cpu import loops
from cuprnn.backends.cpu.schedule import Gemm, MemRef, Operation, Subview, schedule
from cuprnn.backends.passes.ir import Pass, shown_roles
from cuprnn.backends.target import LINE


class DataLayout(NamedTuple):
    """What a kernel depends on beside its loop."""

    itemsize: int  # of the arithmetic
    directions: int

    @property
    def lanes(self) -> int:
        """The columns in a panel."""
        return LINE // self.itemsize

    def padded(self, columns: int) -> int:
        return columns + -columns % self.lanes


class MatrixGradient(NamedTuple):
    """leftᵀ·right over all rows, which is the gradient of `value`, a node in the parameters."""

    left: Subview
    right: Subview
    value: Node


class VectorGradient(NamedTuple):
    """The sum of these rows, which goes to `column` of "dvectors"."""

    rows: Subview
    width: int
    column: int


class LoopNest:
    """The operations' order is that of the attributes.

    Attributes:
        prologue: Computes `vectors` from `vector_sources`.
        gather, ahead: What runs for each step of a chunk, and then for the whole chunk.
        loop_body: One step.
        behind, scatter: What runs for the whole chunk, and then for each step. They make dx.
        matrix_gradients, vector_gradients: What is added up over each chunk.
        matrices: The value of each matrix that a `Gemm` names.
        vectors, chunk, step: Scratch.
        aliases: The roles of gradients that it does not write, each with that of an equal one.
        purposes: Of its random numbers.
    """

    is_backward = False

    def __init__(self, loop: Loop, layout: DataLayout) -> None:
        self.loop, self.layout, self.uses_blas = loop, layout, loops.uses_blas(loop)
        self.vectors = MemRef("vectors", "one", 0)
        self.chunk, self.step = MemRef("chunk", "chunk", 0), MemRef("step", "step", 0)
        self.gather: list[Operation] = []
        self.ahead: list[Gemm] = []
        self.loop_body: list[Operation] = []
        self.behind: list[Gemm] = []
        self.scatter: list[Operation] = []
        self.matrix_gradients: list[MatrixGradient] = []
        self.vector_gradients: list[VectorGradient] = []
        self.dvectors_width = 0
        self.matrices: dict[Node, Node] = {}
        self._read: set[Node] = set()
        self.aliases: dict[Name, Name] = {}
        self._x, self._in_chunk = step.x(loop.cell.inputs), dict[Node, Subview]()
        self._inputs = {
            self._x: _rows("x", self._x),
            options.DROPOUT_SCALE: MemRef("dropout_scale", "one", 1)[0],
            options.ZONEOUT: MemRef("zoneout", "one", 1)[0],
            options.LIVE: MemRef("flags", "batch", 1, UNMASKED)[0],
            options.RESTART: MemRef("flags", "batch", 1, RESTARTS)[0],
        }
        self._inputs |= {leaf: self.vectors.extend(leaf.width, layout.lanes) for leaf in loop.vectors}

    @functools.cached_property
    def whole_gradients(self) -> set[Node]:
        """The parameters whose gradient is one of `matrix_gradients`, in whole panels."""
        values = [*(each.value for each in self.matrix_gradients), *self.loop.vectors.values()]
        uses = collections.Counter(node for value in values for node in graph.walk([value]))
        return {v for v in values if v.op == "input" and uses[v] == 1 and v.width % self.layout.lanes == 0}

    def _schedule(self, outputs: list[tuple[Node, Subview]]) -> list[Operation]:
        self._read.update(graph.walk([node for node, _ in outputs]))
        operations = schedule(outputs, self._inputs, self.step, self.layout.lanes)
        for matrix in (each.matrix for each in operations if isinstance(each, Gemm)):
            self.matrices[matrix] = graph.rewrite([matrix], self.loop.matrices)[0]
        return operations

    def _keep(self, node: Node, outputs: list[tuple[Node, Subview]]) -> Subview:
        """Have `node` in the chunk, unless it is there."""
        if node not in self._in_chunk:
            place = self._in_chunk[node] = self.chunk.extend(node.width, self.layout.lanes)
            outputs.append((node, place))
            for start, part in graph.parts_of(node) if node.op == "concatenate" else ():
                self._in_chunk.setdefault(part, place.moved(start))
        return self._in_chunk[node]

    def _chunk_gemm(self, operand: Subview, matrix: Node) -> Gemm:
        self.matrices[matrix] = matrix
        return Gemm(operand, matrix, self.chunk.extend(matrix.width, self.layout.lanes))

    def _carry(self, old: list[Node], new: list[Node]) -> list[tuple[Node, Subview]]:
        self._inputs |= {leaf: MemRef(("state", i), "sequence", leaf.width)[0] for i, leaf in enumerate(old)}
        return [(node, self._inputs[leaf]) for leaf, node in zip(old, new, strict=True)]

    def _shown_places(self, nodes: list[Node]) -> list[tuple[Node, Subview]]:
        """Of y and what follows it, or of their gradients. A row has room for both directions."""
        roles = zip(nodes, shown_roles(len(nodes) - 1), strict=True)
        return [(node, MemRef(role, "batch", self.layout.directions * node.width)[0]) for node, role in roles]

    def _finish(self) -> None:
        self.purposes = sorted({node.attribute.purpose for node in self._read if node.op in graph.DRAWS})
        vectors = {leaf: value for leaf, value in self.loop.vectors.items() if leaf in self._read}
        self.vector_sources = _sources_of(list(vectors.values()))
        leaves = {node: graph.leaf(("source", i), node.shape) for i, node in enumerate(self.vector_sources)}
        self._inputs |= {leaf: MemRef(leaf.attribute, "one", leaf.width)[0] for leaf in leaves.values()}
        values = graph.rewrite(vectors.values(), leaves)
        self.prologue = self._schedule(
            [(v, self._inputs[leaf]) for v, leaf in zip(values, vectors, strict=True)]
        )
        # Rows that lie an odd number of lines apart do not push each other out of the cache.
        for scratch in (self.chunk, self.step):
            scratch.width |= self.layout.lanes


class Forward(LoopNest):
    def __init__(self, loop: Loop, layout: DataLayout) -> None:
        super().__init__(loop, layout)
        gathered: list[tuple[Node, Subview]] = []
        for index, (leaf, value) in enumerate(loop.feeds.items()):
            if self.uses_blas:
                self._inputs[leaf] = _rows(("feed", index), leaf)
            elif value.op == "matmul":
                self.ahead.append(self._chunk_gemm(self._keep(value.args[0], gathered), value.args[1]))
                self._inputs[leaf] = self.ahead[-1].product
            else:
                self._inputs[leaf] = self._inputs[self._x].moved(_first_column(value))
        self.gather = self._schedule(gathered)

        outputs = self._shown_places(loop.shown)
        if loop.switches.training:
            outputs += _tape_places(loop).items()
        self.loop_body = self._schedule(outputs + self._carry(loop.states, loop.new_states))
        self._finish()


class Backward(LoopNest):
    """With `masked`, it takes a mask although forward had none, as a truncated gradient needs."""

    is_backward = True

    def __init__(self, loop: Loop, layout: DataLayout, masked: bool) -> None:
        places = _tape_places(loop)
        loop = loops.with_mask(loop) if masked else loop
        super().__init__(loop, layout)
        leaves = {node: graph.leaf(("taped", index), node.shape) for index, node in enumerate(places)}
        self._inputs |= {leaves[node]: place for node, place in places.items()}
        self._inputs |= self._shown_places(loop.dshown)
        dstates, dfeeds, dvectors, operands, dproducts = (
            graph.rewrite(each, leaves) for each in loop.backward
        )

        outputs: list[tuple[Node, Subview]] = []
        if not self.uses_blas:
            for product, operand, dproduct in zip(loop.products, operands, dproducts, strict=True):
                self._add_matrix_gradient(loop.matrices[product.args[1]], operand, dproduct, outputs)
            self._pass_back(dfeeds, outputs)
        else:
            roles: dict[Node, Name] = {}  # an LSTM's product and feed have one gradient
            for name, nodes in (("dproduct", dproducts), ("dfeed", dfeeds), ("operand", operands)):
                for index, node in enumerate(nodes):
                    if roles.setdefault(node, (name, index)) != (name, index):
                        self.aliases[name, index] = roles[node]
            outputs += [(node, _rows(role, node)) for node, role in roles.items()]
        for node in dvectors:
            self.vector_gradients.append(
                VectorGradient(self._keep(node, outputs), node.width, self.dvectors_width)
            )
            self.dvectors_width += layout.padded(node.width)
        self.loop_body = self._schedule(outputs + self._carry(loop.dnew_states, dstates))
        self._finish()

    def _add_matrix_gradient(
        self, matrix: Node, operand: Node, dproduct: Node, outputs: list[tuple[Node, Subview]]
    ) -> None:
        left, right = self._keep(operand, outputs), self._keep(dproduct, outputs)
        # It is made as its parameter lies in memory, unless that would leave the panels mostly empty.
        turned = matrix.op == "transpose"
        if matrix.shape[not turned] < min(self.layout.lanes, matrix.shape[turned]):
            turned = not turned
        found = (right, left, graph.transpose(matrix)) if turned else (left, right, matrix)
        self.matrix_gradients.append(MatrixGradient(*found))

    def _pass_back(self, dfeeds: list[Node], outputs: list[tuple[Node, Subview]]) -> None:
        """From the feeds to x and their matrices."""
        seeds = []
        for index, (value, dfeed) in enumerate(zip(self.loop.feeds.values(), dfeeds, strict=True)):
            place = self._keep(dfeed, outputs)
            if value.op == "matmul":
                value, matrix = value.args
                self._add_matrix_gradient(matrix, self.loop.feed_operand(value), dfeed, outputs)
                self.behind.append(self._chunk_gemm(place, graph.transpose(matrix)))
                place = self.behind[-1].product
            seeds.append((value, graph.leaf(("dx", index), value.shape)))
            self._inputs[seeds[-1][1]] = place
        self.scatter = self._schedule([(gradients(seeds, [self._x])[0], _rows("dx", self._x))])


def nest_for(described: Pass, layer: int) -> LoopNest:
    task, signature = described.task, described.signature
    loop = loops.for_kernel(task.loop(layer))
    layout = DataLayout(task.wide_dtype.itemsize, task.spec.directions)
    return _nest(loop, layout, signature.backward, signature.truncates and not task.mask)


@cached()
def _nest(loop: Loop, layout: DataLayout, is_backward: bool, masked: bool) -> LoopNest:
    """Equal layers share one, and so a kernel."""
    return Backward(loop, layout, masked) if is_backward else Forward(loop, layout)


def _tape_places(loop: Loop) -> dict[Node, Subview]:
    buffer = MemRef("saved", "batch", 0)
    return {node: buffer.extend(node.width, 1) for node in tape.taped(loop)}


def _rows(name: Name, node: Node) -> Subview:
    return MemRef(name, "batch", node.width)[0]


def _sources_of(vectors: list[Node]) -> list[Node]:
    """A kernel does element-wise work on vectors. These are the parameters, and all else that it reads."""
    found = {
        node
        for node in graph.walk(vectors)
        if node.op in ("input", "array", "matmul", "transpose") or any(arg.shape[0] != 1 for arg in node.args)
    }
    return [node for node in graph.walk(vectors, found) if node in found]


def _first_column(value: Node) -> int:
    return value.attribute[1] if value.op == "slice" else 0
