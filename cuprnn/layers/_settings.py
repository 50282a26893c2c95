"""The options that a layer is built with, checked at once rather than at its first call."""

from dataclasses import dataclass
from typing import Any

from cuprnn import _arrays, backends
from cuprnn._arguments import check_choice, check_flag, check_rate
from cuprnn._arrays import DType
from cuprnn._core.call import check_zoneout_is_given
from cuprnn._core.checkpoint import spacing
from cuprnn._core.operator import operator_for
from cuprnn._core.outputs import Choice, checked_output
from cuprnn.stack import Stack, parts_in
from cuprnn.weights import Weights


@dataclass(kw_only=True)
class Settings:
    stateful: bool = False
    compute_dtype: Any = None
    batch_first: bool = False
    output: Choice = "all"
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    zoneout: float = 0.0
    checkpoint: int | bool | None = None
    tf32: bool = False
    backend: str = "auto"

    def __post_init__(self) -> None:
        for name in ("stateful", "batch_first", "tf32"):
            check_flag(name, getattr(self, name))
        for name in ("dropout", "recurrent_dropout", "zoneout"):
            check_rate(name, getattr(self, name))
        spacing.checked(self.checkpoint)
        check_choice("backend", self.backend, ("auto", *backends.NAMES))
        if self.compute_dtype is not None:
            self.compute_dtype = _arrays.as_dtype(self.compute_dtype).name

    def computed_in(self, w: Weights | Stack) -> DType:
        """The type of x, y and h."""
        return w.dtype if self.compute_dtype is None else _arrays.as_dtype(self.compute_dtype)

    def check_against(self, w: Weights | Stack) -> None:
        check_zoneout_is_given(w, self.zoneout)
        self.output = checked_output(parts_in(w)[-1].spec, self.output)
        if self.stateful and w.spec.bidirectional:
            raise ValueError(
                "stateful=True needs one direction: a reverse direction ends at step 0, "
                "so the next piece cannot go on from its state"
            )
        for part in parts_in(w) if self.recurrent_dropout else ():
            operator_for(part.spec, w.dtype, w.device, "train", recurrent_dropout=self.recurrent_dropout)
        computed = self.computed_in(w)
        if w.dtype not in (computed, _arrays.accumulator(computed)):
            raise ValueError(
                f"compute_dtype runs float32 weights in a half type; got {computed} for {w.dtype} weights"
            )

    def options(self, training: bool) -> dict[str, Any]:
        """Keyword arguments for `forward`, or for `infer`."""
        names = ["batch_first", "output", "zoneout", "tf32", "backend"]
        if training:
            names += ["dropout", "recurrent_dropout", "checkpoint"]
        return {name: getattr(self, name) for name in names}
