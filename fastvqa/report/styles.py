"""Sentences and the table of runs, written as text, Markdown, HTML, CSV or LaTeX. Users' text is escaped in each."""

import html
import re
from collections.abc import Callable, Sequence

from fastvqa.report.comparison import Row
from fastvqa.report.figures import comparison_table
from fastvqa.utils.console import Table, printable
from fastvqa.utils.files import as_csv

# The characters that Markdown or HTML would interpret, and the "(" that would make "[text](address)" a link.
_MARKDOWN_SPECIAL = re.compile(r"[\\|*_`<$~&]|(?<=\])\(")
# A command that one of our sentences quotes. Any other backticks may be a user's, and are shown as they are.
_QUOTED_COMMAND = re.compile(r"`(python -m fastvqa\.[a-z -]+)`")
_LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def markdown_text(text: str) -> str:
    """Return the text on one line, escaped so that Markdown shows it as it is."""
    return _escape_markdown(_one_line(text))


def markdown_sentence(text: str) -> str:
    """Do `markdown_text` on a sentence of ours, but leave the commands that it quotes as code."""
    pieces = _QUOTED_COMMAND.split(_one_line(text))  # the commands are at the odd places
    return "".join(f"`{piece}`" if index % 2 else _escape_markdown(piece) for index, piece in enumerate(pieces))


def html_sentence(text: str) -> str:
    """Escape a sentence of ours for HTML, and set the commands that it quotes as code."""
    return _QUOTED_COMMAND.sub(r"<code>\1</code>", html.escape(text))


def markdown_table(table: Table) -> str:
    """Return the table in Markdown, with its names aligned left and its figures right."""

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(markdown_text(cell) for cell in cells) + " |"

    rule = ["---:" if table.holds_figures(column) else "---" for column in range(len(table.header))]
    return "\n".join(line(cells) for cells in (table.header, rule, *table.lines))


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _as_text(rows: Sequence[Row]) -> str:
    return str(comparison_table(rows))


def _as_markdown(rows: Sequence[Row]) -> str:
    return markdown_table(comparison_table(rows))


def _as_latex(rows: Sequence[Row]) -> str:
    """Return a `tabular` environment, which needs the booktabs package."""
    table = comparison_table(rows)
    escapes = str.maketrans(_LATEX_ESCAPES)

    def line(cells: Sequence[str]) -> str:
        return " & ".join(_one_line(cell).translate(escapes) for cell in cells) + r" \\"

    figure_columns = len(table.header) - table.labels
    alignment = "l" * table.labels + "r" * figure_columns
    lines = [
        r"\begin{tabular}{" + alignment + "}",
        r"\toprule",
        line(table.header),
        r"\midrule",
        *map(line, table.lines),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


def _as_csv(rows: Sequence[Row]) -> str:
    """Return every figure as an unrounded fraction, each followed by its standard deviation over seeds."""
    paths = dict.fromkeys(path for row in rows for path in row.metrics)
    header: list[object] = ["split", "run", "seeds", "fitted", "difference", "difference_low", "difference_high"]
    for path in paths:
        header += [printable(path), printable(f"{path}_std")]
    lines = [[*header, "accuracy_low", "accuracy_high"]]
    for row in rows:
        line: list[object] = [row.split, printable(row.label), len(row.seeds), row.fitted]
        line += row.difference or [None] * 3
        for path in paths:
            line += row.metrics.get(path, [None] * 2)
        line += row.interval or [None] * 2
        lines.append(line)
    return as_csv(lines, "\n").removesuffix("\n")


# The function that writes the rows of a comparison, for each value of `evaluate --table`.
STYLES: dict[str, Callable[[Sequence[Row]], str]] = {
    "text": _as_text,
    "markdown": _as_markdown,
    "csv": _as_csv,
    "latex": _as_latex,
}
