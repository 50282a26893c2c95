"""Tag every token of ragged batches with a bidirectional GRU.

A token's tag says whether the token before it, the one after it, both or neither are even. No single
direction can tell.
"""

import numpy as np
from common import Adam, classify, command_line

import cuprnn

TOKENS, TAGS, WIDTH, HIDDEN, BATCH = 20, 4, 16, 32, 32

xp, device, steps = command_line(__doc__, steps=200)
rng = np.random.default_rng(0)


def tags_of(sentence: np.ndarray) -> np.ndarray:
    even = np.pad(sentence % 2 == 0, 1)
    return even[:-2] + 2 * even[2:]


embedding = xp.asarray(rng.standard_normal((TOKENS, WIDTH)), "float32")
gru = cuprnn.layers.GRU(WIDTH, HIDDEN, bidirectional=True, device=device, seed=0)
head = xp.zeros((2 * HIDDEN, TAGS), "float32")
adam = Adam([embedding, gru.weights.flat, head], rate=0.02)

for step in range(steps):
    sentences = [rng.integers(TOKENS, size=length) for length in rng.integers(1, 25, BATCH)]

    # Packed data has no padding, so neither the loss nor the embedding needs a mask.
    tokens = cuprnn.pack_sequence(sentences)
    tags = cuprnn.pack_sequence([tags_of(sentence) for sentence in sentences])
    ids = xp.asarray(tokens.data)

    y, _ = gru(tokens._replace(data=embedding[ids]))
    accuracy, dy, dhead = classify(xp, y.data, head, xp.asarray(tags.data))
    gru.zero_grad()
    dx, _ = gru.backward(y._replace(data=dy))
    dembedding = xp.zeros_like(embedding)
    xp.add.at(dembedding, ids, dx.data)
    adam.update([dembedding, gru.grad.flat, dhead])

    if step % 50 == 0 or step == steps - 1:
        print(f"step {step}: accuracy {accuracy:.3f}")
