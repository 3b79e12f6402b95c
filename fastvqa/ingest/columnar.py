"""The rows of Parquet and Arrow files, as Hugging Face exports them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastvqa.ingest.reading import MAX_BYTES, Fields, check_size
from fastvqa.ingest.roles import Roles
from fastvqa.utils.errors import refusing

SIGNATURES = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")  # the last begins an Arrow stream
_BATCH_ROWS = 256


def rows(path: Path, start: bytes, roles: Roles) -> Iterator[Fields]:
    import pyarrow as pa

    with refusing(path, pa.ArrowException, OSError, ValueError):
        for batch in _parquet_batches(path, roles) if start.startswith(b"PAR1") else _arrow_batches(path, start):
            classes = _class_names(batch.schema)
            for row in batch.to_pylist():
                for column, names in classes.items():
                    row[column] = names.get(row.get(column))
                yield row


def _parquet_batches(path: Path, roles: Roles) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        names, metadata = file.schema_arrow.names, file.metadata
        columns = roles.columns(names)
        if "question" in columns and "answer" in columns:  # a flat table, whose other columns may be large
            names = [name for name in names if any(name in candidates for candidates in columns.values())]
        unread = [name for name in file.schema_arrow.names if name not in names]
        text_bytes, largest = 0, [1] * metadata.num_row_groups
        for group in range(metadata.num_row_groups):
            for index in range(metadata.num_columns):
                chunk, column = metadata.row_group(group).column(index), file.schema.column(index)
                if chunk.path_in_schema in names or chunk.path_in_schema.partition(".")[0] in names:
                    size = max(chunk.total_uncompressed_size, 8 * chunk.num_values)  # a repeated value is packed
                    is_picture = column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
                    text_bytes += 0 if is_picture else size
                    largest[group] = max(largest[group], size)
        check_size(path, max([text_bytes, *largest]), metadata.num_rows)
        for group, size in enumerate(largest):
            # One value may fill its chunk and be repeated in every row.
            batch_rows = max(1, min(_BATCH_ROWS, MAX_BYTES // size))
            for batch in file.iter_batches(batch_rows, [group], names, use_threads=False):
                for name in unread:  # so that the account lists it
                    batch = batch.append_column(name, pa.nulls(batch.num_rows))
                yield batch


def _arrow_batches(path: Path, start: bytes) -> Iterator[Any]:
    import pyarrow as pa

    with pa.memory_map(str(path)) as file:
        if start.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            check_size(path, batch.nbytes, batch.num_rows)
            batch.validate(full=True)
            yield from (batch.slice(first, _BATCH_ROWS) for first in range(0, batch.num_rows, _BATCH_ROWS))


def _class_names(schema: Any) -> dict[str, dict[Any, str]]:
    """Hugging Face stores a ClassLabel as a number, with the names in the schema; −1 is no label."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in features.items()
        if column in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
