"""`fastvqa.api.evaluate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastvqa import metrics
from fastvqa.api.results import Results, StrPath
from fastvqa.confidence.external import Calibrator
from fastvqa.confidence.prior import PRIORS
from fastvqa.data.opening import open_data
from fastvqa.inference import evaluation
from fastvqa.inference.trained import TrainedModel
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.prediction_files import read_predictions
from fastvqa.report.comparison import ScoredRun
from fastvqa.report.comparison_page import write_comparison
from fastvqa.run_folder import RunFolder
from fastvqa.training.seeds import seed_runs
from fastvqa.training.variants import Subset, Variant, describe_variant, variants, vary
from fastvqa.utils.console import log
from fastvqa.utils.device import choose_device
from fastvqa.utils.distributed import joined, run_on_rank0
from fastvqa.utils.errors import InputError


def evaluate(
    *runs: StrPath,
    data: StrPath | None = None,
    split: str | Sequence[str] = (),
    prior: str = "train",
    mixture: Sequence[str] | None = None,
    alpha: float | Sequence[float] = (),
    subset: str | Sequence[Subset] = (),
    report: StrPath | None = None,
    predictions: StrPath | None = None,
    annotations: StrPath | None = None,
    calibrator: StrPath | None = None,
    risk: float | None = None,
    bins: int = metrics.BINS,
    device: str | None = None,
    backbone: str | None = None,
    method: str | None = None,
    member: str | None = None,
    **reading: Any,
) -> Any:
    """Scores runs, or folders of seeds, and returns their `Results`.

    With `predictions` and `annotations` in the place of runs, it returns one split's entry of metrics.json. Those files
    are read under `prepare`'s keywords for reading, such as `column` and `matching`.
    """
    if not 1 <= bins <= 10_000:
        raise InputError("--bins must be from 1 to 10,000")
    if prior not in PRIORS:
        raise InputError(f"--prior must be one of {', '.join(PRIORS)}, got {prior!r}")
    options = ReadOptions(**reading)
    alphas = [alpha] if isinstance(alpha, int | float) else list(alpha)
    subsets = [subset] if isinstance(subset, str) else list(subset)
    is_for_runs = runs or data or split or mixture or alphas or subsets or report or prior != "train"
    if predictions and annotations and not is_for_runs:
        if risk is not None and not calibrator:
            raise InputError("--risk needs a --calibrator, which `python -m fastvqa.calibrate --predictions` writes")
        fitted = Calibrator.load(calibrator) if calibrator else None
        outcomes = read_outcomes(Path(predictions), Path(annotations), options)
        return fitted.summarise(outcomes, bins, risk) if fitted else metrics.summarise(outcomes, bins)
    if predictions or annotations or calibrator or not runs:
        raise InputError("give either RUN folders, or --predictions and --annotations with no flag that is for runs")
    if any(reading.values()):
        raise InputError("the flags for reading files go with --predictions; a run's data was read by prepare")
    if report and Path(report).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report must name an .html file, got {report}")
    torch_device, names = choose_device(device), [split] if isinstance(split, str) else list(split)

    def score(folder: RunFolder, variant: Variant) -> ScoredRun:
        trained = vary(TrainedModel.load(folder, torch_device, backbone, method, member), variant)
        if risk is not None:
            trained.promise(risk, prior)  # refuses what cannot be promised, before any work
        dataset = open_data(None if data is None else Path(data), trained.data_path)
        store = evaluation.store_for(trained, dataset)
        splits = evaluation.scored_splits(trained.record, dataset, names)
        if mixture:
            splits |= evaluation.scored_splits(trained.record, dataset, mixture)
        outcomes = evaluation.answer_splits(trained, splits, store, prior)
        if mixture:
            inside, outside = mixture
            outcomes[f"90% {inside} + 10% {outside}"] = metrics.mixture(outcomes[inside], outcomes[outside])
        summary = evaluation.run_metrics(trained, dataset, outcomes, prior, bins, risk)
        history, val = trained.fitted.history, trained.fitted.val
        return ScoredRun(folder.path, trained.record, summary, outcomes, history, val, describe_variant(variant))

    with joined(torch_device):
        jobs = [
            (folder, variant)
            for folder in _run_folders(runs)
            for variant in variants(folder.read_record(backbone, method, member).settings, alphas, subsets)
        ]
        results = Results([score(folder, variant) for folder, variant in jobs])
        if report:
            run_on_rank0(lambda: write_comparison(Path(report), results.runs, results.rows))
    return results


def _run_folders(paths: Sequence[StrPath]) -> list[RunFolder]:
    """Each run once, with a folder of seeds standing for its runs."""
    folders = [run for path in paths for run in seed_runs(RunFolder(Path(path))) or [RunFolder(Path(path))]]
    return list({folder.path.resolve(): folder for folder in folders}.values())


def read_outcomes(predictions: Path, annotations: Path, options: ReadOptions) -> metrics.Outcomes:
    questions, answers, confidences, notes = read_predictions(predictions, annotations, options)
    log("\n".join(notes))
    return metrics.Outcomes.of(questions, answers, confidences)
