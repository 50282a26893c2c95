"""What a spec's cell is in each layer: its step, its parameters and its states."""

from cuprnn._cache import cached
from cuprnn._compiler import graph
from cuprnn._compiler.step import Step
from cuprnn.cells import Cell
from cuprnn.spec import Spec, built_in_cell, is_built_in, steps_of


def cell_of(spec: Spec, layer: int) -> Cell:
    """The `Cell` of a layer, also where the spec only names it."""
    return spec.cell if isinstance(spec.cell, Cell) else _named_cell(spec, min(layer, 1))


_named_cell = cached()(built_in_cell)


@cached()
def has_noise(spec: Spec) -> bool:
    """Whether its cell draws random numbers."""
    return any(step.draws for step in steps_of(spec))


def carries_h(spec: Spec) -> bool:
    """Whether h reaches the next states other than through a GEMM, which rounds it anyway."""
    return any(step.carries_h for step in steps_of(spec)) or spec.cell == "gru"


@cached()
def operations_of(spec: Spec) -> int:
    """In the longest of an own cell's traces."""
    return max((len(graph.walk(step.new_states)) for step in steps_of(spec)), default=0)


def step_of(spec: Spec, layer: int) -> Step:
    """A layer's trace."""
    inputs = spec.layer_input_size(layer)
    return spec._steps[inputs] if spec._steps else _built_in_step(spec, min(layer, 1), inputs)


@cached()
def _built_in_step(spec: Spec, layer: int, inputs: int) -> Step:
    from cuprnn.cells._stored import traced  # brings the tracer, which `import cuprnn` need not wait for

    return traced(cell_of(spec, layer), inputs, spec.hidden_size)


def parameters_of(spec: Spec, layer: int) -> dict[str, tuple[int, ...]]:
    """The kinds of parameter that each direction of a layer has, and their shapes."""
    if is_built_in(spec):
        return _named_cell(spec, min(layer, 1)).parameters(spec.layer_input_size(layer), spec.hidden_size)
    return dict(step_of(spec, layer).parameters)


@cached()
def state_names(spec: Spec) -> tuple[str, ...]:
    return tuple(cell_of(spec, 0).states) if is_built_in(spec) else step_of(spec, 0).states


@cached()
def state_sizes(spec: Spec) -> tuple[int, ...]:
    """The states' flat widths, which all layers share."""
    if is_built_in(spec):
        return (spec.state_size, spec.hidden_size)[: len(state_names(spec))]
    return tuple(node.width for node in step_of(spec, 0).new_states)


@cached()
def state_shapes(spec: Spec) -> tuple[tuple[int, ...], ...]:
    """Of one layer, direction and sequence, as a call has them."""
    if is_built_in(spec):
        return tuple((width,) for width in state_sizes(spec))
    return step_of(spec, 0).state_shapes


@cached()
def given_of(spec: Spec) -> dict[str, graph.Shape]:
    """The given values that all layers take, each with one sequence's shape as the cell names it."""
    return {} if is_built_in(spec) else step_of(spec, 0).declared_given
