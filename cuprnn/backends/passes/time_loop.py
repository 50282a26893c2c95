"""`TimeLoop`: one layer's loop in one direction, as array code.

It keeps only the old states on the tape. Backward computes every step again from those and from x.
"""

from cuprnn._arrays import Array, exact_sum
from cuprnn._compiler import graph
from cuprnn._compiler.graph import kind_of
from cuprnn.backends.passes import outer
from cuprnn.backends.passes.ir import shown_roles
from cuprnn.backends.passes.operands import Operands
from cuprnn.backends.passes.stepping import Stepping


class TimeLoop:
    """It carries the states, or their gradients, from one chunk of a wavefront to the next."""

    def __init__(self, own: Operands, direction: int) -> None:
        self._loop, self._direction, self._sums = own.loop, direction, dict[object, Array]()
        fixed = self._loop.vectors | self._loop.matrices
        values = own.evaluate(fixed.values(), direction)
        self._stepping = Stepping(own, direction, dict(zip(fixed, values, strict=True)))

    def forward(self, own: Operands) -> list[Array]:
        """Returns the rows of what the loop shows."""
        loop, direction = self._loop, self._direction
        by_row = {leaf: own.read(role, direction) for role, leaf in outer.feeds(loop).items()}
        if "product" in own:
            by_row[loop.products[0]] = own.read("product", direction)
        return self._stepping.forward(own, loop.states, loop.new_states, loop.shown, by_row)

    def backward(self, own: Operands, leaves_product: bool) -> None:
        """With `leaves_product`, another operation adds what passes through the recurrent GEMM."""
        loop, direction = self._loop, self._direction
        by_row = dict(zip(loop.states, self._stepping.saved(own), strict=True))
        by_row |= zip(loop.feeds, own.evaluate(loop.feeds.values(), direction), strict=True)
        for role, leaf in zip(shown_roles(len(loop.dshown) - 1), loop.dshown, strict=True):
            zeros = own.xp.zeros((own.count, leaf.width), own.dtype)
            by_row[leaf] = own.block(role, direction) if role in own else zeros
        roots = [node for group in loop.backward for node in group]
        if leaves_product:
            gemms = [node for node in graph.walk(roots) if node.op == "matmul" and node not in loop.products]
            roots = graph.rewrite(roots, {node: graph.constant(0, node.shape) for node in gemms})
        leaves = outer.gradients(loop)
        summed = [role for role in leaves if kind_of(role) == "dvector"]
        rows = {role: own.xp.zeros((own.count, leaves[role].width), own.dtype) for role in summed}
        targets = [rows[role] if role in rows else own.read(role, direction) for role in leaves]
        self._stepping.run(own, loop.dnew_states, roots, by_row, targets)
        for role in summed:
            self._sums[role] = exact_sum(rows[role], 0) + self._sums.get(role, 0)
            own.write(role, self._sums[role], direction)
