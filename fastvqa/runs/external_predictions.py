"""The jobs behind `evaluate --predictions` and `calibrate --predictions`, which take any model's answers."""

from pathlib import Path
from typing import Any

from fastvqa.ingest.matched_predictions import read_predictions
from fastvqa.ingest.options import ReadOptions
from fastvqa.reliability.calibrator import Calibrator
from fastvqa.reliability.leakage.grouping import find_groups
from fastvqa.reliability.metrics import Outcomes, summarise
from fastvqa.utils.console import log, warn
from fastvqa.utils.errors import InputError
from fastvqa.utils.outputs import new_file


def score_predictions(
    predictions: Path,
    annotations: Path,
    reading: ReadOptions,
    *,
    calibrator_path: Path | None,
    bins: int,
    risk: float | None,
) -> dict[str, Any]:
    """Score a file of predictions, and return its figures in the form of one split's entry in metrics.json.

    Args:
        predictions: The model's answers, with or without confidences.
        annotations: The right answers.
        reading: How to read both files.
        calibrator_path: A calibrator to apply to the confidences first.
        bins: The number of bins of the expected calibration error.
        risk: An error rate, to show what is answered under the calibrator's guarantee of it.
    """
    if calibrator_path is None:
        if risk is not None:
            raise InputError("--risk needs a --calibrator, which `python -m fastvqa.calibrate --predictions` writes")
        outcomes, counts = _read_outcomes(predictions, annotations, reading)
        return summarise(outcomes, bins) | counts
    calibrator = Calibrator.load(calibrator_path)
    outcomes, counts = _read_outcomes(predictions, annotations, reading)
    return calibrator.summarise(outcomes, bins, risk) | counts


def calibrate_predictions(predictions: Path, annotations: Path, reading: ReadOptions, out: Path) -> dict[str, Any]:
    """Fit a calibrator to a file of predictions, save it as `out`, and return the figures that it gives them."""
    with new_file(out) as draft:
        outcomes, counts = _read_outcomes(predictions, annotations, reading)
        calibrator = Calibrator.fit(outcomes)
        calibrator.save(draft)
    if not any(outcomes.questions.image.distinct()) and not any(outcomes.questions.group.distinct()):
        warn(f"{annotations.name} names no images, so the risk guarantees assume that no two questions share one")
    return calibrator.summarise(outcomes) | counts


def _read_outcomes(predictions: Path, annotations: Path, reading: ReadOptions) -> tuple[Outcomes, dict[str, int]]:
    """Return how each prediction fares against its annotation, and how many were abstentions or missing."""
    questions, answers, confidences, notes, counts = read_predictions(predictions, annotations, reading)
    log("\n".join(notes))
    grouped = find_groups(questions, None).apply(questions)
    return Outcomes.of(grouped, answers, confidences), counts
