import re

import numpy as np
import pytest
from click.testing import CliRunner

from cuprnn.cli import _demo, main
from cuprnn.diagnostics.demo import corpus

VERSE = "Früh übt sich, was ein Meister werden will.\n" * 60


def command(*arguments):
    return CliRunner().invoke(main, ["demo", *map(str, arguments)], catch_exceptions=False)


def gain(result):
    """How many bits per character the model gained over letter frequencies, on the held-out text."""
    assert result.exit_code == 0, result.output
    baseline = float(re.search(r"alone give (\d+\.\d+)", result.output)[1])
    return baseline - float(re.findall(r"held-out loss (\S+)", result.output)[-1])


@pytest.fixture
def verse(tmp_path):
    path = tmp_path / "verse.txt"
    path.write_text(VERSE, encoding="utf-8")
    return path


def test_it_learns_pythons_documentation():
    assert gain(command("--device", "cpu", "--steps", 40)) > 0.7


@pytest.mark.gpu
def test_it_learns_on_the_gpu_by_default():
    result = command("--steps", 400)
    assert gain(result) > 2
    assert re.search(r"on cuda:0.*on the (fused|cudnn) back end", result.output, re.DOTALL)


def test_it_writes_what_the_users_text_taught_it(verse):
    result = command("--device", "cpu", "--text", verse, "--steps", 50)
    assert gain(result) > 3
    assert "Meister werden" in result.output.partition("A sample:")[2]


def test_a_seed_fixes_the_run(verse):
    first, again, other = (
        command("--device", "cpu", "--text", verse, "--steps", 1, "--seed", seed).output.partition(
            "A sample:"
        )[2]
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_slow_machine_stops_early_and_says_so(verse, monkeypatch):
    monkeypatch.setattr(_demo, "_SECONDS", -1)
    assert re.search(r"step +1 .*cut short.*A sample", command("--text", verse).output, re.DOTALL)


def test_held_out_paragraphs_are_not_trained_on():
    paragraphs = corpus.python_topics().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 500


@pytest.mark.parametrize(
    ("saved", "named"),
    [("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "UTF-16"), ("cp1252", "cp1252")],
)
def test_text_is_read_as_windows_saves_it_too(saved, named, tmp_path):
    (tmp_path / "text").write_bytes(VERSE.replace("\n", "\r\n").encode(saved))
    assert corpus.read_text(tmp_path / "text", named) == VERSE


def test_only_the_start_of_a_long_file_is_read(verse, monkeypatch):
    monkeypatch.setattr(corpus, "_MOST_CHARACTERS", 6)
    assert corpus.read_text(verse) == "Früh ü"


def test_rare_symbols_of_a_large_alphabet_share_one_index():
    text = corpus.Corpus("".join(map(chr, range(0x4E00, 0x5600))) + "a" * 100)
    assert len(text.alphabet) == text.training.max() + 1 == 512
    assert text.alphabet[text.held_out[-1]] == "a"
    assert np.isfinite(text.baseline())


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "has 0 characters"),
        (b"short", [], "has 5 characters"),
        (bytes(range(256)) * 20, [], "not a text file"),
        (VERSE.encode("utf-16"), [], "pass --encoding utf-16"),
        (VERSE.encode("cp1252"), [], "pass --encoding"),
        (b"a" * 3000, ["--encoding", "klingon"], "no text encoding 'klingon'"),
        (b"a" * 3000, ["--device", "gpu"], "device must be"),
    ],
    ids=["empty", "short", "binary", "utf-16", "cp1252", "encoding", "device"],
)
def test_bad_input_gets_one_line(content, options, message, tmp_path):
    (tmp_path / "text").write_bytes(content)
    result = command("--text", tmp_path / "text", *options)
    assert result.exit_code == 1
    [line] = result.output.splitlines()
    assert message in line
