"""The manual's examples. `python -m tests.pages` writes their output and pictures anew."""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
#: A block of code, then what it prints, then the picture that it draws.
EXAMPLE = re.compile(
    r"```python\n(?P<code>.*?)```\n(?:\n```text\n.*?```\n)?(?P<picture>\n!\[[^]]*\]\((?P<file>[^)]*)\))?",
    re.DOTALL,
)


def refreshed(page, draws=False):
    """Its text, with what its examples print now."""
    names = {}

    def run(example):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(example["code"], page, "exec"), names)
        if draws and example["picture"]:
            pyplot.savefig(page.parent / example["file"], dpi=90, bbox_inches="tight")
        pyplot.close("all")
        lines = "".join(f"{line.rstrip()}\n" for line in printed.getvalue().splitlines())
        output = f"\n```text\n{lines}```\n" if lines else ""
        return f"```python\n{example['code']}```\n{output}{example['picture'] or ''}"

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return EXAMPLE.sub(run, page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        page.write_text(refreshed(page, draws=True), encoding="utf-8")
