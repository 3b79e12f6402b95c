"""Delimited text and workbooks as users save them: rows of text cells, under a header that may follow a title."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fastvqa.ingest.reading import BadRowError, NoQuestionsError, Reading, Records, check_size, counted, listed
from fastvqa.ingest.roles import SECTION, column_name
from fastvqa.ingest.split_names import usual_split
from fastvqa.utils.errors import InputError

_SEPARATORS = ("\t", "|", ";", ",")
_TITLE_ROWS = 20
Rows = Iterable[tuple[int, list[str]]]  # each with the number of its first line


def _header_score(cells: Sequence[str], reading: Reading) -> int:
    """The number of roles that a row names, or 0 if it cannot be the header."""
    columns = reading.roles.columns(cell[:200] for cell in cells)
    answers = reading.roles.answer in columns and ("id" in columns or "image" in columns)
    return len(columns) if "question" in columns or answers else 0


def _no_header(where: object, cells: Sequence[str], reading: Reading) -> InputError:
    if not cells:
        return NoQuestionsError(f"{where} has no questions: it is empty")
    needed = "question" if reading.roles.answer == "answer" else "prediction"
    message = f"{where} has no header that names the {needed}s; its first row has the cells {listed(map(repr, cells))}"
    if reading.options.headers and len(cells) > 1:
        return InputError(f"{message}. No --header has {len(cells)} names; add one that has")
    return NoQuestionsError(
        f"{message}. If those are the columns' names, give their roles, as in --column {needed}=NAME. "
        "If the file has no header, give one, as in --header image,question,answer",
        is_table=len(cells) > 1,
    )


def _records(rows: Rows, names: list[str], path: Path, unit: str, reading: Reading) -> Records:
    plain = [column_name(name) for name in names]
    if len(set(filter(None, plain))) < sum(map(bool, plain)):
        twice = next(name for name in plain if name and plain.count(name) > 1)
        raise InputError(f"{path}: the header has two columns named {twice!r}")
    width = max(index for index, name in enumerate(plain) if name) + 1
    names, plain, repeats = [name.strip() for name in names[:width]], plain[:width], 0
    lowered = {name.lower() for name in names}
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
            yield f"{unit} {number}", dict(zip(names, chain(cells, [""] * (width - len(cells))), strict=False))
    if repeats:
        reading.notes.append(f"skipped: {counted(repeats, 'repeated header row')} in {path.name}")


def _is_header(cells: list[str], names: list[str]) -> bool:
    return sorted(column_name(cell[:200]) for cell in cells) == sorted(names)


def text_records(text: str, path: Path, reading: Reading) -> Records:
    """The header decides the separator."""
    csv.field_size_limit(2**31 - 1)
    check_size(path, 0, max(text.count("\n"), text.count("\r")))
    lines = io.StringIO(text, newline="").readlines()
    filled = list(islice((at for at, line in enumerate(lines) if line.strip(' \t\r\n,;|"')), _TITLE_ROWS))
    rows = [(at, separator, _split(lines[at], separator)) for at in filled for separator in _SEPARATORS]
    start, separator, names = max(rows, key=lambda row: _header_score(row[2], reading), default=(0, ",", []))
    score = _header_score(names, reading)
    # A cell that says "text" or "question" may be an answer, so alone it makes a header only at the top.
    if score > 1 or (score and start == filled[0] and len(names) not in reading.options.headers):
        start += 1
    else:
        # With no header to go by, the separator is one that divides every row.
        by_separator = [[row for row in rows if row[1] == separator] for separator in _SEPARATORS]
        dividing = [part for part in by_separator if part and min(map(_width, part)) > 1]
        start, separator, cells = dividing[0][0] if dividing else max(rows[:4], key=_width, default=(0, ",", []))
        names = _chosen_header(path, cells, reading)
    width = max(index for index, name in enumerate(names) if name.strip()) + 1
    return _records(_text_rows(lines, start, separator, width, path), names, path, "line", reading)


def _width(row: tuple[int, str, list[str]]) -> int:
    return len(row[2])


def _chosen_header(path: Path, cells: list[str], reading: Reading) -> list[str]:
    if len(cells) not in reading.options.headers:
        raise _no_header(path, cells, reading)
    reading.headerless.add(path)
    return reading.options.headers[len(cells)]


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return line.rstrip("\r\n").split(separator)


def _text_rows(lines: list[str], at: int, separator: str, width: int, path: Path) -> Rows:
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


def workbook_records(content: bytes, path: Path, reading: Reading) -> Records:
    """Of several sheets with questions, each must be named for its split."""
    sheets, refusals = [], []
    for title, rows in _sheets(content, path):
        filled = ((number, cells) for number, cells in rows if "".join(cells).strip())
        first = list(islice(filled, _TITLE_ROWS))
        best = max(range(len(first)), key=lambda index: _header_score(first[index][1], reading), default=0)
        cells = first[0][1] if first else []
        if first and _header_score(first[best][1], reading) > (best > 0):
            sheets.append((title, first[best][1], chain(first[best + 1 :], filled)))
        elif len(cells) in reading.options.headers:
            sheets.append((title, _chosen_header(path, cells, reading), chain(first, filled)))
        elif first:
            refusals.append(_no_header(f"{path}, sheet {title!r}", cells, reading))
            reading.notes.append(f"not used: sheet {title!r} of {path.name}")
    if not sheets:
        raise refusals[0] if refusals else _no_header(path, [], reading)
    if len(sheets) > 1 and not all(usual_split(title) for title, _, _ in sheets):
        titles = listed(repr(title) for title, _, _ in sheets)
        raise InputError(f"{path} has questions on the sheets {titles}; keep one, or name them train, val and test")
    for title, names, rows in sheets:
        for place, record in _records(rows, names, path, f"sheet {title!r}, row", reading):
            yield place, record | {SECTION: title} if len(sheets) > 1 and isinstance(record, dict) else record


def _sheets(content: bytes, path: Path) -> Iterator[tuple[str, Rows]]:
    import openpyxl

    def damaged(error: Exception) -> InputError:
        return InputError(f"{path} is not a whole .xlsx workbook ({error}); if it is a zip archive, unpack it")

    def rows(sheet: Any) -> Rows:
        sheet.reset_dimensions()  # some programs write them wrongly, and rows would be lost
        cells = 0
        try:
            for number, row in enumerate(sheet.iter_rows(), 1):
                cells += len(row)
                check_size(path, 8 * cells, number)
                yield number, [_cell_text(cell) for cell in row]
        except InputError:
            raise
        except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise
            raise damaged(error) from error

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_size(path, sum(entry.file_size for entry in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
    except InputError:
        raise
    except Exception as error:
        raise damaged(error) from error
    return ((sheet.title, rows(sheet)) for sheet in workbook.worksheets if sheet.sheet_state == "visible")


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
