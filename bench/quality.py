"""`python -m bench.quality STUDY...`: trains each method over three seeds, and writes the tables of docs/results.md."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastvqa import api
from fastvqa.report.comparison import Row

from .tables import DOCS, plus_minus, replace_block, rounded, table

RESULTS = Path(__file__).parent / "results" / "quality.json"
SEEDS = (1, 2, 3)  # the defaults were chosen with seed 0
QUESTION_ONLY = "question-only"  # trains on the study's data as prepared with --no-images
TRAININGS: dict[str, tuple[str, dict[str, Any]]] = {
    "baseline": ("baseline", {"method": "baseline"}),
    "rmlvqa": ("RMLVQA", {"method": "rmlvqa"}),
    "rmlvqa-long": ("RMLVQA, `--epochs 40`", {"method": "rmlvqa", "epochs": 40}),
    "glen": ("GLEN", {"method": "glen"}),
    "focal": ("focal", {"method": "focal"}),
    "adavqa": ("AdaVQA", {"method": "adavqa"}),
    QUESTION_ONLY: ("question only", {"method": "baseline"}),
}
PRIORS = {"uniform": "baseline, uniform prior", "estimate": "baseline, estimated prior (transductive)"}
# A column's heading, its path in metrics.json, its scale and its digits.
CALIBRATION = [("ECE", "ece", 1, 3), ("ECE, uncalibrated", "uncalibrated/ece", 1, 3), ("AUC", "auc", 100, 1)]
PROMISES = [
    (f"{heading} {risk}", f"at_risk/{risk}/{key}", 100, 1)
    for risk in (0.1, 0.2)
    for heading, key in (("Coverage at risk", "coverage"), ("Its error at", "risk"))
]


class Study(NamedTuple):
    splits: Sequence[str]  # accuracy is shown for each, and everything else for the first
    columns: Sequence[tuple[str, str, int, int]] = CALIBRATION
    is_shifted: bool = False  # whether correcting the prior gets rows


STUDIES = {
    "vqa-med": Study(["test", "val"], CALIBRATION + PROMISES),
    "vqa-rad": Study(["test"]),
    "vqa-rad-cp": Study(["test", "val"], is_shifted=True),
    "synthetic": Study(["test_ood", "test_id", "test_balanced"], [], is_shifted=True),
}


def train(study: str, training: str, data: Path, runs: Path) -> None:
    """Runs that are finished stay as they are."""
    folder = data / (f"{study}-no-images" if training == QUESTION_ONLY else study)
    source = None if study == "synthetic" else folder
    api.train(source, runs / study / training, seeds=SEEDS, resume=True, **TRAININGS[training][1])


def _entry(label: str, rows: Sequence[Row]) -> dict[str, Any]:
    """One line of a table, from a training's row for each split."""
    metrics = {name: spread for name, spread in rows[0].metrics.items() if not name.startswith("by_question_type")}
    accuracy = {row.split: row.metrics["accuracy"] for row in rows}
    return {"label": label, "accuracy": accuracy, "difference": rows[0].difference, "metrics": metrics}


def score(study: str, runs: Path) -> list[dict[str, Any]]:
    """Every training that has been run, each against the baseline."""
    splits = STUDIES[study].splits
    finished = [name for name in TRAININGS if len(list((runs / study / name).glob("*/metrics.json"))) == len(SEEDS)]
    rows = api.evaluate(*(runs / study / name for name in finished), split=splits).rows
    entries = [_entry(TRAININGS[name][0], rows[index :: len(finished)]) for index, name in enumerate(finished)]
    for prior, label in PRIORS.items() if STUDIES[study].is_shifted else ():
        entries.append(_entry(label, api.evaluate(runs / study / "baseline", split=splits, prior=prior).rows))
    return entries


def _spread(spread: Sequence[float] | None, scale: int, digits: int) -> str:
    return "" if spread is None else plus_minus(spread[0], spread[1], scale, digits)


def write_table(study: str, entries: Sequence[dict[str, Any]]) -> None:
    (first, *others), columns, _ = STUDIES[study]
    lines = []
    for entry in entries:
        accuracy, *more = (_spread(entry["accuracy"][split], 100, 1) for split in (first, *others))
        gain = (
            "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in entry["difference"]))
            if entry["difference"]
            else ""
        )
        cells = [_spread(entry["metrics"].get(path), scale, digits) for _, path, scale, digits in columns]
        lines.append([entry["label"], accuracy, gain, *more, *cells])
    header = ["", first, "Against the baseline", *others, *(column[0] for column in columns)]
    replace_block(DOCS / "results.md", study, table(header, lines))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=list(STUDIES))
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds prepared data under each study's name")
    parser.add_argument("--runs", type=Path, default=Path("runs/quality"), help="finished runs there are not repeated")
    parser.add_argument("--only", nargs="+", choices=list(TRAININGS), default=list(TRAININGS), help="what to train")
    options = parser.parse_args(arguments)
    for study in options.studies:
        for training in dict.fromkeys(["baseline", *options.only]):
            if (study, training) != ("synthetic", QUESTION_ONLY):
                train(study, training, options.data, options.runs)
        entries = score(study, options.runs)
        results = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | {study: entries}
        text = json.dumps(rounded(results), sort_keys=True)
        RESULTS.write_text(text.replace('{"accuracy": {', '\n{"accuracy": {') + "\n")
        write_table(study, entries)


if __name__ == "__main__":
    main()
