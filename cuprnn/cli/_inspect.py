"""`cuprnn inspect`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cuprnn.cli._models import FILE, habits, summary
from cuprnn.spec import cell_name
from cuprnn.weights import size_of

if TYPE_CHECKING:
    from cuprnn.convert import LayerInfo


@click.command("inspect")
@click.argument("file", type=FILE)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect_command(file: Path, as_json: bool) -> None:
    """List the recurrent layers in a model FILE or folder, and what lies around them."""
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
        click.echo(f"{index:>{digits}}  {name:<{width}}  {summary(info.spec, info.dtype.name)}")
        for remark in (*_surroundings(index, layers), *_remarks(info)):
            click.echo(f"{'':<{digits}}    {one_line(remark)}")
    for remark in omissions(opened) if layers else [absence(opened)]:
        click.echo(one_line(remark))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _surroundings(index: int, layers: list["LayerInfo"]) -> list[str]:
    from cuprnn.convert._wiring import listing

    wiring = layers[index].wiring
    feeders = listing(repr(layers[source].name) for source in wiring.sources or ())
    lines = {
        "fed by": feeders or ("the model's input" if wiring.sources == () and index else ""),
        "between" if feeders else "before": listing(wiring.before),
        **habits(wiring),
        "after": listing(wiring.after),
    }
    return [f"{topic}: {text}" for topic, text in lines.items() if text]


def _remarks(info: "LayerInfo") -> list[str]:
    from cuprnn.convert._load import assumed_value

    return [
        *(f"assumed {name}={assumed_value(info, name)}: {why}" for name, why in info.assumed.items()),
        *(f"unsupported {name}: {why}" for name, why in info.unsupported.items()),
        *(f"note: {note}" for note in info.notes),
    ]


def _record(index: int, info: "LayerInfo") -> dict[str, Any]:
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
