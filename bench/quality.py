"""`python -m bench.quality STUDY...`: trains each method over three seeds, and writes the tables of the manual.

VQA-Med-CP keeps the answers that occur 20 times or more in VQA-Med's train. A question's type is its first three words,
and each type's answers are dealt alternately into two sets, in order of frequency. Train and `test_id` take all the
questions of the first set and a random tenth of the second's, and `test` the reverse. Both tests are drawn from
VQA-Med's val and test, so none of their images is in train.
"""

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
# Each training's label in the tables, and its settings.
TRAININGS: dict[str, tuple[str, dict[str, Any]]] = {
    "baseline": ("baseline", {"method": "baseline"}),
    "rmlvqa": ("RMLVQA", {"method": "rmlvqa"}),
    "glen": ("GLEN", {"method": "glen"}),
    "adavqa": ("AdaVQA", {"method": "adavqa"}),
    QUESTION_ONLY: ("question only", {"method": "baseline"}),
}
PRIORS = {"uniform": "baseline, uniform prior", "estimate": "baseline, estimated prior (transductive)"}


class Column(NamedTuple):
    """A column of a table. By default it shows a percentage."""

    heading: str
    path: str  # of its metric in metrics.json
    scale: int = 100
    digits: int = 1


NETWORK_ACCURACY = Column("Without the retrieval head", "network/accuracy")
ECE = [
    Column("ECE", "ece", scale=1, digits=3),
    Column("ECE, network alone", "network/uncalibrated/ece", scale=1, digits=3),
]
AT_RISK = [
    Column(f"{heading} {risk}", f"at_risk/{risk}/{key}")
    for risk in (0.1, 0.2)
    for heading, key in (("Coverage at risk", "coverage"), ("Its error at", "risk"))
]
ANSWER_TYPES = [Column(name.title(), f"by_answer_type/{name}") for name in ("closed", "open")]


class Study(NamedTuple):
    """What the table of one data set shows."""

    splits: Sequence[str]  # accuracy is shown for each, and everything else for the first
    columns: Sequence[Column] = ECE
    is_shifted: bool = False  # whether correcting the prior gets rows, and each seed's gain a column


STUDIES = {
    "vqa-med": Study(["test", "val"], ECE + AT_RISK),
    "vqa-med-cp": Study(["test", "test_id"], is_shifted=True),
    "vqa-rad": Study(["test"], ANSWER_TYPES + ECE),
    "vqa-rad-cp": Study(["test", "val"], is_shifted=True),
    "synthetic": Study(["test_ood", "test_id"], [], is_shifted=True),
}


def train(study: str, training: str, data: Path, runs: Path) -> None:
    """Train one of TRAININGS on a study's data with each seed. Finished runs stay as they are."""
    folder = data / (f"{study}-no-images" if training == QUESTION_ONLY else study)
    source = None if study == "synthetic" else folder
    api.train(source, runs / study / training, seeds=SEEDS, resume=True, **TRAININGS[training][1])


def _entry(label: str, scored: Results, network: Results, baseline: Results) -> dict[str, Any]:
    """Return the figures of one line of a table. `network` is the same training without its retrieval head."""
    split = scored.rows[0].split
    first = scored.rows[0].metrics
    metrics = first | {f"network/{name}": spread for name, spread in network.rows[0].metrics.items()}
    shown = {NETWORK_ACCURACY.path, *(column.path for study in STUDIES.values() for column in study.columns)}
    ours = [run.outcomes[split].score for run in scored.runs]
    theirs = [run.outcomes[split].score for run in baseline.runs]
    groups = group_indices(scored.runs[0].outcomes[split].questions)
    return {
        "label": label,
        "accuracy": {row.split: row.metrics["accuracy"] for row in scored.rows},
        "difference": paired_bootstrap(np.mean(ours, 0) - np.mean(theirs, 0), groups),
        "gains": [float((a - b).mean()) for a, b in zip(ours, theirs, strict=True)],
        "memory_weights": [run.metrics["memory_weight"] for run in scored.runs],
        "metrics": {name: spread for name, spread in metrics.items() if name in shown},
    }


def score(study: str, runs: Path) -> list[dict[str, Any]]:
    """Evaluate every finished training of a study, and return its figures beside the baseline's."""

    def with_and_without_retrieval(name: str, prior: str = "train") -> tuple[Results, Results]:
        evaluate = partial(api.evaluate, runs / study / name, split=STUDIES[study].splits, prior=prior)
        scored = evaluate()
        if any(run.metrics["memory_weight"] for run in scored.runs):
            return scored, evaluate(memory=False)
        return scored, scored

    finished = [name for name in TRAININGS if len(list((runs / study / name).glob("*/metrics.json"))) == len(SEEDS)]
    lines = {TRAININGS[name][0]: with_and_without_retrieval(name) for name in finished}
    if STUDIES[study].is_shifted:
        lines |= {label: with_and_without_retrieval("baseline", prior) for prior, label in PRIORS.items()}
    return [_entry(label, *results, lines["baseline"][0]) for label, results in lines.items()]


def _spread(spread: Sequence[float] | None, scale: int, digits: int) -> str:
    """Format a mean and a standard deviation, or nothing if the metric is missing."""
    return "" if spread is None else plus_minus(spread[0], spread[1], scale, digits)


def _gain(entry: dict[str, Any], is_shifted: bool) -> str:
    """Format the gain in accuracy over the baseline: each seed's on shifted data, or else the mean and its interval."""
    if is_shifted:
        return ", ".join(f"{100 * gain:+.1f}" for gain in entry["gains"])
    mean, low, high = entry["difference"]
    return f"{100 * mean:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def write_table(name: str, entries: Sequence[dict[str, Any]]) -> None:
    """Write a study's table into the manual. The first of the `entries` is the baseline."""
    study = STUDIES[name]
    columns = [NETWORK_ACCURACY, *study.columns]
    lines = []
    for entry in entries:
        accuracies = [_spread(entry["accuracy"][split], 100, 1) for split in study.splits]
        gain = "" if entry is entries[0] else _gain(entry, study.is_shifted)
        cells = [_spread(entry["metrics"].get(column.path), column.scale, column.digits) for column in columns]
        lines.append([entry["label"], accuracies[0], gain, cells[0], *accuracies[1:], *cells[1:]])
    headings = [column.heading for column in columns]
    against = "Each seed against the baseline's" if study.is_shifted else "Against the baseline"
    header = ["", study.splits[0], against, headings[0], *study.splits[1:], *headings[1:]]
    replace_block(DOCS / "benchmarks/accuracy.md", name, table(header, lines))


def main(arguments: Sequence[str] | None = None) -> None:
    """Train and score the chosen studies, save their results, and write their tables."""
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
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        results[study] = entries
        text = json.dumps(rounded(results), sort_keys=True)
        RESULTS.write_text(text.replace('{"accuracy": {', '\n{"accuracy": {') + "\n")
        write_table(study, entries)


if __name__ == "__main__":
    main()
