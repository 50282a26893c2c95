"""What a step asks of the arithmetic beyond what its weights' type gives."""

from collections.abc import Iterable, Mapping

import numpy as np

from cuprnn import _limits
from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn._compiler.graph import Node, Size
from cuprnn._compiler.operations import COMPARISONS, ELEMENTWISE
from cuprnn._compiler.step import Step, size_name
from cuprnn._errors import TraceError, Unsupported

_WHOLE_NUMBERS = {"bfloat16": 256, "float16": 2048}  # up to which each holds them all


def check(cell: Step, dtype: np.dtype, outputs: Iterable[str], sizes: Mapping[str, Size]) -> None:
    """Raises if the step cannot run with weights of this type, these outputs and these named sizes."""
    for index, name in enumerate(cell.size_names):
        if isinstance(size := sizes[size_name(index)], int) and size > _limits.PLACES:
            raise ValueError(f"a named size may be at most {_limits.PLACES:,}; got {name} = {size:,}")
    if dtype.itemsize == 2:
        _check_indices(cell, dtype, outputs, sizes)
    if dtype != "float64" and _casts_to_float64(cell):
        raise TraceError(
            f"the step casts a value to float64, but with {dtype} weights all of it runs in float32. Use "
            'weights with dtype="float64"; or, if float32 will do, write a.astype(h.dtype), and ** for '
            "np.float_power"
        )


def _check_indices(cell: Step, dtype: np.dtype, outputs: Iterable[str], sizes: Mapping[str, Size]) -> None:
    """That neither y nor an output is an index which a half type would round to another."""
    most = _WHOLE_NUMBERS[dtype.name]
    named = dict(zip([*cell.states, *dict(cell.taps)], cell.roots, strict=True))
    for name in (cell.states[0], *outputs):
        for count in (sizes.get(each, each) for each in _counted(named[name])):
            if isinstance(count, int) and count - 1 > most:
                raise Unsupported(
                    f"{name!r} is an index of up to {count - 1:,}, but outputs have the weights' type, and "
                    f"{dtype} counts only to {most:,}. Keep it in a later state, and for the output tap "
                    f"index // {most} and index % {most}; or use float32 weights"
                )


@cached(512)
def _counted(root: Node) -> list[Size]:
    """The size of each axis whose places it may hold."""
    varying = graph.dependents([root], lambda node: node.op in ("input", *graph.DRAWS))

    def through(node: Node) -> tuple[Node, ...]:
        if node.op not in ("add", "subtract", "sum"):
            return graph.choices(node)
        own = tuple(arg for arg in node.args if arg in varying)
        return () if len(own) > 1 else own or node.args

    def counts(node: Node) -> bool:
        is_row = node.op == "array" and node.shape == (1, node.width)  # an iota among matrices
        return node.op == "iota" or (is_row and (graph.values_of(node) == np.arange(node.width)).all())

    return [
        node.shape[node.attribute if node.op == "iota" else 1]
        for node in graph.below(root, through)
        if counts(node)
    ]


@cached(128)
def _casts_to_float64(cell: Step) -> bool:
    return any(node.op == "to_float64" for node in graph.walk(cell.roots))


@cached(128)
def has_denormal(cell: Step, dtype: np.dtype) -> bool:
    """Whether it names a number such as 1e-38 in float32, which flushing would make zero."""
    form = np.finfo(dtype)
    least, most = float(form.smallest_subnormal) / 2, float(form.tiny)
    return any(n.op == "constant" and least < abs(n.attribute) < most for n in graph.walk(cell.roots))


def keeping_denormals(cell: Step, roots: list[Node]) -> list[Node]:
    """A GPU's quick division would flush a denormal that the step names."""
    if not has_denormal(cell, np.dtype("float32")):
        return roots
    return graph.rewrite(
        roots, rule=lambda n: graph.apply("exact_divide", *n.args) if n.op == "divide" else n
    )


def compared_extremes(roots: Iterable[Node]) -> set[Node]:
    """The maxima that are compared, as in an argmax or a maximum's gradient, and the values on their way.

    One must come from the very bits that it is compared with. So it is never handed to another kernel, which
    may round those otherwise when it computes them again.
    """
    origins: dict[Node, Node] = {}
    compared = set()
    for node in graph.walk(roots):
        varying = [arg for arg in node.args if arg.op != "constant"]
        if node.op in COMPARISONS:
            sides = (own for arg in varying for own in (arg, *arg.args * (arg.op == "subtract")))
            compared |= {origins[side] for side in sides if side in origins}
        elif node.op == "max":
            origins[node] = node
        elif node.op in (*ELEMENTWISE, *graph.VIEWS) and len(varying) == 1 and varying[0] in origins:
            origins[node] = origins[varying[0]]
    return {node for node, origin in origins.items() if origin in compared}


def compares_values(roots: Iterable[Node]) -> bool:
    """Whether it matters that a value has the same bits wherever it is computed."""
    tests = (node for node in graph.walk(roots) if node.op in COMPARISONS)
    return any(
        arg.op != "constant" and (other.op != "constant" or arg.op == "subtract")
        for test in tests
        for arg, other in (test.args, test.args[::-1])
    )


@cached(128)
def is_continuous(cell: Step) -> bool:
    """Whether rounding otherwise can only change it a little. A sample or a spike may take another path."""
    jumps = (*COMPARISONS, "sign", "floor", "ceil", "rint", "trunc", "fmod", "arctan2", "where", "take")
    return not any(node.op in jumps for node in graph.walk(cell.roots))
