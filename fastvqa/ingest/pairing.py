"""Pairs each record of a file of predictions with its question in the annotations.

A record names its question by its id. Without one, it does so by its image if each image has one question, as in
VizWiz, and otherwise by its image and the question's words. A bad row is a record that cannot be used.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fastvqa.data.hashes import normalised_text
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.ingest.cells import MAX_REPLY_LENGTH, as_id, as_text, id_key, without_formula_guard
from fastvqa.ingest.image_cells import read_image_cells
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.question_files import QuestionFile
from fastvqa.ingest.reading import BadRowError, Fields, column_advice, format_value
from fastvqa.ingest.roles import Columns, value_of
from fastvqa.utils.errors import InputError

_ID_LIKE_NAME = re.compile(r"(id|idx|key|\bno\.?|_no|num|number|#)$", re.I)
_Finder = Callable[[Fields], Question]  # returns a record's question, or raises `BadRowError`


class Log(NamedTuple):
    """The content of a file of predictions."""

    records: list[tuple[str, Fields | BadRowError]]  # each record, or its fault, after its place, such as "line 7"
    names: list[str]  # of all its columns
    columns: Columns  # by role
    typed: bool  # whether its format has types of its own, as JSON has and CSV has not


class Reply(NamedTuple):
    """One record of a file of predictions, with the question that it answers."""

    place: str  # in its file, such as "line 7"
    record: Fields
    question: Question


def pair_with_questions(
    log: Log, questions: Questions, annotations: QuestionFile, options: ReadOptions
) -> tuple[list[Reply], list[str]]:
    """Return each record with its question, and the bad rows.

    Args:
        log: The predictions.
        questions: The annotated questions.
        annotations: The file that they came from.
        options: How the files were read.
    """
    find = _choose_finder(log, questions, annotations, options)
    replies: dict[int | str, Reply] = {}
    bad_rows = []
    for place, record in log.records:
        try:
            if isinstance(record, BadRowError):
                raise record
            question = find(record)
            if question.id in replies:
                raise BadRowError(f"the id {question.id} is answered twice")
            replies[question.id] = Reply(place, record, question)
        except BadRowError as error:
            bad_rows.append(f"{place}: {error}")
    return list(replies.values()), bad_rows


def _choose_finder(log: Log, questions: Questions, annotations: QuestionFile, options: ReadOptions) -> _Finder:
    """Return the function that finds a record's question, by the rule at the top of this module."""
    columns = log.columns
    # Annotations in which no id column was found have been numbered from 0.
    were_numbered = "id" not in annotations.roles and "id" not in options.chosen_columns
    if were_numbered and "id" in columns and "question" not in columns:
        # If they do have ids under an unknown name, the pairs would be wrong, with no question text to reveal it.
        id_like = [name for name in annotations.unused_columns if _ID_LIKE_NAME.search(name)]
        if id_like:
            raise InputError(
                f"{annotations.path} has no column that is known to hold the ids. Give --column id={id_like[0]}, "
                "or --column id= to number its rows from 0"
            )
    # A column `index` is taken for the row numbers that pandas writes, unless the annotations have ids for it to match.
    is_pandas_row_number = were_numbered and columns.get("id") == ["index"]
    if "id" not in columns or is_pandas_row_number:
        if "image" in columns and len(questions.image.distinct()) == len(questions):
            return partial(_find_by_key, log, "image", {question.image: question for question in questions})
        if "question" in columns and any(questions.text.distinct()) and "id" not in columns:
            return _WordingFinder(log, questions)
    return partial(_find_by_key, log, "id", dict(zip(questions.id.map(id_key), questions, strict=True)))


def _find_by_key(log: Log, role: str, by_key: dict[Any, Question], record: Fields) -> Question:
    """Return the question with the record's id or image, whether that was written as text or as a number."""
    key = as_id(value_of(role, record, log.columns)) if role == "id" else _image_of(record, log.columns)
    if key == "":
        raise BadRowError(f"there is no question_id; {column_advice(log.names, 'id')}")
    question = by_key.get(key) or by_key.get(id_key(key))
    if question is None and not log.typed:
        question = by_key.get(without_formula_guard(str(key)))
    if question is None:
        raise BadRowError(f"the {role} {key} is not in the annotations")
    if "question" in log.columns:
        _check_wording(_wording_of(record, log.columns), question, f"the {role} {key}")
    return question


def _check_wording(asked: str, question: Question, subject: str) -> None:
    """Refuse a record whose own copy of the question is not the annotated one, since the ids must then be wrong.

    The copy need only contain the annotated words, because a prompt may add its instructions.
    """
    if not asked or not question.text or asked == question.text:
        return
    if f" {normalised_text(question.text)} " not in f" {normalised_text(asked)} ":
        raise BadRowError(
            f"{subject} asks {format_value(asked)} here, and {format_value(question.text)} in the annotations; "
            "name the ids with --column id=NAME, or ignore the wording with --column question="
        )


def _image_of(record: Fields, columns: Columns) -> str:
    return read_image_cells([value_of("image", record, columns)], embedded_folder=None)[0]


def _wording_of(record: Fields, columns: Columns) -> str:
    return as_text(value_of("question", record, columns), "the question", MAX_REPLY_LENGTH)


class _WordingFinder:
    """Finds a record's question by its image and its words. Those that the annotations repeat are paired in order."""

    def __init__(self, log: Log, questions: Sequence[Question]) -> None:
        self._log = log
        self._uses_images = "image" in log.columns and any(question.image for question in questions)
        self._waiting: dict[tuple[str, str], deque[Question]] = defaultdict(deque)
        for question in questions:
            image = question.image if self._uses_images else ""
            self._waiting[image, normalised_text(question.text)].append(question)
        # Without an image to tell them apart, it would be a guess which of these a record answers.
        self._ambiguous = {key for key, same in self._waiting.items() if len({other.image for other in same}) > 1}

    def __call__(self, record: Fields) -> Question:
        image = _image_of(record, self._log.columns) if self._uses_images else ""
        asked = _wording_of(record, self._log.columns)
        key = image, normalised_text(asked)
        if key in self._ambiguous:
            fault = "is asked of several images"
        elif key not in self._waiting:
            fault = "is not in the annotations"
        elif not self._waiting[key]:
            fault = "is answered twice"
        else:
            return self._waiting[key].popleft()
        subject = f"{format_value(asked)} about {image}" if image else format_value(asked)
        raise BadRowError(f"there is no question_id, and {subject} {fault}; {column_advice(self._log.names, 'id')}")
