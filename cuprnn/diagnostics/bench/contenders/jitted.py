"""Contenders under `jax.jit`: `cuprnn.jax`, and the `lax.scan` that people write without it."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._compiler import graph, step
from cuprnn._compiler.evaluate import Evaluator
from cuprnn._compiler.loop import loop_of
from cuprnn._compiler.options import Switches
from cuprnn._errors import Unsupported
from cuprnn._steps import step_of
from cuprnn.diagnostics.bench.harness import Runner
from cuprnn.diagnostics.bench.workload import Results, Workload

if TYPE_CHECKING:
    import jax

Traced: TypeAlias = "jax.Array"
UNROLL = 4


def jax_for(device: str) -> tuple[ModuleType, object]:
    """`jax`, and its name for the device."""
    try:
        import jax
    except ImportError as error:
        raise Unsupported("JAX is not installed") from error
    platform, _, number = device.partition(":")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # CuPy and PyTorch share the GPU with it
    try:
        return jax, jax.devices(platform)[int(number or 0)]
    except RuntimeError as error:
        raise Unsupported("this JAX cannot use the GPU") from error


def precision_of(workload: Workload) -> AbstractContextManager[None]:
    """JAX's default on a GPU is TF32."""
    jax, _ = jax_for(workload.device)
    return jax.default_matmul_precision("highest" if workload.precision == "float32" else "default")


def applied(workload: Workload) -> Runner:
    """`cuprnn.jax.apply`."""
    jax_for(workload.device)
    import cuprnn.jax

    def layer(flat: Traced, x: Traced) -> Traced:
        return cuprnn.jax.apply(cuprnn.jax.Params(workload.w.spec, flat), x, tf32=workload.tf32)[0]

    return _runner(layer, workload, workload.w.flat)


def stepped(workload: Workload) -> Runner:
    """`cuprnn.jax.step` in a `scan`, for a GRU."""
    jax, _ = jax_for(workload.device)
    import cuprnn.jax

    def layer(flat: Traced, x: Traced) -> Traced:
        params, wide = cuprnn.jax.Params(workload.w.spec, flat), _arrays.accumulator(x.dtype)
        start = cuprnn.State(jax.numpy.zeros((1, x.shape[1], workload.shape.hidden), wide), None)
        return jax.lax.scan(lambda state, x_t: cuprnn.jax.step(params, x_t, state)[::-1], start, x)[1]

    return _runner(layer, workload, workload.w.flat)


def plain_gru(workload: Workload) -> Runner:
    """The same steps in `jax.numpy`. As in acting, x is not known beforehand, so its GEMM is in the loop."""
    jax, _ = jax_for(workload.device)
    jnp = jax.numpy

    def layer(arrays: list[Traced], x: Traced) -> Traced:
        w = dict(zip(workload.w, arrays, strict=True))

        def gru(h: Traced, x_t: Traced) -> tuple[Traced, Traced]:
            x_r, x_z, x_n = jnp.split(x_t @ w["weight_ih_l0"].T + w["bias_ih_l0"], 3, axis=1)
            h_r, h_z, h_n = jnp.split(h @ w["weight_hh_l0"].T + w["bias_hh_l0"], 3, axis=1)
            r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
            h = z * h + (1 - z) * jnp.tanh(x_n + r * h_n)
            return h, h

        return jax.lax.scan(gru, jnp.zeros((x.shape[1], workload.shape.hidden), x.dtype), x)[1]

    return _runner(layer, workload, list(workload.w.values()))


def scanned(workload: Workload) -> Runner:
    """A cell's own equations in `lax.scan`, with the input GEMMs outside and any noise drawn beforehand."""
    jax, _ = jax_for(workload.device)
    if workload.shape.layers > 1:
        raise Unsupported("the scan is written for one layer")
    jnp, loop = jax.numpy, loop_of(step_of(workload.w.spec, 0), Switches())
    special = {"stop_gradient": jax.lax.stop_gradient, "sigmoid": jax.nn.sigmoid}
    hoisted = loop.feeds | loop.vectors | loop.matrices
    outside = Evaluator(hoisted.values(), jnp, workload.w.dtype, special=special)
    inside = Evaluator([loop.shown[0], *loop.new_states], jnp, workload.w.dtype, special=special)
    leaves = [step.parameter(name.removesuffix("_l0"), view.shape) for name, view in workload.w.items()]
    draws = [leaf for leaf in inside.leaves if leaf.op in graph.DRAWS]

    def layer(arrays: list[Traced], x: Traced, *noises: Traced) -> Traced:
        steps, batch, width = x.shape
        given = {leaf: array.reshape(leaf.shape) for leaf, array in zip(leaves, arrays, strict=True)}
        values = outside(given | {step.x(width): x.reshape(-1, width)}, steps * batch)
        known = dict(zip(hoisted, values, strict=True))

        def one_step(states: list[Traced], rows: list[Traced]) -> tuple[list[Traced], Traced]:
            changing = zip([*loop.states, *loop.feeds, *draws], [*states, *rows], strict=True)
            y, *new = (value.astype(x.dtype) for value in inside(known | dict(changing), batch))
            return new, y

        start = [jnp.zeros((batch, state.width), x.dtype) for state in loop.states]
        feeds = [known[leaf].reshape(steps, batch, -1) for leaf in loop.feeds]
        return jax.lax.scan(one_step, start, [*feeds, *noises], unroll=UNROLL)[1]

    return _runner(layer, workload, list(workload.w.values()), *(_noise(workload, leaf) for leaf in draws))


def _runner(layer: Callable[..., Traced], workload: Workload, weights: object, *others: Array) -> Runner:
    """`layer(weights, x, *others)` gives y. `weights` is the flat vector, or its parts in order."""
    jax, device = jax_for(workload.device)

    def train(weights: object, x: Traced, dy: Traced, *others: Traced) -> tuple[object, ...]:
        y, pullback = jax.vjp(lambda weights, x: layer(weights, x, *others), weights, x)
        return y, *pullback(dy)

    rows = [workload.x, workload.dy] if workload.train else [workload.x]
    on_host = jax.tree.map(_arrays.to_host, [weights, *rows, *others])
    arguments = jax.device_put(on_host, device)

    @jax.jit  # not compiled ahead of time: JAX would then call a program with a callback through Python
    def compiled(*given: Traced) -> tuple[object, ...]:
        with precision_of(workload):
            return train(*given) if workload.train else (layer(*given),)

    def results(returned: tuple[object, ...]) -> Results:
        flat = (
            np.concatenate([np.ravel(leaf) for leaf in jax.device_get(jax.tree.leaves(part))])
            for part in returned
        )
        return dict(zip(("y", "dw", "dx"), flat, strict=False))

    return workload.runner(lambda: jax.block_until_ready(compiled(*arguments)), results, None)


def _noise(workload: Workload, leaf: graph.Node) -> Array:
    """(T, B, width): the numbers that the back ends draw."""
    purpose, first_column = leaf.attribute
    return ((workload.noise(0, purpose, leaf.width, first_column) >> 9).astype(np.float32) + 0.5) * 2.0**-23
