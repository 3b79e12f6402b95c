"""The sheets of an .xlsx workbook, with each cell as the sheet shows it."""

import datetime
import io
import re
import warnings
import zipfile
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.reading import Document, check_size, format_list
from fastvqa.ingest.roles import SECTION, Roles
from fastvqa.ingest.split_names import standard_split
from fastvqa.ingest.spreadsheets import TITLE_ROWS, CellRows, header_score, missing_header_error, table_from_rows
from fastvqa.utils.errors import InputError, as_input_error

_NOT_A_WORKBOOK = "is not a whole .xlsx workbook (if it is a zip archive, unpack it)"
_TEXT = r"""(?:"[^"]*"|\\.|[_*].|\[[^\]]*\]|[^0#?"\\_*\[])*+"""  # what stands around the digits of a number format
_NUMBER_FORMAT = re.compile(rf"({_TEXT})([#,]*0*(?:,0+)?)(?:\.(0*)#*)?(E\+00)?({_TEXT})")


def open_workbook(content: bytes, path: Path, roles: Roles, options: ReadOptions) -> Document:
    """Of several sheets with questions, each must be named for its split."""
    sheets, refusals, headerless = [], {}, False
    for title, rows in _sheets(content, path):
        if not (first := list(islice(rows, TITLE_ROWS))):
            continue
        scores, cells = [header_score(cells, roles) for _, cells in first], first[0][1]
        best = scores.index(max(scores))
        best += scores[best] > 1 and scores[best + 1 : best + 2] == [scores[best]]  # a header merged over two rows
        if scores[best] > 1 or scores[0]:
            sheets.append((title, first[best][1], chain(first[best + 1 :], rows)))
        elif len(cells) in options.headers:
            sheets.append((title, options.headers[len(cells)], chain(first, rows)))
            headerless = True
        else:
            refusals[title] = missing_header_error(f"{path}, sheet {title!r}", cells, roles, options)
    if not sheets:
        raise next(iter(refusals.values()), missing_header_error(path, [], roles, options))
    if len(sheets) > 1 and not all(standard_split(title) for title, _, _ in sheets):
        titles = format_list(repr(title) for title, _, _ in sheets)
        raise InputError(f"{path} has questions on the sheets {titles}; keep one, or name them train, val and test")
    notes = [f"not used: sheet {title!r} of {path.name}" for title in refusals]
    tables = [
        table_from_rows(names, body, path, f"sheet {title!r}, row", notes, {SECTION: title} if len(sheets) > 1 else {})
        for title, names, body in sheets
    ]
    return Document(tables, typed=False, headerless=headerless, notes=notes)


def _sheets(content: bytes, path: Path) -> list[tuple[str, CellRows]]:
    import openpyxl  # which lets through whatever its zip and XML readers raise

    with as_input_error(path, Exception, problem=_NOT_A_WORKBOOK), zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_size(path, sum(entry.file_size for entry in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
    return [(sheet.title, _filled_rows(sheet, path)) for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _filled_rows(sheet: Any, path: Path) -> CellRows:
    """A cell that is merged over several rows stands in each of them."""
    from openpyxl.utils import range_boundaries

    sheet.reset_dimensions()  # some programs write them wrongly, and rows would be lost
    count = 0
    with as_input_error(path, Exception, problem=_NOT_A_WORKBOOK), sheet._get_source() as source:
        # openpyxl lists merged cells only if it holds the whole sheet, and then makes an object for each one's cells.
        ranges = (range_boundaries(ref.decode()) for ref in re.findall(rb'mergeCell ref="([\w:]+)"', source.read()))
        last_rows = {(top, left - 1): bottom for left, top, _, bottom in ranges}
        merged: dict[int, tuple[int, str]] = {}  # by column: the last row, and the text
        for number, row in enumerate(sheet.iter_rows(), 1):
            count += len(row)
            check_size(path, 8 * count, number)
            cells = [_cell_text(cell) for cell in row]
            if "".join(cells).strip():
                merged = {at: cell for at, cell in merged.items() if cell[0] >= number}
                merged |= {at: (last_rows[number, at], t) for at, t in enumerate(cells) if (number, at) in last_rows}
                cells += [""] * (max(merged, default=-1) + 1 - len(cells))
                yield number, [merged[at][1] if at in merged else text for at, text in enumerate(cells)]


def _cell_text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":  # an error such as #N/A is no value
        return ""
    form = cell.number_format or ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return _number_text(value, form)
    if isinstance(value, datetime.datetime):
        has_time = value.time() != datetime.time()
        return (
            f"{value.date()} {_clock_text(value.time(), form if 'h' in form.lower() else 'hh')}"
            if has_time
            else str(value.date())
        )
    return _clock_text(value, form) if isinstance(value, datetime.time | datetime.timedelta) else unescape(str(value))


def _clock_text(value: datetime.time | datetime.timedelta, form: str) -> str:
    if isinstance(value, datetime.time):
        value = datetime.timedelta(hours=value.hour, minutes=value.minute, seconds=value.second)
    (hours, minutes), seconds, form = divmod(round(value.total_seconds()) // 60, 60), value.seconds % 60, form.lower()
    if "h" not in form:
        return f"{60 * hours + minutes:0{1 + ('mm' in form)}}:{seconds:02}"
    hours, half = ((hours - 1) % 12 + 1, " AM" if hours < 12 else " PM") if "am/pm" in form else (hours, "")
    return f"{hours:0{1 + ('hh' in form)}}:{minutes:02}" + (f":{seconds:02}" if "s" in form or seconds else "") + half


def _number_text(value: float, form: str) -> str:
    """As in 007, 1.50, 50%, $1,250.50 and 3 cm. A format never rounds a value away."""
    sections = form.split(";")
    has_own_format = value < 0 and len(sections) > 1
    match = _NUMBER_FORMAT.fullmatch(sections[has_own_format])
    if not match or not match[2]:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    before, whole, zeros, exponent, after = match.groups("")
    is_per_cent = "%" in re.sub(r'"[^"]*"|\\.', "", after)
    size = float(f"{abs(value) * (100 if is_per_cent else 1):.15g}")
    grouping, width = "," * ("," in whole), whole.count("0") + bool(zeros) + len(zeros)
    digits = f"{size:0{width}{grouping}.{len(zeros)}{'E' if exponent else 'f'}}"
    if float(digits.replace(",", "")) != size:
        digits = f"{size:{grouping}.15g}"
    is_signed = has_own_format and re.search("[-−(]", _shown(before) + _shown(after))  # and not by its colour alone
    return "-" * (value < 0 and not is_signed) + _shown(before) + digits + _shown(after)


def _shown(text: str) -> str:
    """A format's own text, without its quotes, padding and colours."""
    return re.sub(r""""([^"]*)"|\\(.)|[_*].|\[\$([^-\]]*)[^\]]*\]|\[[^\]]*\]""", r"\1\2\3", text)
