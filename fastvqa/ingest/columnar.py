"""The rows of Parquet and Arrow files, as Hugging Face exports them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastvqa.ingest.layouts import RecordFlattener, columns_of
from fastvqa.ingest.reading import Document, Fields, RecordTable, check_size
from fastvqa.ingest.roles import Roles
from fastvqa.utils.errors import as_input_error

SIGNATURES = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")  # the last begins an Arrow stream
_BATCH_ROWS = 256


def open_columnar(path: Path, start: bytes, roles: Roles) -> Document:
    """Its rows are streamed, since its pictures may not fit in memory. So a nested one is read twice."""
    with as_input_error(path, Exception):
        schema: Any = next((batch.schema for batch in _batches(path, start)), [])
    names = [field.name for field in schema]
    columns, layouts = roles.columns(names), RecordFlattener(path, roles)
    is_flat = roles.answer == "answer" and columns.get("question", ["text"])[0] != "text"
    if is_flat and not schema[names.index(columns["question"][0])].type.num_fields:
        needed = [name for name in names if any(name in own for own in columns.values())]  # the others may be large
    else:
        needed, names = names, columns_of(RecordFlattener(path, roles).records(_rows(path, start, names)))
    return Document([RecordTable(names, layouts.records(_rows(path, start, needed)))], True, notes=layouts.notes)


def _rows(path: Path, start: bytes, names: list[str]) -> Iterator[Fields]:
    import pyarrow as pa

    with as_input_error(path, Exception):  # pyarrow's errors, and those of metadata that is not Hugging Face's
        for whole in _batches(path, start):
            check_size(path, whole.nbytes, whole.num_rows)
            (batch := whole.select(names)).validate(full=True)
            info = json.loads((whole.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            kind, features = pa.struct(batch.schema), info.get("features")
            for first in range(0, batch.num_rows, _BATCH_ROWS):
                yield from (_as_meant(row, kind, features) for row in batch.slice(first, _BATCH_ROWS).to_pylist())


def _batches(path: Path, start: bytes) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pa.memory_map(str(path)) as file:
        if start.startswith(b"PAR1"):
            parquet = pq.ParquetFile(file)
            sizes = (parquet.metadata.row_group(group).total_byte_size for group in range(parquet.num_row_groups))
            check_size(path, max(sizes, default=0), parquet.metadata.num_rows)
            yield from parquet.iter_batches(_BATCH_ROWS, use_threads=False)
        elif start.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(file)


def _as_meant(value: Any, kind: Any, feature: Any) -> Any:
    """A float32 in its own few digits, and Hugging Face's ClassLabel by its name; its −1 is no label."""
    feature = {"feature": feature[0]} if isinstance(feature, list) else feature or {}
    if isinstance(value, dict):
        fields = feature.get("feature", feature)
        items = zip(value.items(), kind, strict=True)
        return {name: v if isinstance(v, str) else _as_meant(v, own.type, fields.get(name)) for (name, v), own in items}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_meant(item, kind.value_type, feature.get("feature", feature)) for item in value]
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    return float(str(np.float32(value))) if isinstance(value, float) and kind == "float32" else value
