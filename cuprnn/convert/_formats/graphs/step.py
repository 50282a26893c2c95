"""One step of a cell among plain operators. Only terms that are exactly a cell's equations are taken."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cuprnn.convert._assemble import Fields, Part, weights_dtype
from cuprnn.convert._formats.graphs.terms import ACTIVATIONS, RESHAPES, Constant, Cut, Term
from cuprnn.convert._guards import MAX_DEPTH

_MAX_TERMS = 300  # several times what an LSTM with a matrix per gate has
_MAX_NESTING = 8


class _Matrix(NamedTuple):
    """(inputs, units) times a factor. It is a view, so that a step costs little however wide it is."""

    values: np.ndarray
    factor: float = 1

    def equals(self, other: "_Matrix") -> bool:
        is_same = self.values.__array_interface__ == other.values.__array_interface__
        return self.factor == other.factor and (is_same or np.array_equal(self.values, other.values))


class _Sum(NamedTuple):
    """Terms times their matrices, a bias, and products of two terms."""

    matrices: dict[Term, _Matrix]
    bias: np.ndarray = np.zeros(())
    products: tuple[Term, ...] = ()

    @property
    def is_bias(self) -> bool:
        return not self.matrices and not self.products

    def scaled(self, factor: float, shift: float = 0) -> "_Sum":
        matrices = {term: _Matrix(m.values, m.factor * factor) for term, m in self.matrices.items()}
        return _Sum(matrices, self.bias * factor + shift)


class _Gate(NamedTuple):
    function: str
    sum: _Sum


class Step(NamedTuple):
    """`fields` are those of `Spec`. A GRU's reset multiplies `late_bias`. `new_c` is what becomes of `c`."""

    fields: Fields
    gates: Sequence[_Gate]
    late_bias: np.ndarray
    dtype: np.dtype
    constants: list[Constant]
    x: Term
    h: Term
    c: Term | None = None
    new_c: Term | None = None

    @property
    def states(self) -> dict[str, Term]:
        return {"h": self.h, "c": self.c} if self.c else {"h": self.h}

    def matrices(self, term: Term) -> list[_Matrix]:
        return [gate.sum.matrices[bare(term)] for gate in self.gates]

    def follows(self, before: "Step") -> bool:
        """Whether this is the same cell, and takes that step's c."""
        biases = zip(
            *([gate.sum.bias for gate in s.gates] + [s.late_bias] for s in (self, before)), strict=False
        )
        matrices = (s.matrices(s.x) + s.matrices(s.h) for s in (self, before))
        return (
            self.fields == before.fields
            and self.c is (before.new_c and bare(before.new_c))
            and all(itertools.starmap(_is_close, biases))
            and all(map(_Matrix.equals, *matrices))
        )

    def part(self) -> Part:
        size, part = self.fields["hidden_size"], {}
        for kind, term in (("weight_ih", self.x), ("weight_hh", self.h)):
            part[kind] = np.concatenate(
                [m.values.T.astype("float64") * m.factor for m in self.matrices(term)]
            )
        if self.fields["bias"] != "none":
            part["bias_ih"] = np.concatenate([np.broadcast_to(gate.sum.bias, size) for gate in self.gates])
        if self.fields["bias"] == "both":
            part["bias_hh"] = np.concatenate([np.zeros(2 * size), np.broadcast_to(self.late_bias, size)])
        return part


def steps(new_h: Term) -> list[Step]:
    """Each way to read `new_h` as a cell's next h. Shapes alone may not tell x from h."""
    for splits in (False, True):
        matcher = _Matcher(splits=splits)
        found = [*matcher.lstm(new_h), *matcher.gru(new_h), *matcher.rnn(new_h)]
        if found or not matcher.could_split:
            break
    return found


def folded_start(step: Step) -> Term | None:
    """The x of the step before this one, if that starts from zeros and has lost what they multiply."""
    matchers = (_Matcher(splits=splits, drops_zeros=True) for splits in (False, True))
    return next((x for matcher in matchers for x in matcher.starts(step)), None)


def _is_close(a: np.ndarray, b: np.ndarray) -> bool:
    """An exporter that adds two biases rounds their sum."""
    return len({a.size, b.size} - {1}) < 2 and bool(np.all(abs(a - b) <= 1e-6 * (1 + abs(b))))


def _without_zeros(term: Term) -> Term:
    """A sum without its product by zeros."""
    rests = (a for a, b in term.operands("add") if any(c.number() == 0 for _, c in b.operands("mul")))
    return next(rests, term)


def _count_products(term: Term, depth: int = 0) -> int:
    """Of the matrices in a sum, without reading them."""
    term = term.behind(*RESHAPES, "slice", "gather", "flip", "repeat")
    if term.op in ("add", "mul", "div", "min", "max", *ACTIVATIONS) and depth < _MAX_NESTING:
        return sum(_count_products(arg, depth + 1) for arg in term.args)
    return (term.op == "matmul") * (1 + (bool(term.args) and term.args[0].op == "concat"))


def bare(term: Term) -> Term:
    """Without changes of shape, and the dropout masks of ones that inference leaves behind."""
    while True:
        term = term.behind(*RESHAPES)
        inner = next((a for a, b in term.operands("mul") if b.behind("repeat").number() == 1), None)
        if inner is None:
            return term
        term = inner


def _activation(term: Term) -> tuple[str, Term]:
    if term.op == "slice" and (whole := term.args[0]).op in ACTIVATIONS:  # of several gates at once
        return whole.op, Term("slice", *whole.args, detail=term.detail)
    return (term.op, term.args[0]) if term.op in ACTIVATIONS else ("identity", term)


def _complement(term: Term) -> Term | None:
    return term.args[1] if term.op == "sub" and term.args[0].number() == 1 else None


def _blends(new_h: Term) -> Iterator[tuple[Term, Term, Term]]:
    """z, h and n, where h' = z · h + (1 − z) · n. PyTorch writes z · (h − n) + n."""
    for kept, written in new_h.operands("add"):
        for z, h in kept.operands("mul"):
            yield from ((z, h, n) for rest, n in written.operands("mul") if _complement(rest) is z)
            if h.op == "sub" and h.args[1] is written:
                yield z, h.args[0], written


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
    """With `splits`, a product of two terms side by side is two products, as TensorFlow 1 has for x and h."""

    def __init__(self, *, splits: bool = False, drops_zeros: bool = False) -> None:
        self._splits, self._drops_zeros, self.could_split = splits, drops_zeros, False
        self._sums: dict[Term, _Sum | None] = {}
        self._constants: list[Constant] = []
        self._dtypes: set[np.dtype] = set()
        self._shaped: dict[Term, Term] = {}  # for each bare operand of a product, the operand itself
        self._picked: dict[Term, Term] = {}

    def lstm(self, new_h: Term) -> Iterator[Step]:
        """h' = o · act(c'), where c' = f · c + i · act(g)."""
        for o, squashed in new_h.operands("mul"):
            function, new_c = _activation(squashed)
            for kept, written in new_c.operands("add"):
                for (f, c), (i, g) in itertools.product(kept.operands("mul"), written.operands("mul")):
                    gates = [self._gate(term) for term in (i, f, g, o)]
                    if gates[2] and gates[2].function == function:
                        found = self._steps("lstm", gates)
                        yield from (step._replace(c=bare(c), new_c=new_c) for step in found)

    def gru(self, new_h: Term) -> Iterator[Step]:
        for z, h, n in _blends(new_h):
            for r, candidate, late_bias in self._candidates(self._gate(n), bare(h)):
                found = self._steps("gru", [self._gate(r), self._gate(z), candidate], late_bias)
                yield from (step for step in found if step.h is bare(h))

    def rnn(self, new_h: Term) -> Iterator[Step]:
        is_moved = new_h.op in ("slice", "gather", "flip", "repeat", *RESHAPES)
        if not is_moved and _count_products(new_h) in (2, 3):
            yield from self._steps("rnn_tanh", [self._gate(new_h)])

    def starts(self, step: Step) -> Iterator[Term]:
        wanted = step.matrices(step.x)
        for gates in self._from_zeros(step):
            operands = {term for gate in gates.values() if gate for term in gate.sum.matrices}
            is_alike = len(operands) == 1 and all(
                gate
                and gate.function == step.gates[at].function
                and [matrix.equals(wanted[at]) for matrix in gate.sum.matrices.values()] == [True]
                and _is_close(gate.sum.bias, step.gates[at].sum.bias)
                and not gate.sum.products
                for at, gate in gates.items()
            )
            if is_alike:
                step.constants.extend(self._constants)
                yield self._shaped[operands.pop()]

    def _from_zeros(self, step: Step) -> Iterator[dict[int, _Gate | None]]:
        """Each way to read the step's h as one made from zeros: the gates that are left, by their place."""
        h = _without_zeros(step.h)
        if step.c:  # o · act(i · g)
            for o, (function, c) in ((o, _activation(squashed)) for o, squashed in h.operands("mul")):
                if function == step.gates[2].function and bare(c) is step.c:
                    for i, g in _without_zeros(step.c).operands("mul"):
                        yield {0: self._gate(i), 2: self._gate(g), 3: self._gate(o)}
        elif len(step.gates) == 1:
            yield {0: self._gate(h)}
        else:  # (1 − z) · n, where r multiplies only a bias
            pairs = [(_complement(rest), n) for rest, n in h.operands("mul")]
            for z, candidate in pairs + [(z, n) for z, zero, n in _blends(h) if zero.number() == 0]:
                if z and (n := self._gate(candidate)):
                    gates = {1: self._gate(z), 2: _Gate(n.function, n.sum._replace(products=()))}
                    for r, late in n.sum.products[0].operands("mul") if n.sum.products else ():
                        own = self._sum(late)
                        if own and own.is_bias and _is_close(own.bias, step.late_bias):
                            yield gates | {0: self._gate(r)}
                    if not n.sum.products and not step.late_bias.any():
                        yield gates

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
        if len(gates) < len(given) or len({frozenset(gate.sum.matrices) for gate in gates}) > 1:
            return
        functions = [gate.function for gate in gates]
        fields: Fields = {"cell": cell, "activation": functions.pop(min(2, len(gates) - 1))}
        if len(set(functions)) > 1:
            return
        fields |= {"gate_activation": functions[0]} if functions else {}
        fields |= {"reset_after": late_bias is not None} if cell == "gru" else {}
        late_bias = np.zeros(()) if late_bias is None else late_bias
        biases = [*(gate.sum.bias for gate in gates), late_bias]
        has_bias = any(bias.any() for bias in biases)
        fields["bias"] = "none" if not has_bias else "both" if fields.get("reset_after") else "input"
        for x, h in itertools.permutations(gates[0].sum.matrices):
            inputs, size = gates[0].sum.matrices[x].values.shape
            shapes = {tuple(gate.sum.matrices[term].values.shape for term in (x, h)) for gate in gates}
            if shapes == {((inputs, size), (size, size))} and all(b.size in (1, size) for b in biases):
                own = fields | {"input_size": inputs, "hidden_size": size}
                dtype = weights_dtype(*self._dtypes)
                yield Step(own, gates, late_bias, dtype, self._constants, self._shaped.get(x, x), h)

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
                    term.behind(*RESHAPES, "repeat") if not term.constant else term, depth + 1
                )
        return self._sums[term]

    def _new_sum(self, term: Term, depth: int) -> _Sum | None:
        if term.constant:
            bias = self._take(term).squeeze()
            if bias.ndim == 2 and bias.size and (bias == bias[0]).all():  # repeated for the batch
                bias = bias[0]
            return _Sum({}, bias.astype("float64")) if bias.ndim <= 1 else None
        inner, factor = _scaling(term)
        if factor == 0:
            return _Sum({})
        if inner is not term and (own := self._sum(inner, depth)):
            return None if own.products else own.scaled(factor)
        match term:
            case Term("matmul", (operand, weights)) if weights.constant:
                matrix = self._take(weights)
                if matrix.ndim != 2 or matrix.dtype.kind in "iub":
                    return None
                self._dtypes.add(matrix.dtype)
                width = _first_width(both := bare(operand), len(matrix))
                self.could_split |= bool(width)
                if not (width and self._splits):
                    return self._product(operand, _Matrix(matrix))
                return _added(*map(self._product, both.args, map(_Matrix, np.split(matrix, [width]))))
            case Term("mul"):
                return _Sum({}, products=(term,))
            case Term("add", (left, right)):
                return _added(self._sum(left, depth), self._sum(right, depth))
            case Term("slice", (whole,), cut) if cut.axis in _last_axes(whole):
                return _columns(self._sum(whole, depth), cut)
            case Term("slice", (whole,), Cut(0)) | Term("gather" | "flip", (whole, *_), 0):
                return self._one_of(term, whole, self._sum(whole, depth))
        return None

    def _product(self, operand: Term, matrix: _Matrix) -> _Sum:
        if self._drops_zeros and operand.number() == 0:
            return _Sum({})
        key = bare(operand)
        self._shaped[key] = operand if operand.behind(*RESHAPES) is key else key
        return _Sum({key: matrix})

    def _one_of(self, step: Term, whole: Term, own: _Sum | None) -> _Sum | None:
        """PyTorch multiplies all steps of x at once, and then takes one. That is a product of one step."""
        if not own or own.products or len(own.matrices) != 1 or (whole.op in RESHAPES and not whole.shape):
            return None
        ((key, matrix),) = own.matrices.items()
        x = self._shaped[key]
        if whole.shape:
            x = Term("reshape", x)
            x.shape = (*whole.shape[:-1], len(matrix.values))
        picked = self._picked.setdefault(step, Term(step.op, x, *step.args[1:], detail=step.detail))
        return self._product(picked, matrix)._replace(bias=own.bias)

    def _take(self, term: Term) -> np.ndarray:
        self._constants += filter(None, [term.constant])
        return term.value()


def _first_width(term: Term, total: int) -> int:
    """That of the first of two terms whose features are concatenated, or 0."""
    if term.op != "concat" or len(term.args) != 2 or term.detail not in (1, -1):
        return 0
    first, second = (side.shape[1] if len(side.shape) == 2 else 0 for side in term.args)
    return first or (second and max(total - second, 0))


def _last_axes(term: Term) -> tuple[int, ...]:
    """The numbers that the axis of the features may have."""
    return (-1, len(term.shape) - 1) if term.shape else (-1, 1, 2)


def _width(*sums: _Sum) -> int | None:
    widths = {matrix.values.shape[1] for own in sums for matrix in own.matrices.values()}
    widths |= {own.bias.size for own in sums if own.bias.size != 1}
    return None if len(widths) > 1 else max(widths, default=1)


def _added(left: _Sum | None, right: _Sum | None) -> _Sum | None:
    if not left or not right or left.matrices.keys() & right.matrices.keys() or not _width(left, right):
        return None
    products = left.products + right.products
    return (
        _Sum(left.matrices | right.matrices, left.bias + right.bias, products) if len(products) < 2 else None
    )


def _columns(whole: _Sum | None, cut: Cut) -> _Sum | None:
    if not whole or whole.products or not (width := _width(whole)):
        return None
    columns = cut.of(width)
    matrices = {term: _Matrix(m.values[:, columns], m.factor) for term, m in whole.matrices.items()}
    return _Sum(matrices, np.broadcast_to(whole.bias, width)[columns])
