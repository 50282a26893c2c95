"""Where a pass's buffers lie: in the caller's, in the tape, or in the workspace."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

from cuprnn._compiler import graph
from cuprnn._compiler.graph import ROWS
from cuprnn.backends import parameters
from cuprnn.backends.fused.codegen.stores import SEQUENCES
from cuprnn.backends.fused.frame import Binding, Place
from cuprnn.backends.fused.layer import Layer
from cuprnn.backends.fused.loops.interface import Array
from cuprnn.backends.fused.plan import padded

if TYPE_CHECKING:
    from cuprnn.backends.fused.program import Program

_ALIGNMENT = 256


class Form(NamedTuple):
    """What a layout depends on, beside its task. The tape's depends only on `gathers_x` and `direct`.

    Attributes:
        gathers_x: The first layer reads a copy of x: packed, masked and, unless `direct`, padded.
        copies_y: The top layer's y, or backward its gradient, goes through a copy.
        has_y: Backward may have none.
        copies_dx: As `copies_y`, or `None` if dx is not wanted.
        dw_itemsize: 0 if dw is not wanted.
        one_step: T is 1, and the recurrent GEMM reads the matrix where it lies.
        direct: The GEMMs are our own, and only the tape's slots are padded.
        inside: The layers whose time loop multiplies x itself, or backward sums dW and dR.
    """

    backward: bool
    gathers_x: bool
    shared_x: bool
    wavefront: bool
    copies_y: bool
    one_step: bool = False
    has_y: bool = True
    copies_dx: bool | None = None
    dw_itemsize: int = 0
    has_dstates: bool = False
    retain: bool = False
    truncates: bool = False
    direct: bool = False
    inside: tuple[int, ...] = ()


class Arena:
    """Hands out parts of one buffer."""

    def __init__(self, base: str) -> None:
        self.end = Place(base)

    def take(self, size: Place) -> Place:
        # The row counts are multiples of 16.
        rounded = (
            padded(part, unit) for part, unit in zip(size[1:], (_ALIGNMENT, 16, 16, _ALIGNMENT), strict=True)
        )
        place, self.end = self.end, self.end.plus(Place(None, *rounded))
        return place


class Placed:
    """A layer with its buffers.

    Attributes:
        bindings: By the names in its views. "y" is the loop's output, or backward its gradient.
        output: y with its directions merged and after dropout, or its gradient.
        is_linked: Whether `output` is another array than "y".
        factors: Forward's y, where the directions are multiplied.
    """

    def __init__(self, number: int, layer: Layer, bindings: dict[Hashable, Binding]) -> None:
        self.number, self.layer, self.bindings = number, layer, bindings
        self.output = self.factors = Binding()
        self.is_linked = False

    def offset_from_home(self, name: Hashable, direction: int) -> int:
        """As `Parameters` in cell.cuh has it."""
        own = self.bindings[name]
        if name[0] == "derived":  # type: ignore[index]
            return own.place.fixed - self.bindings["derived"].place.fixed
        return own.place.fixed + direction * own.direction.fixed


class Layout:
    """Attributes:
    x: The first layer's input.
    flags: Forward's.
    pitch: For a width of x or y, what their rows take.
    own_states: The states that the pass keeps for itself, for a learned one: by their number.
    """

    def __init__(self, program: "Program", form: Form) -> None:
        self._program, self._task, self._form = program, program.task, form
        self.tape, self.workspace = Arena("tape"), Arena("workspace")
        task, spec = self._task, self._task.spec
        self._trains, self._itemsize = task.mode == "train", task.dtype.itemsize
        self.pitch: Callable[[int], int] = int if form.direct else padded
        self._pools: dict[Hashable, Binding] = {}
        self.flags = Binding()
        if task.mask or task.reset:
            self.flags = self._new(self.tape if self._trains else self.workspace, ROWS, 4, spec.directions)
        self.own_states = {
            index: self._new(
                self.workspace, SEQUENCES, self._state_bytes(index), spec.num_layers * spec.directions
            )
            for index, starts in enumerate(task.learned)
            if starts and not form.has_dstates
        }
        self.x = self.given("x", spec.input_size, form.shared_x)
        if form.gathers_x:
            self.x = self._new(
                self.tape if self._trains else self.workspace,
                ROWS,
                self.pitch(spec.input_size) * self._itemsize,
            )
        self.layers: list[Placed] = []
        for number, layer in enumerate(program.layers):
            self.layers.append(self._placed(number, layer, self.layers[-1].output if number else self.x))
        if form.backward:
            self._place_gradients()

    def _placed(self, number: int, layer: Layer, x: Binding) -> Placed:
        spec, directions = self._task.spec, self._task.spec.directions
        bindings = self._parameters(number, layer) | {"x": x, "flags": self.flags}
        first, direction, member = (Place(("partials", part)) for part in ("first", "direction", "member"))
        bindings["partials"] = Binding(first, direction, member)
        unused = layer.padding if self._form.direct else ()
        arrays = {name: array for name, array in layer.storage.arrays.items() if name not in unused}
        derived = {name: array for name, array in arrays.items() if array.life == "derived"}
        sizes = [padded(array.row_bytes, _ALIGNMENT) for array in derived.values()]
        bindings["derived"] = own = self._new(
            self.tape if self._trains else self.workspace, 1, sum(sizes), directions
        )
        for index, name in enumerate(derived):
            bindings[name] = own._replace(place=own.place.plus(Place(None, sum(sizes[:index]))))
        for name, array in arrays.items():
            if array.life == "traced" or (array.life == "tape" and self._trains):
                bindings[name] = self._new(self.tape, ROWS, array.row_bytes, directions)
            elif name == "slots" and number in self._form.inside:
                bindings[name] = Binding()
            elif array.life in ("tape", "temporary") or (array.life == "spent" and self._form.backward):
                bindings[name] = self._pooled(number, name, array, directions)
        if "slots" in arrays:
            bindings["spent"] = self._spent(number, bindings["slots"])
        if self._form.one_step and not self._form.backward:
            row_bytes = 4 * layer.direct.product.c.view.strides[0]  # type: ignore[union-attr]
            bindings["products"] = self._new(self.workspace, SEQUENCES, row_bytes, directions, "products")
        for index in range(len(self._task.state_sizes)):
            size = Place(None, per_sequence=self._state_bytes(index))
            first = Place(("state", index)).plus(size.times(number * directions))
            bindings["first", index] = bindings["last", index] = Binding(
                first, size, size.times(spec.num_layers * directions)
            )
        placed = Placed(number, layer, bindings)
        self._place_outputs(placed)
        return placed

    def _spent(self, number: int, slots: Binding) -> Binding:
        form = self._form
        if form.backward and number in form.inside and not number and form.copies_dx is None:
            return Binding()  # no GEMM follows the loop
        if not form.retain:
            return slots
        return self._new(self.workspace, ROWS, slots.row_bytes, self._task.spec.directions, "spent", number)

    def _parameters(self, number: int, layer: Layer) -> dict[Hashable, Binding]:
        spec, found = self._task.spec, dict[Hashable, Binding]()
        for leaf in layer.loop.parameters:
            first, last = (
                parameters.offset_of(spec, leaf, number, each) for each in (0, spec.directions - 1)
            )
            for base, size, name in (
                ("weights", self._itemsize, leaf.attribute),
                ("dw", self._form.dw_itemsize, ("dw", *leaf.attribute)),
            ):
                member = self._program.weights_bytes // self._itemsize * size
                found[name] = Binding(
                    Place(base, first * size), Place(None, (last - first) * size), Place(None, member)
                )
        for name, node in layer.storage.constants.items():
            found[name] = Binding(
                Place(
                    None, self._program.gpu.constant(graph.values_of(node).astype(layer.storage.wide_dtype))
                )
            )
        return found

    def _place_outputs(self, placed: Placed) -> None:
        spec, number, is_top = self._task.spec, placed.number, placed.number == self._task.spec.num_layers - 1
        multiplies, width = spec.layer_merge(number) == "mul", spec.layer_input_size(number + 1)
        # Padding at the end of a row meets zeros in the next layer's padded matrix.
        is_output = (
            not self._form.copies_y
            if is_top
            else not self._task.dropout and (spec.directions == 1 or width == self._y_width)
        )
        is_kept = self._trains and (multiplies or (is_output and not is_top))
        placed.is_linked = not is_output
        if self._form.backward and not is_kept:
            placed.output = Binding() if is_top else self._rows(number, "output", self.pitch(width), True)
            return
        # A loop that reads x itself must not write its y over that.
        turn = sum(each <= number for each in self._form.inside) % 2
        y = (
            self.given("y", width)
            if is_top and is_output
            else self._rows(number, ("y", turn), self._y_width, is_kept)
        )
        placed.bindings["y"] = y = self._by_direction(y)
        placed.factors = y if multiplies else Binding()
        if is_top:
            placed.output = y if is_output else self.given("y", width)
        else:
            placed.output = y if is_output else self._rows(number, "output", self.pitch(width), self._trains)
        placed.output = placed.output._replace(direction=Place())

    def _place_gradients(self) -> None:
        spec, form = self._task.spec, self._form
        for placed in self.layers:
            width = self.pitch(spec.layer_input_size(placed.number))
            if placed.number or form.copies_dx:
                placed.bindings["dx"] = self._rows(placed.number, "dx", width, False)
            else:
                placed.bindings["dx"] = self.given("dx", width)
        for placed, above in zip(self.layers, [*self.layers[1:], None], strict=True):
            placed.output = self.given("y", spec.output_size) if above is None else above.bindings["dx"]
            dy = self._rows(placed.number, "dy", self._y_width, False) if placed.is_linked else placed.output
            placed.bindings["y"] = self._by_direction(dy)
        if not form.has_y and not self.layers[-1].is_linked:
            self.layers[-1].bindings["y"] = Binding()

    @property
    def _y_width(self) -> int:
        return self._task.spec.directions * self.pitch(self._task.state_sizes[0])

    def _by_direction(self, y: Binding) -> Binding:
        return y._replace(direction=Place(None, self.pitch(self._task.state_sizes[0]) * self._itemsize))

    def _state_bytes(self, index: int) -> int:
        task = self._task
        return (
            task.state_sizes[index]
            * (task.wide_dtype if index and not task.narrow_states else task.dtype).itemsize
        )

    def given(self, base: str, width: int, shared: bool = False) -> Binding:
        member = Place() if shared else Place((base, "member"))
        return Binding(Place(base), member=member, row_bytes=width * self._itemsize)

    def _rows(self, number: int, name: Hashable, width: int, is_kept: bool) -> Binding:
        array = Array(ROWS, width * self._itemsize, "temporary")
        return self._new(self.tape, ROWS, array.row_bytes) if is_kept else self._pooled(number, name, array)

    def _pooled(self, number: int, name: Hashable, array: Array, directions: int = 1) -> Binding:
        """Layers that run one after the other share it. Those in a wavefront each have a window."""
        rows = "window" if array.rows == ROWS else array.rows
        return self._new(self.workspace, rows, array.row_bytes, directions, name, number)

    def _new(
        self,
        arena: Arena,
        rows: object,
        row_bytes: int,
        directions: int = 1,
        pool: Hashable = None,
        number: int = 0,
    ) -> Binding:
        key = pool, rows, row_bytes, number * self._form.wavefront
        if pool is None or key not in self._pools:
            field = {ROWS: "per_row", "window": "per_window_row", SEQUENCES: "per_sequence", 1: "fixed"}[rows]
            size = Place()._replace(**{field: row_bytes})
            place = arena.take(size.times(directions * self._task.members))
            has_rows = rows in (ROWS, "window")
            direction = size if directions > 1 else Place()
            self._pools[key] = Binding(
                place, direction, size.times(directions), row_bytes * has_rows, rows == "window"
            )
        return self._pools[key]
