"""Finds the records in a JSON, pickle or Parquet file of predictions, and gives the fields inside them dotted names.

One rule says where the records are. A file is a list of records, or an object with a record or an answer under each
id. Either may lie under a key, such as `results`. Whatever lies inside a record is a field of it, and never a record:

    {"custom_id": "q0", "response": {"choices": [{"text": "red"}]}}    has the column    response.choices.0.text
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from fastvqa.ingest.cells import AnnotatorAnswer
from fastvqa.ingest.layouts import WRAPPER_KEYS, Children, RecordFlattener
from fastvqa.ingest.reading import Document, Fields
from fastvqa.ingest.roles import KEY, PARENT, VALUE, Columns, Roles
from fastvqa.utils.errors import InputError

# These limit the objects whose fields are listed as columns. A name that is asked for goes to any depth.
_MAX_DEPTH = 8
_MAX_COLUMNS = 1000
_WRAPPER_KEYS = (*WRAPPER_KEYS, "logs")  # the last is lmms-eval's
_ABSENT = object()


def flattener_for(path: Path, roles: Roles) -> RecordFlattener:
    """Return a walk through a file of predictions or of questions, whichever `roles` is for."""
    if roles.for_predictions:
        return PredictionFlattener(path, roles)
    return RecordFlattener(path, roles)


class PredictionFlattener(RecordFlattener):
    """One walk through a file of predictions."""

    _is_one_value = False  # as a JSON file is, unlike JSON Lines

    def document(self, values: list[Any]) -> Document:
        """Return the records in a file's top-level `values`, as one table."""
        self._is_one_value = len(values) == 1
        return super().document(values)

    def is_record(self, node: Any) -> bool:
        """Return whether `node` names its question and has a prediction, which is not itself a list of records."""
        columns = self._columns(node)
        if "prediction" not in columns:
            return False
        prediction = node[columns["prediction"][0]]
        if type(prediction) is list and self._is_list_of_records(prediction):
            return False
        return _names_its_question(node, columns)

    def _is_list_of_records(self, value: Any) -> bool:
        """Return whether `value` is a list of objects that name their questions and hold predictions."""
        if not (isinstance(value, list) and value):
            return False
        first = value[0]
        return _names_its_question(first, self._columns(first)) and self._holds_records(first)

    def _children_of_container(self, node: Fields, columns: Columns, depth: int) -> Children | None:
        """Return the children of an object, or None if it is a record."""
        return self._contents(node, is_whole_file=self._is_one_value and depth == 0, wrappings=0)

    def _contents(self, node: Fields, is_whole_file: bool, wrappings: int) -> Children | None:
        """Return what an object holds under its keys. Only one that stands for the whole file may be keyed by id."""
        if wrappings > _MAX_DEPTH:
            raise InputError(f"{self.path} is nested too deeply; save it as a plain list of records")
        columns = self._columns(node)
        may_wrap = is_whole_file and not (_names_its_question(node, columns) and "prediction" in columns)
        wrappers = [key for key in _WRAPPER_KEYS if may_wrap and isinstance(node.get(key), list | dict)]
        keys = wrappers[:1] or [key for key, value in node.items() if self._is_list_of_records(value)]
        if keys:
            inherited = _inherited_fields(node, columns, keys, is_whole_file)
            children = (child for key in keys for child in self._under(key, node[key], wrappings + 1))
            return [(child, inherited | fields) for child, fields in children]
        if is_whole_file and not columns:
            return (_keyed_record(key, value) for key, value in node.items())
        return None

    def _under(self, key: Any, value: Any, wrappings: int) -> Children:
        """Return the children for the list or the object under one key. A key such as `a.jpg` is their image."""
        if isinstance(value, list):
            return [(value, {} if str(key).isidentifier() else {PARENT: key})]
        return self._contents(value, is_whole_file=True, wrappings=wrappings) or [(value, {})]


def _names_its_question(node: Any, columns: Columns) -> bool:
    """Return whether an object has a plain id, question or image, and not a whole column of them."""
    for role in ("id", "question", "image"):
        if role in columns:
            return not isinstance(node[columns[role][0]], list | tuple | dict)
    return False


def _inherited_fields(node: Fields, columns: Columns, keys: list[Any], is_whole_file: bool) -> Fields:
    """Return what the records under `keys` inherit: their image, and an empty column for each other field.

    That might hold the real predictions. In brackets it takes no role, but counts in `prediction_column`'s rule. A
    plain value at the top, as in {"model": "x", "results": [...]}, describes the file, and is left out.
    """
    inherited = {}
    for key, value in node.items():
        if key in keys:
            continue
        if key in columns.get("image", ()):
            inherited[key] = value
        elif isinstance(value, list | tuple | dict) or not is_whole_file:
            inherited[f"({key})"] = None
    return inherited


def _keyed_record(key: Any, value: Any) -> tuple[Any, Fields]:
    """Return the child for one entry of {id: record} or {id: answer}."""
    if isinstance(value, dict | AnnotatorAnswer):
        return value, {KEY: key}
    return {KEY: key, VALUE: value}, {}


class DottedNames:
    """Gives records their dotted columns.

    Args:
        wanted: Names to look up in every record. These may pass through lists, by a position from 0, or end at an
            object, neither of which would otherwise be a column.
    """

    def __init__(self, wanted: Collection[str]) -> None:
        self._paths: dict[str, list[tuple[str, list[str]]]] = {}  # each name and its later steps, by its first step
        for name in wanted:
            first, *steps = name.split(".")
            self._paths.setdefault(first, []).append((name, steps))

    def flatten(self, record: Fields) -> Fields:
        """Return `record` with each object in it replaced by columns such as `doc.question_id`."""
        flat = record
        for key, value in record.items():
            if type(value) in (str, int):  # the usual case, kept quick
                continue
            if isinstance(value, dict) and value:
                flat = {name: cell for name, cell in flat.items() if name != key}
                _add_leaves(flat, value, f"{key}.", depth=1)
            for name, steps in self._paths.get(key, ()):
                found = _follow(value, steps)
                if found is not _ABSENT and name not in flat:
                    flat = flat | {name: found}
        return flat


def _add_leaves(columns: Fields, node: Fields, prefix: str, depth: int) -> None:
    """Add to `columns` the values at the ends of nested objects, by their dotted names."""
    for key, value in node.items():
        if isinstance(value, dict) and value and depth < _MAX_DEPTH and len(columns) < _MAX_COLUMNS:
            _add_leaves(columns, value, f"{prefix}{key}.", depth + 1)
        else:
            columns[f"{prefix}{key}"] = value


def _follow(value: Any, steps: list[str]) -> Any:
    """Return what lies at the end of some keys and positions, or `_ABSENT`."""
    for step in steps:
        if isinstance(value, dict):
            value = value.get(step, _ABSENT)
        elif isinstance(value, list | tuple) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif not (isinstance(value, AnnotatorAnswer) and step == "answer"):  # which stands for {"answer": ...}
            return _ABSENT
    return value
