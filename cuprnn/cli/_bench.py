"""`cuprnn bench`."""

from pathlib import Path
from typing import Any

import click

import cuprnn
from cuprnn import _arrays
from cuprnn.cli._targets import NEW_FILE, checked_target, force_option
from cuprnn.diagnostics.bench import plot as plotting
from cuprnn.diagnostics.bench import report as reports
from cuprnn.diagnostics.bench import shapes
from cuprnn.diagnostics.bench.shapes import Floor, Shape
from cuprnn.diagnostics.bench.suites.layers import CONTENDERS
from cuprnn.diagnostics.bench.suites.options import OPTIONS
from cuprnn.diagnostics.bench.suites.suite import Settings, Suite
from cuprnn.diagnostics.bench.table import Table
from cuprnn.spec import GATE_LETTERS

_COUNT = click.IntRange(min=1)
_POSITIVE = click.FloatRange(min=0, min_open=True, max=1e9)
_CONTENDER = click.Choice(list(CONTENDERS))


@click.command("bench", short_help="Time the back ends against cuDNN and PyTorch.")
@click.option("-s", "--shape", "names", multiple=True, metavar="NAME", help="A shipped shape; see --list.")
@click.option(
    "-p", "--precision", "precisions", multiple=True, type=click.Choice([*shapes.PRECISIONS, "all"])
)
@click.option("-m", "--mode", "modes", multiple=True, type=click.Choice(["infer", "train"]))
@click.option("-c", "--contender", "contenders", multiple=True, type=_CONTENDER, help="Run only these.")
@click.option("--without", multiple=True, type=_CONTENDER, metavar="CONTENDER", help="Leave these out.")
@click.option("--cell", type=click.Choice(list(GATE_LETTERS)), help="Own shape: the cell.  [lstm]")
@click.option("--input", type=_COUNT, metavar="I", help="Own shape: the input size.  [H]")
@click.option("--hidden", type=_COUNT, metavar="H", help="Own shape: the hidden size.  [64]")
@click.option("--batch", type=_COUNT, metavar="B", help="Own shape: the sequences.  [16]")
@click.option("--steps", type=_COUNT, metavar="T", help="Own shape: the steps.  [32]")
@click.option("--layers", type=_COUNT, metavar="L", help="Own shape: the layers.  [1]")
@click.option("--bidirectional", is_flag=True, help="Own shape: both directions.")
@click.option("--ragged", is_flag=True, help="Own shape: lengths from T down to T/2.")
@click.option("--steps-factor", "factors", multiple=True, type=_POSITIVE, metavar="X",
              help="Multiply every T. Two or more show how time and memory grow.")  # fmt: skip
@click.option("--options", is_flag=True, help="Time the options, and a PyTorch loop.")
@click.option("--option", "some_options", multiple=True, type=click.Choice(list(OPTIONS)),
              metavar="NAME", help=f"Only this one: {', '.join(OPTIONS)}.")  # fmt: skip
@click.option("--stream", is_flag=True, help="Time single steps of a Stream against torch.nn.")
@click.option("--calls", is_flag=True, help="Time the host's share of a small call, by interface.")
@click.option("--extremes", is_flag=True, help="Time ten very large and very small shapes.")
@click.option("--jobs", is_flag=True, help="Time ten whole PyTorch jobs against torch.nn.")
@click.option("--changing", is_flag=True, help="Time calls with a new T, lengths or scale, and planning.")
@click.option("--cells", is_flag=True, help="Time own cells, an ensemble and checkpoints.")
@click.option("--frameworks", is_flag=True, help="Time JAX, cell modules, vmap and a PPO update.")
@click.option("--cpu", is_flag=True, help="Time the CPU back end against ONNX Runtime and torch.nn.")
@click.option("--only", multiple=True, metavar="NAME", help="Only this job, cell or part; see --list.")
@click.option("--threads", multiple=True, type=_COUNT, metavar="N", help="For --cpu.  [1 and 2]")
@click.option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.  [a GPU if there is one]")
@click.option(
    "--seconds", type=_POSITIVE, metavar="S", help="How long to repeat each contender.  [by the suite]"
)
@click.option("--floor", type=(_POSITIVE, _POSITIVE), default=tuple(Floor()), metavar="TFLOPS US",
              show_default=True, help="The GPU's float16 rate and quickest step (an H100's).")  # fmt: skip
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--markdown", is_flag=True, help="Print Markdown.")
@click.option("--save", "save_as", type=NEW_FILE, help="Also keep the JSON here, updated as results come.")
@click.option("--plot", "plot_as", type=NEW_FILE, help="Draw the speed-ups in this .png, .svg or .pdf.")
@force_option
@click.option("--from", "saved", multiple=True, type=click.Path(exists=True, dir_okay=False, path_type=Path),
              help="Time nothing: show these saved results.")  # fmt: skip
@click.option(
    "--list", "list_shapes", is_flag=True, help="List the shapes, and the names for --only, of a suite."
)
def bench_command(
    as_json: bool,
    markdown: bool,
    save_as: str | None,
    plot_as: str | None,
    force: bool,
    saved: tuple[Path, ...],
    list_shapes: bool,
    **choices: Any,
) -> None:
    """Time inference and training on sixteen shapes of real models, or on your own.

    The contenders are this package's back ends through the public calls (auto, fused, cudnn, reference),
    its PyTorch module (cuprnn.torch; inline keeps backward on the calling thread), torch.nn, and cuDNN
    itself: called directly on ready buffers (standard, static, small_h) and replayed from a CUDA graph
    (graph). Each result is checked against float64 first. A time runs from the call until the device has
    finished, so it includes the host's share.

    The flags from --options to --cpu choose other suites. Filters can be repeated. Without a GPU a small
    shape runs on the CPU. The exit status is 1 if a contender failed.
    """
    from cuprnn.diagnostics.bench import registry

    if as_json and markdown:
        raise click.UsageError("--json and --markdown exclude each other; --save keeps the JSON")
    choices["options"] |= bool(choices["some_options"])
    flagged = [name for name in registry.SUITES if choices.pop(name, False)]
    chosen = {name: registry.SUITES[name] for name in flagged or ["shapes"]}
    if list_shapes:
        for suite in chosen.values():
            _show(list(registry.listing(suite)), markdown)
        return
    save = None if save_as is None else checked_target(save_as, force)  # with --force, it may merge in place
    plot = None if plot_as is None else checked_target(plot_as, force, *saved)
    if plot:
        plotting.format_for(plot)
        if save and save.resolve() == plot.resolve():
            raise click.UsageError("--save and --plot name the same file")
    report = reports.read(list(saved)) if saved else _run(chosen, save, choices)
    if save and saved:
        report.save(save)
    if as_json:
        click.echo(report.to_json())
    else:
        click.echo("; ".join(f"{name}: {value}" for name, value in report.machine.items()))
        _show(registry.tables(report), markdown)
    if plot:
        plotting.save(report, plot, force)
    if report.failures and not saved:
        raise click.ClickException(f"{report.failures} of the measurements failed")


def _run(chosen: dict[str, Suite], save: Path | None, choices: dict[str, Any]) -> reports.Report:
    named_device = choices.pop("device")
    _check_filters(chosen, named_device, choices)
    device = "cpu" if "cpu" in chosen else _device(named_device)
    settings = {flag: _settings(flag, suite, device, choices) for flag, suite in chosen.items()}
    with _arrays.on_device(device):
        report = reports.Report(reports.describe_machine(device))
        for flag, suite in chosen.items():
            for case, outcomes in suite.run(settings[flag]):
                report.cases[case] = outcomes
                times = (
                    f"{name} {outcome.seconds * 1e3:.3g} ms" if outcome.seconds else f"{name} FAILED"
                    for name, outcome in outcomes.items()
                    if outcome.status != "skipped"
                )
                subject = " ".join(filter(None, (case.shape.name, case.option, case.precision, case.mode)))
                click.echo(f"{subject}: {', '.join(times)}", err=True)
                if save:
                    report.save(save)
    return report


def _check_filters(chosen: dict[str, Suite], device: str | None, choices: dict[str, Any]) -> None:
    flags = " and ".join(f"--{suite}" for suite in chosen)
    if (choices["contenders"] or choices["without"]) and set(chosen) - {"shapes", "extremes"}:
        raise click.UsageError(f"--contender and --without do not apply to {flags}")
    if "cpu" in chosen and (len(chosen) > 1 or device not in (None, "cpu")):
        raise click.UsageError("--cpu runs by itself, and on the CPU")
    if choices["threads"] and "cpu" not in chosen:
        raise click.UsageError("--threads applies to --cpu only")
    rows = [row for suite in chosen.values() for row in suite.rows]
    if unknown := [name for name in choices["only"] if name not in rows]:
        known = f"there are {', '.join(rows)}" if rows else "this suite takes --shape"
        raise click.BadParameter(f"no {unknown[0]!r}; {known}", param_hint="--only")


def _device(named: str | None) -> str:
    try:
        return _arrays.as_device(named or "cuda")
    except cuprnn.Unsupported as error:
        if named:
            raise
        click.echo(f"Running on the CPU: {error}", err=True)
        return "cpu"


def _settings(flag: str, usual: Suite, device: str, choices: dict[str, Any]) -> Settings:
    """A choice that is no field of `Settings` describes the shapes."""
    given = {name: value for name, value in choices.items() if value}
    fields = {name: given.pop(name) for name in given.keys() & Settings._fields}
    if "all" in fields.get("precisions", ()):
        fields["precisions"] = shapes.PRECISIONS
    chosen = _shapes(flag, usual, device, given.pop("names", ()), given)
    precisions = ["float32"] if device == "cpu" else usual.precisions
    return Settings(device, chosen, precisions, usual.modes, usual.seconds)._replace(**fields)


def _shapes(flag: str, usual: Suite, device: str, names: tuple[str, ...], own: dict[str, Any]) -> list[Shape]:
    shipped = shapes.shipped() | shapes.EXTREMES | {shape.name: shape for shape in usual.shapes}
    if unknown := [name for name in names if name not in shipped]:
        raise click.BadParameter(
            f"no shape {unknown[0]!r}; there are {', '.join(shipped)}", param_hint="--shape"
        )
    chosen = [shipped[name] for name in names]
    if own:
        directions = 2 if own.pop("bidirectional", False) else 1
        own.setdefault("input", own.get("hidden", Shape("").hidden))
        chosen.append(Shape("own", directions=directions, **own))
    if chosen and not usual.shapes:
        raise click.UsageError(f"--{flag} has sizes of its own; choose among its rows with --only")
    return chosen or list(usual.on_cpu if device == "cpu" else usual.shapes)


def _show(tables: list[Table], markdown: bool) -> None:
    if markdown:
        click.echo("".join(f"\n{table.markdown()}\n" for table in tables), nl=False)
        return
    import rich.table
    from rich import box
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160  # a log has no edge to cut the figures at
    for table in tables:
        drawn = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
        for column, name in enumerate(table.header):
            drawn.add_column(name, justify="left" if column < table.labels else "right", overflow="fold")
        for row in table.rows:
            drawn.add_row(*row)
        console.print(f"\n{table.title}", style="bold")
        console.print(drawn)
        if table.caption:
            console.print(table.caption, style="dim")
