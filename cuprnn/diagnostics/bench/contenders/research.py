"""A research recurrence's data, and its contenders: cuprnn, `lax.scan`, and a kernel written by hand."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np

import cuprnn
from cuprnn import _arrays
from cuprnn._arrays import Array
from cuprnn._errors import Unsupported
from cuprnn._steps import step_of
from cuprnn.diagnostics.bench import recurrences
from cuprnn.diagnostics.bench.contenders.jitted import Traced, jax_for, precision_of
from cuprnn.diagnostics.bench.contenders.pytorch import Tensor, tensor, torch_for
from cuprnn.diagnostics.bench.harness import Runner
from cuprnn.diagnostics.bench.recurrences import Model
from cuprnn.diagnostics.bench.report import Case
from cuprnn.diagnostics.bench.workload import CHECKED_STEPS, Results, Workload

_JUMPS_TOLERANCE = 2e-2  # at these sizes even float32 moves a spike or a sample, and later ones follow
_TRACING = threading.Lock()


class Research(Workload):
    """Among the results, y is all outputs side by side, and dw ends with the given values' gradients."""

    def __init__(self, case: Case, device: str, model: Model) -> None:
        super().__init__(case, device, CHECKED_STEPS, cell=model.cell)
        self.cell, step, size = model.cell, step_of(self.w.spec, 0), self.shape.batch
        self.outputs = model.outputs or step.states[:1]
        self.state_shapes = dict(zip(step.states, step.state_shapes, strict=True))
        self.given = {
            name: self._normal(size, *(model.length if isinstance(each, str) else each for each in shape))
            for name, shape in step.given
        }
        self.dys = [self._normal(self.shape.steps, size, *self.state_shapes[name]) for name in self.outputs]
        for dy in self.dys:
            dy[CHECKED_STEPS:].fill(0)

    def through_cuprnn(
        self, w: cuprnn.Weights, x: Array, given: Mapping[str, Array], dys: Sequence[Array], **options: Any
    ) -> list[Sequence[Array]]:
        """The outputs; and in training the parts of dw, and dx."""
        is_one = len(self.outputs) == 1
        options |= {"output": "all" if is_one else self.outputs} | ({"given": given} if given else {})
        y, _, *tape = (cuprnn.forward if self.train else cuprnn.infer)(w, x, **options)
        if not self.train:
            return [[y] if is_one else y]
        dw, dx, _, *dgiven = cuprnn.backward(tape[0], dys[0] if is_one else tuple(dys))
        return [[y] if is_one else y, [dw.flat, *(dgiven[0][name] for name in given)], [dx]]

    def results(self, returned: Sequence[Sequence[Array]]) -> Results:
        ys, *gradients = ([self.xp.asarray(each).astype(np.float32) for each in part] for part in returned)
        found = {"y": self.xp.concatenate([y.reshape(*y.shape[:2], -1) for y in ys], axis=-1)}
        if gradients:
            found |= {
                "dw": self.xp.concatenate([each.ravel() for each in gradients[0]]),
                "dx": gradients[1][0],
            }
        return found

    def _in_float64(self, w: cuprnn.Weights, sequences: slice, backend: str) -> Results:
        """On the host, since CuPy would compile a kernel for each of the reference's operations."""

        def wide(array: Array) -> Array:
            return _arrays.to_host(array).astype(np.float64)

        given = {name: wide(each) for name, each in self.given.items()}
        x, *dys = (wide(each[:CHECKED_STEPS]) for each in (self.x, *self.dys))
        return self.results(self.through_cuprnn(w.to("cpu"), x, given, dys, backend=backend))

    def _tolerance(self, name: str) -> float:
        jumps = isinstance(self.cell, recurrences.Spiking | recurrences.WorldModel)
        return max(super()._tolerance(name), _JUMPS_TOLERANCE * jumps)

    def _normal(self, *shape: int) -> Array:
        return self._random.standard_normal(shape).astype(np.float32).astype(self.w.dtype)


def own(workload: Research) -> Runner:
    run = partial(workload.through_cuprnn, workload.w, workload.x, workload.given, workload.dys)
    options: dict[str, Any] = workload.options | {"backend": "auto" if workload.device == "cpu" else "fused"}
    return workload.runner(partial(run, **options), workload.results)


def scanned(unroll: int, rematerialise: bool, workload: Research) -> Runner:
    """The cell's own `step`, on `jax.numpy` and JAX's own softmax, convolution and the like."""
    jax, device = jax_for(workload.device)
    names, dtype = [name.removesuffix("_l0") for name in workload.w], workload.w.dtype

    def layer(weights: list[Traced], given: list[Traced], x: Traced) -> list[Traced]:
        w, keywords = dict(zip(names, weights, strict=True)), dict(zip(workload.given, given, strict=True))

        def one_step(states: list[Traced], x_t: Traced) -> tuple[list[Traced], list[Traced]]:
            new = [
                each.astype(dtype)
                for each in jax.tree.leaves(workload.cell.step(w, x_t, *states, **keywords))
            ]
            return new, [new[list(workload.state_shapes).index(name)] for name in workload.outputs]

        first = [jax.numpy.zeros((x.shape[1], *shape), dtype) for shape in workload.state_shapes.values()]
        body = jax.checkpoint(one_step, prevent_cse=False) if rematerialise else one_step
        return jax.lax.scan(body, first, x, unroll=unroll)[1]

    def call(weights: list[Traced], given: list[Traced], x: Traced, dys: list[Traced]) -> list[list[Traced]]:
        if not workload.train:
            return [layer(weights, given, x)]
        ys, pullback = jax.vjp(layer, weights, given, x)
        dweights, dgiven, dx = pullback(dys)
        return [ys, [*dweights, *dgiven], [dx]]

    arrays = [*workload.w.values()], [*workload.given.values()], workload.x, workload.dys
    arguments = jax.device_put(jax.tree.map(_arrays.to_host, arrays), device)
    with _on_jax(jax), precision_of(workload):
        lowered = jax.jit(call).lower(*arguments)
    compiled = lowered.compile()
    return workload.runner(
        lambda: jax.block_until_ready(compiled(*arguments)),
        lambda returned: workload.results(jax.device_get(returned)),
        None,
    )


@contextlib.contextmanager
def _on_jax(jax: ModuleType) -> Iterator[None]:
    """The names that the cells' modules have imported stand for JAX's functions meanwhile."""

    def conv(a: Traced, kernel: Traced) -> Traced:
        axes = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(a, kernel, (1, 1), "SAME", dimension_numbers=axes)

    names = "sigmoid", "softplus", "softmax", "logsumexp", "one_hot"
    twins = {name: getattr(jax.nn, name) for name in names}
    twins |= {"np": jax.numpy, "stop_gradient": jax.lax.stop_gradient, "conv": conv}
    with _TRACING, contextlib.ExitStack() as patches:
        for module in (recurrences, sys.modules["cuprnn.cells._catalogue"]):
            for name in twins.keys() & vars(module).keys():
                patches.enter_context(mock.patch.object(module, name, twins[name]))
        yield


def recurrent_delta_rule(workload: Research) -> Runner:
    """flash-linear-attention's, which normalises q and k itself. Its x has the batch first, as it likes."""
    if workload.device == "cpu":
        raise Unsupported("its kernels need a GPU")
    torch = torch_for(workload.device)
    try:
        kernel: Callable[..., Any] = importlib.import_module("fla.ops.delta_rule").fused_recurrent_delta_rule
    except ImportError as error:
        raise Unsupported(f"it needs fla-core and Triton ({error})") from error
    bias = tensor(workload.w.flat).requires_grad_(workload.train)
    x, dy = (tensor(each).transpose(0, 1) for each in (workload.x, workload.dys[0]))
    *heads, beta = x.split([dy.shape[-1]] * 3 + [len(bias)], -1)
    *heads, dy = (each.unflatten(-1, (len(bias), -1)).contiguous() for each in (*heads, dy))
    inputs = [each.contiguous().requires_grad_(workload.train) for each in (*heads, beta)]

    def run() -> list[Tensor]:
        y, _ = kernel(*inputs[:3], torch.sigmoid(inputs[3] + bias), scale=1.0, use_qk_l2norm_in_kernel=True)
        return [y, *torch.autograd.grad(y, [bias, *inputs], dy)] if workload.train else [y]

    def results(returned: list[Tensor]) -> Results:
        y, *gradients = (each.detach().float().cpu() for each in returned)
        parts = [y.transpose(0, 1)]
        if gradients:
            parts += gradients[0], torch.cat([each.flatten(2) for each in gradients[1:]], -1).transpose(0, 1)
        return workload.results([[each.contiguous().numpy()] for each in parts])

    return workload.runner(run, results)
