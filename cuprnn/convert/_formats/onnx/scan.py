"""A layer that ONNX's recurrent nodes cannot express, as its traced step in a Scan of plain operators."""

from collections.abc import Mapping, Sequence

import numpy as np

from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import ROWS, Node
from cuprnn._compiler.step import Step
from cuprnn._errors import Unsupported
from cuprnn.convert._formats.onnx.builder import Builder

_SAME = {
    **{name: name.title() for name in ("abs", "add", "exp", "log", "sigmoid", "sign", "sqrt", "tanh")},
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "maximum": "Max",
    "minimum": "Min",
    "matmul": "MatMul",
    "transpose": "Transpose",
}
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}


def scan(
    outer: Builder,
    cell: Step,
    parameters: Mapping[str, str],
    x: str,
    states: Sequence[str],
    counts: str,
    reverse: bool,
    dtype: np.dtype,
) -> list[str]:
    """One direction. Returns y, (T, B, ·), and the final states.

    Args:
        parameters: By their names in `cell`.
        states: Each (B, ·).
        counts: (T, B, 1) bool, false in the padding.
        dtype: What to compute in.
    """
    known = {step.x(cell.inputs): outer.cast(x, dtype)}
    for name, shape in cell.parameters:
        leaf = step.parameter(name, shape)
        known[leaf] = outer.add("Reshape", outer.cast(parameters[name], dtype), outer.integers(*leaf.shape))
    # What no state reaches is computed before the loop, for all steps at once.
    looped = graph.dependents(cell.new_states, lambda node: step.kind_of(node) == "state")
    fed = [arg for node in graph.walk(cell.new_states) if node in looped for arg in node.args]
    fed = [node for node in dict.fromkeys(fed) if node not in looped]
    _compute(outer, fed, known, dtype)
    sequences = {node: known[node] for node in fed if node.shape[0] == ROWS}

    body = Builder(outer)
    for node in (*cell.old_states, *sequences):
        known[node] = body.input(body.fresh("step"), dtype, ["B", node.width])
    is_step = body.input(body.fresh("counts"), "bool", ["B", 1])
    _compute(body, cell.new_states, known, dtype)
    in_padding = [*(known[old] for old in cell.old_states), body.scalar(0, dtype)]
    for new, other in zip([*cell.new_states, cell.new_states[0]], in_padding, strict=True):
        body.output(
            body.fresh("next"), body.add("Where", is_step, known[new], other), dtype, ["B", new.width]
        )

    *finals, y = results = [outer.fresh("Scan") for _ in range(len(states) + 1)]
    states, scanned = [outer.cast(state, dtype) for state in states], [*sequences.values(), counts]
    outer.node(
        "Scan", [*states, *scanned], results, body=body.proto, num_scan_inputs=len(scanned),
        scan_input_directions=[int(reverse)] * len(scanned), scan_output_directions=[int(reverse)],
    )  # fmt: skip
    return [y, *finals]


def _compute(into: Builder, roots: Sequence[Node], known: dict[Node, str], dtype: np.dtype) -> None:
    for node in graph.walk(roots, known):
        if node not in known:
            known[node] = _operation(into, node, [known[arg] for arg in node.args], dtype)


def _operation(into: Builder, node: Node, args: list[str], dtype: np.dtype) -> str:
    """Axes count from the end, since a value may have time's axis before its own two."""
    match node.op:
        case op if op in _SAME:
            return into.add(_SAME[op], *args)
        case op if op in _COMPARISONS:
            return into.cast(into.add(_COMPARISONS[op], *args), dtype)
        case "where":
            return into.add("Where", into.cast(args[0], "bool"), *args[1:])
        case "constant":
            return into.scalar(node.attribute, dtype)
        case "expm1":
            return into.add("Sub", into.add("Exp", *args), into.scalar(1, dtype))
        case "log1p":
            return into.add("Log", into.add("Add", *args, into.scalar(1, dtype)))
        case "slice":
            axis, start = node.attribute
            return into.cut(args[0], start, start + node.shape[axis], axis - 2)
        case "concatenate":
            return into.add("Concat", *args, axis=node.attribute - 2)
        case "sum":
            return into.add("ReduceSum", *args, into.integers(node.attribute - 2))
        case "variance":
            centred = into.add("Sub", *args, into.add("ReduceMean", *args, axes=[node.attribute - 2]))
            return into.add("ReduceMean", into.add("Mul", centred, centred), axes=[node.attribute - 2])
    raise Unsupported(f"ONNX cannot express this cell's {node.op}")
