"""The commands as functions.

Each function takes its command's flags as keywords, with underscores for hyphens. A flag such as `--no-memory` is
`memory=False`, except that `--no-images` is `no_images=True`. Where the command would print an error, the function
raises `fastvqa.InputError`. If the system refused a file, that error is also an `OSError`.

Messages go to the logger `"fastvqa"`, which writes to standard error. To send them to your own handlers, clear its
`handlers` and set its `propagate`. A call leaves torch's random generators and transformers' verbosity as it found
them.

Implementation:

The decorator `raises_input_errors` sees to the errors and the generators. Its argument lists the keywords that
`**others` accepts: those for reading files, and `ROLES`, which are `backbone`, `method` and `member`.
"""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import fields
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from fastvqa.engine.device import choose_device
from fastvqa.engine.plugins import ROLES, checked_choices
from fastvqa.ingest.options import ReadOptions
from fastvqa.reliability import metrics
from fastvqa.reliability.prior import PRIORS
from fastvqa.report.comparison import Row, ScoredFile, ScoredRun, compare, compare_files
from fastvqa.report.pages import is_report, write_comparison, write_file_comparison
from fastvqa.report.styles import STYLES
from fastvqa.runs import preparing
from fastvqa.runs.evaluation import Scoring, run_folders, score_run
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.external_predictions import calibrate_predictions, score_predictions
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.recalibration import recalibrate
from fastvqa.runs.starting import train_run, train_seeds
from fastvqa.runs.training import Execution
from fastvqa.runs.variants import Subset, Variant, list_variants
from fastvqa.serve.answering import Output, QuestionFiles, answer_files
from fastvqa.serve.exporting import export_run
from fastvqa.serve.predictor import Predictor
from fastvqa.utils.console import warn
from fastvqa.utils.distributed import process_group, run_on_rank0
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import StrPath, as_paths
from fastvqa.utils.outputs import new_file, removed_if_empty
from fastvqa.utils.public import raises_input_errors

__all__ = ["Results", "calibrate", "evaluate", "export", "predict", "prepare", "train"]

_READING_KEYWORDS = [field.name for field in fields(ReadOptions)]
_MAX_BINS = 10_000
_RUNS_OR_PREDICTIONS = "or --predictions and --annotations with no flag that is for runs"

prepare = raises_input_errors(_READING_KEYWORDS)(preparing.prepare)


class Results:
    """One scored run or several. Printing it shows the table that compares them.

    Attributes:
        runs: The scored runs.
        folders: The folder of each.
        metrics: What `evaluate --json` prints: the object of metrics.json or, for several runs, one by each's name.
    """

    def __init__(self, runs: Sequence[ScoredRun]) -> None:
        self.runs = list(runs)
        self.folders = [run.folder for run in runs]
        if len(runs) == 1:
            self.metrics = runs[0].metrics
        else:
            self.metrics = {run.name: run.metrics for run in runs}

    @cached_property
    def rows(self) -> list[Row]:
        """The table's rows: for each split, one for each set of runs that differ only in their seed."""
        return compare(self.runs)

    def table(self, style: str = "text") -> str:
        """Return the table that compares the runs, as "text", "markdown", "csv" or "latex".

        Args:
            style: One of those four.

        Raises:
            InputError: For any other style.
        """
        if style not in STYLES:
            raise InputError(f"a table is one of {', '.join(STYLES)}, and not {style!r}")
        return STYLES[style](self.rows)

    def __repr__(self) -> str:
        return self.table()


class FileResults(Results):
    """One scored file of predictions or several. It has no `runs` or `folders`.

    Attributes:
        files: The scored files.
        metrics: What `evaluate --json` prints: a dict like one split's entry in metrics.json or, for several files,
            one by each's path.
    """

    def __init__(self, files: Sequence[ScoredFile], split: str) -> None:
        super().__init__([])
        self.files = list(files)
        self.rows = compare_files(files, split)
        if len(files) == 1:
            self.metrics = files[0].entry
        else:
            self.metrics = {str(file.path): file.entry for file in files}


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
    """Train a model, calibrate it on val, and score it on every other split.

    Args:
        data: A folder from `prepare`. By default, a synthetic task.
        out: The run's folder. By default, a new one in runs/.
        config: A TOML file of settings, which the keywords override.
        seeds: Train one run for each of these, in `out`/seed-N.
        resume: Go on from the run's checkpoint, if it has one.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        compile: True uses torch.compile. False also turns the CUDA graph off.
        save_every: The seconds between two checkpoints within an epoch.
        **settings: Any of the run's settings, as in `method="glen", batch_size=32`. `folds=5` cross-validates.

    Returns:
        The scored run, or one for each seed.

    Raises:
        InputError: If a setting or the data is invalid, `out` is taken, or training diverges.
    """
    choices = checked_choices(settings, _path(config))
    execution = Execution(choose_device(device), compile, save_every)
    if seeds is not None and "seed" in settings:
        raise InputError("give either --seed or --seeds")
    with process_group(execution.device), ExitStack() as stack:
        if not out:
            out = run_on_rank0(lambda: RunFolder.default_path(choices.get("method"), resume))
            stack.enter_context(removed_if_empty(Path(out)))
        folder = RunFolder(out, trusted=[choices.get(role) for role in ROLES])
        if seeds is None:
            return Results([train_run(folder, choices, _path(data), resume, execution)])
        return Results(train_seeds(folder, seeds, choices, _path(data), resume, execution))


@raises_input_errors([*_READING_KEYWORDS, *ROLES])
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
    """Fit confidences and risk thresholds without training: for a finished run, or for any model's predictions.

    Give either `run`, or `predictions` and `annotations`. Predictions with grades, `column="score=NAME"`, need none.

    Args:
        run: A finished run, which is left as it is.
        out: The new run's folder or, for predictions, the calibrator's JSON file.
        data: Prepared data with answers. By default, the run's own.
        split: The split to fit on. By default val, or all of other data that is one table.
        calibration: The kind of calibration, as in `train`.
        rank: GLEN's rank. 0 chooses it afresh, and by default it stays.
        predictions: A file of a model's answers, with a confidence or a log-probability for each.
        annotations: A file of the right answers, with each question's image.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        **others: For predictions, `prepare`'s keywords for reading files. For a run with classes of your own,
            `backbone`, `method` and `member`, which allow them to be imported.

    Returns:
        The object of the new run's metrics.json or, for predictions, one split's entry of such an object.

    Raises:
        InputError: If the arguments contradict each other, an input cannot be read or does not suit the run, or `out`
            is taken.
    """
    trusted, reading = _split_keywords(others, is_for_runs=run is not None)
    has_run_keywords = any(value is not None for value in (run, data, split, calibration, rank))
    if predictions and not has_run_keywords:
        path = _one_path(predictions, "--predictions")
        annotations_path = _one_path(annotations, "--annotations") if annotations else None
        return calibrate_predictions(path, annotations_path, reading, Path(out))
    if predictions or annotations or run is None:
        raise InputError(f"give either a RUN folder, {_RUNS_OR_PREDICTIONS}")
    return recalibrate(
        RunFolder(run, trusted),
        Path(out),
        choose_device(device),
        data_path=_path(data),
        split=split,
        calibration=calibration,
        rank=rank,
    )


@raises_input_errors([*_READING_KEYWORDS, *ROLES])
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
    predictions: StrPath | Sequence[StrPath] | None = None,
    annotations: StrPath | None = None,
    calibrator: StrPath | Sequence[StrPath] | None = None,
    risk: float | None = None,
    bins: int = metrics.BINS,
    device: str | None = None,
    **others: Any,
) -> Any:
    """Score trained runs on prepared data, or files of predictions against their annotations.

    Give either `runs`, or `predictions` and `annotations`. Predictions with grades, `column="score=NAME"`, need none.

    Args:
        *runs: Run folders, folders of seeds or exported models, to compare.
        data: Prepared data. By default, each run's own.
        split: The split or splits to score. By default, all but train.
        prior: The prior of answers towards which to correct them: "train" for none, "uniform" or "estimate".
        mixture: An in-distribution and an out-of-distribution split, whose 90/10 mixture is scored too.
        alpha: Score RMLVQA under each of these weights of its two heads.
        subset: Score only these members of an ensemble, as in "1,3", or "all" for every subset.
        memory: False scores the network alone, without its retrieval head.
        report: An .html file to write, which compares the runs or the files.
        embed_pictures: Make that file one run's own report, with copies of images in it.
        predictions: A file of a model's answers, with or without confidences, or a list of such files to compare.
        annotations: A file of the right answers.
        calibrator: A file from `calibrate`, to apply to those confidences, or a list with one for each file.
        risk: Also show what is answered under the guarantee of this error rate, and how often it is wrong.
        bins: The number of bins of the expected calibration error.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        **others: For predictions, `prepare`'s keywords for reading files. For runs with classes of your own,
            `backbone`, `method` and `member`, which allow them to be imported.

    Returns:
        `Results` for runs, or for a list of files. For one file of predictions that is not in a list, a dict like one
        split's entry in metrics.json.

    Raises:
        InputError: If the arguments contradict each other, or an input cannot be read or does not suit a run.
    """
    if not 1 <= bins <= _MAX_BINS:
        raise InputError(f"--bins must be from 1 to {_MAX_BINS:,}")
    _check_prior(prior)
    trusted, reading = _split_keywords(others, is_for_runs=bool(runs))
    alphas = _as_list(alpha)
    subsets = _as_list(subset)
    splits = _as_list(split)
    changes_answers = any([alphas, subsets, not memory, prior != "train"])
    has_run_keywords = any([runs, data, splits, mixture, changes_answers, embed_pictures])
    if report and Path(report).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report must name an .html file, got {report}")
    if predictions and not has_run_keywords:
        results = _score_files(predictions, annotations, calibrator, reading, report=report, bins=bins, risk=risk)
        return results.metrics if isinstance(predictions, str | PathLike) else results
    if predictions or annotations or calibrator or not runs:
        raise InputError(f"give either RUN folders, {_RUNS_OR_PREDICTIONS}")

    scoring = Scoring(_path(data), splits, prior, mixture, bins, risk, choose_device(device))
    folders = run_folders([RunFolder(path, trusted) for path in runs])
    with process_group(scoring.device):
        jobs = []
        for folder in folders:
            variants = list_variants(folder.read_config().settings, alphas, subsets, memory)
            jobs += [(folder, variant) for variant in variants]
        if embed_pictures and not (report and len(jobs) == 1):
            raise InputError("--embed-pictures writes one run's own report, so give it one RUN and --report")
        if report:
            return _score_with_report(jobs, scoring, Path(report), embed_pictures)
        return Results([score_run(folder, variant, scoring) for folder, variant in jobs])


def _score_files(
    predictions: StrPath | Sequence[StrPath],
    annotations: StrPath | None,
    calibrator: StrPath | Sequence[StrPath] | None,
    reading: ReadOptions,
    *,
    report: StrPath | None,
    bins: int,
    risk: float | None,
) -> FileResults:
    """Score each file of predictions, and write the page that compares them if `report` names one."""
    annotations_path = _one_path(annotations, "--annotations") if annotations else None
    calibrators = as_paths(calibrator or None)
    with new_file(Path(report), "--report", is_report) if report else nullcontext() as draft:
        files = score_predictions(
            as_paths(predictions), annotations_path, reading, calibrator_paths=calibrators, bins=bins, risk=risk
        )
        results = FileResults(files, split=annotations_path.name if annotations_path else "graded")
        if draft:
            write_file_comparison(draft, files, results.rows)
    for row in results.rows[1:]:
        if row.difference is None:
            warn(f"{row.label} was scored on other questions than {results.rows[0].label}, so it has no difference")
    return results


def _score_with_report(
    jobs: list[tuple[RunFolder, Variant]], scoring: Scoring, report: Path, is_one_run_report: bool
) -> Results:
    """Score each run in its variant, and write either the one run's own report or a page that compares them all."""
    with ExitStack() as stack:
        # The file is reserved first, so that a name that is taken is refused before any work.
        draft = run_on_rank0(lambda: stack.enter_context(new_file(report, "--report", is_report)))
        if is_one_run_report:
            folder, variant = jobs[0]
            return Results([score_run(folder, variant, scoring, report=draft)])
        results = Results([score_run(folder, variant, scoring) for folder, variant in jobs])
        run_on_rank0(lambda: write_comparison(draft, results.runs, results.rows))
        return results


@raises_input_errors([*_READING_KEYWORDS, *ROLES])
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
    min_confidence: float | None = None,
    device: str | None = None,
    **others: Any,
) -> list[dict[str, Any]]:
    """Answer a file of questions, or a split of prepared data, and write the answers to a file.

    Give either `questions` or `split`. To ask single questions, use `fastvqa.Predictor`.

    Args:
        run: A finished run, or an exported model.
        out: The file to write: a table if it ends in .csv, and otherwise JSON.
        questions: A file that `prepare` reads, or its shards.
        images: The folder of their images, unless the file holds them.
        features: In the place of `images`, features in any form that `prepare` takes.
        split: The name of a split of `data`.
        data: Prepared data. By default, the run's own.
        format: The layout of the JSON: "vqa", "vizwiz" or "gqa". By default "vqa", or "vizwiz" for VizWiz's images.
        confidence: Add each answer's confidence to the JSON. A table always has it.
        prior: The prior of answers towards which to correct them: "train" for none, "uniform" or "estimate".
        top: List this many of the best answers, with their probabilities.
        risk: Abstain wherever that is needed to guarantee this error rate among the answers given.
        min_confidence: In the place of `risk`, abstain below this confidence. That guarantees no error rate.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        **others: `prepare`'s keywords for reading files. For a run with classes of your own, also `backbone`,
            `method` and `member`, which allow them to be imported.

    Returns:
        The rows that were written, one for each question.

    Raises:
        InputError: If the arguments contradict each other, an input cannot be read or does not suit the run, or `out`
            exists.
    """
    classes = {role: others.pop(role, None) for role in ROLES}
    reading = ReadOptions(**others)
    output = Output(
        Path(out), layout=format, confidence=confidence, prior=prior, top=top, risk=risk, min_confidence=min_confidence
    )
    _check_prior(prior)
    has_file_keywords = any([questions, images, features, *others.values()])
    has_split_keywords = any([split, data])
    if not (questions or split) or (has_file_keywords and has_split_keywords):
        raise InputError("give either --questions with its images and flags for reading, or --split with its --data")
    if images and features:
        raise InputError("give either --images or --features")
    with new_file(output.path) as draft:
        may_need_encoder = not split and not features
        predictor = Predictor(run, device, **classes, load_encoder=may_need_encoder)
        trained = predictor.trained
        trained.check_abstention(risk, min_confidence, prior)  # before any work
        if trained.config.data.path is None:
            warn("this model was trained on synthetic data")
        if split:
            evaluator = Evaluator(trained, _path(data))
            return output.write(draft, trained, evaluator.split(split), evaluator.store, skipped={})
        files = QuestionFiles(as_paths(questions), _path(images), as_paths(features), reading)
        return answer_files(predictor, files, output, draft)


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
    """Write a finished run as a folder that answers with no network and no data.

    Args:
        run: A finished run, which is left as it is.
        out: The folder to make.
        onnx: Also write model.onnx, for ONNX Runtime. This needs the `onnx` extra.
        data: For a run of an earlier release, its training data, if that has moved.
        keep_rare_words: For such a run, keep the words that only a few groups of its training questions used.
        backbone: The import path of the run's backbone, if it is your own, which allows it to be imported.
        method: The same for its method.
        member: The same for the method of an ensemble's members.

    Returns:
        The path of the new folder.

    Raises:
        InputError: If the run is unfinished, `out` is taken, or the model cannot be traced for ONNX.
    """
    folder = RunFolder(run, trusted=[backbone, method, member])
    export_run(folder, Path(out), onnx, _path(data), keep_rare_words)
    return Path(out)


def _check_prior(prior: str) -> None:
    if prior not in PRIORS:
        raise InputError(f"--prior must be one of {', '.join(PRIORS)}, got {prior!r}")


def _path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)


def _one_path(given: StrPath | Sequence[StrPath], flag: str) -> Path:
    """Return the file of a flag that takes one. Of several, none may be passed over in silence."""
    path, *others = as_paths(given)
    if others:
        raise InputError(f"{flag} takes one file here, and got {1 + len(others)}")
    return path


def _as_list(value: Any) -> list[Any]:
    """Return the values of a keyword that takes none, one or several."""
    if value is None:
        return []
    if isinstance(value, str | int | float):
        return [value]
    return list(value)


def _split_keywords(keywords: dict[str, Any], is_for_runs: bool) -> tuple[list[str], ReadOptions]:
    """Separate the import paths of the classes that runs may load from the options for reading files."""
    trusted = []
    for role in ROLES:
        trusted += _as_list(keywords.pop(role, None))
    reading = ReadOptions(**keywords)
    if is_for_runs and any(keywords.values()):
        raise InputError("the flags for reading files go with --predictions; a run's data was read by prepare")
    return trusted, reading
