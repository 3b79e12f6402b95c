"""One page that compares runs: their table, their curves, and the settings in which they differ."""

from collections.abc import Sequence
from pathlib import Path

from fastvqa.report import formats
from fastvqa.report.comparison import Row, ScoredRun, group_by_seed
from fastvqa.report.templates import render
from fastvqa.utils.files import write_text


def _differing_settings(groups: dict[str, list[ScoredRun]]) -> list[list[str]]:
    settings = [vars(group[0].record.settings) for group in groups.values()]
    names = dict.fromkeys(name for values in settings for name in values if name != "seed")
    lines = [[name, *(str(values.get(name, "")) for values in settings)] for name in names]
    return [line for line in lines if len(set(line[1:])) > 1]


def _by_question_type(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    names = sorted({name for row in rows for name in row.metrics if name.startswith("by_question_type/")})
    lines = [[name.partition("/")[2], *(formats.spread(row.metrics.get(name)) for row in rows)] for name in names]
    return ["question type", *(row.label for row in rows)], lines


def write_comparison(path: Path, runs: Sequence[ScoredRun], rows: Sequence[Row]) -> None:
    from fastvqa.report import charts  # matplotlib is slow to load

    groups = group_by_seed(runs)
    histories = {label: [run.history for run in group] for label, group in groups.items()}
    splits = {}
    for split in dict.fromkeys(row.split for row in rows):
        first_seeds = {label: group[0].outcomes[split] for label, group in groups.items() if split in group[0].outcomes}
        curves = {
            "Reliability of each row's first seed": charts.reliability(first_seeds),
            "Risk and coverage of each row's first seed": charts.risk_coverage(first_seeds),
        }
        splits[split] = curves, _by_question_type([row for row in rows if row.split == split])
    page = render(
        "comparison.html",
        title=f"Comparison of {len(runs)} runs" if len(runs) > 1 else "One run",
        synthetic=any(run.metrics["synthetic"] for run in runs),
        summary=formats.cells(rows),
        training={
            "Loss of every seed; each method has its own scale": charts.curves(histories, "loss", "training loss"),
            "Accuracy of every seed on a sample of val": charts.curves(histories, "val_accuracy", "accuracy"),
        },
        splits=splits,
        folders=[[label, ", ".join(str(run.folder) for run in group)] for label, group in groups.items()],
        settings=(["setting", *groups], _differing_settings(groups)),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, page)
