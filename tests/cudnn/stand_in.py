"""A stand-in for cuDNN's three calls, and NumPy for CuPy: the rest of the back end then needs no GPU.

It computes by the reference, and has cuDNN's habits: it takes only aligned, contiguous arrays of the net's
type, reads x, y and the initial state again in backward, spoils the reserve space there, and adds to dw.
"""

import math
from types import SimpleNamespace

import numpy as np

import cuprnn
from cuprnn import _arrays, backends
from cuprnn._layout import key, layout_of
from cuprnn.backends import cudnn
from cuprnn.backends.cudnn import call, descriptors, executable, library, plan, tuning, weight_space

FRESH, SPOILED = 1, 2


class NumpyForCupy:
    """Its new arrays are full of NaN."""

    is_capturing = False

    def __init__(self):
        stream = SimpleNamespace(is_capturing=lambda: self.is_capturing)
        self.cuda = SimpleNamespace(runtime=SimpleNamespace(getDevice=int), get_current_stream=lambda: stream)
        self.zeros, self.concatenate = np.zeros, np.concatenate

    def empty(self, shape, dtype):
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8).fill(0xFF)
        return array


def is_aligned(array):
    return array.flags.c_contiguous and array.ctypes.data % plan.ALIGNMENT == 0


def spec_of(net):
    projection = {"proj_size": net.state_size} if net.state_size != net.hidden_size else {}
    sizes = net.input_size, net.hidden_size
    return cuprnn.Spec(
        net.cell, *sizes, num_layers=net.layers, bidirectional=net.directions > 1, **projection
    )


def blocks_of(net):
    layout, blocks = layout_of(spec_of(net)), []
    for member in range(net.layers * net.directions):
        for kind in ("weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh"):
            if slot := layout.slots.get(key(kind, *divmod(member, net.directions))):
                gates = 1 if kind == "weight_hr" else net.gates
                size = math.prod(slot.shape) // gates
                blocks += [
                    weight_space.Block(member, kind, n, slot.offset + n * size, size) for n in range(gates)
                ]
    return blocks, layout.size


class Plan(plan.Plan):
    """A reserve space holds a place in `tapes`.

    Attributes:
        log: The name, the plan and the result of each call.
        refuses: The call that fails with a persistent algorithm.
    """

    log, tapes, refuses = (), (), None

    def __init__(self, net, algorithm, lengths, train):
        assert lengths.min() > 0 and lengths[0] <= descriptors.MAX_STEPS and (np.diff(lengths) <= 0).all()
        self.net, self.algorithm, self.train, self._spec = net, algorithm, train, spec_of(net)
        self.size, self.rows = len(lengths), int(lengths.sum())
        self.h_shape, self.c_shape = net.state_shapes(self.size)
        self.weight_bytes = layout_of(self._spec).size * net.dtype.itemsize
        self.work_bytes, self.reserve_bytes = 16, 16 * train
        self._batch_sizes = (lengths > np.arange(lengths[0])[:, None]).sum(axis=1)

    def forward(self, weights, x, start, y, end, work, reserve):
        self._enter("forward", y, weights, x, *start, *end)
        w = cuprnn.Weights(self._spec, weights[: layout_of(self._spec).size].astype(float))
        rows, state, tape = cuprnn.forward(w, self._packed(x), self._state(start), backend="reference")
        _write((y, *end), (rows.data, *state))
        if self.train:
            reserve[0] = FRESH
            reserve[8:].view(np.int64)[0] = len(self.tapes)
            self.tapes.append({"tape": tape, "seen": _bytes(x, y, *start)})

    def backward_data(self, weights, start, y, dy, dend, dx, dstart, work, reserve):
        self._enter("backward_data", dx, weights, y, dy, *start, *dend, *dstart)
        kept = self.tapes[reserve[8:].view(np.int64)[0]]
        assert reserve[0] == FRESH and _bytes(y, *start) == kept["seen"][1:]
        kept["dw"], rows, state = cuprnn.backward(
            kept["tape"], self._packed(dy), self._state(dend), retain=True
        )
        _write((dx, *dstart), (rows.data, *state))
        reserve[0] = SPOILED

    def backward_weights(self, x, h0, y, dweights, work, reserve):
        self._enter("backward_weights", dweights, x, h0, y)
        kept = self.tapes[reserve[8:].view(np.int64)[0]]
        assert reserve[0] == SPOILED and _bytes(x, y, h0) == kept["seen"][:3]
        gradient = kept["dw"].flat
        dweights[: len(gradient)] = dweights[: len(gradient)].astype(float) + gradient

    def _enter(self, name, *arrays):
        for array in (each for each in arrays if each is not None):
            assert array.dtype == self.net.dtype and is_aligned(array)
        if name == self.refuses and self.algorithm is not descriptors.Algorithm.STANDARD:
            raise library.CudnnError("not supported", 3000)
        self.log.append(SimpleNamespace(name=name, plan=self, result=arrays[0]))

    def _packed(self, rows):
        return cuprnn.PackedSequence(rows.astype(float), self._batch_sizes)

    def _state(self, pair):
        return cuprnn.State(*(None if part is None else part.astype(float) for part in pair))


def _write(targets, results):
    for target, values in zip(targets, results, strict=True):
        if target is not None:
            assert target.shape == values.shape
            target[...] = values


def _bytes(*arrays):
    return [None if each is None else each.tobytes() for each in arrays]


def install(monkeypatch):
    """From now on `backend="cudnn"` takes NumPy arrays. Returns the class that stands for `Plan`."""
    xp, own = NumpyForCupy(), type("Plan", (Plan,), {"log": [], "tapes": []})
    monkeypatch.setattr(backends, "GPU_ONLY", ("fused",))
    monkeypatch.setattr(_arrays, "cupy", lambda: xp)
    monkeypatch.setattr(cudnn, "_unfit_installation", lambda dtype, device: None)
    monkeypatch.setattr(tuning, "fastest", lambda *_: descriptors.Algorithm.STANDARD)
    monkeypatch.setattr(cudnn.part, "blocks_of", blocks_of)
    monkeypatch.setattr(plan, "clear", lambda array: array.fill(0))
    for module in (plan, call):
        monkeypatch.setattr(module, "is_aligned", is_aligned)
    for module in (call, executable):
        monkeypatch.setattr(module, "Plan", own)
    return own
