"""Joins the rows of a split's files into whole questions.

Shards follow one another. Where the questions and their answers are apart, in two files or in two lists of one file,
they are joined by id. Where a table of images is among the files, each image id becomes its file name.

A bad row is one that cannot be used. Each step returns the good rows, and a line with the place and cause of each bad
one, so that the caller can skip or report them all together.
"""

from collections.abc import Sequence

from fastvqa.data.question import Question
from fastvqa.ingest.cells import id_key
from fastvqa.ingest.question_files import QuestionFile, QuestionRow
from fastvqa.ingest.reading import column_advice, format_list
from fastvqa.utils.errors import InputError

GoodAndBadRows = tuple[list[QuestionRow], list[str]]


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
    if not has_ids and question_rows[-1].question.id != answer_rows[-1].question.id:
        raise InputError(f"{both} have no ids, and differ in their number of rows; give both a column of ids")
    return _join_by_id(question_rows, answer_rows)


def _concatenate_files(files: list[QuestionFile]) -> GoodAndBadRows:
    """Return the rows of `files` in order. If some are only questions and all others only answers, join them by id."""
    rows = _rows_with_ids(files)
    if _are_separate_lists(rows) and _has_ids(files):
        question_rows = [row for row in rows if row.question.text]
        answer_rows = [row for row in rows if not row.question.text]
        return _join_by_id(question_rows, answer_rows)
    if len({file.has_text for file in files if file.rows}) > 1:
        paths = format_list(file.path for file in files)
        raise InputError(f"of {paths}, one must hold the questions and the other their answers")
    return rows, []


def _has_ids(files: Sequence[QuestionFile]) -> bool:
    return any(row.question.id != "" for file in files for row in file.rows)


def _are_separate_lists(rows: Sequence[QuestionRow]) -> bool:
    """Return whether some rows have a question, some have answers, and none has both."""
    if any(row.question.text and row.question.answers for row in rows):
        return False
    return any(row.question.text for row in rows) and any(row.question.answers for row in rows)


def _rows_with_ids(files: Sequence[QuestionFile]) -> list[QuestionRow]:
    """Return the rows of `files`. If they have no ids, each gets its number from 0, with the bad rows counted."""
    if _has_ids(files):
        return [row for file in files for row in file.rows]
    rows = []
    first_id = 0
    for file in files:
        rows += [row.with_question(id=first_id + row.position) for row in file.rows]
        first_id += len(file.rows) + len(file.bad_rows)
    return rows


def index_by_id(rows: Sequence[QuestionRow]) -> tuple[dict[int | str, QuestionRow], list[str]]:
    """Return the first row with each id, and the bad rows: those with no id, or with one that was already used."""
    by_id: dict[int | str, QuestionRow] = {}
    bad_rows = []
    for row in rows:
        if row.question.id == "":
            bad_rows.append(f"{row.where}: some records have an id and others have none")
            continue
        first = by_id.setdefault(id_key(row.question.id), row)
        if first is not row:
            first_place = first.place if first.path == row.path else f"{first.path}, {first.place}"
            bad_rows.append(
                f"{row.path}, {row.place}: the id {row.question.id} was already used in {first_place} "
                "(--column id= numbers the rows instead)"
            )
    return by_id, bad_rows


def _join_by_id(question_rows: list[QuestionRow], answer_rows: list[QuestionRow]) -> GoodAndBadRows:
    """Give each question the answers with its id. A row on either side that has no partner is bad."""
    answers_by_id, bad_answers = index_by_id(answer_rows)
    questions_by_id, bad_questions = index_by_id(question_rows)
    rows = []
    bad_rows = bad_answers + bad_questions
    for key, question_row in questions_by_id.items():
        answer_row = answers_by_id.pop(key, None)
        if answer_row is None:
            bad_rows.append(_no_partner(question_row, answer_rows[0]))
            continue
        question = question_row.question
        annotation = answer_row.question
        if question.image and annotation.image and question.image != annotation.image:
            bad_rows.append(
                f"{answer_row.where}: it is about image {annotation.image} here, and {question.image} as a question"
            )
        elif annotation.text and question.text != annotation.text:
            bad_rows.append(f"{answer_row.where}: the question is not the one in {question_row.path}")
        else:
            # If the answers are missing, the later message about that must point to the answers' file.
            origin = question_row if annotation.answers else answer_row
            rows.append(
                origin._replace(
                    question=_merge(question, annotation),
                    from_annotators=answer_row.from_annotators,
                    split=question_row.split or answer_row.split,
                )
            )
    bad_rows += [_no_partner(answer_row, question_rows[0]) for answer_row in answers_by_id.values()]
    return rows, bad_rows


def _no_partner(row: QuestionRow, row_of_other_file: QuestionRow) -> str:
    """Return the line for a row whose id the other file lacks."""
    return f"{row.path}, {row.place}: the id {row.question.id} is not in {row_of_other_file.path}"


def _merge(question: Question, annotation: Question) -> Question:
    """Return `question` with the answers and types of `annotation`, and with any other field that it lacks itself."""
    return question._replace(
        image=question.image or annotation.image,
        named_image=question.named_image or annotation.named_image,
        answers=annotation.answers,
        type=annotation.type or question.type,
        answer_type=annotation.answer_type or question.answer_type,
        consensus=annotation.consensus,
        group=question.group or annotation.group,
        choices=question.choices or annotation.choices,
    )


def _with_file_names(rows: Sequence[QuestionRow], image_files: dict[str, str]) -> GoodAndBadRows:
    """Replace each row's image id by its file name. A row may also give one of those file names itself."""
    file_names = {name: name for name in image_files.values()} | image_files
    good_rows = []
    bad_rows = []
    for row in rows:
        image = row.question.image
        if image in file_names:
            good_rows.append(row.with_question(image=file_names[image]))
        else:
            bad_rows.append(f"{row.where}: the image id {image!r} is not in the table of images")
    return good_rows, bad_rows
