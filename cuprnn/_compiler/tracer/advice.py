"""What the tracer says where it cannot go on: why, and what to write instead."""

import itertools
import traceback
from types import FrameType

from cuprnn._errors import TraceError

_LIBRARIES = ("numpy", "scipy", "sklearn", "pandas", "numba", "torch", "jax", "cupy", "keras", "tensorflow")

ARGUMENTS = (
    "{name} cannot be traced with these arguments ({error}). "
    "Write what they do with np.where, slices and arithmetic"
)
ARRAY = (
    "this makes a plain array of a value, which is not known while the step is traced. Use a itself for "
    "np.asarray(a), np.concatenate or np.stack for a list, a.astype(h.dtype) for a cast, @ for .dot, "
    "and np.zeros_like(h) for an array to fill. To index a constant table, write "
    "np.asarray(table, like=h)[index]"
)
OWN_AXIS = (
    "a reshape cannot merge the batch's axis with another, or split it. Keep it as it is, as in "
    "a.reshape(a.shape[0], heads, -1): @ and all else take further axes"
)
OWN_ROW = "To index each sequence's own values, write np.take_along_axis(a, index[:, None], axis=1)"
BATCH_SIZE = (
    "the batch size is not known while the step is traced. For a new array write np.zeros_like(h) or "
    f"np.zeros_like(h, shape=shape), and for noise cuprnn.cells.normal(h) or uniform(h). {OWN_ROW}"
)
BITS = "a step has no bit operations on integers. Write a % 2 for a & 1, and a // 2 for a >> 1"
BRANCH = (
    "Python cannot branch on a value, since one trace serves all values. Write np.where(condition, a, b), "
    "np.maximum and np.minimum for max and min, and &, | and ~ for and, or and not"
)
CAST = "a step cannot round to {dtype}. The weights' dtype sets the precision, so leave the cast out"
DTYPE = (
    "what it computes depends on a value's dtype, as with np.finfo(h.dtype), but one trace serves weights of "
    "every dtype. Write the number, or name the type: np.finfo(np.float32).tiny"
)
_WINDOW = "Keep the whole axis, and mask it with np.where and np.arange(size), or move it with np.roll"
COMPUTED_SIZE = f"a size or a slice cannot be computed from a value or a named size. {_WINDOW}"
INDEX = "an index must be of integers; write index.astype(int)"
INTEGERS = "a step has no {dtype}, which would wrap around; write .astype(int)"
LAST_AXIS = "Index the last axis, as in a[:, :n] or a[..., :n]"
LENGTH = f"in a shape, write a.shape[0] or -1 for len(a). As a number, {BATCH_SIZE}"
LOST_AXIS = ". Keep the batch's axis in its place, with keepdims=True, None, or a slice such as x[:, :1]"
LOOP_OVER_BATCH = (
    "this loops over the batch. Work on all sequences at once; to unpack gates, write np.split(a, n, axis=-1)"
)
MASK = "the size of what a comparison selects is not known. Write np.where(condition, a, b)"
NAMED_AXIS = f"{{what}} needs the number {{size}}, which only a call settles. {_WINDOW}"
NAMED_SIZE = (
    "this needs the number {size}, which only a call settles. It may stand in a shape, in np.arange({size}), "
    "and in NumPy's arithmetic, as in np.sqrt({size}). In place of a loop, work on the whole axis"
)
NUMBER = (
    "this needs a Python number, but values are not known while the step is traced. Keep it an array, "
    "and use NumPy's functions in place of those of math"
)
READ_ONLY = (
    "this writes into a parameter, a given value, or a view that is read-only. Write a = a + b for a += b, "
    "or take a .copy() first"
)
ROLL = (
    "np.roll takes one shift for all sequences. For each one's own, write "
    "np.take_along_axis(a, (np.arange(n) - shift[:, None]) % n, axis=1)"
)
ROWS_APART = (
    "Sequences are rows: write h @ R.T for R·h, (a * b).sum(-1, keepdims=True) for aᵀb, "
    'and np.einsum("bi,bij->bj", a, M) for each sequence\'s own matrix'
)
VIEW_OR_COPY = (
    "a reshape here may be a view or a copy in NumPy, and one of its two sides is read after a write to the "
    "other. Put .copy() after the reshape, or write a = a + b for a += b"
)
WRITE_BY_LIST = (
    "only slices can be assigned to, and a scalar to what a comparison selects. Write "
    "np.where(flags, new, old), where the flags for an index are cuprnn.cells.one_hot(index, n)"
)
WRITE_TO_ARRAY = (
    "this writes into a plain array, which cannot hold a traced value. Write a = a + b for a += b, "
    "or start from np.zeros_like(h)"
)
WRITE_TO_BOOL = "this writes numbers into the result of a comparison; write a = a * b for a *= b"
WRITE_TO_INTEGERS = "this writes fractions into integers; write a = a * b for a *= b"

_INSTEAD = {
    ("softmax", "log_softmax", "logsumexp", "one_hot", "sigmoid", "softplus"): "Write cuprnn.cells.{name}",
    ("choice", "multinomial", "categorical"): "Write cuprnn.cells.categorical(logits)",
    ("convolve", "correlate", "convolve2d", "correlate2d", "conv1d", "conv2d", "sliding_window_view"): (
        "Write cuprnn.cells.conv(a, kernel), or add up slices of np.pad(a, ...)"
    ),
    ("cumulative_sum", "cumulative_prod"): "Write np.cumsum or np.cumprod",
    ("sort", "partition", "argpartition", "median", "quantile", "percentile", "topk"): (
        "Write it with a slice of np.sort(a, axis=-1) or np.argsort(a, axis=-1)"
    ),
    ("choose", "gather"): "Write np.take_along_axis(a, index, axis)",
    ("searchsorted", "digitize"): "Write (a[..., None] > edges).sum(-1)",
    ("outer",): "Write it with broadcasting, as in a[:, :, None] * b[:, None, :]",
    ("divmod",): "Write a // b and a % b",
    ("erf", "erfc", "ndtr"): "GELU is close to 0.5 * a * (1 + np.tanh(0.79788456 * (a + 0.044715 * a**3)))",
    ("pinv", "svd", "eig", "eigh", "eigvals", "qr", "cholesky", "det"): (
        "Compute it outside and pass the result as a given value, or write it with @ and np.linalg.solve"
    ),
    ("fft", "ifft", "rfft", "irfft"): "Write it as a product with a matrix",
    ("vectorize", "apply_along_axis", "piecewise", "interp"): "Write it with np.where on whole arrays",
    (
        "fill_diagonal",
        "put",
        "put_along_axis",
        "putmask",
        "place",
        "copyto",
        "fill",
        "at",
    ): "Write np.where(flags, new, old)",
    ("allclose", "array_equal"): "Check values outside the step, with cuprnn.cells.tap and cuprnn.trace",
    ("detach",): "Write cuprnn.cells.stop_gradient(a)",
    ("chunk", "split"): "Write np.split(a, n, axis=-1)",
    ("clamp",): "Write np.clip(a, low, high)",
    ("relu",): "Write np.maximum(a, 0)",
    ("tanh", "exp", "log", "sqrt", "abs"): "It is a function in NumPy, as in np.tanh(a)",
    ("float", "to"): "Write .astype(h.dtype)",
    ("view",): "Write .reshape",
    ("t",): "Write .T",
}
_GENERAL = (
    "Write it with NumPy's element-wise functions, np.where, @, np.einsum, indexing, np.concatenate, "
    "and reductions along any axis but the batch's"
)


def mixing(what: str, instead: str) -> TraceError:
    return TraceError(f"{what} works across the batch, but sequences must stay independent. {instead}")


def unknown(name: str) -> str:
    last = name.rpartition(".")[2]
    instead = next((text for names, text in _INSTEAD.items() if last in names), _GENERAL)
    return f"{name} cannot be traced. {instead.format(name=last)}"


def for_caller(caller: FrameType, message: str) -> str:
    """Where a library asks for what a stand-in lacks, the cause is the step's call of that library."""
    calls = (
        (str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(caller)
    )
    inside = list(itertools.takewhile(lambda call: call[0] in _LIBRARIES, calls))
    for library, function in reversed(inside):
        if library != "numpy" and function[0] not in "_<" and "wrap" not in function:
            return f"{library}'s {unknown(function)}"
    return unknown("np.vectorize") if any("vectorize" in function for _, function in inside) else message
