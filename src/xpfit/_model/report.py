"""Results as text tables and as HTML."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import NamedTuple

from xpfit._inputs.factors import Factor

#: A table prints within about a screen, and a longer one shows its head and its last few rows.
MOST_ROWS, _LAST_ROWS = 40, 3


class Report(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        rows = [[_printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        return "\n".join([_printable(self.title), *lines, *map(_printable, self.notes)])

    def html(self) -> str:
        head = "".join(f"<th>{_plain(cell)}</th>" for cell in self.header)
        body = "".join(
            f'<tr><th style="text-align:left">{_plain(name)}</th>'
            + "".join(f"<td>{_plain(cell)}</td>" for cell in cells)
            + "</tr>"
            for name, *cells in self.rows
        )
        notes = "".join(f"<div>{_plain(note)}</div>" for note in self.notes)
        # The classes keep a notebook from reading `$x$` as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table><caption>{_plain(self.title)}</caption>'
            f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{notes}</div>"
        )


def absorbed_note(factors: Sequence[Factor]) -> list[str]:
    each = [f"{factor} ({len(factor.labels):,} levels)" for factor in factors]
    return [f"Absorbed: {', '.join(each)}"] if each else []


def shown(count: int, most: int = MOST_ROWS) -> list[int | None]:
    """The positions to print, with None for a gap."""
    if count <= most:
        return list(range(count))
    return [*range(most - _LAST_ROWS - 1), None, *range(count - _LAST_ROWS, count)]


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def _plain(text: str) -> str:
    return html.escape(text).replace("$", "<span>$</span>")
