"""Scores trained runs on prepared data, or a file of predictions against its annotations."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastvqa import metrics
from fastvqa.confidence.prior import PRIORS
from fastvqa.data.opening import open_data
from fastvqa.inference import evaluation
from fastvqa.inference.trained import TrainedModel
from fastvqa.ingest.layouts import read_predictions, read_questions
from fastvqa.plugins import ROLES
from fastvqa.report.tables import print_runs, print_splits
from fastvqa.run_folder import RunFolder
from fastvqa.utils.console import is_first, run_command
from fastvqa.utils.device import choose_device
from fastvqa.utils.distributed import joined
from fastvqa.utils.errors import InputError


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser("python -m fastvqa.evaluate", description=__doc__, allow_abbrev=False)
    flags.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="run folders; several share one table")
    flags.add_argument("--data", type=Path, help="prepared data; by default, each run's own")
    flags.add_argument("--split", action="append", default=[], metavar="NAME", help="by default, all but train")
    flags.add_argument("--prior", choices=PRIORS, default="train", help="correct answers towards this prior")
    flags.add_argument("--mixture", nargs=2, metavar=("ID", "OOD"), help="add a 90/10 mixture of these two splits")
    flags.add_argument("--predictions", type=Path, metavar="FILE", help="question_id, answer and optionally confidence")
    flags.add_argument("--annotations", type=Path, metavar="FILE", help="the answers to score the predictions against")
    flags.add_argument("--bins", type=int, default=metrics.BINS, metavar="N", help="bins of the ECE")
    flags.add_argument("--json", action="store_true", help="print JSON, with figures as fractions")
    flags.add_argument("--device", help="cpu, cuda or cuda:N; by default, a GPU if there is one")
    for role in ROLES:
        flags.add_argument(f"--{role}", metavar="MODULE:CLASS", help=f"allow the run's own {role} class to be imported")
    return flags


def score_predictions(predictions: Path, annotations: Path, bins: int = metrics.BINS) -> dict[str, Any]:
    questions = read_questions([annotations], need_text=False)
    if not questions[0].answers:
        raise InputError(f"{annotations} has no answers; give the file of annotations, not that of questions")
    return metrics.summarise(metrics.Outcomes.of(questions, *read_predictions(predictions, questions)), bins)


def _score_run(path: Path, options: argparse.Namespace) -> dict[str, Any]:
    trained = TrainedModel.load(
        RunFolder(path), choose_device(options.device), options.backbone, options.method, options.member
    )
    data = open_data(options.data, trained.record.data_path)
    store = evaluation.store_for(trained, data)
    splits = evaluation.scored_splits(trained.record, data, options.split)
    if options.mixture:
        splits |= evaluation.scored_splits(trained.record, data, options.mixture)
    outcomes = evaluation.answer_splits(trained, splits, store, trained.source(store), options.prior)
    if options.mixture:
        inside, outside = options.mixture
        outcomes[f"90% {inside} + 10% {outside}"] = metrics.mixture(outcomes[inside], outcomes[outside])
    return evaluation.figures(trained, data, outcomes, options.prior, options.bins)


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parser()
    options = flags.parse_args(arguments)
    if not 1 <= options.bins <= 10_000:
        flags.error("--bins must be from 1 to 10,000")
    if options.predictions or options.annotations or not options.runs:
        for_runs = options.runs or options.data or options.split or options.mixture or options.prior != "train"
        if for_runs or not (options.predictions and options.annotations):
            flags.error("give either RUN folders, or --predictions and --annotations with no flag that is for runs")
        figures = score_predictions(options.predictions, options.annotations, options.bins)
        if options.json:
            print(json.dumps(figures, indent=1))
        else:
            print_splits(["predictions"], [([options.predictions.name], figures)], by_type=True)
        return
    with joined(choose_device(options.device)):
        runs = {str(path): _score_run(path, options) for path in options.runs}
    if is_first() and options.json:
        print(json.dumps(runs if len(options.runs) > 1 else next(iter(runs.values())), indent=1))
    elif is_first():
        print_runs(runs, by_type=len(runs) == 1)


if __name__ == "__main__":
    run_command(main, "Try --device cpu.")
