"""What the tracer says where it cannot go on: why, and what to write instead."""

ARRAY = (
    "this needs the values, which are not known while the step is traced. Leave out np.asarray and np.array, "
    "and use NumPy's own functions: np.concatenate or np.stack for a list, a.astype(np.float32) for a cast, "
    "@ for .dot, and np.zeros_like(h) for an array to fill"
)
BATCH_SIZE = (
    "the batch size is not known while the step is traced. For a new array write np.zeros_like(h) or "
    "np.ones_like(x[:, :1]), and for noise cuprnn.cells.normal(h) or cuprnn.cells.uniform(h)"
)
BRANCH = (
    "Python cannot branch on a value, since one trace serves all values. Write np.where(condition, a, b), "
    "np.maximum and np.minimum for max and min, and &, | and ~ for and, or and not"
)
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
    ("prod", "cumprod"): "For positive values, write np.exp of a sum of np.log",
    ("argmax", "argmin"): "For a one-hot row, write a == a.max(axis=-1, keepdims=True)",
    ("erf", "erfc", "ndtr"): "For GELU, write 0.5 * a * (1 + np.tanh(0.79788456 * (a + 0.044715 * a**3)))",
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
