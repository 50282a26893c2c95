"""`Planner`: a task's layers, and how each batch size is to run. It is keyed on no shape."""

import itertools
import math

from cuprnn._cache import cached
from cuprnn._compiler.graph import ROWS, SEQUENCES, Name, Shape
from cuprnn._compiler.pieces import Misaligned
from cuprnn._layout import layout_of
from cuprnn._steps import has_noise
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.codegen import tiled as codegen
from cuprnn.backends.fused.layer import Layer, is_plain_gemm, layer_of
from cuprnn.backends.fused.loops.persistent import MOST_LAYERS
from cuprnn.backends.fused.plan import Plan, Product, TiledPlan, padded
from cuprnn.backends.fused.runtime import gpu as gpus
from cuprnn.backends.fused.scans.arrays import Setting
from cuprnn.backends.fused.scans.layer import ScanPass, pass_of
from cuprnn.backends.interface import Task
from cuprnn.spec import is_built_in

_LONG = 256  # steps, where a choice must not depend on T
_TOO_LARGE = "a step needs more registers or shared memory than this GPU's SMs can share out"


class Planner:
    """It knows what the GPU can do, and compiles nothing.

    Attributes:
        obstacle: What keeps the task out of the persistent loop, or `None` if it runs there.
        layers: Those of the persistent loop. With an obstacle there are none, and each layer is a scan.
        weights_bytes: Of one member.
        chains: The recurrences of a layer that run side by side: its members and directions.
        passes: Whether each of the task's passes is backward.
        draws: Whether the kernels need the struct `Noise`.
        backward_leads: Where the passes share the GPU, forward's loop lets backward's start first.
        loop_limits: What a persistent loop may take of the GPU, forward and backward.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.gpu = task, gpus.named(task.device)
        self.precision = "tf32" if task.tf32 else task.dtype.name
        self.weights_bytes = layout_of(task.spec).size * task.dtype.itemsize
        self.draws = task.dropout or task.recurrent_dropout or task.zoneout or has_noise(task.spec)
        self.first_size = 0  # the B of its first call
        self.chains = task.members * task.spec.directions
        self.passes = (False, True) if task.mode == "train" else (False,)
        self.backward_leads = task.shares_gpu and task.spec.num_layers == task.spec.directions == 1
        halves = [self.gpu.limits.half(leads) for leads in (False, self.backward_leads)]
        self.loop_limits = halves if task.shares_gpu else [self.gpu.limits] * 2
        self.layers, self.obstacle = self._layers()
        if self.layers and not self._fits():
            self.layers, self.obstacle = [], _TOO_LARGE
        self.may_overlap = self._may_overlap()

    @cached(4096)
    def plan(self, layer: int, backward: bool, masked: bool, size: int) -> Plan | None:
        """For the persistent loop, with only the recurrent GEMMs in it."""
        return self._best_plan(self.workload(layer, backward, masked), size, self.chains)

    def one_step_plan(self, layer: int, backward: bool, masked: bool, size: int) -> Plan | None:
        """The same with no GEMM in it."""
        workload = self.workload(layer, backward, masked)
        bare = workload._replace(gemms=0, operand_blocks=1, accumulator_blocks=1)
        return self._best_plan(bare, size, self.chains)

    @cached(4096)
    def inside_plan(self, layer: int, backward: bool, masked: bool, size: int, unpadded: bool) -> Plan | None:
        """The same with the input GEMM in it, or backward with dW and dR."""
        own = self.layers[layer]
        width = own.loop.cell.inputs
        if not own.unpadded or self.precision == "float32" or width > planning.MOST_INPUTS:
            return None
        inputs = width if unpadded else padded(width)
        workload = own.persistent.inside_workload(backward, masked, inputs, own.feeds_inside)
        return workload and self._best_plan(workload, size, self.chains)

    @cached(4096)
    def inside_if_faster(self, layer: int, size: int, steps: int, unpadded: bool) -> Plan | None:
        """Forward's `inside_plan`, where that should be the faster."""
        problem, rows = (layer, False, self.task.mask, size), size * self.chains
        if self.obstacle or not (outside := self.plan(*problem)):
            return None
        inside = self.inside_plan(*problem, unpadded)
        rows *= 1 + self.task.shares_gpu  # a GEMM outside would hold up the other loop too
        return planning.inside_if_faster(inside, outside, rows, steps, self.gpu.limits)

    @cached(4096)
    def wave_plan(self, backward: bool, masked: bool, size: int) -> Plan:
        """For a wavefront."""
        alone, layers = self.plan(0, backward, masked, size), len(self.layers)
        together = self._best_plan(self.workload(0, backward, masked), size, layers)
        assert alone is not None
        return planning.wave_plan(alone, together, layers)

    @cached(4096)
    def tiled_plan(
        self, layer: int, backward: bool, masked: bool, size: int, dense: bool, may_take_x: bool = True
    ) -> TiledPlan | None:
        """For the tiled loop, where that should be the faster."""
        task = self.task
        if (
            self.obstacle
            or task.members > 1
            or task.mode == "trace"
            or task.shares_gpu
            or not self.gpu.has_wgmma
        ):
            return None
        products = tiled_products(self.layers[layer], backward, masked, may_take_x)
        inside = None if backward or not may_take_x else self.inside_if_faster(layer, size, _LONG, False)
        persistent = inside or self.plan(layer, backward, masked, size)
        if not (products and persistent):
            return None
        sizes = padded(size), task.spec.directions
        return planning.best_tiled_plan(products, *sizes, dense, self.gpu.limits, persistent)

    def workload(self, layer: int, backward: bool, masked: bool) -> planning.Workload:
        return self.layers[layer].persistent.workload(backward, masked)

    @cached(4096)
    def chunk(self, backward: bool, masked: bool, size: int, steps: int) -> int:
        """The steps of a wave, for a dense batch. 0 if the layers should run one after the other."""
        if not self.may_overlap or steps < 32 or self.tiled_plan(-1, backward, masked, size, True):
            return 0
        if not (alone := self.plan(0, backward, masked, size)):
            return 0
        layers = range(len(self.layers))
        inside = [None if backward else self.inside_if_faster(n, padded(size), steps, True) for n in layers]
        holds_feeds = self.task.mode == "infer" and not all(inside)
        step_bytes = size * self.layers[0].arrays.by_name["slots"].row_bytes * holds_feeds
        plans, wave = [plan or alone for plan in inside], self.wave_plan(backward, masked, size)
        return planning.wavefront_chunk(plans, wave, steps, self.task.dropout, step_bytes)

    def tapes_h_once(self, size: int, steps: int) -> bool:
        """Whether each lower layer's y is its next step's operand, in a wavefront that can tape it so."""
        task, spec, first = self.task, self.task.spec, self.layers[0]
        is_changed = task.mask or task.reset or task.dropout or task.recurrent_dropout or task.zoneout
        if (
            task.mode != "train"
            or spec.num_layers == 1
            or spec.reverse
            or is_changed
            or task.state_sizes[0] % 8
        ):
            return False
        if not all(layer.unpadded and layer.unpadded.product for layer in self.layers):
            return False
        # The last step's y takes a further step's slots, which must be less than all steps' y.
        return steps >= 2 * first.persistent.blocks.slots and self.chunk(False, False, size, steps) > 0

    def scan_pass(
        self, layer: int, backward: bool, masked: bool, size: int, unwanted: frozenset[Name] = frozenset()
    ) -> ScanPass:
        """One serves all batches up to a power of two, and all values of the named sizes."""
        task, spec, about = self.task, self.task.spec, max(8, 1 << (size - 1).bit_length())
        counts = len(task.states), spec.directions, self.chains, about
        setting = Setting(
            self.gpu.limits, self.precision, tuple(sorted(task.sizes)), *counts, task.narrow_states, backward
        )
        return pass_of(task.scan(layer), setting, masked and backward, task.learned, unwanted)

    @cached(4096)
    def scan_tape(self, layer: int) -> tuple[dict[Name, int], int]:
        """The elements of a row that come before each of its arrays, and those of all."""
        tape = self.task.scan(layer).tape
        *starts, end = itertools.accumulate((self.width_of(node.shape) for node in tape.values()), initial=0)
        return dict(zip(tape, starts, strict=True)), end

    def width_of(self, shape: Shape) -> int:
        """The elements of a row."""
        sizes = self.task.sizes | {ROWS: 1, SEQUENCES: 1}
        return math.prod(sizes[size] if isinstance(size, str) else size for size in shape)

    def _best_plan(self, workload: planning.Workload, size: int, chains: int) -> Plan | None:
        return planning.best_plan(workload, size, chains, self.loop_limits[workload.backward])

    def _layers(self) -> tuple[list[Layer], str | None]:
        """Or none, and the obstacle."""
        task = self.task
        if not task.fits_time_loop:
            return [], "the step is more than a few matrices"
        if self.precision == "float64":
            return [], "the persistent loop has no float64"
        if not self.gpu.limits.has_mma:
            return [], "the persistent loop needs compute capability 8.0"
        options = task.mask, task.learned, task.narrow_states, not is_built_in(task.spec)
        loops = (task.loop(layer, mask=True) for layer in range(task.spec.num_layers))
        try:
            return [layer_of(loop, self.precision, *options) for loop in loops], None
        except Misaligned as error:
            return [], str(error)

    def _fits(self) -> bool:
        passes = [(backward, self.task.mask) for backward in self.passes]
        passes += [(True, True)] * (self.task.mode == "train")  # truncation gives backward a mask
        firsts = {layer: number for number, layer in enumerate(self.layers)}.values()
        return all(self.plan(number, *each, size=1) for number in firsts for each in passes)

    def _may_overlap(self) -> bool:
        spec, layers = self.task.spec, self.layers
        if self.obstacle or spec.bidirectional or self.task.members > 1 or self.task.mode == "trace":
            return False
        if self.task.outputs or self.task.needs_scan:
            return False
        headers = {tuple(code.header for code in layer.persistent.codes) for layer in layers}
        counts = {(len(layer.feed), len(layer.dx)) for layer in layers}
        is_plain = all(is_plain_gemm(each.feed, "x") and is_plain_gemm(each.dx, "dslots") for each in layers)
        return len(layers) <= MOST_LAYERS and len(headers) == len(counts) == 1 and is_plain


planner_of = cached()(Planner)


@cached()
def tiled_products(layer: Layer, backward: bool, masked: bool, may_take_x: bool) -> tuple[Product, ...]:
    """The ways in which the tiled loop can compute a step, if any."""
    time_loop = layer.persistent
    workload, code = time_loop.workload(backward, masked), time_loop.codes[backward]
    blocks = code.blocks
    if workload.gemms != 1 or workload.reductions or blocks.scalars or blocks.further:
        return ()
    if workload.precision not in codegen.MMA_TYPES:
        return ()
    written = len(blocks.gradient_slots) if backward else 1 + len(blocks.saved) + len(blocks.operand_slots)
    plain = Product(workload, 0, workload.accumulator_blocks, bool(codegen.operand_slots(code)), written)
    feeds = layer.feeds_inside if may_take_x and not backward else None
    if not feeds:
        return (plain,)
    return plain, plain._replace(inputs=padded(feeds.depth), blocks=len(feeds.columns))
