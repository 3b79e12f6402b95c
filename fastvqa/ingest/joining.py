"""Joins the rows of a split's files into whole questions.

Shards follow one another. Where the questions and their answers are apart, in two files or in two lists of one file,
they are joined by id. Where a table of images is among the files, each image id becomes its file name.

A bad row is one that cannot be used. Each step returns the good rows, and a line with the place and cause of each bad
one, so that the caller can skip or report them all together.
"""

from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from fastvqa.data.columns import Column, Mask
from fastvqa.ingest.cells import id_key
from fastvqa.ingest.question_files import QuestionFile
from fastvqa.ingest.question_rows import GoodAndBadRows, QuestionRows, is_filled
from fastvqa.ingest.reading import column_advice, format_list
from fastvqa.utils.errors import InputError

T = TypeVar("T", bound=Hashable)


def join_answers(files: Sequence[QuestionFile]) -> GoodAndBadRows:
    """Return the rows of `files`, each with its answers and its image's file name. Rows without ids are numbered."""
    image_files = {image_id: name for file in files for image_id, name in file.image_files.items()}
    files = [file for file in files if file.roles]
    if not files:
        raise InputError("there is a table of images, and no column of questions; give --column question=NAME")
    question_files = [file for file in files if file.has_text and not file.has_answers]
    if question_files and any(file.has_answers for file in files):
        answer_files = [file for file in files if file.has_answers or not file.has_text]
        rows, bad_rows = _join_files(question_files, answer_files, all_columns(files))
    else:
        rows, bad_rows = _concatenate_files(files)
    if image_files:
        rows, unlisted = _with_file_names(rows, image_files)
        bad_rows += unlisted
    return rows, bad_rows


def all_columns(files: Sequence[QuestionFile]) -> list[str]:
    """Return the column names of all `files`."""
    return [name for file in files for name in file.columns]


def _join_files(
    question_files: list[QuestionFile], answer_files: list[QuestionFile], columns: list[str]
) -> GoodAndBadRows:
    """Join files of questions to files of answers: by id or, if neither has ids, row by row."""
    both = f"{question_files[0].path} and {answer_files[0].path}"
    has_ids = _has_ids(question_files)
    if has_ids != _has_ids(answer_files):
        raise InputError(f"only one of {both} has ids; {column_advice(columns, 'id')}")
    question_rows = _rows_with_ids(question_files)
    answer_rows = _rows_with_ids(answer_files)
    if not has_ids and question_rows.id[-1] != answer_rows.id[-1]:
        raise InputError(f"{both} have no ids, and differ in their number of rows; give both a column of ids")
    return _join_by_id(question_rows, answer_rows)


def _concatenate_files(files: list[QuestionFile]) -> GoodAndBadRows:
    """Return the rows of `files` in order. If some are only questions and all others only answers, join them by id."""
    rows = _rows_with_ids(files)
    if _are_separate_lists(rows) and _has_ids(files):
        return _join_by_id(rows.take(rows.has_text), rows.take(~rows.has_text))
    if len({file.has_text for file in files if file.rows}) > 1:
        paths = format_list(file.path for file in files)
        raise InputError(f"of {paths}, one must hold the questions and the other their answers")
    return rows, []


def _has_ids(files: Sequence[QuestionFile]) -> bool:
    return any(file.rows.has_id.any() for file in files)


def _are_separate_lists(rows: QuestionRows) -> bool:
    """Return whether some rows have a question, some have answers, and none has both."""
    has_text = rows.has_text
    has_answers = rows.has_answers
    return bool(has_text.any() and has_answers.any() and not (has_text & has_answers).any())


def _rows_with_ids(files: Sequence[QuestionFile]) -> QuestionRows:
    """Return the rows of `files`. If they have no ids, each gets its number from 0, with the bad rows counted."""
    rows = QuestionRows.concatenate([file.rows for file in files])
    if _has_ids(files):
        return rows
    numbers = []
    first_id = 0
    for file in files:
        numbers.append(first_id + file.rows.position)
        first_id += len(file.rows) + len(file.bad_rows)
    return rows.replace(id=Column.of_integers(np.concatenate(numbers)))


def _id_keys(rows: QuestionRows) -> Column[int | str]:
    """Return the ids in the form in which they are compared."""
    if str not in set(map(type, rows.id.values)):  # a number is its own key
        return rows.id
    return rows.id.map(id_key)


def first_with_each_id(rows: QuestionRows) -> GoodAndBadRows:
    """Return the first row with each id, and the bad rows: those with no id, or with one that was already used."""
    keys = _id_keys(rows)
    first_row_of_code = np.empty(len(keys.values), np.int64)
    first_row_of_code[keys.codes[keys.first_rows]] = keys.first_rows
    first_rows = first_row_of_code[keys.codes]
    has_id = rows.has_id
    is_good = has_id & (first_rows == np.arange(len(rows)))
    bad_rows = []
    for row in np.flatnonzero(~is_good).tolist():
        if not has_id[row]:
            bad_rows.append(f"{rows.where(row)}: some records have an id and others have none")
            continue
        first = first_rows[row]
        first_place = rows.place(first)
        if rows.path(first) != rows.path(row):
            first_place = f"{rows.path(first)}, {first_place}"
        bad_rows.append(
            f"{rows.path(row)}, {rows.place(row)}: the id {rows.id[row]} was already used in {first_place} "
            "(--column id= numbers the rows instead)"
        )
    return rows.take(is_good), bad_rows


def _join_by_id(question_rows: QuestionRows, answer_rows: QuestionRows) -> GoodAndBadRows:
    """Give each question the answers with its id. A row on either side that has no partner is bad."""
    annotations, bad_answers = first_with_each_id(answer_rows)
    questions, bad_questions = first_with_each_id(question_rows)
    # No key comes twice, so the code of each in a compact column is its row.
    partners = _id_keys(annotations).compact().codes_of(_id_keys(questions))
    paired = np.flatnonzero(partners >= 0)
    is_unasked = np.ones(len(annotations), bool)
    is_unasked[partners[paired]] = False

    unanswered = np.flatnonzero(partners < 0).tolist()
    faults = {row: _no_partner(questions, row, answer_rows) for row in unanswered}  # by the question's row
    unasked = [_no_partner(annotations, row, question_rows) for row in np.flatnonzero(is_unasked).tolist()]
    questions = questions.take(paired)
    annotations = annotations.take(partners[paired])
    agrees = np.ones(len(paired), bool)
    for pair, fault in _disagreements(questions, annotations).items():
        faults[paired[pair]] = fault
        agrees[pair] = False
    bad_rows = bad_answers + bad_questions + [faults[row] for row in sorted(faults)] + unasked
    return _merge(questions, annotations).take(agrees), bad_rows


def _no_partner(rows: QuestionRows, row: int, other_rows: QuestionRows) -> str:
    """Return the line for a row whose id the other file lacks."""
    return f"{rows.path(row)}, {rows.place(row)}: the id {rows.id[row]} is not in {other_rows.path(0)}"


def _disagreements(questions: QuestionRows, annotations: QuestionRows) -> dict[int, str]:
    """Return, by row, the line for each annotation that names another image or another text than its question."""
    faults = {}
    other_text = annotations.has_text
    if other_text.any():
        other_text &= _differ(questions.text, annotations.text)
    for row in np.flatnonzero(other_text).tolist():
        faults[row] = f"{annotations.where(row)}: the question is not the one in {questions.path(row)}"
    both_have_images = is_filled(questions.image) & is_filled(annotations.image)
    for row in np.flatnonzero(both_have_images & _differ(questions.image, annotations.image)).tolist():
        faults[row] = (
            f"{annotations.where(row)}: it is about image {annotations.image[row]} here, "
            f"and {questions.image[row]} as a question"
        )
    return faults


def _differ(first: Column[str], second: Column[str]) -> Mask:
    return np.asarray(first.codes_of(second) != first.codes)


def _merge(questions: QuestionRows, annotations: QuestionRows) -> QuestionRows:
    """Return each question with its annotation's answers and types, and with any other field that it lacks itself."""
    # If the answers are missing, the later message about that must point to the answers' file.
    has_answers = annotations.has_answers
    return questions.replace(
        image=_first_given(questions.image, annotations.image),
        named_image=_first_given(questions.named_image, annotations.named_image),
        answers=annotations.answers,
        type=_first_given(annotations.type, questions.type),
        answer_type=_first_given(annotations.answer_type, questions.answer_type),
        consensus=annotations.consensus,
        group=_first_given(questions.group, annotations.group),
        choices=_first_given(questions.choices, annotations.choices),
        from_annotators=annotations.from_annotators,
        split=_first_given(questions.split, annotations.split),
        origin=questions.origin.where(has_answers, annotations.origin),
        number=np.where(has_answers, questions.number, annotations.number),
        position=np.where(has_answers, questions.position, annotations.position),
    )


def _first_given(first: Column[T], second: Column[T]) -> Column[T]:
    return first.where(first.is_truthy(), second)


def _with_file_names(rows: QuestionRows, image_files: dict[str, str]) -> GoodAndBadRows:
    """Replace each row's image id by its file name. A row may also give one of those file names itself."""
    file_names = {name: name for name in image_files.values()} | image_files
    good_rows, bad_rows = rows.without(
        ~rows.image.is_in(file_names), lambda row: f"the image id {rows.image[row]!r} is not in the table of images"
    )
    return good_rows.replace(image=good_rows.image.map(file_names.__getitem__)), bad_rows
