"""Reinforcement learning with episodes that end at any step: act with `step`, learn with `reset`.

An episode shows one of two cues at its first step only. Every action that names the cue is rewarded.
"""

import numpy as np
from common import Adam, command_line, softmax

import cuprnn

HORIZON, WORLDS, HIDDEN, END_CHANCE = 16, 32, 24, 0.2

xp, device, steps = command_line(__doc__, steps=150)
rng = np.random.default_rng(0)
one_hot = xp.eye(2, dtype="float32")

w = cuprnn.init("gru", 2, HIDDEN, device=device, seed=0)
head = xp.zeros((HIDDEN, 2), "float32")
adam = Adam([w.flat, head], rate=0.02)

state, cues, fresh = None, xp.zeros(WORLDS, "int64"), xp.ones(WORLDS, bool)
for step in range(steps):
    first_state, history = state, []
    for _ in range(HORIZON):
        cues = xp.where(fresh, xp.asarray(rng.integers(2, size=WORLDS)), cues)
        seen = one_hot[cues] * fresh[:, None]
        y_t, state = cuprnn.step(w, seen, state, reset=fresh)
        action = (xp.asarray(rng.random(WORLDS)) < softmax(xp, y_t @ head)[:, 1]).astype("int64")
        history.append((seen, fresh, action, (action == cues).astype("float32")))
        fresh = xp.asarray(rng.random(WORLDS) < END_CHANCE)
    x, reset, actions, rewards = (xp.stack(column) for column in zip(*history, strict=True))

    # One call replays the whole rollout. No state and no gradient crosses a reset.
    y, _, tape = cuprnn.forward(w, x, first_state, reset=reset)
    advantages = (rewards - rewards.mean()) / rewards.size
    dscores = (softmax(xp, y @ head) - one_hot[actions]) * advantages[..., None]
    dw, _, _ = cuprnn.backward(tape, dscores @ head.T, need="w")
    adam.update([dw.flat, y.reshape(-1, HIDDEN).T @ dscores.reshape(-1, 2)])

    if step % 50 == 0 or step == steps - 1:
        print(f"step {step}: mean reward {float(rewards.mean()):.3f}")
