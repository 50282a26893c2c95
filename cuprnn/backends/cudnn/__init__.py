"""cuDNN 9's recurrent layers, on CuPy's arrays, streams and memory.

From the library up: `library` and `descriptors` bind it; a `plan` makes its calls; `tuning` picks the
algorithm; `call` mends what one call gets wrong; `pieces` cuts time; a `part` adds the weights. The
`machine` runs the parts as operations of a pass, which `executable` has fitted to cuDNN.
"""

from collections.abc import Sequence

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._cache import cached
from cuprnn._errors import Unsupported
from cuprnn.backends.batch import Bucket
from cuprnn.backends.cudnn import library
from cuprnn.backends.cudnn.descriptors import MAX_ELEMENTS
from cuprnn.backends.cudnn.executable import CudnnExecutable, pass_of
from cuprnn.backends.cudnn.part import arithmetic
from cuprnn.backends.interface import Scalars, Signature, Task
from cuprnn.backends.passes import place
from cuprnn.backends.passes.build import fullest
from cuprnn.spec import Spec, is_built_in

_FIRST_WITH_BFLOAT16 = (9, 13)
_FIRST_WITHOUT_VOLTA = (9, 11)


class Cudnn:
    """A `Backend`."""

    def refusal(self, task: Task, size: int, steps: int) -> str | None:
        if not is_built_in(spec := task.spec):
            return "cuDNN has only the built-in cells"
        if task.mode == "trace" or task.outputs:
            return "cuDNN does not give out the gates and states of each step"
        if task.needs_scan:
            return "cuDNN needs an input_size of at least 1"
        if task.mask:
            return "cuDNN has no mask, only lengths"
        if task.reset:
            return "cuDNN has no reset within a sequence"
        if task.recurrent_dropout or task.zoneout:
            return f"cuDNN has no {'zoneout' if task.zoneout else 'recurrent_dropout'}"
        if reason := _unknown_variant(spec) or _unfit_installation(arithmetic(task)[0], task.device):
            return reason
        widest = max(
            spec.input_size, spec.directions * spec.hidden_size * max(spec.num_gates, spec.num_layers)
        )
        if size > (most := MAX_ELEMENTS // widest):
            return f"cuDNN's 32-bit sizes allow at most {most:,} sequences of this width in a batch"
        return None

    def prepare(self, task: Task, signature: Signature, bucket: Bucket) -> CudnnExecutable:
        return CudnnExecutable(task, signature, bucket)

    def tape_bytes(self, task: Task, size: int, steps: int, rows: int) -> int:
        return place.most_bytes(place.tape_of(pass_of(task, fullest(task), False, False)), rows)

    def stepper(
        self, task: Task, scalars: Scalars, w: Array, states: Sequence[Array], exact_h: Array | None
    ) -> str:
        return "it has no short way for one step"


BACKEND = Cudnn()


def _unknown_variant(spec: Spec) -> str | None:
    if not spec.reset_after:
        return "cuDNN's GRU has no reset_after=False"
    if spec.cell_clip:
        return "cuDNN's clipping is not known to match cell_clip"
    variants = ("activation", "gate_activation", "peephole", "layer_norm")
    lacking = [f"{name}={getattr(spec, name)!r}" for name in variants if getattr(spec, name)]
    return f"cuDNN has no {' and no '.join(lacking)}" if lacking else None


@cached()
def _unfit_installation(dtype: DType, device: str) -> str | None:
    try:
        version = library.version()
    except Unsupported as error:
        return str(error)
    architecture = (
        None if device == "cpu" else int(_arrays.cupy().cuda.Device(int(device[5:])).compute_capability)
    )
    return unfit_card(dtype, version, architecture)


def unfit_card(dtype: DType, version: tuple[int, ...], architecture: int | None) -> str | None:
    named = f"{version[0]}.{version[1]}"
    if architecture is not None and architecture < 75 and version >= _FIRST_WITHOUT_VOLTA:
        return f"cuDNN {named} needs compute capability 7.5 or more; 9.10 is the last for this GPU"
    if dtype.name != "bfloat16":
        return None
    if version < _FIRST_WITH_BFLOAT16:
        return f"bfloat16 needs cuDNN 9.13 or later, and this is {named}"
    if architecture is not None and architecture < 80:
        return "bfloat16 needs a GPU of compute capability 8.0 or more"
    return None
