"""What `train`, `calibrate` and `evaluate` print: the findings first, and then the tables with their meanings."""

import textwrap
from collections.abc import Collection, Sequence

from fastvqa.report import figures, findings, meanings
from fastvqa.report.comparison import Row, ScoredRun, rows_of, scored_entries
from fastvqa.report.figures import Metrics
from fastvqa.report.findings import Findings
from fastvqa.utils.console import Table, printable, text_width


def run_text(name: object, metrics: Metrics, warned: Collection[str] = ()) -> str:
    """Return one run's findings and figures. Notes that are in `warned` have been printed already, and are left out."""
    rows = rows_of(scored_entries(metrics))
    curve = [_wrapped(note, indent="  ") for note in findings.learning_curve_notes(metrics)]
    return _blocks(
        run_findings_text(name, metrics, warned),
        *(f"Would more labels help?\n{note}" for note in curve),
        figures.summary_table(rows),
        _wrapped(meanings.footnote(rows)),
    )


def run_findings_text(name: object, metrics: Metrics, warned: Collection[str] = ()) -> str:
    """Return the start of `run_text`: which run it is, and its findings."""
    description = _wrapped(f"{figures.describe(metrics)} {figures.describe_training(metrics)}", indent="  ")
    return _blocks(f"Results of {name}\n{description}", findings_text(findings.of_run(metrics), warned))


def runs_text(runs: Sequence[ScoredRun], rows: Sequence[Row], warned: Collection[str] = ()) -> str:
    """Return the findings of several runs, and the table that compares them. `warned` is as for `run_text`."""
    names: dict[str, list[str]] = {}
    for run in runs:
        names.setdefault(figures.describe(run.metrics), []).append(run.name)
    headings = [f"Results of {', '.join(alike)}\n{_wrapped(text, indent='  ')}" for text, alike in names.items()]
    return _blocks("\n".join(headings), findings_text(findings.of_runs(runs, rows), warned), _comparison_text(rows))


def files_text(entries: Sequence[Metrics], rows: Sequence[Row]) -> str:
    """Return the findings and the figures of files of predictions, each with an entry and a row."""
    opening = findings_text(findings.of_files(entries, rows))
    if len(rows) > 1:
        return _blocks(opening, _comparison_text(rows))
    return _blocks(opening, figures.summary_table(rows), _wrapped(meanings.footnote(rows)), types_text(rows))


def findings_text(found: Findings, warned: Collection[str] = ()) -> str:
    """Return each question with its replies, and then the notes that are not in `warned`."""
    blocks = []
    for question, replies in found.findings:
        lines = [question]
        for label, reply in replies.items():
            if label:
                lines += [f"  {label}: {reply.brief}", _wrapped(reply.text, indent="    ")]
            else:
                lines = [f"{question}  {reply.brief}", _wrapped(reply.text, indent="  ")]
        blocks.append("\n".join(lines))
    notes = [_wrapped(note, indent="  ", bullet="- ") for note in found.notes if printable(note) not in warned]
    if notes:
        blocks.append("\n".join(["Keep in mind", *notes]))
    return _blocks(*blocks)


def types_text(rows: Sequence[Row]) -> str:
    """Return the tables of accuracy by answer type and by question type, or "" if the questions have no types."""
    tables = [figures.type_table(rows, kind) for kind in ("answer", "question")]
    return _blocks(*(table for table in tables if table.lines))


def confidence_text(guarantees: Metrics, splits: dict[str, Metrics]) -> str:
    """Return the tables of risk guarantees and of calibration. `guarantees` is "risk" in metrics.json."""
    return _blocks(
        figures.guarantee_table(guarantees, splits),
        _wrapped(f"{figures.guarantee_note(guarantees)} {meanings.GUARANTEES}"),
        figures.calibration_table(rows_of(splits)),
        _wrapped(meanings.CALIBRATION),
    )


def _comparison_text(rows: Sequence[Row]) -> str:
    parts = figures.comparison_parts(rows)
    return _blocks(*parts, meanings.legend(parts), _wrapped(meanings.footnote(rows)))


def _blocks(*blocks: str | Table) -> str:
    """Join the blocks that are not empty, with a blank line between them."""
    return "\n\n".join(str(block) for block in blocks if block)


def _wrapped(text: str, indent: str = "", bullet: str = "") -> str:
    """Fit a paragraph to the terminal. Paths and flags stay whole."""
    return textwrap.fill(
        printable(text),
        text_width(),
        initial_indent=indent + bullet,
        subsequent_indent=indent + " " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )
