"""`step`: a cell's graph in `jax.numpy`, which XLA can fuse and JAX can differentiate in any way."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cuprnn import _arrays
from cuprnn._compiler import options
from cuprnn._compiler import step as leaves
from cuprnn._compiler.graph import ROWS
from cuprnn._compiler.guards import guarded
from cuprnn._core.call import Options
from cuprnn._core.outputs import checked_output
from cuprnn._core.state import State, as_state
from cuprnn._layout import key, learned_key
from cuprnn._steps import has_noise, state_names, step_of
from cuprnn.jax import _arguments, _graph
from cuprnn.jax._operands import Like, Operands, Settings, results_like
from cuprnn.jax._params import Params, as_params, checked_arrays, is_dict
from cuprnn.spec import Spec
from cuprnn.weights import size_of


def step(
    params: Params | Mapping[str, ArrayLike],
    x_t: ArrayLike,
    state: object = None,
    *,
    spec: Spec | None = None,
    given: Mapping[str, ArrayLike] | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    output: str | tuple[str, ...] = "all",
    zoneout: float = 0.0,
    seed: jax.Array | int | None = None,
    first_step: jax.Array | int | None = None,
    tf32: bool = False,
) -> tuple[Any, State]:
    """`cuprnn.step` for use inside a `scan`. Returns y_t and the state.

    x_t is (B, I), and `mask` and `reset` are (B,). `zoneout` acts by its expectation. A cell with noise needs
    a `seed`, and either the step's number as `first_step` or a new key at each step. The others are as in
    `apply`.
    """
    if is_dict(params) and spec is not None:
        arrays = checked_arrays(params, spec)
        flat: jax.Array | Like = Like((size_of(spec),), next((a.dtype for a in arrays.values()), np.float32))
    else:
        params = as_params(params, spec)
        spec, flat, arrays = params.spec, params.flat, None
    if spec.bidirectional or spec.reverse:
        raise ValueError(
            "step runs forward in time only, but params are bidirectional or reversed; use apply"
        )
    x_t = jnp.asarray(x_t)
    if x_t.ndim not in (2, 2 + bool(spec.ensemble)) or x_t.shape[-1] != spec.input_size:
        hint = ". For whole sequences use apply" if x_t.ndim == 3 else ""
        raise ValueError(f"x_t must be (B, input_size = {spec.input_size}); got {x_t.shape}{hint}")
    output = checked_output(spec, output)
    chosen = Options(mask=mask, reset=reset, given=given, output=output, zoneout=zoneout, tf32=tf32)
    rates, operands = _arguments.checked(spec, flat, x_t, state, chosen, is_step=True)
    if first_step is None and operands.states[0] is not None and has_noise(spec) and _is_fixed(seed):
        raise ValueError(
            "with this seed every step of a loop would draw the same noise. Pass the step's number as "
            "first_step, or first_step=0 if the seed is new at each step"
        )
    operands = _arguments.with_seed(operands, spec, seed, 0 if first_step is None else first_step, False)
    operands = operands._replace(w=_outside_the_loop(params, x_t) if arrays is None else arrays)
    names = () if isinstance(output, str) else output
    y, final = _run(Settings(spec, flat.dtype, rates, False, bool(tf32), "auto", names), operands)
    return y, as_state(spec, final)


def _is_fixed(seed: object) -> bool:
    """Whether it is a Python integer, or an array from outside the function that JAX is tracing."""
    if not isinstance(seed, jax.Array):
        return seed is not None
    inside: Any = jax.lax.iota("int32", 1)
    if not isinstance(inside, jax.core.Tracer):
        return False
    if type(seed) is type(inside):
        return seed._trace is not inside._trace
    return not isinstance(seed, jax.core.Tracer)


def _outside_the_loop(params: Any, x_t: jax.Array) -> Any:
    """The named arrays, cut in the trace that `flat` belongs to, or else `params` for `_run` to cut.

    Cut in a `scan`'s body, the matrices would be copied at every step, and their gradients padded.
    """
    if not isinstance(x_t, jax.core.Tracer) or not jax.sharding.get_abstract_mesh().empty:
        return params
    if not isinstance(params.flat, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            return _by_name(params)
    if (trace := getattr(params.flat, "_trace", None)) is None:
        return params
    with _set_current_trace(trace):
        return _by_name(params)


_by_name = jax.jit(lambda params: dict(params))
_set_current_trace = (
    getattr(jax.extend.core, "set_current_trace", None) or vars(jax.core)["set_current_trace"]
)


@functools.partial(jax.jit, static_argnums=0)
def _run(settings: Settings, operands: Operands) -> tuple[Any, list[jax.Array]]:
    spec, arrays, states = settings.spec, dict(operands.w), []
    finals = results_like(settings, operands._replace(x=operands.x[..., None, :, :]))[1]
    for name, part, like in zip(state_names(spec), operands.states, finals, strict=True):
        first = arrays[learned_key(name)] if spec.learned_state else jnp.zeros((), like.dtype)
        states.append(_arguments.full_size(first if part is None else part, like))
    operands = operands._replace(w=arrays, states=tuple(states))
    shown, final = _members(settings, operands) if spec.ensemble else _layers(settings, operands, 0)
    return _arguments.as_asked(settings, operands, shown), _arguments.with_axes(spec, final)


def _members(settings: Settings, operands: Operands) -> tuple[list[jax.Array], list[jax.Array]]:
    mask, reset = (0 if np.ndim(flags) == 2 else None for flags in (operands.mask, operands.reset))
    axes = Operands(0, 0 if operands.x.ndim == 3 else None, 0, None, None, mask, reset)  # type: ignore[arg-type]
    members = jnp.arange(settings.spec.ensemble, dtype=jnp.uint32)
    return jax.vmap(functools.partial(_layers, settings), (axes, 0))(operands, members)


def _layers(
    settings: Settings, operands: Operands, member: jax.Array | int
) -> tuple[list[jax.Array], list[jax.Array]]:
    """y with the further outputs, and the new states, of one model. All are flat."""
    spec, w, wide = settings.spec, operands.w, _arrays.accumulator(settings.dtype)
    x, size, new_states = operands.x, len(operands.x), []
    flags = {options.LIVE: operands.mask, options.RESTART: operands.reset}
    known = {leaf: each for leaf, each in flags.items() if each is not None}
    known[options.ZONEOUT] = np.array(settings.rates.zoneout)
    task = settings.operator("cpu", False, operands).task(options.LIVE in known, options.RESTART in known, ())
    sizes = task.sizes | {ROWS: size}
    for form, (name, shape), value in zip(task.given, step_of(spec, 0).given, operands.given, strict=True):
        if operands.mask is not None and not form.shared:  # as for x below
            value = jnp.where(operands.mask.reshape(size, *[1] * len(shape)), value, 0)
        known[leaves.given(name, shape, form.shared)] = value
    for layer in range(spec.num_layers):
        switches = task.switches_of(layer)
        cell = guarded(step_of(spec, layer), switches.mask)
        # A masked step may hold NaN, which a gradient of zero does not remove.
        x = x if operands.mask is None else jnp.where(operands.mask[:, None], x, 0)
        values = known | {leaves.x(cell.inputs): x}
        values |= {leaves.parameter(kind, shape): w[key(kind, layer, 0)] for kind, shape in cell.parameters}
        for index, (name, old) in enumerate(zip(cell.states, cell.old_states, strict=True)):
            values[old] = operands.states[index][layer]
            if spec.learned_state:
                values[leaves.learned(index, old.width)] = w[learned_key(name)][layer]
        roots, shown = options.with_options(cell, switches)
        evaluator = _graph.JaxEvaluator([*shown, *roots], settings.dtype, settings.tf32)
        for leaf in evaluator.leaves:
            if leaf.op == "uniform":
                values[leaf] = _graph.uniform(leaf, size, operands.seed, member, layer, operands.first_step)
            whole = [sizes[extent] if isinstance(extent, str) else extent for extent in leaf.shape]
            values[leaf] = jnp.asarray(values[leaf], wide).reshape(whole)
        found = evaluator(values, size, task.sizes)
        x, *outputs = (jax.lax.collapse(each, 1).astype(settings.dtype) for each in found[: len(shown)])
        new = found[len(shown) :]
        new_states.append([part.astype(old.dtype) for part, old in zip(new, operands.states, strict=True)])
    return [x, *outputs], [jnp.stack(parts) for parts in zip(*new_states, strict=True)]
