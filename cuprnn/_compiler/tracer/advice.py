"""What the tracer says where it cannot go on: why, and what to write instead."""

import itertools
import traceback
from types import FrameType

_LIBRARIES = ("numpy", "scipy", "sklearn", "pandas", "numba", "torch", "jax", "cupy", "keras", "tensorflow")
_LOOK_UP = "To look up a table's rows by an index, write (np.trunc(x[:, :1]) == np.arange(n)) @ table"
_SOFTMAX = "a - np.logaddexp.reduce(a, axis=-1, keepdims=True)"
_ONE_HOT = "For a one-hot row, write a == a.{}(axis=-1, keepdims=True); that @ np.arange(n) is the index"

ARGUMENTS = (
    "{name} cannot be traced with these arguments ({error}). "
    "Write what they do with np.where, slices and arithmetic"
)
ARRAY = (
    "this makes a plain array of a value, which is not known while the step is traced. Use a itself for "
    "np.asarray(a), np.concatenate or np.stack for a list, a.astype(h.dtype) for a cast, @ for .dot, "
    f"and np.zeros_like(h) for an array to fill. {_LOOK_UP}"
)
BATCH_SIZE = (
    "the batch size is not known while the step is traced. For a new array write np.zeros_like(h) or "
    "np.ones_like(x[:, :1]), and for noise cuprnn.cells.normal(h) or cuprnn.cells.uniform(h)"
)
BRANCH = (
    "Python cannot branch on a value, since one trace serves all values. Write np.where(condition, a, b), "
    "np.maximum and np.minimum for max and min, and &, | and ~ for and, or and not"
)
CAST = "a step cannot round to {dtype}. The weights' dtype sets the precision, so leave the cast out"
DTYPE = (
    "what it computes depends on a value's dtype, as with np.finfo(h.dtype), but one trace serves weights of "
    "every dtype. Write the number, or name the type: np.finfo(np.float32).tiny"
)
INDEX = f"a value cannot be an index. To select, write np.where(condition, a, b). {_LOOK_UP}"
INTEGERS = f"a step has no integer types. For whole numbers, write np.trunc(a) or np.rint(a). {_LOOK_UP}"
LOOP_OVER_BATCH = (
    "this loops over the batch. Work on all sequences at once; to unpack gates, write np.split(a, n, axis=-1)"
)
MANY_PIECES = (
    "this cuts a value into more than {most} pieces. Keep what belongs together side by side (halves, "
    "not every other column), or multiply by a constant matrix that selects, as in h @ np.eye(n)[:, ::2]"
)
MIXES_SEQUENCES = "{what} works across the batch, but sequences must stay independent. {instead}"
NUMBER = (
    "this needs a Python number, but values are not known while the step is traced. Keep it an array, "
    "and use NumPy's functions in place of those of math"
)
THREE_AXES = (
    "a value of parameters or constants alone has at most two axes; got {shape}. "
    "For heads, np.split a matrix into its blocks, or use Spec.ensemble"
)
WRITE_BY_LIST = "only slices can be assigned to; write np.where(flags, new, old) or np.concatenate"
WRITE_TO_ARRAY = (
    "this writes into a plain array, which cannot hold a traced value. Write a = a + b for a += b, "
    "or start from np.zeros_like(h)"
)
WRITE_TO_BOOL = "this writes numbers into the result of a comparison; write a = a * b for a *= b"
WRITE_TO_PARAMETER = (
    "this writes into a parameter, or into memory that another value shares. Write a = a + b for a += b, "
    "and np.where(flags, new, old) for an assignment"
)

_INSTEAD = {
    ("cumsum", "cumulative_sum"): "Write a @ np.triu(np.ones((n, n)))",
    ("prod",): "For positive values, write np.exp(np.log(a).sum(axis=-1, keepdims=True))",
    ("cumprod", "cumulative_prod"): "For positive values, write np.exp(np.log(a) @ np.triu(np.ones((n, n))))",
    ("argmax",): _ONE_HOT.format("max"),
    ("argmin",): _ONE_HOT.format("min"),
    ("take_along_axis", "choose"): _LOOK_UP,
    ("softmax",): f"Write np.exp({_SOFTMAX})",
    ("log_softmax",): f"Write {_SOFTMAX}",
    ("logsumexp",): "Write np.logaddexp.reduce(a, axis=-1, keepdims=True)",
    ("divmod",): "Write a // b and a % b",
    ("erf", "erfc", "ndtr"): "GELU is close to 0.5 * a * (1 + np.tanh(0.79788456 * (a + 0.044715 * a**3)))",
    ("inv", "solve", "pinv", "svd", "eig", "eigh", "eigvals", "qr", "cholesky", "det"): (
        "Compute it outside and make the result a parameter, or write it as a few matrix products"
    ),
    ("fft", "ifft", "rfft", "irfft", "convolve", "correlate"): "Write it as a product with a matrix",
    ("vectorize", "apply_along_axis", "piecewise", "interp"): "Write it with np.where on whole arrays",
    ("fill_diagonal", "put", "putmask", "place", "copyto", "fill", "at"): "Write np.where(flags, new, old)",
    ("allclose", "array_equal"): "Check values outside the step, with cuprnn.cells.tap and cuprnn.trace",
    ("detach",): "Write cuprnn.cells.stop_gradient(a)",
    ("sigmoid",): "Write cuprnn.cells.sigmoid(a)",
    ("chunk", "split"): "Write np.split(a, n, axis=-1)",
    ("clamp",): "Write np.clip(a, low, high)",
    ("relu",): "Write np.maximum(a, 0)",
    ("tanh", "exp", "log", "sqrt", "abs"): "It is a function in NumPy, as in np.tanh(a)",
    ("float", "to"): "Write .astype(h.dtype)",
    ("view",): "Write .reshape",
    ("t",): "Write .T",
}
_GENERAL = (
    "Write it with arithmetic, NumPy's element-wise functions, np.where, @, np.split, np.concatenate, "
    "and sum, mean, var or max along the last axis"
)


def unknown(name: str) -> str:
    last = name.rpartition(".")[2]
    instead = next((text for names, text in _INSTEAD.items() if last in names), _GENERAL)
    return f"{name} cannot be traced. {instead}"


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
