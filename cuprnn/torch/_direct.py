"""One call of a module straight on the fused back end's scripts, for input that is their rows already.

A small layer takes the GPU less time than wrapping its tensors as CuPy arrays takes Python.
"""

import functools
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
from cuprnn.torch._autograd import Results, Wishes
from cuprnn.torch._inputs import Inputs
from cuprnn.torch._tensors import FLOAT_DTYPES, call_on


class Tape(NamedTuple):
    program: Program
    kept: UntypedStorage  # the program's, and then the copies of the flags
    x: Tensor
    y: Tensor | None  # if backward reads it
    h0: Tensor | None


class DirectJob(NamedTuple):
    """A `Job` whose tensors are known to have their full shapes."""

    spec: Spec
    flat: Tensor
    device: torch.device
    batch: Batch
    form: str  # of x, y and their gradients: "time_major", "batch_first" or "packed"
    mask: Tensor | None
    reset: Tensor | None
    options: dict[str, Any]
    c_dtype: torch.dtype  # of the final c

    def forward(self, x: Tensor, h0: Any, c0: Any, taped: bool) -> tuple[Results, Tape | None]:
        spec, flat, device, batch, _, mask, reset, options, c_dtype = self
        x, mask, reset = self._as_rows(x), self._as_rows(mask), self._as_rows(reset)
        h0, c0 = _dense(h0), _dense(c0, torch.float32)
        x_at, flat_at, (steps, rows) = x.data_ptr(), flat.data_ptr(), extent_of(batch, flat.numel())
        program = program_for(
            _name_of(device), spec, FLOAT_DTYPES[flat.dtype], options["tf32"], "train" if taped else "infer",
            batch.size, steps, rows, mask is not None, reset is not None, *_rates(options),
            (spec.learned_state and h0 is None, spec.learned_state and c0 is None), not (x_at | flat_at) % 16,
        )  # fmt: skip
        y, (h, c) = self._empty_rows(*program.y_shape), self._empty_state(program, c_dtype)
        wide_c: Any = c
        if c is not None and c_dtype != torch.float32:  # the kernels write a float32 one all the same
            wide_c = UntypedStorage(4 * c.numel(), device=device)
        kept = UntypedStorage(program.kept_bytes + 2 * rows, device=device) if taped else None
        mask_copy, reset_copy = _flag_copies(program, kept)
        self._run(
            program, program.forward,
            weights=flat_at, x=x_at, y=y.data_ptr(), kept=_address(kept),
            mask=_address(mask), restart=_address(reset), mask_copy=mask_copy, restart_copy=reset_copy,
            h0=_address(h0), c0=_address(c0), h=h.data_ptr(), c=_address(wide_c),
            narrow_c=0 if wide_c is c else c.data_ptr(),
        )  # fmt: skip
        if kept is None:
            return (y, h, c), None
        # y itself would tie the tape and the graph that owns it into a cycle.
        return (y, h, c), Tape(program, kept, x, y.detach() if program.backward_reads_y else None, h0)

    def backward(self, tape: Tape, given: tuple[Any, ...], wishes: Wishes) -> list[Any]:
        if not is_current(self.device):
            with torch.cuda.device(self.device):
                return self.backward(tape, given, wishes)
        (program, kept, x, y, h0), flat, task = tape, self.flat, tape.program.task
        dy, dh, dc = self._as_rows(given[0]), _dense(given[1]), _dense(given[2], torch.float32)
        need_state, dy_at = wishes.h or wishes.c, _address(dy)
        script = backward_for(
            program, task.masked, task.learned, not dy_at % 16, dy is not None,
            wishes.x, need_state, 0 if wishes.dw_dtype is None else wishes.dw_dtype.itemsize, False, 1.0,
        )  # fmt: skip
        dw = None if wishes.dw_dtype is None else flat.new_empty(flat.numel(), dtype=wishes.dw_dtype)
        dx = self._empty_rows(task.rows, task.spec.input_size) if wishes.x else None
        dh0, dc0 = self._empty_state(program, torch.float32) if need_state else (None, None)
        kept = kept.clone() if wishes.retain else kept  # the time loop writes over it
        mask, reset = _flag_copies(program, kept)
        self._run(
            program, script,
            weights=flat.data_ptr(), x=x.data_ptr(), y=_address(y), kept=kept.data_ptr(),
            mask=mask, restart=reset, h0=_address(h0), dy=dy_at, dh=_address(dh), dc=_address(dc),
            dw=_address(dw), dx=_address(dx), dh0=_address(dh0), dc0=_address(dc0),
        )  # fmt: skip
        return [dx, dh0 if wishes.h else None, dc0 if wishes.c else None, dw]

    def _run(self, program: Program, script: Script, **addresses: int) -> None:
        gpu, stream = program.gpu, current_stream(self.device)
        scratch = UntypedStorage(script.scratch.nbytes, device=self.device)
        gpu.enter()
        if self.batch.ragged:
            addresses |= {name: gpu.address(self._table(name, stream)) for name in ("lengths", "offsets")}
            if stream and torch.cuda.is_current_stream_capturing():
                _memory.keep_tables_for_graph(self.batch)
        if program.draws:
            gpu.store_word(scratch.data_ptr(), noise.seed_key(self.options["seed"]), stream)
        gpu.run(script, Addresses(scratch.data_ptr(), **addresses), stream)

    def _table(self, name: str, stream: int) -> Any:
        table = self.batch.sent_table(name, _name_of(self.device), stream)
        return call_on(self.device, self.batch.table, name, _name_of(self.device)) if table is None else table

    def _as_rows(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        return _dense(tensor.detach().transpose(0, 1) if self.form == "batch_first" else tensor)

    def _empty_rows(self, room: int, width: int) -> Tensor:
        """A tensor in the call's form, over `room` rows. Autograd would forbid writing to a view."""
        batch = self.batch
        if self.form == "packed":
            return self.flat.new_empty(room, width).resize_(batch.rows, width)
        if self.form == "time_major":
            return self.flat.new_empty(batch.steps, batch.size, width)
        return self.flat.new_empty_strided((batch.size, batch.steps, width), (width, batch.size * width, 1))

    def _empty_state(self, program: Program, c_dtype: torch.dtype) -> tuple[Any, Any]:
        empty, shape = self.flat.new_empty, program.state_shape
        return empty(*shape), empty(*shape, dtype=c_dtype) if program.has_c else None


def job_for(
    spec: Spec,
    flat: Tensor,
    inputs: Inputs,
    state: tuple[Tensor | None, Tensor | None],
    flags: tuple[Tensor | None, Tensor | None],
    options: dict[str, Any],
    mode: str,
) -> DirectJob | None:
    """`None` unless the functional API would accept the call as it is, and choose the fused back end."""
    device, shape, (mask, reset) = inputs.device, inputs.x.shape, flags
    if options["lengths"] is not None or options["output"] != "all" or not is_current(device):
        return None
    if len(shape) != (3 if inputs.packed is None else 2) or shape[-1] != spec.input_size:
        return None
    if inputs.packed is not None:
        form, sizes = "packed", inputs.packed.batch_sizes.numpy()
        batch = batch_of_packed(PackedSequence(inputs.x, sizes), inputs.x)
    elif options["batch_first"]:
        form, batch = "batch_first", full_batch(shape[1], shape[0])
    else:
        form, batch = "time_major", full_batch(shape[0], shape[1])
    if not 0 < batch.rows <= fused.MOST_ROWS:
        return None
    state_shape = spec.num_layers * spec.directions, batch.size, spec.hidden_size
    for part in state:
        if part is not None and part.shape != state_shape:
            return None
    for given in flags:
        if given is not None and (form == "packed" or given.shape != shape[:2]):
            return None
    if reset is not None and (spec.reverse or spec.bidirectional):  # its restarts lie a step earlier
        return None
    choice = options["tf32"], mode, batch.size, options["backend"], _rates(options)
    if not _is_fused(device, spec, inputs.dtype, *choice):
        return None
    return DirectJob(spec, flat, device, batch, form, mask, reset, options, inputs.c_dtype)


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


def _rates(options: dict[str, Any]) -> tuple[float, float, float]:
    return options.get("dropout", 0.0), options.get("recurrent_dropout", 0.0), options["zoneout"]


def _flag_copies(program: Program, kept: UntypedStorage | None) -> tuple[int, int]:
    """Where the mask and the resets are kept. A kernel that has none ignores its address."""
    if kept is None:
        return 0, 0
    first = kept.data_ptr() + program.kept_bytes
    return first, first + program.task.rows


def _dense(tensor: Any, dtype: torch.dtype | None = None) -> Any:
    if tensor is None or (tensor.is_contiguous() and not tensor.is_neg() and dtype in (None, tensor.dtype)):
        return tensor
    return tensor.detach().resolve_neg().to(dtype or tensor.dtype).contiguous()


def _address(buffer: Tensor | UntypedStorage | None) -> int:
    return 0 if buffer is None else buffer.data_ptr()
