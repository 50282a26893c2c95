"""How the vectors and matrices that a kernel needs come from the parameters.

Native code reads slices and transposes in place, and does element-wise work on vectors. Whatever else a cell
does to its parameters is left to NumPy. A source is a parameter, or such a result.
"""

from collections.abc import Iterable

from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node
from cuprnn._compiler.stages import View


def view_of(matrix: Node) -> View:
    """Its buffer is the source."""
    if matrix.op == "transpose":
        return view_of(matrix.args[0]).transposed
    if matrix.op == "slice":
        return view_of(matrix.args[0]).moved(*matrix.attribute)
    return View(matrix, 0, (matrix.width, 1))


def of_vectors(vectors: Iterable[Node]) -> list[Node]:
    vectors = list(vectors)
    found = {
        node
        for node in graph.walk(vectors)
        if node.op in ("input", "array", "matmul", "transpose") or any(arg.shape[0] != 1 for arg in node.args)
    }
    return [node for node in graph.walk(vectors, found) if node in found]
