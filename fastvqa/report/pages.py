"""The HTML pages: one run's report (page.html), and comparisons of runs (comparison.html) or files (predictions.html).

This module gathers their tables and charts, and the templates lay them out. Every value is escaped on its way in.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from fastvqa.data.overlap import Overlap
from fastvqa.data.question import Question
from fastvqa.reliability.metrics import Outcomes, mean_by
from fastvqa.report import figures, findings, meanings
from fastvqa.report.comparison import Row, ScoredFile, ScoredRun, group_by_experiment, rows_of, scored_entries
from fastvqa.report.images import PageImage
from fastvqa.report.styles import html_sentence
from fastvqa.utils.console import Table
from fastvqa.utils.files import write_text

Charts = dict[str, str]  # images as data URIs, by their captions

_RELIABILITY = "Reliability: a true confidence lies on the dashed line. A larger dot holds more questions."
_RISK_AND_COVERAGE = "Risk and coverage: the error rate as more questions are answered, the most confident first."

# How layout.html begins, in this release and in earlier ones.
_REPORT_START = re.compile(
    rb'\s*<!doctype html>.*<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:.*'
    rb"<style>\s*body \{ font: 15px/1\.5 system-ui, sans-serif; color: #1c2430;",
    re.DOTALL,
)


class Mistake(NamedTuple):
    """A question that the model got wrong, as the report shows it."""

    question: Question
    answer: str  # the model's
    references: str  # the commonest right answers, joined into one text
    confidence: float
    image: PageImage | None


class SplitDetails(NamedTuple):
    """What the report shows of a split, apart from its figures."""

    prior_outcomes: Outcomes  # of always giving the commonest training answer to each question type
    mistakes: list[Mistake]  # the most confident ones
    overlap: Overlap | None  # with all that the model was trained on, if that is known


def is_report(path: Path) -> bool:
    """Return whether the file is a page that fastvqa wrote, and so may be replaced."""
    with path.open("rb") as file:
        return _REPORT_START.match(file.read(4096)) is not None


def write_report(
    path: Path,
    run: ScoredRun,
    details: dict[str, SplitDetails],
    rank_trials: Sequence[Sequence[float]],
    suspects: Sequence[Mistake],
) -> None:
    """Write the page of one run.

    Args:
        path: The HTML file.
        run: The run, with its outcomes and its history.
        details: One entry for each split that the run was scored on.
        rank_trials: The rank, the accuracy and the ECE of each factorisation that GLEN tried.
        suspects: The labels that cross-validation most suspects, with the answers that it gave.
    """
    metrics = run.metrics
    rows = rows_of(metrics["splits"])
    summary_rows = rows_of(scored_entries(metrics))
    guarantees = metrics["risk"]
    setting_lines = [[name, str(value)] for name, value in vars(run.setup.settings).items()]
    type_tables = {}
    for row in rows:
        type_tables[row.split_label] = _table_against_prior(run.outcomes[row.split], details[row.split].prior_outcomes)
    _render(
        path,
        "page.html",
        title=f"{figures.method_name(metrics['method'])} on {metrics['data']}",
        description=f"{figures.describe(metrics)} {figures.describe_training(metrics)}",
        run=metrics,
        found=findings.of_run(metrics),
        summary_table=figures.summary_table(summary_rows),
        footnote=meanings.footnote(summary_rows),
        overlaps={name: split.overlap for name, split in details.items() if split.overlap},
        guarantee_table=figures.guarantee_table(guarantees, metrics["splits"]) if guarantees else None,
        guarantee_note=figures.guarantee_note(guarantees) if guarantees else None,
        calibration_table=figures.calibration_table(rows),
        chart_sections=_run_charts(run, rows, rank_trials),
        type_tables=type_tables,
        mistakes={row.split_label: details[row.split].mistakes for row in rows},
        curve_notes=findings.learning_curve_notes(metrics),
        curve_chart=_learning_curve(metrics),
        suspects=suspects,
        settings_table=Table(["setting", "value"], setting_lines, labels=2),
    )


def _run_charts(run: ScoredRun, rows: Sequence[Row], rank_trials: Sequence[Sequence[float]]) -> dict[str, Charts]:
    """Return the charts of one run, by the headings of their sections."""
    from fastvqa.report import charts  # matplotlib is slow to load

    histories = {"": [run.history]}
    outcomes = {row.split_label: run.outcomes[row.split] for row in rows}
    sections = {
        "Confidence": {
            _RELIABILITY: charts.reliability_diagram(outcomes),
            _RISK_AND_COVERAGE: charts.risk_coverage(outcomes),
        },
        "Training": {
            "The loss, which training lowers": charts.training_curves(histories, "loss", "training loss"),
            "Accuracy on a sample of val": charts.training_curves(histories, "val_accuracy", "accuracy"),
        },
    }
    chosen_rank = run.metrics.get("rank")
    if chosen_rank:
        ranks = [rank for rank, _, _ in rank_trials]
        measured = {"Accuracy": [accuracy for _, accuracy, _ in rank_trials], "ECE": [ece for _, _, ece in rank_trials]}
        sections["Rank"] = {}
        for name, values in measured.items():
            caption = f"{name} over rank, on val's selection split and before calibration"
            sections["Rank"][caption] = charts.over_rank(ranks, values, chosen_rank, name)
    return sections


def _learning_curve(metrics: figures.Metrics) -> Charts:
    """Return the chart of cross-validation's learning curve, or nothing if there are not two points."""
    from fastvqa.report import charts  # matplotlib is slow to load

    points = metrics.get("cross_validation", {}).get("learning_curve", ())
    if len(points) < 2:
        return {}
    chart = charts.learning_curve([point["questions"] for point in points], [point["accuracy"] for point in points])
    return {"Out-of-fold accuracy on the same questions, by the labels that each model was given": chart}


def _table_against_prior(outcomes: Outcomes, prior_outcomes: Outcomes) -> Table:
    """Return the model's accuracy on each question type, beside that of giving the commonest training answer."""
    types = outcomes.questions.type
    model_accuracy = mean_by(types, outcomes.score)
    prior_accuracy = mean_by(types, prior_outcomes.score)
    prior_answer = dict(zip(types, prior_outcomes.answers, strict=True))
    lines = []
    for name, count in Counter(types.counts()).most_common():
        accuracies = [figures.percent(prior_accuracy[name]), figures.percent(model_accuracy[name])]
        lines.append([name, prior_answer[name], f"{count:,}", *accuracies])
    return Table(["question type", "prior's answer", "questions", "training prior", "model"], lines, labels=2)


def write_comparison(path: Path, runs: Sequence[ScoredRun], rows: Sequence[Row]) -> None:
    """Write the page that compares the runs. `rows` is what `comparison.compare` makes of them."""
    from fastvqa.report import charts  # matplotlib is slow to load

    experiments = group_by_experiment(runs)  # each is the runs that differ only in their seed
    histories = {}
    folder_lines = []
    for label, repeats in experiments.items():
        histories[label] = [run.history for run in repeats]
        folder_lines.append([label, ", ".join(str(run.folder) for run in repeats)])
    training_charts = {
        "Loss of every seed; each method has its own scale": charts.training_curves(histories, "loss", "training loss"),
        "Accuracy of every seed on a sample of val": charts.training_curves(histories, "val_accuracy", "accuracy"),
    }

    first_seeds = {label: repeats[0] for label, repeats in experiments.items()}
    split_charts = {}
    type_tables = {}
    for split in dict.fromkeys(row.split for row in rows):
        outcomes = {label: run.outcomes[split] for label, run in first_seeds.items() if split in run.outcomes}
        if not outcomes:  # cross-validation has only its figures
            continue
        split_charts[split] = {
            _RELIABILITY: charts.reliability_diagram(outcomes),
            _RISK_AND_COVERAGE: charts.risk_coverage(outcomes),
        }
        type_tables[split] = figures.type_table([row for row in rows if row.split == split], "question")

    _render(
        path,
        "comparison.html",
        title=f"Comparison of {len(runs)} runs" if len(runs) > 1 else "One run",
        found=findings.of_runs(runs, rows),
        comparison_parts=figures.comparison_parts(rows),
        footnote=meanings.footnote(rows),
        training_charts=training_charts,
        split_charts=split_charts,
        type_tables=type_tables,
        folders_table=Table(["row", "folders"], folder_lines, labels=2),
        settings_table=_differing_settings(first_seeds),
    )


def write_file_comparison(path: Path, files: Sequence[ScoredFile], rows: Sequence[Row]) -> None:
    """Write the page that compares files of predictions. `rows` is what `comparison.compare_files` makes of them."""
    from fastvqa.report import charts  # matplotlib is slow to load

    outcomes = {str(file.path): file.outcomes for file in files if file.outcomes.confidence is not None}
    confidence_charts = {}
    if outcomes:
        confidence_charts[_RELIABILITY] = charts.reliability_diagram(outcomes)
        confidence_charts[_RISK_AND_COVERAGE] = charts.risk_coverage(outcomes)
    _render(
        path,
        "predictions.html",
        title=f"Comparison of {len(files)} files of predictions" if len(files) > 1 else "One file of predictions",
        found=findings.of_files([file.entry for file in files], rows),
        comparison_parts=figures.comparison_parts(rows),
        footnote=meanings.footnote(rows),
        confidence_charts=confidence_charts,
        type_tables={kind: figures.type_table(rows, kind) for kind in ("answer", "question")},
    )


def _differing_settings(runs: dict[str, ScoredRun]) -> Table:
    """Return a column for each labelled run, and a line for each setting, other than the seed, in which they differ."""
    all_settings = [vars(run.setup.settings) for run in runs.values()]
    names = dict.fromkeys(name for settings in all_settings for name in settings)
    lines = []
    for name in names:
        values = [str(settings.get(name, "")) for settings in all_settings]
        if name != "seed" and len(set(values)) > 1:
            lines.append([name, *values])
    return Table(["setting", *runs], lines, labels=1 + len(runs))


def _render(path: Path, template: str, **values: Any) -> None:
    """Fill in a template from this folder, and write the page."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.globals["meanings"] = meanings
    environment.filters["html_sentence"] = html_sentence
    write_text(path, environment.get_template(template).render(**values))
