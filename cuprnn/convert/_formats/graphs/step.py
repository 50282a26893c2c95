"""One step of a cell among plain operators. Only terms that are exactly a cell's equations are taken."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuprnn.convert._assemble import Part, weights_dtype
from cuprnn.convert._formats.graphs.terms import ACTIVATIONS, RESHAPES, Constant, Term
from cuprnn.convert._guards import MAX_DEPTH

_MAX_TERMS = 300  # several times what an LSTM with a matrix per gate has


class Step(NamedTuple):
    """`fields` are those of `Spec`. `new_c` is what becomes of an LSTM's `c`."""

    fields: dict[str, Any]
    part: Part
    dtype: np.dtype
    constants: Sequence[Constant]
    x: Term
    h: Term
    c: Term | None = None
    new_c: Term | None = None


class _Sum(NamedTuple):
    """Terms times their (inputs, units) matrices, a bias, and products of two terms."""

    matrices: dict[Term, np.ndarray]
    bias: np.ndarray = np.zeros(())
    products: tuple[Term, ...] = ()

    def scaled(self, factor: float, shift: float = 0) -> "_Sum":
        matrices = {term: matrix.astype("float64") * factor for term, matrix in self.matrices.items()}
        return _Sum(matrices, self.bias * factor + shift)


class _Gate(NamedTuple):
    function: str
    sum: _Sum


def steps(new_h: Term, *, gated_only: bool = False) -> Iterator[Step]:
    """Each way to read `new_h` as a cell's next h. Shapes alone may not tell x from h."""
    matcher = _Matcher()
    return itertools.chain(matcher.lstm(new_h), matcher.gru(new_h), () if gated_only else matcher.rnn(new_h))


def bare(term: Term) -> Term:
    """Without changes of shape, and the dropout masks of ones that inference leaves behind."""
    while True:
        term = term.behind(*RESHAPES)
        inner = next((a for a, b in term.operands("mul") if b.behind("repeat").number() == 1), None)
        if inner is None:
            return term
        term = inner


def _activation(term: Term) -> tuple[str, Term]:
    return (term.op, term.args[0]) if term.op in ACTIVATIONS else ("identity", term)


def _scaling(term: Term) -> tuple[Term, float]:
    """The term as another times a number."""
    if term.op == "div" and (divisor := term.args[1].number()):
        return term.args[0], 1 / divisor
    factors = ((a, b.number()) for a, b in term.operands("mul"))
    return next(((a, factor) for a, factor in factors if factor is not None), (term, 1.0))


def _clamp(term: Term) -> tuple[Term, float | None, float | None]:
    """The term as another within a lower and an upper bound."""
    bounds: dict[str, float | None] = {}
    for _ in range(2):
        if term.op == "relu":
            term, bounds["max"] = term.args[0], 0
        elif found := [(a, b) for op in ("min", "max") for a, b in term.operands(op) if b.constant]:
            bounds[term.op], term = found[0][1].number(), found[0][0]
    return term, bounds.get("max"), bounds.get("min")


class _Matcher:
    def __init__(self) -> None:
        self._sums: dict[Term, _Sum | None] = {}
        self._constants: list[Constant] = []
        self._dtypes: set[np.dtype] = set()

    def lstm(self, new_h: Term) -> Iterator[Step]:
        """h' = o · act(c'), where c' = f · c + i · act(g)."""
        for o, squashed in new_h.operands("mul"):
            function, new_c = _activation(squashed)
            for kept, written in new_c.operands("add"):
                for (f, c), (i, g) in itertools.product(kept.operands("mul"), written.operands("mul")):
                    gates = [self._gate(term) for term in (i, f, g, o)]
                    if gates[2] and gates[2].function == function and not c.constant:
                        found = self._steps("lstm", gates)
                        yield from (step._replace(c=bare(c), new_c=new_c) for step in found)

    def gru(self, new_h: Term) -> Iterator[Step]:
        """h' = z · h + (1 − z) · n."""
        for kept, written in new_h.operands("add"):
            for (z, h), (rest, n) in itertools.product(kept.operands("mul"), written.operands("mul")):
                if rest.op == "sub" and rest.args[1] is z and rest.args[0].number() == 1:
                    for r, candidate, late_bias in self._candidates(self._gate(n), bare(h)):
                        found = self._steps("gru", [self._gate(r), self._gate(z), candidate], late_bias)
                        yield from (step for step in found if step.h is bare(h))

    def rnn(self, new_h: Term) -> Iterator[Step]:
        yield from self._steps("rnn_tanh", [self._gate(new_h)])

    def _candidates(self, n: _Gate | None, h: Term) -> Iterator[tuple[Term, _Gate, np.ndarray | None]]:
        """The reset gate, the candidate without it, and the bias that it multiplies if it comes after."""
        if n is None:
            return
        matrices, bias, products = n.sum
        for r, late in products[0].operands("mul") if len(products) == 1 and h not in matrices else ():
            if (own := self._sum(late)) and list(own.matrices) == [h] and not own.products:
                yield r, _Gate(n.function, _Sum(matrices | own.matrices, bias)), own.bias
        for term in () if h in matrices else matrices:
            for r, _ in (pair for pair in term.operands("mul") if bare(pair[1]) is h):
                renamed = {h if key is term else key: matrix for key, matrix in matrices.items()}
                yield r, _Gate(n.function, _Sum(renamed, bias, products)), None

    def _steps(
        self, cell: str, given: Sequence[_Gate | None], late_bias: np.ndarray | None = None
    ) -> Iterator[Step]:
        gates = [gate for gate in given if gate and len(gate.sum.matrices) == 2 and not gate.sum.products]
        if len(gates) < len(given) or any(
            g.sum.matrices.keys() != gates[0].sum.matrices.keys() for g in gates
        ):
            return
        functions = [gate.function for gate in gates]
        fields: dict[str, Any] = {"cell": cell, "activation": functions.pop(min(2, len(gates) - 1))}
        if len(set(functions)) > 1:
            return
        fields |= {"gate_activation": functions[0]} if functions else {}
        fields |= {"reset_after": late_bias is not None} if cell == "gru" else {}
        biases = [gate.sum.bias for gate in gates] + ([] if late_bias is None else [late_bias])
        for x, h in itertools.permutations(gates[0].sum.matrices):
            inputs, size = gates[0].sum.matrices[x].shape
            shapes = {(gate.sum.matrices[x].shape, gate.sum.matrices[h].shape) for gate in gates}
            if shapes != {((inputs, size), (size, size))} or any(b.size not in (1, size) for b in biases):
                continue
            part = {
                kind: np.concatenate([gate.sum.matrices[term].T for gate in gates])
                for kind, term in (("weight_ih", x), ("weight_hh", h))
            }
            rows = [np.broadcast_to(bias, size) for bias in biases]
            if any(row.any() for row in rows):
                part["bias_ih"] = np.concatenate(rows[: len(gates)])
                part |= (
                    {} if late_bias is None else {"bias_hh": np.concatenate([np.zeros(2 * size), rows[3]])}
                )
            bias = "both" if "bias_hh" in part else "input" if "bias_ih" in part else "none"
            sizes = {"input_size": inputs, "hidden_size": size, "bias": bias}
            yield Step(fields | sizes, part, weights_dtype(*self._dtypes), self._constants, x, h)

    def _gate(self, term: Term) -> _Gate | None:
        inner, scale = _scaling(term)
        inner, low, high = _clamp(inner)
        if low == 0 and high and math.isclose(scale * high, 1, rel_tol=1e-6):
            # Any slope can move into the weights. These two leave Keras's weights as they are.
            width, own = 6 if high == 6 else 5, self._sum(inner)
            if own is None or own.products:
                return None
            return _Gate(f"hard_sigmoid_{width}", own.scaled(width / high, -width / 2))
        function, inner = _activation(term)
        own = self._sum(inner)
        return own and _Gate(function, own)

    def _sum(self, term: Term, depth: int = 0) -> _Sum | None:
        if term not in self._sums:
            self._sums[term] = None
            if depth < MAX_DEPTH and len(self._sums) < _MAX_TERMS:
                self._sums[term] = self._new_sum(
                    term.behind(*RESHAPES) if not term.constant else term, depth + 1
                )
        return self._sums[term]

    def _new_sum(self, term: Term, depth: int) -> _Sum | None:
        if term.constant:
            bias = self._take(term).squeeze()
            return _Sum({}, bias.astype("float64")) if bias.ndim <= 1 else None
        inner, factor = _scaling(term)
        if inner is not term:
            own = self._sum(inner, depth)
            return own.scaled(factor) if own and not own.products else None
        match term:
            case Term("matmul", (operand, weights)) if weights.constant:
                matrix = self._take(weights)
                if matrix.ndim != 2 or matrix.dtype.kind in "iub":
                    return None
                self._dtypes.add(matrix.dtype)
                return _Sum({bare(operand): matrix})
            case Term("mul"):
                return _Sum({}, products=(term,))
            case Term("add", (left, right)):
                return _added(self._sum(left, depth), self._sum(right, depth))
            case Term("slice", (whole,), (1 | -1, cut)):
                return _columns(self._sum(whole, depth), cut)
        return None

    def _take(self, term: Term) -> np.ndarray:
        self._constants += filter(None, [term.constant])
        return term.value()


def _width(*sums: _Sum) -> int | None:
    widths = {matrix.shape[1] for own in sums for matrix in own.matrices.values()}
    widths |= {own.bias.size for own in sums if own.bias.size != 1}
    return None if len(widths) > 1 else max(widths, default=1)


def _added(left: _Sum | None, right: _Sum | None) -> _Sum | None:
    if not left or not right or left.matrices.keys() & right.matrices.keys() or not _width(left, right):
        return None
    products = left.products + right.products
    return (
        _Sum(left.matrices | right.matrices, left.bias + right.bias, products) if len(products) < 2 else None
    )


def _columns(whole: _Sum | None, cut: Any) -> _Sum | None:
    if not whole or whole.products or not (width := _width(whole)):
        return None
    columns = cut(width)
    matrices = {term: matrix[:, columns] for term, matrix in whole.matrices.items()}
    return _Sum(matrices, np.broadcast_to(whole.bias, width)[columns])
