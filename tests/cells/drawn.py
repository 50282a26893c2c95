"""Steps drawn from everything that the tracer accepts, as source text that a failure can print.

A line is drawn blindly, with any operands and axes, and kept if both NumPy and the tracer take it.
"""

import contextlib
import random
import re
import warnings
from dataclasses import dataclass

import numpy as np

import cuprnn
from cuprnn._compiler import step
from cuprnn._compiler.tracer.recording import stand_in
from cuprnn._compiler.tracer.traced import BATCH, Kind
from cuprnn.cells import layer_norm, sigmoid, softplus, stop_gradient

ROWS, WIDTH = 37, 4  # no other axis comes to 37, so the batch's can be told
SHAPES = {"R": (4, 4), "U": (2, 4), "u": (4,), "s": ()}
SCOPE = {"np": np} | {f.__name__: f for f in (layer_norm, sigmoid, softplus, stop_gradient)}

UNARY = """
absolute fabs negative positive conjugate sign sqrt cbrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin
cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh deg2rad radians rad2deg degrees floor ceil rint
trunc fix sinc isnan isinf isfinite logical_not real copy
""".split()  # noqa: E501, SIM905
BINARY = """
add subtract multiply divide power maximum minimum fmax fmin fmod remainder floor_divide hypot arctan2
logaddexp logaddexp2 heaviside less less_equal greater greater_equal equal not_equal logical_and logical_or
logical_xor isclose
""".split()  # noqa: SIM905

# A and B are values, K is a number and N an axis. Braces hold alternatives.
ELEMENTWISE = [
    *(f"np.{name}(A)" for name in UNARY),
    *(f"np.{name}(A, {{B|B|K}})" for name in BINARY),
    *"""
np.signbit(A) & (A == A)
np.copysign(A, np.fmax(B, -1))
K {+|-|*|/|%|//|**} A
A ** {2|3|4|-1|-2|-3|0.5|-0.5|1.5|0|1}
np.{round|around}(A, {0|1|2|-1})
np.clip(A, {K|B|None}, {K|B})
np.nan_to_num(A, nan=K, posinf=K, neginf=K)
(A > K) {&|^|+|*} ~(B < K)
np.bitwise_or(A > K, B > K)
np.select([A > K, B < K], [A, B], K)
np.astype(A, {bool|B.dtype})
(A > K).astype({int|float|np.result_type(B, K)}) * B
{sigmoid|softplus}(A)
A + stop_gradient(np.floor(B))
{B|K} / ({1|3|1e-9|1.2e-38} + np.exp(A))
np.exp(A) / (np.exp(A) + {1|3|1e-30})
np.{log|log2|log10}({1|3|1e-30} + np.exp(A))
np.log1p(np.exp(A))
np.log(sigmoid(A))
np.{floor|ceil|rint|trunc}(A / {3|7|49|B})
np.where(A > {0|K}, {A|B|K}, {B|K})
np.where(A > 0, np.{sqrt|log|log2}(A) * B, K)
np.where(A > 0, A, B * np.{exp|expm1|sinh}(A))
np.where(abs(A) < 1, np.tanh(np.{arcsin|arctanh|arccos}(A) * B), B)
np.where(np.isnan(A), K, A * B)
np.minimum(B * np.exp(A), 5)
np.{sqrt|cbrt}({np.maximum(A, 0)|abs(A) * (B > 0)})
np.exp(-np.exp(A))
""".strip().splitlines(),
]
STRUCTURAL = """
A[{:|...}, {1:|:2|::2|::-1|-1|0|None|[1, 0, 1]|1:2}]
A[{1:|-1|None|::-1|[1, 0]}]
np.reshape(A, {(-1, 2, 2)|(-1, 4)|(-1, 1, 4)|(-1, 4, 1)|-1|(2, -1)|(*A.shape[:-1], 2, -1)})
np.{transpose|matrix_transpose|ravel|atleast_1d|atleast_2d|squeeze|diag|diagonal|trace|tril|triu}(A)
np.{tril|triu}(A, {1|-1})
np.{swapaxes|moveaxis}(A, N, N)
np.{expand_dims|squeeze|flip}(A, N)
np.{concatenate|stack}([A, B], axis=N)
np.append(A, B, axis=N)
np.{hstack|vstack|column_stack|block}([A, B])
np.block([[A, B], [B, A]])
np.{split|array_split}(A, {2|3|[1]|[1, -1]}, axis=N)[{0|-1}]
np.{hsplit|vsplit}(A, 2)[{0|1}]
np.tile(A, {2|(1, 2)|(2, 1)|(1, 2, 1)|(x.shape[0], 1)})
np.{repeat|roll}(A, {1|2|-1}, axis=N)
np.take(A, {0|[1, 0]|[True, False]}, axis=N)
np.pad(A, {1|((0, 0), (1, 2))|((0, 0), (1, 0), (0, 1))}, constant_values=K)
np.diff(A, {1|2}, axis=N)
np.broadcast_to(A, B.shape)
np.{zeros_like|ones_like}(A) + B
np.full_like(A, K)
np.where(A > K, B, np.empty_like(B, shape=()) * 0 > 1)
A * (np.ndim(B) + np.shape(B)[-1] + np.size(B, -1))
np.{sum|mean|var|std|max|min|amax|amin|any|all|average|linalg.norm}(A, axis={N|N|None|(1, 2)}, keepdims={True|False})
np.{var|std}(A, axis=N, ddof=1)
np.linalg.norm(A, {1|2|3|np.inf}, N)
np.{add|maximum|minimum|logaddexp}.reduce(A, axis=N, keepdims={True|False})
(A > K).mean(N) {==|>=} {1|0.5}
layer_norm(A)
np.{matmul|dot|inner|outer|linalg.matmul|matvec}(A, B)
A @ {R|R.T|U.T|u|np.tri(4, dtype=bool)}
np.where(A[:, :1] > 0, np.{log|sqrt}(A[:, :1] * u * u) @ R, K)
np.{vecdot|linalg.vecdot}(A, B, axis=N)
np.linalg.matrix_power(A, {1|2|3})
np.einsum({"bi,oi->bo"|"...i,ij->...j"|"bi,bj->bij"|"bij,bj->bi"|"ij,jk->ki"|"i,j->ij"|"...i,...i->..."}, A, B)
np.einsum("bi,ij,j->bj", A, B, u)
np.einsum({"bii->bi"|"...ii"|"ji"|"bij->bj"}, A)
np.{vecmat|tensordot}(A, B)
np.{prod|ptp}(A, axis=N, keepdims={True|False})
np.{argmax(A,|argmin(A,|count_nonzero(A,|argsort(A, kind="stable",} axis=N) * 1.0
np.{cumsum|cumprod|sort}(A, axis=N)
np.{add|multiply|maximum|minimum}.accumulate(A, axis=N)
np.multiply.reduce(A, axis=N)
np.take_along_axis(A, np.{argmax|argmin}(B, -1, keepdims=True) % A.shape[-1], -1)
A[(B > K).astype(int) - {0|1|2}]
np.{fliplr(A)|unstack(A, axis=N)[-1]|broadcast_arrays(A, B)[0]}
np.pad(A, ((0, 0), {(1, 2)|(5, 0)}), {"edge"|"wrap"|"reflect"|"symmetric"})
A + np.{arange|zeros|ones|eye|tri}(4, like=x)
np.{full(B.shape, K, like=x)|asarray(A, like=x)|where(A > K, B, np.empty((), like=x) * 0 > 1)}
""".strip().splitlines()  # noqa: E501
IN_PLACE = ["A {+|-|*}= {B|K}", "A[{:|...}, {0|1:|:2|::2}] {=|+=|*=} {K|B[..., :1]}", "np.tanh(B, out=A)"]
NUMBERS = ("0", "1", "-1", "2", "0.5", "0.1", "-0.7", "3", "10")


@dataclass
class Drawn(cuprnn.Cell):
    """y is the `shown` values side by side. x is two operands, and h a third.

    Attributes:
        after: What to do to each line's result on plain arrays, such as to move it by its rounding error.
    """

    lines: tuple[str, ...]
    shown: tuple[str, ...]
    after: object = None
    states = ("y", "h")

    def parameters(self, inputs, hidden):
        return SHAPES

    def state_sizes(self, inputs, hidden):
        w = {name: np.ones(shape) for name, shape in SHAPES.items()}
        with quiet():
            return self.step(w, np.ones((ROWS, inputs)), None, np.ones((ROWS, WIDTH)))[0].shape[1], WIDTH

    def step(self, w, x, y, h):
        scope = _operands(w, x, h)
        for line in self.lines:
            exec(line, scope)
            if isinstance(x, np.ndarray) and (name := re.match(r"(\w+) = ", line)):
                value = scope[name[1]]
                if value.dtype not in (bool, x.dtype):  # NumPy widens a bool that meets a number
                    value = scope[name[1]] = value.astype(x.dtype)
                if self.after:
                    self.after(value, self._with_operands(line))
                if isinstance(value, np.ndarray):
                    scope[name[1]] = value.view(type(x))
        return np.concatenate([_as_rows(scope[name], h) for name in self.shown], axis=1), h

    def _with_operands(self, line):
        """A logarithm with its operand's line written out, since the tracer sees through the name."""
        if found := re.fullmatch(r"\w+ = np\.log\w*\(v(\d+)\)", line):
            return f"{line}: {self.lines[int(found[1])]}"
        return line

    def __repr__(self):
        return "\n".join([*self.lines, f"y = {', '.join(self.shown)}"])


class Flushing(np.ndarray):
    """Each ufunc's denormal results are zero, as on the compiled back ends."""

    def __array_wrap__(self, array, context=None, return_scalar=False):
        plain = np.asarray(array)
        if plain.dtype.kind == "f":
            plain[abs(plain) < np.finfo(plain.dtype).tiny] *= 0
        return plain[()] if return_scalar else plain.view(Flushing)


class Sawing(np.ndarray):
    """A remainder or a wave is NaN where it repeats so often that a finite difference steps over many."""

    def __array_function__(self, function, types, args, kwargs):
        if function is np.sinc:  # it drops the class before it takes the sine
            return np.sinc(np.asarray(self)) + 0 * np.sin(self)
        return super().__array_function__(function, types, args, kwargs)

    def __array_wrap__(self, array, context=None, return_scalar=False):
        plain = np.asarray(array)
        if context and context[0] in (np.remainder, np.fmod) and plain.dtype.kind == "f":
            a, b = map(np.asarray, context[1][:2])
            plain[abs(a) > 1e8 * abs(b)] = np.nan
        elif context and context[0] in (np.sin, np.cos, np.tan):
            plain[abs(np.asarray(context[1][0])) > 1e8] = np.nan
        return plain[()] if return_scalar else plain.view(Sawing)


@contextlib.contextmanager
def quiet():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


def _operands(w, x, h):
    rows = {"a": x[:, :WIDTH].copy(), "b": x[:, WIDTH:].copy(), "c": h.copy()}
    return SCOPE | dict(w) | rows | {"x": x}


def _as_rows(value, like):
    axes = [axis for axis, size in enumerate(value.shape) if size is BATCH or size == ROWS]
    flat = np.moveaxis(value, axes[0], 0).reshape(like.shape[0], -1) if axes else np.ravel(value)
    return np.where(np.ones_like(like[:, :1], dtype=bool), flat, 0).astype(like.dtype)


def filled(template, chance, names):
    """A line from a template."""
    text = re.sub(r"\{(.*?)\}", lambda found: chance.choice(found[1].split("|")), template)
    values = {letter: chance.choice([*names, *names[-2:] * 2]) for letter in "AB"}
    others = {"K": lambda: f"({chance.choice(NUMBERS)})", "N": lambda: str(chance.randint(-2, 2))}
    return re.sub(r"\b[ABKN]\b", lambda found: values.get(found[0]) or others[found[0]](), text)


def drawn(seed, templates, shows_all):
    """A step with a line from each template, or without it if many tries fit no operands."""
    chance, lines, names = random.Random(seed), [], ["R", "U", "u", "s", "a", "b", "c"]
    for template in templates:
        for _ in range(60):
            name = None if template in IN_PLACE else f"v{len(lines)}"
            line = f"{name} = " * bool(name) + filled(template, chance, names)
            if _is_taken([*lines, line], name):
                lines.append(line)
                names += [name] * bool(name)
                break
    used = set(re.findall(r"\w+", " ".join(line.partition("=")[2] for line in lines)))
    return Drawn(tuple(lines), tuple(name for name in names[4:] if shows_all or name not in used) or ("a",))


def _is_taken(lines, name):
    def run(w, x, h):
        scope = _operands(w, x, h)
        for line in lines:
            exec(line, scope)
        return scope[name or "a"], any(
            scope[each].dtype == bool for each in re.findall(r"v\d+", lines[-1])[bool(name) :]
        )

    plain = {name: np.ones(shape) for name, shape in SHAPES.items()}
    traced = {name: stand_in(step.parameter(name, shape), shape, False) for name, shape in SHAPES.items()}
    try:
        with quiet():
            for far in (-20.0, 20.0):  # an index has to stay in range on both sides of a comparison
                own = {name: np.full(shape, far) for name, shape in SHAPES.items()}
                run(own, np.full((ROWS, 2 * WIDTH), far), np.full((ROWS, WIDTH), far))
            expected, takes_bool = run(plain, np.ones((ROWS, 2 * WIDTH)), np.ones((ROWS, WIDTH)))
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError, ZeroDivisionError):
        return False
    # NumPy computes on bools in float16 or in integers, and a step has neither.
    if takes_bool and re.search("exp|sin|tanh|log[(12]|sqrt|cbrt|sigmoid|softplus|cos", lines[-1]):
        return False
    if expected.dtype not in (bool, "float32", "float64") or not 0 < expected.size <= 16 * ROWS:
        return False
    try:
        x, h = (stand_in(leaf, leaf.shape) for leaf in (step.x(2 * WIDTH), step.state(1, WIDTH)))
        found = run(traced, x, h)[0]
    except (cuprnn.TraceError, np.exceptions.AxisError):
        return False
    shape = tuple(ROWS if size is BATCH else size for size in found.shape)
    assert (shape, found.kind == Kind.BOOL) == (expected.shape, expected.dtype == bool), "\n".join(lines)
    return found.has_rows or expected.size <= 16
