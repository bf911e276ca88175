"""Showing rows of cells as text or as HTML."""

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[object]]


def as_text(rows: Rows) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_html(rows: Rows) -> str:
    """Return an HTML table whose heading is the first row."""

    def line(row: Sequence[object], tag: str) -> str:
        cells = (f'<{tag} style="text-align: left">{html.escape(str(c))}</{tag}>' for c in row)
        return f"<tr>{''.join(cells)}</tr>"

    return f"<table>{line(rows[0], 'th')}{''.join(line(row, 'td') for row in rows[1:])}</table>"
