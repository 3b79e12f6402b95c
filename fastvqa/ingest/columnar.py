"""Reads the rows of Parquet and Arrow files, as Hugging Face exports them.

The rows are streamed, because the images inside such a file may not fit in memory.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastvqa.ingest.layouts import RecordFlattener, columns_of
from fastvqa.ingest.reading import Document, Fields, RecordTable, check_size
from fastvqa.ingest.roles import Columns, Roles
from fastvqa.utils.errors import as_input_error

_PARQUET_SIGNATURE = b"PAR1"
_ARROW_FILE_SIGNATURE = b"ARROW1"
_ARROW_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
SIGNATURES = (_PARQUET_SIGNATURE, _ARROW_FILE_SIGNATURE, _ARROW_STREAM_SIGNATURE)  # how such files begin
_BATCH_ROWS = 256


def open_columnar(path: Path, signature: bytes, roles: Roles) -> Document:
    """Open a Parquet or Arrow file as one table of flat records.

    Args:
        path: The file.
        signature: Its first bytes, which begin with one of `SIGNATURES`.
        roles: Decides which of its columns hold the question, the answer and so on.
    """
    with as_input_error(path, Exception):
        schema: Any = next((batch.schema for batch in _read_batches(path, signature)), [])
    stored_names = [field.name for field in schema]
    columns = roles.columns(stored_names)
    if not roles.for_predictions and _has_one_question_per_row(schema, columns):
        with_role = {name for names in columns.values() for name in names}
        names_to_read = [name for name in stored_names if name in with_role]  # the others may be large
        record_columns = stored_names
    else:
        # The columns of nested records are known only after flattening, which takes a first pass over the file.
        names_to_read = stored_names
        record_columns = columns_of(RecordFlattener(path, roles).records(_read_rows(path, signature, names_to_read)))
    flattener = RecordFlattener(path, roles)
    records = flattener.records(_read_rows(path, signature, names_to_read))
    return Document([RecordTable(record_columns, records)], typed=True, notes=flattener.notes)


def _has_one_question_per_row(schema: Any, columns: Columns) -> bool:
    """Return whether there is plainly a column of questions, with no list or record in its cells."""
    if "question" not in columns or columns["question"][0] == "text":  # `text` may be the caption of an image
        return False
    field = next(field for field in schema if field.name == columns["question"][0])
    return field.type.num_fields == 0


def _read_rows(path: Path, signature: bytes, names: list[str]) -> Iterator[Fields]:
    """Yield each row as a dict of the columns `names`."""
    import pyarrow as pa

    with as_input_error(path, Exception):  # pyarrow's errors, and those from metadata that is not Hugging Face's
        for whole_batch in _read_batches(path, signature):
            check_size(path, whole_batch.nbytes, whole_batch.num_rows)
            batch = whole_batch.select(names)
            batch.validate(full=True)
            row_type = pa.struct(batch.schema)
            metadata = json.loads((whole_batch.schema.metadata or {}).get(b"huggingface", "{}"))
            features = metadata.get("info", {}).get("features")
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                    yield _decode_value(row, row_type, features)


def _read_batches(path: Path, signature: bytes) -> Iterator[Any]:
    """Yield the file's content as `pyarrow.RecordBatch` objects."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pa.memory_map(str(path)) as file:
        if signature.startswith(_PARQUET_SIGNATURE):
            parquet = pq.ParquetFile(file)
            sizes = [parquet.metadata.row_group(index).total_byte_size for index in range(parquet.num_row_groups)]
            check_size(path, max(sizes, default=0), parquet.metadata.num_rows)
            yield from parquet.iter_batches(_BATCH_ROWS, use_threads=False)
        elif signature.startswith(_ARROW_FILE_SIGNATURE):
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(file)


def _decode_value(value: Any, arrow_type: Any, feature: Any) -> Any:
    """Return a stored value as its author meant it, at any depth of lists and records.

    A Hugging Face ClassLabel becomes the name of its class, or None for −1. A float32 keeps its own few digits, so
    that 0.1 does not become 0.10000000149.

    Args:
        value: The value as pyarrow converted it to Python.
        arrow_type: Its type in the file's schema.
        feature: Hugging Face's description of it in the file's metadata, or None.
    """
    if isinstance(feature, list):  # an older way to describe a list
        feature = {"feature": feature[0]}
    feature = feature or {}
    if isinstance(value, dict):
        field_features = feature.get("feature", feature)
        decoded = {}
        for (name, item), field in zip(value.items(), arrow_type, strict=True):
            if not isinstance(item, str):  # most cells are text, which needs no call
                item = _decode_value(item, field.type, field_features.get(name))
            decoded[name] = item
        return decoded
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_decode_value(item, arrow_type.value_type, feature.get("feature", feature)) for item in value]
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    if isinstance(value, float) and arrow_type == "float32":
        return float(str(np.float32(value)))
    return value
