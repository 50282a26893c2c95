"""Running `cuprnn bench` in a test."""

import json

from click.testing import CliRunner

from cuprnn.cli._bench import bench_command

TINY = "--device cpu --hidden 8 --batch 3 --steps 5 --seconds 0.0001"


def bench(arguments, *more, status=0):
    result = CliRunner().invoke(bench_command, [*arguments.split(), *map(str, more)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def cases(arguments, status=0):
    return json.loads(bench(f"{arguments} --json", status=status).stdout)["cases"]


def statuses(found):
    return {(name, outcome["status"]) for case in found for name, outcome in case["contenders"].items()}


def all_ok(*names):
    return {(name, "ok") for name in names}
