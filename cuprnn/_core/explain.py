"""What a call would do, found without running it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cuprnn import backends
from cuprnn._core import choice, in_turn
from cuprnn._core.backward import Backward
from cuprnn._core.record import Record
from cuprnn._errors import format_bytes


class Explanation(NamedTuple):
    """What a call would do. Print it to read it.

    Attributes:
        backend: The back end that would run.
        rejected: Why each of the others would not.
        memory: About how many bytes `forward` and `backward` would allocate together.
        inference_memory: The same for `infer`.
        how: How that back end would run, and what kept it from a faster way.
        passes: The operations of `forward` and of `backward`, one a line. It is for reading, and may change.
    """

    backend: str
    rejected: dict[str, str]
    memory: int
    inference_memory: int
    how: str = ""
    passes: str = ""

    def __str__(self) -> str:
        return "\n".join([
            f"backend: {self.backend}",
            *[f"how: {self.how}"] * bool(self.how),
            *(f"not {name}: {reason}" for name, reason in self.rejected.items()),
            f"memory: {format_bytes(self.memory)} to train, {format_bytes(self.inference_memory)} to infer",
        ])  # fmt: skip


def explained(record: Record) -> Explanation:
    """For a call in training. The device must be current."""
    call, batch, wanted = record.call, record.batch, record.call.operator.backend
    prepared = call.forward[len(record.exact)]
    forward = prepared.executable(call.memory, batch.bucket, quietly=True)
    chosen = forward.backend
    otherwise = f"{chosen} is faster" if wanted == "auto" else f"backend={wanted!r} was asked for"
    others = (name for name in backends.NAMES if name != chosen)
    rejected = {name: choice.refusal(name, prepared.task, batch.bucket) or otherwise for name in others}
    if not batch.rows:
        return Explanation(chosen, rejected, 0, 0)

    no_dfinal = [None] * len(call.state_shapes)
    any_dy = [record.inputs[1]] * max(len(call.operator.outputs), 1)
    gradient = Backward(record, any_dy, no_dfinal, False, ("w", "x", "state")).prepared
    with_y = prepared.signature._replace(buffers=prepared.signature.buffers + ("y",) * (not call.has_y))
    inference = call.operator.for_inference().prepare(with_y)
    backward, infer = (each.on(chosen, batch.bucket) for each in (gradient, inference))
    *working, inferring = [
        each.workspace_bytes(batch) + each.other_bytes(batch) for each in (forward, backward, infer)
    ]
    y_bytes = sum(nbytes for *_, nbytes in record.with_own_rows(call.shown_results))
    gradient_bytes = sum(each.nbytes for each in record.inputs[:2])  # dw and dx
    gradient_bytes += sum(map(math.prod, call.dgiven_shapes.values())) * prepared.task.wide_dtype.itemsize
    training = forward.tape_bytes(batch) + max(working) + y_bytes * call.has_y + gradient_bytes
    passes = f"{forward.listing()}\n\n{backward.listing()}"
    return Explanation(chosen, rejected, training, inferring + y_bytes, forward.describe(), passes)


def together(parts: Sequence[Explanation]) -> Explanation:
    """For the parts of a `Stack`."""

    def by_part(texts: Sequence[str]) -> str:
        if len(set(texts)) == 1:
            return texts[0]
        return "; ".join(f"part {index}: {text}" for index, text in enumerate(texts) if text)

    reasons = {name: by_part([part.rejected.get(name, "") for part in parts]) for name in backends.NAMES}
    return Explanation(
        in_turn.joined_names([part.backend for part in parts]),
        {name: reason for name, reason in reasons.items() if reason},
        sum(part.memory for part in parts),
        max(part.inference_memory for part in parts),
        by_part([part.how for part in parts]),
        "\n\n".join(part.passes for part in parts),
    )
