"""Cells with tensors, a source of random ones, and ways to check them on any back end.

    problem = Problem(TENSOR_CELLS["delta_net"], precision="float32", num_layers=2, lengths=[3, 0, 4])
    problem.check(FUSED)  # outputs and gradients against the float64 reference
    Problem(RandomTensors(7)).verify(CPU)  # against the plain step and finite differences

All keep their states bounded, and run with any I and any H that 2 divides.
"""

import math
import random
import string
from dataclasses import dataclass, fields
from unittest import mock

import numpy as np
import pytest

import cuprnn
from cuprnn._compiler import hooks, matrices
from cuprnn._compiler.nesting import nested_like
from cuprnn.backends import noise
from cuprnn.cells import (
    GRU,
    LSTM,
    categorical,
    conv,
    log_softmax,
    logsumexp,
    one_hot,
    sigmoid,
    softmax,
    softplus,
    tap,
)
from tests.oracle.by_step import Helpers
from tests.support import CPU, KINKED_GRADIENT_TOLERANCES, TOLERANCES, dtype_of, host, relative_error


def unit(a):
    return a / np.sqrt((a * a).sum(-1, keepdims=True) + 1e-2)


@dataclass
class DeltaNet(cuprnn.Cell):
    """Each head's matrix forgets, and moves what it holds for a key towards the value."""

    heads: int = 2
    states = ("y", "S")

    def state_sizes(self, inputs, hidden):
        return hidden, (self.heads, hidden // self.heads, hidden // self.heads)

    def parameters(self, inputs, hidden):
        return {"W": (3, hidden, inputs), "gates": (2, self.heads, inputs)}

    def step(self, w, x, y, S):
        q, k, v = ((x @ matrix.T).reshape(-1, *S.shape[1:3]) for matrix in w["W"])
        rate, keep = sigmoid(np.einsum("bi,ghi->gbh", x, w["gates"]))[..., None]
        k, S = unit(k), keep[..., None] * S
        S = S + (rate * (v - (S @ k[..., None])[..., 0]))[..., None] * k[:, :, None]
        return np.einsum("bhvk,bhk->bhv", S, q).reshape(y.shape), S


class FastWeights(cuprnn.Cell):
    """A Hebbian matrix of each sequence's own acts on h, in two inner steps."""

    states = ("h", "A")

    def state_sizes(self, inputs, hidden):
        return hidden, (hidden, hidden)

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs), "R": (hidden, hidden), "rate": ()}

    def step(self, w, x, h, A):
        A = 0.8 * A + sigmoid(w["rate"]) / h.shape[-1] * h[:, :, None] * h[:, None, :]
        drive = x @ w["W"].T + h @ w["R"].T
        h = np.tanh(drive)
        for _ in range(2):
            h = np.tanh(drive + np.einsum("bij,bj->bi", A, h) / math.sqrt(h.shape[-1]))
        return h, A


@dataclass
class MemoryNetwork(cuprnn.Cell):
    """A neural Turing machine: a GRU addresses a memory by content and by a shift, erases and adds."""

    slots: int = 5
    width: int = 3
    states = ("h", "memory", "focus")

    def state_sizes(self, inputs, hidden):
        return hidden, (self.slots, self.width), self.slots

    def parameters(self, inputs, hidden):
        core = GRU().parameters(inputs + self.width, hidden)
        return {"core": core, "head": (3 * self.width + 5, hidden)}

    def step(self, w, x, h, memory, focus):
        h = GRU().step(w["core"], np.hstack([x, (focus[:, None] @ memory)[:, 0]]), h)
        edges = np.cumsum([self.width] * 3 + [1, 1])
        key, erase, add, sharpness, gate, shift = np.split(h @ w["head"].T, edges, axis=-1)
        by_content = softmax(softplus(sharpness) * (unit(memory) * unit(key)[:, None]).sum(-1))
        focus = sigmoid(gate) * by_content + (1 - sigmoid(gate)) * softmax(3 * focus)
        shifted = np.stack([np.roll(focus, by, axis=1) for by in (-1, 0, 1)], axis=1)
        focus = np.einsum("bk,bkn->bn", softmax(shift), shifted)
        share = focus[..., None]
        return h, memory * (1 - share * sigmoid(erase)[:, None]) + share * np.tanh(add)[:, None], focus


class RungeKutta(cuprnn.Cell):
    """Coupled oscillators, by the classical method. A call gives the time step."""

    states = ("y", "phase")

    def given(self, inputs, hidden):
        return {"dt": ()}

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs), "K": (hidden, hidden), "omega": (hidden,)}

    def step(self, w, x, y, phase, *, dt):
        def slope(a):
            return w["omega"] + x @ w["W"].T + (w["K"] * np.sin(a[:, None] - a[:, :, None])).mean(-1)

        dt, slopes = 0.3 * dt[:, None], [slope(phase)]
        for share in (0.5, 0.5, 1):
            slopes.append(slope(phase + share * dt * slopes[-1]))
        phase = phase + dt * (np.stack(slopes, -1) @ np.array([1, 2, 2, 1]) / 6)
        return np.sin(phase), phase


@dataclass
class Sampler(cuprnn.Cell):
    """A language model that reads the token that it drew. It needs no input."""

    tokens: int = 7
    states = ("h", "c", "token")

    def state_sizes(self, inputs, hidden):
        return hidden, hidden, 1

    def parameters(self, inputs, hidden):
        core = LSTM().parameters(inputs + hidden, hidden)
        return {"E": (self.tokens, hidden), "core": core, "out": (self.tokens, hidden)}

    def step(self, w, x, h, c, token):
        index = np.clip(token[:, 0], 0, self.tokens - 1).astype(int)
        h, c = LSTM().step(w["core"], np.concatenate([x, w["E"][index]], -1), h, c)
        scores = log_softmax(4 * h @ w["out"].T)
        token = categorical(scores)[:, None]
        tap("likelihood", np.take_along_axis(scores, token, -1))
        return h, c, token + 0.5


@dataclass
class MultiHeadAttention(cuprnn.Cell):
    """A decoder over a memory of any length, of which each sequence has a part."""

    heads: int = 2

    def given(self, inputs, hidden):
        return {"memory": ("S", 3), "share": ()}

    def parameters(self, inputs, hidden):
        core = GRU().parameters(inputs + hidden, hidden)
        return {"core": core, "KV": (2 * hidden, 3), "Q": (self.heads, hidden, hidden // self.heads)}

    def step(self, w, x, h, *, memory, share):
        length = memory.shape[1]
        k, v = np.moveaxis((memory @ w["KV"].T).reshape(-1, length, 2, self.heads, w["Q"].shape[-1]), 2, 0)
        scores = np.einsum("bi,hid,bshd->bhs", h, w["Q"], k) / np.sqrt(k.shape[-1])
        is_there = np.arange(length) < length * sigmoid(share)[:, None, None]
        weights = tap("weights", softmax(np.where(is_there, scores, -np.inf)))
        context = (weights[:, :, None] @ v.swapaxes(1, 2)).reshape(h.shape)
        return GRU().step(w["core"], np.concatenate([x, context], -1), h)


class Pointer(cuprnn.Cell):
    """It draws a place in a memory of any length, which a convolution has smoothed, and reads there."""

    def given(self, inputs, hidden):
        return {"memory": ("S", 2)}

    def parameters(self, inputs, hidden):
        return {"W": (hidden, inputs), "R": (hidden, hidden), "kernel": (3, 2, hidden)}

    def step(self, w, x, h, *, memory):
        keys = conv(memory, w["kernel"])
        place = categorical(np.einsum("bsh,bh->bs", keys, h))
        read = np.take_along_axis(keys, place[:, None, None], 1)[:, 0]
        before = (np.cumsum(one_hot(place, memory.shape[1]), 1)[..., None] * keys).mean(1)
        return np.tanh(x @ w["W"].T + h @ w["R"].T + read + before + keys[:, -1])


@dataclass
class ConvGRU(cuprnn.Cell):
    """On a picture of `height` by `width`, with an even window too."""

    height: int = 3
    width: int = 4
    states = ("y", "h")

    def state_sizes(self, inputs, hidden):
        return hidden, (self.height, self.width, hidden)

    def parameters(self, inputs, hidden):
        kernels = {"gates": (3, 3, hidden, 2 * hidden), "new": (2, 3, hidden, hidden)}
        return kernels | {"W": (self.height, self.width, inputs)}

    def step(self, w, x, y, h):
        r, z = np.split(sigmoid(conv(h, w["gates"] / 3)), 2, -1)
        h = z * h + (1 - z) * np.tanh(conv(r * h, w["new"] / 2) + np.tensordot(x, w["W"], (1, 2))[..., None])
        return h[:, ::2, 1::2].mean((1, 2)), h


class OrderedChain(cuprnn.Cell):
    """A CRF's forward step, behind the cumulative gate of ordered neurons."""

    def parameters(self, inputs, hidden):
        return {"W": (2 * hidden, inputs), "A": (hidden, hidden)}

    def step(self, w, x, h):
        scores, gate = np.split(x @ w["W"].T, 2, -1)
        gate = np.cumsum(softmax(gate + h), -1)
        return gate * np.tanh(scores + logsumexp(h[:, :, None] + w["A"], 1) - 1) + (1 - gate) * h


TENSOR_CELLS = {
    "delta_net": DeltaNet(),
    "fast_weights": FastWeights(),
    "memory_network": MemoryNetwork(),
    "runge_kutta": RungeKutta(),
    "sampler": Sampler(),
    "attention": MultiHeadAttention(),
    "pointer": Pointer(),
    "conv_gru": ConvGRU(),
    "ordered_chain": OrderedChain(),
}
JUMPY = {"sampler", "pointer"}  # in less than float64, another index may be drawn


@dataclass
class RandomTensors(cuprnn.Cell):
    """A step of random operations on tensors, the same for one seed. Two in three have given values.

    Attributes:
        sizes: Of new axes. Larger ones make values of up to `most` elements a sequence.
        jumps: It also takes maxima, sorts, and looks up by `argmax`, which suits only float64.
    """

    seed: int
    operations: int = 6
    sizes: tuple[int, ...] = (1, 2, 3, 4, 5)
    most: int = 200
    jumps: bool = False

    @property
    def states(self):
        return ("h", "M", "N")[: 2 + self.seed % 2]

    def state_sizes(self, inputs, hidden):
        chance = random.Random(self.seed)
        return [hidden, *(tuple(chance.choices(self.sizes, k=chance.randint(1, 3))) for _ in self.states[1:])]

    def given(self, inputs, hidden):
        shapes = {"memory": ("S", self.sizes[-1]), "bias": ("S",), "level": (), "table": (2, "N")}
        return dict(random.Random(self.seed).sample(sorted(shapes.items()), self.seed % 3))

    def parameters(self, inputs, hidden):
        shapes = {}

        def declare(*shape):
            shapes[f"p{len(shapes)}"] = shape
            return np.zeros(shape)

        dims = self._dims(inputs, hidden)
        rows = [np.zeros((1, *(2 if isinstance(size, str) else size for size in each))) for each in dims]
        _Program(self, declare).run(rows, dims)
        return shapes

    def step(self, w, x, *states, **given):
        names = (f"p{index}" for index in range(len(w)))
        dims = self._dims(x.shape[1], states[0].shape[1])
        rows = [x, *states, *map(given.get, self.given(0, 0))]
        return _Program(self, lambda *shape: w[next(names)]).run(rows, dims)

    def _dims(self, inputs, hidden):
        return [(inputs,), (hidden,), *self.state_sizes(inputs, hidden)[1:], *self.given(0, 0).values()]


def _count(dims):
    return math.prod(4 if isinstance(size, str) else size for size in dims)


def _with(dims, axis, *sizes):
    """One sequence's shape, with these in place of the value's `axis`."""
    return (*dims[: axis - 1], *sizes, *dims[axis:])


class _Program:
    """A move takes a value, one sequence's shape and an axis, and gives another value and shape."""

    def __init__(self, cell, parameter):
        self.cell, self.parameter, self.chance = cell, parameter, random.Random(cell.seed)

    def run(self, rows, dims):
        self.pool = [(np.tanh(a), own) for a, own in zip(rows, dims, strict=True) if 0 not in own]
        self.unused = list(self.pool)
        anywhere = [self.permute, self.meet, self.meet, self.meet, self.reduce, self.along, self.stack]
        fixed = [self.reshape, self.slice, self.grow, self.project, self.project, self.write]
        for _ in range(self.cell.operations):
            a, own = self.pick()
            a, own = (a, own) if own else (a[:, None], (1,))
            axis = self.chance.randint(1, len(own))
            moves = anywhere + [self.look_up] * self.cell.jumps + fixed * isinstance(own[axis - 1], int)
            is_large = _count(own) > self.cell.most or len(own) > 4
            a, own = (self.reduce if is_large else self.chance.choice(moves))(a, own, axis)
            self.pool.append((np.tanh(a + 0.1), own))
            self.unused.append(self.pool[-1])
        new = [0.5 * state for state in rows[1 : 1 + len(self.cell.states)]]
        for place, (a, own) in enumerate(self.unused * 2):
            target = place % len(new) * (place >= len(self.unused))
            new[target] = new[target] + self.fitted(a, own, dims[1 + target])
        return tuple(np.tanh(value) for value in new)

    def pick(self):
        if self.unused and self.chance.random() < 0.7:
            return self.unused.pop(self.chance.choice([-1, self.chance.randrange(len(self.unused))]))
        return self.chance.choice(self.pool)

    def size(self):
        return self.chance.choice(self.cell.sizes)

    def fitted(self, a, own, wanted):
        """Each fixed axis gets weights of its own, so that a wrong order shows."""
        for axis in range(len(own), 0, -1):
            size = own[axis - 1]
            weights = (
                np.cos(np.arange(a.shape[-1], like=a)) if isinstance(size, str) else self.parameter(size)
            )
            if axis > 1 or isinstance(size, str):
                a = a @ weights
        a = a if a.ndim == 2 else a[:, None]
        return (a @ self.parameter(a.shape[1], math.prod(wanted))).reshape(-1, *wanted)

    def permute(self, a, own, axis):
        order = self.chance.sample(range(len(own)), len(own))
        return a.transpose(0, *(each + 1 for each in order)), tuple(own[each] for each in order)

    def reshape(self, a, own, axis):
        last = axis + (axis < len(own) and isinstance(own[axis], int) and self.chance.random() < 0.7)
        total = math.prod(own[axis - 1 : last])
        first = self.chance.choice([size for size in range(1, total + 1) if total % size == 0])
        sizes = self.chance.choice([(total,), (first, total // first)])
        return a.reshape(*a.shape[:axis], *sizes, *a.shape[last + 1 :]), (
            *own[: axis - 1],
            *sizes,
            *own[last:],
        )

    def slice(self, a, own, axis):
        size = own[axis - 1]
        start = self.chance.randrange(size)
        strided = slice(start, None, self.chance.choice([1, 2, 3, -1, -2]))
        index = self.chance.choice([start, strided, strided, self.chance.choices(range(-size, size), k=3)])
        return a[(slice(None),) * axis + (index,)], _with(own, axis, *np.arange(size)[index].shape)

    def grow(self, a, own, axis):
        widths = [(1, 2) if each == axis else (0, 0) for each in range(a.ndim)]
        a = self.chance.choice(
            [
                lambda: np.pad(a, widths, self.chance.choice(["constant", "edge", "wrap"])),
                lambda: np.repeat(a, 2, axis),
                lambda: np.tile(a, [1 + (each == axis) for each in range(a.ndim)]),
                lambda: np.concatenate([np.sin(2 * a), a], axis),
            ]
        )()
        return a, _with(own, axis, a.shape[axis])

    def stack(self, a, own, axis):
        return np.stack([a, a * a], axis), _with(own, axis, 2, own[axis - 1])

    def write(self, a, own, axis):
        a, start = a.copy(), self.chance.randrange(own[axis - 1])
        view = np.moveaxis(a, axis, -1)[..., start :: self.chance.choice([1, 2, -2])]
        view *= np.cos(view) + self.parameter()
        return a, own

    def along(self, a, own, axis):
        functions = [
            np.flip,
            np.cumsum,
            np.cumprod,
            softmax,
            log_softmax,
            lambda a, axis: np.roll(a, 2, axis),
        ]
        return self.chance.choice(functions + [np.sort] * self.cell.jumps)(a, axis), own

    def reduce(self, a, own, axis):
        functions = [np.sum, np.mean, np.var, np.prod, logsumexp] + [np.max, np.min] * self.cell.jumps
        axes = tuple({axis, self.chance.choice([axis, self.chance.randint(1, len(own))])})
        reduced = self.chance.choice(functions)(a, axis=axes, keepdims=True)
        if self.chance.random() < 0.3 and _count(own) <= self.cell.most and len(own) <= 4:
            return a * reduced, own
        return reduced.squeeze(axes), tuple(size for each, size in enumerate(own, 1) if each not in axes)

    def project(self, a, own, axis):
        size = self.size()
        if axis == len(own) > 1 and len(own) < 4 and self.chance.random() < 0.4:
            window = self.chance.choices([1, 2, 3], k=len(own) - 1)
            return conv(a, self.parameter(*window, own[-1], size)), (*own[:-1], size)
        letters = string.ascii_lowercase[: a.ndim]
        others = [each for each in range(1, a.ndim) if each != axis and isinstance(own[each - 1], int)]
        axes = [axis, 0, *self.chance.sample(others, min(len(others), self.chance.randint(0, 1)))]
        self.chance.shuffle(axes)
        matrix = self.parameter(*(own[each - 1] if each else size for each in axes))
        of_matrix = "".join(letters[each] if each else "z" for each in axes)
        subscripts = f"{letters},{of_matrix}->{letters.replace(letters[axis], 'z')}"
        return np.einsum(subscripts, a, matrix), _with(own, axis, size)

    def meet(self, a, own, axis):
        """With another row value. Axes of equal size may be shared, and any may be summed."""
        b, other = self.pick()
        letters = string.ascii_lowercase[1 : a.ndim]
        sizes, theirs = dict(zip(letters, own, strict=True)), ""
        for spare, size in zip(string.ascii_uppercase, other, strict=False):
            equal = [each for each in letters if sizes[each] == size and each not in theirs]
            theirs += self.chance.choice(equal * 4 + [spare])
            sizes[theirs[-1]] = size
        kept = [
            each
            for each in sizes
            if self.chance.random() < (0.5 if each in letters and each in theirs else 0.9)
        ]
        while _count([sizes[each] for each in kept]) > self.cell.most or len(kept) > 4:
            kept.pop(self.chance.randrange(len(kept)))
        scale = _count([size for each, size in sizes.items() if each not in kept]) ** -0.5
        return np.einsum(f"a{letters},a{theirs}->a{''.join(kept)}", a, b) * scale, tuple(map(sizes.get, kept))

    def look_up(self, a, own, axis):
        ramp = np.expand_dims(np.arange(a.shape[axis], like=a), tuple(range(1, a.ndim - axis)))
        index = np.argmax(a + 0.0137 * ramp, axis, keepdims=True)  # the ramp parts equal elements
        if isinstance(own[axis - 1], int) and self.chance.random() < 0.5:
            size = self.size()
            rows = self.parameter(own[axis - 1], size)[index.squeeze(axis)]
            return np.moveaxis(rows, -1, axis) + a.mean(axis, keepdims=True), _with(own, axis, size)
        return a * np.take_along_axis(np.cos(a), index - 1, axis), own


def keeping_tensors(keeps=True):
    """For specs that are made inside it: even a step of few pieces does not become matrices."""
    return mock.patch.object(matrices, "MOST_PIECES", 0 if keeps else matrices.MOST_PIECES)


class Problem:
    """Random arguments for a cell, with all its states and taps as outputs.

    Args:
        keeps_tensors: Even where the step would become a few matrices.
        named: The named sizes.
        shared: The given values that come without B.
        settings: Fields of `Spec`, and options.
    """

    def __init__(
        self,
        cell,
        precision="float64",
        steps=4,
        size=3,
        *,
        keeps_tensors=True,
        named=(6, 7),
        shared=(),
        **settings,
    ):
        self.cell, self.precision, self.named = cell, precision, named
        self.rng, self.dtype = np.random.default_rng(0), dtype_of(precision)
        spec = {each.name: settings.pop(each.name) for each in fields(cuprnn.Spec) if each.name in settings}
        with keeping_tensors(keeps_tensors):
            self.w = cuprnn.init(cell, dtype=self.dtype, seed=0, **{"input_size": 5, "hidden_size": 8} | spec)
        spec = self.w.spec
        self.step = step = spec._steps[spec.input_size]
        sizes, wide = dict(zip(step.size_names, named, strict=False)), np.result_type(self.dtype, "float32")
        leading = (*[spec.ensemble] * bool(spec.ensemble), spec.num_layers * spec.directions, size)
        self.x = self.draw((steps, size, spec.input_size))
        self.state = tuple(
            self.draw((*leading, *shape), index and wide) for index, shape in enumerate(step.state_shapes)
        )
        self.given = {
            name: self.draw([size] * (name not in shared) + [sizes.get(each, each) for each in shape])
            for name, shape in step.declared_given.items()
        }
        for name, share in (("mask", 0.7), ("reset", 0.3)):
            if settings.get(name) is True:
                settings[name] = self.rng.random((steps, size)) < share
        self.options = {"seed": 1, "output": (*step.states, *dict(step.taps))} | settings

    def draw(self, shape, dtype=0):
        return np.asarray(self.rng.standard_normal(shape)).astype(self.dtype if dtype == 0 else dtype)

    def run(self, target, exact=False):
        """Results by name, as float64 on the host. dy is a fixed pattern."""

        def put(array):
            return target.put(host(array) if exact else array)

        w = target.put(self.w.to(dtype="float64") if exact else self.w)
        options = self.options | {"tf32": self.precision == "tf32" and not exact, "backend": target.backend}
        options |= {name: target.put(options[name]) for name in ("mask", "reset") if name in options}
        options |= {"given": {name: put(value) for name, value in self.given.items()}} if self.given else {}
        ys, state, tape = cuprnn.forward(w, put(self.x), tuple(map(put, self.state)), **options)
        assert tape.backend == target.backend
        dys, dstate = (tuple(target.put(pattern(a).astype(a.dtype)) for a in each) for each in (ys, state))
        dw, dx, dfirst, *dgiven = cuprnn.backward(tape, dys, dstate)
        found = {"y": dict(zip(options["output"], ys, strict=True)), "state": state._asdict(), "dw": dw}
        found |= {"dx": {"": dx}, "dstate": dfirst._asdict(), "dgiven": dgiven[0] if dgiven else {}}
        if not any(name.endswith(("dropout", "zoneout")) for name in options):
            ys = cuprnn.infer(w, put(self.x), tuple(map(put, self.state)), **options)[0]
            found["inferred"] = dict(zip(options["output"], ys, strict=True))
        return {f"{kind} {name}": host(a) for kind, arrays in found.items() for name, a in arrays.items()}

    def check(self, target):
        """Against the reference in float64."""
        found, expected = self.run(target), self.run(CPU, exact=True)
        bounds = KINKED_GRADIENT_TOLERANCES if getattr(self.cell, "jumps", False) else TOLERANCES
        errors = {name: error_of(found[name], expected[name]) for name in expected}
        failed = {
            n: e
            for n, e in errors.items()
            if not e <= (bounds if n[0] == "d" else TOLERANCES)[self.precision]
        }
        assert not failed, f"{self.cell!r} in {self.precision}: {failed}"

    def verify(self, target):
        """One layer in float64 without options, against the plain step and its finite differences."""
        found, held = self.run(target), []
        for name, value in self._plain(held).items():
            assert error_of(found[name], value) <= 1e-9, (self.cell, name)
        inputs = {f"dw {name}": view for name, view in self.w.items()} | {"dx ": self.x}
        inputs |= {f"dstate {name}": a for name, a in zip(self.step.states, self.state, strict=True)}
        for name, array in (inputs | {f"dgiven {name}": a for name, a in self.given.items()}).items():
            start, direction, losses = array.copy(), self.draw(array.shape), []
            for nudge in (1e-6, -1e-6):
                array[...] = start + nudge * direction
                losses.append(sum(np.vdot(a, pattern(a)) for a in self._plain(list(held)).values()))
            array[...] = start
            slope = (losses[0] - losses[1]) / 2e-6
            assert np.vdot(found[name], direction) == pytest.approx(slope, 1e-6, 1e-6), (self.cell, name)

    def _plain(self, held):
        """What goes through `stop_gradient` is added to `held`, or taken from it if that is full already."""
        spec, size, earlier = self.w.spec, self.x.shape[1], iter(held[:])
        flat = {name.removesuffix("_l0"): view for name, view in self.w.items()}
        w = nested_like(self.cell.parameters(spec.input_size, spec.hidden_size), flat)
        shapes = self.step.declared_given
        given = {n: a if a.ndim > len(shapes[n]) else np.stack([a] * size) for n, a in self.given.items()}
        states, shown = [a[0].copy() for a in self.state], []

        def hold(value):
            held.append(next(earlier, value.copy()))
            return held[-1]

        for t, x in enumerate(self.x):

            def words(purpose, width, t=t):
                stream = noise.stream_of(noise.member_key(self.options["seed"], 0), 0, 0, purpose)
                return noise.words(stream, np.full(size, t), np.arange(size), width)

            helpers = Helpers(words, hold, 1, self.named[: len(self.step.size_names)])
            token = hooks.current.set(helpers)
            try:
                states = self.cell.step(w, x.copy(), *(a.copy() for a in states), **given)
            finally:
                hooks.current.reset(token)
            states = states if isinstance(states, tuple) else [states]
            shown.append(dict(zip(self.step.states, states, strict=True)) | helpers.taps)
        ys = {f"y {name}": np.stack([each[name] for each in shown]) for name in self.options["output"]}
        return ys | {f"state {name}": a[None] for name, a in zip(self.step.states, states, strict=True)}


def pattern(like):
    """Eighths, which every type holds."""
    return np.rint(8 * np.cos(np.arange(like.size))).reshape(like.shape) / 8


def error_of(found, expected):
    """Relative, but a gradient that cancels to nothing is held to the size of ordinary ones."""
    size = np.linalg.norm(expected)
    return (
        relative_error(found, expected)
        if size >= 1
        else relative_error(np.append(found, 1), np.append(expected, 1))
    )
