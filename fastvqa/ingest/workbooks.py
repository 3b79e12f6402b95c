"""Reads the visible sheets of an .xlsx workbook as tables, with each cell as the sheet shows it."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from fastvqa.ingest.excel_formats import cell_text
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import Document, Fields, check_size, format_list
from fastvqa.ingest.roles import SECTION, Roles
from fastvqa.ingest.split_names import standard_split
from fastvqa.ingest.spreadsheets import MAX_HEADER_ROW, CellRows, header_score, missing_header_error, table_from_rows
from fastvqa.utils.errors import InputError, as_input_error

_NOT_A_WORKBOOK = "is not a whole .xlsx workbook (if it is a zip archive, unpack it)"
_BYTES_PER_CELL = 8  # what even an empty cell costs in a row's list, counted towards the limit on a file's size


class _SheetTable(NamedTuple):
    """A sheet whose column names are known."""

    title: str
    header: list[str]
    body: CellRows


class _MergedCell(NamedTuple):
    """A cell that is merged with those below it."""

    last_row: int
    text: str


def open_workbook(content: bytes, path: Path, roles: Roles, options: ReadOptions) -> Document:
    """Open a workbook as one table for each sheet that has a header, or that a --header fits.

    If there are several such sheets, each must be named for its split, and its records get that title as a column.
    """
    sheets: list[_SheetTable] = []
    errors: dict[str, InputError] = {}  # by title, why each other sheet is not used
    headerless = False
    for title, rows in _visible_sheets(content, path):
        first_rows = list(islice(rows, MAX_HEADER_ROW))
        if not first_rows:
            continue
        first_cells = [cells for _, cells in first_rows]
        header_index = _find_header(first_cells, roles)
        if header_index is not None:
            sheets.append(_SheetTable(title, first_cells[header_index], chain(first_rows[header_index + 1 :], rows)))
        elif len(first_cells[0]) in options.headers:
            sheets.append(_SheetTable(title, options.headers[len(first_cells[0])], chain(first_rows, rows)))
            headerless = True
        else:
            errors[title] = missing_header_error(f"{path}, sheet {title!r}", first_cells[0], roles, options)
    if not sheets:
        raise next(iter(errors.values()), missing_header_error(path, [], roles, options))
    if len(sheets) > 1 and not all(standard_split(sheet.title) for sheet in sheets):
        titles = format_list(repr(sheet.title) for sheet in sheets)
        raise InputError(f"{path} has questions on the sheets {titles}; keep one, or name them train, val and test")

    notes = [f"not used: sheet {title!r} of {path.name}" for title in errors]
    tables = []
    for title, header, body in sheets:
        inherited: Fields = {SECTION: title} if len(sheets) > 1 else {}
        row_word = f"sheet {title!r}, row"
        tables.append(table_from_rows(header, body, path, row_word=row_word, notes=notes, inherited=inherited))
    return Document(tables, typed=False, headerless=headerless, notes=notes)


def _find_header(rows: list[list[str]], roles: Roles) -> int | None:
    """Return the index of the header among a sheet's first rows, or None if there is none."""
    scores = [header_score(cells, roles) for cells in rows]
    best_score = max(scores)
    index = scores.index(best_score)
    if best_score > 1:
        is_merged_over_two_rows = index + 1 < len(scores) and scores[index + 1] == best_score
        return index + 1 if is_merged_over_two_rows else index
    # A row with one known name may be data, so it is the header only at the top.
    return 0 if scores[0] else None


def _visible_sheets(content: bytes, path: Path) -> list[tuple[str, CellRows]]:
    """Return the title of each visible sheet, and an iterator over its rows that are not blank."""
    # `openpyxl.load_workbook` is this reader's `read`. Only the reader tells which file of the archive a sheet is in.
    from openpyxl.reader.excel import ExcelReader

    # openpyxl lets through whatever its zip and XML readers raise.
    with as_input_error(path, Exception, problem=_NOT_A_WORKBOOK):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_size(path, sum(entry.file_size for entry in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
            reader.read()
            members = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
    visible = [sheet for sheet in reader.wb.worksheets if sheet.sheet_state == "visible"]
    return [(sheet.title, _filled_rows(sheet, reader.archive, members[sheet.title], path)) for sheet in visible]


def _filled_rows(sheet: Any, archive: zipfile.ZipFile, member: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each row that is not blank. A cell merged over several rows stands in each.

    Args:
        sheet: A read-only openpyxl worksheet.
        archive: The workbook's zip archive.
        member: The name of the sheet's XML file in `archive`.
        path: The workbook, for messages.
    """
    sheet.reset_dimensions()  # some programs write the dimensions wrongly, and rows would be lost
    cell_count = 0
    merged: dict[int, _MergedCell] = {}  # those that reach the current row, by column index
    with as_input_error(path, Exception, problem=_NOT_A_WORKBOOK):
        last_rows = _merged_ranges(archive.read(member))
        for number, row in enumerate(sheet.iter_rows(), 1):
            cell_count += len(row)
            check_size(path, _BYTES_PER_CELL * cell_count, number)
            cells = [cell_text(cell) for cell in row]
            if not "".join(cells).strip():
                continue
            merged = {column: cell for column, cell in merged.items() if cell.last_row >= number}
            for column, text in enumerate(cells):
                if (number, column) in last_rows:
                    merged[column] = _MergedCell(last_rows[number, column], text)
            for column, cell in merged.items():
                cells += [""] * (column + 1 - len(cells))
                cells[column] = cell.text
            yield number, cells


def _merged_ranges(sheet_xml: bytes) -> dict[tuple[int, int], int]:
    """Return the last row of each merged range, by the row (from 1) and the column (from 0) of its first cell.

    openpyxl's own `merged_cells` does not exist in read-only mode. Its other mode holds the whole sheet in memory and
    makes an object for every cell of every range, so one merged column would cost a million of them.
    """
    from openpyxl.utils import range_boundaries
    from openpyxl.xml.constants import SHEET_MAIN_NS
    from openpyxl.xml.functions import iterparse

    last_rows: dict[tuple[int, int], int] = {}
    if b"mergeCell" not in sheet_xml:  # most sheets, which are then parsed only once
        return last_rows
    merge_tag = f"{{{SHEET_MAIN_NS}}}mergeCell"
    for _, element in iterparse(io.BytesIO(sheet_xml)):
        if element.tag == merge_tag:
            left, top, _, bottom = range_boundaries(element.get("ref"))
            last_rows[top, left - 1] = bottom
        element.clear()
    return last_rows
