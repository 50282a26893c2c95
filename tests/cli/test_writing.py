"""One policy for every file that a command writes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import cuprnn
from cuprnn._writing import replacing
from cuprnn.cli import main

REPORT = Path(__file__).parents[1] / "data" / "bench_version_1.json"
WRITERS = [
    "convert model",
    "run model --input x.npy --output",
    "bench --from report.json --save",
    "bench --from report.json --plot",
]
posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX's modes and links")


def command(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def mode(path):
    return os.stat(path).st_mode & 0o777


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cuprnn.save(cuprnn.init("gru", 3, 4, seed=0), "model")
    np.save("x.npy", np.ones((5, 2, 3), "float32"))
    report = json.loads(REPORT.read_text())
    contenders = report["cases"][0]["contenders"]
    contenders["torch.nn"] = contenders["auto"]  # something to plot
    Path("report.json").write_text(json.dumps(report))
    Path("old").write_bytes(b"old")


@pytest.mark.parametrize("line", [*WRITERS, "bench --device cpu --save"])
@pytest.mark.parametrize(
    ("name", "cause"), [("old", "--force"), ("no/new", "not exist"), ("new/", "a folder")]
)
def test_a_target_is_refused_before_the_work(line, name, cause):
    Path("model").write_bytes(b"so that reading it would fail first")
    result = command(f"{line} {name}")
    assert result.exit_code == 1 and cause in result.stderr and len(result.output.splitlines()) == 1
    assert Path("old").read_bytes() == b"old"
    assert sorted(os.listdir()) == ["model", "old", "report.json", "x.npy"]


@posix
@pytest.mark.parametrize("line", WRITERS)
def test_force_keeps_the_mode_and_the_link(line):
    if "plot" in line:
        pytest.importorskip("matplotlib")
    os.chmod("old", 0o640)
    os.utime("old", (0, 0))
    os.symlink("old", "link")
    result = command(f"{line} link --force")
    assert result.exit_code == 0, result.output
    assert os.path.islink("link") and mode("old") == 0o640
    assert os.path.getsize("old") > 100 and os.path.getmtime("old") > 0


@posix
def test_a_draft_is_open_to_no_more_people_than_its_file():
    os.chmod("old", 0o600)
    with replacing("old") as draft:
        assert mode(draft) == 0o600
    with replacing("new") as draft:
        assert mode(draft) == mode("x.npy")
    assert mode("new") == mode("x.npy")


@posix
def test_the_owner_and_group_stay_or_the_new_group_gains_nothing(monkeypatch):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown("old", 1234, 4321)
    os.chmod("old", 0o664)
    with replacing("old"):
        pass
    assert (os.stat("old").st_uid, os.stat("old").st_gid, mode("old")) == (1234, 4321, 0o664)
    monkeypatch.delattr(os, "chown")
    with replacing("old"):
        pass
    assert mode("old") == 0o644


def test_a_read_only_file_stays(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).name != "old")  # root may write anything
    assert "read-only" in command("convert model old --force").stderr
    assert Path("old").read_bytes() == b"old"


def test_a_file_that_appears_during_the_work_stays():
    with pytest.raises(FileExistsError), replacing("new", overwrite=False):
        Path("new").write_bytes(b"theirs")
    assert Path("new").read_bytes() == b"theirs"


def test_a_plot_needs_a_name_of_its_own_and_a_known_format():
    pytest.importorskip("matplotlib")
    assert "same file" in command("bench --save a.png --plot ./a.png").stderr
    assert "cannot be .doc" in command("bench --plot a.doc").stderr
    assert "also an input" in command("bench --from report.json --plot report.json --force").stderr
