"""`Spec`: which function a set of weights defines."""

import contextlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from cuprnn import _limits
from cuprnn._arguments import check_choice, check_flag, check_integer
from cuprnn._compiler.step import Step
from cuprnn._errors import TraceError
from cuprnn.cells import Cell, _built_in

# `cells._stored` brings the tracer, which `import cuprnn` need not wait for. Functions import it.
if TYPE_CHECKING:
    from cuprnn._compiler.stored import Limits
    from cuprnn.cells._watch import Watch

__all__ = ["Spec"]

GATE_LETTERS = {name: cell.gates for name, cell in _built_in.BY_NAME.items()}
MERGES = ("concat", "sum", "mul", "mean")
BIASES = _built_in.BIASES
ACTIVATIONS = tuple(_built_in.ACTIVATIONS)
_FLAGS = ("bidirectional", "reverse", "learned_state")
_COUNTS = {
    "input_size": (0, _limits.WIDTH),
    "hidden_size": (1, _limits.WIDTH),
    "num_layers": (1, _limits.LAYERS),
    "proj_size": (0, _limits.WIDTH),
    "ensemble": (0, _limits.MEMBERS),
}
TRACES = "traces"
_OWN_CELL = "own_cell"
_BUILT_IN_FIELDS = [each.name for each in fields(_built_in.BuiltIn) if each.name != "tap"]


@dataclass(frozen=True, eq=False)
class Spec:
    """The function that a set of weights defines. Equal functions have equal specs.

    Attributes:
        cell: `"lstm"`, `"gru"`, `"rnn_tanh"`, `"rnn_relu"`, or a `Cell`. That is traced now, and specs are
            equal where their traces are. It takes none of the fields that vary a built-in cell.
        input_size: Width I of x. With 0 the cell feeds on its own states alone.
        hidden_size: Width H of the state.
        num_layers: Layers in the stack.
        bidirectional: Every layer runs in both directions.
        reverse: One direction, from each sequence's end. Outputs stay aligned with inputs.
        merge: How a layer joins its directions: `"concat"`, `"sum"`, `"mul"` or `"mean"`.
            One value, or one per layer.
        bias: `"both"`, `"input"`, `"recurrent"` or `"none"`. `True` and `False` mean both and none.
        proj_size: LSTM: h and y are projected to this width, which is below H. 0 is no projection.
        skip_input: The first layer has no input matrix and adds x to every gate. Needs I = H.
        learned_state: The weights hold `h0` (and `c0`, or any `<state>0`), used where no state is passed.
        reset_after: GRU: `False` resets h before the recurrent product.
        activation: Acts on the candidate and on c. `None` is the cell's usual. A name such as
            `"relu"`, `"elu"` or `"hard_sigmoid_5"`; the manual's equations list them.
        gate_activation: Acts on the gates, with the same choices. `None` is the sigmoid.
        peephole: LSTM: i and f see the old c, and o the new, through `weight_ch`.
        cell_clip: LSTM: the new c is clamped to ± this before anything uses it.
        layer_norm: Normalise both products, and an LSTM's c on its way to h.
        layer_norm_eps: Added to the variance.
        ensemble: E independent models, which run in one launch. 0 is a single model, without the axis E.
    """

    # What is derived lives in slots, so that `vars(spec)` is just the fields.
    __slots__ = ("__dict__", "__weakref__", "_hash", "_identity", "_steps", "_watch")

    cell: str | Cell
    input_size: int
    hidden_size: int
    num_layers: int = 1
    _: KW_ONLY
    bidirectional: bool = False
    reverse: bool = False
    merge: str | Sequence[str] = "concat"
    bias: str | bool = "both"
    proj_size: int = 0
    skip_input: bool = False
    learned_state: bool = False
    reset_after: bool = True
    activation: str | None = None
    gate_activation: str | None = None
    peephole: bool = False
    cell_clip: float | None = None
    layer_norm: bool = False
    layer_norm_eps: float = _built_in.DEFAULT_EPS
    ensemble: int = 0

    if TYPE_CHECKING:
        _hash: int = field(init=False)
        _identity: tuple[object, ...] = field(init=False)
        _steps: dict[int, Step] = field(init=False)  # an own cell's, by the width of x
        _watch: Watch | None = field(init=False)

    def __post_init__(self) -> None:
        self._complete(None)

    @property
    def directions(self) -> int:
        """D: 2 if bidirectional, else 1."""
        return 2 if self.bidirectional else 1

    @property
    def num_gates(self) -> int:
        """G: 4 for an LSTM, 3 for a GRU, 1 for a plain RNN. Other cells have no such number."""
        if not isinstance(self.cell, str):
            raise AttributeError(f"num_gates is for the built-in cells, but cell is {self.cell!r}")
        return len(GATE_LETTERS[self.cell])

    @property
    def state_size(self) -> int:
        """Width of the first state, h: H, unless it is projected or the cell says otherwise."""
        if self._steps:
            return self._steps[self.input_size].new_states[0].width
        return self.proj_size or self.hidden_size

    @property
    def output_size(self) -> int:
        """Width of y."""
        return self.layer_input_size(self.num_layers)

    def layer_merge(self, layer: int) -> str:
        """How `layer` joins its directions."""
        return self.merge if isinstance(self.merge, str) else self.merge[layer]

    def layer_input_size(self, layer: int) -> int:
        """Width of what `layer` takes."""
        if layer == 0:
            return self.input_size
        return self.state_size * (self.directions if self.layer_merge(layer - 1) == "concat" else 1)

    def __repr__(self) -> str:
        fields = self.__dataclass_fields__
        changed = (
            f"{key}={value!r}"
            for key, value in vars(self).items()
            if key == "cell" or value != fields[key].default
        )
        return f"Spec({', '.join(changed)})"

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self._identity == other._identity if isinstance(other, Spec) else NotImplemented

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self.cell, str):
            return plain_fields(self)
        from cuprnn.cells._stored import is_portable

        return plain_fields(self) | ({_OWN_CELL: self.cell} if is_portable(self.cell) else {})

    def __setstate__(self, fields: dict[str, Any]) -> None:
        fields = dict(fields)
        cell = fields.pop(_OWN_CELL, None)
        try:
            Spec.__init__(self, **restored_fields(fields))
        except TraceError:
            if TRACES in fields:
                raise
            from cuprnn.cells._stored import unverified

            # Version 0.1 kept a class without its traces, and took steps that are now refused.
            fields["cell"] = unverified(fields["cell"], fields["input_size"], fields["hidden_size"])
            Spec.__init__(self, **fields)
        # The class may have been edited since. The traces then stay in its place.
        with contextlib.suppress(Exception):  # an edited class may raise anything
            if cell is not None:
                self._set("_watch", variant(self, cell=cell)._watch)
                self._set("cell", cell)

    def __copy__(self) -> "Spec":
        return self

    def __deepcopy__(self, memo: object) -> "Spec":
        return self

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _complete(self, model: "Spec | None") -> None:
        """`model` has traces to take over."""
        self._check_fields()
        self._check_combinations()
        self._normalise()
        self._set("_steps", {})
        watch = self._trace(self.cell, model) if isinstance(self.cell, Cell) else None
        self._seal(self._steps, watch)

    def _seal(self, steps: dict[int, Step], watch: "Watch | None") -> None:
        self._set("_steps", steps)
        self._set("_watch", watch)
        self._set("_identity", tuple((vars(self) | {"cell": tuple(steps.values()) or self.cell}).values()))
        self._set("_hash", hash(self._identity))

    def _check_fields(self) -> None:
        if isinstance(self.cell, type) and issubclass(self.cell, Cell):
            raise TypeError(f"cell must be an instance: write {self.cell.__name__}()")
        if not isinstance(self.cell, Cell) and not (isinstance(self.cell, str) and self.cell in GATE_LETTERS):
            names = ", ".join(map(repr, GATE_LETTERS))
            raise ValueError(f"cell must be one of {names}, or a cuprnn.Cell; got {self.cell!r}")
        for name, (least, most) in _COUNTS.items():
            self._set(name, check_integer(name, getattr(self, name), least))
            if getattr(self, name) > most:
                raise ValueError(f"{name} may be at most {most:,}; got {getattr(self, name):,}")
        for name in _FLAGS:
            self._set(name, check_flag(name, getattr(self, name)))
        self._set("bias", _built_in.checked_bias(self.bias))
        if type(self.cell) in _built_in.BY_NAME.values():
            self._adopt_fields(self.cell)
        if isinstance(self.cell, str):  # the cell checks its own fields
            cell = _built_in.BY_NAME[self.cell](**{name: getattr(self, name) for name in _BUILT_IN_FIELDS})
            vars(self).update({name: getattr(cell, name) for name in _BUILT_IN_FIELDS})
        per_layer = isinstance(self.merge, list | tuple)
        if per_layer and len(self.merge) != self.num_layers:
            raise ValueError(f"merge must be one value or {self.num_layers}, one per layer; got {self.merge}")
        for merge in self.merge if per_layer else [self.merge]:
            check_choice("merge", merge, MERGES)

    def _adopt_fields(self, cell: object) -> None:
        """A built-in cell by itself is the one of that name, and so runs and converts as that does."""
        if getattr(cell, "tap", None) in (None, "gates"):
            defaults = self.__dataclass_fields__
            self._set("cell", next(name for name, kind in _built_in.BY_NAME.items() if kind is type(cell)))
            for name in (name for name in _BUILT_IN_FIELDS if getattr(cell, name) != defaults[name].default):
                if getattr(self, name) not in (defaults[name].default, getattr(cell, name)):
                    raise ValueError(
                        f"{name} is {getattr(self, name)!r}, but cell is {cell!r}; leave one out"
                    )
                self._set(name, getattr(cell, name))

    def _check_combinations(self) -> None:
        for name in () if is_built_in(self) else _BUILT_IN_FIELDS:
            if getattr(self, name) != self.__dataclass_fields__[name].default:
                raise ValueError(
                    f"{name} varies a built-in cell, but cell is {self.cell!r}; "
                    "leave it out, and write it in the cell's step"
                )
        if self.bidirectional and self.reverse:
            raise ValueError("reverse=True is a single direction; leave it out when bidirectional=True")
        if self.proj_size >= self.hidden_size:
            raise ValueError(
                f"proj_size must be below hidden_size ({self.hidden_size}), or 0 for none; "
                f"got {self.proj_size}"
            )
        if self.skip_input and self.input_size != self.hidden_size:
            raise ValueError(
                f"skip_input adds x to the gates, so input_size must equal hidden_size "
                f"({self.hidden_size}); got {self.input_size}"
            )

    def _normalise(self) -> None:
        if self.activation is not None and self.num_gates == 1:
            self._set("cell", "rnn_relu" if self.activation == "relu" else "rnn_tanh")
        if self.activation == ("relu" if self.cell == "rnn_relu" else "tanh"):
            self._set("activation", None)
        if self.gate_activation == "sigmoid":
            self._set("gate_activation", None)
        if not self.layer_norm:
            self._set("layer_norm_eps", _built_in.DEFAULT_EPS)
        if not self.bidirectional:
            self._set("merge", "concat")
        elif not isinstance(self.merge, str):
            self._set("merge", self.merge[0] if len(set(self.merge)) == 1 else tuple(self.merge))

    def _trace(self, cell: Cell, model: "Spec | None") -> "Watch | None":
        from cuprnn.cells._stored import check_layers, traced, watch_of

        known = model._steps if model else {}
        # Layers differ only in the width of x, and without a merge for each that is settled by the second.
        for layer in range(min(self.num_layers, 2) if isinstance(self.merge, str) else self.num_layers):
            inputs = self.layer_input_size(layer)
            if inputs not in self._steps:
                self._steps[inputs] = known.get(inputs) or traced(cell, inputs, self.hidden_size)
        check_layers(cell, steps_of(self), self.num_layers * self.directions)
        if not model:
            return watch_of(cell, self.hidden_size, steps_of(self))
        if model._watch and self._steps.keys() - known.keys() and not model._watch.holds():
            raise ValueError(f"{cell!r} has changed, so it cannot give the layers that are missing")
        return model._watch


def is_built_in(spec: Spec) -> bool:
    """Whether its cell is given by name."""
    return isinstance(spec.cell, str)


def cell_name(spec: Spec) -> str:
    """A built-in cell's name, or that of an own cell's class."""
    if isinstance(spec.cell, str):
        return spec.cell
    from cuprnn.cells._stored import name_of

    return name_of(spec.cell)


def plain_fields(spec: Spec) -> dict[str, Any]:
    """The fields as JSON can hold them: an own cell by its name, with `TRACES` beside it."""
    if is_built_in(spec):
        return dict(vars(spec))
    from cuprnn.cells._stored import to_data

    return vars(spec) | {"cell": cell_name(spec), TRACES: to_data(steps_of(spec))}


def restored_fields(fields: dict[str, Any], limits: "Limits | None" = None) -> dict[str, Any]:
    """`Spec`'s arguments, from `plain_fields`. Raises ValueError for a trace that is damaged or too large."""
    fields = dict(fields)
    if TRACES in fields:
        from cuprnn.cells._stored import from_data

        fields["cell"] = from_data(fields["cell"], fields["hidden_size"], fields.pop(TRACES), limits)
    return fields


def same_function(saved: Spec, given: Spec) -> bool:
    """Like `==`, but an own cell may have been traced by another release, or with other last bits."""
    if is_built_in(saved) or is_built_in(given):
        return saved == given
    from cuprnn._compiler.probe import agree

    return (
        _fields_but_cell(saved) == _fields_but_cell(given)
        and saved._steps.keys() == given._steps.keys()
        and all(map(agree, steps_of(saved), steps_of(given)))
    )


def _fields_but_cell(spec: Spec) -> dict[str, Any]:
    return {name: value for name, value in vars(spec).items() if name != "cell"}


def check_unchanged(spec: Spec, whole: bool = False) -> None:
    """For every call: raise if the program has changed what an own cell's step reads.

    That takes a sample of each large array. With `whole` it compares those arrays instead, in full.
    """
    if spec._watch is not None:
        spec._watch.check(whole)


def variant(spec: Spec, **changes: Any) -> Spec:
    """`dataclasses.replace` that keeps an own cell's traces, whatever has become of the cell since.

    A `cell` among the changes puts a stored cell's class back. Raises ValueError for another function.
    """
    if unknown := changes.keys() - vars(spec):
        raise TypeError(f"{unknown.pop()!r} is not a field of Spec")
    cell = changes.get("cell", spec.cell)
    keeps_traces = spec._steps and isinstance(cell, Cell)
    model = spec if keeps_traces and changes.get("hidden_size") in (None, spec.hidden_size) else None
    if model and cell is not spec.cell:
        given = Spec(cell, **_fields_but_cell(spec))
        if not same_function(spec, given):
            raise ValueError(
                f"cell={cell!r} computes something else than the {cell_name(spec)} that was saved: its "
                "step or an attribute differs. Leave cell out to run the saved one. To change the function "
                "on purpose, write cuprnn.Weights(dataclasses.replace(w.spec, cell=cell), w.flat)"
            )
        given._seal(spec._steps, given._watch)
        model = given
    other = object.__new__(Spec)
    vars(other).update(vars(spec), **changes)
    other._complete(model)
    return other


def with_ensemble(spec: Spec, ensemble: int) -> Spec:
    """A `variant` without the checks, which is quick enough for every call."""
    other = object.__new__(Spec)
    vars(other).update(vars(spec), ensemble=ensemble)
    other._seal(spec._steps, spec._watch)
    return other


def steps_of(spec: Spec) -> list[Step]:
    """An own cell's different traces."""
    return list(spec._steps.values())


def built_in_cell(spec: Spec, layer: int) -> _built_in.BuiltIn:
    own = {name: getattr(spec, name) for name in _BUILT_IN_FIELDS}
    own |= {"activation": activations_of(spec)[0], "skip_input": spec.skip_input and layer == 0}
    return _built_in.BY_NAME[str(spec.cell)](**own, tap="gates")


def activations_of(spec: Spec) -> tuple[str, str]:
    """The candidate's and the gates' activation, with the defaults filled in."""
    usual = "relu" if spec.cell == "rnn_relu" else "tanh"
    return spec.activation or usual, spec.gate_activation or "sigmoid"
