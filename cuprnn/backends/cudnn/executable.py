"""A task's pass as cuDNN runs it: each time loop with its GEMMs, or the whole stack, is one operation."""

from collections.abc import Sequence
from dataclasses import replace

from cuprnn._cache import cached
from cuprnn._compiler.graph import ROWS, Name
from cuprnn.backends.batch import Batch, Bucket
from cuprnn.backends.cudnn import call, pieces
from cuprnn.backends.cudnn.descriptors import Algorithm
from cuprnn.backends.cudnn.machine import CudnnMachine
from cuprnn.backends.cudnn.part import arithmetic, parts_of
from cuprnn.backends.cudnn.plan import Plan
from cuprnn.backends.interface import Memory, Saved, Scalars, Signature, Storage, Task
from cuprnn.backends.passes.build import build
from cuprnn.backends.passes.interpreter import Interpreter
from cuprnn.backends.passes.ir import LOOPS, Buffer, Op, Pass, Roles, buffers_of, walk
from cuprnn.backends.passes.rewrites import as_one_launch, gemms_inside, without_copies

_STATES = {(end, index) for end in ("first", "last") for index in (0, 1, "exact")}
_OUTER_ROLES = {"x", "y", "w", "dx", "dw", "whole", *_STATES}


class CudnnExecutable(Interpreter):
    def __init__(self, task: Task, signature: Signature, bucket: Bucket) -> None:
        self._task, self._signature, self._bucket = task, signature, bucket
        is_plain = task.spec.merge == "concat" and not task.dropout  # cuDNN has nothing else between layers
        self._is_one_net = is_plain and len(parts_of(task, bucket, None)) == 1
        described = pass_of(task, signature, bucket.dense, self._is_one_net)
        super().__init__("cudnn", described, bucket, CudnnMachine)

    def describe(self) -> str:
        return (
            "cuDNN's RNN API"
            + " in TF32" * (arithmetic(self._task)[0] != self._task.dtype)
            + ", one member after the other" * (self._task.members > 1)
        )

    def other_bytes(self, batch: Batch) -> int:
        task, train, kept, passing = self._task, self._task.mode == "train", 0, 0
        layers = [None] if self._is_one_net else range(task.spec.num_layers)
        for part in (part for layer in layers for part in parts_of(task, batch, layer)):
            net = part.net
            for piece, _ in pieces.divide(batch, net.most_steps(batch.size)):
                plan = Plan(net, Algorithm.STANDARD, call.live_lengths(piece), train)
                width = net.output_size + train * net.input_size
                kept += plan.reserve_bytes + piece.rows * width * net.dtype.itemsize
                passing = max(passing, plan.work_bytes + (not part.space.shared) * plan.weight_bytes)
        return int(kept * (task.members if train else 1) + passing)

    def run(
        self, memory: Memory, batch: Batch, buffers: Sequence[Storage], scalars: Scalars, saved: Saved | None
    ) -> Saved:
        if not self._signature.backward:
            trains = self._task.mode == "train"
            tape = [saved.buffers[0] if saved else memory.allocate(self.tape_bytes(batch))] if trains else []
            saved = Saved(self.backend, tape, {})
        assert saved is not None
        if saved.note is not None:
            memory.call(self.interpret, memory, batch, buffers, scalars, saved.buffers, memory, saved)
            return saved
        # Only cuDNN knows the size of its reserve space, so a tape of a fixed size has no room for it.
        forward = _executable(self._task, self._signature._replace(backward=False), self._bucket)
        backward = _executable(self._task, self._signature._replace(retain=False), self._bucket)
        saved = forward.run(memory, batch, buffers, scalars, None)
        return backward.run(memory, batch, buffers, scalars, saved)


_executable = cached()(CudnnExecutable)


@cached()
def pass_of(task: Task, signature: Signature, is_dense: bool, is_one_net: bool) -> Pass:
    """A forward signature without y gives a pass that serves only its backward."""
    described = build(task, signature, is_dense, lambda layer: (0, task.dtype))
    if not signature.backward and "y" not in signature.buffers:
        described = described.with_ops(described.ops[:-1])
    described = without_copies(_widened(described), pinned=["w"])
    described = gemms_inside(described, ("input_gemm", "dx_gemm", "dw_gemm"), range(task.spec.num_layers))
    ops = as_one_launch(described).ops if is_one_net else described.ops
    described = described.with_ops(_closed(op) if op.kind in (*LOOPS, "one_launch") else op for op in ops)
    return _on_heap(described) if task.mode == "train" else described


def _widened(old: Pass) -> Pass:
    """Rows and states get cuDNN's type, so that the copies from and to the caller's buffers convert them."""
    own = (
        each for each in buffers_of(old.forward + old.backward) if each.home != "caller" and each.rows != 1
    )
    dtype, _ = arithmetic(old.task)
    return old.renamed({each: replace(each, dtype=dtype) for each in own if each.dtype == old.task.dtype})


def _closed(outer: Op) -> Op:
    """What passes between the operations that it holds stays within cuDNN, and so leaves the pass."""
    reads = [each for op in walk([outer]) for each in op.reads.items()]
    writes = [each for op in walk([outer]) for each in op.writes.items()]
    between = {each for _, each in reads if each.rows == ROWS} & {each for _, each in writes}

    def outward(pairs: list[tuple[Name, Buffer]]) -> Roles:
        return {role: each for role, each in pairs if role in _OUTER_ROLES and each not in between}

    return Op(outer.kind, outer.layer, outward(reads), outward(writes))


def _on_heap(old: Pass) -> Pass:
    """cuDNN keeps the arrays that it has worked on, so the tape has only the factors of a merge."""
    spec = old.task.spec
    factors = {f"y_l{layer}" for layer in range(spec.num_layers) if spec.layer_merge(layer) == "mul"}
    own = (each for each in buffers_of(old.forward) if each.home != "caller" and each.name not in factors)
    return old.renamed({each: replace(each, home="heap") for each in own})
