"""One call of a module straight on the fused back end's scripts, for input that is their rows already.

A small layer takes the GPU less time than wrapping its tensors as CuPy arrays takes Python.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from cuprnn import _memory
from cuprnn.backends import fused, noise
from cuprnn.backends.batch import Batch, full_batch
from cuprnn.backends.fused.program import Program, backward_for, program_for
from cuprnn.backends.fused.script import Addresses, Script
from cuprnn.backends.fused.task import extent_of
from cuprnn.packing._packed import PackedSequence, batch_of_packed
from cuprnn.spec import Spec, check_rate
from cuprnn.torch._autograd import Operands, Results, Wishes
from cuprnn.torch._inputs import Inputs
from cuprnn.torch._tensors import FLOAT_DTYPES, call_on


class Tape(NamedTuple):
    program: Program
    kept: Tensor  # the program's bytes, and then the copies of the flags
    flat: Tensor
    x: Tensor
    y: UntypedStorage | None  # if backward reads it
    h0: Tensor | None
    seed: int


class DirectJob:
    """A `Job` whose tensors are known to have their full shapes. It holds none, so it can be run again.

    Each pass gathers its buffers' addresses in `at`, and keeps a name on every copy until the launch.

    Attributes:
        form: Of x, y and their gradients: "time_major", "batch_first" or "packed".
        dtype: Of x and the weights.
        c_dtype: Of the final c.
    """

    def __init__(self, program: Program, batch: Batch, form: str, inputs: Inputs) -> None:
        self.program, self.batch, self.form = program, batch, form
        self.device, self.dtype, self.c_dtype = inputs.device, inputs.dtype, inputs.c_dtype
        # The kernels write a float32 c in any case. If that is not the result, it lies after the scratch.
        narrows_c = program.has_c and self.c_dtype != torch.float32
        self._wide_c_bytes = 4 * math.prod(program.state_shape) if narrows_c else 0

    def forward(self, operands: Operands) -> tuple[Results, Tape | None]:
        (flat, x, h0, c0, mask, reset, seed), program = operands, self.program
        x, task, c, kept = self._as_rows(x), program.task, None, None
        y, h = self._empty_rows(flat, *program.y_shape), flat.new_empty(*program.state_shape)
        at = {"weights": flat.data_ptr(), "x": x.data_ptr(), "y": y.data_ptr(), "h": h.data_ptr()}
        if (at["weights"] | at["x"]) % 16:
            program = program_for(*task._replace(aligned=False))
        script = program.forward
        scratch = flat.new_empty(script.scratch.nbytes + self._wide_c_bytes, dtype=torch.uint8)
        if program.has_c:
            at["c"] = (c := flat.new_empty(*program.state_shape, dtype=self.c_dtype)).data_ptr()
            if self._wide_c_bytes:
                at["narrow_c"], at["c"] = at["c"], scratch.data_ptr() + script.scratch.nbytes
        if h0 is not None:
            at["h0"] = (h0 := _dense(h0)).data_ptr()
        if c0 is not None:
            at["c0"] = (c0 := _dense(c0, torch.float32)).data_ptr()
        if mask is not None:
            at["mask"] = (mask := self._as_rows(mask)).data_ptr()
        if reset is not None:
            at["restart"] = (reset := self._as_rows(reset)).data_ptr()
        if task.mode == "train":
            kept = flat.new_empty(program.kept_bytes + 2 * task.rows, dtype=torch.uint8)
            at["kept"] = kept.data_ptr()
            if task.masked or task.restarted:
                at["mask_copy"], at["restart_copy"] = _flag_copies(program, at["kept"])
        self._run(program, script, Addresses(scratch.data_ptr(), **at), seed)
        if kept is None:
            return (y, h, c), None
        # y itself would tie the tape and the graph that owns it into a cycle.
        y_storage = y.untyped_storage() if program.backward_reads_y else None
        return (y, h, c), Tape(program, kept, flat, x, y_storage, h0, seed)

    def backward(self, tape: Tape, given: tuple[Any, ...], wishes: Wishes) -> list[Any]:
        if not is_current(self.device):
            with torch.cuda.device(self.device):
                return self.backward(tape, given, wishes)
        (program, kept, flat, x, y, h0, seed), (dy, dh, dc) = tape, given
        need_x, need_h, need_c, dw_dtype, retain = wishes
        task, dw, dx, dh0, dc0 = program.task, None, None, None, None
        kept = kept.clone() if retain else kept  # the time loop writes over it
        at = {"kept": kept.data_ptr(), "weights": flat.data_ptr(), "x": x.data_ptr()}
        if y is not None:
            at["y"] = y.data_ptr()
        if h0 is not None:
            at["h0"] = h0.data_ptr()
        if task.masked or task.restarted:
            at["mask"], at["restart"] = _flag_copies(program, at["kept"])
        if dy is not None:
            at["dy"] = (dy := self._as_rows(dy)).data_ptr()
        if dh is not None:
            at["dh"] = (dh := _dense(dh)).data_ptr()
        if dc is not None:
            at["dc"] = (dc := _dense(dc, torch.float32)).data_ptr()
        if dw_dtype is not None:
            at["dw"] = (dw := flat.new_empty(flat.numel(), dtype=dw_dtype)).data_ptr()
        if need_x:
            at["dx"] = (dx := self._empty_rows(flat, task.rows, task.spec.input_size)).data_ptr()
        if need_h or need_c:
            at["dh0"] = (dh0 := flat.new_empty(*program.state_shape)).data_ptr()
            if program.has_c:
                at["dc0"] = (dc0 := flat.new_empty(*program.state_shape, dtype=torch.float32)).data_ptr()
        script = backward_for(
            program, task.masked, task.learned, not at.get("dy", 0) % 16, dy is not None,
            need_x, need_h or need_c, 0 if dw_dtype is None else dw_dtype.itemsize, False, 1.0,
        )  # fmt: skip
        scratch = flat.new_empty(script.scratch.nbytes, dtype=torch.uint8)
        self._run(program, script, Addresses(scratch.data_ptr(), **at), seed)
        return [dx, dh0 if need_h else None, dc0 if need_c else None, dw]

    def _run(self, program: Program, script: Script, addresses: Addresses, seed: int) -> None:
        gpu, stream = program.gpu, current_stream(self.device)
        gpu.enter()
        if self.batch.ragged:
            lengths, offsets = (gpu.address(self._table(name, stream)) for name in ("lengths", "offsets"))
            addresses = addresses._replace(lengths=lengths, offsets=offsets)
            if stream and torch.cuda.is_current_stream_capturing():
                _memory.keep_tables_for_graph(self.batch)
        if program.draws:
            gpu.store_word(addresses.scratch, noise.seed_key(seed), stream)
        gpu.run(script, addresses, stream)

    def _table(self, name: str, stream: int) -> Any:
        table = self.batch.sent_table(name, _name_of(self.device), stream)
        return call_on(self.device, self.batch.table, name, _name_of(self.device)) if table is None else table

    def _as_rows(self, tensor: Tensor) -> Tensor:
        return _dense(tensor.detach().transpose(0, 1) if self.form == "batch_first" else tensor)

    def _empty_rows(self, like: Tensor, room: int, width: int) -> Tensor:
        """A tensor in the call's form, over `room` rows. Autograd would forbid writing to a view."""
        batch = self.batch
        if self.form == "time_major":
            return like.new_empty(batch.steps, batch.size, width)
        if self.form == "packed":
            return like.new_empty(room, width).resize_(batch.rows, width)
        return like.new_empty_strided((batch.size, batch.steps, width), (width, batch.size * width, 1))


def job_for(
    spec: Spec, inputs: Inputs, operands: Operands, options: dict[str, Any], taped: bool
) -> DirectJob | None:
    """`None` unless the functional API would accept the call as it is, and choose the fused back end."""
    (flat, x, h, c, mask, reset, _), device, shape = operands, inputs.device, inputs.x.shape
    if options["lengths"] is not None or options["output"] != "all" or not is_current(device):
        return None
    if len(shape) != (3 if inputs.packed is None else 2) or shape[-1] != spec.input_size:
        return None
    if inputs.packed is not None:
        form, batch = "packed", batch_of_packed(PackedSequence(x, inputs.batch_sizes), x)
    elif options["batch_first"]:
        form, batch = "batch_first", full_batch(shape[1], shape[0])
    else:
        form, batch = "time_major", full_batch(shape[0], shape[1])
    if not 0 < batch.rows <= fused.MOST_ROWS:
        return None
    state_shape = spec.num_layers * spec.directions, batch.size, spec.hidden_size
    for part in (h, c):
        if part is not None and part.shape != state_shape:
            return None
    for flags in (mask, reset):
        if flags is not None and (form == "packed" or flags.shape != shape[:2]):
            return None
    if reset is not None and (spec.reverse or spec.bidirectional):  # its restarts lie a step earlier
        return None
    tf32, mode = options["tf32"], "train" if taped else "infer"
    rates = options.get("dropout", 0.0), options.get("recurrent_dropout", 0.0), options["zoneout"]
    if not _is_fused(device, spec, inputs.dtype, tf32, mode, batch.size, options["backend"], rates):
        return None
    program = program_for(
        _name_of(device), spec, FLOAT_DTYPES[inputs.dtype], tf32, mode,
        batch.size, *extent_of(batch, flat.numel()), mask is not None, reset is not None, *rates,
        (spec.learned_state and h is None, spec.learned_state and c is None), True,
    )  # fmt: skip
    return DirectJob(program, batch, form, inputs)


def is_current(device: torch.device) -> bool:
    """Whether it is the current GPU."""
    return device.type == "cuda" and device.index == torch._C._cuda_getDevice()


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


_name_of = functools.cache(str)


@functools.lru_cache(maxsize=256)
def _is_fused(
    device: torch.device,
    spec: Spec,
    dtype: torch.dtype,
    tf32: bool,
    mode: str,
    size: int,
    backend: str,
    rates: tuple[float, ...],
) -> bool:
    for name, rate in zip(("dropout", "recurrent_dropout", "zoneout"), rates, strict=True):
        check_rate(name, rate)
    layers = str(device), spec, FLOAT_DTYPES[dtype]
    if backend not in ("auto", "fused") or fused.layers_refusal(*layers):
        return False
    return backend == "fused" or fused.layers_outrun_cudnn(*layers, tf32, mode, size)


def _flag_copies(program: Program, kept_at: int) -> tuple[int, int]:
    """Where the mask and the resets are kept. A kernel that has none ignores its address."""
    first = kept_at + program.kept_bytes
    return first, first + program.task.rows


def _dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if tensor.is_contiguous() and not tensor.is_neg() and (dtype is None or dtype == tensor.dtype):
        return tensor
    return tensor.detach().resolve_neg().to(dtype or tensor.dtype).contiguous()
