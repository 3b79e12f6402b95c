"""The jobs behind `evaluate --predictions` and `calibrate --predictions`, which take any model's answers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastvqa.ingest.matched_predictions import MatchedPredictions, read_predictions
from fastvqa.ingest.options import ReadOptions
from fastvqa.reliability.calibrator import Calibrator
from fastvqa.reliability.leakage.grouping import find_groups
from fastvqa.reliability.metrics import Outcomes, summarise
from fastvqa.report.comparison import ScoredFile
from fastvqa.utils.console import log, warn
from fastvqa.utils.errors import InputError
from fastvqa.utils.outputs import new_file


def score_predictions(
    paths: Sequence[Path],
    annotations: Path | None,
    reading: ReadOptions,
    *,
    calibrator_paths: Sequence[Path],
    bins: int,
    risk: float | None,
) -> list[ScoredFile]:
    """Score each file of predictions.

    Args:
        paths: The files of the models' answers, with or without confidences.
        annotations: The right answers. Predictions that the user has graded need none.
        reading: How to read all the files.
        calibrator_paths: For each file, a calibrator to apply to its confidences first; or none at all.
        bins: The number of bins of the expected calibration error.
        risk: An error rate, to show what is answered under the calibrator's guarantee of it.
    """
    if risk is not None and not calibrator_paths:
        raise InputError("--risk needs a --calibrator, which `python -m fastvqa.calibrate --predictions` writes")
    if len(calibrator_paths) not in (0, len(paths)):
        raise InputError("a calibrator fits one model, so give --calibrator one file for each of --predictions")
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("--predictions names one file twice")
    calibrators = [Calibrator.load(path) for path in calibrator_paths]
    scored = []
    for index, matched in enumerate(read_predictions(paths, annotations, reading)):
        outcomes = _outcomes(matched)
        if calibrators:
            entry = calibrators[index].summarise(outcomes, bins, risk)
            outcomes = calibrators[index].apply(outcomes)
        else:
            entry = summarise(outcomes, bins)
        scored.append(ScoredFile(paths[index], entry | matched.counts, outcomes))
    return scored


def calibrate_predictions(path: Path, annotations: Path | None, reading: ReadOptions, out: Path) -> dict[str, Any]:
    """Fit a calibrator to a file of predictions, save it as `out`, and return the figures that it gives them."""
    with new_file(out) as draft:
        (matched,) = read_predictions([path], annotations, reading)
        outcomes = _outcomes(matched)
        calibrator = Calibrator.fit(outcomes)
        calibrator.save(draft)
    if not any(outcomes.questions.image.distinct()) and not any(outcomes.questions.group.distinct()):
        source = annotations or path
        warn(f"{source.name} names no images, so the risk guarantees assume that no two questions share one")
    return calibrator.summarise(outcomes) | matched.counts


def _outcomes(matched: MatchedPredictions) -> Outcomes:
    """Tell the user how a file was read, and return how each of its predictions fares."""
    log("\n".join(matched.notes))
    grouped = find_groups(matched.questions, None).apply(matched.questions)
    if matched.grades is None:
        return Outcomes.of(grouped, matched.answers, matched.confidences)
    return Outcomes.graded(grouped, matched.answers, matched.confidences, matched.grades)
