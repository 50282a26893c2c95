"""The plain pass as array code on NumPy or CuPy, with a Python loop over the steps. It defines the result."""

from collections.abc import Sequence

from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn.backends.batch import Bucket
from cuprnn.backends.interface import Scalars, Signature, Task
from cuprnn.backends.passes import place, stepping
from cuprnn.backends.passes.build import build, fullest
from cuprnn.backends.passes.interpreter import Interpreter
from cuprnn.backends.passes.ir import Pass
from cuprnn.backends.passes.rewrites import without_copies


class Reference:
    """A `Backend`. It also takes batches without a single step, in which the states pass through."""

    def refusal(self, task: Task, size: int, steps: int) -> None:
        return None

    def prepare(self, task: Task, signature: Signature, bucket: Bucket) -> Interpreter:
        return Interpreter("reference", _pass_of(task, signature, bucket.dense), bucket)

    def tape_bytes(self, task: Task, size: int, steps: int, rows: int) -> int:
        return place.most_bytes(place.tape_of(_pass_of(task, fullest(task), False)), rows)

    def stepper(
        self, task: Task, scalars: Scalars, w: Array, states: Sequence[Array], exact_h: Array | None
    ) -> str:
        return "it has no short way for one step"


BACKEND = Reference()


@cached()
def _pass_of(task: Task, signature: Signature, is_dense: bool) -> Pass:
    as_scan = task.needs_scan or bool(task.outputs)
    return without_copies(build(task, signature, is_dense, lambda layer: stepping.saved_row(task), as_scan))
