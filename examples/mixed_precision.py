"""Train in float16 on float32 weights, with a loss scale that adapts.

The task is to tell whether a sequence's sum is positive. bfloat16 has the range of float32, so with it
the loss scale can be left out.
"""

import numpy as np
from common import Adam, classify, command_line

import cuprnn

LENGTH, BATCH, HIDDEN = 20, 128, 32

xp, device, steps = command_line(__doc__, steps=200)
rng = np.random.default_rng(0)

w = cuprnn.init("lstm", 1, HIDDEN, device=device, seed=0)  # small updates would vanish in half weights
dw = cuprnn.Weights.zeros(w.spec, device=device)
head = xp.zeros((HIDDEN, 2), "float32")
adam = Adam([w.flat, head], rate=0.01)

loss_scale = 1024.0  # lifts small gradients into float16's range
for step in range(steps):
    x = xp.asarray(rng.standard_normal((LENGTH, BATCH, 1)).astype("float16"))
    labels = (x.astype("float32").sum(axis=(0, 2)) > 0).astype("int32")

    y, _, tape = cuprnn.forward(w.to(dtype="float16"), x, output="last")
    accuracy, dy, dhead = classify(xp, y.astype("float32"), head, labels)
    dw.flat = 0
    cuprnn.backward(tape, (dy * loss_scale).astype("float16"), into=dw, scale=1 / loss_scale, need="w")

    if xp.isfinite(dw.flat).all():
        adam.update([dw.flat, dhead])
        loss_scale *= 2 ** (1 / 100)
    else:  # it overflowed: skip this step
        loss_scale /= 2

    if step % 50 == 0 or step == steps - 1:
        print(f"step {step}: loss scale {loss_scale:.0f}, accuracy {accuracy:.3f}")
