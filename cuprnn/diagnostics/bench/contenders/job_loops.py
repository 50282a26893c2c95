"""Ten training and inference loops as people write them in PyTorch. Their batches change as real ones do."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from cuprnn.diagnostics.bench.contenders.pytorch import Layer, Tensor
from cuprnn.diagnostics.bench.shapes import shrunk

if TYPE_CHECKING:
    from torch.nn import Module


class Job(NamedTuple):
    """`step` runs `steps` times in a pass. The rest is for checking `layer` as the job calls it."""

    step: Callable[[], object]
    steps: int
    layer: Layer
    batch: int
    trains: bool = True
    autocast: bool = False


@dataclass
class Bench:
    """What a job is built from. `layers` has the classes `LSTM` and `GRU`."""

    torch: ModuleType
    layers: ModuleType
    device: str
    sizes: random.Random = field(default_factory=random.Random)

    def n(self, size: int) -> int:
        return shrunk(size) if self.device == "cpu" else size

    def lstm(self, inputs: int, hidden: int, layers: int = 1, **options: object) -> Layer:
        return self.layers.LSTM(self.n(inputs), self.n(hidden), layers, **options).to(self.device)

    def gru(self, inputs: int, hidden: int, **options: object) -> Layer:
        return self.layers.GRU(self.n(inputs), self.n(hidden), **options).to(self.device)

    def normal(self, *sizes: int) -> Tensor:
        return self.torch.randn([self.n(size) if size > 1 else 1 for size in sizes], device=self.device)

    def tokens(self, vocabulary: int, *sizes: int) -> Tensor:
        return self.torch.randint(vocabulary, sizes, device=self.device)

    def updater(self, *modules: "Module") -> Callable[[Tensor], None]:
        """A function that takes one step of Adam down a loss."""
        parameters = [each for module in modules for each in module.to(self.device).parameters()]
        optimizer = self.torch.optim.Adam(parameters, fused=True)

        def update(loss: Tensor) -> None:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        return update


def tagger(bench: Bench) -> Job:
    """Unsorted sentences of log-normal length, packed."""
    nn, batch, words, tags = bench.torch.nn, bench.n(32), 9000, 17
    layer = bench.lstm(100, 200, 2, bidirectional=True, batch_first=True, dropout=0.3)
    embedding, head = nn.Embedding(words, layer.input_size), nn.Linear(2 * layer.hidden_size, tags)
    update, packing = bench.updater(embedding, layer, head), nn.utils.rnn

    def step() -> None:
        lengths = [min(bench.n(110), 1 + int(bench.sizes.lognormvariate(2.8, 0.6))) for _ in range(batch)]
        x = embedding(bench.tokens(words, batch, max(lengths)))
        packed = packing.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, _ = packing.pad_packed_sequence(layer(packed)[0], batch_first=True)
        update(nn.functional.cross_entropy(head(y).flatten(0, 1), bench.tokens(tags, batch * max(lengths))))

    return Job(step, 150, layer, batch)


def token_batches(bench: Bench) -> Job:
    """About 4,000 tokens in a batch, so that T and B both change."""
    layer = bench.lstm(256, 256, 2, bidirectional=True)
    update = bench.updater(layer)

    def step() -> None:
        steps = bench.sizes.randint(8, 120)
        update(_mean_square(layer(bench.normal(steps, 4000 // steps, 256))[0]))

    return Job(step, 150, layer, bench.n(64))


def speech(bench: Bench) -> Job:
    """Utterances of changing length, under autocast."""
    layer = bench.lstm(160, 320, 3, bidirectional=True)
    update, kind = bench.updater(layer), bench.device.partition(":")[0]

    def step() -> None:
        with bench.torch.autocast(kind, bench.torch.bfloat16):
            y, _ = layer(bench.normal(bench.sizes.randint(100, 500), 16, 160))
        update(_mean_square(y.float()))

    return Job(step, 40, layer, bench.n(16), autocast=True)


def word_lm(bench: Bench) -> Job:
    """Truncated backpropagation, with the state carried from batch to batch."""
    nn, words, steps, batch = bench.torch.nn, bench.n(10_000), bench.n(35), bench.n(20)
    layer, state = bench.lstm(650, 650, 2, dropout=0.5), None
    embedding, head = nn.Embedding(words, layer.input_size), nn.Linear(layer.hidden_size, words)
    update = bench.updater(embedding, layer, head)

    def step() -> None:
        nonlocal state
        y, (h, c) = layer(embedding(bench.tokens(words, steps, batch)), state)
        state = h.detach(), c.detach()
        update(nn.functional.cross_entropy(head(y).flatten(0, 1), bench.tokens(words, steps * batch)))

    return Job(step, 150, layer, batch)


def forecast(bench: Bench) -> Job:
    """A small model that reads its last output only."""
    layer = bench.lstm(7, 64, 2, batch_first=True)
    head = bench.torch.nn.Linear(layer.hidden_size, 1)
    update = bench.updater(layer, head)

    def step() -> None:
        y, _ = layer(bench.normal(64, 96, 7))
        update(_mean_square(head(y[:, -1])))

    return Job(step, 200, layer, bench.n(64))


def attention_decoder(bench: Bench) -> Job:
    """One call for each step, whose input depends on the state before it."""
    torch, batch, hidden = bench.torch, bench.n(64), bench.n(256)
    layer = bench.layers.GRU(2 * hidden, hidden)
    update = bench.updater(layer)

    def step() -> None:
        memory, h = bench.normal(64, 30, 256), torch.zeros(1, batch, hidden, device=bench.device)
        loss: Any = 0
        for word in bench.normal(25, 64, 256):
            attention = (memory @ h[0, :, :, None]).softmax(1)
            y, h = layer(torch.cat([word, (attention * memory).sum(1)], dim=1)[None], h)
            loss = loss + _mean_square(y)
        update(loss)

    return Job(step, 25, layer, batch)


def rollout(bench: Bench) -> Job:
    """A policy that acts: one step at a time, whose result the host waits for."""
    layer, state = bench.lstm(512, 128), None

    def step() -> int:
        nonlocal state
        y, state = layer(bench.normal(1, 8, 512), state)
        return int(y.argmax().item())

    return Job(bench.torch.no_grad()(step), 1000, layer, bench.n(8), trains=False)


def serving(bench: Bench) -> Job:
    """One request at a time, of any length."""
    layer = bench.lstm(128, 256, 2, bidirectional=True).eval()

    def step() -> int:
        y, _ = layer(bench.normal(bench.sizes.randint(5, 600), 1, 128))
        return int(y.argmax().item())

    return Job(bench.torch.no_grad()(step), 200, layer, 1, trains=False)


def projected(bench: Bench) -> Job:
    """A speaker encoder's LSTM with projections."""
    layer = bench.lstm(80, 768, 3, proj_size=bench.n(256))
    update = bench.updater(layer)
    return Job(lambda: update(_mean_square(layer(bench.normal(160, 64, 80))[0])), 15, layer, bench.n(64))


def band_split(bench: Bench) -> Job:
    """A tiny GRU over thousands of short sequences."""
    layer = bench.gru(16, 16, bidirectional=True, batch_first=True)
    update = bench.updater(layer)
    return Job(lambda: update(_mean_square(layer(bench.normal(5000, 33, 16))[0])), 100, layer, bench.n(5000))


def _mean_square(y: Tensor) -> Tensor:
    return y.square().mean()


JOBS: dict[str, Callable[[Bench], Job]] = {
    job.__name__: job
    for job in (
        *(tagger, token_batches, speech, word_lm, forecast),
        *(attention_decoder, rollout, serving, projected, band_split),
    )
}
