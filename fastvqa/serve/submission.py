"""Answers as a file: a challenge's JSON, or a table to read in a spreadsheet."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, zip_longest
from pathlib import Path
from typing import Any

from fastvqa.data.answers import score_answer
from fastvqa.data.question import Question
from fastvqa.runs.predictions import Predictions
from fastvqa.utils.files import as_csv, write_json, write_text

FORMATS = ("vqa", "vizwiz", "gqa")
Skipped = Mapping[int | str, str]  # by a question's id, why it was not asked. It keeps its place in the file.


def usual_format(questions: Sequence[Question]) -> str:
    return "vizwiz" if all((q.named_image or q.image).startswith("VizWiz_") for q in questions) else "vqa"


def _rows(questions: Sequence[Question], skipped: Skipped) -> Iterator[tuple[Question, int | None]]:
    """Each question with its row among the predictions, if it has one."""
    rows = count()
    return ((question, None if question.id in skipped else next(rows)) for question in questions)


def write_submission(
    path: Path,
    questions: Sequence[Question],
    predictions: Predictions,
    skipped: Skipped,
    layout: str,
    confidence: bool,
    top: bool,
) -> list[dict[str, Any]]:
    entries = []
    for question, row in _rows(questions, skipped):
        answer = predictions.answers[row] if row is not None and predictions.answered[row] else None
        entry: dict[str, Any]
        if layout == "gqa":
            entry = {"questionId": str(question.id), "prediction": answer}
        elif layout == "vizwiz":
            entry = {"image": question.named_image or question.image, "answer": answer}
        else:
            entry = {"question_id": question.id, "answer": answer}
        if confidence:
            entry["confidence"] = None if row is None else float(predictions.confidence[row])
        if confidence or top or predictions.guarantee:  # a challenge's server takes no further keys
            entry["familiar"] = None if row is None else bool(predictions.familiar[row])
            entry["note"] = skipped[question.id] if row is None else predictions.note(row)
        if predictions.guarantee:
            entry["abstained"] = answer is None and row is not None
        if top:
            best = [] if row is None else predictions.top(row)
            entry["top"] = [{"answer": text, "probability": share} for text, share in best]
        entries.append(entry)
    write_json(path, entries)
    return entries


def write_table(
    path: Path, questions: Sequence[Question], predictions: Predictions, skipped: Skipped
) -> list[dict[str, Any]]:
    """With a byte-order mark, by which Excel knows UTF-8."""
    header = ["question_id", "image", "question", "references", "answer", "confidence", "correct", "accuracy"]
    header += ["abstained"] if predictions.guarantee else []
    header += [f"{name}_{n}" for n in range(2, predictions.classes.shape[1] + 1) for name in ("answer", "probability")]
    header += ["familiar", "note"]
    entries = []
    for q, row in _rows(questions, skipped):
        references = json.dumps(q.answers, ensure_ascii=False) if len(q.answers) > 1 else "".join(q.answers)
        cells: list[Any] = [q.id, q.named_image or q.image, q.text, references]
        if row is None:
            remarks = {"note": skipped[q.id]} | ({"abstained": False} if predictions.guarantee else {})
        else:
            answer = predictions.answers[row] if predictions.answered[row] else None
            accuracy, correct = score_answer(answer, q) if answer is not None and q.answers else (None, None)
            cells += [answer, float(predictions.confidence[row]), correct, accuracy]
            cells += [answer is None] if predictions.guarantee else []
            cells += [cell for pair in predictions.top(row)[1:] for cell in pair]  # it may have fewer choices
            remarks = {"familiar": bool(predictions.familiar[row]), "note": predictions.note(row)}
        entries.append(dict(zip_longest(header, cells)) | remarks)
    write_text(path, as_csv([header, *(entry.values() for entry in entries)]), "utf-8-sig")
    return entries
