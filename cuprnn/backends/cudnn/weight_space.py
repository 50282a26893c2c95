"""Where cuDNN wants each parameter, and the way there and back from `Weights.flat`."""

import math
from collections.abc import Iterator
from ctypes import c_void_p
from typing import NamedTuple

from cuprnn import _arrays
from cuprnn._arrays import Array, DType
from cuprnn._layout import key, layout_of
from cuprnn.backends.cudnn import library
from cuprnn.backends.cudnn.descriptors import Algorithm, Net, TensorDescriptor
from cuprnn.backends.cudnn.plan import ALIGNMENT, aligned, rnn_descriptor
from cuprnn.spec import Spec


class Block(NamedTuple):
    """One gate's matrix or bias in cuDNN's weight space. Offsets and sizes count elements."""

    member: int  # the index of its layer and direction within the net
    kind: str
    gate: int
    offset: int
    size: int


class Run(NamedTuple):
    """Elements that are neighbours on both sides."""

    ours: int
    theirs: int
    size: int


def blocks_of(net: Net) -> tuple[list[Block], int]:
    """Ask cuDNN for its layout, and for the size of the whole."""
    cuda, itemsize, handle = _arrays.cupy().cuda, net.dtype.itemsize, library.handle()
    rnn, nbytes = rnn_descriptor(net, Algorithm.STANDARD, cuda.runtime.getDevice())
    base = cuda.alloc(ALIGNMENT)  # cuDNN only adds offsets to it
    layers = [(side, gate) for side in ("ih", "hh") for gate in range(net.gates)]
    layers += [("hr", 0)] * (net.state_size != net.hidden_size)
    matrix, bias, blocks = TensorDescriptor(net.dtype), TensorDescriptor(net.dtype), []
    for index in range(net.layers * net.directions):
        for number, (side, gate) in enumerate(layers):
            matrix_at, bias_at = c_void_p(), c_void_p()
            library.load().cudnnGetRNNWeightParams(
                handle, rnn, index, nbytes, base.ptr, number, matrix, matrix_at, bias, bias_at
            )
            for kind, descriptor, at in (("weight", matrix, matrix_at), ("bias", bias, bias_at)):
                if at.value and (kind, side) != ("bias", "hr"):
                    offset, size = (at.value - base.ptr) // itemsize, math.prod(descriptor.shape())
                    blocks.append(Block(index, f"{kind}_{side}", gate, offset, size))
    return blocks, nbytes // itemsize


class WeightSpace:
    """The map between the flat vector of `spec` and a net made of some of its layers and directions.

    Args:
        members: The layer and direction, in `spec`, of each of the net's.

    Attributes:
        shared: The layouts agree, so cuDNN can work in the flat vector itself.
    """

    def __init__(self, spec: Spec, members: list[tuple[int, int]], blocks: list[Block], size: int) -> None:
        self.size, self._hidden_size = size, spec.hidden_size
        self.runs: list[Run] = []
        self._identities: list[Block] = []  # they stand in for the input matrix that `skip_input` lacks
        slots = layout_of(spec).slots
        for block in sorted(blocks, key=lambda block: block.offset):
            name = key(block.kind, *members[block.member])
            if name in slots:
                gates = 1 if block.kind == "weight_hr" else spec.num_gates
                if block.size * gates != math.prod(slots[name].shape):
                    raise library.CudnnError(f"cuDNN holds {name} in {block.size * gates} values")
                self._add(Run(slots[name].offset + block.gate * block.size, block.offset, block.size))
            elif block.kind == "weight_ih":
                self._identities.append(block)
        self.shared = self.runs == [Run(0, 0, size)]

    def weights(self, flat: Array, dtype: DType) -> Array:
        """`flat` as cuDNN takes it. A bias that it lacks is zero."""
        if self.shared:
            return aligned(flat.astype(dtype, copy=False))
        space = _arrays.namespace(flat).zeros(self.size, dtype)
        for ours, theirs in self.pairs(flat, space):
            theirs[...] = ours
        for block in self._identities:
            space[block.offset : block.offset + block.size : self._hidden_size + 1] = 1
        return space

    def pairs(self, flat: Array, space: Array) -> Iterator[tuple[Array, Array]]:
        """Views of the same parameters in a flat vector and in cuDNN's weight space."""
        for ours, theirs, size in self.runs:
            yield flat[ours : ours + size], space[theirs : theirs + size]

    def _add(self, run: Run) -> None:
        last = self.runs[-1] if self.runs else None
        if last and (last.ours + last.size, last.theirs + last.size) == (run.ours, run.theirs):
            self.runs[-1] = last._replace(size=last.size + run.size)
        else:
            self.runs.append(run)
