"""`cuprnn inspect`, `convert` and `run`."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from cuprnn._arrays import DTYPE_NAMES, as_device
from cuprnn.cli._targets import NEW_FILE, checked_target, force_option
from cuprnn.spec import Spec, cell_name
from cuprnn.weights import Weights, size_of

if TYPE_CHECKING:
    from cuprnn.convert import LayerInfo

_FILE = click.Path(path_type=Path, readable=False)  # the readers give better errors than click


def _parse_settings(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for setting in given:
        name, equals, text = setting.partition("=")
        if not equals:
            raise click.BadParameter(f"expected FIELD=VALUE, such as reset_after=false; got {setting!r}")
        settings[name] = text.split(",") if "," in text else text
        with contextlib.suppress(ValueError):
            settings[name] = None if text == "None" else json.loads(text.lower())
    return settings


def _choice_of_layers(command: Callable[..., None]) -> Callable[..., None]:
    layer = click.option(
        "--layer",
        "layers",
        multiple=True,
        metavar="NAME|INDEX",
        help="As `cuprnn inspect` lists it. Repeat it, or use commas, for layers that run in turn.",
    )
    override = click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="FIELD=VALUE",
        callback=_parse_settings,
        help="Replace a field of the spec, such as gate_activation=hard_sigmoid_5.",
    )
    return layer(override(command))


@click.command("inspect")
@click.argument("file", type=_FILE)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect_command(file: Path, as_json: bool) -> None:
    """List the recurrent layers in a model FILE or folder."""
    from cuprnn.convert._formats import open_file
    from cuprnn.convert._guards import one_line
    from cuprnn.convert._load import absence, layers_of, omissions

    with open_file(file) as opened:
        layers, others = layers_of(opened), list(opened.contents.tensors)
    if as_json:
        report: dict[str, Any] = {
            "file": str(file),
            "format": opened.format,
            "layers": list(map(_record, range(len(layers)), layers)),
        }
        report |= {"skipped": dict(opened.contents.skipped), "tensors": others}
        click.echo(json.dumps(report if layers else report | {"cause": absence(opened)}, indent=2))
        return
    counts = f"{_count(len(layers), 'recurrent layer')}, {_count(len(others), 'other array')}"
    click.echo(f"{file}: {opened.format} file, {counts}")
    names = [one_line(info.name) for info in layers]
    width, digits = max(map(len, names), default=0), len(str(len(layers) - 1))
    for index, (name, info) in enumerate(zip(names, layers, strict=True)):
        click.echo(f"{index:>{digits}}  {name:<{width}}  {_summary(info.spec, info.dtype.name)}")
        for remark in _remarks(info):
            click.echo(f"{'':<{digits}}    {one_line(remark)}")
    for remark in omissions(opened) if layers else [absence(opened)]:
        click.echo(one_line(remark))


@click.command("convert")
@click.argument("src", type=_FILE)
@click.argument("target", metavar="DST", type=NEW_FILE)
@_choice_of_layers
@click.option(
    "--format",
    type=click.Choice(["cuprnn", "safetensors", "npz", "onnx"]),
    help="safetensors and npz are PyTorch state dicts.  [default: npz or onnx if DST ends so, else cuprnn]",
)
@click.option("--dtype", type=click.Choice(DTYPE_NAMES), help="Cast the weights.  [default: the file's]")
@force_option
def convert_command(
    src: Path,
    target: str,
    layers: tuple[str, ...],
    overrides: dict[str, Any],
    format: str | None,
    dtype: str | None,
    force: bool,
) -> None:
    """Write recurrent weights from SRC to DST, and check that both compute the same function."""
    from cuprnn.convert._chain import save_proven
    from cuprnn.convert._save import format_for

    dst = checked_target(target, force, src)
    format = format_for(dst, format)
    (w,) = _read(src, layers, overrides, as_stack=True)
    w = w.to(dtype=dtype)
    gap = save_proven(w, dst, format)
    click.echo(f"Wrote {dst} ({format}): {_summary(w.spec, w.dtype.name)}")
    click.echo(
        f"Read back, it computes the same function: the largest difference on random input is {gap:.2g}"
    )


@click.command("run")
@click.argument("file", type=_FILE)
@click.option("--input", "x_path", type=_FILE, required=True, help="x as npy: (T, B, I), or (T, I).")
@_choice_of_layers
@click.option(
    "--output", "target", type=NEW_FILE, help="Write y here: as npz if the name ends so, else as npy."
)
@click.option("--expect", type=_FILE, help="Compare y with this npy file; exit with 1 if they differ.")
@click.option("--tolerance", type=click.FloatRange(0), default=1e-4, show_default=True, help="For --expect.")
@click.option("--batch-first", is_flag=True, help="x and y are (B, T, ·).")
@click.option("--device", default="cpu", show_default=True, help="cpu, cuda or cuda:N.")
@force_option
def run_command(
    file: Path,
    x_path: Path,
    layers: tuple[str, ...],
    overrides: dict[str, Any],
    target: str | None,
    expect: Path | None,
    tolerance: float,
    batch_first: bool,
    device: str,
    force: bool,
) -> None:
    """Run the recurrent layers of a model FILE on an input."""
    from cuprnn.convert import _chain, _npy

    output = None if target is None else checked_target(target, force, file, x_path, expect)
    device, given = as_device(device), _npy.read_array(x_path, "x")
    expected = _npy.read_array(expect, "y") if expect else None
    chain = [w.to(device) for w in _read(file, layers, overrides, as_stack=False)]
    size = chain[0].spec.input_size
    if given.ndim not in (2, 3) or given.shape[-1] != size:
        raise click.ClickException(f"{x_path}: x must be (T, B, {size}) or (T, {size}); got {given.shape}")
    dtype = "float64" if "float64" in (given.dtype.name, *(w.dtype.name for w in chain)) else "float32"
    x = _with_batch(given, batch_first).astype(dtype)
    batched = _chain.run(chain, x, batch_first)
    y = batched if given.ndim == 3 else batched.squeeze(-3 if batch_first else -2)
    click.echo(
        f"y: shape {y.shape}, {y.dtype.name}" + (f", from {y.min():.4g} to {y.max():.4g}" if y.size else "")
    )
    if output:
        click.echo(f"Wrote {output} ({_npy.write_array(output, y, 'y')})")
    if expected is None:
        return
    wanted = _with_batch(expected, batch_first)  # a batch of one may be left out on either side
    gap = _chain.difference(batched, wanted)
    if gap <= tolerance:
        click.echo(f"y matches {expect}: the largest difference is {gap:.2g}")
        return
    problem = f"the largest difference is {gap:.2g}" if np.isfinite(gap) else "there is NaN or infinity"
    problem = problem if batched.shape == wanted.shape else f"that has shape {expected.shape}"
    cause = _chain.suspect(chain, x, wanted, batch_first, tolerance)
    verdict = f"What fits: {cause}" if cause else "None of the usual suspects fits"
    raise click.ClickException(f"y does not match {expect}: {problem}. {verdict}")


def _with_batch(a: np.ndarray, batch_first: bool) -> np.ndarray:
    return np.expand_dims(a, 0 if batch_first else 1) if a.ndim == 2 else a


def _read(path: Path, layers: tuple[str, ...], overrides: dict[str, Any], *, as_stack: bool) -> list[Weights]:
    from cuprnn.convert import _load, _select
    from cuprnn.convert._formats import open_file
    from cuprnn.convert._guards import one_line

    with open_file(path) as file:
        choice = _select.from_text(layers, [info.name for info in _load.layers_of(file)])
        chosen = _load.choose_layers(file, choice, overrides)
        infos = [info for _, info in chosen]
        (_load.check_stack if as_stack else _load.check_chain)(file, infos)
        chain = [_load.read_layer(file, index, info) for index, info in chosen]
    for doubt in _load.guesses(infos, "--set ") + (_load.omissions(file) if choice is None else []):
        click.echo(f"Warning: {one_line(doubt)}", err=True)
    return [_select.stacked(chain)] if as_stack else chain


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _summary(spec: Spec, dtype: str) -> str:
    defaults = {name: field.default for name, field in spec.__dataclass_fields__.items()}
    variant = [
        name if value is True else f"{name}={value}"
        for name, value in list(vars(spec).items())[3:]
        if value != defaults[name]
    ]
    return ", ".join([f"{cell_name(spec)} {spec.input_size} -> {spec.hidden_size}", *variant, dtype])


def _remarks(info: "LayerInfo") -> list[str]:
    from cuprnn.convert._load import assumed_value

    return [
        *(f"assumed {name}={assumed_value(info, name)}: {why}" for name, why in info.assumed.items()),
        *(f"unsupported {name}: {why}" for name, why in info.unsupported.items()),
        *(f"note: {note}" for note in info.notes),
    ]


def _record(index: int, info: "LayerInfo") -> dict[str, Any]:
    return {
        "index": index,
        "name": info.name,
        "spec": vars(info.spec) | {"cell": cell_name(info.spec)},
        "dtype": info.dtype.name,
        "parameters": size_of(info.spec),
        "assumed": dict(info.assumed),
        "unsupported": dict(info.unsupported),
        "notes": info.notes,
    }
