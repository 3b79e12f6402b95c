"""The table of a comparison as text, Markdown, CSV or LaTeX."""

import re
from collections.abc import Callable, Sequence

from fastvqa.report.comparison import Row
from fastvqa.report.figures import comparison_table
from fastvqa.utils.console import Table, printable
from fastvqa.utils.files import as_csv

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _escaped(table: Table, escape: Callable[[str], str]) -> tuple[list[list[str]], str]:
    """The header and the lines, and each column's alignment as l or r."""
    header, lines, labels = table
    cells = [[escape(cell) for cell in line] for line in (header, *lines)]
    return cells, "l" * labels + "r" * (len(header) - labels)


def markdown_text(text: str) -> str:
    return re.sub(r"[\\|*_`<$~&]|(?<=\])\(", r"\\\g<0>", _one_line(text))


def markdown_table(table: Table) -> str:
    (header, *lines), sides = _escaped(table, markdown_text)
    rule = ["---" if side == "l" else "---:" for side in sides]
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines))


def _latex(rows: Sequence[Row]) -> str:
    """For the booktabs package."""
    cells, sides = _escaped(comparison_table(rows), lambda cell: _one_line(cell).translate(str.maketrans(_LATEX)))
    header, *lines = (" & ".join(line) + r" \\" for line in cells)
    start = r"\begin{tabular}{" + sides + "}"
    return "\n".join([start, r"\toprule", header, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"])


def _csv(rows: Sequence[Row]) -> str:
    """Every figure, as an unrounded fraction."""
    names = list(dict.fromkeys(name for row in rows for name in row.metrics))
    header = ["split", "run", "seeds", "fitted", "difference", "difference_low", "difference_high"]
    lines: list[list[object]] = [[*header, *(printable(name + suffix) for name in names for suffix in ("", "_std"))]]
    for row in rows:
        numbers = [number for name in names for number in row.metrics.get(name, (None, None))]
        difference = row.difference or (None, None, None)
        lines.append([row.split, printable(row.label), len(row.seeds), row.fitted, *difference, *numbers])
    return as_csv(lines, "\n").removesuffix("\n")


STYLES = {
    "text": lambda rows: str(comparison_table(rows)),
    "markdown": lambda rows: markdown_table(comparison_table(rows)),
    "csv": _csv,
    "latex": _latex,
}
