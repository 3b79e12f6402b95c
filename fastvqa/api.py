"""The commands as functions. Each takes its flags as keywords, and raises `fastvqa.InputError` on bad input."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

from fastvqa.engine.device import choose_device
from fastvqa.engine.plugins import ROLES, checked_choices
from fastvqa.ingest.matched_predictions import read_predictions
from fastvqa.ingest.options import ReadOptions
from fastvqa.reliability import metrics
from fastvqa.reliability.calibrator import Calibrator
from fastvqa.reliability.leakage.grouping import find_groups
from fastvqa.reliability.prior import PRIORS
from fastvqa.report.comparison import Row, ScoredRun, compare
from fastvqa.report.pages import is_report, write_comparison
from fastvqa.report.styles import STYLES
from fastvqa.runs import finishing, preparing
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.fingerprints import training_fingerprints
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.recalibration import recalibrate
from fastvqa.runs.starting import train_run, train_seeds
from fastvqa.runs.trained import TrainedModel
from fastvqa.runs.training import Execution
from fastvqa.runs.variants import Subset, Variant, apply_variant, describe_variant, list_variants
from fastvqa.serve.answering import Output, answer_file
from fastvqa.serve.exporting import export_run
from fastvqa.serve.predictor import Predictor
from fastvqa.utils.console import log
from fastvqa.utils.distributed import process_group, run_on_rank0
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import StrPath, as_paths
from fastvqa.utils.outputs import new_file, removed_if_empty
from fastvqa.utils.public import raises_input_errors

__all__ = ["Results", "calibrate", "evaluate", "export", "predict", "prepare", "train"]

_READING = [field.name for field in fields(ReadOptions)]

prepare = raises_input_errors(_READING)(preparing.prepare)


class Results:
    """One scored run or several. Printing it shows the table."""

    def __init__(self, runs: Sequence[ScoredRun]) -> None:
        self.runs, self.folders = list(runs), [run.folder for run in runs]
        # What `evaluate --json` prints: the object of metrics.json, or one for each of several folders.
        self.metrics = runs[0].metrics if len(runs) == 1 else {run.name: run.metrics for run in runs}

    @cached_property
    def rows(self) -> list[Row]:
        """For each split, one row for each set of runs that differ only in seed."""
        return compare(self.runs)

    def table(self, style: str = "text") -> str:
        if style not in STYLES:
            raise InputError(f"a table is one of {', '.join(STYLES)}, and not {style!r}")
        return STYLES[style](self.rows)

    def __repr__(self) -> str:
        return self.table()


@raises_input_errors(None)  # its settings depend on the method and the backbone
def train(
    data: StrPath | None = None,
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    seeds: Sequence[int] | None = None,
    resume: bool = False,
    device: str | None = None,
    compile: bool | None = None,
    save_every: float = 300,
    **settings: Any,
) -> Results:
    """Trains a model, calibrates it on val and scores it on every other split.

    Every setting is a keyword, as in `method="glen", batch_size=32`. With `seeds`, `out` gets one run for each.
    """
    choices, execution = checked_choices(settings, _path(config)), Execution(choose_device(device), compile, save_every)
    if seeds is not None and "seed" in settings:
        raise InputError("give either --seed or --seeds")
    with process_group(execution.device), ExitStack() as stack:
        path = out or run_on_rank0(lambda: RunFolder.default_path(choices.get("method"), resume))
        if not out:
            stack.enter_context(removed_if_empty(Path(path)))
        folder = RunFolder(path, trusted=[choices.get(role) for role in ROLES])
        if seeds is None:
            return Results([train_run(folder, choices, _path(data), resume, execution)])
        return Results(train_seeds(folder, seeds, choices, _path(data), resume, execution))


@raises_input_errors([*_READING, *ROLES])
def calibrate(
    run: StrPath | None = None,
    *,
    out: StrPath,
    data: StrPath | None = None,
    split: str | None = None,
    calibration: str | None = None,
    rank: int | None = None,
    predictions: StrPath | None = None,
    annotations: StrPath | None = None,
    device: str | None = None,
    **others: Any,
) -> dict[str, Any]:
    """Fits a finished run afresh as the new run `out`, and returns the object of its metrics.json.

    With `predictions` and `annotations` in the place of a run, it writes a calibrator for them to the file `out`,
    and returns their entry as `evaluate` would. `others` are as for `evaluate`.
    """
    trusted, reading = _trusted_and_reading(others, is_for_runs=run is not None)
    if predictions and annotations and all(value is None for value in (run, data, split, calibration, rank)):
        with new_file(Path(out)) as draft:
            outcomes, counts = _read_outcomes(predictions, annotations, reading)
            calibrator = Calibrator.fit(outcomes)
            calibrator.save(draft)
        if not any(question.image or question.group for question in outcomes.questions):
            log(f"{Path(annotations).name} names no images, so the promises assume that no two questions share one")
        return calibrator.summarise(outcomes) | counts
    if predictions or annotations or run is None:
        raise InputError("give either a RUN folder, or --predictions and --annotations with no flag that is for runs")
    options: dict[str, Any] = {"data_path": _path(data), "split": split, "calibration": calibration, "rank": rank}
    return recalibrate(RunFolder(run, trusted), Path(out), choose_device(device), **options)


@raises_input_errors([*_READING, *ROLES])
def evaluate(
    *runs: StrPath,
    data: StrPath | None = None,
    split: str | Sequence[str] = (),
    prior: str = "train",
    mixture: Sequence[str] | None = None,
    alpha: float | Sequence[float] = (),
    subset: str | Sequence[Subset] = (),
    memory: bool = True,
    report: StrPath | None = None,
    embed_pictures: bool = False,
    predictions: StrPath | None = None,
    annotations: StrPath | None = None,
    calibrator: StrPath | None = None,
    risk: float | None = None,
    bins: int = metrics.BINS,
    device: str | None = None,
    **others: Any,
) -> Any:
    """Scores runs, or folders of seeds, and returns their `Results`.

    With `predictions` and `annotations` in the place of runs, it returns one split's entry of metrics.json. `others`
    are `prepare`'s keywords for reading those files, or else `backbone`, `method` and `member`, which name the runs'
    own classes.
    """
    if not 1 <= bins <= 10_000:
        raise InputError("--bins must be from 1 to 10,000")
    _check_prior(prior)
    trusted, reading = _trusted_and_reading(others, is_for_runs=bool(runs))
    alphas, subsets, splits = _listed(alpha), _listed(subset), _listed(split)
    is_varied = alphas or subsets or not memory or prior != "train"
    is_for_runs = runs or data or splits or mixture or is_varied or report or embed_pictures
    if predictions and annotations and not is_for_runs:
        if risk is not None and not calibrator:
            raise InputError("--risk needs a --calibrator, which `python -m fastvqa.calibrate --predictions` writes")
        fitted = Calibrator.load(calibrator) if calibrator else None
        outcomes, counts = _read_outcomes(predictions, annotations, reading)
        return (fitted.summarise(outcomes, bins, risk) if fitted else metrics.summarise(outcomes, bins)) | counts
    if predictions or annotations or calibrator or not runs:
        raise InputError("give either RUN folders, or --predictions and --annotations with no flag that is for runs")
    if report and Path(report).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report must name an .html file, got {report}")
    torch_device = choose_device(device)

    def score(folder: RunFolder, variant: Variant, draft: Path | None) -> ScoredRun:
        run = Evaluator(TrainedModel.load(folder, torch_device), _path(data))
        seen = (
            None if folder.is_exported and not (variant or embed_pictures) else training_fingerprints(folder, run.data)
        )
        if variant:
            apply_variant(run, variant, seen)
        if risk is not None:
            run.trained.guarantee(risk, prior)  # refuses what cannot be promised, before any work
        outcomes = run.outcomes(splits, prior, mixture)
        summary, trained = run.metrics(outcomes, seen, prior, bins, risk), run.trained
        history = trained.fitted.history
        scored = ScoredRun(
            folder.path, trained.config.training_setup(), summary, outcomes, history, describe_variant(variant)
        )
        if draft and embed_pictures:
            run_on_rank0(lambda: finishing.write_run_report(draft, run, scored, seen, embed=True))
        return scored

    named = [RunFolder(path, trusted) for path in runs]
    folders = {run.path.resolve(): run for folder in named for run in folder.seeds().values() or [folder]}.values()
    with process_group(torch_device), ExitStack() as stack:
        jobs = [
            (run, variant)
            for run in folders
            for variant in list_variants(run.read_config().settings, alphas, subsets, memory)
        ]
        if embed_pictures and not (report and len(jobs) == 1):
            raise InputError("--embed-pictures writes one run's own report, so give it one RUN and --report")
        draft = None
        if report:
            draft = run_on_rank0(lambda: stack.enter_context(new_file(Path(report), "--report", is_report)))
        results = Results([score(*job, draft) for job in jobs])
        if draft and not embed_pictures:
            run_on_rank0(lambda: write_comparison(draft, results.runs, results.rows))
    return results


@raises_input_errors([*_READING, *ROLES])
def predict(
    run: StrPath,
    *,
    out: StrPath,
    questions: StrPath | Sequence[StrPath] | None = None,
    images: StrPath | None = None,
    features: StrPath | Sequence[StrPath] | None = None,
    split: str | None = None,
    data: StrPath | None = None,
    format: str | None = None,
    confidence: bool = False,
    prior: str = "train",
    top: int | None = None,
    risk: float | None = None,
    device: str | None = None,
    **others: Any,
) -> list[dict[str, Any]]:
    """Answers a file of `questions`, or a `split` of prepared data, and returns the rows that it writes to `out`.

    `others` are `prepare`'s keywords for reading files, and `backbone`, `method` and `member`.
    """
    classes = {role: others.pop(role, None) for role in ROLES}
    reading, output = ReadOptions(**others), Output(Path(out), format, confidence, prior, top, risk)
    _check_prior(prior)
    if (split or data) if questions else (not split or images or features or any(others.values())):
        raise InputError("give either --questions with its images and flags for reading, or --split with its --data")
    if images and features:
        raise InputError("give either --images or --features")
    with new_file(output.path) as draft:
        predictor = Predictor(run, device, **classes, load_encoder=not (split or features))
        if risk is not None:
            predictor.trained.guarantee(risk, prior)  # refuses what cannot be promised, before any work
        if predictor.trained.config.data.path is None:
            log("this model was trained on synthetic data")
        if not split:
            return answer_file(
                predictor, as_paths(questions), _path(images), as_paths(features), reading, output, draft
            )
        opened = Evaluator(predictor.trained, _path(data))
        return output.write(draft, opened.trained, opened.split(split), opened.store, {})


def _check_prior(prior: str) -> None:
    if prior not in PRIORS:
        raise InputError(f"--prior must be one of {', '.join(PRIORS)}, got {prior!r}")


@raises_input_errors()
def export(
    run: StrPath,
    *,
    out: StrPath,
    onnx: bool = False,
    data: StrPath | None = None,
    keep_rare_words: bool = False,
    backbone: str | None = None,
    method: str | None = None,
    member: str | None = None,
) -> Path:
    """Writes a finished run as the folder `out`, which answers with no network and no data, and returns its path."""
    export_run(RunFolder(run, [backbone, method, member]), Path(out), onnx, _path(data), keep_rare_words)
    return Path(out)


def _path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, str | int | float) else list(value)


def _trusted_and_reading(keywords: dict[str, Any], is_for_runs: bool) -> tuple[list[str], ReadOptions]:
    trusted = [path for role in ROLES for path in _listed(keywords.pop(role, None))]
    reading = ReadOptions(**keywords)
    if is_for_runs and any(keywords.values()):
        raise InputError("the flags for reading files go with --predictions; a run's data was read by prepare")
    return trusted, reading


def _read_outcomes(
    predictions: StrPath, annotations: StrPath, options: ReadOptions
) -> tuple[metrics.Outcomes, dict[str, int]]:
    questions, answers, confidences, notes, counts = read_predictions(Path(predictions), Path(annotations), options)
    log("\n".join(notes))
    return metrics.Outcomes.of(find_groups(questions, None).apply(questions), answers, confidences), counts
