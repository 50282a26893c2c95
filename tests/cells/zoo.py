"""Cells that are awkward for a back end, and a source of random ones.

All run at any sizes from 4 up, keep their states bounded, and have no jump unless they are in `JUMPY`.
A state that the step does not read is called y.
"""

import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import cuprnn
from cuprnn.cells import layer_norm, normal, sigmoid, softplus, stop_gradient, tap, uniform


@dataclass
class Written(cuprnn.Cell):
    """A cell from a function. Shapes and widths are written in I and H, as in `W="2*H,I"`."""

    function: Any
    shapes: dict[str, str] = field(default_factory=dict)
    widths: dict[str, str] = field(default_factory=lambda: {"h": "H"})

    @property
    def states(self):
        return tuple(self.widths)

    def parameters(self, inputs, hidden):
        return {name: sizes(text, inputs, hidden) for name, text in self.shapes.items()}

    def state_sizes(self, inputs, hidden):
        return sizes(",".join(self.widths.values()), inputs, hidden)

    def step(self, w, x, *states):
        return self.function(w, x, *states)

    def __repr__(self):
        return self.function.__name__


def sizes(text, inputs, hidden):
    return tuple(eval(f"[{text}]", {"I": inputs, "H": hidden}))


DENSE = {"W": "H,I", "R": "H,H", "b": "H"}
ZOO: dict[str, cuprnn.Cell] = {}
JUMPY = {"rounding"}  # in less than float64, a unit may land on the other side
NOISY = {"noisy", "noise_alone"}


def cell(widths=None, **shapes):
    def register(function):
        ZOO[function.__name__] = Written(function, shapes, widths or {"h": "H"})
        return function

    return register


def dense(w, x, h):
    return x @ w["W"].T + h @ w["R"].T + w["b"]


def row_sum(a):
    return a.sum(axis=-1, keepdims=True)


@cell(**DENSE)
def old_state_as_factor(w, x, h):
    return np.tanh(dense(w, x, h)) * h


@cell(W="H+3,I", R="H+3,H")
def shifted_slices(w, x, h):
    a = x @ w["W"].T + h @ w["R"].T
    return np.tanh(a[:, 1:-2]) * sigmoid(a[:, 3:]) + 0.3 * np.roll(h, 1, axis=-1)


@cell({"h": "H", "line": "3*H"}, W="H,I", R="H,3*H")
def delay_line(w, x, h, line):
    return np.tanh(x @ w["W"].T + line @ w["R"].T), np.hstack([h, line[:, : -h.shape[-1]]])


@cell({"h": "H", "clock": "1"}, **DENSE, u="1,H", rate="")
def one_wide_state(w, x, h, clock):
    clock = 0.5 * clock + sigmoid(h @ w["u"].T + x[:, :1]) * w["rate"]
    return np.tanh(dense(w, x, h)) * np.cos(clock), clock


@cell({"y": "1", "h": "H"}, **DENSE, v="H")
def one_wide_output(w, x, y, h):
    h = np.tanh(dense(w, x, h))
    return (h @ w["v"])[:, None], h


@cell(**DENSE, decay="H")
def time_step_in_x(w, x, h):
    keep = np.exp(-softplus(x[..., -1:]) * np.exp(w["decay"]))
    return keep * h + (1 - keep) * np.tanh(dense(w, x, h))


@cell(M="I+H,2*H", b="2*H")
def joined_operand(w, x, h):
    z, n = np.split(np.concatenate([x, h], axis=-1) @ w["M"] + w["b"], 2, axis=-1)
    return sigmoid(z) * np.tanh(n)


@cell({"h": "H", "idle": "H"}, **DENSE, spare="H,3", lone="")
def unused_parts(w, x, h, idle):
    return np.tanh(dense(w, x, h)), idle


@cell({"h": "H", "seen": "3", "one": "2", "own": "H"}, **DENSE, V="H,3")
def states_without_memory(w, x, h, seen, one, own):
    h = np.tanh(dense(w, x, h) + seen @ w["V"].T + one[:, :1] * own)
    return h, x[:, :3], np.ones_like(one), np.zeros_like(own) + w["b"]


@cell({"h": "H", "g": "H"}, **DENSE)
def swapped_states(w, x, h, g):
    return g, np.tanh(dense(w, x, h))


@cell({"h": "H", "twin": "H"}, **DENSE)
def twin_states(w, x, h, twin):
    h = np.tanh(dense(w, x, h) - 0.5 * twin)
    return h, h


@cell({"y": "H"}, W="H,I")
def no_recurrence(w, x, y):
    return x @ w["W"].T


@cell(R="H,H", b="H")
def no_input(w, x, h):
    return np.sin(h @ w["R"] + w["b"])


@cell()
def no_parameters(w, x, h):
    return np.tanh(0.5 * h + x.mean(axis=-1, keepdims=True))


@cell(W="H,I", U="H,2", V="2,H", R="H,H", g="H")
def derived_matrices(w, x, h):
    skew = w["R"] - w["R"].T - 0.1 * np.eye(h.shape[-1]) + w["U"] @ w["V"]
    normed = w["W"] * (w["g"][:, None] / np.linalg.norm(w["W"], axis=1, keepdims=True))
    return np.tanh(x @ normed.T + h @ skew + w["g"] @ w["R"] + w["R"].sum(axis=0) * w["V"].mean())


@cell(**DENSE)
def masked_matrix(w, x, h):
    size = h.shape[-1]
    signs = np.where(np.arange(size) % 4, 1.0, -2.0)
    return np.tanh(x @ w["W"].T + h @ (np.square(w["R"]) * np.tri(size) * signs).T + np.linspace(-1, 1, size))


@cell(W="H,I", U="H,3", V="3,H")
def low_rank(w, x, h):
    return np.tanh(x @ w["W"].T + (h @ w["U"]) @ w["V"])


@cell(W="H,I", R="H,H")
def one_matrix_twice(w, x, h):
    return np.tanh(np.tanh(x @ w["W"].T + h @ w["R"].T) @ w["R"])


@cell({"h": "H", "c": "H"}, W="H,I", A="H,H", B="H,H", C="H,H")
def parallel_products(w, x, h, c):
    a = h @ w["A"].T
    return np.tanh(x @ w["W"].T + a + c @ w["B"].T), sigmoid(h @ w["C"].T) * np.tanh(a)


@cell(A="5,I", B="H,5", C="H,I", R="H,H")
def stacked_input_products(w, x, h):
    return np.tanh(np.tanh(layer_norm(x) @ w["A"].T) @ w["B"].T + (x @ w["C"].T) * (h @ w["R"].T))


@cell(W="H,I", Q="I,H", R="H,H")
def state_gates_input(w, x, h):
    return np.tanh((2 * sigmoid(h @ w["Q"].T) * x) @ w["W"].T + h @ w["R"].T)


@cell(**DENSE)
def softmax(w, x, h):
    a = 3 * dense(w, x, h)
    powers = np.exp(a - a.max(axis=-1, keepdims=True))
    return powers / row_sum(powers) + 0.2 * np.tanh(a.min(axis=-1, keepdims=True))


@cell(**DENSE)
def reduced_operand(w, x, h):
    a = np.tanh(dense(w, x, layer_norm(h, 0.5)))
    return a / np.sqrt(1 + row_sum(a * a)) + 0.1 * a[:, :2].var(axis=-1, keepdims=True)


@cell({"h": "H", "memory": "12"}, W="7,I", R="7,H", P="H,3")
def matrix_memory(w, x, h, memory):
    value, key = np.split(np.tanh(x @ w["W"].T + h @ w["R"].T), [3], axis=-1)
    memory = 0.6 * memory.reshape(-1, 3, 4) + value[:, :, None] * key[:, None, :]
    return np.tanh(np.einsum("bvk,bk->bv", memory, key) @ w["P"].T), memory.reshape(-1, 12)


@cell(**DENSE)
def tapped(w, x, h):
    drive = tap("drive", dense(w, x, h))
    tap("energy", row_sum(h * h))
    tap("bias", np.zeros_like(h) + w["b"])
    tap("echo", drive @ w["R"])
    return np.tanh(drive)


@cell(**DENSE, level="")
def noisy(w, x, h):
    a = dense(w, x, h + 0.1 * normal(h)) + stop_gradient(w["level"]) * normal(h)
    return np.tanh(a) * uniform(h[:, :1]) + 0.1 * uniform(x)[:, 1:2]


@cell({"y": "H"}, b="H")
def noise_alone(w, x, y):
    return normal(y) * w["b"]


@cell(**DENSE)
def rounding(w, x, h):
    a = 3 * np.tanh(dense(w, x, h))
    return 0.2 * (
        a + stop_gradient(np.rint(a) - a) + ((a > 0.3) & ~(a >= 2)) + np.floor(a) * np.sign(a) + a % 0.7
    )


# Each is finite, with a moderate slope, on all of −2..2.
SMOOTH = [
    *(np.negative, np.positive, np.tanh, np.sin, np.cos, np.arctan, np.arcsinh, np.square),
    *(np.sinh, np.cosh, np.exp, np.exp2, np.expm1, np.deg2rad, sigmoid, softplus),
    *(
        lambda a, f=f: f(a + 3)
        for f in (np.log, np.log2, np.log10, np.log1p, np.sqrt, np.cbrt, np.reciprocal)
    ),
    *(lambda a, f=f: f(a / 3) for f in (np.tan, np.arcsin, np.arccos, np.arctanh)),
    lambda a: np.arccosh(a + 4),
    lambda a: 1 / (1 + np.exp(-a)),
    lambda a: a**3,
    lambda a: (a + 3) ** -1.3,
    lambda a: 1.7**a,
]
SMOOTH_PAIRS = [
    *(np.add, np.subtract, np.multiply, np.logaddexp, np.logaddexp2),
    *(lambda a, b, f=f: f(a, b + 3) for f in (np.divide, np.arctan2, np.hypot)),
    lambda a, b: (a + 3) ** (b / 2),
]
# The odd numbers keep values away from ties.
KINKS = [
    lambda a: np.abs(a - 0.0137),
    lambda a: np.maximum(0.0137, a),
    lambda a: np.clip(a, -0.3137, 0.4137),
    lambda a: np.where(a > 0.0137, a - 0.0137, np.expm1(a - 0.0137)),
]
KINKED_PAIRS = [lambda a, b, f=f: f(a, b + 0.0137) for f in (np.maximum, np.minimum, np.fmax, np.fmin)]
JUMPS = [
    *(lambda a, f=f: f(2 * a + 0.0137) for f in (np.sign, np.floor, np.ceil, np.rint, np.trunc)),
    lambda a: (a + 0.0137) % 0.75,
    lambda a: np.heaviside(a + 0.0137, 0.5),
]
JUMPY_PAIRS = [
    *(lambda a, b, f=f: f(a, b + 0.0137) * a for f in (np.less, np.less_equal, np.greater, np.greater_equal)),
    *(lambda a, b, f=f: f(a > 0.0137, b < 0.0137) + b for f in (np.equal, np.not_equal, np.logical_xor)),
    lambda a, b: np.where((a > 0.0137) | (b > 0.2137), a, b),
    lambda a, b: np.copysign(a + 3, b + 0.0137),
]


@dataclass
class RandomCell(cuprnn.Cell):
    """A step of random operations, the same for one seed.

    Attributes:
        kinks: Slopes may jump, as relu's does.
        jumps: Values may jump too, which suits only float64.
    """

    seed: int
    operations: int = 8
    kinks: bool = True
    jumps: bool = False

    @property
    def states(self):
        return ("h", "c", "m")[: 1 + self.seed % 3]

    def state_sizes(self, inputs, hidden):
        chance = random.Random(self.seed)
        return [chance.choice([hidden] * 5 + [1, 3, 2 * hidden]) for _ in self.states]

    def parameters(self, inputs, hidden):
        shapes = {}

        def declare(*shape):
            shapes[f"p{len(shapes)}"] = shape
            return np.zeros(shape)

        _Program(self, declare).run(*(np.zeros((1, n)) for n in (inputs, *self.state_sizes(inputs, hidden))))
        return shapes

    def step(self, w, x, *states):
        names = (f"p{index}" for index in range(len(w)))
        return _Program(self, lambda *shape: w[next(names)]).run(x, *states)


class _Program:
    """Every value in its pool lies within −1..1, or is x or a state."""

    def __init__(self, cell, parameter):
        self.cell, self.parameter, self.chance = cell, parameter, random.Random(cell.seed)
        self.unary = SMOOTH + KINKS * (2 * cell.kinks) + JUMPS * cell.jumps
        self.binary = SMOOTH_PAIRS * 2 + KINKED_PAIRS * cell.kinks + JUMPY_PAIRS * cell.jumps

    def run(self, x, *states):
        self.pool, self.unused = [x, *states], [x, *states]
        self.widths = [state.shape[-1] for state in states] * 3 + [2 * states[0].shape[-1], 1, 5]
        moves = [self.map, self.map, self.combine, self.combine, self.multiply, self.join, self.reduce]
        for _ in range(self.cell.operations):
            self.pool.append(np.tanh(self.chance.choice(moves)(self.chance.choice(self.widths))))
            self.unused.append(self.pool[-1])
        new = [self.operand(state.shape[-1]) + np.zeros_like(state) for state in states]
        while self.unused:
            new[0] = new[0] + 0.5 * self.operand(new[0].shape[-1])
        return tuple(np.tanh(value) for value in new)

    def pick(self):
        if self.unused and self.chance.random() < 0.7:
            return self.unused.pop(self.chance.randrange(len(self.unused)))
        return self.chance.choice(self.pool)

    def operand(self, width):
        """A row value of this width, or of 1."""
        value = self.pick()
        spare = value.shape[-1] - width
        if spare == 0 or value.shape[-1] == 1:
            return value
        if spare > 0 and self.chance.random() < 0.6:
            start = self.chance.choice([0, spare, self.chance.randint(0, spare)])
            return value[..., start : start + width]
        return self.product(value, width)

    def product(self, value, width):
        size = value.shape[-1]
        match self.chance.randrange(6):
            case 0:
                return value @ self.parameter(size, width)
            case 1:
                return value @ (self.parameter(size, 2) @ self.parameter(2, width))
            case 2:
                return value @ (np.tanh(self.parameter(width, size)) * np.tri(width, size, 1)).T
        return value @ self.parameter(width, size).T

    def without_rows(self, width):
        match self.chance.randrange(5):
            case 0:
                return self.chance.uniform(-1, 1)
            case 1:
                return np.linspace(-0.9, 0.8, width)
            case 2:
                return np.tanh(self.parameter())
            case 3:
                return np.tanh(self.parameter(3, width).sum(axis=0))
        return np.tanh(self.parameter(width))

    def map(self, width):
        return self.chance.choice(self.unary)(2 * np.tanh(self.operand(width)))

    def combine(self, width):
        other = np.tanh(self.operand(width)) if self.chance.random() < 0.6 else self.without_rows(width)
        pair = [np.tanh(self.operand(width)), other]
        self.chance.shuffle(pair)
        return self.chance.choice(self.binary)(*pair)

    def multiply(self, width):
        return self.product(self.pick(), width) + self.without_rows(width)

    def join(self, width):
        return np.concatenate([self.pick(), self.pick()], axis=-1)

    def reduce(self, width):
        reduction = self.chance.choice([np.sum, np.mean, np.var, *[np.max, np.min] * self.cell.kinks])
        value = self.pick()
        spread = value + np.linspace(0, 0.137, value.shape[-1])  # equal columns would tie
        return 0.5 * reduction(spread, axis=-1, keepdims=True)
