"""Write a cell in NumPy, and train four seeds of it at once.

The samples of a noisy sine come at uneven times. The cell's memory decays with the time that has passed,
which is the last column of x. It has to tell which of three frequencies it sees.
"""

import numpy as np
from common import Adam, Array, classify, command_line

import cuprnn
from cuprnn.cells import sigmoid

FREQUENCIES, STEPS, BATCH, HIDDEN, MEMBERS = np.array([0.5, 1.0, 2.0]), 24, 32, 24, 4


class TimedGRU(cuprnn.Cell):
    def parameters(self, inputs: int, hidden: int) -> dict[str, tuple[int, ...]]:
        return {"W": (2 * hidden, inputs), "R": (2 * hidden, hidden), "b": (2 * hidden,), "rate": (hidden,)}

    def initialize(self, w: dict[str, Array], rng: np.random.Generator) -> None:
        w["rate"][...] = rng.uniform(-1, 1, w["rate"].shape)

    def step(self, w: dict[str, Array], x: Array, h: Array) -> Array:
        z, n = np.split(x @ w["W"].T + h @ w["R"].T + w["b"], 2, axis=-1)
        kept = np.exp(-x[:, -1:] * np.exp(w["rate"]) * sigmoid(z))
        return kept * h + (1 - kept) * np.tanh(n)


xp, device, steps = command_line(__doc__, steps=200)
rng = np.random.default_rng(0)

w = cuprnn.init(TimedGRU(), 2, HIDDEN, ensemble=MEMBERS, device=device, seed=0)
heads = xp.zeros((MEMBERS, HIDDEN, len(FREQUENCIES)), "float32")
adam = Adam([w.flat, heads], rate=0.03)

for step in range(steps):
    labels, gaps = rng.integers(len(FREQUENCIES), size=BATCH), rng.uniform(0.1, 1, (STEPS, BATCH))
    phases = FREQUENCIES[labels] * gaps.cumsum(axis=0) + rng.uniform(0, 2 * np.pi, BATCH)
    x = xp.asarray(np.stack([np.sin(phases) + rng.normal(0, 0.1, gaps.shape), gaps], axis=-1), "float32")

    y, _, tape = cuprnn.forward(w, x, output="last")  # the members share x, and y is (E, B, H)
    scored = [classify(xp, own, head, xp.asarray(labels)) for own, head in zip(y, heads, strict=True)]
    accuracies, dy, dheads = zip(*scored, strict=True)
    dw, _, _ = cuprnn.backward(tape, xp.stack(dy))
    adam.update([dw.flat, xp.stack(dheads)])

    if step % 50 == 0 or step == steps - 1:
        each = " ".join(f"{accuracy:.2f}" for accuracy in accuracies)
        print(f"step {step}: accuracies {each}, mean {np.mean(accuracies):.3f}")
