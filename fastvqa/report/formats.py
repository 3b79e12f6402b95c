"""The table of a comparison as text, Markdown, CSV or LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Sequence

from fastvqa.report.comparison import LEVEL, Difference, Row, Spread
from fastvqa.utils.console import format_table, printable

LABELS = 2  # the first columns hold names, and the others figures
# The heading of each figure that is shown, and whether it is in percent.
_SHOWN = {
    "ece": ("ECE", False),
    "oc": ("OC", False),
    "auc": ("AUC", True),
    "at_risk/0.1/coverage": ("answered at 10%", True),
    "at_risk/0.2/coverage": ("answered at 20%", True),
}
_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def spread(figure: Spread | None, in_percent: bool = True) -> str:
    numbers = [number for number in figure or () if number is not None]
    return " ± ".join(f"{100 * number:.2f}" if in_percent else f"{number:.3f}" for number in numbers)


def _interval(difference: Difference | None) -> str:
    return "{:+.2f} [{:+.2f}, {:+.2f}]".format(*(100 * number for number in difference)) if difference else ""


def cells(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows that people read. Columns that nobody fills are left out."""
    types = sorted({name for row in rows for name in row.metrics if name.startswith("by_answer_type/")})
    shown = {name: (f"({name.partition('/')[2]})", True) for name in types if 1 < len(types) <= 4} | _SHOWN
    columns = {
        "split": [row.split + " (fitted)" * row.fitted for row in rows],
        "run": [row.label for row in rows],
        "seeds": [str(len(row.seeds)) for row in rows],
        "accuracy": [spread(row.metrics["accuracy"]) for row in rows],
        f"difference [{LEVEL:.0%}]": [_interval(row.difference) for row in rows],
    }
    for name, (heading, in_percent) in shown.items():
        columns[heading] = [spread(row.metrics.get(name), in_percent) for row in rows]
    filled = {heading: column for heading, column in columns.items() if any(column)}
    return list(filled), [list(line) for line in zip(*filled.values(), strict=True)]


def _escaped(rows: Sequence[Row], escape: Callable[[str], str]) -> list[list[str]]:
    header, lines = cells(rows)
    return [[escape(" ".join(printable(cell).split())) for cell in line] for line in (header, *lines)]


def _text(rows: Sequence[Row]) -> str:
    return format_table(*cells(rows), labels=LABELS)


def _markdown(rows: Sequence[Row]) -> str:
    header, *lines = _escaped(rows, lambda cell: re.sub(r"[\\|*_`<$~&]|(?<=\])\(", r"\\\g<0>", cell))
    rule = ["---"] * LABELS + ["---:"] * (len(header) - LABELS)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines))


def _latex(rows: Sequence[Row]) -> str:
    """For the booktabs package."""
    table = _escaped(rows, lambda cell: cell.translate(str.maketrans(_LATEX)))
    header, *lines = (" & ".join(line) + r" \\" for line in table)
    start = r"\begin{tabular}{" + "l" * LABELS + "r" * (len(table[0]) - LABELS) + "}"
    return "\n".join([start, r"\toprule", header, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"])


def _csv(rows: Sequence[Row]) -> str:
    """Every figure, as an unrounded fraction."""

    def text(cell: str) -> str:  # a spreadsheet would run a cell that starts like a formula
        return "'" * cell.startswith(("=", "+", "-", "@")) + printable(cell)

    names = list(dict.fromkeys(name for row in rows for name in row.metrics))
    header = ["split", "run", "seeds", "fitted", "difference", "difference_low", "difference_high"]
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header + [text(name + suffix) for name in names for suffix in ("", "_std")])
    for row in rows:
        numbers = [number for name in names for number in row.metrics.get(name, (None, None))]
        difference = row.difference or (None, None, None)
        writer.writerow([text(row.split), text(row.label), len(row.seeds), row.fitted, *difference, *numbers])
    return file.getvalue().removesuffix("\n")


FORMATS = {"text": _text, "markdown": _markdown, "csv": _csv, "latex": _latex}
