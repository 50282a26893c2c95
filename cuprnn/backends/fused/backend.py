"""`Fused`: the back end's answers to a prepared call."""

import math
from collections.abc import Sequence

from cuprnn import _limits
from cuprnn._arrays import Array
from cuprnn._cache import cached
from cuprnn._compiler.graph import ROWS, SEQUENCES, Shape
from cuprnn._errors import Unavailable
from cuprnn._steps import operations_of
from cuprnn.backends import parameters
from cuprnn.backends.affine import Number, variable
from cuprnn.backends.batch import Bucket
from cuprnn.backends.commands import CommandList
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.executable import table_bytes
from cuprnn.backends.fused.lower.scope import Scope
from cuprnn.backends.fused.noise import noise_words, rate_fields
from cuprnn.backends.fused.pieces import executable_for
from cuprnn.backends.fused.plan import rates
from cuprnn.backends.fused.planner import Planner, planner_of
from cuprnn.backends.fused.runtime import gpu as gpus
from cuprnn.backends.fused.scans.layer import ScanPass
from cuprnn.backends.fused.schedule import roomiest, shape_of
from cuprnn.backends.fused.step import step_kernel_of
from cuprnn.backends.interface import Executable, Scalars, Signature, Stepper, Task
from cuprnn.backends.memory import memory_on
from cuprnn.backends.passes import place

_MOST_ROWS = 2**31 - 1  # the kernels count them in an int
_MOST_BUFFERS = 150  # that a kernel's arguments have room for
_WATCHDOG_MICROSECONDS = 1e6
_MOST_IF_SHARED = 0.9  # of the time, since sharing holds a second tape


class Fused:
    """A `Backend`."""

    def refusal(self, task: Task, size: int, steps: int) -> str | None:
        gpu = gpus.named(task.device)
        if size * steps > _MOST_ROWS:
            return f"it takes at most {_MOST_ROWS:,} steps over all sequences"
        if reason := gpu.refusal():
            return reason
        if operations_of(task.spec) > _limits.GPU_OPERATIONS:
            return f"it compiles a step of at most {_limits.GPU_OPERATIONS:,} operations"
        if task.dtype.name == "bfloat16" and gpu.architecture < 80:
            return f"bfloat16 needs compute capability 8.0 or later, and this GPU has {gpu.architecture / 10}"
        try:
            planner = planner_of(task)
        except Unavailable as error:  # planning asks the GPU by a kernel
            return str(error).partition("\n")[0]
        scans = _scans(planner, size) if planner.obstacle else []
        if any(_elements(planner, shape, size) > _MOST_ROWS for each in scans for shape in each.shapes):
            return f"a value of one step may have at most {_MOST_ROWS:,} elements over all sequences"
        counts = [len(layer.arrays.by_name) + 2 * len(layer.loop.parameters) for layer in planner.layers]
        if max(counts or [each.most_buffers for each in scans]) > _MOST_BUFFERS:
            return "the cell has more parameters and intermediate matrices than a kernel can be told of"
        if gpu.has_watchdog and size and steps * _step_microseconds(planner, size) > _WATCHDOG_MICROSECONDS:
            return "this GPU drives a display, whose watchdog could stop so long a kernel; run shorter pieces"
        return None

    def against_cudnn(self, task: Task, size: int) -> tuple[bool, bool]:
        """Whether it should be the faster, and whether that is certain."""
        planner = planner_of(task)
        if planner.obstacle:
            return task.members > 1, False  # cuDNN takes one member after the other
        limits = planner.gpu.limits
        ratio = planning.cudnn_ratio(_plans(planner, size), size, task.spec.directions, limits, task.members)
        return ratio >= 1, planning.is_certain(ratio, limits)

    def gains_by_sharing(self, task: Task, size: int, steps: int) -> bool:
        """Whether pieces of so many steps between checkpoints should take `Task.shares_gpu`."""
        planner = planner_of(task)
        if planner.obstacle or any(isinstance(plan, planning.TiledPlan) for plan in _plans(planner, size)):
            return False
        if (shared := planner_of(task._replace(shares_gpu=True))).obstacle:
            return False
        in_turn, side_by_side = (_loop_times(each, size, steps) for each in (planner, shared))
        return max(side_by_side) + rates.SHARING < _MOST_IF_SHARED * sum(in_turn)

    def prepare(self, task: Task, signature: Signature, bucket: Bucket) -> Executable:
        planner = planner_of(task)
        return executable_for(planner, signature, shape_of(planner, signature, bucket))

    def tape_bytes(self, task: Task, size: int, steps: int, rows: int) -> int:
        return place.most_bytes(_largest_tape(planner_of(task)), rows) + table_bytes(size, steps)

    def stepper(
        self, task: Task, scalars: Scalars, w: Array, states: Sequence[Array], exact_h: Array | None
    ) -> Stepper | str:
        planner, size, memory = planner_of(task), states[0].shape[-2], memory_on(task.device)
        kernel, addresses = step_kernel_of(planner), list(map(memory.address, states))
        if reason := kernel.stream_refusal(size):
            return reason
        own = memory.allocate(kernel.stream_bytes(size))
        memory.array(own).fill(0)

        def address(number: int, name: object) -> Number:
            leaf = next(leaf for leaf in task.loop(number).parameters if leaf.attribute == name)
            return memory.address(w) + parameters.offset_of(task.spec, leaf, number, 0) * task.dtype.itemsize

        x, y, time = map(variable, names := ("x", "y", "time"))
        exact = 0 if exact_h is None else memory.address(exact_h)
        fields = addresses, addresses, 0, task.narrow_states, 0, exact, exact  # of the struct `States`
        noise = *noise_words(scalars, memory)[:2], time, *rate_fields(scalars.rates)
        launch = kernel.in_place(size, x, y, fields, noise, address, memory.address(own))
        run = CommandList((*names, "stream"), lambda recorder: planner.gpu.record([launch], recorder)).run
        enter = planner.gpu.enter
        planner.gpu.function(launch.kernel)  # so that a failure to compile shows now

        def step(x: int, y: int, time: int, stream: int, _held: object = own) -> None:
            enter()
            run((x, y, time, stream))

        return step


@cached()
def _largest_tape(planner: Planner) -> place.Placement:
    return Scope(planner, roomiest(planner)).tape


def _plans(planner: Planner, size: int) -> list[planning.Plan | planning.TiledPlan]:
    """Of the top layer, for each pass."""
    problems = [(-1, backward, planner.task.mask, size) for backward in planner.passes]
    return [plan for each in problems if (plan := planner.tiled_plan(*each, True) or planner.plan(*each))]


def _loop_times(planner: Planner, size: int, steps: int) -> list[float]:
    """Of all layers' persistent loops, for each pass."""

    def step_time(backward: bool) -> float:
        problem = backward, planner.task.mask, size
        if not (plan := planner.plan(-1, *problem)):
            return math.inf
        if planner.chunk(*problem, steps):
            return planner.wave_plan(*problem).step_time
        return len(planner.layers) * plan.step_time

    return [steps * step_time(backward) for backward in planner.passes]


def _step_microseconds(planner: Planner, size: int) -> float:
    """On the high side, for the slowest layer."""
    if not planner.obstacle:
        return max(plan.step_time for plan in _plans(planner, size))
    rate = rates.SCAN_SLOWEST_DOUBLE if planner.precision == "float64" else rates.SCAN_SLOWEST_FLOAT
    return max(each.loop.time for each in _scans(planner, size)) / rate


def _elements(planner: Planner, shape: Shape, size: int) -> int:
    return planner.width_of(shape) * (size if shape[0] in (ROWS, SEQUENCES) else 1)


def _scans(planner: Planner, size: int) -> list[ScanPass]:
    """Each pass of the layers that may differ: the first, the second and the last."""
    task, last = planner.task, planner.task.spec.num_layers - 1
    layers = {0, min(1, last), last}
    return [
        planner.scan_pass(layer, backward, task.mask, size) for layer in layers for backward in planner.passes
    ]
