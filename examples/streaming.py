"""Serve several live streams one frame at a time, while a caller leaves and another takes the row."""

import numpy as np
from common import command_line

import cuprnn

FEATURES, CALLERS = 40, 4

xp, device, steps = command_line(__doc__, steps=500)
frames = xp.asarray(np.random.default_rng(0).standard_normal((steps, CALLERS, FEATURES)), "float32")

w = cuprnn.init("lstm", FEATURES, 128, num_layers=2, device=device, seed=0)  # or cuprnn.load(path)
stream = cuprnn.layers.Stream(w, batch_size=CALLERS)

outputs, handover = [], steps // 2
for t, frame in enumerate(frames):
    if t == handover:
        stream.reset(2)  # row 2 starts afresh, and the others go on
    outputs.append(stream(frame))
y = xp.stack(outputs)

# Each caller gets what a run over their own frames gives.
stayed, _ = cuprnn.infer(w, frames[:, :1])
joined, _ = cuprnn.infer(w, frames[handover:, 2:3])
difference = xp.maximum(abs(y[:, :1] - stayed).max(), abs(y[handover:, 2:3] - joined).max())
print(f"{steps} steps on {stream.backend}: largest difference from whole runs {float(difference):.1e}")
