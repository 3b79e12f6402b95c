"""Reads one file of questions or annotations into rows, each with a `Question`.

A role is what a column is used for, such as `id`, `question` or `answer` (see `roles.py`). A row may still lack its
text or its answers, which `joining.py` takes from another file. A bad row is a record that cannot be used. Bad rows
are collected, and the caller decides whether to skip them.

A file may also hold a table of images, like COCO's, which gives the file name for each image id.
"""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from fastvqa.data.answers import fold
from fastvqa.data.question import MAX_QUESTION_LENGTH, Question
from fastvqa.ingest.cells import as_answers, as_id, as_list, as_text
from fastvqa.ingest.choices import as_choices
from fastvqa.ingest.documents import open_document
from fastvqa.ingest.image_cells import read_image_cells
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import BadRowError, Fields, NoQuestionsError, RecordTable, format_list, format_value
from fastvqa.ingest.roles import QUESTION_NAMES, Columns, Roles, column_name, image_table_columns, value_of
from fastvqa.ingest.split_names import normalise_split_name, standard_split
from fastvqa.utils.errors import InputError

_NO_COLUMN = "(absent)"  # stands for the column of a role that has none; no record has this key
_NO_GROUP = ("null", "none", "nan", "n/a", "na", "-", "unknown")
_PLURAL_ANSWER_COLUMNS = ("answers", "direct_answers", "all_answers", "valid_answers")

# Makes a question of a record, and also tells whether its answers came as annotators' records.
_RecordReader = Callable[[Fields], tuple[Question, bool]]
# For each column that might give the split, its value in each row, by the row's index.
_SplitLabels = dict[str, dict[int, str]]


class QuestionRow(NamedTuple):
    """A question, with the place that it came from."""

    question: Question  # its id is empty if the file gives none
    path: Path
    place: str  # such as "line 7"
    position: int  # its index among the file's records, bad ones included
    from_annotators: bool  # whether its answers came as annotators' records, as in VQA
    split: str = ""  # the split that its own record gives, if any

    @property
    def where(self) -> str:
        """The file, the place and the id, for the start of a message."""
        if self.question.id == "":
            return f"{self.path}, {self.place}"
        return f"{self.path}, {self.place} (id {self.question.id})"

    def with_question(self, **changes: Any) -> Self:
        """Return this row with some fields of its question changed."""
        return self._replace(question=self.question._replace(**changes))


class QuestionFile(NamedTuple):
    """What was read from one file."""

    path: Path
    rows: list[QuestionRow]
    bad_rows: list[str]  # the place and the cause of each
    notes: list[str]  # for the user
    columns: list[str]
    roles: dict[str, dict[str, None]]  # each role's columns, as an ordered set; empty for a mere table of images
    headerless: bool  # whether the column names came from --header
    image_files: dict[str, str]  # the file name for each image id, if it has a table of images
    unknown_splits: Sequence[str] = ()  # the values of a `split` column that was not followed

    @property
    def has_text(self) -> bool:
        """Whether any row has the text of a question."""
        return any(row.question.text for row in self.rows)

    @property
    def has_answers(self) -> bool:
        """Whether any row has an answer."""
        return any(row.question.answers for row in self.rows)

    @property
    def unused_columns(self) -> list[str]:
        """The user's columns that took no role. Those that the readers add, such as "(key)", are not listed."""
        used = {name for names in self.roles.values() for name in names}
        return [name for name in self.columns if name and name not in used and not str(name).startswith("(")]

    def describe_columns(self) -> str:
        """Return a line that tells the user which column took which role."""
        return describe_roles(self.roles, self.unused_columns) or "a table of images"


def describe_roles(roles: Mapping[str, Iterable[str]], unused: Sequence[str]) -> str:
    """Return a line such as "question = Q, answer = A; not used: notes"."""
    line = ", ".join(f"{role} = {' and '.join(map(str, names))}" for role, names in roles.items())
    if unused:
        line += f"; not used: {format_list(unused, 12)}"
    return line


def read_question_file(
    path: Path, is_one_split: bool, options: ReadOptions, embedded_folder: Path | None = None
) -> QuestionFile:
    """Read a file of questions, of their answers, or of both.

    Args:
        path: The file.
        is_one_split: Whether the file's name or --split has given it to one split. A column then divides it only if
            that column plainly names splits.
        options: How to read it.
        embedded_folder: Where to save the images that are stored inside the file, if they are wanted.

    Raises:
        NoQuestionsError: If the file holds something else.
    """
    roles = Roles(QUESTION_NAMES, options.chosen_columns)
    document = open_document(path, options, roles)
    file = QuestionFile(
        path, rows=[], bad_rows=[], notes=[], columns=[], roles={}, headerless=document.headerless, image_files={}
    )
    split_labels: _SplitLabels = {}
    for table in document.tables:
        columns = roles.columns(table.columns)
        if "question" in columns or "answer" in columns:
            _add_columns(file, table.columns, columns)
            read_record = _record_reader(columns, document.typed, options, embedded_folder)
            _add_rows(file, table, columns, read_record, split_labels)
        else:
            _add_image_table(file, table)
    if not (file.rows or file.bad_rows or file.image_files):
        raise NoQuestionsError(f"{path} has no questions")
    file.notes.extend(document.notes)

    # In a format without types, the ids are numbers only if all of them can be. An id of 007 makes the others text too.
    if not document.typed and any(isinstance(row.question.id, str) and row.question.id for row in file.rows):
        file.rows[:] = [row.with_question(id=str(row.question.id)) for row in file.rows]
    return _with_splits(file, split_labels, roles, is_one_split)


def _add_columns(file: QuestionFile, names: list[str], columns: Columns) -> None:
    """Note a table's column `names` in `file`, and the roles that they take. The split's column is chosen later."""
    file.columns.extend(name for name in names if name not in file.columns)
    for role, candidates in columns.items():
        if role == "split":
            continue
        used = candidates if role == "choices" else candidates[:1]
        file.roles.setdefault(role, {}).update(dict.fromkeys(used))


def _add_image_table(file: QuestionFile, table: RecordTable) -> None:
    """Add the entries of a table of images to `file`. A table of any other kind is refused."""
    path = file.path
    columns = image_table_columns(table.columns)
    if columns is None:
        raise NoQuestionsError(
            f"{path} has no field for the questions; it has {format_list(table.columns) or 'no objects'}. "
            "Name the right one with --column question=NAME",
            is_table=bool(table.columns),
        )
    id_column, name_column = columns
    for place, record in table.records:
        if isinstance(record, BadRowError):
            raise InputError(f"{path}, {place}: {record}")
        image_id = as_text(record.get(id_column), f"{path}, {place}: {id_column}")
        file_name = as_text(record.get(name_column), f"{path}, {place}: {name_column}")
        if file_name and file.image_files.setdefault(image_id, file_name) != file_name:
            raise InputError(f"{path}: the table of images has two files for the id {image_id}; keep one of them")


def _add_rows(
    file: QuestionFile, table: RecordTable, columns: Columns, read_record: _RecordReader, split_labels: _SplitLabels
) -> None:
    """Add each record of `table` to the rows or the bad rows of `file`, and its possible splits to `split_labels`."""
    rows = file.rows
    bad_rows = file.bad_rows
    path = file.path
    for place, record in table.records:
        if isinstance(record, BadRowError):
            bad_rows.append(f"{path}, {place}: {record}")
            continue
        try:
            question, from_annotators = read_record(record)
            for name in columns.get("split", ()):
                if isinstance(record.get(name), str | int | float):
                    split_labels.setdefault(name, {})[len(rows)] = as_text(record[name], "the split")
        except BadRowError as error:
            bad_rows.append(f"{path}, {_place_with_id(place, record, columns)}: {error}")
            continue
        position = len(rows) + len(bad_rows)
        rows.append(QuestionRow(question, path, place, position, from_annotators))


def _place_with_id(place: str, record: Fields, columns: Columns) -> str:
    """Return the place of a bad record, followed by its id if it has a readable one."""
    identifier = value_of("id", record, columns)
    if not isinstance(identifier, str | int) or identifier == "":
        return place
    short_id = format_value(identifier).strip("'")
    return f"{place} (id {short_id})"


def _record_reader(columns: Columns, typed: bool, options: ReadOptions, embedded_folder: Path | None) -> _RecordReader:
    """Return a function that makes a question of each record in one table.

    Each role is read from the same column in every record, whatever other fields the record has or lacks.
    """
    column = {role: columns.get(role, [_NO_COLUMN])[0] for role in QUESTION_NAMES}
    image_columns = columns.get("image", ())
    choice_columns = columns.get("choices", ())
    separator = options.answer_separator
    is_plural = column_name(column["answer"]) in _PLURAL_ANSWER_COLUMNS
    # Where some records have `answers` and others `answer`, the latter must not pass for unanswered.
    unused_answer_columns = columns.get("answer", [])[1:]
    second_answer = next((name for name in unused_answer_columns if column_name(name) == "answer"), _NO_COLUMN)

    def read(record: Fields) -> tuple[Question, bool]:
        cell = record.get
        answers, from_annotators = as_answers(cell(column["answer"]), separator, is_plural, typed)
        if not answers and cell(second_answer):
            raise BadRowError(
                f"it has {second_answer}, and the answers are in {column['answer']}; use one column for them"
            )
        image, named_image = read_image_cells([*map(cell, image_columns)], embedded_folder)
        # This runs for every record, so the roles that the table lacks are not even converted.
        consensus = as_text(cell(column["consensus"]), "multiple_choice_answer") if "consensus" in columns else ""
        question = Question(
            id=as_id(cell(column["id"]), typed),
            image=image,
            text=as_text(cell(column["question"]), "the question", MAX_QUESTION_LENGTH),
            answers=answers,
            type=_as_type(cell(column["question_type"])) if "question_type" in columns else "",
            answer_type=_as_type(cell(column["answer_type"])) if "answer_type" in columns else "",
            consensus=consensus or None,
            named_image=named_image,
            group=_as_group(cell(column["group"])) if "group" in columns else "",
            choices=as_choices([*map(cell, choice_columns)], separator) if choice_columns else (),
        )
        return question, from_annotators

    return read


def _as_group(value: Any) -> str:
    """Return the name of a patient, study or video, or the empty text. A list or an object counts as one name."""
    if isinstance(value, dict | list | tuple):
        if not value:
            return ""
        value = json.dumps(value, sort_keys=True, default=str)
    group = fold(as_text(value, "the group (--column group= ignores it)", MAX_QUESTION_LENGTH))
    return "" if group in _NO_GROUP else sys.intern(group)


def _as_type(value: Any) -> str:
    """Return the name of a question type or an answer type. A list of types, as in InfographicVQA, is one type."""
    items = as_list(value, parse_text=True)
    if items is None:
        items = [value]
    names = sorted(fold(as_text(item, "a type")) for item in items)
    return sys.intern(", ".join(names))


def _with_splits(file: QuestionFile, split_labels: _SplitLabels, roles: Roles, is_one_split: bool) -> QuestionFile:
    """Return `file` with each row's split, taken from the first column that turns out to give splits."""
    for column, labels in split_labels.items():
        distinct_labels = set(labels.values())
        split_of_label = _splits_in_column(column, distinct_labels, roles, is_one_split)
        if split_of_label is not None:
            for index, label in labels.items():  # in place, since a second copy of a large table costs memory
                file.rows[index] = file.rows[index]._replace(split=split_of_label[label])
            return file._replace(roles=file.roles | {"split": {column: None}})
        if column_name(column) == "split":
            file = file._replace(unknown_splits=sorted(distinct_labels - {""}))
    return file


def _splits_in_column(column: str, labels: set[str], roles: Roles, is_one_split: bool) -> dict[str, str] | None:
    """Return the split for each of a column's `labels`, or None if the column is not to be followed.

    A column such as `mode` or `subset` may mean something else, and is followed only if it names a standard split.
    """
    if column_name(column) == "phrase_type":  # VQA-RAD marks its test questions here
        if is_one_split:  # VQA-RAD-CP keeps the column, but its files divide the questions anew
            return None
        return {label: "test" if label.startswith("test") else "train" for label in labels}
    splits = {label: normalise_split_name(label) for label in labels}
    is_meant_as_split = roles.is_chosen("split", column) or (column_name(column) == "split" and not is_one_split)
    names_standard_split = any(map(standard_split, labels))
    if any(splits.values()) and (is_meant_as_split or names_standard_split):
        return splits
    return None
