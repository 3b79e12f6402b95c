"""Flattens the nested content of a JSON, pickle or Parquet file into records: dicts with one question each.

Data sets nest their questions in many ways:

    [{"question": ...}, ...]                      a list of records
    {"info": ..., "questions": [...]}             a list under a wrapper key
    {"17": {"question": ...}, ...}                records under their ids
    {"a.jpg": [...]} or {"train": [...]}          lists under their image or their split
    [{"image": "a.jpg", "qas": [...]}, ...]       lists inside the record of their image
    {"question": [...], "answer": [...]}          parallel columns

A question inherits the fields of whatever it lies under. Lists of questions and of annotations are joined by id.
LLaVA's conversations, a chat's messages and Label Studio's exports are read too. A table of ids and `file_name`s, such
as COCO's `images`, gives the file for each image id.

Implementation:

`RecordFlattener` walks down such a tree. A node is any value in it. A node is either a record or has children, and
each child inherits fields from the nodes above it, such as the name of its image. What the tree says through its keys
becomes columns: KEY for a question's id, PARENT for its image, and SECTION for its split.

Throughout, `columns` gives a node's field names by role ("id", "question", "answer" and so on). `prediction_layouts`
adapts the walk to another system's predictions, where the role "prediction" takes the place of "answer".
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from fastvqa.ingest.arrow_blocks import JsonBlock
from fastvqa.ingest.blocks import Block
from fastvqa.ingest.cells import AnnotatorAnswer, as_list
from fastvqa.ingest.json_runs import RecordRun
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
from fastvqa.ingest.roles import KEY, PARENT, SECTION, Columns, Roles, image_table_columns
from fastvqa.ingest.split_names import standard_split
from fastvqa.ingest.tool_exports import conversation_records, label_studio_records, turn_kind
from fastvqa.utils.errors import InputError

_MAX_DEPTH = 8
_MAX_FIELDS = 1000  # a dict with this many keys is a collection of records, and not one record
WRAPPER_KEYS = ("predictions", "results", "questions", "annotations", "answers", "data")  # the likeliest first
_TABLE = "(list)"  # a temporary field, which names a record's table in a file that has several
_Nested = list | tuple | dict | np.ndarray
Children = Iterable[tuple[Any, Fields]]  # each child of a node, with the fields that it inherits from that node


class ObjectWithRepeatedKey(dict[str, Any]):
    """A JSON object that had the same key twice. The key is in the attribute `key`."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.key = Counter(key for key, _ in pairs).most_common(1)[0][0]


def columns_of(records: Iterable[tuple[object, Fields | BadRowError | Block]]) -> list[str]:
    """Return every field name that occurs in `records`, in order of first appearance."""
    distinct_key_lists = dict.fromkeys(map(_field_names, map(itemgetter(1), records)))
    return list(dict.fromkeys(name for keys in distinct_key_lists for name in keys))


def _field_names(record: Fields | BadRowError | Block) -> tuple[str, ...]:
    if isinstance(record, dict):
        return tuple(record)
    if isinstance(record, JsonBlock):
        return tuple(record.inherited | dict.fromkeys(record.table.column_names))
    return ()


class RecordFlattener:
    """One walk through the content of one file.

    Attributes:
        notes: What was skipped, for the user. It is complete once all the records have been read.
        run_count: How many `RecordRun` objects it has read as records.
    """

    def __init__(self, path: Path, roles: Roles) -> None:
        self.path = path
        self.roles = roles
        self.notes: list[str] = []
        self.run_count = 0
        self._visited_nodes = 0
        self._inactive_records = 0

    def document(self, values: list[Any]) -> Document:
        """Return the records in a file's top-level `values`, with a table for each separate list of them."""
        tables: dict[str, list[tuple[int, Fields | BadRowError | Block]]] = {}
        table_name = ""
        for number, record in self.records(values):
            if isinstance(record, dict):  # a bad row stays in the table of the record before it
                table_name = record.pop(_TABLE, "")
            elif isinstance(record, JsonBlock):
                table_name = record.inherited.pop(_TABLE, "")
            tables.setdefault(table_name, []).append((number, record))
        return Document([RecordTable(columns_of(rows), rows) for rows in tables.values()], typed=True, notes=self.notes)

    def records(self, values: Iterable[Any]) -> Records:
        """Yield the records in a file's top-level `values`, each after its number."""
        number = 1
        for value in values:
            for record in self._flatten(value, inherited={}, depth=0):
                yield number, record
                number += len(record) if isinstance(record, JsonBlock) else 1
        if self._inactive_records:
            self.notes.append(f"skipped: {format_count(self._inactive_records, 'inactive record')} in {self.path.name}")

    def _flatten(self, node: Any, inherited: Fields, depth: int) -> Iterator[Fields | BadRowError | Block]:
        """Yield the records at and below `node`, each with the `inherited` fields."""
        # A small pickle can hold the same list many times over, so the walk itself needs a limit.
        self._visited_nodes += 1
        check_size(self.path, records=self._visited_nodes // 2)  # allows each record one node around it
        if depth > _MAX_DEPTH:
            raise InputError(f"{self.path} is nested too deeply; save it as a plain list of records")
        if isinstance(node, RecordRun):
            block = JsonBlock(node.pieces, dict(inherited))
            self.run_count += 1
            self._visited_nodes += len(block) - 1
            yield block
            return
        # The JSON parser shortens an object such as {"answer": "red"} to its text. Here it was a whole record.
        if isinstance(node, AnnotatorAnswer):
            node = {"answer": str(node)}
        try:
            children = self._children(node, depth)
        except BadRowError as error:
            yield error
            return
        if children is not None:
            for child, fields in children:
                yield from self._flatten(child, inherited | fields, depth + 1)
        elif inherited:
            yield inherited | node
        else:
            yield node

    def _children(self, node: Any, depth: int) -> Children | None:
        """Return the children of `node`, or None if it is itself a record."""
        if not isinstance(node, dict):
            items = as_list(node)
            if items is None:
                raise BadRowError(f"expected an object with named fields, got {format_value(node)}")
            return ((item, {}) for item in items)

        is_record = self.is_record(node)
        if isinstance(node, ObjectWithRepeatedKey):
            if is_record:
                raise BadRowError(f"the key {node.key!r} comes twice")
            raise InputError(f"{self.path}: the id or key {node.key!r} comes twice; give each record its own")
        if is_record:
            return None

        columns = self._columns(node)
        if node.get("active") is False:  # RSVQA lists the questions of the other splits in this way
            self._inactive_records += 1
            return []
        if node.keys() >= {"dataset_name", "create_time"} and not columns:  # the header of an MMF file
            return []
        if rows := self._rows_of_known_layout(node, columns):
            return [(row, {}) for row in rows]
        return self._children_of_container(node, columns, depth)

    def _columns(self, node: Any) -> Columns:
        """Return a node's field names by role. Only a dict that could be one record has any."""
        if isinstance(node, dict) and len(node) < _MAX_FIELDS:
            return self.roles.columns(node)
        return {}

    def is_record(self, node: Any) -> bool:
        """Return whether `node` is plainly one question, or the answers to one question, whatever else it holds."""
        columns = self._columns(node)
        if "question" in columns and columns["question"][0] != "text":  # `text` may be the caption of an image
            return not isinstance(node[columns["question"][0]], _Nested)
        if self.roles.answer_role in columns and "id" in columns:
            return not isinstance(node[columns["id"][0]], _Nested)
        return False

    def _holds_records(self, value: Any) -> bool:
        """Return whether there is a question, an answer or a turn of a conversation anywhere inside `value`."""
        pending = [value]
        visited = set()  # a pickle can contain itself
        while pending:
            node = pending.pop()
            if not isinstance(node, _Nested) or id(node) in visited:
                continue
            if isinstance(node, np.ndarray) and node.ndim != 1:
                continue
            visited.add(id(node))
            columns = self._columns(node)
            # `label` alone is too common a name to show that this is an answer.
            has_answer = self.roles.answer_role in columns and columns[self.roles.answer_role] != ["label"]
            if has_answer or "question" in columns or turn_kind(node):
                return True
            pending.extend(node.values() if isinstance(node, dict) else node)
        return False

    def _rows_of_known_layout(self, node: Fields, columns: Columns) -> list[Fields]:
        """Return the rows of a conversation, a Label Studio task or a table stored by columns. Otherwise none."""
        if rows := conversation_records(node, columns):
            return rows
        if rows := label_studio_records(node):
            return rows
        match node:  # pandas' orient="split"
            case {"columns": [*names], "data": [*data]} if all(len(as_list(row) or ()) == len(names) for row in data):
                return [dict(zip(map(str, names), row, strict=True)) for row in data]
        return self._rows_of_parallel_columns(node, columns)

    def _rows_of_parallel_columns(self, node: Fields, columns: Columns) -> list[Fields]:
        """Return the rows of {"question": [...], "answer": [...]}, where a column may also be a dict by row label."""
        answer_role = self.roles.answer_role
        if "question" in columns:
            leading = node[columns["question"][0]]
        elif answer_role in columns and "id" in columns:
            leading = node[columns["id"][0]]
        else:
            return []
        if not isinstance(leading, list | dict):
            return []
        labels = _row_labels(leading)
        if any(isinstance(leading[label], _Nested) for label in labels):
            return []

        parallel = [key for key, value in node.items() if type(value) is type(leading) and _row_labels(value) == labels]
        answer_key = columns.get(answer_role, [""])[0]
        if leading and isinstance(node.get(answer_key), _Nested) and answer_key not in parallel:
            raise InputError(
                f"{self.path}: {len(leading):,} questions stand beside {len(node[answer_key]):,} answers; "
                "give each question one entry among the answers"
            )
        shared = self._inheritable_fields(node, columns, parallel)
        return [shared | {key: node[key][label] for key in parallel} for label in labels]

    def _children_of_container(self, node: Fields, columns: Columns, depth: int) -> Children | None:
        """Return the children of a dict that may hold records under its keys, or None if it is a record after all."""
        record_keys = [key for key, value in node.items() if self._holds_records(value)]
        if not record_keys:
            return self._children_without_questions(node, columns, depth)
        wrapper_keys = [key for key in WRAPPER_KEYS if key in record_keys]
        has_known_field_name = bool(wrapper_keys or columns)
        if not has_known_field_name and _keys_are_data(node, record_keys):  # {"17": {...}, "18": {...}}
            return self._children_by_key(node)

        if "images" not in record_keys and _is_image_table(node.get("images")):
            return self._children_beside_image_table(node, depth)

        # {"info": ..., "questions": [...]} or {"image": "a.jpg", "qas": [...]}
        fields = self._inheritable_fields(node, columns, record_keys)

        # A file with both "questions" and "annotations" at the top has two tables, which are later joined by id.
        as_separate_tables = depth == 0 and len(wrapper_keys) > 1
        return [(node[key], fields | _fields_from_list_name(key, as_separate_tables)) for key in record_keys]

    def _children_beside_image_table(self, node: Fields, depth: int) -> Children:
        """Return the children of a COCO-style file: its questions, and its `images` as a table of their own."""
        rest = {key: value for key, value in node.items() if key != "images"}
        questions = self._children_of_container(rest, self._columns(rest), depth) or ()
        return [*questions, (node["images"], {_TABLE: "images"})]

    def _children_by_key(self, node: Fields) -> Children:
        """Return the children of a dict whose keys are ids, image names or splits. Each inherits its key."""
        # A key that is a word, such as `info`, and has no records under it is metadata.
        keys = [key for key in node if not _is_word(key) or self._holds_records(node[key])]
        return ((node[key], {self._column_for_key(key, node[key]): key}) for key in keys)

    def _column_for_key(self, key: Any, child: Any) -> str:
        """Return SECTION if `key` is a split, KEY if it is one question's id, and PARENT if it is an image."""
        if _is_split(key):
            return SECTION
        is_one_question = self.is_record(child) or self.roles.answer_role in self._columns(child)
        if is_one_question:
            return KEY
        return PARENT

    def _children_without_questions(self, node: Fields, columns: Columns, depth: int) -> Children | None:
        """Return the children of a dict with no recognisable records inside, or None to take it for a record."""
        lists = [value for value in node.values() if isinstance(value, list)]
        tables = [rows for rows in lists if rows and isinstance(rows[0], dict)]
        could_be_record = any(role in columns for role in ("id", "question", self.roles.answer_role))
        if depth == 0 and tables and not could_be_record:
            # This is a table of images, or one with unknown column names, which the error message will then list.
            return [(max(tables, key=len), {})]

        has_only_empty_lists = bool(lists) and not any(lists)
        has_answer = "answer" in node or "label" in node
        if has_only_empty_lists and not has_answer:
            return []  # an image about which there are no questions
        return None

    def _inheritable_fields(self, node: Fields, columns: Columns, child_keys: Collection[str]) -> Fields:
        """Return the fields of `node` that the records under its `child_keys` inherit.

        They never inherit its id or its question. Its id may be that of their image, and is passed on as PARENT.
        """
        withheld = {*child_keys, *columns.get("id", ()), *columns.get("question", ())}
        fields = {key: value for key, value in node.items() if key not in withheld}
        image_keys = columns.get("image", ())
        nested_keys = [key for key, value in fields.items() if isinstance(value, _Nested) and key not in image_keys]
        if "id" in columns and "image" not in columns and columns["id"][0] not in child_keys:
            fields[PARENT] = node[columns["id"][0]]
        return {key: value for key, value in fields.items() if key not in nested_keys}


def _keys_are_data(node: Fields, record_keys: list[Any]) -> bool:
    """Return whether a dict's keys are ids, image names or splits, and not the names of its fields.

    Args:
        node: The dict.
        record_keys: Those of its keys that have records under them.
    """
    if not any(map(_is_word, record_keys)):
        return True  # {"17": ..., "a.jpg": ...}
    # {"train": [...], "test": [...]}, but neither {"rows": [...]} nor {"version": 1, "easy": [...], "hard": [...]}
    return len(record_keys) > 1 and all(isinstance(value, _Nested) for value in node.values())


def _fields_from_list_name(key: Any, as_separate_table: bool) -> Fields:
    """Return what the records of a list inherit from its name: their split, their table, or nothing."""
    if _is_split(key):
        return {SECTION: key}
    if as_separate_table:
        return {_TABLE: key}
    return {}


def _is_word(key: Any) -> bool:
    """Return whether a key has only letters and underscores, like a field's name and unlike an id or a file name."""
    return str(key).replace("_", "").isalpha()


def _is_split(key: Any) -> bool:
    """Return whether a key names a standard split. The test of length spares long ids the slower test."""
    return isinstance(key, str) and len(key) < 20 and standard_split(key) is not None


def _is_image_table(rows: Any) -> bool:
    """Return whether `rows` is a list that gives the file name of each image id, like COCO's `images`."""
    return isinstance(rows, list) and any(isinstance(row, dict) and image_table_columns(row) for row in rows)


def _row_labels(column: Any) -> Collection[Any]:
    """Return the keys of a column that is a dict, or the indices of one that is a list."""
    return column.keys() if isinstance(column, dict) else range(len(column))
