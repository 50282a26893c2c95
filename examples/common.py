"""What the examples share: their command line, Adam, and a linear classifier on top of y."""

import argparse
from typing import Any

import numpy as np

Array = Any  # NumPy's or CuPy's


def command_line(description: str | None, steps: int) -> tuple[Any, str, int]:
    """The array module, the device and the number of steps."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=steps)
    options = parser.parse_args()
    if options.device == "cpu":
        return np, options.device, options.steps
    import cupy

    return cupy, options.device, options.steps


class Adam:
    """Updates arrays in place. All of a stack's weights are one array, `w.flat`."""

    def __init__(self, parameters: list[Array], rate: float) -> None:
        self.parameters, self.rate, self.count = parameters, rate, 0
        self.moments = [(0 * parameter, 0 * parameter) for parameter in parameters]

    def update(self, gradients: list[Array]) -> None:
        self.count += 1
        for parameter, gradient, (m, v) in zip(self.parameters, gradients, self.moments, strict=True):
            m[...] = 0.9 * m + 0.1 * gradient
            v[...] = 0.999 * v + 0.001 * gradient**2
            m_hat, v_hat = m / (1 - 0.9**self.count), v / (1 - 0.999**self.count)
            parameter -= self.rate * m_hat / (v_hat**0.5 + 1e-8)


def softmax(xp: Any, scores: Array) -> Array:
    exponentials = xp.exp(scores - scores.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def classify(xp: Any, y: Array, head: Array, labels: Array) -> tuple[float, Array, Array]:
    """Score the rows of y with `head`. Returns the accuracy, and the mean cross-entropy's dy and dhead."""
    probabilities = softmax(xp, y @ head)
    dscores = (probabilities - xp.eye(head.shape[1], dtype="float32")[labels]) / len(y)
    return float((probabilities.argmax(axis=1) == labels).mean()), dscores @ head.T, y.T @ dscores
