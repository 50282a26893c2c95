"""`cuprnn check`."""

import dataclasses
import itertools
import json
import os
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from cuprnn.diagnostics.check import Outcome

_COLOURS = {"ok": "green", "failed": "red", "skipped": "yellow"}


@click.command("check")
@click.option("--cpu", is_flag=True, help="Check the CPU path alone.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check_command(cpu: bool, as_json: bool) -> None:
    """Test the installation, and say how to repair it.

    Reports the GPU, the driver and each library, then runs every cell forward and backward on each
    back end against the reference. The exit status is 0 only if the GPU path works (with --cpu, the
    CPU path).
    """
    from cuprnn.diagnostics import check

    outcomes = []
    for outcome in check.run(check.probes(gpu=not cpu)):
        outcomes.append(outcome)
        if not as_json:
            status = click.style(f"{outcome.status:<8}", fg=_COLOURS[outcome.status])
            click.echo(f"{status}{outcome.name:<28}{outcome.detail}")
    works = check.works(outcomes)
    if as_json:
        checks = [dataclasses.asdict(outcome) for outcome in outcomes]
        click.echo(json.dumps({"ok": works, "path": "cpu" if cpu else "gpu", "checks": checks}, indent=2))
    else:
        _print_paths(outcomes)
        _print_repairs(outcomes)
        _print_verdict(outcomes, works, cpu)
    raise SystemExit(0 if works else 1)


def _print_paths(outcomes: list["Outcome"]) -> None:
    click.secho("\nLoaded", bold=True)
    paths = sorted(os.path.split(path) for outcome in outcomes for path in outcome.paths)
    for folder, group in itertools.groupby(paths, key=lambda path: path[0]):
        names = [name for _, name in group]
        click.echo(f"  {os.path.join(folder, names[0] if len(names) == 1 else '{' + ','.join(names) + '}')}")


def _print_repairs(outcomes: list["Outcome"]) -> None:
    for cause, repair in {outcome.cause: outcome.repair for outcome in outcomes if outcome.cause}.items():
        click.secho(f"\n{cause}", bold=True)
        for command in repair:
            click.echo(f"  {command}")


def _print_verdict(outcomes: list["Outcome"], works: bool, cpu: bool) -> None:
    verdict = f"The {'CPU' if cpu else 'GPU'} path {'works' if works else 'does not work'}."
    if not works and all(outcome.status == "ok" for outcome in outcomes if outcome.name.startswith("cpu ")):
        verdict += " The CPU path works."
    click.secho(f"\n{verdict}", fg="green" if works else "red", bold=True)
