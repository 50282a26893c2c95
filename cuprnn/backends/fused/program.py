"""`Program`: the scripts of a whole stack. It knows addresses only, so any kind of array can use it."""

import functools
from typing import Any

from cuprnn.backends.fused import gpu as gpus
from cuprnn.backends.fused.layout import lay_out_backward, lay_out_forward
from cuprnn.backends.fused.links import add_link
from cuprnn.backends.fused.products import Products
from cuprnn.backends.fused.recurrence import TimeLoops
from cuprnn.backends.fused.script import Arena, Script
from cuprnn.backends.fused.task import Task, Wanted
from cuprnn.backends.fused.waves import best_order


class Program:
    """All the launches of a task.

    Attributes:
        forward: Its script.
        kept_bytes: The size of the buffer `kept`. Inference has none.
        arrays: Where the forward leaves each layer's rows.
        draws: Whether its scripts need a key for random masks at `NOISE_KEY`.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.gpu, self.forward = task, gpus.named(task.device), Script()
        spec, gpu, script, kept = task.spec, self.gpu, self.forward, Arena("kept")
        order = best_order(task, task.variant, gpu.limits)
        self.arrays = arrays = lay_out_forward(task, order.span, script.scratch, kept)
        self.kept_bytes, self.backward_reads_y = kept.nbytes, task.variant.borrows_y
        self.draws = task.mode == "train" and bool(task.dropout or task.recurrent_dropout or task.zoneout)
        self.y_shape, self.has_c = (task.rows, spec.output_size), task.variant.cell.has_c
        self.state_shape = spec.num_layers * spec.directions, task.sequences, spec.hidden_size

        products = Products(script, gpu, task, arrays, task.aligned)
        loops = TimeLoops(script, gpu, task, order, arrays, [layer.y for layer in arrays])
        products.add_padding()
        for wave, pieces in enumerate(order.waves(task)):
            products.add_input_products(pieces)
            loops.add_wave(wave, pieces)
            for piece in pieces:
                add_link(script, gpu, task, piece, arrays[piece.layer])

    def backward(self, wanted: Wanted) -> Script:
        gpu, task, arrays, script = self.gpu, self.task, self.arrays, Script()
        order = best_order(task, task.variant._replace(mode="backward", mask=wanted.masked), gpu.limits)
        gradients = lay_out_backward(task, wanted, arrays, order.span, script.scratch)

        products = Products(script, gpu, task, arrays, task.aligned and wanted.aligned)
        loops = TimeLoops(script, gpu, task, order, arrays, [layer.dy for layer in gradients], wanted)
        for wave, pieces in enumerate(order.waves(task)):
            for piece in pieces:
                add_link(script, gpu, task, piece, arrays[piece.layer], gradients[piece.layer])
            loops.add_wave(wave, pieces)
            for piece in pieces:
                if piece.is_last and wanted.dw_itemsize:
                    products.add_weight_gradients(piece.layer, wanted)
            products.add_input_gradients(pieces, gradients)
        return script


# These take the fields of a `Task` and of `Wanted`, since a plain tuple is quicker to make.


@functools.lru_cache(maxsize=256)
def program_for(*fields: Any) -> Program:
    return Program(Task(*fields))


@functools.lru_cache(maxsize=256)
def backward_for(program: Program, *fields: Any) -> Script:
    return program.backward(Wanted(*fields))
