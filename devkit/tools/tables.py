"""Rows of cells, as text or as HTML."""

import html
from collections.abc import Sequence
from typing import Any

Rows = Sequence[Sequence[Any]]


def as_text(rows: Rows) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_html(rows: Rows) -> str:
    """The first row is the heading."""

    def line(row: Sequence[Any], tag: str) -> str:
        cells = (f'<{tag} style="text-align: left">{html.escape(str(c))}</{tag}>' for c in row)
        return f"<tr>{''.join(cells)}</tr>"

    return f"<table>{line(rows[0], 'th')}{''.join(line(row, 'td') for row in rows[1:])}</table>"
