"""An ONNX model's values as terms."""

import contextlib
import functools
import math
from typing import Any

from cuprnn.convert._formats.graphs.cells import Carried
from cuprnn.convert._formats.graphs.terms import Constant, Term, clamped, literal, pieces, sliced
from cuprnn.convert._formats.graphs.wiring import Run
from cuprnn.convert._formats.onnx import operators
from cuprnn.convert._formats.onnx.graph import Model, NotConstant, Scope
from cuprnn.convert._guards import Damaged

_SAME = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "MatMul", "Not")}
_SAME |= {name: name.lower() for name in ("Tanh", "Sigmoid", "Relu", "Softsign")}
_SAME |= {"Sum": "add", "Where": "select"}
_EACH = {
    *("BatchNormalization", "LayerNormalization", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Softplus"),
    *("HardSwish", "Erf", "Abs", "Neg", "Exp", "Log", "Sqrt", "Pow"),
}
_FLOATS = (1, 10, 11, 16)


class Terms:
    """`named` has each term that a node makes, in the order of the file. `runs` are by node's position."""

    def __init__(self, model: Model, recurrent: tuple[str, ...]) -> None:
        self.named: dict[Term, str] = {}
        self.runs: dict[int, Run] = {}
        self._known: dict[tuple[Scope, str], Term] = {}
        self._bodies = model.bodies
        self._looped = set(model.bodies.values())
        for position, (scope, node) in enumerate(model.nodes):
            if node.op_type in recurrent or position in model.bodies:
                run = self.runs[position] = Run(scope.name_of(node))
                made = [Term("output", detail=(run, index)) for index in range(len(node.output))]
            else:
                made = self._made_by(scope, node)
            made += [Term("other", *made[:1]) for _ in node.output[len(made) :]]  # such as Dropout's mask
            for name, term in zip(node.output, made, strict=False):
                self._known[scope, name] = term
                self.named.setdefault(term, scope.name_of(node))

    def of(self, scope: Scope, name: str) -> Term:
        while (scope, name) not in self._known:
            if outer := scope.origin(name):
                scope, name = outer
            elif scope.stores(name):
                self._known[scope, name] = self._constant(scope, name)
            else:
                self._known[scope, name] = Term("state" if scope in self._looped else "input")
        return self._known[scope, name]

    def loop(self, position: int, scope: Scope, node: Any) -> tuple[dict[Term, Carried], list[Term]]:
        """What a loop carries, and the number of its step."""
        inner = self._bodies[position]
        skipped = 2 if node.op_type == "Loop" else 0  # a Loop starts with its count and its condition
        states = [self.of(inner, value.name) for value in inner.body.input]
        rows = zip(states[skipped:], node.input[skipped:], inner.body.output[skipped // 2 :], strict=False)
        carried = {
            s: Carried(self.of(scope, a), self.of(inner, b.name), n) for n, (s, a, b) in enumerate(rows)
        }
        return {state: values for state, values in carried.items() if state is not values.first}, states[
            : skipped // 2
        ]

    def _constant(self, scope: Scope, name: str) -> Term:
        return Term(
            "constant", detail=Constant(lambda: scope.peek(name), functools.partial(scope.take, name))
        )

    def _made_by(self, scope: Scope, node: Any) -> list[Term]:
        args = [self.of(scope, name) if name else None for name in node.input]
        given = [arg for arg in args if arg]
        if node.domain in ("", "ai.onnx"):
            is_stored = all(arg.op == "constant" for arg in given)
            if is_stored and node.op_type in (*operators.OPERATORS, "Constant"):
                return [self._constant(scope, name) for name in node.output]
            # An operator that makes no sense is the runtime's concern, unless a layer needs it.
            with contextlib.suppress(NotConstant, Damaged, ValueError, IndexError, KeyError, TypeError):
                return _translated(node.op_type, args, scope.attributes(node), len(node.output))
        return [Term("other", *given) for _ in node.output]


def _translated(op: str, args: list[Any], attributes: dict[str, Any], count: int) -> list[Term]:
    def integers(position: int, attribute: str = "") -> list[int]:
        if position >= len(args) or args[position] is None:
            return list(attributes.get(attribute, []))
        if not args[position].constant:
            raise NotConstant(op)
        return [int(n) for n in args[position].value().ravel()]

    x, axis = args[0], attributes.get("axis", 0)
    match op:
        case _ if op in _SAME and len(args) == _arity(op):
            return [Term(_SAME[op], *args)]
        case _ if op in _EACH:
            return [Term("each", x)]
        case "Identity" | "Dropout":
            return [x]
        case "Cast":
            return [x if attributes["to"] in _FLOATS else Term("cast", x)]
        case "Gemm" if (
            not attributes.get("transA") and attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
        ):
            product = Term("matmul", x, Term("transpose", args[1]) if attributes.get("transB") else args[1])
            return [Term("add", product, args[2]) if args[2:] and args[2] else product]
        case "Clip":
            bounds = zip([*args[1:], None, None], ("min", "max"), (-math.inf, math.inf), strict=False)
            return [clamped(x, *(arg or literal(attributes.get(key, end)) for arg, key, end in bounds))]
        case "HardSigmoid":
            alpha, beta = attributes.get("alpha", 0.2), attributes.get("beta", 0.5)
            top = 6 if math.isclose(alpha, 1 / 6, rel_tol=1e-6) else 1
            line = Term("add", Term("mul", x, literal(alpha * top)), literal(beta * top))
            return [Term("div", clamped(line, literal(0), literal(top)), literal(top))]
        case "Split":
            return pieces(x, axis, count, integers(1, "split"))
        case "Slice":
            starts, ends = integers(1, "starts"), integers(2, "ends")
            axes, strides = integers(3, "axes") or range(len(starts)), integers(4) or [1] * len(starts)
            for cut in zip(axes, starts, ends, strides, strict=True):
                x = sliced(x, *cut)
            return [x]
        case "Gather":
            order = integers(1) if args[1].constant else []
            is_flip = len(order) > 1 and order == list(range(len(order)))[::-1]
            return [Term("flip", x, detail=axis) if is_flip else Term("gather", *args, detail=axis)]
        case "ReverseSequence":
            return [Term("flip", x, detail=attributes.get("time_axis", 0))]
        case "Transpose":
            return [Term("transpose", x, detail=attributes.get("perm"))]
        case "Squeeze" | "Unsqueeze":
            return [Term(op.lower(), x, detail=tuple(integers(1, "axes")) or None)]
        case "Concat":
            return [Term("concat", *args, detail=axis)]
        case "Reshape":
            return [Term("reshape", x)]
        case "Expand" | "Tile":
            return [Term("repeat", x)]
        case "ConstantOfShape":
            return [Term("repeat", literal(operators.filled_with(attributes.get("value"))))]
    raise NotConstant(op)


def _arity(op: str) -> int:
    return 3 if op == "Where" else 1 if op in ("Not", "Tanh", "Sigmoid", "Relu", "Softsign") else 2
