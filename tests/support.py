"""What the tests share: the error measure, its bounds, random problems and ways to run them.

case = random_case("gru", precision="bfloat16", num_layers=2, lengths=[3, 7, 0, 1, 5])
check(case, FUSED)  # every output and gradient against the float64 reference
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest

import cuprnn
from cuprnn._compiler import graph
from cuprnn._core.call import Options
from cuprnn._core.record import Record
from cuprnn._core.state import as_state
from cuprnn._steps import given_of, state_shapes, step_of
from cuprnn.weights import fixed_values

CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
TOLERANCES = {"float64": 1e-9, "float32": 1e-5, "tf32": 3e-3, "float16": 3e-3, "bfloat16": 2e-2}
# Rounding carries a unit across a kink, where its slope jumps. A share ε of the units crosses, so the
# gradients' error grows as √ε and not as ε.
KINKED_GRADIENT_TOLERANCES = {
    "float64": 1e-9,
    "float32": 3e-3,
    "tf32": 6e-2,
    "float16": 6e-2,
    "bfloat16": 1.5e-1,
}
# In float32 about one value in ten million crosses. A case with far fewer keeps the bound of a smooth cell.
FEW_VALUES = 200_000

_KINKS = ("maximum", "minimum", "abs", "max", "where")
_SPEC_FIELDS = {field.name for field in fields(cuprnn.Spec)}


class Target(NamedTuple):
    """A back end on a device."""

    backend: str
    device: str

    @property
    def precision(self):
        """The one that tests of behaviour use here."""
        return "float64" if self.device == "cpu" else "float32"

    def put(self, value):
        """Weights, arrays or tuples of them on this device."""
        if isinstance(value, cuprnn.Weights):
            return value.to(self.device)
        if self.device == "cpu":
            return value
        import cupy

        return map_arrays(cupy.asarray, value)


CPU, COMPILED_CPU = Target("reference", "cpu"), Target("cpu", "cpu")
GPU_REFERENCE, CUDNN, FUSED = (Target(name, "cuda") for name in ("reference", "cudnn", "fused"))


def on(*targets):
    """Parametrise a test's `target`, with the GPU marker where it is needed."""
    return pytest.mark.parametrize(
        "target",
        [
            pytest.param(target, id="cpu" if target == CPU else "cpu-compiled")
            if target.device == "cpu"
            else pytest.param(target, id=f"gpu-{target.backend}", marks=pytest.mark.gpu)
            for target in targets
        ],
    )


everywhere = on(CPU, COMPILED_CPU, GPU_REFERENCE, CUDNN, FUSED)
on_gpu = on(GPU_REFERENCE, CUDNN, FUSED)
on_both_devices = on(CPU, GPU_REFERENCE)
beyond_cudnn = on(CPU, COMPILED_CPU, GPU_REFERENCE, FUSED)


def dtype_of(precision):
    return np.dtype({"tf32": "float32", "bfloat16": ml_dtypes.bfloat16}.get(precision, precision))


def map_arrays(function, value):
    """`function` of an array, of a packed sequence's data, or of each array in a state, list or dict."""
    if isinstance(value, dict):
        return {name: map_arrays(function, each) for name, each in value.items()}
    if isinstance(value, list):
        return [map_arrays(function, each) for each in value]
    if isinstance(value, cuprnn.PackedSequence):
        return value._replace(data=function(value.data))
    if isinstance(value, tuple):
        parts = [map_arrays(function, part) for part in value]
        return (
            value._make(parts)
            if hasattr(value, "_make")
            else cuprnn.State(*parts)
            if len(parts) < 3
            else (*parts,)
        )
    return value if value is None or type(value) is float else function(value)


def host(array):
    """A float64 NumPy copy of an array from any device."""
    return np.asarray(array.get() if hasattr(array, "get") else array).astype(np.float64)


def relative_error(actual, expected):
    """‖actual − expected‖ / ‖expected‖. Infinite if either is not finite, or if only `expected` is zero."""
    actual, expected = host(actual), host(expected)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return np.inf
    distance, size = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    return distance / size if size else np.inf if distance else 0.0


def assert_close(actual, expected, precision, name="result"):
    error = relative_error(actual, expected)
    assert error <= TOLERANCES[precision], f"{name}: error {error:.3g}, allowed {TOLERANCES[precision]}"


def assert_same_bits(actual, expected):
    """For two arrays, or two results of `run`."""
    if not isinstance(expected, dict):
        actual, expected = {"result": actual}, {"result": expected}
    assert actual.keys() == expected.keys()
    differing = [name for name in expected if relative_error(actual[name], expected[name]) != 0]
    assert not differing, f"not the same: {differing}"


@dataclass
class Case:
    """The arguments of one forward and one backward, on the host. For several outputs dy is a list."""

    precision: str
    w: cuprnn.Weights
    x: Any
    state: Any
    dy: Any
    dstate: Any
    options: dict[str, Any]

    def but(self, **changes):
        """A case with other fields or options."""
        own = {field.name: changes.pop(field.name) for field in fields(self) if field.name in changes}
        return replace(self, **{"options": self.options | changes} | own)

    def mapped(self, function):
        """A case with `function` of x, dy, each part of both states, and each given value."""
        arrays = {name: getattr(self, name) for name in ("x", "state", "dy", "dstate")}
        arrays |= {"given": self.options["given"]} if "given" in self.options else {}
        return self.but(**map_arrays(function, arrays))

    def packed(self):
        """The same case with x and dy packed by its lengths."""
        options = dict(self.options)
        lengths = options.pop("lengths")

        def pack(array, has_members=self.w.spec.ensemble):
            if not has_members:
                return cuprnn.pack_padded_sequence(array, lengths)
            members = [pack(member, False) for member in array]
            return members[0]._replace(data=np.stack([member.data for member in members]))

        dy = self.dy if options.get("output") == "last" else map_arrays(pack, self.dy)
        return self.but(x=pack(self.x, self.x.ndim == 4), dy=dy, options=options)

    def to(self, target):
        """The same case on the target's device, with its back end among the options."""
        flags = {name: target.put(self.options[name]) for name in ("mask", "reset") if name in self.options}
        return self.mapped(target.put).but(w=target.put(self.w), backend=target.backend, **flags)


def random_case(cell="lstm", *, precision="float64", steps=7, size=5, data_seed=0, shared=True, **settings):
    """Random weights, inputs, states and gradients. `settings` are fields of `Spec` and options.

    `mask=True` and `reset=True` draw those too. Unless they are `shared`, each member of an ensemble gets its
    own x, mask and resets. A cell's given values are drawn with `named_size` for each size that it leaves
    open, and those that `without_batch` names have no axis B.
    """
    rng, dtype = np.random.default_rng(data_seed), dtype_of(precision)
    sizes = {"input_size": 11, "hidden_size": 24}
    spec = sizes | {name: settings.pop(name) for name in list(settings) if name in _SPEC_FIELDS}
    w = cuprnn.init(cell, dtype=dtype, seed=data_seed, **spec)
    for name in filter(fixed_values(w.spec).__contains__, w):  # ones and zeros would hide a mix-up
        w[name] = host(w[name]) + rng.uniform(-0.4, 0.4, w[name].shape)
    members = (w.spec.ensemble,) * (w.spec.ensemble > 0)
    own = () if shared else members

    def draw(*shape, dtype=dtype):
        return np.asarray(rng.standard_normal(shape), dtype)

    def draw_state():
        leading, shapes = (*members, w.spec.num_layers * w.spec.directions, size), state_shapes(w.spec)
        wide = "float32" if dtype.itemsize == 2 else dtype
        others = [draw(*leading, *shape, dtype=wide) for shape in shapes[1:] or [[w.spec.hidden_size]]]
        return as_state(w.spec, [draw(*leading, *shapes[0]), *others][: len(shapes)])

    axes = (size, steps) if settings.get("batch_first") else (steps, size)
    x, state, dstate = draw(*own, *axes, w.spec.input_size), draw_state(), draw_state()
    dy = draw(*members, *((size,) if settings.get("output") == "last" else axes), w.spec.output_size)
    for name, share in (("mask", 0.7), ("reset", 0.3)):
        if settings.get(name) is True:
            settings[name] = rng.random((*own, *axes)) < share
    named_size, without_batch = settings.pop("named_size", 4), settings.pop("without_batch", ())
    for name, shape in given_of(w.spec).items():
        sizes = [size] * (name not in without_batch) + [named_size if type(n) is str else n for n in shape]
        settings.setdefault("given", {}).setdefault(name, draw(*sizes))
    case = Case(precision, w, x, state, dy, dstate, {"seed": 1, "tf32": precision == "tf32"} | settings)
    if isinstance(settings.get("output"), tuple):
        outputs = Record("train", w, x, state, Options(**case.options)).call.operator.outputs
        case.dy = [draw(*members, *axes, *each.shape) for each in outputs]
    return case


def task_of(case, mode="train"):
    """What a back end is told of the case."""
    return Record(mode, case.w, case.x, case.state, Options(**case.options)).call.forward[0].task


def forward(case):
    """`cuprnn.forward` of a case from `Case.to`, checked to have run on its back end."""
    y, state, tape = cuprnn.forward(case.w, case.x, case.state, **case.options)
    assert tape.backend == case.options["backend"]
    return y, state, tape


def infer(case):
    """`cuprnn.infer` of a case from `Case.to`. A named back end runs or raises."""
    assert case.options["backend"] != "auto"
    options = {name: value for name, value in case.options.items() if not name.endswith("dropout")}
    return cuprnn.infer(case.w, case.x, case.state, **options)


def named(y=None, state=None, dw=None, dx=None, dstate=None, dgiven=None):
    """Results as float64 host arrays: y, h, c, dx, dh, dc, and `dw.` with each parameter's name.

    An own cell's states are `state.` and `dstate.` with their names, since those may be y or dx. Several
    outputs are `y.0`, `y.1` and so on, and a given value's gradient is `dgiven.` with its name.
    """
    found = {f"y.{index}": each for index, each in enumerate(y)} if type(y) in (tuple, list) else {"y": y}
    found["dx"] = dx
    for prefix, gradients in (("dw", dw), ("dgiven", dgiven)):
        found |= {f"{prefix}.{name}": value for name, value in (gradients or {}).items()}
    for prefix, parts in (("", state or ()), ("d", dstate or ())):
        is_own = hasattr(parts, "_fields") and not isinstance(parts, cuprnn.State)
        names = [f"state.{name}" for name in parts._fields] if is_own else "hc"[: len(parts)]
        found |= {prefix + name: part for name, part in zip(names, parts, strict=True)}
    return {
        name: host(value.data if isinstance(value, cuprnn.PackedSequence) else value)
        for name, value in found.items()
        if value is not None
    }


def train(case, **backward_options):
    """y, the state, dw, dx, dstate and any dgiven of a case from `Case.to`, without waiting for the GPU."""
    y, state, tape = forward(case)
    return y, state, *cuprnn.backward(tape, case.dy, case.dstate, **backward_options)


def run(case, target, **backward_options):
    """The `named` results of forward and backward on `target`."""
    return named(*train(case.to(target), **backward_options))


def widened(case):
    """The same values in float64, for the reference on the CPU."""
    return case.mapped(host).but(w=case.w.to(dtype="float64"), precision="float64", tf32=False)


def has_kinks(spec):
    """Whether the cell's slope jumps somewhere."""
    if not isinstance(spec.cell, str):
        return any(node.op in _KINKS for node in graph.walk(step_of(spec, 0).new_states))
    names = spec.cell, spec.activation or "", spec.gate_activation or ""
    return spec.cell_clip is not None or any("relu" in name or "hard" in name for name in names)


def gradient_tolerance(case):
    spec, x = case.w.spec, case.x.data if isinstance(case.x, cuprnn.PackedSequence) else case.x
    values = math.prod(x.shape[:-1]) * spec.hidden_size * spec.num_layers * spec.directions
    may_cross = has_kinks(spec) and (case.precision != "float32" or values > FEW_VALUES)
    return (KINKED_GRADIENT_TOLERANCES if may_cross else TOLERANCES)[case.precision]


def assert_results_close(actual, expected, case):
    """Compare two sets of `named` results within the bounds for the case."""
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    bounds = {
        name: gradient_tolerance(case) if name[0] == "d" else TOLERANCES[case.precision] for name in expected
    }
    failed = [
        f"{name} {error:.3g} > {bounds[name]}" for name, error in errors.items() if error > bounds[name]
    ]
    assert not failed, f"{case.w.spec} in {case.precision}: {'; '.join(failed)}"


def check(case, target, **backward_options):
    """Training and inference on `target` against the float64 reference. Returns the training results.

    That reference itself is held against `tests.oracle`.
    """
    if (target, case.precision) == (CPU, "float64"):
        from tests import oracle

        return oracle.verify(case, target, **backward_options)
    exact, results = widened(case), run(case, target, **backward_options)
    assert_results_close(results, run(exact, CPU, **backward_options), case)
    assert_results_close(named(*infer(case.to(target))), named(*infer(exact.to(CPU))), case)
    return results
