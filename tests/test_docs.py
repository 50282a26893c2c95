"""The Python blocks of the manual and the README run, page by page in one namespace.

A comment on the line before a block changes that: `<!-- gpu -->` if it needs a GPU, `<!-- not run -->` if
it cannot run. A page skips from the block on that imports an optional library which is absent.
"""

import os
import re
import textwrap
from pathlib import Path

import pytest

import cuprnn
from cuprnn.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = {"torch", "jax", "flax", "keras", "matplotlib"}
BLOCK = re.compile(
    r"^(?: *<!-- *(?P<mark>[^\n]*?) *-->\n\s*)? *```py(?:thon)?\b[^\n]*\n(?P<code>.*?)^ *```", re.M | re.S
)


def blocks(text):
    """Each block's mark and code, with blank lines before it so that a traceback gives the page's line."""
    return [
        (found["mark"], "\n" * text.count("\n", 0, found.start("code")) + textwrap.dedent(found["code"]))
        for found in BLOCK.finditer(text)
    ]


def runs():
    for page in PAGES:
        marks = {mark for mark, _ in blocks(page.read_text(encoding="utf-8"))}
        if marks - {"gpu", "not run"}:
            yield pytest.param(page, {"gpu", "not run"}, id=page.name)
        if "gpu" in marks:
            yield pytest.param(page, {"not run"}, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "left_out"), list(runs()))
def test_a_page_runs(page, left_out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", os.environ.get("KERAS_BACKEND", "torch"))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    namespace = {"__name__": "__main__"}
    for mark, code in blocks(page.read_text(encoding="utf-8")):
        compiled = compile(code, str(page), "exec")  # a block that is left out must at least be Python
        if mark not in left_out:
            for name in OPTIONAL & {*re.findall(r"^ *(?:import|from) (?:cuprnn\.)?(\w+)", code, re.M)}:
                pytest.importorskip(name)
            exec(compiled, namespace)


def test_blocks_are_found_with_their_marks_and_lines():
    text = "```python\na\n```\n```console\nb\n```\n<!-- gpu -->\n```python\nc\n```\n  ```python\n  d\n  ```\n"
    assert blocks(text) == [(None, "\na\n"), ("gpu", "\n" * 8 + "c\n"), (None, "\n" * 11 + "d\n")]


def test_the_architectures_listings_are_real():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    snapshot = (ROOT / "tests/fused/snapshots/ragged-dropout.txt").read_text(encoding="utf-8")
    listings = re.findall(r"^```text\n((?:forward|backward): .*?)^```", page, re.M | re.S)
    assert [each in snapshot for each in listings] == [True, True]


def test_the_reference_covers_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.M))
    public = {
        f"{module.__name__}.{name}"
        for module in (cuprnn, cuprnn.cells, cuprnn.layers, cuprnn.convert)
        for name in module.__all__
        if module is cuprnn or name not in cuprnn.__all__
    }
    assert public - {"cuprnn.cells", "cuprnn.convert", "cuprnn.layers", "cuprnn.packing"} - listed == set()


@pytest.mark.parametrize("name", main.commands)
def test_the_manual_names_every_option_of_a_command(name):
    page = (ROOT / "docs/command.md").read_text(encoding="utf-8")
    section = page.partition(f"\n## cuprnn {name}\n")[2].partition("\n## ")[0]
    flags = {flag for option in main.commands[name].params for flag in option.opts if flag.startswith("--")}
    assert section
    assert flags - set(re.findall(r"--[\w-]+", section)) == set()
