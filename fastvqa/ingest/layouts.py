"""From the records of one file to its questions."""

import hashlib
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fastvqa.data.answers import fold
from fastvqa.data.question import MAX_QUESTION_LENGTH, Question
from fastvqa.ingest.cells import as_answers, as_id, as_text, id_key
from fastvqa.ingest.documents import open_document
from fastvqa.ingest.reading import BadRowError, NoQuestionsError, Reading, Record, listed, shown
from fastvqa.ingest.roles import Columns, column_name
from fastvqa.ingest.split_names import split_name, usual_split

_PLURAL = ("answers", "direct_answers", "all_answers", "valid_answers")


class Row(NamedTuple):
    question: Question  # its id is empty if the file gives none
    path: Path
    place: str
    position: int  # among the file's records, bad ones included
    form: str  # of its answers; see `as_answers`
    split: str = ""  # as its own record gives it

    @property
    def where(self) -> str:
        return f"{self.path}, {self.place}" + ("" if self.question.id == "" else f" (id {self.question.id})")


@dataclass
class QuestionFile:
    path: Path
    rows: list[Row] = field(default_factory=list)
    records: int = 0
    columns: dict[str, None] = field(default_factory=dict)  # all of them, in order
    roles: dict[str, dict[str, None]] = field(default_factory=dict)  # the columns that took each role
    picture_names: dict[str, str] = field(default_factory=dict)
    unknown_splits: list[str] = field(default_factory=list)  # the values of a `split` column that was not followed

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
        roles = ", ".join(f"{role} = {' or '.join(map(str, names))}" for role, names in self.roles.items())
        return roles + (f"; not used: {listed(self.unused, 12)}" if self.unused else "")


def read_file(path: Path, reading: Reading, is_named: bool = False) -> QuestionFile:
    """`is_named` if the file is known to be one split's, so that only a column that names splits can divide it."""
    document = open_document(path, reading)
    file = QuestionFile(path, picture_names=document.picture_names)
    labels: dict[str, dict[int, str]] = {}  # for each column that might give the split, its value in each row
    columns: Columns = {}
    for file.records, (place, record) in enumerate(document.records, 1):
        try:
            if isinstance(record, BadRowError):
                if file.records == 1 and document.typed and "twice" not in str(record):
                    raise NoQuestionsError(f"{path}, {place}: {record}")
                raise record
            if (latest := reading.roles.columns(record)) is not columns:
                columns = latest
                _note_columns(file, record, columns, reading)
            question, form = _question(record, columns, reading)
            for name in columns.get("split", ()):
                if isinstance(record[name], str | int | float):
                    labels.setdefault(name, {})[len(file.rows)] = as_text(record[name], "the split")
            file.rows.append(Row(question, path, place, file.records - 1, form))
        except BadRowError as error:
            identifier = record[columns["id"][0]] if isinstance(record, dict) and "id" in columns else None
            known = isinstance(identifier, str | int) and identifier != ""
            reading.reject(f"{path}, {place}" + (f" (id {shown(identifier).strip(chr(39))})" if known else ""), error)
    if not file.records:
        raise NoQuestionsError(f"{path} has no questions")
    if not document.typed:
        _number_ids(file)
    _label_rows(file, labels, reading, is_named)
    return file


def _note_columns(file: QuestionFile, record: Record, columns: Columns, reading: Reading) -> None:
    if not file.columns and "question" not in columns and "answer" not in columns:
        raise NoQuestionsError(
            f"{file.path} has no field for the questions; its first record has {listed(record)}. "
            "Name the right one with --column question=NAME",
            is_table=True,
        )
    file.columns |= dict.fromkeys(record)
    reading.columns |= dict.fromkeys(record)
    for role, names in columns.items():
        if role != "split":
            file.roles.setdefault(role, {})[names[0]] = None


def _question(record: Record, columns: Columns, reading: Reading) -> tuple[Question, str]:
    def value(role: str) -> Any:
        return record[columns[role][0]] if role in columns else None

    def label(role: str) -> str:
        return sys.intern(fold(as_text(value(role), role))) if role in columns else ""

    answers: tuple[str, ...] = ()
    form = "plain"
    for place, name in enumerate(columns.get("answer", ())):
        # A table may have `answers` for some rows and `answer` for the others. No other column stands in for a gap.
        if not answers and (place == 0 or column_name(name) == "answer"):
            answers, form = as_answers(record[name], reading.options.answer_separator, column_name(name) in _PLURAL)
    image, named_image = _picture([record[name] for name in columns.get("image", ())], reading)
    question = Question(
        id=as_id(value("id")),
        image=image,
        text=as_text(value("question"), "the question", MAX_QUESTION_LENGTH),
        answers=answers,
        type=label("question_type"),
        answer_type=label("answer_type"),
        consensus=as_text(value("consensus"), "multiple_choice_answer") or None,
        named_image=named_image,
    )
    return question, form


def _picture(values: list[Any], reading: Reading) -> tuple[str, str]:
    """Its name. A picture that is itself in the file is known by its content, and then has a name for people too."""
    picture = values[0] if values else None
    if isinstance(picture, list) and len(picture) < 2:
        picture = picture[0] if picture else None
    content = picture.get("bytes") if isinstance(picture, dict) else picture
    if isinstance(picture, dict):
        picture = picture.get("path", picture.get("file_name", None if "bytes" in picture else picture))
    if not isinstance(content, bytes):
        if isinstance(picture, list):
            raise BadRowError(f"a question can have one image, and this has {len(picture)}")
        return as_text(picture, "the image's name"), ""
    key = sys.intern(hashlib.sha256(content).hexdigest()[:24])
    if key not in reading.embedded:
        reading.embedded.add(key)
        reading.keep_picture(key, content)
    name = next((name for name in (*values[1:], picture) if isinstance(name, str | int) and name != ""), key)
    return key, as_text(name, "the image's name")


def _number_ids(file: QuestionFile) -> None:
    """A table has no types. Its ids are numbers if all of them can be, so that 007 makes its neighbours text too."""
    ids = [id_key(row.question.id) for row in file.rows]
    if "id" in file.roles and all(isinstance(identifier, int) or not identifier for identifier in ids):
        for index, row in enumerate(file.rows):
            file.rows[index] = row._replace(question=row.question._replace(id=ids[index]))


def _label_rows(file: QuestionFile, labels: dict[str, dict[int, str]], reading: Reading, is_named: bool) -> None:
    """Follows the first column that gives splits. `mode` or `subset` may mean something else, so must show it."""
    for name, values in labels.items():
        distinct = set(values.values())
        if column_name(name) == "phrase_type":  # VQA-RAD's; VQA-RAD-CP keeps the column, and divides anew
            follow = not is_named
            names = {value: "test" if value.startswith("test") else "train" for value in distinct}
        else:
            trusted = reading.roles.is_chosen("split", name) or (column_name(name) == "split" and not is_named)
            names = {value: split_name(value) for value in distinct}
            follow = any(names.values()) and (trusted or any(map(usual_split, distinct)))
        if follow:
            file.roles["split"] = {name: None}
            for index, value in values.items():
                file.rows[index] = file.rows[index]._replace(split=names[value])
            return
        if column_name(name) == "split":
            file.unknown_splits = sorted(distinct - {""})
