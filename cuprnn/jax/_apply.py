"""`apply`, and its gradient."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cuprnn import _arrays, functional
from cuprnn._call import Call, Options
from cuprnn._errors import Unsupported
from cuprnn.functional import State
from cuprnn.jax import _callback
from cuprnn.jax._params import Params
from cuprnn.spec import Spec, check_integer
from cuprnn.weights import Weights


class _Steering(NamedTuple):
    """The arrays that get no gradient. Each may be `None`."""

    lengths: Any
    mask: Any
    reset: Any
    seed: Any  # two uint32 words, the low one first; None where no masks are drawn


def apply(
    params: Params,
    x: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    mask: Any = None,
    reset: Any = None,
    batch_first: bool = False,
    output: str = "all",
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    zoneout: float = 0.0,
    seed: Any = None,
    tf32: bool = False,
    backend: str = "auto",
) -> tuple[jax.Array, State]:
    """Run the layers on JAX arrays. Returns y and the final `State`.

    The arguments are those of `cuprnn.forward`, with x padded. `params`, `x` and `state` have
    gradients; `lengths`, `mask`, `reset` and `seed` may be traced; the others are static.

    `seed` is a PRNG key or an integer. The dropouts need one. Without one, `zoneout` acts by its
    expectation, which has no gradient.
    """
    if not isinstance(params, Params):
        raise TypeError(
            f"params must be cuprnn.jax.Params; got {type(params).__name__}. Use Params.from_weights"
        )
    parts = state if isinstance(state, tuple | list) else (state,)
    x, parts = jnp.asarray(x), tuple(map(_as_jax, parts))
    mask, reset = _as_jax(mask), _as_jax(reset)
    options = Options(
        None, None, None, batch_first, output, zoneout, None, tf32, backend, dropout, recurrent_dropout
    )
    _check(params, x, parts, options._replace(lengths=lengths, mask=mask, reset=reset))
    if params.spec.num_layers == 1:
        options = options._replace(dropout=0.0)  # the check has warned
    if seed is None and (dropout or recurrent_dropout):
        raise ValueError("dropout needs a seed: pass seed=key in training, and a rate of 0 otherwise")
    draws_masks = seed is not None and (options.dropout or recurrent_dropout or zoneout)
    lengths = None if lengths is None else jnp.asarray(lengths, jnp.int32)
    steering = _Steering(lengths, mask, reset, _seed_words(seed) if draws_masks else None)
    results: tuple[jax.Array, State] = _compiled(options, params, x, State(*parts), steering)
    return results


def _as_jax(value: Any) -> Any:
    return None if value is None else jnp.asarray(value)


def _check(params: Params, x: Any, state: tuple[Any, ...], options: Options) -> None:
    """The functional API's own checks, on stand-ins, so that they raise while JAX traces."""

    def stand_in(array: Any) -> Any:
        return np.broadcast_to(np.zeros((), array.dtype), array.shape)

    lengths = options.lengths
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(lengths)):
        lengths = jnp.asarray(lengths)
        lengths = stand_in(lengths) if isinstance(lengths, jax.core.Tracer) else np.asarray(lengths)
    x, state, mask, reset = jax.tree.map(stand_in, (x, state, options.mask, options.reset))
    w = Weights(params.spec, np.empty(params.flat.shape, params.flat.dtype))
    Call("train", w, x, state, options._replace(lengths=lengths, mask=mask, reset=reset))


def _seed_words(seed: Any) -> jax.Array:
    if not isinstance(seed, jax.Array):
        if check_integer("seed", seed, 0) >> 64:
            raise ValueError(f"seed must be below 2**64; got {seed}")
        return jnp.asarray(np.array(divmod(int(seed), 1 << 32)[::-1], np.uint32))
    if seed.shape == () and jnp.issubdtype(seed.dtype, jnp.integer):
        high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
        return jnp.stack([seed, high]).astype(jnp.uint32)
    return jax.random.bits(seed, (2,), jnp.uint32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(options: Options, params: Params, x: Any, state: State, steering: _Steering) -> Any:
    spec, dtype = params.spec, params.flat.dtype
    size = x.shape[0 if options.batch_first else 1]
    leading = spec.num_layers * spec.directions, size
    y = jax.ShapeDtypeStruct((*(x.shape[:2] if options.output == "all" else [size]), spec.output_size), dtype)
    h = jax.ShapeDtypeStruct((*leading, spec.state_size), dtype)
    c = jax.ShapeDtypeStruct((*leading, spec.hidden_size), _arrays.accumulator(dtype))
    results = y, State(h, c if spec.cell == "lstm" else None)
    return _callback.call(
        functools.partial(_outputs, spec, options), results, params.flat, x, state, steering
    )


def _run_and_remember(options: Options, *arguments: Any) -> Any:
    return _run(options, *arguments), arguments


def _pull_back(options: Options, arguments: Any, cotangents: Any) -> Any:
    params, x, state, steering = arguments
    if options.zoneout and steering.seed is None:
        raise Unsupported("the expectation of zoneout has no gradient. Pass a seed, or set zoneout to 0")
    inputs = params.flat, x, state
    gradients = functools.partial(_gradients, params.spec, options)
    dflat, dx, dstate = _callback.call(gradients, inputs, *inputs, steering, *cotangents)
    return Params(params.spec, dflat), dx, dstate, None


_run.defvjp(_run_and_remember, _pull_back)
_compiled = jax.jit(_run, static_argnums=0)  # or each call outside jit would compile a new callback


def _keywords(options: Options, steering: _Steering) -> dict[str, Any]:
    low, high = (0, 0) if steering.seed is None else steering.seed.tolist()
    return options._asdict() | steering._asdict() | {"seed": high << 32 | low}


def _outputs(spec: Spec, options: Options, flat: Any, x: Any, state: State, steering: _Steering) -> Any:
    w, keywords = Weights(spec, flat), _keywords(options, steering)
    if steering.seed is not None:
        return functional.forward(w, x, state, **keywords)[:2]
    del keywords["dropout"], keywords["recurrent_dropout"]
    return functional.infer(w, x, state, **keywords)


def _gradients(
    spec: Spec, options: Options, flat: Any, x: Any, state: State, steering: _Steering, dy: Any, dfinal: State
) -> Any:
    # XLA may repeat, reorder or drop a pure call, so no tape can wait for it: forward runs again.
    _, _, tape = functional.forward(Weights(spec, flat), x, state, **_keywords(options, steering))
    dw, dx, dstate = functional.backward(tape, dy, dfinal)
    return dw.flat, dx, [part for part, given in zip(dstate, state, strict=True) if given is not None]
