"""The figures of metrics.json as rows, for the terminal and the report."""

from collections.abc import Sequence
from typing import Any

from fastvqa.metrics import COSTS, RISKS
from fastvqa.utils.console import print_table, printable

Figures = dict[str, Any]
Indices = list[list[str]]


def percent(value: float | None) -> str:
    return "" if value is None else f"{100 * value:.2f}"


def _cells(split: Figures, answer_types: Sequence[str]) -> dict[str, str]:
    cells = {"questions": f"{split['questions']:,}", "accuracy": percent(split["accuracy"])}
    cells |= {f"({name})": percent(split["by_answer_type"].get(name)) for name in answer_types}
    cells["confidence"] = percent(split.get("mean_confidence"))
    cells |= {name.upper(): f"{split[name]:.3f}" if name in split else "" for name in ("ece", "oc")}
    cells["AUC"] = percent(split.get("auc"))
    cells |= {f"C@{risk:.0%}": percent(split.get("coverage", {}).get(str(risk))) for risk in RISKS}
    return cells | {f"Φ{cost}": percent(split.get("phi", {}).get(str(cost))) for cost in COSTS}


def split_rows(labels: Sequence[str], splits: Sequence[tuple[Sequence[str], Figures]]) -> tuple[list[str], Indices]:
    """A header, and a row for each split after its own `labels`. Columns that nobody fills are left out."""
    answer_types = sorted({name for _, split in splits for name in split["by_answer_type"]})
    cells = [_cells(split, answer_types if 1 < len(answer_types) <= 4 else ()) for _, split in splits]
    columns = [name for name in cells[0] if any(row[name] for row in cells)]
    rows = [[*names, *(row[column] for column in columns)] for (names, _), row in zip(splits, cells, strict=True)]
    return [*labels, *columns], rows


def split_label(name: str, split: Figures) -> str:
    return f"{name} (fitted)" if split["fitted"] else name


def describe(run: Figures) -> str:
    name = run["method"]
    if "members" in run:
        name += (
            f" ({run['members']} × {run['member']}, {'rank ' + str(run['rank']) if run['rank'] else 'not factorised'})"
        )
    prior = {"train": "", "uniform": ", uniform prior", "estimate": ", estimated prior (transductive)"}[run["prior"]]
    return f"{name} on {run['data']} data, calibration {run['calibration']}{prior}"


def print_runs(runs: dict[str, Figures], by_type: bool = False) -> None:
    several = len(runs) > 1
    for folder, run in runs.items():
        skipped = f" ({run['skipped_steps']:,} skipped as not finite)" if run["skipped_steps"] else ""
        print_line(f"{folder}: {describe(run)}")
        print_line(f"  {run['steps']:,} steps{skipped} in {run['train_seconds']:.1f} s on back end {run['backend']}")
    names = dict.fromkeys(name for run in runs.values() for name in run["splits"])
    splits = [
        ([split_label(name, run["splits"][name]), *[folder] * several], run["splits"][name])
        for name in names
        for folder, run in runs.items()
        if name in run["splits"]
    ]
    print_splits(["split", *["run"] * several], splits, by_type)


def print_splits(labels: Sequence[str], splits: Sequence[tuple[Sequence[str], Figures]], by_type: bool) -> None:
    print()
    print_table(*split_rows(labels, splits), labels=len(labels))
    for kind in ("answer", "question") if by_type else ():
        tables = [split[f"by_{kind}_type"] for _, split in splits]
        if names := sorted({name for table in tables for name in table}):
            print()
            rows = [[name, *(percent(table.get(name)) for table in tables)] for name in names]
            print_table([f"{kind} type", *("\n".join(own) for own, _ in splits)], rows)


def print_line(text: str) -> None:
    print(printable(text))
