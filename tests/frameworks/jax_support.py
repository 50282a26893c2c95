"""What the tests of `cuprnn.jax` share."""

from typing import NamedTuple

import pytest

from cuprnn._core.prepared import PreparedCall
from tests import support
from tests.frameworks.tensor_cases import without_dstate

jax = pytest.importorskip("jax")
jnp = jax.numpy
ours = pytest.importorskip("cuprnn.jax")
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
jax.config.update("jax_num_cpu_devices", 2)  # while pytest collects, so before JAX starts

pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference back end")
on_devices = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def device(request):
    """JAX's default device: the CPU unless a test names another."""
    name = getattr(request, "param", "cpu")
    with jax.default_device(jax.devices(name)[0]):
        yield name


class Pass(NamedTuple):
    """`name` is a forward's mode, or the gradients that a backward writes."""

    name: str
    size: int
    ensemble: int
    backend: str | None = None


@pytest.fixture
def passes(monkeypatch):
    """What the prepared calls are asked to run."""
    seen, forward, backward = [], PreparedCall.forward, PreparedCall.backward

    def on_forward(self, memory, batch, *others):
        saved = forward(self, memory, batch, *others)
        seen.append(Pass(self.task.mode, batch.size, self.task.spec.ensemble, saved.backend))
        return saved

    def on_backward(self, memory, batch, *others):
        names = {"dw": "dw", "dx": "dx", "dinitial[0]": "dstates"}
        wanted = [names[name] for name in names if name in self.signature.buffers]
        seen.append(Pass(" ".join(wanted), batch.size, self.task.spec.ensemble))
        return backward(self, memory, batch, *others)

    monkeypatch.setattr(PreparedCall, "forward", on_forward)
    monkeypatch.setattr(PreparedCall, "backward", on_backward)
    return seen


def in_types_of(results, cotangents):
    """In a half type, h may come back in float32."""
    return jax.tree.map(lambda result, cotangent: cotangent.astype(result.dtype), results, cotangents)


def run_case(case, device, backend="auto"):
    """`support.run` of a case, under `jit` with everything traced that may be."""
    static = dict(case.options)
    given, dy = static.pop("given", None), tuple(case.dy) if isinstance(case.dy, list) else case.dy
    traced = {name: static.pop(name) for name in ("lengths", "mask", "reset", "seed") if name in static}

    @jax.jit
    def both_ways(params, x, state, given, cotangents, traced):
        def function(params, x, state, given):
            return ours.apply(params, x, state, given=given, backend=backend, **static, **traced)

        results, pull_back = jax.vjp(function, params, x, state, given)
        return *results, *pull_back(in_types_of(results, cotangents))

    arguments = ours.Params.from_weights(case.w), case.x, case.state, given, (dy, case.dstate), traced
    y, state, dw, dx, dstate, dgiven = both_ways(*jax.device_put(arguments, jax.devices(device)[0]))
    first = jax.tree.leaves(y)[0]
    assert first.devices() == {jax.devices(device)[0]} and first.dtype == dw.flat.dtype == case.w.dtype
    return support.named(y, state, dw.to_weights(), dx, dstate, dgiven)


def check(case, device, backend="auto"):
    expected = support.run(support.widened(case), support.CPU)
    expected = without_dstate(expected) if case.state is None else expected
    support.assert_results_close(run_case(case, device, backend), expected, case)


def small(cell="lstm", **settings):
    case = support.random_case(cell, precision="float32", **settings)
    return case, ours.Params.from_weights(case.w)


def loss(params, x, **options):
    return jnp.square(ours.apply(params, x, **options)[0]).sum()
