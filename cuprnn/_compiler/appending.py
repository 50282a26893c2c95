"""A step's small given values as further columns of x, so that a time loop of matrices can run it."""

import math

from cuprnn._cache import cached
from cuprnn._compiler import graph, step
from cuprnn._compiler.step import Step

_MOST_COLUMNS = 1024  # every row repeats them, and what is computed from them


@cached(512)
def with_given_appended(cell: Step) -> Step | None:
    """`None` unless that leaves matrices alone, and a recurrent GEMM, which is where a time loop gains.

    The given values follow x in their order. A step that has neither gets a column that it never reads.
    """
    from cuprnn._compiler.matrices import as_matrices  # `import cuprnn` need not wait for it

    if cell.size_names or (added := sum(math.prod(shape) for _, shape in cell.given)) > _MOST_COLUMNS:
        return None
    x, start = step.x(max(1, cell.inputs + added)), cell.inputs
    columns = {step.x(cell.inputs): graph.cut(x, 0, start)} if start else {}
    for name, shape in cell.given:
        leaf, width = step.given(name, shape), math.prod(shape)
        columns[leaf], start = graph.reshape(graph.cut(x, start, start + width), leaf.shape), start + width
    roots = as_matrices(graph.rewrite(cell.roots, columns))
    found = cell.with_roots(roots)._replace(inputs=x.width, given=())
    recurrent = graph.dependents(found.new_states, lambda node: step.kind_of(node) == "state")
    return found if not found.has_tensors and any(node.op == "matmul" for node in recurrent) else None
