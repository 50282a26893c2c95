"""`Tape`: what the user holds between forward and backward."""

from cuprnn._core.record import Record
from cuprnn._errors import Error


class Tape:
    """What `forward` keeps for `backward`.

    It borrows w, x, the given values and the state. Where `backward` finds that one of them was written to,
    it raises, or on a GPU gives NaN and has the next call raise.

    Attributes:
        backend: The name of the back end that ran.
        seed: The seed of the random masks. Pass it to `forward` to draw them again. Where a CUDA graph
            draws one at each replay, it is an array on the GPU.
    """

    __slots__ = ("_record", "backend", "seed")

    def __init__(self, record: Record) -> None:
        self._record: Record | None = record
        seed = record.seed
        self.backend, self.seed = record.saved.backend, int(seed) if isinstance(seed, int) else seed

    @property
    def nbytes(self) -> int:
        """Bytes of the arrays that backward needs; 0 once the tape is spent."""
        if self._record is None:
            return 0
        borrowed = self._record.inputs[1 : self._record.call.always_read]
        held = {id(array): array.nbytes for array in (*self._record.saved.buffers, *borrowed)}
        return int(sum(held.values()))

    def __repr__(self) -> str:
        content = "spent" if self._record is None else f"nbytes={self.nbytes}"
        return f"Tape(backend={self.backend!r}, {content})"

    def _open(self) -> Record:
        if self._record is None:
            raise Error("this tape is spent. Pass retain=True to every backward but the last")
        if self._record.host_seal:
            self._record.host_seal.check()
        return self._record
