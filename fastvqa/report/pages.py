"""The two HTML pages: a run's report, and a comparison of runs. Whatever goes into them is escaped."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from fastvqa.data.overlap import Overlap
from fastvqa.data.question import Question
from fastvqa.reliability.metrics import Outcomes, mean_by
from fastvqa.report import figures
from fastvqa.report.comparison import Row, ScoredRun, group_by_experiment, rows_of
from fastvqa.report.images import PageImage
from fastvqa.utils.console import Table
from fastvqa.utils.files import write_text

_REPORT_START = re.compile(
    rb'\s*<!doctype html>.*<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:.*'
    rb"<style>\s*body \{ font: 15px/1\.5 system-ui, sans-serif; color: #1c2430;",
    re.DOTALL,
)


class Mistake(NamedTuple):
    question: Question
    answer: str
    references: str
    confidence: float
    picture: PageImage | None


class SplitDetails(NamedTuple):
    guessing: Outcomes  # of always giving each type's commonest training answer
    mistakes: list[Mistake]
    overlap: Overlap | None  # with all that the model was trained on, if that is known


def is_report(path: Path) -> bool:
    """Whether the file is a page that fastvqa wrote, which is known by how layout.html begins."""
    with path.open("rb") as file:
        return _REPORT_START.match(file.read(4096)) is not None


def _write(path: Path, template: str, **values: Any) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    write_text(path, environment.get_template(template).render(**values))


def _against_guessing(outcomes: Outcomes, guessing: Outcomes) -> Table:
    types = [question.type for question in outcomes.questions]
    model, blind = mean_by(types, outcomes.score), mean_by(types, guessing.score)
    guess = dict(zip(types, guessing.answers, strict=True))
    lines = [
        [name, guess[name], f"{count:,}", figures.percent(blind[name]), figures.percent(model[name])]
        for name, count in Counter(types).most_common()
    ]
    return Table(["question type", "prior's answer", "questions", "training prior", "model"], lines, labels=2)


def write_report(
    path: Path, run: ScoredRun, details: dict[str, SplitDetails], trials: Sequence[Sequence[float]]
) -> None:
    from fastvqa.report import charts  # matplotlib is slow to load

    metrics, rows = run.metrics, rows_of(run.metrics["splits"])
    splits = {row.split_label: run.outcomes[row.split] for row in rows}
    sections = {
        "Training": {
            "Loss": charts.curves({"": [run.history]}, "loss", "training loss"),
            "Accuracy on a sample of val": charts.curves({"": [run.history]}, "val_accuracy", "accuracy"),
        },
        "Confidence": {
            "Reliability; a dot's size shows its share of the questions": charts.reliability(splits),
            "Risk and coverage": charts.risk_coverage(splits),
        },
    }
    if rank := metrics.get("rank"):
        caption = "{} on the fitting part of val over rank, before calibration"
        columns = {"Accuracy": 1, "ECE": 2}
        sections["Rank"] = {
            caption.format(y): charts.over_rank(trials, rank, column, y) for y, column in columns.items()
        }
    _write(
        path,
        "page.html",
        title=figures.describe(metrics),
        run=metrics,
        verdict=figures.verdict(metrics),
        overlap_notes=figures.overlap_notes(metrics),
        summary=figures.summary_table(rows),
        calibration=figures.calibration_table(rows),
        promises=metrics["risk"] and figures.guarantee_table(metrics["risk"], metrics["splits"]),
        promise_note=metrics["risk"] and figures.guarantee_note(metrics["risk"]),
        shared={name: split.overlap for name, split in details.items() if split.overlap},
        sections=sections,
        types={r.split_label: _against_guessing(run.outcomes[r.split], details[r.split].guessing) for r in rows},
        mistakes={row.split_label: details[row.split].mistakes for row in rows},
        settings=Table(
            ["setting", "value"], [[name, str(value)] for name, value in vars(run.setup.settings).items()], 2
        ),
    )


def _differing_settings(groups: dict[str, list[ScoredRun]]) -> Table:
    settings = [vars(group[0].setup.settings) for group in groups.values()]
    names = dict.fromkeys(name for values in settings for name in values if name != "seed")
    lines = [[name, *(str(values.get(name, "")) for values in settings)] for name in names]
    return Table(["setting", *groups], [line for line in lines if len(set(line[1:])) > 1], labels=1 + len(groups))


def write_comparison(path: Path, runs: Sequence[ScoredRun], rows: Sequence[Row]) -> None:
    from fastvqa.report import charts  # matplotlib is slow to load

    groups, splits = group_by_experiment(runs), {}
    histories = {label: [run.history for run in group] for label, group in groups.items()}
    folders = [[label, ", ".join(str(run.folder) for run in group)] for label, group in groups.items()]
    for split in dict.fromkeys(row.split for row in rows):
        first_seeds = {label: group[0].outcomes[split] for label, group in groups.items() if split in group[0].outcomes}
        curves = {
            "Reliability of each row's first seed": charts.reliability(first_seeds),
            "Risk and coverage of each row's first seed": charts.risk_coverage(first_seeds),
        }
        splits[split] = curves, figures.type_table([row for row in rows if row.split == split], "question")
    _write(
        path,
        "comparison.html",
        title=f"Comparison of {len(runs)} runs" if len(runs) > 1 else "One run",
        synthetic=any(run.metrics["synthetic"] for run in runs),
        summary=figures.comparison_table(rows),
        training={
            "Loss of every seed; each method has its own scale": charts.curves(histories, "loss", "training loss"),
            "Accuracy of every seed on a sample of val": charts.curves(histories, "val_accuracy", "accuracy"),
        },
        splits=splits,
        folders=Table(["row", "folders"], folders, labels=2),
        settings=_differing_settings(groups),
    )
