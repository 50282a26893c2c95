"""What `cuprnn inspect`, `convert` and `run` do and print."""

import dataclasses
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from cuprnn._arrays import as_device
from cuprnn.cli._targets import checked_target
from cuprnn.convert._assemble import variations
from cuprnn.convert._formats import open_file
from cuprnn.convert._found import LayerInfo
from cuprnn.convert._guards import one_line
from cuprnn.convert._load import absence, assumed_value, guesses, layers_of, omissions, read_model
from cuprnn.convert._pick import Model
from cuprnn.convert._proof import TOLERANCE, save_proven
from cuprnn.convert._run import arrays, table
from cuprnn.convert._run.call import FileCall, difference, spelled
from cuprnn.convert._run.suspects import suspect
from cuprnn.convert._save import format_for
from cuprnn.convert._select import Choice
from cuprnn.convert._wiring import Wiring, listing
from cuprnn.spec import Spec, cell_name
from cuprnn.stack import parts_in
from cuprnn.weights import size_of


def inspect_file(file: Path, as_json: bool) -> None:
    with open_file(file) as opened:
        layers, others = layers_of(opened), list(opened.contents.tensors)
    if as_json:
        report = {
            "file": str(file),
            "format": opened.format,
            "layers": list(map(_record, range(len(layers)), layers)),
            "skipped": dict(opened.contents.skipped),
            "tensors": others,
        }
        click.echo(json.dumps(report if layers else report | {"cause": absence(opened)}, indent=2))
        return
    counts = f"{_count(len(layers), 'recurrent layer')}, {_count(len(others), 'other array')}"
    click.echo(f"{file}: {opened.format} file, {counts}")
    names = [one_line(info.name) for info in layers]
    width, digits = max(map(len, names), default=0), len(str(len(layers) - 1))
    for index, (name, info) in enumerate(zip(names, layers, strict=True)):
        click.echo(f"{index:>{digits}}  {name:<{width}}  {_summary(info.spec, info.dtype.name)}")
        for remark in (*_surroundings(index, layers), *_remarks(info)):
            click.echo(f"{'':<{digits}}    {one_line(remark)}")
    for remark in omissions(opened) if layers else [absence(opened)]:
        click.echo(one_line(remark))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _surroundings(index: int, layers: Sequence[LayerInfo]) -> list[str]:
    wiring = layers[index].wiring
    feeders = listing(repr(layers[source].name) for source in wiring.sources or ())
    lines = {
        "fed by": feeders or ("the model's input" if wiring.sources == () and index else ""),
        "between" if feeders else "before": listing(wiring.before),
        **_habits(wiring),
        "after": listing(wiring.after),
    }
    return [f"{topic}: {text}" for topic, text in lines.items() if text]


def _remarks(info: LayerInfo) -> list[str]:
    return [
        *(f"assumed {name}={assumed_value(info, name)}: {why}" for name, why in info.assumed.items()),
        *(f"unsupported {name}: {why}" for name, why in info.unsupported.items()),
        *(f"note: {note}" for note in info.notes),
    ]


def _record(index: int, info: LayerInfo) -> dict[str, object]:
    wiring = info.wiring
    return {
        "index": index,
        "name": info.name,
        "spec": vars(info.spec) | {"cell": cell_name(info.spec)},
        "dtype": info.dtype.name,
        "parameters": size_of(info.spec),
        "assumed": dict(info.assumed),
        "unsupported": dict(info.unsupported),
        "notes": info.notes,
        "wiring": vars(wiring)
        | {
            "before": [other._asdict() for other in wiring.before],
            "after": [other._asdict() for other in wiring.after],
            "mask": wiring.mask and wiring.mask._asdict(),
            "state": wiring.state and wiring.state._asdict(),
        },
    }


def convert_file(
    src: Path, target: str, format: str | None, dtype: str | None, force: bool, **choices: Any
) -> None:
    dst = checked_target(target, force, src)
    format = format_for(dst, format)
    model, rest = _read(src, **choices)
    copy, gap = save_proven(model, dst, format, dtype, force)
    parts = "; ".join(_summary(part.spec, part.dtype.name) for part in parts_in(copy.weights))
    click.echo(one_line(f"Wrote {dst} ({format}): {parts}"))
    for topic, how in _habits(copy.wiring).items():
        click.echo(f"  {topic}: {one_line(how)}")
    if rest:
        click.echo("\n  ".join(["This is not the whole model. Left out:", *rest]))
    if gap > TOLERANCE:
        rounding = f"Rounding the weights from {model.weights.dtype.name} to {dtype}"
        click.echo(f"{rounding} moves y by up to {gap:.2g} on random input. Read back, nothing else differs")
    else:
        claim = "it computes the same function" + " as the chosen layers" * bool(rest)
        click.echo(f"Read back, {claim}: the largest difference on random input is {gap:.2g}")


def run_file(
    file: Path,
    x_path: Path,
    target: str | None,
    force: bool,
    expect: Path | None,
    tolerance: float,
    columns: tuple[str, ...],
    skip_lines: int | None,
    decimal: str | None,
    device: str,
    **choices: Any,
) -> None:
    output = None if target is None else checked_target(target, force, file, x_path, expect)
    device = as_device(device)
    (w, _, wiring), rest = _read(file, **choices)
    if rest:
        click.echo(
            "\n  ".join(["This is not the whole model: x and y are the chosen layers' own. Not run:", *rest])
        )
    options = table.Options(columns, decimal, skip_lines)
    given, where = arrays.given(x_path, w.spec.input_size, options)
    try:
        call = FileCall(w if device == "cpu" else w.to(device), wiring, given)
    except ValueError as error:
        raise click.ClickException(one_line(f"{x_path}: {error}")) from None
    if output:
        arrays.format_for(output, call.y_shape, call.y_axes)
    expected = arrays.expected(expect, call.y_shape, call.y_axes, decimal) if expect else None
    others = [name for name in given if name not in ("x", "y")]
    details = [where, f"with {', '.join(others)}" * bool(others)]
    if wiring.mask and wiring.mask.value is not None and "mask" not in given:
        details.append(f"with a mask {_habits(wiring)['mask']}")
    click.echo(
        one_line(", ".join([f"x: {spelled(call.x_axes)} = {given['x'].shape}", *filter(None, details)]))
    )
    y = call.run()
    span = f", from {y.min():.4g} to {y.max():.4g}" if y.size else ""
    kind = f", {_habits(wiring)['output']}" if "output" in _habits(wiring) else ""
    click.echo(f"y: {spelled(call.y_axes)} = {y.shape}{kind}, {y.dtype.name}{span}")
    if output:
        click.echo(f"Wrote {output} ({arrays.write(output, y, call.y_axes, force)})")
    if expected is not None:
        click.echo(_verdict(call, y, expected, str(expect), tolerance))


def _verdict(call: FileCall, y: np.ndarray, expected: np.ndarray, name: str, tolerance: float) -> str:
    """A mismatch is raised."""

    gap = difference(y, expected)
    if gap <= tolerance:
        return f"y matches {name}: the largest difference is {gap:.2g}"
    problem = f"the largest difference is {gap:.2g}" if math.isfinite(gap) else "there is NaN or infinity"
    problem = problem if y.squeeze().shape == expected.squeeze().shape else f"that has shape {expected.shape}"
    around = listing([*call.wiring.before, *call.wiring.after])
    if cause := suspect(call, expected, tolerance):
        verdict = f"What fits: {cause}"
    else:
        verdict = "None of the usual suspects fits" + f", but {around} did not run" * bool(around)
    raise click.ClickException(one_line(f"y does not match {name}: {problem}. {verdict}"))


def _read(
    path: Path,
    *,
    layers: tuple[str, ...],
    overrides: dict[str, object],
    batch_first: bool | None,
    final_h: bool | None,
    no_mask: bool,
) -> tuple[Model, list[str]]:
    """The chosen layers, and a line for each part of the file that they are not."""

    with open_file(path) as file:
        infos = layers_of(file)
        choice = _choice(layers, [info.name for info in infos])
        model = read_model(file, choice, overrides)
    for doubt in guesses(model.layers, "--set "):
        click.echo(f"Warning: {one_line(doubt)}", err=True)
    wiring = dataclasses.replace(
        model.wiring,
        axes=model.wiring.axes if batch_first is None else "BTI" if batch_first else "TBI",
        last_only=model.wiring.last_only if final_h is None else final_h,
        mask=None if no_mask else model.wiring.mask,
    )
    rest = _rest(model, [info.name for info in infos], list(file.contents.tensors))
    return model._replace(wiring=wiring), list(map(one_line, rest))


def _rest(model: Model, names: list[str], tensors: list[str]) -> list[str]:
    wiring, chosen = model.wiring, {info.name for info in model.layers}
    feeders = [names[index] for index in wiring.sources or ()]
    parts: dict[str, Sequence[object]] = {
        "before": [*map(repr, feeders), *wiring.before],
        "after": [*wiring.after],
        "other recurrent layers": [
            repr(name) for name in names if name not in chosen and name not in feeders
        ],
        "other arrays": list(map(repr, tensors)) if wiring.sources is None else [],
    }
    return [f"{where}: {listing(things)}" for where, things in parts.items() if things]


def _habits(wiring: Wiring) -> dict[str, str]:
    """How a model calls a layer, by topic, where the file says so and it is not cuprnn's default."""
    mask, state, lines = wiring.mask, wiring.state, {}
    if wiring.axes not in ("", "TBI"):
        lines["axes"] = f"({', '.join(wiring.axes)})"
    if mask:
        rule = "" if mask.value is None else f", which skips steps whose features are all {mask.value:g}"
        lines["mask"] = f"{'lengths ' * mask.is_lengths}from {mask.origin}{rule}"
        lines["mask"] += f", in the lowest {mask.parts} of the layers" * bool(mask.parts)
    if state:
        lines["initial state"] = f"from {state.origin}"
    if wiring.last_only or wiring.flips_y:
        lines["output"] = "the final h only" if wiring.last_only else "y flipped in time"
    return lines


def _summary(spec: Spec, dtype: str) -> str:
    variant = [name if value is True else f"{name}={value}" for name, value in variations(spec).items()]
    return ", ".join([f"{cell_name(spec)} {spec.input_size} -> {spec.hidden_size}", *variant, dtype])


def _choice(words: Sequence[str], names: Sequence[str]) -> Choice:
    """A choice from the command line. A number is an index, unless a layer has it as its name."""
    parts = [part for word in words for part in ([word] if word in names else word.split(","))]
    return [
        int(part) if part not in names and re.fullmatch(r"-?\d+", part) else part for part in parts
    ] or None
