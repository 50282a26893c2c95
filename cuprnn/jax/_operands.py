"""A pass in the operator's form: `Settings` are static, and `Operands` are traced."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import DType
from cuprnn._core.checkpoint import spacing
from cuprnn._core.given import checked_given
from cuprnn._core.operator import Operator, operator_for
from cuprnn._errors import Unsupported
from cuprnn._steps import given_of, state_sizes
from cuprnn.backends.interface import Mode, Rates
from cuprnn.jax._memory import ALIGNMENT
from cuprnn.spec import Spec

Like: TypeAlias = jax.ShapeDtypeStruct


class Settings(NamedTuple):
    """
    Attributes:
        seeded: Whether masks are drawn. If not, zoneout acts by its expectation.
        output: The states and taps that are asked for by name. `None` wants none, and y is then 0 wide.
        checkpoint: As `Signature` has it.
    """

    spec: Spec
    dtype: DType
    rates: Rates
    seeded: bool
    tf32: bool
    backend: str
    output: tuple[str, ...] | None = ()
    checkpoint: int = 0

    @property
    def has_gradient(self) -> bool:
        return self.seeded or not self.rates.zoneout

    def operator(self, device: str, taped: bool, operands: "Operands") -> Operator:
        mode: Mode = "train" if self.seeded or taped else "infer"
        shapes = {name: each.shape for name, each in zip(given_of(self.spec), operands.given, strict=True)}
        return operator_for(
            self.spec,
            self.dtype,
            device,
            mode,
            *self.rates,
            self.tf32,
            self.backend,
            checkpoint=True if self.checkpoint == spacing.CHOSEN else self.checkpoint or None,
            output=self.output or (),
            given=checked_given(self.spec, shapes, operands.x.shape[-2]),
        )


class Operands(NamedTuple):
    """A call's arrays. Each state may be `None`, as may all from `lengths` on.

    Attributes:
        states: Flat.
        given: In the cell's order, and in the shapes that were passed.
        lengths: (B,) int32.
        seed: Two uint32 words, the low one first. It is given only if something is drawn.
        first_step: An int32 scalar.
    """

    w: Any
    x: Any
    states: tuple[Any, ...]
    given: tuple[Any, ...]
    lengths: Any = None
    mask: Any = None
    reset: Any = None
    seed: Any = None
    first_step: Any = None


class Need(NamedTuple):
    """Which gradients are wanted."""

    weights: bool
    x: bool
    states: bool
    given: tuple[bool, ...]


def results_like(settings: Settings, operands: Operands) -> tuple[tuple[Like, ...], tuple[Like, ...]]:
    """y with the further outputs, and the final states. All are flat.

    h is float32 if it is given so, or if rounding it would lose its updates.
    """
    operator = settings.operator("cpu", False, operands)
    y, (first, *_), outputs, _ = operator.shapes(*operands.x.shape[-3:-1])
    h, dtypes = operands.states[0], operator.state_dtypes
    h_dtype = _arrays.FLOAT32 if operator.needs_exact_h else dtypes[0] if h is None else h.dtype
    shapes = ((*first[:-1], width) for width in state_sizes(settings.spec))
    shown = (*y[:-1], 0) if settings.output is None else y, *outputs
    return tuple(Like(each, settings.dtype) for each in shown), tuple(
        map(Like, shapes, (h_dtype, *dtypes[1:]))
    )


def gradients_like(
    settings: Settings, need: Need, operands: Operands
) -> tuple[Like | None, Like | None, tuple[Like, ...] | None, tuple[Like | None, ...]]:
    """Of the weights, x, every state and each given value, or `None` where they are not wanted."""
    pairs = zip((operands.w, operands.x, *operands.given), (need.weights, need.x, *need.given), strict=True)
    dw, dx, *dgiven = (Like(array.shape, array.dtype) if wanted else None for array, wanted in pairs)
    return dw, dx, results_like(settings, operands)[1] if need.states else None, tuple(dgiven)


def bytes_like(nbytes: int) -> Like:
    """Room for so many bytes, in rows, so that no axis comes near 2**31."""
    return Like((-(-nbytes // ALIGNMENT) or 1, ALIGNMENT // 4), np.uint32)


def tape_like_on(devices: list[str], settings: Settings, operands: Operands) -> Like:
    steps, size = operands.x.shape[-3:-1]
    sizes = steps, size, operands.mask is not None, operands.reset is not None, operands.states
    return bytes_like(
        most(devices, lambda device: settings.operator(device, True, operands).tape_bytes(*sizes))
    )


def most(devices: Iterable[str], nbytes: Callable[[str], int]) -> int:
    """A size that serves all the devices."""
    found = 0
    for device in devices:
        with _arrays.on_device(device):
            found = max(found, nbytes(device))
    return found


def devices_of(platform: str) -> list[str]:
    """The operator's names for JAX's devices of a platform."""
    if platform == "cpu":
        return ["cpu"]
    return [f"cuda:{device.local_hardware_id}" for device in jax.local_devices(backend=platform)]


def likely_devices() -> list[str]:
    """Where a call will probably run. JAX does not say while it traces."""
    chosen = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    if getattr(chosen, "platform", chosen) not in ("gpu", "cuda"):
        return ["cpu"]
    try:
        _arrays.cupy()
    except Unsupported:
        return ["cpu"]
    return devices_of("gpu")
