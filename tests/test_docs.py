"""The manual runs, and covers every public name."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot

import xpfit

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


#: A block of code, and what it prints if a block of text follows it.
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```\n)?", re.DOTALL)


def examples_of(page):
    return EXAMPLE.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, shown in examples_of(page):
        exec(compile(code, page, "exec"), names)
        assert capsys.readouterr().out.split() == shown.split() or not shown
    pyplot.close("all")


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name
)
def test_examples(script, tmp_path):
    """Each asserts its own result."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True
    )


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert len(links) > 20
    assert not [link for page, link in links if not (page.parent / link).exists()]


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    names = [*xpfit.__all__, *xpfit.plot.__all__, *xpfit.sklearn.__all__]
    for kind in (xpfit.Fit, xpfit.Path, xpfit.CrossValidation, xpfit.Inference, xpfit.Moments):
        names += [name for name in (*kind.__annotations__, *vars(kind)) if name[0] != "_"]
    assert not [name for name in names if not re.search(f"`{name}[`(]", text)]
