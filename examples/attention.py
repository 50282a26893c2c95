"""Learn to reverse strings of digits, with an encoder and a decoder that attends to it.

The decoder is one cell: a table look-up, attention, a GRU and a classifier. In training it reads the right
digits. In the test it reads its own, and the same call writes each whole string.
"""

import numpy as np
from common import Adam, Array, command_line, softmax

import cuprnn
from cuprnn import cells

DIGITS, LONGEST, HIDDEN, BATCH = 10, 8, 32, 64
START, OWN = DIGITS, -1  # what x holds in place of the digit before


class Decoder(cuprnn.Cell):
    states = ("scores", "h")

    def state_sizes(self, inputs: int, hidden: int) -> tuple[int, int]:
        return DIGITS, hidden

    def parameters(self, inputs: int, hidden: int) -> dict:
        core = cells.GRU().parameters(hidden, hidden)
        return {"E": (DIGITS + 1, hidden), "core": core, "K": (hidden, hidden), "head": (DIGITS, 2 * hidden)}

    def given(self, inputs: int, hidden: int) -> dict:
        return {"memory": ("S", hidden), "padding": ("S",)}

    def step(self, w: dict, x: Array, scores: Array, h: Array, *, memory: Array, padding: Array) -> tuple:
        digit = np.where(x[:, 0] == OWN, np.argmax(scores, axis=-1), x[:, 0].astype(int))
        h = cells.GRU().step(w["core"], w["E"][digit], h)
        matches = np.einsum("bsh,bh->bs", memory @ w["K"].T, h)
        weights = cells.tap("weights", cells.softmax(np.where(padding, -np.inf, matches)))
        context = np.einsum("bs,bsh->bh", weights, memory)
        return np.concatenate([h, context], axis=-1) @ w["head"].T, h


xp, device, steps = command_line(__doc__, steps=300)
rng = np.random.default_rng(0)

encoder = cuprnn.init("gru", DIGITS, HIDDEN, bidirectional=True, merge="sum", device=device, seed=0)
decoder = cuprnn.init(Decoder(), 1, HIDDEN, device=device, seed=1)
adam, one_hot = Adam([encoder.flat, decoder.flat], rate=0.02), xp.eye(DIGITS, dtype="float32")


def draw_batch() -> tuple[Array, Array, np.ndarray]:
    """Strings and their reverses, each (T, B), and their lengths."""
    strings = [rng.integers(DIGITS, size=length) for length in rng.integers(2, LONGEST + 1, BATCH)]
    source, lengths = cuprnn.pad_sequence(strings)
    return xp.asarray(source), xp.asarray(cuprnn.pad_sequence([each[::-1] for each in strings])[0]), lengths


def encode(source: Array, lengths: np.ndarray) -> tuple[dict[str, Array], cuprnn.Tape]:
    memory, _, tape = cuprnn.forward(encoder, one_hot[source], lengths=lengths)
    padding = xp.asarray(np.arange(len(source)) >= lengths[:, None], "float32")
    return {"memory": memory.swapaxes(0, 1), "padding": padding}, tape


def after_start(digits: Array) -> Array:
    """The decoder's x."""
    return xp.concatenate([xp.full_like(digits[:1], START), digits[:-1]])[..., None].astype("float32")


for step in range(steps):
    source, target, lengths = draw_batch()
    given, encoded = encode(source, lengths)
    scores, _, decoded = cuprnn.forward(decoder, after_start(target), lengths=lengths, given=given)

    dscores = (softmax(xp, scores) - one_hot[target]) / int(lengths.sum())  # the padding's is ignored
    ddecoder, _, _, dgiven = cuprnn.backward(decoded, dscores)
    dencoder, _, _ = cuprnn.backward(encoded, dgiven["memory"].swapaxes(0, 1))
    adam.update([dencoder.flat, ddecoder.flat])

    if step % 50 == 0:  # at the padding, both are 0
        print(f"step {step}: digits that are wrong: {int((scores.argmax(axis=-1) != target).sum())}")

source, target, lengths = draw_batch()
given, x = encode(source, lengths)[0], after_start(xp.full_like(target, OWN))
(scores, weights), _ = cuprnn.infer(decoder, x, lengths=lengths, given=given, output=("scores", "weights"))

written, first = scores.argmax(axis=-1), slice(lengths[0])
print(f"{source[first, 0]} became {written[first, 0]}, by attending to {weights[first, 0].argmax(axis=-1)}")
print(f"share of strings without a mistake: {float((written == target).all(axis=0).mean()):.3f}")
