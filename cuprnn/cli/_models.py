"""What `inspect`, `convert` and `run` share: choosing a file's layers, and describing them."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cuprnn.spec import Spec, cell_name

if TYPE_CHECKING:
    from cuprnn.convert._pick import Model
    from cuprnn.convert._wiring import Wiring

FILE = click.Path(path_type=Path, readable=False)  # the readers give better errors than click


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


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options that `read` takes."""
    options = [
        click.option("--layer", "layers", multiple=True, metavar="NAME|INDEX",
                     help="As `cuprnn inspect` lists it. Repeat it, or use commas, for several in turn."),
        click.option("--set", "overrides", multiple=True, metavar="FIELD=VALUE", callback=_parse_settings,
                     help="Replace a field of the spec, such as gate_activation=hard_sigmoid_5."),
        click.option("--batch-first/--time-first", default=None,
                     help="x and y are (B, T, ·), or (T, B, ·).  [default: the file's, else time first]"),
        click.option("--final-h/--all-steps", default=None,
                     help="What y holds.  [default: the file's, else all steps]"),
        click.option("--no-mask", is_flag=True, help="Leave out the model's masking."),
    ]  # fmt: skip
    for option in reversed(options):
        command = option(command)
    return command


def read(
    path: Path,
    *,
    layers: tuple[str, ...],
    overrides: dict[str, Any],
    batch_first: bool | None,
    final_h: bool | None,
    no_mask: bool,
) -> tuple["Model", list[str]]:
    """The chosen layers, and a line for each part of the file that they are not."""
    from cuprnn.convert import _load, _select
    from cuprnn.convert._formats import open_file
    from cuprnn.convert._guards import one_line

    with open_file(path) as file:
        infos = _load.layers_of(file)
        choice = _select.from_text(layers, [info.name for info in infos])
        model = _load.read_model(file, choice, overrides)
    for doubt in _load.guesses(model.layers, "--set "):
        click.echo(f"Warning: {one_line(doubt)}", err=True)
    wiring = dataclasses.replace(
        model.wiring,
        axes=model.wiring.axes if batch_first is None else "BTI" if batch_first else "TBI",
        last_only=model.wiring.last_only if final_h is None else final_h,
        mask=None if no_mask else model.wiring.mask,
    )
    rest = _rest(model, [info.name for info in infos], list(file.contents.tensors))
    return model._replace(wiring=wiring), list(map(one_line, rest))


def _rest(model: "Model", names: list[str], tensors: list[str]) -> list[str]:
    from cuprnn.convert._wiring import listing

    wiring, chosen = model.wiring, {info.name for info in model.layers}
    feeders = [names[index] for index in wiring.sources or ()]
    parts: dict[str, list[Any]] = {
        "before": [*map(repr, feeders), *wiring.before],
        "after": [*wiring.after],
        "other recurrent layers": [
            repr(name) for name in names if name not in chosen and name not in feeders
        ],
        "other arrays": list(map(repr, tensors)) if wiring.sources is None else [],
    }
    return [f"{where}: {listing(things)}" for where, things in parts.items() if things]


def habits(wiring: "Wiring") -> dict[str, str]:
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


def summary(spec: Spec, dtype: str) -> str:
    defaults = {name: field.default for name, field in spec.__dataclass_fields__.items()}
    variant = [
        name if value is True else f"{name}={value}"
        for name, value in list(vars(spec).items())[3:]
        if value != defaults[name]
    ]
    return ", ".join([f"{cell_name(spec)} {spec.input_size} -> {spec.hidden_size}", *variant, dtype])
