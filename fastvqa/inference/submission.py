"""A split's answers as a file: a challenge's JSON, or a table to read in a spreadsheet."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastvqa.data.answers import score_answer
from fastvqa.data.question import Question
from fastvqa.inference.predictions import Predictions
from fastvqa.utils.files import as_csv, write_json, write_text

FORMATS = ("vqa", "vizwiz", "gqa")


def usual_format(questions: Sequence[Question]) -> str:
    return "vizwiz" if all((q.named_image or q.image).startswith("VizWiz_") for q in questions) else "vqa"


def write_submission(
    path: Path, questions: Sequence[Question], predictions: Predictions, layout: str, confidence: bool, top: bool
) -> None:
    entries = []
    for row, question in enumerate(questions):
        answer = predictions.answers[row] if predictions.answered[row] else None
        entry: dict[str, Any]
        if layout == "gqa":
            entry = {"questionId": str(question.id), "prediction": answer}
        elif layout == "vizwiz":
            entry = {"image": question.named_image or question.image, "answer": answer}
        else:
            entry = {"question_id": question.id, "answer": answer}
        if confidence:
            entry["confidence"] = float(predictions.confidence[row])
        if confidence or top or predictions.promise:  # a challenge's server takes no further keys
            entry |= {"familiar": bool(predictions.familiar[row]), "note": predictions.note(row)}
        if predictions.promise:
            entry["abstained"] = answer is None
        if top:
            entry["top"] = [{"answer": text, "probability": share} for text, share in predictions.top(row)]
        entries.append(entry)
    write_json(path, entries)


def write_table(path: Path, questions: Sequence[Question], predictions: Predictions) -> None:
    """With a byte-order mark, by which Excel knows UTF-8."""
    header = ["question_id", "image", "question", "references", "answer", "confidence", "correct", "accuracy"]
    header += ["abstained"] if predictions.promise else []
    header += [f"{name}_{n}" for n in range(2, predictions.classes.shape[1] + 1) for name in ("answer", "probability")]
    lines: list[list[Any]] = [[*header, "familiar", "note"]]
    for row, q in enumerate(questions):
        answered = bool(predictions.answered[row])
        answer = predictions.answers[row] if answered else ""
        references = json.dumps(q.answers, ensure_ascii=False) if len(q.answers) > 1 else "".join(q.answers)
        accuracy, correct = score_answer(answer, q) if answered and q.answers else ("", "")
        cells: list[Any] = [q.id, q.named_image or q.image, q.text, references, answer]
        cells += [float(predictions.confidence[row]), correct, accuracy]
        cells += [not answered] if predictions.promise else []
        cells += [cell for pair in predictions.top(row)[1:] for cell in pair]
        cells += [""] * (len(header) - len(cells))  # it may have fewer choices than that
        lines.append([*cells, bool(predictions.familiar[row]), predictions.note(row)])
    write_text(path, as_csv(lines), "utf-8-sig")
