"""The rows of Parquet and Arrow files, as Hugging Face exports them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastvqa.ingest.layouts import Layouts, columns_of
from fastvqa.ingest.reading import Document, Fields, RecordTable, check_size
from fastvqa.ingest.roles import Roles
from fastvqa.utils.errors import refusing

SIGNATURES = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")  # the last begins an Arrow stream
_BATCH_ROWS = 256


def open_columnar(path: Path, start: bytes, roles: Roles) -> Document:
    """It is read twice, first for its columns, since its pictures may not fit in memory."""
    columns = columns_of(Layouts(path, roles).records(_rows(path, start)))
    layouts = Layouts(path, roles)
    return Document([RecordTable(columns, layouts.records(_rows(path, start)))], typed=True, notes=layouts.notes)


def _rows(path: Path, start: bytes) -> Iterator[Fields]:
    import pyarrow as pa

    with refusing(path, pa.ArrowException, OSError, ValueError), pa.memory_map(str(path)) as file:
        for batch in _batches(path, file, start):
            check_size(path, batch.nbytes, batch.num_rows)
            batch.validate(full=True)
            info = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            kind, features = pa.struct(batch.schema), info.get("features")
            is_plain = not any(word in f"{kind} {features}" for word in ("float", "ClassLabel"))
            for first in range(0, batch.num_rows, _BATCH_ROWS):
                rows = batch.slice(first, _BATCH_ROWS).to_pylist()
                yield from rows if is_plain else (_as_meant(row, kind, features) for row in rows)


def _batches(path: Path, file: Any, start: bytes) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if start.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    if not start.startswith(b"PAR1"):
        return pa.ipc.open_stream(file)
    parquet = pq.ParquetFile(file)
    sizes = (parquet.metadata.row_group(group).total_byte_size for group in range(parquet.num_row_groups))
    check_size(path, max(sizes, default=0), parquet.metadata.num_rows)
    return parquet.iter_batches(_BATCH_ROWS, use_threads=False)


def _as_meant(value: Any, kind: Any, feature: Any) -> Any:
    """A float32 in its own few digits, and Hugging Face's ClassLabel by its name; its −1 is no label."""
    feature = {"feature": feature[0]} if isinstance(feature, list) else feature or {}
    if isinstance(value, dict):
        fields = feature.get("feature", feature)
        return {name: _as_meant(item, kind[name].type, fields.get(name)) for name, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_meant(item, kind.value_type, feature.get("feature", feature)) for item in value]
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    return float(str(np.float32(value))) if isinstance(value, float) and kind == "float32" else value
