"""A pass in the operator's form: `Settings` are static, and `Operands` are traced."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from cuprnn import _arrays
from cuprnn._arrays import DType
from cuprnn._core.operator import Operator, operator_for
from cuprnn._errors import Unsupported
from cuprnn.backends.interface import Mode, Rates
from cuprnn.jax._memory import ALIGNMENT
from cuprnn.spec import Spec

Like: TypeAlias = jax.ShapeDtypeStruct


class Settings(NamedTuple):
    """
    Attributes:
        seeded: Whether masks are drawn. If not, zoneout acts by its expectation.
    """

    spec: Spec
    dtype: DType
    rates: Rates
    seeded: bool
    tf32: bool
    backend: str

    @property
    def has_gradient(self) -> bool:
        return self.seeded or not self.rates.zoneout

    def operator(self, device: str, taped: bool) -> Operator:
        mode: Mode = "train" if self.seeded or taped else "infer"
        return operator_for(self.spec, self.dtype, device, mode, *self.rates, self.tf32, self.backend)


class Operands(NamedTuple):
    """A call's arrays. All but the first two may be `None`, as may each state.

    Attributes:
        lengths: (B,) int32.
        seed: Two uint32 words, the low one first. It is given only if something is drawn.
        first_step: An int32 scalar.
    """

    w: Any
    x: Any
    states: tuple[Any, ...]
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


def results_like(settings: Settings, operands: Operands) -> tuple[Like, tuple[Like, ...]]:
    """y and the final states. h is float32 if it is given so, or if rounding it would lose its updates."""
    operator = settings.operator("cpu", False)
    shapes = operator.shapes(*operands.x.shape[-3:-1])
    h, dtypes = operands.states[0], operator.state_dtypes
    h_dtype = _arrays.FLOAT32 if operator.needs_exact_h else dtypes[0] if h is None else h.dtype
    states = tuple(map(Like, shapes.states, (h_dtype, *dtypes[1:])))
    return Like(shapes.y, settings.dtype), states


def gradients_like(
    settings: Settings, need: Need, operands: Operands
) -> tuple[Like | None, Like | None, tuple[Like, ...] | None]:
    """Of the weights, x and every state, or `None` where they are not wanted."""
    dw, dx = (Like(array.shape, array.dtype) for array in operands[:2])
    dstates = results_like(settings, operands)[1]
    return dw if need.weights else None, dx if need.x else None, dstates if need.states else None


def bytes_like(nbytes: int) -> Like:
    """Room for so many bytes, in rows, so that no axis comes near 2**31."""
    return Like((-(-nbytes // ALIGNMENT) or 1, ALIGNMENT // 4), np.uint32)


def tape_like_on(devices: list[str], settings: Settings, operands: Operands) -> Like:
    steps, size = operands.x.shape[-3:-1]
    sizes = steps, size, operands.mask is not None, operands.reset is not None, operands.states
    return bytes_like(most(devices, lambda device: settings.operator(device, True).tape_bytes(*sizes)))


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
