"""Writes a model's answers as a file: JSON for a challenge's server, or a table for a spreadsheet.

Every question keeps its place in the file, even one that was skipped because its image could not be read.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.scoring import AnswerScores, score_answers
from fastvqa.runs.predictions import Predictions
from fastvqa.utils.files import as_csv, write_json, write_text

FORMATS = ("vqa", "vizwiz", "gqa")
Skipped = Mapping[int | str, str]  # for the id of each question that was not asked, the reason


def asked_questions(questions: Questions, skipped: Skipped) -> Questions:
    """Return the questions that were not skipped."""
    return questions[~questions.id.is_in(skipped)] if skipped else questions


def default_format(questions: Questions) -> str:
    """Return "vizwiz" if all the images have VizWiz's names, and otherwise "vqa"."""
    names = questions.named_image.where(questions.named_image.is_truthy(), questions.image)
    if all(name.startswith("VizWiz_") for name in names.distinct()):
        return "vizwiz"
    return "vqa"


def write_submission(
    path: Path,
    questions: Questions,
    predictions: Predictions,
    skipped: Skipped,
    *,
    layout: str,
    with_confidence: bool,
    with_top: bool,
) -> list[dict[str, Any]]:
    """Write a JSON list with an entry for each question, and return the entries.

    A challenge's server takes no keys but its own, so others appear only if confidences, the top answers or a risk
    were asked for.

    Args:
        path: The file to write.
        questions: All the questions, with the skipped ones.
        predictions: The answers to those that were not skipped, in their order.
        skipped: Why each of the others was not asked.
        layout: One of `FORMATS`.
        with_confidence: Whether to add each answer's confidence.
        with_top: Whether to list the best answers with their probabilities.
    """
    extra_keys = []
    if with_confidence:
        extra_keys.append("confidence")
    if with_confidence or with_top or predictions.guarantee:
        extra_keys += ["familiar", "note"]
    if predictions.guarantee:
        extra_keys.append("abstained")
    entries = []
    for question, row in _with_rows(questions, skipped):
        entry = _challenge_entry(question, _given_answer(predictions, row), layout)
        if extra_keys:
            details = _details(question, predictions, row, skipped)
            entry |= {key: details[key] for key in extra_keys}
        if with_top:
            best = [] if row is None else predictions.top(row)
            entry["top"] = [{"answer": answer, "probability": probability} for answer, probability in best]
        entries.append(entry)
    write_json(path, entries)
    return entries


def write_table(path: Path, questions: Questions, predictions: Predictions, skipped: Skipped) -> list[dict[str, Any]]:
    """Write a CSV file with a row for each question, and return the rows. The arguments are `write_submission`'s."""
    header = ["question_id", "image", "question", "references", "answer", "confidence", "correct", "accuracy"]
    if predictions.guarantee:
        header.append("abstained")
    for place in range(2, predictions.classes.shape[1] + 1):
        header += [f"answer_{place}", f"probability_{place}"]
    header += ["familiar", "note"]
    scores = score_answers(predictions.answers, asked_questions(questions, skipped))
    entries = []
    for question, row in _with_rows(questions, skipped):
        cells = _question_cells(question) | _details(question, predictions, row, skipped)
        if row is not None:
            cells |= _answer_cells(question, predictions, scores, row)
        entries.append({name: cells.get(name) for name in header})
    table = as_csv([header, *(entry.values() for entry in entries)])
    write_text(path, table, "utf-8-sig")  # Excel knows UTF-8 by its byte-order mark
    return entries


def _with_rows(questions: Questions, skipped: Skipped) -> Iterator[tuple[Question, int | None]]:
    """Yield each question with its row among the predictions, or with None if it was skipped."""
    row = 0
    for question in questions:
        if question.id in skipped:
            yield question, None
        else:
            yield question, row
            row += 1


def _image_name(question: Question) -> str:
    """Return the image's name as the user's file gave it."""
    return question.named_image or question.image


def _given_answer(predictions: Predictions, row: int | None) -> str | None:
    """Return the model's answer, or None if the question was skipped or the model abstains."""
    if row is None or not predictions.answered[row]:
        return None
    return predictions.answers[row]


def _challenge_entry(question: Question, answer: str | None, layout: str) -> dict[str, Any]:
    if layout == "gqa":
        return {"questionId": str(question.id), "prediction": answer}
    if layout == "vizwiz":
        return {"image": _image_name(question), "answer": answer}
    return {"question_id": question.id, "answer": answer}


def _details(question: Question, predictions: Predictions, row: int | None, skipped: Skipped) -> dict[str, Any]:
    """Return how far to trust one answer. "familiar" says whether the inputs are in-distribution."""
    if row is None:
        return {"confidence": None, "familiar": None, "note": skipped[question.id], "abstained": False}
    return {
        "confidence": float(predictions.confidence[row]),
        "familiar": bool(predictions.familiar[row]),
        "note": predictions.note(row),
        "abstained": not predictions.answered[row],
    }


def _question_cells(question: Question) -> dict[str, Any]:
    if len(question.answers) > 1:
        references = json.dumps(question.answers, ensure_ascii=False)
    else:
        references = "".join(question.answers)
    return {
        "question_id": question.id,
        "image": _image_name(question),
        "question": question.text,
        "references": references,
    }


def _answer_cells(question: Question, predictions: Predictions, scores: AnswerScores, row: int) -> dict[str, Any]:
    """Return the cells of the answer, of its score if the question has references, and of the runners-up."""
    answer = _given_answer(predictions, row)
    cells: dict[str, Any] = {"answer": answer}
    if answer is not None and question.answers:
        cells["accuracy"] = float(scores.accuracy[row])
        cells["correct"] = bool(scores.is_correct[row])
    runners_up = predictions.top(row)[1:]  # fewer than the columns, if the question has few choices
    for place, (runner_up, probability) in enumerate(runners_up, start=2):
        cells[f"answer_{place}"] = runner_up
        cells[f"probability_{place}"] = probability
    return cells
