"""`apply`: whole sequences through the operator."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cuprnn._core.call import Options
from cuprnn._core.checkpoint import spacing
from cuprnn._core.outputs import Choice, checked_output
from cuprnn._core.state import State, as_state
from cuprnn.backends import merging
from cuprnn.jax import _arguments, _primitives
from cuprnn.jax._operands import Operands, Settings, results_like
from cuprnn.jax._params import Params, as_params
from cuprnn.packing import PackedSequence
from cuprnn.spec import Spec


def apply(
    params: Params | Mapping[str, ArrayLike],
    x: ArrayLike,
    state: object = None,
    *,
    spec: Spec | None = None,
    given: Mapping[str, ArrayLike] | None = None,
    lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    batch_first: bool = False,
    output: str | tuple[str, ...] = "all",
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    zoneout: float = 0.0,
    seed: jax.Array | int | None = None,
    first_step: jax.Array | int = 0,
    tf32: bool = False,
    backend: str = "auto",
    checkpoint: int | bool | None = None,
) -> tuple[Any, State]:
    """Run the layers on JAX arrays. Returns y, or a tuple for a tuple of outputs, and the final state.

    The arguments are those of `cuprnn.forward`, with x padded. `params`, `x`, `state` and `given` have
    gradients; `lengths`, `mask`, `reset`, `seed` and `first_step` may be traced; the others are static.

    Args:
        params: `Params`, or a dict of named arrays together with `spec`.
        state: In a half type h may be float32, and then stays so. An h that the cell carries on, as a GRU
            does, always comes back in float32.
        seed: A PRNG key or an integer. The dropouts and a cell's noise need one. Without one, `zoneout`
            acts by its expectation, which has no gradient.
    """
    params = as_params(params, spec)
    if isinstance(x, PackedSequence):
        raise TypeError("x must be padded, with lengths= beside it. Use cuprnn.pad_packed_sequence")
    spec, flat = params.spec, jnp.asarray(params.flat)
    output, spaced = checked_output(spec, output), spacing.checked(checkpoint)
    chosen = batch_first, output, zoneout, tf32, backend, dropout, recurrent_dropout
    options = Options(lengths, mask, reset, None, 0, given, *chosen)
    rates, operands = _arguments.checked(spec, flat, jnp.asarray(x), state, options)
    if seed is None and (dropout or recurrent_dropout):
        raise ValueError("dropout needs a seed: pass seed=key in training, and a rate of 0 otherwise")
    # With checkpoints, y would be all of the call's own memory that grows with T.
    names = None if output == "last" and spaced else () if isinstance(output, str) else output
    settings = Settings(
        spec, flat.dtype, rates, seed is not None and any(rates), bool(tf32), backend, names, spaced
    )
    operands = _arguments.with_seed(operands, spec, seed, first_step, settings.seeded)
    y, final = _run(settings, bool(batch_first), output, operands)
    return y, as_state(spec, final)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    settings: Settings, batch_first: bool, output: Choice, operands: Operands
) -> tuple[Any, Sequence[jax.Array]]:
    if batch_first:
        mask, reset = jax.tree.map(lambda flags: flags.swapaxes(-2, -1), (operands.mask, operands.reset))
        operands = operands._replace(x=operands.x.swapaxes(-3, -2), mask=mask, reset=reset)
    states = tuple(map(_arguments.full_size, operands.states, results_like(settings, operands)[1]))
    shown, final, _ = _primitives.forward(settings, operands._replace(states=states))
    spec, final = settings.spec, _arguments.with_axes(settings.spec, final)
    if output != "last":
        shown = [each.swapaxes(-3, -2) for each in shown] if batch_first else shown
        return _arguments.as_asked(settings, operands, shown), final
    tops = jnp.concatenate([final[0][..., index, :, :] for index in range(-spec.directions, 0)], axis=-1)
    return merging.merge(tops.astype(settings.dtype), spec.layer_merge(spec.num_layers - 1)), final
