"""Lines up another system's predictions with the annotated questions, ready to be scored.

A question on which the system abstained is left out. One that it simply did not answer counts as wrong, unless the
user gives --partial.
"""

from pathlib import Path
from typing import NamedTuple

from fastvqa.data.columns import Column
from fastvqa.data.questions import Questions
from fastvqa.data.scoring import score_answers
from fastvqa.ingest.choices import NOTATION_MEANINGS, detect_notation, resolve_choice
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.prediction_files import Prediction, PredictionFile, read_prediction_file
from fastvqa.ingest.reading import format_count, garbage_collector_paused
from fastvqa.utils.errors import InputError

_NO_PREDICTION = Prediction(answer="", confidence=0.0)


class MatchedPredictions(NamedTuple):
    """The questions that are scored, with an answer and a confidence for each."""

    questions: Questions  # in the order of the annotations
    answers: list[str]  # empty where there is no prediction
    confidences: list[float] | None  # None if the file gives none; 0 where there is no prediction
    notes: list[str]  # for the user
    counts: dict[str, int]  # the numbers of `missing` and of `abstained` questions, each only if it is not 0


def read_predictions(path: Path, annotations: Path, options: ReadOptions | None = None) -> MatchedPredictions:
    """Read the predictions in `path`, and match them to the questions in `annotations`."""
    options = options or ReadOptions()
    with garbage_collector_paused():
        file = read_prediction_file(path, annotations, options)
    if options.partial:
        questions = file.questions[file.questions.id.is_in(file.predictions)]
    else:
        questions = file.questions[~file.questions.id.is_in(file.abstained)]
    if not questions:
        cause = ": it abstains on every question" if file.abstained else ""
        raise InputError(f"{path} has no predictions{cause}")

    answers = [file.predictions.get(identifier, _NO_PREDICTION).answer for identifier in questions.id]
    confidences = _confidences(file, questions, path)
    answers, choice_notes = _with_choice_texts(answers, questions, path, options)
    notes = file.notes + choice_notes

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
    if not questions.official[0] and not options.matching:
        notes += _note_on_vqa_matching(questions, answers)
    return MatchedPredictions(questions, answers, confidences, notes, counts)


def _confidences(file: PredictionFile, questions: Questions, path: Path) -> list[float] | None:
    """Return the confidence for each of `questions`, or None if no prediction has one."""
    if all(prediction.confidence is None for prediction in file.predictions.values()):
        return None
    confidences = []
    for identifier in questions.id:
        confidence = file.predictions.get(identifier, _NO_PREDICTION).confidence
        if confidence is None:
            raise InputError(f"{path}: id {identifier} has no confidence, though others have one")
        confidences.append(confidence)
    return confidences


def _with_choice_texts(
    answers: list[str], questions: Questions, path: Path, options: ReadOptions
) -> tuple[list[str], list[str]]:
    """Return the answers with each letter or number that names a choice replaced by that choice's text, and a note."""
    pairs = list(zip(answers, questions.choices, strict=True))
    with_choices = [(answer, choices) for answer, choices in pairs if answer and choices]
    if not with_choices:
        return answers, []
    notation = options.choice_predictions or detect_notation(with_choices, path, "--choice-predictions")
    resolved = [resolve_choice(answer, choices, notation) or answer for answer, choices in pairs]
    note = f"choices: a prediction names its choice {NOTATION_MEANINGS[notation]}"
    unresolved = [answer for answer, choices in with_choices if not resolve_choice(answer, choices, notation)]
    if unresolved:
        note += f"; {len(unresolved):,} name none, and are compared with the reference as text"
    return resolved, [note]


def _note_on_vqa_matching(questions: Questions, answers: list[str]) -> list[str]:
    """Return a note on the answers that VQA's more lenient matching would score higher, if there are any."""
    predictions = Column.of(answers)
    own = score_answers(predictions, questions)
    lenient = score_answers(predictions, questions.replace(official=Column.repeat(True, len(questions))))
    gains = int((lenient.accuracy > own.accuracy).sum())
    if not gains:
        return []
    return [
        f"{format_count(gains, 'prediction')} would score higher under --matching vqa, which also ignores "
        "punctuation, articles and the spelling of numbers"
    ]
