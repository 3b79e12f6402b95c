"""Reads the rows of Parquet and Arrow files, as Hugging Face exports them.

The rows are streamed, because the images inside such a file may not fit in memory.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastvqa.ingest.arrow_blocks import ArrowBlock, decode_value
from fastvqa.ingest.blocks import Cells, ListCells
from fastvqa.ingest.layouts import columns_of
from fastvqa.ingest.prediction_layouts import flattener_for
from fastvqa.ingest.reading import Document, Fields, Records, RecordTable, check_size
from fastvqa.ingest.roles import Columns, Roles
from fastvqa.utils.errors import as_input_error

_PARQUET_SIGNATURE = b"PAR1"
_ARROW_FILE_SIGNATURE = b"ARROW1"
_ARROW_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
SIGNATURES = (_PARQUET_SIGNATURE, _ARROW_FILE_SIGNATURE, _ARROW_STREAM_SIGNATURE)  # how such files begin
_BATCH_ROWS = 256
_BLOCK_BYTES = 1 << 26  # batches are gathered into a block until they hold this much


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
        return Document([RecordTable(stored_names, _read_blocks(path, signature, names_to_read))], typed=True)
    # The columns of nested records are known only after flattening, which takes a first pass over the file.
    record_columns = columns_of(flattener_for(path, roles).records(_read_rows(path, signature, stored_names)))
    flattener = flattener_for(path, roles)
    records = flattener.records(_read_rows(path, signature, stored_names))
    return Document([RecordTable(record_columns, records, block_rows=_BATCH_ROWS)], typed=True, notes=flattener.notes)


def _has_one_question_per_row(schema: Any, columns: Columns) -> bool:
    """Return whether there is plainly a column of questions, with no list or record in its cells."""
    if "question" not in columns or columns["question"][0] == "text":  # `text` may be the caption of an image
        return False
    field = next(field for field in schema if field.name == columns["question"][0])
    return field.type.num_fields == 0


class _FileBlock(ArrowBlock):
    """A block that blames its file for a value that cannot be converted, or for metadata that is not Hugging Face's."""

    def __init__(self, path: Path, batches: list[Any]) -> None:
        import pyarrow as pa

        super().__init__(pa.Table.from_batches(batches), _features_of(batches[0]))
        self._path = path

    def cells(self, name: str) -> Cells:
        with as_input_error(self._path, Exception):
            return super().cells(name)

    def answer_lists(self, name: str) -> ListCells | None:
        with as_input_error(self._path, Exception):
            return super().answer_lists(name)


def _read_blocks(path: Path, signature: bytes, names: list[str]) -> Records:
    """Yield the columns `names` of a file in which each row is a record."""
    number = 1
    batches = []
    size = 0
    with as_input_error(path, Exception):
        for batch in _checked_batches(path, signature, names):
            batches.append(batch)
            size += batch.nbytes
            if size > _BLOCK_BYTES:
                block = _FileBlock(path, batches)
                yield number, block
                number += len(block)
                check_size(path, records=number // 2)  # as `RecordFlattener` counts them
                batches = []
                size = 0
        if batches:
            yield number, _FileBlock(path, batches)


def _read_rows(path: Path, signature: bytes, names: list[str]) -> Iterator[Fields]:
    """Yield each row as a dict of the columns `names`."""
    import pyarrow as pa

    with as_input_error(path, Exception):  # pyarrow's errors, and those from metadata that is not Hugging Face's
        for batch in _checked_batches(path, signature, names):
            row_type = pa.struct(batch.schema)
            features = _features_of(batch)
            for row in batch.to_pylist():
                yield decode_value(row, row_type, features)


def _features_of(batch: Any) -> Any:
    """Return Hugging Face's description of each column, or None."""
    metadata = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}"))
    return metadata.get("info", {}).get("features")


def _checked_batches(path: Path, signature: bytes, names: list[str]) -> Iterator[Any]:
    """Yield the columns `names` in batches of up to `_BATCH_ROWS` rows, and refuse any that is damaged or too large."""
    for whole_batch in _read_batches(path, signature):
        check_size(path, whole_batch.nbytes, whole_batch.num_rows)
        batch = whole_batch.select(names)
        batch.validate(full=True)
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            yield batch.slice(start, _BATCH_ROWS)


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
