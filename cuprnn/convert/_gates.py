"""Each framework's order of gates, and moving between them."""

from collections.abc import Mapping

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn.spec import GATE_LETTERS

_ORDERS = {  # LSTM, GRU
    "cuprnn": ("ifgo", "rzn"),
    "cudnn": ("ifgo", "rzn"),
    "torch": ("ifgo", "rzn"),
    "keras": ("ifgo", "zrn"),
    "onnx": ("iofg", "zrn"),
    "flax": ("ifgo", "rzn"),
    "dl4j": ("gfoi",),
    "cudnn.torch": ("ifgo", "rzn"),
    "torch-rnn": ("ifog",),
    "flux": ("ifgo", "rzn"),
    "tmva": ("ifgo", "rzn"),
}


def reorder_gates(a: Array, src: str, dst: str, axis: int = 0, *, cell: str | None = None) -> Array:
    """A copy of `a` with its gate blocks moved from the order `src` to the order `dst`.

    Args:
        a: A NumPy or CuPy array with 4 (LSTM) or 3 (GRU) equal blocks along `axis`.
        src: A layout's name, such as `"cudnn"`, `"onnx"` or `"dl4j"`, or letters. An LSTM's letters
            always mean input, forget, candidate (g) and output, so Deeplearning4j's "IFOG" is
            `"gfoi"`. A GRU's are reset, update (z) and candidate (n).
        dst: Likewise.
        axis: The axis that holds the gates.
        cell: Needed only where two layouts are named and the length fits both 4 and 3 gates. Such
            an array counts as an LSTM's unless this is `"gru"`. A plain RNN's is just copied.
    """
    a = _arrays.as_array(a, "a")
    if isinstance(axis, bool) or not hasattr(axis, "__index__") or not -a.ndim <= axis < a.ndim:
        raise ValueError(f"axis must be one of the {a.ndim} axes of a; got {axis!r}")
    if cell is not None and cell not in GATE_LETTERS:
        raise ValueError(f"cell must be one of {', '.join(GATE_LETTERS)}; got {cell!r}")
    sources, targets = _orders("src", src), _orders("dst", dst)
    counts: list[int] = [n for n in (4, 3) if n in sources and n in targets]
    if cell is not None:
        counts = [n for n in (*counts, 1) if n == len(GATE_LETTERS[cell])]
    if not counts:
        raise ValueError(f"src {src!r} and dst {dst!r} are not both orders of {cell or 'the same cell'}")
    count = next((n for n in counts if a.shape[axis] % n == 0), None)
    if count is None:
        raise ValueError(
            f"a must have {' or '.join(map(str, counts))} equal blocks along axis {axis}; "
            f"got shape {a.shape}. Are the gates on another axis?"
        )
    xp = _arrays.namespace(a)
    with _arrays.on_device(_arrays.device_of(a)):
        if count == 1:
            return a.copy()
        blocks = dict(zip(sources[count], xp.split(a, count, axis), strict=True))
        return xp.concatenate([blocks[gate] for gate in targets[count]], axis)


def reordered(arrays: Mapping[str, Array], src: str, dst: str, cell: str) -> dict[str, Array]:
    """`reorder_gates` for each of a cell's arrays."""
    return {name: reorder_gates(array, src, dst, cell=cell) for name, array in arrays.items()}


def _orders(name: str, order: str) -> dict[int, str]:
    """The letters that `order` stands for, by the number of gates."""
    if not isinstance(order, str):
        raise TypeError(f"{name} must be a layout's name or letters; got {order!r}")
    if order in _ORDERS:
        return {len(letters): letters for letters in _ORDERS[order]}
    if sorted(order) in (sorted("ifgo"), sorted("rzn")):
        return {len(order): order}
    hint = ". Deeplearning4j's IFOG is 'dl4j', or 'gfoi'; torch-rnn's is 'ifog'" if order == "IFOG" else ""
    raise ValueError(
        f"{name} must be one of {', '.join(_ORDERS)}, or the letters of 'ifgo' or 'rzn' in some order; "
        f"got {order!r}{hint}"
    )
