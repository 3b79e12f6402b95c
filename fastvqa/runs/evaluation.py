"""The job behind `evaluate RUN...`: scores finished runs on prepared data, and writes a report on request."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fastvqa.report.comparison import ScoredRun
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.fingerprints import training_fingerprints
from fastvqa.runs.finishing import read_out_of_fold, write_run_report
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.runs.variants import Variant, apply_variant, describe_variant
from fastvqa.utils.distributed import run_on_rank0


@dataclass(frozen=True)
class Scoring:
    """On what and how to score each run."""

    data: Path | None  # prepared data, or None for the run's own
    splits: Sequence[str]  # with none, all but train
    prior: str  # the prior of answers towards which they are corrected
    mixture: Sequence[str] | None  # two splits of which a 90/10 mixture is scored too
    bins: int  # of the expected calibration error
    risk: float | None  # an error rate, to show what is answered under its guarantee
    device: torch.device


def run_folders(named: Sequence[RunFolder]) -> list[RunFolder]:
    """Return the runs in the `named` folders, each once. A folder of seeds stands for all the runs in it."""
    by_place = {}
    for folder in named:
        seeds = list(folder.seeds().values())
        for run in seeds or [folder]:
            by_place[run.path.resolve()] = run
    return list(by_place.values())


def score_run(folder: RunFolder, variant: Variant, scoring: Scoring, report: Path | None = None) -> ScoredRun:
    """Score one run.

    Args:
        folder: A finished run or an exported model, which is left as it is.
        variant: Changes to the way in which it answers, such as only some of its members. It may be empty.
        scoring: The data and the options.
        report: Where to write the run's report with copies of images in it, if that is wanted.
    """
    evaluator = Evaluator(TrainedModel.load(folder, scoring.device), scoring.data)
    # An export has no training fingerprints. It is scored without the leakage check, and refused anything more.
    is_plain_export = folder.is_exported and not variant and not report
    fingerprints = None if is_plain_export else training_fingerprints(folder, evaluator.data)
    if variant:
        apply_variant(evaluator, variant, fingerprints)
    if scoring.risk is not None:
        evaluator.trained.guarantee(scoring.risk, scoring.prior)  # refuses an impossible risk before any work
    outcomes = evaluator.outcomes(scoring.splits, scoring.prior, scoring.mixture)
    metrics = evaluator.metrics(outcomes, fingerprints, scoring.prior, scoring.bins, scoring.risk)
    trained = evaluator.trained
    setup = trained.config.training_setup()
    scored = ScoredRun(folder.path, setup, metrics, outcomes, trained.fitted.history, describe_variant(variant))
    if report:
        out_of_fold = read_out_of_fold(folder, evaluator, metrics)
        run_on_rank0(lambda: write_run_report(report, evaluator, scored, fingerprints, out_of_fold, embed=True))
    return scored
