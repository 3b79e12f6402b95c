"""`python -m bench.quality STUDY...`: trains each method over three seeds, and writes the tables of docs/results.md."""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastvqa import api
from fastvqa.api import Results
from fastvqa.data.groups import group_indices
from fastvqa.report.comparison import paired_bootstrap

from .tables import DOCS, plus_minus, replace_block, rounded, table

RESULTS = Path(__file__).parent / "results" / "quality.json"
SEEDS = (1, 2, 3)  # the defaults were chosen on val
QUESTION_ONLY = "question-only"  # trains on the study's data as prepared with --no-images
TRAININGS: dict[str, tuple[str, dict[str, Any]]] = {
    "baseline": ("baseline", {"method": "baseline"}),
    "rmlvqa": ("RMLVQA", {"method": "rmlvqa"}),
    "glen": ("GLEN", {"method": "glen"}),
    "adavqa": ("AdaVQA", {"method": "adavqa"}),
    QUESTION_ONLY: ("question only", {"method": "baseline"}),
}
PRIORS = {"uniform": "baseline, uniform prior", "estimate": "baseline, estimated prior (transductive)"}
# A column's heading, its path in metrics.json, its scale and its digits.
Column = tuple[str, str, int, int]
ECE: list[Column] = [("ECE", "ece", 1, 3), ("ECE, network alone", "network/uncalibrated/ece", 1, 3)]
PROMISES: list[Column] = [
    (f"{heading} {risk}", f"at_risk/{risk}/{key}", 100, 1)
    for risk in (0.1, 0.2)
    for heading, key in (("Coverage at risk", "coverage"), ("Its error at", "risk"))
]
ANSWER_TYPES: list[Column] = [(name.title(), f"by_answer_type/{name}", 100, 1) for name in ("closed", "open")]


class Study(NamedTuple):
    splits: Sequence[str]  # accuracy is shown for each, and everything else for the first
    columns: Sequence[Column] = ECE
    is_shifted: bool = False  # whether correcting the prior gets rows, and each seed's gain a column


STUDIES = {
    "vqa-med": Study(["test", "val"], ECE + PROMISES),
    "vqa-med-cp": Study(["test", "test_id"], is_shifted=True),
    "vqa-rad": Study(["test"], ANSWER_TYPES + ECE),
    "vqa-rad-cp": Study(["test", "val"], is_shifted=True),
    "synthetic": Study(["test_ood", "test_id"], [], is_shifted=True),
}


def train(study: str, training: str, data: Path, runs: Path) -> None:
    """Runs that are finished stay as they are."""
    folder = data / (f"{study}-no-images" if training == QUESTION_ONLY else study)
    source = None if study == "synthetic" else folder
    api.train(source, runs / study / training, seeds=SEEDS, resume=True, **TRAININGS[training][1])


def _entry(label: str, scored: Results, network: Results, baseline: Results) -> dict[str, Any]:
    """One line of a table. `network` is the same training without its memory."""
    split, first = scored.rows[0].split, scored.rows[0].metrics
    metrics = first | {f"network/{name}": spread for name, spread in network.rows[0].metrics.items()}
    shown = {"network/accuracy", *(path for study in STUDIES.values() for _, path, _, _ in study.columns)}
    ours, theirs = ([run.outcomes[split].score for run in each.runs] for each in (scored, baseline))
    clusters = group_indices(scored.runs[0].outcomes[split].questions)
    return {
        "label": label,
        "accuracy": {row.split: row.metrics["accuracy"] for row in scored.rows},
        "difference": paired_bootstrap(np.mean(ours, 0) - np.mean(theirs, 0), clusters),
        "gains": [float((a - b).mean()) for a, b in zip(ours, theirs, strict=True)],
        "memory_weights": [run.metrics["memory_weight"] for run in scored.runs],
        "metrics": {name: spread for name, spread in metrics.items() if name in shown},
    }


def score(study: str, runs: Path) -> list[dict[str, Any]]:
    """Every training that has been run, each against the baseline."""

    def with_and_without_memory(name: str, prior: str = "train") -> tuple[Results, Results]:
        evaluate = partial(api.evaluate, runs / study / name, split=STUDIES[study].splits, prior=prior)
        scored = evaluate()
        return scored, evaluate(memory=False) if any(run.metrics["memory_weight"] for run in scored.runs) else scored

    finished = [name for name in TRAININGS if len(list((runs / study / name).glob("*/metrics.json"))) == len(SEEDS)]
    lines = {TRAININGS[name][0]: with_and_without_memory(name) for name in finished}
    if STUDIES[study].is_shifted:
        lines |= {label: with_and_without_memory("baseline", prior) for prior, label in PRIORS.items()}
    return [_entry(label, *results, lines["baseline"][0]) for label, results in lines.items()]


def _spread(spread: Sequence[float] | None, scale: int, digits: int) -> str:
    return "" if spread is None else plus_minus(spread[0], spread[1], scale, digits)


def write_table(study: str, entries: Sequence[dict[str, Any]]) -> None:
    (first, *others), columns, is_shifted = STUDIES[study]
    columns, lines = [("Without the memory", "network/accuracy", 100, 1), *columns], []
    for entry in entries:
        accuracy, *more = (_spread(entry["accuracy"][split], 100, 1) for split in (first, *others))
        gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in entry["difference"]))
        if is_shifted:
            gain = ", ".join(f"{100 * x:+.1f}" for x in entry["gains"])
        without, *cells = (_spread(entry["metrics"].get(path), scale, digits) for _, path, scale, digits in columns)
        lines.append([entry["label"], accuracy, gain * (entry is not entries[0]), without, *more, *cells])
    headings = [column[0] for column in columns]
    against = "Each seed against the baseline's" if is_shifted else "Against the baseline"
    header = ["", first, against, headings[0], *others, *headings[1:]]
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
            if not (STUDIES[study].is_shifted and training == QUESTION_ONLY):
                train(study, training, options.data, options.runs)
        entries = score(study, options.runs)
        results = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | {study: entries}
        text = json.dumps(rounded(results), sort_keys=True)
        RESULTS.write_text(text.replace('{"accuracy": {', '\n{"accuracy": {') + "\n")
        write_table(study, entries)


if __name__ == "__main__":
    main()
