"""Delimited text and workbooks as users save them: rows of text cells, under a header that may follow a title."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from fastvqa.ingest.reading import BadRowError, Document, Fields, NoQuestionsError, Records, check_size, counted, listed
from fastvqa.ingest.roles import SECTION, Roles, column_name
from fastvqa.ingest.split_names import usual_split
from fastvqa.utils.errors import InputError, refusing

_SEPARATORS = ("\t", "|", ";", ",")
_TITLE_ROWS = 20
_NOT_A_WORKBOOK = "is not a whole .xlsx workbook (if it is a zip archive, unpack it)"
CellRows = Iterable[tuple[int, list[str]]]  # each with the number of its first line
Headers = dict[int, list[str]]  # from --header, by their number of columns


def _header_score(cells: Sequence[str], roles: Roles) -> int:
    """The number of roles that a row names, or 0 if it cannot be the header."""
    columns = roles.columns(cell[:200] for cell in cells)
    answers = roles.answer in columns and ("id" in columns or "image" in columns)
    return len(columns) if "question" in columns or answers else 0


def _no_header(where: object, cells: Sequence[str], roles: Roles, headers: Headers) -> InputError:
    if not cells:
        return NoQuestionsError(f"{where} has no questions: it is empty")
    needed = "question" if roles.answer == "answer" else "prediction"
    message = f"{where} has no header that names the {needed}s; its first row has the cells {listed(map(repr, cells))}"
    if headers and len(cells) > 1:
        return InputError(f"{message}. No --header has {len(cells)} names; add one that has")
    return NoQuestionsError(
        f"{message}. If those are the columns' names, give their roles, as in --column {needed}=NAME. "
        "If the file has no header, give one, as in --header image,question,answer",
        is_table=len(cells) > 1,
    )


def _width(names: Sequence[str]) -> int:
    """Without the nameless columns that a spreadsheet may leave at the end."""
    return max(index for index, name in enumerate(names) if column_name(name)) + 1


def _records(rows: CellRows, header: list[str], path: Path, unit: str, inherited: Fields) -> Records:
    width, repeats = _width(header), 0
    names, plain = [name.strip() for name in header[:width]], [column_name(name) for name in header[:width]]
    if twice := [name for name, count in Counter(plain).items() if name and count > 1]:
        raise InputError(f"{path}: the header has two columns named {twice[0]!r}")
    lowered = {name.lower() for name in names}  # a quick first test for a repeated header
    for number, cells in rows:
        if not "".join(cells).strip():
            continue
        if len(cells) > width and "".join(cells[width:]).strip():
            cause = f"{len(cells)} cells under {width} columns; put quotes around text that holds the separator"
            yield f"{unit} {number}", BadRowError(cause)
        elif len(cells) >= width and cells[width - 1].strip().lower() in lowered and _is_header(cells[:width], plain):
            if [column_name(cell) for cell in cells[:width]] != plain:
                raise InputError(f"{path}, {unit} {number}: a second header has the columns in another order")
            repeats += 1
        else:
            yield f"{unit} {number}", dict(zip_longest(names, cells[:width], fillvalue=""), **inherited)
    if repeats:
        yield "", f"skipped: {counted(repeats, 'repeated header row')} in {path.name}"


def _is_header(cells: list[str], names: list[str]) -> bool:
    return sorted(column_name(cell[:200]) for cell in cells) == sorted(names)


def open_text(text: str, path: Path, roles: Roles, headers: Headers) -> Document:
    """The header decides the separator."""
    csv.field_size_limit(2**31 - 1)
    check_size(path, 0, max(text.count("\n"), text.count("\r")))
    lines = io.StringIO(text, newline="").readlines()
    filled = list(islice((at for at, line in enumerate(lines) if line.strip(' \t\r\n,;|"')), _TITLE_ROWS))
    if not filled:
        raise _no_header(path, [], roles, headers)
    rows = {(at, separator): _split(lines[at], separator) for at in filled for separator in _SEPARATORS}
    start, separator = max(rows, key=lambda key: _header_score(rows[key], roles))
    names = rows[start, separator]
    score = _header_score(names, roles)
    # A cell that says "text" or "question" may be an answer, so alone it makes a header only at the top.
    has_header = score > 1 or (score == 1 and start == filled[0] and len(names) not in headers)
    if not has_header:  # then the separator is one that divides every row
        start = filled[0]
        dividing = [mark for mark in _SEPARATORS if all(len(rows[at, mark]) > 1 for at in filled)]
        separator = dividing[0] if dividing else max(_SEPARATORS, key=lambda mark: len(rows[start, mark]))
        if len(rows[start, separator]) not in headers:
            raise _no_header(path, rows[start, separator], roles, headers)
        names = headers[len(rows[start, separator])]
    body = _text_rows(lines, start + 1 if has_header else start, separator, _width(names), path)
    return Document(_records(body, names, path, "line", {}), typed=False, headerless=not has_header)


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return line.rstrip("\r\n").split(separator)


def _text_rows(lines: list[str], at: int, separator: str, width: int, path: Path) -> CellRows:
    """Quotes mean what they mean in CSV, except on a line where they can only be text."""

    def bare(index: int) -> list[str]:
        return lines[index].rstrip("\r\n").split(separator)

    def is_text(first: int, end: int) -> bool:
        """Whether line `first` is a whole row as it stands, though CSV's rules run on to `end`, or fail there."""
        if len(bare(first)) != width or (end > first + 1 and len(bare(first + 1)) != width and not failure):
            return False
        return separator in "\t|" or '"' in bare(first)  # a comma is often inside a quoted cell, so ask for more

    while at < len(lines):
        start, failure = at, None
        reader = csv.reader(
            map(lines.__getitem__, range(at, len(lines))), delimiter=separator, skipinitialspace=True, strict=True
        )
        try:
            for cells in reader:
                end = start + reader.line_num
                if (end > at + 1 or len(cells) < width) and is_text(at, end):
                    break
                if len(cells) < width and "".join(cells).strip() and not lines[end - 1].endswith(("\n", "\r")):
                    raise InputError(f"{path}, line {at + 1}: the file is cut off, after {len(cells)} of {width} cells")
                yield at + 1, cells
                at = end
            else:
                return
        except csv.Error as error:
            failure = error
            if not is_text(at, start + reader.line_num):
                raise InputError(
                    f"{path}, line {at + 1}: a quote is misplaced or never closed, or the file is cut off ({error})"
                ) from error
        yield at + 1, bare(at)
        at += 1


def open_workbook(content: bytes, path: Path, roles: Roles, headers: Headers) -> Document:
    """Of several sheets with questions, each must be named for its split."""
    sheets, refusals, headerless = [], {}, False
    for title, rows in _sheets(content, path):
        if not (first := list(islice(rows, _TITLE_ROWS))):
            continue
        scores, cells = [_header_score(cells, roles) for _, cells in first], first[0][1]
        best = scores.index(max(scores))
        if scores[best] > 1 or scores[0]:
            sheets.append((title, first[best][1], chain(first[best + 1 :], rows)))
        elif len(cells) in headers:
            sheets.append((title, headers[len(cells)], chain(first, rows)))
            headerless = True
        else:
            refusals[title] = _no_header(f"{path}, sheet {title!r}", cells, roles, headers)
    if not sheets:
        raise next(iter(refusals.values()), _no_header(path, [], roles, headers))
    if len(sheets) > 1 and not all(usual_split(title) for title, _, _ in sheets):
        titles = listed(repr(title) for title, _, _ in sheets)
        raise InputError(f"{path} has questions on the sheets {titles}; keep one, or name them train, val and test")
    notes: Records = [("", f"not used: sheet {title!r} of {path.name}") for title in refusals]
    records = (
        _records(body, names, path, f"sheet {title!r}, row", {SECTION: title} if len(sheets) > 1 else {})
        for title, names, body in sheets
    )
    return Document(chain(notes, *records), typed=False, headerless=headerless)


def _sheets(content: bytes, path: Path) -> list[tuple[str, CellRows]]:
    import openpyxl  # which lets through whatever its zip and XML readers raise

    with refusing(path, Exception, problem=_NOT_A_WORKBOOK), zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_size(path, sum(entry.file_size for entry in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
    return [(sheet.title, _filled_rows(sheet, path)) for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _filled_rows(sheet: Any, path: Path) -> CellRows:
    sheet.reset_dimensions()  # some programs write them wrongly, and rows would be lost
    count = 0
    with refusing(path, Exception, problem=_NOT_A_WORKBOOK):
        for number, row in enumerate(sheet.iter_rows(), 1):
            count += len(row)
            check_size(path, 8 * count, number)
            cells = [_cell_text(cell) for cell in row]
            if "".join(cells).strip():
                yield number, cells


def _cell_text(cell: Any) -> str:
    """As the sheet shows it, for the formats that change what was typed: 007, 1.50 and 50%."""
    value = cell.value
    if value is None or cell.data_type == "e":  # an error such as #N/A is no value
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    form = re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or "")
    if form is None:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    decimals, value = len(form[2] or ""), float(f"{value * (100 if form[3] else 1):.15g}")
    text = f"{value:0{len(form[1]) + bool(decimals) + decimals}.{decimals}f}"
    return (text if float(text) == value else f"{value:.15g}") + form[3]  # a format never rounds a value away
