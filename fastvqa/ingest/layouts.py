"""The layouts of JSON, pickles and Parquet as flat records. A question inherits the fields of what it lies under."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastvqa.ingest.cells import AnnotatorAnswer, as_list
from fastvqa.ingest.reading import (
    BadRowError,
    Document,
    Fields,
    Records,
    RecordTable,
    check_size,
    format_count,
    format_value,
)
from fastvqa.ingest.roles import KEY, PARENT, SECTION, VALUE, Columns, Roles, image_table_columns
from fastvqa.ingest.split_names import standard_split
from fastvqa.utils.errors import InputError

_DEEPEST = 8
_SPEAKERS = {"human": "question", "user": "question", "gpt": "answer", "assistant": "answer", "system": "system"}
_WRAPPERS = ("predictions", "results", "questions", "annotations", "answers", "data")
_LIST = "(list)"  # which of a file's lists a record is in
_Nested = list | tuple | dict | np.ndarray
_Parts = Iterable[tuple[Any, Fields]]  # what a value holds, each with the fields that it inherits


class ObjectWithRepeatedKey(dict[str, Any]):
    """A JSON object in which `key` came twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.key = Counter(key for key, _ in pairs).most_common(1)[0][0]


def columns_of(records: Records) -> list[str]:
    shapes = dict.fromkeys(tuple(record) for _, record in records if isinstance(record, dict))
    return list(dict.fromkeys(name for shape in shapes for name in shape))


class RecordFlattener:
    """One walk through one file's values."""

    def __init__(self, path: Path, roles: Roles) -> None:
        self.path, self.roles = path, roles
        self.notes: list[str] = []
        self._visited = self._stubs = 0

    def document(self, values: list[Any]) -> Document:
        lists: dict[str, list[tuple[str, Fields | BadRowError]]] = {}
        name = ""
        for place, record in self.records(values):
            name = record.pop(_LIST, "") if isinstance(record, dict) else name
            lists.setdefault(name, []).append((place, record))
        return Document([RecordTable(columns_of(rows), rows) for rows in lists.values()], typed=True, notes=self.notes)

    def records(self, values: Iterable[Any]) -> Records:
        flat = (record for value in values for record in self._flatten(value, {}, 0))
        yield from ((f"record {number}", record) for number, record in enumerate(flat, 1))
        if self._stubs:
            self.notes.append(f"skipped: {format_count(self._stubs, 'inactive record')} in {self.path.name}")

    def _flatten(self, node: Any, inherited: Fields, depth: int) -> Iterator[Fields | BadRowError]:
        self._visited += 1
        check_size(self.path, 0, self._visited // 2)  # a pickle can hold one list many times over
        if depth > _DEEPEST:
            raise InputError(f"{self.path} is nested too deeply")
        node = {"answer": str(node)} if isinstance(node, AnnotatorAnswer) else node  # as in {id: {"answer": "red"}}
        try:
            parts = self._parts(node, depth)
        except BadRowError as error:
            yield error
            return
        if parts is None:
            yield inherited | node if inherited else node
        for part, fields in parts or ():
            yield from self._flatten(part, inherited | fields, depth + 1)

    def _parts(self, node: Any, depth: int) -> _Parts | None:
        """None for a record. Each layout in turn is asked whether this is its own."""
        if not isinstance(node, dict):
            if (items := as_list(node)) is None:
                raise BadRowError(f"expected an object with named fields, got {format_value(node)}")
            return ((item, {}) for item in items)
        columns, is_record = self._columns(node), self._is_record(node)
        if isinstance(node, ObjectWithRepeatedKey):
            if is_record:
                raise BadRowError(f"the key {node.key!r} comes twice")
            raise InputError(f"{self.path}: the id or key {node.key!r} comes twice")
        if is_record:
            return None
        if node.get("active") is False:  # RSVQA lists the other splits' questions as stubs
            self._stubs += 1
            return []
        if node.keys() >= {"dataset_name", "create_time"} and not columns:  # MMF's title
            return []
        rows = _conversation(node, columns) or _label_studio(node) or self._side_by_side(node, columns)
        return [(row, {}) for row in rows] or self._container(node, columns, depth)

    def _columns(self, node: Any) -> Columns:
        return self.roles.columns(node) if isinstance(node, dict) and len(node) < 1000 else {}

    def _is_record(self, node: Any) -> bool:
        """Whether it is plainly one question or one question's answers, whatever else it holds."""
        columns = self._columns(node)
        if "question" in columns and columns["question"][0] != "text":  # a picture's `text` may be its caption
            return not isinstance(node[columns["question"][0]], _Nested)
        return self.roles.answer in columns and "id" in columns and not isinstance(node[columns["id"][0]], _Nested)

    def _holds_records(self, value: Any) -> bool:
        stack, seen = [value], set()
        while stack:
            node = stack.pop()
            if not isinstance(node, _Nested) or id(node) in seen or (isinstance(node, np.ndarray) and node.ndim != 1):
                continue
            seen.add(id(node))
            columns = self._columns(node)
            if _speaker(node) or "question" in columns or columns.get(self.roles.answer, ["label"]) != ["label"]:
                return True
            stack.extend(node.values() if isinstance(node, dict) else node)
        return False

    def _side_by_side(self, node: Fields, columns: Columns) -> list[Fields]:
        """Rows from columns: {"question": [...], "answer": [...]}, and the forms that pandas writes."""
        match node:
            case {"columns": [*names], "data": [*rows]} if all(len(as_list(row) or ()) == len(names) for row in rows):
                return [dict(zip(map(str, names), row, strict=True)) for row in rows]
        leading = columns.get("question") or (columns.get("id") if self.roles.answer in columns else None)
        column = node[leading[0]] if leading else None
        if not isinstance(column, list | dict) or any(isinstance(column[at], _Nested) for at in _places(column)):
            return []
        places = _places(column)
        beside = [name for name, value in node.items() if type(value) is type(column) and _places(value) == places]
        answers = columns.get(self.roles.answer, [""])[0]
        if column and isinstance(node.get(answers), _Nested) and answers not in beside:
            raise InputError(f"{self.path}: {len(column):,} questions stand beside {len(node[answers]):,} answers")
        shared = self._passed_down(node, columns, beside)
        return [shared | {name: node[name][place] for name in beside} for place in places]

    def _container(self, node: Fields, columns: Columns, depth: int) -> _Parts | None:
        """Questions under the name of a list, of a split or of their picture, or each under its id."""
        holders = [key for key, value in node.items() if self._holds_records(value)]
        if not holders:
            return self._without_questions(node, columns, depth)
        wrappers = [key for key in _WRAPPERS if key in holders]
        if not wrappers and not columns and (len(holders) > 1 or not _is_word(holders[0])):
            is_keyed = not any(map(_is_word, holders)) or all(isinstance(value, _Nested) for value in node.values())
            if is_keyed:  # a key that is a word, such as `info`, and holds no question is not one of them
                keys = [key for key in node if not _is_word(key) or self._holds_records(node[key])]
                return ((node[key], self._meaning(key, node[key])) for key in keys)
        if self.roles.answer == "prediction":
            if any(self._is_record(node[key]) for key in holders):
                return None  # a log's record, with the question inside it
            holders = wrappers[:1] or holders
        elif "images" not in holders and _is_picture_table(node.get("images")):  # COCO's
            rest = {key: value for key, value in node.items() if key != "images"}
            return [*(self._container(rest, self._columns(rest), depth) or ()), (node["images"], {_LIST: "images"})]
        fields, are_apart = self._passed_down(node, columns, holders), len(wrappers) > 1 and depth == 0
        if self.roles.answer == "prediction" and depth == 0 and len(node[holders[0]]) > 1:
            fields = {key: value for key, value in fields.items() if isinstance(value, _Nested)}  # not the model's name
        marks = [{SECTION: key} if _is_split(key) else {_LIST: key} if are_apart else {} for key in holders]
        return [(node[key], fields | mark) for key, mark in zip(holders, marks, strict=True)]

    def _meaning(self, key: Any, child: Any) -> Fields:
        if _is_split(key):
            return {SECTION: key}
        is_one_question = self._is_record(child) or self.roles.answer in self._columns(child)
        return {KEY if is_one_question or self.roles.answer == "prediction" else PARENT: key}

    def _without_questions(self, node: Fields, columns: Columns, depth: int) -> _Parts | None:
        lists = [value for value in node.values() if isinstance(value, list)]
        if depth == 0 and self.roles.answer == "prediction" and not columns:  # {id: answer}, perhaps under a name
            name = next((key for key in _WRAPPERS if isinstance(node.get(key), dict)), None)
            beside = {f"({key})": None for key in node if name and key != name and isinstance(node[key], _Nested)}
            if name or not any(isinstance(item, dict) for items in lists for item in items):
                return (({KEY: key, VALUE: value}, beside) for key, value in (node[name] if name else node).items())
        tables = [rows for rows in lists if rows and isinstance(rows[0], dict)]
        if depth == 0 and tables and not columns.keys() & {"id", "question", self.roles.answer}:
            return [(max(tables, key=len), {})]  # a table of pictures, or one whose fields a refusal will list
        is_empty = lists and not any(lists) and self.roles.answer == "answer" and not node.keys() & {"answer", "label"}
        return [] if is_empty else None  # a picture with no questions

    def _passed_down(self, node: Fields, columns: Columns, children: Collection[str]) -> Fields:
        """The fields that a parent's questions inherit. Its id is not their own, but may be their picture's."""
        withheld = {*children, *columns.get("id", ()), *columns.get("question", ())}
        fields = {key: value for key, value in node.items() if key not in withheld}
        apart = [key for key in fields if isinstance(fields[key], _Nested) and key not in columns.get("image", ())]
        if self.roles.answer == "prediction":  # any of them may hold the replies, and so they count as columns
            apart += columns.get("prediction", ())
            return {f"({key})" if key in apart else key: value for key, value in fields.items()}
        if "id" in columns and "image" not in columns and columns["id"][0] not in children:
            fields[PARENT] = node[columns["id"][0]]
        return {key: value for key, value in fields.items() if key not in apart}


def _is_word(key: Any) -> bool:
    return str(key).replace("_", "").isalpha()


def _is_split(key: Any) -> bool:
    return isinstance(key, str) and len(key) < 20 and bool(standard_split(key))


def _is_picture_table(rows: Any) -> bool:
    return isinstance(rows, list) and any(isinstance(row, dict) and image_table_columns(row) for row in rows)


def _places(column: Any) -> Collection[Any]:
    return column.keys() if isinstance(column, dict) else range(len(column))


def _label_studio(task: Fields) -> list[Fields]:
    """A task's `data`, with a column for each control, which holds what every annotator entered there."""
    if not ("id" in task and isinstance(task.get("data"), dict) and isinstance(task.get("annotations"), list)):
        return []
    entered: dict[str, list[Any]] = {}
    try:
        for result in (r for note in task["annotations"] if not note.get("was_cancelled") for r in note["result"]):
            for value in (result["value"][kind] for kind in ("text", "choices", "number") if kind in result["value"]):
                entered.setdefault(result["from_name"], []).extend(as_list(value) or [value])
    except (KeyError, TypeError, AttributeError) as error:
        raise BadRowError(f"its annotations are not as Label Studio writes them ({error!r})") from error
    answers = {name: values[0] if len(values) == 1 else values for name, values in entered.items()}
    return [{"id": task["id"], **task["data"], **answers}]


def _speaker(turn: Any) -> str | None:
    name = turn.get("from", turn.get("role")) if isinstance(turn, dict) else None
    return _SPEAKERS.get(name) if isinstance(name, str) else None


def _conversation(node: Fields, columns: Columns) -> list[Fields]:
    """LLaVA's, or a chat's messages: a record for each question. Those after the first are ID-2, ID-3, ..."""
    name = next((key for key, v in node.items() if isinstance(v, list) and v and _speaker(v[0])), None)
    records: list[Fields] = []
    picture: Fields = {}
    for turn in node[name] if name is not None else ():
        speaker = _speaker(turn)
        text, pictures = _said(turn) if speaker else (None, [])
        if speaker == "question":
            picture = {"image": pictures} if pictures else picture
            records.append({"question": text, **picture})
        elif speaker == "answer" and records and "answer" not in records[-1]:
            records[-1]["answer"] = text
        elif speaker != "system":
            raise BadRowError(f"a conversation must go from question to answer, and has {format_value(turn)}")
    for number, record in enumerate(records if "id" in columns else (), 1):
        identifier = node[columns["id"][0]]
        record[columns["id"][0]] = identifier if number == 1 else f"{identifier}-{number}"
    withheld = (name, *columns.get("question", ()))
    return [{key: value for key, value in node.items() if key not in withheld} | record for record in records]


def _said(turn: Fields) -> tuple[Any, list[Any]]:
    """A turn's text, and the pictures among its parts."""
    content, pictures = turn.get("value", turn.get("content")), []
    if isinstance(content, list):
        parts = [part for part in content if isinstance(part, dict)]
        content = " ".join(part["text"] for part in parts if isinstance(part.get("text"), str))
        pictures = [part[key] for part in parts for key in ("image", "image_url", "url", "path") if part.get(key)]
    return content.replace("<image>", "") if isinstance(content, str) else content, pictures
