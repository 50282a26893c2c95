"""One call of a module straight on the fused back end's scripts, for a batch of equal lengths.

A small layer takes the GPU less time than wrapping its tensors as CuPy arrays takes Python.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from cuprnn.backends import fused, noise
from cuprnn.backends.fused.program import Program, backward_for, program_for
from cuprnn.backends.fused.script import Addresses, Script
from cuprnn.spec import Spec, check_rate
from cuprnn.torch._autograd import Results, Wishes
from cuprnn.torch._tensors import FLOAT_DTYPES


class Tape(NamedTuple):
    program: Program
    kept: UntypedStorage  # the program's, and then the copies of the flags
    borrowed: tuple[Tensor | None, ...]  # x, y, h and c


class DirectJob(NamedTuple):
    """A `Job` whose tensors are known to have their full shapes."""

    spec: Spec
    flat: Tensor
    device: torch.device
    mask: Tensor | None
    reset: Tensor | None
    options: dict[str, Any]
    c_dtype: torch.dtype  # of the final c

    def forward(self, x: Tensor, h0: Any, c0: Any, taped: bool) -> tuple[Results, Tape | None]:
        spec, flat, device, mask, reset, options, c_dtype = self
        x, mask, reset = self._time_major(x), self._time_major(mask), self._time_major(reset)
        h0, c0, (steps, size, _) = _dense(h0), _dense(c0, torch.float32), x.shape
        rows, aligned = steps * size, not (flat.data_ptr() | x.data_ptr()) % 16
        learned = spec.learned_state and h0 is None, spec.learned_state and c0 is None
        program = program_for(
            _name_of(device), spec, FLOAT_DTYPES[flat.dtype], options["tf32"], "train" if taped else "infer",
            size, steps, rows, mask is not None, reset is not None, *_rates(options), learned, aligned,
        )  # fmt: skip
        y, (h, c) = self._empty_rows(steps, size, program.y_shape[1]), self._empty_state(program, c_dtype)
        cs: tuple[Any, Any] = c, None
        if c is not None and c_dtype != torch.float32:  # the kernels write a float32 one all the same
            cs = UntypedStorage(4 * c.numel(), device=device), c
        scratch = UntypedStorage(program.forward.scratch.nbytes, device=device)
        kept = UntypedStorage(program.kept_bytes + 2 * rows, device=device) if taped else None
        own = _addresses(kept, flat, x, y, h0, c0, h, *cs)
        flags = *_addresses(mask, reset), *_flag_copies(program, kept)
        self._run(program, program.forward, Addresses(scratch.data_ptr(), *flags, *own))
        if kept is None:
            return (y, h, c), None
        # y itself would tie the tape and the graph that owns it into a cycle.
        return (y, h, c), Tape(program, kept, (x, y.detach() if program.backward_reads_y else None, h0, c0))

    def backward(self, tape: Tape, given: tuple[Any, ...], wishes: Wishes) -> list[Any]:
        if not is_current(self.device):
            with torch.cuda.device(self.device):
                return self.backward(tape, given, wishes)
        (program, kept, borrowed), flat, task = tape, self.flat, tape.program.task
        dy, dh, dc = self._time_major(given[0]), _dense(given[1]), _dense(given[2], torch.float32)
        need_state = wishes.h or wishes.c
        script = backward_for(
            program, task.masked, task.learned, dy is None or not dy.data_ptr() % 16, dy is not None,
            wishes.x, need_state, 0 if wishes.dw_dtype is None else wishes.dw_dtype.itemsize, False, 1.0,
        )  # fmt: skip
        dw = None if wishes.dw_dtype is None else torch.empty_like(flat, dtype=wishes.dw_dtype)
        dx = self._empty_rows(task.steps, task.sequences, task.spec.input_size) if wishes.x else None
        dh0, dc0 = self._empty_state(program, torch.float32) if need_state else (None, None)
        scratch = UntypedStorage(script.scratch.nbytes, device=self.device)
        kept = kept.clone() if wishes.retain else kept  # the time loop writes over it
        own = _addresses(None, None, kept, flat, *borrowed, None, None, None, dw, dx, dy, dh0, dc0, dh, dc)
        self._run(program, script, Addresses(scratch.data_ptr(), *_flag_copies(program, kept), *own))
        return [dx, dh0 if wishes.h else None, dc0 if wishes.c else None, dw]

    def _run(self, program: Program, script: Script, addresses: Addresses) -> None:
        gpu, stream = program.gpu, current_stream(self.device)
        gpu.enter()
        if program.draws:
            gpu.store_word(addresses.scratch, noise.seed_key(self.options["seed"]), stream)
        gpu.run(script, addresses, stream)

    def _time_major(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        return _dense(tensor.transpose(0, 1) if self.options["batch_first"] else tensor)

    def _empty_rows(self, steps: int, size: int, width: int) -> Tensor:
        """Time-major in memory. Autograd would forbid writing to a transposed view."""
        if self.options["batch_first"]:
            return self.flat.new_empty_strided((size, steps, width), (width, size * width, 1))
        return self.flat.new_empty((steps, size, width))

    def _empty_state(self, program: Program, c_dtype: torch.dtype) -> tuple[Any, Any]:
        empty, shape = self.flat.new_empty, program.state_shape
        return empty(shape), empty(shape, dtype=c_dtype) if program.has_c else None


def suits(job: DirectJob, x: Tensor, h: Tensor | None, c: Tensor | None, mode: str) -> bool:
    """Whether the functional API would accept the call as it is, and choose the fused back end."""
    spec, options, shape = job.spec, job.options, x.shape
    if options["lengths"] is not None or options["output"] != "all" or not is_current(job.device):
        return False
    if len(shape) != 3 or shape[2] != spec.input_size or not 0 < shape[0] * shape[1] <= fused.MOST_ROWS:
        return False
    size = shape[0 if options["batch_first"] else 1]
    for part in (h, c):
        if part is not None and part.shape != (spec.num_layers * spec.directions, size, spec.hidden_size):
            return False
    for flags in (job.mask, job.reset):
        if flags is not None and flags.shape != shape[:2]:
            return False
    if job.reset is not None and (spec.reverse or spec.bidirectional):  # its restarts lie a step earlier
        return False
    return _is_fused(
        job.device, spec, x.dtype, options["tf32"], mode, size, options["backend"], _rates(options)
    )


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


def _addresses(*buffers: Tensor | UntypedStorage | None) -> list[Any]:
    return [0 if buffer is None else buffer.data_ptr() for buffer in buffers]
