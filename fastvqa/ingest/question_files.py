"""From the records of one file to its questions."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastvqa.data.answers import fold
from fastvqa.data.identity import picture_identity
from fastvqa.data.question import MAX_QUESTION_LENGTH, Question
from fastvqa.ingest.cells import as_answers, as_id, as_text, id_key
from fastvqa.ingest.documents import open_document
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import BadRowError, Fields, NoQuestionsError, listed, shown
from fastvqa.ingest.roles import QUESTION_NAMES, Columns, Roles, column_name, value_of
from fastvqa.ingest.split_names import split_name, usual_split

_NO_GROUP = ("null", "none", "nan", "n/a", "na", "-", "unknown")
_PLURAL = ("answers", "direct_answers", "all_answers", "valid_answers")


class QuestionRow(NamedTuple):
    question: Question  # its id is empty if the file gives none
    path: Path
    place: str
    position: int  # among the file's records, bad ones included
    form: str  # of its answers; see `as_answers`
    split: str = ""  # as its own record gives it

    @property
    def where(self) -> str:
        return f"{self.path}, {self.place}" + ("" if self.question.id == "" else f" (id {self.question.id})")

    def with_question(self, **changes: Any) -> "QuestionRow":
        return QuestionRow(self.question._replace(**changes), *self[1:])  # quicker than a second _replace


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
        roles = ", ".join(f"{role} = {' or '.join(map(str, names))}" for role, names in self.roles.items())
        return roles + (f"; not used: {listed(self.unused, 12)}" if self.unused else "")


def read_file(path: Path, is_one_split: bool, options: ReadOptions, pictures: Path | None = None) -> QuestionFile:
    """Only a column that plainly names splits divides a file that `is_one_split`. Its pictures go to `pictures`."""
    roles = Roles(QUESTION_NAMES, options.chosen_columns)
    document = open_document(path, options, roles)
    rows: list[QuestionRow] = []
    bad_rows: list[str] = []
    notes = []
    seen: dict[str, None] = {}  # the columns, in order
    used: dict[str, dict[str, None]] = {}
    columns: Columns = {}
    labels: dict[str, dict[int, str]] = {}  # for each column that might give the split, its value in each row
    for place, record in document.records:
        if isinstance(record, str):
            notes.append(record)
            continue
        if isinstance(record, BadRowError):
            if not rows and not bad_rows and document.typed and "twice" not in str(record):
                raise NoQuestionsError(f"{path}, {place}: {record}")
            bad_rows.append(f"{path}, {place}: {record}")
            continue
        if (latest := roles.columns(record)) is not columns:  # its fields differ from those of the record before
            columns = latest
            if not seen and "question" not in columns and "answer" not in columns:
                advice = "Name the right one with --column question=NAME"
                message = f"{path} has no field for the questions; its first record has {listed(record)}. {advice}"
                raise NoQuestionsError(message, is_table=True)
            seen |= dict.fromkeys(record)
            for role, names in columns.items():
                if role != "split":
                    used.setdefault(role, {})[names[0]] = None
        try:
            question, form = _question(record, columns, options.answer_separator, pictures)
            for name in columns.get("split", ()):
                if isinstance(record[name], str | int | float):
                    labels.setdefault(name, {})[len(rows)] = as_text(record[name], "the split")
            rows.append(QuestionRow(question, path, place, len(rows) + len(bad_rows), form))
        except BadRowError as error:
            identifier = value_of("id", record, columns)
            known = isinstance(identifier, str | int) and identifier != ""
            place += " (id " + shown(identifier).strip("'") + ")" if known else ""
            bad_rows.append(f"{path}, {place}: {error}")
    if not rows and not bad_rows:
        raise NoQuestionsError(f"{path} has no questions")
    if not document.typed and "id" in used:
        _make_ids_numbers(rows)
    file = QuestionFile(path, rows, bad_rows, notes, list(seen), used, document.headerless, document.picture_names)
    return _with_splits(file, labels, roles, is_one_split)


def _group(value: Any) -> str:
    """A record or a list names a group by all that it holds."""
    is_nested = isinstance(value, dict | list | tuple)
    text = (json.dumps(value, sort_keys=True, default=str) if value else "") if is_nested else value
    group = fold(as_text(text, "the group (--column group= ignores it)", MAX_QUESTION_LENGTH))
    return "" if group in _NO_GROUP else sys.intern(group)


def _question(record: Fields, columns: Columns, separator: str | None, pictures: Path | None) -> tuple[Question, str]:
    def label(role: str) -> str:
        return sys.intern(fold(as_text(value_of(role, record, columns), role))) if role in columns else ""

    answers: tuple[str, ...] = ()
    form = "plain"
    for place, name in enumerate(columns.get("answer", ())):
        # A table may have `answers` for some rows and `answer` for the others. No other column stands in for a gap.
        if not answers and (place == 0 or column_name(name) == "answer"):
            answers, form = as_answers(record[name], separator, column_name(name) in _PLURAL)
    image, named_image = _picture([record[name] for name in columns.get("image", ())], pictures)
    question = Question(
        id=as_id(value_of("id", record, columns)),
        image=image,
        text=as_text(value_of("question", record, columns), "the question", MAX_QUESTION_LENGTH),
        answers=answers,
        type=label("question_type"),
        answer_type=label("answer_type"),
        consensus=as_text(value_of("consensus", record, columns), "multiple_choice_answer") or None,
        named_image=named_image,
        group=_group(value_of("group", record, columns)),
    )
    return question, form


def _picture(values: list[Any], folder: Path | None) -> tuple[str, str]:
    """Its name. A picture that is itself in the file is known by its content, and only then has a second name."""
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
    key = sys.intern(picture_identity(content))
    if folder and not ((folder / key).is_file() and (folder / key).read_bytes() == content):
        folder.mkdir(exist_ok=True)
        (folder / key).write_bytes(content)
    name = next((name for name in (*values[1:], picture) if isinstance(name, str | int) and name != ""), None)
    return key, as_text(name, "the image's name") or key


def _make_ids_numbers(rows: list[QuestionRow]) -> None:
    """A table has no types. Its ids are numbers if all of them can be, so that 007 makes its neighbours text too."""
    ids = [id_key(row.question.id) for row in rows]
    if all(isinstance(identifier, int) or not identifier for identifier in ids):
        for at, row in enumerate(rows):
            rows[at] = row.with_question(id=ids[at])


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
            splits = {value: split_name(value) for value in distinct}
            follow = any(splits.values()) and (trusted or any(map(usual_split, distinct)))
        if follow:
            for at, value in values.items():  # in place, since a second copy of a large table costs memory
                file.rows[at] = file.rows[at]._replace(split=splits[value])
            return file._replace(roles=file.roles | {"split": {name: None}})
        if column_name(name) == "split":
            file = file._replace(unknown_splits=sorted(distinct - {""}))
    return file
