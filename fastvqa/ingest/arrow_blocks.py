"""Gives the columns of a pyarrow table as a `Block`, and converts pyarrow's values to those that their author meant."""

from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any

import numpy as np

from fastvqa.ingest.blocks import Block, Cells, ListCells
from fastvqa.ingest.cells import AnnotatorAnswer, WrittenNumber


class ArrowBlock(Block):
    """Records that pyarrow has read.

    Args:
        table: A `pyarrow.Table`.
        features: Hugging Face's description of each column, if the file has one.
    """

    def __init__(self, table: Any, features: Mapping[str, Any] | None = None) -> None:
        self.table = table
        self._features = features or {}

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def cells(self, name: str) -> Cells:
        """Convert the column's distinct values to Python's."""
        if name not in self.table.column_names:
            return Cells.repeat(None, len(self))
        return _cells(self.table[name], self._features.get(name))

    def answer_lists(self, name: str) -> ListCells | None:
        """Return the items of a column of lists, without making a Python list for each row."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if name not in self.table.column_names:
            return None
        lists = self.table[name]
        if not (pa.types.is_list(lists.type) or pa.types.is_large_list(lists.type)):
            return None
        items = pc.list_flatten(lists)
        feature = _inner_feature(self._features.get(name))
        lengths = _as_numpy(pc.list_value_length(lists).fill_null(0))
        if not pa.types.is_struct(items.type):
            return ListCells(_cells(items, feature), lengths)
        if items.type.get_field_index("answer") < 0 or items.null_count:
            return None
        answers = _cells(pc.struct_field(items, "answer"), _inner_feature(feature).get("answer"))
        return ListCells(answers._replace(values=[{"answer": answer} for answer in answers.values]), lengths)


class JsonBlock(ArrowBlock):
    """JSON records that pyarrow has parsed. Any object in one of their lists is an annotator's answer.

    Args:
        pieces: The records, as `pyarrow.Table` objects of one schema.
        inherited: Fields that every record has besides.
    """

    def __init__(self, pieces: list[Any], inherited: dict[str, Any]) -> None:
        import pyarrow as pa

        super().__init__(pa.concat_tables(pieces))
        self.inherited = inherited

    def cells(self, name: str) -> Cells:
        """Return a column as `documents.json_values` would give it, with each annotator's answer as its text."""
        if name not in self.table.column_names:
            return Cells.repeat(self.inherited.get(name), len(self))
        cells = super().cells(name)
        if self.table[name].type.num_fields:
            return cells._replace(values=[list(map(_shortened, items)) for items in cells.values])
        return cells


def _shortened(item: Any) -> Any:
    return AnnotatorAnswer(item["answer"]) if isinstance(item, dict) else item


def _cells(column: Any, feature: Any) -> Cells:
    """Return the cells of a `pyarrow.ChunkedArray`. Texts and integers are converted once for each distinct value."""
    import pyarrow as pa

    is_text = column.type in (pa.string(), pa.large_string())
    if is_text or pa.types.is_integer(column.type):
        encoded = column.dictionary_encode(null_encoding="encode").combine_chunks()
        cells = Cells(encoded.dictionary.to_pylist(), _as_numpy(encoded.indices))
        if is_text or _as_dict(feature).get("_type") != "ClassLabel":
            return cells
        return cells._replace(values=[decode_value(value, column.type, feature) for value in cells.values])
    return Cells.of([decode_value(value, column.type, feature) for value in column.to_pylist()])


def _as_numpy(integers: Any) -> Any:
    """Return a pyarrow array of integers, with no nulls, as NumPy's. `to_numpy` would import pandas if it could."""
    chunks = getattr(integers, "chunks", [integers])
    return np.concatenate([np.empty(0, np.int32), *map(np.from_dlpack, chunks)])


def _as_dict(feature: Any) -> dict[str, Any]:
    """Return Hugging Face's description of a value as a dict, which is empty if there is none."""
    if isinstance(feature, list):  # an older way to describe a list
        return {"feature": feature[0]}
    return feature or {}


def _inner_feature(feature: Any) -> Any:
    """Return the description of a list's items, or that of a record's fields."""
    described = _as_dict(feature)
    return described.get("feature", described)


def decode_value(value: Any, arrow_type: Any, feature: Any) -> Any:
    """Return a stored value as its author meant it, at any depth of lists and records.

    A Hugging Face ClassLabel becomes the name of its class, or None for −1. A float32 keeps its own few digits, so
    that 0.1 does not become 0.10000000149. A decimal keeps all its digits, and a date or a time becomes ISO's text.

    Args:
        value: The value as pyarrow converted it to Python.
        arrow_type: Its type in the file's schema.
        feature: Hugging Face's description of it in the file's metadata, or None.
    """
    feature = _as_dict(feature)
    if isinstance(value, dict):
        field_features = _inner_feature(feature)
        decoded = {}
        for (name, item), field in zip(value.items(), arrow_type, strict=True):
            if not isinstance(item, str):  # most cells are text, which needs no call
                item = decode_value(item, field.type, field_features.get(name))
            decoded[name] = item
        return decoded
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [decode_value(item, arrow_type.value_type, _inner_feature(feature)) for item in value]
    return _decode_scalar(value, arrow_type, feature)


def _decode_scalar(value: Any, arrow_type: Any, feature: dict[str, Any]) -> Any:
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    if isinstance(value, float) and arrow_type == "float32":
        return float(str(np.float32(value)))
    if isinstance(value, Decimal):
        return WrittenNumber(format(value, "f"))
    if isinstance(value, date | time):
        return str(value)
    return value
