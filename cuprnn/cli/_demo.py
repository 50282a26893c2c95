"""`cuprnn demo`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

import cuprnn
from cuprnn import _arrays

if TYPE_CHECKING:
    from cuprnn.diagnostics.demo.model import CharacterModel

_SECONDS = 40  # keeps the whole demo under a minute on a slow machine
_REPORTS = 5
_SAMPLE_LENGTH = 400


@click.command("demo")
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Learn this file instead of Python's documentation topics.",
)
@click.option(
    "--encoding", default="utf-8", show_default=True, help="That of --text, such as utf-16 or cp1252."
)
@click.option("--device", help="cpu, cuda or cuda:N.  [default: the GPU if there is one]")
@click.option(
    "--steps",
    type=click.IntRange(1),
    help=f"Training steps.  [default: by device, ending after {_SECONDS} s]",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Fixes the whole run.")
def demo_command(text: Path | None, encoding: str, device: str | None, steps: int | None, seed: int) -> None:
    """Train a character model and let it write."""
    from threadpoolctl import threadpool_limits

    from cuprnn.diagnostics.demo import corpus as texts
    from cuprnn.diagnostics.demo.model import CPU_RECIPE, GPU_RECIPE, CharacterModel

    corpus = texts.Corpus(texts.read_text(text, encoding) if text else texts.python_topics())
    device = _best_device() if device is None else _arrays.as_device(device)
    recipe = CPU_RECIPE if device == "cpu" else GPU_RECIPE
    source = click.format_filename(text) if text else "Python's documentation topics"
    click.echo(f"Text:  {source}, {len(corpus.training):,} characters and {len(corpus.held_out):,} held out")
    click.echo(f"Model: LSTM, {recipe.num_layers} x {recipe.hidden_size} units, on {device}")
    click.echo(f"Loss is in bits per character. Letter frequencies alone give {corpus.baseline():.2f}.\n")
    try:
        # Products this small gain little from BLAS threads, which stall each other on a busy machine.
        with _arrays.on_device(device), threadpool_limits(1, "blas"):
            model = CharacterModel(corpus, recipe, device, seed)
            _train(model, steps or recipe.steps, _SECONDS if steps is None else float("inf"))
            sample = model.sample(_SAMPLE_LENGTH)
    except Exception as error:  # a broken CUDA installation raises errors of many kinds
        if device == "cpu" or isinstance(error, OSError):
            raise
        raise cuprnn.Error(f"the GPU failed ({error}). Run `cuprnn check`, or pass --device cpu") from error
    click.echo(f"\nA sample:\n\n{_printable(sample)}")


def _best_device() -> str:
    try:
        return _arrays.as_device("cuda")
    except cuprnn.Unsupported:
        click.echo("There is no usable GPU (`cuprnn check` says why), so this runs on the CPU.")
        return "cpu"


def _train(model: "CharacterModel", steps: int, seconds: float) -> None:
    from rich.progress import Progress

    started, every = time.monotonic(), -(-steps // _REPORTS)
    with Progress() as progress:
        bar = progress.add_task("training", total=steps)
        for step, loss in enumerate(model.train(steps), 1):
            progress.update(bar, advance=1, description=f"training, loss {loss:.2f}")
            out_of_time = time.monotonic() - started > seconds
            if step % every == 0 or step == steps or out_of_time:
                report = (
                    f"step {step:>5}   training loss {loss:.2f}   held-out loss {model.held_out_loss():.2f}"
                )
                progress.console.print(report, highlight=False)
            if out_of_time:
                break
    ending = f" It was cut short: --steps {steps} runs to the end." if step < steps else ""
    click.echo(f"Training took {time.monotonic() - started:.0f} s on the {model.backend} back end.{ending}")


def _printable(text: str) -> str:
    """Without what the terminal would obey."""
    return "".join(symbol if symbol.isprintable() or symbol in "\n\t" else " " for symbol in text)
