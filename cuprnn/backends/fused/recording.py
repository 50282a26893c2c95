"""`Recording`: a pass's scripts for one bucket of B and of row counts, and the call that runs them.

T, B, the rows, the lengths, every address, the seed, the rates and `scale` are the scripts' variables.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from cuprnn.backends import noise
from cuprnn.backends.batch import Batch
from cuprnn.backends.fused import rows
from cuprnn.backends.fused.forms import settled
from cuprnn.backends.fused.frame import ROW_MULTIPLE, Frame, Span
from cuprnn.backends.fused.layout import Form
from cuprnn.backends.fused.passes import pass_of
from cuprnn.backends.fused.plan import ceil_div, padded
from cuprnn.backends.fused.program import Program
from cuprnn.backends.fused.runtime.script import Affine, Script, variable
from cuprnn.backends.interface import Memory, Rates
from cuprnn.backends.legacy import Inputs

_SIZES = ("wave", "rows", "steps", "padded_steps", "capacity", "size", "positions")
_NOISE = ("seed_address", "seed", "first_step", *(f"rate_{number}" for number in range(6)))
# What a front end hands over, before the addresses of the first and the last states.
GIVEN = (
    *("tape", "weights", "x", "y", "dx", "dw", "exact_first", "exact_last"),
    *("mask", "reset", "flags", "whole", "scale_32", "scale_64"),
)
_LEAST_WORKSPACE, _MOST_WORKSPACE = 1 << 18, {False: 4 << 20, True: 32 << 20}  # for GEMMs; more if backward
_NO_NOISE = (0,) * len(_NOISE)


class Setting(NamedTuple):
    """What a recording depends on, beside its pass.

    Attributes:
        size, most_rows: The tops of the buckets. A wavefront's B is exact.
        span: The steps of a wave, or 0.
        low_bits: Those of the addresses that GEMMs use, or-ed.
    """

    size: int
    most_rows: int
    span: int
    ragged: bool = True
    in_order: bool = False
    packed: bool = False
    shared: tuple[bool, bool, bool] = (True, True, True)
    low_bits: int = 0
    accumulate: bool = False


def bucket(count: int) -> int:
    """Rounded up to a power of two. A finer one would have a loop with changing T record all the time."""
    return 1 << (count - 1).bit_length() if count > ROW_MULTIPLE else ROW_MULTIPLE


def table_bytes(size: int, steps: int) -> int:
    return 4 * (2 * size + steps + 1)


def scale_words(scale: float) -> tuple[int, int]:
    """The last two of `GIVEN`."""
    return struct.unpack("=IQ", struct.pack("=fd", min(max(scale, -3.4e38), 3.4e38), scale))


class Recording:
    def __init__(self, program: Program, form: Form, setting: Setting) -> None:
        self._asked, form = form, _settled(program, form, setting)
        self.program, self._setting, self._pass = program, setting, pass_of(program, form)
        task, self._backward, self.layout = program.task, form.backward, self._pass.layout
        self._launches = self._pass.launches_for(setting.size, not setting.ragged)
        self._states = [[f"{end}_{i}" for i in range(len(task.state_sizes))] for end in ("first", "last")]
        self._names = [*_SIZES, "stream", "workspace", *_NOISE, *GIVEN, *self._states[0], *self._states[1]]
        self._draws = task.dropout or task.recurrent_dropout or task.zoneout or task.loop(0).cell.draws
        self._has_tables = setting.ragged or not setting.in_order
        self._scripts: dict[Any, Script] = {}
        self.has_run = False

        # A deep GEMM wants room to split its depth.
        arrays = program.layers[0].storage.arrays.values()
        row_bytes = task.spec.directions * sum(array.row_bytes for array in arrays if array.life == "tape")
        wanted = row_bytes * (
            setting.most_rows if form.backward else setting.span * setting.size or setting.most_rows
        )
        wanted //= 1 if form.backward and program.precision == "float32" else 8
        wanted *= form.backward or len(form.inside) < len(program.layers)
        if form.direct and form.backward:  # our own GEMMs keep each part's whole result
            wanted = max(wanted, min(_MOST_WORKSPACE[False], program.weights_bytes * setting.most_rows // 64))
        self._gemm_bytes = min(max(wanted & -256, _LEAST_WORKSPACE), _MOST_WORKSPACE[form.backward])
        frame = self._frame(Script(()))
        self._room = _linear(frame.workspace + self._gemm_bytes)
        self._tables = _linear(frame.at(self.layout.tape.end))

    def workspace_bytes(self, steps: int, row_count: int) -> int:
        size = self._setting.size
        return self._room(padded(row_count, ROW_MULTIPLE), size) + table_bytes(size, steps)

    def tape_bytes(self, batch: Batch) -> int:
        return self._tables(batch.rows + -batch.rows % ROW_MULTIPLE, batch.size) + table_bytes(
            batch.size, batch.steps
        )

    def run(self, rates: Rates, memory: Memory, inputs: Inputs, given: list[int]) -> None:
        """`given` are the values of `GIVEN`, and then the states' addresses."""
        batch, program = inputs.batch, self.program
        program.gpu.enter()
        capacity = batch.rows + -batch.rows % ROW_MULTIPLE
        room = self._room(capacity, batch.size)
        workspace = memory.allocate(room + table_bytes(batch.size, batch.steps) if self._has_tables else room)
        start, stream = memory.address(workspace), memory.stream()
        own_noise = _noise_words(rates, memory, inputs) if self._draws else _NO_NOISE
        sizes = (
            batch.rows,
            batch.steps,
            batch.padded_steps,
            capacity,
            batch.size,
            batch.padded_steps * batch.size,
        )
        values = [0, *sizes, stream, start, *own_noise, *given]
        span = self._setting.span
        first = self._scripts.get(0) if not span else None
        if first is None:
            self._compile()
        if self._has_tables and not self._backward:
            in_tape = given[0] + self._tables(capacity, batch.size)
            rows.upload(
                program,
                batch.joined_tables(),
                in_tape if program.task.mode == "train" else start + room,
                stream,
            )
        if not span:
            (first or self._record_layers()).run(values)
            return
        count, layers = ceil_div(batch.steps, span), program.task.spec.num_layers
        tail = bucket((batch.steps - (count - 1) * span) * batch.size)
        for values[0] in range(count + layers - 1):
            started, finishing = min(values[0], layers - 1), values[0] - count + 1
            key: Any = (started, finishing, tail) if finishing >= 0 else (started, -1, 0)
            key += (values[0] == 0,)
            (self._scripts.get(key) or self._record_wave(*key)).run(values)

    def _compile(self) -> None:
        if not self._scripts:
            task, setting, backward = self.program.task, self._setting, None
            if task.mode == "train" and not self._backward:
                usual = self._asked._replace(backward=True, copies_dx=True, dw_itemsize=task.dtype.itemsize)
                backward = _settled(self.program, usual, setting)
            self._pass.compile(setting.size, not setting.ragged, backward)

    def _record_layers(self) -> Script:
        frame, whole = self._start(is_first=True)
        for layer in range(self.program.task.spec.num_layers)[:: -1 if self._backward else 1]:
            spans = [whole._replace(layer=layer)]
            self._pass.record_wave(
                frame, whole, not self._setting.packed, self._launches[layer], spans, 0, True
            )
        self._scripts[0] = frame.script
        return frame.script

    def _record_wave(self, started: int, finishing: int, tail_rows: int, is_first: bool) -> Script:
        """Counted from the leading layer, `started` is the last that runs, and `finishing` ends, or is −1."""
        (frame, whole), spec, (size, _, span) = (
            self._start(is_first),
            self.program.task.spec,
            self._setting[:3],
        )
        wave, spans = variable("wave"), []
        for place in range(max(0, finishing), started + 1):
            done, is_last = (wave - place) * span, place == finishing
            steps = whole.steps - done if is_last else span
            first = whole.steps - done - steps if spec.reverse != self._backward else done
            layer = spec.num_layers - 1 - place if self._backward else place
            spans.append(
                Span(
                    layer,
                    first,
                    steps,
                    first * size,
                    steps * size,
                    tail_rows if is_last else span * size,
                    is_last,
                )
            )
        spans.sort(key=lambda each: each.layer)
        self._pass.record_wave(
            frame, whole, not self._setting.packed, self._launches[0], spans, wave, is_first
        )
        self._scripts[started, finishing, tail_rows, is_first] = frame.script
        return frame.script

    def _start(self, is_first: bool) -> tuple[Frame, Span]:
        setting = self._setting
        aligned = (setting.low_bits | 16) & -(setting.low_bits | 16)
        multiples = dict.fromkeys(("tape", "workspace", "capacity"), 16) | dict.fromkeys(
            ("weights", "x", "dx", "dw"), aligned
        )
        frame = self._frame(Script(self._names, multiples, len(_SIZES)))
        whole = Span(0, 0, variable("steps"), 0, variable("rows"), setting.most_rows)
        if is_first:
            flags: dict[str, Any] = {name: variable(name) for name in ("mask", "reset")}
            for name, shared in zip(("mask_stride", "reset_stride"), setting.shared[1:], strict=True):
                flags[name] = 0 if shared else variable("positions")
            self._pass.record_start(frame, whole, not setting.packed, flags)
        return frame, whole

    def _frame(self, script: Script) -> Frame:
        task, setting, form, layout = self.program.task, self._setting, self._pass.form, self.layout
        size, capacity = variable("size"), variable("capacity")
        bases: dict[Any, Any] = {name: variable(name) for name in ("workspace", *GIVEN)}
        tokens = variable("rows" if setting.packed else "positions") * (task.members > 1)
        for name, width in (
            ("x", task.spec.input_size),
            ("dx", task.spec.input_size),
            ("y", task.spec.output_size),
        ):
            bases[name, "member"] = tokens * (width * task.dtype.itemsize)
        window = padded(setting.span * setting.size, ROW_MULTIPLE) or capacity
        frame = Frame(script, bases, capacity, window, size, setting.size, setting.span, self._gemm_bytes)
        frame.scratch = frame.at(layout.workspace.end)
        frame.workspace = frame.scratch + max(launch.scratch_bytes for launch in self._launches)
        frame.flags = bases["flags"] if form.truncates else frame.at(layout.flags.place)
        frame.needs_dw, frame.wide_dw = form.dw_itemsize > 0, form.dw_itemsize > task.dtype.itemsize
        frame.accumulate, frame.noise = setting.accumulate, tuple(map(variable, _NOISE)) * bool(self._draws)

        tables = frame.at(layout.tape.end) if task.mode == "train" else frame.workspace + self._gemm_bytes
        lengths, offsets = (tables, tables + 8 * size) if setting.ragged else (0, 0)
        frame.batch = (
            size,
            variable("steps"),
            capacity,
            lengths,
            offsets,
            0 if setting.in_order else tables + 4 * size,
        )

        # The pass's own states stand in for learned ones: forward the first, and backward the last.
        first, last = (list(map(variable, names)) for names in self._states)
        own = last if self._backward else first
        for index, binding in layout.own_states.items():
            own[index] = frame.at(binding.place)
        bases |= {("state", index): address for index, address in enumerate(own)}
        frame.states = (
            first,
            last,
            task.spec.num_layers * task.spec.directions,
            task.narrow_states,
            *(bases[name] for name in ("whole", "exact_first", "exact_last")),
        )
        return frame


@functools.lru_cache(maxsize=2048)
def recording_of(program: Program, form: tuple[Any, ...], setting: tuple[Any, ...]) -> Recording:
    """It takes the fields of a `Form` and a `Setting`, since plain tuples are quicker to make."""
    return Recording(program, Form(*form), Setting(*setting))


def _settled(program: Program, form: Form, setting: Setting) -> Form:
    return settled(program, form, setting.size, setting.most_rows, not setting.ragged, not setting.low_bits)


def _linear(address: Affine) -> Callable[[int, int], int]:
    """How far it is from its buffer's start, given the capacity and B."""
    fixed, per_row, per_sequence = (
        address.constant,
        address.terms.get("capacity", 0),
        address.terms.get("size", 0),
    )
    return lambda capacity, size: fixed + per_row * capacity + per_sequence * size


def _noise_words(rates: Rates, memory: Memory, inputs: Inputs) -> tuple[int, ...]:
    """The struct `Noise`."""
    seed = (0, inputs.seed) if isinstance(inputs.seed, int) else (memory.address(inputs.seed), 0)
    return *seed, inputs.first_step, *_rate_words(rates)


@functools.lru_cache(maxsize=64)
def _rate_words(rates: Rates) -> tuple[int, ...]:
    doubles = struct.pack("3d", 1 / (1 - rates.dropout), 1 / (1 - rates.recurrent_dropout), rates.zoneout)
    return *map(noise.threshold, rates), *struct.unpack("3Q", doubles)
