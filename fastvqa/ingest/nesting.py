"""Nested layouts as flat records, by one rule: a question inherits the fields of whatever it lies under."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fastvqa.ingest.cells import Annotator
from fastvqa.ingest.reading import BadRowError, Document, Fields, check_size, shown
from fastvqa.ingest.roles import KEY, PARENT, SECTION, Columns, Roles
from fastvqa.ingest.split_names import usual_split
from fastvqa.utils.errors import InputError

_DEEPEST = 8
_MOST_SEARCHED = 200  # values, to tell whether something holds questions
_SPEAKERS = {"human": "question", "user": "question", "gpt": "answer", "assistant": "answer", "system": "system"}
_WRAPPERS = ("questions", "annotations", "answers", "data", "predictions", "results")
_Nested = list | tuple | dict | np.ndarray
_Flat = Iterator[Fields | BadRowError]


class RepeatedKey(dict[str, Any]):
    """A JSON object in which `key` came twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.key = Counter(key for key, _ in pairs).most_common(1)[0][0]


class Flattener:
    """One walk through one file's values. With `consume`, each item of a list is freed once it is read."""

    def __init__(self, path: Path, roles: Roles, consume: bool = False) -> None:
        self.path, self.roles, self._consume = path, roles, consume
        self._picture_names: dict[str, str] = {}
        self._visited = 0

    def document(self, values: Iterable[Any]) -> Document:
        records = ((f"record {number}", record) for number, record in enumerate(self._items(values, {}, 0), 1))
        return Document(records, typed=True, picture_names=self._picture_names)

    def _items(self, items: Iterable[Any], inherited: Fields, depth: int) -> _Flat:
        for index, item in enumerate(items):
            if self._consume and isinstance(items, list):
                items[index] = None
            if index or not (isinstance(item, dict) and item.keys() >= {"dataset_name", "create_time"}):  # MMF's title
                yield from self._flatten(item, inherited, depth + 1)

    def _flatten(self, node: Any, inherited: Fields, depth: int) -> _Flat:
        self._visited += 1
        check_size(self.path, 0, self._visited // 2)  # a pickle can hold one list many times over
        if depth > _DEEPEST:
            raise InputError(f"{self.path} is nested too deeply")
        if isinstance(node, Annotator):
            node = {"answer": str(node)}
        if isinstance(node, np.ndarray):
            node = np.atleast_1d(node).tolist()
        if isinstance(node, list | tuple):
            yield from self._items(node, inherited, depth)
        elif not isinstance(node, dict):
            yield BadRowError(f"expected an object with named fields, got {shown(node)}")
        elif not self._is_record(node):
            yield from self._parent(node, inherited, depth)
        elif isinstance(node, RepeatedKey):
            yield BadRowError(f"the key {node.key!r} comes twice")
        else:
            yield inherited | node if inherited else node

    def _columns(self, node: Fields) -> Columns:
        return self.roles.columns(node) if len(node) < 1000 else {}

    def _is_record(self, node: Fields) -> bool:
        """Whether it is plainly one question or one question's answers, whatever else it holds."""
        columns = self._columns(node)
        if "question" in columns and columns["question"][0] != "text":  # a picture's `text` may be its caption
            return not isinstance(node[columns["question"][0]], _Nested)
        return self.roles.answer in columns and "id" in columns and not isinstance(node[columns["id"][0]], _Nested)

    def _holds_records(self, value: Any) -> bool:
        queue = deque([value])
        for _ in range(_MOST_SEARCHED):
            if not queue:
                break
            node = queue.popleft()
            if isinstance(node, dict):
                columns = self._columns(node)
                if _speaker(node) or "question" in columns or columns.get(self.roles.answer, ["label"]) != ["label"]:
                    return True
                queue.extend(islice(node.values(), 20))
            elif isinstance(node, list | tuple) or (isinstance(node, np.ndarray) and node.ndim == 1):
                queue.extend(node[:20])
        return False

    def _parent(self, node: Fields, inherited: Fields, depth: int) -> _Flat:
        if isinstance(node, RepeatedKey):
            raise InputError(f"{self.path}: the id or key {node.key!r} comes twice")
        columns = self._columns(node)
        if rows := self._side_by_side(node, columns):
            yield from self._items(rows, inherited, depth)
            return
        children = {key: v for key, v in node.items() if isinstance(v, _Nested) and self._holds_records(v)}
        if not children:
            yield from self._childless(node, columns, inherited, depth)
            return
        self._note_pictures(node, children)
        fields = inherited | self._passed_down(node, columns, children)
        is_keyed = not any(key in _WRAPPERS for key in children) and all(isinstance(v, _Nested) for v in node.values())
        for key in list(children):
            child = children.pop(key)
            if not isinstance(child, dict) and len(child) and isinstance(child[0], dict) and _speaker(child[0]):
                yield from _turns(child, fields, node[columns["id"][0]] if "id" in columns else None)
                continue
            meaning = {}
            if isinstance(key, str) and len(key) < 20 and usual_split(key):
                meaning = {SECTION: key}
            elif is_keyed and (len(node) > 1 or not str(key).replace("_", "").isalpha()):
                meaning = {KEY if self._is_one_question(child) else PARENT: key}
            yield from self._flatten(child, fields | meaning, depth + 1)

    def _is_one_question(self, node: Any) -> bool:
        return isinstance(node, dict) and (self._is_record(node) or self.roles.answer in self._columns(node))

    def _side_by_side(self, node: Fields, columns: Columns) -> list[Fields]:
        """Rows from columns: {"question": [...], "answer": [...]}, and the forms that pandas writes."""
        if isinstance(node.get("columns"), list) and isinstance(node.get("data"), list):
            names = node["columns"]
            if all(isinstance(row, list) and len(row) == len(names) for row in node["data"]):
                return [dict(zip(map(str, names), row, strict=True)) for row in node["data"]]
        leading = columns.get("question") or (columns.get("id") if self.roles.answer in columns else None)
        column = node[leading[0]] if leading else None
        if not isinstance(column, list | dict) or not column:
            return []
        places = _places(column)
        if any(isinstance(column[place], _Nested) for place in places):
            return []
        beside = {name for name, value in node.items() if type(value) is type(column) and _places(value) == places}
        answers = columns.get(self.roles.answer, [""])[0]
        if isinstance(node.get(answers), _Nested) and answers not in beside:
            raise InputError(f"{self.path}: {len(column):,} questions stand beside {len(node[answers]):,} answers")
        shared = self._passed_down(node, columns, beside)
        return [shared | {name: node[name][place] for name in node if name in beside} for place in places]

    def _childless(self, node: Fields, columns: Columns, inherited: Fields, depth: int) -> _Flat:
        lists = [value for value in node.values() if isinstance(value, list)]
        if "question" in columns and isinstance(node[columns["question"][0]], list):
            return  # a picture with no questions
        if "question" in columns or self.roles.answer in columns:
            yield inherited | node
        elif depth == 1 and self.roles.answer == "prediction" and not columns:  # {id: answer}
            yield from ({KEY: key, "answer": value} for key, value in node.items())
        elif depth == 1 and (tables := [rows for rows in lists if rows and isinstance(rows[0], dict)]):
            longest = max(tables, key=len)  # so that a refusal lists its fields
            yield from self._items(longest, inherited, depth)
        elif not lists or any(lists):  # else a picture with no questions
            yield inherited | node

    def _passed_down(self, node: Fields, columns: Columns, children: Iterable[str]) -> Fields:
        """The fields that a parent's questions inherit. Its id is not their own, but may be their picture's."""
        withheld = {*children, *columns.get("id", ()), *columns.get("question", ())}
        fields = {
            key: v
            for key, v in node.items()
            if key not in withheld and (key in columns.get("image", ()) or not isinstance(v, _Nested))
        }
        if "id" in columns and "image" not in columns and columns["id"][0] not in children:
            fields[PARENT] = node[columns["id"][0]]
        return fields

    def _note_pictures(self, node: Fields, children: dict[str, Any]) -> None:
        """COCO's `images` is a table of ids and file names."""
        table = node.get("images")
        if "images" in children or not isinstance(table, list):
            return
        for row in table:
            if isinstance(row, dict) and (name := row.get("file_name", row.get("filename"))) and isinstance(name, str):
                identifier = row.get("id", row.get("image_id"))
                if isinstance(identifier, int | str) and self._picture_names.setdefault(str(identifier), name) != name:
                    raise InputError(f"{self.path}: the table of images has two files for the id {identifier}")
        if self._picture_names:
            del node["images"]


def _places(column: Any) -> Collection[Any]:
    return column.keys() if isinstance(column, dict) else range(len(column))


def _speaker(turn: Fields) -> str | None:
    name = turn.get("from", turn.get("role"))
    return _SPEAKERS.get(name) if isinstance(name, str) else None


def _said(turn: Fields) -> Any:
    content = turn.get("value", turn.get("content"))
    if isinstance(content, list):
        content = " ".join(p["text"] for p in content if isinstance(p, dict) and isinstance(p.get("text"), str))
    return content.replace("<image>", "") if isinstance(content, str) else content


def _turns(conversation: Iterable[Any], fields: Fields, identifier: Any) -> _Flat:
    """A record for each question of a conversation, as LLaVA writes one. Those after the first are ID-2, ID-3, ..."""
    records: list[Fields] = []
    for turn in conversation:
        speaker = _speaker(turn) if isinstance(turn, dict) else None
        if speaker == "question":
            records.append({"question": _said(turn)})
        elif speaker == "answer" and records and "answer" not in records[-1]:
            records[-1]["answer"] = _said(turn)
        elif speaker != "system":
            yield BadRowError(f"a conversation must go from question to answer, and has {shown(turn)}")
            return
    for number, record in enumerate(records, 1):
        if isinstance(identifier, int | str):
            record["id"] = identifier if number == 1 else f"{identifier}-{number}"
        yield fields | record
