"""Reads one file of questions or annotations into `QuestionRows`.

A role is what a column is used for, such as `id`, `question` or `answer` (see `roles.py`). A row may still lack its
text or its answers, which `joining.py` takes from another file. A bad row is a record that cannot be used. Bad rows
are collected, and the caller decides whether to skip them.

A file may also hold a table of images, like COCO's, which gives the file name for each image id.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastvqa.data.columns import Column, Integers
from fastvqa.data.question import MAX_QUESTION_LENGTH
from fastvqa.ingest.blocks import Block, DictBlock
from fastvqa.ingest.cells import as_text, without_zero_fraction
from fastvqa.ingest.documents import open_document
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.question_columns import BlockConverter
from fastvqa.ingest.question_rows import QuestionRows
from fastvqa.ingest.reading import BadRowError, Fields, NoQuestionsError, RecordTable, format_list
from fastvqa.ingest.roles import (
    QUESTION_NAMES,
    ROLES_OF_SEVERAL_COLUMNS,
    Columns,
    Roles,
    column_name,
    image_table_columns,
)
from fastvqa.ingest.split_names import normalise_split_name, standard_split
from fastvqa.utils.errors import InputError

_SplitLabels = dict[str, Column[str | None]]  # each row's value, if any, in each column that might give the split


class _NumberedBlock(NamedTuple):
    """A block with the places of its records."""

    block: Block
    numbers: Integers  # of each record in its file
    faults: dict[int, str]  # by index, the cause of each row that could not be read as a record


class _ReadBlock(NamedTuple):
    """The usable records of a block."""

    rows: QuestionRows
    split_labels: _SplitLabels


class QuestionFile(NamedTuple):
    """What was read from one file."""

    path: Path
    rows: QuestionRows
    bad_rows: list[str]  # the place and the cause of each
    notes: list[str]  # for the user
    columns: list[str]
    roles: dict[str, dict[str, None]]  # each role's columns, as an ordered set; empty for a mere table of images
    headerless: bool  # whether the column names came from --header
    image_files: dict[str, str]  # the file name for each image id, if it has a table of images
    unknown_splits: Sequence[str] = ()  # the values of a `split` column that was not followed

    @property
    def has_text(self) -> bool:
        """Whether any row has the text of a question."""
        return bool(self.rows.has_text.any())

    @property
    def has_answers(self) -> bool:
        """Whether any row has an answer."""
        return bool(self.rows.has_answers.any())

    @property
    def unused_columns(self) -> list[str]:
        """The user's columns that took no role. Those that the readers add, such as "(key)", are not listed."""
        used = {name for names in self.roles.values() for name in names}
        return [name for name in self.columns if name and name not in used and not str(name).startswith("(")]

    def describe_columns(self) -> str:
        """Return a line that tells the user which column took which role."""
        return describe_roles(self.roles, self.unused_columns) or "a table of images"


def describe_roles(roles: Mapping[str, Iterable[str]], unused: Sequence[str]) -> str:
    """Return a line such as "question = Q, answer = A; not used: notes"."""
    line = ", ".join(f"{role} = {' and '.join(map(str, names))}" for role, names in roles.items())
    if unused:
        line += f"; not used: {format_list(unused, 12)}"
    return line


def read_question_file(
    path: Path,
    is_one_split: bool,
    options: ReadOptions,
    embedded_folder: Path | None = None,
    max_question_length: int = MAX_QUESTION_LENGTH,
) -> QuestionFile:
    """Read a file of questions, of their answers, or of both.

    Args:
        path: The file.
        is_one_split: Whether the file's name or --split has given it to one split. A column then divides it only if
            that column plainly names splits.
        options: How to read it.
        embedded_folder: Where to save the images that are stored inside the file, if they are wanted.
        max_question_length: In characters. A row with a longer question is bad.

    Raises:
        NoQuestionsError: If the file holds something else.
    """
    roles = Roles(QUESTION_NAMES, options.chosen_columns)
    document = open_document(path, options, roles)
    file = QuestionFile(
        path,
        QuestionRows.empty(),
        bad_rows=[],
        notes=[],
        columns=[],
        roles={},
        headerless=document.headerless,
        image_files={},
    )
    parts = []
    position = 0
    for table in document.tables:
        columns = roles.columns(table.columns)
        if "question" not in columns and "answer" not in columns:
            _add_image_table(file, table)
            continue
        _add_columns(file, table.columns, columns)
        for numbered in _blocks(table):
            converter = BlockConverter(numbered.block, columns, document.typed, options, max_question_length)
            parts.append(_read_block(file, table.row_word, numbered, position, converter, embedded_folder))
            position += len(numbered.block)
    rows = QuestionRows.concatenate([part.rows for part in parts])
    if not (rows or file.bad_rows or file.image_files):
        raise NoQuestionsError(f"{path} has no questions")
    file.notes.extend(document.notes)

    # In a format without types, the ids are numbers only if all of them can be. An id of 007 makes the others text too.
    if not document.typed and any(isinstance(identifier, str) and identifier for identifier in rows.id.distinct()):
        rows = rows.replace(id=rows.id.map(str))
    rows = _with_images_of_other_rows(rows)
    return _with_splits(file._replace(rows=rows), _split_labels(parts), roles, is_one_split)


def _with_images_of_other_rows(rows: QuestionRows) -> QuestionRows:
    """Where a row's image is the id of a row with an embedded image, as in MMBench, give it that image."""
    is_embedded = rows.named_image.is_truthy()
    if is_embedded.all() or not is_embedded.any():
        return rows
    row_of_id = {str(rows.id[row]): row for row in np.flatnonzero(is_embedded & rows.has_id).tolist()}
    other_rows = rows.image.array(lambda image: row_of_id.get(without_zero_fraction(image), -1), np.int64)
    sources = np.where(other_rows >= 0, other_rows, np.arange(len(rows)))
    return rows.replace(image=rows.image.take(sources), named_image=rows.named_image.take(sources))


def _blocks(table: RecordTable) -> Iterator[_NumberedBlock]:
    """Yield the blocks of a table, and its single records gathered into blocks."""
    records: list[Fields] = []
    numbers: list[int] = []
    faults: dict[int, str] = {}
    for number, record in table.records:
        is_block = not isinstance(record, dict | BadRowError)
        if records and (is_block or len(records) == table.block_rows):
            yield _NumberedBlock(DictBlock(records), np.array(numbers), faults)
            records = []
            numbers = []
            faults = {}
        if isinstance(record, BadRowError):
            faults[len(records)] = str(record)
            record = {}
        if isinstance(record, dict):
            records.append(record)
            numbers.append(number)
        else:
            yield _NumberedBlock(record, number + np.arange(len(record)), {})
    if records:
        yield _NumberedBlock(DictBlock(records), np.array(numbers), faults)


def _read_block(
    file: QuestionFile,
    row_word: str,
    numbered: _NumberedBlock,
    first_position: int,
    converter: BlockConverter,
    embedded_folder: Path | None,
) -> _ReadBlock:
    """Return the usable records of a block, and add the others to the bad rows of `file`."""
    count = len(numbered.block)
    converter.causes |= numbered.faults
    rows = QuestionRows(
        **converter.fields(embedded_folder),
        split=Column.repeat("", count),
        origin=Column.repeat((file.path, row_word), count),
        number=numbered.numbers,
        position=first_position + np.arange(count),
    )
    split_labels = converter.split_labels()
    is_good = np.ones(count, bool)
    for row, fault in sorted(converter.bad_rows().items()):
        file.bad_rows.append(f"{file.path}, {rows.place(row)}{fault}")
        is_good[row] = False
    return _ReadBlock(rows.take(is_good), {name: labels.take(is_good) for name, labels in split_labels.items()})


def _split_labels(parts: Sequence[_ReadBlock]) -> _SplitLabels:
    """Return the columns that might give the split and are not empty, in the order of their first values."""
    columns: _SplitLabels = {}
    first_rows = {}
    for name in dict.fromkeys(name for part in parts for name in part.split_labels):
        pieces = [part.split_labels.get(name, Column.repeat(None, len(part.rows))) for part in parts]
        columns[name] = Column.concatenate(pieces)
        has_label = ~columns[name].is_in([None])
        if has_label.any():
            first_rows[name] = int(has_label.argmax())
    return {name: columns[name] for name in sorted(first_rows, key=first_rows.__getitem__)}


def _add_columns(file: QuestionFile, names: list[str], columns: Columns) -> None:
    """Note a table's column `names` in `file`, and the roles that they take. The split's column is chosen later."""
    file.columns.extend(name for name in names if name not in file.columns)
    for role, candidates in columns.items():
        if role == "split":
            continue
        used = candidates if role in ROLES_OF_SEVERAL_COLUMNS else candidates[:1]
        file.roles.setdefault(role, {}).update(dict.fromkeys(used))


def _add_image_table(file: QuestionFile, table: RecordTable) -> None:
    """Add the entries of a table of images to `file`. A table of any other kind is refused."""
    path = file.path
    columns = image_table_columns(table.columns)
    if columns is None:
        raise NoQuestionsError(
            f"{path} has no field for the questions; it has {format_list(table.columns) or 'no objects'}. "
            "Name the right one with --column question=NAME",
            is_table=bool(table.columns),
        )
    id_column, name_column = columns
    for block, numbers, faults in _blocks(table):
        ids = block.cells(id_column)
        names = block.cells(name_column)
        for row, number in enumerate(numbers.tolist()):
            where = f"{path}, {table.row_word} {number}"
            if row in faults:
                raise InputError(f"{where}: {faults[row]}")
            image_id = as_text(ids.at(row), f"{where}: {id_column}")
            file_name = as_text(names.at(row), f"{where}: {name_column}")
            if file_name and file.image_files.setdefault(image_id, file_name) != file_name:
                raise InputError(f"{path}: the table of images has two files for the id {image_id}; keep one of them")


def _with_splits(file: QuestionFile, split_labels: _SplitLabels, roles: Roles, is_one_split: bool) -> QuestionFile:
    """Return `file` with each row's split, taken from the first column that turns out to give splits."""
    for column, labels in split_labels.items():
        distinct_labels = {label for label in labels.distinct() if label is not None}
        split_of_label = _splits_in_column(column, distinct_labels, roles, is_one_split)
        if split_of_label is not None:
            splits: dict[str | None, str] = {None: ""}
            splits.update(split_of_label.items())
            rows = file.rows.replace(split=labels.map(splits.__getitem__))
            return file._replace(rows=rows, roles=file.roles | {"split": {column: None}})
        if column_name(column) == "split":
            file = file._replace(unknown_splits=sorted(distinct_labels - {""}))
    return file


def _splits_in_column(column: str, labels: set[str], roles: Roles, is_one_split: bool) -> dict[str, str] | None:
    """Return the split for each of a column's `labels`, or None if the column is not to be followed.

    A column such as `mode` or `subset` may mean something else, and is followed only if it names a standard split.
    """
    if column_name(column) == "phrase_type":  # VQA-RAD marks its test questions here
        if is_one_split:  # VQA-RAD-CP keeps the column, but its files divide the questions anew
            return None
        return {label: "test" if label.startswith("test") else "train" for label in labels}
    splits = {label: normalise_split_name(label) for label in labels}
    is_meant_as_split = roles.is_chosen("split", column) or (column_name(column) == "split" and not is_one_split)
    names_standard_split = any(map(standard_split, labels))
    if any(splits.values()) and (is_meant_as_split or names_standard_split):
        return splits
    return None
