"""Lines up another system's predictions with the annotated questions, ready to be scored.

A question on which the system abstained is left out. One that it simply did not answer counts as wrong, unless the
user gives --partial.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fastvqa.data.columns import Column
from fastvqa.data.questions import Questions
from fastvqa.ingest.annotations import Annotations, read_annotations
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.prediction_files import Prediction, read_prediction_file
from fastvqa.ingest.reading import format_count, garbage_collector_paused
from fastvqa.ingest.replies import take_answers, with_protected_signs
from fastvqa.utils.errors import InputError

_NO_PREDICTION = Prediction(reply="", confidence=0.0)


class MatchedPredictions(NamedTuple):
    """The questions that are scored, with an answer and a confidence for each."""

    questions: Questions  # in the order of the annotations
    answers: Column[str]  # empty where there is no prediction
    confidences: list[float] | None  # None if the file gives none; 0 where there is no prediction
    grades: list[float] | None  # the user's own, under --column score=; 0 where there is no prediction
    notes: list[str]  # for the user
    counts: dict[str, int]  # the numbers of `missing` and of `abstained` questions, each only if it is not 0


def read_predictions(
    paths: Sequence[Path], annotations: Path | None, options: ReadOptions | None = None
) -> list[MatchedPredictions]:
    """Read each file of predictions, and match it to the questions in `annotations`.

    Only predictions that the user has graded can do without annotations. The notes on those go with the first file.
    """
    options = options or ReadOptions()
    if annotations is None and not options.is_graded:
        raise InputError(
            "--predictions needs --annotations, which may be the same file if it has the references too, or else "
            "grades of your own in --column score=NAME"
        )
    with garbage_collector_paused():
        annotated = read_annotations(annotations, options) if annotations else None
        matched = [_match(path, annotated, options) for path in paths]
    if annotated:
        matched[0] = matched[0]._replace(notes=annotated.notes + matched[0].notes)
    return matched


def _match(path: Path, annotations: Annotations | None, options: ReadOptions) -> MatchedPredictions:
    file = read_prediction_file(path, annotations, options)
    if options.partial:
        questions = file.questions[file.questions.id.is_in(file.predictions)]
    else:
        questions = file.questions[~file.questions.id.is_in(file.abstained)]
    if not questions:
        cause = ": it abstains on every question" if file.abstained else ""
        raise InputError(f"{path} has no predictions{cause}")

    predictions = [file.predictions.get(identifier, _NO_PREDICTION) for identifier in questions.id]
    answers = Column.of(prediction.reply for prediction in predictions)
    notes = list(file.notes)
    grades = None
    if options.is_graded:
        grades = [prediction.grade for prediction in predictions]
    else:
        answers, reply_notes = take_answers(answers, questions, path, options)
        notes += reply_notes
        if options.matching == "contains":
            answers, questions = with_protected_signs(answers, questions)

    counts = {}
    if missing := len(file.questions) - len(file.predictions) - len(file.abstained):
        counts["missing"] = missing
    if file.abstained:
        counts["abstained"] = len(file.abstained)
        abstentions = format_count(len(file.abstained), "question")
        notes.append(f"{path.name} abstains on {abstentions}, which the figures leave out")
    if missing:
        fate = "are left out" if options.partial else "count as wrong; --partial leaves them out"
        notes.append(f"{path.name} has no answer to {missing:,} of the {len(file.questions):,} questions, which {fate}")
    return MatchedPredictions(questions, answers, _confidences(predictions, questions, path), grades, notes, counts)


def _confidences(predictions: list[Prediction], questions: Questions, path: Path) -> list[float] | None:
    """Return the confidence of each question's prediction, or None if no prediction has one."""
    if all(prediction.confidence is None for prediction in predictions if prediction.reply):
        return None
    confidences = []
    for identifier, prediction in zip(questions.id, predictions, strict=True):
        if prediction.confidence is None:
            raise InputError(f"{path}: id {identifier} has no confidence, though others have one")
        confidences.append(prediction.confidence)
    return confidences
