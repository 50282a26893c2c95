"""Forecast a signal ten steps ahead: Adam, gradient clipping and truncated backpropagation."""

import numpy as np
from common import Adam, command_line

import cuprnn

WINDOW, BATCH, HIDDEN, AHEAD, MAX_NORM = 32, 16, 48, 10, 1.0

xp, device, steps = command_line(__doc__, steps=600)
rng = np.random.default_rng(0)

# BATCH long signals, each a noisy wave with a pitch of its own: (time, BATCH, 1).
time = np.arange(steps * WINDOW + AHEAD)[:, None, None]
waves = np.sin(time * rng.uniform(0.1, 0.4, (BATCH, 1)))
signal = xp.asarray(waves + rng.normal(0, 0.05, waves.shape), "float32")

w = cuprnn.init("lstm", 1, HIDDEN, device=device, seed=0)
w.gate("bias_ih_l0", "f")[...] = 1  # start out remembering
head = xp.zeros((HIDDEN, 1), "float32")
adam = Adam([w.flat, head], rate=0.01)

state = None
for step in range(steps):
    start = step * WINDOW
    x, target = signal[start : start + WINDOW], signal[start + AHEAD : start + AHEAD + WINDOW]

    # The state goes on from window to window, and its gradient does not: that is the truncation.
    y, state, tape = cuprnn.forward(w, x, state)
    error = y @ head - target
    dforecast = 2 * error / error.size
    dw, _, _ = cuprnn.backward(tape, dforecast @ head.T, need="w")
    gradients = [dw.flat, y.reshape(-1, HIDDEN).T @ dforecast.reshape(-1, 1)]

    norm = sum((gradient**2).sum() for gradient in gradients) ** 0.5
    adam.update([gradient * (MAX_NORM / xp.maximum(norm, MAX_NORM)) for gradient in gradients])

    if step % 100 == 0 or step == steps - 1:
        print(f"step {step}: mean squared error {float((error**2).mean()):.4f}")
