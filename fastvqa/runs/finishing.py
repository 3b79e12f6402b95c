"""The last stage of a run: scores its saved model, and writes its report, its tables and metrics.json."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastvqa.data.columns import Column
from fastvqa.data.dataset import VQADataset
from fastvqa.data.overlap import Overlap
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.methods.model import VQAModel
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.reliability.metrics import Outcomes
from fastvqa.reliability.multiple_choice import choice_counts
from fastvqa.report.comparison import ScoredRun
from fastvqa.report.images import PageImage, thumbnail_uri
from fastvqa.report.pages import Mistake, SplitDetails, write_report
from fastvqa.runs.attention import attention_map
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.fingerprints import training_fingerprints
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.out_of_fold import OutOfFold
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.distributed import run_on_rank0
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import write_json

_MAX_MISTAKES = 15  # shown for each split
_MAX_SUSPECTS = 20  # labels to check
_MAX_REFERENCES = 3  # shown for each mistake
_MAX_PARAMETERS_FOR_OCCLUSION = 30_000_000


def finish_run(folder: RunFolder, data: VQADataset, device: torch.device) -> None:
    """Score the model in `folder` on `data`, and write the report and then metrics.json, which marks the run finished.

    The model is loaded from its file, so the metrics are exactly those that `fastvqa.evaluate` gives.
    """
    trained = TrainedModel.load(folder, device)
    evaluator = Evaluator(trained, data)
    outcomes = evaluator.outcomes()

    def write() -> None:
        fingerprints = training_fingerprints(folder, data)
        metrics = evaluator.metrics(outcomes, fingerprints)
        scored = ScoredRun(folder.path, trained.config.training_setup(), metrics, outcomes, trained.fitted.history)
        out_of_fold = read_out_of_fold(folder, evaluator, metrics)
        if out_of_fold:
            out_of_fold.write_table(folder.out_of_fold)
        write_run_report(folder.report, evaluator, scored, fingerprints, out_of_fold)
        write_json(folder.metrics, metrics)

    run_on_rank0(write)


def read_out_of_fold(folder: RunFolder, evaluator: Evaluator, metrics: dict[str, Any]) -> OutOfFold | None:
    """Return the answers behind the cross-validation in `metrics`, if there is one and the folder still has them."""
    summary = metrics.get("cross_validation")
    if not (summary and folder.folds.exists()):
        return None
    out_of_fold = OutOfFold(folder, evaluator.data, summary["folds"])
    if summary["fits_confidence"]:
        out_of_fold.refit_confidence()
    return out_of_fold


def write_run_report(
    path: Path,
    evaluator: Evaluator,
    scored: ScoredRun,
    fingerprints: TrainingFingerprints | None,
    out_of_fold: OutOfFold | None,
    embed: bool = False,
) -> None:
    """Write the HTML report of one run.

    Args:
        path: The page to write.
        evaluator: The model and the data that were scored.
        scored: The metrics and the scored answers.
        fingerprints: Hashes of what the run was trained on, to show how far each split overlaps that.
        out_of_fold: The answers of any cross-validation, to show the most suspect labels.
        embed: Whether the page holds small copies of the images. They may be patients', so by default it only links.
    """
    details = {}
    for name, outcomes in scored.outcomes.items():
        questions = outcomes.questions
        baseline = Outcomes.of(questions, _most_common_answers(evaluator.trained, questions), None)
        mistakes = _most_confident_mistakes(evaluator, outcomes, embed)
        overlap = None
        if fingerprints is not None:
            hashes = fingerprints.trained.identify(questions, evaluator.store)
            overlap = Overlap.of(hashes, fingerprints.trained.identities)
        details[name] = SplitDetails(baseline, mistakes, overlap)
    suspects = _most_suspect_labels(evaluator, out_of_fold, embed) if out_of_fold else []
    write_report(path, scored, details, evaluator.trained.fitted.trials, suspects)


def _most_common_answers(trained: TrainedModel, questions: Questions) -> Column[str]:
    """Answer each question with the answer, or the choice, that was most common for its question type in training."""
    vocabulary = trained.vocabulary
    counts = trained.model.counts.cpu()  # [question types, answers]
    most_common_overall = counts.sum(0).argmax()
    most_common_by_type = torch.where(counts.sum(1) > 0, counts.argmax(1), most_common_overall)
    question_types = vocabulary.type_indices(questions)
    columns = most_common_by_type[question_types]

    choices = vocabulary.choices(questions)  # [questions, K]: each choice's answer number, negative if it has none
    if choices.shape[1]:
        counts_of_choices = torch.where(choices >= 0, counts[question_types[:, None], choices.clamp_min(0)], 0)
        choice_columns = len(vocabulary.answers) + counts_of_choices.argmax(1)  # choices follow the vocabulary's
        columns = torch.where(choice_counts(choices) > 0, choice_columns, columns)
    return vocabulary.answers_to(questions, columns)


def _most_confident_mistakes(evaluator: Evaluator, outcomes: Outcomes, embed: bool) -> list[Mistake]:
    """Return the wholly wrong answers of which the model was surest, the surest first."""
    assert outcomes.confidence is not None
    wrong_rows = np.flatnonzero(outcomes.score == 0)
    surest_first = wrong_rows[np.argsort(-outcomes.confidence[wrong_rows], kind="stable")]
    return [_mistake(evaluator, outcomes, row, embed, with_attention=True) for row in surest_first[:_MAX_MISTAKES]]


def _most_suspect_labels(evaluator: Evaluator, out_of_fold: OutOfFold, embed: bool) -> list[Mistake]:
    """Return the most suspect of the labels with which the folds disagreed, without the maps of another model."""
    outcomes = out_of_fold.outcomes
    rows = out_of_fold.most_suspect_first()
    disputed = rows[outcomes.correct[rows] == 0]
    return [_mistake(evaluator, outcomes, row, embed, with_attention=False) for row in disputed[:_MAX_SUSPECTS]]


def _mistake(evaluator: Evaluator, outcomes: Outcomes, row: int, embed: bool, with_attention: bool) -> Mistake:
    assert outcomes.confidence is not None
    question = outcomes.questions[row]
    references = " · ".join(answer for answer, _ in Counter(question.answers).most_common(_MAX_REFERENCES))
    image = _page_image(evaluator, question, embed, with_attention)
    return Mistake(question, outcomes.answers[row], references, outcomes.confidence[row], image)


def _page_image(evaluator: Evaluator, question: Question, embed: bool, with_attention: bool = True) -> PageImage | None:
    """Return a question's image for the page, with where the model looked if that is cheap to find.

    Return None if there is no image file, as for imported features, or if it has gone or changed since `prepare`.
    """
    store = evaluator.store
    if store is None:
        return None
    row = store.rows[question.image]
    entry = store.entries[row]
    if not entry.path:
        return None
    try:
        image = store.load_image(row)
    except InputError:
        return None
    if entry.size and tuple(entry.size) != image.size:
        return None
    uri = thumbnail_uri(image) if embed else Path(entry.path).as_uri()
    attention = None
    if with_attention and _is_attention_cheap(evaluator.trained.model):
        attention = attention_map(evaluator.trained, question, store)
    return PageImage(uri, attention)


def _is_attention_cheap(model: VQAModel) -> bool:
    """Return whether the model has attention of its own, or is small enough for occlusion.

    Occlusion runs the model many times for each question, which for a large one could take longer than its training.
    """
    if model.backbone.has_attention:
        return True
    is_small = sum(parameter.numel() for parameter in model.parameters()) < _MAX_PARAMETERS_FOR_OCCLUSION
    return is_small and not model.backbone.reads_pixels
