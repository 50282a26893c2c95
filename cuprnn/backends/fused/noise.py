"""The fields of the struct `Noise` in hash.cuh, from a call's `Scalars`."""

import struct

from cuprnn._cache import cached
from cuprnn.backends.interface import Memory, Rates, Scalars
from cuprnn.backends.noise import threshold

NOISE = ("seed_address", "seed", "first_step", *(f"rate_{number}" for number in range(6)))
"""The variables that stand for them in a command list."""


def noise_words(scalars: Scalars, memory: Memory) -> tuple[int, ...]:
    """The values of `NOISE`."""
    seed = (0, scalars.seed) if isinstance(scalars.seed, int) else (memory.address(scalars.seed), 0)
    return *seed, scalars.first_step, *_rate_words(scalars.rates)


def rate_fields(rates: Rates) -> tuple[float, ...]:
    """The last six."""
    return *map(threshold, rates), 1 / (1 - rates.dropout), 1 / (1 - rates.recurrent_dropout), rates.zoneout


@cached(64)
def _rate_words(rates: Rates) -> tuple[int, ...]:
    return struct.unpack("6Q", struct.pack("3Q3d", *rate_fields(rates)))
