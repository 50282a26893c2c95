"""`cuprnn bench --from` on reports that other tools have saved again."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from cuprnn.cli import main

REPORT = Path(__file__).parents[1] / "data" / "bench_version_1.json"


def shown(path):
    return CliRunner().invoke(main, ["bench", "--from", str(path)], catch_exceptions=False)


def edited(tmp_path, old, new):
    assert old in REPORT.read_text()
    (path := tmp_path / "edited.json").write_text(REPORT.read_text().replace(old, new))
    return shown(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_the_encoding_changes_nothing(tmp_path, encoding):
    (path := tmp_path / "report.json").write_text(REPORT.read_text(), encoding, newline="\r\n")
    assert shown(path).output == shown(REPORT).output
    assert "float32 training" in shown(path).output


@pytest.mark.parametrize(("old", "new"), [(': ""', ": null"), ('"factor": 1.0', '"factor": 1')])
def test_other_spellings_of_a_value_change_nothing(tmp_path, old, new):
    assert edited(tmp_path, old, new).output == shown(REPORT).output


@pytest.mark.parametrize(
    ("field", "old", "new"),
    [
        ("name", '"own"', None),
        ("status", '"skipped"', None),
        ("precision", '"float32"', 32),
        ("steps", "5", "5"),
        ("seconds", "null", [0] * 5000),
        ("cuprnn", '"0.1.0"', None),
    ],
    ids=lambda value: str(value)[:10],
)
def test_a_wrong_field_is_named_in_a_short_line(tmp_path, field, old, new):
    result = edited(tmp_path, f'"{field}": {old}', f'"{field}": {json.dumps(new)}')
    assert result.exit_code == 1 and f"{field} must be" in result.stderr and len(result.stderr) < 500


def test_bytes_that_are_no_text_give_a_short_line(tmp_path):
    (path := tmp_path / "report.json").write_bytes(REPORT.read_bytes() + b"\xff" * 6000)
    result = shown(path)
    assert result.exit_code == 1 and "can't decode" in result.stderr and len(result.stderr) < 500
