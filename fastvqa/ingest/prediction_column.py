"""Checks that the column taken for another system's predictions is not really a copy of the reference answers.

An evaluation log often holds both, under any names: `answer` may be the model's answer in one log and the reference in
the next. Scoring the references against themselves would report an accuracy near 100%. So when another column could as
well hold the predictions, it is called a rival, and the user is asked to choose.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastvqa.data.answers import canonical_answer
from fastvqa.data.question import Question
from fastvqa.ingest.cells import as_list, as_number, without_zero_fraction
from fastvqa.ingest.choices import NOTATIONS, resolve_choice
from fastvqa.ingest.reading import Fields
from fastvqa.ingest.roles import QUESTION_NAMES, UNAMBIGUOUS_PREDICTION_NAMES, Roles

_SUSPICIOUS_AGREEMENT = 0.9  # a column that agrees with the references this often may be a copy of them
_EMPTY_CELLS = ("None", "nan", "", "[]")  # as text
# Sets of columns that identify a layout. In each, the first column is known to hold the predictions.
_KNOWN_LAYOUTS = (
    ("text", "prompt", "answer_id"),  # LLaVA's
    ("answer", "familiar", "note"),  # this and the next are written by fastvqa's own `predict`
    ("answer", "references", "correct"),
)


class Reply(NamedTuple):
    """One record of a file of predictions, with the annotated question that it answers."""

    place: str  # in its file, such as "line 7 (id 12)"
    record: Fields
    question: Question


def rival_columns(replies: Sequence[Reply], column: str, all_columns: list[str], unused: list[str]) -> list[str]:
    """Return the columns that could as well hold the predictions as `column`. With none, `column` is safe to score.

    Args:
        replies: The records of the file.
        column: The column whose name makes it the likeliest to hold the predictions.
        all_columns: All columns of the file.
        unused: The columns that were taken neither for the predictions nor for anything else, such as the id.
    """
    # A name such as `prediction` never holds references. Only a second such column, with other values, is a rival.
    unambiguous = Roles({"prediction": UNAMBIGUOUS_PREDICTION_NAMES}, {}).columns(all_columns).get("prediction", [])
    if column in unambiguous:
        return [other for other in unambiguous if _columns_differ(replies, column, other)]
    if any(column == layout[0] and set(layout) <= set(all_columns) for layout in _KNOWN_LAYOUTS):
        return []

    # A column that always agrees with the references is a copy of them, and so no rival.
    reference_copies = [other for other in unused if _agreement(replies, other) == 1]
    candidates = [other for other in unused if other not in reference_copies]
    if not candidates:
        return []
    # If `column` nearly always agrees with the references, it may be a copy too, and any candidate may be the model's.
    filled = [reply for reply in replies if str(reply.record.get(column)).strip() not in _EMPTY_CELLS]
    if _agreement(filled, column) >= _SUSPICIOUS_AGREEMENT:
        return candidates
    # `answer` is the usual name of the references. Unless they were found in another column, it may hold the log's own
    # version of them, which need not agree with the annotations.
    if column.lower() == "answer" and not reference_copies:
        return _columns_of_free_text(replies, candidates)
    return []


def _columns_differ(replies: Sequence[Reply], first: str, second: str) -> bool:
    return any(reply.record.get(first) != reply.record.get(second) for reply in replies)


def _agreement(replies: Sequence[Reply], column: str) -> float:
    """Return the fraction of the replies whose cell in `column` holds one of their question's reference answers.

    The column may name multiple choices in a way of its own, such as by letter, so the best notation counts.
    """
    has_choices = any(reply.question.choices for reply in replies)
    notations = NOTATIONS if has_choices else ("text",)
    counts = []
    for notation in notations:
        counts.append(sum(_holds_reference(reply.record.get(column), reply.question, notation) for reply in replies))
    return max(counts) / max(1, len(replies))


def _holds_reference(cell: Any, question: Question, notation: str) -> bool:
    """Return whether `cell`, or an item of the list in it, is a reference answer or names one in `notation`."""
    values = [cell, *(as_list(cell, parse_text=True) or ())]
    texts = [without_zero_fraction(str(value).strip()) for value in values if isinstance(value, str | int | float)]
    if question.choices:
        texts += [resolve_choice(text, question.choices, notation) for text in texts]
    references = {canonical_answer(without_zero_fraction(answer), question.official) for answer in question.answers}
    return any(canonical_answer(text, question.official) in references for text in texts if text)


def _columns_of_free_text(replies: Sequence[Reply], columns: list[str]) -> list[str]:
    """Return those `columns` that look like a model's replies: they hold several different texts that are no numbers.

    That rules out a model's name and a score. A column that is known to describe the question, such as
    `question_type`, is ruled out by its name.
    """
    describe_question = [names[0] for names in Roles(QUESTION_NAMES, {}).columns(columns).values()]
    free_text_columns = []
    for column in columns:
        if column in describe_question:
            continue
        cells = [reply.record.get(column) for reply in replies]
        distinct_texts = {str(cell) for cell in cells if isinstance(cell, str | list)}
        not_numbers = [text for text in distinct_texts if math.isnan(as_number(text[:100]))]
        if len(not_numbers) > 1:
            free_text_columns.append(column)
    return free_text_columns
