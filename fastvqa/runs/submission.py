"""Writes a model's answers as a file: JSON for a challenge's server, or a table for a spreadsheet.

A `.csv` file has the columns `question_id`, `image`, `question`, `references`, `answer`, `confidence`, `correct`,
`accuracy`, `familiar`, `note` and `suggestion`. `correct` and `accuracy` are empty without references. Text that begins
with `=`, `+`, `-` or `@` gets an apostrophe before it, so that no spreadsheet runs it as a formula.

A JSON file lists `{question_id, answer}`, or `{image, answer}` for VizWiz, or `{questionId, prediction}` for GQA. With
`--confidence`, `--top`, `--risk` or `--min-confidence`, each answer also has `familiar`, `note` and `suggestion`.

Ids are written as they came. Without a column of ids, they are the rows' numbers from 0. A question keeps its place
where the model abstains, with `abstained` set and no answer. So does one whose image was skipped under
`--skip-bad-rows`, with the cause in `note`. `evaluate --predictions` reads either file back.

While `predict` works, features wait in the folder `OUT.fastvqa-work`, which is then removed.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fastvqa.data.columns import Column, Mask
from fastvqa.data.questions import Questions
from fastvqa.data.scoring import score_answers
from fastvqa.runs.predictions import Predictions
from fastvqa.utils.files import as_csv, write_json_list, write_text

FORMATS = ("vqa", "vizwiz", "gqa")
Skipped = Mapping[int | str, str]  # for the id of each question that was not asked, the reason
Columns = dict[str, Sequence[Any]]  # by name, each with a value for every question
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def asked_questions(questions: Questions, skipped: Skipped) -> Questions:
    """Return the questions that were not skipped."""
    return questions[~questions.id.is_in(skipped)] if skipped else questions


def default_format(questions: Questions) -> str:
    """Return "vizwiz" if all the images have VizWiz's names, and otherwise "vqa"."""
    if all(name.startswith("VizWiz_") for name in _image_names(questions).distinct()):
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

    A challenge's server takes no keys but its own, so others appear only if confidences, the top answers or
    abstentions were asked for.

    Args:
        path: The file to write.
        questions: All the questions, with the skipped ones.
        predictions: The answers to those that were not skipped, in their order.
        skipped: Why each of the others was not asked.
        layout: One of `FORMATS`.
        with_confidence: Whether to add each answer's confidence.
        with_top: Whether to list the best answers with their probabilities.
    """
    results = _result_columns(questions, predictions, skipped)
    columns: Columns
    if layout == "gqa":
        columns = {"questionId": questions.id.map(str), "prediction": results["answer"]}
    elif layout == "vizwiz":
        columns = {"image": _image_names(questions), "answer": results["answer"]}
    else:
        columns = {"question_id": questions.id, "answer": results["answer"]}
    if with_confidence:
        columns["confidence"] = results["confidence"]
    if with_confidence or with_top or predictions.may_abstain:
        columns["familiar"] = results["familiar"]
        columns["note"] = results["note"]
        columns["suggestion"] = _for_all_questions(predictions.suggestions(), questions, skipped)
    if predictions.may_abstain:
        columns["abstained"] = results["abstained"]
    if with_top:
        rankings = [_ranking(predictions, row) for row in range(len(predictions.confidence))]
        columns["top"] = _for_all_questions(rankings, questions, skipped, lambda reason: [])
    entries = _as_rows(columns)
    write_json_list(path, entries)
    return entries


def write_table(path: Path, questions: Questions, predictions: Predictions, skipped: Skipped) -> list[dict[str, Any]]:
    """Write a CSV file with a row for each question, and return the rows. The arguments are `write_submission`'s."""
    columns = table_columns(questions, predictions, skipped)
    write_columns(path, columns)
    return _as_rows(columns)


def write_columns(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    """Write a CSV file for a spreadsheet."""
    table = as_csv(chain([columns], zip(*columns.values(), strict=True)))
    write_text(path, table, "utf-8-sig")  # Excel knows UTF-8 by its byte-order mark


def table_columns(questions: Questions, predictions: Predictions, skipped: Skipped) -> Columns:
    """Return the columns of `write_table`."""
    results = _result_columns(questions, predictions, skipped)
    columns: Columns = {
        "question_id": questions.id,
        "image": _image_names(questions),
        "question": questions.text,
        "references": Column.of(questions.answers).map(_references_cell),
        "answer": results["answer"],
        "confidence": results["confidence"],
    }

    def add(name: str, values: Sequence[Any]) -> None:
        columns[name] = _for_all_questions(values, questions, skipped)

    asked = asked_questions(questions, skipped)
    scores = score_answers(predictions.answers, asked)
    is_scored = predictions.answered & (asked.answers.lengths > 0)
    add("correct", _or_none(scores.is_correct, is_scored))
    add("accuracy", _or_none(scores.accuracy, is_scored))
    if predictions.may_abstain:
        columns["abstained"] = results["abstained"]
    for place in range(1, predictions.classes.shape[1]):
        has_answer = predictions.classes[:, place] >= 0  # a question with few choices has fewer answers
        add(f"answer_{place + 1}", predictions.answers_in_place(place))
        add(f"probability_{place + 1}", _or_none(predictions.probabilities[:, place], has_answer))
    columns["familiar"] = results["familiar"]
    columns["note"] = results["note"]
    add("suggestion", predictions.suggestions())
    return columns


def _result_columns(questions: Questions, predictions: Predictions, skipped: Skipped) -> Columns:
    """Return each question's answer and how far to trust it. "familiar" says whether the inputs are in-distribution."""
    answers: Column[Any] = predictions.answers
    given_answers = answers.where(predictions.answered, Column.repeat(None, len(answers)))
    return {
        "answer": _for_all_questions(given_answers, questions, skipped),
        "confidence": _for_all_questions(predictions.confidence.tolist(), questions, skipped),
        "familiar": _for_all_questions(predictions.familiar.tolist(), questions, skipped),
        "note": _for_all_questions(predictions.notes(), questions, skipped, lambda reason: reason),
        "abstained": _for_all_questions((~predictions.answered).tolist(), questions, skipped, lambda reason: False),
    }


def _for_all_questions(
    values: Sequence[Any], questions: Questions, skipped: Skipped, if_skipped: Callable[[str], Any] = lambda _: None
) -> Sequence[Any]:
    """Extend the `values` of the asked questions to all of them. A skipped one gets `if_skipped` of its reason."""
    if not skipped:
        return values
    remaining = iter(values)
    return [if_skipped(skipped[key]) if key in skipped else next(remaining) for key in questions.id]


def _as_rows(columns: Columns) -> list[dict[str, Any]]:
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _or_none(values: NDArray[Any], is_present: Mask) -> list[Any]:
    """Return the values as Python's numbers, with None wherever one is not present."""
    cells = values.astype(object)
    cells[~is_present] = None
    return list(cells)


def _image_names(questions: Questions) -> Column[str]:
    """Return the images' names as the user's file gave them."""
    return questions.named_image.where(questions.named_image.is_truthy(), questions.image)


def _references_cell(answers: tuple[str, ...]) -> str:
    if len(answers) > 1:
        return _to_json(answers)
    return "".join(answers)


def _ranking(predictions: Predictions, row: int) -> list[dict[str, Any]]:
    return [{"answer": answer, "probability": probability} for answer, probability in predictions.top(row)]
