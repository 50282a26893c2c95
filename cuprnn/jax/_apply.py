"""`apply`: whole sequences through the operator."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cuprnn._arguments import check_choice
from cuprnn._core.call import Options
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
    lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    batch_first: bool = False,
    output: str = "all",
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    zoneout: float = 0.0,
    seed: jax.Array | int | None = None,
    first_step: jax.Array | int = 0,
    tf32: bool = False,
    backend: str = "auto",
) -> tuple[jax.Array, State]:
    """Run the layers on JAX arrays. Returns y and the final state.

    The arguments are those of `cuprnn.forward`, with x padded. `params`, `x` and `state` have gradients;
    `lengths`, `mask`, `reset`, `seed` and `first_step` may be traced; the others are static.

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
    check_choice("output", output, ("all", "last"))
    chosen = batch_first, output, zoneout, tf32, backend, dropout, recurrent_dropout
    options = Options(lengths, mask, reset, None, 0, None, *chosen)
    rates, operands = _arguments.checked(spec, flat, jnp.asarray(x), state, options)
    if seed is None and (dropout or recurrent_dropout):
        raise ValueError("dropout needs a seed: pass seed=key in training, and a rate of 0 otherwise")
    settings = Settings(spec, flat.dtype, rates, seed is not None and any(rates), bool(tf32), backend)
    operands = _arguments.with_seed(operands, spec, seed, first_step, settings.seeded)
    y, final = _run(settings, bool(batch_first), output, operands)
    return y, as_state(spec, final)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    settings: Settings, batch_first: bool, output: str, operands: Operands
) -> tuple[jax.Array, Sequence[jax.Array]]:
    if batch_first:
        mask, reset = jax.tree.map(lambda flags: flags.swapaxes(-2, -1), (operands.mask, operands.reset))
        operands = operands._replace(x=operands.x.swapaxes(-3, -2), mask=mask, reset=reset)
    states = tuple(map(_arguments.full_size, operands.states, results_like(settings, operands)[1]))
    y, final, _ = _primitives.forward(settings, operands._replace(states=states))
    if output == "all":
        return y.swapaxes(-3, -2) if batch_first else y, final
    spec = settings.spec
    tops = jnp.concatenate([final[0][..., index, :, :] for index in range(-spec.directions, 0)], axis=-1)
    return merging.merge(tops.astype(settings.dtype), spec.layer_merge(spec.num_layers - 1)), final
