"""What a pass is lowered to. A launch is plain data, in which an address or a size may be `Affine`."""

import ctypes
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from cuprnn.backends.affine import Affine, Number, variable
from cuprnn.backends.fused.runtime.compiler import Source

STREAM = variable("stream")
_NESTED = dict, tuple, list
SCALE_32, SCALE_64 = variable("scale_32"), variable("scale_64")  # the bits of a float and a double


class Kernel(NamedTuple):
    """A kernel whose one parameter is a struct.

    Attributes:
        cooperative: Its blocks wait for each other, so they start all together or the launch fails.
        starts_early: It may start before the last kernel has ended, since it waits for that itself.
    """

    source: Source
    name: str
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    cooperative: bool = False
    starts_early: bool = True


class KernelLaunch(NamedTuple):
    """`payload` are fields of the struct, each with the address and size of the host's bytes for it."""

    kernel: Kernel
    blocks: int
    struct: type[ctypes.Structure]
    fields: Mapping[str, object]
    payload: tuple[tuple[str, Number, Number], ...] = ()

    def __str__(self) -> str:
        kernel, blocks = self.kernel, f"{self.blocks} block{'s' * (self.blocks > 1)}"
        clusters = f", in clusters of {kernel.cluster}" * (kernel.cluster > 1)
        return (
            f"{Path(kernel.source.file).name} {kernel.name}: {blocks} of {kernel.threads} threads{clusters}"
        )


class GemmForm(NamedTuple):
    """c (m, n) = or += scale · a (m, k) · b (k, n), for row-major matrices. Pitches count elements."""

    precision: str
    a_transposed: bool
    b_transposed: bool
    pitches: tuple[int, ...]
    wide_result: bool  # c is float32 although the factors are a half type

    @property
    def itemsizes(self) -> tuple[int, int, int]:
        size = {"float16": 2, "bfloat16": 2, "float64": 8}.get(self.precision, 4)
        return size, size, max(size, 4 * self.wide_result)


class GemmLaunch(NamedTuple):
    """One batch of GEMMs in cuBLAS.

    Attributes:
        shape: m, n and k.
        bucket: The most that they will be. The kernel is chosen for this, and serves the smaller shapes.
        starts, strides: Of a, b and c: the first matrix's address, and the bytes from each to the next.
        alignment: The power of two up to 16 that divides those.
        is_scaled: By the call's scale.
    """

    form: GemmForm
    shape: tuple[Number, ...]
    bucket: tuple[int, ...]
    matrices: int
    starts: tuple[Number, ...]
    strides: tuple[Number, ...]
    alignment: int
    is_scaled: bool
    accumulate: bool
    workspace: Number
    workspace_bytes: int

    def __str__(self) -> str:
        m, n, k = (size if isinstance(size, int) else "N" for size in self.shape)
        return f"cuBLAS: {f'{self.matrices} × ' * (self.matrices > 1)}({m}, {k}) by ({k}, {n})"


class Clear(NamedTuple):
    address: Number
    nbytes: Number

    def __str__(self) -> str:
        return "memset"


Launch = KernelLaunch | GemmLaunch | Clear


def variables_in(value: object) -> Iterator[Hashable]:
    """Of a launch. Since a buffer's address is one, this tells which buffers it uses."""
    parts = [value]
    for part in parts:  # it grows meanwhile
        if type(part) is Affine:
            yield from part.terms
        elif isinstance(part, _NESTED) and type(part) is not Kernel:
            parts += filter(None, part.values() if isinstance(part, dict) else part)
