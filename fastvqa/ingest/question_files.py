"""From the records of one file to its questions."""

import base64
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fastvqa.data.answers import fold
from fastvqa.data.hashes import content_hash
from fastvqa.data.question import MAX_QUESTION_LENGTH, Question
from fastvqa.ingest.cells import as_answers, as_id, as_list, as_text
from fastvqa.ingest.choices import as_choices
from fastvqa.ingest.documents import open_document
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import BadRowError, Fields, NoQuestionsError, RecordTable, format_list, format_value
from fastvqa.ingest.roles import QUESTION_NAMES, Columns, Roles, column_name, image_table_columns, value_of
from fastvqa.ingest.split_names import normalise_split_name, standard_split
from fastvqa.utils.errors import InputError

_ABSENT = "(absent)"  # the column of a role that has none
_NO_GROUP = ("null", "none", "nan", "n/a", "na", "-", "unknown")
# A data URL, or how JPEG, PNG, GIF, WebP, TIFF and BMP begin in base64.
_BASE64 = re.compile(r"data:[\w/+.-]*;base64,|(?=/9j/|iVBORw0KGgo|R0lGOD|UklGR|SUkq|TU0AK|Qk)")
_SHORTEST_PICTURE = 50
_PLURAL = ("answers", "direct_answers", "all_answers", "valid_answers")


_Reader = Callable[[Fields], tuple[Question, bool]]  # also tells whether the answers are annotators' records


class QuestionRow(NamedTuple):
    question: Question  # its id is empty if the file gives none
    path: Path
    place: str
    position: int  # among the file's records, bad ones included
    annotators: bool  # whether its answers are annotators' records, as in VQA
    split: str = ""  # as its own record gives it

    @property
    def where(self) -> str:
        return f"{self.path}, {self.place}" + ("" if self.question.id == "" else f" (id {self.question.id})")

    def with_question(self, **changes: Any) -> "QuestionRow":
        return self._replace(question=self.question._replace(**changes))


class QuestionFile(NamedTuple):
    path: Path
    rows: list[QuestionRow]
    bad_rows: list[str]  # each with its place and its cause
    notes: list[str]
    columns: list[str]
    roles: dict[str, dict[str, None]]  # the columns that took each role, in order
    headerless: bool
    picture_names: Mapping[str, str]
    unknown_splits: Sequence[str] = ()  # the values of a `split` column that was not followed

    @property
    def has_text(self) -> bool:
        return any(row.question.text for row in self.rows)

    @property
    def has_answers(self) -> bool:
        return any(row.question.answers for row in self.rows)

    @property
    def unused(self) -> list[str]:
        used = {name for names in self.roles.values() for name in names}
        return [name for name in self.columns if name and name not in used and not str(name).startswith("(")]

    def describe(self) -> str:
        return describe_roles(self.roles, self.unused) or "a table of pictures"


def describe_roles(roles: Mapping[str, Iterable[str]], unused: Sequence[str]) -> str:
    used = ", ".join(f"{role} = {' and '.join(map(str, names))}" for role, names in roles.items())
    return used + (f"; not used: {format_list(unused, 12)}" if unused else "")


def read_question_file(
    path: Path, is_one_split: bool, options: ReadOptions, pictures: Path | None = None
) -> QuestionFile:
    """Only a column that plainly names splits divides a file that `is_one_split`. Its pictures go to `pictures`."""
    roles = Roles(QUESTION_NAMES, options.chosen_columns)
    document = open_document(path, options, roles)
    picture_names: dict[str, str] = {}
    file = QuestionFile(path, [], [], [], [], {}, document.headerless, picture_names)
    labels: dict[str, dict[int, str]] = {}  # for each column that might give the split, its value in each row
    for table in document.tables:
        columns = roles.columns(table.columns)
        if "question" not in columns and "answer" not in columns:
            _read_picture_names(table, path, picture_names)
            continue
        file.columns.extend(name for name in table.columns if name not in file.columns)
        for role, names in columns.items():
            if role != "split":
                file.roles.setdefault(role, {}).update(dict.fromkeys(names if role == "choices" else names[:1]))
        _read_rows(table, columns, _question_reader(columns, document.typed, options, pictures), file, labels)
    if not (file.rows or file.bad_rows or picture_names):
        raise NoQuestionsError(f"{path} has no questions")
    # A table has no types. Its ids are numbers if all of them can be, so that 007 makes its neighbours text too.
    if not document.typed and any(isinstance(row.question.id, str) and row.question.id for row in file.rows):
        file.rows[:] = [row.with_question(id=str(row.question.id)) for row in file.rows]
    return _with_splits(file._replace(notes=list(document.notes)), labels, roles, is_one_split)


def _read_picture_names(table: RecordTable, path: Path, file_names: dict[str, str]) -> None:
    if not (columns := image_table_columns(table.columns)):
        names, advice = format_list(table.columns) or "no objects", "Name the right one with --column question=NAME"
        raise NoQuestionsError(f"{path} has no field for the questions; it has {names}. {advice}", bool(table.columns))
    for place, record in table.records:
        if isinstance(record, BadRowError):
            raise InputError(f"{path}, {place}: {record}")
        identifier, name = (as_text(record.get(column), f"{path}, {place}: {column}") for column in columns)
        if name and file_names.setdefault(identifier, name) != name:
            raise InputError(f"{path}: the table of images has two files for the id {identifier}")


def _read_rows(
    table: RecordTable, columns: Columns, read: _Reader, file: QuestionFile, labels: dict[str, dict[int, str]]
) -> None:
    rows, bad_rows, path = file.rows, file.bad_rows, file.path
    for place, record in table.records:
        if isinstance(record, BadRowError):
            bad_rows.append(f"{path}, {place}: {record}")
            continue
        try:
            question, annotators = read(record)
            for name in columns.get("split", ()):
                if isinstance(record.get(name), str | int | float):
                    labels.setdefault(name, {})[len(rows)] = as_text(record[name], "the split")
            rows.append(QuestionRow(question, path, place, len(rows) + len(bad_rows), annotators))
        except BadRowError as error:
            identifier = value_of("id", record, columns)
            known = isinstance(identifier, str | int) and identifier != ""
            place += " (id " + format_value(identifier).strip("'") + ")" if known else ""
            bad_rows.append(f"{path}, {place}: {error}")


def _group(value: Any) -> str:
    """A record or a list names a group by all that it holds."""
    is_nested = isinstance(value, dict | list | tuple)
    text = (json.dumps(value, sort_keys=True, default=str) if value else "") if is_nested else value
    group = fold(as_text(text, "the group (--column group= ignores it)", MAX_QUESTION_LENGTH))
    return "" if group in _NO_GROUP else sys.intern(group)


def _label(value: Any) -> str:
    """A list of types, as in InfographicVQA, is one type."""
    items = [value] if (listed_items := as_list(value, parse_text=True)) is None else listed_items
    return sys.intern(", ".join(sorted(fold(as_text(item, "a type")) for item in items)))


def _question_reader(columns: Columns, typed: bool, options: ReadOptions, pictures: Path | None) -> _Reader:
    """Each role has one column, whatever a record holds or lacks."""
    first = {role: columns.get(role, [_ABSENT])[0] for role in QUESTION_NAMES}
    is_plural, separator = column_name(first["answer"]) in _PLURAL, options.answer_separator
    stand_in = next((name for name in columns.get("answer", [])[1:] if column_name(name) == "answer"), _ABSENT)
    image_columns, choice_columns = columns.get("image", ()), columns.get("choices", ())

    def read(record: Fields) -> tuple[Question, bool]:
        cell = record.get
        answers, annotators = as_answers(cell(first["answer"]), separator, is_plural, typed)
        if not answers and cell(stand_in):
            raise BadRowError(f"it has {stand_in}, and the answers are in {first['answer']}; use one column for them")
        image, named_image = _picture([*map(cell, image_columns)], pictures)
        consensus = as_text(cell(first["consensus"]), "multiple_choice_answer") if "consensus" in columns else ""
        question = Question(
            id=as_id(cell(first["id"]), typed),
            image=image,
            text=as_text(cell(first["question"]), "the question", MAX_QUESTION_LENGTH),
            answers=answers,
            type=_label(cell(first["question_type"])) if "question_type" in columns else "",
            answer_type=_label(cell(first["answer_type"])) if "answer_type" in columns else "",
            consensus=consensus or None,
            named_image=named_image,
            group=_group(cell(first["group"])) if "group" in columns else "",
            choices=as_choices([*map(cell, choice_columns)], separator) if choice_columns else (),
        )
        return question, annotators

    return read


def _picture(values: list[Any], folder: Path | None) -> tuple[str, str]:
    """Its name. A picture that is itself in the file is known by its content, and only then has a second name."""
    picture = values[0] if values else None
    if isinstance(picture, str) and len(picture) < _SHORTEST_PICTURE:
        return as_text(picture, "the image's name"), ""
    if isinstance(picture, list):
        if len(picture) > 1:
            raise BadRowError(f"a question can have one image, and this has {len(picture)}")
        picture = picture[0] if picture else None
    content = picture.get("bytes") if isinstance(picture, dict) else picture
    if isinstance(picture, dict) and not picture.keys().isdisjoint(("bytes", "path", "file_name", "url")):
        picture = picture.get("path") or picture.get("file_name") or picture.get("url")
    if isinstance(picture, str) and (prefix := _BASE64.match(picture)):
        with suppress(ValueError):  # and then it is a name
            content, picture = base64.b64decode("".join(picture[prefix.end() :].split()), validate=True), None
    if not isinstance(content, bytes):
        return as_text(picture, "the image's name"), ""
    key = sys.intern(content_hash(content))
    if folder and not ((folder / key).is_file() and (folder / key).read_bytes() == content):
        folder.mkdir(exist_ok=True)
        (folder / key).write_bytes(content)
    name = next((name for name in (*values[1:], picture) if isinstance(name, str | int) and name != ""), None)
    return key, as_text(name, "the image's name") or key


def _with_splits(
    file: QuestionFile, labels: dict[str, dict[int, str]], roles: Roles, is_one_split: bool
) -> QuestionFile:
    """Follows the first column that gives splits. `mode` or `subset` may mean something else, so must show it."""
    for name, values in labels.items():
        distinct = set(values.values())
        if column_name(name) == "phrase_type":  # VQA-RAD's; VQA-RAD-CP keeps the column, and divides anew
            splits = {value: "test" if value.startswith("test") else "train" for value in distinct}
            follow = not is_one_split
        else:
            trusted = roles.is_chosen("split", name) or (column_name(name) == "split" and not is_one_split)
            splits = {value: normalise_split_name(value) for value in distinct}
            follow = any(splits.values()) and (trusted or any(map(standard_split, distinct)))
        if follow:
            for at, value in values.items():  # in place, since a second copy of a large table costs memory
                file.rows[at] = file.rows[at]._replace(split=splits[value])
            return file._replace(roles=file.roles | {"split": {name: None}})
        if column_name(name) == "split":
            file = file._replace(unknown_splits=sorted(distinct - {""}))
    return file
