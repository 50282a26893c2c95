"""`Part`: the layers and directions of a stack that cuDNN runs as one net."""

import functools

from cuprnn._arrays import FLOAT32, DType
from cuprnn._cache import cached
from cuprnn.backends.batch import Batch, Bucket
from cuprnn.backends.cudnn.descriptors import Net
from cuprnn.backends.cudnn.weight_space import WeightSpace, blocks_of
from cuprnn.backends.interface import Task
from cuprnn.spec import Spec


class Part:
    """All of a stack, one layer of it, or one direction of a layer. `None` means all.

    Attributes:
        levels: Its share of a state's axis L·D.
        is_flipped: It runs back to front, which a lone direction of cuDNN's cannot.
    """

    def __init__(
        self, spec: Spec, dtype: DType, tf32: bool, layer: int | None, direction: int | None
    ) -> None:
        layers = range(spec.num_layers) if layer is None else [layer]
        directions = range(spec.directions) if direction is None else [direction]
        sizes = spec.layer_input_size(layers[0]), spec.hidden_size, spec.state_size
        self.net = Net(
            str(spec.cell), *sizes, len(layers), len(directions), dtype, tf32 and dtype == "float32"
        )
        self._spec, self._members = spec, [(each, way) for each in layers for way in directions]
        first = layers[0] * spec.directions + directions[0]
        self.levels = slice(first, first + len(self._members))
        self.is_flipped = spec.reverse or direction == 1

    @functools.cached_property
    def space(self) -> WeightSpace:
        return WeightSpace(self._spec, self._members, *blocks_of(self.net))


part_of = cached()(Part)


def arithmetic(task: Task) -> tuple[DType, bool]:
    """The type that cuDNN computes in, and whether with TF32.

    In a half type it rounds the states at every step, which stops slow units, and dw too.
    """
    return (task.dtype, task.tf32) if task.dtype.itemsize > 2 or task.rounds_steps else (FLOAT32, True)


def parts_of(task: Task, sizes: Batch | Bucket, layer: int | None) -> list[Part]:
    """A layer, or all of them, as one part; or each direction alone where time has to be cut."""
    both = part_of(task.spec, *arithmetic(task), layer, None)
    if both.net.directions == 1 or sizes.steps <= both.net.most_steps(sizes.size):
        return [both]
    return [part_of(task.spec, *arithmetic(task), layer, direction) for direction in (0, 1)]
