"""An ONNX model's values as terms."""

import contextlib
import functools
import itertools
import math
from typing import Any

from onnx import NodeProto

from cuprnn.convert._formats.graphs.cells import Carried
from cuprnn.convert._formats.graphs.terms import (
    ENDLESS,
    RESHAPES,
    Constant,
    NotConstant,
    Run,
    Term,
    clamped,
    literal,
    pieces,
    sliced,
    squeezed,
)
from cuprnn.convert._formats.onnx import operators
from cuprnn.convert._formats.onnx.graph import Model, Scope
from cuprnn.convert._formats.onnx.tensor import Attributes
from cuprnn.convert._formats.quantisation import dequantised
from cuprnn.convert._guards import Damaged, check_depth
from cuprnn.convert._wiring import Other

_SAME = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "MatMul", "Not")}
_SAME |= {name: name.lower() for name in ("Tanh", "Sigmoid", "Relu", "Softsign")}
_SAME |= {"Sum": "add", "Where": "select"}
_EACH = {
    *("BatchNormalization", "LayerNormalization", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Softplus"),
    *("HardSwish", "Erf", "Abs", "Neg", "Exp", "Log", "Sqrt", "Pow"),
}
_FLOATS = (1, 10, 11, 16)


class Terms:
    """`made` has each term that a node makes, in the order of the file. `runs` are by node's position."""

    def __init__(self, model: Model, recurrent: tuple[str, ...]) -> None:
        self.made: dict[Term, None] = {}
        self.runs: dict[int, Run] = {}
        self._known: dict[tuple[Scope, str], Term] = {}
        self._model, self._looped = model, set(model.bodies.values())
        self._dequantised: dict[tuple[Term, ...], Term] = {}
        results = []
        for position, (scope, node) in enumerate(model.nodes):
            node = scope.defaults.get(node.output[0], node) if node.output else node
            args = [self.of(scope, name) if name else None for name in node.input]
            if node.op_type in recurrent or position in model.bodies:
                run = self.runs[position] = Run(scope.name_of(node))
                made = [Term("output", *filter(None, args), detail=(run, n)) for n in range(len(node.output))]
            else:
                made = self._made_by(scope, node, args)
            made += [Term("other", *made[:1]) for _ in node.output[len(made) :]]  # such as Dropout's mask
            for name, term in zip(node.output, made, strict=False):
                self._known[scope, name], self.made[term] = term, None
                if term.label is None and term not in args:
                    term.label = Other(scope.name_of(node), node.op_type)
                    term.shape = scope.declared_shape(name) or ()
            results.append([term for term in made if term not in args and term.op in ("other", "output")])
        for position, scopes in model.inner.items():  # a node also depends on what its subgraphs use
            ends = [self.outputs(scope) for scope in scopes]
            for index, term in enumerate(results[position]):
                if term.detail == "If":
                    term.become("either", *(own[index] for own in ends if index < len(own)))
                elif index == 0:
                    term.args += (Term("other", *itertools.chain(*ends)),)
                else:
                    term.args += results[position][0].args[-1:]

    def outputs(self, scope: Scope) -> list[Term]:
        return [self.of(scope, value.name) for value in scope.body.output]

    def of(self, scope: Scope, name: str) -> Term:
        for depth in itertools.count():
            if (scope, name) in self._known:
                break
            check_depth(depth // 2)
            if elsewhere := self._model.results.get((scope, name)) or scope.origin(name):
                scope, name = elsewhere
            elif scope.stores(name):
                self._known[scope, name] = self._constant(scope, name)
                self._known[scope, name].shape = scope.declared_shape(name) or ()
            else:
                op = "state" if scope in self._looped else "input"
                term = self._known[scope, name] = Term(op, label=Other(name, "the input"))
                term.shape = scope.declared_shape(name) or ()
        return self._known[scope, name]

    def loop(self, position: int) -> tuple[dict[Term, Carried], list[Term], dict[int, Term]]:
        """What a loop carries, the number of its step, and what it stacks for each of its other outputs."""
        (scope, node), inner = self._model.nodes[position], self._model.bodies[position]
        skipped = 2 if node.op_type == "Loop" else 0  # a Loop starts with its count and its condition
        states = [self.of(inner, value.name) for value in inner.body.input]
        results = self.outputs(inner)[skipped // 2 :]
        rows = list(zip(states[skipped:], node.input[skipped:], results, strict=False))
        carried = {state: Carried(self.of(scope, a), b, n) for n, (state, a, b) in enumerate(rows)}
        changing = {state: values for state, values in carried.items() if state is not values.first}
        return changing, states[: skipped // 2], dict(enumerate(results[len(rows) :], len(rows)))

    def bounds(self, position: int) -> list[Term]:
        """A loop's count, what its condition compares its counters with, and an input for any other test."""
        (scope, node), inner = self._model.nodes[position], self._model.bodies[position]
        if node.op_type != "Loop":
            return []
        bounds, seen = [self.of(scope, name) for name in node.input[:1] if name], set[Term]()
        pending = self.outputs(inner)[:1]
        while pending:
            if (term := pending.pop().behind("cast", *RESHAPES)) in seen:
                continue
            seen.add(term)
            match term:
                case Term("other", _, "And"):
                    pending += term.args
                case Term("other", (counter, bound), "Less") if _is_count(counter):
                    bounds.append(bound)
                case _ if term.op == "either" or (term.varies and term.op != "state"):
                    bounds.append(Term("input"))
        return bounds

    def _constant(self, scope: Scope, name: str) -> Term:
        return Term(
            "constant", detail=Constant(lambda: scope.peek(name), functools.partial(scope.take, name))
        )

    def _made_by(self, scope: Scope, node: NodeProto, args: list[Term | None]) -> list[Term]:
        given = [arg for arg in args if arg]
        if node.domain in ("", "ai.onnx"):
            is_stored = all(arg.op == "constant" for arg in given)
            if is_stored and node.op_type in (*operators.OPERATORS, "Constant"):
                return [self._constant(scope, name) for name in node.output]
            if product := node.op_type == "Mul" and len(given) == 2 and self._integer_product(*given):
                return [product]
            # An operator that makes no sense is the runtime's concern, unless a layer needs it.
            with contextlib.suppress(NotConstant, Damaged, ValueError, IndexError, KeyError, TypeError):
                return _translated(node.op_type, args, scope.attributes(node), len(node.output))
        return [Term("other", *given, detail=node.op_type) for _ in node.output]

    def _integer_product(self, product: Term, scales: Term) -> Term | None:
        """ONNX Runtime's `quantize_dynamic` rounds x, multiplies it in integers, and applies both scales."""
        match product, scales:
            case (
                Term(
                    "other", (Term("other", (x,), "DynamicQuantizeLinear"), steps, _, zero), "MatMulInteger"
                ),
                Term("mul", (Term("other", (same,), "DynamicQuantizeLinear"), scale)),
            ) if same is x and steps.constant and scale.constant and zero.constant:
                if (parts := (steps, scale, zero)) not in self._dequantised:
                    constant = Constant(
                        lambda: dequantised(*(part.value() for part in parts)),
                        lambda: [part.constant.claim() for part in parts if part.constant],
                        is_quantised=True,
                    )
                    self._dequantised[parts] = Term("constant", detail=constant)
                return Term("matmul", x, self._dequantised[parts], label=product.label)
        return None


def _translated(op: str, args: list[Any], attributes: Attributes, count: int) -> list[Term]:
    def integers(position: int, attribute: str = "") -> list[int]:
        if position >= len(args) or args[position] is None:
            return list(attributes.get(attribute, []))
        return args[position].integers()

    x, axis = args[0], attributes.get("axis", 0)
    match op:
        case _ if op in _SAME and len(args) == _arity(op):
            return [Term(_SAME[op], *args)]
        case _ if op in _EACH:
            return [Term("each", *filter(None, args))]
        case "Mean" if len(args) == 2:
            return [Term("div", Term("add", *args), literal(2))]
        case "Shape":
            return [sliced(Term("shape", x), 0, attributes.get("start", 0), attributes.get("end", ENDLESS))]
        case "Identity" | "Dropout" if not any(training and training.number() != 0 for training in args[2:]):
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
            return [Term("flip", x, *filter(None, args[1:]), detail=attributes.get("time_axis", 0))]
        case "Transpose":
            return [Term("transpose", x, detail=attributes.get("perm"))]
        case "Squeeze":
            return [squeezed(x, integers(1, "axes"))]
        case "Unsqueeze":
            return [Term("unsqueeze", x, detail=tuple(integers(1, "axes")))]
        case "Concat":
            return [Term("concat", *filter(None, args), detail=axis)]
        case "Reshape":
            return [Term("reshape", *filter(None, args))]
        case "Expand" | "Tile":
            return [Term("repeat", x)]
        case "ConstantOfShape":
            return [Term("repeat", literal(attributes["value"]))]
    raise NotConstant(op)


def _is_count(term: Term) -> bool:
    term = term.behind("cast", *RESHAPES)
    return term.op == "state" or any(b.number() == 1 for _, b in term.operands("add"))


def _arity(op: str) -> int:
    return 3 if op == "Where" else 1 if op in ("Not", "Tanh", "Sigmoid", "Relu", "Softsign") else 2
