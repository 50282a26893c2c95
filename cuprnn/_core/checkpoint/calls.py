"""`Calls`: the task and the signatures of what is run on a piece."""

from collections.abc import Callable

from cuprnn._core.checkpoint.arguments import IN_TIME
from cuprnn._core.checkpoint.spacing import carried
from cuprnn.backends.batch import Batch, Bucket
from cuprnn.backends.interface import INPUTS, Executable, Signature, Task, state_buffer
from cuprnn.backends.passes.build import callers_of

Prepare = Callable[[Task, Signature, Bucket], Executable]


class Calls:
    """A piece takes and gives every state in full precision, and adds its share of dw to a wide sum.

    Unless it `shares_gpu`, forward is the same call both times, tape and all. Inference might round
    otherwise, and a cell that samples would then take another path.

    Attributes:
        inputs: What forward reads, but for the states.
        shown: What it writes, but for the states.
        cotangents: The gradients of those that the caller has.
        dgiven: The given values' gradients that are wanted. A piece writes its own share of each.
        relay: A backward that gives only the states' gradient.
        forms: Of every buffer that these may name.
    """

    def __init__(self, task: Task, signature: Signature, prepare: Prepare, shares_gpu: bool) -> None:
        self._prepare, names, own = prepare, signature.buffers, signature.own
        if signature.truncates:
            names = tuple(dict.fromkeys((*names, "mask")))
            own = tuple(dict.fromkeys((*own, *("mask", "reset") * (task.members > 1))))
        learned = (False,) * len(task.learned)
        self.task = task._replace(
            mask="mask" in names, narrow_states=False, learned=learned, shares_gpu=shares_gpu
        )
        plain = Signature((), signature.packed, own, signature.wide_w)
        self.forms = callers_of(self.task, plain._replace(buffers=names))
        self.inputs = [name for name in names if name.startswith(INPUTS) and not name.startswith("initial")]
        in_time = (name for name, form in self.forms.items() if form.rows in IN_TIME)
        self.shown = [name for name in in_time if not name.startswith((*INPUTS, "d"))]
        self.cotangents = [f"d{name}" for name in self.shown if f"d{name}" in names]
        self.forward = plain._replace(buffers=(*self.inputs, *self.states("initial", "final"), *self.shown))
        taken = *self.inputs, *self.states("initial", "dfinal", "dinitial"), *self.cotangents
        self.relay = plain._replace(buffers=taken, backward=True)
        self.dgiven = [name for name in names if name.startswith("dgiven")]
        results, adds = [*(name for name in ("dw", "dx") if name in names), *self.dgiven], "dw" in names
        is_wide = adds and task.dtype.itemsize == 2
        self.backward = self.relay._replace(buffers=(*taken, *results), wide_dw=is_wide, accumulate=adds)

    def states(self, *ends: str) -> list[str]:
        return [state_buffer(end, index) for end in ends for index in carried(self.task)]

    def on(self, signature: Signature, piece: Batch) -> Executable:
        return self._prepare(self.task, signature, piece.bucket)
