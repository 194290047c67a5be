"""The manual runs, and covers every public name."""

import os
import re
import subprocess
import sys

import pytest

import xpfit
from tests.pages import PAGES, ROOT, refreshed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_print_what_the_page_shows(page):
    assert refreshed(page) == page.read_text(encoding="utf-8"), "python -m tests.pages mends it"


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name
)
@pytest.mark.slow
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
    assert not [name for name in names if f"`{name}`" not in text]
